"""Validity masks: fitting them to data, and keeping null slots at their agreed values."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Size, Tensor

from tdinterop._entries.dense import kind
from tdinterop._entries.spec import Spec, null_of
from tdinterop._entries.subclasses import as_plain
from tdinterop._errors import BatchError
from tdinterop._plans.indexing import as_signed
from tdinterop._plans.ops import ValueOp


def each_value(data: Any, fn: Callable[..., Tensor], *operands: Any, rank: int = 0) -> Any:
    """An element-wise function of dense or ragged data, and of masks that go with it."""
    data = as_plain(data) if isinstance(data, Tensor) else data
    return kind(data)._map_values(ValueOp(fn, rank), operands)


def all_rows(shape: Size, data: Any) -> Tensor:
    """A mask in which every row is valid, on the data's device."""
    device = next((tensor.device for tensor in kind(data)._tensors()), "cpu")
    return torch.ones(shape, dtype=torch.bool, device=device)


def all_items(data: Any) -> Any:
    """A mask in which every number is valid."""
    return each_value(data, lambda tensor: torch.ones_like(tensor, dtype=torch.bool))


def valid_items(data: Any, spec: Spec | None, rows: Tensor | None, items: Any) -> Any:
    """For each number, whether it is valid by both masks and is no null code or time."""
    null = null_of(spec)
    valid = all_items(data) if null is None else each_value(data, lambda t: t != null)
    if items is not None:
        valid = each_value(valid, operator.and_, items)
    return valid if rows is None else each_value(valid, _and, rows, rank=rows.ndim)


def fill_nulls(data: Any, spec: Spec | None, rows: Tensor | None, items: Any) -> Any:
    """The data with NaN, the null code or zero in its null slots."""

    def fill(tensor: Tensor, valid: Tensor) -> Tensor:
        inexact = tensor.is_floating_point() or tensor.is_complex()
        null = float("nan") if inexact else null_of(spec) or 0
        valid = valid.to(tensor.device)
        return as_signed(lambda a, b: torch.where(valid, a, b), tensor, tensor.new_full((), null))

    for mask, rank in [(rows, 0 if rows is None else rows.ndim), (items, 0)]:
        if mask is not None and kind(data)._numeric:
            data = kind(data)._map_values(ValueOp(fill, rank), [mask])
    return data


def both(masks: Sequence[Any], rank: int) -> Any:
    """Valid in all the masks that there are; None if there is none."""
    given = [mask for mask in masks if mask is not None]
    if len(given) < 2:
        return each_value(given[0], torch.clone) if given else None
    return functools.reduce(lambda a, b: each_value(a, _and, b, rank=rank), given)


def check_mask(mask: Any) -> None:
    """Refuse a mask that does not hold bools."""
    dtypes = [tensor.dtype for tensor in kind(mask)._tensors()]
    if dtypes != [torch.bool]:
        raise BatchError(f"expected a mask of bools, got {dtypes or kind(mask)._label}.")


def _and(first: Tensor, second: Tensor) -> Tensor:
    return first & second.to(first.device)


def flat(data: Any) -> Tensor:
    """All the numbers that an entry shows, in order."""
    found: list[Tensor] = []

    def record(tensor: Tensor) -> Tensor:
        found.append(tensor.reshape(-1))
        return tensor

    each_value(data, record)
    return found[0]


def has_null(mask: Any) -> bool:
    """Whether there is a mask, and it is false somewhere."""
    return mask is not None and (flat(mask).is_meta or not bool(flat(mask).all()))


def fill_zeros(data: Any, rows: Tensor | None, items: Any) -> Any:
    """The data with zero in its null slots, so that it can be compared."""
    if (rows is None and items is None) or not kind(data)._tensors():
        return data
    op = ValueOp(lambda tensor, valid: torch.where(valid, tensor, tensor.new_zeros(())))
    return kind(data)._map_values(op, [valid_items(data, None, rows, items)])


def revived(before: Any, after: Any, rows: Tensor | None, items: Any) -> tuple[Any, Any]:
    """The masks after a user's function. Where it replaced a null's NaN, that is valid now."""
    inexact = [t.is_floating_point() for data in (before, after) for t in kind(data)._tensors()]
    if inexact != [True, True] or kind(before)._extent() != kind(after)._extent():
        return rows, items
    valid = valid_items(before, None, rows, items)
    now = each_value(valid, lambda mask, new: mask | ~new.isnan(), after)
    if rows is None:
        return None, now
    if kind(now)._extent() == rows.shape:
        return now, None
    return (rows, items) if torch.equal(flat(now), flat(valid)) else (None, now)
