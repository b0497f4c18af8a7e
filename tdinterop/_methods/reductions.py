"""Reductions over batch dims, or with no dim over all of each entry."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, Self, TypeAlias, overload

import torch
from torch import Size, Tensor

from tdinterop._entries.dense import kind
from tdinterop._errors import ArgumentError, BatchError
from tdinterop._plans.dims import NO_BATCH, Dim, find_dim, find_dims
from tdinterop._plans.ops import ReduceOp, ValueOp
from tdinterop._tree.describing import holds_nulls
from tdinterop._tree.node import N, Node, leaves
from tdinterop._tree.values import map_values, reduce_values

Dims: TypeAlias = Dim | Sequence[Dim]


class ReductionMethods(Node):
    """Per-row objects are left out of the result, and whole-batch entries stay as they are."""

    __slots__ = ()

    @overload
    def sum(self, dim: Dims | None = None, keepdim: bool = False) -> Self: ...
    @overload
    def sum(self, *, reduce: Literal[True]) -> Tensor: ...
    def sum(self, dim: Dims | None = None, keepdim: bool = False, *, reduce: bool = False) -> Any:
        """The sums; with `reduce`, one tensor for all the numbers there are."""
        if reduce:
            return _pooled(self, dim, keepdim).sum()
        return _reduce(self, torch.sum, dim, keepdim)

    @overload
    def mean(self, dim: Dims | None = None, keepdim: bool = False) -> Self: ...
    @overload
    def mean(self, *, reduce: Literal[True]) -> Tensor: ...
    def mean(self, dim: Dims | None = None, keepdim: bool = False, *, reduce: bool = False) -> Any:
        """The means, which are floats; with `reduce`, one tensor for all the numbers there are."""
        if reduce:
            return _floats(_pooled(self, dim, keepdim)).mean()
        return _reduce(self, _mean, dim, keepdim)

    def prod(self, dim: Dims | None = None, keepdim: bool = False) -> Self:
        """The products."""
        return _reduce(self, _prod, dim, keepdim)

    def std(self, dim: Dims | None = None, keepdim: bool = False, *, correction: float = 1) -> Self:
        """The standard deviations."""
        return _reduce(self, lambda t, d: _floats(t).std(d, correction=correction), dim, keepdim)

    def var(self, dim: Dims | None = None, keepdim: bool = False, *, correction: float = 1) -> Self:
        """The variances."""
        return _reduce(self, lambda t, d: _floats(t).var(d, correction=correction), dim, keepdim)

    def amax(self, dim: Dims | None = None, keepdim: bool = False) -> Self:
        """The greatest values."""
        return _reduce(self, torch.amax, dim, keepdim)

    def amin(self, dim: Dims | None = None, keepdim: bool = False) -> Self:
        """The least values."""
        return _reduce(self, torch.amin, dim, keepdim)

    @overload
    def max(self, dim: None = None) -> Self: ...
    @overload
    def max(self, dim: Dim, keepdim: bool = False) -> tuple[Self, Self]: ...
    def max(self, dim: Dim | None = None, keepdim: bool = False) -> Any:
        """The greatest values; along a dim, the named tuple `(values, indices)`."""
        return _extreme(self, torch.max, torch.return_types.max, dim, keepdim)

    @overload
    def min(self, dim: None = None) -> Self: ...
    @overload
    def min(self, dim: Dim, keepdim: bool = False) -> tuple[Self, Self]: ...
    def min(self, dim: Dim | None = None, keepdim: bool = False) -> Any:
        """The least values; along a dim, the named tuple `(values, indices)`."""
        return _extreme(self, torch.min, torch.return_types.min, dim, keepdim)

    @overload
    def all(self, dim: None = None) -> bool: ...
    @overload
    def all(self, dim: Dims, keepdim: bool = False) -> Self: ...
    def all(self, dim: Dims | None = None, keepdim: bool = False) -> Any:
        """Whether all values are true: along dims, or as one bool for every tensor there is."""
        if dim is None:
            return all(_truths(self, torch.all))
        return _reduce(self, torch.all, dim, keepdim)

    @overload
    def any(self, dim: None = None) -> bool: ...
    @overload
    def any(self, dim: Dims, keepdim: bool = False) -> Self: ...
    def any(self, dim: Dims | None = None, keepdim: bool = False) -> Any:
        """Whether any value is true: along dims, or as one bool for every tensor there is."""
        if dim is None:
            return any(_truths(self, torch.any))
        return _reduce(self, torch.any, dim, keepdim)

    def logsumexp(self, dim: Dims | None = None, keepdim: bool = False) -> Self:
        """The logarithm of the sum of exponentials, by default over all batch dims."""
        dims = tuple(range(len(self._batch_size))) or None if dim is None else dim
        return _reduce(self, torch.logsumexp, dims, keepdim)

    def softmax(self, dim: Dim, dtype: torch.dtype | None = None) -> Self:
        """The softmax along a batch dim. The rows stay, so per-row objects stay too."""
        batch, rank = self._batch_size, len(self._batch_size)
        at = find_dim(dim, rank, self._names)
        op = ReduceOp(
            lambda t: _floats(t).softmax(at, dtype),
            rank,
            batch,
            range(rank),
            (at,),
            keeps_rows=True,
        )
        return reduce_values(self, op)


def _reduce(node: N, fn: Callable[..., Tensor], dim: Dims | None, keepdim: bool) -> N:
    """`fn` takes a tensor and a tuple of dims, and drops those."""
    batch, rank = node._batch_size, len(node._batch_size)
    if dim is None:
        size = Size([1] * rank) if keepdim else NO_BATCH
        op = ReduceOp(lambda t: fn(t.reshape(-1), (0,)).reshape(size), rank, size, (), whole=True)
        return reduce_values(node, op)
    dims = find_dims(dim, rank, node._names)
    if not dims:
        raise ArgumentError("expected at least one dim. Leave out dim to reduce whole entries.")
    kept = [d for d in range(rank) if keepdim or d not in dims]
    size = Size([1 if d in dims else batch[d] for d in kept])

    def reduce(tensor: Tensor) -> Tensor:
        result = fn(tensor, dims)
        return result.reshape((*size, *tensor.shape[rank:])) if keepdim else result

    return reduce_values(node, ReduceOp(reduce, rank, size, kept, dims))


def _extreme(node: Node, fn: Any, pair: Any, dim: Dim | None, keepdim: bool) -> Any:
    if dim is None:
        return _reduce(node, lambda t, _: fn(t), None, keepdim)
    at = find_dim(dim, len(node._batch_size), node._names)
    values = _reduce(node, lambda t, _: fn(t, at).values, at, keepdim)
    return pair((values, _reduce(node, lambda t, _: fn(t, at).indices, at, keepdim)))


def _pooled(node: Node, dim: Dims | None, keepdim: bool) -> Tensor:
    """All the numbers, in one dim."""
    if dim is not None or keepdim:
        raise ArgumentError("reduce=True takes no dim. Reduce along it, then join the values().")
    for path, entry in leaves(node):
        if kind(entry)._numeric and holds_nulls(entry):
            raise BatchError("has nulls, so there is no total. Fill or drop those rows.", path)
    parts: list[Tensor] = []

    def record(tensor: Tensor) -> Tensor:
        parts.append(tensor.reshape(-1))
        return tensor

    map_values(node, ValueOp(record))
    if len({part.dtype for part in parts}) > 1:  # Or half precision would have to hold the ints.
        parts = [p.float() if p.is_floating_point() and p.itemsize < 4 else p for p in parts]
    return torch.cat(parts) if parts else torch.zeros(0)


def _truths(node: Node, fn: Callable[[Tensor], Tensor]) -> list[bool]:
    truths: list[bool] = []

    def record(tensor: Tensor) -> Tensor:
        truths.append(bool(fn(tensor)))
        return tensor

    map_values(node, ValueOp(record))
    return truths


def _mean(tensor: Tensor, dims: tuple[int, ...]) -> Tensor:
    return (tensor if tensor.is_floating_point() else _floats(tensor)).mean(dims)


def _prod(tensor: Tensor, dims: tuple[int, ...]) -> Tensor:
    for dim in sorted(dims, reverse=True):
        tensor = tensor.prod(dim)
    return tensor


def _floats(tensor: Tensor) -> Tensor:
    exact = tensor.is_floating_point() or tensor.is_complex()
    return tensor if exact else tensor.to(torch.get_default_dtype())
