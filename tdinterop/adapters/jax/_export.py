"""A container into a pytree."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.tree_util import KeyPath, keystr
from torch import Tensor

from tdinterop import Column, TensorCollection, add_key_path
from tdinterop.adapters.jax._arrays import SCALARS, check_scalar, is_key, to_array
from tdinterop.adapters.jax._nodes import ONLY, one_level, rebuild

_NO_LIKE: Any = object()  # None cannot mean "not given", since it is a pytree too.
_NULLS = (
    "has nulls, for which JAX has no place. Drop those rows, or assign filled values and keep "
    "valid(key) as an entry of its own."
)


def to_jax(
    td: TensorCollection, *, like: Any = None, sharding: Any = None, copy: bool = True
) -> Any:
    """The pytree that a container came from, or nested dicts if it came from none.

    The arrays are cut off from torch's autograd; `wrap_jax` keeps gradients. In JAX's 32-bit
    mode, 64-bit entries are narrowed if their values fit.

    Args:
        td: A container with no strings, ragged rows or nulls.
        like: A pytree or treedef that gives the structure, classes and static fields. Entries
            pair with it by key. Use it after a load, or for a container made in torch.
        sharding: Where to put the arrays: a `Sharding`, a device, or a pytree prefix of them.
            One `NamedSharding` is for the entries with rows, and replicates the unbatched ones.
        copy: If false, share the memory of each tensor that is contiguous, aligned to 64 bytes
            and not narrowed. That has two hazards: a write to a tensor changes an array that JAX
            takes to be immutable, and it also reaches JAX calls made earlier, which may still be
            running. Call `jax.block_until_ready` on their results before you reuse a tensor.

    Raises:
        TypeError: An entry holds strings, other objects or ragged rows, or a class is unknown.
        ValueError: An entry has nulls or a value that JAX cannot hold, or cannot be sharded so.
        KeyError: The keys are not those of the structure.

    Examples:
        >>> td = TensorDict(x=torch.arange(3), env={"done": torch.zeros(3)}, batch_size=[3])
        >>> tree = to_jax(td[1:])
        >>> tree["x"], tree["env"]["done"].shape
        (Array([1, 2], dtype=int32), (2,))
    """
    if not isinstance(td, TensorCollection):
        raise TypeError(f"expected a container, got {type(td).__name__}. Use TensorDict(...).")
    if isinstance(like, jax.tree_util.PyTreeDef):
        like = like.unflatten([0] * like.num_leaves)
    elif isinstance(like, TensorCollection):
        like = to_jax(like, copy=False)
    is_one = isinstance(sharding, (Sharding, jax.Device))
    tree = Writer(copy, sharding if is_one else None).tree(td, _NO_LIKE if like is None else like)
    if sharding is None or is_one:
        return tree
    return jax.tree.map_with_path(_place_subtree, sharding, tree, is_leaf=lambda s: s is None)


class Writer:
    """Converts containers."""

    def __init__(self, copy: bool, sharding: Any = None) -> None:
        self.copy, self.sharding = copy, sharding

    def tree(self, td: TensorCollection, like: Any = _NO_LIKE) -> Any:
        """One container as a tree."""
        if TensorCollection.has_nulls(td, ()):
            raise ValueError(f"the container {_NULLS}")
        keys = td.keys()
        if like is not _NO_LIKE:
            models, treedef, _ = one_level(like) or ({ONLY: like}, jax.tree.structure(0), None)
            # A TensorClass has no key for a field that is None.
            absent = [key for key, model in models.items() if model is None and key not in keys]
            _check_keys([*absent, *keys], models, "like has", "change like=")
            return treedef.unflatten(
                [None if k in absent else self._child(td, k, model) for k, model in models.items()]
            )
        spec = TensorCollection.spec(td)
        info = spec and spec.source.get("jax")
        children = {key: self._child(td, key, _NO_LIKE) for key in keys}
        if not info or info["type"] == "dict":
            return children
        name = info["type"].rpartition(":")[2]
        _check_keys(keys, info["keys"], f"its {name} has", "call set_spec(None) for a dict")
        return rebuild(info, [children[key] for key in info["keys"]])

    def array(self, tensor: Tensor) -> jax.Array:
        """The numbers of one tensor."""
        return to_array(tensor, self.copy)

    def _child(self, td: TensorCollection, key: str, like: Any) -> Any:
        try:
            value = td[key]
            if isinstance(value, TensorCollection):
                return self.tree(value, like)
            return self._leaf(value, TensorCollection.column(td, key), like)
        except Exception as error:
            add_key_path(error, key)
            raise

    def _leaf(self, value: Any, column: Column, like: Any) -> Any:
        if like is not _NO_LIKE and (one_level(like) or (like is None) != (value is None)):
            raise TypeError(
                f"like has a {type(like).__name__} there, and the container a "
                f"{type(value).__name__}. Change one of them."
            )
        if value is None:
            return None
        if column.has_nulls:
            raise ValueError(_NULLS)
        if type(value) in SCALARS:
            return check_scalar(value)
        tensor, spec = value if isinstance(value, Tensor) else _to_numbers(column), column.spec
        array = self.array(tensor)
        source = spec.source if spec and not (tensor.ndim or tensor.requires_grad) else {}
        if source.get("jax") == "scalar":
            if not source.get("storage"):
                return tensor.item()
            weak = jnp.asarray(tensor.item())  # Or it would widen the half floats that it meets.
            array = weak if weak.dtype == array.dtype else array
        elif spec and spec.logical == "prng_key":
            array = _wrap_keys(array, spec.impl)
        elif like is not _NO_LIKE and is_key(like):
            array = _wrap_keys(array, jax.random.key_impl(jnp.zeros((), like.dtype)))
        sharding = self.sharding
        if isinstance(sharding, NamedSharding) and not column.follows_rows:
            sharding = sharding.update(spec=PartitionSpec())  # type: ignore[no-untyped-call]
        return array if sharding is None else _place(array, sharding)


def _to_numbers(column: Column) -> Tensor:
    """A join makes a column of objects from Python numbers that differ. Nothing else will do."""
    if column.is_ragged:
        raise TypeError("is ragged, and JAX's arrays are not. Use its padded().")
    objects = column.objects or []
    others = [item for item in objects if type(item) not in SCALARS]
    if objects and not others:
        return torch.from_numpy(np.array(list(map(check_scalar, objects)))).view(column.shape)  # type: ignore[arg-type]
    value = others[0] if others else column.data
    raise TypeError(
        f"expected numbers, which are all that JAX holds, got the {type(value).__name__} "
        f"{value!r:.60}. Encode it, or exclude() it."
    )


def _wrap_keys(data: jax.Array, impl: Any) -> Any:
    try:
        return jax.random.wrap_key_data(data, impl=impl)
    except (TypeError, ValueError) as error:
        raise TypeError(f"is not the data of {impl} keys: {error}") from error


def _check_keys(keys: Collection[str], expected: Collection[str], owner: str, fix: str) -> None:
    if odd := set(keys).symmetric_difference(expected):
        error = KeyError(
            f"{owner} the keys {list(expected)}, got {list(keys)}. Set or exclude() "
            f"{min(odd)!r}, or {fix}."
        )
        add_key_path(error, min(odd))
        raise error


def _place_subtree(path: KeyPath[Any], sharding: Any, subtree: Any) -> Any:
    def device_put(below: KeyPath[Any], leaf: Any) -> Any:
        try:
            return leaf if type(leaf) in SCALARS else _place(leaf, sharding)
        except ValueError as error:
            add_key_path(error, *(keystr((key,), simple=True) for key in (*path, *below)))
            raise

    return subtree if sharding is None else jax.tree.map_with_path(device_put, subtree)


def _place(array: jax.Array, sharding: Any) -> Any:
    try:
        return jax.device_put(array, sharding)
    except ValueError as error:
        raise ValueError(
            f"the shape {list(array.shape)} does not suit the sharding. Pad the batch, or give a "
            f"pytree of shardings. {error}"
        ) from error
