"""Small inputs on which other containers have gone wrong without a word."""

import gc
import weakref

import pytest
import torch
from rows import KINDS, ids_of, make

from tdinterop import Collator, NonTensorData, NonTensorStack, TensorDict, UnbatchedTensor


def test_gather_moves_strings():
    td = TensorDict(x=torch.arange(3.0), s=["a", "b", "c"], batch_size=[3])
    assert td.gather(0, torch.tensor([2, 0, 1]))["s"] == ["c", "a", "b"]


def test_cat_of_different_whole_batch_objects_is_a_column():
    joined = torch.cat([TensorDict(s="a", batch_size=[2]), TensorDict(s="b", batch_size=[1])])
    assert joined["s"] == ["a", "a", "b"]


def test_cat_of_equal_whole_batch_objects_stays_whole():
    parts = [TensorDict(s=NonTensorData({"k": [float("nan")]}), batch_size=[n]) for n in (1, 2)]
    assert isinstance(torch.cat(parts).get("s"), NonTensorData)


def test_equal_objects_of_different_types_are_different():
    parts = [TensorDict(s=NonTensorData(value), batch_size=[1]) for value in (1, True)]
    assert list(map(type, torch.cat(parts)["s"])) == [int, bool]


def test_stacked_samples_make_a_column_even_when_equal():
    joined = torch.stack([TensorDict(s="a"), TensorDict(s="a")])
    assert isinstance(joined.get("s"), NonTensorStack)
    assert joined["s"] == ["a", "a"]


@pytest.mark.parametrize("join", [torch.stack, torch.cat])
def test_different_unbatched_tensors_do_not_join(join):
    parts = [TensorDict(u=UnbatchedTensor(f(2)), batch_size=[2]) for f in (torch.ones, torch.zeros)]
    with pytest.raises(RuntimeError, match="entry 'u'"):
        join(parts)


def test_softmax_spares_an_unbatched_tensor():
    td = TensorDict(x=torch.arange(3.0), u=UnbatchedTensor(torch.ones(7)), batch_size=[3])
    assert torch.equal(td.softmax(0)["u"], torch.ones(7))


def test_padding_keeps_labels_and_strings():
    samples = [{"ids": [1, 2], "label": 1, "s": "a"}, {"ids": [3], "label": 0, "s": "b"}]
    batch = Collator(pad={"ids": 0})(samples)
    assert batch["ids"].tolist() == [[1, 2], [3, 0]]
    assert (batch["label"].tolist(), batch["s"]) == ([1, 0], ["a", "b"])


def test_containers_pair_by_key():
    total = TensorDict(a=1, b=10) + TensorDict(b=20, a=2)
    assert (total["a"], total["b"]) == (3, 30)


def test_a_tensor_operand_adds_no_dims():
    with pytest.raises(RuntimeError, match="broadcasts to the batch size"):
        TensorDict(a=torch.zeros(1, 2)) + torch.zeros(1, 2)


@pytest.mark.parametrize("method", ["flatten_keys", "unflatten_keys", "state_dict"])
def test_colliding_flat_keys_are_refused(method):
    td = TensorDict({"a.b": 1, ("a", "b"): 2})
    with pytest.raises(KeyError, match="another entry"):
        getattr(td, method)()


def test_a_nested_batch_size_cannot_leave_its_parent():
    td = TensorDict({"nested": {"x": torch.zeros(4)}}, [4])
    for parent in (td, td[:], td.clone(), torch.cat([td]), td.split(4)[0], td.copy()):
        with pytest.raises(RuntimeError, match="parent"):
            parent["nested"].batch_size = []
        assert parent["nested"].batch_size == (4,)
    alone = td.pop("nested")
    alone.batch_size = []
    assert alone.batch_size == ()


def test_a_float_cast_spares_token_ids():
    td = TensorDict(ids=[50257], x=[1.0]).to(torch.bfloat16, floats_only=True)
    assert (td["ids"].item(), td["x"].dtype) == (50257, torch.bfloat16)


def test_dropping_a_container_frees_its_tensors_at_once():
    gc.disable()
    try:
        td = make(ids_of(3), KINDS).lock_()
        view, row = td[1:], td.unbind()[0]
        watched = [weakref.ref(x) for x in (td, view, row, td["tensor"], td["nested", "x"])]
        del td, view, row
        assert [reference() for reference in watched] == [None] * 5
    finally:
        gc.enable()


def test_containers_cannot_hold_each_other():
    a, b = TensorDict(), TensorDict()
    a["b"] = b
    for holder, value in [(b, a), (a, a), (b, {"deep": {"er": a}})]:
        with pytest.raises(RuntimeError, match="cannot hold itself"):
            holder["again"] = value
    assert list(a.keys(True)) == ["b"]


def test_a_million_strings_follow_a_shuffle():
    td = TensorDict(s=list(map(str, range(1_000_000))), batch_size=[1_000_000])
    order = torch.randperm(len(td), generator=torch.Generator().manual_seed(0))
    assert td[order]["s"] == list(map(str, order.tolist()))
