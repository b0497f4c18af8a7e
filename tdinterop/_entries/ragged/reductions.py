"""Reductions and scans within ragged rows."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tdinterop._entries.ragged.items import Ints, RaggedItems
from tdinterop._entries.ragged.segments import (
    cumsum_runs,
    reduce_runs,
    softmax_runs,
    to_floats,
    widened,
)
from tdinterop._entries.subclasses import as_plain
from tdinterop._errors import ArgumentError
from tdinterop._plans.devices import upload

Dims: TypeAlias = int | Sequence[int] | None


class RaggedReductions(RaggedItems):
    """Only the real items count, as if the padding were not there."""

    __slots__ = ()

    def sum(self, dim: Dims = None, keepdim: bool = False) -> Any:
        """The sums. That of an empty row is 0.

        Args:
            dim: One dim or several, counted as in the padded tensor; by default all. The result
                is a tensor if no ragged dim is left. Batch dims alone need rows of one shape.
            keepdim: Whether those dims stay, with size 1.

        Raises:
            IndexError: If a dim is out of range.
            RuntimeError: If batch dims alone are reduced, and the rows differ in shape.

        Examples:
            >>> RaggedTensor.from_values(torch.tensor([1, 2, 4]), torch.tensor([2, 0, 1])).sum(1)
            tensor([3, 0, 4])
        """
        return self._reduce_dims("sum", dim, keepdim)

    def mean(self, dim: Dims = None, keepdim: bool = False) -> Any:
        """The means of the real items, which are floats. An empty row gives NaN.

        Args:
            dim: One dim or several, counted as in the padded tensor; by default all.
            keepdim: Whether those dims stay, with size 1.

        Raises:
            IndexError: If a dim is out of range.
            RuntimeError: If batch dims alone are reduced, and the rows differ in shape.

        Examples:
            >>> r = RaggedTensor.from_list([torch.tensor([1, 2]), torch.tensor([6])])
            >>> r.mean(1).tolist(), r.mean().item()
            ([1.5, 6.0], 3.0)
        """
        return self._reduce_dims("mean", dim, keepdim)

    def amax(self, dim: Dims = None, keepdim: bool = False) -> Any:
        """The greatest items. An empty row gives minus infinity, or the least integer.

        See `sum` for an example.

        Args:
            dim: One dim or several, counted as in the padded tensor; by default all.
            keepdim: Whether those dims stay, with size 1.

        Raises:
            IndexError: If a dim is out of range.
            RuntimeError: If batch dims alone are reduced, and the rows differ in shape.
        """
        return self._reduce_dims("amax", dim, keepdim)

    def amin(self, dim: Dims = None, keepdim: bool = False) -> Any:
        """The least items. An empty row gives infinity, or the greatest integer.

        See `sum` for an example.

        Args:
            dim: One dim or several, counted as in the padded tensor; by default all.
            keepdim: Whether those dims stay, with size 1.

        Raises:
            IndexError: If a dim is out of range.
            RuntimeError: If batch dims alone are reduced, and the rows differ in shape.
        """
        return self._reduce_dims("amin", dim, keepdim)

    def any(self, dim: Dims = None, keepdim: bool = False) -> Any:
        """Whether any item is true. An empty row gives False.

        Args:
            dim: One dim or several, counted as in the padded tensor; by default all.
            keepdim: Whether those dims stay, with size 1.

        Raises:
            IndexError: If a dim is out of range.
            RuntimeError: If batch dims alone are reduced, and the rows differ in shape.

        Examples:
            >>> ids = RaggedTensor.from_list([torch.tensor([5, 0]), torch.tensor([7])])
            >>> (ids == 0).any(1)
            tensor([ True, False])
        """
        return self._reduce_dims("any", dim, keepdim)

    def all(self, dim: Dims = None, keepdim: bool = False) -> Any:
        """Whether all items are true. An empty row gives True. See `any` for an example.

        Args:
            dim: One dim or several, counted as in the padded tensor; by default all.
            keepdim: Whether those dims stay, with size 1.

        Raises:
            IndexError: If a dim is out of range.
            RuntimeError: If batch dims alone are reduced, and the rows differ in shape.
        """
        return self._reduce_dims("all", dim, keepdim)

    def logsumexp(self, dim: Dims = None, keepdim: bool = False) -> Any:
        """The logarithm of the sum of exponentials. An empty row gives minus infinity.

        See `sum` for an example.

        Args:
            dim: One dim or several, counted as in the padded tensor; by default all.
            keepdim: Whether those dims stay, with size 1.

        Raises:
            IndexError: If a dim is out of range.
            RuntimeError: If batch dims alone are reduced, and the rows differ in shape.
        """
        return self._reduce_dims("logsumexp", dim, keepdim)

    def softmax(self, dim: int) -> Self:
        """The softmax along one dim.

        Args:
            dim: Counted as in the padded tensor, so 1 is within the rows of one batch dim.

        Raises:
            IndexError: If `dim` is out of range.
            RuntimeError: If it is a batch dim, and the rows differ in shape.

        Examples:
            >>> RaggedTensor.from_values(torch.ones(3), torch.tensor([2, 1])).softmax(1).tolist()
            [[0.5, 0.5], [1.0]]
        """
        runs = functools.partial(softmax_runs, log=False)
        return self._scan(lambda tensor, at: to_floats(tensor).softmax(at), runs, dim)

    def log_softmax(self, dim: int) -> Self:
        """The logarithm of `softmax`. See `softmax` for an example.

        Args:
            dim: Counted as in the padded tensor, so 1 is within the rows of one batch dim.

        Raises:
            IndexError: If `dim` is out of range.
            RuntimeError: If it is a batch dim, and the rows differ in shape.
        """
        runs = functools.partial(softmax_runs, log=True)
        return self._scan(lambda tensor, at: to_floats(tensor).log_softmax(at), runs, dim)

    def cumsum(self, dim: int) -> Self:
        """The running sums along one dim.

        Args:
            dim: Counted as in the padded tensor, so with 1 the sum starts again in each row.

        Raises:
            IndexError: If `dim` is out of range.
            RuntimeError: If it is a batch dim, and the rows differ in shape.

        Examples:
            >>> RaggedTensor.from_values(torch.arange(5), torch.tensor([3, 2])).cumsum(1).tolist()
            [[0, 1, 3], [3, 7]]
        """
        return self._scan(torch.cumsum, cumsum_runs, dim)

    def _scan(
        self,
        dense: Callable[[Tensor, int], Tensor],
        runs: Callable[[Tensor, Ints], Tensor],
        dim: int,
    ) -> Self:
        rank, dim = len(self.batch_size), self._dim(dim)
        if dim < rank:
            return self._alike(self._from_dense(dense(as_plain(self._dense()), dim), rank))
        if self._item_shape() is None:
            return self._with_rows([dense(row, dim - rank) for row in self._plain_rows()])
        items = self._items()
        return self._with_items(
            runs(items, self._table()[:, 0]) if dim == rank else dense(items, dim - rank)
        )

    def _reduce_dims(self, name: str, dim: Dims, keepdim: bool) -> Any:
        given = range(self.ndim) if dim is None else dim if isinstance(dim, Sequence) else [dim]
        rank, dims = len(self.batch_size), sorted(map(self._dim, given))
        if not dims or len(set(dims)) < len(dims):
            raise ArgumentError(f"expected at least one dim, and each once, got {dim}.")
        outer, inner = [at for at in dims if at < rank], [at - rank for at in dims if at >= rank]
        if not outer:
            return self._reduce_rows(name, inner, keepdim)
        if len(dims) == self.ndim and name == "logsumexp" and not self.dtype.is_floating_point:
            result = _reduce(name, self._reduce_rows(name, inner, False), outer)  # In less memory.
        elif len(dims) == self.ndim:
            result = _reduce(name, self._values(), [0])
        elif len(outer) == rank and 0 in inner and self._item_shape() is not None:
            result = _reduce(name, self._items(), inner)
        elif set(self._ragged_dims()) <= set(inner):
            result = self._reduce_twice(name, outer, inner)
        else:
            result = _reduce(name, as_plain(self._dense()), dims)
        return _kept(result, dims, keepdim)

    def _reduce_rows(self, name: str, dims: list[int], keepdim: bool) -> Any:
        """Reduce each row over these dims of its own."""
        batch, table = self.batch_size, self._table()
        padded_dims = [len(batch) + at for at in dims]
        if len(dims) == table.shape[1]:
            counts = table[:, 0] if len(dims) == 1 else table.prod(1)
            result = reduce_runs(name, self._values(), counts).view(batch)
            return _kept(result, padded_dims, keepdim)
        if self._item_shape() is None:
            rows: Any = self._with_rows(
                [_reduce(name, row, dims, keepdim) for row in self._plain_rows()]
            )
        elif dims[0]:
            rows = self._with_items(_reduce(name, self._items(), dims, keepdim))
        else:  # The other reduced dims become more items of each run.
            items = self._items().movedim(dims, list(range(len(dims))))
            lengths = table[:, 0] * items.shape[1 : len(dims)].numel()
            result = reduce_runs(name, items.flatten(0, len(dims) - 1), lengths)
            rows = _kept(result.view(*batch, *result.shape[1:]), padded_dims, keepdim)
        left = [at for at in range(table.shape[1]) if keepdim or at not in dims]
        places = [None if at in dims else left.index(at) for at in range(table.shape[1])]
        return self._settle(rows, places)

    def _reduce_twice(self, name: str, outer: list[int], inner: list[int]) -> Tensor:
        """Reduce each row to one shape, and then over batch dims."""
        values = self._values()
        values = to_floats(values) if name in ("mean", "logsumexp") else values
        is_narrow = name in ("sum", "mean", "logsumexp") and values.is_floating_point()
        rows = self._with_values(widened(values) if is_narrow else values)
        step = "sum" if name == "mean" else name
        result = _reduce(step, rows._reduce_rows(step, inner, False), outer)
        if name == "mean":
            counts = torch.from_numpy(self._table()[:, inner].prod(1)).view(self.batch_size)
            counts = upload(counts.sum(outer), result.device)
            result = result / counts.view((*counts.shape, *[1] * (result.ndim - counts.ndim)))
        return result.to(values.dtype) if is_narrow else result


def _reduce(name: str, tensor: Tensor, dims: list[int], keepdim: bool = False) -> Tensor:
    """torch's reduction, but over no items it gives what an empty row does."""
    # torch would first widen all of a narrow tensor, to up to eight times its size.
    widens = name in ("sum", "mean") and tensor.itemsize < 4 and not tensor.is_floating_point()
    if tensor.numel() and not (widens and tensor.is_cpu):
        tensor = to_floats(tensor) if name in ("mean", "logsumexp") else tensor
        tensor = tensor.bool() if name in ("any", "all") else tensor
        result: Tensor = getattr(tensor, name)(dims, keepdim)
        return result
    moved = tensor.movedim(dims, list(range(len(dims)))).flatten(0, len(dims) - 1)
    return _kept(reduce_runs(name, moved, np.array([len(moved)]))[0], dims, keepdim)


def _kept(result: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    for at in dims if keepdim else ():
        result = result.unsqueeze(at)
    return result
