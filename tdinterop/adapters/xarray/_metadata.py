"""What a spec holds for xarray alone, under `source["xarray"]`. None of it depends on the rows.

A container has `kind` ("Dataset", "DataArray" or "DataTree"), `batch` (the batch dims at the
import) and `name`. A variable has `dims` (all its own, in order) and `batch`, and where they
apply: `key` (the one made up for its name), `sizes` (of objects' other dims), `indexed`, `stacked`
(a MultiIndex's name, levels and attrs), `year_zero`, `categories` (their dtype) and `extension`
(the spec's dtype is one of pandas' own). What may differ between files is in `_storage`.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from tdinterop import Spec, add_key_path


def metadata_of(spec: Spec | None) -> Mapping[str, Any]:
    """Nothing, if the spec is not from xarray."""
    return {} if spec is None else spec.source.get("xarray", {})


def attrs_of(spec: Spec | None) -> dict[Any, Any]:
    """A copy, since a spec is shared and attributes may be lists or arrays."""
    return copy.deepcopy(dict(spec.attrs)) if spec else {}


def as_names(names: Any, what: str) -> tuple[Any, ...]:
    """One name or several, each given once."""
    if not isinstance(names, Iterable):
        raise TypeError(f"expected a name or a list of names as {what}, got {names!r}.")
    found = (names,) if isinstance(names, str) else tuple(names)
    if len(set(found)) != len(found):
        raise ValueError(f"expected each name once in {what}, got {list(found)}.")
    return found


def require(names: Iterable[Any], there: Iterable[Any], what: str) -> None:
    """Refuse an unknown dim or variable, with the error types that xarray has for them."""
    there = list(dict.fromkeys(there))
    for name in names:
        if name not in there:
            error = ValueError if what == "dim" else KeyError
            raise error(f"there is no {what} {name!r}. The {what}s are {there}.")


class KeyInErrors:
    """A block whose errors are about one entry. A number that does not fit is a ValueError."""

    def __init__(self, *path: str) -> None:
        self._path = path

    def __enter__(self) -> None:
        pass

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OverflowError):
            converted = ValueError(str(error))
            add_key_path(converted, *self._path)
            raise converted from error
        if isinstance(error, (TypeError, ValueError)):
            add_key_path(error, *self._path)
