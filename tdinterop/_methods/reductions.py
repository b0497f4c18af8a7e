"""Reductions over batch dims, or with no dim over all of each entry."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeAlias, overload

import torch
from torch import Size, Tensor

from tdinterop._entries.dense import kind
from tdinterop._entries.flattening import flat
from tdinterop._entries.ragged.segments import neutral, to_floats
from tdinterop._errors import ArgumentError, BatchError, warn
from tdinterop._plans.dims import NO_BATCH, Dim, find_dim, find_dims
from tdinterop._plans.ops import ReduceOp, ValueOp
from tdinterop._torch_private import is_readable
from tdinterop._tree.describing import holds_nulls
from tdinterop._tree.node import N, Node, leaves
from tdinterop._tree.nulls import fill_nulls, reduce_present
from tdinterop._tree.values import map_values, reduce_values

Dims: TypeAlias = Dim | Sequence[Dim]


class ReductionMethods(Node):
    """Per-row objects are left out of the result, and whole-batch entries stay as they are.

    One null makes a result null, as a NaN does. With `skip_nulls`, both are left out instead.
    """

    __slots__ = ()

    @overload
    def sum(
        self, dim: Dims | None = None, keepdim: bool = False, *, skip_nulls: bool = False
    ) -> Self: ...
    @overload
    def sum(self, *, reduce: Literal[True], skip_nulls: bool = False) -> Tensor: ...
    def sum(
        self,
        dim: Dims | None = None,
        keepdim: bool = False,
        *,
        reduce: bool = False,
        skip_nulls: bool = False,
    ) -> Any:
        """The sums. Per-row objects, codes and times are left out, and whole-batch entries stay.

        Args:
            dim: Batch dims, by number or by name. By default each whole entry is reduced.
            keepdim: Whether those dims stay, with size 1.
            reduce: Give one tensor for all the numbers there are.
            skip_nulls: Leave out nulls and NaN. By default one null makes its result null.

        Raises:
            IndexError: If a dim is out of range.
            ValueError: If no batch dim has a given name, or `reduce` comes with a dim.
            RuntimeError: If it would combine ragged rows of different shapes, or `reduce` meets
                nulls that are not skipped.

        Examples:
            >>> td = TensorDict(x=[[1, 2], [3, 4]], name=["a", "b"], batch_size=[2])
            >>> td.sum(0).decode(), td.sum().decode()
            ({'x': [4, 6]}, {'x': 10})
        """
        if reduce:
            return _pooled(self, dim, keepdim, skip_nulls).sum()
        return _reduce(self, torch.sum, dim, keepdim, _Skip(0) if skip_nulls else None)

    @overload
    def mean(
        self, dim: Dims | None = None, keepdim: bool = False, *, skip_nulls: bool = False
    ) -> Self: ...
    @overload
    def mean(self, *, reduce: Literal[True], skip_nulls: bool = False) -> Tensor: ...
    def mean(
        self,
        dim: Dims | None = None,
        keepdim: bool = False,
        *,
        reduce: bool = False,
        skip_nulls: bool = False,
    ) -> Any:
        """The means, which are floats. Entries are left out as by `sum`.

        Args:
            dim: Batch dims, by number or by name. By default each whole entry is reduced.
            keepdim: Whether those dims stay, with size 1.
            reduce: Give one tensor for all the numbers there are.
            skip_nulls: Leave out nulls and NaN. By default one null makes its result null.

        Raises:
            IndexError: If a dim is out of range.
            ValueError: If no batch dim has a given name, or `reduce` comes with a dim.
            RuntimeError: If it would combine ragged rows of different shapes, or `reduce` meets
                nulls that are not skipped.

        Examples:
            >>> td = TensorDict(batch_size=[3]).set("age", [20, 0, 30], valid=[True, False, True])
            >>> td.mean(0).decode(), td.mean(0, skip_nulls=True).decode()
            ({'age': None}, {'age': 25.0})
        """
        if reduce:
            return to_floats(_pooled(self, dim, keepdim, skip_nulls)).mean()
        return _reduce(
            self, _mean, dim, keepdim, _Skip(0, True, _present_mean) if skip_nulls else None
        )

    def prod(
        self, dim: Dims | None = None, keepdim: bool = False, *, skip_nulls: bool = False
    ) -> Self:
        """The products. See `sum` for an example.

        Args:
            dim: Batch dims, by number or by name. By default each whole entry is reduced.
            keepdim: Whether those dims stay, with size 1.
            skip_nulls: Leave out nulls and NaN. By default one null makes its result null.

        Raises:
            IndexError: If a dim is out of range.
            ValueError: If no batch dim has a given name.
            RuntimeError: If it would combine ragged rows of different shapes.
        """
        return _reduce(self, _prod, dim, keepdim, _Skip(1) if skip_nulls else None)

    def std(
        self,
        dim: Dims | None = None,
        keepdim: bool = False,
        *,
        correction: float = 1,
        skip_nulls: bool = False,
    ) -> Self:
        """The standard deviations. See `mean` for an example.

        Args:
            dim: Batch dims, by number or by name. By default each whole entry is reduced.
            keepdim: Whether those dims stay, with size 1.
            correction: Taken from the count in the divisor: 1 for a sample, 0 for a population.
            skip_nulls: Leave out nulls and NaN. By default one null makes its result null.

        Raises:
            IndexError: If a dim is out of range.
            ValueError: If no batch dim has a given name.
            RuntimeError: If it would combine ragged rows of different shapes.
        """
        skip = (
            _Skip(0, True, lambda t, v, d: _present_var(t, v, d, correction).sqrt())
            if skip_nulls
            else None
        )
        return _reduce(
            self,
            lambda t, d: _precisely(t, lambda t: t.std(d, correction=correction)),
            dim,
            keepdim,
            skip,
        )

    def var(
        self,
        dim: Dims | None = None,
        keepdim: bool = False,
        *,
        correction: float = 1,
        skip_nulls: bool = False,
    ) -> Self:
        """The variances. See `mean` for an example.

        Args:
            dim: Batch dims, by number or by name. By default each whole entry is reduced.
            keepdim: Whether those dims stay, with size 1.
            correction: Taken from the count in the divisor: 1 for a sample, 0 for a population.
            skip_nulls: Leave out nulls and NaN. By default one null makes its result null.

        Raises:
            IndexError: If a dim is out of range.
            ValueError: If no batch dim has a given name.
            RuntimeError: If it would combine ragged rows of different shapes.
        """
        skip = (
            _Skip(0, True, lambda t, v, d: _present_var(t, v, d, correction))
            if skip_nulls
            else None
        )
        return _reduce(
            self,
            lambda t, d: _precisely(t, lambda t: t.var(d, correction=correction)),
            dim,
            keepdim,
            skip,
        )

    def amax(
        self, dim: Dims | None = None, keepdim: bool = False, *, skip_nulls: bool = False
    ) -> Self:
        """The greatest values. See `sum` for an example.

        Args:
            dim: Batch dims, by number or by name. By default each whole entry is reduced.
            keepdim: Whether those dims stay, with size 1.
            skip_nulls: Leave out nulls and NaN. By default one null makes its result null.

        Raises:
            IndexError: If a dim is out of range, or has no rows.
            ValueError: If no batch dim has a given name.
            RuntimeError: If it would combine ragged rows of different shapes.
        """
        return _reduce(self, torch.amax, dim, keepdim, _extremes("amax") if skip_nulls else None)

    def amin(
        self, dim: Dims | None = None, keepdim: bool = False, *, skip_nulls: bool = False
    ) -> Self:
        """The least values. See `sum` for an example.

        Args:
            dim: Batch dims, by number or by name. By default each whole entry is reduced.
            keepdim: Whether those dims stay, with size 1.
            skip_nulls: Leave out nulls and NaN. By default one null makes its result null.

        Raises:
            IndexError: If a dim is out of range, or has no rows.
            ValueError: If no batch dim has a given name.
            RuntimeError: If it would combine ragged rows of different shapes.
        """
        return _reduce(self, torch.amin, dim, keepdim, _extremes("amin") if skip_nulls else None)

    @overload
    def max(self, dim: None = None, *, skip_nulls: bool = False) -> Self: ...
    @overload
    def max(
        self, dim: Dim, keepdim: bool = False, *, skip_nulls: bool = False
    ) -> tuple[Self, Self]: ...
    def max(
        self, dim: Dim | None = None, keepdim: bool = False, *, skip_nulls: bool = False
    ) -> Any:
        """The greatest values; along a dim, the named tuple `(values, indices)`.

        Args:
            dim: One batch dim, by number or by name. By default each whole entry is reduced.
            keepdim: Whether that dim stays, with size 1.
            skip_nulls: Leave out nulls and NaN. By default one null makes its result null.

        Raises:
            IndexError: If a dim is out of range, or has no rows.
            ValueError: If no batch dim has a given name.
            RuntimeError: If it would combine ragged rows of different shapes.

        Examples:
            >>> values, indices = TensorDict(x=[1, 9, 5], y=[7, 2, 3], batch_size=[3]).max(0)
            >>> values.decode(), indices.decode()
            ({'x': 9, 'y': 7}, {'x': 1, 'y': 0})
        """
        return _extreme(
            self,
            torch.max,
            torch.return_types.max,
            dim,
            keepdim,
            _extremes("amax") if skip_nulls else None,
        )

    @overload
    def min(self, dim: None = None, *, skip_nulls: bool = False) -> Self: ...
    @overload
    def min(
        self, dim: Dim, keepdim: bool = False, *, skip_nulls: bool = False
    ) -> tuple[Self, Self]: ...
    def min(
        self, dim: Dim | None = None, keepdim: bool = False, *, skip_nulls: bool = False
    ) -> Any:
        """The least values; along a dim, the named tuple `(values, indices)`.

        See `max` for an example.

        Args:
            dim: One batch dim, by number or by name. By default each whole entry is reduced.
            keepdim: Whether that dim stays, with size 1.
            skip_nulls: Leave out nulls and NaN. By default one null makes its result null.

        Raises:
            IndexError: If a dim is out of range, or has no rows.
            ValueError: If no batch dim has a given name.
            RuntimeError: If it would combine ragged rows of different shapes.
        """
        return _extreme(
            self,
            torch.min,
            torch.return_types.min,
            dim,
            keepdim,
            _extremes("amin") if skip_nulls else None,
        )

    @overload
    def all(self, dim: None = None, *, skip_nulls: bool = False) -> bool: ...
    @overload
    def all(self, dim: Dims, keepdim: bool = False, *, skip_nulls: bool = False) -> Self: ...
    def all(
        self, dim: Dims | None = None, keepdim: bool = False, *, skip_nulls: bool = False
    ) -> Any:
        """Whether all values are true: along dims, or as one bool for every tensor there is.

        Args:
            dim: Batch dims, by number or by name. With none, the result is a Python bool.
            keepdim: Whether those dims stay, with size 1.
            skip_nulls: Leave out nulls and NaN.

        Raises:
            IndexError: If a dim is out of range.
            ValueError: If no batch dim has a given name.
            RuntimeError: If it would combine ragged rows of different shapes.

        Examples:
            >>> td = TensorDict(x=[1, 2], name=["a", "b"], batch_size=[2])
            >>> same = td == td.replace(name=["a", "z"])
            >>> same.all(), same.all(0).decode()
            (False, {'x': True, 'name': False})
        """
        if dim is None:
            return all(_truths(fill_nulls(self, 1) if skip_nulls else self, torch.all))
        return _reduce(self, torch.all, dim, keepdim, _Skip(1) if skip_nulls else None)

    @overload
    def any(self, dim: None = None, *, skip_nulls: bool = False) -> bool: ...
    @overload
    def any(self, dim: Dims, keepdim: bool = False, *, skip_nulls: bool = False) -> Self: ...
    def any(
        self, dim: Dims | None = None, keepdim: bool = False, *, skip_nulls: bool = False
    ) -> Any:
        """Whether any value is true: along dims, or as one bool for every tensor there is.

        See `all` for an example.

        Args:
            dim: Batch dims, by number or by name. With none, the result is a Python bool.
            keepdim: Whether those dims stay, with size 1.
            skip_nulls: Leave out nulls and NaN.

        Raises:
            IndexError: If a dim is out of range.
            ValueError: If no batch dim has a given name.
            RuntimeError: If it would combine ragged rows of different shapes.
        """
        if dim is None:
            return any(_truths(fill_nulls(self, 0) if skip_nulls else self, torch.any))
        return _reduce(self, torch.any, dim, keepdim, _Skip(0) if skip_nulls else None)

    def logsumexp(
        self, dim: Dims | None = None, keepdim: bool = False, *, skip_nulls: bool = False
    ) -> Self:
        """The logarithm of the sum of exponentials, by default over all batch dims.

        See `sum` for an example.

        Args:
            dim: Batch dims, by number or by name.
            keepdim: Whether those dims stay, with size 1.
            skip_nulls: Leave out nulls and NaN. By default one null makes its result null.

        Raises:
            IndexError: If a dim is out of range.
            ValueError: If no batch dim has a given name.
            RuntimeError: If it would combine ragged rows of different shapes.
        """
        dims = tuple(range(len(self._batch_size))) or None if dim is None else dim
        skip = _Skip(0, False, _present_logsumexp) if skip_nulls else None
        return _reduce(self, torch.logsumexp, dims, keepdim, skip)

    def softmax(self, dim: Dim, dtype: torch.dtype | None = None) -> Self:
        """The softmax along a batch dim. The rows stay, so per-row objects stay too.

        Args:
            dim: By number or by name.
            dtype: The floats in which it is computed and returned.

        Raises:
            IndexError: If `dim` is out of range.
            ValueError: If no batch dim has that name.
            RuntimeError: If ragged rows differ in shape.

        Examples:
            >>> TensorDict(score=[3.0, 3.0], name=["a", "b"], batch_size=[2]).softmax(0).decode()
            [{'score': 0.5, 'name': 'a'}, {'score': 0.5, 'name': 'b'}]
        """
        batch, rank = self._batch_size, len(self._batch_size)
        at = find_dim(dim, rank, self._names)
        op = ReduceOp(
            lambda t: to_floats(t).softmax(at, dtype),
            rank,
            batch,
            range(rank),
            (at,),
            keeps_rows=True,
        )
        return reduce_values(self, op)


class _Skip(NamedTuple):
    """How a reduction leaves out nulls."""

    blank: float | str  # What stands in for them, or the extreme that it must not change.
    needs_one: bool = False  # Whether the result of no value at all is null.
    fn: Callable[[Tensor, Tensor, tuple[int, ...]], Tensor] | None = None  # If it needs the mask.


def _extremes(name: str) -> _Skip:
    return _Skip(name, needs_one=True)


def _reduce(
    node: N, fn: Callable[..., Tensor], dim: Dims | None, keepdim: bool, skip: _Skip | None = None
) -> N:
    """`fn` takes a tensor and a tuple of dims, and drops those."""
    batch, rank = node._batch_size, len(node._batch_size)
    if dim is None:
        size = Size([1] * rank) if keepdim else NO_BATCH
        dims: tuple[int, ...] = (0,)
        op = ReduceOp(lambda t: fn(t.reshape(-1), dims).reshape(size), rank, size, (), whole=True)
    else:
        dims = find_dims(dim, rank, node._names)
        if not dims:
            raise ArgumentError("expected at least one dim. Leave out dim to reduce whole entries.")
        kept = [d for d in range(rank) if keepdim or d not in dims]
        size = Size([1 if d in dims else batch[d] for d in kept])

        def reduce(tensor: Tensor) -> Tensor:
            result = fn(tensor, dims)
            return result.reshape((*size, *tensor.shape[rank:])) if keepdim else result

        op = ReduceOp(reduce, rank, size, kept, dims)
    if skip is None:
        return reduce_values(node, op)

    def reduce_valid(tensor: Tensor, valid: Tensor | None) -> Tensor:
        if valid is None:
            return op.fn(tensor)
        blank = neutral(skip.blank, tensor.dtype) if isinstance(skip.blank, str) else skip.blank
        filled = tensor.masked_fill(~valid, blank)
        result = fn(filled, dims) if skip.fn is None else skip.fn(filled, valid, dims)
        if skip.needs_one and result.is_floating_point():
            result = result.masked_fill(~valid.any(dims), float("nan"))
        return result.reshape(size if op.whole else (*size, *tensor.shape[rank:]))

    return reduce_present(node, op, reduce_valid, needs_one=skip.needs_one)


def _present_mean(filled: Tensor, valid: Tensor, dims: tuple[int, ...]) -> Tensor:
    def mean(floats: Tensor) -> Tensor:
        wide = floats.float() if floats.itemsize < 4 else floats  # The sum may overflow.
        return (wide.sum(dims) / valid.sum(dims).clamp_min(1)).to(floats.dtype)

    return _checked_mean(_precisely(filled, mean), filled)


def _present_var(filled: Tensor, valid: Tensor, dims: tuple[int, ...], correction: float) -> Tensor:
    def var(floats: Tensor) -> Tensor:
        wide, count = (
            floats.float() if floats.itemsize < 4 else floats,
            valid.sum(dims, keepdim=True),
        )
        offsets = (wide - wide.sum(dims, keepdim=True) / count.clamp_min(1)).masked_fill(~valid, 0)
        result = offsets.abs().square().sum(dims) / (count.squeeze(dims) - correction).clamp_min(0)
        return result.to(floats.real.dtype)

    return _precisely(filled, var)


def _present_logsumexp(filled: Tensor, valid: Tensor, dims: tuple[int, ...]) -> Tensor:
    return to_floats(filled).masked_fill(~valid, float("-inf")).logsumexp(dims)


def _extreme(
    node: Node, fn: Any, pair: Any, dim: Dim | None, keepdim: bool, skip: _Skip | None
) -> Any:
    if dim is None:
        return _reduce(node, lambda t, _: fn(t), None, keepdim, skip)
    at = find_dim(dim, len(node._batch_size), node._names)
    values = _reduce(node, lambda t, _: fn(t, at).values, at, keepdim, skip)

    def first_valid(filled: Tensor, valid: Tensor, dims: tuple[int, ...]) -> Tensor:
        # What stands in for a null may be as extreme as a value.
        extreme: Tensor = fn(filled, at, keepdim=True).values
        return ((filled == extreme) & valid).byte().argmax(at)

    skip = skip and skip._replace(fn=first_valid)
    return pair((values, _reduce(node, lambda t, _: fn(t, at).indices, at, keepdim, skip)))


def _pooled(node: Node, dim: Dims | None, keepdim: bool, skip_nulls: bool) -> Tensor:
    """All the numbers, in one dim."""
    if dim is not None or keepdim:
        raise ArgumentError("reduce=True takes no dim. Reduce along it, then join the values().")
    for path, entry in () if skip_nulls else leaves(node):
        if kind(entry)._numeric and holds_nulls(entry):
            raise BatchError(
                "has nulls, so there is no total. Fill them, or pass skip_nulls=True.", path
            )
    parts: list[Tensor] = []

    def record(tensor: Tensor) -> Tensor:
        parts.append(tensor.reshape(-1))
        return tensor

    def record_valid(tensor: Tensor, valid: Tensor | None) -> Tensor:
        return record(tensor if valid is None else tensor[valid])

    if skip_nulls:
        op = ReduceOp(record, len(node._batch_size), NO_BATCH, (), whole=True)
        reduce_present(node, op, record_valid, needs_one=False)
        parts += [
            flat(leaf) for _, leaf in leaves(node) if kind(leaf)._whole and kind(leaf)._numeric
        ]
    else:
        map_values(node, ValueOp(record))
    if len({part.dtype for part in parts}) > 1:  # Or half precision would have to hold the ints.
        parts = [p.float() if p.is_floating_point() and p.itemsize < 4 else p for p in parts]
    return torch.cat(parts) if parts else torch.zeros(0)


def _truths(node: Node, fn: Callable[[Tensor], Tensor]) -> list[bool]:
    truths: list[bool] = []

    def record(tensor: Tensor) -> Tensor:
        truths.append(bool(fn(tensor)))
        return tensor

    # A null is false, whether its slot holds 0 or NaN.
    has_nulls = any(kind(leaf)._numeric and holds_nulls(leaf) for _, leaf in leaves(node))
    as_bools = ValueOp(Tensor.bool)
    map_values(fill_nulls(map_values(node, as_bools), 0) if has_nulls else node, ValueOp(record))
    return truths


def _mean(tensor: Tensor, dims: tuple[int, ...]) -> Tensor:
    if tensor.is_floating_point():
        return tensor.mean(dims)
    return _checked_mean(_precisely(tensor, lambda wide: wide.mean(dims)), tensor)


def _precisely(tensor: Tensor, fn: Callable[[Tensor], Tensor]) -> Tensor:
    """A statistic in the tensor's own floats, or the default ones, with sums that don't round."""
    floats = to_floats(tensor[:0] if tensor.ndim else tensor).dtype
    is_wide = tensor.is_cpu and tensor.dtype in (torch.int32, torch.int64)
    result = fn(tensor.double() if is_wide else to_floats(tensor))
    return result.to(floats) if is_wide else result


def _checked_mean(mean: Tensor, source: Tensor) -> Tensor:
    is_whole = source.dtype in (torch.int32, torch.int64) and is_readable(mean)
    if is_whole and (mean.abs() > 2 / torch.finfo(mean.dtype).eps).any():
        warn(
            f"the mean of integers this large, such as Unix times, is rounded in {mean.dtype}, "
            "and so is what you subtract it from. Call double() on the container first."
        )
    return mean


def _prod(tensor: Tensor, dims: tuple[int, ...]) -> Tensor:
    for dim in sorted(dims, reverse=True):
        tensor = tensor.prod(dim)
    return tensor
