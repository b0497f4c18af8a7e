"""A frame as a container: its keys, groups, index and attributes."""

from __future__ import annotations

import contextlib
import copy as copying
import itertools
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeVar, overload

import numpy as np
import pandas as pd
import torch
from pandas.tseries.frequencies import to_offset

from tdinterop import Column, Spec, TensorCollection, TensorDict
from tdinterop.adapters._tables import converting
from tdinterop.adapters.pandas._groups import is_group, pack
from tdinterop.adapters.pandas._metadata import (
    encode_dtype,
    from_plain,
    metadata_of,
    to_plain,
    with_metadata,
)
from tdinterop.adapters.pandas._reading import read, recode, rows_of

_C = TypeVar("_C", bound=TensorCollection)


@overload
def from_pandas(
    df: pd.DataFrame | pd.Series,
    *,
    columns: Iterable[Hashable] | None = None,
    index: bool = True,
    groups: Mapping[str, Iterable[Hashable]] | None = None,
    categories: TensorCollection | None = None,
    like: None = None,
    copy: bool = True,
) -> TensorDict: ...
@overload
def from_pandas(
    df: pd.DataFrame | pd.Series,
    *,
    columns: Iterable[Hashable] | None = None,
    index: bool = True,
    groups: Mapping[str, Iterable[Hashable]] | None = None,
    like: _C,
    copy: bool = True,
) -> _C: ...
def from_pandas(
    df: pd.DataFrame | pd.Series,
    *,
    columns: Iterable[Hashable] | None = None,
    index: bool = True,
    groups: Mapping[str, Iterable[Hashable]] | None = None,
    categories: TensorCollection | None = None,
    like: TensorCollection | None = None,
    copy: bool = True,
) -> TensorCollection:
    """A container with a row for each row of `df`, and an entry for each column.

    Args:
        df: A DataFrame or a Series. It is not changed.
        columns: The labels of the columns to take, in order. Those in `groups` are taken too.
        index: Whether to keep the index, as entries under its names or "index".
        groups: For each key, the columns of numbers, bools or categoricals to pack into a matrix.
        categories: A container whose categorical entries give the codes for the same keys here.
        like: A template, such as `train[:0]`, that the result is conformed to. It also gives the
            groups, and the index is left out if it has none or `index` is false.
        copy: If false, numbers share the frame's memory where they can.

    Raises:
        TypeError: If a column has a dtype that cannot be kept, or that a group cannot hold.
        KeyError: If `columns` or `groups` names a column that `df` lacks, or the keys are not
            those of `like`.
        ValueError: If a column has a label that `like` or `categories` lacks, if both of those
            are given, or if groups overlap or would round an integer.
        RuntimeError: If a dtype of `like` cannot hold a column's values.

    Examples:
        >>> import pandas as pd
        >>> train = from_pandas(pd.DataFrame({"pet": pd.Categorical(["cat", "dog"])}))
        >>> from_pandas(pd.DataFrame({"pet": ["dog"]}), like=train[:0])["pet"]
        tensor([1])
    """
    if not isinstance(df, (pd.DataFrame, pd.Series)):
        raise TypeError(f"expected a DataFrame or a Series, got {type(df).__name__}.")
    option, model = ("categories=", categories) if like is None else ("like=", like)
    if like is not None and categories is not None:
        raise ValueError("like= gives the codes too. Leave out categories=.")
    if model is not None and not isinstance(model, TensorCollection):
        raise TypeError(
            f"expected a container for {option}, got {type(model).__name__}. "
            "Pass what from_pandas gave for the other table. Call a TensorDictParams for its own."
        )
    specs = {} if model is None else _specs(model)
    if like is not None:
        levels = [key for key, spec in specs.items() if spec and spec.role == "index"]
        like = like if index or not levels else TensorCollection.exclude(like, *levels)
        index = index and bool(levels)
        groups = _groups_of(specs) if groups is None else groups
    found: list[tuple[Any, Any]] = (
        [(df.name, df)] if isinstance(df, pd.Series) else list(df.items())
    )
    labels = [label for label, _ in found]
    members = {key: _find(labels, part, f"groups[{key!r}]") for key, part in (groups or {}).items()}
    group_of = {place: key for key, places in members.items() for place in places}
    chosen = list(range(len(found))) if columns is None else _find(labels, columns, "columns")
    chosen += sorted(group_of.keys() - chosen)
    own = {labels[p] for p in chosen if p not in group_of and isinstance(labels[p], str)}
    _check_groups(members, labels, own)
    keys, td = _Keys(own, set(members)), TensorDict(batch_size=[len(df)])

    matched: list[str] = []

    def put(key: str, label: Hashable, column: Column, spec: Spec | None) -> None:
        if not (isinstance(label, str) and label == key):
            spec = with_metadata(spec, {"key": key}, label=to_plain(label))
        td[key] = column if spec is column.spec else column.replace(spec=spec)

    def convert(key: str, values: Any) -> Column:
        if (spec := specs.get(key)) is not None and spec.logical == "categorical":
            matched.append(key)
            return recode(values, spec, option)
        if like is None and key in specs and isinstance(values.dtype, pd.CategoricalDtype):
            raise ValueError(
                "is categorical, but its entry in categories= is not, so the codes would not "
                "agree. Give both tables' columns the category dtype."
            )
        return read(values, copy)

    for place in chosen:
        label, values = found[place]
        if place not in group_of:
            key = keys.for_column(label)
            with converting(key):
                column = convert(key, values)
                put(key, label, column, column.spec)
        elif (key := group_of[place]) not in td:
            parts = [(chosen.index(p), *found[p]) for p in members[key]]
            td[key] = pack(key, parts, specs.get(key), option)
            matched += [key] * ("labels" in metadata_of(specs.get(key)))
    for level, name in enumerate(df.index.names if index else []):
        key = keys.free(name, "index" if df.index.nlevels == 1 else f"index_{level}")
        with converting(key):
            values, rows = _level(df.index, level)
            # pandas shares and caches an index, so a write to its memory would corrupt frames.
            column = convert(key, values if copy else values.copy(deep=True))
            if rows is not None:
                column = Column(column.data, spec=column.spec, valid_rows=rows)
            put(key, name, column, with_metadata(column.spec, {"level": level}, role="index"))
    if categories is not None and not matched:
        own_codes = [
            key
            for key, spec in _specs(td).items()
            if spec and (spec.labels or "labels" in metadata_of(spec))
        ]
        if own_codes:
            raise ValueError(
                f"categories= has no categorical entry for any of {own_codes}, only the keys "
                f"{list(categories.keys())}. Pass the container that holds them at its top level."
            )
    try:
        td.set_spec(_frame_spec(df, index))
    except TypeError as error:
        raise TypeError(f"from_pandas: the frame's column labels or attrs: {error}") from error
    return td if like is None else td.conform(like)


def _specs(td: TensorCollection) -> dict[Any, Spec | None]:
    # Through the class, since a TensorClass's field may hide a method.
    return {key: TensorCollection.spec(td, key) for key in TensorCollection.keys(td)}


def _groups_of(specs: dict[Any, Spec | None]) -> dict[str, list[Hashable]]:
    return {
        key: from_plain(list(spec.columns or ()))
        for key, spec in specs.items()
        if spec is not None and is_group(spec)
    }


class _Keys:
    """Gives each label a string of its own. A column whose label is one has first claim to it."""

    def __init__(self, claimed: set[str], used: set[str]) -> None:
        self.claimed, self.used = claimed, used

    def for_column(self, label: Hashable) -> str:
        if isinstance(label, str) and label not in self.used:
            self.used.add(label)
            return str(label)
        return self.free(label, "values")

    def free(self, label: Hashable, unnamed: str) -> str:
        parts = label if isinstance(label, tuple) else (label,)
        stem = unnamed if label is None else ".".join(map(str, parts))
        options = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(1)))
        key = next(key for key in options if key not in self.used and key not in self.claimed)
        self.used.add(key)
        return key


def _find(labels: list[Any], wanted: Iterable[Hashable], argument: str) -> list[int]:
    places: dict[Any, list[int]] = {}
    for place, label in enumerate(labels):
        places.setdefault(label, []).append(place)
    wanted = [wanted] if isinstance(wanted, str) else list(dict.fromkeys(wanted))
    if unknown := [label for label in wanted if label not in places]:
        raise KeyError(f"{argument} names {unknown}, but the columns are {labels!r:.400}.")
    return [place for label in wanted for place in places[label]]


def _check_groups(members: dict[str, list[int]], labels: list[Any], own: set[str]) -> None:
    seen: set[int] = set()
    for key, places in members.items():
        if not isinstance(key, str) or key in own:
            raise ValueError(
                f"group {key!r}: expected a string that no other column has. Rename it."
            )
        if not places:
            raise ValueError(f"group {key!r}: expected some columns. Name them, or leave it out.")
        if twice := [labels[place] for place in places if place in seen]:
            raise ValueError(f"group {key!r}: {twice} are in another group too. Keep them in one.")
        seen.update(places)


def _level(index: Any, level: int) -> tuple[Any, torch.Tensor | None]:
    if isinstance(index, pd.MultiIndex):
        values, codes = index.levels[level], np.asarray(index.codes[level])
        # pandas would make floats of integers with a gap, and round them.
        if isinstance(values.dtype, np.dtype) and values.dtype.kind in "biu" and len(values):
            return values.take(codes), rows_of(codes < 0)
    return index.get_level_values(level), None


def _frame_spec(df: pd.DataFrame | pd.Series, index: bool) -> Spec | None:
    """None for an ordinary frame, which then joins with any other."""
    metadata: dict[str, Any] = {}
    if isinstance(df, pd.Series):
        metadata["series"] = True
    else:
        labels = df.columns
        is_multi = isinstance(labels, pd.MultiIndex)
        is_plain = labels.name is None and tuple not in map(type, labels.tolist())
        if is_multi or not is_plain or labels.dtype != pd.Index(["a"]).dtype:
            types = [encode_dtype(level.dtype) for level in getattr(labels, "levels", [labels])]
            metadata["columns"] = (is_multi, to_plain(list(labels.names)), types)
    if index and isinstance(df.index, pd.MultiIndex) and df.index.nlevels == 1:
        metadata["multi_index"] = True
    if index and isinstance(df.index, (pd.DatetimeIndex, pd.TimedeltaIndex)):
        with contextlib.suppress(ValueError):  # Not every offset has a name.
            if df.index.freq is not None and to_offset(df.index.freq.freqstr) == df.index.freq:
                metadata["freq"] = df.index.freq.freqstr
    if not df.flags.allows_duplicate_labels:
        metadata["unique"] = True
    if not (metadata or df.attrs):
        return None
    attrs = to_plain(copying.deepcopy(dict(df.attrs)))
    return Spec(attrs=attrs, source={"pandas": metadata} if metadata else {})
