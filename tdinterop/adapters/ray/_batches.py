"""A Ray data set as one container, or as batches for a training loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, overload

import numpy as np
import pyarrow as pa
import ray.data
import torch
from ray.data.block import BlockAccessor

from tdinterop import TensorCollection, TensorDict, cat, map_containers
from tdinterop.adapters.arrow._reading import template_of
from tdinterop.adapters.ray._reading import Reader

T = TypeVar("T", bound=TensorCollection)


def check_dataset(ds: object, operation: str) -> None:
    """Refuse what is no Ray data set."""
    if not isinstance(ds, ray.data.Dataset):
        raise TypeError(
            f"{operation}: expected a ray.data.Dataset, got {type(ds).__name__}. Make one with "
            "to_ray() or ray.data.read_parquet()."
        )


def read_block(block: Any, like: TensorCollection | None, reader: Reader) -> TensorCollection:
    """Any of Ray's blocks as a container."""
    table = block if isinstance(block, pa.Table) else BlockAccessor.for_block(block).to_arrow()
    td = reader.block(table)
    return td if like is None else TensorCollection.conform(td, like)


def join(parts: list[TensorCollection]) -> TensorCollection:
    """Blocks as one. Ray reads a column that a block lacks as nulls, and so do we."""
    if len(parts) == 1:
        return parts[0]
    is_one_class = len({type(part) for part in parts}) == 1
    has_same_keys = len({frozenset(TensorCollection.keys(part, True)) for part in parts}) == 1
    parts = parts if is_one_class else list(map(TensorDict, parts))
    return cat(parts, missing="raise" if has_same_keys else "null")


@overload
def from_ray(ds: ray.data.Dataset, *, like: None = None) -> TensorCollection: ...
@overload
def from_ray(ds: ray.data.Dataset, *, like: T) -> T: ...
def from_ray(ds: ray.data.Dataset, *, like: TensorCollection | None = None) -> TensorCollection:
    """Run a Ray data set, and copy all its rows into one container.

    Args:
        ds: Any Ray data set that fits in this process. Its blocks' types are united as `cat`
            unites them, with nulls for a column that a block lacks.
        like: A template to `conform` each block to, such as `train[:0]`.

    Raises:
        TypeError: If `ds` is no Ray data set, or `like` is no container.
        RuntimeError: If the blocks' types cannot be united, or a block does not fit `like`.

    Examples:
        >>> import ray.data
        >>> from_ray(ray.data.range(3).sort("id"))["id"]
        tensor([0, 1, 2])
    """
    check_dataset(ds, "from_ray")
    like = template_of(like, "from_ray")
    parts, empty = [], None
    for bundle in ds.iter_internal_ref_bundles():
        for block in ray.get(list(bundle.block_refs)):
            if BlockAccessor.for_block(block).num_rows():
                parts.append(read_block(block, like, Reader()))
            elif empty is None or not len(empty.columns):
                empty = block
    if parts:
        return join(parts)
    if like is not None:
        return like
    return TensorDict(batch_size=[0]) if empty is None else read_block(empty, None, Reader())


def iter_batches(
    ds_or_shard: ray.data.Dataset | ray.data.DataIterator,
    batch_size: int,
    *,
    like: TensorCollection | None = None,
    collate_fn: Callable[[Any], Any] | None = None,
    device: torch.device | str | int | None = None,
    drop_last: bool = False,
    **options: Any,
) -> Iterator[Any]:
    """Feed a training loop one pass over a Ray data set, or over a Ray Train worker's shard.

    Args:
        ds_or_shard: A Ray data set, or what `ray.train.get_dataset_shard` gives.
        batch_size: The rows of each batch. The last may have fewer.
        like: A template to `conform` the rows to, which gives all workers the same codes and
            dtypes. Without it, a label keeps its code from batch to batch.
        collate_fn: Called on each batch, such as a `Collator` that pads.
        device: Where the containers are moved, after `collate_fn`. By default they stay on the CPU.
        drop_last: Leave out a last batch that has fewer rows.
        **options: For Ray's `iter_batches`: `prefetch_batches`, `local_shuffle_buffer_size` and
            `local_shuffle_seed`.

    Raises:
        TypeError: If `ds_or_shard` is neither of those, or `like` is no container.
        ValueError: If `batch_size` is no positive int. During the pass, if a shard has no `like`
            and has labels whose codes may differ between workers.
        RuntimeError: During the pass, if a block does not fit `like` or the blocks before it.

    Examples:
        >>> import ray.data
        >>> [len(batch) for batch in iter_batches(ray.data.range(5), 2)]
        [2, 2, 1]
    """
    is_shard = isinstance(ds_or_shard, ray.data.DataIterator)
    if not is_shard:
        check_dataset(ds_or_shard, "iter_batches")
    if isinstance(batch_size, bool) or not isinstance(batch_size, int) or batch_size < 1:
        raise ValueError(f"iter_batches: expected a positive batch_size, got {batch_size!r}.")
    like = template_of(like, "iter_batches")
    # A whole block is converted at once, and the batches are views of it.
    buffer, seed = (options.pop(f"local_shuffle_{n}", None) for n in ("buffer_size", "seed"))
    whole: Any = None
    tables = ds_or_shard.iter_batches(batch_size=whole, batch_format="pyarrow", **options)
    blocks = _blocks(tables, like, is_shard)
    blocks = _shuffled(blocks, buffer, np.random.default_rng(seed)) if buffer else blocks
    batches: Iterator[Any] = _cut(blocks, batch_size, drop_last, like)
    if collate_fn is not None:
        batches = map(collate_fn, batches)
    if device is not None:
        target = torch.device(device)
        batches = (map_containers(lambda td: td.to(target), batch) for batch in batches)
    return batches


def _blocks(
    tables: Iterable[Any], like: TensorCollection | None, is_shard: bool
) -> Iterator[TensorCollection]:
    first: set[str] | None = None
    for table in tables:
        reader = Reader()
        td = read_block(table, like, reader)
        first = reader.fixed if first is None else first
        if is_shard and like is None and (reader.loose or reader.fixed != first):
            which = f"the labels of {reader.loose[0]!r}" if reader.loose else "labels"
            raise ValueError(
                f"iter_batches: {which} may have other codes on other workers. Give all workers "
                "one template as like=, such as a data set's schema."
            )
        yield td


def _shuffled(
    blocks: Iterator[TensorCollection], buffer: int, random: np.random.Generator
) -> Iterator[TensorCollection]:
    """Rows drawn from at least `buffer` others. Ray's buffer would join them under one's specs."""
    waiting, count = [], 0
    for block in blocks:
        waiting.append(block)
        if (count := count + len(block)) >= 2 * buffer:
            rows, order = join(waiting), torch.from_numpy(random.permutation(count))
            waiting, count = [rows[order[:buffer]]], buffer
            yield rows[order[buffer:]]
    if count:
        yield join(waiting)[torch.from_numpy(random.permutation(count))]


def _cut(
    blocks: Iterator[TensorCollection], size: int, drop_last: bool, like: TensorCollection | None
) -> Iterator[TensorCollection]:
    waiting: list[TensorCollection] = []
    count = 0
    seen: list[TensorCollection] = []  # A row that was given out, for its types and labels.
    for block in blocks:
        waiting.append(block)
        count += len(block)
        if count < size:
            continue
        rows = join(seen + waiting)[len(seen) :]
        count %= size
        end = len(rows) - count
        # Copied before the loop can write to it.
        seen = [] if like is not None else [TensorCollection.clone(rows[end - 1 : end])]
        waiting = [rows[end:]] if count else []
        for start in range(0, end, size):
            yield rows[start : start + size]
    if count and not drop_last:
        yield join(seen + waiting)[len(seen) :]
