"""The container of `described`, with nothing under its null rows, as in any table."""

import described
import torch

from tdinterop import Column, RaggedTensor


def make(ids):
    td = described.make(ids)
    tokens, text = td.column("tokens"), td.column("text")
    shown = tokens.valid_rows.flatten().tolist()
    parts = zip(
        tokens.rows(), tokens.valid_items.split(tokens.sizes.flatten().tolist()), strict=True
    )
    kept = [
        (row, mask) if keep else (row[:0], mask[:0])
        for keep, (row, mask) in zip(shown, parts, strict=True)
    ]
    values, valid = (RaggedTensor.from_list(list(each)) for each in zip(*kept, strict=True))
    td["tokens"] = Column(values, valid_rows=torch.tensor(shown), valid_items=valid)
    td["text"] = Column(objects=text.tolist(), valid_rows=text.valid_rows)
    return td
