"""Where the rows of a ragged entry lie in its flat buffer.

A layout is an int64 tensor on the CPU, of shape (*batch, 2 + ndim). For each row it holds the
start in the buffer, the number of its tensor subclass, and its sizes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdinterop._entries.subclasses import Subclasses
from tdinterop._plans.devices import CPU, upload
from tdinterop._plans.indexing import as_signed
from tdinterop._torch_private import are_untracked, in_transform, is_readable

START, SUBCLASS, SIZES = 0, 1, 2
_LONG_ROW = 64  # From this mean size, copying row by row beats an index for every value.
_WIDE_ROW = 512  # Up to this size, padding copies a full width for every row.
BLOCK = 1 << 18  # The number of values that get an index at a time, which bounds its memory.
_INTS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def quick(table: Tensor) -> Any:
    """A NumPy view where one can be had: on small tables it is several times faster than torch."""
    return table.numpy() if is_readable(table) and not in_transform() else table


def make_layout(sizes: Tensor, subclasses: Tensor | int = 0) -> Tensor:
    """The layout of rows of the given `sizes` that follow each other with no gap."""
    layout = sizes.new_empty((*sizes.shape[:-1], SIZES + sizes.shape[-1]))
    table, given = quick(layout), quick(sizes)
    numels = (given if given.shape[-1] == 1 else given.prod(-1)).reshape(-1)
    table[..., START] = (numels.cumsum(0) - numels).reshape(given.shape[:-1])
    table[..., SUBCLASS] = quick(subclasses) if isinstance(subclasses, Tensor) else subclasses
    table[..., SIZES:] = given
    return layout


def tidy(layout: Tensor) -> Tensor:
    """The layout that goes with `gather(values, layout)`."""
    new, numels = layout.clone(memory_format=torch.contiguous_format), spans(layout)[1]
    quick(new)[..., START] = (numels.cumsum(0) - numels).reshape(layout.shape[:-1])
    return new


def fingerprint(layout: Tensor) -> bytes | None:
    """What is equal for equal layouts, and is compared in no time. None if it cannot be read."""
    return layout.numpy().tobytes() if is_readable(layout) and not in_transform() else None


def used_subclasses(layout: Tensor, subclasses: Subclasses) -> tuple[Tensor, Subclasses]:
    """Drop the subclasses that no row has. This renumbers `layout` in place."""
    if len(subclasses) == 1 or not layout.numel():
        return layout, subclasses[:1]
    used, layout[..., SUBCLASS] = torch.unique(layout[..., SUBCLASS], return_inverse=True)
    return layout, tuple(subclasses[number] for number in used.tolist())


def counts(layout: Tensor) -> Tensor:
    """The number of values in each row, as a flat tensor."""
    return layout[..., SIZES:].prod(-1).reshape(-1)


def spans(layout: Tensor) -> tuple[Any, Any]:
    """The start and the number of values of each row."""
    table = quick(layout)
    numels = table[..., SIZES] if table.shape[-1] == SIZES + 1 else table[..., SIZES:].prod(-1)
    return table[..., START].reshape(-1), numels.reshape(-1)


def positions(starts: Any, numels: Any, device: torch.device = CPU) -> Tensor:
    """Where each value of each run lies. A device makes them itself, from two numbers a run."""
    shifts = starts - (numels.cumsum(0) - numels)
    if isinstance(shifts, np.ndarray) and device.type == "cpu":
        dtype = np.int32 if max((starts + numels).max(initial=0), numels.sum()) < 2**31 else None
        # torch's own would start threads for any size, which hangs a forked process.
        array = np.repeat(shifts.astype(dtype or np.int64), numels)
        return torch.from_numpy(np.add(array, np.arange(len(array), dtype=dtype), out=array))
    spread = repeat(upload(torch.as_tensor(shifts), device), torch.as_tensor(numels))
    return spread.add_(torch.arange(spread.shape[0], device=device))


def repeat(values: Tensor, numels: Tensor) -> Tensor:
    """Each of `values` as often as `numels`, which is on the CPU, says."""
    if torch.compiler.is_compiling():
        return values.repeat_interleave(numels.to(values.device), dim=0)
    if values.requires_grad and values.itemsize < 4 and torch.is_grad_enabled():
        return repeat(values.float(), numels).to(values.dtype)  # A narrow gradient would stall.
    total, source = int(quick(numels).sum()), _as_array(values)
    if source is not None and total and values.numel():  # NumPy needs no index for each value.
        return torch.from_numpy(source.repeat(quick(numels), 0)).view(values.dtype)
    numels = upload(numels.int() if total < 2**31 else numels, values.device)
    index = torch.repeat_interleave(numels, output_size=total)
    return as_signed(lambda signed: signed.index_select(0, index), values)


def compress(items: Tensor, flags: Tensor) -> Tensor:
    """A copy of the items whose flags, which are on the CPU, are true."""
    source = _as_array(items)
    if source is None:
        index = upload(flags.nonzero()[:, 0], items.device)
        return as_signed(lambda signed: signed.index_select(0, index), items)
    keep, done = flags.numpy(), 0
    out = items.new_empty((int(np.count_nonzero(keep)), *items.shape[1:]))
    target = _as_array(out)
    for begin in range(0, len(keep), BLOCK):
        picks = np.flatnonzero(keep[begin : begin + BLOCK])
        source[begin : begin + BLOCK].take(picks, 0, target[done : done + len(picks)], "clip")
        done += len(picks)
    return out


def gather(values: Tensor, layout: Tensor, *, copy: bool = False) -> Tensor:
    """The rows' values in order. Unless `copy`, it is a view where they lie so already."""
    if torch.compiler.is_compiling():  # A graph cannot choose by the layout's values.
        return values[positions(*spans(layout))]
    return gather_runs(values, *spans(layout), copy=copy)


def gather_runs(values: Tensor, starts: Any, numels: Any, *, copy: bool = False) -> Tensor:
    """`gather` for runs that are given by their starts and their lengths."""
    total = int(numels.sum())
    if _are_adjacent(starts, numels, total):
        first = int(starts[0]) if total else 0
        run = values if total == values.shape[0] else values[first : first + total]
        return run.clone() if copy else run
    source = _as_array(values)
    if source is None:
        index = positions(starts, numels, values.device)
        return as_signed(lambda signed: signed.index_select(0, index), values)
    out = values.new_empty(total)
    target = _as_array(out)
    if total >= _LONG_ROW * len(starts):
        _copy_runs(source, starts, target, numels.cumsum() - numels, numels)
    else:
        for done, index in _blocks(starts, numels):
            source.take(index, out=target[done], mode="clip")
    return out


def interleave(parts: list[Tensor], numels: Any) -> Tensor:
    """A run of each flat part in turn. `numels` has their lengths: a column for each part."""
    sources, total = list(map(_as_array, parts)), int(numels.sum())
    if total < _LONG_ROW * numels.size or any(source is None for source in sources):
        starts = (numels.T.cumsum() - numels.T.ravel()).reshape(numels.T.shape).T
        return gather_runs(torch.cat(parts), starts.ravel(), numels.ravel())
    out = parts[0].new_empty(total)
    places = (numels.cumsum() - numels.ravel()).reshape(numels.shape)
    for source, own, place in zip(sources, numels.T, places.T, strict=True):
        _copy_runs(source, own.cumsum() - own, _as_array(out), place, own)
    return out


def _copy_runs(source: Any, starts: Any, target: Any, places: Any, numels: Any) -> None:
    old, new = memoryview(source), memoryview(target)  # They are sliced faster than arrays.
    for start, place, count in zip(starts.tolist(), places.tolist(), numels.tolist(), strict=True):
        new[place : place + count] = old[start : start + count]


def group_rows(numels: Any) -> list[Any]:
    """The numbers of rows that follow each other, in groups of about a block of values."""
    return np.split(np.arange(len(numels)), np.flatnonzero(np.diff(numels.cumsum() // BLOCK)) + 1)


def scatter(values: Tensor, layout: Tensor, source: Tensor) -> None:
    """The reverse of `gather`: write flat `source` into the rows."""
    starts, numels = spans(layout)
    total = source.shape[0]
    if not torch.compiler.is_compiling() and _are_adjacent(starts, numels, total):
        values.narrow(0, int(starts[0]) if total else 0, total).copy_(source)
    elif isinstance(starts, np.ndarray) and values.is_cpu and are_untracked([values, source]):
        for done, index in _blocks(starts, numels):
            _put(values, torch.from_numpy(index), source[done])
    else:
        _put(values, positions(starts, numels, values.device), source)


def _put(values: Tensor, index: Tensor, source: Tensor) -> None:
    as_signed(lambda target, new: target.index_put_((index,), new), values, source)


def _are_adjacent(starts: Any, numels: Any, total: int) -> bool:
    return not total or bool((starts[1:] == (starts + numels)[:-1]).all())


def _blocks(starts: Any, numels: Any) -> Iterator[tuple[slice, Any]]:
    """Parts of the flat order, each with the positions of its values."""
    ends = numels.cumsum()
    for begin in range(0, int(ends[-1]), BLOCK):
        stop = min(begin + BLOCK, int(ends[-1]))
        rows = slice(ends.searchsorted(begin, "right"), ends.searchsorted(stop) + 1)
        firsts = ends[rows] - numels[rows]
        low, high = np.maximum(firsts, begin), np.minimum(ends[rows], stop)
        yield slice(begin, stop), positions(starts[rows] + low - firsts, high - low).numpy()


def _as_array(values: Tensor) -> Any:
    """The same bytes for NumPy, which copies short runs faster; None if torch must see the copy."""
    if not (is_readable(values) and are_untracked([values])) or values.itemsize not in _INTS:
        return None
    if values.is_conj() or values.is_neg():
        return None
    ints = _INTS[values.itemsize]
    return (values if values.dtype is ints else values.detach().view(ints)).numpy()


def padding_mask(sizes: Tensor, shape: list[int], side: str, device: torch.device) -> Tensor:
    """Which cells of a block of `shape` each row fills, for its first `len(shape)` dims."""
    batch, ndim = sizes.shape[:-1], len(shape)
    sizes = upload(sizes, device)
    masks = []
    for dim, length in enumerate(shape):
        steps = torch.arange(length, device=device, dtype=torch.int32 if length < 2**31 else None)
        steps = (steps.flip(0) if side == "left" else steps).view(length, *[1] * (ndim - dim - 1))
        masks.append(steps < sizes[..., dim].to(steps.dtype).view(*batch, *[1] * ndim))
    return functools.reduce(torch.logical_and, masks)


def pad(values: Tensor, layout: Tensor, fill: Tensor, shape: list[int], side: str) -> Tensor:
    """The rows in one block, each of the given shape, with `fill` in the other cells."""
    sizes = layout[..., SIZES:]
    size = (*sizes.shape[:-1], *shape)
    source, (starts, numels) = _as_array(values), spans(layout)
    width = math.prod(shape)
    # Where only the first dim varies, each row is one run in the block too.
    is_runs = source is not None and (len(shape) == 1 or (quick(sizes)[..., 1:] == shape[1:]).all())
    is_narrow = is_runs and 0 < width <= min(_WIDE_ROW, len(source))
    if is_narrow and source.flags.c_contiguous and not fill.requires_grad:
        windows = _pad_windows(source, starts, numels, width, _as_array(fill), side)
        return torch.from_numpy(windows.reshape(size)).view(values.dtype)
    block = fill.expand(size).clone(memory_format=torch.contiguous_format)
    if is_runs and numels.sum() >= _LONG_ROW * len(starts) > 0:
        places = np.arange(len(starts)) * width + (width - numels if side == "left" else 0)
        _copy_runs(source, starts, _as_array(block).reshape(-1), places, numels)
        return block
    if block.is_meta:
        return block
    mask, flat = padding_mask(sizes, shape, side, block.device), gather(values, layout)
    if flat.requires_grad and not flat.is_cpu and flat.numel():
        # The gradient of `masked_scatter` would wait for the device, to count the mask.
        index = mask.reshape(-1).cumsum(0).sub_(1).clamp_min_(0)
        return torch.where(mask, flat.index_select(0, index).view(size), block)
    return as_signed(lambda out, rows: out.masked_scatter_(mask, rows), block, flat)


def _pad_windows(source: Any, starts: Any, numels: Any, width: int, fill: Any, side: str) -> Any:
    """Copy each run with its neighbours, which NumPy does in one step, and then cover those."""
    steps, filled = np.arange(width, dtype=np.int16), numels.astype(np.int16)[:, None]
    firsts = starts + numels - width if side == "left" else starts
    inside = np.minimum(np.maximum(firsts, 0), len(source) - width)
    windows = np.ndarray(
        (len(source) - width + 1, width), source.dtype, source, 0, source.strides * 2
    )
    block = np.ascontiguousarray(windows[inside])
    for row in (inside != firsts).nonzero()[0].tolist():  # Those at an end of the buffer.
        start, count = starts[row], numels[row]
        block[row, start - firsts[row] :][:count] = source[start : start + count]
    np.copyto(block, fill, where=steps[::-1] >= filled if side == "left" else steps >= filled)
    return block
