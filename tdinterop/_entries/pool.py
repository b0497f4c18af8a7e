"""The objects behind a column, which its index tensor points into."""

from __future__ import annotations

import itertools
import operator
from abc import ABC, abstractmethod
from typing import Any, TypeAlias

import torch
from torch import Size, Tensor

from tdinterop._torch_private import to_list


class StoredObjects(ABC):
    """Objects that are not in memory, and are read when they are asked for."""

    @abstractmethod
    def take(self, ids: list[int]) -> list[Any]:
        """The objects with the given ids."""


Pool: TypeAlias = "list[Any] | StoredObjects"


def take(pool: Pool, index: Tensor) -> list[Any]:
    """The objects that `index` points at, as a flat list."""
    ids = to_list(index if index.ndim == 1 else index.reshape(-1))
    if type(pool) is not list and isinstance(pool, StoredObjects):
        return pool.take(ids)
    return list(operator.itemgetter(*ids)(pool)) if len(ids) > 1 else [pool[at] for at in ids]


class Box:
    """Hides a value from the compiler, which would make a new graph for each that it sees."""

    __slots__ = ("parts", "value")

    def __init__(self, value: Any, parts: list[tuple[Box, Tensor]] | None = None) -> None:
        self.value = value
        # A graph cannot join objects, so it leaves the boxes with the rows to take from each.
        self.parts = parts

    def open(self) -> Any:
        """The value, once the joins that graphs have left are made."""
        waiting = [self]  # No recursion: a compiled loop may have left a long chain.
        while self.parts is not None:
            box = waiting[-1]
            unmade = [inner for inner, _ in box.parts or () if inner.parts is not None]
            waiting += unmade
            if not unmade and waiting.pop().parts is not None:
                taken = [take(inner.value, index) for inner, index in box.parts or ()]
                box.value, box.parts = list(itertools.chain.from_iterable(taken)), None
        return self.value


def count(shape: Size) -> Tensor:
    """The index of objects that lie in the order of the rows."""
    flat = torch.arange(shape.numel(), device="cpu")
    return flat if len(shape) == 1 else flat.view(shape)
