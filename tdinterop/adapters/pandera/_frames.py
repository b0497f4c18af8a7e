"""A schema for DataFrames on a container: Pandera checks its frame, and we find the rows."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import pandas as pd
import torch
from pandera.config import ValidationDepth, config_context, get_config_context
from pandera.errors import SchemaError, SchemaErrors
from pandera.errors import SchemaErrorReason as Reason
from pandera.pandas import DataFrameSchema, Index, MultiIndex

from tdinterop import TensorCollection, TensorDict
from tdinterop.adapters._tables import Mask
from tdinterop.adapters.pandas import from_pandas, to_pandas

_OF_TYPES = (Reason.DATATYPE_COERCION, Reason.WRONG_DATATYPE)
_KEEP: dict[str, Any] = {"exclude_first": "first", "exclude_last": "last", "all": False}


def invalid_frame_rows(td: TensorCollection, schema: Any) -> torch.Tensor:
    """`invalid_rows` for a DataFrameSchema or a DataFrameModel."""
    df, schema = _frame(td), _keeping_rows(schema)
    for part in _parts(schema):
        for check in part.checks:
            check.n_failure_cases = None  # Pandera fails to count them if labels repeat.
    bad = np.zeros(len(df), bool)
    with config_context(validation_enabled=True, validation_depth=ValidationDepth.SCHEMA_AND_DATA):
        # Of a MultiIndex, Pandera checks the distinct values, which name no rows.
        for place, level in enumerate(getattr(schema.index, "indexes", ())):
            if place < df.index.nlevels:
                values = df.index.get_level_values(
                    level.name if level.name and level.name in df.index.names else place
                )
                bad |= _invalid(pd.DataFrame(index=values), DataFrameSchema(index=level))
                level.checks, level.nullable, level.unique = [], True, False
        if isinstance(schema.index, MultiIndex) and (unique := schema.index.unique):
            names: Any = list(df.index.names) if isinstance(unique, bool) else unique
            bad |= _invalid(df.index.to_frame(index=False), DataFrameSchema(unique=names))
            schema.index.unique = None
        bad |= _invalid(df, schema)
    return torch.from_numpy(bad).reshape(td.batch_size).to(td.device or "cpu")


def _invalid(df: pd.DataFrame, schema: Any) -> Mask:
    bad = np.zeros(len(df), bool)
    while True:
        places = np.flatnonzero(~bad)
        part = df.iloc[places]
        try:
            _check_rows(schema, part, schema.validate(part, lazy=True))
            return bad
        except SchemaErrors as errors:
            _check_rows(schema, part, errors.data)
            found = [(error, _failing(error, errors.data)) for error in errors.schema_errors]
        # One value of a wrong type keeps its column from being coerced and checked.
        mistyped = [rows for error, rows in found if error.reason_code in _OF_TYPES and rows.any()]
        if not mistyped and (whole := [error for error, rows in found if not rows.any()]):
            raise SchemaErrors(schema, whole, part)
        bad[places[np.any(mistyped or [rows for _, rows in found], 0)]] = True
        if not mistyped:
            return bad


def validate_frame(
    td: TensorCollection, schema: Any, *, lazy: bool, inplace: bool, strict: Any
) -> TensorCollection:
    """`validate` for a DataFrameSchema or a DataFrameModel."""
    if not get_config_context().validation_enabled:
        return td
    own = _as_schema(schema)
    schema = _keeping_rows(own)
    schema.strict = schema.strict if strict is None else strict
    if any(part.drop_invalid_rows for part in _parts(own)):
        if inplace or not own.drop_invalid_rows:
            raise ValueError(
                "drop_invalid_rows works for a whole schema, and not in place. Use "
                "td[~invalid_rows(td, schema)]."
            )
        td = td[~invalid_frame_rows(td, schema)]
    df = _frame(td)
    checked = schema.validate(df, lazy=lazy)
    _check_rows(schema, df, checked)
    dropped, changed = _changes(td, df, checked)
    out = td if inplace else TensorCollection.clone(td)
    for key in changed.keys(include_nested=True, leaves_only=True):
        out[key] = changed.column(key)
    for key in dropped:
        del out[key]
    return out


def _as_schema(schema: Any) -> Any:
    return schema if isinstance(schema, DataFrameSchema) else schema.to_schema()


def _parts(schema: Any) -> list[Any]:
    levels = schema.index.indexes if isinstance(schema.index, MultiIndex) else [schema.index]
    return [schema, *schema.columns.values(), *(level for level in levels if level is not None)]


def _keeping_rows(schema: Any) -> Any:
    """A copy that drops no rows: Pandera drops them by label, and so their namesakes too."""
    schema = copy.deepcopy(_as_schema(schema))
    for part in _parts(schema):
        part.drop_invalid_rows = False
    return schema


def _frame(td: TensorCollection) -> pd.DataFrame:
    return pd.DataFrame(df) if isinstance(df := to_pandas(td), pd.Series) else df


def _check_rows(schema: Any, df: pd.DataFrame, parsed: Any) -> None:
    if schema.parsers and not df.index.equals(parsed.index):
        raise ValueError(
            "the schema's parsers drop, reorder or relabel rows, so its result cannot be matched "
            "with the container. Use from_pandas(schema.validate(to_pandas(td)))."
        )


def _failing(error: SchemaError, df: Any) -> Mask:
    """The rows that an error is about, by position, since an index may repeat its labels."""
    rows, schema, passed = np.zeros(len(df), bool), error.schema, error.check_output
    has_rows = isinstance(passed, (pd.Series, pd.DataFrame))
    if has_rows and len(passed) == len(df):
        # A check may sort its result, or give one for each group.
        if not passed.index.equals(df.index) and not isinstance(schema, Index):
            if not (
                passed.index.is_unique and df.index.is_unique and passed.index.isin(df.index).all()
            ):
                return rows
            passed = passed.reindex(df.index)
        rows |= ~np.asarray(pd.DataFrame(passed), bool).all(1)
        return rows
    if error.reason_code == Reason.DUPLICATES and isinstance(schema, DataFrameSchema):
        sets = schema.unique if isinstance(schema.unique[0], list) else [schema.unique]
        for labels in sets:
            if labels := [label for label in labels if label in df]:
                rows |= df.duplicated(labels, keep=_KEEP[schema.report_duplicates]).to_numpy()
        return rows
    if (values := _values(error, df)) is None:
        return rows
    present = values.notna().to_numpy()
    if has_rows and values.index[present].equals(passed.index):  # It skipped the nulls.
        rows[present] = ~np.asarray(passed, bool)
    elif error.reason_code == Reason.SERIES_CONTAINS_NULLS:
        rows |= ~present
    elif error.reason_code == Reason.SERIES_CONTAINS_DUPLICATES:
        rows |= values.duplicated(keep=_KEEP[schema.report_duplicates]).to_numpy()
    elif error.reason_code in _OF_TYPES and isinstance(error.failure_cases, pd.DataFrame):
        rows |= values.isin(error.failure_cases["failure_case"]).to_numpy()
    return rows


def _values(error: SchemaError, df: Any) -> Any:
    """The column or the index that an error is about, if it is about one."""
    name = error.schema.name if error.column_name is None else error.column_name
    if isinstance(error.schema, Index):
        return df.index.to_series() if df.index.nlevels == 1 else None
    is_column = not isinstance(error.schema, DataFrameSchema) and name in df
    return df[name] if is_column and isinstance(df[name], pd.Series) else None


def _changes(td: TensorCollection, df: Any, checked: Any) -> tuple[list[Any], TensorDict]:
    """The keys that the schema filtered out, and the entries that it coerced, filled or added."""
    dropped: list[Any] = []
    changed = TensorDict(batch_size=[len(df)])
    same = {label for label in df if label in checked and checked[label].equals(df[label])}
    is_reindexed = not checked.index.identical(df.index)
    if is_reindexed or same != {*df.columns, *checked.columns}:
        empty = TensorDict(td).reshape(len(df))[:0]
        for key in empty.keys(include_nested=True, leaves_only=True):
            # A group has several labels, and an index none.
            labels = list(_frame(empty.select(key)).columns)
            kept = [label for label in labels if label in checked]
            if same.issuperset(labels):
                continue
            if not kept:
                dropped.append(key)
                continue
            columns = list(getattr(empty.spec(key), "columns", None) or ())
            groups = None
            if len(labels) > 1 or labels == columns:
                # The matrix keeps its own order of the columns.
                places = {label: place for place, label in enumerate(columns)}
                groups = {str(key): sorted(kept, key=lambda label: places.get(label, 0))}
            new = from_pandas(checked[kept], index=False, groups=groups)
            changed[key] = new.column(next(iter(new.keys())))
        added = [label for label in checked if label not in df]
        changed.update(from_pandas(checked[added], index=False))
        if is_reindexed:
            levels = from_pandas(checked[[]])
            keys = [key for key in empty.keys() if getattr(empty.spec(key), "role", "") == "index"]  # noqa: SIM118
            for key, level in zip(keys, levels.keys(), strict=False):
                changed[key] = levels.column(level)
    return dropped, changed.reshape(td.batch_size)
