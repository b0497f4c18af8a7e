"""The wrappers of Python objects, which in tensordict have a shape and index like containers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Size

from tdinterop import _join
from tdinterop._entries import objects
from tdinterop._entries.base import Leaf
from tdinterop._errors import EntryTypeError
from tdinterop._methods.placement import Device
from tdinterop._plans.dims import SizeLike
from tdinterop._plans.indexing import Index, plan_index
from tdinterop._tree.node import Node, find

WRAPPERS = (objects.NonTensorData, objects.NonTensorStack)
_JOINS: dict[object, Callable[..., Any]] = {torch.stack: _join.stack, torch.cat: _join.cat}


class StandIn(type):
    """A class with `_stands_for` takes that class's instances as its own, in `isinstance`."""

    def __subclasscheck__(cls, subclass: type) -> bool:
        others = vars(cls).get("_stands_for", ())
        return type.__subclasscheck__(cls, subclass) or issubclass(subclass, others)

    def __instancecheck__(cls, instance: object) -> bool:
        return issubclass(type(instance), cls)


class _Wrapper(metaclass=StandIn):
    __slots__ = ()

    @property
    def shape(self) -> Size:
        """The batch size."""
        return self.batch_size  # type: ignore[attr-defined, no-any-return]

    @property
    def ndim(self) -> int:
        """The number of batch dims."""
        return len(self.shape)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func not in _JOINS:
            raise EntryTypeError(f"{func.__name__} takes tensors. Only stack and cat take objects.")
        return join_objects(_JOINS[func], *args, **(kwargs or {}))


class NonTensorData(_Wrapper, objects.NonTensorData):
    """One Python object for the whole batch. `device` has no effect on an object."""

    __slots__ = ()
    _stands_for = objects.NonTensorData

    def __init__(
        self, data: Any, batch_size: SizeLike | None = None, *, device: Device | None = None
    ) -> None:
        is_wrapped = isinstance(data, objects.NonTensorData)
        super().__init__(data.data if is_wrapped else data, batch_size)

    def __getitem__(self, index: Index) -> NonTensorData:
        return NonTensorData(self.data, plan_index(self.batch_size, index).batch)

    def __len__(self) -> int:
        return len(self._as_stack(self.batch_size))

    def tolist(self) -> Any:
        """The object once for each row, in a list with one level for each batch dim."""
        return self._as_stack(self.batch_size).tolist()

    def __reduce__(self) -> tuple[Any, ...]:
        return wrap, (self._fit(self.batch_size),)


class NonTensorStack(_Wrapper, objects.NonTensorStack):
    """One Python object for each row. A row is a NonTensorData."""

    __slots__ = ()
    _stands_for = objects.NonTensorStack

    def __init__(self, *rows: Any) -> None:
        if rows and all(isinstance(row, WRAPPERS) for row in rows) and rows[0].batch_size:
            stacked = join_objects(_join.stack, rows)
            self._arena, self._seen = stacked._arena, stacked._seen
        else:
            super().__init__(*rows)

    @staticmethod
    def from_list(objects: Sequence[Any], batch_size: SizeLike | None = None) -> NonTensorStack:
        """Make a column from a list. Lists of one length in it are a further dim."""
        if batch_size is not None:
            return _column(WRAPPERS[1].from_list(objects, batch_size))
        if set(map(type, objects)) == {list} and len(set(map(len, objects))) == 1:
            rows = [NonTensorStack.from_list(row) for row in objects]
            is_even = len({row.batch_size for row in rows}) == 1
            return NonTensorStack(*(rows if is_even else [row.tolist() for row in rows]))
        return NonTensorStack(*objects)

    def __getitem__(self, index: Index) -> Any:
        part = super().__getitem__(index)
        is_row = not plan_index(self.batch_size, index).batch
        return NonTensorData(part) if is_row else _column(part)

    def _fit(self, batch: Size) -> Leaf:
        # Containers store the plain class, which pickles and files know.
        return _alias(self, objects.NonTensorStack)._fit(batch)  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[Any, ...]:
        return wrap, (_alias(self, objects.NonTensorStack),)


def wrap(value: object) -> NonTensorData | NonTensorStack:
    """Objects as a container's `get` gave them, in the wrappers above. Pickles name this."""
    if isinstance(value, objects.NonTensorStack):
        return _column(value)
    return NonTensorData(value, value.batch_size if isinstance(value, WRAPPERS) else None)


def join_objects(join: Callable[..., Node], tensors: Iterable[Any], dim: int = 0) -> Any:
    """Stack or concatenate wrappers into one column."""
    holders = []
    for part in tensors:
        if not isinstance(part, WRAPPERS):
            raise EntryTypeError(f"expected only wrapped objects, got {type(part).__name__}.")
        column = _alias(part._as_stack(part.batch_size), objects.NonTensorStack)
        holders.append(Node._plain._make({"objects": column}, part.batch_size, None, None))
    return _column(find(join(holders, dim), ("objects",)))


def _column(column: objects.NonTensorStack) -> NonTensorStack:
    return _alias(column, NonTensorStack)  # type: ignore[no-any-return]


def _alias(column: objects.NonTensorStack, cls: type[objects.NonTensorStack]) -> Any:
    """The same column in another class, so that a write to one is seen in both."""
    alias = object.__new__(cls)
    alias._arena, alias._seen, alias._masks = column._arena, column._seen, column._own_masks()
    return alias
