"""In-place writes in two steps, so that one which is refused changes nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tdinterop._errors import BatchError, LockedError
from tdinterop._mapped import check_file
from tdinterop._plans.indexing import on_device
from tdinterop._torch_private import base_of, is_readable, is_untracked_view, owner

# torch cannot write rows into these, but it can into a signed view.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class Writes:
    """Writes that have been checked and not yet made."""

    def __init__(self) -> None:
        self._copies: list[tuple[Tensor, tuple[Any, ...] | None, Tensor]] = []
        self._steps: list[Callable[[], object]] = []

    def copy(self, target: Tensor, index: tuple[Any, ...] | None, source: Tensor) -> None:
        """Queue `target[index] = source`."""
        if source is not target or index is not None:
            check_writable(target, index)
            tracked = (target.requires_grad or source.requires_grad) and torch.is_grad_enabled()
            if tracked and is_untracked_view(target):
                raise LockedError(
                    "autograd cannot follow a write to a view from unbind, split, iteration or "
                    "no_grad. Take the rows by an index, or write under torch.no_grad()."
                )
            self._copies.append((target, index, cast_exactly(source, target)))

    def then(self, step: Callable[[], object]) -> None:
        """Queue a step that cannot fail."""
        self._steps.append(step)

    def commit(self) -> None:
        """Make all the writes."""
        # A source that is also written, as in td[1:] = td[:-1], must be read first.
        written = {owner(target) for target, _, _ in self._copies}
        sources = [s.clone() if owner(s) in written else s for _, _, s in self._copies]
        for (target, index, _), source in zip(self._copies, sources, strict=True):
            assign(target, index, source)
        for step in self._steps:
            step()


def assign(target: Tensor, index: tuple[Any, ...] | None, source: Tensor) -> None:
    """`target[index] = source`, for any dtype and any device of the index."""
    if index is None:
        target.copy_(source)
        return
    signed = _SIGNED.get(target.dtype)
    if signed is not None:
        target, source = target.view(signed), source.view(signed)
    target[on_device(index, target)] = source


def check_writable(target: Tensor, index: tuple[Any, ...] | None = None) -> None:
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
        if index is not None:
            raise LockedError("rows of a sparse tensor cannot be written. Use to_dense() first.")
    elif 0 in target.stride() and _is_expanded(target):
        raise LockedError(
            "an expanded entry cannot be written, since its rows share memory. Use clone() first."
        )


def _is_expanded(tensor: Tensor) -> bool:
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() > 0 and any(size > 1 and step == 0 for size, step in dims)


def cast_exactly(source: Tensor, like: Tensor) -> Tensor:
    """`source` with the dtype and device of `like`. Floats may round; nothing else may change."""
    if source.dtype == like.dtype:
        return source if source.device == like.device else source.to(like.device)
    if source.is_complex() and not like.is_complex():
        exact = False
    elif like.is_complex() or source.is_meta:
        exact = True
    elif like.is_floating_point():
        exact = not _overflows(source, like.dtype)
    else:
        back = source.to(like.dtype).to(source.dtype)
        # -1 survives the trip through an unsigned type of the same width.
        wraps = source.dtype.is_signed and not like.dtype.is_signed and bool((source < 0).any())
        exact = not wraps and torch.equal(back, source)
    if not exact:
        raise BatchError(
            f"expected values that {like.dtype} can hold, got {source.dtype} values that would "
            "change. Cast them yourself, or give the entry a wider dtype."
        )
    return source.to(like.device, like.dtype)


def _overflows(source: Tensor, dtype: torch.dtype) -> bool:
    if source.dtype.itemsize < dtype.itemsize or not is_readable(source):
        return False
    return bool((source.double().isfinite() & ~source.to(dtype).double().isfinite()).any())


def scalar_like(value: complex | Tensor, like: Tensor) -> Tensor:
    """A number as a 0-d tensor with the dtype and device of `like`."""
    if not isinstance(value, Tensor):
        wide = {float: torch.float64, complex: torch.complex128}.get(type(value))
        value = torch.tensor(value, dtype=wide, device="cpu")
    return cast_exactly(value, like)
