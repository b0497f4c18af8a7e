"""The names of Hugging Face's ClassLabel columns, which Parquet has only in its metadata."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tdinterop.adapters.arrow import _arrays as arrays

# By a column and the structs' fields inside it. Lists are passed through.
Names = Mapping[tuple[str, ...], list[str]]


def class_names(schema: pa.Schema) -> Names:
    """The names of the codes in each column that still has integers."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
    except (KeyError, TypeError, ValueError):
        return {}
    return dict(_find(features, pa.struct(list(schema)), ()))


def _find(
    feature: Any, kind: pa.DataType, path: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    if isinstance(feature, list) and feature:
        yield from _find(feature[0], kind, path)
    elif not isinstance(feature, dict):
        return
    elif feature.get("_type") in ("List", "LargeList", "Sequence"):
        yield from _find(feature.get("feature"), kind, path)
    elif arrays.is_list(kind):
        yield from _find(feature, kind.value_type, path)
    elif pa.types.is_struct(kind):
        for field in kind:
            yield from _find(feature.get(field.name), field.type, (*path, field.name))
    elif feature.get("_type") == "ClassLabel" and pa.types.is_integer(kind):
        names = feature.get("names")
        if isinstance(names, list) and names:
            yield path, list(map(str, names))


def check_class_names(schemas: Sequence[tuple[str, pa.Schema]]) -> None:
    """Refuse files in which one code has two meanings."""
    seen: dict[tuple[str, ...], tuple[str, list[str]]] = {}
    for file, schema in schemas:
        for path, names in class_names(schema).items():
            first, theirs = seen.setdefault(path, (file, names))
            if names != theirs:
                raise ValueError(
                    f"the files differ in the ClassLabel names of {'.'.join(path)!r}: {theirs[:8]} "
                    f"in {first}, and {names[:8]} in {file}. Read them with "
                    "tdinterop.data.open_dataset(), which unites labels."
                )


def with_labels(array: pa.Array, names: Names, path: tuple[str, ...]) -> pa.Array:
    """An array with dictionaries in place of its ClassLabel codes. The code -1 is a null."""
    if not any(each[: len(path)] == path for each in names):
        return array
    kind, valid = array.type, arrays.validity(array)
    if pa.types.is_struct(kind):
        pairs = zip(kind, array.flatten(), strict=True)
        inner = [(field, with_labels(own, names, (*path, field.name))) for field, own in pairs]
        fields = [(field.with_type(own.type), own) for field, own in inner]
        return arrays.join_struct(fields, len(array), valid)
    if arrays.is_list(kind):
        lengths, items = arrays.split_list(array)
        items = with_labels(items, names, path)
        item, is_large = kind.value_field.with_type(items.type), pa.types.is_large_list(kind)
        kind = pa.large_list(item) if is_large else pa.list_(item, getattr(kind, "list_size", -1))
        return arrays.join_list(items, lengths, kind, valid)
    labels, codes = names[path], arrays.numbers(array).astype(np.int64)
    codes = codes if valid is None else np.where(valid, codes, -1)
    if len(set(labels)) < len(labels):
        raise ValueError("its ClassLabel has a name twice. Give each class its own.")
    if len(wrong := codes[(codes < -1) | (codes >= len(labels))]):
        raise ValueError(f"its ClassLabel has {len(labels)} names, and none for {wrong[0]}.")
    indices = pa.array(codes.astype(np.int32), mask=codes < 0)
    return pa.DictionaryArray.from_arrays(indices, pa.array(labels, pa.string()))
