"""A record on a device gives the CPU's results, and keeps the host from waiting."""

import copy

import pytest
import torch
from devices import CPU, DEVICE, capture, events, needs_standin, waits
from torch import nn

from tdinterop import RecordTensor, Spec, TensorDict, is_tensor_collection
from tdinterop.record import extrap_linear_forward, interp_expdecay, interp_linear
from tdinterop.testing import assert_close

T = torch.tensor
GAITS = Spec("categorical", labels=["walk", "run"])
each_form = pytest.mark.parametrize("form", ["tensor", "container"])
each_side = pytest.mark.parametrize("side", [DEVICE, CPU], ids=["device operands", "cpu operands"])


def observe(step, form):
    height = step + torch.arange(3.0)
    if form == "tensor":
        return height
    td = TensorDict(height=height, pose={"angles": height[:, None] * T([1, -1])}, batch_size=[3])
    return td.set("count", height.long()).set("gait", height.long() % 2, spec=GAITS)


def filled(form, device):
    owner = nn.Module()
    RecordTensor.create(owner, "trace", 0.5, 2.0, observe(0, form))
    for step in range(6):
        owner.trace.push(observe(step, form))
    return owner.to(device).trace


class Given:
    """The arguments of the calls below, all on one device."""

    def __init__(self, form, device):
        self.obs = observe(9, form).to(device)
        self.range = torch.stack([observe(7, form), observe(8, form)], 1).to(device)
        self.offsets, self.mask = T([1, 3, 2]).to(device), T([True, False, True]).to(device)
        self.times = T([0.0, 0.6, 1.5]).to(device)
        self.between = T([[0.1, 0.2], [0.6, 0.7], [1.2, 1.3]]).to(device)


DECAY = {"interp_kwargs": {"time_constant": 2.0}}
BY_STEP = {
    "peek": lambda r, x: r.peek(),
    "pop": lambda r, x: r.pop(),
    "value": lambda r, x: r.value,
    "write": lambda r, x: r.write(x.obs, 2),
    "readrange": lambda r, x: r.readrange(3),
    "readrange by row": lambda r, x: r.readrange(2, x.offsets),
    "writerange": lambda r, x: r.writerange(x.range),
    "writerange by row": lambda r, x: r.writerange(x.range, x.offsets),
    "history": lambda r, x: r.history().exclude("age"),
    "align": lambda r, x: r.align(),
    "reset": lambda r, x: r.reset(),
    "reset to a number": lambda r, x: r.reset(3),
    "reset to an observation": lambda r, x: r.reset(x.obs),
    "reset rows": lambda r, x: r.reset(where=x.mask),
    "reset rows to an observation": lambda r, x: r.reset(x.obs, where=x.mask),
    "resize": lambda r, x: setattr(r, "duration", 3.0),
    "select one time": lambda r, x: r.select(0.6, interp_linear),
    "insert at one time": lambda r, x: r.insert(x.obs, 0.6, extrap_linear_forward),
}
BY_TIME = {
    "nearest": lambda r, x: r.select(x.times),
    "linear": lambda r, x: r.select(x.times, interp_linear),
    "between samples": lambda r, x: r.select(x.between, interp_linear),
    "decay": lambda r, x: r.select(x.times, interp_expdecay, **DECAY),
    "insert": lambda r, x: r.insert(x.obs, x.times),
    "insert a line": lambda r, x: r.insert(x.obs, x.times, extrap_linear_forward),
}
CALLS = {"push": lambda r, x: r.push(x.obs), **BY_STEP, **BY_TIME}


def check_same(actual, expected):
    if is_tensor_collection(expected):
        assert {tensor.device for tensor in actual.values(True, True)} == {DEVICE}
        assert_close(actual.cpu(), expected)
    else:
        torch.testing.assert_close(actual, None if expected is None else expected.to(DEVICE))


@each_form
@each_side
@pytest.mark.parametrize("name", CALLS)
def test_results_and_storage_are_the_cpus(name, side, form):
    here, there = filled(form, CPU), filled(form, DEVICE)
    check_same(CALLS[name](there, Given(form, side)), CALLS[name](here, Given(form, CPU)))
    check_same(there.value, here.value)
    assert there.pointer == here.pointer


@each_form
@each_side
@pytest.mark.parametrize("name", CALLS)
def test_only_the_range_check_of_times_on_the_device_waits(name, side, form):
    record, given = filled(form, DEVICE), Given(form, side)
    given.obs = given.obs.to(DEVICE)
    expected = name in BY_TIME and side == DEVICE
    assert len(waits(lambda: CALLS[name](record, given))) == expected


@needs_standin
@each_form
@pytest.mark.parametrize("name", CALLS)
def test_nothing_makes_a_float64_there(name, form):
    record, given = filled(form, DEVICE), Given(form, DEVICE)
    assert events("float64", lambda: CALLS[name](record, given)) == []


@each_side
def test_nor_does_a_record_too_long_for_float32_ages(side):
    here = RecordTensor(nn.Module(), "long", 1.0, 70_000.0, torch.zeros(2))
    here.value = torch.arange(140_000.0).view(-1, 2) % 7
    there, times = RecordTensor(nn.Module(), "long", 1.0, 70_000.0, None), T([69_000.25, 3.0])
    there.value = here.value.to(DEVICE)
    assert events("float64", lambda: there.select(times.to(side), interp_linear)) == []
    check_same(there.select(times.to(side), interp_linear), here.select(times, interp_linear))


def test_ages_are_float64_only_where_the_record_is():
    record = filled("tensor", DEVICE)
    check_same(record.history()["age"], T([1.5, 1.0, 0.5, 0.0]))
    record.value = record.value.double()
    check_same(record.history()["age"], T([1.5, 1.0, 0.5, 0.0]).double())


@each_side
@pytest.mark.parametrize("time", [-0.1, 1.6, float("nan")])
def test_a_time_out_of_range_is_refused(time, side):
    with pytest.raises(ValueError, match=r"expected times from 0 to 1\.5"):
        filled("tensor", DEVICE).select(T([0.0, time, 0.0]).to(side))


def test_an_infinite_sample_is_read_as_it_is():
    record = filled("tensor", DEVICE)
    record.push(torch.full([3], torch.inf, device=DEVICE))
    assert record.select(torch.zeros(3, device=DEVICE), interp_linear).tolist() == [torch.inf] * 3


@each_side
def test_gradients_are_the_cpus(side):
    def gradients(device, side):
        record, given = filled("tensor", device), Given("tensor", side)
        obs, times = given.obs.requires_grad_(), given.between.requires_grad_()
        record.push(obs.to(device) ** 2)
        record.reset(obs * 3, where=T([False, True, False]))
        record.select(times, interp_linear).sum().backward()
        return obs.grad.cpu(), times.grad.cpu()

    torch.testing.assert_close(gradients(DEVICE, side), gradients(CPU, CPU))


@each_form
def test_a_pinned_observation_may_be_reused_at_once(form):
    here, there, obs = filled(form, CPU), filled(form, DEVICE), observe(9, form).pin_memory()
    for record in (here, there):
        record.push(obs)
        record.write(obs, 2)
    obs.zero_()
    check_same(there.value, here.value)


def test_a_record_on_the_cpu_takes_arguments_from_the_device():
    first, second = filled("tensor", CPU), filled("tensor", CPU)
    for call in CALLS.values():
        if call is not CALLS["history"]:
            results = call(first, Given("tensor", DEVICE)), call(second, Given("tensor", CPU))
            torch.testing.assert_close(*results)
    torch.testing.assert_close(first.value, second.value)


@each_form
def test_the_first_push_allocates_there_and_the_state_travels(form):
    source, target = nn.Module(), nn.Module()
    RecordTensor.create(source, "trace", 0.5, 2.0, None).push(observe(1, form).to(DEVICE))
    RecordTensor.create(target, "trace", 0.5, 2.0, observe(0, form))
    target.load_state_dict(source.state_dict())
    check_same(source.trace.peek(), observe(1, form))
    check_same(source.trace.value, target.trace.value)
    check_same(copy.deepcopy(source).trace.value, target.trace.value)


@each_form
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("name", ["push", "peek", "pop", "reset", "select one time"])
def test_a_graph_cannot_capture_a_record(name, form):
    record, given = filled(form, DEVICE), Given(form, DEVICE)
    with capture(), pytest.raises(RuntimeError, match="trace is used while a graph is captured"):
        CALLS[name](record, given)
    check_same(record.readrange(4), filled(form, CPU).readrange(4))
