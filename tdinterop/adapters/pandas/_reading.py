"""One column as an entry.

A spec follows from the dtype alone, so that the parts of one table can be joined.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdinterop import Column, RaggedTensor, Spec
from tdinterop.adapters._tables import INT64_DIGITS, Mask, for_arrow
from tdinterop.adapters.pandas._metadata import (
    categories_of,
    encode_dtype,
    metadata_of,
    pyarrow,
    to_labels,
    to_plain,
    zone_name,
)


def read(values: pd.Series[Any] | pd.Index[Any], copy: bool) -> Column:
    """The entry for a Series or an Index."""
    dtype: Any = values.dtype
    array: Any = values.array
    if isinstance(dtype, np.dtype) and dtype.kind in "biufc":
        spec = None if dtype.isnative else _with_dtype(dtype)
        return Column(_tensor(np.asarray(array), copy), spec=spec)
    if isinstance(dtype, pd.CategoricalDtype):
        labels, ordered = to_labels(dtype.categories), bool(dtype.ordered)
        source = {"pandas": {"categories": encode_dtype(dtype.categories.dtype)}}
        spec = Spec("categorical", labels=labels, ordered=ordered, source=source)
        return Column(array.codes.astype("int64"), spec=spec)
    encoded = encode_dtype(dtype)
    match encoded[0]:
        case "numpy" | "zoned" if dtype.kind in "mM":
            zone = zone_name(dtype.tz) if encoded[0] == "zoned" else None
            spec = Spec("datetime" if dtype.kind == "M" else "duration", unit=array.unit, zone=zone)
            spec = spec if zone is None or zone == encoded[2] else _with_dtype(dtype, spec)
            return Column(_tensor(array.asi8, copy), spec=spec)
        case "period":
            unit = dtype.name.removeprefix("period[").removesuffix("]")
            return Column(_tensor(array.asi8, copy), spec=Spec("period", unit=unit))
        case "numpy":
            return _objects(np.asarray(array, dtype=object), dtype)
        case "string":
            strings, rows = array.to_numpy(object, na_value=None).tolist(), rows_of(array.isna())
            return Column(objects=strings, spec=_with_dtype(dtype), valid_rows=rows)
        case "masked":
            numbers = _tensor(array.to_numpy(dtype.numpy_dtype, na_value=dtype.type(0)), copy)
            return Column(numbers, spec=_with_dtype(dtype), valid_rows=rows_of(array.isna()))
        case "interval":
            left, right = read(array.left, False), read(array.right, False)
            spec = _with_dtype(dtype, (left.spec or Spec()).replace(dims=["bound"]))
            return Column(torch.stack([left.data, right.data], 1), spec=spec)
        case "sparse":
            dense = np.asarray(array, dtype=dtype.subtype)
            column = read(pd.Series(dense, dtype=dense.dtype), True)
            return column.replace(spec=_with_dtype(dtype, column.spec))
    return _arrow(pyarrow().chunked_array(array.__arrow_array__()).combine_chunks(), dtype)


def _with_dtype(dtype: object, spec: Spec | None = None, **metadata: str) -> Spec:
    """A spec that records a dtype which the entry's own does not give back."""
    source = {"pandas": metadata_of(spec) | metadata | {"type": encode_dtype(dtype)}}
    # Where a join finds two dtypes, it still keeps the family that both are of.
    if isinstance(dtype, pd.ArrowDtype):
        source["pandas"]["backend"] = "pyarrow"
    elif getattr(dtype, "na_value", None) is pd.NA:
        source["pandas"]["backend"] = "numpy_nullable"
    if spec is None:
        return Spec(dtype=str(dtype), source=source)
    return spec.replace(dtype=str(dtype), source=source)


def recode(values: Any, model: Spec, option: str) -> Column:
    """A column as codes for the labels of another container's entry."""
    known = categories_of(model)
    codes, found = values.array.factorize()
    # As objects, so that an interval does not take in the numbers that it spans.
    found = pd.Index(found.astype(object), dtype=object, tupleize_cols=False)
    table = known.astype(object).get_indexer(found)
    unseen = found[table < 0].tolist()
    if unseen:
        more = f" and {len(unseen) - 20} more" if len(unseen) > 20 else ""
        raise ValueError(
            f"has the labels {unseen[:20]}{more}, which {option} has not seen. Drop those "
            "rows, make them null, or add the labels to the other table's categories."
        )
    metadata = metadata_of(model)
    kept = {name: metadata[name] for name in ("categories", "type", "backend") if name in metadata}
    spec = model.replace(role="data", label=None, source={**model.source, "pandas": kept})
    spec = spec if metadata else model.replace(role="data")
    return Column(np.append(table, -1)[codes].astype("int64"), spec=spec)


def rows_of(missing: Any) -> Tensor | None:
    """A mask, if there is a null."""
    missing = np.asarray(missing)
    return torch.from_numpy(~missing) if missing.any() else None


def _tensor(array: NDArray[Any], copy: bool) -> Tensor:
    if array.dtype.type in (np.longdouble, np.clongdouble):
        raise TypeError(f"torch has no {array.dtype}. Round it with astype() first.")
    even = all(stride > 0 and not stride % array.itemsize for stride in array.strides)
    if not copy and even and array.dtype.isnative and array.flags.aligned:
        view = array.view()
        try:
            view.flags.writeable = True
            return torch.from_numpy(view)
        except ValueError:
            pass  # The memory itself is read-only, which a tensor cannot be.
    native = np.dtype(f"{array.dtype.kind}{array.itemsize}")
    return torch.from_numpy(array.astype(native, order="C"))


def _objects(array: NDArray[np.object_], dtype: object) -> Column:
    """A column of dtype object. The type of its cells decides what kind of entry it becomes."""
    missing, cells = pd.isna(array), array.tolist()
    rows = rows_of(missing)
    present = cells if rows is None else array[~missing].tolist()
    families = {_family(cls) for cls in set(map(type, present))}
    if families == {list} and (column := _lists(present, missing, dtype)) is not None:
        return column
    # So that a template made of it refuses numbers, whose leading zeros would be lost.
    spec = _with_dtype(dtype, text="only") if families == {str} else _with_dtype(dtype)
    if families == {np.ndarray}:
        forms = {(cell.dtype, cell.ndim) for cell in present}
        if forms == {(np.dtype(object), 1)}:
            # Parquet's lists of strings, which other adapters have as lists.
            cells = [cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in cells]
            spec = _with_dtype(dtype, cells="array")
        elif len(forms) == 1 and present[0].dtype.kind in "biufc" and present[0].ndim:
            return Column(_arrays(present, missing), spec=spec, valid_rows=rows)
    for row in np.flatnonzero(missing).tolist():
        cells[row] = to_plain(cells[row])
    return Column(objects=cells, spec=spec, valid_rows=rows)


def _family(cls: type) -> type:
    for family, twin in [(bool, np.bool_), (int, np.integer), (float, np.floating), (str, str)]:
        if issubclass(cls, (family, twin)):
            return family
    return cls


def _lists(present: list[list[Any]], missing: Mask, dtype: object) -> Column | None:
    """Flat lists of numbers as ragged rows; None if a tensor cannot hold them exactly."""
    items = list(itertools.chain.from_iterable(present))
    types = set(map(type, items))
    families = {_family(cls) for cls in types - {type(None)}}
    if not (families <= {int, float} or families == {bool}):
        return None
    numbers = [0 if item is None else item for item in items] if type(None) in types else items
    kind = "float64" if float in families else "bool" if bool in families else "int64"
    if families == {int, float} and any(_is_wide(item) for item in numbers):
        return None
    try:
        values = np.array(numbers, kind)
    except OverflowError:
        return None
    counts = np.zeros(len(missing), "int64")
    counts[~missing] = list(map(len, present))
    return Column(
        values,
        sizes=counts[:, None],
        spec=_with_dtype(dtype, cells="list"),
        valid_rows=rows_of(missing),
        valid_items=[item is not None for item in items] if type(None) in types else None,
    )


def _is_wide(number: object) -> bool:
    return isinstance(number, (int, np.integer)) and abs(int(number)) > 2**53


def _arrays(present: list[NDArray[Any]], missing: Mask) -> RaggedTensor:
    first = present[0]
    if all(cell.shape[1:] == first.shape[1:] for cell in present):
        counts = np.zeros(len(missing), "int64")
        counts[~missing] = list(map(len, present))
        values = _tensor(np.concatenate(present), False)
        return RaggedTensor.from_values(values, torch.from_numpy(counts))
    cells = iter(present)
    return RaggedTensor.from_list(
        [_tensor(first[:0] if null else next(cells), False) for null in missing]
    )


def _arrow(array: Any, dtype: object) -> Column:
    pa = pyarrow()
    types, kind = pa.types, array.type
    rows = rows_of(array.is_null()) if array.null_count else None
    if _is_number(getattr(kind, "storage_type", kind)):
        numbers = _arrow_numbers(getattr(array, "storage", array))
        return Column(numbers, spec=_with_dtype(dtype), valid_rows=rows)
    if types.is_timestamp(kind) or types.is_duration(kind) or types.is_date32(kind):
        counts = array.view(pa.int32() if types.is_date32(kind) else pa.int64()).cast(pa.int64())
        logical = "duration" if types.is_duration(kind) else "datetime"
        spec = Spec(logical, unit=getattr(kind, "unit", "D"), zone=getattr(kind, "tz", None))
        return Column(_arrow_numbers(counts.fill_null(spec.null)), spec=_with_dtype(dtype, spec))
    if types.is_dictionary(kind) and not array.dictionary.null_count:
        labels = to_plain(array.dictionary.to_pylist())
        spec = Spec("categorical", labels=labels, ordered=kind.ordered)
        codes = _arrow_numbers(array.indices.cast(pa.int64()).fill_null(spec.null))
        return Column(codes, spec=_with_dtype(dtype, spec))
    if types.is_decimal(kind) and kind.precision <= INT64_DIGITS:
        digits = array.cast(pa.decimal128(kind.precision, kind.scale))
        digits = digits.view(pa.decimal128(kind.precision, 0)).cast(pa.int64())
        spec = Spec("decimal", precision=kind.precision, scale=kind.scale)
        return Column(_arrow_numbers(digits), spec=_with_dtype(dtype, spec), valid_rows=rows)
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    if is_list and _is_number(kind.value_type):
        flat, lengths = array.flatten(), _arrow_numbers(array.value_lengths())
        return Column(
            _arrow_numbers(flat),
            sizes=lengths[:, None],
            spec=_with_dtype(dtype),
            valid_rows=rows,
            valid_items=_arrow_numbers(flat.is_valid()) if flat.null_count else None,
        )
    cells = array.to_pylist()
    # Arrow's `equals` is false for NaN, so arrays that differ are also compared as text.
    if types.is_nested(kind) or types.is_temporal(kind):
        again = pa.array(for_arrow(cells, kind), kind)
        if not again.equals(array) and _arrow_text(again) != _arrow_text(array):
            raise TypeError(
                f"Python's objects cannot hold these {kind} exactly. Use tdinterop.adapters.arrow."
            )
    return Column(objects=cells, spec=_with_dtype(dtype), valid_rows=rows)


def _arrow_text(array: Any) -> str:
    return str(array.to_string(window=2**30, container_window=2**30))


def _is_number(kind: Any) -> bool:
    types = pyarrow().types
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def _arrow_numbers(array: Any) -> Tensor:
    if not array.null_count:
        return _tensor(array.to_numpy(zero_copy_only=False), True)
    present = array.drop_null().to_numpy(zero_copy_only=False)
    numbers = np.zeros(len(array), present.dtype)
    numbers[np.asarray(array.is_valid())] = present
    return _tensor(numbers, False)
