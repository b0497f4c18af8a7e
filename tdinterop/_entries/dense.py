"""The primitives for a tensor whose shape starts with the batch size."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Size, Tensor
from torch.overrides import has_torch_function

from tdinterop._entries.base import Buffers, Entry, Leaf, Nested
from tdinterop._entries.casts import from_python, is_numbers, scalar_like
from tdinterop._entries.ragged import RaggedTensor
from tdinterop._entries.subclasses import (
    as_plain,
    is_point_set,
    keep_subclass,
    subclass_of,
    with_subclass,
)
from tdinterop._entries.writes import Writes
from tdinterop._errors import BatchError
from tdinterop._plans.dims import check_rows
from tdinterop._plans.ops import JoinOp, ReduceOp, Region, RowOp, SplitOp, ValueOp

_DTYPE = operator.attrgetter("dtype")


class Dense(Entry):
    """A short-lived wrapper: containers store the tensor itself."""

    __slots__ = ("tensor",)
    _name = "tensor"
    _label = "a tensor"

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def _view(self) -> Tensor:
        return self.tensor

    def _to_buffers(self) -> Buffers:
        return Buffers(Dense, self.tensor)

    @classmethod
    def _from_buffers(cls, buffers: Buffers) -> Leaf:
        assert buffers.values is not None
        return buffers.values

    def _shape(self) -> Size:
        return self.tensor.shape

    def _fit(self, batch: Size) -> Leaf:
        check_rows(self.tensor.shape, batch)
        return (
            as_ragged(self.tensor, len(batch))
            if batch and is_point_set(self.tensor, len(batch))
            else self.tensor
        )

    def _map_rows(self, op: RowOp, batch: Size) -> Leaf:
        if op.batch and is_point_set(self.tensor, op.rank) and len(batch) == len(op.batch):
            return as_ragged(self.tensor, op.rank)._map_rows(op, batch)
        return with_subclass(op.fn(as_plain(self.tensor)), subclass_of(self.tensor))

    def _split(self, op: SplitOp, batches: list[Size]) -> Sequence[Leaf]:
        subclass = subclass_of(self.tensor)
        return [with_subclass(part, subclass) for part in op.fn(as_plain(self.tensor))]

    def _map_values(self, op: ValueOp, operands: Sequence[Leaf]) -> Any:
        if any(isinstance(operand, RaggedTensor) for operand in operands):
            ragged = next(operand for operand in operands if isinstance(operand, RaggedTensor))
            return as_ragged(self.tensor, len(ragged.batch_size))._map_values(op, operands)
        tensors = [self.tensor, *self._all_dense(operands)]
        if op.elementwise and op.rank and operands:
            ndim = max(tensor.ndim for tensor in tensors)
            tensors = [_widen(tensor, op.rank, ndim) for tensor in tensors]
        return keep_subclass(op.fn(*tensors), self.tensor)

    def _reduce(self, op: ReduceOp, batch: Size) -> Leaf:
        result = op.fn(as_plain(self.tensor))
        return keep_subclass(result, self.tensor) if op.keeps_rows else result

    def _join(self, parts: Sequence[Leaf], op: JoinOp, batch: Size) -> Leaf:
        rank = op.rank + len(batch) - len(op.batch)
        parts = self._all_dense(parts)
        subclass = subclass_of(self.tensor)
        unlike = [other for other in map(subclass_of, parts) if other != subclass]
        uneven = [p for p in parts if p.shape[rank:] != self.tensor.shape[rank:]]
        if is_point_set(self.tensor, rank) or (op.lazy and (unlike or uneven)):
            return RaggedTensor._from_parts(parts, op, batch)
        if uneven:
            raise BatchError(
                f"expected rows of shape {list(self.tensor.shape[rank:])}, got "
                f"{list(uneven[0].shape[rank:])}. lazy_stack() and collate() keep uneven rows as "
                "a RaggedTensor."
            )
        if unlike:
            raise BatchError(
                f"expected {subclass or 'a plain tensor'}, got {unlike[0] or 'a plain tensor'}. "
                "lazy_stack() keeps each row's own type and metadata."
            )
        return with_subclass(op.fn([as_plain(part) for part in parts]), subclass)

    def _accept(self, value: object, batch: Size, rank: int) -> object:
        if isinstance(value, (int, float, complex)) or (
            isinstance(value, Tensor) and value.ndim == 0
        ):
            return scalar_like(value, self.tensor).expand((*batch, *self.tensor.shape[rank:]))
        if isinstance(value, list) and not torch.compiler.is_compiling() and is_numbers(value):
            with contextlib.suppress(ValueError):  # They are uneven, which the write explains.
                return from_python(value, self.tensor.dtype)
        return value

    def _write(self, region: Region, source: Leaf, writes: Writes) -> None:
        if isinstance(source, RaggedTensor):
            source = source._dense()
        if not isinstance(source, Tensor):
            raise self._mismatch(source)
        row = self.tensor.shape[region.read.rank :]
        if source.shape != region.read.batch + row:
            raise BatchError(
                f"expected the shape {[*region.read.batch, *row]}, got {list(source.shape)}. "
                "Rows of different shapes need a RaggedTensor; set() replaces an entry."
            )
        subclass = subclass_of(source)
        if subclass is not None and subclass_of(self.tensor) not in (None, subclass):
            raise BatchError(
                f"expected {subclass_of(self.tensor)}, got {subclass}. "
                "A RaggedTensor keeps each row's own type and metadata."
            )
        writes.copy(self.tensor, region.index, source)

    def _all_dense(self, others: Sequence[Leaf]) -> list[Tensor]:
        for other in others:
            if not isinstance(other, Tensor):
                raise self._mismatch(other)
        return [other for other in others if isinstance(other, Tensor)]


def _widen(tensor: Tensor, rank: int, ndim: int) -> Tensor:
    """Add dims after the batch dims, so that broadcasting pairs rows with rows."""
    if tensor.ndim in (0, ndim):
        return tensor
    return tensor[(*[slice(None)] * rank, *[None] * (ndim - tensor.ndim))]


def kind(stored: Leaf) -> Entry:
    """The primitives for anything that a container stores, other than a nested container."""
    return stored if isinstance(stored, Entry) else Dense(stored)


def as_ragged(data: Leaf, rank: int) -> RaggedTensor:
    """Dense or ragged data as one tensor of any shape for each position in its first dims."""
    if isinstance(data, RaggedTensor):
        return data
    if not isinstance(data, Tensor):
        raise data._undefined("padding")
    return RaggedTensor._from_dense(data, rank)


def has_one_dtype(tensors: Sequence[Tensor]) -> bool:
    """Whether torch would join these with no promotion."""
    if torch.compiler.is_compiling():
        return all(tensor.dtype == tensors[0].dtype for tensor in tensors)
    return operator.countOf(map(_DTYPE, tensors), tensors[0].dtype) == len(tensors)


def join_entries(parts: Sequence[Leaf], op: JoinOp, batch: Size) -> Leaf:
    """Join stored entries, as the kind with the highest precedence does it."""
    if type(parts[0]) is Tensor and not has_torch_function(parts):
        with contextlib.suppress(RuntimeError, TypeError):  # If it fails, the kind explains why.
            return op.fn(parts)
    examples = {type(part): part for part in reversed(parts) if not isinstance(part, Nested)}
    lead = max(map(kind, reversed(examples.values())), key=lambda entry: entry._precedence)
    return lead._join(parts, op, batch)
