"""A record follows its owner through copies, state dicts and compilation."""

import copy
import gc
import io
import json
import pickle
import runpy
import weakref

import pytest
import safetensors.torch
import torch
from manual import ROOT
from torch import Tensor, nn, tensor
from versions import needs_compiler

from tdinterop import RecordTensor, Spec, TensorClass, TensorDict
from tdinterop.record import ShapedTensor, interp_linear

KINDS = Spec("categorical", labels=["even", "odd"])


class State(TensorClass):
    x: Tensor
    kind: Tensor


def plain(step):
    return torch.full((2,), float(step))


def container(step):
    td = TensorDict(x=plain(step), batch_size=[2], names=["env"])
    return State.from_tensordict(td.set("kind", [step % 2] * 2, spec=KINDS))


def model(value, steps=(), duration=4, make=plain, **options):
    outer = nn.Sequential(nn.Module())
    RecordTensor.create(outer[0], "ring", 1, duration, value, **options)
    for step in steps:
        outer[0].ring.push(make(step))
    return outer


def six(make=plain, **options):
    return model(make(0), range(1, 7), make=make, **options)


def contents(outer):
    ring = outer[0].ring
    return ring.history().decode(), ring.pointer, type(ring.peek())


def through_torch(thing, **options):
    file = io.BytesIO()
    torch.save(thing, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


each_form = pytest.mark.parametrize("make", [plain, container])
each_copy = pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda m: pickle.loads(pickle.dumps(m)),
        lambda m: through_torch(m, weights_only=False),
    ],
)


@each_form
@each_copy
def test_a_copied_owner_has_its_own_record(duplicate, make):
    first = six(make)
    second = duplicate(first)
    assert (contents(second), second[0].ring.owner) == (contents(first), second[0])
    second[0].ring.push(make(7))
    assert contents(first) == contents(six(make)) != contents(second)
    second.load_state_dict(first.state_dict())
    assert (contents(second), second[0]._ring_pointer) == (contents(first), 2)


@each_form
@pytest.mark.parametrize(
    "store",
    [
        lambda state: state,
        lambda state: through_torch(state, weights_only=True),
        lambda state: safetensors.torch.load(safetensors.torch.save(state)),
    ],
)
def test_a_state_dict_brings_back_the_entries_and_the_pointer(store, make):
    outer = six(make)
    state = store(outer.state_dict())
    for step in (7, 8, 9):
        outer[0].ring.push(make(step))
    empties = [None, torch.empty(0), nn.UninitializedBuffer()]
    for target in [outer, *map(model, empties)]:
        target.load_state_dict(state)
        assert contents(target) == contents(six(make))
        target[0].ring.push(make(0))


@each_copy
def test_a_copy_leaves_the_graph_behind_and_may_be_uninitialised(duplicate):
    first, x = nn.Module(), tensor(1.0, requires_grad=True)
    RecordTensor.create(first, "lazy", 1, 2, nn.UninitializedBuffer())
    RecordTensor.create(first, "bare", 1, 2, None).push(x * 2)
    RecordTensor.create(first, "boxed", 1, 2, None).push(TensorDict(x=x * 3))
    second = duplicate(duplicate(first.double()))
    second.lazy.push(tensor(4.0))
    second.bare.push(tensor(5.0))
    assert [t.tolist() for t in second.buffers()] == [[4, 0], [2, 5], [3, 0]]
    assert not any(t.requires_grad for t in second.buffers())
    assert (first.lazy.peek(), first.bare.value.tolist()) == (None, [2, 0])
    assert torch.autograd.grad(first.bare.peek() + first.boxed.peek()["x"], x)[0] == 5


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("wrap", [torch.as_tensor, nn.Parameter])
@pytest.mark.parametrize(
    "write",
    [
        lambda m: m[0].ring.push(plain(7)),
        lambda m: m[0].ring.push(plain(7), inplace=True),
        lambda m: m[0].ring.insert(plain(7), 0.5),
        lambda m: m[0].ring.writerange(torch.ones(2, 3)),
        lambda m: m[0].ring.reset(),
        lambda m: m[0].ring.reset(where=tensor([True, False])),
        lambda m: m.load_state_dict(model(plain(7)).state_dict()),
    ],
)
def test_a_state_dict_shares_the_storage_until_the_next_write(write, wrap, mode):
    outer, expected = model(wrap(plain(0)), range(1, 7)), six()
    live, state = outer[0].ring.value, outer.state_dict()
    assert state["0._ring_data"].data_ptr() == live.data_ptr()
    with mode():
        write(outer)
    write(expected)
    assert (outer[0].ring.value is live, live.tolist()) == (True, expected[0].ring.value.tolist())
    address = live.data_ptr()
    outer.load_state_dict(state)
    assert (contents(outer), live.data_ptr()) == (contents(six()), address)


@each_form
def test_records_that_were_assigned_one_state_dict_stay_apart(make):
    source, targets = six(make), [model(None), model(make(0))]
    state = source.state_dict()
    for outer in targets:
        outer.load_state_dict(state, assign=True)
    for outer in (*targets, source):
        assert contents(outer) == contents(six(make))
        outer[0].ring.push(make(7))
    source.load_state_dict(state)
    assert contents(source) == contents(six(make))


@pytest.mark.parametrize(
    ("start", "obs"),
    [
        (tensor(0.0), tensor(0.1, dtype=torch.float64)),
        (tensor(0, dtype=torch.int8), tensor(300)),
        (torch.empty(0), tensor(2**40 + 1)),
    ],
)
def test_a_promoted_record_is_loaded_exactly(start, obs):
    target = model(start)
    target.load_state_dict(model(obs).state_dict())
    torch.testing.assert_close(target[0].ring.peek(), obs, rtol=0, atol=0)


def test_a_half_precision_owner_stays_so_when_loaded():
    target = model(plain(0)).half()
    target.load_state_dict(six().state_dict())
    torch.testing.assert_close(target[0].ring.peek(), plain(6).half())


def test_the_stored_format():
    obs = TensorDict({"a.b": {"c/d": plain(1)}}, batch_size=[2]).set("k", [0, 1], spec=KINDS)
    flags = {"persist_constraints": True, "persist_temporal": True}
    state = model(obs, duration=1, constraints={-1: 2}, **flags).state_dict()
    leaf = {"shape": [], "spec": None}
    node = leaf | {"class": None, "names": [None]}
    spec = {"dict": [["logical", "categorical"], ["labels", {"tuple": ["even", "odd"]}]]}
    entries = {"a.b": node | {"entries": {"c/d": leaf}}, "k": leaf | {"spec": spec}}
    layout = json.loads(state.pop("0._ring_layout").numpy().tobytes())
    assert layout == {"version": 1, **node, "entries": entries}
    assert {key: (t.tolist(), t.dtype) for key, t in state.items()} == {
        "0._ring_data/a%2Eb/c%2Fd": ([[1, 1]], torch.float32),
        "0._ring_data/k": ([[0, 1]], torch.int64),
        "0._ring_pointer": (0, torch.int64),
        "0._ring_constraints": ([[-1, 2]], torch.int64),
        "0._ring_dt": (1, torch.float64),
        "0._ring_duration": (1, torch.float64),
        "0._ring_inclusive": (False, torch.bool),
    }
    assert list(six().state_dict()) == ["0._ring_data", "0._ring_pointer"]


@each_form
def test_saved_timing_and_constraints_resize(make):
    options = {"persist_temporal": True, "persist_constraints": True}
    target = model(make(0)[:1], duration=9, constraints={0: 1}, inclusive=True, **options)
    target.load_state_dict(six(make, constraints={0: 2}, **options).state_dict())
    assert contents(target) == contents(six(make))
    assert (target[0].ring.constraints, target[0].ring.duration) == ({0: 2}, 4)


@pytest.mark.parametrize("wrap", [torch.as_tensor, nn.Parameter])
def test_data_that_is_not_persisted_stays_out(wrap):
    options = {"persist_data": False, "persist_temporal": True}
    target = model(wrap(plain(0)), [1, 2, 3], **options)
    state = six(duration=2, **options).state_dict()
    assert list(state) == ["0._ring_dt", "0._ring_duration", "0._ring_inclusive"]
    target.load_state_dict(state)
    result = target.load_state_dict(six().state_dict(), strict=False)
    assert result.unexpected_keys == ["0._ring_data", "0._ring_pointer"]
    assert target[0].ring.readrange(2)[0].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (six(duration=3).state_dict(), "expected 4 slots"),
        (model(torch.ones(3)).state_dict(), r"expected the shapes \[2\]"),
        (six(container).state_dict(), "expected the shapes"),
        ({"0._ring_data": torch.ones(4, 2)}, "pointer"),
        ({}, "Missing.*_ring_data"),
    ],
)
def test_a_refused_state_dict_changes_nothing(state, message):
    target = model(plain(0), [1])
    with pytest.raises(RuntimeError, match=message):
        target.load_state_dict(state)
    assert contents(target) == contents(model(plain(0), [1]))


@pytest.mark.parametrize(
    "empty",
    [lambda: None, lambda: torch.empty(0), nn.UninitializedBuffer, nn.UninitializedParameter],
)
def test_an_uninitialised_record_is_saved_as_that(empty):
    value = empty()
    source = model(value)
    state = source.state_dict()
    assert source[0].ring.value is value
    for target in (source, six(), six(container)):
        target.load_state_dict(state)
        assert (target[0].ring.peek(), target[0].ring.pointer) == (None, 0)


def test_loading_keeps_a_parameter_and_truncates_nothing():
    parameter = nn.Parameter(plain(0))
    for target in (model(parameter), model(tensor([0, 0]))):
        target.load_state_dict(model(plain(0), [0.5]).state_dict())
        assert target[0].ring.peek().tolist() == [0.5, 0.5]
    assert parameter[0].tolist() == [0.5, 0.5]


@each_form
def test_a_model_on_the_meta_device_is_loaded_by_assignment(make):
    target = model(make(0)).to("meta")
    target.load_state_dict(six(make).state_dict(), assign=True)
    assert contents(target) == contents(six(make))


def test_a_shaped_tensor_is_saved_with_its_constraints():
    source, target = nn.Module(), nn.Module()
    ShapedTensor.create(source, "x", torch.ones(3), {0: 3}, persist_constraints=True)
    ShapedTensor.create(target, "x", torch.zeros(1), {0: 1}, persist_constraints=True)
    target.load_state_dict(source.state_dict())
    assert (target.x.value.tolist(), target.x.constraints) == ([1, 1, 1], {0: 3})


def test_a_second_record_replaces_the_first_and_other_attributes_are_safe():
    outer = six(container)
    owner, old = outer[0], outer[0].ring
    RecordTensor.create(owner, "ring", 1, 2, nn.Parameter(plain(0)))
    old.push(container(7))
    assert [getattr(owner, name) for name in owner.ring.attributes[1:]] == [{}, 1, 2, False, 0]
    assert list(owner.state_dict()) == ["_ring_data", "_ring_pointer"]
    owner._other_dt = 5
    with pytest.raises(ValueError, match="_other_dt"):
        RecordTensor.create(owner, "other", 1, 2, None)
    with pytest.raises(ValueError, match="weight"):
        RecordTensor.create(nn.Linear(1, 1), "weight", 1, 2, None)


@each_form
def test_an_owner_is_freed_without_the_garbage_collector(make):
    gc.disable()
    try:
        outer = six(make)
        alive = [weakref.ref(thing) for thing in (outer[0], *outer.buffers())]
        del outer
        assert [ref() for ref in alive] == [None] * len(alive)
    finally:
        gc.enable()


class Delay(nn.Module):
    def __init__(self):
        super().__init__()
        self.delay = nn.Parameter(tensor([0.5, 0.5]))
        RecordTensor.create(self, "ring", 1, 2, plain(0))

    def forward(self, x):
        self.ring.push(x)
        return self.ring.select(self.delay, interp_linear)


def test_a_compiled_owner_gives_the_same():
    compiled = torch.compile(Delay(), backend="eager")
    assert [compiled(plain(step))[0] for step in (2, 4, 6)] == [1, 3, 5]


@pytest.mark.parametrize("wrap", [torch.as_tensor, nn.Parameter])
@needs_compiler
def test_compiled_pushes_share_a_few_graphs_and_leave_a_state_dict_alone(wrap):
    outer = model(wrap(plain(0)), duration=12)
    state = outer.state_dict()

    @torch.compile(backend="aot_eager", fullgraph=wrap is not nn.Parameter)
    def delay(outer, x):
        outer[0].ring.push(x)
        return outer[0].ring.read(2)

    torch.compiler.reset()
    with torch._dynamo.config.patch(allow_unspec_int_on_nn_module=True):
        assert [delay(outer, plain(step + 1))[0] for step in range(14)] == list(range(14))
    assert not state["0._ring_data"].any()


def test_the_example_learns_its_delays():
    example = runpy.run_path(str(ROOT / "examples" / "delays.py"))
    torch.testing.assert_close(example["train"](), example["TRUE_DELAYS"], atol=0.05, rtol=0)
