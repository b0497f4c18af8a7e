"""A simulator's state into a container and back, at 1 KiB and at 16 MiB an array."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from harness import Case

from tdinterop.adapters.jax import from_jax, to_jax

SIZES = {"1 KiB": 4, "16 MiB": 65_536}


class Body(NamedTuple):
    position: jax.Array
    velocity: jax.Array
    force: jax.Array


def trees(rows):
    a = [jax.random.normal(key, (rows, 64)) for key in jax.random.split(jax.random.key(0), 8)]
    yield "dicts", {"arm": Body(*a[:3])._asdict(), **dict(zip("abcde", a[3:], strict=True))}
    yield "classes", {"arm": Body(*a[:3]), "leg": Body(*a[3:6]), "sensors": a[6:]}


def same_memory(td, tensors):
    pointers = sorted(t.data_ptr() for t in td.values(include_nested=True, leaves_only=True))
    assert pointers == sorted(t.data_ptr() for t in jax.tree.leaves(tensors))


def same_trees(ours, theirs):
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


def cases(name, tree):
    td = from_jax(tree)
    tensors = jax.tree.map(lambda array: torch.from_dlpack(array).clone(), tree)
    yield Case(
        f"from_jax, shared, {name}",
        lambda: from_jax(tree, copy=False),
        {"tree.map": lambda: jax.tree.map(torch.from_dlpack, tree)},
        {"tree.map": 1.5},
        same_memory,
    )
    yield Case(
        f"to_jax, shared, {name}",
        lambda: to_jax(td, copy=False),
        {"tree.map": lambda: jax.tree.map(jnp.from_dlpack, tensors)},
        {"tree.map": 1.5},
        same_trees,
    )


def conversions():
    for size, rows in SIZES.items():
        for kind, tree in trees(rows):
            yield from cases(f"{kind}, {size}", tree)


GROUPS = {"jax": conversions}
