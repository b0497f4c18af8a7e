"""Writing a stream of batches as one file, in memory that does not grow with the stream."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np
import torch

from tdinterop._errors import BatchError, EntryTypeError
from tdinterop._files.encoder import FileEncoder
from tdinterop._files.header import Slot, make_header
from tdinterop._files.loading import load_written
from tdinterop._files.saving import FilePath, check_target, new_file, save, write_tensor
from tdinterop._join import lazy_cat
from tdinterop._keys import Path
from tdinterop._packing.consolidating import deep_copy
from tdinterop._packing.manifest import encode
from tdinterop._plans.indexing import plan_index
from tdinterop._tree.node import Node
from tdinterop._tree.rows import map_rows

_BLOCK = 1 << 22


class _Spool:
    """Batches in a nameless file, one after another: the header must know them all first."""

    def __init__(self, folder: str, allow_pickle: bool) -> None:
        self.file: BinaryIO = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.rows = 0
        self._allow_pickle = allow_pickle
        self._encoder = FileEncoder(allow_pickle=allow_pickle)
        self._slots: dict[str, Slot] = {}
        self._manifest: Any = None
        self._batches = 0

    def add(self, batch: Node) -> bool:
        """Append a batch, unless its entries are not of the kinds stored so far."""
        self._encoder.pieces = {}
        manifest = encode(batch, self._encoder)
        pieces = self._encoder.pieces
        if not self._batches:
            shapes = {n: list(p.tensor.shape) for n, p in pieces.items()}
            self._slots = {n: Slot(p.tensor.dtype, shapes[n]) for n, p in pieces.items()}
        elif list(pieces) != list(self._slots) or any(
            list(piece.tensor.shape[1:]) != self._slots[name].shape[1:]
            for name, piece in pieces.items()
        ):
            return False
        parts = [p.tensor if p.rows or not self._batches else None for p in pieces.values()]
        self.file.write(np.array([0 if t is None else t.nbytes for t in parts], np.int64).tobytes())
        for slot, tensor in zip(self._slots.values(), parts, strict=True):
            if tensor is not None:
                write_tensor(self.file, tensor)
                if self._batches:
                    slot.shape[0] += len(tensor)
                    slot.dtype = tensor.dtype if tensor.numel() else slot.dtype
        self._manifest, self._batches = manifest, self._batches + 1
        self.rows += batch._batch_size[0]
        if self._batches == 1:
            self.header()  # One that is too large is refused now, not at the end of the stream.
        return True

    def header(self) -> bytes:
        """The start of a file with the rows so far."""
        _set_rows(self._manifest, self.rows)
        return make_header(self._manifest, self._slots, trusted=self._allow_pickle)

    def finish(self, out: BinaryIO) -> None:
        """Write the file, with each tensor's parts together."""
        out.write(self.header())
        self.file.seek(0)
        ends = [slot.offset for slot in self._slots.values()]
        for _ in range(self._batches):
            sizes = np.frombuffer(self.file.read(8 * len(ends)), np.int64).tolist()
            for number, size in enumerate(sizes):
                out.seek(ends[number])
                ends[number] += size
                for done in range(0, size, _BLOCK):
                    out.write(self.file.read(min(_BLOCK, size - done)))
        out.flush()


def save_batches(
    batches: Iterable[Any], path: FilePath, progress: bool = True, *, allow_pickle: bool = False
) -> None:
    """Save containers, joined along their first dim, as one file that may be larger than memory.

    An entry whose rows differ in shape between batches becomes ragged. Keys and dtypes must
    agree. The file is replaced only at the end, and needs as much free space again until then.
    With `progress`, the count of rows goes to stderr.
    """
    if isinstance(batches, Node):
        raise EntryTypeError("expected batches, got one container. Use its save() method.")
    folder = os.path.dirname(check_target(path))
    spool, shown = _Spool(folder, allow_pickle), time.monotonic()
    template: Any = None  # No rows, and the kinds that all batches so far join to.
    dtypes: dict[Path, torch.dtype] = {}
    try:
        for batch in batches:
            if spool.rows and isinstance(batch, Node) and batch._batch_size[:1] == (0,):
                continue  # No rows, so no say in kinds or shapes.
            batch = lazy_cat([template, batch] if spool.rows else [batch], dtypes)
            template = lazy_cat([_rows(batch, 0, 0)])
            if not spool.rows:
                template = deep_copy(template, {})  # The caller may reuse its whole-batch values.
            if batch._batch_size[0] and not spool.add(batch):
                spool = _convert(spool, template, batch, folder, allow_pickle)
            if progress and time.monotonic() > shown + 0.2:
                print(f"\r{os.fspath(path)}: {spool.rows:,} rows", end="", file=sys.stderr)
                shown = time.monotonic()
        if template is None:
            raise BatchError("expected at least one batch, got none.")
        if spool.rows:
            with new_file(path) as file:
                spool.finish(file)
        else:
            save(template, path, allow_pickle=allow_pickle)
    finally:
        spool.file.close()
    if progress:
        print(f"\r{os.fspath(path)}: {spool.rows:,} rows saved", file=sys.stderr)


def _convert(old: _Spool, template: Node, batch: Node, folder: str, allow_pickle: bool) -> _Spool:
    """Spool everything again, now that an entry has turned out to be ragged or a column."""
    spool = _Spool(folder, allow_pickle)
    # The system removes a nameless file once it is unmapped. Windows would not let us do so before.
    with old.file, tempfile.TemporaryFile(dir=folder) as scratch:
        old.finish(scratch)
        step = max(1, old.rows * _BLOCK // os.fstat(scratch.fileno()).st_size)
        earlier = load_written(scratch, folder, "c", template, allow_pickle=allow_pickle)
        for start in range(0, old.rows, step):
            _add(spool, lazy_cat([template, _rows(earlier, start, start + step)]))
    _add(spool, batch)
    return spool


def _add(spool: _Spool, batch: Node) -> None:
    if not spool.add(batch):
        raise BatchError("expected batches whose ragged rows have the same number of dims.")


def _rows(node: Node, start: int, stop: int) -> Node:
    return map_rows(node, plan_index(node._batch_size, slice(start, stop)))


def _set_rows(manifest: Any, rows: int) -> None:
    if isinstance(manifest, dict) and manifest["kind"] == "container":
        manifest["batch_size"][0] = rows
        for entry in manifest["entries"].values():
            _set_rows(entry, rows)
