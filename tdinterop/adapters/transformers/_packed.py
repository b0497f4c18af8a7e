"""Batches in which a row holds several sequences, which must not attend to each other."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tdinterop import (
    Column,
    NonTensorData,
    RaggedTensor,
    TensorCollection,
    TensorDict,
    UnbatchedTensor,
    pack,
    unpack,
)

IGNORED = -100
LOSS_MASKS = ("assistant_masks", "completion_mask")
Array: TypeAlias = "np.ndarray[Any, Any]"


def is_packed(rows: object) -> bool:
    """Whether this is a container of packs, or one of its rows."""
    if not isinstance(rows, TensorCollection) or not (
        "seq_lengths" in rows and "input_ids" in rows
    ):
        return False
    parts = rows.get("seq_lengths")
    return isinstance(parts, (Tensor, RaggedTensor)) and parts.ndim > rows.ndim


def has_restarts(batch: TensorCollection, lengths: Tensor) -> bool:
    """Whether `position_ids` start again within a row, other than in its padding."""
    if "position_ids" not in batch:
        return False
    rows, found = np.arange(len(batch)).repeat(lengths.numpy()), {}
    for key in ("position_ids", "attention_mask"):
        values = TensorCollection.column(batch, key).values if key in batch else None
        if values is not None and len(values) == len(rows):
            found[key] = _to_array(values)
    if "position_ids" not in found:
        return False
    real = found["attention_mask"] != 0 if "attention_mask" in found else slice(None)
    rows = rows[real]
    return bool((_restarts(found["position_ids"][real])[1:] & (rows[1:] == rows[:-1])).any())


def _restarts(positions: Array) -> Array:
    return (positions == 0) | (np.diff(positions, prepend=0) < 0)  # type: ignore[no-any-return]


def _to_array(values: Tensor) -> Array:
    return values.cpu().long().numpy()


class Sequences:
    """The entries with one item a token, each as one run with no padding.

    Attributes:
        lengths: How many tokens each row of the batch has.
        parts: The same for each part of its packs, or else for each row.
    """

    def __init__(self, batch: TensorDict, main: str, keys: list[Any], lengths: Tensor) -> None:
        self._main, self.lengths = main, lengths.numpy()
        self._items: dict[Any, Tensor] = {}
        self._described: dict[Any, tuple[Any, Tensor | None]] = {}  # A spec, and what is not null.
        for key in keys:
            column = batch.column(key)
            data = column.data
            items = data.values() if column.is_ragged else data.flatten(0, 1)
            if key in ("labels", "shift_labels") and not items.is_floating_point():
                items = items.long()  # Not every integer holds -100.
            self._items[key] = items
            if column.has_nulls or column.spec is not None:
                valid = column.valid_items.view(items.shape) if column.has_nulls else None
                self._described[key] = column.spec, valid
        self._described.pop("attention_mask", None)
        mask = self._items.pop("attention_mask", None)
        real = None if mask is None or mask.all() else mask != 0
        if "seq_lengths" in batch:
            self.parts = self._read_parts(batch.column("seq_lengths"), is_padded=real is not None)
            return
        if real is not None:
            self._drop_padding(real)
        self.parts = self.lengths

    def _read_parts(self, column: Column, *, is_padded: bool) -> Array:
        assert column.values is not None
        parts = _to_array(column.values)
        ends = np.append(0, parts.cumsum())[column.sizes.numpy().prod(1).cumsum()]
        if is_padded or (parts < 0).any() or (ends != self.lengths.cumsum()).any():
            raise RuntimeError(
                "DataCollator: entry 'seq_lengths' must add up to the number of tokens in every "
                "pack, none of which is padding. Pack the rows again."
            )
        return parts

    def _drop_padding(self, real: Tensor) -> None:
        rows = np.arange(len(self.lengths)).repeat(self.lengths)
        self.lengths = np.bincount(rows[real.cpu().numpy()], minlength=len(self.lengths))
        self._items = {key: items[real] for key, items in self._items.items()}
        self._described = {
            key: (spec, None if valid is None else valid[real])
            for key, (spec, valid) in self._described.items()
        }

    def add_labels(self, placeholders: list[int]) -> None:
        """The tokens, less a prompt's, and less those that stand for images, videos or audio."""
        labels = self._items[self._main].long()
        for token in placeholders:
            labels = labels.masked_fill(labels == token, IGNORED)
        for key in LOSS_MASKS:
            if key in self._items:
                labels = labels.masked_fill(self._items[key] == 0, IGNORED)
        self._items["labels"] = labels

    def as_one_pack(self, others: TensorDict | None, device: torch.device | None) -> TensorDict:
        """A single row, with an item a part of the other entries, to which tokens can be added."""
        parts = torch.from_numpy(self.parts)
        self.lengths = self.lengths.sum(keepdims=True)
        if others is None or not len(others):
            return TensorDict({"seq_lengths": parts[None]}, [1], device=device)
        rows = others.replace(
            {self._main: RaggedTensor.from_values(self._items[self._main], parts)}
        )
        room, keys = max(int(self.lengths[0]), 1), others.keys(True, leaves_only=True)
        out = pack(rows, room, key=self._main, strategy="in_order", per_row=keys)
        return out.set("seq_lengths", parts[None], spec=out.spec("seq_lengths"))

    def add_to(self, out: TensorDict, fills: Mapping[Any, complex], multiple_of: int) -> None:
        """Set the dense entries, with the boundaries in each form that a model may read."""
        lengths, device = self.lengths, self._items[self._main].device
        width = -(-int(lengths.max(initial=0)) // multiple_of) * multiple_of
        shape, steps = (len(lengths), width), np.arange(width)
        # The padding of a row is one more sequence.
        real, starts = steps < lengths[:, None], steps == lengths[:, None]
        starts[real] = self._first_tokens()
        edges = np.append(np.flatnonzero(starts), starts.size)
        sizes, is_full = edges[1:] - edges[:-1], real.all()

        def tensor(array: Array) -> Tensor:
            made = torch.from_numpy(array)
            return made if device.type == "cpu" else made.to(device, non_blocking=True)

        def dense(items: Tensor, fill: complex) -> Tensor:
            if is_full:
                return items.reshape(shape + items.shape[1:])
            rows = RaggedTensor.from_values(items, torch.from_numpy(lengths))
            return rows.padded(fill, length=width)

        entries: dict[Any, Any] = {k: dense(v, fills[k]) for k, v in self._items.items()}
        positions = tensor((np.arange(starts.size) - edges[:-1].repeat(sizes)).reshape(shape))
        if "position_ids" in entries:
            positions = entries["position_ids"].long().where(tensor(real), positions)
        entries["position_ids"] = positions
        entries["seq_idx"] = tensor(np.arange(len(sizes), dtype="i4").repeat(sizes).reshape(shape))
        if (labels := entries.get("labels")) is not None:
            # The token before a sequence's first would be asked to predict it.
            first = tensor(starts.reshape(shape + (1,) * (labels.ndim - 2)))
            entries["labels"] = labels.masked_fill(first, IGNORED)
        for key, (spec, valid) in self._described.items():
            flags = None if valid is None else dense(valid, True)
            own = None if key == "labels" else spec  # -100 is no code of a label.
            entries[key] = Column(entries[key], spec=own, valid_items=flags)
        ends, longest = tensor(edges.astype("i4")), int(sizes.max(initial=0))
        for side in "qk":
            entries[f"cu_seq_lens_{side}"] = UnbatchedTensor(ends)
            entries[f"max_length_{side}"] = NonTensorData(longest)
        # A model that has a cache, or a mask, does not look for boundaries in the positions.
        entries["use_cache"] = NonTensorData(False)
        for key, entry in entries.items():
            out[key] = entry

    def _first_tokens(self) -> Array:
        """For each token, whether a sequence starts with it."""
        firsts = _starts(self.parts)
        if "position_ids" not in self._items:
            return firsts
        positions = _to_array(self._items["position_ids"])
        if positions.ndim == 1:
            firsts |= _restarts(positions)
            if (firsts == (_starts(self.lengths) | (np.diff(positions, prepend=0) != 1))).all():
                return firsts
        raise RuntimeError(
            "DataCollator: entry 'position_ids' must count up by one within each sequence and not "
            "from one to the next, since a model tells them apart by that. Leave the entry out."
        )


def _starts(lengths: Array) -> Array:
    flags = np.zeros(lengths.sum(), bool)
    flags[(lengths.cumsum() - lengths)[lengths > 0]] = True
    return flags


def other_rows(batch: TensorDict, keys: list[Any]) -> TensorDict:
    """The entries other than `keys`, with a row for each part if the batch is of packs."""
    return TensorDict(unpack(batch) if "seq_lengths" in batch else batch).exclude(*keys)
