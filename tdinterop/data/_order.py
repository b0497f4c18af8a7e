"""The order of an epoch: a pure function from positions to row numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int64]
Order: TypeAlias = Callable[[Ints], Ints]
Seed: TypeAlias = tuple[int, ...]

# What a permutation is for. With the user's seed and the epoch, it makes a `Seed`.
ROWS, WINDOW, TIES, STEPS, PART, WORKER = range(1, 7)
# The runs of rows that a buffer holds. More mix better, and fewer are read faster.
RUNS = 128


def random_state(seed: Seed) -> np.random.RandomState:
    """Not a Generator, whose results may change with NumPy's version, and so a saved position."""
    return np.random.RandomState(np.random.PCG64([len(seed), *seed]))


def permutation(seed: Seed, count: int) -> Ints:
    """The numbers below `count` in a random order."""
    return random_state(seed).permutation(count).astype(np.int64, copy=False)


def in_order(positions: Ints) -> Ints:
    """The order of an epoch that is not shuffled."""
    return positions


def shuffled_runs(seed: Seed, edges: Ints, at_once: int) -> Order:
    """The runs between `edges` in a random order, with each one's rows as they are.

    Any `at_once` runs that follow each other come from all over the data, so a buffer that holds
    them has each label of a sorted data set in about its true share.
    """
    count, random = len(edges) - 1, random_state(seed)
    strata = max(1, min(at_once, count))
    stratum = np.arange(count) * strata // max(count, 1)
    mixed = random.permutation(count)
    by_stratum = mixed[np.argsort(stratum[mixed], kind="stable")]
    turn = np.arange(count) - np.searchsorted(stratum, stratum)
    runs = by_stratum[np.lexsort((random.permutation(strata)[stratum], turn))]
    return _through(edges[runs], np.diff(edges)[runs])


def through_ranges(ranges: list[tuple[int, int]]) -> Order:
    """The numbers of some ranges, one range after the other."""
    starts, stops = np.array(ranges, np.int64).reshape(-1, 2).T
    return _through(starts, stops - starts)


def _through(starts: Ints, sizes: Ints) -> Order:
    ends = sizes.cumsum()
    shifts = starts - (ends - sizes)
    if len(shifts) == 1:
        return lambda positions: positions + shifts[0]
    return lambda positions: positions + shifts[np.searchsorted(ends, positions, "right")]


def shuffled_windows(seed: Seed, edges: Ints) -> Order:
    """Each position moved to a random place between the same two `edges`."""

    def order(positions: Ints) -> Ints:
        out = np.empty_like(positions)
        done = 0
        while done < len(positions):  # They ascend.
            window = int(np.searchsorted(edges, positions[done], "right"))
            start, stop = int(edges[window - 1]), int(edges[window])
            part = slice(done, int(np.searchsorted(positions, stop)))
            out[part] = start + permutation((*seed, start), stop - start)[positions[part] - start]
            done = part.stop
        return out

    return order
