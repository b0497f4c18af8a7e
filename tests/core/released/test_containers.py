"""Containers that release 0.1.0 stored open for good, and join with fresh ones."""

import datetime as dt
import pickle
import shutil
from decimal import Decimal
from fractions import Fraction

import pytest
import release_0_1 as made
import torch
from release_0_1 import CONTAINERS, DATA, unpickle

import tdinterop
from tdinterop import NonTensorData, NonTensorStack, RaggedTensor, TensorDict, UnbatchedTensor
from tdinterop.testing import assert_close

# What `decode(key)` gives, written out so that a fault in making fresh data hides nothing.
KINDS = {"x": [1, 2, 3], "text": ["één", "", "three"], "tokens": [[1, 2, 3], [], [4]]}
KINDS["species"] = ["Gentoo", "Adelie", None]
EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)
VALUES = {
    "dense": {
        "bool": [True, False, True],
        **{name: [1, 0, 2] for name in ("uint8", "int64", "bfloat16", "float64", "complex128")},
        "strided": [[0, 3], [1, 4], [2, 5]],
        "empty": [[], [], []],
        "a.b": [1, 2, 3],
        ("a", "b"): [4, 5, 6],
        "é/:": [7, 8, 9],
    },
    "ragged": {
        "tokens": [[1, 2, 3], [], [4]],
        "points": [[[1, 2]], [[3, 4], [5, 6]], []],
        "grids": [[[1, 2, 3]], [[4], [5]], [[6, 7], [8, 9]]],
        "alike": [[1], [2], [3]],
        "null_rows": [[1, 2], None, [4, 5]],
        "null_items": [[1, None], [3], [None, 5]],
        "null_both": [None, [3], [None, 5]],
    },
    "columns": {
        "text": ["één", "", "three"],
        "gaps": ["a", None, "c"],
        "mixed": [1, ("a", 2.5), {"k": [None]}],
    },
    "described": {
        "species": ["Gentoo", "Adelie", None],
        "size": [10, 20, 20],
        "seen": [EPOCH, EPOCH + dt.timedelta(minutes=1), None],
        "day": [dt.date(1970, 1, day) for day in (1, 2, 3)],
        "age": [dt.timedelta(seconds=1), None, dt.timedelta(milliseconds=1)],
        "month": [600, 601, None],
        "price": [Decimal("1.50"), Decimal("-0.01"), 0],
        "key": [[0, 1], [2, 3], [4, 5]],
        "id": [7, 8, 9],
        "features": [[1, 2], [3, 4], [5, 6]],
        "tags": [["x", "y"], ["y"], ["x"]],
        "name": ["a", "b", "c"],
    },
    "masked": {
        "ints": [1, None, 3],
        "floats": [1, None, 3],
        "items": [[0, None], [2, 3], [4, 5]],
        "both": [[0, None], None, [4, 5]],
        "text": ["a", None, "c"],
        "full": [1, 2, 3],
        "price": [Decimal("1.50"), None, Decimal("0.02")],
    },
    "nested": {
        ("steps", "v"): [[0, 1], [2, 3], [4, 5]],
        ("steps", "word"): [["a", "b"], ["c", "d"], ["e", "f"]],
        "struct": [{"a": 1, "deep": {"s": "x"}}, None, {"a": 3, "deep": {"s": "z"}}],
    },
    "grid": {
        "x": [[1, 2], [3, 4]],
        "r": [[[1], [2, 3]], [[4, 5, 6], [7]]],
        "s": [["a", "b"], ["c", "d"]],
    },
    "tied": {"encoder": [[1], [2], [3]], ("decoder", "weight"): [[1], [2], [3]]},
    "scene": {
        "point": [{"x": 1, "tag": "a"}, {"x": 2, "tag": "b"}, {"x": 3, "tag": "c"}],
        "tokens": [[1], [2, 3], [4]],
    },
    "no_rows": {key: [] for key in KINDS},
    "one_row": {key: rows[2] for key, rows in KINDS.items()},
    "gathered": {key: [rows[2], rows[0], rows[2]] for key, rows in KINDS.items()},
    "needs_pickle": {"height": [1, 2], "parts": [Fraction(1, 3), Fraction(2, 3)]},
}
# Python objects and tensor subclasses, which torch's restricted unpickler may refuse.
NOT_WEIGHTS = {"objects", "needs_pickle"}

each_form = pytest.mark.parametrize("form", ["file", "pickle", "torch"])
each_pickle = pytest.mark.parametrize("form", ["pickle", "torch"])


def opened(name, form):
    if form == "file":
        return tdinterop.load(DATA / f"{name}.safetensors", allow_pickle=name == "needs_pickle")
    if form == "torch":
        return torch.load(DATA / f"{name}.pt", weights_only=name not in NOT_WEIGHTS)
    return unpickle(name)


def same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert list(actual.keys(True)) == list(expected.keys(True))


def check(old, fresh):
    same(old, fresh)
    same(tdinterop.stack([old, fresh]), tdinterop.stack([fresh, fresh]))
    if old.batch_dims:
        same(tdinterop.cat([old, fresh]), tdinterop.cat([fresh, fresh]))
        same(tdinterop.cat([fresh, old[1:]]), tdinterop.cat([fresh, fresh[1:]]))


@each_form
@pytest.mark.parametrize("name", CONTAINERS)
def test_it_equals_and_joins_fresh_data(name, form):
    check(opened(name, form), CONTAINERS[name]())


@each_form
@pytest.mark.parametrize("name", VALUES)
def test_it_holds_the_values_written_out_here(name, form):
    old = opened(name, form)
    assert {key: old.decode(key) for key in VALUES[name]} == VALUES[name]
    if old.batch_dims:
        joined = tdinterop.cat([old, CONTAINERS[name]()])
        for key, rows in VALUES[name].items():
            assert joined.decode(key) == rows + rows


@each_form
@pytest.mark.parametrize("name", CONTAINERS)
def test_it_can_be_stored_again(name, form, tmp_path):
    old, fresh = opened(name, form), CONTAINERS[name]()
    old.save(tmp_path / "again", allow_pickle=True)
    same(tdinterop.load(tmp_path / "again", allow_pickle=True), fresh)
    same(pickle.loads(pickle.dumps(old)), fresh)


@each_form
def test_objects_keep_their_types(form):
    old = opened("objects", form)["values"]
    assert [(type(v), repr(v)) for v in old] == [(type(v), repr(v)) for v in made.values()]


@each_form
def test_whole_batch_entries(form):
    old = opened("whole", form)[1:]
    assert (old["title"], old["classes"]) == ("for all", ["cat", "dog", "fox"])
    assert old["config"] == {"rate": 0.5}
    assert (old["weights"].tolist(), old["loss"].tolist()) == ([0.5, 1.5, 2.5], 4)


@each_form
def test_specs_names_classes_and_devices(form):
    described, nested, grid = (opened(name, form) for name in ("described", "nested", "grid"))
    assert {key: described.spec(key) for key in made.specs()} == made.specs()
    assert described.spec().attrs == {"title": "described"}
    assert nested.spec("struct").attrs == {"own": 1}
    assert (nested.names, nested["steps"].names) == (["env"], ["env", "time"])
    assert (grid.names, grid.device) == (["env", None], torch.device("cpu"))
    scene = opened("scene", form)
    assert isinstance(scene, made.Scene)
    assert isinstance(scene.point, made.Point)
    assert (scene.title, scene.point.absent) == ("day", None)
    height = opened("needs_pickle", form)["height"]
    assert (type(height), height.origin) == (made.Metres, "sea level")


@each_pickle  # A file holds a copy for each key.
def test_tied_entries_stay_tied(form):
    old = opened("tied", form)
    old["encoder"][0] = 9
    assert old["decoder", "weight"].tolist() == [[9], [2], [3]]


@each_form
def test_a_stored_row_remembers_its_kinds(form):
    fresh = made.every_kind()
    same(tdinterop.stack([fresh[0], fresh[1], opened("one_row", form)]), fresh)


@each_form
def test_no_rows_join_with_some(form):
    same(tdinterop.cat([opened("no_rows", form), made.every_kind()]), made.every_kind())


def test_a_file_that_needs_pickle_is_still_refused():
    with pytest.raises(ValueError, match="allow_pickle"):
        tdinterop.load(DATA / "needs_pickle.safetensors")


def test_a_file_opens_in_part_and_into_another_class():
    same(tdinterop.load(DATA / "ragged.safetensors", keys=["grids"]), made.ragged().select("grids"))
    plain = tdinterop.load(DATA / "scene.safetensors", into=TensorDict)
    same(plain, made.scene().to_tensordict())


def test_a_streamed_file():
    old = opened("streamed", "file")
    assert old.decode("ids") == [[1, 2], [3, 4], [5]]
    assert (old["text"], old["title"]) == (["a", "b", "c"], "stream")
    assert (old.decode("label"), old.decode("first")) == (["x", "x", "y"], [1, None, 5])
    fresh = next(made.batches()).update(ids=[torch.tensor([6]), torch.tensor([7, 8])])
    joined = tdinterop.cat([old, fresh])
    assert joined.decode("ids") == [[1, 2], [3, 4], [5], [6], [7, 8]]
    assert joined.decode("label") == ["x", "x", "y", "x", "x"]


def test_a_memmap():
    check(opened("memmap", "file"), made.every_kind())


def test_a_blank_file_can_be_filled(tmp_path):
    path = shutil.copyfile(DATA / "memmap_like.safetensors", tmp_path / "blank")
    old = tdinterop.load(path, mode="r+")
    assert (old.decode("x"), old.decode("tokens")) == ([0, 0, 0], [[0, 0, 0], [], [0]])
    numbers = made.every_kind().select("x", "tokens", "species")
    old.update_(numbers)
    same(tdinterop.load(path), made.every_kind())


@pytest.mark.parametrize("protocol", range(6))
def test_each_pickle_protocol(protocol):
    old = unpickle(f"protocol{protocol}")
    assert {key: old.decode(key) for key in KINDS} == KINDS
    check(old, made.every_kind())


@each_pickle
@pytest.mark.parametrize("name", ["locked", "consolidated", "mapped"])
def test_a_container_in_another_state(name, form):
    old = opened(name, form)
    check(old, made.every_kind())
    assert not old.is_locked  # The release stored no lock.
    assert name != "consolidated" or old.is_consolidated()


@each_pickle
def test_lone_entries(form):
    old = opened("entries", form)
    kinds = [RaggedTensor, NonTensorStack, NonTensorData, UnbatchedTensor]
    assert [type(entry) for entry in old.values()] == kinds
    assert [entry.batch_size for entry in old.values()] == [(3,)] * 4
    check(TensorDict(old, [3]), TensorDict(made.entries(), [3]))


@each_pickle
def test_parameters_stay_one_object(form):
    weight, old = opened("parameters", form)
    assert old["weight"] is weight
    assert isinstance(weight, torch.nn.Parameter)
    assert (weight.tolist(), old["leaf"].tolist(), old["leaf"].requires_grad) == ([1, 2], [3], True)


@each_pickle
def test_the_state_dict_of_a_container(form):
    target = made.every_kind()
    target["x"].zero_()
    target["tokens"].values().zero_()
    target.load_state_dict(opened("state_dict", form))
    same(target, made.every_kind())
