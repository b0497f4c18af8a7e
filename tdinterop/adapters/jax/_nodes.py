"""One level of a pytree as a container's spec, and back.

A spec must save without pickle, so it holds no class, only the class's name, the keys and an id.
The id finds the treedef in a process that has converted such a node. Any other process can still
rebuild a node whose class it has imported, if the static data are plain values.
"""

from __future__ import annotations

import hashlib
import pickle
import sys
import uuid
from collections.abc import Mapping
from typing import Any

import jax
from jax import tree_util

from tdinterop import Spec

# A tree that is one leaf, such as a bare array, goes under this key.
ONLY = "value"
LEAF = Spec(source={"jax": {"type": "leaf", "keys": (ONLY,)}})
# A dict may gain and lose keys. It has a spec all the same, or a join would make it a class.
DICT = Spec(dtype="dict", source={"jax": {"type": "dict"}})

_SPECS: dict[Any, Spec] = {}
_TREEDEFS: dict[str, Any] = {}


def is_plain_dict(node: object) -> bool:
    """Whether a node is what any container exports as."""
    return type(node) is dict and all(type(key) is str for key in node)


def one_level(node: Any) -> tuple[dict[str, Any], Any, Spec] | None:
    """A node's children by key, their treedef and its spec. None for a leaf, and for None."""
    treedef: Any
    children, treedef = tree_util.tree_flatten(node, is_leaf=lambda child: child is not node)
    if node is None or (data := treedef.node_data()) is None:
        return None
    known = treedef, _types(data[1])
    spec = _SPECS.get(known)
    if spec is None:
        spec = _SPECS[known] = _describe(treedef, _keys(node))
    return dict(zip(spec.source["jax"]["keys"], children, strict=True)), treedef, spec


def _types(static: Any) -> Any:
    """To a treedef, 1, 1.0 and True are the same field or key."""
    return tuple(map(_types, static)) if type(static) in (tuple, list) else type(static)


def _describe(treedef: Any, keys: tuple[str, ...]) -> Spec:
    """Equal nodes get equal specs, in any process."""
    cls, static = treedef.node_data()
    info = {"type": f"{cls.__module__}:{cls.__qualname__}", "keys": keys}
    if _is_plain(static):
        info["static"] = static
    digest = repr(info).encode() + (b"" if "static" in info else _fingerprint(static))
    name = hashlib.sha256(digest).hexdigest()[:16]
    if _TREEDEFS.setdefault(name, treedef) != treedef:  # Another class of the same name.
        name = uuid.uuid4().hex
        _TREEDEFS[name] = treedef
    shown = f" with {static!r:.100}" if info.get("static") else ""
    return Spec(dtype=f"{cls.__name__}{shown} ({name})", source={"jax": {**info, "id": name}})


def rebuild(info: Mapping[str, Any], children: list[Any]) -> Any:
    """The node that a spec describes, around `children`."""
    if info["type"] == "leaf":
        return children[0]
    if info["id"] in _TREEDEFS:
        return _TREEDEFS[info["id"]].unflatten(children)
    module, _, name = info["type"].partition(":")
    cls: Any = sys.modules.get(module)  # Never imported: the name may come from a file.
    for part in name.split("."):
        cls = getattr(cls, "__dict__", {}).get(part)
    problem = None
    if isinstance(cls, type) and "static" in info:
        leaves = [jax.tree.structure(0)] * len(children)
        try:
            node = tree_util.PyTreeDef.from_node_data_and_children(
                tree_util.default_registry, (cls, info["static"]), leaves
            ).unflatten(children)
            if _keys(node) == tuple(info["keys"]):
                return node
        except (TypeError, ValueError, RuntimeError) as error:  # The class has changed since.
            problem = error
    raise TypeError(
        f"was a {module}.{name} of {list(info['keys'])}, which this process cannot "
        "rebuild by name. Pass like=, a pytree of that structure."
    ) from problem


def _keys(node: Any) -> tuple[str, ...]:
    pairs, _ = tree_util.tree_flatten_with_path(node, is_leaf=lambda child: child is not node)
    keys = tuple(tree_util.keystr(path, simple=True) for path, _ in pairs)
    return keys if len(set(keys)) == len(keys) else tuple(map(str, range(len(keys))))


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_plain, value))
    return value is None or type(value) in (str, bytes, bool, int, float)


def _fingerprint(static: object) -> bytes:
    try:
        return pickle.dumps(static, 5)  # Only ever hashed.
    except (pickle.PicklingError, TypeError, AttributeError):
        return uuid.uuid4().bytes
