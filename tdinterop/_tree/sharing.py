"""The warning for a write that a node's views and shallow copies see only in part."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor

from tdinterop._entries.base import Leaf
from tdinterop._entries.column import Column
from tdinterop._entries.flattening import to_buffers
from tdinterop._errors import warn
from tdinterop._keys import Path, to_key
from tdinterop._torch_private import owner
from tdinterop._tree.node import Node, Stored, leaves, parents, tensors

_MOST_RELATIVES = 64  # More are taken to share, since a look at all for each would be quadratic.


def warn_if_shared(node: Node, key: str | None, old: Stored) -> None:
    """Call this before a write replaces the entry `old`, or with no key the node's own mask."""
    if torch.compiler.is_compiling():
        return
    relatives = list(itertools.islice(_relatives(node), _MOST_RELATIVES))
    own = [leaf for _, leaf in leaves(old)] if isinstance(old, Node) else [old]
    theirs = (leaf for relative in relatives for leaf in _leaves_outside(relative, node))
    if len(relatives) == _MOST_RELATIVES or any(_share(a, b) for a in theirs for b in own):
        path = _path_to(node) + (() if key is None else (key,))
        warn(
            f"{f'entry {to_key(path)!r}' if path else 'the container'} gets its first null or "
            "another whole-batch value, which the views and shallow copies that share it do not "
            "get: they read 0, NaN or the old value. Take them again, clone() first, or give it a "
            "mask from the start: valid=True for null rows, and one of its shape for null items."
        )


@contextmanager
def warning_of_stale(anchor: Node, live: Callable[[], Iterable[Tensor]]) -> Iterator[None]:
    """Warn if a block replaces `live` tensors that a relative of `anchor` goes on showing."""
    relatives = () if torch.compiler.is_compiling() else _relatives(anchor)
    held = [each for each in relatives if isinstance(each, Node) and each._entries]
    before = set(map(owner, live())) if held else set()
    yield
    lost = before - {0, *map(owner, live())} if held else before
    if lost and any(owner(tensor) in lost for each in held for tensor in tensors(each)):
        warn(
            "the module's tensors are replaced, but a container that was taken from it keeps the "
            "old ones. Take it again, clone() it, or write in place through params.data."
        )


def _path_to(node: Node) -> Path:
    for parent in parents(node):
        return (*_path_to(parent), next(k for k, each in parent._entries.items() if each is node))
    return ()


def _relatives(node: Node) -> Iterator[Node | Column]:
    """Its parents' count too, since `flatten_keys` and its reverse move entries between levels."""
    if node._family is not None:
        yield from cast("Iterator[Node | Column]", node._family.members())
    for parent in parents(node):
        yield from _relatives(parent)


def _leaves_outside(top: Node | Column, node: Node) -> Iterator[Leaf]:
    if isinstance(top, Column):
        yield top._entry
        return
    for entry in () if top is node else top._entries.values():
        yield from _leaves_outside(entry, node) if isinstance(entry, Node) else [entry]


def _share(first: Leaf, second: Leaf) -> bool:
    a, b = to_buffers(first), to_buffers(second)
    if a.kind is not b.kind:
        return False
    both = [(a.values, b.values), (a.index, b.index)]
    overlaps = [_overlap(x, y) for x, y in both if x is not None and y is not None]
    return all(overlaps) if overlaps else a.extra is b.extra


def _overlap(first: Tensor, second: Tensor) -> bool:
    if first is second or not owner(first) == owner(second) != 0:
        return first is second
    a, b = _span(first), _span(second)
    return max(a.start, b.start) < min(a.stop, b.stop)


def _span(tensor: Tensor) -> range:
    """The bytes of its storage, from the first that a tensor shows to the last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    count = 1 + sum((size - 1) * step for size, step in steps) if tensor.numel() else 0
    start, width = int(tensor.storage_offset()), tensor.element_size()
    return range(start * width, (start + count) * width)
