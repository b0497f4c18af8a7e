"""One schema for files that disagree, and their arrays in it.

Lists and structs are taken apart here. What the values inside become is left to `cat`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from tdinterop import TensorDict, cat
from tdinterop.adapters._tables import INT64_DIGITS, converting
from tdinterop.adapters.arrow import _arrays as arrays
from tdinterop.adapters.arrow._reading import Fields, plan_column
from tdinterop.adapters.arrow._writing import to_arrow

# A path and what its file holds. Values are read only where the types alone do not decide.
Shown = tuple[str, pa.Field]
Part = tuple[str, pa.Array]
Values = Callable[[], Iterator[Part]]

_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())


def unite_schemas(
    schemas: Sequence[tuple[str, pa.Schema]], read: Callable[[str], Iterator[Part]]
) -> pa.Schema:
    """The schema that holds the rows of all. `read` gives the arrays of one column."""
    fields = _unite_children([(path, list(schema)) for path, schema in schemas], read)
    each = [schema.metadata or {} for _, schema in schemas]
    metadata = _shared(each)
    if b"pandas" not in metadata:
        texts = set(map(arrays.without_range, each))
        if len(texts) == 1 and (text := texts.pop()) is not None:
            metadata[b"pandas"] = text.encode()
        else:
            index = set.intersection(*(set(arrays.index_columns(own)) for own in each))
            fields = [_as_index(field) if field.name in index else field for field in fields]
    return pa.schema(fields, metadata or None)


def near_names(schemas: Sequence[tuple[str, pa.Schema]], wanted: Sequence[str]) -> Iterator[str]:
    """A warning for each wanted column that a file has only under another case or spacing."""
    seen: dict[str, dict[str, str]] = {}
    for path, schema in schemas:
        for name in schema.names:
            seen.setdefault("".join(name.casefold().split()), {}).setdefault(name, path)
    for paths in seen.values():
        if len(paths) < 2 or paths.keys().isdisjoint(wanted):
            continue
        # Files that all have both spellings mean two columns.
        spellings = {frozenset(paths.keys() & schema.names) for _, schema in schemas}
        if len(spellings - {frozenset()}) > 1:
            found = " and ".join(f"{name!r} in {path}" for name, path in paths.items())
            yield (
                f"the columns {found} differ only by case or spaces. They are kept apart, with "
                "nulls where a file lacks one. Rename one, if they are the same."
            )


def _as_index(field: pa.Field) -> pa.Field:
    return field.with_metadata((field.metadata or {}) | {b"role": b"index"})


def _shared(each: Sequence[Mapping[bytes, bytes]]) -> dict[bytes, bytes]:
    return {k: v for k, v in each[0].items() if all(other.get(k) == v for other in each)}


def _unite_children(
    parents: Sequence[tuple[str, list[pa.Field]]], read: Callable[[str], Iterator[Part]]
) -> list[pa.Field]:
    by_name: dict[str, list[Shown]] = {}
    for path, fields in parents:
        if len({field.name for field in fields}) < len(fields):
            raise ValueError(f"{path} has two columns or fields of one name. Rename one.")
        for field in fields:
            by_name.setdefault(field.name, []).append((path, field))
    united = []
    for name, shown in by_name.items():
        with converting(name):
            field = _unite_fields(shown, functools.partial(read, name))
        united.append(field if len(shown) == len(parents) else field.with_nullable(True))
    return united


def _unite_fields(shown: Sequence[Shown], values: Values) -> pa.Field:
    nullable = any(field.nullable for _, field in shown)
    shown = [each for each in shown if each[1].type != pa.null()] or shown
    meanings = {str(arrays.meaning_of(field) or field.type): path for path, field in shown}
    if any(arrays.meaning_of(field) for _, field in shown):
        _expect_one("meanings", meanings)
    each = [field.metadata or {} for _, field in shown]
    pairs = zip(shown, map(arrays.to_attrs, each), strict=True)
    _expect_one("units", {repr(own["units"]): path for (path, _), own in pairs if "units" in own})
    units = {key: text for own in each for key, text in own.items() if key == b"units"}
    paths: dict[pa.DataType, str] = {}
    for path, field in shown:
        paths.setdefault(field.type, path)
    kind = _unite_types(paths, values)
    return pa.field(shown[0][1].name, kind, nullable, _shared(each) | units or None)


def _expect_one(what: str, paths: Mapping[str, str]) -> None:
    if len(paths) > 1:
        (first, here), (second, there) = list(paths.items())[:2]
        raise ValueError(
            f"the files differ in its {what}: {first} in {here}, and {second} in {there}. Read "
            "them apart and convert the values, or leave the column out with columns=."
        )


def _unite_types(paths: Mapping[pa.DataType, str], values: Values) -> pa.DataType:
    kinds = list(paths)
    if len(kinds) == 1:
        return kinds[0]
    if all(map(pa.types.is_struct, kinds)):
        parents = [(path, list(kind)) for kind, path in paths.items()]
        return pa.struct(_unite_children(parents, lambda name: _children(values(), name)))
    sizes = {getattr(kind, "list_size", None) for kind in kinds}
    are_maps = all(map(pa.types.is_map, kinds))
    if are_maps or (all(map(arrays.is_list, kinds)) and len(sizes - {None}) < 2):
        shown = [(path, kind.field(0)) for kind, path in paths.items()]
        item = _unite_fields(shown, lambda: _items(values()))
        if are_maps:
            return pa.map_(*item.type)
        is_large = any(isinstance(k, (pa.LargeListType, pa.LargeListViewType)) for k in kinds)
        size = -1 if None in sizes else sizes.pop()
        return pa.large_list(item) if is_large else pa.list_(item, size)
    if (kind := _same_values(kinds)) is not None:
        return kind
    samples: dict[pa.DataType, Part] = {}
    nans: dict[pa.DataType, Part] = {}
    for path, array in values():
        if array.type in paths and array.type not in samples and array.null_count < len(array):
            (nans if _is_nan(array) else samples).setdefault(array.type, (path, array))
            if len(samples) == len(kinds):
                break
    # A type that shows only nulls has no say, and nor has NaN unless it is beside numbers.
    if all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in samples):
        samples = nans | samples
    if len(samples) == len(kinds):
        return _by_values([samples[kind] for kind in kinds], values)
    left = {kind: samples[kind][0] for kind in kinds if kind in samples}
    return _unite_types(left, values) if left else min(kinds, key=str)


def _is_nan(array: pa.Array) -> bool:
    """Whether it holds floats of which none is a number, as pandas reads a blank column."""
    is_float = pa.types.is_floating(array.type)
    return is_float and bool(np.isnan(array.to_numpy(zero_copy_only=False)).all())


def _children(parts: Iterable[Part], name: str) -> Iterator[Part]:
    for path, array in parts:
        if pa.types.is_struct(array.type) and (place := array.type.get_field_index(name)) >= 0:
            yield path, array.flatten()[place]


def _items(parts: Iterable[Part]) -> Iterator[Part]:
    lists = (part for part in parts if isinstance(part[1].type, arrays.LISTS))
    return ((path, arrays.split_list(array)[1]) for path, array in lists)


def _same_values(kinds: Sequence[pa.DataType]) -> pa.DataType | None:
    """The widest of types that only Arrow tells apart, or None."""
    for family in _TEXT, _BYTES:
        if all(kind in family for kind in kinds):
            return family[1]
    if all(map(pa.types.is_dictionary, kinds)) and len({kind.ordered for kind in kinds}) == 1:
        labels = list({kind.value_type for kind in kinds} - {pa.null()})
        inner = _same_values(labels) if len(labels) > 1 else next(iter(labels), pa.null())
        return None if inner is None else pa.dictionary(pa.int32(), inner, kinds[0].ordered)
    if all(map(pa.types.is_decimal, kinds)) and any(k.precision > INT64_DIGITS for k in kinds):
        scale = max(kind.scale for kind in kinds)
        digits = max(kind.precision - kind.scale for kind in kinds) + scale
        return (pa.decimal128 if digits <= 38 else pa.decimal256)(min(digits, 76), scale)
    if all(map(pa.types.is_time, kinds)):
        return max(kinds, key=lambda kind: ("s", "ms", "us", "ns").index(kind.unit))
    return None


def _by_values(samples: list[Part], values: Values) -> pa.DataType:
    """The type that `cat` gives the whole column, found with a few arrays in memory."""
    kind = _joined(samples)
    if not pa.types.is_floating(kind) or not any(pa.types.is_integer(a.type) for _, a in samples):
        return kind
    for part in values():  # Integers anywhere may be too large for the float found so far.
        if pa.types.is_integer(part[1].type) and (wider := _joined([*samples, part])) != kind:
            samples, kind = [*samples, part], wider
    return kind


def _joined(parts: Sequence[Part]) -> pa.DataType:
    def read(array: pa.Array) -> TensorDict:
        table = pa.table({"values": array})
        return Fields(list(table.schema), plan_column).read_table(table, copy=False)

    containers = [read(array) for _, array in parts]
    try:
        return to_arrow(cat(containers)).field(0).type
    except (TypeError, ValueError, RuntimeError) as error:
        found = " and ".join(dict.fromkeys(f"{array.type} in {path}" for path, array in parts))
        raise ValueError(
            f"no type holds the values of {found}. Read the files apart and convert them, or "
            "leave the column out with columns=."
        ) from error


def cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """An array in the type that its own was united to."""
    if array.type == kind:
        return array
    if array.null_count == len(array) or (not pa.types.is_floating(kind) and _is_nan(array)):
        return pa.nulls(len(array), kind)
    array = arrays.unwrap(array)
    if pa.types.is_struct(kind) and pa.types.is_struct(array.type):
        own = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
        columns = [(f, cast(own.get(f.name, pa.nulls(len(array))), f.type)) for f in kind]
        return arrays.join_struct(columns, len(array), arrays.validity(array))
    if isinstance(kind, arrays.LISTS) and isinstance(array.type, arrays.LISTS):
        lengths, items = arrays.split_list(array)
        items = cast(items, kind.field(0).type)
        return arrays.join_list(items, lengths, kind, arrays.validity(array))
    if pa.types.is_dictionary(kind) and not pa.types.is_dictionary(array.type):
        array = array.dictionary_encode()
    if pa.types.is_boolean(array.type):
        array = array.cast(pa.uint8())
    if pa.types.is_integer(array.type) and pa.types.is_floating(kind):
        # Arrow's own check refuses large integers even if the float holds them exactly.
        floats = array.cast(kind, safe=False)
        if floats.cast(array.type, safe=False).equals(array):
            return floats
    return array.cast(kind)
