"""In-place writes in two steps, so that one which is refused changes nothing."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from tdinterop._entries.casts import cast_exactly
from tdinterop._errors import LockedError
from tdinterop._mmap import GUARDED, check_file
from tdinterop._plans.devices import SharedIndex
from tdinterop._plans.indexing import SIGNED
from tdinterop._plans.ops import Region
from tdinterop._torch_private import (
    are_untracked,
    base_of,
    foreach,
    has_storage,
    is_readable,
    is_untracked_view,
)

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_INDEXABLE = FLOATS | {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
copy_each = foreach("copy_")


class Writes:
    """Writes that have been checked and not yet made."""

    def __init__(self) -> None:
        self._copies: list[tuple[Callable[[Tensor, Tensor], object], Tensor, Tensor]] = []
        self._batches: list[tuple[list[Tensor], list[Tensor], set[Any], Any]] = []
        self._steps: list[Callable[[], object]] = []

    def copy(self, target: Tensor, index: SharedIndex | None, source: Tensor) -> None:
        """Queue `target[index] = source`."""
        if index is not None:
            self.copy_by(lambda old, new: assign(old, index, new), target, source)
        elif source is not target:
            self.copy_by(_copy_whole, target, source)

    def copy_by(
        self, put: Callable[[Tensor, Tensor], object], target: Tensor, source: Tensor
    ) -> None:
        """Queue `put(target, source)`, which writes the source into a part of the target."""
        check_writable(target, whole=put is _copy_whole)
        tracked = (target.requires_grad or source.requires_grad) and torch.is_grad_enabled()
        if tracked and is_untracked_view(target):
            raise LockedError(
                "autograd cannot follow a write to a view from unbind, split, iteration or "
                "no_grad. Take the rows by an index, or write under torch.no_grad()."
            )
        self._copies.append((put, target, cast_exactly(source, target)))

    def copy_all(self, targets: list[Tensor], region: Region, sources: list[Tensor]) -> bool:
        """Queue the writes of plain tensors together. False if one needs a closer look."""
        if not are_writable(targets, sources):
            return False
        try:
            read = storages(sources)
        except RuntimeError:  # A sparse tensor has no storage.
            return False
        index = region.index
        if index is None or region.read.view:
            views = targets if index is None else list(map(region.read.fn, targets))
            if not all(map(Tensor.is_same_size, views, sources)):
                return False
            run = functools.partial(copy_each, views)
        elif isinstance(rows := index.parts[0], Tensor) and _fit_rows(
            targets, index.parts, sources
        ):
            run = functools.partial(_copy_rows, targets, rows)
        else:
            return False
        self._batches.append((targets, sources, read, run))
        return True

    def then(self, step: Callable[[], object]) -> None:
        """Queue a step that cannot be refused. If it is cut short, it harms no other row."""
        self._steps.append(step)

    def commit(self) -> None:
        """Make all the writes."""
        # A source that is also written, as in td[1:] = td[:-1], must be read first.
        written = set()
        for _, target, _ in self._copies:
            written.add(_storage(target))
        for targets, _, _, _ in self._batches:
            written |= storages(targets)
        if is_lent(written - {None} if self._copies else written):
            every = written.union([_storage(source) for _, _, source in self._copies])
            every = every.union(*[read for _, _, read, _ in self._batches])
            written = every if overlap(every - {None}) else written
        ready: list[tuple[Any, ...]] = []
        for _, sources, read, run in self._batches:
            shared = not written.isdisjoint(read)
            ready.append((run, list(map(Tensor.clone, sources)) if shared else sources))
        for put, target, source in self._copies:
            shared = _storage(source) in written
            ready.append((put, target, source.clone() if shared else source))
        for run, *arguments in ready:
            run(*arguments)
        for step in self._steps:
            step()


def _storage(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if has_storage(tensor) else None


def storages(tensors: Iterable[Tensor]) -> set[Any]:
    """The storages of tensors that have memory."""
    return set(map(Tensor.untyped_storage, tensors))


def is_lent(found: set[Any]) -> bool:
    """Whether other storages may lie over these, as when both came from one NumPy array."""
    return bool(found) and not all(map(UntypedStorage.resizable, found))


def overlap(found: set[Any]) -> bool:
    """Whether two of these storages have bytes in common."""
    try:
        spans = sorted([(storage.data_ptr(), storage.nbytes()) for storage in found])
    except RuntimeError:  # That of a tensor which wraps others has no address.
        return True
    return any(start + size > after for (start, size), (after, _) in itertools.pairwise(spans))


def are_writable(targets: list[Tensor], *others: list[Tensor]) -> bool:
    """Whether plain tensors surely pass `check_writable`, and others match in dtype and device."""
    if torch.compiler.is_compiling() or not are_untracked(targets, *others):
        return False
    try:
        if not all(map(Tensor.is_contiguous, targets)):
            return False
        for target in targets if GUARDED else ():
            check_file(target)
        for tensors in others:
            for target, other in zip(targets, tensors):
                if target.dtype is not other.dtype:
                    return False
                if not (target.is_cpu and other.is_cpu) and target.device != other.device:
                    return False
    except RuntimeError:
        return False
    return torch.is_inference_mode_enabled() or not any(map(Tensor.is_inference, targets))


def _fit_rows(targets: list[Tensor], index: tuple[Any, ...], sources: list[Tensor]) -> bool:
    """Whether `_copy_rows` can write these."""
    if len(index) > 1 or not is_readable(index[0]) or index[0].ndim != 1:
        return False
    for target, source in zip(targets, sources):
        if target.dtype not in _INDEXABLE or not target.is_cpu:
            return False
        if tuple(target.shape)[1:] != tuple(source.shape)[1:]:
            return False
    return True


def _copy_rows(targets: list[Tensor], rows: Tensor, sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.index_copy_(0, rows, source)


def assign(target: Tensor, index: SharedIndex | None, source: Tensor) -> None:
    """`target[index] = source`, for any dtype and any device of the index."""
    if index is None:
        target.copy_(source)
        return
    signed = SIGNED.get(target.dtype)
    if signed is not None:
        target, source = target.view(signed), source.view(signed)
    target[index.on(target.device)] = source


def _copy_whole(target: Tensor, source: Tensor) -> None:
    target.copy_(source)


def check_writable(target: Tensor, *, whole: bool = True) -> None:
    """Raise now what torch would raise half-way through, or would get wrong."""
    if target.requires_grad and torch.is_grad_enabled():
        base = base_of(target)
        if target.is_leaf or (base.is_leaf and base.requires_grad):
            raise LockedError(
                "a leaf tensor that requires grad cannot be written in place. "
                "Write under torch.no_grad(), or clone() first."
            )
    if torch.compiler.is_compiling():
        return
    check_file(target)
    if target.is_inference() and not torch.is_inference_mode_enabled():
        raise LockedError("a tensor from inference mode cannot be written. Use clone() first.")
    if target.layout != torch.strided:
        if not whole:
            raise LockedError("rows of a sparse tensor cannot be written. Use to_dense() first.")
    elif 0 in target.stride() and _is_expanded(target):
        raise LockedError(
            "an expanded entry cannot be written, since its rows share memory. Use clone() first."
        )


def _is_expanded(tensor: Tensor) -> bool:
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() > 0 and any(size > 1 and step == 0 for size, step in dims)
