"""The walks that compute on values: maps and reductions."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any
from weakref import ref

import torch
from torch import Size, Tensor

from tdinterop._entries import nulls
from tdinterop._entries.base import Entry
from tdinterop._entries.convert import is_mapping
from tdinterop._entries.dense import kind
from tdinterop._entries.described import like_partners
from tdinterop._errors import BatchError, EntryKeyError, add_key_path
from tdinterop._keys import Path
from tdinterop._plans.dims import broadcasts_to, carry_names, merge_names
from tdinterop._plans.ops import CLONE, ReduceOp, ValueOp
from tdinterop._plans.shapes import plan_expand
from tdinterop._torch_private import are_untracked
from tdinterop._tree.family import relate
from tdinterop._tree.insert import admit, fill
from tdinterop._tree.node import ABSENT, N, Node, Stored, adopt, attach, find, is_plain, leaves
from tdinterop._tree.rows import map_rows
from tdinterop._tree.sizing import forget_wrong_device, resized


def map_values(node: N, op: ValueOp, operands: Sequence[Any] = (), path: Path = ()) -> N:
    """Apply a function to every entry, with the entries of `operands` that have the same key.

    An operand is a node of the same batch size, or a tensor of that shape that goes with every key.
    """
    batch, names = (node._batch_size, node._names) if op.batch is None else (op.batch, None)
    entries: dict[str, Any] = {}
    out = node._make(entries, batch, names, op.device or node._device, node._spec)
    if node._valid is not None:
        out._valid = nulls.fit_rows(op.for_exact().fn(node._valid), batch)
    for operand in operands:
        if isinstance(operand, Node) and operand._valid is not None:
            _take_null_rows(out, operand._valid, op)
    if op.view:
        out._base = node._base or ref(node)
        relate(node, (out,))
    fn, simple, trusted = op.fn, not operands and not op.named, op.elementwise
    if op.many is not None and _map_all(node, op.many, operands, entries):
        return out
    rows = batch[0] if len(batch) == 1 else None
    try:
        for key, entry in node._entries.items():
            if simple and type(entry) is Tensor:
                result = fn(entry)
                if type(result) is Tensor and (
                    trusted
                    or (rows is not None and result.ndim and result.shape[0] == rows)
                    or (op.batch is None and result.shape == entry.shape)
                ):
                    entries[key] = result
                    continue
            elif simple and op.carry is fn and isinstance(entry, Entry):  # A copy or a move.
                entries[key] = entry._map_values(op, ())
                continue
            elif isinstance(entry, Node):
                paired = operands and _pair(operands, key, entry, op)
                entries[key] = child = map_values(entry, op, paired, (*path, key))
                child._holders = [(ref(out), key)]
                continue
            else:
                paired = operands and _pair(operands, key, entry, op)
                own = like_partners(entry, paired) if paired else kind(entry)
                result = own._map_values(_at(op, (*path, key)) if op.named else op, paired)
                if trusted and result is not None:
                    entries[key] = result
                    continue
            if result is not None:
                attach(out, key, result if trusted else _admit_result(out, result))
    except Exception as error:
        add_key_path(error, key)
        raise
    for operand in operands:
        if isinstance(operand, Node) and operand._entries.keys() != node._entries.keys():
            _take_extras(out, node, operand, op)
    if out._device is not None and (op.on_objects or not trusted):
        forget_wrong_device(out)
    return out


def _take_null_rows(out: Node, valid: Tensor, op: ValueOp) -> None:
    """A row of a nested container is null where any operand's is, as an entry's would be."""
    if not (op.on_objects or op.on_valid or op.batch is not None):
        both = nulls.both([out._valid, valid], len(out._batch_size))
        out._valid = nulls.fit_rows(both, out._batch_size)


def _map_all(node: Node, many: Any, operands: Sequence[Any], entries: dict[str, Any]) -> bool:
    """Fill `entries` by one call, if the node holds only plain tensors that need no gradient."""
    columns = plain_columns(node, operands)
    if columns is None or not are_untracked(*columns):
        return False
    try:
        entries.update(zip(node._entries, many(*columns)))
    except (RuntimeError, TypeError):
        return False  # Entry by entry, the error names its key.
    return True


def plain_columns(node: Node, operands: Sequence[Any]) -> list[list[Tensor]] | None:
    """The entries of a node, then those of each operand, if all are plain and alike in shape."""
    columns: list[list[Any]] = [list(node._entries.values())]
    if torch.compiler.is_compiling() or not is_plain(columns[0]):
        return None
    for operand in operands:
        if not isinstance(operand, Node) or len(operand._entries) != len(node._entries):
            return None
        column: list[Any] = list(map(operand._entries.get, node._entries))
        if not is_plain(column) or not all(map(Tensor.is_same_size, columns[0], column)):
            return None
        columns.append(column)
    return columns


def _at(op: ValueOp, path: Path) -> ValueOp:
    return dataclasses.replace(op, fn=functools.partial(op.fn, path))


def _admit_result(out: Node, result: Any) -> Any:
    """Check what a user's function gave, and leave it on the device where that put it."""
    return admit(out._plain._make({}, out._batch_size, out._names, None), result)


def _takes_part(entry: Stored, op: ValueOp) -> bool:
    if op.on_objects is not None:
        return True
    if isinstance(entry, Node):
        return any(kind(leaf)._numeric for _, leaf in leaves(entry))
    return kind(entry)._numeric


def _pair(operands: Sequence[Any], key: str, entry: Stored, op: ValueOp) -> list[Any]:
    paired = []
    for operand in operands:
        if isinstance(operand, Node):
            operand = operand._entries.get(key, ABSENT)
            if operand is ABSENT:
                if _takes_part(entry, op):
                    raise _unpaired(())
                return []
            if isinstance(operand, Node) != isinstance(entry, Node):
                raise BatchError("is a nested container in only one of the operands.")
        paired.append(operand)
    return paired


def _take_extras(out: Node, node: Node, operand: Node, op: ValueOp) -> None:
    """Strings take no part in maths, so one operand alone may have them: `td.mean(0) - td`."""
    extras = operand._make({}, operand._batch_size, operand._names, None)
    for key, entry in operand._entries.items():
        if key not in node._entries:
            if _takes_part(entry, op):
                raise _unpaired((key,))
            extras._entries[key] = entry
    if op.elementwise:
        fill(out, map_values(extras, CLONE))


def _unpaired(path: Path) -> EntryKeyError:
    return EntryKeyError(
        "expected the same keys in both containers, but only one has this key. "
        "Use select() or exclude() first.",
        path,
    )


def to_operand(node: Node, value: Any) -> Any:
    """A mapping as a container that pairs with `node`; anything else as it is."""
    if isinstance(value, Node):
        batch, own = node._batch_size, value._batch_size
        lacks_dims = len(own) < len(batch) and batch[: len(own)] == own
        if lacks_dims and not is_repeated(value, node, len(batch), otherwise=True):
            return resized(value, batch)
        return value
    if not is_mapping(value):
        return value
    if type(value) is not dict and isinstance(ours := adopt(value), Node):
        return to_operand(node, ours)
    operand = node._plain._make({}, node._batch_size, node._names, node._device)
    fill(operand, value)
    return operand


def is_repeated(source: Node, node: Node, rank: int, *, otherwise: bool) -> bool:
    """Whether a container with too few batch dims holds rows that are to be repeated.

    The alternative is that it was built with no batch size, around entries that have the rows.
    """
    for path, new in leaves(source):
        old = find(node, path, required=False)
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            return new.ndim - len(source._batch_size) <= old.ndim - rank
    return otherwise


def broadcast(operand: Any, batch: Size, like: Node) -> Any:
    """A container or tensor with its rows expanded to pair with those of a batch."""
    if isinstance(operand, Tensor):
        if not broadcasts_to(operand.shape, batch):
            raise BatchError(
                f"expected a tensor that broadcasts to the batch size {list(batch)}, got "
                f"{list(operand.shape)}. Dims pair from the right, so use x[:, None] for the "
                "first of two; apply() reaches an entry's other dims."
            )
        return operand.expand(batch) if operand.ndim else operand
    if operand._batch_size != batch:
        operand = map_rows(operand, plan_expand(operand._batch_size, batch))
    if operand._names is not None and len(like._batch_size) == len(batch):
        merge_names(operand._names, like._names, len(batch))
    return operand


def reduce_values(node: N, op: ReduceOp) -> N:
    """Reduce every entry on which that is defined."""
    if op.whole:
        out = node._make({}, op.batch, None, node._device)
    else:
        batch = op.batch + node._batch_size[op.rank :]
        out = node._make({}, batch, carry_names(node._names, op.sources, op.rank), node._device)
    out._spec = node._spec
    if node._valid is not None and op.keeps_rows:
        out._valid = node._valid.clone()
    for key, entry in node._entries.items():
        try:
            if type(entry) is Tensor:
                out._entries[key] = op.fn(entry)
                continue
            if isinstance(entry, Node):
                result: Stored | None = reduce_values(entry, op)
            else:
                result = kind(entry)._reduce(op, out._batch_size)
        except Exception as error:
            add_key_path(error, key)
            raise
        if result is not None:
            attach(out, key, result)
    return out
