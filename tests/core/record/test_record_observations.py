"""Observations as an environment gives them."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

from tdinterop import RecordTensor, Spec, TensorClass, TensorDict
from tdinterop.record import ShapedTensor
from tdinterop.testing import assert_close


def record(value, **options):
    return RecordTensor(nn.Module(), "obs", 1, 3, value, **options)


def observe(step, *batch):
    pose = np.full((*batch, 2), step, np.float32)
    goal = {"cell": np.full(batch, step), "seen": np.full(batch, step % 2 == 1)}
    return OrderedDict(pose=pose, goal=goal)


WRITES = {
    "push": lambda rec, obs: rec.push(obs(1)),
    "latest": lambda rec, obs: setattr(rec, "latest", obs(1)),
    "write": lambda rec, obs: rec.write(obs(1), 2),
    "insert": lambda rec, obs: rec.insert(obs(1), 1.0),
    "reset": lambda rec, obs: rec.reset(obs(1)),
    "reset some": lambda rec, obs: rec.reset(obs(1), where=np.array([True, False, True])),
    "writerange": lambda rec, obs: rec.writerange(obs(1, 2)),
    "value": lambda rec, obs: setattr(rec, "value", obs(1, 3)),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("form", ["dict", "array"])
def test_each_write_does_as_with_tensors(form, write):
    def given(step, *more):
        obs = observe(step, 3, *more)
        return obs if form == "dict" else obs["goal"]["cell"]

    def converted(step, *more):
        obs = given(step, *more)
        return TensorDict(obs, [3, *more]) if form == "dict" else torch.tensor(obs)

    actual, expected = record(given(0), constraints={0: 3}), record(converted(0))
    write(actual, given)
    write(expected, converted)
    assert_close(actual.history(), expected.history())
    assert actual.history().decode() != record(converted(0)).history().decode()


def test_the_first_push_allocates_with_the_dims_that_constraints_name():
    one, many = record(None), record(None, constraints={0: 4})
    one.push(observe(1) | {"reward": 0.5, "done": False})
    many.push(observe(1, 4))
    assert (one.shape, many.shape) == ((), (4,))
    assert one.peek().select("reward", "done").decode() == {"reward": 0.5, "done": False}
    assert_close(many.peek(), TensorDict(observe(1, 4), [4]))
    assert ShapedTensor(nn.Module(), "s", np.ones(2)).value.tolist() == [1, 1]


def test_an_array_that_the_environment_reuses_is_copied():
    frame = np.arange(4.0)
    rec = record(frame)
    frame += 1
    rec.push(frame)
    frame.flags.writeable = False
    rec.push(frame[::-1])
    assert rec.readrange(3).T.tolist() == [[0, 1, 2, 3], [1, 2, 3, 4], [4, 3, 2, 1]]


def test_pythons_numbers_are_neither_rounded_nor_promote_floats():
    rec = record({"time": np.float64(0), "small": np.float16(0), "reward": 0})
    rec.push({"time": 1e9 + 0.1, "small": 0.5, "reward": 0.5})
    assert rec.peek().decode() == {"time": 1e9 + 0.1, "small": 0.5, "reward": 0.5}
    assert rec.peek()["small"].dtype == torch.half
    bare = record(np.int64(0))
    bare.push(3)
    assert bare.peek() == 3


class State(TensorClass):
    gait: torch.Tensor
    legs: TensorDict


def test_a_dict_takes_the_records_class_labels_and_nested_dims():
    first = State(
        gait=[0, 0], legs=TensorDict(x=torch.zeros(2, 4), batch_size=[2, 4]), batch_size=2
    )
    rec = record(first.set("gait", [0, 0], spec=Spec("categorical", labels=["walk", "run"])))
    for gait in (["run", "walk"], np.array(["run", "walk"]), np.array([1, 0])):
        rec.push({"legs": {"x": np.ones((2, 4), np.float32)}, "gait": gait})
        assert isinstance(rec.peek(), State)
        assert (rec.peek().decode("gait"), rec.peek().legs.shape) == (["run", "walk"], (2, 4))
    with pytest.raises(RuntimeError, match=r"'gait'.*fly"):
        rec.push({"legs": {"x": np.ones((2, 4))}, "gait": ["fly", "run"]})


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        (observe(1, 2), r"shape \[3\]"),
        (observe(1, 3) | {"pose": np.ones((3, 5))}, "'pose'"),
        (observe(1, 3) | {"goal": {"cell": np.ones(2)}}, "'goal'"),
        (observe(1, 3) | {"info": np.ones(3)}, "the keys"),
        (observe(1, 3) | {"pose": np.array(list("abc"))}, "'pose'"),
        (np.ones(3), "expected a container"),
        ((observe(1, 3), {}), "got tuple"),
    ],
)
def test_an_observation_that_does_not_fit_changes_nothing(obs, message):
    rec = record(observe(0, 3), constraints={0: 3})
    before = rec.history()
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        rec.push(obs)
    assert_close(rec.history(), before)
    assert rec.pointer == 0


@pytest.mark.parametrize("fill", [np.array([5.0, 5.0]), 5])
def test_a_reset_before_the_first_push_fills_the_history(fill):
    frames = record(None)
    frames.reset(fill)
    frames.push(np.ones(2))
    assert frames.readrange(3).tolist() == [[5, 5, 1]] * 2


def test_promoting_keeps_the_integers_that_are_there():
    counts = record(torch.tensor(20_000_001))
    counts.push(0.5)
    assert counts.readrange(2).tolist() == [20_000_001, 0.5]


@pytest.mark.parametrize(
    "write",
    [lambda r: r.push(0.5, inplace=True), lambda r: r.insert(0.5, 0), lambda r: r.reset(-1)],
)
def test_a_cast_that_changes_a_value_warns(write):
    with pytest.warns(UserWarning, match="do not fit"):
        write(record(torch.tensor(0, dtype=torch.uint8)))


def test_times_and_offsets_may_be_arrays():
    frames = record(torch.zeros(2))
    for step in (1, 2):
        frames.push(np.full(2, step, np.float32))
    frames.insert(np.full(2, 7, np.float32), np.array([2.0, 2.0]), offset=1)
    assert frames.select(np.array([0.0, 2.0])).tolist() == [2, 7]
    assert frames.readrange(1, np.array([1, 2])).tolist() == [[2], [1]]
