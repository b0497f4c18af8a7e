"""The memory behind a ragged entry or a column of objects, which all its views share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class Arena(Generic[T]):
    """Items, and the root table that says where each row's items are.

    A write appends its items and points its own rows at them. When room runs out, the live items
    and a new root are built aside, and published by one assignment to `state`. So an interrupted
    write, or a thread that reads meanwhile, never pairs a table with the wrong items. An entry
    remembers the generation that its table belongs to, and calls `follow` when that is past.
    """

    __slots__ = ("frozen", "state")

    def __init__(self, items: T, root: Tensor, used: int) -> None:
        # The generation, the items, the root, and how many items are in use.
        self.state: tuple[int, T, Tensor, int] = (0, items, root, used)
        self.frozen = False  # Whether a file or another process would miss new items.

    def publish(self, items: T, table: Tensor, used: int) -> None:
        """Start a generation in which `table` says where the root's rows are."""
        generation, _, root, _ = self.state
        # With the same strides and offset, so that each view can be found in it again.
        steps = zip(root.shape, root.stride(), strict=True)
        end = int(root.storage_offset()) + 1 + sum(max(n - 1, 0) * step for n, step in steps)
        with mode_of(root):
            new = follow(root, root.new_empty(end)).copy_(table)
        self.state = (generation + 1, items, new, used)


def follow(view: Tensor, root: Tensor) -> Tensor:
    """The rows that `view` showed of an earlier root, in this one."""
    return root.as_strided(view.shape, view.stride(), view.storage_offset())


@contextmanager
def mode_of(tensor: Tensor) -> Iterator[None]:
    """A write in inference mode must not leave an inference tensor in an ordinary entry."""
    if torch.is_inference_mode_enabled() and not tensor.is_inference():
        with torch.inference_mode(False), torch.no_grad():
            yield
    else:
        yield
