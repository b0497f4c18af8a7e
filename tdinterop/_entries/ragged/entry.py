"""The primitives for ragged rows."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Size, Tensor

from tdinterop._entries.base import Buffers, Leaf, nest, unnest
from tdinterop._entries.casts import cast_exactly, from_python, is_numbers
from tdinterop._entries.layout import SIZES, START, SUBCLASS, counts, repeat, scatter
from tdinterop._entries.objects import rows_cannot_follow
from tdinterop._entries.ragged.rows import RaggedRows, tidy_as
from tdinterop._entries.subclasses import keep_subclass, reshape_subclass
from tdinterop._entries.writes import Writes, assign, check_writable
from tdinterop._errors import BatchError, LockedError
from tdinterop._plans.dims import check_rows
from tdinterop._plans.ops import JoinOp, ReduceOp, Region, RowOp, SplitOp, ValueOp
from tdinterop._plans.shapes import plan_blank
from tdinterop._torch_private import check_in_graph, is_view, owner

UNEVEN = "expected ragged rows of equal shapes"


class RaggedEntry(RaggedRows):
    """What a container asks of a RaggedTensor."""

    __slots__ = ()

    @property
    def batch_size(self) -> Size:
        """How the rows are arranged."""
        return self._seen[2].shape[:-1]

    @property
    def dtype(self) -> torch.dtype:
        """The rows' dtype."""
        return self._seen[1].dtype

    @property
    def device(self) -> torch.device:
        """The rows' device."""
        return self._seen[1].device

    def _to_buffers(self) -> Buffers:
        _, values, layout = self._read()
        return Buffers(
            type(self),
            values,
            layout,
            self._arena.subclasses,
            self,
            ragged_dim=self._arena.ragged_dim,
        )

    @classmethod
    def _from_buffers(cls, buffers: Buffers) -> Leaf:
        assert buffers.values is not None
        assert buffers.index is not None
        if isinstance(buffers.source, RaggedEntry):
            seen = buffers.source._read()
            if seen[2] is not buffers.index:  # Another thread's write has moved the rows since.
                return buffers.source._like(buffers.values, buffers.index.clone())
            return buffers.source._with_buffer(seen, buffers.values)
        return cls._of(buffers.values, buffers.index, buffers.extra, buffers.ragged_dim)

    def _with_buffer(self, seen: tuple[int, Tensor, Tensor], values: Tensor) -> Self:
        """These rows in a buffer like the one that was read. In the same memory they are shared."""
        generation, buffer, layout = seen
        if values is buffer:
            return self
        if values.shape != buffer.shape:
            raise rows_cannot_follow(self)
        if owner(values) == owner(buffer):
            return self._sharing((generation, values, layout), is_view=False, is_alias=True)
        return self._like(values, layout.clone())

    def _view(self) -> Any:
        return self if self.batch_size else self._row()

    def _shape(self) -> Size:
        return self.batch_size or self._row().shape

    def _fit(self, batch: Size) -> Leaf:
        check_rows(self._shape(), batch)
        return self._row() if batch and not self.batch_size else self

    def _grad_leaves(self) -> list[Tensor]:
        generation, values, layout = self._read()
        if self._is_view:  # Its flags and gradient must not be those of all the base's rows.
            if values.requires_grad:
                return []
            self._seen = (generation, values.detach(), layout)
            self._is_view, self._is_alias = False, True
        return [self._seen[1]]

    def _map_rows(self, op: RowOp, batch: Size) -> Self:
        generation, values, layout = self._read()
        new = op.fn(layout)
        if op.blank:
            # Rows not yet written are empty, with the other dims of the rows seen so far.
            new[..., SIZES + 1 :] = layout.new_tensor(self._longest()[1:])
        if not (op.view and is_view(new, layout)):
            return self._copy_of(values, new)
        is_part = self._is_view or new is not layout
        return self._sharing((generation, values, new), is_view=is_part, is_alias=self._is_alias)

    def _split(self, op: SplitOp, batches: list[Size]) -> Sequence[Leaf]:
        generation, values, layout = self._read()
        return [
            self._sharing((generation, values, part), is_view=True, is_alias=self._is_alias)
            for part in op.fn(layout)
        ]

    def _map_values(self, op: ValueOp, operands: Sequence[Leaf]) -> Any:
        if op.batch is not None:
            raise rows_cannot_follow(self)
        if op.view:
            seen = self._read()
            values = op.fn(seen[1])
            if values is None or values.shape == seen[1].shape:
                return None if values is None else self._with_buffer(seen, values)
        flats = [self._flat_operand(operand, op) for operand in operands]
        if not op.elementwise or any(flat is None for flat in flats):
            return self._map_each_row(op, operands)
        values = self._values()
        result = op.fn(values, *flats)
        return self if result is values else self._with_values(result.contiguous())

    def _flat_operand(self, operand: Leaf, op: ValueOp) -> Tensor | None:
        """An operand with one value for each of `_values()`, if it can be given so."""
        rank = op.rank
        if isinstance(operand, RaggedEntry):
            if not op.elementwise:
                return None
            if torch.compiler.is_compiling():
                check_in_graph((operand._sizes() == self._sizes()).all(), UNEVEN)
            elif not torch.equal(operand._sizes(), self._sizes()):
                return None
            return operand._values()
        if not isinstance(operand, Tensor):
            raise self._mismatch(operand)
        if operand.ndim == 0:
            return operand
        if operand.ndim != rank:
            return None
        shape = self.batch_size
        per_row = operand.reshape(*operand.shape, *[1] * (len(shape) - rank)).expand(shape)
        return repeat(per_row.reshape(-1), counts(self._layout))

    def _map_each_row(self, op: ValueOp, operands: Sequence[Leaf]) -> Any:
        """Call the function on each row as a batch of one, so that dims mean the same as ever."""
        shape = self.batch_size
        lead = () if op.elementwise else (1,) * len(shape)
        columns = [self._rows(), *(self._operand_rows(operand, op) for operand in operands)]
        if not shape.numel():
            # With no row to call it on, the function gets the empty batch, for the dtype's sake.
            empty = self._dense()
            result = op.fn(empty, *[empty.to(_dtype(operand)) for operand in operands])
            return None if result is None else self._with_values(result.reshape(-1))
        results: list[Any] = []
        for rows in zip(*columns, strict=True):
            if op.elementwise:
                _check_pairing(rows, operands)
            batches = [reshape_subclass(row, lead + row.shape) for row in rows]
            result = keep_subclass(op.fn(*batches), batches[0])
            if result is None:
                results.append(result)
                continue
            if not isinstance(result, Tensor) or result.shape[: len(lead)] != lead:
                raise rows_cannot_follow(self)
            results.append(reshape_subclass(result, result.shape[len(lead) :]))
        if all(result is None for result in results):
            return None
        if all(result is not None and result.ndim == 0 for result in results):
            return torch.stack(results).view(shape)
        entry = self._from_rows(results, shape)
        pairs = zip(results, columns[0], strict=True)
        if torch.compiler.is_compiling() or all(new.shape == old.shape for new, old in pairs):
            dim = self._arena.ragged_dim
            entry._arena.ragged_dim = dim if dim < results[0].ndim else 0
        return entry

    def _operand_rows(self, operand: Leaf, op: ValueOp) -> list[Tensor]:
        shape = self.batch_size
        if isinstance(operand, RaggedEntry):
            check_rows(operand.batch_size, shape)
            return operand._rows()
        assert isinstance(operand, Tensor)
        if operand.ndim in (0, op.rank) and op.elementwise:
            operand = operand.reshape(*operand.shape, *[1] * (len(shape) - operand.ndim))
            operand = operand.expand(shape)
        check_rows(operand.shape, shape)
        return list(operand.reshape((shape.numel(), *operand.shape[len(shape) :])).unbind())

    def _reduce(self, op: ReduceOp, batch: Size) -> Leaf:
        result = op.fn(self._values() if op.whole else self._dense().as_subclass(Tensor))
        return self._with_values(result.reshape(-1)) if op.keeps_rows else result

    def _join(self, parts: Sequence[Leaf], op: JoinOp, batch: Size) -> Self:
        for part in parts:
            if not isinstance(part, (Tensor, RaggedEntry)):
                raise self._mismatch(part)
        rank = op.rank + len(batch) - len(op.batch)
        inner = {part.batch_size[rank:] for part in parts if isinstance(part, RaggedEntry)}
        if len(inner) > 1:
            raise BatchError(
                "expected the same number of ragged tensors in each row, got "
                f"{sorted(map(list, inner))}. Pad them with padded(), or join the rows with cat()."
            )
        return self._from_parts(parts, op, batch)

    def _accept(self, value: object, batch: Size, rank: int) -> object:
        if isinstance(value, list) and not torch.compiler.is_compiling():
            with contextlib.suppress(ValueError):  # A row is uneven, which the write explains.
                shape = batch + self.batch_size[rank:]
                rows = [
                    from_python(row, self.dtype)
                    if isinstance(row, list) and is_numbers(row)
                    else row
                    for row in (unnest(value, shape) if shape else [value])
                ]
                return nest(rows, shape)
        if value is not None:
            return value
        op = plan_blank(self.batch_size[:rank], batch)  # A null row is empty.
        return self._map_rows(op, batch)

    def _write(self, region: Region, source: Leaf, writes: Writes) -> None:
        arena, (_, buffer, layout) = self._arena, self._read()
        old = region.read.fn(layout)
        shape = old.shape[:-1]
        if isinstance(source, Tensor):
            check_rows(source.shape, shape)
            source = self._from_dense(source, len(shape))
        if not isinstance(source, RaggedEntry):
            raise self._mismatch(source)
        if source.batch_size != shape:
            raise BatchError(f"expected {list(shape)} rows, got {list(source.batch_size)}.")
        check_writable(layout)
        subclasses = {subclass: number for number, subclass in enumerate(arena.subclasses)}
        ids = [subclasses.setdefault(each, len(subclasses)) for each in source._arena.subclasses]
        new = tidy_as(source._layout, old.shape[-1] - SIZES, ids)
        if source._arena.subclasses == (None,):
            new[..., SUBCLASS] = old[..., SUBCLASS]  # Plain values keep the type of their row.
        if region.index is None and torch.compiler.is_compiling():
            check_in_graph((new[..., SIZES:] == old[..., SIZES:]).all(), UNEVEN)
            same = True
        else:
            same = torch.equal(new[..., SUBCLASS:], old[..., SUBCLASS:])
        if same:
            writes.copy_by(
                lambda target, flat: scatter(target, old, flat), buffer, source._values()
            )
            return
        base = arena.state[1]
        tracked = buffer.is_leaf or not torch.is_grad_enabled()
        # Growing through an alias would cut its base off from autograd.
        if (
            arena.frozen
            or (self._is_alias and base.requires_grad)
            or (buffer.requires_grad and tracked)
        ):
            raise LockedError(
                "ragged rows cannot change their shape while they share memory with a file, "
                "another process or autograd. Use detach().clone() first."
            )
        check_writable(buffer)
        values = cast_exactly(source._values(), buffer).clone()
        values = values.detach().view(base.dtype) if self._is_alias else values

        def move_rows() -> None:
            arena.subclasses = tuple(subclasses)
            new[..., START] += arena.add(values)
            assign(self._layout, region.index, new)

        writes.then(move_rows)

    def _freeze(self) -> None:
        self._arena.frozen = True


def _dtype(operand: Leaf) -> torch.dtype:
    assert isinstance(operand, (Tensor, RaggedEntry))
    return operand.dtype


def _check_pairing(rows: Sequence[Tensor], operands: Sequence[Leaf]) -> None:
    # Broadcasting would stretch a row of length 1 over its partner without a word.
    for row, operand in zip(rows[1:], operands, strict=True):
        if isinstance(operand, RaggedEntry) and row.shape != rows[0].shape:
            raise BatchError(
                f"{UNEVEN}, got {list(rows[0].shape)} and "
                f"{list(row.shape)}. Pad both with padded(), or use exclude() first."
            )
