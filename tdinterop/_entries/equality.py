"""Whether two stored values are the same."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor


def same_tensor(first: Tensor, second: Tensor) -> bool:
    """Equal in shape, dtype and values; NaN equals NaN."""
    if first is second:
        return True
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if first.is_meta or second.is_meta:
        return first.is_meta and second.is_meta
    second = second.to(first.device)
    return torch.equal(first, second) or bool(
        ((first == second) | (first.isnan() & second.isnan())).all()
    )


def same_object(first: Any, second: Any) -> bool:
    """Like `==`, but 1 is not True, NaN equals NaN, and arrays inside don't raise."""
    if first is second:
        return True
    if isinstance(first, str) and isinstance(second, str):
        return first == second
    if type(first) is not type(second):
        return False
    if isinstance(first, Tensor):
        return same_tensor(first, second)
    if isinstance(first, np.ndarray):
        if first.dtype == second.dtype == object:
            return first.shape == second.shape and all(map(same_object, first.flat, second.flat))
        return np.array_equal(first, second, equal_nan=first.dtype.kind in "fc")
    if isinstance(first, (list, tuple)):
        return len(first) == len(second) and all(map(same_object, first, second))
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(
            same_object(first[key], second[key]) for key in first
        )
    try:
        return bool(first == second) or bool(first != first and second != second)
    except (TypeError, ValueError, RuntimeError):
        return False  # An element-wise ==: nothing shows that they are the same.
