"""What a value becomes. Mappings and containers are the node's business."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Size, Tensor
from torch.overrides import has_torch_function

from tdinterop._entries.base import Entry, Nested, unnest
from tdinterop._entries.dense import kind
from tdinterop._entries.layout import make_layout
from tdinterop._entries.objects import NonTensorStack, to_objects
from tdinterop._entries.ragged import RaggedTensor
from tdinterop._errors import BatchError, EntryTypeError
from tdinterop._foreign import is_foreign_container
from tdinterop._plans.indexing import int_tensor

_NUMBERS = (int, float, complex, np.number, np.bool_)
_ARRAY_PROTOCOLS = (
    "__array__",
    "__array_interface__",
    "__arrow_c_array__",
    "__arrow_c_stream__",
    "__dataframe__",
    "__dlpack__",
    "toarray",
)
_ADAPTERS = {
    "pandas": "pandas",
    "xarray": "xarray",
    "dask": "xarray",
    "pyarrow": "arrow",
    "polars": "arrow",
    "duckdb": "arrow",
    "datasets": "datasets",
    "jax": "jax",
    "jaxlib": "jax",
}


def to_entry(value: Any, batch: Size) -> Any:
    """Convert a value and check it against the batch size."""
    return kind(_convert(value, batch))._fit(batch)


def is_mapping(value: Any) -> bool:
    """Whether a value becomes a nested container. An xarray Dataset is a mapping, but does not."""
    cls = type(value)
    if cls is dict or cls is list:
        return cls is dict
    return not is_array_like(value) if isinstance(value, Mapping) else is_foreign_container(cls)


def is_array_like(value: Any) -> bool:
    """Whether a value has rows of its own, so that keeping it as one object would misalign them."""
    cls = type(value)
    if isinstance(value, (str, bytes, Nested)):
        return False
    if any(hasattr(cls, name) for name in _ARRAY_PROTOCOLS):
        return True
    return hasattr(cls, "shape") and _library(value) in _ADAPTERS


def _convert(value: Any, batch: Size) -> Any:
    if isinstance(value, list):
        return _from_list(value, batch)
    if isinstance(value, Tensor):
        return _from_nested(value) if value.is_nested else value
    if isinstance(value, Entry):
        return value
    if isinstance(value, tuple) and batch and _looks_like_rows(value, batch):
        raise BatchError(
            "got a tuple, which would be one object for the whole batch and not follow the rows. "
            "Pass a list for one item a row, or wrap it in NonTensorData."
        )
    if _is_number(value):
        if batch:
            raise BatchError(
                f"expected one value a row for the batch size {list(batch)}, got the number "
                f"{value!r}. Use torch.full(), or keep it for the whole batch in NonTensorData."
            )
        return _from_numbers(value)
    if is_array_like(value):
        array = _from_array(value)
        return array if isinstance(array, (Tensor, Entry)) else to_objects(array, batch)
    return to_objects(value, batch)


def _looks_like_rows(value: tuple[Any, ...], batch: Size) -> bool:
    """As from `zip(*samples)`, `unbind` or torch's default collate function."""
    if any(isinstance(v, (Tensor, Nested)) or is_foreign_container(type(v)) for v in value):
        return True
    return len(value) == batch[0] > 0 and all(isinstance(item, str) for item in value)


def _is_number(value: Any) -> bool:
    return isinstance(value, _NUMBERS) and not isinstance(value, np.timedelta64)


def _from_nested(tensor: Tensor) -> RaggedTensor:
    return RaggedTensor.from_list(tensor.unbind())


def _from_array(value: Any) -> Any:
    if isinstance(value, (np.ndarray, np.generic)) and not isinstance(value, np.ma.MaskedArray):
        return _from_numpy(np.asarray(value))
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        try:
            # The owner takes its array to be immutable.
            return torch.from_dlpack(value).clone()  # type: ignore[attr-defined]
        except (TypeError, ValueError, RuntimeError, BufferError) as error:
            raise _refusal(value) from error
    raise _refusal(value)


def _from_numpy(array: np.ndarray[Any, Any]) -> Any:
    if array.dtype.kind in "USOT":
        if not array.ndim:
            return array.item()
        return NonTensorStack._of(array.reshape(-1).tolist(), Size(array.shape))
    if array.dtype.kind not in "biufc":
        raise _refusal(array)
    flags, size = array.flags, array.itemsize
    odd_strides = any(stride < 0 or stride % size for stride in array.strides)
    if odd_strides or not (flags.writeable and flags.aligned and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    try:
        return torch.from_numpy(array)
    except TypeError as error:
        raise _refusal(array) from error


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
    if batch and all(isinstance(item, Tensor) or _is_numeric_array(item) for item in items):
        rows = [item if isinstance(item, Tensor) else _from_array(item) for item in items]
        if all(row.ndim == 0 for row in rows):
            return torch.stack(rows).view(batch)
        return RaggedTensor._from_rows(rows, batch)
    return to_objects(value, batch)


def _from_int_rows(rows: Sequence[list[Any]]) -> Any:
    """Lists of token ids as a tensor, or ragged if they are uneven; None for any other lists."""
    values = int_tensor(rows)
    if values is None:
        return None
    lengths = list(map(len, rows))
    if lengths.count(lengths[0]) == len(rows):
        return values.view(len(rows), lengths[0])
    sizes = torch.from_numpy(np.array(lengths, dtype=np.int64)[:, None])
    return RaggedTensor._of(values, make_layout(sizes), (None,))


def stack_values(values: Sequence[Any]) -> Any:
    """What stacking samples with these values gives, for the usual ones; else None."""
    cls = type(values[0])
    if cls is Tensor and not has_torch_function(values):
        with contextlib.suppress(RuntimeError, TypeError):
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
        return torch.tensor(values)
    if issubclass(cls, (np.number, np.bool_)) and _is_number(values[0]):
        return _from_numpy(np.array(values))
    is_even = cls is np.ndarray and len({(array.dtype, array.shape) for array in values}) == 1
    return _from_numpy(np.array(values)) if is_even and _is_numeric_array(values[0]) else None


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
        return _from_numpy(np.array(value))  # type: ignore[no-any-return]
    try:
        return torch.tensor(value)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise EntryTypeError(
            f"the numbers do not fit in a tensor ({error}). "
            "Keep them as objects in NonTensorStack or NonTensorData."
        ) from error


def _library(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0].lstrip("_")


def _refusal(value: Any) -> EntryTypeError:
    adapter, what = _ADAPTERS.get(_library(value)), f"a {_library(value)} {type(value).__name__}"
    if isinstance(value, np.ndarray):
        adapter, what = "pandas", f"{what} of dtype {value.dtype}"
    way = f"the {adapter} adapter (tdinterop.adapters.{adapter}), or " if adapter else ""
    return EntryTypeError(
        f"{what} cannot be stored without loss. Convert it with {way}np.asarray() to plain "
        "numbers or strings. To keep it as one object for the whole batch, use NonTensorData."
    )
