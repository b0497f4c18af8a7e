"""What a container stores, and how nodes know each other."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Size, Tensor

from tdinterop._entries.base import Entry, Nested
from tdinterop._entries.dense import kind
from tdinterop._errors import EntryKeyError, LockedError, missing_key
from tdinterop._keys import Path
from tdinterop._plans.dims import Names

ABSENT: Any = object()
USUAL_RANKS = 5
_new = object.__new__


class Node(Nested):
    """Entries under a batch size.

    Frameworks rebuild a mapping as `type(batch)(entries)`, so the type has to remember how many
    batch dims there were. Each container class therefore has a subclass for each rank, with the
    same name, and every instance belongs to one of those.

    Links to other nodes are weak, so a container is freed as soon as it is dropped.
    """

    __slots__ = (
        "__weakref__",
        "_base",
        "_batch_size",
        "_device",
        "_entries",
        "_exits",
        "_holders",
        "_locked",
        "_names",
        "_notes",
        "_undo",
    )

    _root: ClassVar[type[Any]]  # The class that the user knows.
    _ranks: ClassVar[list[type[Any]]]  # Its class for each rank.
    _rank: ClassVar[int]
    _fields_by_name: ClassVar[Any] = None  # The only keys that it may have, if there are such.
    _plain: ClassVar[type[Node]]  # What a nested mapping becomes: TensorDict.

    _entries: dict[str, Any]
    _batch_size: Size
    _names: Names
    _device: torch.device | None
    _notes: Any  # The container's own spec and mask, as an entry that holds nothing; or None.
    _locked: bool
    _holders: tuple[weakref.ref[Node], ...]  # Nodes that were given this one; see `parents`.
    _base: weakref.ref[Any] | None  # What this one is a view of; see `check_not_view`.
    # Unset in most nodes: what undoes the last call that `with` can follow, and the open blocks'.
    _undo: Callable[[Any], object] | None
    _exits: tuple[Callable[[Any], object], ...]

    @classmethod
    def _class_for(cls, rank: int) -> type[Self]:
        ranks = cls._ranks
        while len(ranks) <= rank:
            root: Any = cls._root
            namespace = {"__slots__": (), "_rank": len(ranks), "__doc__": root.__doc__}
            namespace |= {"__module__": root.__module__, "__qualname__": root.__qualname__}
            ranks.append(type(root)(root.__name__, (root,), namespace))
        return ranks[rank]

    @classmethod
    def _make(
        cls,
        entries: dict[str, Any],
        batch: Size,
        names: Names,
        device: torch.device | None,
        notes: Any = None,
    ) -> Self:
        """A node around entries that are right by construction."""
        rank = len(batch)
        node: Self = _new(cls._ranks[rank] if rank < USUAL_RANKS else cls._class_for(rank))
        node._entries = entries
        node._batch_size = batch
        node._names = names
        node._device = device
        node._notes = notes
        node._locked = False
        node._holders = ()
        node._base = None
        return node

    @classmethod
    def _prepare_value(cls, key: str, value: Any, batch: Size) -> Any:
        """A class's say on a value before it is converted; `ABSENT` removes the key."""
        return value

    @classmethod
    def _class_for_keys(cls, keys: Any) -> type[Any]:
        """This class if it can have these keys, else TensorDict."""
        return cls


N = TypeVar("N", bound=Node)


def set_batch_size(node: Node, batch: Size) -> None:
    """Change the size, and the class with it. The caller has checked the entries."""
    node._batch_size = batch
    if type(node)._rank != len(batch):
        node.__class__ = node._class_for(len(batch))


def attach(node: Node, key: str, entry: Any) -> None:
    """Insert an entry that has been checked."""
    node._entries[key] = entry
    if type(entry) is not Tensor and isinstance(entry, Node):
        others = [weakref.ref(parent) for parent in parents(entry) if parent is not node]
        entry._holders = (*others, weakref.ref(node))


def parents(node: Node) -> list[Node]:
    """The nodes that hold this one now."""
    holders = [holder() for holder in node._holders]
    return [
        holder
        for holder in holders
        if holder is not None and any(entry is node for entry in holder._entries.values())
    ]


def depth_of(node: Node) -> int:
    """How many containers lie above this one, on the longest way up."""
    return (
        max([depth_of(parent) + 1 for parent in parents(node)], default=0) if node._holders else 0
    )


def is_locked(node: Node) -> bool:
    """Whether this node, or one that holds it, was locked."""
    if node._locked:
        return True
    for reference in node._holders:
        holder = reference()
        if holder is not None and is_locked(holder) and any(p is holder for p in parents(node)):
            return True
    return False


def check_unlocked(node: Node, path: Path = ()) -> None:
    """Refuse a change of structure in a locked node."""
    if is_locked(node):
        raise LockedError(
            "the container is locked. Call unlock_() on the outermost container first, or write "
            "values in place with set_() or update_().",
            path,
        )


def check_not_view(node: Node, action: str) -> None:
    """Refuse an in-place write that could not reach the container that `node` is a view of."""
    if node._base is not None and node._base() is not None:
        raise LockedError(
            f"{action} through a view would not reach the container, file or shared memory "
            "behind it. Write to that container, or use set() to change the view alone."
        )


def find(node: Node, path: Path, *, required: bool = True) -> Any:
    """The stored entry at `path`; `ABSENT` if there is none and it is not required."""
    entry: Any = node
    for depth, key in enumerate(path):
        if not isinstance(entry, Node):
            if required:
                raise not_nested(path, depth)
            return ABSENT
        node, entry = entry, entry._entries.get(key, ABSENT)
        if entry is ABSENT:
            if required:
                raise missing_key(path[: depth + 1], node._entries)
            break
    return entry


def not_nested(path: Path, depth: int) -> EntryKeyError:
    """The error for a path that goes on past a leaf."""
    return EntryKeyError(
        f"{path[depth - 1]!r} is not a nested container, so it has no keys. "
        "Use another key, or delete that entry first.",
        path,
    )


def item(entry: Any) -> Any:
    """A stored entry as `td[key]` gives it."""
    return entry if isinstance(entry, (Tensor, Node)) else entry._item()


def view(entry: Any) -> Any:
    """A stored entry as `get`, `items` and `values` give it."""
    return entry if isinstance(entry, (Tensor, Node)) else entry._view()


def walk(node: Node, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every stored entry with its path; a nested node comes after its own entries."""
    for key, entry in node._entries.items():
        if isinstance(entry, Node):
            yield from walk(entry, (*path, key))
        yield (*path, key), entry


def leaves(node: Node) -> list[tuple[Path, Any]]:
    """Every stored entry that is not a nested node, with its path."""
    found: list[tuple[Path, Any]] = []
    for key, entry in node._entries.items():
        if type(entry) is Tensor or not isinstance(entry, Node):
            found.append(((key,), entry))
        else:
            found += [((key, *path), leaf) for path, leaf in leaves(entry)]
    return found


def tensors(node: Node) -> list[Tensor]:
    """Every stored tensor that holds the user's data, or that says where the nulls are."""
    found: list[Tensor] = [] if node._notes is None else node._notes._masks()
    for entry in node._entries.values():
        if type(entry) is Tensor:
            found.append(entry)
        else:
            found += tensors(entry) if isinstance(entry, Node) else _own_tensors(kind(entry))
    return found


def _own_tensors(entry: Entry) -> list[Tensor]:
    return entry._tensors() + entry._masks()


def shallow_copy(node: N, keep: Any = None) -> N:
    """New nodes around the same entries, or around those that `keep` accepts."""
    entries = node._entries
    if keep is None:
        return around(node, dict(entries))
    return around(node, {k: e for k, e in entries.items() if isinstance(e, Node) or keep(e)}, keep)


def around(node: N, entries: dict[str, Any], keep: Any = None) -> N:
    """A node like this that keeps `entries`, some of its own, with shallow copies of the nested."""
    out = node._make(entries, node._batch_size, node._names, node._device, node._notes)
    out._base = node._base
    for key, entry in entries.items():
        if type(entry) is not Tensor and isinstance(entry, Node):
            entries[key] = child = shallow_copy(entry, keep)
            child._holders = (weakref.ref(out),)
    return out


def is_plain(entries: Iterable[Any]) -> bool:
    """Whether these are all plain tensors, which the walks can take in one step."""
    return set(map(type, entries)) == {Tensor}
