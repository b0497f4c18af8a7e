"""A variable's values as numbers or objects that a container can hold, and back."""

from __future__ import annotations

import datetime as dt
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from tdinterop import Spec
from tdinterop.adapters.xarray._metadata import metadata_of
from tdinterop.adapters.xarray._storage import DTYPE

Mask = NDArray[np.bool_] | None  # None if nothing is null.
_MICROSECOND = dt.timedelta(microseconds=1)
_MASKED = (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)


class Encoded(NamedTuple):
    """An array, the spec's fields and the metadata that explain it, and where it is not null."""

    array: NDArray[Any]
    fields: dict[str, Any]
    metadata: dict[str, Any]
    valid: Mask = None
    exact_dtype: str | None = None  # If it has a width or byte order that the spec's has not.


def encode(variable: xr.Variable) -> Encoded:
    """Read a variable. The array may be the variable's own."""
    values = variable.data
    values = values if isinstance(values, np.ndarray) else variable.compute().data
    if isinstance(values, pd.api.extensions.ExtensionArray):
        return _from_extension(values)
    if not isinstance(values, (np.ndarray, np.generic)) or np.ma.isMaskedArray(values):
        raise TypeError(
            f"expected a NumPy, pandas or dask array, got {type(values).__name__}, which says "
            "more than its numbers do. Convert it first, as with as_numpy()."
        )
    values = np.asarray(values)
    dtype = values.dtype
    name = dtype.kind if dtype.kind in "SUT" else dtype.newbyteorder("=").str
    fields: dict[str, Any] = {"dtype": name}
    if dtype.kind in "mM":
        logical = "datetime" if dtype.kind == "M" else "duration"
        fields |= {"logical": logical, "unit": np.datetime_data(dtype)[0]}
        values = values.astype(dtype.newbyteorder("="), copy=False).view("int64")
    elif dtype.kind == "O" and any(map(_is_cftime, values.flat)):
        return _from_cftime(values)
    elif dtype.kind == "V" or dtype.char in "gG":
        raise TypeError(f"torch has no dtype for {dtype}. Convert it with astype(), or drop it.")
    is_special = dtype.kind in "SU" or not dtype.isnative
    return Encoded(values, fields, {}, None, dtype.str if is_special else None)


def _is_cftime(value: Any) -> bool:
    return hasattr(value, "has_year_zero") and bool(value.calendar)


def _epoch(calendar: str, year_zero: bool | None) -> Any:
    """By way of xarray, which imports cftime only when it has to."""
    epoch: Any = xr.date_range("1970-01-01", periods=1, calendar=calendar, use_cftime=True)[0]
    return epoch if year_zero is None else epoch.replace(has_year_zero=year_zero)


def _from_cftime(values: Any) -> Encoded:
    valid = np.asarray(pd.notna(values))
    dates = values[valid]
    kinds = {(d.calendar, d.has_year_zero) if _is_cftime(d) else type(d).__name__ for d in dates}
    if len(kinds) > 1:
        raise TypeError(f"expected dates of one calendar, got {kinds}. Convert them to one.")
    calendar, year_zero = dates[0].calendar, dates[0].has_year_zero
    fields: dict[str, Any] = {"logical": "datetime", "unit": "us", "calendar": calendar}
    epoch, counts = _epoch(calendar, year_zero), np.full(values.shape, Spec(**fields).null)
    counts[valid] = [(date - epoch) // _MICROSECOND for date in dates]
    return Encoded(counts, fields | {"dtype": "|O"}, {"year_zero": year_zero})


def _from_extension(values: Any) -> Encoded:
    dtype = values.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        labels = dtype.categories
        fields = {"logical": "categorical", "labels": labels.tolist(), "ordered": dtype.ordered}
        return Encoded(values.codes.astype("int64"), fields, {"categories": str(labels.dtype)})
    if isinstance(dtype, pd.DatetimeTZDtype):
        fields = {"logical": "datetime", "unit": dtype.unit, "zone": str(dtype.tz)}
        return Encoded(values.asi8, fields, {})
    fields, metadata = {"dtype": str(dtype)}, {"extension": True}
    if isinstance(values, _MASKED):
        numbers = values.to_numpy(dtype.numpy_dtype, na_value=0)
        return Encoded(numbers, fields, metadata, ~values.isna())
    return Encoded(values.to_numpy(object, na_value=None), fields, metadata)


def decode(array: NDArray[Any], valid: Mask, spec: Spec) -> Any:
    """What `xr.Variable` takes, from a new array."""
    metadata = metadata_of(spec)
    if valid is not None:
        array[~valid] = {"O": None, "f": np.nan, "c": np.nan}.get(array.dtype.kind, spec.null or 0)
    # xarray's own row of zoned times is in UTC.
    is_zoned = spec.zone is not None and array.ndim > 0
    if spec.logical in ("datetime", "duration") and not (spec.calendar or is_zoned):
        array = array.view(f"{'M8' if spec.logical == 'datetime' else 'm8'}[{spec.unit}]")
    elif spec.logical not in (None, "prng_key"):
        return _shaped(_from_logical(array.reshape(-1), valid, spec), array.shape)
    elif array.dtype.kind == "O" and metadata.get("extension"):
        return _shaped(pd.Index(array.reshape(-1), dtype=spec.dtype), array.shape)
    elif metadata.get("extension") or (valid is not None and array.dtype.kind in "biu"):
        return _masked(array, valid)
    dtype = spec.source.get("storage", {}).get(DTYPE, spec.dtype)
    return _as_source(array, np.dtype(dtype)) if metadata and dtype else array


def _from_logical(flat: NDArray[Any], valid: Mask, spec: Spec) -> Any:
    metadata = metadata_of(spec)
    if spec.logical == "categorical":
        labels = pd.Index(spec.labels, dtype=metadata.get("categories"), tupleize_cols=False)
        return pd.Categorical.from_codes(flat, labels, spec.ordered)
    if spec.logical == "period":
        return pd.arrays.PeriodArray(flat, dtype=pd.PeriodDtype(str(spec.unit)))
    if spec.zone:
        return pd.DatetimeIndex(flat.view(f"M8[{spec.unit}]"), tz="UTC").tz_convert(spec.zone)
    shown = np.ones(len(flat), bool) if valid is None else valid.reshape(-1)
    out = np.full(len(flat), np.nan, object)
    if spec.calendar:
        epoch = _epoch(spec.calendar, metadata.get("year_zero"))
        out[shown] = [
            epoch + d for d in flat[shown].view(f"m8[{spec.unit}]").astype("m8[us]").tolist()
        ]
    else:
        out[shown] = spec.decode(flat[shown])
    return out


def _shaped(flat: Any, shape: tuple[int, ...]) -> Any:
    """pandas' own types have one dim. Any other shape holds their values as objects."""
    return flat if len(shape) == 1 else np.asarray(flat.astype(object)).reshape(shape)


def _masked(array: NDArray[Any], valid: Mask) -> Any:
    if array.ndim == 1 and array.dtype.kind in "biuf" and array.dtype != "float16":
        cls: Any = _MASKED[{"f": 1, "b": 2}.get(array.dtype.kind, 0)]
        return cls(array, np.zeros(len(array), bool) if valid is None else ~valid)
    if valid is None or array.dtype.kind in "fc":
        return array
    if not array.ndim:
        return np.array(np.nan)
    raise ValueError(
        f"has nulls, for which xarray has no place in {array.dtype} with {array.ndim} dims. "
        "Cast it to a float, where they are NaN, or exclude() it."
    )


def _as_source(array: NDArray[Any], dtype: Any) -> Any:
    """The source's byte order or string type, unless a cast or a write has changed the values."""
    if array.dtype.kind != "O":
        return array.astype(dtype, copy=False) if dtype.newbyteorder("=") == array.dtype else array
    cls = {"U": str, "T": str, "S": bytes}.get(dtype.kind)
    if cls is None or not all(isinstance(item, cls) for item in array.flat):
        return array
    fitted = array.astype(dtype.kind)
    return fitted if fitted.itemsize > dtype.itemsize else fitted.astype(dtype)
