"""Comparing an entry by what its values mean. A null compares false."""

from __future__ import annotations

import datetime as dt
import decimal
import functools
import math
import numbers
import operator
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Size, Tensor

from tdinterop._entries import nulls
from tdinterop._entries.base import Leaf
from tdinterop._entries.codec import NANOSECONDS, to_steps
from tdinterop._entries.dense import kind
from tdinterop._entries.described import Described
from tdinterop._entries.flattening import extent, flat, shape_of, to_buffers, values_of
from tdinterop._entries.labels import code_of, with_labels
from tdinterop._entries.pool import take
from tdinterop._entries.spec import Spec, check_meaning
from tdinterop._errors import BatchError, EntryTypeError
from tdinterop._plans.devices import upload

Operator: TypeAlias = Callable[[Any, Any], Any]
_EQUALITY = (operator.eq, operator.ne)
_NO_SPEC = Spec()
_NUMBERS = (numbers.Number, np.bool_)


def compare(
    entry: Described, batch: Size, device: torch.device, op: Operator, other: object
) -> Any:
    """`op` of each value and one value, or the value that another entry has in its place."""
    if isinstance(other, Tensor) and (entry.spec or _NO_SPEC).logical is not None:
        raise EntryTypeError("a tensor holds stored integers. Compare it with td[key] itself.")
    other = _unboxed(other)
    if isinstance(other, Tensor):
        other = Described(upload(other, device))
    if isinstance(other, Described):
        return _compare_entries(entry, other, batch, device, op)
    _check_single(other)
    if values_of(entry) is None:
        objects, shape = _objects(entry, batch)
        value = _like_objects(objects, other)
        flags = [item is not None and bool(op(item, value)) for item in objects]
        return _object_flags(entry, flags, shape, device)
    return _where_valid(entry, _test(entry.spec or _NO_SPEC, _dtype(entry), op, other))


def is_in(entry: Described, batch: Size, device: torch.device, given: Iterable[Any]) -> Any:
    """Whether each value equals one of those given."""
    if isinstance(given, (str, bytes)) or not isinstance(given, Iterable):
        raise EntryTypeError(f"expected a list of values, got {given!r:.60}. For one, use ==.")
    wanted = given.tolist() if isinstance(given, Tensor) else list(map(_unboxed, given))
    wanted = [value for value in wanted if not _is_null(value)]
    for value in wanted:
        _check_single(value)
    if values_of(entry) is None:
        objects, shape = _objects(entry, batch)
        examples = list({type(item): item for item in objects}.values())
        known = {_like_objects(examples, value) for value in wanted}
        flags = [item is not None and item in known for item in objects]
        return _object_flags(entry, flags, shape, device)
    spec, dtype = entry.spec or _NO_SPEC, _dtype(entry)
    stored = [_to_stored(spec, dtype, value) for value in wanted]
    if not (dtype.is_floating_point or dtype.is_complex):
        low, high = _limits(dtype)
        stored = [int(n) for n in stored if low <= n <= high and n == int(n)]
    table = upload(torch.tensor(stored, dtype=dtype, device="cpu"), device)
    if dtype == torch.bool or dtype.is_complex or not dtype.is_signed:  # torch's lacks these.
        return _where_valid(entry, lambda values: _any_equal(values, table))
    return _where_valid(entry, lambda values: torch.isin(values, table))


def _unboxed(value: object) -> object:
    if isinstance(value, (Tensor, np.ndarray)) and not value.ndim:
        return value[()] if isinstance(value, np.ndarray) else value.item()
    return value


def _dtype(entry: Described) -> torch.dtype:
    values = values_of(entry)
    assert values is not None
    return values.dtype


def _any_equal(values: Tensor, table: Tensor) -> Tensor:
    none = torch.zeros_like(values, dtype=torch.bool)
    return functools.reduce(lambda found, value: found | (values == value), table, none)


def _is_null(value: object) -> bool:
    is_nan = isinstance(value, (float, np.floating, np.datetime64)) and value != value
    return bool(is_nan) or value is None or type(value).__name__ in ("NAType", "NaTType")


def _check_single(value: object) -> None:
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        raise EntryTypeError("a null compares false with all. Use valid_rows to find the nulls.")
    if isinstance(value, (list, set, range)) or getattr(value, "ndim", 0) != 0:
        raise EntryTypeError(
            f"expected one value, a tensor or a Column, got a {type(value).__name__}. "
            "For several values use isin()."
        )


def _where_valid(entry: Described, test: Callable[[Tensor], Tensor]) -> Any:
    result = nulls.each_value(entry.data, test)
    if entry.is_masked or (entry.spec or _NO_SPEC).null is not None:
        valid = nulls.valid_items(entry.data, entry.spec, entry.rows, entry.items)
        result = nulls.each_value(result, operator.and_, valid)
    return kind(result)._item()


def _to_stored(spec: Spec, dtype: torch.dtype, value: Any) -> Any:
    """The number that would stand for a value. For integers it is exact, and may be a fraction."""
    if spec.logical == "categorical":
        return code_of(spec, value.item() if isinstance(value, (np.str_, np.number)) else value)
    if spec.logical is not None:
        steps = to_steps(spec, value)
        return math.nan if steps is None else steps
    if not isinstance(value, _NUMBERS) or isinstance(value, np.timedelta64):
        raise EntryTypeError(f"holds {dtype} numbers, which cannot be compared with {value!r:.60}.")
    value = value.item() if isinstance(value, np.generic) else value
    if dtype.is_floating_point or dtype.is_complex:
        return float(value) if isinstance(value, (decimal.Decimal, Fraction)) else value
    return Fraction(value) if math.isfinite(value) else float(value)


def _test(
    spec: Spec, dtype: torch.dtype, op: Operator, value: object
) -> Callable[[Tensor], Tensor]:
    _check_ordered(spec, op)
    number = _to_stored(spec, dtype, value)
    if dtype.is_floating_point or dtype.is_complex:
        return lambda values: op(values, number) & ~values.isnan()
    # torch would round both sides to float32, and wrap a number that the dtype cannot hold.
    low, high = _limits(dtype)
    if not low <= number <= high or (op in _EQUALITY and number != int(number)):
        answer = bool(op(low, number))
        return lambda values: torch.full_like(values, answer, dtype=torch.bool)
    whole = math.ceil(number) if op in (operator.lt, operator.ge) else math.floor(number)
    if dtype == torch.uint64:  # torch cannot order these. With the top bit flipped, int64 can.
        return lambda values: op(values.view(torch.int64) ^ -(2**63), whole - 2**63)
    return lambda values: op(_comparable(values), whole)


def _comparable(values: Tensor) -> Tensor:
    return values.long() if values.dtype in (torch.uint16, torch.uint32) else values


def _limits(dtype: torch.dtype) -> tuple[int, int]:
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _check_ordered(spec: Spec, op: Operator) -> None:
    if spec.logical == "categorical" and not spec.ordered and op not in _EQUALITY:
        raise EntryTypeError("has labels with no order. Use isin(), or a spec with ordered=True.")


def _objects(entry: Described, batch: Size) -> tuple[list[Any], Size]:
    """The objects, with None in null rows. One for the whole batch stands in every row."""
    buffers = to_buffers(entry)
    if buffers.index is None:
        return [buffers.extra.value] * batch.numel(), batch
    objects, shape = take(buffers.extra.open(), buffers.index), buffers.index.shape
    if entry.rows is not None and entry.rows.is_cpu:
        valid = nulls.fit_rows(entry.rows, shape).reshape(-1).tolist()  # type: ignore[union-attr]
        objects = [item if flag else None for item, flag in zip(objects, valid, strict=True)]
    # Beside strings, pandas has NaN for a null.
    return [None if type(item) is float and item != item else item for item in objects], shape


def _object_flags(entry: Described, flags: list[bool], shape: Size, device: torch.device) -> Tensor:
    result = upload(torch.from_numpy(np.array(flags, bool)).view(shape), device)
    rows = nulls.fit_rows(entry.rows, shape)
    return result if rows is None else result & upload(rows, device)


def _like_objects(objects: list[Any], value: Any) -> Any:
    """A value in the form of the objects. One that could equal none of them is an error."""
    types = set(map(type, objects)) - {type(None)}
    if (
        types
        and all(issubclass(cls, dt.date) for cls in types)
        and isinstance(value, (str, np.datetime64))
    ):
        time = dt.datetime.fromisoformat(str(value))
        is_date = (
            not any(issubclass(cls, dt.datetime) for cls in types) and time.time() == dt.time()
        )
        return time.date() if is_date else time
    if (
        types
        and all(issubclass(cls, decimal.Decimal) for cls in types)
        and isinstance(value, float)
    ):
        return decimal.Decimal(str(value))
    for family in (str, bytes, _NUMBERS, dt.datetime, dt.date):
        if types and all(issubclass(cls, family) for cls in types):
            is_other = family is dt.date and isinstance(value, dt.datetime)
            if is_other or not isinstance(value, family):
                names = sorted(cls.__name__ for cls in types)
                raise EntryTypeError(f"holds {', '.join(names)}, which is never {value!r:.60}.")
            break
    return value


def _compare_entries(
    first: Described, second: Described, batch: Size, device: torch.device, op: Operator
) -> Any:
    if values_of(first) is None or values_of(second) is None:
        return _compare_decoded(first, second, batch, device, op)
    if extent(first.data) != extent(second.data):
        shapes = [list(shape_of(entry) or ()) for entry in (first, second)]
        raise BatchError(f"expected values that pair up one to one, got the shapes {shapes}.")
    mine, theirs = first.spec or _NO_SPEC, second.spec or _NO_SPEC
    if mine.logical in ("datetime", "duration") and theirs.logical == mine.logical:
        if (mine.zone is None) != (theirs.zone is None):
            raise BatchError("expected times that both have a zone, or that both have none.")
        steps = [NANOSECONDS[spec.unit or "ns"] for spec in (mine, theirs)]
        op, theirs = _across_units(op, *steps), theirs.replace(unit=mine.unit, zone=mine.zone)
    check_meaning(mine, theirs)
    _check_ordered(mine, op)
    if mine.labels or theirs.labels:
        second = second.recoded(with_labels(mine, [theirs]))
    result = nulls.each_value(
        first.data, lambda a, b: op(*_promoted(a, b)) & (a == a) & (b == b), second.data
    )
    for entry in (first, second):
        valid = nulls.valid_items(entry.data, entry.spec, entry.rows, entry.items)
        result = nulls.each_value(result, operator.and_, valid)
    return kind(result)._item()


def _promoted(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Beside a float, torch would round an id to that float's dtype."""
    if first.is_floating_point() == second.is_floating_point() or first.device.type == "mps":
        return first, second
    return first.double(), second.double()


def _across_units(op: Operator, first_step: int, second_step: int) -> Operator:
    """The finer count is divided, since the coarser one might overflow if it were multiplied."""
    if first_step == second_step:
        return op

    def compare_counts(first: Tensor, second: Tensor) -> Any:
        if first_step < second_step:
            ratio = second_step // first_step
            return torch.where(
                first // ratio == second, op(first % ratio, 0), op(first // ratio, second)
            )
        ratio = first_step // second_step
        return torch.where(
            first == second // ratio, op(0, second % ratio), op(first, second // ratio)
        )

    return compare_counts


def _compare_decoded(
    first: Described, second: Described, batch: Size, device: torch.device, op: Operator
) -> Tensor:
    """Objects with objects, or with labels, times or numbers, as Python compares them."""
    (mine, shape), (theirs, other_shape) = _decoded(first, batch), _decoded(second, batch)
    if shape != other_shape:
        raise BatchError(
            f"expected values of one shape, got {list(shape)} and {list(other_shape)}."
        )
    examples = list({type(item): item for item in mine}.values())
    theirs = [None if item is None else _like_objects(examples, item) for item in theirs]
    pairs = zip(mine, theirs, strict=True)
    flags = [a is not None and b is not None and bool(op(a, b)) for a, b in pairs]
    result = _object_flags(first, flags, shape, device)
    rows = nulls.fit_rows(second.rows, shape)
    return result if rows is None else result & upload(rows, device)


def _decoded(entry: Described, batch: Size) -> tuple[list[Any], Size]:
    if values_of(entry) is None:
        return _objects(entry, batch)
    data: Leaf = entry.data
    if not isinstance(data, Tensor):
        raise data._undefined("comparing with objects")
    valid = flat(nulls.valid_items(data, entry.spec, entry.rows, entry.items)).tolist()
    values = (entry.spec or _NO_SPEC).decode(flat(data))
    return [value if flag else None for value, flag in zip(values, valid, strict=True)], data.shape
