"""Which rows of an epoch's last step are repeats.

Accelerate's `remainder` goes by the dataset's length alone. That is wrong for a sampler over part
of the dataset, for a sharded stream, and when nothing was repeated.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from accelerate.data_loader import (
    BatchSamplerShard,
    DataLoaderDispatcher,
    IterableDatasetShard,
    SkipBatchSampler,
)
from torch.utils.data import DataLoader, IterableDataset


class StepRows(NamedTuple):
    """Of the `total` rows that all processes hold in a step, the first `real` are no repeats."""

    real: int
    total: int


class CountedStream(IterableDataset[Any]):
    """A stream that knows afterwards how long it was."""

    def __init__(self, stream: Iterable[Any]) -> None:
        self.stream = stream
        self.rows_seen = 0

    def __iter__(self) -> Iterator[Any]:
        self.rows_seen = 0
        for row in self.stream:
            self.rows_seen += 1
            yield row

    def __len__(self) -> int:
        return len(self.stream)  # type: ignore[arg-type]

    # Accelerate asks whether the stream has `set_epoch` or `generator`.
    def __getattr__(self, name: str) -> Any:
        if name == "stream" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.stream, name)


def sampler_shard(loader: DataLoader[Any]) -> BatchSamplerShard | None:
    """The sampler that shards a prepared loader's batches, or None."""
    for name in ("batch_sampler", "sampler"):
        sampler = getattr(loader, name, None)
        while isinstance(sampler, SkipBatchSampler):
            sampler = sampler.batch_sampler
        if isinstance(sampler, BatchSamplerShard):
            return sampler
    return None


def repeats_a_whole_batch(loader: Any) -> bool:
    """Whether this process's batch is a repeat, where batches have no fixed size."""
    shard = sampler_shard(loader)
    if shard is None or shard.batch_size is not None or shard.drop_last:
        return False
    if not (shard.even_batches and loader.end_of_dataloader):
        return False
    return bool(0 < len(shard.batch_sampler) % shard.num_processes <= shard.process_index)


def find_step_rows(loader: Any, processes: int) -> StepRows | None:
    """The current step's rows, if some are repeats."""
    step = None
    if isinstance(loader, DataLoaderDispatcher):
        rounded = StepRows(loader.remainder, loader.remainder + -loader.remainder % processes)
        step = getattr(loader, "step_rows", None) or rounded
    elif isinstance(loader.dataset, IterableDatasetShard):
        step = _last_step_of_stream(loader.dataset, loader.num_workers)
    elif loader.end_of_dataloader and (shard := sampler_shard(loader)) is not None:
        rows = getattr(shard.batch_sampler, "sampler", loader.dataset)
        if shard.even_batches and shard.batch_size and not shard.drop_last:
            step = _last_step(len(rows), shard)
    return step if step and loader.end_of_dataloader and 0 < step.real < step.total else None


def _last_step_of_stream(shard: IterableDatasetShard, workers: int) -> StepRows | None:
    if shard.drop_last:
        return None
    if workers == 0 and isinstance(shard.dataset, CountedStream):
        return _last_step(shard.dataset.rows_seen, shard)
    if workers <= 1:  # Each worker pads its own end.
        with contextlib.suppress(TypeError):
            return _last_step(len(shard.dataset), shard)
    raise RuntimeError(
        "gather_for_metrics cannot tell which rows Accelerate repeats at the end of this stream. "
        "Use dispatch_batches=True, or num_workers=0 and a stream with a length."
    )


def _last_step(rows: int, shard: BatchSamplerShard | IterableDatasetShard) -> StepRows:
    total = (shard.batch_size or 1) * (1 if shard.split_batches else shard.num_processes)
    return StepRows(rows % total, total)
