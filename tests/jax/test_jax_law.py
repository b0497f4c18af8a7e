"""to_jax(op(from_jax(tree))) is JAX's own op on the tree, in structure, dtypes and bits."""

import collections
import dataclasses
import pickle
import subprocess
import sys

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import tdinterop
from tdinterop.adapters.jax import from_jax, to_jax

Pair = collections.namedtuple("Pair", ["right", "left"])
DTYPES = ["bool", "int8", "uint16", "int32", "uint32", "float16", "bfloat16", "float32"]
DTYPES += ["float8_e4m3fn", "complex64", "threefry2x32", "rbg"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Record:
    keys: object
    mean: object
    title: str = dataclasses.field(default="a", metadata={"static": True})


@flax.struct.dataclass
class Struct:
    inner: object
    act: object = flax.struct.field(pytree_node=False, default=np.tanh)


@jax.tree_util.register_pytree_node_class
class Nameless:
    def __init__(self, parts):
        self.parts = parts

    def tree_flatten(self):
        return self.parts, None

    @classmethod
    def tree_unflatten(cls, static, parts):
        return cls(list(parts))


def array(kind, shape, seed):
    rng = np.random.default_rng(seed)
    if kind in ("threefry2x32", "rbg"):
        data = rng.integers(2**32, size=(*shape, 4 if kind == "rbg" else 2), dtype="uint32")
        return jax.random.wrap_key_data(jax.device_put(data), impl=kind)
    values = rng.integers(2, size=shape) if kind == "bool" else rng.random(shape) * 100
    return jax.device_put((values * (1 + 2j if kind == "complex64" else 1)).astype(jnp.dtype(kind)))


def nodes(children):
    some = st.lists(children, max_size=3)
    return st.one_of(
        some,
        some.map(tuple),
        some.map(Nameless),
        st.dictionaries(st.sampled_from(["b", "a", "a.b", "0", ""]), children, max_size=3),
        st.dictionaries(st.integers(-1, 11), children, max_size=3),
        some.map(lambda c: collections.OrderedDict(zip([1, "1", "a"], c, strict=False))),
        st.builds(Pair, children, children),
        st.builds(Record, children, children, st.sampled_from("ab")),
        st.builds(Struct, children),
    )


@st.composite
def trees(draw):
    """A tree, and its number of rows. Other dims and lists are as long as some batches."""
    rows = draw(st.sampled_from([3, 1, 0, 5]))
    shapes = st.sampled_from([(rows,), (rows, 3)])
    arrays = st.builds(array, st.sampled_from(DTYPES), shapes, st.integers(0, 99))
    leaves = st.one_of(arrays, arrays, st.sampled_from([None, True, 7, 0.1, 1j]))
    rest = st.recursive(leaves, nodes, max_leaves=5)
    return draw(st.one_of(st.builds(Pair, arrays, rest), st.tuples(rest, arrays), arrays)), rows


def is_key(leaf):
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def bits(leaf):
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def take(tree, index):
    """JAX's indexing of every array. NumPy does it, since JAX would compile for each shape."""

    def rows(leaf):
        if not isinstance(leaf, jax.Array):
            return leaf
        part = jax.device_put(bits(leaf)[index])
        if is_key(leaf):
            return jax.random.wrap_key_data(part, impl=jax.random.key_impl(leaf))
        return part

    return jax.tree.map(rows, tree)


def assert_same(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert type(a) is type(b)
        if isinstance(b, jax.Array):
            assert (a.dtype, a.shape, bits(a).tobytes()) == (b.dtype, b.shape, bits(b).tobytes())
        else:
            assert a == b


def law(test):
    return settings(derandomize=True, deadline=None, database=None, max_examples=60)(
        given(trees(), st.data())(test)
    )


def everything(rows):
    arrays = [array(kind, (rows, 3), seed) for seed, kind in enumerate(DTYPES)]
    return Struct({"all": arrays, "more": Record(Pair(arrays[0], None), {2: 0.5, 1: ()})})


@law
def test_slices_permutations_and_masks(case, data):
    tree, rows = case
    td = from_jax(tree, copy=data.draw(st.booleans()))
    order = np.array(data.draw(st.permutations(range(rows))), dtype="int64")
    mask = np.array(data.draw(st.lists(st.booleans(), min_size=rows, max_size=rows)), dtype=bool)
    for index in [slice(None), slice(1, None), slice(None, None, 2), order, mask, None]:
        assert_same(to_jax(td[index], copy=data.draw(st.booleans())), take(tree, index))


@law
def test_split_and_cat(case, data):
    tree, rows = case
    cut = data.draw(st.integers(0, rows))
    head, tail = from_jax(tree).split([cut, rows - cut])
    assert_same(to_jax(head), take(tree, slice(cut)))
    apart = from_jax(take(tree, slice(cut)))
    assert_same(to_jax(torch.cat([tail, apart])), take(tree, np.roll(np.arange(rows), -cut)))


@law
def test_unbind_stack_and_collate(case, data):
    tree, rows = case
    td = from_jax(tree)
    for i, row in enumerate(td.unbind(0)):
        assert_same(to_jax(row), take(tree, i))
    if rows:
        assert_same(to_jax(tdinterop.collate(td.unbind(0))), tree)
    assert_same(to_jax(torch.stack([td, td])[1]), tree)


def test_pickles_and_files(tmp_path):
    @law
    def check(case, data):
        tree, _ = case
        td = from_jax(tree)
        assert_same(to_jax(pickle.loads(pickle.dumps(td))), tree)
        td.save(tmp_path / "tree")
        loaded = tdinterop.load(tmp_path / "tree")
        like = data.draw(st.sampled_from([tree, jax.tree.structure(tree)]))
        assert_same(to_jax(loaded, like=like), tree)

    check()


def test_indexing_agrees_with_jax_itself():
    tree, order = everything(4), [2, 0, 3]
    expected = jax.tree.map(lambda x: x if type(x) is float else x[jnp.array(order)], tree)
    assert_same(to_jax(from_jax(tree)[order]), expected)


@pytest.mark.filterwarnings("ignore:.*fork")  # The worker does not use JAX.
def test_collate_through_a_worker():
    tree, order = everything(5), [4, 2, 0, 1, 3]
    rows = list(from_jax(tree).unbind(0))
    loader = DataLoader(rows, 3, sampler=order, num_workers=1, collate_fn=tdinterop.collate)
    batches = list(loader)
    assert_same(to_jax(batches[1]), take(tree, order[3:]))
    assert_same(to_jax(torch.cat(batches)), take(tree, order))


def test_rows_can_be_written():
    tree = everything(3)
    td = from_jax(tree)
    td[[0, 1]] = td[[2, 0]]
    assert_same(to_jax(td), take(tree, [2, 0, 2]))


def test_samples_stack_as_in_jax_whether_or_not_their_numbers_agree():
    samples = [Pair(array("rbg", (), i), {"t": i, "dt": 0.1, "on": True}) for i in range(3)]
    rows = [from_jax(sample, batch_dims=0) for sample in samples]
    assert_same(to_jax(rows[1]), samples[1])
    expected = jax.tree.map(lambda *leaves: jnp.stack([*map(jnp.asarray, leaves)]), *samples)
    assert_same(to_jax(tdinterop.collate(rows)), expected)


def test_64_bit_mode_is_exact():
    with jax.enable_x64():
        tree = [jnp.array([2**40 + 7, 1]), jnp.array([0.1, 1e300]), jnp.array([2**63, 1], "uint64")]
        assert_same(to_jax(from_jax(tree).flip(0)), take(tree, [1, 0]))


ELSEWHERE = """
import collections, jax, numpy as np, pytest, flax.struct, tdinterop
from tdinterop.adapters.jax import from_jax, to_jax
td = tdinterop.load("tree")
assert to_jax(td["builtin"])[1][3].tolist() == [0, 1]
with pytest.raises(TypeError, match="entry 'pair'.*Pair.*like="):
    to_jax(td.select("pair"))
Pair = collections.namedtuple("Pair", ["left", "right"])
with pytest.raises(TypeError, match="like="):
    to_jax(td["pair"])
assert to_jax(td["pair"], like=Pair(None, 0)).right.tolist() == [0, 1]
Pair = collections.namedtuple("Pair", ["right", "left"])
assert type(to_jax(td["pair"])) is Pair
assert len(tdinterop.cat([td["pair"], from_jax(Pair(jax.numpy.arange(2), None))])) == 4

@flax.struct.dataclass
class Struct:
    inner: object
    act: object = flax.struct.field(pytree_node=False)
with pytest.raises(TypeError, match="Struct.*like="):
    to_jax(td["struct"])
assert to_jax(td["struct"], like=Struct(0, np.sin)).act is np.sin
"""


def test_another_process_finds_classes_by_name_or_asks_for_like(tmp_path):
    pair = collections.namedtuple("Pair", ["right", "left"], module="__main__")
    x = jnp.arange(2)
    from_jax({"builtin": ([x], {3: x}), "pair": pair(x, None), "struct": Struct(x)}).save(
        tmp_path / "tree"
    )
    subprocess.run([sys.executable, "-c", ELSEWHERE], cwd=tmp_path, check=True, timeout=120)
