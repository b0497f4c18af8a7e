"""Which rows each rank gets at each step, in batches of a fixed size."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from tdinterop._errors import ArgumentError
from tdinterop.data._order import WINDOW, Ints, Order, in_order, shuffled_windows, through_ranges
from tdinterop.data._position import Batching, Position
from tdinterop.data._sources import Source


class Window(NamedTuple):
    """The batches that a rank reads at once."""

    rows: Ints
    sizes: list[int]


class Schedule(Protocol):
    """The last stage of a `Position`."""

    steps: int
    has_empty_batches: bool

    def windows(self, rank: int, start: int) -> Iterator[Window]:
        """A rank's batches from step `start` on."""


class _Deal:
    """The sizes of all batches of `count` rows: full steps, then at most two that are uneven."""

    def __init__(self, count: int, batching: Batching) -> None:
        self.ranks, self.size = ranks, size = batching.ranks, batching.batch_size
        self.full, left = divmod(count, ranks * size)
        last = 1 if left and not batching.drop_last else 0
        if last and left < ranks and self.full and size > 1:
            # Too few for a row each, so the step before gives up some.
            self.full, left, last = self.full - 1, left + ranks * size, 2
        cells = np.arange(last * ranks).reshape(last, ranks)
        self.tail = left // max(cells.size, 1) + (cells < left % max(cells.size, 1))
        self.steps = self.full + last

    def rows_before(self, step: int) -> Ints:
        """How many rows each rank has had before a step."""
        uneven: Ints = self.tail[: max(step - self.full, 0)].sum(0)
        return min(step, self.full) * self.size + uneven

    def sizes(self, rank: int, start: int, stop: int) -> list[int]:
        uneven = self.tail[max(start - self.full, 0) : max(stop - self.full, 0), rank]
        return [self.size] * max(min(stop, self.full) - start, 0) + uneven.tolist()  # type: ignore[no-any-return]

    def lanes(self) -> Ints:
        """Where each rank starts, if each takes one run of the rows; and where the last ends."""
        return np.append(0, self.rows_before(self.steps).cumsum())

    def in_turns(self, rank: int, start: int, stop: int) -> Ints:
        """A rank's positions, if the ranks take a batch each in turn."""
        firsts = (np.arange(start, min(stop, self.full)) * self.ranks + rank) * self.size
        parts = [(firsts[:, None] + np.arange(self.size)).ravel()] if len(firsts) else []
        for step in range(max(start, self.full), stop):
            sizes = self.tail[step - self.full]
            first = self.rows_before(step).sum() + sizes[:rank].sum()
            parts.append(np.arange(first, first + sizes[rank]))
        return np.concatenate(parts)

    def window_edges(self, buffer_rows: int) -> list[int]:
        """Steps that cut the epoch evenly: a short last window would be badly mixed."""
        count = max(-(-self.steps // max(buffer_rows // self.size, 1)), 1)
        return [self.steps * window // count for window in range(count + 1)]


class RowSchedule:
    """An epoch is a sequence of positions, and each stage deals out those that are left.

    Ranks take turns, so that gathering their batches gives the epoch's order. Shuffled files
    are the exception: there each rank takes one run of positions, and reads only its own bytes.
    """

    def __init__(self, source: Source, position: Position) -> None:
        self._in_lanes = position.shuffle and source.is_buffered
        self._buffer_rows = position.buffer_rows
        first = _Deal(source.count, position.stages[0].batching)
        self._shuffle: Order = in_order
        if self._in_lanes:
            # The first stage fixes the windows for the whole epoch, whatever the ranks become.
            lanes, steps = first.lanes()[:-1], first.window_edges(position.buffer_rows)
            edges = np.stack([lanes + first.rows_before(step) for step in steps], 1)
            seed = (position.seed, position.epoch, WINDOW)
            self._shuffle = shuffled_windows(seed, np.append(edges.ravel(), source.count))
        window = min(position.buffer_rows, -(-source.count // first.ranks))
        self._order = source.order(position, window)
        ranges = [(0, source.count)]
        for stage in position.stages:
            self._left = through_ranges(ranges)
            self._deal = _Deal(sum(stop - start for start, stop in ranges), stage.batching)
            check_steps(stage.steps, self._deal.steps)
            if stage is not position.stages[-1]:
                ranges = self._after(stage.steps, ranges)
        self.steps = self._deal.steps
        self.has_empty_batches = not self._deal.tail.all()

    def _after(self, steps: int, ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """What is left of `ranges` after some steps of the current deal."""
        done, count = self._deal.rows_before(steps), sum(stop - start for start, stop in ranges)
        kept = [(int(done.sum()), count)]
        if self._in_lanes:
            lanes = self._deal.lanes()
            starts, stops = (lanes[:-1] + done).tolist(), [*lanes[1:-1].tolist(), count]
            kept = list(zip(starts, stops, strict=True))
        left, seen = [], 0
        for start, stop in ranges:
            shift, seen = start - seen, seen + stop - start
            cut = [(max(low + shift, start), min(high + shift, stop)) for low, high in kept]
            left += [(low, high) for low, high in cut if low < high]
        return left

    def windows(self, rank: int, start: int) -> Iterator[Window]:
        """A rank's batches from step `start` on."""
        deal = self._deal
        for stop in deal.window_edges(self._buffer_rows):
            if stop <= start:
                continue
            if self._in_lanes:
                low, high = deal.rows_before(start)[rank], deal.rows_before(stop)[rank]
                positions = deal.lanes()[rank] + np.arange(low, high)
            else:
                positions = deal.in_turns(rank, start, stop)
            rows = self._order(self._shuffle(self._left(positions)))
            yield Window(rows, deal.sizes(rank, start, stop))
            start = stop


def check_steps(done: int, steps: int) -> None:
    """Refuse a saved position that no epoch of this data reaches."""
    if done > steps:
        raise ArgumentError(f"this state has done {done} steps of an epoch that has {steps}.")
