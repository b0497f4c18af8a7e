"""Other libraries' arrays as tensors or columns."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Size

from tdinterop._entries.base import Entry, Nested
from tdinterop._entries.codec import NANOSECONDS
from tdinterop._entries.described import Described
from tdinterop._entries.objects import NonTensorStack
from tdinterop._entries.spec import Spec
from tdinterop._errors import EntryTypeError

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


def is_array_like(value: Any) -> bool:
    """Whether a value has rows of its own, so that keeping it as one object would misalign them."""
    cls = type(value)
    if isinstance(value, (str, bytes, Nested, Entry)):
        return False
    if any(hasattr(cls, name) for name in _ARRAY_PROTOCOLS):
        return _library(value) != "tdinterop"  # A Column has one only to refuse.
    return hasattr(cls, "shape") and _library(value) in _ADAPTERS


def from_array(value: Any) -> Any:
    """A tensor or a column for any library's array; for one object with no dims, that object."""
    if isinstance(value, (np.ndarray, np.generic)) and not isinstance(value, np.ma.MaskedArray):
        return from_numpy(np.asarray(value))
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        try:
            # The owner takes its array to be immutable.
            return torch.from_dlpack(value).clone()  # type: ignore[attr-defined]
        except (TypeError, ValueError, RuntimeError, BufferError) as error:
            raise refusal(value) from error
    raise refusal(value)


def from_numpy(array: np.ndarray[Any, Any]) -> Any:
    """`from_array` for NumPy, which shares the memory if torch can write to it as it lies."""
    if array.dtype.kind in "USOT":
        if not array.ndim:
            return array.item()
        return NonTensorStack._of(array.reshape(-1).tolist(), Size(array.shape))
    if array.dtype.kind in "mM":
        return _from_times(array)
    if array.dtype.kind not in "biufc":
        raise refusal(array)
    flags, size = array.flags, array.itemsize
    odd_strides = any(stride < 0 or stride % size for stride in array.strides)
    if odd_strides or not (flags.writeable and flags.aligned and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    try:
        return torch.from_numpy(array)
    except TypeError as error:
        raise refusal(array) from error


def _from_times(array: np.ndarray[Any, Any]) -> Described:
    unit, is_date = np.datetime_data(array.dtype)[0], array.dtype.kind == "M"
    coarse = {"generic": "D", "W": "D", "h": "s", "m": "s"} | (
        dict.fromkeys("YM", "D") if is_date else {}
    )
    unit = coarse.get(unit, unit)
    if unit not in NANOSECONDS:
        raise refusal(array)
    counts = array.astype(f"{array.dtype.kind}8[{unit}]").view(np.int64)
    return Described(
        torch.from_numpy(counts), Spec("datetime" if is_date else "duration", unit=unit)
    )


def _library(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0].lstrip("_")


def refusal(value: Any) -> EntryTypeError:
    """The error for an array that needs an adapter."""
    adapter, what = _ADAPTERS.get(_library(value)), f"a {_library(value)} {type(value).__name__}"
    if isinstance(value, np.ndarray):
        adapter, what = "pandas", f"{what} of dtype {value.dtype}"
    way = f"the {adapter} adapter (tdinterop.adapters.{adapter}), or " if adapter else ""
    plain = "toarray()" if hasattr(value, "toarray") else "np.asarray()"
    return EntryTypeError(
        f"{what} cannot be stored without loss. Convert it with {way}{plain} to plain "
        "numbers or strings. To keep it as one object for the whole batch, use NonTensorData."
    )
