"""Reading and writing ragged rows, and the items within them."""

from __future__ import annotations

import operator
from types import EllipsisType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from tdinterop._entries.casts import scalar_like
from tdinterop._entries.layout import (
    SIZES,
    START,
    SUBCLASS,
    gather_runs,
    make_layout,
    positions,
    spans,
)
from tdinterop._entries.ragged.elementwise import elementwise
from tdinterop._entries.ragged.items import Ints, RaggedItems, to_array
from tdinterop._entries.ragged.segments import reduce_runs
from tdinterop._entries.subclasses import as_plain, subclass_of, with_subclass
from tdinterop._entries.writes import Writes
from tdinterop._errors import BatchError, BatchIndexError, EntryTypeError
from tdinterop._plans.devices import SharedIndex, upload
from tdinterop._plans.indexing import (
    as_signed,
    plan_index,
    plan_region,
    to_index_tensor,
    whole_region,
)
from tdinterop._plans.shapes import plan_narrow


class RaggedIndexing(RaggedItems):
    """An index reads as on the padded tensor, but each row has its own end."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, RaggedItems):
            return self._keep(index)
        outer, inner = self._split_index(index)
        op = plan_index(self.batch_size, outer)
        rows = self._map_rows(op, op.batch)
        if not inner:
            return rows._view()
        return rows._within(inner) if op.batch else rows._row()[inner]

    def __setitem__(self, index: Any, value: complex | Tensor | RaggedItems) -> None:
        writes = Writes()
        if isinstance(index, RaggedItems) and (
            isinstance(value, RaggedItems) or not _is_number(value)
        ):
            raise EntryTypeError("expected a number to write under a ragged mask. Use where().")
        if isinstance(index, RaggedItems):
            mask = index[(..., *[None] * (self.ndim - index.ndim))]  # type: ignore[index]
            fill = scalar_like(value, self._seen[1])  # type: ignore[arg-type]
            filled = elementwise(self, lambda t, m: torch.where(m, fill, t), [self, mask])
            self._write(whole_region(self.batch_size), filled, writes)
        else:
            outer, inner = self._split_index(index)
            if inner or isinstance(value, (int, float, complex)):
                self._write_within(index, value, writes)
            else:
                self._write(plan_region(self.batch_size, outer), value, writes)
        writes.commit()

    def narrow(self, dim: int, start: int | Tensor, length: int | Tensor) -> Self:
        """A run of items from each row, as a copy.

        Args:
            dim: A row's first dim, counted as in the padded tensor. With ints, any dim.
            start: Where the run starts: one int, or one for each row. A negative one counts from
                the row's end.
            length: How many items it has, likewise.

        Raises:
            IndexError: If the run does not lie within its row.

        Examples:
            >>> r = RaggedTensor.from_list([torch.tensor([1, 2, 3]), torch.tensor([4, 5])])
            >>> r.narrow(1, torch.tensor([1, 0]), torch.tensor([2, 1])).tolist()
            [[2, 3], [4]]
        """
        dim, batch = self._dim(dim), self.batch_size
        if dim != len(batch):
            if not (isinstance(start, int) and isinstance(length, int)):
                raise BatchError(f"only dim {len(batch)} takes a start and a length for each row.")
            if dim < len(batch):
                op = plan_narrow(batch, dim, start, length)
                return self._map_rows(op, op.batch)
            rows = [row.narrow(dim - len(batch), start, length) for row in self._rows()]
            return self._from_rows(rows, batch) if rows else self
        lengths, first, count = self._table()[:, 0], self._per_row(start), self._per_row(length)
        first = np.where(first < 0, first + lengths, first)
        self._check_inside((first < 0) | (count < 0) | (first + count > lengths), "the run")
        return self._runs(first, count)

    def _per_row(self, value: int | Tensor) -> Ints:
        numbers = to_index_tensor(value)
        if numbers.dtype == torch.bool or numbers.shape not in ((), self.batch_size):
            raise BatchError(
                f"expected one whole number, or one for each of {list(self.batch_size)} rows, got "
                f"{numbers.dtype} of shape {list(numbers.shape)}."
            )
        return to_array(numbers.cpu().expand(self.batch_size)[..., None])[:, 0]

    def _check_inside(self, outside: Any, what: str) -> None:
        if outside.any():
            at = int(outside.argmax())
            raise BatchIndexError(
                f"{what} is out of range for {self._row_name(at)}, which has "
                f"{self._table()[at, 0]} items. A slice stops at each row's end by itself."
            )

    def _split_index(self, index: Any) -> tuple[Any, tuple[Any, ...]]:
        """The part of an index that is for the batch dims, and the part that is for each row."""
        if not isinstance(index, tuple):
            return index, ()
        parts, rank = list(index), len(self.batch_size)
        used = sum(map(_width, parts))
        for at, part in enumerate(parts):
            if type(part) is EllipsisType:
                parts[at : at + 1] = [slice(None)] * (self.ndim - used)
                break
        if used > self.ndim or any(type(part) is EllipsisType for part in parts):
            raise BatchIndexError(
                f"expected an index for at most {self.ndim} dims, with one '...'."
            )
        cut = dims = 0
        while cut < len(parts) and (dims < rank or parts[cut] is None):
            dims, cut = dims + _width(parts[cut]), cut + 1
        inner = parts[cut:]
        while inner and type(inner[-1]) is slice and inner[-1] == slice(None):
            inner.pop()
        for part in inner:
            if isinstance(part, bool) or not isinstance(part, (int, np.integer, slice, type(None))):
                raise EntryTypeError(
                    "within ragged rows an index takes ints, slices and None. Use narrow() for a "
                    "position in each row, r[ragged_mask] to drop items, or map_values()."
                )
        return tuple(parts[:cut]), tuple(inner)

    def _within(self, inner: tuple[Any, ...]) -> Any:
        first, rest = inner[0], inner[1:]
        if self._item_shape() is None and (rest or not isinstance(first, slice) or first.step):
            return self._from_results([as_plain(row)[inner] for row in self._rows()])
        lengths = self._table()[:, 0]
        if not isinstance(first, slice):
            at = np.full_like(lengths, first) + (lengths if first < 0 else 0)
            self._check_inside((at < 0) | (at >= lengths), f"index {first}")
            items = self._runs(at, np.ones_like(at))._items()
            return items.view(*self.batch_size, *items.shape[1:])[
                (*[slice(None)] * len(self.batch_size), *rest)
            ]
        step = 1 if first.step is None else operator.index(first.step)
        if step <= 0:
            raise BatchIndexError(f"a slice's step must be positive, got {step}.")
        start, stop = _bound(first.start, lengths, 0), _bound(first.stop, lengths, lengths)
        rows = self if first == slice(None) else self._runs(start, np.maximum(stop - start, 0))
        if step == 1 and not rest:
            return rows
        items, lengths = rows._items(), rows._table()[:, 0]
        if step > 1:
            kept = -(-lengths // step)
            offsets = positions(np.zeros_like(kept), kept).numpy().astype(np.int64) * step
            picks = torch.from_numpy(offsets + (lengths.cumsum() - lengths).repeat(kept))
            items, lengths = _take(items, picks), kept
        items = items[(slice(None), *rest)]
        # Never a view: its rows could not follow when those of the source change their shapes.
        return self._from_items(items.clone() if rows is self else items, lengths, self.batch_size)

    def _runs(self, start: Ints, length: Ints) -> Self:
        """A copy of a run of each row, along its first dim. The rows keep their types."""
        _, values, layout = self._read()
        table = to_array(layout).copy()
        width = table[:, SIZES + 1 :].prod(1)
        table[:, START] += start * width
        table[:, SIZES] = length
        flat = gather_runs(values, table[:, START], length * width, copy=True)
        new = torch.from_numpy(table).view(layout.shape)
        return self._like(flat, make_layout(new[..., SIZES:], new[..., SUBCLASS]))

    def _keep(self, mask: RaggedItems) -> Self:
        """The items where a ragged mask holds. It waits for the device, to learn the lengths."""
        self._check_lengths(mask)
        if mask.dtype != torch.bool:
            raise BatchIndexError(f"expected a ragged mask of bools, got {mask.dtype}.")
        flags, table = mask._values().cpu(), mask._table()
        lengths = to_array(reduce_runs("sum", flags, table.prod(1))[:, None])[:, 0]
        if table.shape[1] > 1:
            if table.shape != self._table().shape or (table != self._table()).any():
                raise BatchIndexError(
                    "expected a mask with one bool for each item, or each number."
                )
            return self._from_items(
                _take(self._values(), flags.nonzero()[:, 0]), lengths, self.batch_size
            )
        if self._item_shape() is None:
            parts = zip(self._rows(), flags.split_with_sizes(table[:, 0].tolist()), strict=True)
            return self._from_rows(
                [with_subclass(as_plain(row)[own], subclass_of(row)) for row, own in parts],
                self.batch_size,
            )
        layout = self._layout
        sizes = layout[..., SIZES:].clone()
        sizes[..., 0] = torch.from_numpy(lengths).view(self.batch_size)
        items = _take(self._items(), flags.nonzero()[:, 0])
        return self._like(items.reshape(-1), make_layout(sizes, layout[..., SUBCLASS]))

    def _write_within(self, index: Any, value: Any, writes: Writes) -> None:
        """Write where the same index finds the positions of the values in their buffer."""
        _, buffer, layout = self._read()
        places = self._of(
            positions(*spans(layout), buffer.device), make_layout(layout[..., SIZES:])
        )[index]
        value = scalar_like(value, buffer) if _is_number(value) else value
        if isinstance(places, RaggedItems):
            source = elementwise(
                places, lambda at, new: new.expand(at.shape), [places, value]
            )._values()
            places = places._values()
        elif isinstance(value, Tensor):
            source = value.expand(places.shape)
        else:
            raise self._mismatch(value)
        writes.copy(buffer, SharedIndex((places,)), source)


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float, complex)) or (
        isinstance(value, Tensor) and not value.ndim
    )


def _width(part: object) -> int:
    """How many dims a part of an index uses up."""
    if part is None or part is Ellipsis:
        return 0
    if isinstance(part, (Tensor, np.ndarray, list)):
        tensor = to_index_tensor(part)
        return tensor.ndim if tensor.dtype == torch.bool else 1
    return 1


def _bound(end: Any, lengths: Ints, default: Any) -> Any:
    """One end of a slice, in each row."""
    if end is None:
        return np.zeros_like(lengths) + default
    if isinstance(end, (Tensor, np.ndarray)) and end.ndim:
        raise EntryTypeError("a slice has one start and end for all rows. Use narrow().")
    at = max(-(2**62), min(operator.index(end), 2**62))
    return np.maximum(lengths + at, 0) if at < 0 else np.minimum(lengths, at)


def _take(items: Tensor, picks: Tensor) -> Tensor:
    return as_signed(lambda signed: signed.index_select(0, upload(picks, items.device)), items)
