"""Casts that are exact or loud: floats may round, and nothing else may change."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdinterop._errors import BatchError, EntryTypeError, warn
from tdinterop._plans.devices import upload
from tdinterop._torch_private import has_values, is_readable

_FEW = 256  # Up to this many numbers, Python checks them faster than torch.
_PYTHON = frozenset({bool, int, float, complex})
_NUMBERS = _PYTHON | {np.dtype(code).type for code in "?bhilqBHILQefdFD"}


def cast_exactly(source: Tensor, like: Tensor) -> Tensor:
    """`source` with the dtype and device of `like`."""
    return upload(exactly(source, like.dtype), like.device)


def exactly(source: Tensor, dtype: torch.dtype, *, whole: bool = False) -> Tensor:
    """`source` in another dtype. With `whole`, an integer may not round either, as a float may.

    On a device, a cast that could change a value waits for it.
    """
    if source.dtype == dtype:
        return source
    drops_imaginary = source.is_complex() and not dtype.is_complex
    result = source if drops_imaginary else source.to(dtype)
    if drops_imaginary or not (
        source.is_meta or (_is_kept(source, result) and not (whole and _rounds(source, result)))
    ):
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


def _rounds(source: Tensor, result: Tensor) -> bool:
    if source.is_floating_point() or source.is_complex() or not has_values(source):
        return False
    real = result.real if result.is_complex() else result
    return real.is_floating_point() and not (
        _is_kept(real, back := real.to(source.dtype)) and torch.equal(back, source)
    )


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
        value = _widest(value)
    if like.is_cpu or value.ndim or value.requires_grad or not is_readable(value):
        return cast_exactly(value, like)
    return like.new_full((), exactly(value, like.dtype).item())  # With no transfer.


def from_python(value: Any, dtype: torch.dtype) -> Tensor:
    """Python's numbers, or even lists of them, in a dtype, and not by way of the default one."""
    is_inexact = dtype.is_floating_point or dtype.is_complex
    return exactly(_widest(_plain(value, whole=not is_inexact)), dtype)


def is_numbers(value: list[Any]) -> bool:
    """Whether a list holds only Python's or NumPy's numbers, or only such lists."""
    for _ in range(64):  # Bounded, since a list may hold itself.
        types = set(map(type, value))
        if types != {list}:
            return types <= _NUMBERS
        value = [item for part in {id(part): part for part in value}.values() for item in part]
    return False


def has_wide_int(numbers: list[Any]) -> bool:
    """Whether there is an integer that float64 would change."""
    integers = (int(number) for number in numbers if isinstance(number, int | np.integer))
    return any(abs(n) > 2**53 and (n.bit_length() > 1023 or float(n) != n) for n in integers)


def _plain(value: Any, *, whole: bool) -> Any:
    """Python's own numbers. With `whole`, 2.0 is 2, since a large id beside it would be rounded."""
    if isinstance(value, list):
        is_plain = set(map(type, value)) <= ({int, bool} if whole else _PYTHON)
        return value if is_plain else [_plain(item, whole=whole) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    is_whole = whole and isinstance(value, float) and value.is_integer() and abs(value) < 2**64
    return int(value) if is_whole else value


def _widest(value: Any) -> Tensor:
    if torch.compiler.is_compiling():
        wide = {float: torch.float64, complex: torch.complex128}.get(type(value))
        return torch.tensor(value, dtype=wide, device="cpu")
    array = np.array(value)
    if array.dtype.kind == "f" and array.size and np.abs(array).max() >= 2**63:
        # NumPy makes floats of small ints beside those that only uint64 holds.
        exact = np.array(value, object)
        if all(isinstance(item, int) and item >= 0 for item in exact.flat):
            array = exact.astype(np.uint64)
    if array.dtype.kind not in "biufc":
        raise EntryTypeError(f"expected numbers that fit in 64 bits, got {value!r:.60}.")
    return torch.from_numpy(
        array.astype(f"{array.dtype.kind}{array.itemsize}") if array.dtype.kind == "u" else array
    )


def new_numbers(value: Any) -> Tensor:
    """Python's numbers as a new entry: floats get the default dtype, if that keeps them."""
    tensor = torch.tensor(value)
    if not (tensor.is_floating_point() or tensor.is_complex()) or not is_readable(tensor):
        return tensor
    limit = 2 / torch.finfo(tensor.dtype).eps  # Up to here, each whole number has a float.
    if tensor.ndim > 1 or tensor.numel() > _FEW:
        is_small = not (tensor.abs() >= limit).any()
    else:
        is_small = max(map(abs, value if tensor.ndim else [value]), default=0) < limit
    if is_small:
        return tensor
    wide = torch.tensor(value, dtype=torch.complex128 if tensor.is_complex() else torch.float64)
    fix = "Give it a dtype, as by torch.tensor(..., dtype=) or Collator(dtypes={key: dtype})."
    if (wide.isfinite() & ~tensor.isfinite()).any():
        raise BatchError(f"has a number that is too large for {tensor.dtype}. {fix}")
    # Beyond 2**53 a float was rounded before it came here, but an int was not.
    is_rounded, is_large = (wide - tensor).abs() >= 1, wide.abs() >= 2**53
    if is_large.any():
        numbers = np.array(value, object)[is_large.numpy(force=True)].tolist()
        if has_wide_int(numbers):
            raise BatchError(
                "has integers that no float can hold, beside floats. Keep it in integers, with "
                "valid= for its nulls, or cast it yourself."
            )
        is_int = [isinstance(number, int | np.integer) for number in numbers]
        is_rounded[is_large] &= is_large.new_tensor(is_int)
    if is_rounded.any():
        warn(f"{tensor.dtype} rounds whole numbers this large, such as Unix times and ids. {fix}")
    return tensor
