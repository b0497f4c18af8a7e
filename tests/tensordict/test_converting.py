"""from_tensordict and to_tensordict."""

import hiding
import pytest
import tensordict as theirs
import torch
from manual import ROOT, run_page
from rows import FORMS, KINDS, check, ids_of, make, ragged_row
from torch import Tensor

import tdinterop
from tdinterop import (
    NonTensorData,
    RaggedTensor,
    Spec,
    TensorClass,
    TensorDict,
    UnbatchedTensor,
)
from tdinterop.adapters.tensordict import from_tensordict, to_tensordict
from tdinterop.testing import assert_close

EVEN = [kind for kind in KINDS if kind != "ragged"]


class Point(TensorClass):
    mean: Tensor


class Track(TensorClass):
    point: Point
    scale: float = 1.0
    extra: Tensor | None = None


@theirs.tensorclass(shadow=True)
class TheirPoint:
    mean: Tensor


class TheirTrack(theirs.TensorClass):
    point: TheirPoint | None
    scale: float = 1.0
    extra: Tensor | None = None


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kinds", [KINDS, EVEN], ids=["ragged", "even"])
@pytest.mark.parametrize("shape", [(3,), (2, 3), (3, 1, 2)], ids=str)
def test_every_kind_comes_back(shape, kinds, form):
    td = make(ids_of(*shape), kinds, form, names=["a", None, "c"][: len(shape)])
    back = from_tensordict(to_tensordict(td), into=type(td))
    assert_close(back, td)
    assert list(back.keys(True)) == list(td.keys(True))


@pytest.mark.parametrize("shape", [(0,), (1,), (2, 0), (0, 2)], ids=str)
def test_few_rows_come_back(shape):
    check(from_tensordict(to_tensordict(make(ids_of(*shape), EVEN))), ids_of(*shape), EVEN)
    assert set(to_tensordict(make(ids_of(*shape))).keys()) == {"ids", *KINDS}


def test_a_row_keeps_objects_that_look_like_numbers():
    td = TensorDict(n=tdinterop.NonTensorStack(1, [2], None), batch_size=[3])
    rows = [from_tensordict(to_tensordict(row)) for row in td]
    assert_close(torch.stack(rows), td)
    assert from_tensordict(to_tensordict(td))["n"] == [1, [2], None]


@pytest.mark.parametrize("index", [slice(1, None), [1, 0], (slice(None), slice(1, None))], ids=str)
def test_their_indexing_of_the_result_agrees_with_ours(index):
    ids, kinds = ids_of(2, 3), [kind for kind in KINDS if kind != "subclass"]
    check(from_tensordict(to_tensordict(make(ids, kinds))[index]), ids[index], kinds)


def test_tensors_are_shared_both_ways_and_gradients_pass():
    x, weights = torch.ones(2, 3), torch.ones(5, requires_grad=True)
    out = to_tensordict(TensorDict(a={"x": x}, w=UnbatchedTensor(weights), batch_size=[2]))
    assert out["a", "x"] is x
    assert isinstance(out[0]["w"], theirs.UnbatchedTensor)
    back = from_tensordict(out)
    assert back["a", "x"] is x
    assert back["w"].data_ptr() == weights.data_ptr()
    back["w"].sum().backward()
    (out["w"] * 2).sum().backward()
    assert (type(weights.grad), weights.grad.tolist()) == (Tensor, [3] * 5)
    leaf = theirs.TensorDict(w=theirs.UnbatchedTensor(torch.ones(2)), batch_size=[3])
    leaf["w"].requires_grad_()
    from_tensordict(leaf)["w"].sum().backward()
    assert leaf["w"].grad.sum().item() == 2


def test_a_ragged_entry_becomes_a_lazy_stack_of_views():
    td = make(ids_of(3))
    out = to_tensordict(td)
    assert isinstance(out, theirs.LazyStackedTensorDict)
    assert torch.equal(out[2]["ragged"], ragged_row(2))
    out[1]["ragged"].zero_(), out[1]["tensor"].zero_()
    assert [bool(td[i][key].any()) for key in ("ragged", "tensor") for i in (0, 1)] == [1, 0] * 2


def test_only_the_container_with_the_ragged_entry_becomes_lazy():
    td = TensorDict(a=make(ids_of(2, 3)), x=torch.ones(2), batch_size=[2])
    assert type(to_tensordict(td)) is theirs.TensorDict
    assert_close(from_tensordict(to_tensordict(td)), td)


def test_a_jagged_tensor_is_shared():
    values = torch.arange(5.0)
    jagged = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 2, 5]))
    td = from_tensordict(theirs.TensorDict(x=jagged, batch_size=[2]))
    values += 1
    assert [row.tolist() for row in td["x"].unbind()] == [[1, 2], [3, 4, 5]]


def test_ragged_rows_beyond_the_batch_dims_are_jagged_or_refused():
    td = TensorDict(x=RaggedTensor.from_list([torch.ones(1), torch.ones(2)]))
    assert_close(from_tensordict(to_tensordict(td)), td)
    with pytest.raises(ValueError, match=r"\('a', 'x'\).*padded"):
        to_tensordict(TensorDict(a={"x": RaggedTensor.from_list([torch.eye(1), torch.eye(2)])}))


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("lengths", [(2, 2, 2), (1, 0, 2)], ids=["even", "uneven"])
def test_a_lazy_stack_is_joined(lengths, dim):
    rows = [{"a": {"x": torch.rand(2, n)}, "s": str(i)} for i, n in enumerate(lengths)]
    lazy = theirs.lazy_stack([theirs.TensorDict(row, [2]) for row in rows], dim)
    td = from_tensordict(lazy)
    assert_close(td, tdinterop.lazy_stack([TensorDict(row, [2]) for row in rows], dim))
    assert isinstance(td["a", "x"], Tensor if len(set(lengths)) == 1 else RaggedTensor)


@pytest.mark.parametrize(("holder", "lacking"), [(0, 1), (2, 0)])
def test_a_key_that_only_some_members_have_is_named(holder, lacking):
    members = [theirs.TensorDict(b={"x": torch.ones(1)}) for _ in range(3)]
    members[holder]["b", "odd"] = torch.ones(1)
    with pytest.raises(KeyError, match=rf"'a', 'b', 'odd'.*member {lacking} lacks"):
        from_tensordict(theirs.TensorDict(a=theirs.lazy_stack(members), batch_size=[3]))


def test_a_lazy_stack_with_no_members_has_no_rows():
    lazy = theirs.lazy_stack([theirs.TensorDict(x=torch.ones(1))])[:0]
    assert from_tensordict(lazy).batch_size == (0,)


def test_tensorclasses_convert_both_ways():
    mean = torch.rand(2, 3)
    track = Track(point=Point(mean=mean, batch_size=[2]), scale=2.0, batch_size=[2])
    out = to_tensordict(track, into=TheirTrack)
    assert (type(out), type(out.point), out.scale, out.extra) == (TheirTrack, TheirPoint, 2, None)
    assert out.point.get("mean") is mean
    assert_close(from_tensordict(out, into=Track), track)
    plain = TensorDict(point={"mean": mean}, scale=NonTensorData(2.0), batch_size=[2])
    assert_close(from_tensordict(out), plain)
    assert from_tensordict(theirs.lazy_stack([out, out]), into=Track).batch_size == (2, 2)
    assert to_tensordict(plain.exclude("scale"), into=TheirTrack).scale == 1


def test_a_tensorclass_may_hold_ragged_rows():
    td = TensorDict(point={"mean": torch.ones(2)}, extra=[[1.0], [2.0, 3.0]], batch_size=[2])
    out = to_tensordict(td, into=TheirTrack)
    assert (type(out[1].point), out[1].extra.tolist(), out[1].scale) == (TheirPoint, [2, 3], 1)
    assert_close(from_tensordict(out).exclude("scale"), td)


def test_keys_must_be_the_fields():
    td = TensorDict(point={"mean": torch.ones(1), "odd": torch.ones(1)})
    with pytest.raises(KeyError, match=r"'point', 'odd'.*TheirPoint"):
        to_tensordict(td, into=TheirTrack)
    with pytest.raises(KeyError, match=r"'point', 'odd'.*Point"):
        from_tensordict(to_tensordict(td), into=Track)
    with pytest.raises(KeyError, match=r"'mean'.*needs this field"):
        to_tensordict(TensorDict(), into=TheirPoint)


@pytest.mark.parametrize("kinds", [["tensor", "nested"], ["nested", "ragged"]], ids=str)
@pytest.mark.parametrize("device", [None, "cpu", "meta"])
@pytest.mark.parametrize("locked", [None, "nested", "all"])
def test_device_and_locks_are_kept(kinds, device, locked):
    td = TensorDict(make(ids_of(3), kinds), device=device, lock=locked == "all")
    if locked == "nested":
        td["nested"].lock_()
    out = to_tensordict(td)
    for result in (out, from_tensordict(out)):
        assert result.device == td.device
        assert (result.is_locked, result["nested"].is_locked) == (locked == "all", bool(locked))


def test_the_result_has_keys_and_a_lock_of_its_own():
    source = theirs.TensorDict(a={"x": torch.ones(1)}, lock=True)
    from_tensordict(source).unlock_().set(("a", "y"), torch.ones(1))
    assert (list(source["a"].keys()), source.is_locked) == (["x"], True)


def test_a_sub_tensordict_gives_its_rows():
    kinds = [kind for kind in EVEN if kind != "subclass"]
    source = to_tensordict(make(ids_of(3), kinds))
    td = from_tensordict(source._get_sub_tensordict(slice(1, None)))
    check(td, ids_of(3)[1:], kinds)
    assert td["tensor"].data_ptr() == source["tensor"][1].data_ptr()


def test_params_stay_the_same_parameters():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    td = from_tensordict(theirs.from_module(model, as_module=True))
    assert td["0", "weight"] is model[0].weight
    assert td["1", "running_mean"].data_ptr() == model[1].running_mean.data_ptr()
    assert_close(td, TensorDict.from_module(model))


def test_a_saved_directory_becomes_a_file(tmp_path):
    td = make(ids_of(3), ["tensor", "nested", "column", "whole"])
    to_tensordict(td).memmap(tmp_path / "old")
    mapped = from_tensordict(theirs.load_memmap(tmp_path / "old"))
    assert type(mapped["tensor"]) is Tensor
    mapped.save(tmp_path / "new.safetensors")
    assert_close(tdinterop.load(tmp_path / "new.safetensors"), td)
    mapped["tensor"].zero_()
    assert not theirs.load_memmap(tmp_path / "old")["tensor"].any()


def test_specs_and_nulls_are_refused_unless_dropped():
    td = TensorDict(batch_size=[2])
    td.set(("a", "kind"), [1, 0], spec=Spec("categorical", labels=["x", "y"]))
    td.set("count", [3, 4], valid=[True, False])
    with pytest.raises(ValueError, match=r"\('a', 'kind'\) has a spec.*drop_specs"):
        to_tensordict(td, drop_nulls=True)
    with pytest.raises(ValueError, match=r"'count' has nulls.*drop_nulls"):
        to_tensordict(td, drop_specs=True)
    out = to_tensordict(td, drop_specs=True, drop_nulls=True)
    assert (out["a", "kind"].tolist(), out["count"].tolist()) == ([1, 0], [3, 0])
    assert to_tensordict(td[:1].select("count"))["count"].tolist() == [3]
    with pytest.raises(ValueError, match="the container has a spec"):
        to_tensordict(TensorDict().set_spec(Spec(attrs={"title": "t"})))


def test_wrong_arguments_are_refused():
    for source in ({}, TensorDict(), theirs.NonTensorStack("a"), theirs.TensorDict):
        with pytest.raises(TypeError, match="a container of tensordict's"):
            from_tensordict(source)
    with pytest.raises(TypeError, match="a tdinterop container"):
        to_tensordict(theirs.TensorDict())
    with pytest.raises(TypeError, match="as into"):
        from_tensordict(theirs.TensorDict(), into=TheirPoint)
    with pytest.raises(TypeError, match="as into"):
        to_tensordict(TensorDict(), into=Point)


def test_the_manual_runs(tmp_path):
    assert run_page(ROOT / "docs" / "adapters" / "tensordict.md", tmp_path) == []


@pytest.mark.parametrize("entries", [{}, {"ragged": [torch.ones(1), torch.ones(2)]}])
def test_fields_may_hide_methods(entries):
    td = hiding.plain([0, 1], text=["a", "b"], **entries)
    other = to_tensordict(hiding.hide(td))
    assert_close(from_tensordict(other), td)
    assert_close(from_tensordict(other, into=hiding.Hiding), hiding.Hiding(td))
