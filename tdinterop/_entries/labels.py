"""A categorical's codes: from labels, and from one set of labels to another."""

from __future__ import annotations

import contextlib
import datetime as dt
import decimal
import numbers
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from tdinterop._entries import nulls
from tdinterop._entries.base import Leaf
from tdinterop._entries.flattening import flat
from tdinterop._entries.spec import Spec, codes_in, same_labels
from tdinterop._errors import BatchError, EntryTypeError, Error, listing, warn
from tdinterop._plans.devices import upload
from tdinterop._torch_private import has_values

_UNKNOWN = -2
_INSTANTS = {zone: Spec("datetime", unit="ns", zone=zone) for zone in (None, "UTC")}
_LENGTHS = Spec("duration", unit="ns")
_MEANINGFUL = (str, dt.date, dt.timedelta, decimal.Decimal, np.datetime64, np.timedelta64)


def code_of(spec: Spec, label: object) -> int:
    """A label's code, or an error that lists the labels."""
    (code,) = codes_in(spec, [label])
    if code is None:
        raise BatchError(f"expected one of the labels {listing(spec.labels)}, got {label!r}.")
    return code


def check_codes(data: Leaf, spec: Spec | None) -> None:
    """Refuse codes that have no label. On a device, this waits for them."""
    codes = flat(data) if spec is not None and spec.logical == "categorical" else None
    if spec is not None and codes is not None and codes.numel() and has_values(codes):
        low, high = torch.stack(torch.aminmax(codes)).tolist()
        if low < -1 or high >= len(spec.labels):
            raise BatchError(
                f"expected codes from -1, for null, to {len(spec.labels) - 1}, got some from "
                f"{low} to {high}. Add labels to the spec."
            )


def to_stored(spec: Spec, value: object) -> object:
    """A value that is to be written, with integers in place of labels, times and decimals.

    A tensor holds such integers already. So does a Python number, unless it could mean itself.
    """
    if isinstance(value, list):
        has_meaning = any(isinstance(item, _MEANINGFUL) for item in value)
        blank = spec.null if has_meaning else None
        return [blank if item is None else to_stored(spec, item) for item in value]
    if isinstance(value, _MEANINGFUL):
        return spec._encode(value)
    if not isinstance(value, (int, float)):
        return value
    is_label = codes_in(spec, [value])[0] not in (None, value)
    if is_label or (spec.logical == "decimal" and spec.scale and value):
        raise EntryTypeError(
            f"{value} could be the {'label' if is_label else 'decimal'} or the integer that is "
            "stored. Write spec.encode([value])[0] for the one, or a tensor for the other."
        )
    return value


def warn_if_labels(spec: Spec, values: list[Any]) -> None:
    """A list of integers is taken for codes, which is doubtful if they are all labels too."""
    if not spec._has_text_labels and set(map(type, values)) == {int}:
        codes = codes_in(spec, values)
        if None not in codes and codes != values:
            warn(
                "these integers are taken for codes, but are labels too. Pass "
                "spec.encode(values) if they are labels, or else a tensor."
            )


def with_labels(spec: Spec, others: Sequence[Spec]) -> Spec:
    """A spec with the labels of others after its own."""
    new = {
        identity: other.labels[code]
        for other in others
        if not same_labels(spec, other)
        for identity, code in other._codes.items()
        if identity not in spec._codes
    }
    if not new:
        return spec
    labels = (*spec.labels, *new.values())
    if not all(each._has_text_labels for each in (spec, *others)):
        texts = {label for label in labels if type(label) is str}
        if twins := [label for label in labels if type(label) is not str and str(label) in texts]:
            warn(
                f"the labels {listing(twins)} are text in some parts, and so get two codes each. "
                "Read the column as text in all of them."
            )
    return spec.replace(labels=labels)


def match_labels(spec: Spec, values: Sequence[Any]) -> list[int | None]:
    """`codes_in`, but a time also finds its label in another type or unit, or from ISO text."""
    codes = codes_in(spec, values)
    if None not in codes or spec._has_text_labels:
        return codes
    times = {_time(label): code for code, label in enumerate(spec.labels) if type(label) is not str}
    times.pop(None, None)
    if not times:
        return codes
    return [times.get(_time(v)) if c is None else c for v, c in zip(values, codes, strict=True)]


def _time(value: object) -> Hashable:
    """Equal for equal times or durations; None for anything else."""
    if isinstance(value, dt.timedelta | np.timedelta64):
        return "duration", _LENGTHS.position(value)
    if isinstance(value, dt.date | np.datetime64 | str):
        for zone, spec in _INSTANTS.items():
            with contextlib.suppress(Error):
                return zone, spec.position(value)
    return None


def family_of(value: object) -> str:
    """What an error calls the types whose values can equal this one."""
    if isinstance(value, dt.timedelta | np.timedelta64):
        return "duration"
    if isinstance(value, dt.date | np.datetime64):
        return "zoned time" if getattr(value, "tzinfo", None) else "time"
    if isinstance(value, bool | np.bool_):
        return "bool"
    if isinstance(value, numbers.Number):
        return "number"
    return "str" if isinstance(value, str) else type(value).__name__


def _check_types(spec: Spec, unknown: Sequence[Any]) -> None:
    """Refuse values that no label could equal, which would make a whole column null."""
    known = {"str"} if spec._has_text_labels else set(map(family_of, spec.labels))
    for value in unknown if spec.labels else ():
        family = family_of(value)
        if family not in known and family == "str" and isinstance(time := _time(value), tuple):
            family = "zoned time" if time[0] else "time"
        if family not in known:
            raise BatchError(
                f"expected labels like {listing(spec.labels, 3)}, got the {family_of(value)} "
                f"{value!r:.60}. Convert it in its source."
            )


def to_codes(spec: Spec, values: list[Any], *, lenient: bool) -> list[int]:
    """The codes of labels, with -1 for None. If `lenient`, a label that is unknown has -1 too."""
    codes = match_labels(spec, values)
    if None in codes:
        pairs = zip(values, codes, strict=True)
        _check_unknown(
            spec, [v for v, c in pairs if c is None and v is not None and v == v], lenient
        )
    return [-1 if code is None else code for code in codes]


def _check_unknown(spec: Spec, unknown: list[Any], lenient: bool) -> None:
    _check_types(spec, unknown)
    if unknown and not lenient:
        raise BatchError(
            f"expected labels among {listing(spec.labels)}, got {listing(dict.fromkeys(unknown))}. "
            'cat() unites the labels, and conform(unknown="null") makes such rows null.'
        )


def recode(data: Leaf, old: Spec, new: Spec, *, lenient: bool = False) -> Leaf:
    """Codes for the labels of `old` as codes for those of `new`; `data` if they are the same.

    If `lenient`, a label that `new` lacks gives a null.
    """
    if same_labels(old, new):
        return data
    codes = match_labels(new, old.labels)
    table = torch.tensor(
        [*(_UNKNOWN if code is None else code for code in codes), -1], device="cpu"
    )
    result: Leaf = nulls.each_value(data, lambda tensor: upload(table, tensor.device)[tensor])
    if None in codes:
        lost = torch.unique(flat(data)[flat(result) == _UNKNOWN]).tolist()
        _check_unknown(new, [old.labels[code] for code in lost], lenient)
        result = nulls.each_value(result, lambda tensor: tensor.clamp(min=-1))
    return result
