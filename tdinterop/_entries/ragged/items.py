"""Ragged rows as one tensor of items, such as tokens or frames, and the lengths that cut it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from torch import Size, Tensor

from tdinterop._entries.layout import SIZES, make_layout, repeat
from tdinterop._entries.ragged.entry import RaggedEntry
from tdinterop._entries.subclasses import as_plain
from tdinterop._errors import BatchError, BatchIndexError
from tdinterop._plans.devices import upload
from tdinterop._torch_private import in_transform, to_list

Ints: TypeAlias = "np.ndarray[Any, np.dtype[np.int64]]"


class RaggedItems(RaggedEntry):
    """Dims are counted as in the padded tensor: the batch dims, and then those of a row."""

    __slots__ = ()

    @property
    def ndim(self) -> int:
        """The number of dims of the padded tensor."""
        layout = self._seen[2]
        return layout.ndim - 1 + layout.shape[-1] - SIZES

    def _dim(self, dim: int) -> int:
        if not -self.ndim <= dim < self.ndim:
            raise BatchIndexError(
                f"expected a dim from {-self.ndim} to {self.ndim - 1}, got {dim}."
            )
        return dim % self.ndim

    def _table(self) -> Ints:
        """The sizes of each row, with one dim for the rows."""
        return to_array(self._layout)[:, SIZES:]

    def _item_shape(self) -> list[int] | None:
        """The dims after a row's first, if all rows that have items agree on them."""
        if self._seen[2].shape[-1] == SIZES + 1:
            return []
        table = self._table()
        filled = table[table[:, 0] > 0, 1:]
        if not len(filled):
            return self._longest()[1:]
        return filled[0].tolist() if (filled == filled[0]).all() else None

    def _items(self) -> Tensor:
        shape = self._item_shape()
        if shape is None:
            raise BatchError("expected rows that differ only in their first dim. Use unbind().")
        values = self._values()
        return values.view(int(self._table()[:, 0].sum()), *shape) if shape else values

    @classmethod
    def _from_items(cls, items: Tensor, lengths: Ints, batch: Size) -> Self:
        sizes = np.empty((len(lengths), items.ndim), np.int64)
        sizes[:, 0], sizes[:, 1:] = lengths, items.shape[1:]
        layout = make_layout(torch.from_numpy(sizes).view(*batch, items.ndim))
        return cls._of(
            as_plain(items).reshape(-1).contiguous(), layout, (None,), 0, items.shape[1:]
        )

    def _with_items(self, items: Tensor) -> Self:
        return self._alike(self._from_items(items, self._table()[:, 0], self.batch_size))

    def _with_rows(self, rows: Sequence[Tensor]) -> Self:
        return self._alike(self._from_rows(rows, self.batch_size))

    def _alike(self, result: Self) -> Self:
        """A new result, which remembers this ragged dim if it has the same dims."""
        if result.ndim == self.ndim:
            result._arena.ragged_dim = self._arena.ragged_dim
        return result

    def _ragged_dims(self) -> list[int]:
        """The dims in which rows differ; if there are none, the one that is remembered."""
        table = self._table()
        if table.shape[1] == 1:
            return [0]
        filled = table[table[:, 0] > 0]  # A row with no items has no say in the other dims.
        varies = (filled != filled[:1]).any(0)
        varies[0] = (table[:, 0] != table[:1, 0]).any()
        return np.flatnonzero(varies).tolist() or [self._arena.ragged_dim]

    def _settle(self, result: Any, places: Sequence[int | None]) -> Any:
        """A new result as a tensor if no ragged dim is left in it, and else as ragged rows.

        `places` says which dim of the result's rows each dim of these has become, if any.
        """
        left = [place for dim in self._ragged_dims() if (place := places[dim]) is not None]
        if not left:
            return result if isinstance(result, Tensor) else result._dense()
        if isinstance(result, Tensor):
            result = self._from_dense(result, len(self.batch_size))
        result._arena.ragged_dim = left[0]
        return result

    def _from_results(self, rows: Sequence[Tensor]) -> Any:
        """What a function gave for each row: one tensor if those are numbers, else ragged."""
        if rows and not rows[0].ndim:
            return torch.stack(list(rows)).view(self.batch_size)
        return self._from_rows(rows, self.batch_size)

    def _plain_rows(self) -> list[Tensor]:
        return list(map(as_plain, self._rows()))

    def _row_name(self, number: int) -> str:
        place = [int(at) for at in np.unravel_index(number, self.batch_size)]
        return f"row {place[0] if len(place) == 1 else tuple(place)}"

    def _check_lengths(self, other: RaggedItems) -> None:
        """Refuse rows whose items do not pair up with these."""
        if other.batch_size != self.batch_size:
            raise BatchError(
                f"expected {list(self.batch_size)} ragged rows, got {list(other.batch_size)}."
            )
        mine, theirs = self._table()[:, 0], other._table()[:, 0]
        if (mine != theirs).any():
            at = int((mine != theirs).argmax())
            raise BatchError(
                f"expected ragged rows of equal lengths, got {mine[at]} and {theirs[at]} in "
                f"{self._row_name(at)}. Slice them to match, as in r[:, 1:], or pad both."
            )


def to_array(layout: Tensor) -> Ints:
    """A layout for NumPy, with one dim for the rows."""
    table = np.array(to_list(layout), np.int64) if in_transform() else layout.numpy()
    return table.reshape(-1, layout.shape[-1])


def row_numbers(lengths: Ints, device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    """For each item, the number of its row."""
    if device.type == "cpu":
        numbers = np.arange(len(lengths), dtype=np.int32 if dtype == torch.int32 else np.int64)
        return torch.from_numpy(numbers.repeat(lengths))
    counts = upload(torch.from_numpy(lengths.copy()), device).to(dtype)
    return torch.repeat_interleave(counts, output_size=int(lengths.sum()))


def spread(per_row: Tensor, lengths: Ints) -> Tensor:
    """Each row's value, once for each of its items."""
    return repeat(per_row, torch.from_numpy(lengths.copy()))
