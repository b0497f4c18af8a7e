"""A categorical's codes: from labels, and from one set of labels to another."""

from __future__ import annotations

import datetime as dt
import decimal
from collections.abc import Sequence

import numpy as np
import torch

from tdinterop._entries import nulls
from tdinterop._entries.base import Leaf
from tdinterop._entries.flattening import flat
from tdinterop._entries.spec import Spec, codes_in, same_labels
from tdinterop._errors import BatchError, EntryTypeError, listing
from tdinterop._plans.devices import upload
from tdinterop._torch_private import has_values

_UNKNOWN = -2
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


def with_labels(spec: Spec, others: Sequence[Spec]) -> Spec:
    """A spec with the labels of others after its own."""
    new = {
        identity: other.labels[code]
        for other in others
        if not same_labels(spec, other)
        for identity, code in other._codes.items()
        if identity not in spec._codes
    }
    return spec.replace(labels=(*spec.labels, *new.values())) if new else spec


def recode(data: Leaf, old: Spec, new: Spec, *, lenient: bool = False) -> Leaf:
    """Codes for the labels of `old` as codes for those of `new`; `data` if they are the same.

    If `lenient`, a label that `new` lacks gives a null.
    """
    if same_labels(old, new):
        return data
    codes = [-1 if lenient and code is None else code for code in codes_in(new, old.labels)]
    table = torch.tensor(
        [*(_UNKNOWN if code is None else code for code in codes), -1], device="cpu"
    )
    result: Leaf = nulls.each_value(data, lambda tensor: upload(table, tensor.device)[tensor])
    if None in codes:
        lost = torch.unique(flat(data)[flat(result) == _UNKNOWN]).tolist()
        if lost:
            raise BatchError(
                f"expected labels among {listing(new.labels)}, got "
                f"{listing(old.labels[code] for code in lost)}. cat() unites the labels, and "
                'conform(unknown="null") makes such rows null.'
            )
    return result
