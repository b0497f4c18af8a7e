"""What release 0.1.0 stored from this adapter opens for good, and joins with fresh data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from release_0_1 import FORMS, Body, State, stored

import tdinterop
from tdinterop.adapters.jax import from_jax, to_jax

jax.tree_util.register_dataclass(Body, data_fields=["mass"], meta_fields=["name"])


def tree(rows=3):
    """Its rows repeat after the third."""
    ids = jnp.arange(rows) % 3
    keys = jax.random.wrap_key_data(jnp.stack([ids, ids + 1], 1).astype("uint32"))
    return {
        "state": State(ids * 0.5, keys, jnp.array([0.0, -9.5])),
        "body": Body(ids.astype("bfloat16"), "ball"),
        "parts": [ids, (ids > 0, None)],
        "by_number": {1: ids, 2: -ids},
    }


def convert():
    return from_jax(tree(), unbatched=[("state", "gravity")])


def to_store():
    return {"jax": convert(), "jax_leaf": from_jax(jnp.arange(3))}


def same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for mine, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (mine.dtype, mine.shape) == (theirs.dtype, theirs.shape)
        assert np.all(mine == theirs)


# This comes first: until a process converts these classes, it has only their stored names.
@pytest.mark.parametrize("form", FORMS)
def test_it_exports(form):
    old = stored("jax", form)
    assert old["state", "position"].tolist() == [0, 0.5, 1]
    same(to_jax(old), tree())
    same(to_jax(old, like=tree()), tree())


@pytest.mark.parametrize("form", FORMS)
def test_it_joins(form):
    old = stored("jax", form)
    for parts in ([old, convert()], [convert(), old]):
        same(to_jax(tdinterop.cat(parts)), tree(6))
    leaves = tdinterop.cat([stored("jax_leaf", form), from_jax(jnp.arange(3, 5))])
    same(to_jax(leaves), jnp.arange(5))
