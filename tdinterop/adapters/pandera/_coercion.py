"""Casts that change no value, apart from rounding floats."""

from __future__ import annotations

import torch
from torch import Tensor

from tdinterop import Column
from tdinterop.adapters.pandera._target import Target


def lost_values(target: Target, dtype: torch.dtype) -> Tensor | None:
    """Which values a cast would change; None if none. Nulls stay nulls."""
    assert target.numbers is not None
    # On the CPU, since not every device has float64.
    lost = _lost(target.numbers.cpu(), dtype).to(target.numbers.device)
    lost = lost if target.nulls is None else lost & ~target.nulls
    return lost if lost.any() else None


def _lost(numbers: Tensor, dtype: torch.dtype) -> Tensor:
    if numbers.is_complex():
        imaginary = _lost(numbers.imag, dtype) if dtype.is_complex else numbers.imag != 0
        return _lost(numbers.real, dtype) | imaginary
    dtype = dtype.to_real() if dtype.is_complex else dtype
    wide = numbers.double()
    if dtype == torch.bool:
        return (wide != 0) & (wide != 1)
    if numbers.is_floating_point() and not dtype.is_floating_point:
        return (wide != wide.trunc()) | _outside(wide, dtype)
    cast = numbers.to(dtype)
    if numbers.is_floating_point():
        too_large = wide.isfinite() & (wide.abs() > torch.finfo(dtype).max)
        return too_large | (wide.isinf() & (cast.double() != wide))
    changed = cast.to(numbers.dtype) != numbers
    if dtype.is_floating_point and numbers.dtype != torch.bool:
        return changed | _outside(cast.double(), numbers.dtype)
    # A change of sign survives the round trip.
    return changed | ((cast.double() < 0) != (wide < 0))


def _outside(wide: Tensor, dtype: torch.dtype) -> Tensor:
    limits = torch.iinfo(dtype)
    return ~((wide >= float(limits.min)) & (wide < float(limits.max + 1)))


def cast_entry(target: Target, dtype: torch.dtype) -> Column:
    """The entry in another dtype, with its spec and nulls."""
    column = target.column
    assert column is not None
    if not column.follows_rows:
        return column.replace(column.data.data.to(dtype))
    cast, holds_nan = column.data.to(dtype), dtype.is_floating_point or dtype.is_complex
    if holds_nan or target.nulls is None or not (nan := target.comparable.isnan()).any():
        return column.replace(cast)
    # An integer cannot be NaN, so a mask takes over.
    rows, items = column.valid_rows, column.valid_items & ~nan.reshape(-1)
    batch, spec = column.batch_size, column.spec
    if column.shape == rows.shape:
        return Column(cast, batch_size=batch, spec=spec, valid_rows=items.view(rows.shape))
    mask = None if rows.all() else rows
    return Column(cast, batch_size=batch, spec=spec, valid_rows=mask, valid_items=items)
