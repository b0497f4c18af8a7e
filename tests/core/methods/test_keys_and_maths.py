"""Behaviour of TensorDict that does not depend on the kind of entry."""

from collections.abc import MutableMapping

import numpy as np
import pytest
import torch
from rows import check, ids_of, make

from tdinterop import TensorDict, UnbatchedTensor, is_tensor_collection
from tdinterop.testing import assert_close

T = torch.tensor


def sample():
    return TensorDict({"z": 1, "n": {"b": 2, "m": {"c": 3}}, ("n", "a"): 4}, y=5)


def test_it_is_a_mutable_mapping_and_no_dict():
    td = make(ids_of(2))
    assert isinstance(td, MutableMapping)
    assert not isinstance(td, dict)
    assert dict(**td)["column"] == ["row 0", "row 1"]
    assert type(td).__name__ == "TensorDict"
    assert [is_tensor_collection(x) for x in (td, TensorDict, {})] == [True, True, False]


def test_keys_keep_their_order():
    td = sample()
    assert list(td.keys()) == ["z", "n", "y"]
    assert list(td.keys(leaves_only=True)) == ["z", "y"]
    assert list(td.keys(True, True)) == ["z", ("n", "b"), ("n", "m", "c"), ("n", "a"), "y"]
    assert ("n", "m") in td.keys(True)
    assert list(td.select("y", "z").keys()) == ["z", "y"]
    assert list(td.rename_key_("z", "w").keys()) == ["w", "n", "y"]
    assert list(td.flatten_keys("/").keys()) == ["w", "n/b", "n/m/c", "n/a", "y"]


def test_nested_selection():
    td = sample()
    assert td.select(("n", "m", "c"), "y").to_dict() == {"n": {"m": {"c": 3}}, "y": 5}
    assert td.select("n", ("n", "a")).to_dict() == {"n": td["n"].to_dict()}
    assert td.select("nope", strict=False).is_empty()
    assert td.exclude(("n", "m"), "z", "nope").to_dict() == {"n": {"b": 2, "a": 4}, "y": 5}
    assert td.empty(recurse=True).to_dict() == {"n": {"m": {}}}
    assert_close(td, sample())


def test_update_merges_nested_entries_and_shares_no_container():
    td, other = sample(), TensorDict({"n": {"b": 9}, "new": {"k": 1}})
    td.update(other)
    td["new", "more"] = 1
    assert (td["n", "b"], td["n", "a"], list(other["new"].keys())) == (9, 4, ["k"])
    assert td.update(other, clone=True)["n", "b"] is not other["n", "b"]


def test_set_in_place_writes_an_existing_entry_and_adds_a_new_one():
    td = TensorDict(a=torch.zeros(2), batch_size=[2])
    before = td["a"]
    td.set("a", torch.ones(2), inplace=True).set(("n", "b"), torch.ones(2), inplace=True)
    assert before.tolist() == td["n", "b"].tolist() == [1, 1]


def test_entries_can_be_swapped_in_place():
    td = TensorDict(a=1, b=2)
    assert td.update_(a=td["b"], b=td["a"]).to_dict() == {"a": 2, "b": 1}


def test_a_tensor_under_two_keys_changes_once():
    shared = torch.zeros(())
    TensorDict(a=shared, b=shared).add_(1)
    assert shared == 1


def test_the_batch_size_can_be_found():
    source = {"x": torch.zeros(2, 3), "n": {"y": torch.zeros(2, 3, 4)}, "s": "whole"}
    assert TensorDict.from_dict(source).batch_size == ()
    assert TensorDict.from_dict(source, auto_batch_size=True)["n"].batch_size == (2, 3)
    assert TensorDict.from_dict(source, batch_dims=1, names=["a"]).names == ["a"]
    assert TensorDict(source, words=["a", "b"]).auto_batch_size_()[1]["words"] == "b"


def test_a_subclass_keeps_its_class():
    class Own(TensorDict):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)

    assert isinstance(torch.cat([Own(x=[1, 2], batch_size=2)[None]]), Own)


def test_a_tensor_operand_pairs_with_rows_even_when_another_dim_fits():
    td = make(ids_of(3), ["tensor", "nested", "ragged"], with_ids=False)
    weights = T([0.0, 1.0, 2.0])
    for result in (td * weights, weights * td, weights.numpy() * td, td.clone().mul_(weights)):
        for i in range(3):
            assert_close(result[i], td[i] * i)


def test_a_reduced_container_broadcasts_back():
    td = make(ids_of(3), ["tensor", "nested", "column"], with_ids=False)
    for centred in (td - td.mean(0), -(td.mean(0) - td), td - td.mean(0, keepdim=True)):
        assert centred["tensor"].tolist() == [[-1] * 3, [0] * 3, [1] * 3]
        assert (centred["column"], centred["nested", "tag"]) == (td["column"], td["nested", "tag"])


def test_with_no_dim_each_entry_is_reduced_whole():
    td = make(ids_of(2), ["tensor", "ragged", "unbatched", "column"])
    total = td.sum()
    assert (total.batch_size, total["tensor"], total["ragged"]) == ((), 11.5, 10.875)
    assert (list(total.keys()), td.mean()["ids"]) == (["ids", "tensor", "ragged", "unbatched"], 0.5)
    assert td.max()["ids"] == td.exclude("ragged").max(0).indices["ids"] == 1


@pytest.mark.parametrize("key", ["column", "whole", "unbatched", "ragged"])
def test_equality_notices_every_kind(key):
    td = make(ids_of(3))
    changes = {"column": ["a"] * 3, "whole": "else", "unbatched": UnbatchedTensor(torch.ones(3))}
    other = td.replace({key: changes.get(key, (td + 1)["ragged"])})
    assert (td == td.clone()).all()
    assert not (td == other).all()
    assert (td != other).any()
    assert (td == "text") is False


def test_maths_in_place_is_differentiable():
    x, weight = T([2.0], requires_grad=True), T([3.0], requires_grad=True)
    td = TensorDict(a=x * 1, batch_size=[1]).mul_(weight)
    assert torch.autograd.grad(td["a"].sum(), (x, weight)) == (3, 2)


def test_autograd_grad_takes_and_gives_containers():
    td = make(ids_of(3)).requires_grad_()
    out = td * td
    grads = torch.autograd.grad(out, td, torch.ones_like(out), retain_graph=True)
    assert_close(grads, (td * 2).detach().exclude("ids"))
    partial = torch.autograd.grad(out["unbatched"].sum(), td, allow_unused=True)
    assert (partial["unbatched"].tolist(), "tensor" in partial) == ([2, 4, 6], False)


def test_stacking_into_out_reuses_its_tensors():
    out = make(ids_of(2)).exclude("whole")
    view = out[:]
    assert torch.stack(list(make(T([5, 6]))), out=out) is out
    check(out, T([5, 6]))
    assert view["column"] == ["row 5", "row 6"]


def test_numbers_and_tensors_fill_rows():
    td = make(ids_of(3))
    td[0] = 7
    td[1:] = T([8, 9])
    assert td["tensor"][:, 0].tolist() == td["ragged"].padded()[:, 0, 0].tolist() == [7, 8, 9]
    assert (td["column"][0], td["unbatched"].tolist()) == ("row 0", [1, 2, 3])


def test_a_move_that_changes_nothing_copies_nothing():
    td = make(ids_of(3))
    moved = td.to("cpu", non_blocking=True)
    moved[0] = td[2]
    check(td, T([2, 1, 2]))
    assert moved.to(np.str_("cpu")) is moved


def test_apply_can_drop_entries_and_change_the_batch_size():
    td = sample().named_apply(lambda key, t: t if key == ("n", "a") else None, nested_keys=True)
    assert td.flatten_keys().to_dict() == {"n.a": 4}
    assert td.apply(lambda t: t.expand(2), batch_size=[2])["n"].batch_size == (2,)


def test_view_with_a_dtype_reaches_every_numeric_kind():
    td = make(ids_of(3), with_ids=False)
    assert td.view(torch.int32).dtype == torch.int32
    check(td.view(torch.int32).view(torch.float32), ids_of(3))
    assert td.select("ragged").view(torch.uint8)["ragged"][0].shape == (1, 8)


def test_a_container_with_no_batch_size_pairs_row_by_row_if_its_entries_have_the_rows():
    td, bare = TensorDict(x=T([1, 2, 3]), batch_size=[3]), TensorDict(x=T([1, 2, 3]))
    assert (td - bare)["x"].tolist() == (bare - td)["x"].tolist() == [0, 0, 0]
    buffer = TensorDict(s=["a", "b", "c"], batch_size=[3])
    buffer[:2] = TensorDict(x=torch.ones(2, 5), s=["p", "q"])
    assert (buffer["x"].shape, buffer["s"]) == ((3, 5), ["p", "q", "c"])


def test_a_repeated_rows_strings_give_way_to_a_column():
    td = make(ids_of(3), ["column"])
    assert (td[0] - td)["column"] == (td - td[0])["column"] == td["column"]


@pytest.mark.parametrize(
    "copy", [lambda td: td.to(torch.float32), lambda td: td.flatten()], ids=["cast", "flatten"]
)
def test_a_result_is_never_partly_a_view(copy):
    ids = ids_of(2, 3)
    td = make(ids, ["tensor", "column"]).set("ids", ids.T.contiguous().T)
    result = copy(td)
    result[0] = result[1]
    check(td, ids, ["tensor", "column"])


def test_a_detached_container_keeps_step_when_ragged_rows_move():
    td = make(ids_of(3))
    detached = td.detach()
    td[0] = td[2]
    detached[1] = make(T(5))
    check(td, T([2, 5, 2]))
    check(detached, T([2, 5, 2]))


@pytest.mark.parametrize("copy", [lambda td: td[[0, 1]], lambda td: torch.cat([td, td])])
def test_writing_a_copy_spares_the_sources_unbatched_tensor(copy):
    td = make(ids_of(2), ["unbatched"])
    result = copy(td)
    assert result["unbatched"] is td["unbatched"]
    assert (result.mul_(2)["unbatched"].tolist(), td["unbatched"].tolist()) == (
        [2, 4, 6],
        [1, 2, 3],
    )


def test_a_mask_with_too_few_dims_must_fit_in_one_way():
    td = make(ids_of(2, 3), [])
    assert td.masked_select(T([True, False]))["ids"].tolist() == [0, 1, 2]
    assert td.masked_select(T([True, False, False]))["ids"].tolist() == [0, 3]
    with pytest.raises(RuntimeError, match="one dim for each batch dim"):
        td[:, :2].masked_select(T([True, False]))


def test_options_are_not_taken_for_entries():
    td = sample().update({"z": 0, "n": {"b": 0, "a": 0}}, keys_to_update=[("n", "b")])
    assert (td["z"], td["n", "b"], td["n", "a"]) == (1, 0, 4)
    locked = TensorDict(cls=1, self=2, lock=True)
    assert (list(locked.keys()), locked.is_locked) == (["cls", "self"], True)


def test_a_view_of_ragged_rows_has_its_own_autograd_flags():
    td = make(ids_of(3), ["ragged"])
    assert td[:1].requires_grad_().requires_grad
    assert not td.requires_grad
    td.requires_grad_()["ragged"].padded().sum().backward()
    td[:1].zero_grad()
    with torch.no_grad(), pytest.raises(RuntimeError, match="autograd"):
        td[0] = td[2]
    assert td.grad["ragged"].lengths.tolist() == [1, 2, 3]


def test_a_write_that_autograd_would_refuse_half_way_changes_nothing():
    td = TensorDict(a=torch.zeros(2), b=torch.zeros(2), batch_size=[2])
    with pytest.raises(RuntimeError, match=r"entry 'b'.*unbind"):
        td.unbind()[0].update_(a=1.0, b=torch.ones((), requires_grad=True))
    assert not td.any()


def test_a_write_in_inference_mode_leaves_the_container_writable():
    td = make(ids_of(3))
    with torch.inference_mode():
        td[0] = td[2]
    td[1] = td[0]
    check(td, T([2, 2, 2]))
