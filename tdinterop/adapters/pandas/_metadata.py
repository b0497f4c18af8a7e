"""pandas' scalars and dtypes as plain values, which a file holds without pickle."""

from __future__ import annotations

import contextlib
import datetime as dt
import importlib
import importlib.util
import re
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from tdinterop import Spec

_TAG = "pandas scalar"


def metadata_of(spec: Spec | None) -> dict[str, Any]:
    """What the import stored under `source["pandas"]`, for the export to read."""
    return {} if spec is None else spec.source.get("pandas", {})


def with_metadata(spec: Spec | None, metadata: dict[str, Any], **changes: Any) -> Spec:
    """A spec with more under `source["pandas"]`, and with some fields changed."""
    if spec is None:
        return Spec(source={"pandas": metadata}, **changes)
    return spec.replace(source={**spec.source, "pandas": metadata_of(spec) | metadata}, **changes)


def pyarrow() -> ModuleType:
    """Imported on use: pandas does not require it, and only Arrow-backed columns need it."""
    return importlib.import_module("pyarrow")


def to_plain(value: Any) -> Any:
    """A label or attribute, with each of pandas' own scalars as a tagged tuple."""
    if type(value) in (tuple, list):
        return type(value)(map(to_plain, value))
    if type(value) is dict:
        return {to_plain(key): to_plain(item) for key, item in value.items()}
    if value is pd.NA or value is pd.NaT:
        return (_TAG, str(value))
    if isinstance(value, (pd.Timestamp, pd.Timedelta, pd.Period, pd.Interval)):
        index = pd.Index([value])
        return (_TAG, encode_dtype(index.dtype), to_labels(index)[0])
    return value


def from_plain(value: Any) -> Any:
    """The reverse of `to_plain`."""
    if type(value) is tuple and value and type(value[0]) is str and value[0] == _TAG:
        if len(value) == 2:
            return pd.NaT if value[1] == "NaT" else pd.NA
        return from_labels(value[2:], decode_dtype(value[1]))[0]
    if type(value) in (tuple, list):
        return type(value)(map(from_plain, value))
    if type(value) is dict:
        return {from_plain(key): from_plain(item) for key, item in value.items()}
    return value


def to_labels(index: Any) -> list[Any]:
    """Categories as hashable, plain values. With their dtype, they give the categories back."""
    dtype = index.dtype
    if isinstance(dtype, pd.IntervalDtype):
        return list(zip(to_labels(index.left), to_labels(index.right), strict=True))
    if isinstance(dtype, pd.PeriodDtype):
        return list(index.asi8.tolist())
    if isinstance(dtype, pd.DatetimeTZDtype):
        return list(index.tz_convert(None).to_numpy())
    if isinstance(dtype, np.dtype) and dtype.kind in "mM":
        return list(index.to_numpy())
    labels: list[Any] = index.tolist()
    return labels if isinstance(dtype, pd.StringDtype) else to_plain(labels)


def from_labels(labels: Sequence[Any], dtype: Any) -> Any:
    """The reverse of `to_labels`. With no dtype, pandas infers one."""
    if isinstance(dtype, pd.IntervalDtype):
        left, right = (from_labels([pair[i] for pair in labels], dtype.subtype) for i in (0, 1))
        return pd.IntervalIndex.from_arrays(left, right, closed=dtype.closed)
    if isinstance(dtype, pd.PeriodDtype):
        return pd.Index(pd.arrays.PeriodArray(np.array(labels, "int64"), dtype=dtype))
    if isinstance(dtype, pd.DatetimeTZDtype):
        naive = pd.DatetimeIndex(np.array(labels, f"M8[{dtype.unit}]"))
        return naive.tz_localize("UTC").tz_convert(dtype.tz)
    values = list(labels) if isinstance(dtype, pd.StringDtype) else from_plain(list(labels))
    return pd.Index(values, dtype=dtype, tupleize_cols=False)


def categories_of(spec: Spec) -> Any:
    """A categorical's labels as an index, in the dtype that they had if it holds them all."""
    if encoded := metadata_of(spec).get("categories"):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            typed = from_labels(spec.labels, decode_dtype(encoded))
            if encoded[0] not in ("string", "masked") or to_labels(typed) == list(spec.labels):
                return typed
    return from_labels(spec.labels, None)


def zone_name(zone: Any) -> str:
    """An IANA name, or a fixed offset."""
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)
    if isinstance(name, str):
        return name
    # Before dateutil 3, a zone tells only the file that it was read from.
    if found := re.fullmatch(r"tzfile\('(?:.*zoneinfo/)?(\w[\w/+-]*)'\)", repr(zone)):
        return found[1]
    offset = zone.utcoffset(None)
    if offset is None or offset % dt.timedelta(minutes=1):
        raise TypeError(f"the zone {zone!r} has no IANA name. Use tz_convert() with one.")
    return str(dt.timezone(offset)).replace("UTC+", "+").replace("UTC-", "-")


def encode_dtype(dtype: Any) -> tuple[Any, ...]:
    """A dtype as a tuple of plain values: the name of its family, then its parameters."""
    if isinstance(dtype, np.dtype):
        return ("numpy", str(dtype))
    if isinstance(dtype, pd.StringDtype):
        return ("string", dtype.storage, dtype.na_value is pd.NA)
    if isinstance(dtype, pd.DatetimeTZDtype):
        # To pandas, dateutil's zone is not the standard library's of the same name.
        is_dateutil = type(dtype.tz).__name__ == "tzfile"
        return ("zoned", dtype.unit, "dateutil/" * is_dateutil + zone_name(dtype.tz))
    if isinstance(dtype, pd.PeriodDtype):
        return ("period", dtype.name)
    if isinstance(dtype, pd.IntervalDtype):
        return ("interval", encode_dtype(dtype.subtype), dtype.closed)
    if isinstance(dtype, pd.SparseDtype):
        fill = dtype.fill_value
        fill = fill.item() if isinstance(fill, (np.number, np.bool_)) else fill
        return ("sparse", encode_dtype(dtype.subtype), to_plain(fill))
    if isinstance(dtype, pd.CategoricalDtype):
        categories = dtype.categories
        return ("category", encode_dtype(categories.dtype), to_labels(categories), dtype.ordered)
    if isinstance(dtype, pd.ArrowDtype):
        schema = pyarrow().schema([("", dtype.pyarrow_dtype)])
        return ("arrow", schema.serialize().to_pybytes())
    if dtype.construct_array_type() in MASKED.values():
        return ("masked", dtype.name)
    raise TypeError(
        f"the dtype {dtype} cannot be kept. Convert it with astype(), or leave it out with "
        "columns=."
    )


def decode_dtype(encoded: Sequence[Any]) -> Any:
    """The reverse of `encode_dtype`."""
    match encoded:
        case ("string", storage, is_nullable):
            storage = storage if importlib.util.find_spec("pyarrow") else "python"
            if is_nullable or storage == "pyarrow_numpy":
                return pd.StringDtype(storage)
            try:
                return pd.StringDtype(storage, np.nan)
            except TypeError:  # pandas 2.2 lacks it, and may load what a later version saved.
                return np.dtype(object)
        case ("zoned", unit, zone):
            return pd.DatetimeTZDtype(unit, zone)
        case ("interval", inner, closed):
            return pd.IntervalDtype(decode_dtype(inner), closed)
        case ("sparse", inner, fill):
            return pd.SparseDtype(decode_dtype(inner), from_plain(fill))
        case ("category", inner, labels, ordered):
            return pd.CategoricalDtype(from_labels(labels, decode_dtype(inner)), ordered)
        case ("arrow", data):
            pa = pyarrow()
            return pd.ArrowDtype(pa.ipc.read_schema(pa.py_buffer(data)).types[0])
    return pd.api.types.pandas_dtype(encoded[1])


# The nullable array for each kind of NumPy number.
MASKED: dict[str, Any] = {
    "b": pd.arrays.BooleanArray,
    "i": pd.arrays.IntegerArray,
    "u": pd.arrays.IntegerArray,
    "f": pd.arrays.FloatingArray,
}
