"""The safetensors header, with our manifest in its metadata.

The library checks a header that we read. We write our own, since the library cannot leave room
for data that comes later, and aligns nothing to more than 8 bytes.
"""

from __future__ import annotations

import itertools
import json
import math
import os
import re
from dataclasses import dataclass
from typing import Any, BinaryIO

import safetensors
import torch

from tdinterop._errors import FileError, UnsupportedFileError
from tdinterop._mmap import MappedFile
from tdinterop._packing.buffers import ALIGNMENT, DTYPE_NAMES, DTYPES, lay_out
from tdinterop._plans.dims import to_size

VERSION = 1
HEADER_LIMIT = 100_000_000  # The library's own.
# Bytes alone do not bound memory: the three of "[]," become 140 in Python.
VALUE_LIMIT = 2_000_000
# The start of a JSON array or object, a string, or a number or constant.
_VALUE = r"""[\[{]|"(?:[^"\\]++|\\.)*+"?|[^\[\]{}",: \t\r\n]++"""
_WHAT_IS_LARGE = (
    "Keys, labels, attrs and whole-batch objects are in the header: store large data as tensors "
    "or columns"
)
_METADATA, _OURS = "__metadata__", "tdinterop"

# What every supported version of the library knows. Other dtypes are stored as bytes.
_CODES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()} | {
    "F8_E8M0": DTYPES.get("float8_e8m0fnu"),
    "C64": torch.complex64,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
}


@dataclass(slots=True)
class Slot:
    """A tensor's place in a file."""

    dtype: Any  # None for one that torch lacks.
    shape: list[int]
    offset: int = 0  # From the start of the file.

    @property
    def nbytes(self) -> int:
        """Its size."""
        return math.prod(self.shape) * int(self.dtype.itemsize)


def make_header(manifest: Any, slots: dict[str, Slot], *, trusted: bool) -> bytes:
    """The start of a file, unless `read_header` would refuse it. This also sets the offsets."""
    sizes = [slot.nbytes for slot in slots.values()]
    header: dict[str, Any] = {}
    as_bytes = {}
    for (name, slot), offset, size in zip(slots.items(), lay_out(sizes), sizes, strict=True):
        slot.offset = offset
        code, shape = _CODES.get(slot.dtype), slot.shape
        if code is None:
            as_bytes[name] = {"dtype": DTYPE_NAMES[slot.dtype], "shape": shape}
            code, shape = "U8", [size]
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [offset, offset + size]}
    ours = json.dumps(
        {"version": VERSION, "container": manifest, "as_bytes": as_bytes}, separators=(",", ":")
    )
    header[_METADATA] = {"format": "pt", _OURS: ours}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    if len(text) > HEADER_LIMIT:
        raise FileError(
            f"expected a header of at most {HEADER_LIMIT:,} bytes, got {len(text):,}. "
            f"{_WHAT_IS_LARGE}."
        )
    if not trusted and len(text) > VALUE_LIMIT and _count(text) + _count(ours) > VALUE_LIMIT:
        raise FileError(
            f"expected a header of at most {VALUE_LIMIT:,} values, got more. {_WHAT_IS_LARGE}, or "
            "pass allow_pickle=True to save and to load."
        )
    for slot in slots.values():
        slot.offset += 8 + len(text)
    return len(text).to_bytes(8, "little") + text


def read_header(
    file: BinaryIO, path: str, name: str, *, trusted: bool = False
) -> tuple[Any, dict[str, Slot]]:
    """The manifest and the slots, checked against the file's size before anything is read.

    A `trusted` file may run any code, so it may take any memory too. Messages call it `name`.
    """
    size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
    if length > min(HEADER_LIMIT, size - 8):
        raise FileError(
            f"its header claims {length:,} bytes, but the file has {size:,} and the limit is "
            f"{HEADER_LIMIT:,}."
        )
    text = file.read(length)  # Before the library maps it, which would read far ahead.
    left = None if trusted or length <= VALUE_LIMIT else _spend(VALUE_LIMIT, text, name)
    del text
    try:
        with safetensors.safe_open(path, "numpy"):  # type: ignore[no-untyped-call,unused-ignore]
            pass  # The library checks that dtypes, shapes and offsets cover the file exactly.
    except (OSError, MemoryError):
        # Its errors name neither the limit that was hit nor the file. Ours, on the same steps, do.
        with open(path, "rb") as again:
            MappedFile(again, name, "c")
        raise
    return _parse(file, name, length, left)


def read_own_header(file: BinaryIO, path: str) -> tuple[Any, dict[str, Slot]]:
    """Like `read_header`, for a file that we have just written, to which `path` need not lead."""
    file.seek(0)
    return _parse(file, path, int.from_bytes(file.read(8), "little"), None)


def _count(text: str | bytes) -> int:
    """The number of values and keys in JSON, without making them. It stops past the limit."""
    found = (
        re.finditer(_VALUE, text) if isinstance(text, str) else re.finditer(_VALUE.encode(), text)
    )
    return sum(1 for _ in itertools.islice(found, VALUE_LIMIT + 1))


def _spend(left: int, text: str | bytes, path: str) -> int:
    """How many values a header may still have after those in `text`."""
    left -= _count(text)
    if left < 0:
        raise UnsupportedFileError(
            f"{path} has a header of more than {VALUE_LIMIT:,} values, which could take gigabytes "
            "of memory. If you trust the file, pass allow_pickle=True."
        )
    return left


def _parse(file: BinaryIO, path: str, length: int, left: int | None) -> tuple[Any, dict[str, Slot]]:
    file.seek(8)
    header = json.loads(file.read(length).decode())
    metadata = header.pop(_METADATA, None) or {}
    start = 8 + length
    slots = {
        name: Slot(_DTYPES.get(info["dtype"]), info["shape"], start + info["data_offsets"][0])
        for name, info in header.items()
    }
    if _OURS not in metadata:
        return {"kind": "container", "batch_size": [], "entries": {n: n for n in slots}}, slots
    if left is not None:
        _spend(left, metadata[_OURS], path)
    ours = json.loads(metadata[_OURS])
    if type(ours["version"]) is not int or ours["version"] < 1:
        raise FileError(f"there is no format version {ours['version']!r:.60}.")
    if ours["version"] != VERSION:
        raise UnsupportedFileError(
            f"{path} has format version {ours['version']!r}, which is newer than this tdinterop "
            f"reads ({VERSION}). Upgrade tdinterop."
        )
    for name, info in ours["as_bytes"].items():
        slot = Slot(DTYPES[info["dtype"]], list(to_size(info["shape"])), slots[name].offset)
        if slot.nbytes != slots[name].nbytes:
            raise FileError(f"the tensor {name!r} has {slots[name].nbytes} bytes, not {info}.")
        slots[name] = slot
    return ours["container"], slots
