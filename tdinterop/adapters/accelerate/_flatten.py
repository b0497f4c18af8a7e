"""A batch that is a tuple, list or mapping around containers, as a flat list of containers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tdinterop import NonTensorStack, TensorCollection, TensorDict

_VALUE = "value"


def has_container(tree: Any, *or_else: type) -> bool:
    """Whether a container, or one of the other types, is where Accelerate looks for tensors.

    Unlike `find_containers`, Accelerate does not look inside dataclasses.
    """
    if isinstance(tree, (TensorCollection, *or_else)):
        return True
    if isinstance(tree, Mapping):
        tree = list(tree.values())
    return isinstance(tree, (list, tuple)) and any(has_container(item, *or_else) for item in tree)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Rebuild `tree`. A container is a leaf, and so is a list of objects such as strings."""
    if tree is None:
        return None
    if isinstance(tree, TensorCollection):
        return function(tree)
    cls: Any = type(tree)
    if isinstance(tree, Mapping):
        return cls({key: map_leaves(function, value) for key, value in tree.items()})
    if isinstance(tree, (list, tuple)) and has_container(tree, Tensor, _Slot):
        items = [map_leaves(function, item) for item in tree]
        return cls(*items) if hasattr(tree, "_fields") else cls(items)
    return function(tree)


@dataclass
class _Slot:
    """Where a leaf was, and whether it had to be put in a container."""

    number: int
    boxed: bool


def flatten(tree: Any) -> tuple[list[TensorCollection], Any]:
    """A container for each leaf, and the layout that `unflatten` needs."""
    parts: list[TensorCollection] = []

    def collect(leaf: Any) -> _Slot:
        boxed = not isinstance(leaf, TensorCollection)
        parts.append(_box(leaf) if boxed else leaf)
        return _Slot(len(parts) - 1, boxed)

    return parts, map_leaves(collect, tree)


def unflatten(parts: list[TensorCollection], layout: Any) -> Any:
    """The tree around new parts."""
    return map_leaves(lambda s: parts[s.number][_VALUE] if s.boxed else parts[s.number], layout)


def _box(leaf: Any) -> TensorCollection:
    if isinstance(leaf, Tensor):
        return TensorDict({_VALUE: leaf}, leaf.shape[:1])
    if isinstance(leaf, (list, tuple)):
        return TensorDict({_VALUE: NonTensorStack.from_list(leaf)}, [len(leaf)])
    box = TensorDict({_VALUE: leaf} if hasattr(leaf, "__array__") else {})
    if _VALUE not in box:
        return box.set_non_tensor(_VALUE, leaf)
    return _box(box[_VALUE]) if isinstance(box[_VALUE], (Tensor, list)) else box
