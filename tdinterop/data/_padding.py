"""Padding all the batches of a block in one step."""

from __future__ import annotations

from typing import Any

import numpy as np

from tdinterop._collate import Collator
from tdinterop._entries.ragged import RaggedTensor
from tdinterop._plans.shapes import plan_split
from tdinterop._tree.node import Node
from tdinterop._tree.rows import split_rows

_MOST_WASTE = 1.5  # The block's padded size, over that of its batches.


def pad_together(block: Node, sizes: list[int], collate: object) -> list[Node] | None:
    """What a Collator that only pads sequences gives for each batch; None for any other case."""
    if type(collate) is not Collator or not _only_pads(collate, block):
        return None
    if len(sizes) < 2 or not min(sizes):
        return None
    starts = np.cumsum([0, *sizes[:-1]])
    widths: dict[str, list[int]] = {}
    for (key,) in collate._pad:
        rows: Any = block._entries[key]
        longest = np.maximum.reduceat(rows.lengths.numpy(), starts)
        longest += -longest % collate._multiple_of
        if not longest.all() or longest.max() * sum(sizes) > _MOST_WASTE * (longest @ sizes):
            return None
        widths |= dict.fromkeys((key, *collate._mask.get((key,), ())), longest.tolist())
    batches = split_rows(collate(block), plan_split(block._batch_size, 0, sizes))
    for key, own in widths.items():
        for batch, width in zip(batches, own, strict=True):
            wide: Any = batch._entries[key]
            if gap := wide.shape[1] - width:
                start = gap if collate._side == "left" else 0
                batch._entries[key] = wide.narrow_copy(1, start, width)
    return batches


def _only_pads(collate: Collator, block: Node) -> bool:
    others = (collate._ragged, collate._dims, collate._dtypes, collate._max_length, collate._into)
    if any(others) or len(block._batch_size) != 1:
        return False
    entries = [block._entries.get(path[0]) if len(path) == 1 else None for path in collate._pad]
    are_new = all(
        len(path) == 1 and path[0] not in block._entries for path in collate._mask.values()
    )
    return are_new and all(
        type(rows) is RaggedTensor and rows.ndim == 2 and rows._arena.subclasses == (None,)
        for rows in entries
    )
