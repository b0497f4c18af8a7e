"""Pandera's built-in checks, for numbers, labels, times and Python objects alike."""

from __future__ import annotations

import datetime as dt
import functools
import math
import operator
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdinterop import Spec
from tdinterop.adapters.pandera._target import Target

Compare = Callable[[Any, Any], Any]
_COMPARISONS: dict[str, tuple[Compare, str]] = {
    "equal_to": (operator.eq, "value"),
    "not_equal_to": (operator.ne, "value"),
    "greater_than": (operator.gt, "min_value"),
    "greater_than_or_equal_to": (operator.ge, "min_value"),
    "less_than": (operator.lt, "max_value"),
    "less_than_or_equal_to": (operator.le, "max_value"),
}
_SCALARS = (int, float, np.number, Decimal, Fraction)


def run_builtin(target: Target, name: str, given: Mapping[str, Any]) -> Tensor | bool:
    """Which values pass, or one answer for them all."""
    if target.numbers is None and target.objects is None:
        raise TypeError("it is a nested container. Put the check on one of its keys")
    source = {} if target.spec is None else target.spec.source
    if dtype := source.get("pandas", {}).get("categories"):
        given = {
            key: [_as_label(dtype, item) for item in value]
            if key.endswith("values")
            else _as_label(dtype, value)
            for key, value in given.items()
        }
    if name == "in_range":
        low = operator.ge if given["include_min"] else operator.gt
        high = operator.le if given["include_max"] else operator.lt
        return _compare(target, [(low, given["min_value"]), (high, given["max_value"])])
    if name in _COMPARISONS:
        compare, argument = _COMPARISONS[name]
        return _compare(target, [(compare, given[argument])])
    if name == "isin":
        return _spans(target, given["allowed_values"]) or _among(target, given["allowed_values"])
    if name == "notin":
        return ~_among(target, given["forbidden_values"])
    if name == "unique_values_eq":
        return set(present(target)) == set(given["values"])
    if name.startswith("str_"):
        if not _holds_objects(target):
            raise TypeError("it holds no strings. Use a check for numbers")
        return _each(target, _string_test(name, given))
    raise TypeError(f"{name} has no meaning for a container. Use shape= or a function")


def _as_label(dtype: Any, value: Any) -> Any:
    """An operand as `from_pandas` stores labels, for the `dtype` that it recorded of them."""
    match dtype:
        case ("interval", inner, closed) if hasattr(value, "closed"):
            if value.closed != closed:
                raise ValueError(f"its intervals have closed={closed!r}. Give one that does too")
            return _as_label(inner, value.left), _as_label(inner, value.right)
        case ("period", name) if hasattr(value, "ordinal"):
            if f"period[{value.freqstr}]" != name:
                raise ValueError(f"its labels are of {name}. Give a period of that frequency")
            return value.ordinal
        case ("zoned", unit, zone) if isinstance(value, dt.datetime):
            for step in (unit, "ns"):
                count = _position(Spec("datetime", unit=step, zone=zone), value)
                if count == int(count):
                    return np.array(int(count), f"M8[{step}]")[()]
    return value


def present(target: Target) -> list[Any]:
    """The Python values that are not null."""
    if target.nulls is None:
        return target.python
    pairs = zip(target.python, target.nulls.reshape(-1).tolist(), strict=True)
    return [value for value, is_null in pairs if not is_null]


def over_present(target: Target, results: Any) -> Tensor:
    """One result for each value that is not null, put in the entry's shape."""
    passed = torch.from_numpy(np.array(results, dtype=bool))
    if target.nulls is None:
        return passed.reshape(target.shape)
    return torch.zeros(target.shape, dtype=torch.bool).masked_scatter(~target.nulls.cpu(), passed)


def _holds_objects(target: Target) -> bool:
    return target.numbers is None or target.logical == "categorical"


def _each(target: Target, test: Callable[[Any], Any]) -> Tensor:
    if target.numbers is None or target.spec is None:
        return over_present(target, [bool(test(value)) for value in present(target)])
    # Once for each label. The extra item is the one that the null code, -1, finds.
    table = [*(bool(test(label)) for label in target.spec.labels), False]
    return torch.tensor(table, device=target.numbers.device)[target.numbers]


def _string_test(name: str, given: Mapping[str, Any]) -> Callable[[Any], Any]:
    test: Callable[[str], Any]
    if name in ("str_matches", "str_contains"):
        pattern = re.compile(given["pattern"])
        test = pattern.match if name == "str_matches" else pattern.search
    elif name == "str_length":
        exact, low, high = (given.get(f"{end}_value") for end in ("exact", "min", "max"))
        low, high = (low or 0, math.inf if high is None else high) if exact is None else [exact] * 2
        return lambda value: isinstance(value, str) and low <= len(value) <= high
    else:
        test = operator.methodcaller(name.removeprefix("str_"), given["string"])
    return lambda value: isinstance(value, str) and test(value)


def _compare(target: Target, bounds: list[tuple[Compare, Any]]) -> Tensor | bool:
    is_range = bounds[0][0] not in (operator.eq, operator.ne)
    if _holds_objects(target):
        if is_range and target.spec is not None and target.spec.ordered:
            ranks = {label: rank for rank, label in enumerate(target.spec.labels)}
            if all(bound in ranks for _, bound in bounds):
                return _each(target, lambda x: all(f(ranks[x], ranks[b]) for f, b in bounds))
            if any(isinstance(bound, str) for _, bound in bounds):
                raise ValueError(f"its order is {list(ranks)}. Use one of those as the bound")
        return _each(target, lambda value: all(f(value, bound) for f, bound in bounds))
    numbers = target.comparable
    passed: Any = True
    for compare, bound in bounds:
        if numbers.dtype.is_floating_point:
            bound = _rounded(bound, numbers.dtype) if isinstance(bound, _SCALARS) else bound
        elif not numbers.dtype.is_complex:
            bound = _stored(target, bound)
        ends = target.extremes if is_range and isinstance(bound, _SCALARS) else None
        if not (ends and compare(ends[0], bound) and compare(ends[1], bound)):
            mask = _compare_numbers(numbers, compare, bound)
            passed = mask if passed is True else passed & mask
    return passed  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=1024, typed=True)
def _rounded(bound: Any, dtype: torch.dtype) -> Any:
    """The bound as the dtype holds it, so that a float32 0.1 is neither above nor below 0.1."""
    if abs(bound) > torch.finfo(dtype).max:
        return bound
    return torch.scalar_tensor(float(bound), dtype=dtype).item()


def _compare_numbers(numbers: Tensor, compare: Compare, bound: Any) -> Any:
    if isinstance(bound, Tensor):
        return compare(numbers, bound.to(numbers.device))
    if numbers.is_floating_point() or numbers.is_complex():
        if isinstance(bound, str):
            raise TypeError(f"it holds numbers, and {bound!r} is none")
        is_beyond = abs(bound) > torch.finfo(numbers.dtype).max and not numbers.is_complex()
        if is_beyond:  # Not every device has float64.
            return compare(numbers.cpu().double(), bound).to(numbers.device)
        return compare(numbers, bound)
    # torch would wrap a bound that the dtype cannot hold, and round integers to meet a float.
    limits = torch.iinfo(numbers.dtype)
    is_equality = compare in (operator.eq, operator.ne)
    if not limits.min <= bound <= limits.max or (is_equality and bound != int(bound)):
        return torch.full_like(numbers, compare(0, bound), dtype=torch.bool)
    whole = math.ceil(bound) if compare in (operator.ge, operator.lt) else math.floor(bound)
    return compare(numbers, whole)


def _spans(target: Target, allowed: Any) -> bool:
    """Whether every integer between the extremes is allowed, as class ids usually are."""
    if target.logical is not None or target.numbers is None or target.numbers.dtype != torch.int64:
        return False
    low, high = target.extremes or (0, -1)
    return all(map(allowed.__contains__, range(low, high + 1)))


def _among(target: Target, values: Any) -> Tensor:
    if _holds_objects(target):
        return _each(target, values.__contains__)
    numbers = target.comparable
    if numbers.is_complex():
        return over_present(target, [value in values for value in present(target)])
    kept = [value.item() if isinstance(value, Tensor) else value for value in values]
    kept = [value for value in kept if value is not None]
    if not numbers.is_floating_point():
        limits, stored = torch.iinfo(numbers.dtype), [_stored(target, value) for value in kept]
        kept = [int(x) for x in stored if limits.min <= x <= limits.max and x == int(x)]
    return torch.isin(numbers, numbers.new_tensor(kept))


def _stored(target: Target, value: Any) -> Any:
    """Where a value lies among the entry's integers, exactly."""
    spec = target.spec
    if spec is not None and spec.logical in ("datetime", "duration") and target.is_readable:
        return _position(spec, value)
    if isinstance(value, Tensor) and value.ndim and target.logical is None:
        return value
    value = value.item() if isinstance(value, Tensor | np.generic) else value
    if isinstance(value, str):
        raise TypeError(f"it holds numbers, and {value!r} is none")
    if isinstance(value, float) and not math.isfinite(value):
        return value
    if spec is not None and spec.logical == "decimal":
        return _position(spec, value)
    if target.numbers is not None and target.numbers.dtype == torch.uint64:
        return Fraction(value) - 2**63
    return value


def _position(spec: Spec, value: object) -> Fraction | float:
    """`spec.position` for a bound, which must have a zone if the entry has. NumPy's are in UTC."""
    if spec.logical == "datetime" and isinstance(value, str):
        value = dt.datetime.fromisoformat(value)
    if spec.zone is not None and isinstance(value, np.datetime64):
        spec = spec.replace(zone=None)
    elif spec.zone is not None and getattr(value, "tzinfo", None) is None:
        raise TypeError(f"its time zone is {spec.zone}. Give a bound that has one too")
    position = spec.position(value)
    return math.nan if position is None else position
