"""Columns that no tensor can hold, as Python objects that a file holds without pickle."""

from __future__ import annotations

import datetime as dt
import itertools
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from tdinterop.adapters._tables import Mask, for_arrow
from tdinterop.adapters.arrow import _arrays as arrays

_MAX_BYTES = 2**31 - 2  # What the offsets of one array of strings can count.


def check_objects(field: pa.Field) -> None:
    """Refuse a type that would lose something as objects."""
    kind = arrays.unwrap_type(field.type)
    if pa.types.is_union(kind):
        raise TypeError(f"{kind} mixes types. Split it into a column for each, or leave it out.")
    if pa.types.is_dictionary(kind) and kind.ordered and arrays.enum_labels(field) is None:
        if arrays.unwrap_type(kind.value_type).num_fields:
            raise TypeError(
                f"an ordered dictionary of {kind.value_type} has values that cannot be labels. "
                "Decode it with dictionary_decode(), or read a frame with from_pandas()."
            )
        raise TypeError(
            "an ordered dictionary this deep in lists would lose its order. Cast it to its "
            "values' type, or make it a list column of its own."
        )
    for i in range(kind.num_fields):
        check_objects(kind.field(i))


def to_objects(array: pa.Array) -> list[Any]:
    """Like `to_pylist`, but exact, and the same whether or not pandas is installed."""
    array = arrays.unwrap(array)
    kind = array.type
    values: list[Any]
    if isinstance(kind, arrays.LISTS):
        lengths, items = arrays.split_list(array)
        flat = to_objects(items)
        if isinstance(kind, pa.MapType):
            flat = [tuple(pair.values()) for pair in flat]
        ends = [0, *np.cumsum(lengths).tolist()]
        values = [flat[start:end] for start, end in itertools.pairwise(ends)]
    elif pa.types.is_struct(kind):
        names = [field.name for field in kind]
        if len(set(names)) < len(names):
            raise ValueError(f"expected fields whose names differ, got {names}. Rename them.")
        columns = dict(zip(names, map(to_objects, array.flatten()), strict=True))
        values = [{name: column[i] for name, column in columns.items()} for i in range(len(array))]
    elif pa.types.is_dictionary(kind):
        labels = to_objects(array.dictionary)
        return [None if code is None else labels[code] for code in array.indices.to_pylist()]
    elif getattr(kind, "unit", None) == "ns":
        values = list(arrays.numbers(array).view("M8[ns]" if _is_instant(kind) else "m8[ns]"))
    elif _is_instant(kind) and kind.tz is not None:
        naive = array.view(pa.timestamp(kind.unit)).to_pylist()
        return [value and value.replace(tzinfo=dt.UTC) for value in naive]
    elif pa.types.is_interval(kind):
        return [value and tuple(value) for value in array.to_pylist()]
    else:
        return array.to_pylist()  # type: ignore[no-any-return]
    valid = arrays.validity(array)
    return values if valid is None else masked(values, valid)


def masked(values: Sequence[Any], valid: Mask) -> list[Any]:
    """The values, with None where they are not valid."""
    return [value if ok else None for value, ok in zip(values, valid.tolist(), strict=True)]


def _is_instant(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind))


def from_objects(values: Sequence[Any], field: pa.Field | None) -> pa.Array:
    """An array of the field's type if the objects still fit it, else of the type that they have."""
    if field is not None:
        try:
            return _typed(values, field)
        except (TypeError, ValueError, OverflowError):
            pass
    is_text = set(map(type, values)) <= {str, type(None)}
    plain = list(values) if is_text else [_plain(v) for v in values]
    try:
        _check_alike(plain)
    except TypeError:
        if (array := _as_map(values)) is None:
            raise
        return array
    array = _array(plain, None)
    # Arrow infers microseconds even for pandas' times, which are finer.
    if not any(name in str(array.type) for name in ("timestamp[us", "duration[us")):
        return array
    return _array(plain, _finer(array.type, plain))


def _as_map(values: Sequence[Any]) -> pa.Array | None:
    """Lists of pairs as a map, whose keys and items may differ in type. None for anything else."""
    if not all(value is None or isinstance(value, list) for value in values):
        return None
    pairs = [pair for value in values for pair in value or ()]
    if not all(type(pair) is tuple and len(pair) == 2 and pair[0] is not None for pair in pairs):
        return None
    keys, items = (from_objects(side, None) for side in zip(*pairs, strict=True))
    kind = pa.map_(keys.type, items.type)
    entries = arrays.join_struct([(kind.key_field, keys), (kind.item_field, items)], len(pairs))
    valid = np.array([value is not None for value in values])
    return arrays.join_list(entries, [len(value or ()) for value in values], kind, valid)


def _array(values: Sequence[Any], kind: pa.DataType | None) -> pa.Array:
    """One array, with large strings if plain ones would need chunks."""
    values = for_arrow(values, kind)
    try:
        array = pa.array(values, kind)
    except pa.ArrowCapacityError:  # One row alone is too large.
        return pa.array(values, _enlarged(pa.infer_type(values) if kind is None else kind))
    if isinstance(array, pa.Array) and array.get_total_buffer_size() <= _MAX_BYTES:
        return array
    kind = _enlarged(array.type)
    del array
    array = pa.array(values, kind)
    return array if isinstance(array, pa.Array) else array.combine_chunks()


def repeated(row: pa.Array, count: int) -> pa.Array:
    """An array of one row, `count` times."""
    if row.nbytes * count > _MAX_BYTES:
        row = row.cast(_enlarged(row.type))
    return row.take(pa.array(np.zeros(count, np.int64)))


def _enlarged(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_enlarged(field.type)) for field in kind])
    if isinstance(kind, arrays.LISTS):
        return _list_of(kind, _enlarged(kind.field(0).type))
    return {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}.get(kind, kind)


def _list_of(kind: pa.DataType, items: pa.DataType) -> pa.DataType:
    """The same kind of list or map, with items of another type."""
    if kind.field(0).type == items:
        return kind
    if isinstance(kind, pa.MapType):
        return pa.map_(*items, keys_sorted=kind.keys_sorted)
    field = kind.value_field.with_type(items)
    is_large = isinstance(kind, (pa.LargeListType, pa.LargeListViewType))
    return pa.large_list(field) if is_large else pa.list_(field, getattr(kind, "list_size", -1))


def _finer(kind: pa.DataType, values: Sequence[Any]) -> pa.DataType:
    """The inferred type, in nanoseconds wherever a time has some."""
    present = [value for value in values if value is not None]
    if pa.types.is_list(kind):
        return pa.list_(_finer(kind.value_type, [item for value in present for item in value]))
    if pa.types.is_struct(kind):
        return pa.struct([(f.name, _finer(f.type, [v.get(f.name) for v in present])) for f in kind])
    if _is_instant(kind):
        if len({getattr(value, "tzinfo", None) is None for value in present}) > 1:
            raise TypeError("mixes times with a zone and without. Give them all one, or none.")
        if any(getattr(value, "nanosecond", 0) for value in present):
            return pa.timestamp("ns", kind.tz)
    elif pa.types.is_duration(kind) and any(getattr(v, "nanoseconds", 0) for v in present):
        return pa.duration("ns")
    return kind


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.tolist()
    if isinstance(value, np.ndarray):
        return [_plain(item) for item in value] if value.ndim else value[()]
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    return {k: _plain(v) for k, v in value.items()} if isinstance(value, Mapping) else value


def _check_alike(values: Sequence[Any]) -> None:
    """Arrow would turn strings among bytes into bytes, and datetimes among dates into dates."""
    types = set(map(type, values)) - {type(None)}
    kinds = {
        str if issubclass(t, str) else Real if t is not bool and issubclass(t, Real) else t
        for t in types
    }
    if len(kinds) > 1:
        raise TypeError(
            f"expected objects of one type, got {sorted(t.__name__ for t in types)}. Convert "
            "them to one type, or exclude() the entry."
        )
    if kinds == {list}:
        _check_alike([item for value in values for item in value or ()])
    elif kinds == {dict}:
        for name in {name for value in values for name in value or ()}:
            _check_alike([value.get(name) for value in values if value])


def _typed(values: Sequence[Any], field: pa.Field) -> pa.Array:
    kind, present = arrays.unwrap_type(field.type), [value for value in values if value is not None]
    valid = np.array([v is not None for v in values]) if len(present) < len(values) else None
    if isinstance(kind, arrays.LISTS):
        size = getattr(kind, "list_size", None)
        _expect(all(isinstance(v, list) and size in (None, len(v)) for v in present))
        rows = [[None] * (size or 0) if value is None else value for value in values]
        flat: list[Any] = list(itertools.chain.from_iterable(rows))
        inner = kind.field(0)
        if isinstance(kind, pa.MapType):
            _expect(all(isinstance(pair, tuple) and pair[0] is not None for pair in flat))
            flat = [dict(zip((f.name for f in inner.type), pair, strict=True)) for pair in flat]
        items = _typed(flat, inner)
        array = arrays.join_list(items, list(map(len, rows)), _list_of(kind, items.type), valid)
    elif pa.types.is_struct(kind):
        names = {inner.name for inner in kind}
        _expect(all(isinstance(value, dict) and value.keys() <= names for value in present))
        columns = [(f, _typed([v.get(f.name) if v else None for v in values], f)) for f in kind]
        columns = [(f.with_type(child.type), child) for f, child in columns]
        array = arrays.join_struct(columns, len(values), valid)
    elif pa.types.is_dictionary(kind):
        codes = {label: i for i, label in enumerate(arrays.enum_labels(field) or ())}
        found = [None if v is None else codes.setdefault(v, len(codes)) for v in values]
        labels = _typed(list(codes), pa.field("", kind.value_type))
        indices = pa.array(found, kind.index_type)
        array = pa.DictionaryArray.from_arrays(indices, labels, ordered=kind.ordered)
    elif getattr(kind, "unit", None) == "ns":
        _expect(all(isinstance(value, (np.datetime64, np.timedelta64)) for value in present))
        counts = np.array(values, "M8[ns]" if _is_instant(kind) else "m8[ns]").view(np.int64)
        array = arrays.from_numbers(counts, kind, valid)
    else:
        array = _array(values, kind)
        # Arrow rounds and re-encodes what does not quite fit.
        if not (set(map(type, present)) <= {str} and "string" in str(kind)):
            pairs = zip(values, to_objects(array), strict=True)
            _expect(all(old == new or old != old for old, new in pairs))
    return arrays.wrap(array, field.type)


def _expect(fits: bool) -> None:
    if not fits:
        raise TypeError("the objects do not fit the type.")
