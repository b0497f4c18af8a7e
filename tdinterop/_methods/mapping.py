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
        """The keys, in order.

        Args:
            include_nested: Also list what nested containers hold, under tuples.
            leaves_only: Leave out the nested containers themselves.
            sort: Order by key, instead of as they were added.

        Examples:
            >>> td = TensorDict(obs={"x": [1, 2]}, name=["a", "b"], batch_size=[2])
            >>> list(td.keys()), list(td.keys(include_nested=True, leaves_only=True))
            (['obs', 'name'], [('obs', 'x'), 'name'])
        """
        return _listed(self, include_nested, leaves_only, sort).keys()

    def values(
        self, include_nested: bool = False, leaves_only: bool = False, *, sort: bool = False
    ) -> list[Any]:
        """The entries as `get` gives them, in the order of `keys`. See `items` for an example.

        Args:
            include_nested: Also list what nested containers hold, under tuples.
            leaves_only: Leave out the nested containers themselves.
            sort: Order by key, instead of as they were added.
        """
        entries = _listed(self, include_nested, leaves_only, sort).values()
        return [entry if type(entry) is Tensor else view(entry) for entry in entries]

    def items(
        self, include_nested: bool = False, leaves_only: bool = False, *, sort: bool = False
    ) -> list[tuple[Any, Any]]:
        """The keys, each with its entry as `get` gives it, without specs and nulls.

        Args:
            include_nested: Also list what nested containers hold, under tuples.
            leaves_only: Leave out the nested containers themselves.
            sort: Order by key, instead of as they were added.

        Examples:
            >>> td = TensorDict(obs={"x": [1, 2]}, name=["a", "b"], batch_size=[2])
            >>> dict(td.items(include_nested=True, leaves_only=True))
            {('obs', 'x'): tensor([1, 2]), 'name': NonTensorStack(['a', 'b'], batch_size=[2])}
        """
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
        """An entry, or `default`. Unlike `self[key]`, it keeps the wrapper of Python objects.

        Args:
            key: A string, or a tuple of strings for a nested entry.
            default: What a missing key gives.
            as_list: Give a list of rows, whether the entry is ragged or dense.
            as_padded_tensor: Give one tensor, likewise.
            padding_value: What fills up the shorter rows.
            padding_side: Where it goes: "right" or "left".

        Raises:
            ValueError: If both forms are asked for, or one of a nested container.
            TypeError: If Python objects are to be padded.
            RuntimeError: If the dtype cannot hold the padding.

        Examples:
            >>> td = TensorDict(ids=[[1, 2], [3]], batch_size=[2])
            >>> td.get("ids", as_padded_tensor=True, padding_side="left").tolist()
            [[1, 2], [0, 3]]
        """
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
        """Add or replace an entry, maybe with a spec and nulls, and return this container.

        Args:
            key: A string, or a tuple of strings. Missing nested containers are made.
            item: A tensor or array that starts with the batch size, a list with one item a row, a
                mapping to nest, or one object for the whole batch.
            inplace: Write into the entry if it exists.
            spec: What the values mean. Labels, times and decimals are encoded by it, and a
                categorical with no labels takes those of the strings, sorted.
            valid: False on nulls: a mask of the batch's shape, one of the entry's own shape, a
                tuple of both, or one bool for all rows. Null slots are given NaN, the null code or
                zero, in a copy.
            non_blocking: Ignored, since the write always waits. tensordict's programs pass it.

        Raises:
            RuntimeError: If the item does not fit the batch size, the spec or the mask, or the
                container is locked.
            TypeError: If the item cannot be stored without loss.
            KeyError: If the key leads through a leaf.
            ValueError: If `inplace` comes with a spec or a mask.

        Examples:
            >>> td = TensorDict(batch_size=[2]).set("age", [30, 0], valid=[True, False])
            >>> td = td.set("pet", ["dog", "cat"], spec=Spec("categorical"))
            >>> td["pet"], td.decode("age")
            (tensor([1, 0]), [30, None])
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
        """Write into an existing entry. This works on a locked container and through a view.

        Args:
            key: A string, or a tuple of strings for a nested entry.
            item: Values of the entry's shape, or one number for all of it.
            non_blocking: Ignored, since the write always waits. tensordict's programs pass it.

        Raises:
            KeyError: If the key is missing.
            RuntimeError: If the item does not fit the entry's shape or dtype.

        Examples:
            >>> td = TensorDict(name=["a", "b", "c"], batch_size=[3])
            >>> _ = td[1:].set_("name", ["y", "z"])
            >>> td["name"]
            ['a', 'y', 'z']
        """
        find(self, require_path(key))
        _write(self, {require_path(key): item}, create=False)
        return self

    def set_non_tensor(self, key: Key, value: Any) -> Self:
        """Store any value, a list or a number too, as one object for the whole batch.

        Args:
            key: A string, or a tuple of strings for a nested entry.
            value: It is kept as it is, and does not follow the rows.

        Raises:
            RuntimeError: If the container is locked.

        Examples:
            >>> td = TensorDict(batch_size=[2]).set_non_tensor("classes", ["cat", "dog"])
            >>> td[:1]["classes"]
            ['cat', 'dog']
        """
        put(self, require_path(key), NonTensorData(value))
        return self

    def setdefault(self, key: Key, default: Any = None) -> Any:
        """Set an entry if it is missing, and return the entry as `get` would.

        Args:
            key: A string, or a tuple of strings for a nested entry.
            default: The value to set, as `set` takes it.

        Raises:
            RuntimeError: If the key is missing, and the value does not fit or there is a lock.

        Examples:
            >>> td = TensorDict(x=[1, 2], batch_size=[2])
            >>> td.setdefault("x", [0, 0]), td.setdefault("y", [0, 0])
            (tensor([1, 2]), tensor([0, 0]))
        """
        path = require_path(key)
        if find(self, path, required=False) is ABSENT:
            put(self, path, default)
        return MappingMethods.get(self, path)

    def pop(self, key: Key, default: Any = ABSENT) -> Any:
        """Remove an entry and return it as `get` would.

        Args:
            key: A string, or a tuple of strings for a nested entry.
            default: What a missing key gives.

        Raises:
            KeyError: If the key is missing, and there is no default.
            RuntimeError: If the container is locked.

        Examples:
            >>> td = TensorDict(x=[1, 2], label=[0, 1], batch_size=[2])
            >>> td.pop("label"), list(td.keys())
            (tensor([0, 1]), ['x'])
        """
        path = require_path(key)
        if default is not ABSENT and find(self, path, required=False) is ABSENT:
            return default
        return view(remove(self, path))

    def popitem(self) -> tuple[str, Any]:
        """Remove the last entry and return it with its key.

        Raises:
            KeyError: If there are no entries.
            RuntimeError: If the container is locked.

        Examples:
            >>> TensorDict(x=[1, 2], label=[0, 1], batch_size=[2]).popitem()
            ('label', tensor([0, 1]))
        """
        if not self._entries:
            raise EntryKeyError("the container has no entries.")
        key = next(reversed(self._entries))
        return key, view(remove(self, (key,)))

    def del_(self, key: Key) -> Self:
        """Remove an entry, and return this container.

        Args:
            key: A string, or a tuple of strings for a nested entry.

        Raises:
            KeyError: If the key is missing.
            RuntimeError: If the container is locked.

        Examples:
            >>> td = TensorDict(obs={"x": [1, 2], "y": [3, 4]}, batch_size=[2])
            >>> td.del_(("obs", "y")).to_dict()
            {'obs': {'x': tensor([1, 2])}}
        """
        remove(self, require_path(key))
        return self

    def clear(self) -> Self:
        """Remove all entries. The batch size stays.

        Raises:
            RuntimeError: If the container is locked.

        Examples:
            >>> td = TensorDict(x=[1, 2], batch_size=[2]).clear()
            >>> list(td.keys()), len(td)
            ([], 2)
        """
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

        Args:
            source: A container, a mapping, or pairs of a key and a value.
            clone: Store copies of the values.
            inplace: Write into the entries that exist.
            keys_to_update: Take only these keys of the source.
            non_blocking: Ignored, since the write always waits. tensordict's programs pass it.
            update_batch_size: tensordict's option. It is refused where it would have an effect.
            ignore_lock: Likewise, so a lock still holds.
            **entries: More entries, which win over those of the source.

        Raises:
            RuntimeError: If a value does not fit, or the container is locked.
            TypeError: If the source is no mapping, or a value cannot be stored without loss.
            ValueError: If `update_batch_size` would change a batch size.

        Examples:
            >>> td = TensorDict(obs={"x": [1, 2]}, batch_size=[2])
            >>> td.update({"obs": {"y": [3, 4]}}, name=["a", "b"])[0].decode()
            {'obs': {'x': 1, 'y': 3}, 'name': 'a'}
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
        """Write into many existing entries. If one is refused, none is written.

        Args:
            source: A container or a mapping. Entries that it lacks stay as they are.
            clone: Ignored, since the values are always copied.
            keys_to_update: Write only these keys of the source.
            non_blocking: Ignored, since the write always waits. tensordict's programs pass it.
            **entries: More values, which win over those of the source.

        Raises:
            KeyError: If a key of the source is missing here.
            RuntimeError: If a value does not fit its entry's shape or dtype.

        Examples:
            >>> td = TensorDict(x=[1, 2], name=["a", "b"], batch_size=[2])
            >>> _ = td[1:].update_(x=[9], name=["z"])
            >>> td.decode()
            [{'x': 1, 'name': 'a'}, {'x': 9, 'name': 'z'}]
        """
        if entries or keys_to_update is not None or not isinstance(source, Node):
            _write(self, chosen(source, entries, keys_to_update), create=False)
        elif not write_again(self, None, source):
            _write(self, source, create=False)
        return self

    def copy_(self, source: Source, non_blocking: bool = False) -> Self:
        """Write the entries of `source` into these, as `update_` does.

        See `update_` for an example.

        Args:
            source: A container or a mapping. Entries that it lacks stay as they are.
            non_blocking: Ignored, since the write always waits. tensordict's programs pass it.

        Raises:
            KeyError: If a key of the source is missing here.
            RuntimeError: If a value does not fit its entry's shape or dtype.
        """
        _write(self, source, create=False)
        return self

    def replace(self, source: Source | None = None, /, **entries: Any) -> Self:
        """A shallow copy with some entries set. This container stays as it is, and may be locked.

        Args:
            source: A container or a mapping, as `update` takes it.
            **entries: More entries, which win over those of the source.

        Raises:
            RuntimeError: If a value does not fit the batch size.

        Examples:
            >>> td = TensorDict(x=[1, 2], batch_size=[2])
            >>> td.replace(x=[8, 9])["x"], td["x"]
            (tensor([8, 9]), tensor([1, 2]))
        """
        out = shallow_copy(self)
        update(out, chosen(source, entries, None))
        return out

    def is_empty(self) -> bool:
        """Whether there is no entry, other than nested containers that are empty.

        Examples:
            >>> TensorDict(obs={}).is_empty(), TensorDict(x=[1], batch_size=[1])[:0].is_empty()
            (True, False)
        """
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
