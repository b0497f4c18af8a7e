"""Containers in which every entry can be derived from its row's id.

A batch operation is right if it does to each kind what torch does to the tensor of ids.
"""

import torch
from torch import Tensor

from tdinterop import (
    NonTensorData,
    NonTensorStack,
    RaggedTensor,
    TensorClass,
    TensorDict,
    UnbatchedTensor,
    is_tensor_collection,
)

KINDS = ["tensor", "subclass", "nested", "ragged", "column", "whole", "unbatched"]
FORMS = ["dict", "class"]


class Metres(Tensor):
    """A subclass with metadata that torch's operations drop."""


class Everything(TensorClass):
    ids: Tensor | None = None
    tensor: Tensor | None = None
    subclass: Tensor | None = None
    nested: TensorDict | None = None
    ragged: RaggedTensor | None = None
    column: list[str] | None = None
    whole: str | None = None
    unbatched: UnbatchedTensor | None = None
    other: Tensor | None = None


def metres(tensor, origin="sea level"):
    out = tensor.as_subclass(Metres)
    out.origin = origin
    return out


def ids_of(*shape):
    return torch.arange(torch.Size(shape).numel()).reshape(shape)


def ragged_row(i):
    return i + 1 + torch.arange((i % 3 + 1) * 2.0).view(-1, 2) / 8


def entry(kind, ids):
    flat, batch = ids.flatten().tolist(), ids.shape
    features = ids[..., None] + torch.tensor([1.0, 1.5, 1.75])
    if kind == "tensor":
        return features
    if kind == "subclass":
        return metres(features)
    if kind == "nested":
        tags = [f"{i}.{j}" for i in flat for j in range(3)]
        column = TensorDict(s=tags, batch_size=[len(tags)]).reshape(*batch, 3).get("s")
        return TensorDict(x=features, tag=column, batch_size=[*batch, 3])
    if kind == "ragged":
        rows = [ragged_row(i) for i in [*flat, 0]]
        return TensorDict(r=rows, batch_size=[len(rows)])[:-1].clone().reshape(batch)
    if kind == "column":
        return TensorDict(s=[f"row {i}" for i in flat], batch_size=[len(flat)]).reshape(batch)
    if kind == "whole":
        return NonTensorData("for all")
    return UnbatchedTensor(torch.tensor([1.0, 2.0, 3.0]))


def make(ids, kinds=KINDS, form="dict", names=None, with_ids=True):
    td = TensorDict({"ids": ids.clone()} if with_ids else {}, ids.shape, names=names)
    for kind in kinds:
        value = entry(kind, ids)
        if kind in ("ragged", "column"):
            # Through a container, since a row with no batch dims reads as a bare value.
            td.update(value.rename_key_(next(iter(value.keys())), kind))
        else:
            td[kind] = value
    return td if form == "dict" else Everything.from_tensordict(td)


def flat_list(nested, ndim):
    items = [nested]
    for _ in range(ndim):
        items = [item for part in items for item in part]
    return items


def check(td, ids, kinds=KINDS, form="dict"):
    """Assert that each entry holds what belongs to the rows `ids`, going by plain Python."""
    assert isinstance(td, TensorDict if form == "dict" else Everything)
    assert td.batch_size == ids.shape
    assert set(td.keys()) - {"ids"} == set(kinds)
    flat, features = ids.flatten().tolist(), ids[..., None] + torch.tensor([1.0, 1.5, 1.75])
    if "ids" in td:
        assert torch.equal(td["ids"], ids)
    if "tensor" in kinds:
        assert type(td["tensor"]) is Tensor
        assert torch.equal(td["tensor"], features)
    if "subclass" in kinds:
        assert type(td["subclass"]) is Metres
        assert td["subclass"].origin == "sea level"
        assert torch.equal(td["subclass"], features)
    if "nested" in kinds:
        assert is_tensor_collection(td["nested"])
        assert td["nested"].batch_size == (*ids.shape, 3)
        assert torch.equal(td["nested", "x"], features)
        tags = flat_list(td["nested", "tag"], ids.ndim)
        assert tags == [[f"{i}.{j}" for j in range(3)] for i in flat]
    if "ragged" in kinds:
        assert isinstance(td["ragged"], RaggedTensor if ids.ndim else Tensor)
        rows = flat_list(td.get("ragged", as_list=True), ids.ndim)
        assert [row.tolist() for row in rows] == [ragged_row(i).tolist() for i in flat]
    if "column" in kinds:
        assert isinstance(td.get("column"), NonTensorStack if ids.ndim else str)
        assert flat_list(td["column"], ids.ndim) == [f"row {i}" for i in flat]
    if "whole" in kinds:
        assert td["whole"] == "for all"
        assert not ids.ndim or td.get("whole").batch_size == ids.shape
    if "unbatched" in kinds:
        assert td["unbatched"].tolist() == [1, 2, 3]
        assert td.get("unbatched").batch_size == ids.shape
