"""One entry as a column.

The data decides. A note on the source's dtype is followed only as far as the data still fits it,
since the entry may have been cast, or be a prediction that took its spec from `like`.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from tdinterop import NonTensorData, NonTensorStack, RaggedTensor, Spec, TensorDict, UnbatchedTensor
from tdinterop.adapters._tables import CALENDARS, NAT, as_numpy, flat_values, for_arrow
from tdinterop.adapters.pandas._notes import (
    MASKED,
    from_labels,
    from_plain,
    notes_of,
    pyarrow,
    to_dtype,
)


def write(td: TensorDict, key: tuple[str, ...], above: Any) -> Any:
    """An array with a value for each row. `above` is false where a container around it is null."""
    entry, spec, size = td.get(key), td.spec(key), len(td)
    notes = notes_of(spec)
    dtype = to_dtype(notes["type"]) if "type" in notes else None
    if isinstance(entry, NonTensorData):
        return _objects([entry.data] * size, above, dtype, notes)
    if isinstance(entry, UnbatchedTensor):
        whole = TensorDict(batch_size=[size])
        whole.set(key[-1], entry.data.expand(size, *entry.data.shape), spec=spec)
        return write(whole, key[-1:], above)
    own = to_numpy(td.valid(key, per="row"))
    valid = above & own if own.ndim == 1 else above
    if isinstance(entry, NonTensorStack):
        return _objects(entry.tolist() if own.ndim == 1 else td.decode(key), valid, dtype, notes)
    logical = None if spec is None or spec.logical == "prng_key" else spec.logical
    if isinstance(entry, Tensor) and entry.ndim == 1:
        if spec is None or logical is None:
            return numbers(to_numpy(entry), valid, dtype)
        if logical == "decimal":
            return _objects(td.decode(key), valid, dtype, notes)
        return _sparse(_logical(to_numpy(entry), valid, spec, dtype), dtype)
    items = td.valid(key, per="item")
    if isinstance(dtype, pd.IntervalDtype) and isinstance(entry, Tensor):
        if entry.shape[1:] == (2,):
            return _intervals(to_numpy(entry), valid & to_numpy(items).all(1), spec, dtype)
        dtype = None
    if logical or not _is_full(items, own) or (isinstance(entry, RaggedTensor) and own.ndim > 1):
        cells = td.decode(key)
    elif notes.get("cells") == "list" or isinstance(dtype, pd.ArrowDtype):
        cells = [cell.tolist() for cell in _arrays(entry)]
    else:
        cells = _arrays(entry)
    cells = _cells(cells, valid)
    if isinstance(dtype, pd.ArrowDtype) and hasattr(dtype.pyarrow_dtype, "value_field"):
        pa, kind = pyarrow(), dtype.pyarrow_dtype
        item = pa.from_numpy_dtype(to_numpy(torch.empty(0, dtype=entry.dtype, device="cpu")).dtype)
        kind = kind if kind.value_type == item else pa.list_(item)
        return pd.arrays.ArrowExtensionArray(pa.array(cells.tolist(), kind))
    return cells


def to_numpy(tensor: Tensor) -> Any:
    """A copy, which a frame may own."""
    return as_numpy(tensor).copy()


def numbers(values: Any, valid: Any, dtype: Any) -> Any:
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


def _logical(values: Any, valid: Any, spec: Spec, dtype: Any) -> Any:
    if isinstance(dtype, pd.ArrowDtype):
        return pd.arrays.ArrowExtensionArray(_arrow(values, valid, spec, dtype.pyarrow_dtype))
    values[~valid] = -1 if spec.logical == "categorical" else NAT
    if spec.logical == "categorical":
        note = notes_of(spec).get("categories")
        categories = from_labels(spec.labels, note and to_dtype(note))
        # The labels of an Arrow dictionary are in UTC, and its type has their zone.
        kind = spec.source.get("arrow", {}).get("type", "")
        if not note and (found := re.search(r"values=timestamp\[(\w+), tz=([^]]+)]", kind)):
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


def _arrow(values: Any, valid: Any, spec: Spec, kind: Any) -> Any:
    pa = pyarrow()
    counts = pa.array(values, mask=~valid)
    if spec.logical != "categorical":
        return counts.cast(pa.int32() if spec.unit == "D" else pa.int64()).view(kind)
    labels = pa.array(for_arrow(from_plain(list(spec.labels)), kind), kind.value_type)
    codes = counts.cast(kind.index_type)
    return pa.DictionaryArray.from_arrays(codes, labels, ordered=spec.ordered)


def _intervals(bounds: Any, valid: Any, spec: Spec | None, dtype: Any) -> Any:
    if spec is not None and spec.logical is not None:
        left, right = (_logical(bounds[:, i], valid, spec, dtype.subtype) for i in (0, 1))
    else:
        bounds = bounds.astype("float32") if bounds.dtype == "f2" else bounds
        left, right = (bounds if valid.all() else np.where(valid[:, None], bounds, np.nan)).T
    fits = left.dtype == dtype.subtype
    return pd.arrays.IntervalArray.from_arrays(
        left, right, closed=dtype.closed, dtype=dtype if fits else None
    )


def _is_full(items: Any, rows: Any) -> bool:
    """Whether no row that is valid itself holds a null."""
    if rows.ndim == 1 and not rows.all():
        items = items[torch.from_numpy(np.flatnonzero(rows))]
    return bool(flat_values(items).all())


def _arrays(entry: Tensor | RaggedTensor) -> list[Any]:
    if isinstance(entry, Tensor):
        return list(to_numpy(entry))
    return [to_numpy(row) for row in entry.unbind()]


def _cells(cells: Sequence[Any], valid: Any) -> Any:
    array = np.fromiter(cells, object, len(cells))
    array[~valid] = None
    return array


def _objects(cells: list[Any], valid: Any, dtype: Any, notes: dict[str, Any]) -> Any:
    array = _cells(cells, valid)
    if isinstance(dtype, pd.ArrowDtype):
        pa = pyarrow()
        try:
            kind = dtype.pyarrow_dtype
            return pd.arrays.ArrowExtensionArray(pa.array(for_arrow(array.tolist(), kind), kind))
        except (pa.ArrowInvalid, pa.ArrowTypeError):
            return array  # Objects of another type were written into it.
    if dtype is None or isinstance(dtype, pd.StringDtype):
        found = pd.api.types.infer_dtype(array, skipna=True)
        if found == "string" or (dtype is not None and pd.isna(array).all()):
            return pd.array(array, dtype=dtype or pd.Index(["a"]).dtype, copy=False)
        return array
    # An object column has several ways to spell a null, and the import kept each.
    for row in np.flatnonzero(~valid).tolist():
        null = from_plain(cells[row])
        array[row] = null if pd.isna(null) is True else None
    if notes.get("cells") == "array":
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
