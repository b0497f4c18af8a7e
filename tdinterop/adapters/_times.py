"""Handing zoned datetimes to pyarrow.

Under PYARROW_IGNORE_TIMEZONE, which Pandera sets, pyarrow takes every wall clock for UTC.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Sequence
from typing import Any


def for_arrow(values: Sequence[Any], kind: Any) -> Any:
    """The values for `pyarrow.array(values, kind)`, with any zoned datetime in UTC."""
    return _in_utc(list(values)) if "tz=" in str(kind) else values


def _in_utc(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_in_utc, value))
    if isinstance(value, dict):
        return {key: _in_utc(item) for key, item in value.items()}
    return value.astimezone(dt.UTC) if isinstance(value, dt.datetime) and value.tzinfo else value
