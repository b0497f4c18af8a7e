"""Writing shards, and the commit that makes them data."""

from __future__ import annotations

import contextlib
import itertools
import os
import secrets
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
import torch.utils.data

from tdinterop._collection import TensorCollection
from tdinterop._entries.flattening import nbytes, to_buffers
from tdinterop._entries.pool import take
from tdinterop._errors import ArgumentError, EntryTypeError
from tdinterop._files.saving import FilePath
from tdinterop._files.stores import Options, find_store, scratch_path
from tdinterop._files.streaming import save_batches
from tdinterop._tree.node import Node, leaves
from tdinterop.data._committing import Committing, check_mode
from tdinterop.data._dataset import Dataset
from tdinterop.data._file import checksum
from tdinterop.data._index import Folder, Shard, checked
from tdinterop.data._mixing import Mixture
from tdinterop.data._opening import open_commit
from tdinterop.data._sources import Source, to_source
from tdinterop.data._types import check_keys, is_whole, rows_of, without_rows

Mode: TypeAlias = Literal["create", "append", "overwrite"]
Batches: TypeAlias = TensorCollection | Iterable[TensorCollection] | torch.utils.data.Dataset[Any]
SHARD_BYTES = 1 << 27
_BLOCK_BYTES, _BLOCK_ROWS = 1 << 23, 1 << 16  # A larger batch is written in parts.
_SAMPLED_OBJECTS, _STREAM_ROWS = 64, 256
_CONVERTERS = {  # By the package of what was given in place of a container.
    "pandas": "from_pandas()",
    "pyarrow": "from_arrow() or iter_arrow()",
    "polars": "from_arrow() or iter_arrow()",
    "datasets": "wrap_dataset()",
}


def write_dataset(
    batches: Batches,
    folder: FilePath,
    *,
    shard_bytes: int = SHARD_BYTES,
    mode: Mode = "create",
    storage_options: Options = None,
    progress: bool = True,
) -> Dataset:
    """Write batches as the shards of a data set, in constant memory, and open it.

    Readers see the old data set until the very end, and then the new one.

    Args:
        batches: Containers with the same keys, one container, or the result of `open_dataset` or
            `wrap_dataset`. Types are united as by `cat`.
        folder: A path or an fsspec URL. It is made if it does not exist.
        shard_bytes: About the size of each file.
        mode: "create" refuses a folder that has a data set, "append" adds to any that is there,
            and "overwrite" replaces it.
        storage_options: For fsspec's file system, such as credentials.
        progress: Whether the count of rows goes to stderr.

    Raises:
        FileExistsError: If "create" finds a data set, or "overwrite" one that is newer than
            this call or was written by another rank of this job.
        KeyError: If the batches' keys differ, among them or from those of the data set.
        RuntimeError: If there is no batch, or the types cannot be united. The data set stays as
            it was.
        TypeError: If a batch is no container with rows, or holds an object that needs pickle.

    Examples:
        >>> day = TensorDict(n=[1, 2], batch_size=[2])
        >>> len(write_dataset([day, day], "days", progress=False))
        4
        >>> len(write_dataset([day], "days", mode="append", progress=False))
        6
    """
    check_mode(mode)
    place = Folder(*find_store(folder, storage_options))
    stream = _Stream(batches, shard_bytes, place.name if progress else None)
    committing = Committing(place, mode, is_alone=True)
    if committing.old is not None and mode == "append":
        stream.model = place.name, committing.old.schema
    shards = _write(stream, place)
    try:
        commit = committing.commit(shards)
    except BaseException:
        if not committing.may_have_happened:
            place.remove(shards)
        raise
    if progress:
        print(f"\r{place.name}: {stream.rows:,} rows saved", file=sys.stderr)
    return open_commit(place, commit, stream.root)


def write_shards(
    batches: Batches,
    folder: FilePath,
    *,
    shard_bytes: int = SHARD_BYTES,
    storage_options: Options = None,
) -> list[Shard]:
    """Write shards that are no data until `commit_shards` takes them in.

    Any number of ranks or tasks may call it on one folder at once.

    Args:
        batches: As for `write_dataset`. There may be none.
        folder: A path or an fsspec URL.
        shard_bytes: About the size of each file.
        storage_options: For fsspec's file system, such as credentials.

    Returns:
        A small record for each file, with its `path`, `rows`, `size` and `sha256`. They pickle.

    Raises:
        KeyError: If the batches' keys differ.
        RuntimeError: If the types within a shard cannot be united.
        TypeError: If a batch is no container with rows, or holds an object that needs pickle.

    Examples:
        >>> [shard.rows for shard in write_shards([TensorDict(n=[1, 2], batch_size=[2])], "part")]
        [2]
    """
    return _write(_Stream(batches, shard_bytes, None), Folder(*find_store(folder, storage_options)))


def commit_shards(
    shards: Iterable[Shard],
    folder: FilePath,
    *,
    mode: Mode = "create",
    storage_options: Options = None,
) -> Dataset:
    """Make shards from `write_shards` a data set, all or none, and open it.

    Args:
        shards: The records, in the order that their rows are to have.
        folder: The one that they were written to.
        mode: As for `write_dataset`. After a refusal the files stay, for another try.
        storage_options: For fsspec's file system, such as credentials.

    Raises:
        FileExistsError: If "create" finds a data set.
        FileNotFoundError: If a shard is not in the folder.
        RuntimeError: If a new data set would have no shard, or the types cannot be united.
        TypeError: If `shards` is no flat list of such records.
        ValueError: If a shard has been committed already.

    Examples:
        >>> tasks = [write_shards(TensorDict(n=[n], batch_size=[1]), "tasks") for n in range(3)]
        >>> commit_shards([shard for task in tasks for shard in task], "tasks")[:]["n"]
        tensor([0, 1, 2])
    """
    check_mode(mode)
    records = list(shards)
    for record in records:
        if not isinstance(record, Shard):
            raise EntryTypeError(
                f"expected records from write_shards() in one flat list, got {record!r:.60}."
            )
        checked(record)
    place = Folder(*find_store(folder, storage_options))
    place.check(records)
    place.mark()
    return open_commit(place, Committing(place, mode, is_alone=False).commit(records))


class _Stream:
    """The caller's batches, cut where a shard is full."""

    def __init__(self, batches: Batches, shard_bytes: int, label: str | None) -> None:
        if isinstance(shard_bytes, bool) or not isinstance(shard_bytes, int) or shard_bytes < 1:
            raise ArgumentError(f"expected a positive int as shard_bytes, got {shard_bytes!r}.")
        self.rows = 0
        self.root: type[Node] | None = None
        self.model: tuple[str, Node] | None = None  # Whose keys every batch must have.
        self.empty: Node | None = None
        self._batches: Iterator[Any] = _batches_of(batches)
        self._limit, self._label, self._shown = shard_bytes, label, time.monotonic()
        self._rest: Node | None = None  # Of the batch that is being written.
        self._row_bytes = 1.0

    def has_more(self) -> bool:
        """Whether rows are left. It takes the next batch only once the last one is written."""
        while self._rest is None:
            batch = next(self._batches, self)
            if batch is self:
                return False
            if not isinstance(batch, Node) or not batch._batch_size:
                raise _refusal(batch)
            self.root = self.root or batch._root
            if not batch._batch_size[0]:
                self.empty = without_rows(batch) if self.empty is None else self.empty
                continue
            self.model = self.model or ("the first batch", without_rows(batch))
            check_keys(self.model, (f"the batch at row {self.rows:,}", batch))
            self._rest, self._row_bytes = batch, max(_size(batch) / batch._batch_size[0], 1)
        return True

    def shard(self) -> Iterator[Node]:
        """The batches of the next file."""
        room = float(self._limit)
        while room > 0 and self.has_more():
            assert self._rest is not None
            part, self._rest = self._rest, None
            fitting = -int(-min(room, _BLOCK_BYTES) // self._row_bytes)
            if (count := min(fitting, _BLOCK_ROWS)) < part._batch_size[0]:
                part, self._rest = rows_of(part, slice(count)), rows_of(part, slice(count, None))
            room -= max(_size(part), 1)
            self.rows += part._batch_size[0]
            yield part
            if self._label and time.monotonic() > self._shown + 0.2:
                print(f"\r{self._label}: {self.rows:,} rows", end="", file=sys.stderr)
                self._shown = time.monotonic()


def _batches_of(data: Any) -> Iterator[Any]:
    """Iterating over a data set would give single rows, and over a table its columns."""
    if isinstance(data, Node):
        return iter([data])
    if isinstance(data, Mixture):
        raise EntryTypeError("a mixture has rows only by epochs. Pass a Loader of it.")
    if isinstance(data, torch.utils.data.Dataset) and _package(data) == "tdinterop":
        batched = getattr(data, "batched", None)
        return _blocks(to_source(data)) if batched is None else iter(batched(_STREAM_ROWS))
    is_table = _package(data) in _CONVERTERS and not isinstance(data, Iterator)
    if is_table or isinstance(data, (str, dict)):
        raise _refusal(data)
    batches: Iterator[Any] = iter(data)
    return batches


def _blocks(source: Source) -> Iterator[Node]:
    step = min(max(_BLOCK_BYTES // source.row_bytes, 1), _BLOCK_ROWS)
    for start in range(0, max(source.count, 1), step):
        yield source.take(np.arange(start, min(start + step, source.count), dtype=np.int64))


def _package(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def _refusal(given: object) -> EntryTypeError:
    got = "one with no batch dim" if isinstance(given, Node) else type(given).__name__
    way = _CONVERTERS.get(_package(given))
    fix = f" Convert it with {way}, from tdinterop.adapters." if way else ""
    return EntryTypeError(f"expected containers that have rows, got {got}.{fix}")


def _size(batch: Node) -> int:
    """About the bytes that a batch's rows take in a file. Objects are judged by a sample."""
    total = 0
    for _, leaf in leaves(batch):
        own = to_buffers(leaf)
        total += 0 if is_whole(leaf) else nbytes(leaf)
        total += 0 if own.index is None else own.index.nbytes
        if own.values is None and own.index is not None and (count := own.index.numel()):
            picks = torch.linspace(0, count - 1, min(count, _SAMPLED_OBJECTS), dtype=torch.float64)
            objects = take(own.extra.open(), own.index.reshape(-1)[picks.long().cpu()])
            total += sum(map(_object_size, objects)) * count // len(objects)
    return total


def _object_size(item: object) -> int:
    if isinstance(item, (str, bytes)):
        return 1 + (len(item) * 4 // 3 if isinstance(item, bytes) else len(item))
    if isinstance(item, (list, tuple, dict)):
        return 2 + sum(map(_object_size, item.items() if isinstance(item, dict) else item))
    return int(getattr(item, "nbytes", 8))


def _write(stream: _Stream, folder: Folder) -> list[Shard]:
    """Write all shards, or leave none."""
    folder.mark()
    # The time comes first, so that a listing shows them about in order.
    token, name = f"{int(time.time()):08x}{secrets.token_hex(8)}", ""
    shards: list[Shard] = []
    try:
        for number in itertools.count():
            has_rows, before = stream.has_more(), stream.rows
            if not has_rows and (shards or stream.empty is None):
                break
            name = f"shard-{token}-{number:05}.safetensors"
            target = f"{folder.path}/{name}"
            with (
                contextlib.nullcontext(target) if folder.store.is_local else scratch_path() as path
            ):
                save_batches(stream.shard() if has_rows else [stream.empty], path, progress=False)
                shard = Shard(name, stream.rows - before, os.path.getsize(path), checksum(path))
                if not folder.store.is_local:
                    folder.store.upload(path, target)
            shards.append(shard)
    except BaseException:
        with contextlib.suppress(Exception):  # The first error says more.
            folder.remove([*shards, Shard(name, 0, 0, "")])
        raise
    return shards
