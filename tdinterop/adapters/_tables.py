"""What the adapters for tables share. None of it needs their libraries."""

from __future__ import annotations

import contextlib
import datetime as dt
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tdinterop import RaggedTensor

NAT = -(2**63)
INT64_DIGITS = 18
# A spec's calendars whose dates are Python's, Arrow's and pandas' too.
CALENDARS = (None, "proleptic_gregorian")


@contextlib.contextmanager
def naming(operation: str, key: Any, what: str = "column") -> Iterator[None]:
    """Say which column an error is about. The innermost block knows best."""
    try:
        yield
    except (TypeError, ValueError, OverflowError, NotImplementedError) as error:
        if hasattr(error, "column"):
            raise
        key = key[0] if type(key) is tuple and len(key) == 1 else key
        text = str(error).removeprefix(f"{operation}: ").rstrip(".")
        has_fix = type(error) in (TypeError, ValueError) or "tdinterop" in type(error).__module__
        fix = "" if has_fix else " Cast the column, or leave it out."
        kind = TypeError if isinstance(error, (TypeError, NotImplementedError)) else ValueError
        named = kind(f"{operation}: {what} {key!r}: {text}.{fix}")
        vars(named)["column"] = key
        raise named from error


def as_numpy(tensor: Tensor) -> Any:
    """The numbers on the CPU, widened exactly if NumPy lacks their dtype. It may be a view."""
    if tensor.is_meta:
        raise ValueError("is on the meta device, so it has no values. Use exclude() first.")
    tensor = tensor.detach()
    tensor = tensor.as_subclass(Tensor) if tensor.layout == torch.strided else tensor.to_dense()
    if tensor.is_floating_point() and tensor.itemsize < 4 and tensor.dtype != torch.float16:
        tensor = tensor.float()
    elif tensor.dtype == torch.complex32:
        tensor = tensor.to(torch.complex64)
    return tensor.numpy(force=True)


def ragged_rows(ragged: RaggedTensor) -> list[Tensor]:
    """Views of the rows under all batch dims, in order."""
    rows: list[Any] = [ragged]
    for _ in ragged.batch_size:
        rows = [row for part in rows for row in part.unbind()]
    return rows


def flat_values(entry: Tensor | RaggedTensor) -> Tensor:
    """All the numbers in one dim, in order."""
    try:
        return (entry if isinstance(entry, Tensor) else entry.values()).reshape(-1)
    except RuntimeError:  # The rows differ in more than their first dim.
        assert isinstance(entry, RaggedTensor)
        return torch.cat([row.as_subclass(Tensor).reshape(-1) for row in ragged_rows(entry)])


def for_arrow(values: Sequence[Any], kind: Any) -> Any:
    """The values for `pyarrow.array(values, kind)`, with any zoned datetime in UTC.

    Under PYARROW_IGNORE_TIMEZONE, which Pandera sets, pyarrow takes every wall clock for UTC.
    """
    return _in_utc(list(values)) if "tz=" in str(kind) else values


def _in_utc(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_in_utc, value))
    if isinstance(value, dict):
        return {key: _in_utc(item) for key, item in value.items()}
    return value.astimezone(dt.UTC) if isinstance(value, dt.datetime) and value.tzinfo else value
