"""Plans that make one batch from several."""

from __future__ import annotations

import functools

import torch
from torch import Size, Tensor

from tdinterop._errors import BatchError
from tdinterop._plans.ops import JoinOp


def plan_stack(sizes: list[Size], dim: int, *, lazy: bool = False) -> JoinOp:
    """Join along a new dim."""
    first, rank = sizes[0], len(sizes[0])
    if sizes.count(first) != len(sizes):
        other = next(size for size in sizes if size != first)
        raise BatchError(
            f"expected equal batch sizes, got {list(first)} and {list(other)}. Join their rows "
            "with cat(), or give each the batch_size [] and use lazy_stack()."
        )
    batch = Size((*first[:dim], len(sizes), *first[dim:]))
    sources = [*range(dim), None, *range(dim, rank)]
    fn = functools.partial(torch.stack, dim=dim) if dim else torch.stack
    return JoinOp(fn, rank, batch, sources, sizes, lazy)


def plan_cat(sizes: list[Size], dim: int) -> JoinOp:
    """Join along an existing dim."""
    first, rank = sizes[0], len(sizes[0])
    dims = list(first)
    total = 0
    for size in sizes:
        if len(size) == rank:
            dims[dim] = size[dim]
            total += size[dim]
        if list(size) != dims:
            raise BatchError(
                f"expected batch sizes that differ only in dim {dim}, "
                f"got {list(first)} and {list(size)}."
            )
    dims[dim] = total
    fn = functools.partial(torch.cat, dim=dim) if dim else torch.cat
    return JoinOp(fn, rank, Size(dims), range(rank), sizes)


def plan_where(mask: Tensor) -> JoinOp:
    """Take each row from the first of two batches where `mask` holds, else from the second."""
    batch, rank = mask.shape, mask.ndim

    def choose(parts: list[Tensor]) -> Tensor:
        first, second = parts
        if not isinstance(second, Tensor) or first.shape != second.shape:
            raise RuntimeError("uneven shapes")  # As stack and cat do; the walk explains it.
        wide = mask.reshape((*batch, *[1] * (first.ndim - rank)))
        return torch.where(wide.to(first.device), first, second)

    return JoinOp(choose, rank, batch, range(rank), [batch, batch])
