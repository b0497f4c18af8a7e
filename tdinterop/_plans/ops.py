"""What a method hands to a walk. Every function here leaves dims after the batch dims alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Size, Tensor

from tdinterop._plans.devices import SharedIndex, upload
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
    # Positions on a device are left to its kernels, since to read them is to wait. This reads them.
    check: Callable[[], object] | None = None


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
    missing: bool = False  # Whether a key that a part lacks, or holds None for, gives nulls.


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
    home: torch.device | None = None  # Where a comparison of objects puts its answer.
    # For tensors whose values must stay, such as codes and masks. By default they are copied.
    carry: Callable[[Tensor], Tensor] | None = None
    on_valid: Callable[..., Tensor] | None = None  # If `fn` puts values where there were nulls.
    on_objects: Callable[[Any, Any], bool] | None = None  # Only == and != are defined on objects.
    # Does what `fn` does to whole lists of plain tensors at once; and the same in place.
    many: Callable[..., Sequence[Tensor]] | None = None
    many_: Callable[..., object] | None = None

    def for_exact(self) -> ValueOp:
        """The part of this op that leaves values as they are: its move, or its copy."""
        device = self.device

        def copy(tensor: Tensor) -> Tensor:
            if self.view:
                return tensor
            moved = tensor if device is None else upload(tensor, device)
            return tensor.clone(memory_format=torch.contiguous_format) if moved is tensor else moved

        return ValueOp(self.carry or copy, view=self.view, batch=self.batch)


CLONE = ValueOp(Tensor.clone, carry=Tensor.clone)


@dataclass(slots=True)
class ReduceOp:
    """Combines values across rows."""

    fn: Callable[[Tensor], Tensor]
    rank: int
    batch: Size
    sources: Sources
    dims: tuple[int, ...] = ()  # The batch dims that are reduced.
    whole: bool = False  # Whether every dim is reduced, not only batch dims.
    keeps_rows: bool = False  # True for `softmax`.

    def for_mask(self) -> ReduceOp:
        """Whether all the values that go into each result are valid."""

        def reduce(mask: Tensor) -> Tensor:
            if self.whole:
                return mask.all().reshape(self.batch)
            valid = mask.all(self.dims, keepdim=True)
            if self.keeps_rows:
                return valid.expand(mask.shape).clone()
            return valid.reshape((*self.batch, *mask.shape[self.rank :]))

        return replace(self, fn=reduce)


@dataclass(slots=True)
class Region:
    """The rows that a write replaces."""

    index: SharedIndex | None  # None stands for whole entries, whole-batch ones included.
    read: RowOp
    batch: Size  # The size of the container that is written.


def all_valid(mask: Tensor, *operands: Any) -> Tensor:
    """The `on_valid` of a function that replaces every value."""
    return torch.ones_like(mask)
