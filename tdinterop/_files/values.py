"""Python objects as JSON, with a tag for each type that JSON lacks. Types must match exactly."""

from __future__ import annotations

import base64
import datetime as dt
import decimal
import math
import pathlib
import pickle
import re
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tdinterop._errors import EntryTypeError, PickleRefusedError
from tdinterop._packing.buffers import DTYPE_NAMES, DTYPES

_MAX_DEPTH = 64
_ARRAY_KINDS = frozenset("biufcmMSU")  # The others hold pointers or fields.
_CLOCK = ("hour", "minute", "second", "microsecond", "tzinfo")
_DAY = ("year", "month", "day")
# The classes that may stand for a dtype, as `str` does in a netCDF variable's encoding.
_CLASSES = {cls.__name__: cls for cls in (bool, int, float, complex, str, bytes, object)}


def _fields(*names: str) -> Callable[[Any], list[Any]]:
    return lambda value: [getattr(value, name) for name in names]


def _text(data: bytes | bytearray) -> list[str]:
    return [base64.b64encode(data).decode()]


def _as_text(value: Any) -> list[str]:
    return [str(value)]


def _array_parts(array: Any) -> list[Any]:
    return [array.dtype.str, list(array.shape), array.tobytes()]


def _array(dtype: str, shape: list[int], data: bytes) -> Any:
    if dtype[1:2] not in _ARRAY_KINDS or type(shape) is not list or type(data) is not bytes:
        raise ValueError("expected an array's dtype, shape and bytes")
    return np.frombuffer(data, _dtype(dtype, {})).reshape(shape).copy()


def _object_array(shape: list[int], items: list[Any]) -> Any:
    if type(shape) is not list or type(items) is not list:
        raise ValueError("expected an array's shape and items")
    return np.fromiter(items, object, len(items)).reshape(shape)


def _dtype_parts(dtype: Any) -> list[Any]:
    return ["T" if dtype.kind == "T" else dtype.str, dict(dtype.metadata or {})]


def _dtype(name: str, metadata: dict[str, Any]) -> Any:
    if not re.fullmatch(r"T|[<>|][biufcmMSUO]\d*(\[\w+\])?", name):
        raise ValueError(f"{name!r:.60} is no dtype that a file may hold")
    return np.dtype(name, metadata=metadata) if metadata else np.dtype(name)


# For each tag: the type, what it is made of, and how it is made from that. Part of the format.
_TAGS: dict[str, tuple[type, Callable[[Any], Any], Callable[..., Any]]] = {
    "float": (float, _as_text, float),
    "int": (int, lambda n: [hex(n)], lambda text: int(text, 16)),
    "complex": (complex, _fields("real", "imag"), complex),
    "tuple": (tuple, list, lambda *items: items),
    "set": (set, list, lambda *items: set(items)),
    "frozenset": (frozenset, list, lambda *items: frozenset(items)),
    "dict": (dict, lambda d: map(list, d.items()), lambda *pairs: dict(pairs)),
    "range": (range, _fields("start", "stop", "step"), range),
    "bytes": (bytes, _text, base64.b64decode),
    "bytearray": (bytearray, _text, lambda text: bytearray(base64.b64decode(text))),
    "date": (dt.date, _fields(*_DAY), dt.date),
    "time": (dt.time, _fields("fold", *_CLOCK), lambda fold, *rest: dt.time(*rest, fold=fold)),
    "datetime": (
        dt.datetime,
        _fields("fold", *_DAY, *_CLOCK),
        lambda fold, *rest: dt.datetime(*rest, fold=fold),
    ),
    "timedelta": (dt.timedelta, _fields("days", "seconds", "microseconds"), dt.timedelta),
    "timezone": (dt.timezone, lambda zone: zone.__getinitargs__(), dt.timezone),
    "zone": (zoneinfo.ZoneInfo, _fields("key"), zoneinfo.ZoneInfo),
    "decimal": (decimal.Decimal, _as_text, decimal.Decimal),
    "uuid": (uuid.UUID, _as_text, uuid.UUID),
    "path": (type(pathlib.Path()), _as_text, pathlib.Path),
    "posix_path": (pathlib.PurePosixPath, _as_text, pathlib.PurePosixPath),
    "windows_path": (pathlib.PureWindowsPath, _as_text, pathlib.PureWindowsPath),
    "size": (torch.Size, list, lambda *sizes: torch.Size(sizes)),
    "dtype": (torch.dtype, lambda dtype: [DTYPE_NAMES[dtype]], DTYPES.__getitem__),
    "device": (torch.device, _as_text, torch.device),
    "object_array": (np.ndarray, lambda a: [list(a.shape), list(a.flat)], _object_array),
    "array": (np.ndarray, _array_parts, _array),
    "scalar": (np.generic, lambda n: _array_parts(np.array(n)), lambda *p: _array(*p)[()]),
    "numpy_dtype": (np.dtype, _dtype_parts, _dtype),
    "class": (type, _fields("__name__"), _CLASSES.__getitem__),
}
_TAG_OF = {cls: tag for tag, (cls, _, _) in _TAGS.items()}


class Values:
    """Converts objects to and from what `json` takes."""

    def __init__(self, allow_pickle: bool, origin: str = "the file") -> None:
        self.allow_pickle, self._origin = allow_pickle, origin
        self.pickled = 0  # How many objects have needed pickle.

    def to_json(self, value: Any) -> Any:
        """An object that holds an unknown type is pickled whole, or refused."""
        try:
            return _to_json(value, 0)
        except EntryTypeError:
            if not self.allow_pickle:
                raise
        self.pickled += 1
        return {"pickle": _text(pickle.dumps(value, 5))}

    def from_json(self, data: Any) -> Any:
        """The reverse of `to_json`."""
        if isinstance(data, dict) and "pickle" in data:
            self.require_pickle()
            return pickle.loads(base64.b64decode(data["pickle"][0]))
        return _from_json(data)

    def require_pickle(self) -> None:
        """Refuse to go on unless the user has allowed pickle."""
        if not self.allow_pickle:
            raise PickleRefusedError(
                f"holds pickled objects, which can run any code. If you trust {self._origin}, pass "
                "allow_pickle=True; else leave the entry out with keys=."
            )


def _to_json(value: Any, depth: int) -> Any:
    cls = type(value)
    if value is None or cls in (str, bool):
        return value
    if (cls is int and value.bit_length() < 64) or (cls is float and math.isfinite(value)):
        return value
    tag = _tag(value)
    if depth > _MAX_DEPTH or (cls is not list and tag is None):
        raise EntryTypeError(
            f"holds a {cls.__name__}{', nested too deeply' * (depth > _MAX_DEPTH)}, which can be "
            "stored only by pickle. Convert it, or pass allow_pickle=True to save and to load; a "
            "data set never holds a pickle."
        )
    parts = [_to_json(part, depth + 1) for part in (value if tag is None else _TAGS[tag][1](value))]
    return parts if tag is None else {tag: parts}


def _tag(value: Any) -> str | None:
    """None if no tag would give the value back."""
    if isinstance(value, np.dtype):
        is_named = value.kind in "biufcmMSUOT" and np.dtype(_dtype_parts(value)[0]) == value
        return "numpy_dtype" if is_named else None
    tag = "scalar" if isinstance(value, np.generic) else _TAG_OF.get(type(value))
    if tag == "array" and value.dtype.kind == "O":
        return "object_array"
    if tag in ("array", "scalar") and value.dtype.kind not in _ARRAY_KINDS:
        return None
    return None if tag == "class" and value not in _CLASSES.values() else tag


def _from_json(data: Any) -> Any:
    if isinstance(data, list):
        return [_from_json(part) for part in data]
    if not isinstance(data, dict):
        return data
    ((tag, parts),) = data.items()
    # Nothing else may be unpacked: a range takes a few bytes of a file, however long it is.
    if type(parts) is not list or (tag == "dict" and any(type(p) is not list for p in parts)):
        raise ValueError(f"expected lists as the parts of a {tag!r:.60}")
    return _TAGS[tag][2](*_from_json(parts))
