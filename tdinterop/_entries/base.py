"""The primitives that every kind of entry implements. Methods are built from these alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Size, Tensor

from tdinterop._disguises.fields import Opaque
from tdinterop._entries.spec import Spec
from tdinterop._entries.writes import Writes
from tdinterop._errors import BatchError, EntryTypeError
from tdinterop._plans.dims import check_rows
from tdinterop._plans.ops import JoinOp, ReduceOp, Region, RowOp, SplitOp, ValueOp


class _Absent:
    def __repr__(self) -> str:
        return "<not given>"


ABSENT: Any = _Absent()


class Nested:
    """The base of all containers, by which this layer tells one from other objects."""

    __slots__ = ()


@dataclass(slots=True)
class Buffers:
    """A leaf taken apart, with no copy. Every flattening of a container is built on this.

    | kind | `values` | `index` | `extra` |
    | --- | --- | --- | --- |
    | a tensor, an unbatched tensor | it | | |
    | ragged rows | the flat buffer | the layout | the rows' tensor subclasses |
    | a column of objects | | each row's place | the `Box` of objects |
    | one object, a placeholder | | | its `Box` |
    """

    kind: type[Entry]
    values: Tensor | None = None  # The user's numbers.
    index: Tensor | None = None  # On the CPU, with the batch's shape in front.
    extra: Any = None
    source: Entry | None = None  # The entry that these came from, with no spec or masks.
    spec: Spec | None = None
    valid_rows: Tensor | None = None
    valid_items: Leaf | None = None
    ragged_dim: int = 0


class Entry(Opaque):
    """One kind of entry.

    A container stores tensors and nested containers bare, and any other kind as an `Entry`. A
    primitive returns what is to be stored. Its `batch` is the batch size of the container that
    will hold the result, which in a nested container can be longer than the op's.
    """

    __slots__ = ()

    _name: ClassVar[str]  # What the manifest calls this kind, for ever.
    _label: ClassVar[str]  # What messages call it.
    _precedence: ClassVar[int] = 0  # In a join of different kinds, the highest one decides.
    _numeric: ClassVar[bool] = True  # Whether casts and maths apply.
    _whole: ClassVar[bool] = False  # Whether it is one value for the whole batch.

    def _to_buffers(self) -> Buffers:
        """The parts that the entry is made of."""
        raise self._undefined("flattening")

    @classmethod
    def _from_buffers(cls, buffers: Buffers) -> Leaf:
        """The reverse of `_to_buffers`, where the values may have been replaced."""
        raise EntryTypeError(f"{cls._label} cannot be rebuilt. Use exclude() first.")

    def _item(self) -> Any:
        """What `td[key]` gives."""
        return self._view()

    def _view(self) -> Any:
        """What `get`, `items` and `values` give."""
        return self

    def _shape(self) -> Size | None:
        """The shape that a batch size can be read from; None for a whole-batch entry."""
        return None

    def _fit(self, batch: Size) -> Leaf:
        """This entry as a container of size `batch` stores it, or an error."""
        shape = self._shape()
        if shape is not None:
            check_rows(shape, batch)
        return self

    def _map_rows(self, op: RowOp, batch: Size) -> Leaf:
        """The rows after an index, a reshape or a repeat."""
        raise self._undefined("moving rows")

    def _split(self, op: SplitOp, batches: list[Size]) -> Sequence[Leaf]:
        """Views of several parts at once."""
        return [self._map_rows(*part) for part in zip(op.parts(), batches, strict=True)]

    def _map_values(self, op: ValueOp, operands: Sequence[Leaf]) -> Any:
        """What the op's function makes of the values. A user's may give anything."""
        raise self._undefined("maths")

    def _reduce(self, op: ReduceOp, batch: Size) -> Leaf | None:
        """The reduced entry, or None to leave it out."""
        raise self._undefined("reducing")

    def _join(self, parts: Sequence[Leaf], op: JoinOp, batch: Size) -> Leaf:
        """Join `parts`, among which this entry has the highest precedence."""
        raise self._undefined("joining")

    def _accept(self, value: object, batch: Size, rank: int) -> object:
        """Read a bare value that is to be written over this entry, if the kind decides how."""
        return value

    def _write(self, region: Region, source: Leaf, writes: Writes) -> Leaf | None:
        """Check a write and queue it. Return an entry only if it must replace this one."""
        raise self._undefined("writing")

    def _freeze(self) -> None:
        """From now on, refuse the writes that a file or another process would miss."""

    def _grad_leaves(self) -> list[Tensor]:
        """The tensors whose `requires_grad` and `grad` are this entry's own."""
        values = self._to_buffers().values
        return [] if values is None else [values]

    def _undefined(self, action: str) -> Exception:
        return EntryTypeError(f"{action} is not defined on {self._label}. Use exclude() first.")

    def _mismatch(self, other: object) -> Exception:
        label = other._label if isinstance(other, Entry) else f"a {type(other).__name__}"
        return BatchError(
            f"expected an entry that goes with {self._label}, got "
            f"{'a container' if isinstance(other, Nested) else label}. "
            "Give the key the same kind of value everywhere. One that begins with None holds "
            "objects: for numbers, begin with set(key, zeros, valid=False)."
        )


# What a container stores under a key, unless that is a nested container.
Leaf: TypeAlias = Tensor | Entry


class Wrapper(Entry):
    """An entry with rows that users index and write themselves, without its container."""

    __slots__ = ("_masks",)

    # Those that the container has for it, once it has handed it out. A write must reach them too.
    _masks: tuple[Tensor | None, Any]

    def _own_masks(self) -> tuple[Tensor | None, Any]:
        return getattr(self, "_masks", (None, None))

    def _pass_masks(self, part: Wrapper, op: RowOp) -> None:
        """Give a view the masks of its rows."""
        rows, items = self._own_masks()
        if op.view and (rows is not None or items is not None):
            fits = rows is not None and rows.ndim == op.rank
            part._masks = (
                op.fn(rows) if rows is not None and fits else None,
                None if items is None else items._map_rows(op, op.batch),
            )

    def _write_valid(self, region: Region, valid: Tensor, writes: Writes) -> None:
        """Queue whether the written rows are null."""
        rows = self._own_masks()[0]
        if rows is not None:
            if rows.ndim != region.read.rank:
                raise BatchError("has nulls in fewer dims. Write through its container.")
            writes.copy(rows, region.index, valid)


def describe_tensor(dtype: torch.dtype, dims: Sequence[object]) -> str:
    """Such as `f32[3, 4]`."""
    name = str(dtype).removeprefix("torch.")
    for long, short in [("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i")]:
        name = name.replace(long, short)
    return f"{name.replace('complex', 'c')}[{', '.join(map(str, dims))}]"


def nest(items: list[Any], shape: Sequence[int]) -> Any:
    """Arrange flat items as nested lists; with no dims, the one item."""
    if not shape:
        return items[0]
    for dim in range(len(shape) - 1, 0, -1):
        size = shape[dim]
        items = [items[i * size : (i + 1) * size] for i in range(Size(shape[:dim]).numel())]
    return items


def unnest(rows: list[Any], batch: Sequence[int]) -> list[Any]:
    """The items of nested lists whose lengths are `batch`."""
    items = [rows]
    for size in batch:
        level, items = items, []
        for part in level:
            if not isinstance(part, list) or len(part) != size:
                came = f"{len(part)} items" if isinstance(part, list) else f"{part!r:.40}"
                raise BatchError(
                    f"expected a list of {size} items for the batch size {list(batch)}, got "
                    f"{came}. To keep a list for the whole batch, wrap it in NonTensorData."
                )
            items += part
    return items
