"""The batch size, dim names and locking."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, Self, overload

import torch
from torch import Size

from tdinterop._entries.flattening import nbytes, values_of
from tdinterop._errors import ArgumentError, EntryTypeError, LockedError
from tdinterop._plans.dims import Dim, SizeLike, find_dim, merge_names, to_names, to_size
from tdinterop._tree.node import Node, is_locked, leaves, parents, shallow_copy, walk
from tdinterop._tree.sizing import longest_batch, rename_dims, resize


class SizeMethods(Node):
    """What a container knows about itself."""

    __slots__ = ()

    @property
    def batch_size(self) -> Size:
        """The leading dims that all entries share. Assigning checks the entries and the parent."""
        return self._batch_size

    @batch_size.setter
    def batch_size(self, size: SizeLike) -> None:
        if to_size(size) != self._batch_size:
            resize(self, to_size(size))

    @property
    def names(self) -> list[str | None]:
        """A name or None for each batch dim. Assigning renames nested containers too."""
        return list(self._names or [None] * len(self._batch_size))

    @names.setter
    def names(self, names: Sequence[str | None] | None) -> None:
        rename_dims(self, to_names(names, len(self._batch_size)))

    @property
    def shape(self) -> Size:
        """The batch size."""
        return self._batch_size

    @property
    def batch_dims(self) -> int:
        """The number of batch dims."""
        return len(self._batch_size)

    @property
    def ndim(self) -> int:
        """The number of batch dims."""
        return len(self._batch_size)

    @property
    def device(self) -> torch.device | None:
        """The device that every tensor is kept on; None unless one was given, here or by `to`."""
        return self._device

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype of the tensors if they all have the same, else None."""
        found = [values_of(entry) for _, entry in leaves(self)]
        dtypes = {values.dtype for values in found if values is not None}
        return dtypes.pop() if len(dtypes) == 1 else None

    @property
    def is_locked(self) -> bool:
        """Whether this container, or one that holds it, is locked."""
        return is_locked(self)

    def dim(self) -> int:
        """The number of batch dims. See `size` for an example."""
        return len(self._batch_size)

    @overload
    def size(self, dim: None = None) -> Size: ...
    @overload
    def size(self, dim: Dim) -> int: ...
    def size(self, dim: Dim | None = None) -> Size | int:
        """The batch size, or the size of one batch dim.

        Args:
            dim: By number or by name.

        Raises:
            IndexError: If `dim` is out of range.
            ValueError: If no batch dim has that name.

        Examples:
            >>> td = TensorDict(x=torch.zeros(2, 5, 3), batch_size=[2, 5], names=["env", "time"])
            >>> td.size(), td.size("time"), td.dim(), td.numel()
            (torch.Size([2, 5]), 5, 2, 10)
        """
        batch = self._batch_size
        return batch if dim is None else batch[find_dim(dim, len(batch), self._names)]

    def numel(self) -> int:
        """The number of rows. See `size` for an example."""
        return math.prod(self._batch_size)  # Size.numel() would fix a dynamic size in a graph.

    def bytes(self) -> int:
        """The size in bytes of the tensor data that the entries show.

        Examples:
            >>> td = TensorDict(x=torch.zeros(10, 3), batch_size=[10])
            >>> td.bytes(), td[:2].bytes()
            (120, 24)
        """
        return sum(nbytes(entry) for _, entry in leaves(self))

    def auto_batch_size_(self, batch_dims: int | None = None) -> Self:
        """Take as the batch size the leading dims that the entries share.

        Args:
            batch_dims: The most dims to take. By default sizes that agree by chance count too.

        Raises:
            ValueError: If `batch_dims` is negative.
            RuntimeError: If the container is locked.

        Examples:
            >>> td = TensorDict(x=torch.zeros(4, 3), y=torch.zeros(4, 3, 2))
            >>> td.auto_batch_size_().batch_size, td.auto_batch_size_(1).batch_size
            (torch.Size([4, 3]), torch.Size([4]))
        """
        if batch_dims is not None and batch_dims < 0:
            raise ArgumentError(f"batch_dims cannot be negative, got {batch_dims}.")
        resize(self, longest_batch(self, batch_dims))
        return self

    def rename(self, *names: str | None, **mapping: str | None) -> Self:
        """A shallow copy with new dim names. To rename a key, use `rename_key_`.

        Args:
            *names: A name or None for each batch dim. One None drops all.
            **mapping: Instead, `old="new"` for some dims.

        Raises:
            ValueError: If both forms are given, an old name is unknown, or the new names repeat or
                are not one for each dim.

        Examples:
            >>> TensorDict(batch_size=[2, 5], names=["env", "time"]).rename(time="step").names
            ['env', 'step']
        """
        rank = len(self._batch_size)
        if names and mapping:
            raise ArgumentError("give the names either in order or as old='new', not both.")
        new = list(names or self._names or [None] * rank)
        for old, name in mapping.items():
            new[find_dim(old, rank, self._names)] = name
        out = shallow_copy(self)
        rename_dims(out, None if names == (None,) else to_names(new, rank))
        return out

    def refine_names(self, *names: str | EllipsisType | None) -> Self:
        """Name the dims that have no name, in place.

        Args:
            *names: A name or None for each batch dim. `...` stands for dims left as they are.

        Raises:
            ValueError: If a dim has another name already, or there is not one for each dim.
            RuntimeError: If the container is locked.

        Examples:
            >>> TensorDict(batch_size=[2, 3, 5]).refine_names(..., "time").names
            [None, None, 'time']
        """
        rank = len(self._batch_size)
        given: list[Any] = list(names)
        if ... in given:
            place = given.index(...)
            given[place : place + 1] = [None] * (rank - len(given) + 1)
        rename_dims(self, merge_names(to_names(given, rank), self._names, rank))
        return self

    def lock_(self) -> Self:
        """Refuse to add, remove and replace entries. Values can still be written in place.

        `with td.lock_():` locks for the block alone.

        Examples:
            >>> td = TensorDict(obs={"x": [1, 2]}, batch_size=[2]).lock_()
            >>> td["obs"].is_locked, td.set_(("obs", "x"), [8, 9])["obs", "x"]
            (True, tensor([8, 9]))
        """
        self._undo = _lock if self._locked else _release
        self._locked = True
        return self

    def unlock_(self) -> Self:
        """Unlock this container and those in it. `with td.unlock_():` does so for the block.

        Raises:
            RuntimeError: If a locked container holds this one.

        Examples:
            >>> td = TensorDict(x=[1, 2], batch_size=[2]).lock_()
            >>> with td.unlock_():
            ...     td["y"] = [3, 4]
            >>> list(td.keys()), td.is_locked
            (['x', 'y'], True)
        """
        if any(map(is_locked, parents(self))):
            raise LockedError("a locked container holds this one. Unlock the outermost one.")
        inner = [entry for _, entry in walk(self) if isinstance(entry, Node) and entry._locked]
        was_locked, self._locked = self._locked, False
        for node in inner:
            node._locked = False
        self._undo = lambda node: _lock(*[node] * was_locked, *inner)
        return self

    def __enter__(self) -> Self:
        undo, self._undo = getattr(self, "_undo", None), None
        if undo is None:
            raise EntryTypeError("`with` needs the result of lock_(), unlock_() or to_module().")
        self._exits = (*getattr(self, "_exits", ()), undo)
        return self

    def __exit__(self, *error: object) -> None:
        undo, self._exits = self._exits[-1], self._exits[:-1]
        undo(self)


def _lock(*nodes: Node) -> None:
    for node in nodes:
        node._locked = True


def _release(node: Node) -> None:
    node._locked = False
