"""Reading and writing entries by key."""

from __future__ import annotations

from collections.abc import Iterable, KeysView, Mapping
from typing import Any, Self, TypeAlias

from torch import Tensor

from tdinterop._disguises.engines import is_read_by_ray_data
from tdinterop._entries.base import nest
from tdinterop._entries.column import Column
from tdinterop._entries.convert import is_mapping
from tdinterop._entries.objects import NonTensorData
from tdinterop._entries.spec import Spec
from tdinterop._errors import (
    ArgumentError,
    EntryKeyError,
    add_key_path,
    require_path,
)
from tdinterop._keys import Key, Path, to_key
from tdinterop._packing.tasks import check_for_ray_data
from tdinterop._plans.indexing import whole_region
from tdinterop._plans.ops import CLONE
from tdinterop._tree.describing import put_described
from tdinterop._tree.insert import pairs, put, remove, update
from tdinterop._tree.node import (
    ABSENT,
    Node,
    check_unlocked,
    find,
    leaves,
    shallow_copy,
    view,
    walk,
)
from tdinterop._tree.repeats import write_again
from tdinterop._tree.values import map_values, to_operand
from tdinterop._tree.write import write

Source: TypeAlias = Mapping[Any, Any] | Node


class MappingMethods(Node):
    """The mutable mapping, with tuples as keys of nested entries.

    `non_blocking` is accepted for programs written for tensordict. These writes always wait.
    """

    __slots__ = ()

    def keys(
        self, include_nested: bool = False, leaves_only: bool = False, *, sort: bool = False
    ) -> KeysView[Any]:
        """The keys, in order. `leaves_only` leaves out those of nested containers themselves."""
        return _listed(self, include_nested, leaves_only, sort).keys()

    def values(
        self, include_nested: bool = False, leaves_only: bool = False, *, sort: bool = False
    ) -> list[Any]:
        """The entries as `get` gives them, in the order of `keys`."""
        entries = _listed(self, include_nested, leaves_only, sort).values()
        return [entry if type(entry) is Tensor else view(entry) for entry in entries]

    def items(
        self, include_nested: bool = False, leaves_only: bool = False, *, sort: bool = False
    ) -> list[tuple[Any, Any]]:
        """The keys, each with its entry as `get` gives it."""
        if is_read_by_ray_data():
            check_for_ray_data(self)
        entries = _listed(self, include_nested, leaves_only, sort).items()
        return [(key, entry if type(entry) is Tensor else view(entry)) for key, entry in entries]

    def __contains__(self, key: object) -> bool:
        return find(self, require_path(key), required=False) is not ABSENT

    def __delitem__(self, key: Key) -> None:
        remove(self, require_path(key))

    def get(
        self,
        key: Key,
        default: Any = None,
        *,
        as_list: bool = False,
        as_padded_tensor: bool = False,
        padding_value: complex = 0,
        padding_side: str = "right",
    ) -> Any:
        """An entry, or `default`. Ragged and dense entries can be read as rows, or padded."""
        entry = self._entries.get(key) if type(key) is str else None
        if type(entry) is Tensor and not as_list:
            return entry
        path = require_path(key)
        entry = find(self, path, required=False)
        if entry is ABSENT:
            return default
        if not (as_list or as_padded_tensor):
            return view(entry)
        try:
            if (as_list and as_padded_tensor) or isinstance(entry, Node):
                raise ArgumentError("use one of as_list and as_padded_tensor, on a leaf entry.")
            column = Column._of(entry, find(self, path[:-1])._batch_size)
            return _as_list(column) if as_list else _padded(column, padding_value, padding_side)
        except Exception as error:
            add_key_path(error, *path)
            raise

    def set(
        self,
        key: Key,
        item: Any,
        inplace: bool = False,
        *,
        spec: Spec | None = None,
        valid: Any = None,
        non_blocking: bool = False,
    ) -> Self:
        """Add or replace an entry. With `inplace`, write into the entry if it exists.

        `valid` is false on nulls: a mask of the batch's shape, one of the entry's own shape, or
        a tuple of both. Null slots are given NaN, the null code or zero, in a copy.
        """
        if spec is not None or valid is not None:
            if inplace:
                raise ArgumentError("a write in place keeps the entry's spec. Leave out inplace.")
            put_described(self, require_path(key), item, spec, valid)
        elif inplace:
            _write(self, {require_path(key): item}, create=True)
        else:
            put(self, require_path(key), item)
        return self

    def set_(self, key: Key, item: Any, *, non_blocking: bool = False) -> Self:
        """Write into an existing entry. This works on a locked container and through a view."""
        find(self, require_path(key))
        _write(self, {require_path(key): item}, create=False)
        return self

    def set_non_tensor(self, key: Key, value: Any) -> Self:
        """Store any value, a list or a number too, as one object for the whole batch."""
        put(self, require_path(key), NonTensorData(value))
        return self

    def setdefault(self, key: Key, default: Any = None) -> Any:
        """Set an entry if it is missing, and return the entry."""
        path = require_path(key)
        if find(self, path, required=False) is ABSENT:
            put(self, path, default)
        return MappingMethods.get(self, path)

    def pop(self, key: Key, default: Any = ABSENT) -> Any:
        """Remove an entry and return it as `get` would."""
        path = require_path(key)
        if default is not ABSENT and find(self, path, required=False) is ABSENT:
            return default
        return view(remove(self, path))

    def popitem(self) -> tuple[str, Any]:
        """Remove the last entry and return it with its key."""
        if not self._entries:
            raise EntryKeyError("the container has no entries.")
        key = next(reversed(self._entries))
        return key, view(remove(self, (key,)))

    def del_(self, key: Key) -> Self:
        """Remove an entry."""
        remove(self, require_path(key))
        return self

    def clear(self) -> Self:
        """Remove all entries."""
        check_unlocked(self)
        self._entries.clear()
        return self

    def update(
        self,
        source: Source | None = None,
        /,
        clone: bool = False,
        inplace: bool = False,
        *,
        keys_to_update: Iterable[Key] | None = None,
        non_blocking: bool = False,
        update_batch_size: bool = False,
        ignore_lock: bool = False,
        **entries: Any,
    ) -> Self:
        """Set many entries, merging nested ones. If one is refused, none is set.

        `update_batch_size` and `ignore_lock` are tensordict's. They are refused where they would
        have an effect.
        """
        if update_batch_size and isinstance(source, Node):
            _check_same_sizes(self, source)
        source = chosen(source, entries, keys_to_update)
        if clone:
            source = map_values(to_operand(self, source), CLONE)
        if inplace:
            _write(self, source, create=True)
        else:
            update(self, source)
        return self

    def update_(
        self,
        source: Source | None = None,
        /,
        clone: bool = False,
        *,
        keys_to_update: Iterable[Key] | None = None,
        non_blocking: bool = False,
        **entries: Any,
    ) -> Self:
        """Write into many existing entries. If one is refused, none is written."""
        if entries or keys_to_update is not None or not isinstance(source, Node):
            _write(self, chosen(source, entries, keys_to_update), create=False)
        elif not write_again(self, None, source):
            _write(self, source, create=False)
        return self

    def copy_(self, source: Source, non_blocking: bool = False) -> Self:
        """Write the entries of `source` into these, as `update_` does."""
        _write(self, source, create=False)
        return self

    def replace(self, source: Source | None = None, /, **entries: Any) -> Self:
        """A shallow copy with some entries set."""
        out = shallow_copy(self)
        update(out, chosen(source, entries, None))
        return out

    def is_empty(self) -> bool:
        """Whether there is no entry, other than nested containers that are empty."""
        return not leaves(self)


def _as_list(column: Column) -> Any:
    if column.dtype is None or not column.follows_rows:
        return column._entry._item()
    return nest(column.rows(), column.sizes.shape[:-1])


def _padded(column: Column, fill: complex, side: str) -> Tensor:
    data: Any = column._entry.data
    if column.dtype is None:
        raise data._undefined("padding")
    padded: Tensor = data.padded(fill, side) if column.is_ragged else column._entry._item()
    return padded


def _listed(node: Node, include_nested: bool, leaves_only: bool, sort: bool) -> dict[Any, Any]:
    entries: dict[Any, Any] = node._entries
    if include_nested:
        entries = {to_key(path): entry for path, entry in walk(node)}
    if leaves_only:
        entries = {key: entry for key, entry in entries.items() if not isinstance(entry, Node)}
    return {key: entries[key] for key in sorted(entries, key=require_path)} if sort else entries


def _write(node: Node, source: Source, *, create: bool) -> None:
    write(node, whole_region(node._batch_size), source, create=create)


def _check_same_sizes(node: Node, source: Node) -> None:
    for path, new in [((), source), *walk(source)]:
        old = find(node, path, required=False)
        if isinstance(old, Node) and isinstance(new, Node) and old._batch_size != new._batch_size:
            raise ArgumentError("update_batch_size is not supported. Set batch_size first.", path)


def chosen(source: Any, entries: dict[str, Any], keys: Iterable[Key] | None) -> Any:
    """What the arguments of `update` ask for, as one mapping."""
    if entries and ("input_dict_or_td" in entries or callable(entries.get("is_leaf"))):
        raise ArgumentError("give the source by position, and no is_leaf: those are tensordict's.")
    if isinstance(source, (list, tuple, zip)):
        source = dict(source)  # Pairs, as dict.update takes.
    if source is None or entries:
        source = entries if source is None else {**dict(pairs(source)), **entries}
    return source if keys is None else _only(source, keys)


def _only(source: Any, keys: Iterable[Key], above: Path = ()) -> Any:
    """The part of a nested mapping that lies under `keys`."""
    paths = [require_path(key) for key in keys]
    part = {}
    for key, value in pairs(source):
        path = (*above, *require_path(key))
        if any(path[: len(wanted)] == wanted for wanted in paths):
            part[key] = value
        elif is_mapping(value) and any(wanted[: len(path)] == path for wanted in paths):
            part[key] = _only(value, paths, path)
    return part
