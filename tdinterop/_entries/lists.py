"""Python's numbers, and lists of them, as tensors in which None is a null."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Size, Tensor

from tdinterop._entries.base import Leaf
from tdinterop._entries.casts import from_python, has_wide_int, is_numbers, new_numbers
from tdinterop._entries.described import Described, as_described


def is_none(item: object) -> bool:
    """Whether it is None, or one of pandas' words for it."""
    cls = type(item)
    return item is None or (cls.__name__ in ("NAType", "NaTType") and "pandas" in cls.__module__)


def valid_of(objects: list[Any], shape: Size) -> Tensor | None:
    """A mask that is false on None, if there is one."""
    valid = [item is not None for item in objects]
    return None if all(valid) else torch.tensor(valid, device="cpu").view(shape)


def flatten(value: Any) -> tuple[list[int], list[Any]]:
    """The shape of nested lists as far as they are even, and what lies at that depth."""
    shape: list[int] = []
    items = [value]
    while len(shape) < 64 and set(map(type, items)) == {list} and len(set(map(len, items))) == 1:
        shape.append(len(items[0]))
        items = [item for part in items for item in part]
    return shape, items


def exact_numbers(items: list[Any]) -> Tensor | None:
    """Bools or numbers in a dtype that changes none, with 0 for None. None if there is no such."""
    types = set(map(type, items)) - {type(None)}
    dtype = next((d for family, d in _FAMILIES if all(issubclass(t, family) for t in types)), None)
    if dtype is None or np.timedelta64 in types:
        return None
    numbers = [0 if item is None else item for item in items]
    if dtype.is_floating_point and has_wide_int(numbers):
        if not all(float(number).is_integer() and abs(number) < 2**63 for number in numbers):
            return None
        dtype = torch.int64
    return from_python(numbers, dtype)


_FAMILIES: list[tuple[Any, torch.dtype]] = [
    ((bool, np.bool_), torch.bool),
    ((int, np.integer), torch.int64),
    ((int, float, np.integer, np.floating), torch.float64),
]


def with_null_items(value: Any, dtype: torch.dtype | None = None) -> Described | None:
    """One sample's number or even lists, if they hold a null; else None.

    NaN is a null for a dtype that lacks it. With no dtype, there must be a number to tell it.
    """
    shape, items = flatten(value)
    lacks_nan = dtype is not None and not (dtype.is_floating_point or dtype.is_complex)
    valid = [
        not (is_none(x) or (lacks_nan and isinstance(x, float | np.floating) and x != x))
        for x in items
    ]
    numbers = [item for item, flag in zip(items, valid, strict=True) if flag]
    if all(valid) or list in map(type, numbers) or not is_numbers(numbers):
        return None
    if dtype is None and not numbers:
        return None
    filled = [item if flag else False for item, flag in zip(items, valid, strict=True)]
    data = (new_numbers(filled) if dtype is None else from_python(filled, dtype)).view(shape)
    mask = torch.tensor(valid, device=data.device).view(shape)
    return (Described(data, None, None, mask) if shape else Described(data, None, mask)).blanked()


def with_null_rows(value: list[Any], old: Leaf, batch: Size) -> Any:
    """A list that is written over a tensor, with nulls for its Nones. Any other list as it is."""
    own = as_described(old)
    if type(own.data) is not Tensor or (own.spec is not None and own.spec.logical is not None):
        return value
    if torch.compiler.is_compiling() or not any(map(is_none, flatten(value)[1])):
        return value
    found = with_null_items(value, own.data.dtype)
    if found is None or not isinstance(found.items, Tensor) or found.items.shape != batch:
        return value if found is None else found
    return Described(found.data, None, found.items)
