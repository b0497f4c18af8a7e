"""Reading single samples, before they are stacked."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdinterop._collection import TensorCollection
from tdinterop._entries.casts import from_python, is_numbers
from tdinterop._entries.convert import is_mapping, to_entry
from tdinterop._entries.lists import is_none, with_null_items
from tdinterop._entries.objects import to_objects
from tdinterop._errors import (
    add_key_path,
)
from tdinterop._join import Missing, lazy_stack
from tdinterop._keys import Path
from tdinterop._plans.dims import NO_BATCH
from tdinterop._tensordict import TensorDict
from tdinterop._tree.insert import put
from tdinterop._tree.node import Node, shallow_copy


def to_container(sample: Any) -> TensorCollection:
    """A dict as a container with no batch dims."""
    return sample if isinstance(sample, TensorCollection) else TensorDict(sample)


def from_columns(columns: dict[str, Any], missing: Missing) -> TensorCollection:
    """Ray Data's batch: an array for each key, of objects where the rows are uneven or null."""
    batch = TensorDict(batch_size=[len(next(iter(columns.values())))])
    for key, column in columns.items():
        is_objects = isinstance(column, np.ndarray) and column.dtype == object
        if is_objects and any(isinstance(row, (np.ndarray, dict)) for row in column):
            batch.update(lazy_stack([TensorDict({key: row}) for row in column], missing=missing))
        else:
            batch[key] = column
    return batch


def as_nested_lists(samples: Sequence[Any], path: Path) -> Sequence[Any]:
    """Where some samples have uneven nested lists, the even ones must not become tensors."""

    def value_in(sample: Any) -> Any:
        for key in path:
            sample = sample.get(key) if is_mapping(sample) else None
        return sample

    first = value_in(samples[0])
    if isinstance(first, Tensor):
        may_nest = first.ndim > 1 or not first.numel()
    else:
        may_nest = isinstance(first, list) and (not first or isinstance(first[0], list))
    if not may_nest:
        return samples
    values = list(map(value_in, samples))
    if all(not isinstance(v, list) or isinstance(to_entry(v, NO_BATCH), Tensor) for v in values):
        return samples
    copies = [shallow_copy(to_container(sample)) for sample in samples]
    for sample, copy, value in zip(samples, copies, values, strict=True):
        # A container's list is an object already, and may have a spec.
        if isinstance(value, Tensor) or (isinstance(value, list) and not isinstance(sample, Node)):
            put(
                copy,
                path,
                to_objects(value.tolist() if isinstance(value, Tensor) else value, NO_BATCH),
            )
    return copies


def with_dtype(sample: Any, path: Path, dtype: torch.dtype, nulls: bool) -> Any:
    """A dict in which the Python numbers under a key are a tensor already.

    With `nulls`, None among them is a null, and so is NaN if the dtype lacks it.
    """
    if isinstance(sample, Node) or not is_mapping(sample) or path[0] not in sample:
        return sample
    value = sample[path[0]]
    try:
        if path[1:]:
            value = with_dtype(value, path[1:], dtype, nulls)
        elif nulls and not is_none(value) and (masked := with_null_items(value, dtype)):
            value = masked
        elif is_numbers(value if isinstance(value, list) else [value]):
            with contextlib.suppress(
                ValueError
            ):  # Uneven lists are converted when they are padded.
                value = from_python(value, dtype)
    except Exception as error:
        add_key_path(error, path[0])
        raise
    return {**sample, path[0]: value}
