"""One tensor for each row, of any shape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Size, Tensor

from tdinterop._entries.base import describe_tensor, unnest
from tdinterop._entries.layout import SIZES, START, make_layout
from tdinterop._entries.ragged_entry import RaggedEntry
from tdinterop._entries.subclasses import as_plain, subclass_of
from tdinterop._entries.writes import Writes
from tdinterop._errors import ArgumentError, BatchError, EntryTypeError
from tdinterop._plans.dims import SizeLike, find_dim, to_size
from tdinterop._plans.indexing import Index, plan_index, plan_region
from tdinterop._plans.shapes import plan_unbind

_PAD = "For one tensor, call padded() or values(), or collate with Collator(pad={key: 0})."


class RaggedTensor(RaggedEntry):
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
        return f"RaggedTensor(batch_size={list(self.batch_size)}, rows={describe_rows(self, ())})"

    def _truncated(self, length: int) -> RaggedTensor:
        _, values, layout = self._read()
        layout = layout.clone()
        layout[..., SIZES].clamp_(max=length)
        return self._copy_of(values, layout, self._arena.subclasses)


def describe_rows(ragged: RaggedEntry, before: Sequence[int]) -> str:
    """Such as `f32[*, 4]`, with the dims `before` in front."""
    dims = ["*" if size is None else size for size in ragged._even_dims()]
    text = describe_tensor(ragged.dtype, [*before, *dims])
    classes = {subclass.cls.__name__ for subclass in ragged._arena.subclasses if subclass}
    return f"{classes.pop()} {text}" if len(classes) == 1 else text
