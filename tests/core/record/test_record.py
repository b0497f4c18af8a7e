"""A record of tensors, member by member."""

import math

import pytest
import torch
from torch import nn, tensor

from tdinterop import RecordTensor, record
from tdinterop.record import ShapedTensor


def six(value=None, **options):
    """Four slots after pushing 1 to 6: the storage is [5, 6, 3, 4], and the pointer 2."""
    value = torch.zeros(()) if value is None else value
    ring = RecordTensor.create(nn.Module(), "ring", 1, 4, value, **options)
    for number in range(1, 7):
        ring.push(torch.full(ring.shape, number, dtype=value.dtype))
    return ring


def state(ring):
    return ring.value.tolist(), ring.pointer


def test_offsets_count_back_from_the_pointer():
    ring = six()
    assert state(ring) == ([5, 6, 3, 4], 2)
    assert [ring.read(k) for k in (0, 1, 4, 5, -1)] == [3, 6, 3, 6, 4]
    assert (ring.latest, ring.pop(), state(ring)) == (6, 6, ([5, 6, 3, 4], 1))
    ring.latest = tensor(7.0)
    del ring.latest
    assert (state(ring), ring.incr(6), ring.decr(4)) == (([5, 7, 3, 4], 1), 3, 3)


@pytest.mark.parametrize("wrap", [int, tensor])
def test_ranges_are_oldest_first(wrap):
    ring = six()
    assert [ring.readrange(n, wrap(1)).tolist() for n in (0, 3, 4)] == [[], [4, 5, 6], [3, 4, 5, 6]]
    assert ring.readrange(2, wrap(1), forward=True).tolist() == [6, 3]
    ring.writerange(tensor([10.0, 20.0]), wrap(0))
    assert state(ring) == ([5, 10, 20, 4], 2)
    ring.writerange(ring.value, wrap(0), forward=True, inplace=True)
    assert state(ring) == ([20, 4, 5, 10], 2)


@pytest.mark.parametrize("wrap", [float, tensor])
@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("previous", {}, 5),
        ("next", {}, 6),
        ("nearest", {}, 6),
        ("linear", {}, 5.75),
        ("expdecay", {"time_constant": 2}, 3.4364),
        ("expratedecay", {"rate_constant": 0.5}, 3.4364),
    ],
)
def test_interpolations(name, options, expected, wrap):
    ring, interp = six(), getattr(record, f"interp_{name}")
    found = [ring.select(wrap(t), interp, interp_kwargs=options) for t in (0.25, 0.0, 1.0, 3.0)]
    assert found == [pytest.approx(expected, abs=1e-4), 6, 5, 3]
    assert interp(tensor(5.0), tensor(6.0), tensor(0.75), 1, **options) == found[0]


@pytest.mark.parametrize("wrap", [float, tensor])
@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("previous", {}, (9, 6)),
        ("next", {}, (5, 9)),
        ("neighbors", {}, (9, 9)),
        ("nearest", {}, (5, 9)),
        ("linear_forward", {}, (5, 10.3333)),
        ("linear_backward", {}, (18, 6)),
        ("linear_forward", {"adjust": torch.zeros_like}, (0, 12)),
        ("linear_backward", {"adjust": torch.zeros_like}, (36, 0)),
        ("expdecay", {"time_constant": 2}, (13.0949, 7.9425)),
        ("expratedecay", {"rate_constant": 0.5}, (13.0949, 7.9425)),
    ],
)
def test_extrapolations(name, options, expected, wrap):
    ring, extrap = six(), getattr(record, f"extrap_{name}")
    ring.insert(tensor(9.0), wrap(0.25), extrap, offset=1, extrap_kwargs=options)
    assert ring.value.tolist() == pytest.approx([*expected, 3, 4], abs=1e-4)
    ends = extrap(tensor(9.0), tensor(0.75), tensor(5.0), tensor(6.0), 1, **options)
    assert [*ends] == [*ring.value[:2]]
    ring = six()
    ring.insert(tensor(9.0), wrap(1.0), extrap, extrap_kwargs=options)
    assert ring.value.tolist() == [5, 9, 3, 4]


@pytest.mark.parametrize("wrap", [float, tensor])
def test_a_tie_goes_to_the_older_and_the_tolerance_is_honoured(wrap):
    ring = six()
    assert [ring.select(wrap(t)) for t in (0.5, 1.5, 2.5, -1e-7, 3 + 1e-7)] == [5, 4, 3, 6, 3]
    assert ring.select(wrap(1.2), record.interp_linear, tolerance=0.25) == 5
    assert ring.select(wrap(1.45), record.interp_linear, tolerance=0.6) == 5
    ring.dt, ring.duration = 0.1, 0.4
    assert ring.select(wrap(0.15)) == ring.read(3)


@pytest.mark.parametrize("dt", [0.1, 1e-6, 1 / 3])
def test_float32_times_on_the_grid_are_exact_and_those_between_are_not(dt):
    ring = RecordTensor(nn.Module(), "ring", dt, 1000 * dt, torch.zeros(()))
    ring.writerange(torch.arange(999.0, -1, -1), 1)
    steps = torch.arange(1000.0)
    for interp in (record.interp_previous, record.interp_next, record.interp_linear):
        for times in (steps * dt, (steps.double() * dt).float()):
            assert torch.equal(ring.select(times, interp), steps)
    between = steps[:-1] + 0.25
    torch.testing.assert_close(ring.select(between * dt, record.interp_linear), between)
    assert ring.select(2.25 * dt, record.interp_linear) == pytest.approx(2.25)


def test_a_sample_is_exact_beside_infinities_and_spikes_interpolate():
    ring = six()
    ring.write(tensor(math.inf), 2)
    assert ring.select(tensor([0.0, 1, 2]), record.interp_linear).tolist() == [6, math.inf, 4]
    spikes = RecordTensor(nn.Module(), "spikes", 1, 2, tensor(True))
    spikes.push(tensor(False))
    assert spikes.select(tensor([0.25, 1]), record.interp_linear).tolist() == [0.25, 1]


@pytest.mark.parametrize(
    ("dt", "duration", "inclusive", "slots"),
    [
        (0.01, 0.07, False, 7),
        (0.3, 2.1, False, 7),
        (1, 0, False, 1),
        (1, 0, True, 1),
        (1, 2.1, True, 4),
    ],
)
def test_the_number_of_slots(dt, duration, inclusive, slots):
    ring = RecordTensor(nn.Module(), "ring", dt, duration, torch.ones(2), inclusive=inclusive)
    assert (ring.recordsz, ring.shape, ring.value.tolist()) == (slots, (2,), [[1, 1]] * slots)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda r: setattr(r, "duration", 2), ([5, 6], 0)),
        (lambda r: setattr(r, "duration", 6), ([0, 0, 3, 4, 5, 6], 0)),
        (lambda r: setattr(r, "dt", 2), ([5, 6], 0)),
        (lambda r: setattr(r, "inclusive", True), ([0, 3, 4, 5, 6], 0)),
        (lambda r: r.align(1), ([6, 3, 4, 5], 1)),
        (lambda r: r.reset(None), ([3, 4, 5, 6], 0)),
        (lambda r: r.reset(2), ([2, 2, 2, 2], 0)),
        (lambda r: r.initialize([1], fill=3), ([[3]] * 4, 0)),
        (lambda r: setattr(r, "value", torch.ones(4)), ([1, 1, 1, 1], 2)),
        (lambda r: setattr(r, "value", torch.empty(0)), ([], 0)),
        (lambda r: delattr(r, "value"), ([], 0)),
    ],
)
@pytest.mark.parametrize("wrap", [torch.as_tensor, nn.Parameter])
def test_resizing_and_clearing(change, expected, wrap):
    given = wrap(torch.zeros(()))
    ring = six(given)
    change(ring)
    assert state(ring) == expected
    assert (ring.value is given) == ring.value.requires_grad == (wrap is nn.Parameter)


def test_reset_where_clears_only_those_rows():
    ring = six(torch.zeros(3, 3))
    ring.reset(where=tensor([True, False, False]))
    ring.reset(torch.full((3, 3), 9.0), where=torch.eye(3, dtype=torch.bool))
    assert ring.readrange(4).sum(-1).tolist() == [[36, 0, 0], [18, 36, 18], [18, 18, 36]]
    assert (ring.pointer, ring.peek()[1, 0]) == (2, 6)


@pytest.mark.parametrize(
    "value", [None, torch.empty(0), nn.UninitializedBuffer(), nn.UninitializedParameter()], ids=type
)
def test_an_uninitialised_record_waits_for_its_first_push(value):
    ring, one = RecordTensor(nn.Module(), "ring", 1, 4, value), tensor(1.5)
    assert (ring.peek(), ring.pop(), ring.shape, ring.ignored) == (None, None, None, True)
    reads = [ring.read, ring.incr, ring.decr, ring.align, ring.history, lambda: ring.select(0)]
    for call in [*reads, lambda: ring.write(one), lambda: ring.insert(one, 0)]:
        with pytest.raises(RuntimeError, match="ring is uninitialised"):
            call()
    ring.duration = 2
    ring.reset()
    ring.push(one)
    assert state(ring) == ([1.5, 0], 1)
    assert (ring.value is value) == isinstance(value, nn.Parameter)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("wrap", [torch.as_tensor, nn.Parameter])
def test_emptied_storage_keeps_its_settings(wrap, lazy):
    ring = six(wrap(torch.zeros((), dtype=torch.float64)))
    assert nn.parameter.is_lazy(ring.deinitialize(lazy)) == lazy
    value = ring.initialize([2], fill=1)
    assert (value.dtype, value.shape) == (torch.float64, (4, 2))
    assert value.requires_grad == isinstance(value, nn.Parameter) == (wrap is nn.Parameter)


@pytest.mark.parametrize("lazy", [False, True])
def test_an_emptied_buffer_still_requires_grad(lazy):
    ring = six(torch.zeros((), requires_grad=True))
    assert ring.deinitialize(lazy).requires_grad
    ring.push(tensor(1.0))
    assert (state(ring), ring.value.requires_grad) == (([1, 0, 0, 0], 1), True)


def test_only_a_buffer_takes_none():
    ring = six()
    ring.value = None
    assert (ring.value, ring.pointer) == (None, 0)
    with pytest.raises(RuntimeError, match="parameter"):
        six(nn.Parameter(torch.zeros(()))).value = None


@pytest.mark.parametrize(
    "call",
    [
        lambda r: r.push(torch.ones(3)),
        lambda r: r.push(torch.ones(1), inplace=True),
        lambda r: r.write(torch.ones(())),
        lambda r: r.read(tensor([1, 2])),
        lambda r: r.readrange(5),
        lambda r: r.readrange(-1),
        lambda r: r.readrange(2, tensor([1])),
        lambda r: r.readrange(2, tensor([1, 1.5])),
        lambda r: r.writerange(torch.ones(2, 5)),
        lambda r: r.writerange(torch.ones(2)),
        lambda r: r.select(3.01),
        lambda r: r.select(-0.01),
        lambda r: r.select(math.nan),
        lambda r: r.select(tensor([0, math.nan])),
        lambda r: r.select(tensor([0, math.inf])),
        lambda r: r.select(torch.ones(3)),
        lambda r: r.select(torch.ones(1, 2)),
        lambda r: r.select(0, tolerance=-1),
        lambda r: r.insert(torch.ones(2), torch.ones(2, 1)),
        lambda r: r.insert(torch.ones(2), tensor([0, 4.0])),
        lambda r: r.align(4),
        lambda r: r.reset(where=tensor([0, 1])),
        lambda r: r.reset(where=tensor([True])),
        lambda r: r.reset(None, where=tensor([True, False])),
        lambda r: setattr(r, "dt", 0),
        lambda r: setattr(r, "duration", -1),
        lambda r: setattr(r, "duration", math.nan),
        lambda r: setattr(r, "value", torch.ones(3, 2)),
        lambda r: r.reconstrain(0, 3),
    ],
)
def test_a_refused_call_changes_nothing(call):
    ring = six(torch.zeros(2), live=True)
    with pytest.raises(ValueError, match=r"expected|needs"):
        call(ring)
    assert (state(ring), ring.dt, ring.duration) == (state(six(torch.zeros(2))), 1, 4)


def test_storage_of_another_length_is_invalid_and_unreadable():
    ring = six()
    ring.value = torch.ones(3)
    assert not ring.valid
    with pytest.raises(RuntimeError, match="4 slots"):
        ring.peek()


def test_dtypes_are_promoted_unless_the_write_casts():
    half = tensor(0.5)
    for write, dtype in [
        (lambda r: r.push(half), torch.float32),
        (lambda r: r.writerange(half[None]), torch.float32),
        (lambda r: r.push(half, inplace=True), torch.int64),
        (lambda r: r.writerange(half[None], tensor(0)), torch.int64),
        (lambda r: r.insert(half, 0), torch.int64),
    ]:
        ring = six(tensor(0))
        write(ring)
        assert (ring.value.dtype, ring.value[2]) == (dtype, half.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_interpolation_keeps_the_dtype_of_the_storage_and_times(dtype):
    ring = six(torch.zeros((), dtype=dtype))
    ring.duration = 2**16 + 1
    for time in (0.25, tensor(0.25, dtype=dtype)):
        found = ring.select(time, record.interp_linear)
        torch.testing.assert_close(found, tensor(5.75, dtype=dtype))


def test_what_is_written_may_view_the_storage():
    ring = RecordTensor(nn.Module(), "ring", 1, 2, tensor([[1.0, 2], [3, 4]]))
    ring.push(ring.value[0].T)
    ring.push(ring.value[:, 1])
    assert ring.value.tolist() == [[[1, 3], [2, 4]], [[2, 4], [3, 4]]]
    ring.reset(ring.value[1])
    assert ring.value.tolist() == [[[2, 4], [3, 4]]] * 2


def test_a_reset_is_differentiable_in_its_fill_alone():
    ring, x = six(), tensor(2.0, requires_grad=True)
    ring.reset(x)
    assert torch.autograd.grad(ring.value.sum(), x)[0] == 4
    ring.initialize([])
    ring.reset(3)
    assert (state(ring), ring.value.is_leaf, ring.value.requires_grad) == (([3] * 4, 0), True, True)


def test_a_push_copies_no_storage_and_leaves_earlier_reads_alone():
    ring = six(torch.zeros(2))
    reads = [ring.peek(), ring.readrange(2), ring.select(0), ring.history()["value"]]
    reads.append(ring.select(0.5, record.interp_next))
    copies, address = [read.clone() for read in reads], ring.value.data_ptr()
    for _ in range(2):
        ring.push(torch.zeros(2))
        with torch.no_grad():
            ring.push(torch.zeros(2, requires_grad=True))
    assert ring.value.data_ptr() == address
    assert all(map(torch.equal, reads, copies))


@pytest.mark.parametrize(
    ("interp", "options"),
    [(record.interp_linear, {}), (record.interp_expdecay, {"time_constant": 0.7})],
)
@pytest.mark.parametrize("shape", [(2,), (2, 3)])
def test_gradcheck_of_select(interp, options, shape):
    def delayed(observations, times):
        ring = RecordTensor(nn.Module(), "ring", 0.5, 2, None)
        for obs in observations:
            ring.push(obs)
        grid = times.detach().where(times < 0.7, 1.0)
        return tuple(ring.select(t, interp, interp_kwargs=options) for t in (times, grid, 0.3))

    torch.manual_seed(0)
    times = (torch.randint(3, shape) + torch.rand(shape).double() * 0.8 + 0.1) * 0.5
    observations = torch.rand(6, 2).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: delayed(x, times), observations)
    assert torch.autograd.gradcheck(
        lambda *x: delayed(*x)[0], (observations, times.requires_grad_())
    )


def test_gradcheck_of_every_write():
    def written(block, x, times):
        ring = RecordTensor(nn.Module(), "ring", 1, 4, x)
        ring.writerange(block, tensor([1, 3]))
        ring.insert(x * 2, times, record.extrap_linear_forward)
        ring.insert(x * 3, tensor([1.0, 2.5]), record.extrap_linear_backward)
        ring.insert(x * 4, 0.25, record.extrap_linear_backward)
        before = ring.readrange(4)
        ring.reset(x, where=tensor([True, False]))
        ring.writerange(block[:, :1])
        ring.duration = 5
        return before, ring.readrange(3), ring.readrange(2, tensor([0, 1]))

    torch.manual_seed(0)
    inputs = [torch.rand(2, 3), torch.rand(2), tensor([0.3, 1.6])]
    assert torch.autograd.gradcheck(written, [x.double().requires_grad_() for x in inputs])


def test_writes_without_a_graph_spoil_no_gradient():
    ring, x = RecordTensor(nn.Module(), "ring", 1, 2, None), tensor([1.0, 2.0], requires_grad=True)
    ring.push(x[0])
    ring.push(x[1])
    early = ring.select(tensor(0.25), record.interp_linear)
    ring.push(x[0] * 9, inplace=True)
    assert torch.autograd.grad(ring.value.sum(), x, retain_graph=True)[0].tolist() == [0, 1]
    with torch.no_grad():
        ring.push(x[0])
    assert not ring.value.requires_grad
    assert torch.autograd.grad(early, x)[0].tolist() == [0.25, 0.75]
    ring.push(x[0])
    ring.reset()
    assert not ring.value.requires_grad


def test_a_parameter_can_be_written_between_a_read_and_its_backward():
    ring = six(nn.Parameter(torch.zeros(())))
    read = ring.select(tensor(0.25), record.interp_linear)
    ring.push(tensor(7.0))
    read.backward()
    assert ring.value.grad.tolist() == [0.25, 0.75, 0, 0]


@pytest.mark.parametrize("value", [None, nn.Parameter(torch.zeros(()))], ids=type)
def test_what_inference_mode_allocates_takes_writes_later(value):
    ring = RecordTensor(nn.Module(), "ring", 1, 2, value)
    with torch.inference_mode():
        ring.push(tensor(1.0))
        ring.duration = 3
    ring.push(tensor(2.0))
    assert ring.readrange(3).tolist() == [0, 1, 2]


@pytest.mark.parametrize("shape", [(0,), (0, 2), (2, 0)])
def test_observations_may_be_empty(shape):
    ring, empty = RecordTensor(nn.Module(), "ring", 1, 3, None), torch.ones(shape)
    ring.push(empty)
    ring.insert(empty, empty, record.extrap_next)
    assert ring.select(empty, record.interp_linear).shape == ring.peek().shape == shape
    assert ring.readrange(2, empty).shape == (*shape, 2)


def test_a_records_constraints_number_the_dims_of_an_observation():
    ring = six(torch.zeros(2), constraints={0: 2})
    ring.reconstrain(0, 3)
    assert (ring.peek().tolist(), ring.constraints, ring.dimensionality) == ([0, 6, 6], {0: 3}, 2)
    assert [ring.compatible(torch.ones(s)) for s in [(4, 3), (3,), (3, 3)]] == [True, False, False]
    lazy = RecordTensor(nn.Module(), "ring", 1, 4, None, {0: 2}, live=True)
    with pytest.raises(ValueError, match=r"\{0: 2\}"):
        lazy.push(torch.ones(3))
    assert lazy.value is None


def test_a_shaped_tensor_checks_and_resizes():
    owner, both = nn.Module(), {0: 3, -1: 3}
    with pytest.raises(RuntimeError, match="a dim of its own"):
        ShapedTensor.create(owner, "x", tensor([1, 2, 3]), both)
    assert ShapedTensor.create(owner, "x", tensor([1, 2, 3]), both, strict=False).valid
    with pytest.raises(RuntimeError, match="fits"):
        owner.x.reconstrain(0, 2)
    owner.x.reconstrain(-1, None)
    assert [owner.x.reconstrain(0, n).tolist() for n in (2, 4)] == [[2, 3], [0, 0, 2, 3]]
    assert (owner.x.owner, owner.x.name, owner._x_constraints) == (owner, "x", {0: 4})
    assert owner.x.attributes == ShapedTensor.LinkedAttributes("_x_data", "_x_constraints")
    owner.x.value = torch.ones(2)
    assert not owner.x.valid
    owner.x.live = True
    with pytest.raises(ValueError, match="fits"):
        owner.x.value = torch.ones(5)
    assert owner._x_data is owner.x.value
    assert ShapedTensor.resize(tensor([1, 2]), 0, 3, False, 7).tolist() == [1, 2, 7]
    assert ShapedTensor.resize(tensor([1, 2]), -1, 1, False).tolist() == [1]
