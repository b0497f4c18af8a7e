"""Modules, records, programs and other objects that release 0.1.0 stored work for good."""

import copy
import json
import pickle

import pytest
import release_0_1 as made
import safetensors.torch
import torch
from release_0_1 import DATA, T, unpickle
from torch.utils import _pytree as pytree

import tdinterop
from tdinterop import RaggedTensor, TensorDict
from tdinterop.record import interp_linear
from tdinterop.testing import assert_close


def test_specs():
    old = unpickle("specs")
    assert old == made.specs()
    assert [hash(spec) for spec in old.values()] == [hash(spec) for spec in made.specs().values()]
    assert (old["species"].labels, old["price"].scale) == (("Adelie", "Gentoo"), 2)
    td = TensorDict(batch_size=[1]).set("species", [0], spec=old["species"])
    joined = tdinterop.cat([td, made.described().select("species")[:1].set_spec(None)])
    assert joined.decode("species") == ["Adelie", "Gentoo"]


def test_a_collator():
    samples = [{"ids": T([1, 2, 3, 4, 5]), "spans": T([1])}, {"ids": T([6]), "spans": T([2])}]
    old = unpickle("collator")
    for collator in (old, pickle.loads(pickle.dumps(old))):
        batch = collator(samples)
        assert isinstance(batch, made.Tokens)
        assert isinstance(batch.spans, RaggedTensor)
        assert batch.ids.tolist() == [[1, 2, 3, 4], [-1, -1, -1, 6]]
        assert batch.mask.tolist() == [[True] * 4, [False, False, False, True]]
        assert collator(samples[1:]).ids.tolist() == [[-1, 6]]
        assert_close(batch, made.collator()(samples))


def test_functions_that_a_pickle_names():
    assert unpickle("functions") == [tdinterop.collate, tdinterop.cat, interp_linear]


@pytest.mark.parametrize(
    ("name", "types", "text"),
    [
        ("batch", [RuntimeError], "'x'"),
        ("locked", [RuntimeError], "locked"),
        ("key", [KeyError], "'missing'"),
        ("keys_differ", [KeyError, RuntimeError], "cat"),
        ("field", [KeyError, TypeError], "'y'"),
        ("index", [IndexError], "flip"),
        ("type", [TypeError], "pad and mask"),
        ("argument", [ValueError], "'unknown'"),
        ("pickle_refused", [ValueError], "allow_pickle"),
        ("file", [ValueError], "specs.pkl"),
    ],
)
def test_errors(name, types, text):
    error = unpickle("errors")[name]
    assert all(isinstance(error, each) for each in types)
    assert text in str(error)


def module_from(form, name, blank):
    if form == "pickle":
        return unpickle(name)
    if form == "torch":
        return torch.load(DATA / f"{name}.pt", weights_only=False)
    if form == "state":
        blank.load_state_dict(torch.load(DATA / f"{name}_state.pt", weights_only=True))
    else:
        blank.load_state_dict(safetensors.torch.load_file(DATA / f"{name}_state.safetensors"))
    return blank


@pytest.mark.parametrize("form", ["pickle", "torch", "state"])
def test_a_keyed_module(form):
    old = module_from(form, "policy", made.policy(weight=0.0))
    assert (old.in_keys, old.out_keys) == ([("obs", "x")], [("out", "y")])
    td = TensorDict(obs={"x": T([[1.0, 2.0], [3.0, 4.0]])}, batch_size=[2])
    assert old(td) is td
    assert (td["out", "y"].tolist(), "hidden" in td) == ([[7], [10]], False)
    assert list(old.state_dict()) == list(made.policy().state_dict())
    last = tdinterop.nn.TensorDictModule(torch.neg, [("out", "y")], ["z"])
    assert tdinterop.nn.TensorDictSequential(old, last)(td)["z"].tolist() == [[-7], [-10]]


each_owner = pytest.mark.parametrize("form", ["pickle", "torch", "state", "safetensors"])


@each_owner
def test_records_hold_their_history(form):
    old = module_from(form, "owner", made.owner(steps=0))
    assert (old.trace.value.tolist(), old.trace.pointer) == ([[4, -4], [2, -2], [3, -3]], 1)
    assert (old.trace.dt, old.trace.duration, old.trace.constraints) == (0.5, 1.5, {0: 2})
    assert old.trace.select(0.25, interp_linear).tolist() == [3.5, -3.5]
    history = old.robots.history()
    assert history.names == ["env", "time"]
    assert isinstance(history["a.b/c"], made.Point)
    assert history["a.b/c", "x"].tolist() == [[2, 3, 4]] * 2
    assert history.decode("gait") == [["walk", "run", "walk"]] * 2
    assert isinstance(old.learnt.value, torch.nn.Parameter)
    assert old.learnt.readrange(3).tolist() == [2, 3, 4]
    assert old.unused.peek() is None
    assert old.weights.value.tolist() == [4, 8, 12]


@each_owner
def test_records_go_on_with_fresh_observations(form):
    old, fresh = module_from(form, "owner", made.owner(steps=0)), made.owner()
    for module in (old, fresh):
        made.push(module, 5)
        module.unused.push(T([1.0]))
        module.double()
    assert old.trace.owner is old
    assert old.trace.readrange(3).tolist() == [[3, 4, 5], [-3, -4, -5]]
    for module in (old, copy.deepcopy(old), pickle.loads(pickle.dumps(old))):
        assert_close(module.robots.history(), fresh.robots.history())
        torch.testing.assert_close(module.state_dict(), fresh.state_dict(), rtol=0, atol=0)


def test_a_pickled_owner_loads_a_fresh_state():
    old = unpickle("owner")
    old.load_state_dict(made.owner(steps=6).state_dict())
    assert old.trace.peek().tolist() == [6, -6]
    assert_close(old.robots.peek(), made.observe(6))


def test_records_without_their_owner():
    old = unpickle("records")
    old["trace"].push(T([5.0, -5.0]))
    old["robots"].push(made.observe(5))
    assert old["trace"].readrange(3).tolist() == [[3, 4, 5], [-3, -4, -5]]
    assert_close(old["robots"].history(), made.owner(steps=5).robots.history())


@pytest.mark.skipif(torch.__version__ < "2.16", reason="torch 2.16 wrote the archive")
def test_an_exported_program():
    program = torch.export.load(DATA / "program.pt2")
    td, point = program.module()(made.program_input(2))
    assert (td.batch_size, td["y"].tolist()) == ((2,), [[0, 10], [2, 30]])
    assert isinstance(point, made.Point)
    assert (point.batch_size, point.x.tolist()) == ((2,), [10, 32])
    assert_close(program.example_inputs[0][0], made.program_input(3))


@pytest.mark.parametrize("name", made.trees())
def test_the_structures_that_exported_programs_store(name):
    old = pytree.treespec_loads(json.loads((DATA / "treespecs.json").read_text())[name])
    leaves, fresh = pytree.tree_flatten(made.trees()[name])
    assert old == fresh
    assert_close(pytree.tree_unflatten(leaves, old), made.trees()[name])
