"""Python objects: one for each row, or one for the whole batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Size, Tensor

from tdinterop._entries.base import Entry, Nested, nest, unnest
from tdinterop._entries.coding import Decoder, Encoder
from tdinterop._entries.equality import same_object
from tdinterop._entries.leaves import Kept
from tdinterop._entries.pool import Box, Pool, count
from tdinterop._entries.writes import Writes, assign, check_writable
from tdinterop._errors import BatchError, EntryTypeError, LockedError
from tdinterop._plans.dims import NO_BATCH, SizeLike, check_rows, to_size
from tdinterop._plans.indexing import Index, plan_index, plan_region
from tdinterop._plans.ops import JoinOp, ReduceOp, Region, RowOp, ValueOp
from tdinterop._torch_private import is_view, outside_graph

_MISREAD = (list, Tensor, np.ndarray)  # Bare, these would come back as another kind.


class _Objects(Entry):
    """What both object kinds have in common."""

    __slots__ = ()
    _numeric = False

    def _column(self, shape: Size) -> NonTensorStack:
        raise self._undefined("making a column")

    def _leaves(self) -> tuple[list[Any], Any]:
        return [], Kept(self)

    def _to_column(self, part: Any, shape: Size) -> NonTensorStack:
        if isinstance(part, _Objects):
            return part._column(shape)
        if isinstance(part, Tensor) and part.shape == (*shape, 0):
            # A sample's empty list was read as numbers, for want of an item to go by.
            return NonTensorStack._of([[] for _ in range(shape.numel())], shape)
        raise self._mismatch(part)

    def _compare(self, other: Any, op: ValueOp, shape: Size) -> Tensor:
        assert op.on_objects is not None
        mine, theirs = self._column(shape), self._to_column(other, shape)
        check_rows(theirs.batch_size, mine.batch_size)
        results = list(map(op.on_objects, mine._flat(), theirs._flat()))
        return torch.tensor(results, dtype=torch.bool, device="cpu").view(mine.batch_size)


class NonTensorStack(_Objects):
    """One Python object for each row, such as a column of strings.

    It is an index tensor over a pool of objects, so it follows the rows by the same functions
    as tensors do. The objects themselves are never copied.
    """

    __slots__ = ("_index", "_pool")
    _label = "a NonTensorStack"
    _precedence = 3

    def __init__(self, *objects: Any) -> None:
        rows = [item.data if isinstance(item, NonTensorData) else item for item in objects]
        self._index = count(Size([len(rows)]))
        self._pool = Pool(Box(rows), self._index)

    @staticmethod
    def from_list(objects: Sequence[Any], batch_size: SizeLike | None = None) -> NonTensorStack:
        """Make a column from a list, or from nested lists whose lengths are `batch_size`."""
        batch = Size([len(objects)]) if batch_size is None else to_size(batch_size)
        return NonTensorStack._of(unnest(list(objects), batch), batch)

    @property
    def batch_size(self) -> Size:
        """How the objects are arranged."""
        return self._index.shape

    def tolist(self) -> Any:
        """The objects, as a list with one level for each dim."""
        return nest(self._flat(), self._index.shape)

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: Index) -> Any:
        op = plan_index(self.batch_size, index)
        return self._map_rows(op, op.batch)._view()

    def __setitem__(self, index: Index, value: Any) -> None:
        region, writes = plan_region(self.batch_size, index), Writes()
        source = self._accept(value, region.read.batch, region.read.rank)
        self._write(region, source, writes)
        writes.commit()

    def __repr__(self) -> str:
        shown = ", ".join(f"{item!r:.40}" for item in self._pool.take(self._index.flatten()[:5]))
        more = ", ..." if self._index.numel() > 5 else ""
        return f"NonTensorStack([{shown}{more}], batch_size={list(self.batch_size)})"

    @staticmethod
    def _of(objects: Sequence[Any], shape: Size) -> NonTensorStack:
        """A column of flat `objects`, which it keeps."""
        return NonTensorStack._over(Box(objects), count(shape))

    @staticmethod
    def _over(box: Box, index: Tensor, pool: Pool | None = None) -> NonTensorStack:
        entry = object.__new__(NonTensorStack)
        entry._index = index
        entry._pool = pool or Pool(box, index)
        return entry

    def _flat(self) -> list[Any]:
        return self._pool.take(self._index)

    def _column(self, shape: Size) -> NonTensorStack:
        return self

    def _item(self) -> Any:
        return self.tolist()

    def _export(self) -> Any:
        inner = [i for item in self._flat() for i in (item if type(item) is list else [item])]
        misread = inner and all(isinstance(item, (Number, *_MISREAD)) for item in inner)
        return self if misread and self._index.ndim else self.tolist()

    def _view(self) -> Any:
        return self if self._index.ndim else self.tolist()

    def _describe(self, rank: int) -> str:
        # The first rows stand for all, so that a long column is not read.
        types = {type(item).__name__ for item in self._pool.take(self._index.flatten()[:32])}
        types -= {"NoneType"}
        name = types.pop() if len(types) == 1 else "object"
        return f"{name}[{', '.join(map(str, self.batch_size[rank:]))}]"

    def _is_contiguous(self) -> bool:
        return self._index.is_contiguous()

    def _shape(self) -> Size | None:
        if self._index.ndim:
            return self._index.shape
        value = self.tolist()
        return Size([len(value)]) if isinstance(value, list) else None

    def _difference(self, other: NonTensorStack, compare: Any) -> str | None:
        if self.batch_size != other.batch_size:
            return f"expected the shape {list(other.batch_size)}, got {list(self.batch_size)}."
        for row, (mine, theirs) in enumerate(zip(self._flat(), other._flat(), strict=True)):
            if not same_object(mine, theirs):
                return f"expected {theirs!r:.80} in row {row}, got {mine!r:.80}."
        return None

    def _as_rows(self, batch: Size) -> list[Any] | None:
        value = self.tolist() if batch and not self._index.ndim else None
        return value if isinstance(value, list) else None

    def _fit(self, batch: Size) -> Any:
        if len(batch) > self._index.ndim:
            # The container has gained batch dims, so lists among the objects are read as rows.
            return to_objects(self.tolist(), batch)
        check_rows(self._index.shape, batch)
        return self

    def _map_rows(self, op: RowOp, batch: Size) -> NonTensorStack:
        index = op.fn(self._index)
        if op.blank:
            return self._over(Box([None]), index)
        if op.view and is_view(index, self._index):
            return self._over(self._pool.box, index, self._pool)
        return self._over(self._pool.box, index)

    def _map_values(self, op: ValueOp, operands: Sequence[Any]) -> Any:
        if op.batch is not None:
            raise rows_cannot_follow(self)
        if op.on_objects is not None and operands:
            return self._compare(operands[0], op, self.batch_size)
        # A later write must reach this column exactly when it reaches the tensors beside it.
        return self if op.view else self._over(self._pool.box, _copy(self._index))

    def _reduce(self, op: ReduceOp, batch: Size) -> NonTensorStack | None:
        return self._over(self._pool.box, _copy(self._index)) if op.keeps_rows else None

    def _join(self, parts: list[Any], op: JoinOp, batch: Size) -> Any:
        extra = batch[len(op.batch) :]
        dense = [part for part in parts if type(part) is Tensor]
        empty = [p for p in parts if isinstance(p, NonTensorStack) and not p._index.numel()]
        if dense and len(dense) + len(empty) == len(parts):
            # An empty list under no rows was read as objects, for want of an item to go by.
            row = dense[0].shape[op.rank :]
            sized = zip(parts, op.sizes, strict=True)
            return op.fn(
                [p if type(p) is Tensor else dense[0].new_empty(s + row) for p, s in sized]
            )
        columns = [self._to_column(p, s + extra) for p, s in zip(parts, op.sizes, strict=True)]
        rank = op.rank + len(extra)
        if any(column.batch_size[rank:] != self.batch_size[rank:] for column in columns):
            columns = [column._ragged(rank) for column in columns]
        box = columns[0]._pool.box
        if all(column._pool.box is box for column in columns):
            return self._over(box, op.fn([column._index for column in columns]))
        if torch.compiler.is_compiling():
            box = Box(None, [(column._pool.box, column._index.clone()) for column in columns])
        else:
            box = Box([item for column in columns for item in column._flat()])
        sizes = [column._index.numel() for column in columns]
        ids = count(Size([sum(sizes)])).split_with_sizes(sizes)
        indices = [part.view(c.batch_size) for part, c in zip(ids, columns, strict=True)]
        return self._over(box, op.fn(indices))

    def _ragged(self, rank: int) -> NonTensorStack:
        shape = self.batch_size[:rank]
        return self if shape == self.batch_size else self._of(unnest(self.tolist(), shape), shape)

    def _accept(self, value: Any, batch: Size, rank: int) -> Any:
        return to_objects(value, batch + self.batch_size[rank:])

    def _write(self, region: Region, source: Any, writes: Writes) -> None:
        shape = region.read.batch + self.batch_size[region.read.rank :]
        column = self._to_column(source, shape)
        if column.batch_size != shape:
            raise BatchError(f"expected {list(shape)} objects, got {list(column.batch_size)}.")
        objects, pool = column._flat(), self._pool
        if pool.frozen:
            if all(map(same_object, objects, pool.take(region.read.fn(self._index)))):
                return
            raise LockedError(
                "Python objects cannot be written in a file or in shared memory, where nobody "
                "else would see it. Use clone() first, or store numbers."
            )
        check_writable(self._index)
        writes.then(lambda: assign(self._index, region.index, count(shape) + pool.add(objects)))

    def _freeze(self) -> None:
        self._pool.frozen = True

    def _encode(self, encoder: Encoder) -> Any:
        return {"kind": "column", "data": encoder.column(self._pool.box.open(), self._index)}

    @staticmethod
    def _decode(description: dict[str, Any], decoder: Decoder) -> NonTensorStack:
        objects, index = decoder.column(description["data"])
        return NonTensorStack._over(Box(objects), index)


class NonTensorData(_Objects):
    """One Python object for the whole batch, such as a file name or a configuration."""

    __slots__ = ("_batch_size", "_box")
    _label = "a NonTensorData"
    _precedence = 2

    def __init__(self, data: Any, batch_size: SizeLike | None = None) -> None:
        self._box = Box(data)
        self._batch_size = NO_BATCH if batch_size is None else to_size(batch_size)

    @property
    def data(self) -> Any:
        """The object."""
        return self._box.value

    @property
    def batch_size(self) -> Size:
        """The batch size of the container that holds this."""
        return self._batch_size

    def __eq__(self, other: object) -> bool:
        return same_object(self.data, other.data if isinstance(other, NonTensorData) else other)

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"NonTensorData({self.data!r}, batch_size={list(self._batch_size)})"

    def _column(self, shape: Size) -> NonTensorStack:
        return NonTensorStack._over(
            Box([self.data]), torch.zeros(shape, dtype=torch.int64, device="cpu")
        )

    def _item(self) -> Any:
        return self.data

    def _view(self) -> Any:
        return self if self._batch_size else self.data

    def _export(self) -> Any:
        return self if isinstance(self.data, (*_MISREAD, Number, Mapping, tuple)) else self.data

    def _describe(self, rank: int) -> str:
        text = " ".join(repr(self.data).split())
        return text if len(text) <= 40 else f"{text[:37]}..."

    def _is_whole(self) -> bool:
        return True

    def _difference(self, other: NonTensorData, compare: Any) -> str | None:
        return None if self == other else f"expected {other.data!r:.80}, got {self.data!r:.80}."

    def _fit(self, batch: Size) -> NonTensorData:
        entry = object.__new__(NonTensorData)
        entry._box, entry._batch_size = self._box, batch
        return entry

    def _map_rows(self, op: RowOp, batch: Size) -> NonTensorData:
        return self._fit(batch)

    def _map_values(self, op: ValueOp, operands: Sequence[Any]) -> Any:
        if op.on_objects is not None and operands:
            return self._compare(operands[0], op, self._batch_size)
        return self

    def _reduce(self, op: ReduceOp, batch: Size) -> NonTensorData:
        return self._fit(batch)

    def _join(self, parts: list[Any], op: JoinOp, batch: Size) -> Any:
        if all(isinstance(part, NonTensorData) for part in parts):
            if all(part._box is self._box for part in parts):
                return self._fit(batch)
            if torch.compiler.is_compiling():
                return outside_graph(self._join, parts, op, batch)
            if all(part == self for part in parts):
                return self._fit(batch)
        return self._column(self._batch_size)._join(parts, op, batch)

    def _accept(self, value: Any, batch: Size, rank: int) -> Any:
        if isinstance(self.data, list) and not isinstance(value, (Entry, Nested)):
            return NonTensorData(value)
        return (
            to_objects(value, batch) if batch or isinstance(value, Entry) else NonTensorData(value)
        )

    def _write(self, region: Region, source: Any, writes: Writes) -> Entry | None:
        if not isinstance(source, _Objects):
            raise self._mismatch(source)
        if isinstance(source, NonTensorData) and source._box is self._box:
            return None
        values = source._flat() if isinstance(source, NonTensorStack) else [source._item()]
        others = [value for value in values if not same_object(value, self.data)]
        if not others:
            return None
        if region.index is None:
            return source._map_values(ValueOp(torch.clone), ())._fit(self._batch_size)  # type: ignore[no-any-return]
        raise BatchError(
            f"holds {self.data!r:.60} for the whole batch, so some rows cannot be given "
            f"{others[0]!r:.60}. Make it a column first: td[key] = [td[key]] * len(td)."
        )

    def _encode(self, encoder: Encoder) -> Any:
        return {"kind": "object", "data": encoder.value(self.data)}

    @staticmethod
    def _decode(description: dict[str, Any], decoder: Decoder) -> NonTensorData:
        return NonTensorData(decoder.value(description["data"]))


def to_objects(value: Any, batch: Size) -> Any:
    """Keep a value as Python objects: a list is a column, and anything else is one object."""
    if isinstance(value, (Entry, Tensor, np.ndarray)):
        return value
    if isinstance(value, Nested):
        raise EntryTypeError("expected Python objects, got a container. set() replaces an entry.")
    if not batch:
        return NonTensorStack._of([value], batch)
    if isinstance(value, list):
        return NonTensorStack._of(unnest(value, batch), batch)
    return NonTensorData(value)._fit(batch)


def rows_cannot_follow(entry: Entry | type[Entry]) -> BatchError:
    """The error for a function on tensors that changes the batch size."""
    return BatchError(
        f"the rows of {entry._label} cannot follow a function that changes the batch size. "
        "Use the container's own indexing and shape methods, or exclude() first."
    )


def _copy(index: Tensor) -> Tensor:
    return index.clone(memory_format=torch.contiguous_format)
