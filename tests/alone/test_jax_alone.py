"""The JAX adapter with nothing but its extra."""

import importlib.util

import jax
import jax.numpy as jnp
import torch

from tdinterop.adapters.jax import from_jax, to_jax, wrap_jax


def test_a_tree_comes_back_without_flax():
    assert importlib.util.find_spec("flax") is None
    tree = {"x": [jnp.arange(2.0), None], "key": jax.random.split(jax.random.key(0))}
    back = to_jax(from_jax(tree)[[1, 0]])
    assert jax.tree.structure(back) == jax.tree.structure(tree)
    assert back["x"][0].tolist() == [1, 0]
    assert (back["key"] == tree["key"][::-1]).all()


def test_gradients_need_nothing_more():
    x = torch.ones(2, requires_grad=True)
    wrap_jax(lambda x: jnp.sum(3 * x))(x).backward()
    assert x.grad.tolist() == [3, 3]
