"""Several data sets as one, each with its share of the rows."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from numbers import Real

import numpy as np

from tdinterop._errors import ArgumentError, EntryTypeError
from tdinterop._join import Missing, cat, takes_nulls
from tdinterop._keys import Path
from tdinterop._tree.conforming import Conforming
from tdinterop._tree.node import Node
from tdinterop.data._order import PART, Ints, Order
from tdinterop.data._position import Position
from tdinterop.data._sources import BUFFER_BYTES, Fetched, Source, digest, take, to_source

_MOST_ROWS = 3 * 10**9  # Its square fits int64.


def mix(
    datasets: Iterable[object],
    weights: Sequence[float] | None = None,
    *,
    rows: int | None = None,
    missing: Missing = "raise",
) -> Mixture:
    """Data for a `Loader` that draws on several data sets, whose types are united.

    An epoch is as long as it can be without repeating a row. A data set that it does not use up
    goes on in the next epoch where it stopped.

    Args:
        datasets: Anything that a Loader takes.
        weights: Each one's share of the rows. By default, every row comes once.
        rows: Another length for an epoch. Data sets that are too small for it are repeated.
        missing: With "null", a key that some data sets lack gives nulls.

    Raises:
        ValueError: If a weight is negative, or is that of a data set with no rows.
        RuntimeError: If the types do not unite.
        TypeError: If `datasets` is no list of what a Loader takes, or has a mixture.

    Examples:
        >>> web, books = (TensorDict(x=torch.ones(n), batch_size=[n]) for n in (900, 100))
        >>> len(mix([web, books], [3, 1]))
        400
    """
    if isinstance(datasets, (Node, str, Mapping)) or not isinstance(datasets, Iterable):
        raise EntryTypeError("expected a list of data sets.")
    parts = [to_source(data) for data in datasets]
    given = [part.count for part in parts] if weights is None else list(weights)
    given = [weight.item() if hasattr(weight, "item") else weight for weight in given]
    if len(given) != len(parts):
        raise ArgumentError(f"expected {len(parts)} weights, one a data set, got {len(given)}.")
    if not all(isinstance(w, Real) and 0 <= w < math.inf for w in given) or not any(given):
        raise ArgumentError(f"expected weights of 0 or more, and not all 0, got {given}.")
    # By their decimal text, so that 0.7 and 0.3 are exactly 7 and 3.
    shares = [Fraction(str(weight)) for weight in given]
    used = [(p, share / sum(shares)) for p, share in zip(parts, shares, strict=True) if share]
    if any(not part.count for part, _ in used):
        raise ArgumentError("a data set with no rows must have the weight 0.")
    total = min(part.count // share for part, share in used) if rows is None else rows
    if type(total) is not int or not 0 < total <= _MOST_ROWS:
        raise ArgumentError(f"expected an epoch of 1 to {_MOST_ROWS:,} rows, got {total!r}.")
    counts = [math.floor(total * share) for _, share in used]
    for at in sorted(range(len(used)), key=lambda at: counts[at] - total * used[at][1]):
        counts[at] += sum(counts) < total
    if not all(counts):
        raise ArgumentError(f"a weight is too small for one row in an epoch of {total}.")
    return Mixture(_Mixed([part for part, _ in used], counts, missing))


class Mixture:
    """What `mix` gives. Its `len` is the number of rows in an epoch."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def __len__(self) -> int:
        return self._source.count

    def _for_loader(self) -> Source:
        return self._source


class _Mixed(Source):
    """Row numbers count through all the parts, of which an epoch takes `counts` rows each."""

    is_buffered = True

    def __init__(self, parts: list[Source], counts: list[int], missing: Missing) -> None:
        if any(isinstance(part, _Mixed) for part in parts):
            raise EntryTypeError("a mixture cannot be mixed again. List its data sets.")
        self._parts, self._counts, self._fills = parts, counts, takes_nulls(missing)
        self._firsts = np.cumsum([0, *(part.count for part in parts)])
        self.count = sum(counts)
        self.varies = any(count % part.count for part, count in zip(parts, counts, strict=True))
        samples = [
            part.sample(8 if part.is_buffered else 2**20 // part.row_bytes) for part in parts
        ]
        united = cat(samples, uneven="ragged", missing=missing)
        self._schema = take(united, np.arange(0))

    @functools.cached_property
    def row_bytes(self) -> int:
        pairs = zip(self._parts, self._counts, strict=True)
        return max(sum(part.row_bytes * count for part, count in pairs) // self.count, 1)

    @functools.cached_property
    def fingerprint(self) -> int:
        return digest(self._counts, [part.fingerprint for part in self._parts])

    def whole_units(self) -> int:
        return sum(part.whole_units() << at for at, part in enumerate(self._parts))

    def buffer_rows(self, buffer_bytes: int | None, shuffle: bool) -> int:
        if buffer_bytes is not None:
            return super().buffer_rows(buffer_bytes, shuffle)
        # More, if a part that is read in large units asks for that.
        extra = [p.buffer_rows(None, shuffle) - p.buffer_rows(None, False) for p in self._parts]
        return super().buffer_rows(None, shuffle) + sum(extra)

    def lengths(self, path: Path) -> Ints:
        return np.concatenate([part.lengths(path) for part in self._parts])

    def order(self, position: Position, window: int) -> Order:
        """The parts take turns as evenly as their shares allow."""
        orders = [self._part_order(at, position, window) for at in range(len(self._parts))]

        def order(positions: Ints) -> Ints:
            rows, places, total = np.empty_like(positions), np.arange(len(positions)), self.count
            for first, count, own in zip(self._firsts, self._counts, orders, strict=False):
                before = positions * count // total
                is_own = (positions + 1) * count // total > before
                rows[places[is_own]] = first + own(before[is_own])
                positions, places = (positions - before)[~is_own], places[~is_own]
                total -= count
            return rows

        return order

    def _part_order(self, at: int, position: Position, window: int) -> Order:
        part, count = self._parts[at], self._counts[at]
        # An epoch that ends inside the part keeps one order, or the next could repeat its rows.
        own = dataclasses.replace(
            position,
            seed=digest(position.seed, PART, at),
            epoch=0 if count % part.count else position.epoch,
            whole_units=position.whole_units >> at & 1,
        )
        if count % part.count:  # Nor may that order change with the ranks or the buffer.
            window = min(self.count, 1 << (BUFFER_BYTES // self.row_bytes).bit_length() >> 1)
        order = part.order(own, max(window * count // self.count, 1))
        start = position.epoch * count % part.count
        return lambda positions: order((start + positions) % part.count)

    def fetch(self, rows: Ints) -> Fetched:
        owners = np.searchsorted(self._firsts, rows, "right") - 1
        used = np.unique(owners).tolist()
        found = [self._parts[at].fetch(rows[owners == at] - self._firsts[at]) for at in used]

        def join() -> tuple[Node, Ints]:
            held, places, done = [], np.empty_like(rows), 0
            for at, fetched in zip(used, found, strict=True):
                node, own = fetched()
                if not self._parts[at].is_buffered:
                    node, own = take(node, own), np.arange(len(own))
                held.append(Conforming(self._fills, False, False)(node, self._schema))
                places[owners == at], done = done + own, done + node._batch_size[0]
            return cat(held) if held else self._schema, places

        return join
