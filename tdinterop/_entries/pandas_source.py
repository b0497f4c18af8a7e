"""What a join must know of `source["pandas"]`.

It is here and not in the adapter, since stored containers are joined without pandas.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tdinterop._entries.equality import same_object
from tdinterop._errors import BatchError, listing

_FIX = "Give the frames one dtype, or import them with like=."


def _stored(source: Mapping[str, Any]) -> dict[str, Any]:
    stored = source.get("pandas")
    return stored if isinstance(stored, dict) else {}


def without_type(source: Mapping[str, Any]) -> dict[str, Any]:
    """What is still true of a column once its type has changed, such as its place in the index."""
    if not isinstance(stored := source.get("pandas"), dict):
        return {}
    return {"pandas": {name: v for name, v in stored.items() if name not in ("type", "text")}}


def was_text(source: Mapping[str, Any]) -> bool:
    """Whether a column had a dtype of strings, or only strings as its objects."""
    stored = _stored(source)
    return "text" in stored or stored.get("type", [None])[0] == "string"


def is_nullable(source: Mapping[str, Any]) -> bool:
    """Whether a column had a dtype whose nulls are not NaN."""
    return "backend" in _stored(source)


def coded_categories(source: Mapping[str, Any]) -> Any:
    """The type of categories whose labels are plain values that stand for others; else None."""
    categories = _stored(source).get("categories") or [None]
    return categories if categories[0] in ("interval", "period", "zoned") else None


def check_categories(source: Mapping[str, Any], other: Mapping[str, Any]) -> None:
    """Refuse labels that look alike, but are intervals, periods or times of another type."""
    _expect_same("categories of the type", coded_categories(source), coded_categories(other))


def check_pandas_meaning(source: Mapping[str, Any], other: Mapping[str, Any]) -> None:
    """Refuse numbers that only the source can tell apart, since a join would forget how."""
    mine, theirs = source.get("pandas"), other.get("pandas")
    if mine is theirs or not (isinstance(mine, dict) and isinstance(theirs, dict)):
        return
    check_categories(source, other)
    types = [stored.get("type", [None]) for stored in (mine, theirs)]
    _expect_same("intervals of the type", *(t if t[0] == "interval" else None for t in types))
    groups = mine.get("labels", {}), theirs.get("labels", {})
    for at in groups[0] | groups[1]:
        if not same_object(groups[0].get(at), groups[1].get(at)):
            own, new = (
                f"the labels {listing(group[at][0])}{' in order' * group[at][1]}"
                if at in group
                else "numbers or blanks"
                for group in groups
            )
            raise BatchError(f"expected {own} in the group's column {at}, got {new}. {_FIX}")


def _expect_same(name: str, own: object, new: object) -> None:
    if not same_object(own, new):
        first, second = ("plain values" if t is None else f"{name} {t!r:.200}" for t in (own, new))
        raise BatchError(f"expected {first}, got {second}. {_FIX}")
