"""Batches for tests of frameworks. Every value follows from its row's id.

So a result is right if it equals the batch that is made from the ids which it should hold.
"""

import pytest
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from tdinterop import (
    NonTensorData,
    RaggedTensor,
    TensorClass,
    TensorDict,
    UnbatchedTensor,
)
from tdinterop.testing import assert_close

OTHER_KINDS = ["strings", "ragged", "unbatched", "whole"]

each_form = pytest.mark.parametrize("form", ["TensorDict", "TensorClass"])
each_ndim = pytest.mark.parametrize("ndim", [1, 2], ids=["1d", "2d"])
each_other_kind = pytest.mark.parametrize("kind", OTHER_KINDS)
each_kind = pytest.mark.parametrize("kind", ["tensors", *OTHER_KINDS])


class Parts(TensorClass):
    size: Tensor


class Batch(TensorClass):
    # The other kinds come first, where a framework that goes by the first entry meets them.
    strings: list[str] | None = None
    ragged: RaggedTensor | None = None
    unbatched: UnbatchedTensor | None = None
    whole: str | None = None
    x: Tensor | None = None
    ids: Tensor | None = None
    parts: Parts | None = None


class Stream(IterableDataset):
    """The rows of a container, with no length."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def row_ids(rows, ndim=1):
    """The ids of the given rows, or of so many. With two dims, each row holds two ids."""
    rows = torch.tensor(list(range(rows) if isinstance(rows, int) else rows), dtype=torch.int64)
    return rows if ndim == 1 else 2 * rows[:, None] + torch.arange(2)


def make(ids, form, kind="tensors", dtype=torch.float32):
    """A nested batch of the shape of `ids`, whose first entry is of the given kind.

    For ids under 64, its floats are exact in bfloat16.
    """
    x = (ids[..., None] + torch.tensor([0.0, 0.25, 0.5])).to(dtype)
    entries = {} if kind == "tensors" else {kind: _other(kind, ids, dtype)}
    inner = TensorDict if form == "TensorDict" else Parts
    entries |= {"x": x, "ids": ids.clone(), "parts": inner(size=-x, batch_size=x.shape)}
    return container(form, ids.shape, **entries)


def container(form, batch_size, **entries):
    return (TensorDict if form == "TensorDict" else Batch)(**entries, batch_size=batch_size)


def check(batch, ids, form, kind="tensors", dtype=torch.float32, ragged_dtype=None):
    """Assert the class, batch size, kinds, dtypes and values, of the nested container too."""
    expected = make(ids, form, kind, dtype)
    if kind == "ragged" and ragged_dtype is not None:
        expected["ragged"] = expected["ragged"].to(ragged_dtype)
    assert_close(batch, expected, rtol=0, atol=0)
    assert batch.batch_size == ids.shape
    assert batch["ids"].tolist() == ids.tolist()


def _other(kind, ids, dtype):
    if kind == "strings":
        return _each(ids.tolist(), "row {}".format)
    if kind == "ragged":
        rows = _each(ids.tolist(), lambda i: torch.full([i % 3 + 1], i, dtype=dtype))
        return RaggedTensor.from_list(rows, ids.shape)
    if kind == "unbatched":
        return UnbatchedTensor(torch.arange(7, dtype=dtype))
    return NonTensorData("for all rows")


def _each(nested, function):
    return [_each(n, function) for n in nested] if isinstance(nested, list) else function(nested)
