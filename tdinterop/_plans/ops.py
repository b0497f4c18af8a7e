"""What a method hands to a walk. Every function here leaves dims after the batch dims alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Size, Tensor

from tdinterop._plans.dims import Sources


@dataclass(slots=True)
class RowOp:
    """Moves rows: an index, a reshape, a repeat."""

    fn: Callable[[Tensor], Tensor]
    rank: int  # The number of batch dims before.
    batch: Size  # The batch size after.
    sources: Sources
    view: bool  # Whether the result may share memory with its input.
    blank: bool = False  # Whether `fn` makes zeros and takes no rows.


@dataclass(slots=True)
class SplitOp:
    """Cuts rows into several views. `fn` does at once what the ops from `parts` do one by one."""

    fn: Callable[[Tensor], Sequence[Tensor]]
    rank: int
    batches: list[Size]
    sources: Sources
    parts: Callable[[], list[RowOp]]


@dataclass(slots=True)
class JoinOp:
    """Makes one batch from the rows of several."""

    fn: Callable[[Any], Tensor]  # From a list or tuple of tensors.
    rank: int
    batch: Size
    sources: Sources
    sizes: list[Size]  # The batch size of each part.
    lazy: bool = False  # Whether uneven entries become ragged.


@dataclass(slots=True)
class ValueOp:
    """Changes values and leaves the rows where they are."""

    fn: Callable[..., Any]
    rank: int = 0
    elementwise: bool = True  # False for a user's function, which may look at shapes.
    view: bool = False  # Whether `fn` gives another handle on the same data, as `detach` does.
    rows_only: bool = False  # Whether whole-batch tensors are left out, as by a row mask.
    named: bool = False  # Whether `fn` takes the key path first.
    batch: Size | None = None  # The new batch size, if a user's function changes it.
    device: torch.device | None = None  # The new device, if `fn` moves tensors.
    on_objects: Callable[[Any, Any], bool] | None = None  # Only == and != are defined on objects.


@dataclass(slots=True)
class ReduceOp:
    """Combines values across rows."""

    fn: Callable[[Tensor], Tensor]
    rank: int
    batch: Size
    sources: Sources
    whole: bool = False  # Whether every dim is reduced, not only batch dims.
    keeps_rows: bool = False  # True for `softmax`.


@dataclass(slots=True)
class Region:
    """The rows that a write replaces."""

    index: tuple[Any, ...] | None  # None stands for whole entries, whole-batch ones included.
    read: RowOp
