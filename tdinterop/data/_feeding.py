"""From the windows of a schedule to batches: reading ahead, gathering blocks, and workers."""

from __future__ import annotations

import itertools
import multiprocessing
import pickle
import random
from collections.abc import Callable, Container, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from tdinterop._collate import Collator
from tdinterop._entries.ragged import RaggedTensor
from tdinterop._keys import Path
from tdinterop._plans.shapes import plan_split
from tdinterop._torch_private import stop_workers
from tdinterop._tree.node import Node, tensors
from tdinterop._tree.rows import split_rows
from tdinterop.data._order import Ints, Seed, random_state
from tdinterop.data._padding import pad_together
from tdinterop.data._schedule import Window
from tdinterop.data._sources import Fetched, Memory, Source, take
from tdinterop.data._strings import with_packed_strings

Collate: TypeAlias = Callable[[Any], Any]

_BLOCK_BYTES = 2**21  # Enough to spread the cost of a gather, and little enough for the cache.
_BLOCK_BATCHES = 128


class Block(NamedTuple):
    """A container to be cut into batches of these sizes; or with None, one finished batch."""

    value: Any
    sizes: list[int] | None


def blocks(source: Source, windows: Iterator[Window], collate: Collate | None) -> Generator[Block]:
    """Gather the rows of many batches at once, and collate them, in this process."""
    padded = collate._pad.keys() if type(collate) is Collator else ()
    with closing(_read_ahead(source, windows)) as reads:
        for held, places, sizes in reads:
            # Batches that shared a graph could not go backward one by one.
            is_tracked = any(tensor.requires_grad for tensor in tensors(held))
            for rows, own in _cut(Window(places, sizes), None if is_tracked else source.row_bytes):
                if collate is None:
                    yield Block(take(held, rows), own)
                else:
                    block = _take_to_pad(held, rows, padded)
                    batches = pad_together(block, own, collate) or map(collate, split(block, own))
                    yield from (Block(batch, None) for batch in batches)
                    del block, batches
            del held  # Before the window after the next is read.


def split(block: Node, sizes: list[int]) -> list[Node]:
    """A view of each batch."""
    return split_rows(block, plan_split(block._batch_size, 0, sizes)) if sizes[1:] else [block]


def _take_to_pad(node: Node, rows: Ints, padded: Container[Path]) -> Node:
    """`take`, but ragged values stay where they are if padding will copy them anyway."""
    later = {
        key: (entry, *entry._read()[1:])
        for key, entry in node._entries.items()
        if (key,) in padded and type(entry) is RaggedTensor
    }
    if not later:
        return take(node, rows)
    out = take(node._like(node._entries | {key: own[2] for key, own in later.items()}), rows)
    for key, (entry, values, _) in later.items():
        out._entries[key] = entry._like(values, out._entries[key])  # type: ignore[arg-type]
    return out


def _read_ahead(
    source: Source, windows: Iterator[Window]
) -> Generator[tuple[Node, Ints, list[int]]]:
    """Each window's container, its rows' places in that, and its batches' sizes."""
    if not source.is_buffered:
        yield from ((*source.fetch(rows)(), sizes) for rows, sizes in windows)
        return

    def fetch() -> tuple[Fetched, list[int]] | None:
        window = next(windows, None)
        return window and (source.fetch(window.rows), window.sizes)

    with ThreadPoolExecutor(1, "tdinterop-loader") as thread:
        ahead = thread.submit(fetch)
        while (found := ahead.result()) is not None:
            # Joined here, once the last window is gone, so that this one gets its memory.
            held, found = [(*found[0](), found[1])], None
            ahead = thread.submit(fetch)
            yield held.pop()


def _cut(window: Window, row_bytes: int | None) -> Iterator[Window]:
    """A window in blocks; with no `row_bytes`, in single batches."""
    largest = max(*window.sizes, 1)
    count = 1 if row_bytes is None else _BLOCK_BYTES // (row_bytes * largest)
    count, done = min(max(count, 1), _BLOCK_BATCHES), 0
    for start in range(0, len(window.sizes), count):
        sizes = window.sizes[start : start + count]
        yield Window(window.rows[done : done + sum(sizes)], sizes)
        done += sum(sizes)


def blocks_from_workers(
    source: Source, windows: Iterator[Window], collate: Collate | None, count: int, seed: Seed
) -> Generator[Block]:
    """Have torch's workers gather and collate. `seed` ends with the first step's number.

    Files and containers that would have to be copied to each worker are gathered here instead,
    unless there is nothing else to do: then each worker reads whole windows of the files.
    """
    method = multiprocessing.get_start_method(allow_none=True)
    forks = (method or multiprocessing.get_all_start_methods()[0]) == "fork"
    is_read_here = collate is not None and source.is_buffered
    if isinstance(source, Memory):
        if any(not tensor.is_cpu or tensor.requires_grad for tensor in tensors(source.data)):
            raise ValueError(
                "Loader: workers need data on the CPU that does not require grad. "
                "Use num_workers=0."
            )
        source = Memory(with_packed_strings(source.data)) if forks else source
        is_read_here = not forks
    orders = _orders(source, windows, collate is not None, is_read_here)
    worker = _Worker(None if is_read_here else source, collate, seed[:-1])
    loader = DataLoader(
        worker,
        batch_size=None,
        sampler=_Lazy(zip(itertools.count(seed[-1]), orders)),
        num_workers=count,
        collate_fn=_same,
        # Its own, since drawing from the global one would change the model's dropout on a resume.
        generator=torch.Generator(),
        prefetch_factor=1 if source.is_buffered and not is_read_here else 2,
    )
    with closing(orders):
        results = iter(loader)
        try:
            yield from map(pickle.loads, results)
        finally:
            stop_workers(results)


def _orders(
    source: Source, windows: Iterator[Window], collates: bool, is_read_here: bool
) -> Generator[tuple[Ints | bytes, list[int]]]:
    """The rows for each piece of work, by number or pickled."""
    if source.is_buffered and not is_read_here:
        yield from windows
        return
    row_bytes = None if collates else source.row_bytes
    if not is_read_here:
        yield from (block for window in windows for block in _cut(window, row_bytes))
        return
    with closing(_read_ahead(source, windows)) as reads:
        for held, places, sizes in reads:
            for block in _cut(Window(places, sizes), row_bytes):
                # Here, since a queue's thread would drop what it cannot pickle, and so hang.
                yield pickle.dumps(take(held, block.rows)), block.sizes
            del held


class _Lazy:
    """A sampler that has no length."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)


class _Worker(Dataset[bytes]):
    def __init__(self, source: Source | None, collate: Collate | None, seed: Seed) -> None:
        self._source, self._collate, self._seed = source, collate, seed

    def __getitem__(self, order: tuple[int, tuple[Any, list[int]]]) -> bytes:
        step, (rows, sizes) = order
        # By the step, so that augmentations depend neither on the workers nor on a resume.
        seed = int(random_state((*self._seed, step)).randint(2**31))
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        batch = pickle.loads(rows) if self._source is None else self._source.take(rows)
        block = Block(batch, sizes) if self._collate is None else Block(self._collate(batch), None)
        return bytes(ForkingPickler.dumps(block))  # Here for the same reason as in `_orders`.


def _same(block: Any) -> Any:
    return block
