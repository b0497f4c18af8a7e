"""A categorical's codes: from labels, and from one set of labels to another."""

from __future__ import annotations

import torch

from tdinterop._entries import nulls
from tdinterop._entries.base import Leaf
from tdinterop._entries.flattening import flat
from tdinterop._entries.spec import Spec, codes_in, same_labels
from tdinterop._errors import BatchError, listing
from tdinterop._plans.devices import upload
from tdinterop._torch_private import has_values

_UNKNOWN = -2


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


def to_codes(spec: Spec, value: object) -> object:
    """A value that is to be written, with codes in place of its text. Numbers are codes already."""
    if isinstance(value, list) and any(isinstance(item, (str, list)) for item in value):
        return [-1 if item is None else to_codes(spec, item) for item in value]
    return code_of(spec, value) if isinstance(value, str) else value


def recode(data: Leaf, old: Spec, new: Spec) -> Leaf:
    """Codes for the labels of `old` as codes for those of `new`; `data` if they are the same."""
    if same_labels(old, new):
        return data
    codes = codes_in(new, old.labels)
    table = torch.tensor(
        [*(_UNKNOWN if code is None else code for code in codes), -1], device="cpu"
    )
    result: Leaf = nulls.each_value(data, lambda tensor: upload(table, tensor.device)[tensor])
    if None in codes:
        lost = torch.unique(flat(data)[flat(result) == _UNKNOWN]).tolist()
        if lost:
            raise BatchError(
                f"expected labels among {listing(new.labels)}, got "
                f"{listing(old.labels[code] for code in lost)}. cat() unites the labels."
            )
    return result
