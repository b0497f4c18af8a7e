"""One row that stands for the types of all rows so far, so that a stream joins as a list would."""

from __future__ import annotations

import datetime as dt

import torch
from torch import Size, Tensor

from tdinterop._entries.base import Leaf
from tdinterop._entries.column import Column
from tdinterop._entries.dense import kind
from tdinterop._entries.flattening import to_buffers
from tdinterop._entries.layout import SIZES
from tdinterop._entries.pandas_source import is_nullable
from tdinterop._plans.indexing import plan_index
from tdinterop._tree.node import N, Node, attach, leaves, walk


def witness(node: N) -> N:
    """A batch of one row, in which each entry has its row that says most of its type."""
    batch = Size((1, *node._batch_size[1:]))
    valid = None if node._valid is None else torch.ones_like(node._valid[:1])
    out = node._make({}, batch, node._names, node._device, node._spec, valid)
    for key, entry in node._entries.items():
        if isinstance(entry, Node):
            attach(out, key, witness(entry))
        else:
            op = plan_index(node._batch_size, [_telling_row(entry, node._batch_size)])
            out._entries[key] = kind(entry)._map_rows(op, batch)
    return out


def _telling_row(leaf: Leaf, batch: Size) -> int:
    """One that is not null or empty, with the greatest integer or an object that is no number."""
    column = Column._of(leaf, batch)
    values = column.values
    if not column.follows_rows or (values is not None and (not values.numel() or values.is_meta)):
        scores = column.valid_rows.reshape(batch[0], -1).any(1) if column.follows_rows else None
        return (
            0
            if scores is None or scores.is_meta or not scores.numel()
            else int(scores.byte().argmax())
        )
    if values is None:
        objects = column.objects or []
        scores = torch.tensor([_score(item) for item in objects], device="cpu")
    elif values.is_floating_point() or values.is_complex():
        if type(leaf) is Tensor and leaf.ndim > len(batch):
            return 0
        scores = ~values.detach().isnan().cpu() if column.shape == batch else None
    else:
        scores = (
            values.cpu().double().abs() + 1
            if column.spec is None or not column.spec.logical
            else None
        )
    valid = column.valid_items.cpu()
    # Even NaN says more than a null does.
    scores = valid.double() if scores is None else (scores.double() + 0.5) * valid
    if not scores.numel():
        return 0
    sizes = column.sizes.prod(-1).reshape(batch[0], -1).sum(1).cumsum(0)
    return int(torch.searchsorted(sizes, scores.argmax(), right=True))


def _score(item: object) -> int:
    if item is None or (type(item) is float and item != item):
        return 0
    if isinstance(item, (bool, int, float)):
        return 2 + (not isinstance(item, bool)) + isinstance(item, float)
    if isinstance(item, dt.date):  # Beside a tensor of times it would become one.
        return 4
    return 1 if type(item) is list and all(each is None for each in item) else 5


def types_of(node: Node) -> object:
    """Equal for batches that one file can hold one after the other as they are."""
    found: list[object] = [
        (path, e._valid is None) for path, e in walk(node) if isinstance(e, Node)
    ]
    for path, leaf in leaves(node):
        own = to_buffers(leaf)
        spec, values, index = own.spec, own.values, own.index
        meaning = None if spec is None else (spec.logical, spec.unit, spec.zone, spec.scale)
        nan_is_null = spec is not None and is_nullable(spec.source)
        masks = own.valid_rows is None, own.valid_items is None, nan_is_null
        shape = (
            None
            if values is None
            else values.shape[1:]
            if index is None
            else index.shape[-1] - SIZES
        )
        found.append(
            (path, own.kind, None if values is None else values.dtype, shape, meaning, masks)
        )
    return node._valid is None, tuple(found)
