"""A container as a frame: its columns, their labels and the index."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from tdinterop import Spec, TensorCollection, TensorDict
from tdinterop.adapters._tables import naming
from tdinterop.adapters.pandas._notes import from_plain, notes_of, to_dtype
from tdinterop.adapters.pandas._writing import attrs_of, numbers, to_numpy, write


class _Column(NamedTuple):
    label: Any
    values: Any
    level: int | None = None  # Its place in the index, if it belongs there.
    is_numpy: bool = False  # Whether it is nullable only because it has nulls.


def to_pandas(td: TensorCollection) -> Any:
    """A new DataFrame with a row for each row of any container; a Series if it came from one.

    Several batch dims are flattened, nested keys are joined by dots, and an entry with further
    dims gives an array in each cell.
    """
    if not isinstance(td, TensorCollection):
        raise TypeError(f"expected a container, got {type(td).__name__}. Use TensorDict(...).")
    shape, names = td.batch_size, td.names
    flat = TensorDict(td)  # A TensorClass may have fields in the place of methods.
    spec = flat.spec()
    notes = notes_of(spec)
    flat = flat if len(shape) == 1 else flat.reshape(shape.numel())
    found = _columns(flat, (), np.ones(len(flat), bool))
    columns = [column for column in found if column.level is None]
    levels = sorted((c for c in found if c.level is not None), key=lambda c: c.level or 0)

    rows = pd.RangeIndex(len(flat))
    # With its dtype, or pandas would infer one for objects.
    series = [pd.Series(c.values, rows, dtype=c.values.dtype, copy=False) for c in columns]
    out: Any
    if notes.get("series") and len(series) == 1:
        out = series[0]
        out.name = columns[0].label
    else:
        out = pd.DataFrame(dict(enumerate(series)), rows, copy=False)
        out.columns = _labels([column.label for column in columns], notes)
    if levels:
        out.index = _index(levels, notes)
    elif len(shape) > 1:
        out.index = pd.MultiIndex.from_product([range(size) for size in shape], names=names)
    elif shape:
        out.index = rows.rename(names[0])
    out.attrs = attrs_of(spec)
    if notes.get("unique") and out.index.is_unique:
        out.flags.allows_duplicate_labels = False
    return out


def _columns(td: TensorDict, path: tuple[str, ...], valid: Any) -> list[_Column]:
    node: Any = td.get(path) if path else td
    own = to_numpy(td.valid(path or None))
    valid = valid & own.all(tuple(range(1, own.ndim)))
    columns: list[_Column] = []
    grouped: list[tuple[int, _Column]] = []
    for name, entry in TensorCollection.items(node):
        key = (*path, name)
        if isinstance(entry, TensorCollection):
            columns += _columns(td, key, valid if own.ndim == 1 else np.ones_like(valid))
            continue
        spec = td.spec(key)
        notes = notes_of(spec)
        with naming("to_pandas", key, "entry"):
            width = len(notes.get("group", ()))
            if width and isinstance(entry, Tensor) and entry.shape[1:] == (width,):
                grouped += _unpack(td, key, valid, notes)
                continue
            values = write(td, key, valid)
        # A key that was renamed since the import is the name that the user wants.
        label = from_plain(spec.label) if spec and notes.get("key") == name else name
        level = None if path else _level(spec, entry)
        label = _nested(path, name) if path else label
        columns.append(_Column(label, values, level, "type" not in notes))
    levels = [column for column in columns if column.level is not None]
    columns = [column for column in columns if column.level is None]
    for place, column in sorted(grouped, key=lambda pair: pair[0]):
        columns.insert(place, column)
    return columns + levels


def _nested(path: tuple[str, ...], label: Any) -> str:
    return ".".join([*path, str(label)])


def _level(spec: Spec | None, entry: Any) -> int | None:
    if spec is None or spec.role != "index":
        return None
    if "level" in notes_of(spec):
        return int(notes_of(spec)["level"])
    return 0 if len(getattr(entry, "shape", getattr(entry, "batch_size", ()))) == 1 else None


def _unpack(
    td: TensorDict, key: tuple[str, ...], valid: Any, notes: dict[str, Any]
) -> Iterator[tuple[int, _Column]]:
    matrix, items = to_numpy(td[key]), to_numpy(td.valid(key, per="item"))
    for i, (place, label, own, note) in enumerate(notes["group"]):
        values, present = np.ascontiguousarray(matrix[:, i]), valid & items[:, i]
        if str(matrix.dtype) == notes["packed"] != own:
            values = _narrowed(values, present, np.dtype(own))
        label = _nested(key[:-1], from_plain(label)) if key[1:] else from_plain(label)
        yield place, _Column(label, numbers(values, present, to_dtype(note)))


def _narrowed(values: Any, valid: Any, dtype: Any) -> Any:
    """Undo the promotion that packing made, unless maths has made values that need it."""
    with np.errstate(all="ignore"):
        narrow = (values if dtype.kind == "c" else values.real).astype(dtype)
    return narrow if np.array_equal(narrow[valid], values[valid], equal_nan=True) else values


def _labels(labels: list[Any], notes: dict[str, Any]) -> Any:
    if "columns" not in notes:
        return pd.Index(labels, dtype=None if labels else "str", tupleize_cols=False)
    is_multi, names, types = notes["columns"]
    if not is_multi:
        return _typed(labels, types[0]).set_names(from_plain(names))
    # A column that was added since has one part. pandas pads such a label in the same way.
    parts = [label if isinstance(label, tuple) else (label,) for label in labels]
    parts = [(*part, *[""] * (len(types) - len(part))) for part in parts]
    if any(len(part) > len(types) for part in parts):
        return pd.Index(labels, tupleize_cols=False)
    levels = [_typed([part[i] for part in parts], note) for i, note in enumerate(types)]
    return pd.MultiIndex.from_arrays(levels, names=from_plain(names))


def _typed(labels: list[Any], note: Any) -> Any:
    """Column labels in their old dtype, if it holds them all."""
    objects, dtype = pd.Index(labels, dtype=object, tupleize_cols=False), to_dtype(note)
    if isinstance(dtype, pd.CategoricalDtype) and not objects.isin(dtype.categories).all():
        return objects
    with contextlib.suppress(TypeError, ValueError):
        typed = objects.astype(dtype)
        if typed.astype(object).equals(objects):
            return typed
    return objects


def _index(levels: list[_Column], notes: dict[str, Any]) -> Any:
    parts = [
        pd.Index(c.values, dtype=c.values.dtype, name=c.label, copy=False, tupleize_cols=False)
        for c in levels
    ]
    if len(parts) > 1 or notes.get("multi_index"):
        pairs = zip(parts, levels, strict=True)
        codes, uniques = zip(*(_factorized(part, c.is_numpy) for part, c in pairs), strict=True)
        return pd.MultiIndex(uniques, codes, names=[part.name for part in parts])
    index: Any = parts[0]
    if index.dtype == "int64" and np.array_equal(index, np.arange(len(index))):
        return pd.RangeIndex(len(index), name=index.name)
    if "freq" in notes and isinstance(index, (pd.DatetimeIndex, pd.TimedeltaIndex)):
        for freq in (notes["freq"], "infer"):
            with contextlib.suppress(ValueError):  # The rows are no longer that far apart.
                return type(index)(index, freq=freq)
    return index


def _factorized(level: Any, is_numpy: bool) -> tuple[Any, Any]:
    try:
        codes, values = level.factorize(sort=True)
    except TypeError:  # Its values have no order.
        codes, values = level.factorize()
    # A MultiIndex has its nulls in the codes, so a level needs no nullable dtype for them.
    plain = getattr(values.dtype, "numpy_dtype", None) if is_numpy else None
    return codes, values if plain is None else values.astype(plain)
