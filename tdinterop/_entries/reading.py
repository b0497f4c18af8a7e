"""A leaf for people and for plain Python: its summary, its plainest form, how it differs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor

from tdinterop._entries import nulls
from tdinterop._entries.base import Leaf, describe_tensor
from tdinterop._entries.dense import kind
from tdinterop._entries.described import as_described
from tdinterop._entries.equality import same_object
from tdinterop._entries.flattening import extent
from tdinterop._entries.objects import NonTensorData, NonTensorStack
from tdinterop._entries.ragged import RaggedTensor, describe_rows
from tdinterop._entries.unbatched import UnbatchedTensor

# Says how two tensors differ; None if they don't.
Compare = Callable[[Tensor, Tensor], str | None]
_MISREAD = (Number, list, Tensor, np.ndarray)  # Bare, these would come back as another kind.


def summary(leaf: Leaf, rank: int) -> str:
    """A few characters for a repr, such as `categorical i64[]?`."""
    spec = as_described(leaf).spec
    words = [] if spec is None else [spec.role, spec.logical]
    text = " ".join([*(word for word in words if word and word != "data"), _summary(leaf, rank)])
    return text + "?" * as_described(leaf).is_masked


def _summary(leaf: Leaf, rank: int) -> str:
    data = as_described(leaf).data
    if isinstance(data, Tensor):
        text = describe_tensor(data.dtype, data.shape[rank:])
        return text if type(data) is Tensor else f"{type(data).__name__} {text}"
    if isinstance(data, RaggedTensor):
        return f"ragged {describe_rows(data, data.batch_size[rank:] if rank else ())}"
    if isinstance(data, UnbatchedTensor):
        return f"unbatched {describe_tensor(data.dtype, data.shape)}"
    if isinstance(data, NonTensorStack):
        types = {type(item).__name__ for item in data._first(32)} - {"NoneType"}
        name = types.pop() if len(types) == 1 else "object"
        return f"{name}[{', '.join(map(str, data.batch_size[rank:]))}]"
    if isinstance(data, NonTensorData):
        text = " ".join(repr(data.data).split())
        return text if len(text) <= 40 else f"{text[:37]}..."
    return f"<{data._name}>"


def plainest(leaf: Leaf) -> Any:
    """What `to_dict` gives: the plainest form that is not misread on the way back."""
    data = as_described(leaf).data
    if isinstance(data, NonTensorStack):
        inner = [i for item in data._flat() for i in (item if type(item) is list else [item])]
        is_misread = data.batch_size and inner and all(isinstance(i, _MISREAD) for i in inner)
    elif isinstance(data, NonTensorData):
        is_misread = isinstance(data.data, (*_MISREAD, Mapping, tuple))
    else:
        is_misread = isinstance(data, UnbatchedTensor)
    return data if is_misread else kind(data)._item()


def difference(leaf: Leaf, expected: Leaf, compare: Compare) -> str | None:
    """How a leaf differs from another in its spec, its kind, its nulls or its values."""
    mine, theirs = as_described(leaf), as_described(expected)
    if mine.spec != theirs.spec:
        return f"expected {theirs.spec}, got {mine.spec}."
    if type(kind(mine.data)) is not type(kind(theirs.data)):
        return f"expected {kind(theirs.data)._label}, got {kind(mine.data)._label}."
    if (mine.is_masked or theirs.is_masked) and extent(mine.data) == extent(theirs.data):
        masks = [(mine.rows, theirs.rows), (mine.items, theirs.items)]
        if not all(nulls.same_nulls(*pair) for pair in masks):
            return "has its nulls in other places."
    # Null slots hold NaN, which is not equal to itself.
    first, second = (nulls.zero_nulls(e.data, e.rows, e.items) for e in (mine, theirs))
    if isinstance(first, (RaggedTensor, NonTensorStack)) and first.batch_size != second.batch_size:
        return f"expected {list(second.batch_size)} rows, got {list(first.batch_size)}."
    if isinstance(first, RaggedTensor):
        for row, pair in enumerate(zip(first._rows(), second._rows(), strict=True)):
            if text := compare(*pair):
                return f"in row {row}: {text}"
        return compare(first._values(), second._values())
    if isinstance(first, NonTensorStack):
        for row, (own, other) in enumerate(zip(first._flat(), second._flat(), strict=True)):
            if not same_object(own, other):
                return f"expected {other!r:.80} in row {row}, got {own!r:.80}."
        return None
    own, other = kind(first)._item(), kind(second)._item()
    if isinstance(first, (Tensor, UnbatchedTensor)):
        return compare(own, other)
    return None if same_object(own, other) else f"expected {other!r:.80}, got {own!r:.80}."
