"""Reading and writing ragged rows, and the items within them."""

from __future__ import annotations

import operator
from types import EllipsisType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from tdinterop._entries.casts import cast_exactly, scalar_like
from tdinterop._entries.layout import (
    SIZES,
    START,
    compress,
    gather,
    gather_runs,
    group_rows,
    positions,
    spans,
    tidy,
)
from tdinterop._entries.ragged.elementwise import elementwise
from tdinterop._entries.ragged.items import Ints, RaggedItems, spread, to_array
from tdinterop._entries.ragged.segments import count_runs
from tdinterop._entries.subclasses import as_plain
from tdinterop._entries.writes import Writes, assign
from tdinterop._errors import BatchError, BatchIndexError, EntryTypeError
from tdinterop._plans.devices import SharedIndex
from tdinterop._plans.indexing import (
    as_signed,
    plan_index,
    plan_region,
    to_index_tensor,
    whole_region,
)
from tdinterop._plans.ops import Region
from tdinterop._plans.shapes import plan_narrow
from tdinterop._torch_private import are_untracked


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
            self._pass_masks(rows, op)
            return rows._view()
        return rows._within(inner) if op.batch else rows._row()[inner]

    def __setitem__(self, index: Any, value: complex | Tensor | RaggedItems) -> None:
        if value is None:
            raise EntryTypeError(
                "a RaggedTensor does not know its nulls. Write None through its container, as "
                "in td[row] = {key: None}."
            )
        value, writes = value.item() if isinstance(value, np.generic) else value, Writes()
        if isinstance(index, RaggedIndexing):
            self._write_under(index, value, writes)
        else:
            outer, inner = self._split_index(index)
            if inner or isinstance(value, (int, float, complex)):
                self._write_within(outer, inner, value, writes)
            else:
                self._write_rows(plan_region(self.batch_size, outer), value, writes)
        writes.commit()

    def _write_rows(self, region: Region, value: Any, writes: Writes) -> None:
        """Queue whole rows, which are then not null."""
        self._write(region, value, writes)
        rows, items = self._own_masks()
        if rows is not None:
            self._write_valid(region, rows.new_ones(region.read.batch), writes)
        if items is not None:
            items._write(region, torch.ones_like(value, dtype=torch.bool), writes)

    def narrow(self, dim: int, start: int | Tensor, length: int | Tensor) -> Self:
        """A run of items from each row, as a copy.

        Args:
            dim: Counted as in the padded tensor. A batch dim takes only ints, and gives a view.
            start: Where the run starts: one int, or one for each row. A negative one counts from
                the row's end.
            length: How many items it has, likewise.

        Raises:
            IndexError: If `dim` is out of range, or the run does not lie within its row.
            RuntimeError: If a batch dim is given tensors, or does not have those rows.

        Examples:
            >>> r = RaggedTensor.from_list([torch.tensor([1, 2, 3]), torch.tensor([4, 5])])
            >>> r.narrow(1, torch.tensor([1, 0]), torch.tensor([2, 1])).tolist()
            [[2, 3], [4]]
        """
        dim, batch = self._dim(dim), self.batch_size
        if dim < len(batch):
            if not (isinstance(start, int) and isinstance(length, int)):
                raise BatchError(f"dim {dim} is a batch dim, which takes one start and one length.")
            op = plan_narrow(batch, dim, start, length)
            return self._map_rows(op, op.batch)
        dim -= len(batch)
        sizes, first, count = self._table()[:, dim], self._per_row(start), self._per_row(length)
        first = np.where(first < 0, first + sizes, first)
        self._check_inside((first < 0) | (count < 0) | (first + count > sizes), "the run", dim)
        if not dim:
            return self._runs(first, count)
        if isinstance(start, int) and isinstance(length, int) and self._item_shape() is not None:
            return self._with_items(self._items().narrow(dim, start, length).clone())
        runs = zip(self._plain_rows(), first.tolist(), count.tolist(), strict=True)
        rows = [row.narrow(dim, at, size) for row, at, size in runs]
        return self._with_rows(rows) if rows else self

    def _per_row(self, value: int | Tensor) -> Ints:
        numbers = to_index_tensor(value)
        if numbers.dtype == torch.bool or numbers.shape not in ((), self.batch_size):
            raise BatchError(
                f"expected one whole number, or one for each of {list(self.batch_size)} rows, got "
                f"{numbers.dtype} of shape {list(numbers.shape)}."
            )
        return to_array(numbers.cpu().expand(self.batch_size)[..., None])[:, 0]

    def _check_inside(self, outside: Any, what: str, dim: int) -> None:
        if outside.any():
            at = int(outside.argmax())
            raise BatchIndexError(
                f"{what} is out of range for {self._row_name(at)}, which has "
                f"{self._table()[at, dim]} items. A slice stops at each row's end by itself."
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
        """Index each row."""
        table, places, ndim = self._table(), list[int | None](), 0
        for part in (*inner, *[slice(None)] * table.shape[1]):
            if len(places) == table.shape[1]:
                break
            if isinstance(part, (int, np.integer)):
                sizes = table[:, len(places)]
                self._check_inside((part >= sizes) | (part < -sizes), f"index {part}", len(places))
                places.append(None)
                continue
            if part is not None:
                places.append(ndim)
            ndim += 1
        first, rest = inner[0], inner[1:]
        if self._item_shape() is None and (rest or not isinstance(first, slice) or first.step):
            result = self._from_results([row[inner] for row in self._plain_rows()])
        elif isinstance(first, slice):
            result = self._sliced(first, rest)
        else:
            items = self._runs(*_run(first, table[:, 0]))._items()[(slice(None), *rest)]
            result = items.reshape((*self.batch_size, *items.shape[1:]))
        return self._settle(result, places)

    def _sliced(self, first: slice, rest: tuple[Any, ...]) -> Self:
        """Never a view: its rows could not follow when those of the source change their shapes."""
        step = 1 if first.step is None else operator.index(first.step)
        if step <= 0:
            raise BatchIndexError(f"a slice's step must be positive, got {step}.")
        run = _run(first, self._table()[:, 0])
        if step == 1 and not rest:
            return self._runs(*run)
        rows = self if first.start is None and first.stop is None else self._runs(*run)
        items, lengths = rows._items()[(slice(None), *rest)], rows._table()[:, 0]
        if step > 1:
            pattern = torch.zeros(lengths.max(initial=0), dtype=torch.bool, device="cpu")
            pattern[::step] = True
            items = compress(items, gather_runs(pattern, np.zeros_like(lengths), lengths))
            lengths = -(-lengths // step)
        elif rows is self:
            items = items.clone(memory_format=torch.contiguous_format)
        return self._from_items(items, lengths, self.batch_size)

    def _runs(self, start: Ints, length: Ints) -> Self:
        """A copy of a run of each row, along its first dim. The rows keep their types."""
        _, values, layout = self._read()
        runs = _narrowed(layout, start, length)
        return self._like(gather(values, runs, copy=True), tidy(runs))

    def _keep(self, mask: RaggedItems) -> Self:
        """The items where a ragged mask holds. It waits for the device, to learn the lengths."""
        self._check_mask(mask)
        flags, table = mask._values().cpu(), self._table()
        lengths = count_runs(flags, mask._table().prod(1))
        if mask.ndim > len(self.batch_size) + 1:
            return self._from_items(compress(self._values(), flags), lengths, self.batch_size)
        if self._item_shape() is None:
            widths = table[:, 1:].prod(1).repeat(table[:, 0])
            values = compress(self._values(), spread(flags, widths))
        else:
            values = compress(self._items(), flags).reshape(-1)
        layout = self._layout
        return self._like(values, tidy(_narrowed(layout, np.zeros_like(lengths), lengths)))

    def _check_mask(self, mask: RaggedItems) -> None:
        self._check_lengths(mask)
        if mask.dtype != torch.bool:
            raise BatchIndexError(f"expected a ragged mask of bools, got {mask.dtype}.")
        mine, theirs = self._table(), mask._table()
        if theirs.shape[1] > 1 and (
            mine.shape != theirs.shape or (mine != theirs)[mine[:, 0] > 0].any()
        ):
            raise BatchIndexError("expected a mask with one bool for each item, or each number.")

    def _write_under(self, mask: RaggedIndexing, value: Any, writes: Writes) -> None:
        """Write a number, or rows like `self[mask]`, where a ragged mask holds."""
        if not (isinstance(value, RaggedItems) or _is_number(value)):
            raise EntryTypeError(
                "expected a number or ragged rows to write under a ragged mask. Use where()."
            )
        self._check_mask(mask)
        flags = mask[(..., *[None] * (self.ndim - mask.ndim))]
        old, hits = self._values(), _stretched(flags, self)
        if isinstance(value, RaggedItems):
            source = cast_exactly(self._source(self[mask], value), old)
            new = as_signed(lambda kept, given: kept.masked_scatter(hits, given), old, source)
        else:
            new = torch.where(hits, scalar_like(value, old), old)
        self._write(whole_region(self.batch_size), self._with_values(new), writes)

    def _write_within(self, outer: Any, inner: tuple[Any, ...], value: Any, writes: Writes) -> None:
        """Write where the same index finds the positions of the numbers in their buffer."""
        _, buffer, layout = self._read()
        layout = plan_region(self.batch_size, outer).read.fn(layout)
        rows = self._like(gather(buffer.detach(), layout), tidy(layout))
        source = self._source(rows[(*[slice(None)] * len(rows.batch_size), *inner)], value)
        table = to_array(layout)
        # A position is wider than a narrow number, so the CPU takes some rows at a time.
        is_split = buffer.is_cpu and are_untracked([buffer, source])
        groups = group_rows(table[:, SIZES:].prod(1)) if is_split else [np.arange(len(table))]

        def put(target: Tensor, flat: Tensor) -> None:
            for group in groups:
                some = torch.from_numpy(table[group])
                places = self._like(positions(*spans(some), target.device), tidy(some))[:, *inner]
                index = places._values() if isinstance(places, RaggedItems) else places.flatten()
                assign(target, SharedIndex((as_plain(index),)), flat[: len(index)])
                flat = flat[len(index) :]

        writes.copy_by(put, buffer, source)

    def _source(self, found: Any, value: Any) -> Tensor:
        """A flat tensor with a value for each number that an index has found."""
        if _is_number(value):
            return scalar_like(value, self._seen[1]).expand(found.numel())
        if not isinstance(value, (Tensor, RaggedItems)):
            raise self._mismatch(value)
        if isinstance(found, RaggedItems):
            return _stretched(value, found)
        dense = value._dense() if isinstance(value, RaggedItems) else value
        return as_plain(dense).expand(found.shape).reshape(-1)


def _stretched(value: Tensor | RaggedItems, like: RaggedItems) -> Tensor:
    """A flat tensor with a value for each number of `like`."""
    return elementwise(like, lambda old, new: new.expand(old.shape), [like, value])._values()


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


def _run(part: int | slice, lengths: Ints) -> tuple[Ints, Ints]:
    """Where an int or a slice starts in each row, and how many items it spans."""
    if not isinstance(part, slice):
        return _bound(part, lengths, 0), np.ones_like(lengths)
    start, stop = _bound(part.start, lengths, 0), _bound(part.stop, lengths, lengths)
    return start, np.maximum(stop - start, 0)


def _narrowed(layout: Tensor, start: Ints, length: Ints) -> Tensor:
    """The layout of a run of each row, along its first dim, in the same buffer."""
    table = to_array(layout).copy()
    table[:, START] += start * table[:, SIZES + 1 :].prod(1)
    table[:, SIZES] = length
    return torch.from_numpy(table).view(layout.shape)


def _bound(end: Any, lengths: Ints, default: Any) -> Any:
    """One end of a slice, in each row."""
    if end is None:
        return np.zeros_like(lengths) + default
    if isinstance(end, (Tensor, np.ndarray)) and end.ndim:
        raise EntryTypeError("a slice has one start and end for all rows. Use narrow().")
    at = max(-(2**62), min(operator.index(end), 2**62))
    return np.maximum(lengths + at, 0) if at < 0 else np.minimum(lengths, at)
