"""A column of objects as one run of bytes, and where each row's item starts in it.

A string is its UTF-8. Any other object is the byte FE and its JSON. Each item ends with FF. UTF-8
has neither byte, so a start is enough to find an item, and the starts in a file can serve as the
column's index without being read.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdinterop._entries.pool import StoredObjects
from tdinterop._errors import FileError, PickleRefusedError
from tdinterop._files.values import Values
from tdinterop._mmap import MappedFile

_JSON, _END = b"\xfe", b"\xff"
_MANY, _SHORT = 32, 512  # So many items, of so few bytes each, are faster to decode together.


def to_text(objects: Sequence[Any], values: Values) -> tuple[Tensor, Tensor]:
    """The bytes and the starts."""
    items = [
        item.encode("utf-8", "surrogatepass")
        if type(item) is str
        else _JSON + json.dumps(values.to_json(item), separators=(",", ":")).encode()
        for item in objects
    ]
    lengths = np.fromiter(map(len, items), np.int64, len(items)) + 1
    items.append(b"")
    text = np.frombuffer(bytearray(_END).join(items), np.uint8)
    return torch.from_numpy(text), torch.from_numpy(lengths.cumsum() - lengths)


class Text(StoredObjects):
    """The items of a column in a file, read when they are asked for."""

    def __init__(self, file: MappedFile, start: int, stop: int, values: Values) -> None:
        self._file, self._start, self._stop, self._values = file, start, stop, values

    def take(self, starts: list[int]) -> list[Any]:
        """The items at the given starts."""
        data, first, stop = self._file.bytes, self._start, self._stop
        if starts and not 0 <= min(starts) <= max(starts) < stop - first:
            raise self._damaged("an item starts outside its text")
        if starts and data[stop - 1 : stop] != _END:
            raise self._damaged("its text has no end")
        if len(starts) >= _MANY and (strings := self._run(starts)) is not None:
            return strings
        # Each item once, so that the objects are never much larger than the text.
        found = dict.fromkeys(starts)
        if any(at and data[first + at - 1] != _END[0] for at in found):
            raise self._damaged("an item starts inside another")
        try:
            for at in found:
                item = data[first + at : data.find(_END, first + at, stop)]
                found[at] = (
                    self._values.from_json(json.loads(item[1:].decode()))
                    if item[:1] == _JSON
                    else item.decode("utf-8", "surrogatepass")
                )
        except PickleRefusedError:
            raise
        except Exception as error:
            raise self._damaged(repr(error)) from error
        return list(map(found.__getitem__, starts))

    def _run(self, starts: list[int]) -> list[str] | None:
        """Strings that follow each other, decoded at once; None for anything else."""
        data, first = self._file.bytes, self._start
        if starts != sorted(starts) or starts[-1] - starts[0] > _SHORT * len(starts):
            return None
        run = data[first + starts[0] : data.find(_END, first + starts[-1], self._stop)]
        ends = np.flatnonzero(np.frombuffer(run, np.uint8) == _END[0])
        is_whole = not starts[0] or data[first + starts[0] - 1] == _END[0]
        if not is_whole or (ends + (starts[0] + 1)).tolist() != starts[1:] or b"\0" in run:
            return None
        try:
            return run.replace(_END, b"\0").decode("utf-8", "surrogatepass").split("\0")
        except UnicodeDecodeError:  # There are other objects, or it is damaged.
            return None

    def _damaged(self, problem: str) -> FileError:
        return FileError(f"{self._file.path} has a column that cannot be read: {problem}.")
