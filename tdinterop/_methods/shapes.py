"""Rearranging the batch dims. A name may stand for a dim, and names follow their dims."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from tdinterop._errors import ArgumentError, BatchError
from tdinterop._plans import shapes as plans
from tdinterop._plans.dims import Dim, SizeLike, find_dim, find_dims, spread, to_ints
from tdinterop._plans.indexing import plan_index, to_mask
from tdinterop._plans.ops import RowOp, ValueOp
from tdinterop._tree.node import N, Node
from tdinterop._tree.rows import map_rows, split_rows
from tdinterop._tree.values import map_values


class ShapeMethods(Node):
    """Each does what torch does to a tensor of shape `batch_size`."""

    __slots__ = ()

    def _dim(self, dim: Dim) -> int:
        return find_dim(dim, len(self._batch_size), self._names)

    def _dims(self, dims: Dim | Sequence[Dim]) -> tuple[int, ...]:
        return find_dims(dims, len(self._batch_size), self._names)

    def reshape(self, *shape: SizeLike) -> Self:
        """The same rows under another batch size: a view if that is possible, else a copy."""
        return _reshape(self, plans.plan_view(self._batch_size, to_ints(shape)))

    def view(self, *shape: SizeLike | torch.dtype) -> Self:
        """Like `reshape`, but never a copy. Given a dtype, it reinterprets the tensors' bytes."""
        if len(shape) == 1 and isinstance(dtype := shape[0], torch.dtype):
            # Not element-wise: a dtype of another size changes the last dim.
            return map_values(self, ValueOp(lambda t: t.view(dtype), elementwise=False, view=True))
        return map_rows(self, plans.plan_view(self._batch_size, to_ints(shape)))

    def flatten(self, start_dim: Dim = 0, end_dim: Dim = -1) -> Self:
        """Merge a run of batch dims into one."""
        if not self._batch_size and {start_dim, end_dim} <= {0, -1}:
            return map_rows(self, plans.plan_unsqueeze(self._batch_size, 0))
        start, end = self._dim(start_dim), self._dim(end_dim)
        if start > end:
            raise BatchError(f"start_dim cannot come after end_dim, got {start} and {end}.")
        rows = self._batch_size[start : end + 1].numel()
        return _reshape(self, plans.plan_regroup(self._batch_size, start, end + 1, [rows]))

    def unflatten(self, dim: Dim, sizes: Sequence[int]) -> Self:
        """Split one batch dim into several."""
        at = self._dim(dim)
        return map_rows(self, plans.plan_regroup(self._batch_size, at, at + 1, to_ints([sizes])))

    def squeeze(self, dim: Dim | Sequence[Dim] | None = None) -> Self:
        """Drop batch dims of size 1: all of them, or those given."""
        dims = range(len(self._batch_size)) if dim is None else self._dims(dim)
        return map_rows(self, plans.plan_squeeze(self._batch_size, dims))

    def unsqueeze(self, dim: int) -> Self:
        """Add a batch dim of size 1."""
        at = find_dim(dim, len(self._batch_size) + 1)
        return map_rows(self, plans.plan_unsqueeze(self._batch_size, at))

    def permute(self, *order: Dim | Sequence[Dim], dims: Sequence[Dim] = ()) -> Self:
        """Reorder the batch dims."""
        found = self._dims(spread(order) or dims)
        return map_rows(self, plans.plan_permute(self._batch_size, found))

    def transpose(self, dim0: Dim, dim1: Dim) -> Self:
        """Swap two batch dims."""
        first, second = self._dim(dim0), self._dim(dim1)
        order = list(range(len(self._batch_size)))
        order[first], order[second] = second, first
        return map_rows(self, plans.plan_permute(self._batch_size, order))

    def movedim(self, source: Dim | Sequence[Dim], destination: Dim | Sequence[Dim]) -> Self:
        """Move batch dims to other positions."""
        op = plans.plan_movedim(self._batch_size, self._dims(source), self._dims(destination))
        return map_rows(self, op)

    def expand(self, *shape: SizeLike) -> Self:
        """Broadcast the batch dims without copying."""
        return map_rows(self, plans.plan_expand(self._batch_size, to_ints(shape)))

    def repeat(self, *repeats: SizeLike) -> Self:
        """Tile the batch."""
        return map_rows(self, plans.plan_repeat(self._batch_size, to_ints(repeats)))

    def repeat_interleave(self, repeats: int | Tensor, dim: Dim | None = None) -> Self:
        """Repeat each row. With no `dim`, the batch is flattened first."""
        node, at = (ShapeMethods.flatten(self), 0) if dim is None else (self, self._dim(dim))
        return map_rows(node, plans.plan_interleave(node._batch_size, at, repeats))

    def flip(self, *given: Dim | Sequence[Dim], dims: Dim | Sequence[Dim] = ()) -> Self:
        """Reverse the order of rows along some batch dims."""
        return map_rows(self, plans.plan_flip(self._batch_size, self._dims(spread(given) or dims)))

    def roll(self, shifts: SizeLike, dims: Dim | Sequence[Dim] | None = None) -> Self:
        """Rotate the rows along some batch dims, or in their flat order."""
        found = None if dims is None else self._dims(dims)
        return map_rows(self, plans.plan_roll(self._batch_size, to_ints([shifts]), found))

    def narrow(self, dim: Dim, start: int, length: int) -> Self:
        """A view of `length` rows from `start` along a batch dim."""
        return map_rows(self, plans.plan_narrow(self._batch_size, self._dim(dim), start, length))

    def gather(self, dim: Dim, index: Tensor) -> Self:
        """Pick rows along a batch dim by an index that has one dim for each batch dim."""
        return map_rows(self, plans.plan_gather(self._batch_size, self._dim(dim), index))

    def index_select(self, dim: Dim, index: Tensor) -> Self:
        """The rows at the given positions along a batch dim."""
        return map_rows(self, plans.plan_select(self._batch_size, self._dim(dim), index))

    def masked_select(self, mask: Tensor) -> Self:
        """The rows where `mask` is true, in one batch dim."""
        wide = to_mask(mask, self._batch_size)
        return map_rows(self, plan_index(self._batch_size, wide))

    def unbind(self, dim: Dim = 0) -> tuple[Self, ...]:
        """A view of each row along a batch dim."""
        return tuple(split_rows(self, plans.plan_unbind(self._batch_size, self._dim(dim))))

    def split(self, split_size: int | Sequence[int], dim: Dim = 0) -> tuple[Self, ...]:
        """Views of parts of one size, or of the given sizes."""
        op = plans.plan_split(self._batch_size, self._dim(dim), split_size)
        return tuple(split_rows(self, op))

    def chunk(self, chunks: int, dim: Dim = 0) -> tuple[Self, ...]:
        """Views of at most `chunks` parts of about the same size."""
        if chunks <= 0:
            raise ArgumentError(f"the number of chunks must be positive, got {chunks}.")
        total = self._batch_size[self._dim(dim)]
        return ShapeMethods.split(self, -(-total // chunks) if total else [0] * chunks, dim)


def _reshape(node: N, view: RowOp) -> N:
    """All entries as views, or all as copies: with some of each, a write would tear rows apart."""
    if torch.compiler.is_compiling():
        return map_rows(node, plans.plan_reshape(view, copy=False))  # A graph cannot try.
    try:
        return map_rows(node, view)
    except RuntimeError:
        return map_rows(node, plans.plan_reshape(view, copy=True))
