"""A mapped shard, of which only the rows that are asked for are read and checked."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tdinterop._entries.flattening import values_of
from tdinterop._entries.layout import SIZES, START, SUBCLASS
from tdinterop._errors import FileError
from tdinterop._files.header import HEADER_LIMIT, Slot
from tdinterop._files.loading import FileDecoder, map_file
from tdinterop._files.stores import scratch_path
from tdinterop._keys import Path
from tdinterop._mmap import MappedFile
from tdinterop._tree.node import leaves
from tdinterop.data._file import File
from tdinterop.data._types import is_whole

Rows: TypeAlias = NDArray[np.int64]
_ADVISES = hasattr(mmap, "MADV_WILLNEED")
_ADVICE_BYTES = 1 << 17  # Linux may cut one request down to this.
_FIRST_BYTES = 1 << 14  # Most headers fit, so that one request gets them.


class _Decoder(FileDecoder):
    """Notes where the rows lie, and leaves the check of ragged ones to whoever reads them."""

    is_sparing = True

    def __init__(self, file: MappedFile, slots: dict[str, Slot], allow_pickle: bool) -> None:
        super().__init__(file, slots, allow_pickle)
        self.tables: dict[str, Slot] = {}  # The tensors that have a line for each row.
        self.runs: list[tuple[Tensor, Slot]] = []  # Each row's starts, and what they point into.
        self.layouts: list[tuple[Tensor, int, int]] = []
        self.address = self._storage.data_ptr()

    def tensor(self, reference: Any) -> Tensor:
        tensor = super().tensor(reference)
        self.tables[reference] = self._slots[reference]
        return tensor

    def ragged(self, reference: Any) -> Any:
        found = super().ragged(reference)
        self.runs.append((found[1][..., START], self.tables.pop(reference["values"])))
        return found

    def column(self, reference: Any) -> tuple[Any, Tensor]:
        text, starts = super().column(reference)
        self.runs.append((starts, self._slots[reference["text"]]))
        return text, starts

    def _check_rows(self, values: Tensor, layout: Tensor, subclasses: int) -> None:
        self.layouts.append((layout, len(values), subclasses))


class Mapped:
    """Call `prepare` before `node`'s rows are read."""

    def __init__(self, path: str, name: str, keys: Sequence[Path] | None) -> None:
        self._path, self._status = path, os.stat(path)
        self.node, decoder = map_file(path, name, "c", keys, False, _Decoder)
        self._inode = decoder.file.identity[:2]
        if not self.node._batch_size:
            raise FileError(f"{name} has no batch dim, so it has no rows. Save it with one.")
        self.rows = rows = self.node._batch_size[0]
        self.name, self._bytes, self._address = name, decoder.file.bytes, decoder.address
        self._tables = [
            (slot.offset, slot.nbytes // rows)
            for slot in decoder.tables.values()
            if rows and slot.shape[:1] == [rows]
        ]
        self._runs = [
            (starts.numpy().reshape(rows, -1)[:, 0], slot.offset, slot.dtype.itemsize, slot.nbytes)
            for starts, slot in decoder.runs
            if rows and starts.numel()
        ]
        self._layouts = [
            (layout.numpy().reshape(rows, -1, layout.shape[-1]), total, subclasses)
            for layout, total, subclasses in decoder.layouts
            if rows and layout.numel()
        ]
        slots = [*decoder.tables.values(), *(slot for _, slot in decoder.runs)]
        self.nbytes = sum(slot.nbytes for slot in slots)

    @staticmethod
    def outline(file: File, cache: str | None, keys: Sequence[Path] | None) -> Mapped:
        """A shard from its header and its whole-batch tensors. A remote one has zeros for rows."""
        if file.is_at_hand(cache):
            with file.local(cache) as path:
                return Mapped(path, file.name, keys)
        start = file.read(0, _FIRST_BYTES)
        end = 8 + min(int.from_bytes(start[:8], "little"), HEADER_LIMIT)
        with scratch_path() as path:
            with open(path, "wb") as sparse:
                sparse.write(start + file.read(len(start), end if end <= file.size else 0))
                sparse.truncate(file.size)
            mapped = Mapped(path, file.name, keys)
        for _, leaf in leaves(mapped.node):
            if is_whole(leaf) and (values := values_of(leaf)) is not None:
                mapped._fetch(file, values.data_ptr(), values.nbytes)
        return mapped

    def fetch_layouts(self, file: File) -> None:
        """Give the outline of a remote shard the sizes of its ragged rows."""
        for layout, _, _ in self._layouts:
            self._fetch(file, layout.ctypes.data, layout.nbytes)

    def _fetch(self, file: File, address: int, size: int) -> None:
        offset = address - self._address
        if 0 <= offset <= file.size - size:
            ctypes.memmove(address, file.read(offset, offset + size), size)

    def check_unchanged(self) -> None:
        """Refuse a file that was written in place. One that has lost its name is still sound."""
        try:
            now, then = os.stat(self._path), self._status
        except (FileNotFoundError, NotADirectoryError):
            return
        is_changed = now.st_mtime_ns != then.st_mtime_ns or now.st_size != then.st_size
        if is_changed and (now.st_dev, now.st_ino) == self._inode:
            raise FileError(
                f"{self.name} has changed since it was opened: it was written over or cut short "
                "in place. Open it again. To replace a file that is in use, rename another over it."
            )

    def prepare(self, start: int, stop: int) -> None:
        """Have the disk read these rows, and no others, in large requests. Check them."""
        if _ADVISES:
            for offset, width in self._tables:
                self._advise(offset + start * width, offset + stop * width)
            for starts, offset, width, size in self._runs:
                end = min(int(starts[stop]) * width, size) if stop < self.rows else size
                self._advise(offset + max(int(starts[start]), 0) * width, offset + end)
        self.check(start, stop)

    def prepare_layouts(self) -> None:
        """Like `prepare`, for the sizes of all ragged rows and not their values."""
        for layout, _, _ in self._layouts if _ADVISES else ():
            offset = layout.ctypes.data - self._address
            self._advise(offset, min(offset + layout.nbytes, len(self._bytes)))
        self.check(0, self.rows)

    def prepare_each(self, rows: Rows) -> None:
        """Like `prepare`, for rows anywhere. A row under a page is left to its page fault."""
        if _ADVISES:
            for offset, width in self._tables:
                for row in rows.tolist() if width > mmap.PAGESIZE else ():
                    self._advise(offset + row * width, offset + (row + 1) * width)
            for starts, offset, width, size in self._runs:
                for row in rows.tolist() if size > mmap.PAGESIZE * self.rows else ():
                    end = min(int(starts[row + 1]) * width, size) if row + 1 < self.rows else size
                    self._advise(offset + max(int(starts[row]), 0) * width, offset + end)
        for layout, total, subclasses in self._layouts:
            after = layout[np.minimum(rows + 1, self.rows - 1), 0, START]
            lines, ends = layout[rows], np.where(rows + 1 < self.rows, after, total)
            ends = np.concatenate([lines[:, 1:, START], ends[:, None]], 1)
            self._check(lines.reshape(-1, layout.shape[2]), ends.ravel(), total, subclasses)

    def check(self, start: int, stop: int) -> None:
        """Refuse ragged rows that do not follow each other inside their values."""
        for layout, total, subclasses in self._layouts:
            lines = layout[start:stop].reshape(-1, layout.shape[2])
            ends = np.empty(len(lines), np.int64)
            ends[:-1], ends[-1] = (
                lines[1:, START],
                layout[stop, 0, 0] if stop < self.rows else total,
            )
            self._check(lines, ends, total, subclasses)

    def _check(self, lines: Rows, ends: Rows, total: int, subclasses: int) -> None:
        if lines.shape[1] == SIZES + 1:
            sizes, fits = lines[:, SIZES], True
        else:  # In floats, so that no product wraps around.
            dims = lines[:, SIZES:].astype(np.float64)
            sizes, fits = dims.prod(1), dims.clip(min=1).prod(1).max() < 2.0**63
        if (
            not fits
            or lines.min() < 0
            or ends.view(np.uint64).max() > total
            or (ends - lines[:, START] != sizes).any()
            or lines[:, SUBCLASS].max() >= subclasses
        ):
            raise FileError(f"{self.name} is damaged: its ragged rows do not follow each other.")

    def _advise(self, start: int, stop: int) -> None:
        if stop - start > mmap.PAGESIZE:
            for at in range(start - start % mmap.PAGESIZE, stop, _ADVICE_BYTES):
                self._bytes.madvise(mmap.MADV_WILLNEED, at, min(_ADVICE_BYTES, stop - at))

    def release(self) -> None:
        """Take the pages that were read out of this process. Views of them stay valid."""
        if _ADVISES:
            self._bytes.madvise(mmap.MADV_DONTNEED)
