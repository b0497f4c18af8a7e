"""Containers as pytrees."""

import json

import pytest
import torch
from rows import FORMS, KINDS, check, ids_of, make, metres
from torch.utils import _pytree as pytree

from tdinterop import TensorDict, UnbatchedTensor
from tdinterop.testing import assert_close


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 3)])
def test_leaves_are_the_tensors_and_they_come_back(shape, form):
    td = make(ids_of(*shape), form=form)
    pairs, spec = pytree.tree_flatten_with_path(td)
    assert [pytree.keystr(path) for path, _ in pairs][2:4] == ["['subclass']", "['nested']['x']"]
    assert len(pairs) == 6
    check(pytree.tree_unflatten([leaf for _, leaf in pairs], spec), ids_of(*shape), form=form)


def test_an_entry_is_its_own_leaf():
    row = make(ids_of(3))[1]
    leaves = pytree.tree_leaves(row)
    for key in ("tensor", "subclass", "ragged", "unbatched"):
        assert any(leaf is row[key] for leaf in leaves)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(), (3,)])
def test_leaves_need_not_be_tensors(kind, shape):
    td = make(ids_of(*shape), [kind])
    leaves, spec = pytree.tree_flatten(td)
    numbered = pytree.tree_unflatten(list(range(len(leaves))), spec)
    assert pytree.tree_leaves(numbered) == list(range(len(leaves)))
    check(pytree.tree_map(leaves.__getitem__, numbered), ids_of(*shape), [kind])


def test_the_batch_size_is_read_from_the_new_leaves():
    td = TensorDict({"a": torch.ones(4, 2), "n": {"b": torch.ones(4)}, "e": {}, "s": "whole"}, [4])
    assert_close(pytree.tree_map(lambda t: t[:2], td), td[:2])
    assert_close(pytree.tree_map(lambda *ts: torch.cat(ts), td, td[:1]), torch.cat([td, td[:1]]))
    assert pytree.tree_map(torch.sum, td).batch_size == ()


@pytest.mark.parametrize("fn", [lambda t: t[:2], lambda t: t[0]])
def test_strings_are_not_left_behind(fn):
    with pytest.raises(RuntimeError, match="own methods"):
        pytree.tree_map(fn, make(ids_of(3), ["column"]))


@pytest.mark.parametrize("index", [..., slice(1, None), 1])
def test_grad_reaches_ragged_and_unbatched_entries(index):
    td = make(ids_of(3), ["tensor", "ragged", "unbatched", "column"], with_ids=False)[index]

    def loss(x):
        return sum(
            t.square().sum()
            for t in (x["tensor"], x.get("ragged", as_padded_tensor=True), x["unbatched"])
        )

    assert (torch.func.grad(loss)(td) == td * 2).all()


def test_stock_vmap_works_on_tensors():
    td = TensorDict({"a": torch.randn(3, 5), "n": {"b": torch.randn(3, 2)}}, [3])
    result = torch.vmap(lambda row: row["a"].sum() + row["n", "b"].sum())(td)
    torch.testing.assert_close(result, td["a"].sum(1) + td["n", "b"].sum(1))


def test_an_unbatched_entry_has_no_say_in_the_batch_size():
    td = TensorDict(u=UnbatchedTensor(torch.ones(7)), batch_size=[3])
    assert_close(pytree.tree_map(torch.neg, td), -td)


def test_ragged_rows_with_a_type_are_leaves_of_their_own():
    td = TensorDict(
        r=[metres(torch.ones(n), origin) for n, origin in enumerate("ab")], batch_size=2
    )
    pairs = pytree.tree_flatten_with_path(td)[0]
    assert [(pytree.key_get(td, path).origin, len(leaf)) for path, leaf in pairs] == [
        ("a", 0),
        ("b", 1),
    ]
    assert pytree.tree_leaves(pytree.tree_map(len, td)) == [0, 1]


def test_a_flat_ragged_leaf_cannot_change_its_length_or_pair_with_other_rows():
    td = make(ids_of(3), ["ragged"], with_ids=False)
    with pytest.raises(RuntimeError, match="entry 'ragged'"):
        pytree.tree_map(lambda t: t[:2], td)
    with pytest.raises(ValueError, match="context"):
        pytree.tree_map(torch.add, td, td.roll(1))


def test_the_structure_that_exported_programs_store_still_loads():
    leaf = {"type": None, "context": None, "children_spec": []}
    context = {"keys": ["x", "u"], "unbatched": {"u": 1}, "batch_size": [2], "names": ["env"]}
    stored = {
        "type": "tdinterop._tensordict.TensorDict/1",
        "context": context,
        "children_spec": [leaf, leaf],
    }
    x, u = torch.ones(5), torch.ones(3)
    td = pytree.tree_unflatten([x, u], pytree.treespec_loads(json.dumps([1, stored])))
    assert_close(td, TensorDict(x=x, u=UnbatchedTensor(u), batch_size=[5], names=["env"]))
