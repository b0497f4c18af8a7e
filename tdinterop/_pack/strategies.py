"""Which parts share a pack. Each strategy gives the parts in order, and each pack's number."""

from __future__ import annotations

import bisect

import numpy as np

from tdinterop._entries.ragged.items import Ints


def in_order(lengths: Ints, room: int) -> tuple[Ints, Ints]:
    """Fill a pack until the next part does not fit."""
    ends = lengths.cumsum()
    stops = ends.searchsorted(ends - lengths + room, "right").tolist()
    starts = [0]
    while starts[-1] < len(stops):
        starts.append(stops[starts[-1]])
    return np.arange(len(lengths)), np.diff(starts)


def best_fit(lengths: Ints, room: int) -> tuple[Ints, Ints]:
    """Best fit decreasing: the longest part goes first, into the fullest pack that has room.

    Parts of one length and packs with the same space left are alike, so they are placed in bulk.
    """
    spaces: list[int] = []  # In order, those that some pack has left.
    packs_with: dict[int, list[int]] = {}
    chosen: list[int] = []
    repeats: list[int] = []
    total = 0
    sizes, counts = np.unique(lengths, return_counts=True)
    for size, count in zip(sizes[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while count:
            at = bisect.bisect_left(spaces, size)
            space = spaces[at] if at < len(spaces) else room
            # A pack that takes a part is the best fit for the next, until it is too full.
            each = min(count, space // size) if size else count
            if at == len(spaces):
                packs = list(range(total, total + count // each))
                total += len(packs)
            elif len(packs_with[space]) > count // each:
                packs = packs_with[space][-(count // each) :]
                del packs_with[space][-len(packs) :]
            else:
                packs = packs_with.pop(spaces.pop(at))
            chosen += packs
            repeats += [each] * len(packs)
            count -= each * len(packs)
            space -= each * size
            if space in packs_with:
                packs_with[space] += packs
            else:
                packs_with[space] = packs
                bisect.insort(spaces, space)
    homes = np.array(chosen, np.int64).repeat(repeats)
    longest_first = np.argsort(-lengths, kind="stable")
    return longest_first[homes.argsort(kind="stable")], np.bincount(homes)
