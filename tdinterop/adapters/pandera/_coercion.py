"""Casts that change no value, apart from rounding floats."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tdinterop import RaggedTensor, TensorDict
from tdinterop.adapters.pandera._column import Column, Methods


def lost_values(column: Column, dtype: torch.dtype) -> Tensor | None:
    """Which values a cast would change; None if none. Nulls stay nulls."""
    assert column.numbers is not None
    # On the CPU, since not every device has float64.
    lost = _lost(column.numbers.cpu(), dtype).to(column.numbers.device)
    lost = lost if column.nulls is None else lost & ~column.nulls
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


def cast_entry(column: Column, dtype: torch.dtype) -> dict[str, Any]:
    """The arguments of `set` for the entry in another dtype, with its spec and masks."""
    td, key, entry = column.td, column.key, column.entry
    masks: list[Any] = []
    if column.has_rows:
        rows, usual = Methods.valid(td, key, per="row"), Methods.valid(td, key)
        masks = [] if rows.all() else [rows]
        is_ragged = isinstance(entry, RaggedTensor)
        if column.nulls is not None:
            items = Methods.valid(td, key, per="item")
            # An integer cannot be NaN, so a mask takes over.
            loses_nan = not (dtype.is_floating_point or dtype.is_complex) and bool(
                column.comparable.isnan().any()
            )
            if loses_nan:
                nan = TensorDict(mask=entry, batch_size=column.batch).isnan()
                items = (TensorDict(mask=items, batch_size=column.batch) & ~nan)["mask"]
            if is_ragged or loses_nan or usual.shape != rows.shape:
                masks = [*masks, items] if is_ragged or items.shape != rows.shape else [items]
    return {"item": entry.to(dtype), "spec": column.spec, "valid": tuple(masks) or None}
