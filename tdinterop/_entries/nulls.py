"""Validity masks: how they follow their rows, and the values that null slots hold."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Size, Tensor

from tdinterop._entries.base import Leaf
from tdinterop._entries.dense import kind
from tdinterop._entries.equality import same_tensor
from tdinterop._entries.flattening import extent, flat, values_of
from tdinterop._entries.spec import Spec, null_of
from tdinterop._entries.subclasses import as_plain
from tdinterop._entries.writes import Writes
from tdinterop._plans.devices import CPU, upload
from tdinterop._plans.dims import check_rows
from tdinterop._plans.indexing import as_signed
from tdinterop._plans.ops import JoinOp, Region, RowOp, ValueOp

# A mask of rows is a bool tensor whose shape starts with the batch size. That of a container
# follows the rows by the same functions as that of an entry.


def fit_rows(valid: Tensor | None, batch: Size) -> Tensor | None:
    """A mask of rows for a container that may have gained batch dims."""
    if valid is not None:
        if len(batch) > valid.ndim:
            check_rows(batch, valid.shape)
            added = [1] * (len(batch) - valid.ndim)
            return valid.reshape((*valid.shape, *added)).expand(batch).clone()
        check_rows(valid.shape, batch)
    return valid


def move_rows(valid: Tensor, op: RowOp) -> Tensor:
    """A mask after an op. Blank rows are not null."""
    return op.fn(valid).fill_(True) if op.blank else op.fn(valid)


def join_rows(masks: Sequence[Tensor | None], op: JoinOp) -> Tensor | None:
    """The mask of a join, in which a part with none is valid."""
    first = next((mask for mask in masks if mask is not None), None)
    if first is None:
        return None
    inner, device = first.shape[op.rank :], first.device
    return op.fn(
        [
            first.new_ones(size + inner) if mask is None else upload(mask, device)
            for mask, size in zip(masks, op.sizes, strict=True)
        ]
    )


def write_rows(
    old: Tensor | None, new: Tensor | None, region: Region, writes: Writes, device: torch.device
) -> Tensor | None:
    """Queue a write to a mask, and give the mask. For a first null, that is a new one."""
    if old is None:
        if new is None or not has_null(new):
            return None
        shape = region.batch + new.shape[len(region.read.batch) :]
        old = torch.ones(shape, dtype=torch.bool, device=device)
    shape = region.read.batch + old.shape[region.read.rank :]
    source = fit_rows(new, shape)
    kind(old)._write(region, old.new_ones(shape) if source is None else source, writes)
    return old


def device_of(data: Leaf, otherwise: torch.device = CPU) -> torch.device:
    """Where a leaf's masks belong."""
    values = values_of(data)
    return otherwise if values is None else values.device


def moved(mask: Any, device: torch.device) -> Any:
    """A dense or ragged mask, or None, on a device."""
    if mask is None or device_of(mask) == device:
        return mask
    return each_value(mask, lambda flags: upload(flags, device))


def each_value(data: Leaf, fn: Callable[..., Tensor], *operands: Leaf, rank: int = 0) -> Any:
    """An element-wise function of dense or ragged data, and of masks that go with it."""
    data = as_plain(data) if isinstance(data, Tensor) else data
    return kind(data)._map_values(ValueOp(fn, rank), operands)


def all_items(data: Leaf) -> Any:
    """A mask in which every number is valid."""
    return each_value(data, lambda tensor: torch.ones_like(tensor, dtype=torch.bool))


def valid_items(data: Leaf, spec: Spec | None, rows: Tensor | None, items: Leaf | None) -> Any:
    """For each number, whether it is valid by both masks and is no null code or time."""
    null = null_of(spec)
    valid = all_items(data) if null is None else each_value(data, lambda t: t != null)
    if items is not None:
        valid = each_value(valid, _and, items)
    return valid if rows is None else each_value(valid, _and, rows, rank=rows.ndim)


def blank_nulls(data: Leaf, spec: Spec | None, rows: Tensor | None, items: Leaf | None) -> Leaf:
    """The data with NaN, the null code or zero in its null slots."""

    def fill(tensor: Tensor, valid: Tensor) -> Tensor:
        inexact = tensor.is_floating_point() or tensor.is_complex()
        null = float("nan") if inexact else null_of(spec) or 0
        valid = upload(valid, tensor.device)
        return as_signed(lambda a, b: torch.where(valid, a, b), tensor, tensor.new_full((), null))

    for mask, rank in [(rows, 0 if rows is None else rows.ndim), (items, 0)]:
        if mask is not None and kind(data)._numeric:
            data = kind(data)._map_values(ValueOp(fill, rank), [mask])
    return data


def zero_nulls(data: Leaf, rows: Tensor | None, items: Leaf | None) -> Any:
    """The data with zero in its null slots, so that it can be compared."""
    if (rows is None and items is None) or values_of(data) is None:
        return data
    op = ValueOp(lambda tensor, valid: torch.where(valid, tensor, tensor.new_zeros(())))
    return kind(data)._map_values(op, [valid_items(data, None, rows, items)])


def both(masks: Sequence[Leaf | None], rank: int) -> Any:
    """A new mask that is valid where all the given ones are; None if there is none."""
    given = [mask for mask in masks if mask is not None]
    if len(given) < 2:
        return each_value(given[0], torch.clone) if given else None
    return functools.reduce(lambda a, b: each_value(a, _and, b, rank=rank), given)


def _and(first: Tensor, second: Tensor) -> Tensor:
    return first & upload(second, first.device)


def has_null(mask: Leaf | None) -> bool:
    """Whether there is a mask, and it is false somewhere."""
    return mask is not None and (flat(mask).is_meta or not bool(flat(mask).all()))


def same_nulls(first: Leaf | None, second: Leaf | None) -> bool:
    """Whether two masks are false in the same places."""
    if first is second or not (has_null(first) or has_null(second)):
        return True
    return first is not None and second is not None and same_tensor(flat(first), flat(second))


def revived(before: Leaf, after: Any, rows: Tensor | None, items: Leaf | None) -> tuple[Any, Any]:
    """The masks after a user's function. Where it replaced a null's NaN, that is valid now."""
    numbers = [values_of(data) for data in (before, after)]
    inexact = all(values is not None and values.is_floating_point() for values in numbers)
    if not inexact or extent(before) != extent(after):
        return rows, items
    valid = valid_items(before, None, rows, items)
    now = each_value(valid, lambda mask, new: upload(mask, new.device) | ~new.isnan(), after)
    if rows is None:
        return None, now
    if extent(now) == rows.shape:
        return now, None
    return (rows, items) if same_tensor(flat(now), flat(valid)) else (None, now)
