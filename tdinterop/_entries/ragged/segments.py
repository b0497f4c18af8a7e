"""Reductions over runs of items, where the lengths of the runs are known on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdinterop._entries.layout import BLOCK, gather_runs, group_rows, make_layout, pad
from tdinterop._entries.ragged.items import Ints, row_numbers, spread, to_array
from tdinterop._plans.devices import upload
from tdinterop._torch_private import are_untracked, in_transform, is_readable

_UFUNCS: dict[str, Any] = {"sum": np.add, "amax": np.maximum, "amin": np.minimum}
_LONG = 1 << 16  # Past this length, adding float32 one by one would lose digits.


def reduce_runs(name: str, items: Tensor, lengths: Ints) -> Tensor:
    """The reduction that torch calls `name` of each run, along dim 0."""
    if name == "logsumexp" or (name in ("sum", "mean") and items.itemsize < 4):
        return _in_blocks(functools.partial(_reduce, name), items, lengths)
    return _reduce(name, items, lengths)


def count_runs(flags: Tensor, lengths: Ints) -> Ints:
    """How many flags, which are on the CPU, are true in each run."""
    return to_array(_sum(flags, lengths)[:, None])[:, 0]


def _in_blocks(fn: Callable[[Tensor, Ints], Tensor], items: Tensor, lengths: Ints) -> Tensor:
    """`fn` of some runs at a time, which on the CPU bounds the memory of its wider values."""
    if not items.is_cpu or items.numel() <= BLOCK:
        return fn(items, lengths)
    groups = [lengths[rows] for rows in group_rows(lengths * items.shape[1:].numel())]
    parts = items.split_with_sizes([int(group.sum()) for group in groups])
    return torch.cat(list(map(fn, parts, groups)))


def _reduce(name: str, items: Tensor, lengths: Ints) -> Tensor:
    if name in ("any", "all"):
        return _extreme("amax" if name == "any" else "amin", items.bool(), lengths)
    if name in ("amax", "amin"):
        return _extreme(name, items, lengths)
    if name == "sum":
        return _sum(items, lengths)
    dtype = to_floats(items[:0]).dtype
    if name == "mean":
        is_small_int = items.dtype != dtype and items.itemsize < 8  # Its sum cannot overflow.
        sums = _sum(items if is_small_int else widened(to_floats(items)), lengths)
        counts = upload(torch.from_numpy(lengths.copy()), items.device)
        return (sums / counts.view(-1, *[1] * (items.ndim - 1))).to(dtype)
    wide = widened(to_floats(items))
    shift = _extreme("amax", wide.detach(), lengths).nan_to_num(0, 0, 0)
    total = _sum((wide - spread(shift, lengths)).exp_(), lengths)
    return (total.log() + shift).to(dtype)


def softmax_runs(items: Tensor, lengths: Ints, *, log: bool) -> Tensor:
    """The softmax of each run along dim 0, or its logarithm."""
    return _in_blocks(functools.partial(_softmax, log=log), items, lengths)


def _softmax(items: Tensor, lengths: Ints, *, log: bool) -> Tensor:
    floats = to_floats(items)
    wide = widened(floats)
    shifted = wide - spread(_extreme("amax", wide.detach(), lengths), lengths)
    total = _sum(powers := shifted.exp(), lengths)
    result = shifted - spread(total.log(), lengths) if log else powers / spread(total, lengths)
    return result.to(floats.dtype)


def cumsum_runs(items: Tensor, lengths: Ints) -> Tensor:
    """The running sums of each run along dim 0.

    One sum over all items would carry rounding and NaN from row to row. So rows of about one
    length are padded together, which at most doubles them.
    """
    width, starts = items.shape[1:].numel(), lengths.cumsum() - lengths
    if not items.numel():
        return items.cumsum(0)
    flat, classes = items.reshape(-1), np.frexp(lengths)[1]
    parts, places, done = [], np.zeros_like(starts), 0
    for rows in (np.flatnonzero(classes == each) for each in np.unique(classes[lengths > 0])):
        own, longest = lengths[rows], int(lengths[rows].max())
        layout = make_layout(torch.from_numpy(own * width)[:, None])
        values = gather_runs(flat, starts[rows] * width, own * width)
        block = pad(values, layout, flat.new_zeros(()), [longest * width], "right")
        sums = block.view(len(rows), longest, width).cumsum(1).view(-1)
        del values, block
        parts.append(gather_runs(sums, np.arange(len(rows)) * longest * width, own * width))
        places[rows], done = done + own.cumsum() - own, done + int(own.sum())
        del sums
    joined = parts[0] if len(parts) == 1 else torch.cat(parts)
    return gather_runs(joined, places * width, lengths * width).view(items.shape)


def to_floats(items: Tensor) -> Tensor:
    """Integers and bools in the default dtype."""
    is_inexact = items.is_floating_point() or items.is_complex()
    return items if is_inexact else items.to(torch.get_default_dtype())


def widened(floats: Tensor) -> Tensor:
    """Floats that are wide enough to be added up."""
    return floats.float() if floats.itemsize < 4 else floats


def _sum(items: Tensor, lengths: Ints) -> Tensor:
    if items.is_complex():
        return torch.view_as_complex(_sum(torch.view_as_real(items.resolve_conj()), lengths))
    if not items.is_floating_point() and _suits_numpy(items):
        return _by_numpy("sum", items, lengths, 0)
    wide = widened(items) if items.is_floating_point() else items.long()
    if (
        wide.is_floating_point()
        and items.device.type in ("cpu", "cuda")
        and len(lengths)
        and items.numel()
        and not in_transform()
    ):
        wide = wide.double() if items.is_cpu and lengths.max() > _LONG else wide
        counts = upload(torch.from_numpy(lengths.copy()), items.device)
        sums = torch.segment_reduce(wide, "sum", lengths=counts, unsafe=True)
    else:
        zeros = wide.new_zeros((len(lengths), *items.shape[1:]))
        sums = zeros.index_add(0, row_numbers(lengths, items.device), wide)
    return sums.to(items.dtype) if items.is_floating_point() else sums


def _extreme(name: str, items: Tensor, lengths: Ints) -> Tensor:
    empty = neutral(name, items.dtype)
    if _suits_numpy(items) and are_untracked([items]):
        if items.dtype == torch.bfloat16:  # NumPy has none.
            return _in_blocks(lambda t, n: _extreme(name, t.float(), n), items, lengths).bfloat16()
        return _by_numpy(name, items, lengths, empty)
    numbers = items.to(torch.uint8) if items.dtype == torch.bool else items
    rows = row_numbers(lengths, items.device, torch.int64).view(-1, *[1] * (items.ndim - 1))
    out = numbers.new_full((len(lengths), *items.shape[1:]), empty)
    return out.scatter_reduce(0, rows.expand(items.shape), numbers, name).to(items.dtype)


def neutral(name: str, dtype: torch.dtype) -> float:
    """The value that changes no "amax", or no "amin"."""
    if dtype == torch.bool:
        return name == "amin"
    if dtype.is_floating_point:
        return float("inf" if name == "amin" else "-inf")
    return torch.iinfo(dtype).max if name == "amin" else torch.iinfo(dtype).min


def _suits_numpy(items: Tensor) -> bool:
    return is_readable(items) and not in_transform()


def _by_numpy(name: str, items: Tensor, lengths: Ints, empty: float) -> Tensor:
    """NumPy needs no index for each item, which for bytes would be eight times their size."""
    array, filled = items.detach().numpy(), lengths > 0
    out = np.full(
        (len(lengths), *array.shape[1:]), empty, np.int64 if name == "sum" else array.dtype
    )
    if not array.size:
        return torch.from_numpy(out)
    starts = (lengths.cumsum() - lengths)[filled]
    if name != "sum" or array.dtype == np.int64:
        with np.errstate(invalid="ignore"):  # It would warn of NaN.
            out[filled] = _UFUNCS[name].reduceat(array, starts)
        return torch.from_numpy(out)
    rows = np.flatnonzero(filled)
    step = max(1, BLOCK // array[0].size)  # It would first widen all that it is given.
    for begin in range(0, len(array), step):
        first, last = starts.searchsorted(begin, "right") - 1, starts.searchsorted(begin + step)
        cuts = np.maximum(starts[first:last] - begin, 0)
        out[rows[first:last]] += np.add.reduceat(array[begin : begin + step], cuts, dtype=np.int64)
    return torch.from_numpy(out)
