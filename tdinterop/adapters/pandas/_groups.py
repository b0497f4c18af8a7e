"""Several columns as one matrix, and back."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from tdinterop import Column, Spec
from tdinterop.adapters._tables import Mask, as_numpy, converting
from tdinterop.adapters.pandas._metadata import (
    decode_dtype,
    encode_dtype,
    from_plain,
    metadata_of,
    to_plain,
)
from tdinterop.adapters.pandas._reading import read, recode, rows_of
from tdinterop.adapters.pandas._writing import numbers, write

# One object for each, which a join of wide groups compares at a glance.
_PLAIN = {np.dtype(c).name: (np.dtype(c).name, ("numpy", np.dtype(c).name)) for c in "?bhiqBHIQefd"}


def is_group(spec: Spec | None) -> bool:
    """Whether `pack` made this spec."""
    return spec is not None and bool(spec.columns) and "pandas" in spec.source


def pack(
    key: str, members: list[tuple[int, Hashable, pd.Series[Any]]], model: Spec | None, option: str
) -> Column:
    """Columns as one matrix, of the dtype that NumPy promotes them to.

    Args:
        key: The group's.
        members: Each column's place in the frame, its label and its values.
        model: The spec of another table's group, whose codes the categoricals get.
        option: The argument that `model` came from.
    """
    known, stored = _categoricals(model), metadata_of(model) if option == "like=" else {}
    exact = {n for n in stored if n.startswith("column ") and np.dtype(stored[n][0]).kind in "biu"}
    parts, packed, types, labels = [], [], [], {}
    for i, (place, label, values) in enumerate(members):
        with converting(str(label)):
            part, encoded = _member(key, values, known.get(to_plain(label)), option)
        if part.spec is not None and part.spec.logical == "categorical":
            labels[i] = (part.spec.labels, part.spec.ordered)
        if f"column {i}" in exact and part.dtype is not None and part.dtype.is_floating_point:
            # The model has bools or integers here, whose blanks are nulls and not NaN.
            valid_rows = part.valid_rows & ~part.data.isnan()
            part = Column(part.data.masked_fill(~valid_rows, 0), valid_rows=rows_of(~valid_rows))
        parts.append(part)
        own = str(part.dtype).removeprefix("torch.")
        types.append(_PLAIN[own] if _PLAIN.get(own) == (own, encoded) else (own, encoded))
        packed.append((place, to_plain(label), *types[-1]))
    arrays = [part.data.numpy() for part in parts]
    # Codes are int64 for an embedding, but beside floats they should not force float64.
    dtypes = [
        np.min_scalar_type(-len(labels[i][0]) - 1) if i in labels else a.dtype
        for i, a in enumerate(arrays)
    ]
    dtype = np.result_type(*set(dtypes))
    matrix = np.empty(
        (len(arrays[0]), len(arrays)), "int64" if labels and dtype.kind == "i" else dtype
    )
    for i, array in enumerate(arrays):
        matrix[:, i] = array
        if array.dtype.kind in "iu" and matrix.dtype.kind in "fc":
            _check_exact(key, members[i][1], array, matrix[:, i])
    # A join keeps the keys that its parts agree on, so each column also has a key of its own.
    metadata: dict[str, Any] = {"group": tuple(packed), "packed": str(matrix.dtype)}
    metadata["places"] = tuple(each[0] for each in packed)
    metadata |= {
        f"column {i}": each for i, each in enumerate(types) if each is not _PLAIN["float64"]
    }
    metadata |= {"labels": labels} if labels else {}
    spec = Spec(dims=["column"], columns=[each[1] for each in packed], source={"pandas": metadata})
    has_nulls = any(part.has_nulls for part in parts)
    valid = torch.stack([part.valid_rows for part in parts], 1) if has_nulls else None
    return Column(matrix, spec=spec, valid_items=valid)


def _member(key: str, values: Any, model: Spec | None, option: str) -> tuple[Column, Any]:
    """A column as flat numbers, and the dtype to give it back in."""
    encoded = encode_dtype(values.dtype)
    part = read(values, False) if model is None else recode(values, model, option)
    if part.spec is not None and part.spec.logical == "categorical":
        return part, ("codes", metadata_of(part.spec).get("categories"))
    if part.dtype is None:
        missing = values.isna().to_numpy()
        if (
            missing.all() and values.dtype != object
        ):  # A blank part, whatever its reader made of it.
            return Column(~missing, valid_rows=rows_of(missing)), ("blank",)
        if missing.all() or pd.api.types.infer_dtype(values[~missing]) == "boolean":
            # What pandas makes of bools with blanks. The blank is NaN or None, by the reader.
            blank = to_plain(values[missing].iloc[0]) if missing.any() else None
            flags = np.where(missing, False, values.to_numpy()).astype(bool)
            return Column(flags, valid_rows=rows_of(missing)), (*encoded, blank)
    is_flat = part.dtype is not None and len(part.shape) == 1
    if not is_flat or (part.spec is not None and part.spec.logical is not None):
        raise TypeError(
            f"the group {key!r} takes numbers, bools and categoricals, not {values.dtype}. "
            "Convert it with astype(), or leave it out of the group."
        )
    return part, encoded


def _check_exact(key: str, label: Hashable, integers: NDArray[Any], floats: NDArray[Any]) -> None:
    with np.errstate(invalid="ignore"):
        lost = (floats.real.astype(integers.dtype) != integers) | (
            floats.real >= np.float64(np.iinfo(integers.dtype).max + 1)
        )
    if lost.any():
        raise ValueError(
            f"column {label!r}: the group {key!r} is {floats.dtype}, which cannot hold "
            f"{integers[lost][0]} exactly. Leave it out of the group, or use astype()."
        )


def _categoricals(spec: Spec | None) -> dict[Any, Spec]:
    """The spec that each categorical of a group would have alone, by its label."""
    found, metadata = {}, metadata_of(spec)
    for i, (labels, ordered) in metadata.get("labels", {}).items():
        assert spec is not None
        encoded = metadata.get(f"column {i}", (None, (None, None)))[1][1]
        source = {"pandas": {"categories": encoded}} if encoded else {}
        label = (spec.columns or ())[i]
        found[label] = Spec("categorical", labels=labels, ordered=ordered, source=source)
    return found


def unpack(column: Column, spec: Spec, valid: Mask) -> Iterator[tuple[int, Any, Any]]:
    """Each column's place in the frame, its label and its values."""
    matrix, metadata, known = as_numpy(column.data), metadata_of(spec), _categoricals(spec)
    items = as_numpy(column.valid_items).reshape(matrix.shape)
    was_cast = metadata.get("packed", str(matrix.dtype)) != str(matrix.dtype)
    places = metadata.get("places", range(matrix.shape[1]))
    members = metadata.get("group") or [
        (place, label, *metadata.get(f"column {i}", (str(matrix.dtype), None)))
        for i, (place, label) in enumerate(zip(places, spec.columns or (), strict=True))
    ]
    for i, (place, label, own, encoded) in enumerate(members):
        values, present = matrix[:, i].copy(), valid & items[:, i]
        if i in metadata.get("labels", ()):
            encoded, codes = None, np.where(present, values, -1)
            if np.isin(codes, np.arange(-1, len(known[label].labels))).all():
                coded = Column(codes.real.astype("int64"), spec=known[label])
                yield place, from_plain(label), write(coded, present)
                continue
        elif not was_cast and own != str(matrix.dtype):
            values = _narrowed(values, present, np.dtype(own))
        encoded = None if encoded == ("blank",) else encoded
        if encoded and encoded[:2] == ("numpy", "object") and values.dtype == bool:
            values = values.astype(object)
            values[~present] = from_plain(encoded[2])
        else:
            values = numbers(values, present, encoded and decode_dtype(encoded))
        yield place, from_plain(label), values


def _narrowed(values: NDArray[Any], valid: Mask, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Undo the promotion that packing made, unless maths has made values that need it."""
    with np.errstate(all="ignore"):
        narrow = (values if dtype.kind == "c" else values.real).astype(dtype)
    return narrow if np.array_equal(narrow[valid], values[valid], equal_nan=True) else values
