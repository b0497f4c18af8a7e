"""A column of Python objects as the numbers, codes or fields that they stand for."""

from __future__ import annotations

import datetime as dt
from decimal import Decimal
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Size, Tensor

from tdinterop._entries.arrow_source import TEXT, arrow_type
from tdinterop._entries.column import Column
from tdinterop._entries.described import Described
from tdinterop._entries.flattening import values_of
from tdinterop._entries.labels import to_codes
from tdinterop._entries.layout import make_layout
from tdinterop._entries.lists import exact_numbers, flatten, valid_of
from tdinterop._entries.objects import NonTensorStack
from tdinterop._entries.pandas_source import was_text
from tdinterop._entries.ragged import RaggedTensor
from tdinterop._entries.retyping import objects_of, retyped
from tdinterop._entries.spec import Spec
from tdinterop._errors import BatchError
from tdinterop._plans.devices import upload


def holds_text(spec: Spec) -> bool:
    """Whether a column of objects is known to be one of strings."""
    from_pandas = (spec.dtype or "").removesuffix("[pyarrow]")
    return was_text(spec.source) or arrow_type(spec) in TEXT or from_pandas in TEXT


def _shape(entry: Described, batch: Size) -> Size:
    return Size(Column._of(entry, batch).shape)  # type: ignore[arg-type]


def as_scalars(entry: Described, batch: Size, device: torch.device) -> Described | None:
    """Objects that are all bools, all numbers or all times as a tensor; else None."""
    objects, shape = objects_of(entry, batch), _shape(entry, batch)
    types = set(map(type, objects)) - {type(None)}
    if all(issubclass(cls, dt.date) for cls in types):
        has_time = any(issubclass(cls, dt.datetime) for cls in types)
        if has_time and any(getattr(item, "tzinfo", None) for item in objects):
            return None
        unit = "ns" if any(getattr(item, "nanosecond", 0) for item in objects) else "us"
        return encoded(entry, batch, Spec("datetime", unit=unit if has_time else "D"), device)
    data = exact_numbers(objects)
    if data is None:
        return None
    rows = valid_of(objects, shape)
    return (
        Described(upload(data.view(shape), device), retyped(entry.spec), rows).gathered().blanked()
    )


def as_numbers(
    entry: Described, batch: Size, like: Tensor, device: torch.device
) -> Described | None:
    """Numbers, or even lists of them in each row, on their way to the dtype of `like`."""
    objects, shape = objects_of(entry, batch), _shape(entry, batch)
    items, sizes = objects, None
    if list in map(type, objects):
        found = [([0], []) if row is None else flatten(row) for row in objects]
        ndim = max(len(size) for size, _ in found)
        if any(inner and len(size) != ndim for size, inner in found):
            return None
        items = [item for _, inner in found for item in inner]
        sizes = torch.tensor([size + [0] * (ndim - len(size)) for size, _ in found], device="cpu")
    if Decimal in map(type, items):
        items = [_number(item, like) if type(item) is Decimal else item for item in items]
    numbers = exact_numbers(items)
    if numbers is None:
        return None
    numbers, spec, rows = upload(numbers, device), retyped(entry.spec), valid_of(objects, shape)
    if sizes is None:
        return Described(numbers.view(shape), spec, rows).gathered().blanked()
    data = RaggedTensor._of(numbers, make_layout(sizes.view(*shape, -1)))
    valid = valid_of(items, numbers.shape)
    mask = None if valid is None else data._with_values(upload(valid, device))
    return Described(data, spec, rows, mask).gathered().blanked()


def _number(value: Decimal, like: Tensor) -> object:
    """A decimal may round as a float does, but not on its way to an integer."""
    if like.is_floating_point() or like.is_complex():
        return float(value) if np.isfinite(float(value)) == value.is_finite() else value
    return int(value) if value.is_finite() and value == value.to_integral_value() else value


def encoded(
    entry: Described, batch: Size, spec: Spec, device: torch.device, *, lenient: bool = False
) -> Described:
    """Objects, or lists of them, as the integers of a spec. If `lenient`, a new label is null."""
    objects, shape = objects_of(entry, batch), _shape(entry, batch)
    lists = [item for item in objects if item is not None]
    is_ragged = bool(lists) and all(type(item) is list for item in lists)
    items = [inner for item in lists for inner in item] if is_ragged else objects
    if spec.logical == "categorical":
        codes = to_codes(spec, items, lenient=lenient)
        numbers = torch.tensor(codes, dtype=torch.int64, device="cpu")
    else:
        numbers = _steps(spec, items)
    numbers, rows = upload(numbers, device), valid_of(objects, shape)
    if not is_ragged:
        return Described(
            numbers.view(shape), spec, None if spec.null is not None else rows
        ).gathered()
    lengths = torch.tensor([len(item or ()) for item in objects], device="cpu")
    data = RaggedTensor._of(numbers, make_layout(lengths.view(*shape, 1)))
    valid = None if spec.null is not None else valid_of(items, Size([len(items)]))
    return Described(
        data, spec, rows, None if valid is None else data._with_values(valid)
    ).gathered()


def needs_encoding(spec: object, entry: Described) -> TypeGuard[Spec]:
    """Whether labels, times or decimals were given as Python objects, one a row."""
    takes_values = isinstance(spec, Spec) and spec.logical not in (None, "period", "prng_key")
    return takes_values and isinstance(entry.data, NonTensorStack)


def for_spec(entry: Described, batch: Size, spec: Spec, device: torch.device) -> Described:
    """Objects that were given with a spec. A categorical with no labels takes theirs, sorted."""
    objects = objects_of(entry, batch)
    items = [item for row in objects for item in (row if type(row) is list else [row])]
    present = [item for item in items if item is not None and item == item]
    if any(isinstance(item, (int, float, np.number)) for item in present):
        raise BatchError(
            f"expected int64 for a {spec.logical}, got numbers among objects, which could be the "
            "values or the stored integers. Pass spec.encode(values), or a tensor and valid=."
        )
    if spec.logical == "categorical" and not spec.labels:
        if spec.ordered or not all(isinstance(item, str) for item in present):
            raise BatchError("only unordered strings give a spec its labels. Pass labels=.")
        spec = spec.replace(labels=sorted(set(map(str, present))))
    return encoded(entry, batch, spec, device)


def _steps(spec: Spec, items: list[Any]) -> Tensor:
    bare = spec.replace(source={}, attrs={}, dtype=None)  # An error shows the spec.
    try:
        return bare.encode([0 if item is None and spec.null is None else item for item in items])
    except ValueError as error:
        if spec.logical != "decimal":
            raise
        given = str(error).rpartition(": ")[2]
        raise BatchError(f"expected decimals or finite numbers, got {given:.60}.") from error


def as_fields(entry: Described, batch: Size) -> tuple[dict[str, Described], Tensor | None] | None:
    """Dicts as a column for each key, and the mask of the rows; None for any other entry."""
    if entry._whole or values_of(entry) is not None or _shape(entry, batch) != batch:
        return None
    rows = objects_of(entry, batch)
    if not set(map(type, rows)) <= {dict, type(None)}:
        return None
    keys = dict.fromkeys(key for row in rows for key in row or ())
    if not set(map(type, keys)) <= {str}:
        return None
    columns = {key: [row.get(key) if row else None for row in rows] for key in keys}
    fields = {
        key: Described(NonTensorStack._of(column, batch), None, valid_of(column, batch))
        for key, column in columns.items()
    }
    return fields, valid_of(rows, batch)
