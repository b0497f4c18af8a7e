"""Our containers and data sets as Ray's, and Ray's written as ours."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import pyarrow as pa
import ray.data
from ray.data.block import BlockAccessor, BlockMetadata
from ray.data.datasource import WriteResult

from tdinterop import TensorCollection
from tdinterop.adapters.arrow._reading import template_of
from tdinterop.adapters.ray._batches import check_dataset, read_block
from tdinterop.adapters.ray._classes import Classes
from tdinterop.adapters.ray._reading import Reader
from tdinterop.adapters.ray._writing import Writer
from tdinterop.data import Dataset, commit_shards, open_dataset, write_shards

_BLOCK_BYTES = 1 << 25


def to_ray(source: TensorCollection | Dataset) -> ray.data.Dataset:
    """Hand rows to Ray Data, one for each index of the first batch dim.

    Args:
        source: A container, which is copied into the object store in blocks of about 32 MB. Or a
            `tdinterop.data.Dataset`, which is read when the result is, by a task for each shard.

    Raises:
        TypeError: If `source` is neither, has no batch dim, or has a spec of its own that needs a
            pickle.
        ValueError: If the container has null rows, or rows and no entries.

    Examples:
        >>> to_ray(TensorDict(n=[1, 2], batch_size=[2])).take_all()
        [{'n': 1}, {'n': 2}]
    """
    if isinstance(source, Dataset):
        if len(source):
            shards = _Shards(source)
            count = len(shards.runs)
            ds: ray.data.Dataset = ray.data.read_datasource(shards, override_num_blocks=count)
            return ds
        source = source.schema
    if not isinstance(source, TensorCollection):
        raise TypeError(f"to_ray: expected a container or a Dataset, got {type(source).__name__}.")
    if not source.batch_dims:
        raise TypeError("to_ray: expected a container that has rows. Set its batch_size.")
    step = max(1, len(source) * _BLOCK_BYTES // source.__sizeof__())
    parts = (source[start : start + step] for start in range(0, max(len(source), 1), step))
    blocks: list[Any] = [ray.put(Writer().block(part, "to_ray")) for part in parts]
    return ray.data.from_arrow_refs(blocks)


class _Shards(ray.data.Datasource):
    def __init__(self, data: Dataset) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.runs = list(itertools.pairwise(data._shard_bounds.tolist()))
        self._bytes, self._row_bytes = data._nbytes, max(data._nbytes / len(data), 1)
        # Once, since it lists all files, and a copy in each task would grow with their square.
        self._data = ray.put(data)

    def estimate_inmemory_data_size(self) -> int:
        return self._bytes

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[ray.data.ReadTask]:
        step = max(1, int(_BLOCK_BYTES / self._row_bytes))
        tasks = []
        for start, stop in self.runs:
            size = int((stop - start) * self._row_bytes)
            about = BlockMetadata(num_rows=stop - start, size_bytes=size, exec_stats=None)
            read = functools.partial(_read_rows, self._data, start, stop, step)
            tasks.append(ray.data.ReadTask(read, about, per_task_row_limit=per_task_row_limit))
        return tasks


def _read_rows(reference: Any, start: int, stop: int, step: int) -> Iterator[pa.Table]:
    data = ray.get(reference)
    for first in range(start, stop, step):
        yield Writer().block(data[first : min(first + step, stop)], "to_ray")


def write_dataset(
    ds: ray.data.Dataset,
    folder: str | os.PathLike[str],
    *,
    like: TensorCollection | None = None,
    mode: Literal["create", "append", "overwrite"] = "create",
    shard_bytes: int = 1 << 27,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Dataset:
    """Run a Ray data set, write it as one of ours, and open that.

    Tasks write shards, and the driver commits those of the tasks that finished. So a task that is
    run again duplicates no row, and after a failure the folder has the data set that it had.

    Args:
        ds: Any Ray data set. Its blocks' types are united as `cat` unites them.
        folder: A path that all machines share, or an fsspec URL.
        like: A template to `conform` each block to.
        mode: "create" refuses a folder that has a data set, "append" adds to it, and "overwrite"
            replaces it.
        shard_bytes: About the greatest size of a file. Each task writes at least one.
        storage_options: For fsspec's file system, such as credentials.
        **options: For Ray's `write_datasink`: `concurrency` and `ray_remote_args`.

    Raises:
        TypeError: If `ds` is no Ray data set, or `like` is no container.
        ValueError: If `mode` is none of the three, or `shard_bytes` is no positive int.
        FileExistsError: If `mode` is "create" and the folder has a data set.

    Examples:
        >>> import ray.data
        >>> data = write_dataset(ray.data.range(3), "numbers")
        >>> sorted(data[:]["id"].tolist())
        [0, 1, 2]
    """
    check_dataset(ds, "write_dataset")
    if mode not in ("create", "append", "overwrite"):
        raise ValueError(
            f"write_dataset: expected the mode 'create', 'append' or 'overwrite', got {mode!r}."
        )
    # A worker has a working directory of its own.
    folder = os.fspath(folder)
    folder = folder if "://" in folder else os.path.abspath(os.path.expanduser(folder))
    place: dict[str, Any] = {"folder": folder, "storage_options": storage_options}
    if mode == "create" and _has_data(folder, storage_options):
        raise FileExistsError(
            f'write_dataset: {folder} has a data set already. Pass mode="append" or "overwrite".'
        )
    like = template_of(like, "write_dataset")
    write_shards([], **place, shard_bytes=shard_bytes)  # Bad arguments fail here, before the job.
    sink = _Sink(place, shard_bytes, like)
    ds.write_datasink(sink, **options)
    if not sink.shards and like is not None:
        sink.shards = write_shards(like, **place)
    return commit_shards(sink.shards, **place, mode=mode)


def _has_data(folder: str, storage_options: Any) -> bool:
    """Asked before the job, to save its time. The commit asks again."""
    try:
        open_dataset(folder, storage_options=storage_options)
    except (OSError, ValueError):
        return False
    return True


class _Sink(ray.data.Datasink[tuple[int, list[Any]]]):
    def __init__(
        self, place: dict[str, Any], shard_bytes: int, like: TensorCollection | None
    ) -> None:
        self._place, self._shard_bytes, self._like = place, shard_bytes, like
        self._classes = Classes()
        self.shards: list[Any] = []

    def write(self, blocks: Iterable[Any], ctx: Any) -> tuple[int, list[Any]]:
        self._classes.arrive()
        access: Any = BlockAccessor.for_block
        filled = (block for block in blocks if access(block).column_names())
        batches = (read_block(block, self._like, Reader()) for block in filled)
        return ctx.task_idx, write_shards(batches, **self._place, shard_bytes=self._shard_bytes)

    def on_write_complete(self, write_result: WriteResult[tuple[int, list[Any]]]) -> None:
        # Tasks finish in any order, but start in that of their blocks.
        results = sorted(write_result.write_returns, key=lambda result: result[0])
        self.shards = [shard for _, shards in results for shard in shards]
