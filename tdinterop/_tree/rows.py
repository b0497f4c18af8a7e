"""The walks that move rows: one result, several results, and one result from several."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import ref

from torch import Size, Tensor
from torch.overrides import has_torch_function

from tdinterop._entries import nulls
from tdinterop._entries.base import Entry
from tdinterop._entries.dense import join_entries, kind
from tdinterop._entries.described import Described, as_described, check_no_nested_nulls, join_alike
from tdinterop._entries.spec import unite_all
from tdinterop._entries.subclasses import is_point_set
from tdinterop._errors import BatchError, KeysDifferError, add_key_path, listing
from tdinterop._plans.dims import carry_names, merge_names
from tdinterop._plans.ops import JoinOp, RowOp, SplitOp
from tdinterop._tree.node import N, Node, Stored, leaves
from tdinterop._tree.sizing import resized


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
    if node._valid is not None:
        for out, valid in zip(outs, op.fn(node._valid), strict=True):
            out._valid = valid
    for at in nested:
        for child, out in zip(columns[at], outs, strict=True):
            child._holders = [(ref(out), keys[at])]
    return outs


def join_nodes(nodes: Sequence[N], op: JoinOp) -> N:
    """Join the entries of nodes that have the same keys."""
    first = nodes[0]
    batch = op.batch if first._rank == op.rank else op.batch + first._batch_size[op.rank :]
    names, device = first._names, first._device
    tables, is_described = [], False
    for node in nodes:
        tables.append(node._entries)
        if node._spec is not None or node._valid is not None:
            is_described = True
        if node._names is not names or node._device is not device:
            names = merge_names(node._names, names, len(node._batch_size))
            device = device if node._device == device else None
    # A table that lacks one of the first's keys fails below, so only extra keys are left to find.
    if sum(map(len, tables)) != len(first._entries) * len(tables):
        raise _different_keys(tables)
    entries: dict[str, Stored] = {}
    out = first._make(entries, batch, names and carry_names(names, op.sources, op.rank), device)
    if is_described:
        out._spec = unite_all([node._spec for node in nodes], op.sizes)
        out._valid = _join_masks([node._valid for node in nodes], op)
    fn, is_pair = op.fn, len(tables) == 2
    for key, example in tables[0].items():
        try:
            # For a pair, the comprehension would cost more than it does work.
            column: list[Any] = (
                [example, tables[1][key]] if is_pair else [table[key] for table in tables]
            )
        except KeyError:
            raise _different_keys(tables) from None
        if type(example) is Tensor and not has_torch_function(column):
            try:
                entries[key] = fn(column)
                continue
            except (RuntimeError, TypeError):
                pass  # Uneven, or of mixed kinds. The kind explains it, or makes it ragged.
        elif type(example) is Described and (alike := join_alike(column, op)) is not None:
            entries[key] = alike
            continue
        try:
            entries[key] = entry = _join_column(column, op, batch)
        except Exception as error:
            add_key_path(error, key)
            raise
        if isinstance(entry, Node):
            entry._holders = [(ref(out), key)]
    return out


def _join_masks(masks: list[Tensor | None], op: JoinOp) -> Tensor | None:
    if len({mask.shape[op.rank :] for mask in masks if mask is not None}) < 2:
        return nulls.join_rows(masks, op)
    for mask in masks:
        check_no_nested_nulls(mask)
    return None


def _join_column(column: list[Any], op: JoinOp, batch: Size) -> Stored:
    types = set(map(type, column))
    if len(types) == 1 and isinstance(column[0], Node) and column[0]._rank == op.rank:
        nodes: list[Node] = column
        return join_nodes(nodes, op)  # One class, so one rank.
    if all(issubclass(cls, Node) for cls in types):
        return join_nodes(_even_nodes(column, op, op.rank + len(batch) - len(op.batch)), op)
    return join_entries(column, op, batch)


def _even_nodes(nodes: Sequence[Node], op: JoinOp, rank: int) -> Sequence[Node]:
    """Nested nodes may have more batch dims than `rank`; a lazy join makes uneven ones ragged."""
    extras = {node._batch_size[rank:] for node in nodes}
    if op.lazy and (len(extras) > 1 or _holds_uneven(nodes[0], rank)):
        return [resized(node, node._batch_size[:rank]) for node in nodes]
    if len(extras) > 1:
        raise BatchError(
            f"expected the same nested batch dims everywhere, got {sorted(map(list, extras))}. "
            "lazy_stack() and collate() keep uneven rows as a RaggedTensor."
        )
    return nodes


def _holds_uneven(node: Node, rank: int) -> bool:
    found = [as_described(entry).data for _, entry in leaves(node)]
    return any(isinstance(data, Tensor) and is_point_set(data, rank) for data in found)


def _different_keys(tables: Sequence[dict[str, Stored]]) -> KeysDifferError:
    number, other = next(pair for pair in enumerate(tables) if pair[1].keys() != tables[0].keys())
    key = next(key for key in (*tables[0], *other) if (key in other) != (key in tables[0]))
    return KeysDifferError(
        f"expected the same keys in every container, got {listing(tables[0])} in the first and "
        f"{listing(other)} in number {number}. Add the key, or select() the common ones.",
        (key,),
    )
