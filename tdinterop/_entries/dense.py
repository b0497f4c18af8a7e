"""The primitives for a tensor whose shape starts with the batch size."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Size, Tensor
from torch.overrides import has_torch_function

from tdinterop._entries.base import Entry, Nested, describe_tensor, nest
from tdinterop._entries.coding import Decoder, Encoder, decode_tensor, encode_tensor
from tdinterop._entries.leaves import Bare
from tdinterop._entries.ragged import RaggedTensor
from tdinterop._entries.subclasses import as_plain, keep_subclass, subclass_of, with_subclass
from tdinterop._entries.writes import Writes, scalar_like
from tdinterop._errors import BatchError
from tdinterop._plans.dims import check_rows
from tdinterop._plans.ops import JoinOp, ReduceOp, Region, RowOp, SplitOp, ValueOp


class Dense(Entry):
    """A short-lived wrapper: containers store the tensor itself."""

    __slots__ = ("tensor",)
    _label = "a tensor"

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def _view(self) -> Tensor:
        return self.tensor

    def _as_list(self, batch: Size) -> Any:
        rows = as_plain(self.tensor).reshape((batch.numel(), *self.tensor.shape[len(batch) :]))
        return nest([with_subclass(row, subclass_of(self.tensor)) for row in rows.unbind()], batch)

    def _as_padded(self, fill: complex, side: str) -> Tensor:
        return self.tensor

    def _describe(self, rank: int) -> str:
        text = describe_tensor(self.tensor.dtype, self.tensor.shape[rank:])
        return text if type(self.tensor) is Tensor else f"{type(self.tensor).__name__} {text}"

    def _tensors(self) -> list[Tensor]:
        return [self.tensor]

    def _shape(self) -> Size:
        return self.tensor.shape

    def _is_opaque(self) -> bool:
        return False

    def _difference(self, other: Dense, compare: Any) -> str | None:
        return compare(self.tensor, other.tensor)  # type: ignore[no-any-return]

    def _fit(self, batch: Size) -> Any:
        check_rows(self.tensor.shape, batch)
        return self._ragged(len(batch)) if batch and self._is_uneven(len(batch)) else self.tensor

    def _with_tensors(self, tensors: Iterator[Tensor]) -> Any:
        return keep_subclass(next(tensors), self.tensor)

    def _leaves(self) -> tuple[list[Any], Any]:
        return [self.tensor], Bare()

    def _map_rows(self, op: RowOp, batch: Size) -> Any:
        if op.batch and self._is_uneven(op.rank) and len(batch) == len(op.batch):
            return self._ragged(op.rank)._map_rows(op, batch)
        return with_subclass(op.fn(as_plain(self.tensor)), subclass_of(self.tensor))

    def _split(self, op: SplitOp, batches: list[Size]) -> Sequence[Any]:
        subclass = subclass_of(self.tensor)
        return [with_subclass(part, subclass) for part in op.fn(as_plain(self.tensor))]

    def _map_values(self, op: ValueOp, operands: Sequence[Any]) -> Any:
        if any(isinstance(operand, RaggedTensor) for operand in operands):
            ragged = next(operand for operand in operands if isinstance(operand, RaggedTensor))
            return self._ragged(len(ragged.batch_size))._map_values(op, operands)
        tensors = [self.tensor, *operands]
        for operand in operands:
            if not isinstance(operand, Tensor):
                raise self._mismatch(operand)
        if op.elementwise and op.rank and operands:
            ndim = max(tensor.ndim for tensor in tensors)
            tensors = [_widen(tensor, op.rank, ndim) for tensor in tensors]
        return keep_subclass(op.fn(*tensors), self.tensor)

    def _reduce(self, op: ReduceOp, batch: Size) -> Any:
        result = op.fn(as_plain(self.tensor))
        return keep_subclass(result, self.tensor) if op.keeps_rows else result

    def _join(self, parts: list[Any], op: JoinOp, batch: Size) -> Any:
        rank = op.rank + len(batch) - len(op.batch)
        for part in parts:
            if not isinstance(part, Tensor):
                raise self._mismatch(part)
        subclass = subclass_of(self.tensor)
        unlike = [other for other in map(subclass_of, parts) if other != subclass]
        uneven = [p for p in parts if p.shape[rank:] != self.tensor.shape[rank:]]
        if self._is_uneven(rank) or (op.lazy and (unlike or uneven)):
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

    def _ragged(self, rank: int) -> RaggedTensor:
        return RaggedTensor._from_dense(self.tensor, rank)

    def _is_uneven(self, rank: int) -> bool:
        subclass = subclass_of(self.tensor)
        return subclass is not None and subclass.is_point_set and self.tensor.ndim - rank >= 2

    def _accept(self, value: Any, batch: Size, rank: int) -> Any:
        if isinstance(value, (int, float, complex)) or (
            isinstance(value, Tensor) and value.ndim == 0
        ):
            return scalar_like(value, self.tensor).expand((*batch, *self.tensor.shape[rank:]))
        if isinstance(value, list) and self.tensor.dtype in (torch.float64, torch.complex128):
            # Not by way of the default dtype, which would round them.
            with contextlib.suppress(TypeError, ValueError):
                return torch.tensor(value, dtype=self.tensor.dtype)
        return value

    def _write(self, region: Region, source: Any, writes: Writes) -> None:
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

    def _encode(self, encoder: Encoder) -> Any:
        return encode_tensor("tensor", self.tensor, encoder)

    @staticmethod
    def _decode(description: dict[str, Any], decoder: Decoder) -> Tensor:
        return decode_tensor(description, decoder)

    def _signature(self) -> str:
        return describe_tensor(self.tensor.dtype, self.tensor.shape)


def _widen(tensor: Tensor, rank: int, ndim: int) -> Tensor:
    """Add dims after the batch dims, so that broadcasting pairs rows with rows."""
    if tensor.ndim in (0, ndim):
        return tensor
    return tensor[(*[slice(None)] * rank, *[None] * (ndim - tensor.ndim))]


def kind(stored: Any) -> Entry:
    """The primitives for anything that a container stores, other than a nested container."""
    return stored if isinstance(stored, Entry) else Dense(stored)


def join_entries(parts: list[Any], op: JoinOp, batch: Size) -> Any:
    """Join stored entries, as the kind with the highest precedence does it."""
    if type(parts[0]) is Tensor and not has_torch_function(parts):
        with contextlib.suppress(RuntimeError, TypeError):  # If it fails, the kind explains why.
            return op.fn(parts)
    examples = {type(part): part for part in reversed(parts) if not isinstance(part, Nested)}
    lead = max(map(kind, reversed(examples.values())), key=lambda entry: entry._precedence)
    return lead._join(parts, op, batch)
