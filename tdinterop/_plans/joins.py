"""Plans that make one batch from several."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Size, Tensor

from tdinterop._errors import BatchError
from tdinterop._plans.devices import SharedIndex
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


def plan_cat(sizes: list[Size], dim: int, *, lazy: bool = False) -> JoinOp:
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
    fn: Any = functools.partial(torch.cat, dim=dim) if dim else _cat_rows if lazy else torch.cat
    return JoinOp(fn, rank, Size(dims), range(rank), sizes, lazy)


def _cat_rows(parts: list[Tensor]) -> Tensor:
    """`torch.cat`, but a part with no rows has no say in the dtype, and must still fit."""
    for part in parts:
        if not isinstance(part, Tensor) or not part.numel():
            break
    else:
        return torch.cat(parts)
    if len({part.shape[1:] if isinstance(part, Tensor) else None for part in parts}) > 1:
        raise RuntimeError("uneven shapes")  # torch lets an empty tensor with one dim pass.
    return torch.cat([part for part in parts if len(part)] or parts)


def plan_where(mask: Tensor) -> JoinOp:
    """Take each row from the first of two batches where `mask` holds, else from the second."""
    batch, rank, shared = mask.shape, mask.ndim, SharedIndex((mask,))

    def choose(parts: list[Tensor]) -> Tensor:
        first, second = parts
        if not isinstance(second, Tensor) or first.shape != second.shape:
            raise RuntimeError("uneven shapes")  # As stack and cat do; the walk explains it.
        flags: Any = shared.on(first.device)[0]
        return torch.where(flags.reshape((*batch, *[1] * (first.ndim - rank))), first, second)

    return JoinOp(choose, rank, batch, range(rank), [batch, batch])
