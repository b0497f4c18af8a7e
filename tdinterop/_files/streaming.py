"""Writing a stream of batches as one file, in memory that does not grow with the stream."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np

from tdinterop._errors import BatchError, EntryTypeError
from tdinterop._files.encoder import FileEncoder
from tdinterop._files.header import Slot, make_header
from tdinterop._files.loading import load_written
from tdinterop._files.saving import FilePath, check_target, new_file, save, write_tensor
from tdinterop._files.witness import types_of, witness
from tdinterop._join import Missing, cat, takes_nulls
from tdinterop._packing.consolidating import deep_copy
from tdinterop._packing.manifest import encode
from tdinterop._plans.indexing import plan_index
from tdinterop._tree.node import Node, tensors
from tdinterop._tree.rows import map_rows

_BLOCK = 1 << 22
_ROWS = 1 << 14  # Converted at a time at most, since the size of their text is not known.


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
    batches: Iterable[Any],
    path: FilePath,
    progress: bool = True,
    *,
    allow_pickle: bool = False,
    missing: Missing = "raise",
) -> None:
    """Save containers, joined along their first dim, as one file that may be larger than memory.

    An entry whose rows differ in shape between batches becomes ragged. Types are united as by
    `cat`.

    Args:
        batches: Containers of one class. They are read once, so a generator will do.
        path: A local path. The file is replaced only at the end, and needs as much free space again
            until then.
        progress: Whether the count of rows goes to stderr.
        allow_pickle: Whether objects that need pickle may be stored.
        missing: With "null", a key that some batches lack, or hold None for, gives nulls.

    Raises:
        KeyError: If the batches' keys differ.
        RuntimeError: If they do not fit together, or there is no batch.
        TypeError: If a batch is no container, or an entry cannot be stored, or only by pickle.
        ValueError: If `path` is a URL.
        OSError: If the file cannot be written.

    Examples:
        >>> batches = (TensorDict(ids=torch.ones(2, n), batch_size=[2]) for n in (3, 5))
        >>> save_batches(batches, "rows.safetensors", progress=False)
        >>> load("rows.safetensors")["ids"].lengths
        tensor([3, 3, 5, 5])
    """
    if isinstance(batches, Node):
        raise EntryTypeError("expected batches, got one container. Use its save() method.")
    takes_nulls(missing)

    def join(*parts: Node) -> Node:
        return cat(parts, uneven="ragged", missing=missing)

    folder = os.path.dirname(check_target(path))
    spool, shown = _Spool(folder, allow_pickle), time.monotonic()
    seen: Any = None  # One row that has the types which all batches so far join to.
    earlier: list[Node] = []  # Rows that were spooled before their types were widened.
    empty, rows = None, 0
    try:
        for batch in batches:
            if isinstance(batch, Node) and batch._batch_size[:1] == (0,):
                empty = join(batch) if empty is None else empty
                continue  # No rows, so no say in kinds or shapes.
            joined = join(batch) if seen is None else join(seen, batch)
            if seen is not None and types_of(joined) != types_of(seen):
                earlier.append(_mapped(spool, seen, folder, allow_pickle))
                spool = _Spool(folder, allow_pickle)
            _add(spool, joined if seen is None else _rows(joined, 1, None))
            # The caller may reuse its whole-batch values.
            seen = deep_copy(witness(joined), {}) if seen is None else witness(joined)
            rows += batch._batch_size[0]
            if progress and time.monotonic() > shown + 0.2:
                print(f"\r{os.fspath(path)}: {rows:,} rows", end="", file=sys.stderr)
                shown = time.monotonic()
        if earlier:  # They are converted once, now that the types are known.
            earlier.append(_mapped(spool, seen, folder, allow_pickle))
            for part in _in_blocks(earlier):  # Converting may turn a NaN into a first null.
                seen = witness(join(seen, part))
            spool = _Spool(folder, allow_pickle)
            for part in _in_blocks(earlier):
                joined = join(seen, part)
                if types_of(joined) != types_of(seen):
                    raise BatchError("expected types that unite to one. Use conform() first.")
                _add(spool, _rows(joined, 1, None))
            earlier.clear()
        if seen is not None:
            with new_file(path) as file:
                spool.finish(file)
        elif empty is not None:
            save(empty, path, allow_pickle=allow_pickle)
        else:
            raise BatchError("expected at least one batch, got none.")
    finally:
        spool.file.close()
    if progress:
        print(f"\r{os.fspath(path)}: {spool.rows:,} rows saved", file=sys.stderr)


def _mapped(spool: _Spool, like: Node, folder: str, allow_pickle: bool) -> Node:
    """A spool's rows in a file, which the system removes once it is unmapped."""
    # It has no name, since Windows would not let us remove it while it is mapped.
    with spool.file, tempfile.TemporaryFile(dir=folder) as scratch:
        spool.finish(scratch)
        return load_written(scratch, folder, "c", like, allow_pickle=allow_pickle)


def _in_blocks(parts: list[Node]) -> Iterator[Node]:
    for part in parts:
        count = part._batch_size[0]
        step = min(max(1, count * _BLOCK // (sum(t.nbytes for t in tensors(part)) + 1)), _ROWS)
        yield from (_rows(part, start, start + step) for start in range(0, count, step))


def _add(spool: _Spool, batch: Node) -> None:
    if not spool.add(batch):
        raise BatchError("expected batches whose ragged rows have the same number of dims.")


def _rows(node: Node, start: int, stop: int | None) -> Node:
    return map_rows(node, plan_index(node._batch_size, slice(start, stop)))


def _set_rows(manifest: Any, rows: int) -> None:
    if isinstance(manifest, dict) and manifest["kind"] == "container":
        manifest["batch_size"][0] = rows
        for entry in manifest["entries"].values():
            _set_rows(entry, rows)
