"""A container as a frame: its columns, their labels and the index."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tdinterop import Column, Spec, TensorCollection, TensorDict
from tdinterop.adapters._tables import Mask, as_numpy, converting, entry_of
from tdinterop.adapters.pandas._groups import is_group, unpack
from tdinterop.adapters.pandas._metadata import decode_dtype, from_plain, metadata_of
from tdinterop.adapters.pandas._writing import attrs_of, write


class _Series(NamedTuple):
    """A column or an index level of the frame that is being built."""

    label: Any
    values: Any
    level: int | None = None  # Its place in the index, if it belongs there.
    is_numpy: bool = False  # Whether it is nullable only because it has nulls.


def to_pandas(td: TensorCollection) -> Any:
    """A new DataFrame with a row for each row of any container; a Series if it came from one.

    Several batch dims are flattened, nested keys are joined by dots, and an entry with further
    dims gives an array in each cell.

    Args:
        td: A container on any device. Its specs give back the dtypes, the labels and the index.

    Raises:
        TypeError: If `td` is no container, or has dates in a calendar that pandas lacks.

    Examples:
        >>> to_pandas(TensorDict(name=["Ada", "Bo"], egg={"count": [2, 1]}, batch_size=[2]))
          name  egg.count
        0  Ada          2
        1   Bo          1
    """
    if not isinstance(td, TensorCollection):
        raise TypeError(f"expected a container, got {type(td).__name__}. Use TensorDict(...).")
    shape, names = td.batch_size, td.names
    flat = TensorDict(td)  # A TensorClass may have fields in the place of methods.
    spec = flat.spec()
    metadata = metadata_of(spec)
    flat = flat if len(shape) == 1 else flat.reshape(shape.numel())
    found = _columns(flat, (), np.ones(len(flat), bool))
    columns = [column for column in found if column.level is None]
    levels = sorted((c for c in found if c.level is not None), key=lambda c: c.level or 0)

    rows = pd.RangeIndex(len(flat))
    # With its dtype, or pandas would infer one for objects.
    series = [pd.Series(c.values, rows, dtype=c.values.dtype, copy=False) for c in columns]
    out: Any
    if metadata.get("series") and len(series) == 1:
        out = series[0]
        out.name = columns[0].label
    else:
        out = pd.DataFrame(dict(enumerate(series)), rows, copy=False)
        out.columns = _labels([column.label for column in columns], spec)
    if levels:
        out.index = _index(levels, metadata)
    elif len(shape) > 1:
        out.index = pd.MultiIndex.from_product([range(size) for size in shape], names=names)
    elif shape:
        out.index = rows.rename(names[0])
    out.attrs = attrs_of(spec)
    if metadata.get("unique") and out.index.is_unique:
        out.flags.allows_duplicate_labels = False
    return out


def _columns(td: TensorCollection, path: tuple[str, ...], valid: Mask) -> list[_Series]:
    own = as_numpy(TensorCollection.valid(td))
    valid = valid & own.all(tuple(range(1, own.ndim)))
    columns: list[_Series] = []
    grouped: list[tuple[int, _Series]] = []
    for name in td.keys():  # noqa: SIM118
        with converting(name):
            column = entry_of(td, name)
            if not isinstance(column, Column):
                inner = valid if own.ndim == 1 else np.ones_like(valid)
                columns += _columns(column, (*path, name), inner)
                continue
            spec, metadata = column.spec, metadata_of(column.spec)
            is_matrix = column.follows_rows and column.dtype is not None
            if (
                spec
                and is_group(spec)
                and is_matrix
                and column.shape[1:] == (len(spec.columns or ()),)
            ):
                for place, label, values in unpack(column, spec, valid):
                    grouped.append(
                        (place, _Series(_nested(path, label) if path else label, values))
                    )
                continue
            values = write(column, valid)
        # A key that was renamed since the import is the name that the user wants.
        label = from_plain(spec.label) if spec and metadata.get("key") == name else name
        level = None if path else _level(column)
        label = _nested(path, name) if path else label
        columns.append(_Series(label, values, level, not metadata.keys() & {"type", "backend"}))
    levels = [series for series in columns if series.level is not None]
    columns = [series for series in columns if series.level is None]
    for place, series in sorted(grouped, key=lambda pair: pair[0]):
        columns.insert(place, series)
    return columns + levels


def _nested(path: tuple[str, ...], label: object) -> str:
    return ".".join([*path, str(label)])


def _level(column: Column) -> int | None:
    if column.spec is None or column.spec.role != "index":
        return None
    if "level" in metadata_of(column.spec):
        return int(metadata_of(column.spec)["level"])
    if column.dtype is None and not column.follows_rows:
        return 0
    dims = column.sizes.shape[:-1] if column.is_ragged else column.shape
    return 0 if len(dims) == 1 else None


def _labels(labels: list[Any], spec: Spec | None) -> Any:
    metadata = metadata_of(spec)
    if "columns" not in metadata:
        # A join forgets the types of a MultiIndex's levels if its parts disagree on them.
        if spec and "pandas" in spec.source and {type(label) for label in labels} == {tuple}:
            return pd.Index(labels)
        return pd.Index(labels, dtype=None if labels else "str", tupleize_cols=False)
    is_multi, names, types = metadata["columns"]
    if not is_multi:
        return _typed(labels, types[0]).set_names(from_plain(names))
    # A column that was added since has one part. pandas pads such a label in the same way.
    parts = [label if isinstance(label, tuple) else (label,) for label in labels]
    parts = [(*part, *[""] * (len(types) - len(part))) for part in parts]
    if any(len(part) > len(types) for part in parts):
        return pd.Index(labels, tupleize_cols=False)
    levels = [_typed([part[i] for part in parts], encoded) for i, encoded in enumerate(types)]
    return pd.MultiIndex.from_arrays(levels, names=from_plain(names))


def _typed(labels: list[Any], encoded: Any) -> Any:
    """Column labels in their old dtype, if it holds them all."""
    objects, dtype = pd.Index(labels, dtype=object, tupleize_cols=False), decode_dtype(encoded)
    if isinstance(dtype, pd.CategoricalDtype) and not objects.isin(dtype.categories).all():
        return objects
    with contextlib.suppress(TypeError, ValueError):
        typed = objects.astype(dtype)
        if typed.astype(object).equals(objects):
            return typed
    return objects


def _index(levels: list[_Series], metadata: dict[str, Any]) -> Any:
    parts = [
        pd.Index(c.values, dtype=c.values.dtype, name=c.label, copy=False, tupleize_cols=False)
        for c in levels
    ]
    if len(parts) > 1 or metadata.get("multi_index"):
        pairs = zip(parts, levels, strict=True)
        codes, uniques = zip(*(_factorized(part, c.is_numpy) for part, c in pairs), strict=True)
        return pd.MultiIndex(uniques, codes, names=[part.name for part in parts])
    index: Any = parts[0]
    if index.dtype == "int64" and np.array_equal(index, np.arange(len(index))):
        return pd.RangeIndex(len(index), name=index.name)
    if "freq" in metadata and isinstance(index, (pd.DatetimeIndex, pd.TimedeltaIndex)):
        for freq in (metadata["freq"], "infer"):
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
