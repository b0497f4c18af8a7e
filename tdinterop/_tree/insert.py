"""Putting values into a node, and taking entries out."""

from __future__ import annotations

from collections.abc import Iterable
from types import TracebackType
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from tdinterop._entries import nulls
from tdinterop._entries.base import Entry, Leaf
from tdinterop._entries.column import Column
from tdinterop._entries.convert import is_mapping, to_entry
from tdinterop._entries.dense import kind
from tdinterop._entries.described import indexes_differ
from tdinterop._entries.flattening import tensors_of, values_of
from tdinterop._errors import BatchError, EntryTypeError, add_key_path, require_path
from tdinterop._keys import Path
from tdinterop._plans.dims import NO_BATCH, merge_names
from tdinterop._plans.ops import ValueOp
from tdinterop._tree.family import relate
from tdinterop._tree.node import (
    ABSENT,
    Node,
    Stored,
    adopt,
    attach,
    check_unlocked,
    depth_of,
    find,
    is_locked,
    is_plain,
    item,
    not_nested,
    replace_entries,
    shallow_copy,
)
from tdinterop._tree.sizing import rename_dims, resized

MAX_DEPTH = 64


class Journal:
    """Puts back the entries of the nodes that it was shown, if its block fails."""

    def __init__(self) -> None:
        self._saved: dict[int, tuple[Node, dict[str, Any]]] = {}

    def save(self, node: Node) -> None:
        """Call this before a node is changed."""
        # A graph that asked for an id would be compiled again for each container.
        number = len(self._saved) if torch.compiler.is_compiling() else id(node)
        if number not in self._saved:
            self._saved[number] = (node, dict(node._entries))

    def __enter__(self) -> Journal:
        return self

    def __exit__(
        self, cls: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        if cls is not None:
            for node, entries in reversed(self._saved.values()):
                replace_entries(node, entries)


def pairs(source: Any) -> Iterable[tuple[Any, Any]]:
    """The keys and values of a mapping. A container gives stored entries, so kinds are kept."""
    if isinstance(source, Node):
        return shallow_copy(source)._entries.items()
    if not is_mapping(source):
        if not isinstance(source, (list, tuple, str, int, float, Tensor)):
            to_entry(source, NO_BATCH)  # An array-like's own error names its adapter.
        raise EntryTypeError(
            f"expected a mapping from keys to values, got {type(source).__name__}. "
            "Join a list of samples with collate()."
        )
    if type(source) is not dict and isinstance(ours := adopt(source), Node):
        return pairs(ours)
    return source.items()  # type: ignore[no-any-return]


def fill(node: Node, source: Any, depth: int = 0, top: Node | None = None) -> None:
    """Fill a new node that will lie `depth` levels down, somewhere below `top`."""
    entries, batch = node._entries, node._batch_size
    if type(source) is dict and _fit_as_they_are(node, source):
        entries.update(source)
        return
    if isinstance(source, Node):
        relate(source, (node,))
    free, journal = node._fields_by_name is None, None
    for key, value in source.items() if type(source) is dict else pairs(source):
        if type(key) is not str or key in entries:
            journal = journal or Journal()  # One for all keys, since it copies the node's table.
            with journal:
                merge(node, {key: value}, journal, depth)
        elif type(value) is Tensor and _fit_as_they_are(node, {key: value}):
            entries[key] = value
        elif free and type(value) is dict and depth < MAX_DEPTH:
            entries[key] = child = node._plain._make({}, batch, node._names, node._device)
            child._holders = [(ref(node), key)]
            try:
                fill(child, value, depth + 1, top)
            except Exception as error:
                add_key_path(error, key)
                raise
        else:
            _store(node, key, value, depth, top)


def _fit_as_they_are(node: Node, values: dict[Any, Any]) -> bool:
    """The usual case: plain tensors with the right rows, under keys that the node may have."""
    batch, fields = node._batch_size, node._fields_by_name
    if node._device is not None or not (fields is None or values.keys() <= fields.keys()):
        return False
    try:
        if len(batch) == 1:
            rows = batch[0]
            for key, value in values.items():
                if type(value) is not Tensor or type(key) is not str or value.shape[0] != rows:
                    return False
            return True
        for key, value in values.items():
            if type(value) is not Tensor or type(key) is not str:
                return False
            if tuple(value.shape)[: len(batch)] != batch:
                return False
    except (IndexError, RuntimeError):  # It has no dims, or is one of torch's nested tensors.
        return False
    return True


def put(node: Node, path: Path, value: Any, journal: Journal | None = None) -> None:
    """Set one entry, making nested nodes on the way."""
    key, walked = path[0], 0
    rest: Path = ()
    if len(path) > 1:
        node, walked = descend(node, path)
        key, rest = path[walked], path[walked + 1 :]
    unguarded = journal is None and not (rest or node._locked or node._holders)
    if unguarded and _fit_as_they_are(node, {key: value}):
        old = node._entries.get(key, value)
        if type(old) is Tensor:
            node._entries[key] = value
            return
    old = node._entries.get(key, ABSENT)
    if old is not ABSENT and isinstance(value, (Tensor, Node, Entry)) and _is_same(old, value):
        return  # The end of `td[key] += 1`, which has written in place.
    check_unlocked(node, path)
    for inner in reversed(rest):
        value = {inner: value}
    if journal is not None:
        journal.save(node)
    try:
        _store(node, key, value, 0 if type(value) is Tensor else depth_of(node), node)
    except Exception as error:
        if walked:
            add_key_path(error, *path[:walked])
        raise


def update(node: Node, source: Any) -> None:
    """Set many entries, or none if one is refused."""
    if not _merge_plain(node, source, None):
        with Journal() as journal:
            merge(node, source, journal)


def _merge_plain(node: Node, source: Any, journal: Journal | None) -> bool:
    """Set plain tensors in one step, if that is all there is to do."""
    values = source
    if isinstance(source, Node):
        values = source._entries
        relate(source, (node,))
    if type(values) is not dict or is_locked(node):
        return False
    if values is source or node._device is not None or source._batch_size != node._batch_size:
        fits = _fit_as_they_are(node, values)
    else:
        fields = node._fields_by_name
        fits = is_plain(values.values()) and (fields is None or values.keys() <= fields.keys())
    # An index, or a nested container, has a say in what replaces it.
    if not fits or not is_plain(map(node._entries.get, values, values.values())):
        return False
    if journal is not None:
        journal.save(node)
    node._entries.update(values)
    return True


def merge(node: Node, source: Any, journal: Journal, depth: int = 0) -> None:
    """Set many entries. Nested mappings are merged into the nested nodes that exist."""
    check_depth(depth)
    if _merge_plain(node, source, journal):
        return
    given = list(pairs(source))
    for key, value in given:
        path = require_path(key, "NonTensorData keeps a mapping with other keys as one object.")
        old = find(node, path, required=False)
        if isinstance(old, Node) and is_mapping(value) and not _replaces(value, old, path):
            try:
                merge(old, value, journal, depth + len(path))
            except Exception as error:
                add_key_path(error, *path)
                raise
        elif indexes_differ(old, value) and node._entries.keys() - dict(given):
            raise BatchError(
                "the two containers' indexes differ, so their rows are not the same. Put them in "
                "one order, or exclude() this key to pair the rows by position.",
                path,
            )
        else:
            put(node, path, value, journal)


def _replaces(new: object, old: Node, path: Path) -> bool:
    """Whether a nested container must go in whole, because a mask says which rows are null."""
    if not isinstance(new, Node) or (new._valid is None and old._valid is None):
        return False
    if old._entries.keys() <= new._entries.keys():
        return True
    if new._valid is not None and (
        old._valid is None or new._spec != old._spec or not nulls.same_nulls(new._valid, old._valid)
    ):
        raise BatchError("has other null rows, so it cannot be merged. Assign it whole.", path)
    return False


def remove(node: Node, path: Path, journal: Journal | None = None) -> Any:
    """Take out an entry and return it."""
    find(node, path)
    parent = find(node, path[:-1])
    check_unlocked(parent, path)
    if journal is not None:
        journal.save(parent)
    return parent._entries.pop(path[-1])


def admit(node: Node, value: Any, depth: int = 0, top: Node | None = None) -> Stored:
    """A value as `node` would store it, or an error. Nothing is changed."""
    batch = node._batch_size
    if type(value) is Tensor and not value.is_nested and tuple(value.shape)[: len(batch)] == batch:
        return value if node._device is None else value.to(node._device)
    if isinstance(value, Node) or (
        type(value) is not dict and isinstance(value := adopt(value), Node)
    ):
        return _admit_node(node, value, depth + 1, top)
    if is_mapping(value):
        check_depth(depth + 1)
        child = node._plain._make({}, batch, node._names, node._device)
        fill(child, value, depth + 1, top)
        return child
    if type(value) is Column and value._family is not None:
        relate(value, (node,))
    return _moved(to_entry(value, batch), node)


def _store(node: Node, key: str, value: Any, depth: int, top: Node | None) -> None:
    try:
        value = node._prepare_value(key, value, node._batch_size)
        if value is ABSENT:
            node._entries.pop(key, None)
        else:
            attach(node, key, admit(node, value, depth, top))
    except Exception as error:
        add_key_path(error, key)
        raise


def descend(node: Node, path: Path) -> tuple[Node, int]:
    """The last existing node on the way to `path`, and how many keys lead to it."""
    for walked, key in enumerate(path[:-1]):
        child = node._entries.get(key, ABSENT)
        if child is ABSENT:
            return node, walked
        if not isinstance(child, Node):
            raise not_nested(path, walked + 1)
        node = child
    return node, len(path) - 1


def _is_same(old: Stored, value: object) -> bool:
    return old is value or (
        not isinstance(old, Node) and values_of(old) is not None and item(old) is value
    )


def _admit_node(node: Node, child: Node, depth: int, top: Node | None) -> Node:
    """The child itself if it fits as it is, else a shallow copy that does."""
    _check_nesting(child, depth, top)
    batch, own = node._batch_size, child._batch_size
    if own[: len(batch)] != batch:
        if batch[: len(own)] != own:
            raise BatchError(
                f"expected a batch size that starts with {list(batch)}, got {list(own)}. "
                "Index or reshape the nested container first."
            )
        child = resized(child, batch)
    names = merge_names(child._names, node._names, len(child._batch_size))
    if names != child._names:
        child = shallow_copy(child)
        rename_dims(child, names)
    if node._device is not None and child._device != node._device:
        source, child = child, child._make({}, child._batch_size, child._names, node._device)
        child._spec, child._valid = source._spec, nulls.moved(source._valid, node._device)
        fill(child, source)
    return child


def _moved(entry: Leaf, node: Node) -> Leaf:
    device = node._device
    if device is None or all(tensor.device == device for tensor in tensors_of(entry)):
        return entry
    moved: Leaf = kind(entry)._map_values(
        ValueOp(lambda tensor: tensor.to(device), device=device), ()
    )
    return moved


def _check_nesting(node: Node, depth: int, top: Node | None) -> None:
    if node is top:
        raise BatchError("a container cannot hold itself, directly or not. Insert a copy().")
    check_depth(depth)
    for entry in node._entries.values():
        if isinstance(entry, Node):
            _check_nesting(entry, depth + 1, top)


def check_depth(depth: int) -> None:
    """Refuse a node that would lie too far down."""
    if depth > MAX_DEPTH:
        raise BatchError(
            f"expected at most {MAX_DEPTH} levels of nesting, got more, or a mapping that holds "
            "itself. Use flatter keys, such as 'a.b'."
        )
