"""The objects behind a column, which its index tensor points into."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Size, Tensor


class Stored(ABC):
    """Objects that are not in memory, and are read when they are asked for."""

    @abstractmethod
    def take(self, ids: list[int]) -> list[Any]:
        """The objects with the given ids."""


def take(objects: Any, index: Tensor) -> list[Any]:
    """The objects that `index` points at, as a flat list."""
    ids = index.reshape(-1).tolist()
    return objects.take(ids) if isinstance(objects, Stored) else list(map(objects.__getitem__, ids))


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


class Pool:
    """The objects behind a column and its views.

    Copies of a column share the `box`, so a write never changes an item: it appends one and
    points the row at it. `root` is the index that the views are views of.
    """

    __slots__ = ("box", "frozen", "owned", "root")

    def __init__(self, box: Box, root: Tensor) -> None:
        self.box = box
        self.root = root
        self.owned = False
        self.frozen = False

    def take(self, index: Tensor) -> list[Any]:
        """The objects that `index` points at, as a flat list."""
        return take(self.box.open(), index)

    def add(self, objects: list[Any]) -> int:
        """Append objects and give the position of the first."""
        rows = self.root.numel()
        if not self.owned or len(self.box.value) > 2 * rows:
            # Let go of overwritten objects, or a replay buffer would grow for ever.
            self.box, self.owned = Box(self.take(self.root)), True
            self.root.copy_(count(self.root.shape))
        self.box.value += objects
        return len(self.box.value) - len(objects)


def count(shape: Size) -> Tensor:
    """The index of objects that lie in the order of the rows."""
    flat = torch.arange(shape.numel(), device="cpu")
    return flat if len(shape) == 1 else flat.view(shape)
