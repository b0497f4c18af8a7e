"""The walks that move rows, into one result or into several."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import ref

from torch import Tensor

from tdinterop._entries import nulls
from tdinterop._entries.base import Entry
from tdinterop._entries.dense import kind
from tdinterop._errors import add_key_path
from tdinterop._plans.dims import carry_names
from tdinterop._plans.ops import RowOp, SplitOp
from tdinterop._tree.family import relate
from tdinterop._tree.node import N, Node, Stored, leaves


def map_rows(node: N, op: RowOp) -> N:
    """Apply one row operation to every entry."""
    batch, fn, names = op.batch, op.fn, node._names
    if len(node._batch_size) > op.rank:
        batch = batch + node._batch_size[op.rank :]
    entries: dict[str, Stored] = {}
    out = node._make(
        entries, batch, names and carry_names(names, op.sources, op.rank), node._device, node._spec
    )
    if node._valid is not None:
        out._valid = nulls.move_rows(node._valid, op)
    if op.view:
        out._base = node._base or ref(node)
        relate(node, (out,))
    try:
        for key, entry in node._entries.items():
            if type(entry) is Tensor:
                entries[key] = fn(entry)
            elif isinstance(entry, Entry):
                entries[key] = entry._map_rows(op, batch)
            elif isinstance(entry, Node):
                entries[key] = child = map_rows(entry, op)
                child._holders = [(ref(out), key)]
            else:
                entries[key] = kind(entry)._map_rows(op, batch)
    except Exception as error:
        if op.check is not None and isinstance(error, IndexError):
            op.check()
        add_key_path(error, key)
        raise
    if op.check is not None and all(kind(entry)._whole for _, entry in leaves(node)):
        op.check()  # No kernel has seen the positions.
    return out


def split_rows(node: N, op: SplitOp) -> list[N]:
    """Cut every entry into the same parts."""
    extra = node._batch_size[op.rank :]
    batches = [batch + extra for batch in op.batches] if extra else op.batches
    names, device = carry_names(node._names, op.sources, op.rank), node._device
    make, base, spec = node._make, node._base or ref(node), node._spec
    columns: list[Sequence[Any]] = []
    keys, nested = list(node._entries), []
    try:
        for entry in node._entries.values():
            if type(entry) is Tensor:
                columns.append(op.fn(entry))
            elif isinstance(entry, Node):
                nested.append(len(columns))
                columns.append(split_rows(entry, op))
            else:
                columns.append(kind(entry)._split(op, batches))
    except Exception as error:
        add_key_path(error, keys[len(columns)])
        raise
    rows = zip(*columns, strict=True) if columns else [()] * len(batches)
    outs = []
    for row, batch in zip(rows, batches, strict=True):
        out = make(dict(zip(keys, row)), batch, names, device, spec)
        out._base = base
        outs.append(out)
    relate(node, outs)
    if node._valid is not None:
        for out, valid in zip(outs, op.fn(node._valid), strict=True):
            out._valid = valid
    for at in nested:
        for child, out in zip(columns[at], outs, strict=True):
            child._holders = [(ref(out), keys[at])]
    return outs
