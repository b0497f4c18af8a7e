"""Plans for the shape methods. Dims arrive as checked positions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Size, Tensor

from tdinterop._errors import ArgumentError, BatchError, BatchIndexError
from tdinterop._plans.dims import Sources, broadcasts_to
from tdinterop._plans.indexing import as_signed, check_positions, plan_index, to_index_tensor
from tdinterop._plans.ops import RowOp, SplitOp


def plan_view(batch: Size, shape: Sequence[int]) -> RowOp:
    """Another batch size. Names survive only if it stays the same."""
    size = _fill_in(shape, batch)
    return _view(batch, size, range(len(size)) if size == batch else [None] * len(size))


def plan_regroup(batch: Size, start: int, stop: int, shape: Sequence[int]) -> RowOp:
    """Replace the dims from `start` up to `stop` by `shape`: `flatten` and `unflatten`."""
    middle = _fill_in(shape, batch[start:stop])
    inner = [start] if stop - start == len(middle) == 1 else [None] * len(middle)
    sources = [*range(start), *inner, *range(stop, len(batch))]
    return _view(batch, batch[:start] + middle + batch[stop:], sources)


def _view(batch: Size, size: Size, sources: Sources) -> RowOp:
    rank, sizes = len(batch), tuple(size)
    if rank == 1 and sizes:
        return RowOp(lambda t: torch.unflatten(t, 0, sizes), rank, size, sources, True)
    return RowOp(
        lambda t: t.view(*sizes, *t.shape[rank:]) if sizes else t.view(t.shape[rank:]),
        rank,
        size,
        sources,
        True,
    )


def plan_reshape(op: RowOp, *, copy: bool) -> RowOp:
    """A plan for a view, as one that always copies, or that copies only what it must."""

    def reshape(tensor: Tensor) -> Tensor:
        source = tensor.clone(memory_format=torch.contiguous_format) if copy else tensor
        return source.reshape((*op.batch, *tensor.shape[op.rank :]))

    return RowOp(reshape, op.rank, op.batch, op.sources, not copy)


def _fill_in(shape: Sequence[int], batch: Size) -> Size:
    rows, sizes = math.prod(batch), list(shape)
    if sizes.count(-1) == 1:
        known = -math.prod(sizes)
        if known > 0 and rows % known == 0:
            sizes[sizes.index(-1)] = rows // known
    if math.prod(sizes) != rows or min(sizes, default=0) < 0:
        raise BatchError(
            f"expected a shape for the {rows} rows of {list(batch)}, got {list(shape)}. "
            "Give the batch dims only."
        )
    return Size(sizes)


def plan_squeeze(batch: Size, dims: Sequence[int]) -> RowOp:
    """Drop those of `dims` that have size 1."""
    kept = [dim for dim in range(len(batch)) if dim not in dims or batch[dim] != 1]
    return _view(batch, Size([batch[dim] for dim in kept]), kept)


def plan_unsqueeze(batch: Size, dim: int) -> RowOp:
    """Add a dim of size 1."""
    rank, size = len(batch), Size((*batch[:dim], 1, *batch[dim:]) if dim else (1, *batch))
    fn: Any = (lambda t: t.unsqueeze(dim)) if dim else operator.itemgetter(None)
    return RowOp(fn, rank, size, (*range(dim), None, *range(dim, rank)), True)


def plan_permute(batch: Size, order: Sequence[int]) -> RowOp:
    """Reorder the batch dims."""
    rank = len(batch)
    if len(order) != rank:
        raise BatchError(f"expected an order for all {rank} batch dims, got {list(order)}.")
    size = Size([batch[dim] for dim in order])
    return RowOp(lambda t: t.permute((*order, *range(rank, t.ndim))), rank, size, order, True)


def plan_movedim(batch: Size, sources: Sequence[int], targets: Sequence[int]) -> RowOp:
    """Move some dims and keep the others in order."""
    if len(sources) != len(targets):
        raise BatchError(f"expected {len(sources)} destinations, got {list(targets)}.")
    order = [dim for dim in range(len(batch)) if dim not in sources]
    for target, source in sorted(zip(targets, sources, strict=True)):
        order.insert(target, source)
    return plan_permute(batch, order)


def plan_expand(batch: Size, shape: Sequence[int]) -> RowOp:
    """Broadcast to `shape`, in which -1 keeps a dim's size."""
    rank, added = len(batch), len(shape) - len(batch)
    sizes = [
        batch[dim - added] if size == -1 and dim >= added >= 0 else size
        for dim, size in enumerate(shape)
    ]
    if not broadcasts_to(batch, sizes) or any(size < 0 for size in sizes):
        raise BatchError(
            f"the batch size {list(batch)} does not broadcast to {list(shape)}. "
            "Only dims of size 1 can grow, and new dims go in front."
        )
    sources = [*[None] * added, *range(rank)]
    return RowOp(lambda t: t.expand((*sizes, *t.shape[rank:])), rank, Size(sizes), sources, True)


def plan_repeat(batch: Size, counts: Sequence[int]) -> RowOp:
    """Tile the batch."""
    rank, added = len(batch), len(counts) - len(batch)
    if added < 0 or any(count < 0 for count in counts):
        raise BatchError(
            f"expected a count of 0 or more for each of {rank} batch dims, got {list(counts)}."
        )
    size = Size(list(map(operator.mul, (*[1] * added, *batch), counts)))
    sources = [*[None] * added, *range(rank)]
    return RowOp(lambda t: t.repeat((*counts, *[1] * (t.ndim - rank))), rank, size, sources, False)


def plan_select(batch: Size, dim: int, index: Tensor) -> RowOp:
    """Take the given positions along one dim."""
    positions = _to_positions(index)
    if positions.ndim > 1:
        raise BatchIndexError(f"expected an index with one dim, got {list(positions.shape)}.")
    return plan_index(batch, (*[slice(None)] * dim, positions.reshape(-1)))


def plan_interleave(batch: Size, dim: int, repeats: int | Tensor) -> RowOp:
    """Repeat each position along one dim."""
    device = repeats.device if isinstance(repeats, Tensor) else "cpu"
    positions = torch.arange(batch[dim], device=device).repeat_interleave(repeats)
    return plan_select(batch, dim, positions)


def plan_flip(batch: Size, dims: Sequence[int]) -> RowOp:
    """Reverse some dims."""
    flip = functools.partial(as_signed, lambda t: t.flip(tuple(dims)))
    return RowOp(flip, len(batch), batch, range(len(batch)), False)


def plan_roll(batch: Size, shifts: Sequence[int], dims: Sequence[int] | None) -> RowOp:
    """Rotate some dims; with none, rotate the rows in their flat order."""
    rank, rows = len(batch), math.prod(batch)
    if len(shifts) != (1 if dims is None else len(dims)):
        raise BatchError(f"expected one shift a dim, got {list(shifts)} for the dims {dims}.")

    def roll(tensor: Tensor) -> Tensor:
        if dims is not None:
            return tensor.roll(shifts, tuple(dims))
        return tensor.reshape((rows, *tensor.shape[rank:])).roll(shifts, 0).reshape(tensor.shape)

    return RowOp(roll, rank, batch, range(rank), False)


def plan_narrow(batch: Size, dim: int, start: int, length: int) -> RowOp:
    """A slice that must lie within the dim."""
    first = start + batch[dim] if start < 0 else start
    if first < 0 or length < 0 or first + length > batch[dim]:
        raise BatchError(
            f"{length} rows from {start} do not fit in dim {dim} of {list(batch)}. "
            "A slice stops at the end by itself."
        )
    return plan_index(batch, (*[slice(None)] * dim, slice(first, first + length)))


def plan_gather(batch: Size, dim: int, index: Tensor) -> RowOp:
    """`torch.gather` over the batch dims."""
    rank, positions = len(batch), _to_positions(index)
    size = positions.shape
    if len(size) != rank or any(size[d] > batch[d] for d in range(rank) if d != dim):
        raise BatchError(
            f"expected an index of {rank} dims, no larger than {list(batch)} outside dim {dim}, "
            f"got {list(size)}. index_select() takes an index with one dim."
        )
    parts = [
        torch.arange(size[d], device=positions.device).view(-1, *[1] * (rank - d - 1))
        for d in range(rank)
    ]
    parts[dim] = check_positions(positions, batch, dim)
    op = plan_index(batch, tuple(parts))
    return RowOp(op.fn, rank, size, range(rank), False, check=op.check)


def _to_positions(index: Tensor) -> Tensor:
    positions = to_index_tensor(index)
    if positions.dtype == torch.bool:
        raise BatchIndexError("expected integer positions, got a mask. Use masked_select().")
    return positions


def plan_blank(batch: Size, size: Size) -> RowOp:
    """Room for rows like these, all zero."""
    rank = len(batch)
    sources = range(rank) if len(size) == rank else [None] * len(size)
    return RowOp(lambda t: t.new_zeros((*size, *t.shape[rank:])), rank, size, sources, False, True)


def plan_unbind(batch: Size, dim: int) -> SplitOp:
    """One part for each position along a dim."""
    lead = [slice(None)] * dim
    return SplitOp(
        (lambda t: t.unbind(dim)) if dim else Tensor.unbind,
        len(batch),
        [batch[:dim] + batch[dim + 1 :]] * batch[dim],
        [other for other in range(len(batch)) if other != dim],
        lambda: [plan_index(batch, (*lead, i) if dim else i) for i in range(batch[dim])],
    )


def plan_split(batch: Size, dim: int, lengths: int | Sequence[int]) -> SplitOp:
    """Parts of one length, of which the last may be shorter, or of the given lengths."""
    total = batch[dim]
    if isinstance(lengths, Sequence):
        sizes = list(lengths)
    elif lengths > 0 or lengths == total:
        sizes, left = [], total
        while left > lengths:  # Not a range, which would fix the value of a symbolic size.
            sizes.append(lengths)
            left = left - lengths
        sizes.append(left)
    else:
        raise ArgumentError(f"the size of a part must be positive, got {lengths}.")
    if sum(sizes) != total or min(sizes, default=0) < 0:
        raise BatchError(f"expected sizes that add up to {total} for dim {dim}, got {sizes}.")
    before, after = tuple(batch)[:dim], tuple(batch)[dim + 1 :]
    return SplitOp(
        lambda t: t.split_with_sizes(sizes, dim),
        len(batch),
        [Size((*before, size, *after)) for size in sizes],
        range(len(batch)),
        lambda: _plan_runs(batch, dim, sizes),
    )


def _plan_runs(batch: Size, dim: int, sizes: list[int]) -> list[RowOp]:
    ops, start = [], 0
    for size in sizes:  # Not accumulate(), which would fix the value of a symbolic size.
        ops.append(plan_narrow(batch, dim, start, size))
        start = start + size
    return ops
