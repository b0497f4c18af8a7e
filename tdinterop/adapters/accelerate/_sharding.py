"""Sharing out one step's batches between the processes. Nothing here communicates."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tdinterop import cat
from tdinterop.adapters.accelerate._flatten import flatten, unflatten
from tdinterop.adapters.accelerate._remainder import StepRows


@dataclass
class BatchSharder:
    """Gives each process the rows that Accelerate's dispatcher would, where that loses none."""

    processes: int
    split: bool
    slice_fn: Callable[..., Any] | None

    def shard(self, batches: list[Any], filler: Any, *, last: bool) -> tuple[list[Any], StepRows]:
        """A batch for each process. Rows of `filler`, unless it is None, even out the shares."""
        counts = [count_rows(batch) for batch in batches]
        real = sum(counts)
        one_each = not self.split and len(batches) == self.processes
        if one_each and self.slice_fn is None and (not last or len(set(counts)) == 1):
            return batches, StepRows(real, real)
        missing = 0 if filler is None else -real % self.processes
        try:
            joined = _join([*batches, _repeat(filler, missing)] if missing else batches)
        except RuntimeError:
            # They were padded to different lengths, say. No share may then mix two batches.
            if self.slice_fn is not None:
                raise
            if not self.split:
                extra = take(batches[0], slice(0 if filler is None else None))
                idle = self.processes - len(batches)
                return batches + [extra] * idle, StepRows(real, real + idle * count_rows(extra))
            joined = _join([*batches, _repeat(batches[0], missing)] if missing else batches)
        each, more = divmod(real + missing, self.processes)
        ends = [rank * each + min(rank, more) for rank in range(self.processes + 1)]
        spans = enumerate(itertools.starmap(slice, itertools.pairwise(ends)))
        shares = [self._share(joined, span, rank) for rank, span in spans]
        return shares, StepRows(real, real + missing)

    def _share(self, batch: Any, span: slice, rank: int) -> Any:
        if self.slice_fn is None:
            return take(batch, span)
        return self.slice_fn(batch, span, process_index=rank, num_processes=self.processes)


def count_rows(batch: Any) -> int:
    """The length that all parts with rows have. A single sample is one row."""
    lengths = {len(part) for part in flatten(batch)[0] if part.batch_size}
    if len(lengths) > 1:
        raise RuntimeError(
            f"the dispatcher expected one number of rows in a batch, got {sorted(lengths)}. "
            "Put what has no rows in a container, as an UnbatchedTensor or NonTensorData."
        )
    return max(lengths, default=1)


def take(batch: Any, rows: slice | list[int]) -> Any:
    """Some rows of every part that has rows."""
    parts, layout = flatten(batch)
    return unflatten([part[rows] if part.batch_size else part for part in parts], layout)


def _repeat(batch: Any, count: int) -> Any:
    rows = count_rows(batch)
    return take(batch, [row % rows for row in range(count)])


def _join(batches: list[Any]) -> Any:
    flat = [flatten(batch) for batch in batches]
    parts, layout = flat[0]
    has_rows = [bool(part.batch_size) for part in parts]
    if not (all(has_rows) if batches[1:] else any(has_rows)):
        raise RuntimeError(
            "the dispatcher cannot split or join what has no batch dims. "
            "Give the batch a batch_size, or use split_batches=False."
        )
    if len(batches) == 1:
        return batches[0]
    return unflatten([cat(same) for same in zip(*(f[0] for f in flat), strict=True)], layout)
