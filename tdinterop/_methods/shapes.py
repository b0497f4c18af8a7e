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
        """The same rows under another batch size: a view if that is possible, else a copy.

        Args:
            *shape: The batch dims only, as ints or as one sequence. One may be -1.

        Raises:
            RuntimeError: If it has another number of rows.

        Examples:
            >>> TensorDict(name=list("abcd"), batch_size=[4]).reshape(2, -1)["name"]
            [['a', 'b'], ['c', 'd']]
        """
        return _reshape(self, plans.plan_view(self._batch_size, to_ints(shape)))

    def view(self, *shape: SizeLike | torch.dtype) -> Self:
        """Like `reshape`, but never a copy. Given a dtype, it reinterprets the tensors' bytes.

        Args:
            *shape: The batch dims only, of which one may be -1. Or one dtype.

        Raises:
            RuntimeError: If it has another number of rows, or an entry's strides allow no view.

        Examples:
            >>> td = TensorDict(name=list("abcd"), batch_size=[4])
            >>> td.view(2, 2)[1, 0] = {"name": "z"}
            >>> td["name"]
            ['a', 'b', 'z', 'd']
        """
        if len(shape) == 1 and isinstance(dtype := shape[0], torch.dtype):
            # Not element-wise: a dtype of another size changes the last dim.
            return map_values(self, ValueOp(lambda t: t.view(dtype), elementwise=False, view=True))
        return map_rows(self, plans.plan_view(self._batch_size, to_ints(shape)))

    def flatten(self, start_dim: Dim = 0, end_dim: Dim = -1) -> Self:
        """Merge a run of batch dims into one.

        Args:
            start_dim: The first of them, by number or by name.
            end_dim: The last, which is included.

        Raises:
            IndexError: If a dim is out of range.
            ValueError: If no batch dim has a given name.
            RuntimeError: If the start comes after the end.

        Examples:
            >>> rollout = TensorDict(obs=torch.zeros(4, 8, 3), batch_size=[4, 8])
            >>> rollout.flatten()["obs"].shape
            torch.Size([32, 3])
        """
        if not self._batch_size and {start_dim, end_dim} <= {0, -1}:
            return map_rows(self, plans.plan_unsqueeze(self._batch_size, 0))
        start, end = self._dim(start_dim), self._dim(end_dim)
        if start > end:
            raise BatchError(f"start_dim cannot come after end_dim, got {start} and {end}.")
        rows = self._batch_size[start : end + 1].numel()
        return _reshape(self, plans.plan_regroup(self._batch_size, start, end + 1, [rows]))

    def unflatten(self, dim: Dim, sizes: Sequence[int]) -> Self:
        """Split one batch dim into several.

        Args:
            dim: A batch dim, by number or by name.
            sizes: Those of the new dims. One may be -1.

        Raises:
            IndexError: If `dim` is out of range.
            ValueError: If no batch dim has that name.
            RuntimeError: If their product is not the dim's size.

        Examples:
            >>> TensorDict(answer=list("abcdef"), batch_size=[6]).unflatten(0, (-1, 3))["answer"]
            [['a', 'b', 'c'], ['d', 'e', 'f']]
        """
        at = self._dim(dim)
        return map_rows(self, plans.plan_regroup(self._batch_size, at, at + 1, to_ints([sizes])))

    def squeeze(self, dim: Dim | Sequence[Dim] | None = None) -> Self:
        """Drop batch dims of size 1: all of them, or those given.

        Args:
            dim: Batch dims, by number or by name. One of another size stays.

        Raises:
            IndexError: If a dim is out of range.
            ValueError: If no batch dim has a given name.

        Examples:
            >>> TensorDict(x=torch.zeros(1, 2, 1), batch_size=[1, 2]).squeeze()["x"].shape
            torch.Size([2, 1])
        """
        dims = range(len(self._batch_size)) if dim is None else self._dims(dim)
        return map_rows(self, plans.plan_squeeze(self._batch_size, dims))

    def unsqueeze(self, dim: int) -> Self:
        """Add a batch dim of size 1.

        Args:
            dim: Its position. A negative one counts from the end of the batch dims.

        Raises:
            IndexError: If `dim` is out of range.

        Examples:
            >>> TensorDict(x=torch.zeros(3), name="a").unsqueeze(0).decode()
            [{'x': [0.0, 0.0, 0.0], 'name': 'a'}]
        """
        at = find_dim(dim, len(self._batch_size) + 1)
        return map_rows(self, plans.plan_unsqueeze(self._batch_size, at))

    def permute(self, *order: Dim | Sequence[Dim], dims: Sequence[Dim] = ()) -> Self:
        """Reorder the batch dims.

        Args:
            *order: Every batch dim once, by number or by name.
            dims: The same, as a keyword.

        Raises:
            IndexError: If a dim is out of range.
            ValueError: If no batch dim has a given name.
            RuntimeError: If a dim is left out, or given twice.

        Examples:
            >>> td = TensorDict(x=torch.zeros(2, 5, 3), batch_size=[2, 5], names=["env", "time"])
            >>> td.permute("time", "env")["x"].shape
            torch.Size([5, 2, 3])
        """
        found = self._dims(spread(order) or dims)
        return map_rows(self, plans.plan_permute(self._batch_size, found))

    def transpose(self, dim0: Dim, dim1: Dim) -> Self:
        """Swap two batch dims.

        Args:
            dim0: One of them, by number or by name.
            dim1: The other.

        Raises:
            IndexError: If a dim is out of range.
            ValueError: If no batch dim has a given name.

        Examples:
            >>> td = TensorDict(name=[["a", "b"], ["c", "d"]], batch_size=[2, 2])
            >>> td.transpose(0, 1)["name"]
            [['a', 'c'], ['b', 'd']]
        """
        first, second = self._dim(dim0), self._dim(dim1)
        order = list(range(len(self._batch_size)))
        order[first], order[second] = second, first
        return map_rows(self, plans.plan_permute(self._batch_size, order))

    def movedim(self, source: Dim | Sequence[Dim], destination: Dim | Sequence[Dim]) -> Self:
        """Move batch dims to other positions.

        Args:
            source: The dims to move, by number or by name.
            destination: Where each goes. The other dims keep their order.

        Raises:
            IndexError: If a dim is out of range.
            ValueError: If no batch dim has a given name.
            RuntimeError: If the two differ in length, or one has a dim twice.

        Examples:
            >>> td = TensorDict(batch_size=[2, 3, 5], names=["env", "agent", "time"])
            >>> td.movedim("time", 0).names
            ['time', 'env', 'agent']
        """
        op = plans.plan_movedim(self._batch_size, self._dims(source), self._dims(destination))
        return map_rows(self, op)

    def expand(self, *shape: SizeLike) -> Self:
        """Broadcast the batch dims without copying.

        Args:
            *shape: The new batch size. New dims go in front, and -1 keeps a dim's size.

        Raises:
            RuntimeError: If a dim whose size is not 1 would change.

        Examples:
            >>> TensorDict(name=["a", "b"], batch_size=[2]).expand(2, -1)["name"]
            [['a', 'b'], ['a', 'b']]
        """
        return map_rows(self, plans.plan_expand(self._batch_size, to_ints(shape)))

    def repeat(self, *repeats: SizeLike) -> Self:
        """Tile the batch, in a copy.

        Args:
            *repeats: A count for each batch dim. More counts add dims in front.

        Raises:
            RuntimeError: If there are too few counts, or one is negative.

        Examples:
            >>> TensorDict(name=["a", "b"], batch_size=[2]).repeat(2)["name"]
            ['a', 'b', 'a', 'b']
        """
        return map_rows(self, plans.plan_repeat(self._batch_size, to_ints(repeats)))

    def repeat_interleave(self, repeats: int | Tensor, dim: Dim | None = None) -> Self:
        """Repeat each row, with its copies next to each other.

        Args:
            repeats: One count for all, or a tensor with a count for each position along `dim`.
            dim: A batch dim, by number or by name. With none, the batch is flattened first.

        Raises:
            IndexError: If `dim` is out of range.
            ValueError: If no batch dim has that name.
            RuntimeError: If a count is negative, or the counts do not fit the dim.

        Examples:
            >>> prompts = TensorDict(ids=[[1, 2], [3]], batch_size=[2])
            >>> prompts.repeat_interleave(2)["ids"].tolist()
            [[1, 2], [1, 2], [3], [3]]
        """
        node, at = (ShapeMethods.flatten(self), 0) if dim is None else (self, self._dim(dim))
        return map_rows(node, plans.plan_interleave(node._batch_size, at, repeats))

    def flip(self, *given: Dim | Sequence[Dim], dims: Dim | Sequence[Dim] = ()) -> Self:
        """Reverse the order of rows along some batch dims, in a copy.

        Args:
            *given: The dims, by number or by name.
            dims: The same, as a keyword.

        Raises:
            IndexError: If a dim is out of range.
            ValueError: If no batch dim has a given name.

        Examples:
            >>> TensorDict(ids=[[1, 2], [3]], text=["a b", "c"], batch_size=[2]).flip(0).decode()
            [{'ids': [3], 'text': 'c'}, {'ids': [1, 2], 'text': 'a b'}]
        """
        return map_rows(self, plans.plan_flip(self._batch_size, self._dims(spread(given) or dims)))

    def roll(self, shifts: SizeLike, dims: Dim | Sequence[Dim] | None = None) -> Self:
        """Rotate the rows along some batch dims, or in their flat order.

        Args:
            shifts: How many places the rows move towards the end, for each dim.
            dims: Batch dims, by number or by name. With none, there is one shift.

        Raises:
            IndexError: If a dim is out of range.
            ValueError: If no batch dim has a given name.
            RuntimeError: If there is not one shift for each dim.

        Examples:
            >>> TensorDict(name=list("abcd"), batch_size=[4]).roll(1)["name"]
            ['d', 'a', 'b', 'c']
        """
        found = None if dims is None else self._dims(dims)
        return map_rows(self, plans.plan_roll(self._batch_size, to_ints([shifts]), found))

    def narrow(self, dim: Dim, start: int, length: int) -> Self:
        """A view of `length` rows from `start` along a batch dim.

        Args:
            dim: A batch dim, by number or by name.
            start: The first row. A negative one counts from the end.
            length: The number of rows.

        Raises:
            IndexError: If `dim` is out of range.
            ValueError: If no batch dim has that name.
            RuntimeError: If the rows do not lie within the dim.

        Examples:
            >>> td = TensorDict(name=list("abcd"), batch_size=[4], names=["time"])
            >>> td.narrow("time", 1, 2)["name"]
            ['b', 'c']
        """
        return map_rows(self, plans.plan_narrow(self._batch_size, self._dim(dim), start, length))

    def gather(self, dim: Dim, index: Tensor) -> Self:
        """Pick rows along a batch dim by an index that has one dim for each batch dim.

        Args:
            dim: A batch dim, by number or by name.
            index: Positions along `dim`, as for `torch.gather`. Its shape is the new batch size.

        Raises:
            IndexError: If `dim` or a position is out of range.
            ValueError: If no batch dim has that name.
            RuntimeError: If the index has another number of dims, or is too large in one.

        Examples:
            >>> td = TensorDict(answer=[["a", "b"], ["c", "d"]], batch_size=[2, 2])
            >>> scores = torch.tensor([[1, 5], [7, 2]])
            >>> td.gather(1, scores.argmax(1, keepdim=True))["answer"]
            [['b'], ['c']]
        """
        return map_rows(self, plans.plan_gather(self._batch_size, self._dim(dim), index))

    def index_select(self, dim: Dim, index: Tensor) -> Self:
        """A copy of the rows at the given positions along a batch dim.

        Args:
            dim: A batch dim, by number or by name.
            index: Integers in one dim. They may repeat.

        Raises:
            IndexError: If `dim` or a position is out of range, or the index is a mask.
            ValueError: If no batch dim has that name.

        Examples:
            >>> td = TensorDict(score=[3, 1, 2], name=list("abc"), batch_size=[3])
            >>> td.index_select(0, td["score"].argsort())["name"]
            ['b', 'c', 'a']
        """
        return map_rows(self, plans.plan_select(self._batch_size, self._dim(dim), index))

    def masked_select(self, mask: Tensor) -> Self:
        """A copy of the rows where `mask` is true, in one batch dim.

        Args:
            mask: Bools that broadcast to the batch size.

        Raises:
            RuntimeError: If the mask is not of bools, or does not fit.

        Examples:
            >>> td = TensorDict(score=[3, 1, 2], name=list("abc"), batch_size=[3])
            >>> td.masked_select(td["score"] > 1)["name"]
            ['a', 'c']
        """
        wide = to_mask(mask, self._batch_size)
        return map_rows(self, plan_index(self._batch_size, wide))

    def unbind(self, dim: Dim = 0) -> tuple[Self, ...]:
        """A view of each row along a batch dim.

        Args:
            dim: By number or by name. The rows no longer have it.

        Raises:
            IndexError: If `dim` is out of range.
            ValueError: If no batch dim has that name.

        Examples:
            >>> td = TensorDict(ids=[[1, 2], [3]], text=["a b", "c"], batch_size=[2])
            >>> [(row["ids"], row["text"]) for row in td.unbind()]
            [(tensor([1, 2]), 'a b'), (tensor([3]), 'c')]
        """
        return tuple(split_rows(self, plans.plan_unbind(self._batch_size, self._dim(dim))))

    def split(self, split_size: int | Sequence[int], dim: Dim = 0) -> tuple[Self, ...]:
        """Views of parts of one size, or of the given sizes.

        Args:
            split_size: The size of a part, though the last may be smaller. Or the size of each.
            dim: A batch dim, by number or by name.

        Raises:
            IndexError: If `dim` is out of range.
            ValueError: If no batch dim has that name, or the one size is not positive.
            RuntimeError: If the sizes do not add up to that of the dim.

        Examples:
            >>> train, test = TensorDict(name=list("abcd"), batch_size=[4]).split([3, 1])
            >>> train["name"], test["name"]
            (['a', 'b', 'c'], ['d'])
        """
        op = plans.plan_split(self._batch_size, self._dim(dim), split_size)
        return tuple(split_rows(self, op))

    def chunk(self, chunks: int, dim: Dim = 0) -> tuple[Self, ...]:
        """Views of at most `chunks` parts of about the same size.

        Args:
            chunks: As in torch, there may be fewer. `tensor_split` gives an exact number.
            dim: A batch dim, by number or by name.

        Raises:
            IndexError: If `dim` is out of range.
            ValueError: If no batch dim has that name, or `chunks` is not positive.

        Examples:
            >>> [part["name"] for part in TensorDict(name=list("abc"), batch_size=[3]).chunk(2)]
            [['a', 'b'], ['c']]
        """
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
