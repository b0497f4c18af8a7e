"""The walk that writes in place. Everything is checked before anything is written."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Size, Tensor

from tdinterop._entries import nulls
from tdinterop._entries.base import Leaf
from tdinterop._entries.casts import cast_exactly, scalar_like
from tdinterop._entries.column import Column
from tdinterop._entries.convert import is_mapping
from tdinterop._entries.dense import kind
from tdinterop._entries.described import as_described, like_partners
from tdinterop._entries.flattening import values_of
from tdinterop._entries.lists import with_null_rows
from tdinterop._entries.objects import holds_only_none
from tdinterop._entries.spec import check_own_dtype
from tdinterop._entries.writes import FLOATS, Writes, are_writable, is_lent, overlap, storages
from tdinterop._errors import (
    BatchError,
    EntryTypeError,
    add_key_path,
    missing_key,
    require_path,
    warn,
)
from tdinterop._keys import Path, to_key
from tdinterop._plans.dims import broadcasts_to
from tdinterop._plans.indexing import drop_repeats, whole_region
from tdinterop._plans.ops import Region, ValueOp, all_valid
from tdinterop._plans.shapes import plan_blank, plan_expand
from tdinterop._tree.conforming import null_rows_like
from tdinterop._tree.insert import admit, pairs, put
from tdinterop._tree.node import (
    ABSENT,
    SHARED,
    Node,
    adopt,
    attach,
    check_not_view,
    check_unlocked,
    depth_of,
    find,
    home_of,
    leaves,
    shallow_copy,
    walk,
)
from tdinterop._tree.rows import map_rows
from tdinterop._tree.sharing import warn_if_shared
from tdinterop._tree.values import broadcast, is_repeated, map_values, plain_columns


def write(node: Node, region: Region, value: Any, *, create: bool) -> None:
    """Write a container, mapping, tensor or number over a region of `node`."""
    source = to_source(node, region, value)
    unique = None if region.read.view else drop_repeats(region, node._batch_size)
    if unique is not None:
        region, source = unique[0], map_rows(source, unique[1])
    writes = Writes()
    if _plan(node, region, source, create, writes):
        _warn_if_late(node, region, source)
    writes.commit()


def write_values(node: Node, op: ValueOp, operands: Sequence[Any] = ()) -> None:
    """`map_values` in place. It computes first, so entries that share memory change only once."""
    if op.many_ is not None and _write_all(node, op.many_, operands):
        return
    numeric = shallow_copy(node, lambda entry: kind(entry)._numeric)
    result = shallow_copy(map_values(numeric, op, operands), lambda entry: kind(entry)._numeric)
    del numeric  # It would count as a shallow copy that misses a first null.
    write(node, whole_region(node._batch_size), result, create=False)


def _write_all(node: Node, many_: Any, operands: Sequence[Any]) -> bool:
    """Do maths on plain floats by one call, if nothing can fail half-way and none share memory."""
    columns = _leaf_columns(node, operands)
    if columns is None or not are_writable(*columns):
        return False
    for operand in operands:
        if operand._valid is not None:
            return False
    if not FLOATS.issuperset([tensor.dtype for tensor in columns[0]]):
        return False
    try:
        written = storages(columns[0])
        read = storages(columns[1]) if operands else ()
    except RuntimeError:  # A sparse tensor has no storage.
        return False
    if len(written) < len(columns[0]) or not written.isdisjoint(read):
        return False
    if is_lent(written) and overlap(written.union(read)):
        return False
    many_(*columns)
    return True


def _leaf_columns(node: Node, operands: Sequence[Any]) -> list[list[Tensor]] | None:
    """`plain_columns` for a whole tree."""
    columns = plain_columns(node, operands)
    if columns is not None or torch.compiler.is_compiling():
        return columns
    flat = []
    for each in (node, *operands):
        if not isinstance(each, Node) or any(n._valid is not None for n in (each, *_nested(each))):
            return None
        flat.append(each._plain._make(dict(leaves(each)), each._batch_size, None, None))  # type: ignore[arg-type]
    return plain_columns(flat[0], flat[1:])


def _nested(node: Node) -> list[Node]:
    return [entry for _, entry in walk(node) if isinstance(entry, Node)]


def mark_shared(node: Node) -> None:
    """Mark a node whose tensors others see too, so that writes they would miss are refused."""
    node._base = SHARED
    for entry in node._entries.values():
        if isinstance(entry, Node):
            mark_shared(entry)
        elif type(entry) is not Tensor:
            kind(entry)._freeze()


def _plan(node: Node, region: Region, source: Node, create: bool, writes: Writes) -> bool:
    """Check a write and queue it. Return whether it adds a key."""
    if node._spec is not source._spec:
        check_own_dtype(node._spec, source._spec)
    if node._valid is not None or source._valid is not None:
        _plan_null_rows(node, region, source, writes)
    entries, adds = node._entries, False
    targets, sources, others = [], [], []
    for key, new in source._entries.items():
        old = entries.get(key)
        if type(old) is Tensor is type(new) and old is not new:
            targets.append(old)
            sources.append(new)
        else:
            others.append(key)
    together = targets and writes.copy_all(targets, region, sources)
    for key in others if together else source._entries:
        old, new = entries.get(key, ABSENT), source._entries[key]
        if old is ABSENT and not create:
            raise missing_key((key,), node._entries)
        try:
            if old is ABSENT:
                _plan_new_key(node, key, region, source, writes)
                adds = True
            elif not isinstance(old, Node):
                if isinstance(new, Node):
                    raise kind(as_described(old).data)._mismatch(new)
                replacement = like_partners(old, [new])._write(region, new, writes)
                if replacement is not None:
                    check_not_view(node, "replacing a whole-batch value, or writing a first null,")
                    warn_if_shared(node, key, old)
                    writes.then(functools.partial(attach, node, key, replacement))
            elif isinstance(new, Node):
                adds |= _plan(old, region, new, create, writes)
            else:
                _plan(old, region, null_rows_like(old, node, new, source), create, writes)
        except Exception as error:
            add_key_path(error, key)
            raise
    return adds


def _plan_null_rows(node: Node, region: Region, source: Node, writes: Writes) -> None:
    """Whether each row of a nested container is null goes with the row."""
    valid = nulls.write_rows(node._valid, source._valid, region, writes, home_of(node))
    if valid is not node._valid:
        check_not_view(node, "writing a first null")
        warn_if_shared(node, None, node)
        fitted = nulls.fit_rows(valid, node._batch_size)
        writes.then(lambda: setattr(node, "_valid", fitted))


def _plan_new_key(node: Node, key: str, region: Region, source: Node, writes: Writes) -> None:
    check_unlocked(node)
    part = source._make({key: source._entries[key]}, source._batch_size, None, None)
    if region.index is None:
        room = shallow_copy(part)
    else:
        check_not_view(node, "adding a key")
        room = map_rows(part, plan_blank(region.read.batch, region.batch))
    value = node._prepare_value(key, room._entries.pop(key), node._batch_size)
    entry = admit(node, value, depth_of(node), node)
    new: Any = part._entries[key]
    if isinstance(entry, Node):
        if region.index is not None:
            _plan(entry, region, new, True, writes)
    elif region.index is not None:
        kind(entry)._write(region, new, writes)
    writes.then(functools.partial(attach, node, key, entry))


def _warn_if_late(node: Node, region: Region, source: Node) -> None:
    """New keys alone make room. One that comes beside known keys is late for the other rows."""
    given = {path: leaf for path, leaf in leaves(source) if not kind(leaf)._whole}
    new = [path for path in given if find(node, path, required=False) is ABSENT]
    zeroed = [to_key(path) for path in new if values_of(given[path]) is not None]
    if zeroed and len(new) < len(given) and region.read.batch.numel() < region.batch.numel():
        warn(
            f"entry {zeroed[0]!r} is new, so the rows that this write does not name get zeros "
            "there, which are not nulls. Add it first, by set(key, zeros, valid=False) for nulls."
        )


def to_source(node: Node, region: Region, value: Any) -> Node:
    """What is written, as a node whose batch size is the region's."""
    batch, rank = region.read.batch, region.read.rank
    if not isinstance(value, (Node, dict, Tensor)):
        value = adopt(value)
    if isinstance(value, Node):
        own = value._batch_size
        if own == batch:
            return value
        is_row = value._base is not None and region.index is not None
        if broadcasts_to(own, batch) and is_repeated(value, node, rank, otherwise=is_row):
            return map_rows(value, plan_expand(own, batch))
        if own != batch[: len(own)] and batch != own[: len(batch)]:
            raise BatchError(
                f"expected a container of batch size {list(batch)}, got {list(own)}. "
                "Index or reshape it first."
            )
    if is_mapping(value):
        source = node._plain._make({}, batch, None, None)
        _convert_into(source, node, value, rank, ())
        return source
    if isinstance(value, Tensor) and region.index is not None:
        op = ValueOp(
            lambda t, v: cast_exactly(v, t).expand(t.shape),
            len(batch),
            rows_only=True,
            on_valid=all_valid,
        )
        return map_values(map_rows(node, region.read), op, [broadcast(value, batch, node)])
    if isinstance(value, (int, float, complex)) and region.index is not None:
        op = ValueOp(
            lambda t: scalar_like(value, t).expand(t.shape), rows_only=True, on_valid=all_valid
        )
        with torch.no_grad():
            return map_values(map_rows(node, region.read), op)
    raise EntryTypeError(
        f"expected a container or a mapping to write, got {type(value).__name__}. "
        "To write one entry, name its key: {key: value}."
    )


def _convert_into(source: Node, node: Node, values: Any, rank: int, above: tuple[str, ...]) -> None:
    """Convert bare values with an eye on the entries that they overwrite."""
    batch: Size = source._batch_size
    for key, value in pairs(values):
        path = (*above, *require_path(key))
        old = find(node, path, required=False)
        if isinstance(old, Node) and is_mapping(value):
            _convert_into(source, node, value, rank, path)
            continue
        try:
            value = value if type(value) is Tensor else adopt(value)
            value = value._stored() if isinstance(value, Column) else value
            if old is ABSENT:
                holder = find(node, path[:-1], required=False)
                value = (
                    holder._prepare_value(path[-1], value, batch)
                    if isinstance(holder, Node)
                    else value
                )
            elif not isinstance(old, Node):
                if type(old) is not Tensor:
                    _warn_if_untyped(old, value, path)
                value = with_null_rows(value, old, batch) if type(value) is list else value
                is_null = value is None and values_of(old) is not None  # It may be the first.
                value = (as_described(old) if is_null else kind(old))._accept(value, batch, rank)
        except Exception as error:
            add_key_path(error, *path)
            raise
        if value is not ABSENT:
            put(source, path, value)


def _warn_if_untyped(old: Leaf, value: object, path: Path) -> None:
    """A key that began with None is a column of objects, which numbers do not change."""
    first = next((v for v in value if v is not None), None) if type(value) is list else value
    is_typed = isinstance(first, (int, float, complex, np.number, np.bool_, dict))
    if is_typed and not torch.compiler.is_compiling() and holds_only_none(as_described(old).data):
        warn(
            f"entry {to_key(path)!r} has only held None, so it keeps these values as Python "
            "objects, which maths skips. For numbers, add it first by set(key, zeros, "
            "valid=False). To keep an object, wrap it in NonTensorData."
        )
