"""Padding one entry of a batch along the dims that a Collator's options act on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Size, Tensor

from tdinterop._entries.base import Leaf
from tdinterop._entries.casts import from_python, has_wide_int, new_numbers, scalar_like
from tdinterop._entries.dense import as_ragged
from tdinterop._entries.described import Described, as_described
from tdinterop._entries.layout import SIZES, pad, padding_mask
from tdinterop._entries.objects import NonTensorStack
from tdinterop._entries.ragged import RaggedTensor
from tdinterop._entries.retyping import as_dtype
from tdinterop._entries.subclasses import Subclass, as_plain, subclass_of, with_subclass
from tdinterop._errors import ArgumentError, BatchError, EntryTypeError
from tdinterop._torch_private import is_readable


@dataclass(frozen=True)
class Padding:
    """A Collator's options for one key."""

    fill: complex
    side: str
    dims: tuple[int, ...] | None
    multiple_of: int
    max_length: int | None
    truncate: bool
    keep: str
    has_mask: bool
    dtype: torch.dtype | None
    empties_nulls: bool  # Whether a null row is all padding, whatever its shape.


@dataclass
class Padded:
    """An entry after padding, with what its mask and its boxes need."""

    entry: Leaf
    before: Tensor  # Each row's sizes in `dims`, before it was cut.
    sizes: Tensor  # Each row's sizes in all its dims, after that.
    shape: list[int]  # Those of every row in the result.
    dims: list[int]
    side: str
    device: torch.device
    real: Tensor | None = None  # For nested lists, which have gaps inside, the cells with data.

    def mask(self) -> Tensor:
        """True on data, over the batch dims and `dims`."""
        if self.real is None:
            shape = [self.shape[dim] for dim in self.dims]
            return padding_mask(self._filled(), shape, self.side, self.device)
        rank = self.sizes.ndim - 1
        others = [rank + dim for dim in range(len(self.shape)) if dim not in self.dims]
        return self.real.any(others) if others else self.real

    def _filled(self) -> Tensor:
        """The sizes in `dims`. A row that is empty in another dim, as a null one is, fills none."""
        others = [d for d, size in enumerate(self.shape) if d not in self.dims and (size or not d)]
        sizes = _in_dims(self.sizes, self.dims)
        return sizes * self.sizes[..., others].all(-1, keepdim=True) if others else sizes


def to_rows(
    leaf: Leaf, rank: int, padding: Padding | None = None, cut: Sequence[int] = ()
) -> tuple[Described, Any]:
    """An entry as ragged rows. Nested lists give their cells with data too, and can be `cut`."""
    own, real = as_described(leaf), None
    if isinstance(own.data, NonTensorStack) and rank:
        data, real = _from_lists(own.data._as_lists(rank), padding, cut, _items(own))
    elif isinstance(own.data, (Tensor, RaggedTensor)) and rank:
        data = as_ragged(own.data, rank)
    else:
        raise EntryTypeError("expected a batch with a tensor in each row, to pad or keep ragged.")
    items = None if own.items is None else as_ragged(own.items, rank)
    return Described(data, own.spec, own.rows, items), real


def _items(entry: Described) -> Mapping[str, str] | None:
    return None if entry.spec is None else entry.spec.source.get("items")


def pad_entry(leaf: Leaf, rank: int, padding: Padding) -> Padded:
    """An entry as one tensor, with its spec and nulls. Padding is no null."""
    if type(leaf) is RaggedTensor and (padded := _pad_sequences(leaf, rank, padding)) is not None:
        return padded
    own, real = to_rows(leaf, rank, padding)
    if padding.empties_nulls and own.rows is not None:
        own = _without_null_rows(own)
    rows: Any = own.data
    dims = _acted_dims(rows, padding, real)
    before = _in_dims(rows._sizes(), dims)
    if real is not None and padding.truncate:  # Each list has an end of its own.
        own, real = to_rows(leaf, rank, padding, dims)
    own = own if padding.dtype is None else as_dtype(own, padding.dtype)
    rows = own.data
    formats = {s.attributes.get("format") for s in rows._arena.subclasses if s and s.is_point_set}
    if len(formats) > 1:
        raise BatchError("has boxes in several formats, which one tensor cannot tell apart.")
    rows = _cut(rows, dims, padding)
    shape = rows._longest()
    for dim in dims:
        shape[dim] += -shape[dim] % padding.multiple_of
    if (
        not (shape[0] or padding.dtype or _items(own))
        and isinstance(padding.fill, int)
        and rows.dtype == torch.get_default_dtype()
    ):
        rows = rows.to(torch.int64)  # Empty lists say nothing of their dtype.

    def block(part: Any, fill: complex) -> Any:
        return (
            None if part is None else _cut(part, dims, padding)._padded(fill, padding.side, shape)
        )

    valid = None if own.rows is None else own.rows.clone()
    entry = Described(block(rows, padding.fill), own.spec, valid, block(own.items, True))
    stored = entry if isinstance(leaf, Described) else entry.data
    sizes = rows._sizes()
    return Padded(stored, before, sizes, shape, dims, padding.side, rows.device, block(real, False))


def _pad_sequences(rows: RaggedTensor, rank: int, padding: Padding) -> Padded | None:
    """The short way for plain rows of one dim that need no cut or cast; None for any others."""
    _, values, layout = rows._read()
    if rank != 1 or layout.shape[1:] != (SIZES + 1,) or rows._arena.subclasses != (None,):
        return None
    if padding.dims not in (None, (0,)) or padding.dtype is not None or not is_readable(layout):
        return None
    longest = int(layout.numpy()[:, SIZES].max(initial=0))
    if not 0 < longest <= (padding.max_length or longest):
        return None
    shape, sizes = [longest + -longest % padding.multiple_of], layout[:, SIZES:]
    block = pad(values, layout, scalar_like(padding.fill, values), shape, padding.side)
    return Padded(block, sizes, sizes, shape, [0], padding.side, values.device)


def _in_dims(sizes: Tensor, dims: list[int]) -> Tensor:
    return sizes if len(dims) == sizes.shape[-1] else sizes[..., dims]


def _without_null_rows(own: Described) -> Described:
    def emptied(rows: Any) -> Any:
        valid = own.rows.cpu().expand(rows.batch_size)  # type: ignore[union-attr]
        return rows.narrow(len(rows.batch_size), 0, rows.lengths * valid)

    items = None if own.items is None else emptied(own.items)
    return Described(emptied(own.data), own.spec, own.rows, items)


def _acted_dims(rows: RaggedTensor, padding: Padding, real: RaggedTensor | None) -> list[int]:
    ndim = rows.ndim - len(rows.batch_size)
    given = padding.dims
    if given is None:
        is_picture = all(each and each.is_picture for each in rows._arena.subclasses)
        given = (-2, -1) if is_picture and ndim > 1 else (0,)
    dims = sorted({dim % ndim for dim in given if -ndim <= dim < ndim})
    if len(dims) != len(given):
        raise ArgumentError(f"expected dims= of a row with {ndim} dims, each once, got {given}.")
    if ndim == len(dims) or not (padding.has_mask or padding.multiple_of > 1 or padding.max_length):
        return dims
    table = rows._table()
    filled = table[table.prod(1) > 0]  # An empty or null row has no say in the other dims.
    varies = (filled != filled[:1]).any(0)
    if real is not None and not real.all():
        varies[1:] = True
    others = [dim for dim in np.flatnonzero(varies).tolist() if dim not in dims]
    is_guess = padding.dims is None and dims == [0] and not varies.any()
    if (
        is_guess
        and ndim > 2
        and len(filled)
        and filled[0, 0] in (1, 3, 4)
        and filled[0, 0] % padding.multiple_of
    ):
        raise BatchError(
            f"has rows of shape {filled[0].tolist()}, whose first dim may be channels. Say where "
            "multiple_of acts: dims={key: (-2, -1)} for images, or dims={key: 0}."
        )
    if others:
        every = tuple(np.flatnonzero(varies).tolist())
        raise BatchError(
            f"its rows differ in their dims {others}, but masks, multiple_of and max_length act "
            f"on {dims}. Name the dims to pad: dims={{key: {every}}}."
        )
    return dims


def _cut(rows: RaggedTensor, dims: list[int], padding: Padding) -> RaggedTensor:
    limit = padding.max_length
    longest = 0 if limit is None else max(rows._longest()[dim] for dim in dims)
    if limit is None or longest <= limit:
        return rows
    if not padding.truncate:
        raise BatchError(
            f"expected rows of at most max_length={limit}, got one of {longest}. "
            "Raise max_length, or pass truncate=True."
        )
    part = _kept(padding)
    index = tuple(part if dim in dims else slice(None) for dim in range(dims[-1] + 1))
    if dims == [0]:
        return rows._within(index)  # type: ignore[no-any-return]
    cut = [with_subclass(as_plain(row)[index], subclass_of(row)) for row in rows._rows()]
    return rows._from_rows(cut, rows.batch_size)


def _kept(padding: Padding) -> slice:
    return (
        slice(padding.max_length)
        if padding.keep == "first"
        else slice(-(padding.max_length or 0), None)
    )


def _from_lists(
    column: NonTensorStack,
    padding: Padding | None,
    cut: Sequence[int],
    items: Mapping[str, str] | None,
) -> tuple[RaggedTensor, RaggedTensor]:
    """Each row's nested lists of numbers as a block of its own, and which cells they fill."""
    fill, side = (0, "right") if padding is None else (padding.fill, padding.side)
    kept = {} if padding is None else dict.fromkeys(cut, _kept(padding))
    found = [_cells([] if row is None else row, side, kept) for row in column._flat()]
    numbers = [number for _, cells in found for _, number in cells]
    ndims = {len(place) for _, cells in found for place, _ in cells}
    ndim = max(len(shape) for shape, _ in found) if found else 1
    if (
        not all(isinstance(n, (Number, np.bool_)) for n in numbers)
        or not ndims <= {ndim}
        or not ndim
    ):
        raise EntryTypeError(
            "expected a tensor, or lists of numbers nested to one depth, in each row, to pad it."
        )
    if padding is not None and padding.dtype is not None:
        values = from_python(numbers, padding.dtype)
    elif items is not None and (
        "dtype" in items or (float in map(type, numbers) and not has_wide_int(numbers))
    ):
        # A join of several dtypes leaves no name, and float64 holds all their floats.
        values = from_python(numbers, getattr(torch, items.get("dtype", "float64")))
    else:
        values = new_numbers(numbers) if numbers else torch.tensor([fill])[:0]
    blocks, masks, done = [], [], 0
    for shape, cells in found:
        size = Size([*shape, *[0] * (ndim - len(shape))])
        places = torch.tensor([place for place, _ in cells], dtype=torch.int64).view(-1, ndim)
        at = places.unbind(1)
        blank = scalar_like(fill, values).expand(size).clone()
        blocks.append(blank.index_put_(at, values[done : done + len(cells)]))
        masks.append(torch.zeros(size, dtype=torch.bool).index_put_(at, torch.tensor(True)))
        done += len(cells)
    return RaggedTensor._from_rows(blocks, column.batch_size), RaggedTensor._from_rows(
        masks, column.batch_size
    )


def _cells(
    row: Any, side: str, kept: dict[int, slice]
) -> tuple[list[int], list[tuple[tuple[int, ...], Any]]]:
    """The longest list at each depth, and each item with its place, counted from the side."""
    shape: list[int] = []
    cells: list[tuple[tuple[int, ...], Any]] = [((), row)]
    while len(shape) < 64 and cells and all(isinstance(item, (list, tuple)) for _, item in cells):
        cells = [(place, item[kept.get(len(shape), slice(None))]) for place, item in cells]
        shape.append(max(len(item) for _, item in cells))
        cells = [
            ((*place, at - (len(item) if side == "left" else 0)), inner)
            for place, item in cells
            for at, inner in enumerate(item)
        ]
    return shape, cells


def on_canvas(leaf: Leaf, picture: Padded) -> Leaf | None:
    """Boxes or key points with the padded size of their picture; None if they are not its."""
    own = as_described(leaf)
    points = own.data
    if not isinstance(points, RaggedTensor) or points.batch_size != picture.sizes.shape[:-1]:
        return None
    if len(picture.shape) < 2 or not all(
        each and each.is_point_set for each in points._arena.subclasses
    ):
        return None
    rows, canvas = points._rows(), tuple(picture.shape[-2:])
    whole = picture.sizes.clone()
    whole[..., picture.dims] = picture.before
    sizes = [tuple(size) for size in whole[..., -2:].reshape(-1, 2).tolist()]
    pairs = list(zip(rows, sizes, strict=True))
    if not all(tuple(vars(row)["canvas_size"]) == size or not row.numel() for row, size in pairs):
        return None
    if not torch.equal(whole[..., -2:], picture.sizes[..., -2:]):
        raise BatchError("its picture was truncated, which these cannot follow. Crop both first.")
    moved = [_moved(row, size, canvas, picture.side) for row, size in pairs]
    data = RaggedTensor._from_rows(moved, points.batch_size) if moved else points
    return Described(data, own.spec, own.rows, own.items).with_own_masks() if own is leaf else data


def _moved(row: Tensor, size: tuple[int, ...], canvas: tuple[int, ...], side: str) -> Tensor:
    attributes: dict[str, Any] = {**vars(row), "canvas_size": canvas}
    values = as_plain(row)
    if side == "left":
        # A format that starts XYXY has corners alone. The others have one point, then sizes.
        name = attributes["format"].name if "format" in attributes else "XY"
        points = len(name) // 2 if name.startswith("XYXY") else 1
        shift = [canvas[1] - size[1], canvas[0] - size[0]] * points
        values = values + values.new_tensor(shift + [0] * (values.shape[-1] - len(shift)))
    return with_subclass(values, Subclass(type(row), attributes))
