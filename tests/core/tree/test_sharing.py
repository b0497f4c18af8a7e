"""A write that views, shallow copies or other rows would show wrongly comes with a warning."""

import copy
import datetime
import gc
import pickle
import weakref

import pytest
import torch

import tdinterop
from tdinterop import NonTensorData, Spec, TensorClass, TensorDict

pytestmark = pytest.mark.filterwarnings("error")
MISSED = "views and shallow copies that share it"


class Row(TensorClass):
    x: torch.Tensor
    ids: tdinterop.RaggedTensor
    inner: TensorDict
    task: str


def table():
    ids = [torch.arange(1, n + 2) for n in range(4)]
    return TensorDict(x=[1, 2, 3, 4], ids=ids, inner={"y": [5, 6, 7, 8]}, task="a", batch_size=[4])


RELATIVES = {
    "slice": lambda td: td[:2],
    "row": lambda td: td[3],
    "view of a dropped view": lambda td: td[1:][1:],
    "iteration": lambda td: next(iter(td)),
    "chunk": lambda td: td.chunk(2),
    "reshape": lambda td: td.reshape(2, 2),
    "detach": lambda td: td.detach(),
    "copy": copy.copy,
    "select": lambda td: td.select("x", "ids", "inner"),
    "exclude": lambda td: td.exclude("task"),
    "flatten_keys": lambda td: td.flatten_keys(),
    "unflatten_keys": lambda td: td.flatten_keys().unflatten_keys(),
    "constructor": TensorDict,
    "class": Row.from_tensordict,
    "replace": lambda td: td.replace(task="b"),
    "update": lambda td: TensorDict(z=torch.ones(4), batch_size=[4]).update(td),
    "update of a family": lambda td: TensorDict(batch_size=[4]).copy().update(td),
    "like": lambda td: td.like(table()),
    "conform": lambda td: td.conform(table()),
    "columns": lambda td: [td.column(key) for key in td.keys(True, True)],
    "stored columns": lambda td: TensorDict({k: td.column(k) for k in td.keys(True, True)}, [4]),
}


@pytest.mark.parametrize("key", ["x", "ids", ("inner", "y"), "inner"])
@pytest.mark.parametrize("make", RELATIVES.values(), ids=RELATIVES)
def test_a_first_null_warns_while_another_container_shows_the_entry(make, key):
    td = table()
    relative = make(td)
    with pytest.raises(UserWarning, match=MISSED):
        td[1] = {key: None}
    assert td.decode() == table().decode()
    del relative
    td[1] = {key: None}
    assert td.valid(key, per="row").tolist() == [True, False, True, True]


def test_a_first_null_in_a_shallow_copy_warns_of_its_source():
    td = table()
    part = td.select("x")
    with pytest.warns(UserWarning, match=f"entry 'x'.*{MISSED}") as caught:
        part[1] = {"x": None}
    assert [warning.filename for warning in caught] == [__file__]
    assert part.decode("x") == [1, None, 3, 4]


def test_a_first_null_warns_of_what_apply_has_left_shared():
    td = table()
    same, other = td.apply(lambda t: t), td.apply(torch.neg)
    with pytest.raises(UserWarning, match=r"entry \('inner', 'y'\) gets"):
        td[1] = {"inner": {"y": None}}
    del same
    td[1] = {"inner": {"y": None}}
    assert other.decode(("inner", "y")) == [-5, -6, -7, -8]


def test_a_pickled_column_shares_nothing():
    td = table()
    column = pickle.loads(pickle.dumps(td.column("x")))
    td[1] = {"x": None}
    assert column.tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("values", "spec"),
    [
        (["a", "b", "a"], Spec("categorical")),
        ([datetime.datetime(2020, 1, day) for day in (1, 2, 3)], Spec("datetime", unit="s")),
    ],
)
def test_a_null_label_or_time_needs_no_mask_so_all_see_it(values, spec):
    td = TensorDict(batch_size=[3]).set("x", values, spec=spec).share_memory_()
    view = td[1:]
    td[1] = {"x": None}
    view[1] = {"x": None}
    assert (td.decode("x"), view.decode("x")) == ([values[0], None, None], [None, None])
    view[0] = {"x": values[1]}
    assert td.valid("x").tolist() == [True, True, False]


def test_a_first_null_in_shared_memory_names_the_fix():
    with pytest.raises(RuntimeError, match=r"shared memory.*valid=, before it is shared"):
        TensorDict(x=[1, 2], batch_size=[2]).share_memory_()[0] = {"x": None}
    td = TensorDict(batch_size=[2]).set("x", [1, 2], valid=True).share_memory_()
    td[0] = {"x": None}
    assert td.decode("x") == [None, 2]


def test_maths_in_place_warns_only_of_the_users_own_views():
    nulls = TensorDict(batch_size=[2]).set("x", [1.0, 1.0], valid=[True, False])
    td = TensorDict(x=[1.0, 2.0], batch_size=[2])
    td += nulls
    assert td.decode("x") == [2, None]
    td = TensorDict(x=[1.0, 2.0], batch_size=[2])
    view = td[1:]
    with pytest.raises(UserWarning, match=MISSED):
        td += nulls
    assert view.decode("x") == [2]


def test_a_new_whole_batch_value_warns_of_views():
    td = table()
    view = td[:2]
    with pytest.raises(UserWarning, match=f"entry 'task'.*{MISSED}"):
        td.update_({"x": [0, 0, 0, 0], "task": "b"})
    assert view.decode() == table()[:2].decode()


def test_containers_that_share_nothing_of_the_entry_get_no_warning():
    td = table()
    others = [td.clone(), td[[0, 1]], td.exclude("x"), td["inner"], td.replace(x=td["x"] + 1)]
    td[0] = {"x": None}
    assert td.decode("x") == [None, 2, 3, 4]
    assert others[0].decode("x") == [1, 2, 3, 4]


def test_parts_of_a_dropped_container_warn_only_if_they_overlap():
    first, second = table().chunk(2)
    first[0] = {"x": None, "ids": None}
    assert (first.decode("x"), second.decode("x")) == ([None, 2], [3, 4])
    td = table()
    first, second = td[:3], td[2:]
    del td
    with pytest.raises(UserWarning, match=MISSED):
        first[2] = {"x": None}


def test_a_mask_from_the_start_is_shared():
    td = TensorDict(batch_size=[3]).set("x", [1, 2, 3], valid=True)
    view, shallow = td[1:], td.copy()
    td[1] = {"x": None}
    assert (view.decode("x"), shallow.decode("x")) == ([None, 3], [1, None, 3])


def test_views_are_not_kept_alive_and_leave_nothing_behind():
    td = TensorDict(x=torch.arange(8), batch_size=[8])
    first = weakref.ref(td[0])
    before = len(gc.get_objects())
    for _ in range(5000):
        td[0], td.copy(), td.unbind(0)
    assert first() is None
    assert len(gc.get_objects()) - before < 200


@pytest.mark.parametrize("key", ["bonus", ("inner", "bonus"), ("info", "bonus")])
def test_a_key_that_comes_late_warns_of_its_zeros(key):
    td = table()
    with pytest.warns(UserWarning, match="'bonus'.* is new.*not nulls"):
        td[2] = {"x": 0, key: 9}
    assert td.decode(key) == [0, 0, 9, 0]
    td = table().set(key, torch.zeros(4, dtype=torch.long), valid=False)
    td[2] = {"x": 0, key: 9}
    assert td.decode(key) == [None, None, 9, None]


def test_making_room_gets_no_warning():
    buffer = TensorDict(batch_size=[3])
    buffer[0] = {"x": 1, "task": tdinterop.NonTensorData("a")}
    buffer[1] = {"score": 0.5}
    buffer[2] = {"x": 3, "note": "late"}
    buffer[:] = {"x": [4, 5, 6], "z": [7, 8, 9]}
    assert (buffer.decode("score"), buffer.decode("note")) == ([0, 0.5, 0], [None, None, "late"])


@pytest.mark.parametrize("value", [1.0, 2, True, {"k": 4.0}])
def test_numbers_after_a_first_none_warn_that_they_stay_objects(value):
    buffer = TensorDict(batch_size=[3])
    buffer[0] = {"x": 1, "r": None}
    buffer[1] = {"x": 1, "r": None}
    with pytest.raises(UserWarning, match="entry 'r' has only held None"):
        buffer[2] = {"x": 1, "r": value}
    with pytest.raises(UserWarning, match="entry 'r' has only held None"):
        buffer[1:] = {"r": [None, value]}
    with pytest.raises(RuntimeError, match=r"begins with None.*valid=False"):
        buffer[2] = {"r": torch.tensor(1.0)}
    buffer[2] = {"r": NonTensorData(value)}
    buffer[1] = {"r": value}
    assert buffer["r"] == [None, value, value]


def test_labels_warn_when_they_are_written_as_bare_codes():
    row = TensorDict(batch_size=[1]).set("c", ["win"], spec=Spec("categorical"))
    buffer = TensorDict(c=[7, 7], batch_size=[2])
    with pytest.raises(UserWarning, match="rows of a categorical"):
        buffer[:1] = row
    assert buffer.decode("c") == [7, 7]
    buffer[:1] = {"c": row["c"]}
    assert buffer.decode("c") == [0, 7]
    buffer.set("c", [None, None], spec=Spec("categorical", labels=["loss", "win"]))
    buffer[:1] = row
    assert buffer.decode("c") == ["win", None]
