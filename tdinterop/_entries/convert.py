"""What a value becomes. Mappings and containers are the node's business."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, MappingView, Sequence
from typing import Any

import numpy as np
import torch
from torch import Size, Tensor
from torch.overrides import has_torch_function

from tdinterop._disguises.tensordict import is_foreign_container
from tdinterop._entries.arrays import from_array, from_numpy, is_array_like, refusal
from tdinterop._entries.base import Entry, Leaf, Nested, unnest
from tdinterop._entries.casts import exactly, new_numbers
from tdinterop._entries.column import Column
from tdinterop._entries.dense import has_one_dtype, kind
from tdinterop._entries.described import Described
from tdinterop._entries.layout import make_layout
from tdinterop._entries.objects import NonTensorStack, to_objects
from tdinterop._entries.ragged import RaggedTensor
from tdinterop._entries.subclasses import as_plain, keep_subclass, subclass_of, with_subclass
from tdinterop._entries.uniting import common_dtype
from tdinterop._errors import BatchError, EntryTypeError, Error
from tdinterop._plans.indexing import int_tensor

_NUMBERS = (int, float, complex, np.number, np.bool_)


def to_entry(value: object, batch: Size) -> Leaf:
    """Convert a value and check it against the batch size."""
    return kind(_convert(value, batch))._fit(batch)


def is_mapping(value: Any) -> bool:
    """Whether a value becomes a nested container. An xarray Dataset is a mapping, but does not."""
    cls = type(value)
    if cls is dict or cls is list:
        return cls is dict
    return not is_array_like(value) if isinstance(value, Mapping) else is_foreign_container(cls)


def _convert(value: Any, batch: Size) -> Any:
    if isinstance(value, list):
        return _from_list(value, batch)
    if isinstance(value, Tensor):
        return _from_nested(value) if value.is_nested else value
    if isinstance(value, Entry):
        return value
    if isinstance(value, Column):
        return value._stored()
    check_no_rows(value, batch)
    if _is_number(value):
        if batch:
            raise BatchError(
                f"expected one value a row for the batch size {list(batch)}, got the number "
                f"{value!r}. Use torch.full(), or keep it for the whole batch in NonTensorData."
            )
        return _from_numbers(value)
    if is_array_like(value):
        array = from_array(value)
        if not isinstance(array, (Tensor, Entry)):  # The one object in an array with no dims.
            if is_array_like(array) and not isinstance(array, (np.ndarray, np.generic)):
                raise refusal(array)
            check_no_rows(array, batch)
        return to_objects(array, batch)
    return to_objects(value, batch)


def check_no_rows(value: object, batch: Size) -> None:
    """Refuse to keep a value as one object for the whole batch, if it seems to have its rows."""
    if batch and _count_graphs(value) == batch[0]:
        raise BatchError(
            f"got a {type(value).__name__} of {batch[0]} graphs, which would not follow the rows. "
            "Pass a list with one graph a row, such as to_data_list() gives, and batch them in "
            "the step. To keep it whole, wrap it in NonTensorData."
        )
    if batch and not isinstance(value, (str, bytes, Entry)) and _looks_like_rows(value, batch[0]):
        raise BatchError(
            f"got a {type(value).__name__}, which would be one object for the whole batch and not "
            "follow the rows. Pass a list for one item a row, or a dict for parts that have rows, "
            "or wrap it in NonTensorData."
        )


def _count_graphs(value: Any) -> object:
    """How many graphs a batch of PyTorch Geometric or DGL has; None for any other value."""
    if hasattr(type(value), "num_graphs"):
        return value.num_graphs
    return value.batch_size if hasattr(type(value), "batch_num_nodes") else None


def _looks_like_rows(value: object, rows: int) -> bool:
    if isinstance(value, tuple):
        # As from `zip(*samples)`, `unbind` or torch's default collate function.
        if any(isinstance(v, (Tensor, Nested)) or is_foreign_container(type(v)) for v in value):
            return True
        is_column = all(isinstance(v, (str, bytes, Mapping)) or _is_array(v) for v in value)
        return (is_column and len(value) == rows > 0) or _holds_rows(value, rows, 0)
    if isinstance(value, (Sequence, MappingView)) and not isinstance(
        value, (bytearray, memoryview)
    ):
        return len(value) == rows > 0
    is_stream = isinstance(value, Iterator) and not hasattr(value, "read")
    return is_stream or (dataclasses.is_dataclass(value) and _holds_rows(value, rows, 0))


def _holds_rows(value: object, rows: int, depth: int) -> bool:
    """Whether tuples, dicts or dataclasses hold an array that has that many rows."""
    if isinstance(value, Nested) or _is_array(value):
        return tuple(getattr(value, "shape", ()))[:1] == (rows,)
    if isinstance(value, (tuple, dict)):
        parts = list(value.values() if isinstance(value, dict) else value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    else:
        return False
    return depth < 8 and any(_holds_rows(part, rows, depth + 1) for part in parts)


def _is_array(value: object) -> bool:
    return is_array_like(value) and not isinstance(value, np.generic)


def as_rows(leaf: Leaf, batch: Size) -> list[Any] | None:
    """A list that was kept as one object, if it is to be read again under more batch dims."""
    if not batch or not isinstance(leaf, NonTensorStack) or leaf.batch_size:
        return None
    value = leaf.tolist()
    if isinstance(value, list):
        return value
    check_no_rows(value, batch)
    return None


def _is_number(value: Any) -> bool:
    return isinstance(value, _NUMBERS) and not isinstance(value, np.timedelta64)


def _from_nested(tensor: Tensor) -> RaggedTensor:
    ragged = RaggedTensor.from_list(tensor.unbind())
    if tensor.layout is torch.jagged:  # The size of its ragged dim is a symbol.
        dims = [isinstance(size, torch.SymInt) for size in tensor.shape[1:]]
        ragged._arena.ragged_dim = dims.index(True)
    return ragged


def _from_list(value: list[Any], batch: Size) -> Any:
    items = unnest(value, batch) if batch else value
    if batch and (not items or isinstance(items[0], str)):
        return NonTensorStack._of(items, batch)
    types = set(map(type, items))
    if types == {list} and len(batch) == 1 and (ids := _from_int_rows(items)) is not None:
        return ids
    if any(issubclass(cls, Nested) or is_foreign_container(cls) for cls in types):
        raise EntryTypeError("got a list of containers. Join them with stack() or lazy_stack().")
    if _holds_only_numbers(items):
        if _is_even(items):
            return _from_numbers(value)
        if batch and all(isinstance(item, list) and _is_even(item) for item in items):
            return RaggedTensor._from_rows([_from_numbers(item) for item in items], batch)
    present = [item for item in items if item is not None] if batch else []
    if present and all(isinstance(item, Tensor) or _is_numeric_array(item) for item in present):
        return _from_tensors(
            [
                item if item is None or isinstance(item, Tensor) else from_array(item)
                for item in items
            ],
            batch,
        )
    return to_objects(value, batch)


def _from_tensors(rows: list[Tensor | None], batch: Size) -> Leaf:
    """A tensor for each row, or None for a null one."""
    model = next(row for row in rows if row is not None)
    blank = as_plain(model).new_zeros((0, *model.shape[1:]) if model.ndim else ())
    filled = [with_subclass(blank, subclass_of(model)) if row is None else row for row in rows]
    is_dense = all(row.ndim == 0 for row in filled)
    if not has_one_dtype([row for row in filled if row.numel()] or filled[:1]):
        dtype = common_dtype([Described(row) for row in filled if row.numel()])
        filled = [keep_subclass(exactly(as_plain(row), dtype), row) for row in filled]
    data = torch.stack(filled).view(batch) if is_dense else RaggedTensor._from_rows(filled, batch)
    if all(row is not None for row in rows):
        return data
    valid = torch.tensor([row is not None for row in rows], device="cpu").view(batch)
    entry = Described(data, None, valid).gathered()
    return entry.blanked() if is_dense else entry


def _from_int_rows(rows: Sequence[list[Any]]) -> Any:
    """Lists of token ids as a tensor, or ragged if they are uneven; None for any other lists."""
    values = int_tensor(rows)
    if values is None:
        return None
    lengths = list(map(len, rows))
    if lengths.count(lengths[0]) == len(rows):
        return values.view(len(rows), lengths[0])
    sizes = torch.from_numpy(np.array(lengths, dtype=np.int64)[:, None])
    return RaggedTensor._of(values, make_layout(sizes))


def stack_values(values: Sequence[Any]) -> Any:
    """What stacking samples with these values gives, for the usual ones; else None."""
    cls = type(values[0])
    if cls is Tensor and not has_torch_function(values):
        with contextlib.suppress(RuntimeError, TypeError, AttributeError):
            if not has_one_dtype(values):
                return None
            stacked = torch.stack(values)  # type: ignore[arg-type]
            return None if stacked.is_nested else stacked
    if set(map(type, values)) != {cls}:
        return None
    if cls is str:
        return NonTensorStack._of(list(values), Size([len(values)]))
    if cls is list:
        return _from_int_rows(values)
    if cls is int:
        return int_tensor([list(values)])
    if cls in (float, bool):
        return new_numbers(values)
    if issubclass(cls, (np.number, np.bool_)) and _is_number(values[0]):
        return from_numpy(np.array(values))
    if cls in (np.datetime64, np.timedelta64) and len({value.dtype for value in values}) == 1:
        return from_numpy(np.array(values))
    is_even = cls is np.ndarray and len({(array.dtype, array.shape) for array in values}) == 1
    return from_numpy(np.array(values)) if is_even and _is_numeric_array(values[0]) else None


def _is_numeric_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufc"
    return hasattr(value, "__dlpack__")


def _holds_only_numbers(items: list[Any]) -> bool:
    for _ in range(64):  # Bounded, since a list may hold itself.
        types = set(map(type, items))
        if list not in types:
            return np.timedelta64 not in types and all(issubclass(t, _NUMBERS) for t in types)
        if types != {list}:
            return False
        items = [item for part in {id(part): part for part in items}.values() for item in part]
    return False


def _is_even(items: list[Any]) -> bool:
    while items and isinstance(items[0], list):
        if len(set(map(len, items))) > 1:
            return False
        items = [item for part in items for item in part]
    return True


def _from_numbers(value: Any) -> Tensor:
    if isinstance(value, np.generic):
        return from_numpy(np.array(value))  # type: ignore[no-any-return]
    try:
        return new_numbers(value)
    except Error:
        raise
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise EntryTypeError(
            f"the numbers do not fit in a tensor ({error}). "
            "Keep them as objects in NonTensorStack or NonTensorData."
        ) from error
