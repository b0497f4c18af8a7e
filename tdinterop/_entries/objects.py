"""Python objects: one for each row, or one for the whole batch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Size, Tensor

from tdinterop._entries.arena import Arena, follow, mode_of
from tdinterop._entries.base import Buffers, Entry, Leaf, Nested, Wrapper, nest, unnest
from tdinterop._entries.equality import same_object
from tdinterop._entries.pool import Box, count, take
from tdinterop._entries.writes import Writes, assign, check_writable
from tdinterop._errors import BatchError, EntryTypeError, LockedError
from tdinterop._plans.devices import upload
from tdinterop._plans.dims import NO_BATCH, SizeLike, check_rows, to_size
from tdinterop._plans.indexing import Index, plan_index, plan_region
from tdinterop._plans.ops import CLONE, JoinOp, ReduceOp, Region, RowOp, SplitOp, ValueOp
from tdinterop._torch_private import is_view, outside_graph

_SLACK = 2  # A pool may hold this many objects for each row that it has.


class _Objects(Entry):
    """What both object kinds have in common."""

    __slots__ = ()
    _numeric = False

    def _as_stack(self, shape: Size) -> NonTensorStack:
        raise self._undefined("making a column")

    def _to_stack(self, part: Leaf, shape: Size) -> NonTensorStack:
        if isinstance(part, _Objects):
            return part._as_stack(shape)
        if isinstance(part, Tensor) and part.shape == (*shape, 0):
            # A sample's empty list was read as numbers, for want of an item to go by.
            return NonTensorStack._of([[] for _ in range(shape.numel())], shape)
        raise self._mismatch(part)

    def _compare(self, other: Leaf, op: ValueOp, shape: Size) -> Tensor:
        assert op.on_objects is not None
        mine, theirs = self._as_stack(shape), self._to_stack(other, shape)
        check_rows(theirs.batch_size, mine.batch_size)
        results = list(map(op.on_objects, mine._flat(), theirs._flat()))
        flags = torch.tensor(results, dtype=torch.bool, device="cpu").view(mine.batch_size)
        return flags if op.home is None else upload(flags, op.home)


class NonTensorStack(_Objects, Wrapper):
    """One Python object for each row, such as a column of strings.

    It is an index tensor over a pool of objects, so it follows the rows by the same functions
    as tensors do. The objects themselves are never copied.

    In a container, a list of strings becomes one by itself. Use it for a list that would be read
    otherwise, such as one of numbers.

    Args:
        *objects: One for each row. `from_list` takes a list, and gives several dims.

    Examples:
        >>> td = TensorDict(id=NonTensorStack(1001, 1002), batch_size=[2])
        >>> td.flip(0)["id"]
        [1002, 1001]
    """

    __slots__ = ("_arena", "_seen")
    _name = "column"
    _label = "a NonTensorStack"
    _precedence = 3

    _arena: Arena[Box]
    _seen: tuple[int, Box, Tensor]  # A generation, with its objects and this column's index.

    def __init__(self, *objects: Any) -> None:
        box, index = Box(_unwrapped(objects)), count(Size([len(objects)]))
        self._arena, self._seen = Arena(box, index, 0), (0, box, index)

    @staticmethod
    def from_list(objects: Sequence[Any], batch_size: SizeLike | None = None) -> NonTensorStack:
        """Make a column from a list, or from nested lists whose lengths are `batch_size`.

        Args:
            objects: One for each row. They are not copied.
            batch_size: By default there is one dim, and an inner list is one row's object.

        Raises:
            RuntimeError: If the lists' lengths are not `batch_size`.

        Examples:
            >>> tags = [["a", "b"], ["c", "d"]]
            >>> NonTensorStack.from_list(tags)[1], NonTensorStack.from_list(tags, [2, 2])[1, 0]
            (['c', 'd'], 'c')
        """
        batch = Size([len(objects)]) if batch_size is None else to_size(batch_size)
        return NonTensorStack._of(_unwrapped(unnest(list(objects), batch)), batch)

    @property
    def batch_size(self) -> Size:
        """How the objects are arranged."""
        return self._seen[2].shape

    def tolist(self) -> Any:
        """The objects, as a list with one level for each dim.

        Examples:
            >>> NonTensorStack("a", "b", "c")[[2, 0]].tolist()
            ['c', 'a']
        """
        return nest(self._flat(), self.batch_size)

    def __len__(self) -> int:
        return len(self._seen[2])

    def __getitem__(self, index: Index) -> Any:
        op = plan_index(self.batch_size, index)
        part = self._map_rows(op, op.batch)
        self._pass_masks(part, op)
        return part._view()

    def __setitem__(self, index: Index, value: Any) -> None:
        region, writes = plan_region(self.batch_size, index), Writes()
        source = to_objects(value, region.read.batch + self.batch_size[region.read.rank :])
        self._write(region, source, writes)
        if self._own_masks()[0] is not None:
            valid = [item is not None for item in self._to_stack(source, region.read.batch)._flat()]
            self._write_valid(
                region,
                torch.tensor(valid, dtype=torch.bool, device="cpu").view(region.read.batch),
                writes,
            )
        writes.commit()

    def __eq__(self, other: object) -> bool:
        """Whether all objects equal those of a list or another column, as for two lists."""
        if isinstance(other, (str, int, float)):
            raise EntryTypeError("to compare each row's object, write td.column(key) == value.")
        return same_object(
            self.tolist(), other.tolist() if isinstance(other, NonTensorStack) else other
        )

    def __hash__(self) -> int:
        return id(self)  # It may change, so it is a key by its identity, as a tensor is.

    def __repr__(self) -> str:
        shown = ", ".join(f"{item!r:.40}" for item in self._first(5))
        more = ", ..." if self.batch_size.numel() > 5 else ""
        return f"NonTensorStack([{shown}{more}], batch_size={list(self.batch_size)})"

    @staticmethod
    def _of(objects: list[Any], shape: Size) -> NonTensorStack:
        """A column of flat `objects`, which it keeps."""
        return NonTensorStack._over(Box(objects), count(shape))

    @staticmethod
    def _over(box: Box, index: Tensor) -> NonTensorStack:
        """A column that owns its index."""
        entry = object.__new__(NonTensorStack)
        entry._arena, entry._seen = Arena(box, index, 0), (0, box, index)
        return entry

    @staticmethod
    def _copy_of(box: Box, index: Tensor) -> NonTensorStack:
        """Like `_over`, but it lets go of a file, or of a pool that is mostly of other rows."""
        if torch.compiler.is_compiling():
            return NonTensorStack._over(box, index)
        pool = box.open()
        # Items of a pool never change, so sharing one is safe.
        if type(pool) is list and len(pool) <= _SLACK * index.numel():
            return NonTensorStack._over(box, index)
        return NonTensorStack._of(take(pool, index), index.shape)

    def _read(self) -> tuple[int, Box, Tensor]:
        """The generation, pool and index, which go together whatever another thread writes."""
        seen, state = self._seen, self._arena.state
        if seen[0] != state[0]:
            with mode_of(state[2]):
                seen = self._seen = (state[0], state[1], follow(seen[2], state[2]))
        return seen

    def _copy(self) -> NonTensorStack:
        _, box, index = self._read()
        return self._copy_of(box, index.clone(memory_format=torch.contiguous_format))

    def _first(self, rows: int) -> list[Any]:
        """A few objects, so that a long column is not read."""
        _, box, index = self._read()
        return take(box.open(), index.flatten()[:rows])

    def _flat(self) -> list[Any]:
        _, box, index = self._read()
        return take(box.open(), index)

    def _to_buffers(self) -> Buffers:
        _, box, index = self._read()
        return Buffers(NonTensorStack, None, index, box, self)

    @classmethod
    def _from_buffers(cls, buffers: Buffers) -> Leaf:
        assert buffers.index is not None
        return cls._over(buffers.extra, buffers.index) if buffers.source is None else buffers.source

    def _as_stack(self, shape: Size) -> NonTensorStack:
        return self

    def _item(self) -> Any:
        return self.tolist()

    def _view(self) -> Any:
        return self if self.batch_size else self.tolist()

    def _shape(self) -> Size | None:
        if self.batch_size:
            return self.batch_size
        value = self.tolist()
        return Size([len(value)]) if isinstance(value, list) else None

    def _fit(self, batch: Size) -> Leaf:
        if len(batch) > len(self.batch_size):
            # The container has gained batch dims, so lists among the objects are read as rows.
            fitted: Leaf = to_objects(self.tolist(), batch)
            return fitted
        check_rows(self.batch_size, batch)
        return self

    def _map_rows(self, op: RowOp, batch: Size) -> NonTensorStack:
        generation, box, old = self._read()
        index = op.fn(old)
        if op.blank:
            return self._over(Box([None]), index)
        if not (op.view and is_view(index, old)):
            return self._copy_of(box, index)
        entry = object.__new__(NonTensorStack)
        entry._arena, entry._seen = self._arena, (generation, box, index)
        return entry

    def _split(self, op: SplitOp, batches: list[Size]) -> Sequence[Leaf]:
        generation, box, index = self._read()
        parts = []
        for part in op.fn(index):
            parts.append(object.__new__(NonTensorStack))
            parts[-1]._arena, parts[-1]._seen = self._arena, (generation, box, part)
        return parts

    def _map_values(self, op: ValueOp, operands: Sequence[Leaf]) -> Any:
        if op.batch is not None:
            raise rows_cannot_follow(self)
        if op.on_objects is not None and operands:
            return self._compare(operands[0], op, self.batch_size)
        # A later write must reach this column exactly when it reaches the tensors beside it.
        return self if op.view else self._copy()

    def _reduce(self, op: ReduceOp, batch: Size) -> NonTensorStack | None:
        return self._copy() if op.keeps_rows else None

    def _join(self, parts: Sequence[Leaf], op: JoinOp, batch: Size) -> Leaf:
        extra = batch[len(op.batch) :]
        dense = [part for part in parts if type(part) is Tensor]
        empty = [p for p in parts if isinstance(p, NonTensorStack) and not p.batch_size.numel()]
        if dense and len(dense) + len(empty) == len(parts):
            # An empty list under no rows was read as objects, for want of an item to go by.
            row = dense[0].shape[op.rank :]
            sized = zip(parts, op.sizes, strict=True)
            return op.fn(
                [p if type(p) is Tensor else dense[0].new_empty(s + row) for p, s in sized]
            )
        columns = [self._to_stack(p, s + extra) for p, s in zip(parts, op.sizes, strict=True)]
        rank = op.rank + len(extra)
        if any(column.batch_size[rank:] != self.batch_size[rank:] for column in columns):
            columns = [column._as_lists(rank) for column in columns]
        states = [column._read() for column in columns]
        box = states[0][1]
        if all(state[1] is box for state in states):
            return self._copy_of(box, op.fn([state[2] for state in states]))
        if torch.compiler.is_compiling():
            box = Box(None, [(state[1], state[2].clone()) for state in states])
        else:
            box = Box([item for column in columns for item in column._flat()])
        sizes = [column.batch_size.numel() for column in columns]
        ids = count(Size([sum(sizes)])).split_with_sizes(sizes)
        indices = [part.view(c.batch_size) for part, c in zip(ids, columns, strict=True)]
        return self._over(box, op.fn(indices))

    def _as_lists(self, rank: int) -> NonTensorStack:
        """One object for each position in the first `rank` dims: a list, if more dims follow."""
        shape = self.batch_size[:rank]
        return self if shape == self.batch_size else self._of(unnest(self.tolist(), shape), shape)

    def _accept(self, value: object, batch: Size, rank: int) -> object:
        return to_objects(value, batch + self.batch_size[rank:])

    def _write(self, region: Region, source: Leaf, writes: Writes) -> None:
        shape = region.read.batch + self.batch_size[region.read.rank :]
        column = self._to_stack(source, shape)
        if column.batch_size != shape:
            raise BatchError(f"expected {list(shape)} objects, got {list(column.batch_size)}.")
        objects, (_, box, index) = column._flat(), self._read()
        if self._arena.frozen:
            if all(map(same_object, objects, take(box.open(), region.read.fn(index)))):
                return
            raise LockedError(
                "Python objects cannot be written in a file or in shared memory, where nobody "
                "else would see it. Use clone() first, or store numbers."
            )
        check_writable(index)

        def point_rows() -> None:
            ids = count(shape) + _append(self._arena, objects)
            assign(self._read()[2], region.index, ids)

        writes.then(point_rows)

    def _freeze(self) -> None:
        self._arena.frozen = True


class NonTensorData(_Objects):
    """One Python object for the whole batch, such as a file name or a configuration.

    Args:
        data: Any object. It is kept as it is, also a list or a number.
        batch_size: Not needed, since a container gives it its own.

    Examples:
        >>> td = TensorDict(classes=NonTensorData(["cat", "dog"]), batch_size=[2])
        >>> td[1:]["classes"]
        ['cat', 'dog']
    """

    __slots__ = ("_batch_size", "_box")
    _name = "object"
    _label = "a NonTensorData"
    _whole = True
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

    def __bool__(self) -> bool:
        return bool(self.data)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        # NumPy would wrap it in an array with no dims.
        raise EntryTypeError("a NonTensorData is no array. Convert its .data.")

    def __repr__(self) -> str:
        return f"NonTensorData({self.data!r}, batch_size={list(self._batch_size)})"

    def _as_stack(self, shape: Size) -> NonTensorStack:
        return NonTensorStack._over(
            Box([self.data]), torch.zeros(shape, dtype=torch.int64, device="cpu")
        )

    def _to_buffers(self) -> Buffers:
        return Buffers(NonTensorData, None, None, self._box, self)

    @classmethod
    def _from_buffers(cls, buffers: Buffers) -> Leaf:
        return cls(buffers.extra.value) if buffers.source is None else buffers.source

    def _item(self) -> Any:
        return self.data

    def _view(self) -> Any:
        return self if self._batch_size else self.data

    def _fit(self, batch: Size) -> NonTensorData:
        entry = object.__new__(NonTensorData)
        entry._box, entry._batch_size = self._box, batch
        return entry

    def _map_rows(self, op: RowOp, batch: Size) -> NonTensorData:
        return self._fit(batch)

    def _map_values(self, op: ValueOp, operands: Sequence[Leaf]) -> Any:
        if op.on_objects is not None and operands:
            return self._compare(operands[0], op, self._batch_size)
        return self

    def _reduce(self, op: ReduceOp, batch: Size) -> NonTensorData:
        return self._fit(batch)

    def _join(self, parts: Sequence[Leaf], op: JoinOp, batch: Size) -> Leaf:
        if all(isinstance(part, NonTensorData) for part in parts):
            if all(isinstance(p, NonTensorData) and p._box is self._box for p in parts):
                return self._fit(batch)
            if torch.compiler.is_compiling():
                return outside_graph(self._join, parts, op, batch)  # type: ignore[no-any-return]
            if all(part == self for part in parts):
                return self._fit(batch)
        return self._as_stack(self._batch_size)._join(parts, op, batch)

    def _accept(self, value: object, batch: Size, rank: int) -> object:
        if isinstance(self.data, list) and not isinstance(value, (Entry, Nested)):
            return NonTensorData(value)
        return (
            to_objects(value, batch) if batch or isinstance(value, Entry) else NonTensorData(value)
        )

    def _write(self, region: Region, source: Leaf, writes: Writes) -> Entry | None:
        if not isinstance(source, _Objects):
            raise self._mismatch(source)
        if isinstance(source, NonTensorData) and source._box is self._box:
            return None
        values = source._flat() if isinstance(source, NonTensorStack) else [source._item()]
        others = [value for value in values if not same_object(value, self.data)]
        if not others:
            return None
        if region.index is None:
            return source._map_values(CLONE, ())._fit(self._batch_size)  # type: ignore[no-any-return]
        raise BatchError(
            f"holds {self.data!r:.60} for the whole batch, so some rows cannot be given "
            f"{others[0]!r:.60}. Make it a column first: td[key] = [td[key]] * len(td)."
        )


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


def holds_only_none(leaf: Leaf) -> bool:
    """Whether a column has never held another object. Its latest ones are looked at first."""
    pool = leaf._read()[1].open() if isinstance(leaf, NonTensorStack) else None
    return type(pool) is list and bool(pool) and all(item is None for item in reversed(pool))


def rows_cannot_follow(entry: Entry | type[Entry]) -> BatchError:
    """The error for a function on tensors that changes the batch size."""
    return BatchError(
        f"the rows of {entry._label} cannot follow a function that changes the batch size. "
        "Use the container's own indexing and shape methods, or exclude() first."
    )


def _unwrapped(objects: Iterable[Any]) -> list[Any]:
    return [item.data if isinstance(item, NonTensorData) else item for item in objects]


def _append(arena: Arena[Box], objects: list[Any]) -> int:
    """Add objects to a column's pool, and give the position of the first."""
    generation, box, root, _ = arena.state
    # The first pool may be a file's or a copy's too. A later one is replaced to let go of
    # overwritten objects, or a replay buffer would grow for ever.
    if not generation or len(box.value) > _SLACK * root.numel():
        box = Box(take(box.open(), root))
        arena.publish(box, count(root.shape), 0)
    box.value.extend(objects)
    return len(box.value) - len(objects)
