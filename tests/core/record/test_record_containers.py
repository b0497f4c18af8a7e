"""A record of containers, whose entries stay together under one pointer."""

import hiding
import pytest
import torch
from torch import Tensor, nn, tensor

from tdinterop import (
    NonTensorData,
    RecordTensor,
    Spec,
    TensorClass,
    TensorDict,
    UnbatchedTensor,
    record,
)
from tdinterop.testing import assert_close

GAITS = Spec("categorical", labels=["stand", "walk", "run"])
CLOCK = Spec("datetime", unit="ns")
METRES = Spec(attrs={"units": "m"})
EPOCH = 2**60  # More than a float64 counts exactly.


class Legs(TensorClass):
    down: Tensor


class Robot(TensorClass):
    position: Tensor
    gait: Tensor
    clock: Tensor
    legs: Legs


def robot(step, batch=(3,)):
    ids = torch.full(batch, step)
    td = TensorDict(batch_size=batch, names=["env", "agent"][: len(batch)])
    td.set("position", ids[..., None] + tensor([0.0, 10, 20]), spec=METRES)
    td.set("gait", ids % 3, spec=GAITS)
    td.set("clock", ids + EPOCH, spec=CLOCK)
    td["legs"] = Legs(down=(ids[..., None] % 2 == 0).expand(*batch, 2), batch_size=[*batch, 2])
    return Robot.from_tensordict(td)


def six(batch=(3,), owner=None):
    ring = RecordTensor.create(owner or nn.Module(), "ring", 1, 4, robot(0, batch))
    for step in range(1, 7):
        ring.push(robot(step, batch))
    return ring


def same(got, expected):
    assert_close(got, expected)
    assert isinstance(got, Robot)
    assert isinstance(got.legs, Legs)
    assert [got.spec(key) for key in ("position", "gait", "clock")] == [METRES, GAITS, CLOCK]


@pytest.mark.parametrize("batch", [(), (0,), (1,), (3,), (4, 2)])
def test_reads_keep_class_specs_and_names_with_time_last(batch):
    ring = six(batch)
    same(ring.peek(), robot(6, batch))
    assert (ring.shape, ring.peek().names) == (batch, robot(0, batch).names)
    expected = torch.stack([robot(step, batch) for step in (4, 5, 6)], len(batch))
    expected.names = [*robot(0, batch).names, "time"]
    for offset in (1, torch.ones(batch, dtype=torch.long)):
        window = ring.readrange(3, offset)
        same(window, expected)
        other = six(batch)
        other.writerange(window, offset * 0)
        same(other.readrange(3, 0), expected)
    same(ring.select(tensor([2.0, 1, 0]).expand(*batch, 3), record.interp_linear), expected)
    same(ring.value[1], robot(6, batch))


def test_floats_interpolate_and_the_rest_takes_the_nearest_sample():
    late = six().select(tensor([0.25, 1.0, 1.75]), record.interp_linear)
    assert late.position.tolist() == [[5.75, 15.75, 25.75], [5, 15, 25], [4.25, 14.25, 24.25]]
    assert (late.decode("gait"), (late.clock - EPOCH).tolist()) == (
        ["stand", "run", "walk"],
        [6, 5, 4],
    )
    assert late.legs.down[:, 0].tolist() == [True, False, True]
    assert six().select(0.25, record.interp_previous).clock[0] == EPOCH + 6


@pytest.mark.parametrize("time", [0.25, torch.full((3,), 0.25)])
def test_insert_extrapolates_floats_alone(time):
    ring = six()
    ring.insert(robot(9), time, record.extrap_linear_backward, offset=1)
    window = ring.readrange(2)[0]
    assert (window.position[:, 0].tolist(), (window.clock - EPOCH).tolist()) == ([18, 6], [5, 9])


def test_a_reset_row_has_null_codes_and_times_or_the_given_observation():
    ring = six()
    ring.reset(where=tensor([True, False, False]))
    ring.reset(robot(7), where=tensor([False, False, True]))
    assert ring.readrange(4).decode("gait") == [
        [None] * 4,
        ["stand", "walk", "run", "stand"],
        ["walk"] * 4,
    ]
    assert ring.read(0).position[:, 0].tolist() == [0, 3, 7]
    assert ring.peek().valid("clock").tolist() == [False, True, True]


def test_slots_that_were_never_written_have_no_label():
    ring = RecordTensor(nn.Module(), "ring", 1, 2, None)
    ring.push(robot(1))
    ring.duration = 3
    assert ring.history()[0].decode("gait") == [None, None, "walk"]


def test_other_labels_are_recoded_and_keys_may_come_in_any_order():
    ring, obs = six(), robot(7).to_tensordict()
    del obs["gait"]
    obs.set("gait", tensor([0, 1, -1]), spec=GAITS.replace(labels=["run", "stand"]))
    ring.push(obs)
    assert ring.peek().decode("gait") == ["run", "stand", None]
    ring.push(obs.set("gait", tensor([1, 1, 2])))
    assert ring.peek().decode("gait") == ["walk", "walk", "run"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda td: td.set("gait", [0, 0, 0], spec=GAITS.replace(labels=["fly"])), "gait.*fly"),
        (lambda td: td.set("gait", [0, 0, 3]), "gait"),
        (lambda td: td.set("gait", [0, 0, 0.5]), "gait"),
        (lambda td: td.set("clock", [0, 0, 0], spec=CLOCK.replace(unit="s")), "clock.*unit"),
        (lambda td: td.set(("legs", "down"), torch.ones(3, 2, 1)), r"\('legs', 'down'\)"),
        (lambda td: td.set(("legs", "down"), torch.ones(3, 2), spec=METRES), "no spec.*down"),
        (lambda td: td.set("legs", torch.ones(3, 2)), "container at 'legs'"),
        (lambda td: td.set("extra", [1, 2, 3]), "extra"),
        (lambda td: td.exclude("legs"), "legs"),
        (lambda td: td[:2], "shape"),
        (lambda td: td.rename("agent"), "agent"),
        (lambda td: td["position"], "expected a container"),
    ],
)
def test_an_observation_that_does_not_fit_changes_nothing(change, message):
    ring = six()
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        ring.push(change(robot(7).to_tensordict()))
    same(ring.value, six().value)
    assert ring.pointer == 2


@pytest.mark.parametrize(
    "entry",
    [
        {"item": ["a", "b"]},
        {"item": [torch.ones(1), torch.ones(2)]},
        {"item": NonTensorData(1)},
        {"item": UnbatchedTensor(torch.ones(2))},
        {"item": [1, 2], "valid": [True, False]},
    ],
)
def test_what_cannot_be_recorded_is_refused_by_key(entry):
    owner, td = nn.Module(), TensorDict(x=torch.ones(2), batch_size=[2]).set(("a", "b"), **entry)
    with pytest.raises((TypeError, ValueError), match=r"cannot record .* at \('a', 'b'\)"):
        RecordTensor.create(owner, "ring", 1, 2, td)
    assert (owner.state_dict(), hasattr(owner, "ring")) == ({}, False)


def test_casting_the_owner_spares_codes_and_ints():
    owner = nn.Module()
    six(owner=owner)
    obs = owner.double().ring.peek()
    assert [t.dtype for t in obs.values(True, True)] == [
        torch.float64,
        torch.int64,
        torch.int64,
        torch.bool,
    ]
    assert (obs.clock[0], obs.spec("gait")) == (EPOCH + 6, GAITS)
    assert owner.to("meta").ring.peek().position.is_meta


def test_the_batch_size_can_change_and_the_entries_stay():
    ring = six()
    ring.reconstrain(0, 3)
    ring.reconstrain(0, 2)
    same(ring.peek(), robot(6, (2,)))
    ring.deinitialize()
    assert ring.initialize([5], dtype=torch.float64).batch_size == (4, 5)
    ring.push(robot(1, (5,)))
    assert ring.peek().position.dtype == torch.float64
    assert ring.peek().decode("gait") == ["walk"] * 5


def test_the_value_is_live_and_can_be_assigned():
    ring, ones = six(), torch.ones(4, 2)
    ring.value.position[1] = -1
    assert ring.peek().position.max() == -1
    ring.value = TensorDict(a=ones, b=ones, batch_size=[4, 2])
    ring.push(TensorDict(a=[2.0, 2.0], b=[3.0, 3.0], batch_size=[2]))
    assert (ring.peek()["a"][0], ring.peek()["b"][0], ones.max()) == (2, 3, 1)


def test_entries_can_be_swapped_through_views_of_the_storage():
    ring = RecordTensor(nn.Module(), "ring", 1, 1, TensorDict(a=1.0, b=2.0))
    ring.push(TensorDict(a=ring.value["b"][0], b=ring.value["a"][0]))
    assert ring.peek().decode() == {"a": 2, "b": 1}


def test_history_is_oldest_first_with_ages():
    history = six().history()
    assert (history.names, history["age"][0].tolist()) == (["env", "time"], [3, 2, 1, 0])
    same(Robot.from_tensordict(history.exclude("age")), six().readrange(4))
    ring = RecordTensor(nn.Module(), "ring", 0.5, 1, torch.zeros(3))
    ring.push(torch.ones(3))
    assert ring.history().decode() == [{"value": [0] * 3, "age": 0.5}, {"value": [1] * 3, "age": 0}]
    with pytest.raises(ValueError, match="'age'"):
        RecordTensor(nn.Module(), "ring", 1, 2, TensorDict(age=1.0)).history()


def test_gradcheck_of_a_delay_for_each_row():
    def delayed(positions, times):
        ring = RecordTensor(nn.Module(), "ring", 1, 3, None)
        for x in positions:
            ring.push(TensorDict(x=x, id=torch.arange(2), batch_size=[2]))
        return ring.select(times, record.interp_linear)["x"]

    torch.manual_seed(0)
    inputs = [torch.rand(4, 2, 2), tensor([0.3, 1.6])]
    assert torch.autograd.gradcheck(delayed, [x.double().requires_grad_() for x in inputs])


def test_fields_may_hide_methods():
    owners, make = [nn.Module(), nn.Module()], hiding.make
    ring, other = (RecordTensor.create(o, "ring", 1, 3, make([0, 0])) for o in owners)
    for step in (1, 2, 3):
        ring.push(make([step, step]), inplace=step == 2)
    assert_close(ring.peek(), make([3, 3]))
    assert torch.equal(ring.readrange(2).inner.column, make([[2, 3]] * 2).inner.column)
    assert_close(ring.select(tensor([0.5, 1.5]), record.interp_linear), make([2.5, 1.5]))
    assert torch.equal(ring.history()["inner", "column"], make([[1, 2, 3]] * 2).inner.column)
    owners[1].load_state_dict(owners[0].state_dict())
    assert_close(other.pop(), make([3, 3]))
    ring.writerange(ring.readrange(2), 2)
    ring.insert(make([7, 7]), 0.0)
    ring.reset(make([5, 5]), where=tensor([True, False]))
    assert ring.peek().inner.column[0] == make([5]).inner.column
    ring.reconstrain(0, 2)
    ring.reconstrain(0, 1)
    ring.duration = 5
    ring.value = ring.value
    ring.deinitialize()
    assert isinstance(ring.initialize([4]).inner, hiding.Hiding)
