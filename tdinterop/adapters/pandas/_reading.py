"""One column as an entry.

A spec follows from the dtype alone, so that the parts of one table can be joined.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from tdinterop import NonTensorStack, RaggedTensor, Spec
from tdinterop.adapters._tables import INT64_DIGITS, NAT, for_arrow
from tdinterop.adapters.pandas._notes import (
    from_labels,
    noted,
    notes_of,
    pyarrow,
    to_dtype,
    to_labels,
    to_plain,
    type_note,
    zone_name,
)


@dataclass
class Column:
    """The arguments of `set`."""

    data: Any
    spec: Spec | None = None
    rows: Tensor | None = None
    items: Any = None

    @property
    def valid(self) -> Any:
        """The masks that there are."""
        return tuple(mask for mask in (self.rows, self.items) if mask is not None) or None


def read(values: Any, copy: bool) -> Column:
    """The entry for a Series or an Index."""
    dtype, array = values.dtype, values.array
    if isinstance(dtype, pd.CategoricalDtype):
        categories = dtype.categories
        spec = Spec("categorical", labels=to_labels(categories), ordered=bool(dtype.ordered))
        codes = torch.from_numpy(array.codes.astype("int64"))
        return Column(codes, noted(spec, categories=type_note(categories.dtype)))
    note = type_note(dtype)
    match note[0]:
        case "numpy" if dtype.kind in "biufc":
            column = Column(_tensor(np.asarray(array), copy))
            if dtype.isnative:
                return column
        case "numpy" | "zoned" if dtype.kind in "mM":
            zone = zone_name(dtype.tz) if note[0] == "zoned" else None
            logical = "datetime" if dtype.kind == "M" else "duration"
            column = Column(_tensor(array.asi8, copy), Spec(logical, unit=array.unit, zone=zone))
            if zone is None or zone == note[2]:
                return column
        case "period":
            unit = dtype.name.removeprefix("period[").removesuffix("]")
            return Column(_tensor(array.asi8, copy), Spec("period", unit=unit))
        case "numpy":
            column = _objects(np.asarray(array, dtype=object))
        case "string":
            strings = array.to_numpy(object, na_value=None).tolist()
            column = Column(NonTensorStack.from_list(strings), None, rows_of(array.isna()))
        case "masked":
            numbers = array.to_numpy(dtype.numpy_dtype, na_value=dtype.type(0))
            column = Column(_tensor(numbers, copy), None, rows_of(array.isna()))
        case "interval":
            left, right = read(array.left, False), read(array.right, False)
            spec = (left.spec or Spec()).replace(dims=["bound"])
            column = Column(torch.stack([left.data, right.data], 1), spec)
        case "sparse":
            dense = np.asarray(array, dtype=dtype.subtype)
            column = read(pd.Series(dense, dtype=dense.dtype), True)
        case _:
            column = _arrow(pyarrow().chunked_array(array.__arrow_array__()).combine_chunks())
    column.spec = noted(column.spec, type=note).replace(dtype=str(dtype))
    return column


def recode(values: Any, model: Spec) -> Column:
    """A column as codes for the labels of another container's entry."""
    note = notes_of(model).get("categories")
    known = from_labels(model.labels, note and to_dtype(note))
    codes, found = values.array.factorize()
    # As objects, so that an interval does not take in the numbers that it spans.
    found = pd.Index(found.astype(object), dtype=object, tupleize_cols=False)
    table = known.astype(object).get_indexer(found)
    unseen = found[table < 0].tolist()
    if unseen:
        more = f" and {len(unseen) - 20} more" if len(unseen) > 20 else ""
        raise ValueError(
            f"has the labels {unseen[:20]}{more}, which categories= has not seen. Drop those "
            "rows, make them null, or add the labels to the other table's categories."
        )
    notes = notes_of(model)
    kept = {name: notes[name] for name in ("categories", "type") if name in notes}
    spec = model.replace(role="data", label=None, source={**model.source, "pandas": kept})
    spec = spec if notes else model.replace(role="data")
    return Column(torch.from_numpy(np.append(table, -1)[codes].astype("int64")), spec)


def rows_of(missing: Any) -> Tensor | None:
    """A mask, if there is a null."""
    missing = np.asarray(missing)
    return torch.from_numpy(~missing) if missing.any() else None


def _tensor(array: Any, copy: bool) -> Tensor:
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


def _objects(array: Any) -> Column:
    """The dtype says nothing here, so the type of the cells stands for it."""
    missing, cells = pd.isna(array), array.tolist()
    rows = rows_of(missing)
    present = cells if rows is None else array[~missing].tolist()
    families = {_family(cls) for cls in set(map(type, present))}
    if len(families) > 1:
        raise TypeError(
            f"mixes objects of the types {sorted(cls.__name__ for cls in families)}. Give it one "
            "type with astype(), such as str or 'category', or leave it out (columns=, index=)."
        )
    if families == {list} and (column := _lists(present, missing)):
        return column
    spec = None
    if families == {np.ndarray}:
        if {(cell.dtype.kind, cell.ndim) for cell in present} == {("O", 1)}:
            # Parquet's lists of strings. A file holds lists, but no arrays of objects.
            cells = [cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in cells]
            spec = noted(None, cells="array")
        elif all(cell.dtype.kind in "biufc" and cell.ndim for cell in present):
            return Column(_arrays(present, missing), None, rows)
    for row in np.flatnonzero(missing).tolist():
        cells[row] = to_plain(cells[row])
    return Column(NonTensorStack.from_list(cells), spec, rows)


def _family(cls: type) -> type:
    for family, twin in [(bool, np.bool_), (int, np.integer), (float, np.floating), (str, str)]:
        if issubclass(cls, (family, twin)):
            return family
    return cls


def _lists(present: list[Any], missing: Any) -> Column | None:
    """Flat lists of numbers as ragged rows; None if a tensor cannot hold them exactly."""
    items = list(itertools.chain.from_iterable(present))
    types = set(map(type, items))
    families = {_family(cls) for cls in types - {type(None)}}
    if not (families <= {int, float} or families == {bool}):
        return None
    numbers = [0 if item is None else item for item in items] if type(None) in types else items
    dtype = "float64" if float in families else "bool" if bool in families else "int64"
    if families == {int, float} and any(_is_wide(item) for item in numbers):
        return None
    try:
        values = torch.from_numpy(np.array(numbers, dtype))
    except OverflowError:
        return None
    counts = np.zeros(len(missing), "int64")
    counts[~missing] = list(map(len, present))
    lengths, spec = torch.from_numpy(counts), noted(None, cells="list")
    column = Column(RaggedTensor.from_values(values, lengths), spec, rows_of(missing))
    if type(None) in types:
        valid = torch.tensor([item is not None for item in items], device="cpu")
        column.items = RaggedTensor.from_values(valid, lengths)
    return column


def _is_wide(number: Any) -> bool:
    return isinstance(number, (int, np.integer)) and abs(int(number)) > 2**53


def _arrays(present: list[Any], missing: Any) -> RaggedTensor:
    forms = {(cell.dtype, cell.ndim) for cell in present}
    if len(forms) > 1:
        raise TypeError(
            f"mixes arrays of {sorted(f'{ndim}-d {dtype}' for dtype, ndim in forms)}. Give them "
            "one dtype and number of dims, or leave it out with columns=."
        )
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


def _arrow(array: Any) -> Column:
    pa = pyarrow()
    types, kind = pa.types, array.type
    rows = rows_of(array.is_null()) if array.null_count else None
    if _is_number(getattr(kind, "storage_type", kind)):
        return Column(_arrow_numbers(getattr(array, "storage", array)), None, rows)
    if types.is_timestamp(kind) or types.is_duration(kind) or types.is_date32(kind):
        counts = array.view(pa.int32() if types.is_date32(kind) else pa.int64()).cast(pa.int64())
        logical = "duration" if types.is_duration(kind) else "datetime"
        spec = Spec(logical, unit=getattr(kind, "unit", "D"), zone=getattr(kind, "tz", None))
        return Column(_arrow_numbers(counts.fill_null(NAT)), spec)
    if types.is_dictionary(kind) and not array.dictionary.null_count:
        spec = Spec("categorical", labels=to_plain(array.dictionary.to_pylist()))
        codes = _arrow_numbers(array.indices.cast(pa.int64()).fill_null(-1))
        return Column(codes, spec.replace(ordered=kind.ordered))
    if types.is_decimal(kind) and kind.precision <= INT64_DIGITS:
        digits = array.cast(pa.decimal128(kind.precision, kind.scale))
        digits = digits.view(pa.decimal128(kind.precision, 0)).cast(pa.int64())
        spec = Spec("decimal", precision=kind.precision, scale=kind.scale)
        return Column(_arrow_numbers(digits), spec, rows)
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    if is_list and _is_number(kind.value_type):
        flat, lengths = array.flatten(), _arrow_numbers(array.value_lengths())
        column = Column(RaggedTensor.from_values(_arrow_numbers(flat), lengths), None, rows)
        if flat.null_count:
            column.items = RaggedTensor.from_values(_arrow_numbers(flat.is_valid()), lengths)
        return column
    cells = array.to_pylist()
    # Tables compare NaN as unequal, so the text of the values is the second opinion.
    if types.is_nested(kind) or types.is_temporal(kind):
        again = pa.array(for_arrow(cells, kind), kind)
        if not again.equals(array) and _arrow_text(again) != _arrow_text(array):
            raise TypeError(
                f"Python's objects cannot hold these {kind} exactly. Use tdinterop.adapters.arrow."
            )
    return Column(NonTensorStack.from_list(cells), None, rows)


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
