"""What a join must know of `source["pandas"]`.

It is here and not in the adapter, since stored containers are joined without pandas.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tdinterop._entries.equality import same_object
from tdinterop._errors import BatchError


def without_type(source: Mapping[str, Any]) -> dict[str, Any]:
    """What is still true of a column once its type has changed, such as its place in the index."""
    if not isinstance(stored := source.get("pandas"), dict):
        return {}
    return {"pandas": {name: value for name, value in stored.items() if name != "type"}}


def check_pandas_meaning(source: Mapping[str, Any], other: Mapping[str, Any]) -> None:
    """Refuse numbers that only the source can tell apart, since a join would forget how."""
    mine, theirs = source.get("pandas"), other.get("pandas")
    if mine is theirs or not (isinstance(mine, dict) and isinstance(theirs, dict)):
        return
    for (name, own), new in zip(_meaning(mine).items(), _meaning(theirs).values(), strict=True):
        if not same_object(own, new):
            raise BatchError(
                f"expected {name} {own!r:.200}, got {new!r:.200}. Give the frames one dtype, or "
                "import them with like=."
            )


def _meaning(stored: dict[str, Any]) -> dict[str, Any]:
    categories, dtype = stored.get("categories", [None]), stored.get("type", [None])
    is_coded = categories[0] in ("interval", "period", "zoned")
    return {
        "a group whose codes stand for": stored.get("labels"),
        "categories of the type": categories if is_coded else None,
        "intervals of the type": dtype if dtype[0] == "interval" else None,
    }
