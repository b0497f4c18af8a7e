"""What must hold inside every container, however it was made."""

import math

import torch
from torch import Tensor

from tdinterop import NonTensorData, NonTensorStack, RaggedTensor, Spec, UnbatchedTensor
from tdinterop._entries.described import Described
from tdinterop._entries.placeholder import Placeholder
from tdinterop._entries.pool import StoredObjects
from tdinterop._tree.node import Node, parents


def check_invariants(node):
    batch = node._batch_size
    assert type(batch) is torch.Size
    assert all(size >= 0 for size in batch)
    assert batch.numel() == math.prod(batch)
    assert type(node)._rank == len(batch)
    assert node._names is None or len(node._names) == len(batch)
    assert node._fields_by_name is None or node._entries.keys() <= node._fields_by_name.keys()
    assert node._spec is None or type(node._spec) is Spec
    if node._valid is not None:
        assert (type(node._valid), node._valid.dtype) == (Tensor, torch.bool)
        assert starts_with(node._valid.shape, batch)
    for key, entry in node._entries.items():
        assert type(key) is str
        if isinstance(entry, Node):
            assert starts_with(entry._batch_size, batch)
            assert any(parent is node for parent in parents(entry))
            names = zip(node._names or (), entry._names or [None] * len(batch), strict=False)
            assert all(outer in (None, inner) for outer, inner in names)
            check_invariants(entry)
        elif isinstance(entry, Described):
            check_bare(entry.data, batch)
            check_described(entry, batch)
        else:
            check_bare(entry, batch)


def starts_with(shape, start):
    return tuple(shape[: len(start)]) == tuple(start)


def check_bare(entry, batch):
    if isinstance(entry, (NonTensorData, UnbatchedTensor)):
        assert entry.batch_size == batch
        return
    if isinstance(entry, Placeholder):  # What a pytree's leaf that is no tensor becomes.
        return
    assert isinstance(entry, (Tensor, RaggedTensor, NonTensorStack))
    assert starts_with(shape_of(entry), batch)
    if isinstance(entry, RaggedTensor):
        (_, values, layout), subclasses = entry._read(), entry._arena.subclasses
        assert (layout.dtype, values.ndim) == (torch.int64, 1)
        assert all(f is None or issubclass(f.cls, Tensor) for f in subclasses)
        for start, subclass, *sizes in layout.reshape(-1, layout.shape[-1]).tolist():
            assert min(start, subclass, *sizes) >= 0
            assert subclass < len(subclasses)
            assert start + math.prod(sizes) <= len(values)
    elif isinstance(entry, NonTensorStack):
        _, box, index = entry._read()
        objects = box.open()
        assert index.dtype == torch.int64
        if not isinstance(objects, StoredObjects):  # A file's are checked as they are read.
            assert all(0 <= at < len(objects) for at in index.flatten().tolist())


def shape_of(entry):
    return entry.shape if isinstance(entry, Tensor) else entry.batch_size


def check_described(entry, batch):
    data, spec, rows, items = entry.data, entry.spec, entry.rows, entry.items
    assert spec is None or type(spec) is Spec
    if spec is not None and spec.logical not in (None, "prng_key"):
        assert data.dtype == torch.int64
    if rows is not None:
        assert (type(rows), rows.dtype) == (Tensor, torch.bool)
        assert starts_with(rows.shape, batch)
        if isinstance(data, NonTensorData):
            assert data.data is None
        else:
            assert not isinstance(data, UnbatchedTensor)
            assert starts_with(shape_of(data), rows.shape)
    if items is not None:
        check_bare(items, batch)
        assert items.dtype == torch.bool
        if isinstance(data, RaggedTensor):
            assert items.batch_size == data.batch_size
            assert items._sizes().flatten().tolist() == data._sizes().flatten().tolist()
        else:
            assert (type(items), items.shape) == (Tensor, shape_of(data))
