"""What an entry means: the part of a source's schema that a tensor cannot hold."""

from __future__ import annotations

import dataclasses
import functools
import uuid
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdinterop._entries.codec import NANOSECONDS, NAT, to_python, to_steps
from tdinterop._entries.equality import same_object
from tdinterop._entries.pandas_source import check_pandas_meaning
from tdinterop._errors import ArgumentError, BatchError, EntryTypeError, listing

# For each logical type, the value that stands for a null, if one does.
_NULLS = {
    "categorical": -1,
    "datetime": NAT,
    "duration": NAT,
    "period": NAT,
    "decimal": None,
    "prng_key": None,
}
_ROLES = ("data", "coordinate", "index")
_MEANING = ("logical", "ordered", "unit", "zone", "calendar", "scale", "impl", "columns")


_MANY_LABELS = 256
# Specs with many labels, by a name that a forked process shares, so that it need not send them.
NAMED: weakref.WeakValueDictionary[str, Spec] = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False, repr=False)
class Spec:
    """The description of an entry or a container. It is frozen, and shared by all their rows.

    Args:
        logical: What the integers stand for: "categorical", "datetime", "duration", "period",
            "decimal" or "prng_key". Casts and maths skip such an entry.
        labels: A categorical's label for each code.
        ordered: Whether the order of the labels means something.
        unit: A datetime's or duration's step ("D", "s", "ms", "us" or "ns"), or a period's.
        zone: A datetime's time zone. The integers count from 1970 in UTC.
        calendar: A datetime's calendar, if it is not the proleptic Gregorian one.
        precision: A decimal's number of digits.
        scale: How many of those come after the point.
        impl: The generator that a PRNG key is for.
        dims: Names for the dims after the batch dims.
        columns: Names for the positions along the last dim, which must agree to be combined.
        role: "data", "coordinate" or "index". Casts and maths skip the last two.
        attrs: The user's own attributes, such as units.
        label: The name that it had in its source, if that was no string.
        dtype: The dtype that it had there. Containers whose own differ cannot exchange rows.
        source: Whatever else an adapter needs to give it back, under the adapter's name. Under
            "storage" is a dict about how it was stored, of which a join keeps what all agree on.
            Under "items", a dict has the "dtype" of the numbers in a column of nested lists.

    Raises:
        ValueError: If a logical type, role or unit is unknown, a decimal has no scale, or the
            labels repeat or belong to no categorical.
        TypeError: If `zone` is no string, or `scale` no whole number.

    Examples:
        >>> pets = Spec("categorical", labels=["cat", "dog"])
        >>> td = TensorDict(batch_size=[2]).set("pet", pets.encode(["dog", None]), spec=pets)
        >>> td["pet"], td.flip(0).decode("pet")
        (tensor([ 1, -1]), [None, 'dog'])
    """

    logical: str | None = None
    _: dataclasses.KW_ONLY
    labels: Sequence[Any] = ()
    ordered: bool = False
    unit: str | None = None
    zone: str | None = None
    calendar: str | None = None
    precision: int | None = None
    scale: int | None = None
    impl: str | None = None
    dims: Sequence[Any] | None = None
    columns: Sequence[Any] | None = None
    role: str = "data"
    attrs: Mapping[Any, Any] = field(default_factory=dict)
    label: Any = None
    dtype: str | None = None
    source: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        frozen = {
            "labels": tuple(self.labels),
            "dims": None if self.dims is None else tuple(self.dims),
            "columns": None if self.columns is None else tuple(self.columns),
            "attrs": MappingProxyType(dict(self.attrs)),
            "source": MappingProxyType(dict(self.source)),
        }
        vars(self).update(frozen)
        if self.logical is not None and self.logical not in _NULLS:
            raise ArgumentError(f"expected a logical type in {list(_NULLS)}, got {self.logical!r}.")
        if self.role not in _ROLES:
            raise ArgumentError(f"expected a role in {list(_ROLES)}, got {self.role!r}.")
        if self.logical in ("datetime", "duration") and self.unit not in NANOSECONDS:
            raise ArgumentError(f"expected a unit in {list(NANOSECONDS)}, got {self.unit!r}.")
        if self.logical == "decimal" and self.scale is None:
            raise ArgumentError("a decimal needs a scale.")
        if self.zone is not None and not isinstance(self.zone, str):
            raise EntryTypeError(f"expected a name as the zone, got {self.zone!r:.60}.")
        if self.scale is not None and not isinstance(self.scale, (int, np.integer)):
            raise EntryTypeError(f"expected a whole number as the scale, got {self.scale!r:.60}.")
        if self.labels and self.logical != "categorical":
            raise ArgumentError("only a categorical has labels. Pass logical='categorical'.")
        if len(set(map(_identity, self.labels))) != len(self.labels):
            raise ArgumentError(f"expected labels that differ, got {listing(self.labels)}.")
        if len(self.labels) >= _MANY_LABELS:
            name_spec(self, uuid.uuid4().hex)

    @functools.cached_property
    def _codes(self) -> dict[Any, int]:
        return {_identity(label): code for code, label in enumerate(self.labels)}

    @functools.cached_property
    def _has_text_labels(self) -> bool:
        return set(map(type, self.labels)) <= {str}

    @property
    def null(self) -> int | None:
        """The integer that stands for a null with no mask to say so: -1, NaT's value or None."""
        return null_of(self)

    def encode(self, values: Iterable[Any]) -> Tensor:
        """The int64 that stand for labels, times, durations or decimals.

        Args:
            values: Python or NumPy values, with None for nulls. A time may be ISO text. One that
                names no zone is on the wall clock of the spec's.

        Raises:
            RuntimeError: If a label is unknown, or a value would be rounded or does not fit.
            TypeError: If a value cannot be read as one of the logical type.

        Examples:
            >>> Spec("datetime", unit="D").encode(["1970-01-03", None]).tolist()
            [2, -9223372036854775808]
        """
        return torch.tensor(
            [self._encode(value) for value in values], dtype=torch.int64, device="cpu"
        )

    def _encode(self, value: object) -> int:
        if self.logical == "categorical":
            code = self._codes.get(_identity(value), -1)
            if code < 0 and value is not None and value == value:
                raise BatchError(
                    f"expected one of the labels {listing(self.labels)}, got {value!r}."
                )
            return code
        steps = to_steps(self, value)
        if steps is None and self.null is not None:
            return self.null
        if steps is None or steps.denominator != 1 or not NAT < steps < -NAT:
            raise BatchError(f"{value!r:.60} cannot be stored exactly as {self!r:.200}.")
        return int(steps)

    def position(self, value: object) -> Fraction | None:
        """Where a time, duration or decimal lies among the stored integers; None for a null.

        Unlike `encode`, it takes a value between two of them or beyond int64, such as a bound.

        Args:
            value: One value, as `encode` takes them.

        Raises:
            TypeError: If the value cannot be read as one of the logical type.

        Examples:
            >>> Spec("datetime", unit="D").position("1970-01-02T12:00")
            Fraction(3, 2)
        """
        return to_steps(self, value)

    def decode(self, numbers: Iterable[int] | Tensor) -> list[Any]:
        """The reverse of `encode`: labels, datetimes, timedeltas or Decimals, and None for nulls.

        Args:
            numbers: Stored integers in one dim.

        Raises:
            RuntimeError: If a code has no label.

        Examples:
            >>> Spec("categorical", labels=["cat", "dog"]).decode([1, -1])
            ['dog', None]
        """
        listed = numbers.tolist() if isinstance(numbers, (Tensor, np.ndarray)) else list(numbers)
        known = {n: None if n == self.null else to_python(self, n) for n in dict.fromkeys(listed)}
        return list(map(known.__getitem__, listed))

    def replace(self, **changes: Any) -> Spec:
        """A spec with some fields changed.

        Args:
            **changes: New values, under the constructor's keywords.

        Raises:
            TypeError: If there is no such field.
            ValueError: If the constructor would refuse the result.

        Examples:
            >>> Spec("datetime", unit="s").replace(zone="UTC")
            Spec(logical='datetime', unit='s', zone='UTC')
        """
        return dataclasses.replace(self, **changes)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Spec) and not differences(self, other))

    def __hash__(self) -> int:
        return hash((self.logical, len(self.labels), self.unit, self.role, self.dtype))

    def __repr__(self) -> str:
        given = to_fields(self).items()
        texts = [f"{n}={listing(v, 8) if n == 'labels' else repr(v)}" for n, v in given]
        return f"Spec({', '.join(texts)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return from_fields, (to_fields(self),)


def name_spec(spec: Spec, name: str) -> None:
    """Make a spec known under a name for as long as it lives."""
    vars(spec)["_name"], NAMED[name] = name, spec


def to_fields(spec: Spec) -> dict[str, Any]:
    """The fields that are not at their default, as plain values."""
    own = [(name, getattr(spec, name)) for name in _DEFAULTS]
    plain = {n: dict(v) if type(v) is MappingProxyType else v for n, v in own}
    return {n: v for n, v in plain.items() if not same_object(v, _DEFAULTS[n])}


def from_fields(fields: dict[str, Any]) -> Spec:
    """The reverse of `to_fields`. Stored pickles name this function."""
    return Spec(**fields)


_DEFAULTS: dict[str, Any] = {
    each.name: {} if each.default is dataclasses.MISSING else each.default
    for each in dataclasses.fields(Spec)
}


def differences(first: Spec, second: Spec) -> list[str]:
    """The names of the fields that differ."""
    mine, theirs = to_fields(first), to_fields(second)
    if first._has_text_labels and second._has_text_labels and same_labels(first, second):
        mine["labels"] = theirs["labels"] = ()  # One by one, many would take long.
    return [name for name in mine | theirs if not same_object(mine.get(name), theirs.get(name))]


def same_labels(first: Spec, second: Spec) -> bool:
    """Whether each code means the same in both."""
    return first.labels is second.labels or first.labels == second.labels


def is_exact(spec: Spec | None) -> bool:
    """Whether the numbers name something, so that casts and maths would spoil them."""
    return spec is not None and (spec.logical is not None or spec.role != "data")


def null_of(spec: Spec | None) -> int | None:
    """The integer that means null with no mask to say so."""
    return None if spec is None or spec.logical is None else _NULLS[spec.logical]


def check_meaning(spec: Spec, other: Spec) -> None:
    """Refuse numbers that mean something else. Unordered labels can be recoded."""
    refuse_differences(spec, other, [n for n in differences(spec, other) if n in _MEANING])
    _check_dims(spec, other)
    if spec.ordered and not same_object(spec.labels, other.labels):
        refuse_differences(spec, other, ["labels"])
    check_pandas_meaning(spec.source, other.source)
    mine, theirs = spec.attrs.get("units"), other.attrs.get("units")
    if mine is not None and theirs is not None and not same_object(mine, theirs):
        raise BatchError(
            f"expected the units {mine!r:.60}, got {theirs!r:.60}. Convert the values, and give "
            "both one spec with set(key, value, spec=...)."
        )


def check_own_dtype(spec: Spec | None, other: Spec | None) -> None:
    """Refuse the rows of a container that was of another type in its source."""
    if spec and other and spec.dtype and other.dtype and spec.dtype != other.dtype:
        raise BatchError(
            f"expected a container that was a {spec.dtype:.200} in its source, got a "
            f"{other.dtype:.200}. To take its values all the same, call set_spec(None) on it."
        )


def check_columns(spec: Spec, other: Spec) -> None:
    """Refuse maths that would pair one column, or one named dim, with another."""
    if None not in (spec.columns, other.columns) and not same_object(spec.columns, other.columns):
        refuse_differences(spec, other, ["columns"])
    _check_dims(spec, other)


def _check_dims(spec: Spec, other: Spec) -> None:
    """Dims pair by position from the right, so a name that both have must be in one place."""
    mine, theirs = (tuple(each.dims or ())[::-1] for each in (spec, other))
    if any(n is not None and n in theirs and theirs.index(n) != at for at, n in enumerate(mine)):
        refuse_differences(spec, other, ["dims"])


def codes_in(spec: Spec, labels: Sequence[Any]) -> list[int | None]:
    """The code that each label has in `spec`; None if it has none."""
    return [spec._codes.get(_identity(label)) for label in labels]


def _identity(label: Any) -> Any:
    return label if type(label) is str else (type(label) is bool, label)


def refuse_differences(spec: Spec, other: Spec, names: list[str]) -> None:
    """Raise for the first of these fields, if there is one."""
    if names:
        mine, theirs = to_fields(spec).get(names[0]), to_fields(other).get(names[0])
        raise BatchError(
            f"expected a spec with {names[0]}={mine!r:.200}, got {theirs!r:.200}. Convert one of "
            "them in its source, or give both one spec with set(key, value, spec=...)."
        )
