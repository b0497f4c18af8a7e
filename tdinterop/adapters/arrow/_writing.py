"""From entries to Arrow. The field that an entry came from is followed as far as it still fits."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdinterop import Column, Spec, TensorCollection, TensorDict
from tdinterop.adapters._tables import (
    CALENDARS,
    INT64_DIGITS,
    Mask,
    as_numpy,
    converting,
    entry_of,
    for_each_row,
    inner_shape,
)
from tdinterop.adapters.arrow import _arrays as arrays
from tdinterop.adapters.arrow._objects import from_objects, masked, repeated
from tdinterop.adapters.arrow._tensors import follow, shape_of

# For one level of lists: their lengths, and their size if it is a dim of the tensor.
_Level = tuple[NDArray[Any], int | None]
_NO_SPEC = Spec()
_OF_THE_TYPE = (b"ARROW:extension:", b"_PL_")  # Metadata that is wrong once the type has changed.


def to_arrow(td: TensorCollection) -> pa.Table:
    """A `pyarrow.Table` that holds a copy of the container.

    Args:
        td: Any container. Its batch dims are flattened into rows.

    Raises:
        TypeError: If it is no container, or an entry has objects of mixed or unknown types.
        ValueError: If whole rows of the container are null.

    Examples:
        >>> td = TensorDict(n=[1, 2], city=["Oslo", "Lima"], batch_size=[2])
        >>> to_arrow(td).to_pydict()
        {'n': [1, 2], 'city': ['Oslo', 'Lima']}
    """
    rows = flat_rows(td, "to_arrow")
    columns = _fields(rows)
    spec = TensorCollection.spec(td) or _NO_SPEC
    lost = {k: v for k, v in spec.source.get("parquet", {}).items() if k not in spec.attrs}
    metadata = arrays.to_metadata({**spec.attrs, **lost}) or None
    marked = arrays.index_columns(metadata)
    columns = [(_unmarked(f) if f.name in marked else f, array) for f, array in columns]
    return to_table(columns, len(rows), metadata)


def _unmarked(field: pa.Field) -> pa.Field:
    """An index column as pandas wrote it, whose role the schema's metadata gives already."""
    kept = {k: v for k, v in (field.metadata or {}).items() if (k, v) != (b"role", b"index")}
    return field.with_metadata(kept) if kept else field.remove_metadata()


def flat_rows(td: TensorCollection, operation: str) -> TensorDict:
    """The container with one batch dim."""
    if not isinstance(td, TensorCollection):
        raise TypeError(f"{operation}: expected a container, got {type(td).__name__}.")
    rows = TensorDict(td)  # A TensorClass may have fields in the place of methods.
    rows = rows if td.batch_dims == 1 else rows.reshape(td.batch_size.numel())
    if rows.has_nulls(()):
        raise ValueError(f"{operation}: a table has no null rows. Drop them: td[td.valid()].")
    return rows


def to_table(
    columns: list[tuple[pa.Field, pa.Array]], count: int, metadata: dict[bytes, bytes] | None = None
) -> pa.Table:
    """A table of fields and their arrays, which has its rows even with no column."""
    if not columns:
        return pa.table({"rows": pa.nulls(count)}, metadata=metadata).select([])
    schema = pa.schema([field for field, _ in columns], metadata)
    return pa.Table.from_arrays([array for _, array in columns], schema=schema)


def write_array(
    entry: Column | TensorCollection,
    hint: pa.Field | None,
    shown: Mask | None = None,
    in_chunks: bool = False,
) -> pa.Array:
    """The array for an entry of a container with one batch dim.

    `hint` is the field that it came from. `shown` is false where the struct around it is null.
    With `in_chunks`, which suits a table's own columns, over 2 GB of strings keep their type.
    """
    if not isinstance(entry, Column):
        return _struct(TensorDict(entry), hint, shown)
    if entry.dtype is None:
        return _objects(entry, hint, in_chunks)
    entry = for_each_row(entry)
    if hint is not None and shape_of(hint):
        followed = follow(entry, hint)
        return _tensors(entry, None) if followed is None else followed
    return _tensors(entry, hint)


def _fields(td: TensorDict, shown: Mask | None = None) -> list[tuple[pa.Field, pa.Array]]:
    columns = []
    for key in td.keys():  # noqa: SIM118
        with converting(key):
            spec = td.spec(key) or _NO_SPEC
            hint = arrays.source_field(spec)
            array = write_array(entry_of(td, key), hint, shown, in_chunks=shown is None)
            columns.append((_described(_field(key, array, spec, hint, shown), spec), array))
    return columns


def _field(
    name: str, array: pa.Array, spec: Spec, hint: pa.Field | None, shown: Mask | None = None
) -> pa.Field:
    metadata, nullable = {}, True
    if hint is not None:
        metadata = dict(hint.metadata or {})
        if array.type != hint.type and not pa.types.is_struct(array.type):
            metadata = {k: v for k, v in metadata.items() if not k.startswith(_OF_THE_TYPE)}
        if arrays.ENUM_KEY in metadata and spec.logical == "categorical":
            metadata[arrays.ENUM_KEY] = arrays.enum_text(spec.labels)
        valid = None if hint.nullable else arrays.validity(array)
        has_nulls = valid is not None and not (valid if shown is None else valid[shown]).all()
        nullable = hint.nullable or has_nulls
    return pa.field(name, array.type, nullable, metadata or None)


def _described(field: pa.Field, spec: Spec) -> pa.Field:
    """The field with the spec's role, meaning and attrs as metadata, in place of older ones."""
    stale = list(arrays.meaning_of(field))
    stale += ["role"] * ((field.metadata or {}).get(b"role") in arrays.ROLES)
    attrs = {k: v for k, v in arrays.to_attrs(field.metadata).items() if k not in stale}
    own = {} if spec.role == "data" else {"role": spec.role}
    if spec.logical in ("period", "prng_key") or spec.calendar not in CALENDARS:
        own |= {n: getattr(spec, n) for n in arrays.MEANING if getattr(spec, n) is not None}
    metadata = arrays.to_metadata(attrs) | arrays.to_metadata(spec.attrs) | arrays.to_metadata(own)
    return pa.field(field.name, field.type, field.nullable, metadata or None)


def _struct(td: TensorDict, hint: pa.Field | None, shown: Mask | None) -> pa.Array:
    sizes = td.batch_size
    td = td.reshape(sizes.numel()) if sizes[1:] else td
    valid = _flat(td.valid())
    inner = valid if shown is None else valid & np.repeat(shown, sizes[1:].numel())
    array = _nested(arrays.join_struct(_fields(td, inner), len(td), valid), sizes)
    return array if hint is None else arrays.wrap(array, hint.type)


def _nested(array: pa.Array, sizes: torch.Size) -> pa.Array:
    """Lists of fixed sizes for the batch dims that an entry has beyond its container's."""
    for dim in range(len(sizes) - 1, 0, -1):
        lengths = np.full(sizes[:dim].numel(), sizes[dim])
        array = arrays.join_list(array, lengths, pa.list_(array.type, sizes[dim]))
    return array


def _objects(column: Column, hint: pa.Field | None, in_chunks: bool) -> pa.Array:
    if not column.follows_rows:
        return repeated(from_objects([column.tolist()], hint), len(column))
    values = column.data.tolist()
    if column.has_nulls:
        values = masked(values, _flat(column.valid_rows))
    if hint is None and not values:
        return pa.array([], pa.string())  # Of all that the column may have held, the likeliest.
    if in_chunks and (hint is None or hint.nullable):
        types = set(map(type, values)) - {type(None)}
        for cls, kind in (str, pa.string()), (bytes, pa.binary()):
            if types == {cls} and (hint is None or hint.type == kind):
                return pa.array(values, kind)
    return from_objects(values, hint)


def _tensors(column: Column, hint: pa.Field | None) -> pa.Array:
    spec, count = column.spec or _NO_SPEC, len(column)
    values = column.values if column.is_ragged else column.data
    assert values is not None
    rows = _flat(column.valid_rows)
    levels = _ragged(column.sizes) if column.is_ragged else _even(values.shape)
    shape = [size for _, size in levels]
    hints: list[pa.Field] = [hint]
    if hint is not None:
        expected = getattr(hint.type, "shape", None)
        if expected is not None and count and not _fits(shape, expected):
            hints = [hint.with_type(hint.type.storage_type)]
        elif isinstance(hint.type, pa.FixedShapeTensorType) and _fits(shape, expected):
            levels = _even(torch.Size([count, math.prod(hint.type.shape)]))
        while arrays.is_list(kind := arrays.unwrap_type(hints[-1].type)):
            hints.append(kind.value_field)
    if len(hints) != len(levels) + 1:
        hints = [None] * len(levels) + hints[-1:]
    valid = _flat(column.valid_items) if levels else rows
    if levels and not rows.all():
        # The items of a null list stay valid, since their field may not be nullable.
        hidden = ~rows
        for lengths, _ in levels:
            hidden = np.repeat(hidden, lengths)
        valid = valid | hidden if spec.logical != "categorical" or spec.labels else valid
    array = _leaf(values, valid, spec, hints[-1])
    for level in reversed(range(len(levels))):
        model = None if hints[level] is None else arrays.unwrap_type(hints[level].type)
        inner = "item" if model is None else model.value_field.name
        is_last = level == len(levels) - 1
        meaning = Spec("categorical", labels=spec.labels) if is_last and spec.labels else _NO_SPEC
        child = _field(inner, array, meaning, None if model is None else hints[level + 1])
        kind = _list_type(child, *levels[level], model, len(array))
        array = arrays.join_list(array, levels[level][0], kind, None if level else rows)
        array = array if model is None else arrays.wrap(array, hints[level].type)
    return array


def _fits(shape: list[Any], expected: Any) -> bool:
    pairs = zip(shape, expected, strict=False)
    return len(shape) == len(expected) and all(size in (None, own) for own, size in pairs)


def _even(sizes: torch.Size) -> list[_Level]:
    return [(np.full(sizes[:d].numel(), sizes[d]), sizes[d]) for d in range(1, len(sizes))]


def _ragged(sizes: Tensor) -> list[_Level]:
    outer, table = _even(sizes.shape[:-1]), sizes.flatten(0, -2).numpy()
    if (inner := inner_shape(sizes)) is not None:
        lengths = table[:, 0]
        return [*outer, (lengths, None), *_even(torch.Size([lengths.sum(), *inner]))]
    dims = range(table.shape[1])
    return outer + [(np.repeat(table[:, d], table[:, :d].prod(1)), None) for d in dims]


def _list_type(
    child: pa.Field, lengths: NDArray[Any], size: int | None, model: pa.DataType | None, items: int
) -> pa.DataType:
    if isinstance(model, pa.FixedSizeListType):
        if (lengths == model.list_size).all() and size in (None, 0, model.list_size):
            size = model.list_size
    elif isinstance(model, pa.LargeListViewType):
        return pa.large_list_view(child)
    elif isinstance(model, pa.ListViewType) and items < 2**31:
        return pa.list_view(child)
    elif model is not None:
        size = None
    if size is not None:
        return pa.list_(child, size)
    is_large = isinstance(model, pa.LargeListType) or items >= 2**31
    return pa.large_list(child) if is_large else pa.list_(child)


def _flat(tensor: Tensor) -> NDArray[Any]:
    return as_numpy(tensor).reshape(-1)


def _leaf(tensor: Tensor, valid: Mask, spec: Spec, hint: pa.Field | None) -> pa.Array:
    values, model = _flat(tensor), pa.null() if hint is None else arrays.unwrap_type(hint.type)
    if spec.logical == "categorical":
        array = _dictionary(values, valid, spec, model)
    elif values.dtype.kind == "c":
        kind = pa.from_numpy_dtype(values.real.dtype)
        parts = [(n, arrays.from_numbers(getattr(values, n), kind)) for n in ("real", "imag")]
        array = arrays.join_struct([(pa.field(n, kind), a) for n, a in parts], len(values), valid)
    else:
        if spec.logical == "duration" and spec.unit == "D":
            values, spec = values * 86400, spec.replace(unit="s")
        kind = _leaf_type(values, spec, model)
        _check_range(values, valid, kind)
        array = arrays.from_numbers(values, kind, valid)
    return array if hint is None else arrays.wrap(array, hint.type)


def _leaf_type(values: NDArray[Any], spec: Spec, model: pa.DataType) -> pa.DataType:
    if spec.logical == "datetime" and spec.calendar in CALENDARS:
        if spec.unit == "D":
            return pa.date32()
        if pa.types.is_date64(model) and (spec.unit, spec.zone) == ("ms", None):
            return model
        is_offset = spec.zone is not None and spec.zone.startswith(("UTC+", "UTC-"))
        return pa.timestamp(spec.unit, str(spec.zone)[3:] if is_offset else spec.zone)
    if spec.logical == "duration":
        # A join of fields that differ keeps only the name of their type.
        name = spec.source.get("arrow", {}).get("type", "")
        found = re.search(rf"\btime\d\d\[{spec.unit}]", f"{model} {name}")
        return pa.type_for_alias(found[0]) if found else pa.duration(spec.unit)
    if spec.logical == "decimal":
        digits = spec.precision or 19, spec.scale
        if pa.types.is_decimal(model) and (model.precision, model.scale) == digits:
            return model
        return (pa.decimal128 if digits[0] <= 38 else pa.decimal256)(*digits)
    return pa.from_numpy_dtype(values.dtype)


def _check_range(values: NDArray[Any], valid: Mask, kind: pa.DataType) -> None:
    """Arrow takes these buffers unchecked, and its readers would wrap or refuse them."""
    if pa.types.is_time(kind):
        low, high = 0, 86400 * 1000 ** ("s", "ms", "us", "ns").index(kind.unit) - 1
    elif pa.types.is_decimal(kind) and kind.precision <= INT64_DIGITS:
        low, high = 1 - 10**kind.precision, 10**kind.precision - 1
    else:
        return
    if (((values < low) | (values > high)) & valid).any():
        raise ValueError(f"has values that do not fit {kind}. Give it a spec that holds them.")


def _dictionary(codes: NDArray[Any], valid: Mask, spec: Spec, model: pa.DataType) -> pa.Array:
    index, hint = pa.int32(), None
    if isinstance(model, pa.DictionaryType):
        hint = pa.field("", model.value_type)
        room = 2 ** (model.index_type.bit_width - pa.types.is_signed_integer(model.index_type))
        index = model.index_type if len(spec.labels) <= room else index
    labels = _labels(spec.labels, hint, spec.source.get("pandas", {}).get("categories"))
    if codes.size and not -1 <= codes.min() <= codes.max() < len(labels):
        raise ValueError(f"expected codes from -1 to {len(labels) - 1}. Add labels to the spec.")
    unsigned = codes.clip(0).astype(np.uint64)
    indices = arrays.from_numbers(unsigned, index, valid)
    if labels.type.num_fields:  # Few readers take a dictionary of lists.
        return labels.take(indices)
    return pa.DictionaryArray.from_arrays(indices, labels, ordered=spec.ordered)


def _labels(labels: Sequence[Any], hint: pa.Field | None, dtype: Sequence[Any] | None) -> pa.Array:
    """The labels' array. `dtype` is what `from_pandas` recorded of its categories, if anything."""
    match dtype:
        case ("zoned", unit, zone):
            counts = np.array(labels, f"M8[{unit}]").view(np.int64)
            return arrays.from_numbers(counts, pa.timestamp(unit, zone.removeprefix("dateutil/")))
        case ("interval", inner, _):
            bounds = _labels([bound for pair in labels for bound in pair], None, inner)
            return arrays.join_list(bounds, [2] * len(labels), pa.list_(bounds.type, 2))
        case ("period", name):
            raise TypeError(
                f"its labels are periods, which would become bare integers. Convert the column "
                f"with astype({name!r}) before its import, or exclude() it."
            )
    return from_objects(labels, hint) if labels or hint else pa.array([], pa.string())
