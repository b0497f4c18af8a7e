"""Giving entries and containers specs and masks, and reading them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Size, Tensor

from tdinterop._entries.base import Leaf
from tdinterop._entries.column import Column, mask_lists
from tdinterop._entries.convert import to_entry
from tdinterop._entries.dense import kind
from tdinterop._entries.described import Described, as_described, describe, indexes_differ
from tdinterop._entries.flattening import shape_of, values_of
from tdinterop._entries.labels import warn_if_labels
from tdinterop._entries.nulls import has_null
from tdinterop._entries.objects import NonTensorData
from tdinterop._entries.parsing import for_spec, needs_encoding
from tdinterop._entries.spec import Spec, check_meaning
from tdinterop._entries.unbatched import UnbatchedTensor
from tdinterop._errors import BatchError, EntryTypeError, add_key_path
from tdinterop._keys import Path
from tdinterop._plans.devices import CPU, upload
from tdinterop._plans.dims import NO_BATCH, merge_names
from tdinterop._plans.ops import CLONE, ValueOp
from tdinterop._tree.family import relate
from tdinterop._tree.insert import admit, descend, fill, put
from tdinterop._tree.node import (
    ABSENT,
    N,
    Node,
    Stored,
    check_unlocked,
    find,
    home_of,
    leaves,
    shallow_copy,
)
from tdinterop._tree.sizing import rename_dims, resized

_OWN_MASK = ValueOp(lambda mask: mask.clone(memory_format=torch.contiguous_format))


def spec_of(entry: Stored) -> Spec | None:
    """The spec of a leaf or of a container."""
    return entry._spec if isinstance(entry, Node) else as_described(entry).spec


def put_described(node: Node, path: Path, value: Any, spec: Spec | None, valid: object) -> None:
    """Set an entry with a spec and masks."""
    parent, walked = descend(node, path)
    check_unlocked(parent, path)
    is_usual = valid is None and _needs_no_check(parent, path[walked:], value, spec)
    try:
        if is_usual:
            parent._entries[path[-1]] = Described(admit(parent, value), spec)  # type: ignore[arg-type]
            return
        if type(value) is list and isinstance(spec, Spec):
            warn_if_labels(spec, value)
        if walked == len(path) - 1:
            value = parent._prepare_value(path[-1], value, parent._batch_size)
        entry = admit(parent, None if value is ABSENT else value, 0, parent)
        if isinstance(entry, Node):
            entry = shallow_copy(entry)
            entry._spec, entry._valid = _own_spec(spec), _own_mask(entry, valid)
        else:
            own = as_described(entry)  # A Column brings a spec and masks of its own.
            if needs_encoding(spec, own):
                own = for_spec(own, parent._batch_size, spec, home_of(parent))
                spec = own.spec
            masks = _to_masks(parent, own.with_own_masks(), valid)
            entry = describe(
                own.data, parent._batch_size, own.spec if spec is None else spec, *masks
            )
    except Exception as error:
        add_key_path(error, *path)
        raise
    put(node, path, entry)


def _needs_no_check(node: Node, path: Path, value: object, spec: Spec | None) -> bool:
    """The usual case in an import: a new key, and a spec that suits any numbers."""
    is_new = len(path) == 1 and node._fields_by_name is None and path[0] not in node._entries
    is_plain = type(spec) is Spec and spec.logical is None
    return is_new and is_plain and type(value) in (Tensor, UnbatchedTensor)


def set_own_spec(node: Node, spec: Spec | None) -> None:
    """Give a container a spec of its own, or take it away."""
    check_unlocked(node)
    node._spec = _own_spec(spec)


def _own_spec(spec: Spec | None) -> Spec | None:
    if spec is not None and not isinstance(spec, Spec):
        raise EntryTypeError(f"expected a Spec, got {type(spec).__name__}.")
    if spec is not None and spec.logical not in (None, "prng_key"):
        raise BatchError(f"expected int64 for a {spec.logical}, got a container.")
    return spec


def _own_mask(node: Node, valid: object) -> Tensor | None:
    rows, items = _to_masks(node, Described(NonTensorData(None)), valid)
    if items is not None or (rows is not None and rows.dtype != torch.bool):
        raise BatchError(
            f"expected a mask of bools with the container's batch size, {list(node._batch_size)}."
        )
    return None if rows is None else upload(rows, home_of(node))


def _to_masks(node: Node, own: Described, valid: object) -> tuple[Tensor | None, Leaf | None]:
    """`valid=` as a mask of rows and one of items. They are copies, since nulls are written."""
    if valid is None:
        return own.rows, own.items
    rows, items, batch = None, None, node._batch_size
    for given in valid if isinstance(valid, tuple) else (valid,):
        if isinstance(given, bool):
            given = torch.full(batch, given, device=CPU)
        try:
            mask = kind(to_entry(given, batch))._fit(batch)
        except BatchError as error:
            raise BatchError(
                f"expected valid= to have {batch.numel()} items, in the batch size {list(batch)}, "
                "or one for each number of the entry."
            ) from error
        mask = kind(mask)._map_values(_OWN_MASK, ())
        if isinstance(mask, Tensor) and mask.shape == batch:
            rows = mask
        else:
            items = mask
    return rows, items


def column_of(node: Node, path: Path) -> Column:
    """The leaf at `path` as a Column."""
    entry = find(node, path)
    if isinstance(entry, Node):
        raise EntryTypeError("is a nested container, not a leaf. Name one of its entries.", path)
    batch = find(node, path[:-1])._batch_size
    column = Column._of(entry, batch, home_of(node) if values_of(entry) is None else CPU)
    relate(node, (column,))
    return column


def validity(node: Node, path: Path, per: str | None) -> Any:
    """Which rows, or which numbers, are not null."""
    entry = find(node, path)
    if isinstance(entry, Node) and per != "item":
        has_numbers = any(values_of(leaf) is not None for _, leaf in leaves(entry))
        device = home_of(entry if has_numbers else node)
        if entry._valid is None:
            return torch.ones(entry._batch_size, dtype=torch.bool, device=device)
        return upload(entry._valid, device).clone()
    if isinstance(entry, Node) or (per == "item" and values_of(entry) is None):
        raise EntryTypeError("only an entry with numbers has items. Leave out per=.", path)
    column = column_of(node, path)
    if per == "item" or (per is None and isinstance(as_described(entry).items, Tensor)):
        return kind(column._valid())._item()
    return column.valid_rows


def holds_nulls(entry: Stored) -> bool:
    """Whether a mask, a code or a time says that anything is null."""
    if isinstance(entry, Node):
        return has_null(entry._valid)
    return type(entry) is not Tensor and Column._of(entry, NO_BATCH).has_nulls


def decoded(entry: Stored, batch: Size) -> Any:
    """Python values in nested lists, with None for nulls; a container gives a dict a row."""
    if not isinstance(entry, Node):
        return Column._of(entry, batch).tolist()
    columns = {}
    for key, inner in entry._entries.items():
        try:
            columns[key] = _each_row(inner, entry._batch_size)
        except Exception as error:
            add_key_path(error, key)
            raise
    rows = _zip_rows(columns, entry._batch_size)
    return rows if entry._valid is None else mask_lists(rows, entry._valid.tolist())


def _each_row(entry: Stored, batch: Size) -> Any:
    values = decoded(entry, batch)
    for size in reversed(batch) if not isinstance(entry, Node) and kind(entry)._whole else ():
        values = [values] * size
    return values


def _zip_rows(columns: dict[str, Any], shape: Size) -> Any:
    if not shape:
        return columns
    rows = range(shape[0])
    return [_zip_rows({key: column[i] for key, column in columns.items()}, shape[1:]) for i in rows]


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
    _check_same_rows(node, other, entries)
    cls = node._class_for_keys(entries.keys())
    out = node._like({}, cls)
    fill(out, entries)
    relate(node, (out,))
    rename_dims(out, merge_names(node._names, other._names, rank))
    out._spec = node._spec if other._spec is None else other._spec
    return out


def _check_same_rows(node: Node, other: Node, entries: dict[str, Stored]) -> None:
    """Refuse to lend coordinates to rows whose own index shows that they are others."""
    lent = [entry for key, entry in entries.items() if key not in node._entries]
    if len(node._batch_size) == 1 and not all(map(_is_whole, lent)):
        for key, entry in node._entries.items():
            if not _is_whole(entry) and indexes_differ(entry, other._entries.get(key)):
                raise BatchError(
                    "the two containers' indexes differ, so the other's coordinates are not for "
                    "these rows. Put them in one order, or exclude() this key to pair by position.",
                    (key,),
                )


def _is_whole(entry: Stored) -> bool:
    return not isinstance(entry, Node) and kind(entry)._whole


def _like(entry: Any, model: Any, node: Node) -> Any:
    if isinstance(model, Node):
        if isinstance(entry, Node):
            return described_like(resized(entry, model._batch_size), model)
        empty = model._plain._make({}, model._batch_size, None, node._device)
        found = described_like(empty, model) if entry is ABSENT else empty
        return found if found._entries else entry
    spec = as_described(model).spec
    if spec is None or isinstance(entry, Node):
        return entry
    if entry is ABSENT:
        return ABSENT if spec.role == "data" else model._map_values(CLONE, ())
    own, rank = as_described(entry), len(node._batch_size)
    if own.spec is not None:  # Its numbers mean something already.
        check_meaning(spec, own.spec)
        recoded = own.recoded(spec)
        own = own if recoded is own else recoded.with_own_masks()
    shape, expected = shape_of(own.data), shape_of(model.data)
    if spec.dims is not None and shape and expected and shape[rank:] != expected[rank:]:
        raise BatchError(
            f"expected the dims {list(spec.dims)} of sizes {list(expected[rank:])}, got "
            f"{list(shape[rank:])}. Reshape it, or give it another key."
        )
    result = describe(own.data, node._batch_size, spec, own.rows, own.items)
    return result if result.data is own.data else result.with_own_masks()
