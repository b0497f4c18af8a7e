"""The Json feature, for dicts whose keys differ, as a chat's tool calls do.

An Arrow struct would give every dict every key, and a chat template would then print the Nones.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

import datasets
import pyarrow as pa

from tdinterop import Column, Spec
from tdinterop.adapters.arrow._objects import from_objects
from tdinterop.adapters.arrow._reading import Objects

LISTS = (datasets.List, datasets.LargeList)
_JSON: Any = getattr(datasets, "Json", ())  # Datasets 4.0 lacks it.
_DECODED = {"json": "decoded"}  # Release 0.1 stored the text, under the same feature.


def has_json(feature: Any) -> bool:
    """Whether Datasets would parse JSON anywhere in this feature."""
    if isinstance(feature, dict):
        return any(map(has_json, feature.values()))
    if isinstance(feature, LISTS):
        return has_json(feature.feature)
    return isinstance(feature, _JSON) and bool(feature.decode)


class JsonReader:
    """Python objects, with the JSON text in them parsed."""

    def __init__(self, field: pa.Field, feature: Any, source: dict[str, Any]) -> None:
        self._texts, self._feature = Objects(field), feature
        self._spec = Spec(source=source | _DECODED)

    def read(self, array: pa.Array, copy: bool) -> Column:
        """The column, in which a null is None and is masked as well."""
        texts = self._texts.read(array, copy)
        rows = [_map_json(json.loads, self._feature, row) for row in texts.objects or ()]
        valid = texts.valid_rows if texts.has_nulls else None
        return Column(objects=rows, spec=self._spec, valid_rows=valid)


def write_json(column: Column, original: Any) -> tuple[pa.Array, Any] | None:
    """The array and the feature of objects that came from JSON or need it. None for others."""
    if column.dtype is not None or not column.follows_rows or len(column.shape) != 1 or not _JSON:
        return None
    rows, features = column.tolist(), []
    if column.spec is not None and column.spec.source.get("json") == _DECODED["json"]:
        features.append(original)
    if features or _has_uneven_dicts(rows):
        are_lists = all(row is None or isinstance(row, list) for row in rows)
        features.append(datasets.List(_JSON()) if are_lists else _JSON())
    for feature in features:
        field = datasets.Features(x=feature).arrow_schema.field(0)
        try:
            array = from_objects([_map_json(_to_text, feature, row) for row in rows], field)
        except (TypeError, ValueError):
            continue
        if array.type == field.type:
            return array, feature
    return None


def _map_json(function: Callable[[Any], Any], feature: Any, value: Any) -> Any:
    if value is None or not has_json(feature):
        return value
    if isinstance(feature, dict):
        if not isinstance(value, dict) or value.keys() != feature.keys():
            raise TypeError(f"expected a dict with the keys {list(feature)}.")
        return {key: _map_json(function, feature[key], item) for key, item in value.items()}
    if isinstance(feature, LISTS):
        if not isinstance(value, list):
            raise TypeError("expected a list.")
        return [_map_json(function, feature.feature, item) for item in value]
    return function(value)


def _to_text(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    if json.loads(text) != value:
        raise ValueError("JSON would change it, as it does tuples and keys that are no strings.")
    return text


def _has_uneven_dicts(values: Sequence[Any], in_dict: bool = False) -> bool:
    """Whether dicts in one place differ in their keys, or in the types of their values."""
    present = [value for value in values if value is not None]
    types = set(map(type, present))
    if types == {list}:
        return _has_uneven_dicts([item for value in present for item in value], in_dict)
    if types == {dict}:
        return len(set(map(tuple, present))) > 1 or any(
            _has_uneven_dicts([value[key] for value in present], True) for key in present[0]
        )
    return len(types) > 1 and (in_dict or dict in types)
