"""Which rows each rank gets at each step, in batches that fit a budget of tokens."""

from __future__ import annotations

import dataclasses
import heapq
import itertools
from collections.abc import Iterator

import numpy as np

from tdinterop._errors import ArgumentError
from tdinterop.data._order import STEPS, TIES, Ints, permutation
from tdinterop.data._position import Batching, Position
from tdinterop.data._schedule import Window, check_steps
from tdinterop.data._sources import Source


class TokenSchedule:
    """Rows are sorted by length and cut into batches, a round at a time.

    In a round each rank has one pool of rows, and all cut theirs into as many batches. They take
    them in the same order, so at each step the ranks have rows of about the same length. The pools
    hold the same lengths in every epoch, which keeps the number of steps that frameworks were told.
    """

    def __init__(self, source: Source, position: Position, lengths: Ints) -> None:
        self._position, self._is_buffered = position, source.is_buffered
        ranks = position.stages[0].batching.ranks
        window = min(position.buffer_rows, -(-source.count // ranks))
        pooled = position if source.varies else dataclasses.replace(position, epoch=0)
        self._rows = source.order(pooled, window)(np.arange(source.count))
        self._lengths = np.maximum(lengths[self._rows], 1)
        left = np.arange(source.count)
        for stage in position.stages:
            self._rounds = self._deal(left, stage.batching)
            self.steps = sum(len(pools[0].sizes) for pools in self._rounds)
            check_steps(stage.steps, self.steps)
            if stage is not position.stages[-1]:
                ranks = stage.batching.ranks
                rest = [w.rows for rank in range(ranks) for w in self._pools(rank, stage.steps)]
                left = np.sort(np.concatenate([left[:0], *rest]))
        self.has_empty_batches = any(0 in pool.sizes for pools in self._rounds for pool in pools)

    def windows(self, rank: int, start: int) -> Iterator[Window]:
        """A rank's batches from step `start` on."""
        for positions, sizes in self._pools(rank, start):
            if self._is_buffered or self._position.buffer_rows >= len(positions):
                yield Window(self._rows[positions], sizes)
            else:
                rows = np.split(self._rows[positions], np.cumsum(sizes[:-1], dtype=np.int64))
                yield from (Window(batch, [len(batch)]) for batch in rows)

    def _pools(self, rank: int, start: int) -> Iterator[Window]:
        for pools in self._rounds:
            positions, sizes = pools[rank]
            if start < len(sizes):
                yield Window(positions[sum(sizes[:start]) :], sizes[start:])
            start = max(start - len(sizes), 0)

    def _deal(self, positions: Ints, batching: Batching) -> list[list[Window]]:
        if not len(positions):
            return []
        position = self._position
        held = position.buffer_rows * batching.ranks if self._is_buffered else len(positions)
        parts = np.array_split(positions, -(-len(positions) // held))
        rounds = [self._round(part, batching) for part in parts]
        if not position.shuffle:
            return rounds
        order = permutation((position.seed, position.epoch, STEPS), len(rounds))
        return [rounds[number] for number in order]

    def _round(self, positions: Ints, batching: Batching) -> list[Window]:
        """A pool for each rank, in the order of its batches."""
        ranks, position = batching.ranks, self._position
        seed = (position.seed, position.epoch, int(positions[0]))
        choices = []
        if position.shuffle and self._is_buffered:
            # Runs with equal numbers of tokens, so that each rank reads only its own bytes.
            tokens = self._lengths[positions].cumsum()
            cuts = np.searchsorted(tokens, np.arange(1, ranks) * (tokens[-1] / ranks))
            choices = [self._sorted(run, seed) for run in np.split(positions, cuts)]
        sizes = [_cut(self._lengths[pool], batching) for pool in choices]
        if not choices or min(map(len, choices)) < max(map(len, sizes)):
            shared = self._sorted(positions, seed)
            choices = [shared[rank::ranks] for rank in range(ranks)]
            sizes = [_cut(self._lengths[pool], batching) for pool in choices]
        steps = max(map(len, sizes))
        order = permutation((*seed, STEPS), steps) if position.shuffle else np.arange(steps)
        return [
            _reordered(pool, _split(own, steps), order)
            for pool, own in zip(choices, sizes, strict=True)
        ]

    def _sorted(self, positions: Ints, seed: tuple[int, ...]) -> Ints:
        """The longest first. Rows of one length meet others in each epoch."""
        if self._position.shuffle:
            positions = positions[permutation((*seed, TIES), len(positions))]
        return positions[np.argsort(-self._lengths[positions], kind="stable")]


def check_lengths(lengths: Ints, max_tokens: int) -> None:
    """Refuse a row that no batch can hold."""
    if len(lengths) and lengths.max() > max_tokens:
        raise ArgumentError(
            f"row {lengths.argmax()} has {lengths.max()} items once it is padded, which is over "
            f"max_tokens={max_tokens}. Raise that, or truncate with Collator(max_length=)."
        )


def _cut(lengths: Ints, batching: Batching) -> list[int]:
    """The sizes of batches of rows whose lengths descend."""
    sizes, done, most = [], 0, batching.batch_size or len(lengths)
    while done < len(lengths):
        fit = max(batching.max_tokens // int(lengths[done]), 1)
        sizes.append(min(fit, most, len(lengths) - done))
        done += sizes[-1]
    return sizes


def _split(sizes: list[int], count: int) -> list[int]:
    """Exactly `count` batches. Those to be halved lie evenly among the others, to keep in step."""
    parts, extra = [1] * len(sizes), count - len(sizes)
    spread = [len(sizes) * (2 * n + 1) // (2 * extra) for n in range(extra)] if sizes else []
    for at in spread:
        if parts[at] < sizes[at]:
            parts[at], extra = parts[at] + 1, extra - 1
    largest = [(-sizes[at] / parts[at], at) for at in range(len(sizes))] if extra else []
    heapq.heapify(largest)
    while extra and largest and largest[0][0] < -1:
        at = largest[0][1]
        parts[at], extra = parts[at] + 1, extra - 1
        heapq.heapreplace(largest, (-sizes[at] / parts[at], at))
    cut = [(size + n) // own for size, own in zip(sizes, parts, strict=True) for n in range(own)]
    return cut + [0] * extra


def _reordered(positions: Ints, sizes: list[int], order: Ints) -> Window:
    edges = [0, *itertools.accumulate(sizes)]
    steps = order.tolist()
    batches = [positions[edges[step] : edges[step + 1]] for step in steps]
    return Window(np.concatenate(batches), [sizes[step] for step in steps])
