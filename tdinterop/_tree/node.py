"""What a container stores, and how nodes know each other."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

import torch
from torch import Size, Tensor

from tdinterop._disguises.ranks import USUAL_RANKS, Ranked
from tdinterop._disguises.tensordict import holds_foreign
from tdinterop._entries.base import ABSENT as ABSENT
from tdinterop._entries.base import Leaf, Nested
from tdinterop._entries.flattening import tensors_of, values_of
from tdinterop._entries.spec import Spec
from tdinterop._errors import EntryKeyError, LockedError, missing_key
from tdinterop._keys import Path
from tdinterop._plans.devices import CPU
from tdinterop._plans.dims import Names
from tdinterop._tree.family import Family, relate

_new = object.__new__


class Node(Nested, Ranked):
    """Entries under a batch size.

    Links to other nodes are weak, so a container is freed as soon as it is dropped.
    """

    __slots__ = (
        "__weakref__",
        "_base",
        "_batch_size",
        "_device",
        "_entries",
        "_exits",
        "_family",
        "_holders",
        "_last_write",
        "_locked",
        "_names",
        "_spec",
        "_undo",
        "_valid",
    )

    _fields_by_name: ClassVar[Any] = None  # The only keys that it may have, if there are such.
    _plain: ClassVar[type[Node]]  # What a nested mapping becomes: TensorDict.

    _entries: dict[str, Stored]
    _batch_size: Size
    _names: Names
    _device: torch.device | None
    _spec: Spec | None
    _valid: Tensor | None  # False on the container's own null rows.
    _locked: bool
    # The nodes that were given this one, each with the key. `parents` says which still have it.
    _holders: list[tuple[weakref.ref[Node], str]] | None
    _base: weakref.ref[Any] | None  # What this one is a view of; see `check_not_view`.
    _family: Family | None
    _last_write: Any  # Unset until one; see `repeats`.
    # Unset in most nodes: what undoes the last call that `with` can follow, and the open blocks'.
    _undo: Callable[[Any], object] | None
    _exits: tuple[Callable[[Any], object], ...]

    @classmethod
    def _make(
        cls,
        entries: dict[str, Any],
        batch: Size,
        names: Names,
        device: torch.device | None,
        spec: Spec | None = None,
        valid: Tensor | None = None,
    ) -> Self:
        """A node around entries that are right by construction."""
        rank = len(batch)
        node: Self = _new(cls._ranks[rank] if rank < USUAL_RANKS else cls._class_for(rank))
        node._entries = entries
        node._batch_size = batch
        node._names = names
        node._device = device
        node._spec = spec
        node._valid = valid
        node._locked = False
        node._holders = None
        node._base = None
        node._family = None
        return node

    def _like(self, entries: dict[str, Any], cls: type[Node] | None = None) -> Self:
        """A node around other entries for the same rows, of this class or another."""
        make: Any = (cls or type(self))._make
        node: Self = make(
            entries, self._batch_size, self._names, self._device, self._spec, self._valid
        )
        return node

    @staticmethod
    def _convert_foreign(value: object) -> Any:
        """Our form of one of tensordict's objects. The layer that knows the adapters gives it."""
        return value

    @classmethod
    def _prepare_value(cls, key: str, value: Any, batch: Size) -> Any:
        """A class's say on a value before it is converted; `ABSENT` removes the key."""
        return value

    @classmethod
    def _class_for_keys(cls, keys: Any) -> type[Any]:
        """This class if it can have these keys, else TensorDict."""
        return cls


Stored: TypeAlias = Leaf | Node  # What lies under a key.
N = TypeVar("N", bound=Node)


def set_batch_size(node: Node, batch: Size) -> None:
    """Change the size, and the class with it. The caller has checked the entries."""
    node._batch_size = batch
    if type(node)._rank != len(batch):
        node.__class__ = node._class_for(len(batch))


def adopt(value: Any) -> Any:
    """Our form of a container or an entry of tensordict's, or of a list of them; else `value`."""
    return Node._plain._convert_foreign(value) if holds_foreign(value) else value


def attach(node: Node, key: str, entry: Stored) -> None:
    """Insert an entry that has been checked."""
    node._entries[key] = entry
    if type(entry) is not Tensor and isinstance(entry, Node):
        _link(node, key, entry)


def _link(node: Node, key: str, child: Node) -> None:
    links = child._holders = child._holders or []
    links.append((weakref.ref(node), key))
    # Links that have lapsed are dropped each time the list has doubled, so the cost is linear.
    if len(links) > 1 and not len(links) & (len(links) - 1) and not torch.compiler.is_compiling():
        live = {
            (id(link[0]()), link[1]): link for link in links if _holder(link, child) is not None
        }
        if 2 * len(live) <= len(links):
            child._holders = list(live.values())


def _holder(link: tuple[weakref.ref[Node], str], child: Node) -> Node | None:
    holder = link[0]()
    return holder if holder is not None and holder._entries.get(link[1]) is child else None


def replace_entries(node: Node, entries: dict[str, Stored]) -> None:
    """Make checked entries the only ones. The dict stays the same, since `keys()` views it."""
    node._entries.clear()
    node._entries.update(entries)
    for key, entry in entries.items():
        if type(entry) is not Tensor and isinstance(entry, Node):
            _link(node, key, entry)


def parents(node: Node) -> list[Node]:
    """The nodes that hold this one now."""
    found = [h for link in node._holders or () if (h := _holder(link, node)) is not None]
    return found if len(found) < 2 else list({id(holder): holder for holder in found}.values())


def depth_of(node: Node) -> int:
    """How many containers lie above this one, on the longest way up."""
    return (
        max([depth_of(parent) + 1 for parent in parents(node)], default=0) if node._holders else 0
    )


def is_locked(node: Node) -> bool:
    """Whether this node, or one that holds it, was locked."""
    if node._locked:
        return True
    for link in node._holders or ():
        holder = link[0]()
        if holder is not None and is_locked(holder) and _holder(link, node) is not None:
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


SHARED = weakref.ref(Node)  # The base of what a file or a process sees: it never goes away.


def check_not_view(node: Node, action: str) -> None:
    """Refuse an in-place write that could not reach the container that `node` is a view of."""
    if node._base is SHARED:
        raise LockedError(
            f"{action} would not reach the file, shared memory or module behind this container. "
            "Give it that key, or a mask with valid=, before it is shared; or use clone()."
        )
    if node._base is not None and node._base() is not None:
        raise LockedError(
            f"{action} through a view would not reach the container behind it. Write to that "
            "container, or use set() to change the view alone."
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


def item(entry: Stored) -> Any:
    """A stored entry as `td[key]` gives it."""
    return entry if isinstance(entry, (Tensor, Node)) else entry._item()


def view(entry: Stored) -> Any:
    """A stored entry as `get`, `items` and `values` give it."""
    return entry if isinstance(entry, (Tensor, Node)) else entry._view()


def walk(node: Node, path: Path = ()) -> Iterator[tuple[Path, Stored]]:
    """Every stored entry with its path; a nested node comes after its own entries."""
    for key, entry in node._entries.items():
        if isinstance(entry, Node):
            yield from walk(entry, (*path, key))
        yield (*path, key), entry


def leaves(node: Node) -> list[tuple[Path, Leaf]]:
    """Every stored entry that is not a nested node, with its path."""
    found: list[tuple[Path, Leaf]] = []
    for key, entry in node._entries.items():
        if not isinstance(entry, Node):
            found.append(((key,), entry))
        else:
            found += [((key, *path), leaf) for path, leaf in leaves(entry)]
    return found


def tensors(node: Node) -> list[Tensor]:
    """Every stored tensor that holds the user's data, or that says where the nulls are."""
    found: list[Tensor] = [] if node._valid is None else [node._valid]
    for entry in node._entries.values():
        if type(entry) is Tensor:
            found.append(entry)
        else:
            found += tensors(entry) if isinstance(entry, Node) else tensors_of(entry)
    return found


def home_of(node: Node) -> torch.device:
    """The device of a container's numbers, where its masks belong too; the CPU if they differ."""
    if node._device is not None:
        return node._device
    home = None
    for _, entry in walk(node):
        values = None if isinstance(entry, Node) else values_of(entry)
        if values is not None:
            if values.is_cpu or (home is not None and values.device != home):
                return CPU
            home = values.device
    return home or CPU


def shallow_copy(node: N, keep: Callable[[Leaf], bool] | None = None) -> N:
    """New nodes around the same entries, or around those that `keep` accepts."""
    entries = node._entries
    if keep is None:
        return around(node, dict(entries))
    return around(node, {k: e for k, e in entries.items() if isinstance(e, Node) or keep(e)}, keep)


def around(node: N, entries: dict[str, Stored], keep: Callable[[Leaf], bool] | None = None) -> N:
    """A node like this that keeps `entries`, some of its own, with shallow copies of the nested."""
    out = node._make(entries, node._batch_size, node._names, node._device, node._spec, node._valid)
    out._base = node._base
    relate(node, (out,))
    for key, entry in entries.items():
        if type(entry) is not Tensor and isinstance(entry, Node):
            entries[key] = child = shallow_copy(entry, keep)
            child._holders = [(weakref.ref(out), key)]
    return out


def is_plain(entries: Iterable[object]) -> bool:
    """Whether these are all plain tensors, which the walks can take in one step."""
    return set(map(type, entries)) == {Tensor}
