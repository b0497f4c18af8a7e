"""Splits that were read apart give one label different codes, which a model cannot know."""

from __future__ import annotations

import warnings
from typing import Any

from tdinterop import Spec, TensorCollection


def _schema(data: Any) -> TensorCollection | None:
    """No rows of a container or a data set, also of one in a Loader or a Subset."""
    if isinstance(data, TensorCollection):
        return data[:0] if data.batch_dims else None
    if isinstance(schema := getattr(data, "schema", None), TensorCollection):
        return schema
    return _schema(data.dataset) if hasattr(data, "dataset") else None


def categoricals(data: Any) -> dict[Any, Spec]:
    """The specs of the entries whose codes say nothing by their order."""
    if (schema := _schema(data)) is None:
        return {}
    keys = TensorCollection.keys(schema, include_nested=True, leaves_only=True)
    specs = {key: TensorCollection.spec(schema, key) for key in keys}
    return {k: s for k, s in specs.items() if s and s.logical == "categorical" and not s.ordered}


def _recoded(data: Any, train: Any) -> dict[Any, Spec]:
    """For each entry whose codes differ, a spec with the training labels and then its new ones."""
    found, known = {}, categoricals(train)
    for key, spec in categoricals(data).items():
        if key in known:
            labels = tuple(dict.fromkeys([*known[key].labels, *spec.labels]))
            if labels[: len(spec.labels)] != spec.labels:
                found[key] = spec.replace(labels=labels)
    return found


def with_codes_of(data: Any, train: Any) -> TensorCollection | None:
    """A template for `data` that gives labels their codes in `train`; None if they have them."""
    specs, schema = _recoded(data, train), _schema(data)
    if schema is None or not specs:
        return None
    template = TensorCollection.clone(schema)
    for key, spec in specs.items():
        TensorCollection.set(template, key, template[key], spec=spec)
    return template


def warn_of_other_codes(operation: str, data: Any, train: Any) -> None:
    """Warn if a label has another code in `data` than in `train`."""
    if keys := list(_recoded(data, train)):
        warnings.warn(
            f"{operation}: the labels of {keys} have other codes here than in the training data. "
            "Use conform(train[:0]), or read this split with like=.",
            stacklevel=3,
        )
