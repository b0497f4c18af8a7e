"""Casts that are exact or loud: floats may round, and nothing else may change."""

from __future__ import annotations

import torch
from torch import Tensor

from tdinterop._errors import BatchError
from tdinterop._plans.devices import upload
from tdinterop._torch_private import has_values, is_readable

_WIDE = {float: torch.float64, complex: torch.complex128}


def cast_exactly(source: Tensor, like: Tensor) -> Tensor:
    """`source` with the dtype and device of `like`."""
    return upload(exactly(source, like.dtype), like.device)


def exactly(source: Tensor, dtype: torch.dtype) -> Tensor:
    """`source` in another dtype. On a device, a cast that could change a value waits for it."""
    if source.dtype == dtype:
        return source
    drops_imaginary = source.is_complex() and not dtype.is_complex
    result = source if drops_imaginary else source.to(dtype)
    if drops_imaginary or not (source.is_meta or _is_kept(source, result)):
        raise BatchError(
            f"expected values that {dtype} can hold, got {source.dtype} values that would "
            "change. Cast them yourself, or give the entry a wider dtype."
        )
    return result


def _is_kept(source: Tensor, result: Tensor) -> bool:
    (low, high), (least, most) = _bounds(source.dtype), _bounds(result.dtype)
    fits = least <= low and high <= most
    if result.is_floating_point() or result.is_complex():
        if fits or not has_values(source):
            return True
        # Some narrow floats stop at their greatest value, and have no infinity to show it.
        wide, narrow = _real(source), _real(result)
        spoilt = wide.isfinite() & ~narrow.isfinite()
        if result.itemsize == 1:
            spoilt |= ~narrow.isinf() & (
                wide.abs() > most * (1 + torch.finfo(result.dtype).eps / 2)
            )
        return not spoilt.any()
    if fits and not source.is_floating_point():
        return True
    wide = _real(source)[..., 0] if source.is_floating_point() else source
    # A value that wraps can survive the way back, but not with its sign.
    changed = (result.to(wide.dtype) != wide) | (_is_negative(result) != _is_negative(wide))
    if source.is_floating_point():
        changed |= ~wide.isfinite() | (wide >= float(most + 1))
    return not changed.any()


def _bounds(dtype: torch.dtype) -> tuple[float, float]:
    if dtype == torch.bool:
        return 0, 1
    info = torch.finfo(dtype) if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype)
    return info.min, info.max


def _real(tensor: Tensor) -> Tensor:
    """The values as floats that every device can compare."""
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor[..., None]
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _is_negative(tensor: Tensor) -> Tensor:
    return tensor < 0 if tensor.dtype.is_signed else torch.zeros_like(tensor, dtype=torch.bool)


def scalar_like(value: complex | Tensor, like: Tensor) -> Tensor:
    """A number as a 0-d tensor with the dtype and device of `like`."""
    if not isinstance(value, Tensor):
        value = torch.tensor(value, dtype=_WIDE.get(type(value)), device="cpu")
    if like.is_cpu or value.ndim or value.requires_grad or not is_readable(value):
        return cast_exactly(value, like)
    return like.new_full((), exactly(value, like.dtype).item())  # With no transfer.
