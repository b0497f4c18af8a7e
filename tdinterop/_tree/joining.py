"""The walk that makes one container from the rows of several."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any
from weakref import ref

import torch
from torch import Size, Tensor
from torch.overrides import has_torch_function

from tdinterop._entries import nulls
from tdinterop._entries.dense import has_one_dtype, join_entries, kind
from tdinterop._entries.described import Described, as_described, check_no_nested_nulls, join_alike
from tdinterop._entries.retyping import Shows, shows, with_none_as_null
from tdinterop._entries.spec import check_own_dtype
from tdinterop._entries.subclasses import is_point_set
from tdinterop._entries.uniting import unite_leaves, unite_specs
from tdinterop._errors import BatchError, KeysDifferError, add_key_path, listing
from tdinterop._plans.dims import carry_names, merge_names
from tdinterop._plans.ops import JoinOp
from tdinterop._tree.node import N, Node, Stored, home_of, leaves
from tdinterop._tree.sizing import resized


def join_nodes(nodes: Sequence[N], op: JoinOp, nested: bool = False) -> N:
    """Join the entries of nodes, in the types that the one rule unites them to."""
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
    entries: dict[str, Stored] = {}
    out = first._make(entries, batch, names and carry_names(names, op.sources, op.rank), device)
    if is_described:
        _join_own(out, nodes, op)
    # A table that lacks one of the first's keys fails below, so only extra keys are left to find.
    if op.missing or sum(map(len, tables)) != len(first._entries) * len(tables):
        return _join_all_keys(out, nodes, op, nested)
    fn, is_pair = op.fn, len(tables) == 2
    for key, example in tables[0].items():
        try:
            # For a pair, the comprehension would cost more than it does work.
            column: list[Any] = (
                [example, tables[1][key]] if is_pair else [table[key] for table in tables]
            )
        except KeyError:
            return _join_all_keys(out, nodes, op, nested)
        if type(example) is Tensor and not has_torch_function(column):
            try:
                # torch would promote dtypes that differ, and might round ids.
                if example.dtype is column[1].dtype if is_pair else has_one_dtype(column):
                    entries[key] = fn(column)
                    continue
            except (RuntimeError, TypeError, AttributeError):
                pass  # Uneven, or of mixed kinds. The kind explains it, or makes it ragged.
        elif type(example) is Described and (alike := join_alike(column, op)) is not None:
            entries[key] = alike
            continue
        _join_key(out, key, column, nodes, op)
    return out


def _join_own(out: Node, nodes: Sequence[Node], op: JoinOp) -> None:
    typed = next((node._spec for node in nodes if node._spec and node._spec.dtype), None)
    for node in nodes:
        check_own_dtype(typed, node._spec)
    out._spec = unite_specs([node._spec for node in nodes])
    out._valid = _join_masks([node._valid for node in nodes], op)


def _join_all_keys(out: N, nodes: Sequence[Node], op: JoinOp, nested: bool) -> N:
    """Join nodes whose keys may differ. The fields of a struct are united even unasked."""
    tables = [node._entries for node in nodes]
    is_struct = nested and any(n._spec and "arrow" in n._spec.source for n in nodes)
    if not (op.missing or is_struct):
        raise _different_keys(tables)
    out._entries.clear()
    keys = dict.fromkeys(key for table in tables for key in table)
    for key in [key for key in out._fields_by_name or keys if key in keys]:
        _join_key(out, key, [table.get(key) for table in tables], nodes, op)
    return out


def _join_key(out: Node, key: str, column: list[Any], nodes: Sequence[Node], op: JoinOp) -> None:
    try:
        out._entries[key] = entry = _join_column(column, nodes, op, out._batch_size)
    except Exception as error:
        add_key_path(error, key)
        raise
    if isinstance(entry, Node):
        entry._holders = [(ref(out), key)]


def _join_masks(masks: list[Tensor | None], op: JoinOp) -> Tensor | None:
    if len({mask.shape[op.rank :] for mask in masks if mask is not None}) < 2:
        return nulls.join_rows(masks, op)
    for mask in masks:
        check_no_nested_nulls(mask)
    return None


def _join_column(column: list[Any], nodes: Sequence[Node], op: JoinOp, batch: Size) -> Stored:
    types = set(map(type, column))
    if len(types) == 1 and isinstance(column[0], Node) and column[0]._rank == op.rank:
        children: list[Node] = column
        return join_nodes(children, op, True)  # One class, so one rank.
    sizes = [node._batch_size for node in nodes]
    if any(issubclass(cls, Node) for cls in types):
        if not all(issubclass(cls, Node) for cls in types):
            column, op = _as_nodes(column, sizes, op), dataclasses.replace(op, missing=True)
        return join_nodes(_even_nodes(column, op, op.rank + len(batch) - len(op.batch)), op, True)
    is_plain = op.lazy and types == {Tensor} and has_one_dtype(column)
    # Beside rows that have dims, a part with only NaN is nulls.
    if not (is_plain and len({part.ndim for part in column}) == 1):
        mixes = any(node._spec and "pandas" in node._spec.source for node in nodes)
        column = unite_leaves(column, sizes, lazy=op.lazy, missing=op.missing, mixes=mixes)
    return join_entries(column, op, batch)


def _as_nodes(column: list[Any], sizes: list[Size], op: JoinOp) -> list[Node]:
    """Nested containers, with null rows in place of a part that is missing or shows only nulls."""
    at, model = next((at, part) for at, part in enumerate(column) if isinstance(part, Node))
    found = []
    for part, size in zip(column, sizes, strict=True):
        if not isinstance(part, Node):
            entry = None if part is None else as_described(part)
            entry = with_none_as_null(entry, size) if entry is not None and op.missing else entry
            if entry is not None and shows(entry, size) > Shows.NANS:
                raise kind(entry.data)._mismatch(model)
            batch = size + model._batch_size[len(sizes[at]) :]
            valid = torch.zeros(batch, dtype=torch.bool, device=home_of(model))
            part = model._make(
                {}, batch, None, model._device, None, valid if size.numel() else None
            )
        found.append(part)
    return found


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
        f"{listing(other)} in number {number}. Add the key, select() the common ones, "
        'or pass missing="null".',
        (key,),
    )
