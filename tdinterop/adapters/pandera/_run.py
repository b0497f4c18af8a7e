"""One validation of one container, which yields Pandera's errors as it finds them."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from pandera.api.checks import Check
from pandera.engines.tensordict_engine import Engine
from pandera.errors import SchemaError, SchemaWarning
from pandera.errors import SchemaErrorReason as Reason
from pandera.tensordict import TensorDictSchema
from torch import Tensor

from tdinterop import Column, TensorCollection
from tdinterop.adapters.pandera._builtins import over_present, present
from tdinterop.adapters.pandera._checks import bad_rows, bad_values, is_builtin
from tdinterop.adapters.pandera._coercion import cast_entry, lost_values
from tdinterop.adapters.pandera._target import (
    Path,
    Target,
    any_within,
    either,
    leaves,
    spread,
    to_path,
)

Errors = Iterator[SchemaError]
_SHOWN = 10


class Run:
    """An error's `check_output` is true on the rows that pass, or None if the entry fails whole."""

    def __init__(self, td: TensorCollection, schema: TensorDictSchema, strict: Any) -> None:
        self.source, self.td, self.schema = td, td, schema
        self.options = schema.metadata or {}
        self.strict = self.options.get("strict", False) if strict is None else strict
        if self.strict not in (True, False, "filter"):
            raise ValueError(f"expected strict=True, False or 'filter', got {self.strict!r}.")
        shared: dict[Path, Tensor | None] = {}
        self.targets: dict[Any, Target] = {}
        self.dtypes: dict[Any, torch.dtype] = {}
        for key, part in schema.keys.items():
            # `get` is the quicker, but a single row may hold None.
            if td.get(key) is not None or key in td:
                self.targets[key] = Target(td, key, shared)
                if part.dtype is not None:
                    self.dtypes[key] = part.dtype.type  # type: ignore[attr-defined,unused-ignore]
        if schema.dtype is not None:
            dtype = Engine.dtype(schema.dtype).type  # type: ignore[attr-defined,unused-ignore]
            for target in leaves(td):
                if target.is_plain:
                    self.targets[target.key], self.dtypes[target.key] = target, dtype
        self.casts: dict[Any, Column] = {}
        self.dropped: list[Any] = []
        self.sizes: dict[str, list[tuple[Any, int | Tensor]]] = {}

    def apply(self, td: TensorCollection) -> TensorCollection:
        """Make the schema's changes to `td`."""
        for key in self.dropped:
            del td[key]
        for key, column in self.casts.items():
            td[key] = column
        return td

    def parse(self) -> Errors:
        """Filter and coerce, in a copy, so that a failure leaves the source as it was."""
        if self.strict == "filter":
            self.dropped = self._extra_keys()
        for key, dtype in list(self.dtypes.items()):
            target, part = self.targets[key], self.schema.keys.get(key)
            wanted = self.schema.coerce or (part is not None and part.coerce)
            if not wanted or target.numbers is None or target.numbers.dtype == dtype:
                continue
            del self.dtypes[key]
            name, problem = f"coerce_dtype('{dtype}')", f"cannot become {dtype}"
            if target.logical is not None or (not target.has_rows and target.nulls is not None):
                what = f"is a {target.logical}" if target.logical else "has NaN and no rows"
                if target.logical is not None or not dtype.is_floating_point:
                    text = f"{what}, and {problem}. Ask for {target.numbers.dtype}."
                    yield self._error(Reason.DATATYPE_COERCION, name, key, text)
                    continue
            if (lost := lost_values(target, dtype)) is not None:
                text = f"{problem} without loss"
                yield self._located(Reason.DATATYPE_COERCION, name, target, text, lost)
            elif key not in self.dropped:
                self.casts[key] = cast_entry(target, dtype)
        if self.casts or self.dropped:
            self.td = self.apply(self.td.copy())
            self.targets.update({key: Target(self.td, key) for key in self.casts})

    def structure(self) -> Errors:
        """Keys, dtypes, shapes and nulls: what Pandera counts as the schema's own level."""
        schema = self.schema
        if schema.batch_size is not None and not _matches(self.td.batch_size, schema.batch_size):
            yield from self._shape(None, list(self.td.batch_size), schema.batch_size)
        for key, part in schema.keys.items():
            if part.required and key not in self.targets:
                keys = list(self.td.keys(include_nested=True, leaves_only=True))
                text = f"is missing from {keys!r:.300}. Add it, or pass required=False."
                yield self._error(Reason.COLUMN_NOT_IN_DATAFRAME, "key_in_container", key, text)
        for key in self._extra_keys() if self.strict is True else ():
            text = "is not in the schema, which is strict. Declare it, or use strict='filter'."
            yield self._error(Reason.COLUMN_NOT_IN_SCHEMA, "key_in_schema", key, text)
        for key, target in self.targets.items():
            dtype = self.dtypes.get(key)
            actual = type(target.entry).__name__ if target.numbers is None else target.numbers.dtype
            if dtype is not None and actual != dtype:
                fix = "Leave out the dtype" if target.numbers is None else "Cast it, or coerce"
                text = f"expected dtype {dtype}, got {actual}. {fix}."
                yield self._error(Reason.WRONG_DATATYPE, f"dtype('{dtype}')", key, text)
            if key not in schema.keys:
                continue
            part, is_dense = schema.keys[key], target.counts is None
            if part.shape is not None and not (is_dense and _matches(target.shape, part.shape)):
                yield from self._shape(key, target.sizes(), part.shape)
            if not part.nullable and (target.nulls is not None or target.null_rows is not None):
                yield self._has_nulls(target)

    def _has_nulls(self, target: Target) -> SchemaError:
        rows = None if target.nulls is None else target.locate(target.nulls)[0]
        if target.null_rows is not None:  # A null list has no values to be found by.
            rows = either(rows, any_within(target.null_rows, self.td.ndim))
        text = "is not nullable, and has nulls"
        return self._error(Reason.SERIES_CONTAINS_NULLS, "not_nullable", target.key, text, rows)

    def _shape(self, key: Any, sizes: list[int | Tensor], expected: Any) -> Errors:
        if len(sizes) == len(expected):
            rows, problem, is_whole = None, "", False
            for size, wanted in zip(sizes, expected, strict=True):
                if wanted is None:
                    continue
                others: list[tuple[Any, Any]] = [(None, wanted)]
                if isinstance(wanted, str):
                    seen = self.sizes.setdefault(wanted, [])
                    # A later ragged entry may have a size for a row that the first left null.
                    others = [o for i, o in enumerate(seen) if not i or isinstance(o[1], Tensor)]
                    seen.append((key, size))
                for owner, other in others:
                    differs = _differs(size, other)
                    if differs is False:
                        continue
                    if isinstance(wanted, str):
                        source = "the batch size" if owner is None else repr(owner)
                        problem = f", with {wanted!r} as in {source}"
                    if differs is True:
                        is_whole = True
                    else:
                        rows = either(rows, any_within(differs, self.td.ndim))
            if rows is None and not is_whole:
                return
            rows = None if is_whole else rows
        else:
            rows, problem = None, ""
        name = "batch_size" if key is None else "shape"
        shown = ", ".join("*" if isinstance(size, Tensor) else str(size) for size in sizes)
        text = f"expected {name} {tuple(expected)}{problem}, got [{shown}]"
        text += "." if rows is None else ""
        yield self._error(Reason.WRONG_DATATYPE, f"{name}({tuple(expected)})", key, text, rows)

    def values(self) -> Errors:
        """Every Check."""
        for key, part in self.schema.keys.items():
            if key in self.targets:
                if key in self.options.get("unique", ()):
                    yield from self._unique(self.targets[key])
                for index, check in enumerate(part.checks):
                    if error := self._check(self.targets[key], check, index):
                        yield error
        checks = self.schema.checks or []
        for index, check in enumerate([checks] if isinstance(checks, Check) else checks):
            targets = [t for t in leaves(self.td) if t.is_plain] if is_builtin(check) else [None]
            if not targets:
                text = f"has no plain numbers for {check.name}. Put the check on a key."
                yield self._error(Reason.CHECK_ERROR, check, None, text)
            for target in targets:
                if error := self._check(target, check, index):
                    yield error

    def _unique(self, target: Target) -> Errors:
        values = present(target)
        counts = collections.Counter(values)
        if len(counts) < len(values):
            bad = over_present(target, [counts[value] > 1 for value in values])
            reason = Reason.SERIES_CONTAINS_DUPLICATES
            yield self._located(reason, "field_uniqueness", target, "has duplicates", bad)

    def _check(self, target: Target | None, check: Check, index: int) -> SchemaError | None:
        key = None if target is None else target.key
        try:
            bad = bad_rows(self.td, check) if target is None else bad_values(target, check)
        except Exception as cause:
            text = f"could not be checked by {check.name}: {type(cause).__name__}: {cause}."
            error = self._error(Reason.CHECK_ERROR, check, key, text)
            error.__cause__ = cause
        else:
            if bad is None:
                return None
            text = f"failed {check.error or check.name}"
            if target is None:
                rows = bad if bad.ndim == self.td.ndim else None
                error = self._error(Reason.DATAFRAME_CHECK, check, key, text, rows)
            else:
                error = self._located(Reason.DATAFRAME_CHECK, check, target, text, bad)
            if check.raise_warning:
                warnings.warn(str(error), SchemaWarning, stacklevel=2)
                return None
        error.check_index = index
        return error

    def _extra_keys(self) -> list[Any]:
        declared = {to_path(key) for key in self.schema.keys}
        parents = {path[:depth] for path in declared for depth in range(1, len(path))}
        extra = []
        for key in self.td.keys(include_nested=True):
            path, spec = to_path(key), TensorCollection.spec(self.td, key)
            is_index = spec is not None and spec.role == "index"
            is_listed = path in declared or path in parents
            if not is_listed and not is_index and (len(path) == 1 or path[:-1] in parents):
                extra.append(key)
        return extra

    def _located(
        self, reason: Reason, check: Any, target: Target, text: str, bad: Tensor
    ) -> SchemaError:
        return self._error(reason, check, target.key, text, *target.locate(bad))

    def _error(
        self,
        reason: Reason,
        check: Any,
        key: Any,
        text: str,
        rows: Tensor | None = None,
        values: list[Any] | None = None,
    ) -> SchemaError:
        index: list[Any] = []
        if rows is not None:
            found = rows.nonzero()
            index = found[:, 0].tolist() if rows.ndim == 1 else list(map(tuple, found.tolist()))
        values = values or [None] * len(index)
        if reason in (Reason.COLUMN_NOT_IN_DATAFRAME, Reason.COLUMN_NOT_IN_SCHEMA):
            cases: dict[str, Any] = {"index": [], "failure_case": [key], "n_failure_cases": 1}
        else:
            limit = getattr(check, "n_failure_cases", None)
            cases = {"index": index[:limit], "failure_case": values[:limit]}
            cases["n_failure_cases"] = len(index) or 1
        if rows is not None and rows.ndim:
            text += f" in {len(index)} of {rows.numel()} rows: {_listing(index)}"
        if any(value is not None for value in values):
            text += f", with {_listing(values)}"
        subject = "The container" if key is None else f"Key {key!r}"
        return SchemaError(  # type: ignore[no-untyped-call]
            self.schema,
            self.source,
            f"{subject} {text}",
            failure_cases=cases,
            check=check,
            check_output=None if rows is None else ~rows,
            reason_code=reason,
            column_name=key,
        )


def _matches(shape: tuple[int, ...], expected: Any) -> bool:
    """The usual case: no size is named, and none is wrong."""
    for size, wanted in zip(shape, expected):  # noqa: B905
        if wanted is not None and wanted != size:
            return False
    return len(shape) == len(expected)


def _differs(size: int | Tensor, other: int | Tensor) -> Tensor | bool:
    if not isinstance(size, Tensor) and not isinstance(other, Tensor):
        return bool(size != other)
    short, long = sorted(map(torch.as_tensor, (size, other)), key=Tensor.dim)
    if short.shape != long.shape[: short.ndim]:
        return True
    short = spread(short, long.shape)
    differs = (short != long) & (short >= 0) & (long >= 0)
    return differs if differs.any() else False


def _listing(items: list[Any]) -> str:
    shown = ", ".join(f"{item!r:.80}" for item in items[:_SHOWN])
    return f"[{shown}, ...]" if len(items) > _SHOWN else f"[{shown}]"
