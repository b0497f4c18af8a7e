"""Giving entries and containers specs and masks, and reading them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Size, Tensor

from tdinterop._entries import nulls
from tdinterop._entries.convert import to_entry
from tdinterop._entries.dense import kind
from tdinterop._entries.described import Described
from tdinterop._entries.objects import NonTensorData
from tdinterop._entries.spec import Spec, check_meaning, null_of, to_python
from tdinterop._entries.unbatched import UnbatchedTensor
from tdinterop._errors import BatchError, EntryTypeError, add_key_path
from tdinterop._keys import Path
from tdinterop._plans.dims import NO_BATCH, merge_names
from tdinterop._plans.ops import ValueOp
from tdinterop._torch_private import is_readable
from tdinterop._tree.insert import Journal, admit, fill, put
from tdinterop._tree.node import ABSENT, N, Node, attach, check_unlocked, find, shallow_copy
from tdinterop._tree.sizing import rename_dims, resized


def notes_of(entry: Any) -> Described:
    """An entry's data, spec and masks. A container's are about an entry that holds nothing."""
    if isinstance(entry, Node):
        return entry._notes or Described(NonTensorData(None))
    return entry if isinstance(entry, Described) else Described(entry)


def put_described(node: Node, path: Path, value: Any, spec: Spec | None, valid: Any) -> None:
    """Set an entry with a spec and masks."""
    if valid is None and len(path) == 1 and _needs_no_check(node, path[0], value, spec):
        check_unlocked(node, path)
        try:
            data = admit(node, value)
        except Exception as error:
            add_key_path(error, *path)
            raise
        node._entries[path[0]] = Described(data, spec)
        return
    with Journal() as journal:
        put(node, path, value, journal)
        parent, entry = find(node, path[:-1]), find(node, path)
        check_unlocked(parent, path)
        journal.save(parent)
        try:
            if isinstance(entry, Node):
                entry = shallow_copy(entry)
                entry._notes = _describe(entry, NonTensorData(None), spec, valid)
            else:
                entry = _describe(parent, notes_of(entry).data, spec, valid)
        except Exception as error:
            add_key_path(error, *path)
            raise
        attach(parent, path[-1], entry)


def _needs_no_check(node: Node, key: str, value: Any, spec: Spec | None) -> bool:
    """The usual case in an import: a new key, and a spec that suits any numbers."""
    is_new = node._fields_by_name is None and key not in node._entries
    return is_new and type(value) in (Tensor, UnbatchedTensor) and _is_plain(spec)


def _is_plain(spec: Spec | None) -> bool:
    return type(spec) is Spec and spec.logical is None


def set_own_spec(node: Node, spec: Spec | None) -> None:
    """Give a container a spec of its own, or take it away."""
    check_unlocked(node)
    if node._notes is None and _is_plain(spec):
        node._notes = Described(NonTensorData(None)._fit(node._batch_size), spec)
        return
    rows = notes_of(node).rows
    is_bare = spec is None and rows is None
    node._notes = None if is_bare else _describe(node, NonTensorData(None), spec, rows)


def _describe(node: Node, data: Any, spec: Spec | None, valid: Any) -> Described:
    if spec is not None and not isinstance(spec, Spec):
        raise EntryTypeError(f"expected a Spec, got {type(spec).__name__}.")
    entry, batch = Described(data, spec), node._batch_size
    for mask in valid if isinstance(valid, tuple) else () if valid is None else (valid,):
        mask = admit(node, to_entry(mask, NO_BATCH if isinstance(mask, bool) else batch))
        is_rows = isinstance(mask, Tensor) and mask.shape == batch
        entry.rows, entry.items = (mask, entry.items) if is_rows else (entry.rows, mask)
    check_described(entry)
    if entry._masks() and kind(data)._is_whole() and kind(data)._item() is not None:
        raise BatchError("only an entry with rows can have nulls. Leave out valid=.")
    if any(map(nulls.has_null, (entry.rows, entry.items))):
        entry._filled()
    if spec is not None and spec.logical == "categorical":
        codes = nulls.flat(entry.data)
        if codes.numel() and is_readable(codes):
            low, high = map(int, torch.aminmax(codes))
            if low < -1 or high >= len(spec.labels):
                raise BatchError(
                    f"expected codes from -1, for null, to {len(spec.labels) - 1}, got some from "
                    f"{low} to {high}. Add labels to the spec."
                )
    return entry._fit(batch)


def check_described(entry: Described) -> None:
    """Refuse a spec or mask that does not suit its data. No value is read."""
    spec, dtypes = entry.spec, [tensor.dtype for tensor in entry._tensors()]
    if spec is not None and spec.logical not in (None, "prng_key") and dtypes != [torch.int64]:
        raise BatchError(
            f"expected int64 for a {spec.logical}, got {dtypes or 'objects'}. Use long() first."
        )
    for mask in (entry.rows, entry.items):
        if mask is not None:
            nulls.check_mask(mask)
    if entry.items is not None and kind(entry.items)._extent() != kind(entry.data)._extent():
        raise BatchError(
            "expected a mask with the batch's shape, or of the entry's own kind and shape, got "
            f"{kind(entry.items)._describe(0)} for {kind(entry.data)._describe(0)}."
        )


def validity(entry: Any, batch: Size, per: str | None) -> Any:
    """Which rows, or which numbers, are not null."""
    notes = notes_of(entry)
    data, has_numbers = notes.data, bool(notes._tensors()) and not kind(notes.data)._is_whole()
    if per == "item" or (per is None and isinstance(notes.items, Tensor)):
        if not notes._tensors():
            raise EntryTypeError("only an entry with numbers has items. Leave out per=.")
        return kind(nulls.valid_items(data, notes.spec, notes.rows, notes.items))._item()
    rows = nulls.all_rows(batch, data) if notes.rows is None else notes.rows.clone()
    if has_numbers and isinstance(data, Tensor) and data.shape == rows.shape:
        return nulls.valid_items(data, notes.spec, notes.rows, notes.items)
    return rows


def holds_nulls(entry: Any) -> bool:
    """Whether a mask, a code or a time says that anything is null."""
    if type(entry) is Tensor or (isinstance(entry, Node) and entry._notes is None):
        return False
    notes = notes_of(entry)
    if nulls.has_null(notes.rows) or nulls.has_null(notes.items):
        return True
    null = null_of(notes.spec)
    return null is not None and bool((nulls.flat(notes.data) == null).any())


def decoded(entry: Any, batch: Size) -> Any:
    """Python values in nested lists, with None for nulls; a container gives a dict a row."""
    notes = notes_of(entry)
    if isinstance(entry, Node):
        columns = {}
        for key, inner in entry._entries.items():
            try:
                columns[key] = _each_row(inner, entry._batch_size)
            except Exception as error:
                add_key_path(error, key)
                raise
        values = _zip_rows(columns, entry._batch_size)
    elif notes._tensors():
        values = _numbers(notes, batch)
    else:
        values = notes._item()
    return values if notes.rows is None or values is None else _masked(values, notes.rows.tolist())


def _each_row(entry: Any, batch: Size) -> Any:
    values = decoded(entry, batch)
    for size in reversed(batch) if not isinstance(entry, Node) and kind(entry)._is_whole() else ():
        values = [values] * size
    return values


def _zip_rows(columns: dict[str, Any], shape: Size) -> Any:
    if not shape:
        return columns
    rows = range(shape[0])
    return [_zip_rows({key: column[i] for key, column in columns.items()}, shape[1:]) for i in rows]


def _numbers(notes: Described, batch: Size) -> Any:
    spec = notes.spec
    values = _to_lists(notes.data, batch)
    if notes.items is not None:
        values = _masked(values, _to_lists(notes.items, batch))
    if spec is None or spec.logical is None:
        return values
    null = null_of(spec)

    def convert(value: Any) -> Any:
        if isinstance(value, list):
            return [convert(part) for part in value]
        return None if value is None or value == null else to_python(spec, value)

    return convert(values)


def _to_lists(data: Any, batch: Size) -> Any:
    def lists(value: Any) -> Any:
        return value.tolist() if isinstance(value, Tensor) else [lists(part) for part in value]

    return lists(data if isinstance(data, Tensor) else kind(data)._as_list(batch))


def _masked(values: Any, valid: Any) -> Any:
    if isinstance(valid, list):
        return [_masked(*pair) for pair in zip(values, valid, strict=True)]
    return values if valid else None


def described_like(node: N, other: Node) -> N:
    """`node`'s entries with the specs that `other` has for their keys, and its coordinates."""
    rank = len(node._batch_size)
    if other._batch_size != node._batch_size:
        raise BatchError(
            f"expected a container of batch size {list(node._batch_size)}, got "
            f"{list(other._batch_size)}. Index it to the same rows first."
        )
    entries = dict(shallow_copy(node)._entries)
    for key, model in other._entries.items():
        try:
            entry = _like(entries.get(key, ABSENT), model, node)
        except Exception as error:
            add_key_path(error, key)
            raise
        if entry is not ABSENT:
            entries[key] = entry
    cls = node._class_for_keys(entries.keys())
    out: N = cls._make({}, node._batch_size, node._names, node._device, node._notes)
    fill(out, entries)
    rename_dims(out, merge_names(node._names, other._names, rank))
    if notes_of(other).spec is not None:
        set_own_spec(out, notes_of(other).spec)
    return out


def _like(entry: Any, model: Any, node: Node) -> Any:
    if isinstance(model, Node):
        if isinstance(entry, Node):
            return described_like(resized(entry, model._batch_size), model)
        empty = model._plain._make({}, model._batch_size, None, node._device)
        found = described_like(empty, model) if entry is ABSENT else empty
        return found if found._entries else entry
    spec = notes_of(model).spec
    if spec is None or isinstance(entry, Node):
        return entry
    if entry is ABSENT:
        return ABSENT if spec.role == "data" else model._map_values(ValueOp(torch.clone), ())
    own, rank = notes_of(entry), len(node._batch_size)
    if own.spec is not None:  # Its numbers mean something already.
        check_meaning(spec, own.spec)
        own = own._recoded(spec)
    shape, expected = kind(own.data)._shape(), kind(model.data)._shape()
    if spec.dims is not None and shape and expected and shape[rank:] != expected[rank:]:
        raise BatchError(
            f"expected the dims {list(spec.dims)} of sizes {list(expected[rank:])}, got "
            f"{list(shape[rank:])}. Reshape it, or give it another key."
        )
    return _describe(node, own.data, spec, tuple(m for m in (own.rows, own.items) if m is not None))
