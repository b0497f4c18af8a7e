"""Reading the rows of shards, of which a bounded number is open at a time."""

from __future__ import annotations

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from tdinterop._entries.base import Leaf
from tdinterop._entries.flattening import to_buffers
from tdinterop._entries.layout import SIZES
from tdinterop._errors import EntryKeyError, EntryTypeError, FileError
from tdinterop._keys import Path
from tdinterop._tree.node import Node, find
from tdinterop.data._file import File, for_each
from tdinterop.data._mapped import Mapped, Rows
from tdinterop.data._types import Fitting, Named, convert, has_sizes, naming, only, rows_of, unite

V = TypeVar("V")
_MAPPINGS = 8192  # Linux usually allows a process 65,530.
_DOWNLOADS = 4  # With no cache, each takes a shard's size in the folder for temporary files.
_BLOCK_BYTES, _BLOCK_ROWS = 1 << 23, 1 << 16


class Recent(Generic[V]):
    """The values that were last asked for. It has no lock, which a fork could leave held."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._values: dict[int, V] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, (self._limit,)

    def get(self, key: int, make: Callable[[int], V]) -> V:
        """The value that is kept, or else a new one."""
        value = self._values.get(key)
        if value is None:
            value = make(key)
            for old in list(self._values)[: 1 - self._limit] if self._is_full() else ():
                self._values.pop(old, None)
        elif self._is_full():
            self._values.pop(key, None)
        self._values[key] = value
        return value

    def peek(self, key: int) -> V | None:
        """The value, if it is kept."""
        return self._values.get(key)

    def _is_full(self) -> bool:
        return len(self._values) >= self._limit


class Shards(ABC):
    """Files of one format, cut into units, none of which is empty."""

    files: list[File]
    units: list[tuple[int, int]]  # The number of each one's file, and its rows.
    schema: Node
    cache: str | None
    is_splittable: bool
    nbytes: int

    @abstractmethod
    def read(self, unit: int, start: int, stop: int) -> Node:
        """Rows of a unit, in the schema. They may be views, which must not be written."""

    @abstractmethod
    def take(self, unit: int, rows: Rows) -> Node:
        """A copy of rows of a unit, in the schema."""

    @abstractmethod
    def lengths(self, unit: int, path: Path) -> Rows:
        """The first size of each row of an entry."""

    @abstractmethod
    def check_views(self, unit: int) -> None:
        """Refuse a unit whose file has changed under the views that `read` gave."""

    @abstractmethod
    def release(self, above: int = 0) -> None:
        """Let go of the mapped pages that were read, if they may be more bytes than `above`."""

    @abstractmethod
    def check_rows(self, number: int, path: str) -> None:
        """Read all of a file from a local copy, for the errors that this raises."""


class OwnShards(Shards):
    """Our own files. Each is one unit."""

    def __init__(
        self,
        files: list[File],
        rows: Sequence[int],
        keys: Sequence[Path] | None,
        schema: Node,
        cache: str | None,
        united: bool,
    ) -> None:
        self.files, self.schema, self.cache = files, schema, cache
        self.units = [(number, count) for number, count in enumerate(rows) if count]
        self.is_splittable = all(file.store.is_local for file in files)
        self._rows, self._keys, self._united = rows, keys, united
        self._limit = _MAPPINGS if self.is_splittable or cache is not None else _DOWNLOADS
        self._open: Recent[tuple[Mapped, Fitting]] = Recent(self._limit)
        self._touched: dict[int, Mapped] = {}
        self._touched_bytes = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_touched": {}, "_touched_bytes": 0}

    @functools.cached_property
    def nbytes(self) -> int:  # type: ignore[override]
        """The files' size, in the share that the chosen columns have of the first."""
        total = sum(file.size for file in self.files)
        if not self.units:
            return 0
        first = self.files[self.units[0][0]]
        return total * Mapped.outline(first, self.cache, self._keys).nbytes // first.size

    def read(self, unit: int, start: int, stop: int) -> Node:
        """Views of the mapping, if the shard has the schema's types."""
        mapped, fitting = self._touch(unit)
        mapped.prepare(start, stop)
        return _fitted(fitting, slice(start, stop), mapped.name)

    def take(self, unit: int, rows: Rows) -> Node:
        """Only the pages of these rows are read."""
        mapped, fitting = self._touch(unit)
        mapped.prepare_each(rows)
        return _fitted(fitting, torch.from_numpy(rows), mapped.name)

    def lengths(self, unit: int, path: Path) -> Rows:
        """From the entry's layout, unless the shard lacks it or has it as another kind."""
        file = self.files[self.units[unit][0]]
        with contextlib.suppress(EntryKeyError):
            mapped = Mapped.outline(file, self.cache, [path])
            if has_sizes(leaf := find(mapped.node, path)) and not _may_be_blank(leaf):
                self._check_count(unit, mapped)
                if not file.is_at_hand(self.cache):
                    mapped.fetch_layouts(file)
                mapped.prepare_layouts()
                return first_sizes(mapped.node, path)
        schema, parts = only(self.schema, path[:1]), []
        for name, part in blocks([file], self.cache, inside(self._keys, path[:1])):
            with naming(name):
                parts.append(first_sizes(convert(part, schema, united=self._united), path))
        return np.concatenate(parts)

    def check_views(self, unit: int) -> None:
        """It costs one `stat`."""
        if (found := self._open.peek(unit)) is not None:
            found[0].check_unchanged()

    def release(self, above: int = 0) -> None:
        """The shards stay mapped. One that has changed since it was read is an error."""
        if self._touched_bytes >= above:
            self._touched_bytes = 0
            with contextlib.suppress(KeyError):  # Another thread may take the last.
                while self._touched:
                    mapped = self._touched.popitem()[1]
                    mapped.release()
                    mapped.check_unchanged()

    def check_rows(self, number: int, path: str) -> None:
        """A file that has a checksum needs no more than that."""
        file = self.files[number]
        if file.sha256 is None:
            for part in _blocks_of(Mapped(path, file.name, None)):
                rows_of(part, torch.arange(part._batch_size[0], device="cpu"))

    def _touch(self, unit: int) -> tuple[Mapped, Fitting]:
        found = self._open.get(unit, self._map)
        found[0].check_unchanged()
        if self._touched.get(unit) is not found[0]:
            if len(self._touched) >= self._limit:
                self.release()
            self._touched[unit] = found[0]
            self._touched_bytes += found[0].nbytes
        return found

    def _map(self, unit: int) -> tuple[Mapped, Fitting]:
        file = self.files[self.units[unit][0]]
        with naming(file.name):
            with file.local(self.cache) as path:
                mapped = Mapped(path, file.name, self._keys)
            self._check_count(unit, mapped)
            fitting = Fitting(mapped.node, self.schema, united=self._united)
        mapped.node = fitting.node  # Or each open shard would keep labels of its own.
        return mapped, fitting

    def _check_count(self, unit: int, mapped: Mapped) -> None:
        if mapped.rows != (rows := self.units[unit][1]):
            raise FileError(f"expected {rows:,} rows in {mapped.name}, got {mapped.rows:,}.")


def _fitted(fitting: Fitting, index: object, name: str) -> Node:
    if not fitting.pending:
        return fitting.rows(index)
    with naming(name):
        return fitting.rows(index)


def _may_be_blank(leaf: Leaf) -> bool:
    """Whether the rows are dense and may all be null, so that a schema makes them empty."""
    own = to_buffers(leaf)
    return own.index is None and own.valid_rows is not None


def first_sizes(node: Node, path: Path) -> Rows:
    """The first size of each row of a ragged or a dense entry."""
    leaf = find(node, path)
    if not has_sizes(leaf):
        raise EntryTypeError("expected ragged rows, whose lengths can be told.", path)
    own = to_buffers(leaf)
    if own.index is not None and own.index.ndim == 2:
        return np.array(own.index[:, SIZES].numpy())
    table = own.values if own.index is None else own.index
    assert table is not None
    return np.full(table.shape[0], table.shape[1], np.int64)


def blocks(
    files: Sequence[File], cache: str | None, keys: Sequence[Path] | None
) -> Iterator[Named]:
    """All rows of some files as they are stored, a few megabytes at a time."""
    for file in files:
        with file.local(cache) as path:
            mapped = Mapped(path, file.name, keys)
        for block in _blocks_of(mapped):
            yield file.name, block


def _blocks_of(mapped: Mapped) -> Iterator[Node]:
    step = min(max(1, mapped.rows * _BLOCK_BYTES // (mapped.nbytes + 1)), _BLOCK_ROWS)
    for start in range(0, mapped.rows, step):
        stop = min(start + step, mapped.rows)
        mapped.check_unchanged()
        mapped.prepare(start, stop)
        yield rows_of(mapped.node, slice(start, stop))
        mapped.release()


def inside(keys: Sequence[Path] | None, tops: Sequence[str]) -> list[Path]:
    """The chosen keys that are, or lie under, one of `tops`."""
    return [(top,) for top in tops] if keys is None else [key for key in keys if key[0] in tops]


def survey(
    files: Sequence[File], cache: str | None, keys: Sequence[Path] | None, *, unites: bool = True
) -> tuple[list[int], Node]:
    """The rows of each file, and their schema: united, or else that of the first."""
    rows: list[int] = []

    def outline(file: File) -> Mapped:
        with naming(file.name):
            return Mapped.outline(file, cache, keys)

    def outlines() -> Iterator[Named]:
        has_rows = False
        for mapped in for_each(files, outline):
            rows.append(mapped.rows)
            # A file with no rows has a say only if all are so.
            if (mapped.rows or (len(rows) == len(files) and not has_rows)) and (
                unites or not has_rows
            ):
                yield mapped.name, mapped.node
            has_rows = has_rows or mapped.rows > 0

    schema = unite(outlines(), lambda tops: blocks(files, cache, inside(keys, tops)))
    return rows, schema
