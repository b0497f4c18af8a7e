"""Errors, and the one place that adds the operation and the key path to a message.

Code that raises says only what is wrong and how to fix it. Each walk calls `add_key_path` as the
error passes through it, and the operation is read off the stack, so calls that succeed pay nothing.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterable
from typing import Any

from tdinterop._keys import Path, to_key, to_path

_OPERATIONS = {
    "__init__": "construction",
    "__new__": "construction",
    "__getitem__": "indexing",
    "__getitems__": "indexing",
    "__setitem__": "assignment",
    "__set__": "assignment",
    "__delitem__": "del",
    "__call__": "collate",
    "__iter__": "iteration",
}
_UNNAMED = (__name__, "contextlib")
_PLAIN_MESSAGE = (RuntimeError, TypeError, ValueError, IndexError, OverflowError)


class Error(Exception):
    """The base of this package's errors. Users catch the built-in that each one extends."""

    def __init__(self, message: str, path: Path = ()) -> None:
        super().__init__(message)
        add_key_path(self, *path)

    def __reduce__(self) -> tuple[Any, ...]:
        # Not through __init__, which would name the operation again.
        return _restore, (type(self), self.args)

    def __str__(self) -> str:
        # KeyError would show its message in quotes.
        return str(self.args[0])


class BatchError(Error, RuntimeError):
    """Sizes, kinds or values do not fit together."""


class LockedError(Error, RuntimeError):
    """A container or an entry cannot be written."""


class EntryKeyError(Error, KeyError):
    """A key is missing, or cannot be used."""


class KeysDifferError(Error, KeyError, RuntimeError):
    """Containers that are joined have different keys: both a missing key and a batch mismatch."""


class UnknownFieldError(Error, KeyError, TypeError):
    """A TensorClass has no such field: a bad key, or a bad keyword of its constructor."""


class BatchIndexError(Error, IndexError):
    """An index or a dim is out of range."""


class EntryTypeError(Error, TypeError):
    """A value has a type that cannot be used."""


class ArgumentError(Error, ValueError):
    """An argument has the right type and a wrong value."""


class FileError(Error, ValueError):
    """A file cannot be read or written as it is."""


class UnsupportedFileError(FileError):
    """A file is sound, but needs a later release."""


class PickleRefusedError(FileError):
    """A file needs pickle, which the user has not allowed."""


def _restore(cls: type[Error], args: tuple[Any, ...]) -> Error:
    error = cls.__new__(cls)
    error.args = args
    return error


def add_key_path(error: BaseException, *keys: str) -> None:
    """Make an error say which entry it is about. Call it in an `except` block, and raise again.

    Args:
        error: Any exception. If it has no plain message, it gets a note.
        *keys: They go in front of the keys that the error names already.

    Examples:
        >>> error = ValueError("expected a date.")
        >>> add_key_path(error, "born")
        >>> add_key_path(error, "owner")
        >>> print(error)
        entry ('owner', 'born'): expected a date.
    """
    rewrite = isinstance(error, (Error, *_PLAIN_MESSAGE)) and list(map(type, error.args)) == [str]
    first = (error.args[0] if rewrite else "raised here", (), "")
    problem, path, operation = vars(error).get("_key_path", first)
    path, operation = (*keys, *path), _operation() or operation
    noted = "_key_path" in vars(error)
    vars(error)["_key_path"] = (problem, path, operation)
    parts = [operation, f"entry {_shorten(path)}" if path else "", problem]
    message = ": ".join(part for part in parts if part)
    if rewrite:
        error.args = (message,)
    elif noted:
        error.__notes__[-1] = message
    else:
        error.add_note(message)


def require_path(key: object, fix: str = "Rows are read with td[index].") -> Path:
    """Like `to_path`, but anything else is an error."""
    path = to_path(key)
    if path is None:
        fix = "Give several keys as separate arguments." if isinstance(key, list) else fix
        raise EntryTypeError(f"a key must be a string or a tuple of strings, got {key!r}. {fix}")
    return path


def missing_key(path: Path, present: Iterable[str]) -> EntryKeyError:
    """The error for a key that is not among the `present` ones."""
    return EntryKeyError(f"not found. Use one of the keys there: {listing(present)}.", path)


def listing(items: Iterable[object], limit: int = 30) -> str:
    """A list for a message, cut short when it is long."""
    every = list(items)
    shown = [repr(item) for item in every[:limit]]
    if len(every) > limit:
        shown.append(f"... {len(every) - limit} more")
    return f"[{', '.join(shown)}]"


def warn(message: str) -> None:
    """Warn at the line by which the user entered this package."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("tdinterop."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)


def _shorten(path: Path) -> str:
    if len(path) > 16:
        return f"({', '.join(map(repr, path[:8]))}, ..., {path[-1]!r})"
    return repr(to_key(path))


def _operation() -> str:
    """The name of the function by which the user entered this package."""
    name = ""
    frame = inspect.currentframe()
    while frame is not None:
        module, here = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if not module.startswith("tdinterop.") and module != "contextlib":
            break
        if frame.f_code.co_qualname in ("Loader.__init__", "Loader.__iter__"):
            name = "Loader"
        elif frame.f_code.co_qualname == "vmap.<locals>.mapped":
            name = "vmap"
        elif here[0] != "<" and here != "__torch_function__" and module not in _UNNAMED:
            name = here
        frame = frame.f_back
    return _OPERATIONS.get(name, name.lstrip("_") if name[-2:] != "__" else name.strip("_"))
