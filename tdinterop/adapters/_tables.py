"""What the adapters for tables share. None of it needs their libraries."""

from __future__ import annotations

import datetime as dt
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdinterop import Column, TensorCollection, add_key_path

Mask = NDArray[np.bool_]
INT64_DIGITS = 18
# A spec's calendars whose dates are Python's, Arrow's and pandas' too.
CALENDARS = (None, "proleptic_gregorian")


class converting:
    """A block that converts one entry. Its errors name the key, and are not of Arrow's own types.

    It is no generator, since `add_key_path` looks for the operation in this package's frames alone.
    """

    def __init__(self, key: str) -> None:
        self._key = key

    def __enter__(self) -> None:
        pass

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, Exception):
            return
        is_ours = cls in (TypeError, ValueError) or "tdinterop" in type(error).__module__
        is_type = isinstance(error, (TypeError, NotImplementedError))
        if is_ours or not (is_type or isinstance(error, (ValueError, OverflowError))):
            add_key_path(error, self._key)
            return
        text = f"{str(error).rstrip('.')}. Cast the column, or leave it out."
        plain = TypeError(text) if is_type else ValueError(text)
        add_key_path(plain, self._key)
        raise plain from error


def as_numpy(tensor: Tensor) -> NDArray[Any]:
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


def entry_of(td: TensorCollection, key: str | tuple[str, ...]) -> Column | TensorCollection:
    """A leaf as a Column, or a nested container as it is."""
    entry = td.get(key)
    if isinstance(entry, TensorCollection):
        return entry
    # A column of objects looks at all other entries for its device, which is slow in a wide table.
    holder = td if isinstance(entry, Tensor) else TensorCollection.select(td, key)
    return TensorCollection.column(holder, key)


def for_each_row(column: Column) -> Column:
    """A column with one batch dim, in which a value for the whole batch is repeated on each row."""
    if column.follows_rows:
        return column
    if column.dtype is None:
        return Column(objects=[column.tolist()] * len(column), spec=column.spec)
    tensor = column.data.data.to_dense()
    return Column(tensor.expand(len(column), *tensor.shape), spec=column.spec)


def inner_shape(sizes: Tensor) -> list[int] | None:
    """The shape after the first dim that ragged rows of these sizes share, empty rows aside."""
    if sizes.shape[-1] == 1 or not sizes.numel():
        return [0] * (sizes.shape[-1] - 1)
    sizes = sizes.flatten(0, -2)
    inner = sizes.amax(0)[1:]
    return inner.tolist() if (sizes[sizes[:, 0] > 0, 1:] == inner).all() else None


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
