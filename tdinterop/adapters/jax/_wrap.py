"""A JAX function inside torch's autograd.

The backward pass differentiates the function afresh, for just the outputs that have a gradient.
Zeros for the others could give NaN, as with an unused square root of 0. That pass is itself a JAX
function that goes through `_link`, so it can be differentiated again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from tdinterop import TensorCollection, add_key_path
from tdinterop.adapters.jax._arrays import (
    SCALARS,
    check_scalar,
    is_key,
    is_x64,
    to_array,
    to_tensor,
)
from tdinterop.adapters.jax._export import Writer
from tdinterop.adapters.jax._import import ARRAYS, Keys, Path, Reader

_Flat = Callable[[list[Any]], Any]  # From leaves to a pytree.
_Given = tuple[Path, tuple[int, ...], int | None]  # A key, a shape, and the rank unless unbatched.


def wrap_jax(
    fn: Callable[..., Any], jit: bool = True, *, batch_dims: int | None = None, unbatched: Keys = ()
) -> Callable[..., Any]:
    """A pure JAX function as a torch function, with gradients of any order.

    Containers among the arguments reach `fn` as `to_jax` gives them, and tensors as arrays. In
    the result an array becomes a tensor, a plain tuple stays one, and any other pytree becomes a
    container. Both ways are copies.

    Args:
        fn: The function. It is not mapped over rows: use `jax.vmap` for that.
        jit: Whether to compile it. It is then traced once for each structure, shape and dtype.
        batch_dims: How many batch dims the resulting containers have. By default they have the
            batch size and dim names of the first argument that is a container with batch dims.
        unbatched: Keys in the results that are for the whole batch. So is an array with the key
            and the shape of an argument's entry that has no rows, and a 0-d one.

    Raises:
        TypeError: In a call, as from `to_jax` for the arguments and `from_jax` for the result.
        ValueError: In a call, if an argument has nulls or a value that JAX cannot hold.
        RuntimeError: In a call, if an array of a resulting container lacks the batch size.
        KeyError: In a call, if `unbatched` has a key that the result lacks.

    Examples:
        >>> energy = wrap_jax(lambda state: (state["v"] ** 2).sum())
        >>> v = torch.tensor([1.0, 3.0], requires_grad=True)
        >>> energy(TensorDict(v=v, batch_size=[2])).backward()
        >>> v.grad.tolist()
        [2.0, 6.0]
    """
    inner = jax.jit(fn) if jit else fn
    keys = unbatched if isinstance(unbatched, str) else tuple(unbatched)
    # `inner` keeps its trace, so no backward pass runs the Python of `fn` again.
    pull = jax.jit(lambda flat, leaves: flat(leaves), static_argnums=0) if jit else None

    @functools.wraps(fn, updated=())
    def jax_function(*args: Any, **kwargs: Any) -> Any:
        given = _Arguments()
        named = {key: given.convert(value, key) for key, value in kwargs.items()}
        placed = [given.convert(value, f"argument {i}") for i, value in enumerate(args)]
        leaves, treedef = jax.tree.flatten((placed, named))
        flat = _FlatFunction(inner, treedef)
        result = flat(leaves)
        tensors = _link(_Call(flat, leaves, pull), result, given.sources(leaves))
        batches = [a for a in (*args, *kwargs.values()) if isinstance(a, TensorCollection)]
        batch = next((td for td in batches if td.batch_dims), None)
        reader = _Results(batch_dims, keys, batch, given.entries, tensors)
        result = reader.convert(result)
        reader.check_unbatched()
        return result

    return jax_function


class _Arguments(Writer):
    """Records which arrays need gradients, and which entries have rows."""

    def __init__(self) -> None:
        super().__init__(copy=True)
        self.with_grad: dict[int, tuple[jax.Array, Tensor]] = {}
        self.paths: dict[int, Path] = {}  # By the id of the tensor.
        self.entries: list[_Given] = []

    def convert(self, argument: Any, name: str) -> Any:
        try:
            return jax.tree.map(lambda leaf: self._argument(leaf, name), argument)
        except Exception as error:
            add_key_path(error, name)
            raise

    def array(self, tensor: Tensor) -> jax.Array:
        array = super().array(tensor)
        if tensor.requires_grad and torch.is_grad_enabled():
            self.with_grad[id(array)] = (array, tensor)
        return array

    def sources(self, leaves: list[Any]) -> dict[int, Tensor]:
        """The tensors that need gradients, by their position among the leaves."""
        places = {id(leaf): place for place, leaf in enumerate(leaves)}
        for lost in self.with_grad.keys() - places.keys():
            error = TypeError(
                "would get no gradient, since its class changes its leaves when it is "
                "unflattened. Make tree_unflatten store them as they are."
            )
            add_key_path(error, *self.paths.get(id(self.with_grad[lost][1]), ()))
            raise error
        return {places[key]: tensor for key, (_, tensor) in self.with_grad.items()}

    def _argument(self, leaf: Any, name: str) -> Any:
        if isinstance(leaf, TensorCollection):
            for key in leaf.keys(include_nested=True, leaves_only=True):
                column, tensor = TensorCollection.column(leaf, key), leaf[key]
                if isinstance(tensor, Tensor):
                    path, shape = (key,) if isinstance(key, str) else key, tuple(tensor.shape)
                    is_prng = column.spec is not None and column.spec.logical == "prng_key"
                    rank = leaf.batch_dims if column.follows_rows else None
                    self.entries.append((path, shape[:-1] if is_prng else shape, rank))
                    self.paths[id(tensor)] = (name, *path)
            return self.tree(leaf)
        if type(leaf) in SCALARS:
            return check_scalar(leaf)
        if isinstance(leaf, (np.ndarray, np.generic)):  # JAX would narrow it unchecked.
            leaf = to_tensor(leaf, copy=False)
        self.paths[id(leaf)] = (name,)
        return self.array(leaf) if isinstance(leaf, Tensor) else leaf


class _Results(Reader):
    """Puts the tensors that autograd knows in the place of their arrays."""

    def __init__(
        self,
        rank: int | None,
        unbatched: Keys,
        batch: TensorCollection | None,
        given: list[_Given],
        tensors: dict[int, Tensor],
    ) -> None:
        self.batch = batch if rank is None else None
        size = None if self.batch is None else tuple(self.batch.batch_size)
        super().__init__(len(size or ()) if rank is None else rank, unbatched, True, size)
        self.tensors = tensors
        # Beside a batch, a container with no batch dims holds parameters.
        whole = (None,) if self.batch is None else (None, 0)
        self.unbatched_inputs: dict[tuple[Path, tuple[int, ...]], bool] = {}
        for path, shape, dims in given:
            others = self.unbatched_inputs.get((path, shape), True)
            self.unbatched_inputs[path, shape] = others and dims in whole
        self.used: set[int] = set()

    def convert(self, result: Any) -> Any:
        if type(result) is tuple:
            return tuple(map(self.convert, result))
        if result is None or type(result) in SCALARS:
            return result
        if isinstance(result, ARRAYS) and not is_key(result):
            return self.tensor(result)
        td = self.container(result)
        if self.batch is not None and any(self.batch.names):
            td.names = self.batch.names
        return td

    def tensor(self, array: Any) -> Tensor:
        if id(array) not in self.tensors:
            return super().tensor(array)
        # An array that is returned twice must not become one tensor with two keys.
        tensor, repeated = self.tensors[id(array)], id(array) in self.used
        self.used.add(id(array))
        return tensor.clone() if repeated else tensor

    def is_unbatched(self, shape: tuple[int, ...], path: Path) -> bool:
        """The argument's entry that shares the longest end of the path decides."""
        found = (self.unbatched_inputs.get((path[start:], shape)) for start in range(len(path)))
        return next((f for f in found if f is not None), False) or super().is_unbatched(shape, path)


@dataclass(frozen=True)
class _FlatFunction:
    """The user's function, from leaves. Equal ones share what jit has compiled."""

    fn: Callable[..., Any]
    treedef: Any

    def __call__(self, leaves: list[Any]) -> Any:
        args, kwargs = self.treedef.unflatten(leaves)
        return self.fn(*args, **kwargs)


@dataclass(frozen=True)
class _Gradient:
    """From `fn`'s leaves, then gradients of its `outputs`, to the gradients of its `inputs`."""

    fn: _Flat
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def __call__(self, leaves: list[Any]) -> Any:
        primals, grads = leaves[: -len(self.outputs)], leaves[-len(self.outputs) :]

        def chosen(varied: dict[int, Any]) -> list[Any]:
            results = jax.tree.leaves(self.fn([varied.get(i, x) for i, x in enumerate(primals)]))
            return [results[i] for i in self.outputs]

        _, pullback = jax.vjp(chosen, {i: primals[i] for i in self.inputs})
        # JAX's complex gradients are the conjugates of torch's.
        (pulled,) = pullback([grad.conj() for grad in grads])
        return [pulled[i].conj() for i in self.inputs]


@dataclass(frozen=True)
class _Call:
    """What the backward pass needs. `pull` runs a `_Gradient` compiled."""

    fn: _Flat
    leaves: list[Any]
    pull: Callable[[_Flat, list[Any]], Any] | None


def _link(call: _Call, result: Any, sources: dict[int, Tensor]) -> dict[int, Tensor]:
    """For the id of each float array in `result`, a tensor that autograd traces to `sources`."""
    if not sources:
        return {}
    floats = {
        place: leaf
        for place, leaf in enumerate(jax.tree.leaves(result))
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.inexact)
    }
    tensors = _Link.apply(call, tuple(sources), floats, *sources.values())
    return dict(zip(map(id, floats.values()), tensors, strict=True))


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: _Call, inputs: tuple[int, ...], floats: dict[int, Any], *sources: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.call, ctx.inputs, ctx.outputs, ctx.x64 = call, inputs, tuple(floats), is_x64()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*sources)
        return tuple(to_tensor(array, copy=True) for array in floats.values())

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        grads = {i: grad for i, grad in zip(ctx.outputs, given, strict=True) if grad is not None}
        if not grads:
            return (None,) * (3 + len(ctx.inputs))
        fn, pull = _Gradient(ctx.call.fn, ctx.inputs, tuple(grads)), ctx.call.pull
        sources: dict[int, Tensor] = {}
        if torch.is_grad_enabled():  # create_graph=True
            sources |= zip(ctx.inputs, ctx.saved_tensors, strict=True)
            later = enumerate(grads.values(), len(ctx.call.leaves))
            sources |= {place: grad for place, grad in later if grad.requires_grad}
        with jax.enable_x64(ctx.x64):  # The mode is a thread's own, and may have ended.
            leaves = ctx.call.leaves + [to_array(g, True) for g in grads.values()]
            arrays = fn(leaves) if pull is None else pull(fn, leaves)
            linked = _link(_Call(fn, leaves, pull), arrays, sources)
        tensors = [linked[id(a)] if linked else to_tensor(a, True) for a in arrays]
        return None, None, None, *tensors
