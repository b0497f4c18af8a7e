"""The primitives that every kind of entry implements. Methods are built from these alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Size, Tensor

from tdinterop._entries.coding import Encoder
from tdinterop._entries.writes import Writes
from tdinterop._errors import BatchError, EntryTypeError
from tdinterop._plans.dims import check_rows
from tdinterop._plans.ops import JoinOp, ReduceOp, Region, RowOp, SplitOp, ValueOp


class Nested:
    """The base of all containers, by which this layer tells one from other objects."""

    __slots__ = ()


@dataclass(init=False, repr=False, eq=False)
class Entry:
    """One kind of entry.

    A container stores tensors and nested containers bare, and any other kind as an `Entry`. A
    primitive returns what is to be stored. Its `batch` is the batch size of the container that
    will hold the result, which in a nested container can be longer than the op's.

    This is a dataclass with no fields and no `__iter__`, so that frameworks which search a batch
    for tensors find nothing inside and pass it on as it is.
    """

    __slots__ = ()

    _label: ClassVar[str]  # What messages call this kind.
    _precedence: ClassVar[int] = 0  # In a join of different kinds, the highest one decides.
    _numeric: ClassVar[bool] = True  # Whether casts and maths apply.

    # Reading.

    def _item(self) -> Any:
        """What `td[key]` gives."""
        return self._view()

    def _view(self) -> Any:
        """What `get`, `items` and `values` give."""
        return self

    def _export(self) -> Any:
        """What `to_dict` gives: the plainest form that is not misread on the way back."""
        return self._item()

    def _as_list(self, batch: Size) -> Any:
        """What `get(key, as_list=True)` gives."""
        return self._item()

    def _as_padded(self, fill: complex, side: str) -> Any:
        """What `get(key, as_padded_tensor=True)` gives."""
        raise self._undefined("padding")

    def _describe(self, rank: int) -> str:
        """A few characters for the repr."""
        raise self._undefined("repr")

    def _tensors(self) -> list[Tensor]:
        """The stored tensors that hold the user's data."""
        return []

    def _masks(self) -> list[Tensor]:
        """The stored tensors that say where the nulls are."""
        return []

    def _grad_leaves(self) -> list[Tensor]:
        """The tensors whose `requires_grad` and `grad` are this entry's own."""
        return self._tensors()

    def _nbytes(self) -> int:
        """The size of the tensor data that the entry shows."""
        return sum(tensor.numel() * tensor.element_size() for tensor in self._tensors())

    def _is_contiguous(self) -> bool:
        """Whether the rows lie in order, each in memory of its own."""
        return all(tensor.is_contiguous() for tensor in self._tensors())

    def _shape(self) -> Size | None:
        """The shape that a batch size can be read from; None for a whole-batch entry."""
        return None

    def _extent(self) -> Any:
        """Equal for two entries whose numbers pair up one to one."""
        return self._shape()

    def _is_whole(self) -> bool:
        """Whether this is one value for the whole batch."""
        return False

    def _is_opaque(self) -> bool:
        """Whether this has rows that code which walks a batch for tensors cannot reach."""
        return self._shape() is not None

    def _difference(self, other: Any, compare: Any) -> str | None:
        """How this differs from an entry of the same kind; `compare` checks two tensors."""
        raise self._undefined("comparing")

    # Entering a container.

    def _fit(self, batch: Size) -> Any:
        """This entry as a container of size `batch` stores it, or an error."""
        shape = self._shape()
        if shape is not None:
            check_rows(shape, batch)
        return self

    def _as_rows(self, batch: Size) -> list[Any] | None:
        """A list that was kept as one object, if it is to be read again under more batch dims."""
        return None

    def _exposed(self) -> list[Tensor]:
        """The tensors that a framework may find, and replace, through the dataclass field."""
        return self._tensors()

    def _with_tensors(self, tensors: Iterator[Tensor]) -> Any:
        """The same entry with the next of `tensors` in place of each one that it exposes."""
        return self

    def _leaves(self) -> tuple[list[Any], Any]:
        """The pytree children, and a function that makes the entry from new ones."""
        raise self._undefined("flattening")

    # Batch operations.

    def _map_rows(self, op: RowOp, batch: Size) -> Any:
        raise self._undefined("moving rows")

    def _split(self, op: SplitOp, batches: list[Size]) -> Sequence[Any]:
        return [self._map_rows(*part) for part in zip(op.parts(), batches, strict=True)]

    def _map_values(self, op: ValueOp, operands: Sequence[Any]) -> Any:
        raise self._undefined("maths")

    def _reduce(self, op: ReduceOp, batch: Size) -> Any:
        """The reduced entry, or None to leave it out."""
        raise self._undefined("reducing")

    def _join(self, parts: list[Any], op: JoinOp, batch: Size) -> Any:
        """Join `parts`, among which this entry has the highest precedence."""
        raise self._undefined("joining")

    def _relabels(self, new: Any) -> bool:
        """Whether this is an index, and `new` is one that names other rows."""
        return False

    def _partner(self, entry: Any) -> Any:
        """`entry` in the form that it needs to take this one as an operand, or to be written."""
        return entry

    def _ragged(self, rank: int) -> Any:
        """This entry as one value of any shape for each position in the first `rank` dims."""
        return self

    def _is_uneven(self, rank: int) -> bool:
        """Whether a batch of these is ragged even when its rows happen to be alike."""
        return False

    # Writing in place.

    def _accept(self, value: Any, batch: Size, rank: int) -> Any:
        """Read a bare value that is to be written over this entry, if the kind decides how."""
        return value

    def _write(self, region: Region, source: Any, writes: Writes) -> Any:
        """Check a write and queue it. Return an entry only if it must replace this one."""
        raise self._undefined("writing")

    def _freeze(self) -> None:
        """From now on, refuse the writes that a file or another process would miss."""

    # The packed form.

    def _encode(self, encoder: Encoder) -> Any:
        """A description with a "kind", from which `_decode` makes the entry again."""
        raise self._undefined("storing")

    def _signature(self) -> str:
        """What must be the same for two entries to be combined number by number."""
        return "Python objects"

    def _undefined(self, action: str) -> Exception:
        return EntryTypeError(f"{action} is not defined on {self._label}. Use exclude() first.")

    def _mismatch(self, other: object) -> Exception:
        label = other._label if isinstance(other, Entry) else f"a {type(other).__name__}"
        return BatchError(
            f"expected an entry that goes with {self._label}, got "
            f"{'a container' if isinstance(other, Nested) else label}. "
            "Give the key the same kind of value everywhere; None among numbers is an object."
        )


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
