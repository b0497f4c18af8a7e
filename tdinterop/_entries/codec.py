"""Labels, times and decimals as the integers that stand for them, and back."""

from __future__ import annotations

import datetime as dt
import decimal
import zoneinfo
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np

from tdinterop._errors import ArgumentError, BatchError, EntryTypeError

if TYPE_CHECKING:
    from tdinterop._entries.spec import Spec

NAT = -(2**63)
NANOSECONDS = {"D": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_NUMPY_STEPS = NANOSECONDS | {"W": 7 * NANOSECONDS["D"], "h": 3600 * 10**9, "m": 60 * 10**9}
_EPOCH = dt.datetime(1970, 1, 1)


def to_python(spec: Spec, number: int) -> Any:
    """What one stored integer that is not null stands for."""
    if spec.logical == "categorical":
        if not 0 <= number < len(spec.labels):
            raise BatchError(f"expected a code below {len(spec.labels)}, got {number}.")
        return spec.labels[number]
    if spec.logical == "decimal":
        return decimal.Decimal(f"{number}E{-(spec.scale or 0)}")
    if spec.logical not in ("datetime", "duration"):
        return number
    _check_calendar(spec)
    code = "M8" if spec.logical == "datetime" else "m8"
    exact = np.array(number, f"{code}[{spec.unit}]")
    value = (
        exact.astype(f"{code}[us]") if spec.unit == "ns" and not number % 1000 else exact
    ).item()
    if isinstance(value, int):
        return exact[()]  # Python's types hold neither nanoseconds nor years past 9999.
    if spec.zone is None or not isinstance(value, dt.datetime):
        return value
    return value.replace(tzinfo=dt.UTC).astimezone(_zone(spec.zone))


def to_steps(spec: Spec, value: object) -> Fraction | None:
    """A time, duration or decimal in the spec's steps, with no rounding; None for a null."""
    if value is None or value != value:  # NaN and NaT are not equal to themselves.
        return None
    if spec.logical == "decimal":
        if not isinstance(
            value, (decimal.Decimal, Fraction, int, float, np.integer, np.floating, str)
        ):
            raise _unexpected(spec, value, "a Decimal or a number")
        # A float means the digits that were typed for it.
        return Fraction(str(value)) * Fraction(10) ** (spec.scale or 0)
    if spec.logical not in ("datetime", "duration"):
        if not isinstance(value, (int, np.integer)):
            raise _unexpected(spec, value, "a whole number")
        return Fraction(int(value))
    _check_calendar(spec)
    count = _since_1970(spec, value) if spec.logical == "datetime" else _length(spec, value)
    return Fraction(count, NANOSECONDS[spec.unit or "ns"])


def _since_1970(spec: Spec, value: object) -> int:
    """In nanoseconds. A time that names no zone is on the wall clock of the spec's."""
    extra = 0
    if isinstance(value, np.datetime64) and spec.zone is not None:
        raise ArgumentError(
            f"a NumPy time could be in UTC or in {spec.zone}. Give a datetime, or ISO text."
        )
    if isinstance(value, str):
        value = _parse(spec, value)
    if isinstance(value, np.datetime64):
        unit = np.datetime_data(value.dtype)[0]
        if unit not in (*_NUMPY_STEPS, "Y", "M"):
            raise _unexpected(spec, value, "a time no finer than nanoseconds")
        count = _count(value if unit in _NUMPY_STEPS else value.astype("M8[D]"))
        if spec.zone is None:
            return count
        value, extra = _EPOCH + dt.timedelta(microseconds=count // 1000), count % 1000
    if not isinstance(value, dt.date):
        raise _unexpected(spec, value, "a datetime, a NumPy datetime64 or ISO text")
    time = value if isinstance(value, dt.datetime) else dt.datetime.combine(value, dt.time())
    extra += getattr(time, "nanosecond", 0)  # pandas' Timestamp is a datetime that has these.
    wall = dt.datetime.combine(time.date(), time.time())
    offset = time.utcoffset()
    if offset is None and spec.zone is not None:
        zone = _zone(spec.zone)
        offset = zone.utcoffset(wall)
        if offset != zone.utcoffset(wall.replace(fold=1 - wall.fold)):
            raise ArgumentError(
                f"{wall} happens twice or never in {spec.zone}. Give it an offset or a zone."
            )
    elif offset is not None and spec.zone is None:
        raise ArgumentError(f"expected a time with no zone, as the entry has none, got {time}.")
    return _length(spec, wall - _EPOCH - (offset or dt.timedelta())) + extra


def _parse(spec: Spec, text: str) -> dt.datetime | np.datetime64:
    digits = text.partition(".")[2]
    fraction = digits[: len(digits) - len(digits.lstrip("0123456789"))]
    try:
        # Python's parser reads offsets, and NumPy's reads months and nanoseconds.
        if (len(fraction) > 6 and fraction == digits) or (
            len(text) in (4, 7) and text[:4].isdigit()
        ):
            return np.datetime64(text)
        if fraction[6:].strip("0"):
            raise ValueError("nanoseconds beside an offset")
        return dt.datetime.fromisoformat(text)
    except ValueError as error:
        raise _unexpected(spec, text, "ISO text, such as '2024-01-31T12:00'") from error


def _length(spec: Spec, value: object) -> int:
    if isinstance(value, np.timedelta64) and np.datetime_data(value.dtype)[0] in _NUMPY_STEPS:
        return _count(value)
    if not isinstance(value, dt.timedelta):
        raise _unexpected(spec, value, "a timedelta, or a NumPy timedelta64 of weeks or less")
    micros = (value.days * 86_400 + value.seconds) * 10**6 + value.microseconds
    return micros * 1000 + int(getattr(value, "nanoseconds", 0))


def _count(value: np.datetime64 | np.timedelta64) -> int:
    unit, times = np.datetime_data(value.dtype)
    return int(value.astype(np.int64)) * times * _NUMPY_STEPS[unit]


def _check_calendar(spec: Spec) -> None:
    if spec.calendar not in (None, "proleptic_gregorian"):
        raise EntryTypeError(f"Python has no dates in the {spec.calendar} calendar. Use td[key].")


def _unexpected(spec: Spec, value: object, wanted: str) -> EntryTypeError:
    return EntryTypeError(f"expected {wanted} for a {spec.logical or 'number'}, got {value!r:.60}.")


def _zone(name: str) -> dt.tzinfo:
    offset = name.removeprefix("UTC")
    try:
        if offset[:1] not in "+-":
            return zoneinfo.ZoneInfo(name)
        return dt.datetime.strptime(offset or "Z", "%z").tzinfo or dt.UTC
    except (KeyError, ValueError, OSError) as error:
        raise ArgumentError(
            f"expected a time zone that this system knows, got {name!r:.60}. Correct the spec, "
            "or install tzdata."
        ) from error
