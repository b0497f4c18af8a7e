"""A container into a pytree."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from torch import Tensor

from tdinterop import NonTensorData, NonTensorStack, RaggedTensor, TensorCollection, UnbatchedTensor
from tdinterop.adapters.jax._arrays import SCALARS, Path, check_scalar, entry, is_key, to_array
from tdinterop.adapters.jax._nodes import ONLY, one_level, rebuild

_OWN: Any = object()  # In place of `like`, within which None is a subtree.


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
    """
    if not isinstance(td, TensorCollection):
        raise TypeError(f"expected a container, got {type(td).__name__}. Use TensorDict(...).")
    if isinstance(like, jax.tree_util.PyTreeDef):
        like = like.unflatten([0] * like.num_leaves)
    elif isinstance(like, TensorCollection):
        like = to_jax(like, copy=False)
    is_one = isinstance(sharding, (Sharding, jax.Device))
    tree = Writer(copy, sharding if is_one else None).tree(td, (), _OWN if like is None else like)
    if sharding is None or is_one:
        return tree
    return jax.tree.map_with_path(_place_subtree, sharding, tree, is_leaf=lambda s: s is None)


class Writer:
    """Converts containers."""

    def __init__(self, copy: bool, sharding: Any = None) -> None:
        self.copy, self.sharding = copy, sharding

    def tree(self, td: TensorCollection, path: Path, like: Any = _OWN) -> Any:
        """One container as a tree."""
        _check_valid(td, None, path)
        values = dict(td.items())
        if like is not _OWN:
            models, treedef, _ = one_level(like) or ({ONLY: like}, jax.tree.structure(0), None)
            # A TensorClass has no key for a field that is None.
            values = {key: None for key, model in models.items() if model is None} | values
            _check_keys(values, models, path, "like has", "change like=")
            return treedef.unflatten(
                [self._child(td, (*path, key), values[key], model) for key, model in models.items()]
            )
        spec = TensorCollection.spec(td)
        note = spec and spec.source.get("jax")
        children = {key: self._child(td, (*path, key), v, _OWN) for key, v in values.items()}
        if not note or note["type"] == "dict":
            return children
        name = note["type"].rpartition(":")[2]
        _check_keys(values, note["keys"], path, f"its {name} has", "call set_spec(None) for a dict")
        return rebuild(note, [children[key] for key in note["keys"]], path)

    def array(self, tensor: Tensor, path: Path) -> Any:
        """The numbers of one tensor."""
        return to_array(tensor, path, self.copy)

    def _child(self, td: TensorCollection, path: Path, value: Any, like: Any) -> Any:
        if isinstance(value, NonTensorData):
            value = td[path[-1]]
        if isinstance(value, TensorCollection):
            return self.tree(value, path, like)
        if like is not _OWN and (one_level(like) or (like is None) != (value is None)):
            raise TypeError(
                f"{entry(path)}: like has a {type(like).__name__} there, and the container a "
                f"{type(value).__name__}. Change one of them."
            )
        if value is None:
            return None
        _check_valid(td, path[-1], path)
        if type(value) in SCALARS:
            return check_scalar(value, path)
        whole, spec = isinstance(value, UnbatchedTensor), TensorCollection.spec(td, path[-1])
        tensor = value.data if whole else _numbers(value, td, path)
        array = self.array(tensor, path)
        source = spec.source if spec and not (tensor.ndim or tensor.requires_grad) else {}
        if source.get("jax") == "scalar":
            if not source.get("storage"):
                return tensor.item()
            weak = jnp.asarray(tensor.item())  # Or it would widen the half floats that it meets.
            array = weak if weak.dtype == array.dtype else array
        elif spec and spec.logical == "prng_key":
            array = _wrap_keys(array, spec.impl, path)
        elif like is not _OWN and is_key(like):
            array = _wrap_keys(array, jax.random.key_impl(jnp.zeros((), like.dtype)), path)
        sharding = self.sharding
        if whole and isinstance(sharding, NamedSharding):
            sharding = sharding.update(spec=PartitionSpec())  # type: ignore[no-untyped-call]
        return array if sharding is None else _place(array, sharding, entry(path))


def _numbers(value: Any, td: TensorCollection, path: Path) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, RaggedTensor):
        raise TypeError(f"{entry(path)} is ragged, and JAX's arrays are not. Use its padded().")
    if isinstance(value, NonTensorStack):  # A join makes this of Python numbers that differ.
        rows = np.array(td[path[-1]], dtype=object)
        if rows.size and all(type(row) in SCALARS for row in rows.flat):
            numbers = np.array([check_scalar(row, path) for row in rows.flat])
            return torch.from_numpy(numbers).view(rows.shape)
        value = next((row for row in rows.flat if type(row) not in SCALARS), value)
    raise TypeError(
        f"{entry(path)}: expected numbers, which are all that JAX holds, got the "
        f"{type(value).__name__} {value!r:.60}. Encode it, or exclude() it."
    )


def _wrap_keys(data: jax.Array, impl: Any, path: Path) -> Any:
    try:
        return jax.random.wrap_key_data(data, impl=impl)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{entry(path)} is not the data of {impl} keys: {error}") from error


def _check_valid(td: TensorCollection, key: str | None, path: Path) -> None:
    if TensorCollection.has_nulls(td, key):
        raise ValueError(
            f"{entry(path)} has nulls, for which JAX has no place. Drop those rows, or assign "
            "filled values and keep valid(key) as an entry of its own."
        )


def _check_keys(
    keys: Collection[str], expected: Collection[str], path: Path, owner: str, fix: str
) -> None:
    if odd := set(keys).symmetric_difference(expected):
        raise KeyError(
            f"{entry((*path, min(odd)))}: {owner} the keys {list(expected)}, got {list(keys)}. "
            f"Set or exclude() the entry, or {fix}."
        )


def _place_subtree(path: Any, sharding: Any, subtree: Any) -> Any:
    def place(below: Any, leaf: Any) -> Any:
        keys = tuple(jax.tree_util.keystr((key,), simple=True) for key in (*path, *below))
        return leaf if type(leaf) in SCALARS else _place(leaf, sharding, entry(keys))

    return subtree if sharding is None else jax.tree.map_with_path(place, subtree)


def _place(array: jax.Array, sharding: Any, name: str) -> Any:
    try:
        return jax.device_put(array, sharding)
    except ValueError as error:
        raise ValueError(
            f"{name} of shape {list(array.shape)} does not suit the sharding. Pad the batch, or "
            f"give a pytree of shardings. {error}"
        ) from error
