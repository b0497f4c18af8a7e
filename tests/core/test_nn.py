"""Modules that take containers."""

import hiding
import pytest
import torch
from torch import nn

from tdinterop import Spec, TensorClass, TensorDict
from tdinterop.nn import TensorDictModule as Mod
from tdinterop.nn import TensorDictModuleBase
from tdinterop.nn import TensorDictSequential as Seq
from tdinterop.testing import assert_close

T = torch.tensor


class Step(TensorClass):
    a: torch.Tensor
    b: torch.Tensor | None = None
    c: torch.Tensor | None = None


def batch():
    return TensorDict({"a": T([1.0, 2.0]), "n": {"k": T([10.0, 20.0])}, "s": ["x", "yy"]}, [2])


def step(reads, writes):
    return Mod(lambda *xs: tuple(sum(xs) + i + 1 for i in range(len(writes))), reads, writes)


def test_nested_keys_and_an_ignored_output():
    td = batch()
    module = Mod(lambda a, k: (a + k, a, a * k), ["a", ("n", "k")], [("m", "sum"), "_", "p"])
    assert module(td) is td
    assert (td["m", "sum"].tolist(), td["p"].tolist()) == ([11, 22], [10, 40])
    assert "_" not in td


def test_keyword_inputs_and_strings():
    module = Mod(lambda *, x, words: x * T(list(map(len, words))), {"words": "s", "x": "a"}, "b")
    assert module(batch())["b"].tolist() == [1, 4]


@pytest.mark.parametrize("wrap", [dict, lambda d: TensorDict(d, [2])])
def test_a_mapping_is_read_by_key(wrap):
    module = Mod(lambda a: wrap({"o": {"z": -a}, "y": a}), ["a"], ["y", ("o", "z")])
    out = module(batch())
    assert (out["y"].tolist(), out["o", "z"].tolist()) == ([1, 2], [-1, -2])
    assert Mod(lambda a: wrap({"z": a}), ["a"], ["o"])(batch())["o", "z"].tolist() == [1, 2]


def test_a_method_and_its_keywords():
    module = Mod(nn.Identity(), "a", "b", method="forward")
    assert module(batch())["b"].tolist() == [1, 2]
    module = Mod(torch.clamp, "a", "b", method_kwargs={"max": 1})
    assert module(batch())["b"].tolist() == [1, 1]


@pytest.mark.parametrize("wrap", [lambda module: module, Seq])
def test_a_missing_input_names_the_module_and_the_keys_there(wrap):
    with pytest.raises(KeyError, match=r"\('n', 'x'\).*Linear.*'a', \('n', 'k'\)"):
        wrap(Mod(nn.Linear(1, 1), [("n", "x")], ["b"]))(batch())


@pytest.mark.parametrize("results", [lambda a: a, lambda a: (a, a, a), lambda a: (a, a[:1])])
def test_wrong_results_store_nothing(results):
    td = batch()
    with pytest.raises(RuntimeError, match="expected"):
        Mod(results, ["a"], ["b", "c"])(td)
    assert_close(td, batch())


def test_outputs_can_go_elsewhere():
    td, out = batch(), TensorDict(batch_size=[2])
    for module in (step(["a"], ["b"]), Seq(step(["a"], ["b"]))):
        assert module(td, tensordict_out=out.clear()) is out
        module.inplace = False
        assert_close(module(td), out)
        assert list(out.keys()) == ["b"]
    assert_close(td, batch())


def test_a_call_with_tensors_returns_tensors():
    module = Seq(step(["a", ("n", "k")], ["b", "_"]), step(["b"], ["c"]))
    assert module(T(1), n_k=T(2)) == (4, 5)
    assert module[0](T(1), T(2)) == 4
    with pytest.raises(TypeError, match="n_k"):
        module({"a": T(1)})


def test_a_tensorclass_stays_one():
    out = Seq(step(["a"], ["b"]), step(["b"], ["c"]))(Step(a=T([1]), batch_size=[1]))
    assert (type(out).__name__, out.c.tolist()) == ("Step", [3])
    with pytest.raises(KeyError, match="not a field"):
        step(["a"], ["d"])(out)
    hidden = Seq(step(["a"], ["d"]), step(["d"], ["b"]), selected_out_keys=["b"])
    assert hidden(Step(a=T([1]), batch_size=[1])).b.tolist() == [3]


def test_a_sequence_works_out_its_keys():
    seq = Seq(step(["a"], [("n", "b"), "_"]), step([("n", "b"), "c", "a"], ["a", "d"]))
    assert (seq.in_keys, seq.out_keys) == (["a", "c"], [("n", "b"), "a", "d"])
    assert Seq(step(["a"], ["n"]), step([("n", "x")], ["b"])).in_keys == ["a"]


def test_selected_outputs_keep_their_specs_and_the_rest_is_not_stored():
    class Label(TensorDictModuleBase):
        def __init__(self):
            super().__init__()
            self.in_keys, self.out_keys = ["b"], ["c"]

        def forward(self, td):
            return td.set("c", (td["b"] > 2).long(), spec=Spec("categorical", labels="ny"))

    out = Seq(step(["a"], ["b"]), Label(), selected_out_keys=["c"])(batch())
    assert ("b" in out, out.decode("c")) == (False, ["n", "y"])


def test_a_step_that_is_not_in_place_or_is_a_function_feeds_the_next():
    first = Mod(torch.neg, ["a"], ["b"], inplace=False)
    out = Seq(first, lambda td: td.flip(0), step(["a", "b"], ["c"]))(batch())
    assert (out["s"], out["c"].tolist()) == (["yy", "x"], [1, 1])


def test_select_subsequence():
    ab, bc, de, ce = (
        step(list(r), [w]) for r, w in [("a", "b"), ("b", "c"), ("d", "e"), ("ce", "f")]
    )
    seq = Seq(ab, bc, de, ce)
    assert list(seq.select_subsequence(in_keys=["a"])) == [ab, bc]
    assert list(seq.select_subsequence(out_keys=["e"])) == [de]
    assert list(seq.select_subsequence(["b", "e"], ["f"])) == [bc, ce]
    nested = Seq({"one": Seq(ab, bc, de), "two": ce}).select_subsequence(out_keys=["b", "e"])
    assert (len(nested), list(nested["one"])) == (1, [ab, de])
    assert list(Seq(Seq(ab, de), ce).select_subsequence(in_keys=["d"])[0]) == [de]
    assert list(seq[1:3]) == [bc, de]
    with pytest.raises(KeyError, match="'f'"):
        seq.select_subsequence(["a"], ["f"])
    with pytest.raises(ValueError, match="no module"):
        seq.select_subsequence(["z"])


def test_parameters_have_the_names_that_checkpoints_expect():
    seq = Seq(Mod(nn.Linear(1, 1, bias=False), "a", "b"))
    assert list(seq.state_dict()) == ["module.0.module.weight"]


def test_a_step_that_is_not_in_place_leaves_the_input_of_a_sequence_alone():
    td = batch()
    out = Seq(Mod(torch.neg, ["a"], ["a"], inplace=False), step(["a"], ["b"]))(td)
    assert out["b"].tolist() == [0, -1]
    assert_close(td, batch())


@pytest.mark.parametrize("options", [{}, {"inplace": False}, {"selected_out_keys": ["y"]}])
def test_fields_may_hide_methods(options):
    td = hiding.make([0, 1])
    steps = Seq(
        Mod(torch.neg, [("inner", "column")], ["x"], inplace=False),
        Mod(lambda x: hiding.make([0, 1], y=x * 2), ["x"], ["y"]),
        **options,
    )
    assert torch.equal(steps(td)["y"], td.inner.column * -2)


def test_a_sequence_told_to_work_in_place_overrules_its_steps():
    step = Mod(torch.neg, ["a"], ["b"], inplace=False)
    for options, keys in [({}, ["a"]), ({"inplace": True}, ["a", "b"])]:
        td = TensorDict(a=torch.ones(1))
        assert Seq(step, **options)[:1](td)["b"] == -1
        assert list(td.keys()) == keys
