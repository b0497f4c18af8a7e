"""What `install()` puts in tensordict's place, where tensordict is no oracle."""

import copy
import dataclasses
import pickle
from typing import Generic, TypeVar

import numpy as np
import pytest
import torch
from rows import KINDS, check, ids_of, make
from stand_in import lib
from torch import Tensor
from versions import needs_compiler

import tdinterop

X = torch.tensor([1.0, 2.0])


@lib.tensorclass
class Step:
    obs: Tensor
    extra: dict[str, Tensor] | None = None
    name: str = "step"


class Wrapping(lib.TensorClass):
    inner: lib.TensorDict


def everything():
    return lib.TensorDict(make(ids_of(3)))


def test_our_own_classes_read_as_before():
    td = tdinterop.TensorDict(everything())
    assert type(td["ragged"]) is tdinterop.RaggedTensor
    assert td["ragged"].is_nested
    assert td.get("column")[0] == "row 0"
    assert not hasattr(td.get("whole"), "shape")


def test_every_entry_with_rows_is_a_tensor_or_wrapped():
    for td in (everything(), everything()[0], everything()[[2, 0]]):
        for value in td.exclude("unbatched").values(True, True):
            assert isinstance(value, Tensor) or lib.is_non_tensor(value)


def test_rows_that_torch_has_no_layout_for_stay_ragged():
    assert type(everything()[None]["ragged"]) is tdinterop.RaggedTensor


def test_what_is_handed_out_can_be_stored_again():
    td = everything()
    for cls in (lib.TensorDict, tdinterop.TensorDict):
        check(tdinterop.TensorDict(cls(dict(td.items()), [3])).flip(0), ids_of(3).flip(0), KINDS)


def test_writes_to_what_is_handed_out_reach_the_container():
    td = everything()
    td.get("column")[1] = "new"
    td["ragged"].values().zero_()
    assert td["column"] == ["row 0", "new", "row 2"]
    assert not td[2]["ragged"].any()


def test_both_tensordicts_join_and_are_instances():
    ours = make(ids_of(3))
    assert isinstance(ours, lib.TensorDictBase)
    check(torch.cat([ours, everything()]), ids_of(3).repeat(2), KINDS)
    assert not isinstance(ours, type("Sub", (lib.TensorDict,), {}))


def test_the_class_survives_pickles_copies_and_files(tmp_path):
    td = everything().exclude("subclass")
    td.save(tmp_path / "ours", num_threads=4)
    tdinterop.TensorDict(make(ids_of(3))).exclude("subclass").save(tmp_path / "plain")
    torch.save(td, tmp_path / "torch")
    copies = [pickle.loads(pickle.dumps(td)), copy.deepcopy(td), td.consolidate(num_threads=4)]
    copies += [lib.load(tmp_path / name) for name in ("ours", "plain")]
    for other in [*copies, torch.load(tmp_path / "torch"), td.to("cpu", num_threads=4)]:
        assert other["ragged"].layout is torch.jagged
        assert other["nested"].get("tag")[0, 0].data == "0.0"
        assert lib.assert_close(other, td)


def test_a_tensorclass_travels(tmp_path):
    step = Step(X, {"a": X}, batch_size=[2])
    step.save(tmp_path / "file")
    rows = torch.utils.data.default_collate
    copies = [pickle.loads(pickle.dumps(step)), Step.load(tmp_path / "file"), copy.deepcopy(step)]
    copies += [type(step)(dict(step.items())), Step(step), dataclasses.replace(step)]
    for other in [*copies, tdinterop.collate(list(step)), rows([step[0], step[1]])]:
        assert isinstance(other, Step)
        assert other[1].extra["a"] == 2


def test_a_dict_with_rows_follows_them_after_post_init():
    assert Step(X, {"a": X}, batch_size=[2])[[1, 0]].extra["a"].tolist() == [2, 1]
    with pytest.raises(RuntimeError, match="would be one object"):
        Step((X, X), batch_size=[2])


def test_a_container_by_position_is_the_first_field_unless_that_is_in_doubt():
    assert Wrapping(lib.TensorDict(a=X)).inner["a"] is X
    doubtful = lib.TensorDict(inner={"a": X})
    with pytest.raises(TypeError, match="from_tensordict"):
        Wrapping(doubtful)
    assert Wrapping.from_tensordict(doubtful).inner["a"] is X


def test_super_works_in_a_decorated_class():
    class Named:
        def describe(self):
            return "named"

    @lib.tensorclass
    class Child(Named, Step):
        def __init__(self, rows):
            super().__init__(torch.ones(rows), batch_size=[rows])

        def describe(self):
            return f"{super().describe()} {self.name}"

    assert Child(3)[1:].describe() == "named step"
    assert Child(3).batch_size == (3,)
    with pytest.raises(AttributeError, match="indexing would lose it"):
        Child(3).other = X


def test_a_frozen_dataclass_stays_frozen_and_can_derive_fields():
    @lib.tensorclass
    @dataclasses.dataclass(frozen=True)
    class Pair:
        x: Tensor
        y: Tensor = dataclasses.field(init=False)

        def __post_init__(self):
            object.__setattr__(self, "y", self.x * 2)

    assert Pair(X, batch_size=[2])[1].y == 4
    with pytest.raises(dataclasses.FrozenInstanceError):
        Pair(X).clone().x = X


def test_a_generic_class_takes_types():
    T = TypeVar("T")

    class Box(lib.TensorClass, Generic[T]):
        x: T

    assert Box[Tensor](X).x is X


def test_a_field_may_have_the_name_of_a_newer_method():
    class Old(tdinterop.TensorClass):
        numpy: Tensor
        tolist: Tensor
        backward: Tensor
        round: int
        load: str = "light"

    old = Old(numpy=X, tolist=X, backward=X, round=3, batch_size=[2])
    row = copy.deepcopy(torch.cat([old, old]))[3]
    assert (row.numpy, row.tolist, row.backward, row.round, row.load) == (2, 2, 2, 3, "light")
    assert torch.round(old / 3).numpy.tolist() == [0, 1]


@needs_compiler
def test_they_compile_in_one_graph():
    def work(td, step):
        return lib.TensorDict(y=td["x"] + step.obs, batch_size=[2])[:1], Step(td.get("x"))

    td, step = lib.TensorDict(x=X, batch_size=[2]), Step(X, batch_size=[2])
    first, second = torch.compile(work, backend="eager", fullgraph=True)(td, step)
    assert (first["y"].tolist(), second.obs.tolist()) == ([2], [1, 2])


def test_the_setting_that_we_have_is_accepted():
    switches = [(lib.set_lazy_legacy, False), (lib.set_list_to_stack, True)]
    switches += [(lib.set_capture_non_tensor_stack, True), (lib.set_get_defaults_to_none, True)]
    for switch, setting in switches:
        switch(setting).set()
        with switch(setting):
            assert switch(setting)(lambda: 3)() == 3
        with pytest.raises(ValueError, match="has only"):
            switch(not setting)
    assert (lib.lazy_legacy(), lib.list_to_stack()) == (False, True)


def kept(value):
    cls = lib.tensorclass(type("Kept", (), {"__annotations__": {"x": Tensor}}), nocast=True)
    return cls(value, batch_size=[2])


REFUSED = [
    lambda td: lib.from_module(torch.nn.Linear(1, 1), use_state_dict=True),
    lambda td: lib.from_modules(torch.nn.Linear(1, 1), lazy_stack=True),
    lambda td: lib.pad(td, [0, 1], inplace=True),
    lambda td: lib.pad(td.int(), [0, 1], 0.5),
    lambda td: lib.pad_sequence([td.replace(masks=X)], return_mask=True),
    lambda td: lib.TensorClass["frozne"],
    lambda td: lib.TensorClass["autocast", "nocast"],
    lambda td: lib.tensorclass(type("A", (), {}), skip_post_init_on_rebuild=False),
    lambda td: lib.tensorclass(type("A", (), {}), slots=True),
    lambda td: Step(X, obs=X),
    lambda td: kept(np.ones(2)),
    lambda td: td.consolidate(inplace=True),
    lambda td: td.update(td[:1], update_batch_size=True),
    lambda td: td.update(td, is_leaf=lambda cls: True),
    lambda td: td.update(input_dict_or_td={"y": X}),
    lambda td: td.lock_().update({"y": X}, ignore_lock=True),
    lambda td: td.int().set_at_("x", 0.5, 0),
    lambda td: td.update_at_({"y": X[0]}, 0),
    lambda td: td.copy().set("x", X, valid=[True, False]).numpy(),
    lambda td: td.copy().set("x", X, valid=[True, False]).tolist(),
    lambda td: torch.std(td, 0, False),
    lambda td: torch.add(X, td),
    lambda td: torch.sum(td, dtype=torch.float64),
]


@pytest.mark.parametrize("call", REFUSED)
def test_what_cannot_be_honoured_is_refused(call):
    td = lib.TensorDict(x=X.clone(), batch_size=[2])
    with pytest.raises((TypeError, ValueError, RuntimeError, KeyError)):
        call(td)
    assert td.to_dict(convert_tensors=True) == {"x": [1, 2]}


def test_options_of_update_that_change_nothing_are_no_entries():
    td = tdinterop.TensorDict(a=X)
    td.update(tdinterop.TensorDict(b=X), update_batch_size=True, ignore_lock=True, is_leaf=X)
    assert list(td.keys()) == ["a", "b", "is_leaf"]


def test_padding_keeps_every_kind_with_its_rows():
    padded = tdinterop.TensorDict(lib.pad(everything(), [1, 2], 7))
    check(padded[1:4], ids_of(3), KINDS)
    assert (padded["column"][0], padded["ragged"].lengths[0]) == (None, 0)
    assert (padded[4:]["nested", "x"] == 7).all()


ARGUMENTS = {
    **dict.fromkeys(["add", "sub", "mul", "div", "pow", "clamp", "clamp_min", "clamp_max"], (2,)),
    **dict.fromkeys(["clamp_", "clamp_min_", "clamp_max_"], (2,)),
    **dict.fromkeys(["sum", "mean", "prod", "std", "var", "amax", "amin"], (1,)),
    **dict.fromkeys(["all", "any", "logsumexp", "softmax"], (1,)),
    **dict.fromkeys(["maximum", "minimum", "max", "min"], (torch.tensor(1),)),
    **dict.fromkeys(["transpose", "movedim"], (0, 1)),
    **dict.fromkeys(["repeat_interleave", "roll", "chunk", "tensor_split"], (2, 1)),
    "lerp": (torch.tensor(1.0), 0.5),
    "reshape": ((3, 2),),
    "unflatten": (1, (3, 1)),
    "flip": ((0,),),
    "narrow": (1, 1, 2),
    "index_select": (0, torch.tensor([1])),
    "masked_select": (torch.eye(2, 3).bool(),),
    "masked_fill": (torch.eye(2, 3).bool(), 7),
}
# Those of torch mean something else, or have tests of their own.
OTHERS = {"select", "empty", "save", "load", "fill_", "cat", "stack", "where", "gather", "clone"}
OTHERS |= {"split", "unbind", "flatten", "squeeze", "unsqueeze", "permute", "device", "dtype"}
FUNCTIONS = [name for name in dir(tdinterop.TensorDict) if name[0] != "_" and name not in OTHERS]


@pytest.mark.parametrize("name", [n for n in FUNCTIONS if callable(vars(torch).get(n))])
def test_torchs_function_does_what_it_does_to_a_tensor(name):
    x, args = ids_of(2, 3) / 2 + 0.25, ARGUMENTS.get(name, ())
    result = getattr(torch, name)(tdinterop.TensorDict(x=x.clone(), batch_size=[2, 3]), *args)
    if name != "numel":
        result = tuple(part["x"] for part in result) if type(result) is tuple else result["x"]
    torch.testing.assert_close(result, getattr(torch, name)(x, *args))


@pytest.mark.parametrize("call", ["float", "float32", "contiguous"])
def test_a_call_that_changes_nothing_gives_a_new_container(call):
    td = lib.TensorDict(x=X, batch_size=[2])
    getattr(td, call)()["x"] = X + 1
    assert td["x"] is X


def test_numbers_in_fields_stack_to_tensors():
    @lib.tensorclass
    class Reward:
        value: float
        done: bool

    rewards = torch.stack([Reward(1.5, False), Reward(2.5, True)])
    assert ((rewards.value * 2).tolist(), rewards.done.dtype) == ([3, 5], torch.bool)


def test_a_clone_has_its_own_objects():
    td = lib.TensorDict(inner={"rows": [{"a": 1}, {"a": 2}]}, batch_size=[2])
    td.clone()["inner", "rows"][0]["a"] = 9
    assert td["inner", "rows"] == [{"a": 1}, {"a": 2}]


def test_a_folder_that_exists_takes_the_file(tmp_path):
    td = lib.TensorDict(x=X, batch_size=[2]).memmap(tmp_path, copy_existing=True, num_threads=2)
    td[0] = {"x": 7.0}
    assert lib.load_memmap(tmp_path)["x"].tolist() == [7, 2]
    with pytest.raises(FileExistsError):
        td.save(tmp_path, existsok=False)
