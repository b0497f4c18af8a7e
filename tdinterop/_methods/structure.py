"""Choosing, renaming and regrouping keys."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Self

from torch import Tensor

from tdinterop._entries.nulls import has_null
from tdinterop._entries.reading import plainest
from tdinterop._errors import ArgumentError, BatchError, EntryKeyError, require_path
from tdinterop._keys import Key, Path, to_key
from tdinterop._plans.dims import SizeLike, to_size
from tdinterop._tree.family import relate
from tdinterop._tree.insert import Journal, put, remove
from tdinterop._tree.node import (
    ABSENT,
    N,
    Node,
    around,
    check_unlocked,
    find,
    leaves,
    replace_entries,
    shallow_copy,
    walk,
)


class StructureMethods(Node):
    """Methods that share the entries and change which keys they are under."""

    __slots__ = ()

    def select(self, *keys: Key, inplace: bool = False, strict: bool = True) -> Self:
        """Only the given entries, which are shared, and keep their order and specs.

        Args:
            *keys: Strings, or tuples of strings for nested entries.
            inplace: Remove the others from this container, instead of making a new one.
            strict: If false, a missing key is passed over.

        Raises:
            KeyError: If `strict`, and a key is missing.
            RuntimeError: If `inplace`, and the container is locked.

        Examples:
            >>> td = TensorDict(obs={"x": [1], "y": [2]}, name=["a"], batch_size=[1])
            >>> td.select(("obs", "x"), "name").decode()
            [{'obs': {'x': 1}, 'name': 'a'}]
        """
        wanted = _top_keys(self, keys)
        if wanted is not None and not inplace:
            return around(self, {k: entry for k, entry in self._entries.items() if k in wanted})
        chosen = set(_existing(self, keys, strict))
        on_the_way = {path[:end] for path in chosen for end in range(len(path))}
        dropped = [
            (*path, key)
            for path in on_the_way
            if not any(path[:end] in chosen for end in range(len(path) + 1))
            for key in find(self, path)._entries
            if (*path, key) not in chosen and (*path, key) not in on_the_way
        ]
        return _without(self, dropped if chosen else [(key,) for key in self._entries], inplace)

    def exclude(self, *keys: Key, inplace: bool = False, strict: bool = False) -> Self:
        """All but the given entries. The rest are shared, and keep their order and specs.

        Args:
            *keys: Strings, or tuples of strings for nested entries.
            inplace: Remove them from this container, instead of making a new one.
            strict: Make a missing key an error.

        Raises:
            KeyError: If `strict`, and a key is missing.
            RuntimeError: If `inplace`, and the container is locked.

        Examples:
            >>> td = TensorDict(obs={"x": [1], "y": [2]}, name=["a"], batch_size=[1])
            >>> td.exclude(("obs", "x"), "name").decode()
            [{'obs': {'y': 2}}]
        """
        unwanted = _top_keys(self, keys)
        if unwanted is not None and not inplace:
            return around(self, {k: e for k, e in self._entries.items() if k not in unwanted})
        return _without(self, _existing(self, keys, strict), inplace)

    def rename_key_(self, old_key: Key, new_key: Key, safe: bool = False) -> Self:
        """Move an entry to another key, with its spec and its nulls.

        Args:
            old_key: A string, or a tuple of strings for a nested entry.
            new_key: Likewise. Within one container, the entry keeps its place in the order.
            safe: Refuse a key that is taken. By default that entry is replaced.

        Raises:
            KeyError: If the old key is missing, or `safe` and the new one is taken.
            RuntimeError: If the container is locked.

        Examples:
            >>> TensorDict(x=[1, 2], batch_size=[2]).rename_key_("x", ("obs", "x")).to_dict()
            {'obs': {'x': tensor([1, 2])}}
        """
        source, target = require_path(old_key), require_path(new_key)
        parent = find(self, source[:-1])
        order = [target[-1] if key == source[-1] else key for key in _keys_beside(self, source)]
        if source == target:
            return self
        if safe and find(self, target, required=False) is not ABSENT:
            raise EntryKeyError("exists already. Delete it first, or use another key.", target)
        with Journal() as journal:
            put(self, target, remove(self, source, journal), journal)
        if source[:-1] == target[:-1]:
            replace_entries(parent, {key: parent._entries[key] for key in order})
        return self

    def flatten_keys(self, separator: str = ".", inplace: bool = False) -> Self:
        """Bring nested entries to the top, under joined keys such as `"a.b"`.

        A nested container's own spec is dropped. A TensorClass gives a TensorDict, unless the new
        keys are its fields.

        Args:
            separator: Goes between the parts of a key.
            inplace: Change this container, instead of making a new one.

        Raises:
            KeyError: If two entries would get the same key.
            RuntimeError: If a nested container has null rows, or `inplace` meets a lock.

        Examples:
            >>> list(TensorDict(obs={"x": [1], "y": [2]}).flatten_keys("/").keys())
            ['obs/x', 'obs/y']
        """
        for path, entry in walk(self):
            if isinstance(entry, Node) and has_null(entry._valid):
                raise BatchError(
                    "has null rows, which flat keys cannot hold. Drop those rows.", path
                )
        moves = [(path, (separator.join(path),), entry) for path, entry in leaves(self)]
        return _regrouped(self, moves, inplace)

    def unflatten_keys(self, separator: str = ".", inplace: bool = False) -> Self:
        """Nest the entries whose keys hold the separator.

        Args:
            separator: Where to split a key.
            inplace: Change this container, instead of making a new one.

        Raises:
            KeyError: If two entries would get the same key, or one would lie under a leaf.
            ValueError: If the separator is empty.
            RuntimeError: If `inplace`, and the container is locked.

        Examples:
            >>> TensorDict({"obs.x": [1], "obs.y": [2]}).unflatten_keys().decode()
            {'obs': {'x': [1], 'y': [2]}}
        """
        if not separator:
            raise ArgumentError("the separator cannot be empty.")
        entries = shallow_copy(self)._entries
        moves = [((key,), tuple(key.split(separator)), entry) for key, entry in entries.items()]
        return _regrouped(self, moves, inplace)

    def empty(self, recurse: bool = False, *, batch_size: SizeLike | None = None) -> Self:
        """A container with this one's class, batch size, names and device, and no entries.

        Args:
            recurse: Keep the nested containers, empty too.
            batch_size: Another batch size, which has no names.

        Examples:
            >>> out = TensorDict(obs={"x": [1, 2]}, batch_size=[2]).empty(recurse=True)
            >>> out.to_dict(), len(out)
            ({'obs': {}}, 2)
        """
        if batch_size is not None:
            out = self._make({}, to_size(batch_size), None, self._device)
        else:
            out = self._make({}, self._batch_size, self._names, self._device)
        for path, entry in sorted(walk(self), key=lambda pair: len(pair[0])) if recurse else ():
            if isinstance(entry, Node):
                batch = out._batch_size + entry._batch_size[len(self._batch_size) :]
                names = entry._names if batch_size is None else None
                put(out, path, entry._make({}, batch, names, entry._device))
        return out

    def to_dict(self) -> dict[str, Any]:
        """Nested plain dicts. Entries keep their wrapper only where they would be misread.

        The tensors are shared. Specs and masks are dropped, so a null int reads as 0; `decode`
        keeps the nulls.

        Examples:
            >>> TensorDict(obs={"x": [1, 2]}, name=["a", "b"], batch_size=[2]).to_dict()
            {'obs': {'x': tensor([1, 2])}, 'name': ['a', 'b']}
        """
        out: dict[str, Any] = dict(self._entries)
        for key, entry in out.items():
            if type(entry) is not Tensor:
                nested = isinstance(entry, Node)
                out[key] = StructureMethods.to_dict(entry) if nested else plainest(entry)
        return out


def _keys_beside(node: Node, path: Path) -> list[str]:
    find(node, path)
    return list(find(node, path[:-1])._entries)


def _top_keys(node: Node, keys: Sequence[Any]) -> set[Any] | None:
    """The keys as a set, if the node itself has them all."""
    try:
        wanted = set(keys)
    except TypeError:
        return None
    return wanted if wanted <= node._entries.keys() else None


def _existing(node: Node, keys: Iterable[Key], strict: bool) -> list[Path]:
    paths = [require_path(key) for key in keys]
    return [path for path in paths if find(node, path, required=strict) is not ABSENT]


def _without(node: N, paths: list[Path], inplace: bool) -> N:
    out = node if inplace else shallow_copy(node)
    with Journal() as journal:
        for path in paths:
            if find(out, path, required=False) is not ABSENT:
                remove(out, path, journal)
    return out


def _regrouped(node: N, moves: Sequence[tuple[Path, Path, Any]], inplace: bool) -> N:
    cls = node._class_for_keys({target[0] for _, target, _ in moves})
    if inplace and not isinstance(node, cls):
        raise EntryKeyError("the new keys are not fields of this class. Leave out inplace=True.")
    out = node._like({}, cls)
    out._base = node._base
    for source, target, entry in moves:
        if find(out, target, required=False) is not ABSENT:
            raise EntryKeyError(
                f"would become {to_key(target)!r}, and so would another entry. "
                "Rename one of them, or use another separator.",
                source,
            )
        put(out, target, entry)
    if not inplace:
        relate(node, (out,))
        return out
    check_unlocked(node)
    replace_entries(node, dict(out._entries))
    return node
