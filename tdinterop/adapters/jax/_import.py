"""A pytree into a container."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from torch import Tensor

from tdinterop import NonTensorData, Spec, TensorDict, UnbatchedTensor, add_key_path
from tdinterop.adapters.jax._arrays import SCALARS, is_key, scalar_tensor, to_tensor
from tdinterop.adapters.jax._nodes import DICT, LEAF, ONLY, is_plain_dict, one_level

Path = tuple[str, ...]
Keys = Iterable[str | tuple[str | int, ...]]

ARRAYS = (jax.Array, np.ndarray, np.generic)
_SCALAR = Spec(source={"jax": "scalar"})
_WEAK = Spec(source={"jax": "scalar", "storage": {"weak": True}})


def from_jax(
    tree: Any, batch_dims: int = 1, *, unbatched: Keys = (), copy: bool = True
) -> TensorDict:
    """A container of a pytree's leaves, which remembers the tree's structure.

    Args:
        tree: Any pytree of arrays, PRNG keys and Python numbers. Keys are the names of fields,
            the keys of dicts as strings, and "0", "1" and so on in lists and tuples.
        batch_dims: How many leading dims of every array are the batch's.
        unbatched: Keys of leaves or subtrees that are for the unbatched batch. Under batch dims,
            Python numbers and 0-d arrays always are.
        copy: If false, share the memory of each array that lies on one device. That has two
            hazards: a write to a tensor changes an array that JAX takes to be immutable, and it
            also reaches JAX calls made earlier, which may still be running.

    Raises:
        RuntimeError: An array does not start with the batch size.
        TypeError: A leaf is a string or another object, or has a dtype that torch lacks.
        KeyError: `unbatched` has a key that the tree lacks.

    Examples:
        >>> import jax.numpy as jnp
        >>> td = from_jax({"x": jnp.arange(3), "wind": jnp.ones(2)}, unbatched=["wind"])
        >>> td[1:]["x"].tolist(), td[1:]["wind"].tolist()
        ([1, 2], [1.0, 1.0])
    """
    reader = Reader(batch_dims, unbatched, copy)
    td = reader.container(tree)
    reader.check_unbatched()
    return td


class Reader:
    """Converts trees. `size` is the batch size that they must have, if that is known."""

    def __init__(
        self, rank: int, unbatched: Keys, copy: bool, size: tuple[int, ...] | None = None
    ) -> None:
        if type(rank) is not int or rank < 0:
            raise ValueError(f"expected a number of batch dims, such as 1, got {rank!r}.")
        self.rank, self.copy, self.given = rank, copy, size if rank else ()
        keys = [unbatched] if isinstance(unbatched, str) else unbatched
        self.unbatched = {tuple(map(str, k)) if isinstance(k, tuple) else (str(k),) for k in keys}
        self.paths: list[Path] = []

    def container(self, tree: Any) -> TensorDict:
        """One tree as a container."""
        self.size = self.given
        self.node_specs: list[tuple[Path, Spec]] = []
        self.leaf_specs: list[tuple[Path, Any, Spec]] = []
        entries = self._node(tree, (), False)
        if entries is None:
            entries = self._node({ONLY: tree}, (), False)
            self.node_specs.append(((), LEAF))
        if self.size is None:
            raise RuntimeError("no array has rows to give the batch size. Pass batch_dims=0.")
        td = TensorDict(entries, self.size)
        for path, value, spec in self.leaf_specs:
            td.set(path, value, spec=spec)
        for path, spec in self.node_specs:
            node = td
            for key in path:
                node = node[key]
            node.set_spec(spec)
        return td

    def check_unbatched(self) -> None:
        """Refuse keys that no tree had."""
        if self.unbatched and (unknown := self.unbatched.difference(self.paths)):
            key, *there = [p[0] if len(p) == 1 else p for p in (min(unknown), *self.paths)]
            raise KeyError(f"unbatched names entry {key!r}. Use one of {there!r:.600}.")

    def tensor(self, array: Any) -> Tensor:
        """The numbers of one array."""
        return to_tensor(array, self.copy)

    def is_unbatched(self, shape: tuple[int, ...], path: Path) -> bool:
        """Whether an array is for the unbatched batch although `unbatched` does not name it."""
        return not shape and self.rank > 0

    def _node(self, node: Any, path: Path, unbatched: bool) -> dict[str, Any] | None:
        spec = DICT
        if not is_plain_dict(node):
            level = one_level(node)
            if level is None:
                return None
            node, _, spec = level
        self.node_specs.append((path, spec))
        entries = {}
        for key, child in node.items():
            here = (*path, key)
            named = unbatched
            if self.unbatched:
                self.paths.append(here)
                named = unbatched or here in self.unbatched
            try:
                if isinstance(child, ARRAYS):
                    entries[key] = self._array(child, here, named)
                else:
                    inner = self._node(child, here, named)
                    entries[key] = self._object(child, here, named) if inner is None else inner
            except Exception as error:
                add_key_path(error, key)
                raise
        return entries

    def _array(self, leaf: Any, path: Path, unbatched: bool) -> Any:
        shape = leaf.shape  # For keys, without the last dim of their data.
        unbatched = unbatched or self.is_unbatched(shape, path)
        if not unbatched and shape[: self.rank] != self.size:
            if self.size is not None or len(shape) < self.rank:
                expected = f"{self.rank} dims" if self.size is None else list(self.size)
                raise RuntimeError(
                    f"expected a shape that starts with the batch's {expected}, got "
                    f"{list(shape)}. Name what has no rows in unbatched=, or change batch_dims."
                )
            self.size = shape[: self.rank]
        keys = not isinstance(leaf.dtype, np.dtype) and is_key(leaf)  # The first is much quicker.
        tensor = self.tensor(jax.random.key_data(leaf) if keys else leaf)
        value = UnbatchedTensor(tensor) if unbatched else tensor
        if keys:
            impl = jax.random.key_impl(leaf)
            if not isinstance(impl, str):
                raise TypeError("has keys of a custom kind. Pass their key_data().")
            self.leaf_specs.append((path, value, Spec("prng_key", impl=impl)))
        elif not shape and getattr(leaf, "weak_type", False):  # A Python number that met jit.
            self.leaf_specs.append((path, value, _WEAK))
        return value

    def _object(self, leaf: Any, path: Path, unbatched: bool) -> Any:
        if leaf is not None and type(leaf) not in SCALARS:
            raise TypeError(
                "expected an array, a number or None, got the "
                f"{type(leaf).__name__} {leaf!r:.60}. Make it a static field, or leave it out."
            )
        if leaf is None or unbatched or self.rank:
            return NonTensorData(leaf)
        # One sample's number: stacked, it is an array whether or not the samples agree.
        tensor = scalar_tensor(leaf)
        self.leaf_specs.append((path, tensor, _SCALAR))
        return tensor
