"""Finding the containers in what a framework calls a batch."""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from tdinterop._collection import TensorCollection
from tdinterop._entries.base import Entry


def find_containers(tree: object) -> list[TensorCollection]:
    """The outermost containers in any nesting of mappings, lists, tuples and dataclasses.

    Args:
        tree: A batch, a model's output or its arguments. It may be a container itself.

    Examples:
        >>> td = TensorDict(x=torch.ones(2), batch_size=[2])
        >>> [len(found) for found in find_containers({"views": (td, td[:1]), "step": 3})]
        [2, 1]
    """
    if isinstance(tree, TensorCollection):
        return [tree]
    return [found for part in _parts(tree).values() for found in find_containers(part)]


def map_containers(fn: Callable[[Any], Any], tree: Any) -> Any:
    """A tree with `fn(container)` in place of each container that `find_containers` finds.

    Args:
        fn: Takes a container, and returns what is to stand in its place.
        tree: It is left as it is. Only the parts of it that change are copied.

    Examples:
        >>> td = TensorDict(x=torch.ones(2), batch_size=[2])
        >>> map_containers(len, {"views": (td, td[:1]), "step": 3})
        {'views': (2, 1), 'step': 3}
    """
    if isinstance(tree, TensorCollection):
        return fn(tree)
    old = _parts(tree)
    new = {name: map_containers(fn, part) for name, part in old.items()}
    if all(map(operator.is_, old.values(), new.values())):
        return tree
    cls: Any = type(tree)
    if isinstance(tree, (list, tuple)):
        return cls(*new.values()) if hasattr(tree, "_fields") else cls(new.values())
    if isinstance(tree, Mapping) and not isinstance(tree, MutableMapping):
        return cls(new)
    out = copy.copy(tree)
    for name, part in new.items():
        if isinstance(out, MutableMapping):
            out[name] = part
        else:
            object.__setattr__(out, name, part)  # A frozen dataclass refuses setattr.
    return out


def _parts(tree: object) -> Mapping[Any, Any]:
    if isinstance(tree, Mapping):
        return dict(tree.items())
    if isinstance(tree, (list, tuple)):
        return dict(enumerate(tree))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, (type, Entry)):
        return {field.name: getattr(tree, field.name, None) for field in dataclasses.fields(tree)}
    return {}
