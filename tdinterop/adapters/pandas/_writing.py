"""One entry as a column.

The dtype that the import recorded is restored only if the data still fits it, since the entry may
have been cast, or be a prediction that took its spec from `like`.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdinterop import Column, Spec
from tdinterop.adapters._tables import CALENDARS, Mask, as_numpy, for_arrow, for_each_row
from tdinterop.adapters.pandas._metadata import (
    MASKED,
    categories_of,
    decode_dtype,
    from_plain,
    metadata_of,
    pyarrow,
)

_ARROW_TEXT = ("string", "large_string", "string_view")


def write(column: Column, above: Mask) -> Any:
    """An array with a value for each row. `above` is false where a container around it is null."""
    column = for_each_row(column)
    spec, shape, metadata = column.spec, column.shape, metadata_of(column.spec)
    dtype = _dtype(column, metadata)
    own = as_numpy(column.valid_rows)
    has_inner_rows = own.ndim > 1  # It is of a nested container that has more batch dims.
    valid = above if has_inner_rows else above & own
    if column.dtype is None:
        cells = column.tolist() if has_inner_rows else column.data.tolist()
        return _objects(cells, valid, dtype, metadata)
    logical = None if spec is None or spec.logical == "prng_key" else spec.logical
    if len(shape) == 1:
        if spec is None or logical is None:
            return numbers(to_numpy(column.data), valid, dtype)
        if logical == "decimal":
            return _objects(column.tolist(), valid, dtype, metadata)
        return _sparse(_logical(to_numpy(column.data), valid, spec, dtype), dtype)
    if isinstance(dtype, pd.IntervalDtype) and shape[1:] == (2,):
        valid = valid & as_numpy(column.valid_items).reshape(-1, 2).all(1)
        return _intervals(to_numpy(column.data), valid, spec, dtype)
    # An array in a cell can show neither labels, nor nulls, nor uneven inner rows.
    needs_lists = column.sizes.ndim > 2 if column.is_ragged else has_inner_rows and column.has_nulls
    if logical or needs_lists or column.has_null_items:
        cells = column.tolist()
    else:
        cells = list(map(to_numpy, column.rows()) if column.is_ragged else to_numpy(column.data))
        if metadata.get("cells") == "list" or isinstance(dtype, pd.ArrowDtype):
            cells = [cell.tolist() for cell in cells]
    cells = _cells(cells, valid)
    is_arrow = isinstance(dtype, pd.ArrowDtype)
    if is_arrow and "type" not in metadata and not logical and len(shape) == 2:
        dtype = pd.ArrowDtype(pyarrow().list_(dtype.pyarrow_dtype))
    if is_arrow and hasattr(dtype.pyarrow_dtype, "value_field"):
        pa, kind = pyarrow(), dtype.pyarrow_dtype
        item = pa.from_numpy_dtype(to_numpy(torch.empty(0, dtype=column.dtype, device="cpu")).dtype)
        kind = kind if kind.value_type == item else pa.list_(item)
        return pd.arrays.ArrowExtensionArray(pa.array(cells.tolist(), kind))
    return cells


def _dtype(column: Column, metadata: dict[str, Any]) -> Any:
    """The dtype that it was imported from, or else one of the family that it should go back to."""
    if "type" in metadata:
        return decode_dtype(metadata["type"])
    backend, is_objects = metadata.get("backend"), column.dtype is None
    if backend == "numpy_nullable":
        return pd.StringDtype() if is_objects else pd.Float64Dtype()
    if backend == "pyarrow":
        return pd.ArrowDtype(pyarrow().null())  # Any type: the data decides which.
    # With no objects to go by, Arrow's type tells text, and text is the likeliest.
    if is_objects and column.follows_rows and len(column.shape) == 1:
        kind = column.spec.source.get("arrow", {}).get("type") if column.spec else None
        if kind in _ARROW_TEXT or (kind is None and not len(column)):
            text = pd.Index(["a"]).dtype
            return text if isinstance(text, pd.StringDtype) else None
    return None


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    """A copy, which a frame may own."""
    return as_numpy(tensor).copy()


def numbers(values: NDArray[Any], valid: Mask, dtype: Any) -> Any:
    """Numbers in the family of arrays that they came from. Nulls make integers nullable."""
    kind, has_nulls = values.dtype.kind, not valid.all()
    if isinstance(dtype, pd.ArrowDtype) and kind != "c":
        array, extension = pyarrow().array(values, mask=~valid), dtype.pyarrow_dtype
        fits = array.type == getattr(extension, "storage_type", None)
        return pd.arrays.ArrowExtensionArray(extension.wrap_array(array) if fits else array)
    was_masked = hasattr(dtype, "numpy_dtype")
    if kind != "c" and (was_masked or (has_nulls and kind != "f")):
        return MASKED[kind](values.astype("float32") if values.dtype == "f2" else values, ~valid)
    if has_nulls:
        values = np.where(valid, values, np.nan)
    if isinstance(dtype, np.dtype) and dtype.newbyteorder("=") == values.dtype:
        return values.astype(dtype, copy=False)
    return _sparse(values, dtype)


def _sparse(values: Any, dtype: Any) -> Any:
    if not isinstance(dtype, pd.SparseDtype):
        return values
    values = np.asarray(values)
    try:
        dtype = pd.SparseDtype(values.dtype, dtype.fill_value)
    except ValueError:  # After a cast, to a dtype that lacks the fill value.
        dtype = None
    return pd.arrays.SparseArray(values, dtype=dtype)


def _logical(values: NDArray[np.int64], valid: Mask, spec: Spec, dtype: Any) -> Any:
    if isinstance(dtype, pd.ArrowDtype) and spec.logical != "period":
        return pd.arrays.ArrowExtensionArray(_arrow(values, valid, spec, dtype.pyarrow_dtype))
    values[~valid] = np.array(spec.null)
    if spec.logical == "categorical":
        encoded = metadata_of(spec).get("categories")
        categories = categories_of(spec)
        # The labels of an Arrow dictionary are in UTC, and its type has their zone.
        kind = spec.source.get("arrow", {}).get("type", "")
        if not encoded and (found := re.search(r"values=timestamp\[(\w+), tz=([^]]+)]", kind)):
            categories = pd.to_datetime(categories, utc=True).astype(
                pd.DatetimeTZDtype(found[1], found[2])  # type: ignore[arg-type]
            )
        return pd.Categorical.from_codes(values, categories, ordered=spec.ordered)
    if spec.logical == "period":
        return pd.arrays.PeriodArray(values, dtype=pd.PeriodDtype(spec.unit))  # type: ignore[arg-type]
    if spec.calendar not in CALENDARS:
        raise TypeError(f"pandas has no dates in the {spec.calendar} calendar. exclude() it.")
    code = "M8" if spec.logical == "datetime" else "m8"
    times = values.view(f"{code}[{spec.unit}]")
    times = times.astype(f"{code}[s]") if spec.unit == "D" else times
    if spec.zone is None:
        return times
    zone = dtype.tz if isinstance(dtype, pd.DatetimeTZDtype) else spec.zone
    return pd.DatetimeIndex(times).tz_localize("UTC").tz_convert(zone).array


def _arrow(values: NDArray[np.int64], valid: Mask, spec: Spec, kind: Any) -> Any:
    pa = pyarrow()
    counts = pa.array(values, mask=~valid)
    if spec.logical == "duration":
        return counts.view(pa.duration(spec.unit))
    if spec.logical == "datetime" and spec.unit == "D":
        return counts.cast(pa.int32()).view(pa.date32())
    if spec.logical == "datetime":
        return counts.view(pa.timestamp(spec.unit, spec.zone))
    kind = kind if pa.types.is_dictionary(kind) else None
    labels = pa.array(for_arrow(from_plain(list(spec.labels)), kind), kind and kind.value_type)
    fits = kind is not None and len(labels) <= np.iinfo(str(kind.index_type)).max + 1
    codes = counts.cast(kind.index_type if fits else pa.int32())
    return pa.DictionaryArray.from_arrays(codes, labels, ordered=spec.ordered)


def _intervals(bounds: NDArray[Any], valid: Mask, spec: Spec | None, dtype: Any) -> Any:
    if spec is not None and spec.logical is not None:
        left, right = (_logical(bounds[:, i], valid, spec, dtype.subtype) for i in (0, 1))
    else:
        bounds = bounds.astype("float32") if bounds.dtype == "f2" else bounds
        left, right = (bounds if valid.all() else np.where(valid[:, None], bounds, np.nan)).T
    fits = left.dtype == dtype.subtype
    return pd.arrays.IntervalArray.from_arrays(
        left, right, closed=dtype.closed, dtype=dtype if fits else None
    )


def _cells(cells: Sequence[Any], valid: Mask) -> NDArray[np.object_]:
    array = np.fromiter(cells, object, len(cells))
    array[~valid] = None
    return array


def _objects(cells: list[Any], valid: Mask, dtype: Any, metadata: dict[str, Any]) -> Any:
    array: Any = _cells(cells, valid)
    if isinstance(dtype, pd.ArrowDtype):
        pa = pyarrow()
        try:
            kind = dtype.pyarrow_dtype
            typed = pa.array(for_arrow(array.tolist(), kind), None if kind == pa.null() else kind)
            return pd.arrays.ArrowExtensionArray(typed)
        except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
            return array  # Objects of another type were written into it.
    if dtype is None or isinstance(dtype, pd.StringDtype):
        found = pd.api.types.infer_dtype(array, skipna=True)
        if found == "string" or (dtype is not None and pd.isna(array).all()):
            return pd.array(array, dtype=dtype or pd.Index(["a"]).dtype, copy=False)
        return array
    # A null in an object column may be None, NaN, NA or NaT, and the import kept which.
    for row in np.flatnonzero(~valid).tolist():
        null = from_plain(cells[row])
        array[row] = null if pd.isna(null) is True else None
    if metadata.get("cells") == "array":
        for row, cell in enumerate(cells):
            if isinstance(cell, list) and valid[row]:
                array[row] = np.fromiter(cell, object, len(cell))
    is_bytes = isinstance(dtype, np.dtype) and dtype.kind == "S" and valid.all()
    if is_bytes and all(type(cell) is bytes and len(cell) <= dtype.itemsize for cell in cells):
        return array.astype(dtype)
    return _sparse(array, dtype)


def attrs_of(spec: Spec | None) -> dict[Any, Any]:
    """A frame's own copy of a container's attributes."""
    return {} if spec is None else dict(copy.deepcopy(from_plain(dict(spec.attrs))))
