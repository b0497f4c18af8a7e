"""An observation as an environment gives it: NumPy arrays, numbers, and dicts of those."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tdinterop._entries.base import Entry
from tdinterop._entries.casts import is_numbers
from tdinterop._entries.convert import is_mapping, to_entry
from tdinterop._entries.flattening import shape_of
from tdinterop._entries.labels import to_stored
from tdinterop._errors import add_key_path
from tdinterop._keys import Path
from tdinterop._plans.dims import NO_BATCH
from tdinterop._tensordict import TensorDict
from tdinterop._tree.node import Node, adopt
from tdinterop.record._layout import Layout, Value

Observation: TypeAlias = Value | Mapping[Any, Any] | np.ndarray | np.generic | complex
_BARE = (np.ndarray, np.generic, int, float, complex)


def to_value(obs: Any, rank: int, layout: Layout, dtypes: Mapping[Path, torch.dtype]) -> Any:
    """A tensor, or a container with `rank` batch dims. Anything else is left to be refused.

    `layout` and `dtypes` are the record's, which say what labels and Python's floats become.
    """
    obs = adopt(obs)
    if not (is_mapping(obs) or isinstance(obs, _BARE)):
        return obs
    value = _convert(obs, rank, layout, dtypes)
    return value if isinstance(value, (Tensor, Node)) else obs


def _convert(obs: Any, rank: int, layout: Layout, dtypes: Mapping[Path, torch.dtype]) -> Any:
    if isinstance(obs, (Tensor, Node)):
        return obs
    if not is_mapping(obs):
        return _to_leaf(obs, layout, dtypes.get(layout.path))
    entries = {}
    for key, value in obs.items():
        part = (layout.entries or {}).get(key) or Layout((*layout.path, str(key)))
        try:
            entries[key] = _convert(value, rank, part, dtypes)
        except Exception as error:
            add_key_path(error, str(key))
            raise
    shapes = [e._batch_size if isinstance(e, Node) else _shape(e) for e in entries.values()]
    first = next((shape for shape in shapes if shape is not None), None)
    if first is None and layout.path:
        return entries
    return TensorDict(entries, batch_size=(first or NO_BATCH)[: rank + len(layout.shape)])


def _shape(entry: object) -> torch.Size | None:
    return shape_of(entry) if isinstance(entry, (Tensor, Entry)) else None


def _to_leaf(value: Any, layout: Layout, dtype: torch.dtype | None) -> Any:
    if layout.spec is not None and layout.spec.logical is not None:
        is_text = isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "UO"
        value = to_stored(layout.spec, value.tolist() if is_text else value)
    is_python = type(value) in (int, float) or (type(value) is list and is_numbers(value))
    if is_python and dtype is torch.float64:  # The default dtype would round it first.
        return torch.tensor(value, dtype=dtype, device="cpu")
    entry = to_entry(value, NO_BATCH)
    # Python's numbers have no dtype of their own, by which a write could promote the storage.
    if is_python and isinstance(entry, Tensor) and dtype is not None and dtype.is_floating_point:
        return entry if entry.is_complex() else entry.to(dtype)
    return entry
