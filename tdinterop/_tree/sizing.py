"""Changing a node's batch size and names, and reading a batch size from entries."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Size

from tdinterop._entries import nulls
from tdinterop._entries.convert import as_rows, to_entry
from tdinterop._entries.dense import kind
from tdinterop._entries.flattening import is_opaque, shape_of
from tdinterop._errors import BatchError, add_key_path, listing
from tdinterop._plans.dims import NO_BATCH, Names, merge_names, shared_start, to_names
from tdinterop._tree.node import (
    N,
    Node,
    Stored,
    attach,
    check_unlocked,
    leaves,
    parents,
    set_batch_size,
    shallow_copy,
    tensors,
)


def resize(node: Node, batch: Size) -> None:
    """Give a node another batch size, if its entries and its parents allow it."""
    changes: list[tuple[Node, dict[str, Stored]]] = []
    _plan_resize(node, batch, None, changes)
    for changed, entries in changes:
        changed._entries.update(entries)
        changed._valid = nulls.fit_rows(changed._valid, batch)
        changed._names = pad_names(changed._names, len(batch))
        set_batch_size(changed, batch)


def resized(node: N, batch: Size) -> N:
    """A shallow copy with another batch size."""
    copy = shallow_copy(node)
    resize(copy, batch)
    return copy


def _plan_resize(
    node: Node, batch: Size, parent: Node | None, changes: list[tuple[Node, dict[str, Stored]]]
) -> None:
    check_unlocked(node)
    for holder in parents(node):
        if holder is not parent and batch[: len(holder._batch_size)] != holder._batch_size:
            raise BatchError(
                f"expected a batch size that starts with its parent's, {list(holder._batch_size)}, "
                f"got {list(batch)}. Change the parent's first, or change a copy()."
            )
    entries: dict[str, Stored] = {}
    for key, entry in node._entries.items():
        try:
            if not isinstance(entry, Node):
                rows = as_rows(entry, batch)
                entries[key] = to_entry(
                    entry if rows is None else node._prepare_value(key, rows, batch), batch
                )
            elif entry._batch_size[: len(batch)] != batch:
                _plan_resize(entry, batch, node, changes)
        except Exception as error:
            add_key_path(error, key)
            raise
    nulls.fit_rows(node._valid, batch)
    changes.append((node, entries))


def pad_names(names: Names, rank: int) -> Names:
    """The names after dims were added or dropped at the end."""
    return None if names is None else to_names((*names, *[None] * rank)[:rank], rank)


def rename_dims(node: Node, names: Names) -> None:
    """Name a node's batch dims, and the same dims of the nodes below it."""
    changes: list[tuple[Node, Names]] = []
    _plan_rename(node, names, None, len(node._batch_size), changes)
    for changed, new in changes:
        changed._names = new


def _plan_rename(
    node: Node, names: Names, parent: Node | None, rank: int, changes: list[tuple[Node, Names]]
) -> None:
    check_unlocked(node)
    own_rank = len(node._batch_size)
    own = node._names or (None,) * own_rank
    new = to_names((*(names or (None,) * rank), *own[rank:]), own_rank)
    for holder in parents(node):
        if holder is not parent:
            new = merge_names(new, holder._names, own_rank)
    changes.append((node, new))
    for key, entry in node._entries.items():
        if isinstance(entry, Node):
            try:
                _plan_rename(entry, names, node, rank, changes)
            except Exception as error:
                add_key_path(error, key)
                raise


def longest_batch(node: Node, limit: int | None) -> Size:
    """The longest batch size that the entries allow."""
    shapes = [shape_of(entry) for _, entry in leaves(node)]
    batch = shared_start([shape for shape in shapes if shape is not None], limit)
    return node._batch_size[:limit] if batch is None else batch


def read_batch(entries: Mapping[str, Stored], rank: int, *, strict: bool) -> Size | None:
    """The batch size for entries that a framework has changed; None if none of them has rows.

    It has `rank` dims, or fewer if an entry has. Sizes that conflict are an error, or with no
    `strict` the end of the batch dims. Rows that the framework could not reach must still fit.
    """
    if not rank:
        return NO_BATCH
    found = {key: _shape(entry) for key, entry in entries.items()}
    shapes = {key: shape for key, shape in found.items() if shape is not None}
    batch = shared_start(shapes.values(), rank)
    if batch is None or len(batch) == rank:
        return batch
    conflict = len(batch) < min(map(len, shapes.values()))
    if (strict and conflict) or any(map(_has_opaque_rows, entries.values())):
        raise BatchError(
            f"expected entries that agree on their first {rank} dims, got "
            f"{listing((key, list(shape)) for key, shape in shapes.items())}. Code that walks a "
            "batch for tensors cannot move the rows of strings and ragged entries: use the "
            "container's own methods, or exclude() those entries first."
        )
    return batch


def _shape(entry: Stored) -> Size | None:
    if not isinstance(entry, Node):
        return shape_of(entry)
    has_rows = any(_shape(inner) is not None for inner in entry._entries.values())
    return entry._batch_size if has_rows else None


def _has_opaque_rows(entry: Stored) -> bool:
    if isinstance(entry, Node):
        return entry._valid is not None or any(map(_has_opaque_rows, entry._entries.values()))
    return is_opaque(entry)


def assemble(like: N, entries: dict[str, Stored], *, strict: bool) -> N:
    """A node like another, around stored entries whose tensors foreign code has replaced."""
    before = like._batch_size
    batch = read_batch(entries, len(before), strict=strict)
    batch = before if batch is None else batch
    names = like._names if len(batch) == len(before) else None
    node = like._make(
        {}, batch, names, like._device, like._spec, nulls.fit_rows(like._valid, batch)
    )
    for key, entry in entries.items():
        try:
            if not isinstance(entry, Node):
                entry = kind(entry)._fit(batch)
            elif entry._batch_size[: len(batch)] != batch:
                entry = resized(entry, batch)
        except Exception as error:
            add_key_path(error, key)
            raise
        attach(node, key, entry)
    forget_wrong_device(node)
    return node


def forget_wrong_device(node: Node) -> None:
    """After foreign code has made a node's tensors, it keeps its device only if they are there."""
    if node._device is not None and any(t.device != node._device for t in tensors(node)):
        node._device = None
