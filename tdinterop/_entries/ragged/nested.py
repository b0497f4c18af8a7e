"""Ragged rows as torch's jagged tensors."""

from __future__ import annotations

import weakref

import numpy as np
import torch
from torch import Tensor

from tdinterop._entries.ragged.items import Ints, RaggedItems
from tdinterop._errors import BatchError
from tdinterop._plans.devices import upload

# torch takes two jagged tensors to have the same lengths only if they have one offsets tensor.
_OFFSETS: weakref.WeakValueDictionary[object, Tensor] = weakref.WeakValueDictionary()


def offsets_of(lengths: Ints, device: torch.device) -> Tensor:
    """Where each row starts among the items, and where the last one ends."""
    return upload(
        torch.from_numpy(np.concatenate([[0], lengths.cumsum()]).astype(np.int64)), device
    )


def to_jagged(ragged: RaggedItems) -> Tensor:
    """It shares the memory if the ragged dim is the rows' first, and they lie in order."""
    if len(ragged.batch_size) != 1:
        raise BatchError(f"expected one batch dim, got {list(ragged.batch_size)}. Flatten it.")
    table, (dim, *others) = ragged._table(), ragged._ragged_dims()
    if others:
        raise BatchError("expected rows that differ in one dim only. Use padded() or unbind().")
    values = torch.cat(ragged._plain_rows(), dim) if dim and len(table) else ragged._items()
    dim = dim if len(table) else 0
    lengths = table[:, dim]
    name = lengths.tobytes(), values.device, torch.is_inference_mode_enabled()
    offsets = _OFFSETS.get(name)
    if offsets is None:
        offsets = _OFFSETS[name] = offsets_of(lengths, values.device)
    shortest, longest = (int(lengths.min()), int(lengths.max())) if len(lengths) else (0, 0)
    return torch.nested.nested_tensor_from_jagged(
        values, offsets, jagged_dim=dim + 1, min_seqlen=shortest, max_seqlen=longest
    )
