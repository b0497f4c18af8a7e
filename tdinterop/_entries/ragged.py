"""One tensor for each row, of any shape."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Size, Tensor

from tdinterop._entries.base import describe_tensor, nest, unnest
from tdinterop._entries.layout import (
    SIZES,
    START,
    SUBCLASS,
    Alias,
    counts,
    make_layout,
    padding_mask,
    positions,
)
from tdinterop._entries.leaves import Bare, Wrapped
from tdinterop._entries.objects import rows_cannot_follow
from tdinterop._entries.ragged_rows import RaggedRows
from tdinterop._entries.subclasses import (
    as_plain,
    keep_subclass,
    reshape_subclass,
    subclass_of,
    with_subclass,
)
from tdinterop._entries.writes import Writes, assign, cast_exactly, check_writable, scalar_like
from tdinterop._errors import ArgumentError, BatchError, EntryTypeError, LockedError
from tdinterop._plans.dims import SizeLike, check_rows, find_dim, to_size
from tdinterop._plans.indexing import USUAL_DTYPES, Index, plan_index, plan_region
from tdinterop._plans.ops import JoinOp, ReduceOp, Region, RowOp, ValueOp
from tdinterop._plans.shapes import plan_unbind
from tdinterop._torch_private import (
    check_in_graph,
    is_transformed,
    is_view,
    outside_transforms,
    owner,
    to_list,
)

_PAD = "For one tensor, call padded() or values(), or collate with Collator(pad={key: 0})."
_UNEVEN = "expected ragged rows of equal shapes"


class RaggedTensor(RaggedRows):
    """One tensor for each row. Rows have the same dtype and number of dims, and any sizes."""

    __slots__ = ()

    def __init__(self) -> None:
        raise EntryTypeError("make a RaggedTensor with RaggedTensor.from_list(rows).")

    @staticmethod
    def from_list(rows: Sequence[Any], batch_size: SizeLike | None = None) -> RaggedTensor:
        """Copy a list of tensors, or nested lists whose lengths are `batch_size`."""
        batch = Size([len(rows)]) if batch_size is None else to_size(batch_size)
        return RaggedTensor._from_rows(unnest(list(rows), batch), batch)

    @staticmethod
    def from_values(values: Tensor, lengths: Tensor) -> RaggedTensor:
        """Cut `values` along dim 0 into rows of the given lengths, sharing them if it can."""
        if lengths.dtype not in (torch.int32, torch.int64) or not (lengths.ndim and values.ndim):
            raise ArgumentError("expected integer lengths and values, each with at least one dim.")
        counts = lengths.to("cpu", torch.int64)
        if int(counts.sum()) != len(values) or (counts.numel() and int(counts.min()) < 0):
            raise BatchError(
                f"expected lengths of 0 or more that add up to {len(values)}, got {counts.sum()}."
            )
        sizes = counts.new_tensor(values.shape).repeat(*counts.shape, 1)
        sizes[..., 0] = counts
        flat = as_plain(values).reshape(-1).contiguous()
        return RaggedTensor._of(flat, make_layout(sizes), (subclass_of(values),))

    def values(self) -> Tensor:
        """The rows joined along their first dim, the reverse of `from_values`. It may be a view."""
        sizes = self._sizes().reshape(-1, self._sizes().shape[-1])
        inner = self._longest()[1:]
        filled = sizes[sizes[:, 0] > 0, 1:]
        if inner and bool((filled != sizes.new_tensor(inner)).any()):
            raise BatchError("expected rows that differ only in their first dim. Use unbind().")
        return self._values().view(int(sizes[:, 0].sum()), *inner)

    @property
    def batch_size(self) -> Size:
        """How the rows are arranged."""
        return self._layout.shape[:-1]

    @property
    def dtype(self) -> torch.dtype:
        """The rows' dtype."""
        return self._buffer.values.dtype

    @property
    def device(self) -> torch.device:
        """The rows' device."""
        return self._buffer.values.device

    @property
    def lengths(self) -> Tensor:
        """The size of each row's first dim, on the CPU."""
        return self._layout[..., SIZES].clone()

    def unbind(self, dim: int = 0) -> tuple[Any, ...]:
        """Views of the rows along a batch dim: tensors, or ragged if batch dims remain."""
        op = plan_unbind(self.batch_size, find_dim(dim, len(self.batch_size)))
        return tuple(self._rows() if op.rank == 1 else self._split(op, op.batches))

    def padded(self, fill: complex = 0, side: str = "right") -> Tensor:
        """One tensor, in which each dim of each row is filled up to the longest."""
        return self._padded(fill, side, self._longest())

    def mask(self, side: str = "right", dims: int = 1) -> Tensor:
        """True where `padded()` holds data, over the batch dims and each row's first `dims`."""
        longest = self._longest()
        if not 1 <= dims <= len(longest):
            raise ArgumentError(f"expected dims from 1 to {len(longest)}, got {dims}.")
        return self._mask(side, longest[:dims])

    def to_nested(self) -> Tensor:
        """A jagged tensor of torch's. That needs one batch dim, and one dim that varies."""
        if len(self.batch_size) != 1:
            raise BatchError(f"expected one batch dim, got {list(self.batch_size)}. Flatten it.")
        return torch.nested.as_nested_tensor(self._rows(), layout=torch.jagged)

    def to(self, *args: Any, **kwargs: Any) -> RaggedTensor:
        """Move or cast the rows, as `Tensor.to` does."""
        values = self._values()
        moved = values.to(*args, **kwargs)
        return self if moved is values else self._with_values(moved)

    def float(self) -> RaggedTensor:
        """Cast the rows to float32."""
        return self.to(torch.float32)

    if not TYPE_CHECKING:
        # These only turn a newcomer's mistake into an error that has the fix.

        @property
        def shape(self):
            """There is none; see `batch_size` and `lengths`."""
            raise AttributeError(f"a RaggedTensor has a batch_size and lengths, no shape. {_PAD}")

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            raise EntryTypeError(f"expected a tensor, got a RaggedTensor. {_PAD}")

    def __len__(self) -> int:
        return len(self._layout[..., START])

    def __getitem__(self, index: Index) -> Any:
        op = plan_index(self.batch_size, index)
        return self._map_rows(op, op.batch)._view()

    def __setitem__(self, index: Index, value: Tensor | RaggedTensor) -> None:
        writes = Writes()
        self._write(plan_region(self.batch_size, index), value, writes)
        writes.commit()

    def __repr__(self) -> str:
        return f"RaggedTensor(batch_size={list(self.batch_size)}, rows={self._row_text(0)})"

    def _longest(self) -> list[int]:
        sizes = self._sizes().reshape(-1, self._sizes().shape[-1])
        return to_list(sizes.amax(0)) if len(sizes) else [0] * sizes.shape[1]

    def _mask(self, side: str, shape: list[int]) -> Tensor:
        return padding_mask(self._sizes(), shape, check_side(side), self.device)

    def _truncated(self, length: int) -> RaggedTensor:
        layout = self._layout.clone()
        layout[..., SIZES].clamp_(max=length)
        return self._over(self._buffer, layout)._copy()

    def _padded(self, fill: complex, side: str, shape: list[int]) -> Tensor:
        values, subclass = self._values(), self._common_subclass()
        mask = self._mask(side, shape)
        block = scalar_like(fill, values).expand(mask.shape).clone()
        if block.is_cpu and block.dtype in USUAL_DTYPES:
            block.masked_scatter_(mask, values)
        elif not block.is_meta:
            assign(block, (mask,), values)
        return with_subclass(block, None if subclass is None or subclass.is_point_set else subclass)

    def _row_text(self, rank: int) -> str:
        sizes = self._sizes().reshape(-1, self._sizes().shape[-1])
        same = (sizes == sizes[:1]).all(0).tolist() if len(sizes) else [False] * sizes.shape[1]
        dims = [size if even else "*" for size, even in zip(self._longest(), same, strict=True)]
        text = describe_tensor(self.dtype, [*self.batch_size[rank:], *dims] if rank else dims)
        classes = {subclass.cls.__name__ for subclass in self._buffer.subclasses if subclass}
        return f"{classes.pop()} {text}" if len(classes) == 1 else text

    def _view(self) -> Any:
        return self if self._layout.ndim > 1 else self._row()

    def _as_list(self, batch: Size) -> Any:
        return nest(self._rows(), self.batch_size)

    def _as_padded(self, fill: complex, side: str) -> Tensor:
        return self.padded(fill, side)

    def _describe(self, rank: int) -> str:
        return f"ragged {self._row_text(rank)}"

    def _tensors(self) -> list[Tensor]:
        return [self._buffer.values]

    def _nbytes(self) -> int:
        return int(counts(self._layout).sum()) * self.dtype.itemsize

    def _is_contiguous(self) -> bool:
        return self._layout.is_contiguous()

    def _shape(self) -> Size:
        return self.batch_size or self._row().shape

    def _difference(self, other: RaggedTensor, compare: Any) -> str | None:
        if self.batch_size != other.batch_size:
            return f"expected {list(other.batch_size)} rows, got {list(self.batch_size)}."
        for row, pair in enumerate(zip(self._rows(), other._rows(), strict=True)):
            if difference := compare(*pair):
                return f"in row {row}: {difference}"
        return compare(self._values(), other._values())  # type: ignore[no-any-return]

    def _fit(self, batch: Size) -> Any:
        check_rows(self._shape(), batch)
        return self._row() if batch and not self.batch_size else self

    def _exposed(self) -> list[Tensor]:
        # DDP and FSDP2 must see a model's output. A collective on the buffer would mix up rows.
        return self._tensors() if self._buffer.values.requires_grad else []

    def _with_tensors(self, tensors: Iterator[Tensor]) -> RaggedTensor:
        return self._with_buffer(next(tensors)) if self._exposed() else self

    def _with_buffer(self, values: Tensor) -> RaggedTensor:
        if values is self._buffer.values:
            return self
        if values.shape != self._buffer.values.shape:
            raise rows_cannot_follow(self)
        if owner(values) == owner(self._buffer.values):
            return self._over(Alias(self._buffer, values, self._layout), self._layout)
        return self._of(values, self._layout.clone(), self._buffer.subclasses)

    def _grad_leaves(self) -> list[Tensor]:
        buffer = self._buffer
        if self._layout is not buffer.root:
            # A view, whose flags and gradient must not be those of all the base's rows.
            if buffer.values.requires_grad:
                return []
            self._buffer = Alias(buffer, buffer.values.detach(), self._layout)
        return self._tensors()

    def _leaves(self) -> tuple[list[Any], Any]:
        if self.batch_size and self._buffer.subclasses != (None,):
            return [self], Bare()  # A pytree itself, so that a transform sees each row's type.
        with outside_transforms(self._buffer.values):
            if not self.batch_size:
                return [self._row()], Wrapped(_row_from_leaf, 0)
            return [self._values()], Wrapped(_FromValues(self), 0)

    def _map_rows(self, op: RowOp, batch: Size) -> RaggedTensor:
        entry = self._over(self._buffer, op.fn(self._layout))
        if op.blank:
            # Rows not yet written are empty, with the other dims of the rows seen so far.
            entry._layout[..., SIZES + 1 :] = self._layout.new_tensor(self._longest()[1:])
        return entry if op.view and is_view(entry._layout, self._layout) else entry._copy()

    def _map_values(self, op: ValueOp, operands: Sequence[Any]) -> Any:
        if op.batch is not None:
            raise rows_cannot_follow(self)
        if op.view:
            values = op.fn(self._buffer.values)
            if values is None or values.shape == self._buffer.values.shape:
                return None if values is None else self._with_buffer(values)
        flats = [self._flat_operand(operand, op) for operand in operands]
        if not op.elementwise or any(flat is None for flat in flats):
            return self._map_each_row(op, operands)
        values = self._values()
        result = op.fn(values, *flats)
        return self if result is values else self._with_values(result.contiguous())

    def _flat_operand(self, operand: Any, op: ValueOp) -> Tensor | None:
        """An operand with one value for each of `_values()`, if it can be given so."""
        rank = op.rank
        if isinstance(operand, RaggedTensor):
            if not op.elementwise:
                return None
            if torch.compiler.is_compiling():
                check_in_graph((operand._sizes() == self._sizes()).all(), _UNEVEN)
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
        return per_row.reshape(-1).repeat_interleave(counts(self._layout).to(operand.device))

    def _map_each_row(self, op: ValueOp, operands: Sequence[Any]) -> Any:
        """Call the function on each row as a batch of one, so that dims mean the same as ever."""
        shape = self.batch_size
        lead = () if op.elementwise else (1,) * len(shape)
        columns = [self._rows(), *(self._operand_rows(operand, op) for operand in operands)]
        if not shape.numel():
            # With no row to call it on, the function gets the empty batch, for the dtype's sake.
            empty = self._dense()
            result = op.fn(empty, *[empty.to(operand.dtype) for operand in operands])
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
        return self._from_rows(results, shape)

    def _operand_rows(self, operand: Any, op: ValueOp) -> list[Tensor]:
        shape = self.batch_size
        if isinstance(operand, RaggedTensor):
            check_rows(operand.batch_size, shape)
            return operand._rows()
        if operand.ndim in (0, op.rank) and op.elementwise:
            operand = operand.reshape(*operand.shape, *[1] * (len(shape) - operand.ndim))
            operand = operand.expand(shape)
        check_rows(operand.shape, shape)
        return list(operand.reshape((shape.numel(), *operand.shape[len(shape) :])).unbind())

    def _reduce(self, op: ReduceOp, batch: Size) -> Any:
        result = op.fn(self._values() if op.whole else self._dense().as_subclass(Tensor))
        return self._with_values(result.reshape(-1)) if op.keeps_rows else result

    def _join(self, parts: list[Any], op: JoinOp, batch: Size) -> RaggedTensor:
        for part in parts:
            if not isinstance(part, (Tensor, RaggedTensor)):
                raise self._mismatch(part)
        rank = op.rank + len(batch) - len(op.batch)
        inner = {part.batch_size[rank:] for part in parts if isinstance(part, RaggedTensor)}
        if len(inner) > 1:
            raise BatchError(
                "expected the same number of ragged tensors in each row, got "
                f"{sorted(map(list, inner))}. Pad them with padded(), or join the rows with cat()."
            )
        return self._from_parts(parts, op, batch)

    def _write(self, region: Region, source: Any, writes: Writes) -> None:
        buffer, old = self._buffer, region.read.fn(self._layout)
        shape = old.shape[:-1]
        if isinstance(source, Tensor):
            check_rows(source.shape, shape)
            source = self._from_dense(source, len(shape))
        if not isinstance(source, RaggedTensor):
            raise self._mismatch(source)
        if source.batch_size != shape:
            raise BatchError(f"expected {list(shape)} rows, got {list(source.batch_size)}.")
        check_writable(self._layout)
        subclasses = {subclass: number for number, subclass in enumerate(buffer.subclasses)}
        ids = [
            subclasses.setdefault(subclass, len(subclasses))
            for subclass in source._buffer.subclasses
        ]
        new = source._tidy_layout(old.shape[-1] - SIZES, ids)
        if source._buffer.subclasses == (None,):
            new[..., SUBCLASS] = old[
                ..., SUBCLASS
            ]  # Plain values keep the type of the row they fill.
        if region.index is None and torch.compiler.is_compiling():
            check_in_graph((new[..., SIZES:] == old[..., SIZES:]).all(), _UNEVEN)
            same = True
        else:
            same = torch.equal(new[..., SUBCLASS:], old[..., SUBCLASS:])
        if same:
            writes.copy(buffer.values, (positions(old),), source._values())
            return
        tracked = buffer.values.is_leaf or not torch.is_grad_enabled()
        if buffer.frozen or (buffer.values.requires_grad and tracked):
            raise LockedError(
                "ragged rows cannot change their shape while they share memory with a file, "
                "another process or autograd. Use detach().clone() first."
            )
        check_writable(buffer.values)
        values = cast_exactly(source._values(), buffer.values).clone()

        def move_rows() -> None:
            buffer.subclasses = tuple(subclasses)
            new[..., START] += buffer.add(values)
            assign(self._layout, region.index, new)

        writes.then(move_rows)

    def _freeze(self) -> None:
        self._buffer.frozen = True


def check_side(side: str) -> str:
    """Refuse anything but the two sides that padding can go on."""
    if side not in ("left", "right"):
        raise ArgumentError(f"expected the side 'left' or 'right', got {side!r}.")
    return side


def _check_pairing(rows: Sequence[Tensor], operands: Sequence[Any]) -> None:
    # Broadcasting would stretch a row of length 1 over its partner without a word.
    for row, operand in zip(rows[1:], operands, strict=True):
        if isinstance(operand, RaggedTensor) and row.shape != rows[0].shape:
            raise BatchError(
                f"{_UNEVEN}, got {list(rows[0].shape)} and "
                f"{list(row.shape)}. Pad both with padded(), or use exclude() first."
            )


def _row_from_leaf(leaf: Tensor, ndim: int) -> Any:
    # torch.func follows the leaf itself, which a buffer would only be a view of.
    if not leaf.ndim or is_transformed(leaf):
        return leaf
    return RaggedTensor._from_dense(keep_subclass(leaf.contiguous(), leaf), 0)


class _FromValues:
    """Makes rows of the same shapes from a flat leaf. Equal ones have equal shapes."""

    def __init__(self, like: RaggedTensor) -> None:
        self.sizes = like._sizes().clone()

    def __call__(self, leaf: Tensor, ndim: int) -> Any:
        if not leaf.ndim:
            return leaf
        if leaf.shape != (int(self.sizes.prod(-1).sum()),):
            raise rows_cannot_follow(RaggedTensor)
        return RaggedTensor._of(leaf, make_layout(self.sizes), (None,))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _FromValues) and torch.equal(self.sizes, other.sizes)

    def __hash__(self) -> int:
        return hash(self.sizes.shape)
