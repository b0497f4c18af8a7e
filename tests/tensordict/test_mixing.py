"""tensordict's objects, handed to our own constructors and methods, are converted."""

from collections import namedtuple

import pytest
import tensordict as theirs
import torch
from torch import Tensor
from torch.utils.data import DataLoader

import tdinterop
from tdinterop import Collator, NonTensorData, TensorClass, TensorDict, UnbatchedTensor, collate
from tdinterop.nn import TensorDictModule, TensorDictSequential
from tdinterop.testing import assert_close

Pair = namedtuple("Pair", "first second")


@theirs.tensorclass
class Decorated:
    x: Tensor
    text: str


class Derived(theirs.TensorClass):
    x: Tensor
    text: str


class Subclass(theirs.TensorDict):
    pass


class Inner(TensorClass):
    x: Tensor
    text: str


class Outer(TensorClass):
    inner: Inner
    note: str = "none"


def fields():
    return {"x": torch.arange(6.0).view(3, 2), "text": theirs.NonTensorStack("a", "b", "c")}


def plain():
    return theirs.TensorDict(fields(), batch_size=[3], names=["row"])


FORMS = {
    "plain": plain,
    "subclass": lambda: Subclass(fields(), batch_size=[3], names=["row"]),
    "lazy": lambda: theirs.LazyStackedTensorDict(*plain().unbind(0), stack_dim_name="row"),
    "decorated": lambda: Decorated.from_tensordict(plain()),
    "derived": lambda: Derived.from_tensordict(plain()),
}


@pytest.fixture(params=FORMS)
def foreign(request):
    return FORMS[request.param]()


@pytest.fixture
def ours():
    return TensorDict(x=fields()["x"], text=["a", "b", "c"], batch_size=[3], names=["row"])


def blank():
    return TensorDict(x=torch.zeros(3, 2), text=["?"] * 3, batch_size=[3], names=["row"])


def test_as_the_source_it_gives_its_batch_size_and_names(foreign, ours):
    assert_close(TensorDict(foreign), ours)
    assert TensorDict(foreign).names == ["row"]
    assert_close(TensorDict.from_dict(foreign), ours)
    assert_close(type(ours)(foreign), ours)
    assert TensorDict(foreign, y=torch.ones(3))[1]["text"] == "b"


def test_as_a_nested_value_it_follows_the_rows(foreign, ours):
    assert_close(TensorDict(a=foreign, batch_size=[3])[1:]["a"], ours[1:])
    assert_close(TensorDict(a={"b": foreign})["a", "b"], ours)
    assert_close(TensorDict(batch_size=[3]).set("a", foreign)["a"], ours)
    assert_close(type(ours)({"a": foreign})["a"], ours)
    with pytest.raises(RuntimeError, match=r"'a'.*\[4\]"):
        TensorDict(a=foreign, batch_size=[4])


def test_in_a_list_it_is_stacked(foreign, ours):
    assert_close(TensorDict(a=[foreign] * 2, batch_size=[2])["a"], torch.stack([ours] * 2))
    assert TensorDict(a=[[foreign]] * 2, batch_size=[2, 1])["a"].batch_size == (2, 1, 3)
    for mixed in ([foreign, None], [None, foreign]):
        with pytest.raises(TypeError, match=r"'a'.*list of containers"):
            TensorDict(a=mixed, batch_size=[2])
    with pytest.raises(RuntimeError, match=r"'a'.*tuple"):
        TensorDict(a=(foreign, foreign), batch_size=[2])


@pytest.mark.parametrize("method", ["update", "update_", "copy_", "replace"])
def test_updates_take_it(foreign, ours, method):
    assert_close(getattr(blank(), method)(foreign), ours)
    assert_close(getattr(TensorDict(a=blank(), batch_size=[3]), method)({"a": foreign})["a"], ours)


def test_keys_to_update_reach_inside_it(foreign):
    td = TensorDict(a=blank(), batch_size=[3])
    td.update({"a": foreign}, keys_to_update=[("a", "text")])
    assert (td["a", "text"], td["a", "x"].sum()) == (["a", "b", "c"], 0)


def test_rows_can_be_assigned_from_it(foreign, ours):
    td, nested = blank(), TensorDict(a=blank(), batch_size=[3])
    td[:2], td[2] = foreign[:2], foreign[2]
    nested[:] = {"a": foreign, "new": foreign}
    for result in (td, nested["a"], nested["new"]):
        assert_close(result, ours)
    td[:] = foreign[1]
    assert td["text"] == ["b"] * 3
    with pytest.raises(RuntimeError, match="batch size"):
        td[:] = foreign[:2]


def test_it_is_an_operand(foreign, ours):
    assert_close(ours + foreign, ours * 2)
    assert_close(ours.apply(torch.add, foreign), ours * 2)
    assert_close(blank().where(torch.zeros(3, dtype=torch.bool), foreign), ours)


def test_a_tensorclass_takes_it(foreign, ours):
    for made in (Inner(foreign), Inner.from_tensordict(foreign), Outer(inner=foreign).inner):
        assert isinstance(made, Inner)
        assert_close(made.to_tensordict(), ours)
    assert Outer(inner=foreign, note=fields()["text"], batch_size=[3])[2].note == "c"


def test_collating_takes_samples_and_finished_batches(foreign, ours):
    rows, ours = [foreign[i] for i in range(3)], ours.rename(None)
    pair = collate([Pair(row, {"a": row}) for row in rows])
    for batch in (collate(rows), pair.first, pair.second["a"], Collator()(rows)):
        assert_close(batch, ours)
    for batch in (collate(foreign), collate(Pair(foreign, 1)).first):
        assert_close(batch.rename(None), ours)
    batches = DataLoader(rows, batch_size=2, collate_fn=Collator(into=Inner))
    assert [batch.text for batch in batches] == [["a", "b"], ["c"]]


def test_a_collator_pads_its_uneven_samples():
    samples = [theirs.TensorDict(ids=torch.ones(n), tag=theirs.NonTensorData(7)) for n in (1, 2)]
    batch = Collator(pad={"ids": 0})(samples)
    assert (batch["ids"].tolist(), batch["tag"]) == ([[1, 0], [1, 1]], [7, 7])


def test_its_wrappers_become_ours():
    weights = torch.ones(2)
    td = TensorDict(
        column=theirs.NonTensorStack("a", "b"),
        listed=[theirs.NonTensorData("a"), theirs.NonTensorData("b")],
        whole=theirs.NonTensorData([1, 2]),
        weights=theirs.UnbatchedTensor(weights),
        batch_size=[2],
    )
    expected = TensorDict(
        column=["a", "b"],
        listed=["a", "b"],
        whole=NonTensorData([1, 2]),
        weights=UnbatchedTensor(weights),
        batch_size=[2],
    )
    assert_close(td, expected)
    td[:] = {"column": theirs.NonTensorStack("c", "d")}
    assert (td[1]["column"], td[1]["weights"] is weights) == ("d", True)


def test_its_other_objects_are_kept_as_objects():
    module = theirs.nn.TensorDictModule(torch.nn.Identity(), ["a"], ["b"])
    td = TensorDict(one=module, each=[module], batch_size=[1])
    assert td["one"] is module is td[0]["each"]


def test_joining_asks_for_a_conversion(foreign):
    with pytest.raises(TypeError, match="Convert them first"):
        tdinterop.stack([foreign, foreign])


def test_modules_do_not_misread_the_other_librarys_containers():
    with pytest.raises(TypeError, match="tensordict's"):
        TensorDictModule(lambda x: x * 2, ["x"], ["y"])(theirs.TensorDict(x=torch.ones(2)))
    with pytest.raises(TypeError, match="to_tensordict"):
        TensorDictSequential(theirs.nn.TensorDictModule(torch.neg, ["x"], ["y"]))
