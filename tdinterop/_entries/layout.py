"""Where the rows of a ragged entry lie in its flat buffer.

A layout is an int64 tensor on the CPU, of shape (*batch, 2 + ndim). For each row it holds the
start in the buffer, the number of its subclass, and its sizes.
"""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdinterop._entries.subclasses import Subclass
from tdinterop._plans.indexing import USUAL_DTYPES
from tdinterop._torch_private import in_transform, is_readable

START, SUBCLASS, SIZES = 0, 1, 2
_LONG_ROW = 512  # From this mean size, copying row by row beats an index for every value.


class Buffer:
    """The values behind a ragged entry and its views. `root` is the layout that they view."""

    __slots__ = ("frozen", "root", "subclasses", "used", "values")

    def __init__(
        self, values: Tensor, root: Tensor, subclasses: tuple[Subclass | None, ...]
    ) -> None:
        self.values = values
        self.root = root
        self.subclasses = subclasses
        self.used = values.shape[0]
        self.frozen = False  # Whether rows must keep their shapes.

    def add(self, values: Tensor) -> int:
        """Append values and give the position of the first."""
        count = values.shape[0]
        if self.used + count > self.values.shape[0]:
            # Growing also lets go of overwritten rows, or a replay buffer would grow for ever.
            with _mode_of(self.values):
                live = gather(self.values, self.root)
                self.used = live.shape[0]
                spare = self.used + count + self.root[..., START].numel()
                self.values = torch.cat([live, live.new_zeros(spare)])
            self.root.copy_(tidy(self.root))
        self.values[self.used : self.used + count] = values
        self.used += count
        return self.used - count


class Alias(Buffer):
    """Another handle on a buffer's memory, as from `detach`. It follows when the buffer grows."""

    __slots__ = ("_seen", "_source", "_values")

    def __init__(self, source: Buffer, values: Tensor, root: Tensor) -> None:
        self._source, self._seen, self._values = source, source.values, values
        self.root = root

    @property
    def values(self) -> Tensor:
        """The source's values, with this handle's dtype and no graph."""
        if self._seen is not self._source.values:
            self._seen = self._source.values
            self._values = self._seen.detach().view(self._values.dtype)
        return self._values

    @values.setter
    def values(self, values: Tensor) -> None:
        self._values = values

    @property
    def subclasses(self) -> tuple[Subclass | None, ...]:
        """The source's."""
        return self._source.subclasses

    @subclasses.setter
    def subclasses(self, subclasses: tuple[Subclass | None, ...]) -> None:
        self._source.subclasses = subclasses

    @property
    def frozen(self) -> bool:
        """Growing from here would also cut the source off from autograd."""
        return self._source.frozen or self._source.values.requires_grad

    @frozen.setter
    def frozen(self, frozen: bool) -> None:
        self._source.frozen = frozen

    def add(self, values: Tensor) -> int:
        """Append to the source."""
        return self._source.add(values.detach().view(self._source.values.dtype))


def _mode_of(values: Tensor) -> AbstractContextManager[object]:
    """A write in inference mode must not leave an inference tensor in an ordinary entry."""
    leave = torch.is_inference_mode_enabled() and not values.is_inference()
    return torch.inference_mode(False) if leave else nullcontext()


def _quick(table: Tensor) -> Any:
    """A NumPy view where one can be had: on small tables it is several times faster than torch."""
    return table.numpy() if is_readable(table) and not in_transform() else table


def make_layout(sizes: Tensor, subclasses: Tensor | int = 0) -> Tensor:
    """The layout of rows of the given `sizes` that follow each other with no gap."""
    layout = sizes.new_empty((*sizes.shape[:-1], SIZES + sizes.shape[-1]))
    table, given = _quick(layout), _quick(sizes)
    numels = given.prod(-1).reshape(-1)
    table[..., START] = (numels.cumsum(0) - numels).reshape(given.shape[:-1])
    table[..., SUBCLASS] = _quick(subclasses) if isinstance(subclasses, Tensor) else subclasses
    table[..., SIZES:] = given
    return layout


def tidy(layout: Tensor) -> Tensor:
    """The layout that goes with `gather(values, layout)`."""
    return make_layout(layout[..., SIZES:], layout[..., SUBCLASS])


def used_subclasses(
    layout: Tensor, subclasses: tuple[Subclass | None, ...]
) -> tuple[Tensor, tuple[Subclass | None, ...]]:
    """Drop the subclasses that no row has. This renumbers `layout` in place."""
    if len(subclasses) == 1 or not layout.numel():
        return layout, subclasses[:1]
    used, layout[..., SUBCLASS] = torch.unique(layout[..., SUBCLASS], return_inverse=True)
    return layout, tuple(subclasses[number] for number in used.tolist())


def counts(layout: Tensor) -> Tensor:
    """The number of values in each row, as a flat tensor."""
    return layout[..., SIZES:].prod(-1).reshape(-1)


def _spans(layout: Tensor) -> tuple[Any, Any]:
    """The start and the number of values of each row."""
    table = _quick(layout)
    return table[..., START].reshape(-1), table[..., SIZES:].prod(-1).reshape(-1)


def positions(layout: Tensor) -> Tensor:
    """Where each value of each row lies."""
    starts, numels = _spans(layout)
    shifts = starts - (numels.cumsum(0) - numels)
    if isinstance(shifts, np.ndarray):
        # torch's own would start threads for any size, which hangs a forked process.
        array = np.repeat(shifts, numels)
        return torch.from_numpy(np.add(array, np.arange(len(array)), out=array))
    spread: Tensor = shifts.repeat_interleave(numels)
    return spread.add_(torch.arange(spread.shape[0], device="cpu"))


def gather(values: Tensor, layout: Tensor, *, copy: bool = False) -> Tensor:
    """The rows' values in order. Unless `copy`, it is a view where they lie so already."""
    if torch.compiler.is_compiling():
        return values[positions(layout)]  # A graph cannot choose by the layout's values.
    starts, numels = _spans(layout)
    rows, total = starts.shape[0], int(numels.sum())
    if not total or (starts[1:] == (starts + numels)[:-1]).all():
        first = int(starts[0]) if total else 0
        run = values if total == values.shape[0] else values[first : first + total]
        return run.clone() if copy else run
    if total >= _LONG_ROW * rows and not values.requires_grad:
        spans = zip(starts.tolist(), numels.tolist(), strict=True)
        return torch.cat([values[start : start + count] for start, count in spans])
    if values.is_cpu and values.dtype in USUAL_DTYPES:
        return values.index_select(0, positions(layout))
    return values[positions(layout)]


def padding_mask(sizes: Tensor, shape: list[int], side: str, device: torch.device) -> Tensor:
    """Which cells of a block of `shape` each row fills, for its first `len(shape)` dims."""
    batch, ndim = sizes.shape[:-1], len(shape)
    sizes = sizes.to(device)
    masks = []
    for dim, length in enumerate(shape):
        steps = torch.arange(length, device=device)
        steps = (steps.flip(0) if side == "left" else steps).view(length, *[1] * (ndim - dim - 1))
        masks.append(steps < sizes[..., dim].view(*batch, *[1] * ndim))
    return functools.reduce(torch.logical_and, masks)
