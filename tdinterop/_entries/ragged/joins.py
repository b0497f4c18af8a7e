"""Joining ragged rows: one after another, or each with its partners."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from tdinterop._entries.layout import interleave, make_layout
from tdinterop._entries.ragged.items import RaggedItems
from tdinterop._entries.ragged.rows import concatenate
from tdinterop._errors import BatchError, EntryTypeError
from tdinterop._plans.dims import check_rows
from tdinterop._plans.joins import plan_cat

R = TypeVar("R", bound=RaggedItems)


def cat_ragged(like: R, given: Sequence[object], dim: int) -> R:
    """Join ragged rows, and tensors with as many dims, along a dim of the padded tensor."""
    batch, dim = like.batch_size, like._dim(dim)
    parts: list[R] = []
    for part in given:
        if not isinstance(part, (Tensor, type(like))):
            raise EntryTypeError(f"expected ragged rows or tensors, got {type(part).__name__}.")
        if part.ndim != like.ndim:
            raise BatchError(
                f"expected {like.ndim} dims in every part, got {part.ndim}. Give one item a row "
                "as x[:, None]."
            )
        parts.append(like._from_dense(part, len(batch)) if isinstance(part, Tensor) else part)
    if dim < len(batch):
        return like._joined(list(parts), plan_cat([part.batch_size for part in parts], dim))
    for part in parts:
        check_rows(part.batch_size, batch)
        check_rows(batch, part.batch_size)
    tables = np.stack([part._table() for part in parts], 1)  # Rows, parts, dims.
    inner = dim - len(batch)
    for part in parts if inner else ():
        like._check_lengths(part)
    # A part with no items has no say in the other dims.
    sizes = tables[np.arange(len(tables)), tables[..., 0].argmax(1)]
    differs = np.delete(tables != sizes[:, None], inner, 2).any(2)
    wrong = (differs & (tables[..., 0] > 0)).any(1)
    if wrong.any():
        at = int(wrong.argmax())
        raise BatchError(
            f"expected parts that differ only in dim {dim}, got {tables[at].tolist()} in "
            f"{like._row_name(at)}."
        )
    if inner and any(part._item_shape() is None for part in parts):
        columns = zip(*[part._plain_rows() for part in parts], strict=True)
        return like._with_rows([torch.cat(rows, inner) for rows in columns])
    if inner or not len(tables):
        return like._with_items(torch.cat([part._items() for part in parts], inner))
    sizes[:, 0] = tables[..., 0].sum(1)
    layout = make_layout(torch.from_numpy(sizes).view(*batch, sizes.shape[1]))
    flats = [part._values() for part in parts]
    common = concatenate([flat[:1] for flat in flats])  # Of the dtype and device of the result.
    values = interleave([flat.to(common) for flat in flats], tables.prod(2))
    return like._alike(like._of(values, layout))
