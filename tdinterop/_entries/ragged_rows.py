"""The storage of a ragged entry: building it, and reading rows out of it."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Size, Tensor

from tdinterop._entries.base import Entry
from tdinterop._entries.coding import Decoder, Encoder
from tdinterop._entries.layout import SIZES, START, SUBCLASS, Buffer, gather, make_layout, tidy
from tdinterop._entries.subclasses import Subclass, as_plain, subclass_of, with_subclass
from tdinterop._errors import BatchError, EntryTypeError
from tdinterop._plans.dims import NO_BATCH
from tdinterop._plans.ops import JoinOp
from tdinterop._torch_private import to_list


class RaggedRows(Entry):
    """A layout over a flat buffer. Batch operations work on the layout as on any tensor."""

    __slots__ = ("_buffer", "_layout", "_shown")
    _label = "a RaggedTensor"
    _precedence = 1

    _buffer: Buffer
    _layout: Tensor
    _shown: tuple[Tensor, object, Tensor] | None

    @classmethod
    def _over(cls, buffer: Buffer, layout: Tensor) -> Self:
        entry = object.__new__(cls)
        entry._buffer, entry._layout, entry._shown = buffer, layout, None
        return entry

    @classmethod
    def _of(cls, values: Tensor, layout: Tensor, subclasses: tuple[Subclass | None, ...]) -> Self:
        return cls._over(Buffer(values, layout, subclasses), layout)

    @classmethod
    def _from_rows(cls, rows: Sequence[Tensor], shape: Size) -> Self:
        """Copy flat `rows`, one for each position in `shape`."""
        for row in rows:
            if not isinstance(row, Tensor):
                raise EntryTypeError(f"expected a tensor for each row, got {row!r:.60}.")
        shapes = _even_out([row.shape for row in rows])
        subclasses: dict[Subclass | None, int] = {}
        ids = [subclasses.setdefault(subclass_of(row), len(subclasses)) for row in rows]
        sizes = torch.tensor(shapes, dtype=torch.int64, device="cpu")
        layout = make_layout(
            sizes.view(*shape, len(shapes[0]) if rows else 1),
            torch.tensor(ids, dtype=torch.int64, device="cpu").view(shape),
        )
        values = _concatenate([as_plain(row).reshape(-1) for row in rows])
        return cls._of(values, layout, tuple(subclasses) or (None,))

    @classmethod
    def _from_dense(cls, tensor: Tensor, rank: int) -> Self:
        """The rows of a dense tensor, sharing its memory if that is contiguous."""
        row = _even_out([tensor.shape[rank:]])[0]
        sizes = torch.tensor(row, device="cpu").expand(*tensor.shape[:rank], len(row))
        entry = cls._of(as_plain(tensor).reshape(-1), make_layout(sizes), (subclass_of(tensor),))
        if not rank and tensor.is_contiguous():
            entry._shown = (entry._buffer.values, entry._state(), tensor)
        return entry

    @classmethod
    def _from_parts(cls, parts: Sequence[Any], op: JoinOp, batch: Size) -> Self:
        """Join ragged entries and dense tensors."""
        rank = op.rank + len(batch) - len(op.batch)
        if not rank and len(batch) == 1 and all(isinstance(part, Tensor) for part in parts):
            return cls._from_rows(parts, batch)  # A stack of samples.
        depth = max([rank, *(p._layout.ndim - 1 for p in parts if isinstance(p, RaggedRows))])
        entries = [p if isinstance(p, RaggedRows) else cls._from_dense(p, depth) for p in parts]
        buffer = entries[0]._buffer
        if all(entry._buffer is buffer for entry in entries):
            return cls._over(buffer, op.fn([entry._layout for entry in entries]))._copy()
        ndim = max(entry._layout.shape[-1] for entry in entries) - SIZES
        subclasses: dict[Subclass | None, int] = {}
        values, layouts, start = [], [], 0
        for entry in entries:
            values.append(entry._values())
            ids = [
                subclasses.setdefault(subclass, len(subclasses))
                for subclass in entry._buffer.subclasses
            ]
            layout = entry._tidy_layout(ndim, ids)
            layout[..., START] += start
            layouts.append(layout)
            start += values[-1].shape[0]
        joined = cls._of(_concatenate(values), op.fn(layouts), tuple(subclasses))
        return joined._with_values(joined._values())

    def _tidy_layout(self, ndim: int, subclass_ids: list[int]) -> Tensor:
        """The layout of `_values()`, for a buffer with rows of `ndim` dims and other subclasses."""
        sizes = self._sizes()
        if sizes.shape[-1] != ndim:
            if bool(sizes.prod(-1).any()):
                raise _different_ranks(ndim, sizes.shape[-1])
            sizes = sizes.new_zeros((*sizes.shape[:-1], ndim))
        ids = torch.tensor(subclass_ids, device="cpu")
        return make_layout(sizes, ids.take(self._layout[..., SUBCLASS]))

    def _sizes(self) -> Tensor:
        return self._layout[..., SIZES:]

    def _extent(self) -> Any:
        return self._layout.shape[:-1], to_list(self._sizes().flatten())

    def _values(self) -> Tensor:
        """The values of all rows in order, which may be a view of the buffer."""
        return gather(self._buffer.values, self._layout)

    def _with_values(self, values: Tensor) -> Self:
        """Rows of the same shapes that hold `values`."""
        return self._of(values, tidy(self._layout), self._buffer.subclasses)

    def _copy(self) -> Self:
        return self._with_values(gather(self._buffer.values, self._layout, copy=True))

    def _rows(self) -> list[Tensor]:
        """A view of each row, as a flat list."""
        values, subclasses = self._buffer.values, self._buffer.subclasses
        table = to_list(self._layout.reshape(-1, self._layout.shape[-1]))
        rows = [values.narrow(0, at, math.prod(sizes)).view(sizes) for at, _, *sizes in table]
        if subclasses == (None,):
            return rows
        return [
            with_subclass(row, subclasses[line[SUBCLASS]])
            for row, line in zip(rows, table, strict=True)
        ]

    def _state(self) -> object:
        return to_list(self._layout), self._buffer.values.requires_grad and torch.is_grad_enabled()

    def _row(self) -> Tensor:
        """The only row, the same object each time: torchvision finds labels by identity."""
        values, state, shown = self._buffer.values, self._state(), self._shown
        if shown is None or shown[0] is not values or shown[1] != state:
            shown = self._shown = (values, state, self._rows()[0])
        return shown[2]

    def _common_subclass(self) -> Subclass | None:
        subclasses = self._buffer.subclasses
        if len(subclasses) > 1:
            subclasses = tuple(
                subclasses[i] for i in torch.unique(self._layout[..., SUBCLASS]).tolist()
            )
        return subclasses[0] if len(subclasses) == 1 else None

    def _dense(self) -> Tensor:
        """The rows as one tensor, if they all have the same shape."""
        sizes = self._sizes().reshape(-1, self._sizes().shape[-1])
        row = to_list(sizes[0]) if len(sizes) else [0] * sizes.shape[1]
        others = sizes[(sizes != sizes[:1]).any(-1)]
        if len(others):
            raise BatchError(
                f"expected rows of one shape, got {row} and {others[0].tolist()}. "
                "Pad the RaggedTensor with padded(), or use exclude() first."
            )
        return with_subclass(
            self._values().view(*self._layout.shape[:-1], *row), self._common_subclass()
        )

    def _encode(self, encoder: Encoder) -> Any:
        buffer = self._buffer
        return {
            "kind": "ragged",
            "data": encoder.ragged(buffer.values, self._layout, buffer.subclasses),
        }

    @classmethod
    def _decode(cls, description: dict[str, Any], decoder: Decoder) -> Self:
        return cls._of(*decoder.ragged(description["data"]))

    def _signature(self) -> str:
        sizes = hashlib.sha256(self._sizes().numpy().tobytes()).hexdigest()[:12]
        return f"ragged {self._buffer.values.dtype} rows whose shapes hash to {sizes}"


def _even_out(shapes: list[Size]) -> list[Size]:
    """Check that rows have the same number of dims; an empty list stands for any empty row."""
    ranks = set(map(len, shapes))
    if len(ranks) > 1:
        full = max(shapes, key=len)
        shapes = [Size((0, *full[1:])) if shape == (0,) else shape for shape in shapes]
        ranks = set(map(len, shapes))
    if len(ranks) > 1:
        raise _different_ranks(max(ranks), min(ranks))
    if NO_BATCH in shapes[:1]:
        raise BatchError("a ragged row needs at least one dim, got 0-d tensors. Keep them dense.")
    return shapes


def _different_ranks(expected: int, came: int) -> BatchError:
    return BatchError(
        f"expected rows of {expected} dims, got one of {came}. "
        "Ragged rows may differ in their sizes, but not in their number of dims."
    )


def _concatenate(flats: list[Tensor]) -> Tensor:
    # An empty list becomes a float tensor, which must not turn the other rows' ids into floats.
    alike = len({(flat.dtype, flat.device) for flat in flats}) == 1
    filled = flats if alike else [flat for flat in flats if flat.shape[0]] or flats
    if not filled:
        return torch.empty(0)
    if len({flat.device for flat in filled}) > 1:
        devices = sorted({str(flat.device) for flat in filled})
        raise BatchError(f"expected rows on one device, got {devices}. Move them with to().")
    return torch.cat(filled)
