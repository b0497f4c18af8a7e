"""The same random calls on Inferno's classes and ours, short of the faults that we mend."""

import inspect
import random

import inferno
import pytest
import torch
from torch import nn

from tdinterop import record

INTERPS = ["previous", "next", "nearest", "linear", "expdecay", "expratedecay"]
EXTRAPS = [*INTERPS[:3], "neighbors", "linear_forward", "linear_backward", *INTERPS[4:]]
CONSTANTS = {"time_constant": 2.0, "rate_constant": 0.3}


class Pair:
    """One handle of each library."""

    def __init__(self, cls, *args, wrap=torch.clone, **options):
        self.owners = [nn.Module(), inferno.Module()]
        for library, owner in zip((record, inferno), self.owners, strict=True):
            own = [wrap(arg.clone()) if isinstance(arg, torch.Tensor) else arg for arg in args]
            getattr(library, cls).create(owner, "handle", *own, **options)
        self.ours, self.theirs = (owner.handle for owner in self.owners)

    def both(self, call):
        return call(self.ours, record), call(self.theirs, inferno.functional)

    def agree(self, call):
        torch.testing.assert_close(*self.both(call), rtol=1e-7, atol=1e-7)


def random_call(rng, ring):
    """A call with its arguments drawn, for a record and its library's functions."""
    shape, slots, dt = tuple(ring.shape), ring.recordsz, ring.dt
    obs, offset, steps = torch.rand(shape).double(), rng.randrange(slots), rng.randrange(9)
    inplace, forward = rng.random() < 0.5, rng.random() < 0.5
    offsets = rng.choice([offset, torch.randint(slots, shape)])
    # Inferno reads and writes nothing for a range of every slot, unless the offset is a tensor.
    length = rng.randint(1, slots - isinstance(offsets, int))
    block, quarters = torch.rand(*shape, length).double(), 4 * slots - 3
    each = torch.randint(quarters, shape).double() * dt / 4
    time = rng.choice([rng.randrange(quarters) * dt / 4, each])
    times = rng.choice([time, torch.randint(quarters, (*shape, 3)).double() * dt / 4])
    interp, extrap = f"interp_{rng.choice(INTERPS)}", f"extrap_{rng.choice(EXTRAPS)}"
    duration = rng.choice([2, 3, 4.5, 6]) * dt
    writing = {"offset": offset, "inplace": inplace, "extrap_kwargs": CONSTANTS}
    frequent = [
        lambda r, f: r.push(obs, inplace),
        lambda r, f: r.write(obs, offset, inplace),
        lambda r, f: r.read(offset),
        lambda r, f: r.readrange(length, offsets, forward),
        lambda r, f: r.writerange(block, offsets, forward, inplace),
        lambda r, f: r.select(times, getattr(f, interp), offset=offset, interp_kwargs=CONSTANTS),
        lambda r, f: r.insert(obs, time, getattr(f, extrap), **writing),
    ]
    rare = [
        lambda r, f: r.select(times),
        lambda r, f: r.insert(obs, time),
        lambda r, f: r.peek(),
        lambda r, f: r.pop(),
        lambda r, f: r.incr(steps),
        lambda r, f: r.decr(steps),
        lambda r, f: r.align(offset),
        lambda r, f: r.reset(None if forward else steps),
        lambda r, f: r.initialize(shape, fill=steps),
        lambda r, f: setattr(r, "latest", obs),
        lambda r, f: delattr(r, "latest"),
        lambda r, f: setattr(r, "duration", duration),
        lambda r, f: setattr(r, "inclusive", forward),
    ]
    return rng.choice(frequent * 3 + rare)


@pytest.fixture(autouse=True)
def _float64():
    """Inferno turns a number into a time of the default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("shape", [(), (1,), (4,), (2, 3)])
@pytest.mark.parametrize("wrap", [torch.clone, nn.Parameter])
def test_random_calls_give_the_same_results_and_storage(wrap, shape, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dt = rng.choice([0.25, 1.0, 2.0])
    pair = Pair("RecordTensor", dt, 4 * dt, torch.rand(shape), wrap=wrap)
    for _ in range(200):
        pair.agree(random_call(rng, pair.ours))
        pair.agree(lambda r, f: (r.value, r.pointer, r.recordsz, r.duration, r.valid))


@pytest.mark.parametrize("name", ["linear", "expdecay", "expratedecay"])
def test_gradients_are_the_same(name):
    torch.manual_seed(0)
    observations = torch.rand(6, 3, requires_grad=True)
    times = (torch.randint(13, (3, 8)) / 4).requires_grad_()

    def gradients(ring, functions):
        for obs in observations:
            ring.push(obs)
        out = ring.select(times, getattr(functions, f"interp_{name}"), interp_kwargs=CONSTANTS)
        return torch.autograd.grad(out.square().sum(), [observations, times])

    Pair("RecordTensor", 1.0, 4.0, torch.zeros(3)).agree(gradients)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("timing", [(), (1.0, 4.0)])
@pytest.mark.parametrize("seed", range(5))
def test_constraints_accept_refuse_and_resize_alike(seed, timing, strict):
    rng = random.Random(seed)
    cls = "RecordTensor" if timing else "ShapedTensor"
    pair = Pair(cls, *timing, torch.arange(12.0).view(2, 3, 2), strict=strict)
    for _ in range(60):
        dim, size = rng.randrange(-3, 3), rng.choice([None, 1, 2, 3])
        probe = torch.zeros([4] * bool(timing) + [rng.randint(1, 3) for _ in range(3)])

        def attempt(handle, _, dim=dim, size=size):
            try:
                handle.reconstrain(dim, size)
            except (ValueError, RuntimeError) as error:
                return type(error)
            return handle.constraints

        ours, theirs = pair.both(attempt)
        assert ours == theirs
        pair.agree(lambda h, _, probe=probe: (h.value, h.valid, h.compatible(probe)))
        # Inferno lets a loose constraint from the end count the slots as a dim.
        assert (timing and not strict) or pair.ours.dimensionality == pair.theirs.dimensionality


@pytest.mark.parametrize("cls", ["ShapedTensor", "RecordTensor"])
def test_every_member_is_there_with_the_same_arguments(cls):
    ours, theirs = getattr(record, cls), getattr(inferno, cls)
    handle = record.RecordTensor(nn.Module(), "handle", 1, 1, None)
    for name in ["__init__", *(name for name in dir(theirs) if name[0] != "_")]:
        mine, other = getattr(ours, name, None), getattr(theirs, name)
        if isinstance(other, property):
            assert name in vars(handle) or mine.fset or not other.fset, name
        elif name != "create":
            given, wanted = (
                [(p.name, p.default, p.kind) for p in inspect.signature(f).parameters.values()]
                for f in (mine, other)
            )
            assert given[: len(wanted)] == wanted, name
