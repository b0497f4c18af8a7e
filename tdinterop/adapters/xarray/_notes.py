"""What a spec holds for xarray alone, under `source["xarray"]`. None of it depends on the rows.

A container has `kind` ("Dataset", "DataArray" or "DataTree"), `batch` (the batch dims at the
import), `name` and `encoding`. A variable has `dims` (all its own, in order), `batch` and
`encoding`, and where they apply: `key` (the one made up for its name), `sizes` (of objects' other
dims), `indexed`, `stacked` (a MultiIndex's name, levels and attrs), `year_zero`, `categories`
(their dtype) and `extension` (the spec's dtype is one of pandas' own).
"""

from __future__ import annotations

import contextlib
import copy
import importlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tdinterop import Spec

_CODEC = "tdinterop codec"


def notes_of(spec: Spec | None) -> Mapping[str, Any]:
    """Nothing, if the spec is not from xarray."""
    return {} if spec is None else spec.source.get("xarray", {})


def attrs_of(spec: Spec | None) -> dict[Any, Any]:
    """A copy, since a spec is shared and attributes may be lists or arrays."""
    return copy.deepcopy(dict(spec.attrs)) if spec else {}


def to_plain(encoding: Any) -> Any:
    """A copy of an encoding with zarr's codecs as their settings, which save without pickle."""
    if isinstance(encoding, dict):
        return {name: to_plain(value) for name, value in encoding.items()}
    if type(encoding) in (tuple, list):
        return type(encoding)(map(to_plain, encoding))
    library = type(encoding).__module__.partition(".")[0]
    if library in ("zarr", "numcodecs") and hasattr(encoding, "to_dict"):
        settings = encoding.to_dict()
        if settings == {"name": "bytes"}:  # Or from_dict would give it this machine's byte order.
            settings["configuration"] = {"endian": None}
        return {_CODEC: ("zarr", settings)}
    if library == "numcodecs":
        return {_CODEC: (library, encoding.get_config())}
    return copy.deepcopy(encoding)


def from_plain(encoding: Any) -> Any:
    """The reverse of `to_plain`. Where zarr is not installed, a codec stays as its settings."""
    if type(encoding) in (tuple, list):
        return type(encoding)(map(from_plain, encoding))
    if not isinstance(encoding, dict):
        return copy.deepcopy(encoding)
    if _CODEC not in encoding:
        return {name: from_plain(value) for name, value in encoding.items()}
    library, settings = copy.deepcopy(encoding[_CODEC])
    with contextlib.suppress(ImportError):
        if library == "numcodecs":
            return importlib.import_module("numcodecs").get_codec(settings)
        registry = importlib.import_module("zarr.registry")
        return registry.get_codec_class(settings["name"]).from_dict(settings)
    return settings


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


@contextlib.contextmanager
def blaming(what: str) -> Iterator[None]:
    """Say which variable an error is about."""
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        cls = TypeError if isinstance(error, TypeError) else ValueError
        raise cls(f"{what}: {error}") from error
