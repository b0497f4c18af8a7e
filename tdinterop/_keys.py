"""Keys: a string, or a tuple of strings for a nested entry."""

from __future__ import annotations

from typing import Any, TypeAlias

# Tuples nest to any depth, which an alias cannot say to run-time type checkers.
Key: TypeAlias = str | tuple[str | tuple[Any, ...], ...]
Path: TypeAlias = tuple[str, ...]


def to_path(key: object) -> Path | None:
    """Flatten a key to a tuple of strings; None if it is no key."""
    if isinstance(key, str):
        return (key,)
    if not isinstance(key, tuple) or len(key) == 0:  # `not key` would fix a size in a slice.
        return None
    path: Path = ()
    for part in key:
        steps = to_path(part)
        if steps is None:
            return None
        path += steps
    return path


def to_key(path: Path) -> str | Path:
    """The form that users write: a bare string at the top level."""
    return path[0] if len(path) == 1 else path
