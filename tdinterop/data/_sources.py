"""What a Loader asks of its data, for each kind of data."""

from __future__ import annotations

import functools
import hashlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Size
from torch.utils.data import IterableDataset

from tdinterop._collate import collate
from tdinterop._entries.column import Column
from tdinterop._entries.flattening import nbytes, tensors_of, values_of
from tdinterop._errors import ArgumentError, EntryTypeError, warn
from tdinterop._join import cat
from tdinterop._keys import Path, to_key
from tdinterop._plans.indexing import plan_index
from tdinterop._tree.node import Node, find, leaves
from tdinterop._tree.rows import map_rows
from tdinterop.data._order import ROWS, RUNS, Ints, Order, in_order, permutation, shuffled_runs
from tdinterop.data._position import Position

# Finishes a read: it gives a container that holds the rows, and where each of them is in it.
Fetched: TypeAlias = Callable[[], tuple[Node, Ints]]

BUFFER_BYTES = 2**26
_INDEX_BYTES = 32  # What a row costs in the arrays that order it.
_OBJECT_BYTES = 64
_SAMPLE_BYTES = 2**24  # The most that a fingerprint reads.
_GAP_BYTES = 2**14  # Rows that lie closer than this are read as one run.
_FEW_UNITS = 8


class Source(ABC):
    """Rows that can be read by their numbers."""

    count: int
    # Whether rows are cheap only in runs, and so are shuffled by runs and through a buffer.
    is_buffered = False
    varies = False  # Whether epochs differ in which rows they have.

    @property
    @abstractmethod
    def row_bytes(self) -> int:
        """About how much memory a row takes."""

    @abstractmethod
    def fetch(self, rows: Ints) -> Fetched:
        """Do the part of a read that may wait for a disk or a network."""

    @abstractmethod
    def lengths(self, path: Path) -> Ints:
        """The first size of every row of an entry."""

    def take(self, rows: Ints) -> Node:
        """A copy of some rows."""
        return take(*self.fetch(rows)())

    def buffer_rows(self, buffer_bytes: int | None, shuffle: bool) -> int:
        """How many rows are read at once."""
        return max((buffer_bytes or BUFFER_BYTES) // (self.row_bytes + _INDEX_BYTES), 1)

    def whole_units(self) -> int:
        """A flag for each data set that must be shuffled by whole files or row groups."""
        return 0

    def order(self, position: Position, window: int) -> Order:
        """The epoch's order, given that `window` rows are read at once."""
        if not position.shuffle:
            return in_order
        return permutation((position.seed, position.epoch, ROWS), self.count).take

    def sample(self, most: int) -> Node:
        """Up to `most` rows from all over the data."""
        count = min(self.count, max(most, 1))
        return self.take(np.linspace(0, self.count - 1, count).astype(np.int64))

    @functools.cached_property
    def fingerprint(self) -> int:
        """A number that other data is most unlikely to have."""
        most = _SAMPLE_BYTES // self.row_bytes
        # Few rows of large data, since each may be a read from a disk.
        sample = self.sample(most if self.count <= most else min(most, 1024))
        return digest(self.count, *_contents(sample))


class Memory(Source):
    """A container."""

    def __init__(self, data: Node) -> None:
        if not data._batch_size:
            raise EntryTypeError("expected a container with rows. Give it a batch_size.")
        self.data, self.count = data, data._batch_size[0]

    @functools.cached_property
    def row_bytes(self) -> int:
        """About how much memory a row takes."""
        return _row_bytes(self.data)

    def fetch(self, rows: Ints) -> Fetched:
        """The container itself."""
        if self.data._batch_size[:1] != (self.count,):
            raise ArgumentError("the data's number of rows has changed. Make a new Loader.")
        return lambda: (self.data, rows)

    def lengths(self, path: Path) -> Ints:
        """The first size of every row of an entry."""
        return _lengths(self.data, path)


class Batches(Source):
    """A dataset whose rows are costly to make, such as images to decode: one batch at a time."""

    def __init__(self, data: Any) -> None:
        self.data, self.count = data, len(data)

    @property
    def row_bytes(self) -> int:
        """Taken to be large, since to know would take a read."""
        return _SAMPLE_BYTES // 16

    def buffer_rows(self, buffer_bytes: int | None, shuffle: bool) -> int:
        """No more than a batch."""
        return 1

    def fetch(self, rows: Ints) -> Fetched:
        """Just these rows."""
        return lambda: (self.take(rows), np.arange(len(rows)))

    def take(self, rows: Ints) -> Node:
        """Just these rows."""
        batch = collate(self.data.__getitems__(rows.tolist()))
        if not isinstance(batch, Node) or batch._batch_size[:1] != (len(rows),):
            raise EntryTypeError("expected a dataset whose rows are containers or dicts.")
        return batch

    def lengths(self, path: Path) -> Ints:
        """The first size of every row of an entry, for which all rows are read."""
        parts = np.array_split(np.arange(self.count), self.count // 64 + 1)
        return np.concatenate([_lengths(self.take(rows), path) for rows in parts])


class Files(Source):
    """A Dataset, or whatever else has its private methods for reading runs of rows."""

    is_buffered = True

    def __init__(self, data: Any) -> None:
        self.data, self.count = data, len(data)
        self._bounds: Ints = data._bounds
        self._last: tuple[int, Node] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": None}

    @functools.cached_property
    def row_bytes(self) -> int:
        """About how much memory a row takes."""
        return max(int(self.data._nbytes) // max(self.count, 1), 1)

    @functools.cached_property
    def fingerprint(self) -> int:
        """A number that other data is most unlikely to have."""
        own = self.data._fingerprint
        return digest(self.count, *_contents(self.sample(64))) if own is None else int(own)

    def lengths(self, path: Path) -> Ints:
        """The first size of every row of an entry."""
        return np.asarray(self.data._lengths(to_key(path)), np.int64)

    def buffer_rows(self, buffer_bytes: int | None, shuffle: bool) -> int:
        """How many rows are read at once. Units that are read whole need room for several."""
        rows = super().buffer_rows(buffer_bytes, shuffle)
        if self.data._splittable or not shuffle:
            return rows
        unit = self._unit_rows()
        if buffer_bytes is None:
            rows = min(max(rows, _FEW_UNITS * unit), super().buffer_rows(2**30, shuffle))
        if rows < min(self.count, _FEW_UNITS // 2 * unit):
            size = _FEW_UNITS * unit * (self.row_bytes + _INDEX_BYTES)
            warn(
                f"the buffer holds {rows} rows, and this data is read {unit} rows at a time, so "
                f"batches are poorly mixed. Pass buffer_bytes={size}, or write smaller row groups."
            )
        return rows

    def whole_units(self) -> int:
        """1 if a part of a file or row group costs as much as all of it."""
        return int(not self.data._splittable)

    def _unit_rows(self) -> int:
        return -(-self.count // max(len(self._bounds) - 1, 1))

    def order(self, position: Position, window: int) -> Order:
        """Runs of rows in a random order."""
        if not position.shuffle or not self.count:
            return in_order
        size, edges = self._unit_rows(), self._bounds
        if not position.whole_units:
            size = max(window // RUNS, 1)
            edges = np.append(np.arange(0, self.count, size), self.count)
        return shuffled_runs((position.seed, position.epoch, ROWS), edges, window // size)

    def fetch(self, rows: Ints) -> Fetched:
        """A copy of the rows, in the order of the files."""
        if not len(rows):
            return lambda: (self.data.schema, rows)
        order = np.argsort(rows)
        wanted, places = rows[order], np.empty_like(order)
        places[order] = np.arange(len(rows))
        gaps = np.flatnonzero(np.diff(wanted) > _GAP_BYTES // self.row_bytes + 1) + 1
        units = np.searchsorted(wanted, self._bounds)
        edges = np.union1d(units, gaps if self.data._splittable else units).tolist()
        runs = [self._run(wanted[start:stop]) for start, stop in itertools.pairwise(edges)]

        def join() -> tuple[Node, Ints]:
            # The runs may be views of files, and were made a window ago.
            check = getattr(self.data, "_check_views", lambda rows: None)
            check(firsts := wanted[edges[:-1]])
            held = cat(runs)
            check(firsts)
            self.data._release()
            return held, places

        return join

    def _run(self, rows: Ints) -> Node:
        """Rows of one unit, which ascend."""
        start, stop = int(rows[0]), int(rows[-1]) + 1
        if self.data._splittable:
            run: Node = self.data._read(start, stop)
            return run if (np.diff(rows) == 1).all() else take(run, rows - start)
        unit = int(np.searchsorted(self._bounds, start, "right"))
        start, stop = self._bounds[unit - 1 : unit + 1].tolist()
        last = self._last
        run = last[1] if last is not None and last[0] == unit else self.data._read(start, stop)
        if len(rows) == stop - start and (np.diff(rows) == 1).all():
            return run
        self._last = unit, run  # The next window has its other rows.
        return take(run, rows - start)


def to_source(data: object) -> Source:
    """How to read `data`."""
    data = data._for_loader() if hasattr(type(data), "_for_loader") else data  # type: ignore[attr-defined]
    if isinstance(data, Source):
        return data
    if isinstance(data, Node):
        return Memory(data)
    if hasattr(data, "_bounds"):
        return Files(data)
    is_foreign = type(data).__module__.partition(".")[0] in ("datasets", "tensordict")
    if hasattr(data, "__getitems__") and hasattr(data, "__len__") and not is_foreign:
        return Batches(data)
    fix = ""
    if isinstance(data, (Iterator, IterableDataset)):
        fix = " A stream has no length, so it needs torch's DataLoader, or write_dataset() first."
    raise EntryTypeError(
        "expected a container, or the result of open_dataset(), wrap_dataset() or mix(), got "
        f"{type(data).__name__}.{fix}"
    )


def take(node: Node, rows: Ints) -> Node:
    """A copy of some rows of a container."""
    return map_rows(node, plan_index(node._batch_size, torch.from_numpy(rows)))


def digest(*parts: object) -> int:
    """A hash of buffers and of the text of other things, the same in every process."""
    state = hashlib.blake2b(digest_size=8)
    for part in parts:
        state.update(part.data if isinstance(part, np.ndarray) else ascii(part).encode())
    return int.from_bytes(state.digest()) >> 1


def _contents(node: Node) -> list[object]:
    parts: list[object] = []
    for path, entry in sorted(leaves(node), key=lambda leaf: leaf[0]):
        column = Column._of(entry, find(node, path[:-1])._batch_size)
        parts += [path, column.shape, column.dtype, column.sizes.numpy()]
        parts.append(column.spec and column.spec.labels and list(map(_plain, column.spec.labels)))
        parts.append(list(map(_plain, column.objects or ())))
        for tensor in tensors_of(entry):
            if tensor.numel() and not tensor.is_meta and tensor.layout is torch.strided:
                flat = tensor.detach().as_subclass(torch.Tensor).cpu().reshape(-1).contiguous()
                parts.append(flat.resolve_conj().view(torch.uint8).numpy())
    return parts


def _plain(value: object) -> object:
    """Other objects may show an address, or a set's order, which differ between processes."""
    return value if type(value) in (str, bytes, int, float, bool) else type(value).__name__


def _row_bytes(node: Node) -> int:
    count, size = max(node._batch_size[0], 1), 0
    for _, entry in leaves(node):
        if not getattr(entry, "_whole", False):
            size += nbytes(entry) if values_of(entry) is not None else _OBJECT_BYTES * count
    return max(size // count, 1)


def _lengths(node: Node, path: Path) -> Ints:
    entry, rows = find(node, path), Size(node._batch_size[:1])
    column = None if isinstance(entry, Node) else Column._of(entry, rows)
    if column is None or column.dtype is None or not column.follows_rows or len(column.shape) < 2:
        raise EntryTypeError("length= needs an entry with a sequence in each row.", path)
    sizes = column.sizes
    if sizes.ndim != 2:
        raise EntryTypeError("length= needs an entry with one sequence in each row.", path)
    return sizes[:, 0].contiguous().numpy()
