"""A record of 100 observations of shape (32, 128), against Inferno's."""

import inferno
import torch
from harness import Case, Figure, measure

from tdinterop import record

SHAPE, SLOTS = (32, 128), 100


def filled(library, slots=SLOTS):
    """The owner of a record whose pointer is in the middle."""
    owner, generator = inferno.Module(), torch.Generator().manual_seed(0)
    library.RecordTensor.create(owner, "ring", 1.0, float(slots), torch.zeros(SHAPE))
    for _ in range(slots + slots // 2):
        owner.ring.push(torch.rand(SHAPE, generator=generator), inplace=True)
    return owner


def against_inferno(name, work, target=1.0):
    """`work(ring, functions)` must give the same result and leave the same storage."""
    ours, theirs = filled(record), filled(inferno)

    def check(mine, other):
        torch.testing.assert_close(mine, other, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(ours.ring.value, theirs.ring.value, atol=1e-3, rtol=1e-3)
        assert ours.ring.pointer == theirs.ring.pointer

    mine, other, functions = ours.ring, theirs.ring, inferno.functional
    return Case(
        name,
        lambda: work(mine, record),
        {"Inferno": lambda: work(other, functions)},
        {"Inferno": target},
        check,
    )


def learning_step(obs, times):
    obs, times = obs.clone().requires_grad_(), times.clone().requires_grad_()

    def step(ring, functions):
        ring.value = ring.value.detach()
        ring.push(obs)
        return torch.autograd.grad(ring.select(times, functions.interp_linear).sum(), [obs, times])

    return step


def records():
    obs, block = torch.rand(SHAPE), torch.rand(*SHAPE, 10)
    offsets = torch.randint(SLOTS - 1, SHAPE)
    times = offsets + torch.rand(SHAPE) * 0.4 + 0.05
    some_on_grid = torch.where(obs < 0.5, times, offsets)
    many = torch.rand(*SHAPE, 8).mul(SLOTS - 2).floor() + 0.25
    yield against_inferno("push in place", lambda r, f: r.push(obs, inplace=True), 1 / 3)
    for name, work in {
        "nearest": lambda r, f: r.select(times),
        "linear": lambda r, f: r.select(times, f.interp_linear),
        "half on the grid": lambda r, f: r.select(some_on_grid, f.interp_linear),
        "8 for each": lambda r, f: r.select(many, f.interp_linear),
    }.items():
        yield against_inferno(f"select times, {name}", work, 1 / 2)
    for name, work in {
        "push": lambda r, f: r.push(obs),
        "push, select and backward": learning_step(obs, times),
        "peek": lambda r, f: r.peek(),
        "pop": lambda r, f: r.pop(),
        "incr": lambda r, f: r.incr(),
        "read": lambda r, f: r.read(3),
        "write": lambda r, f: r.write(obs, 3),
        "write in place": lambda r, f: r.write(obs, 3, inplace=True),
        "readrange": lambda r, f: r.readrange(10),
        "readrange over the seam": lambda r, f: r.readrange(10, 45),
        "readrange, offsets": lambda r, f: r.readrange(10, offsets),
        "writerange": lambda r, f: r.writerange(block),
        "writerange in place": lambda r, f: r.writerange(block, inplace=True),
        "writerange in place, offsets": lambda r, f: r.writerange(block, offsets, inplace=True),
        "select a sample's time": lambda r, f: r.select(2.0),
        "select a time": lambda r, f: r.select(2.25, f.interp_linear),
        "insert": lambda r, f: r.insert(obs, 2.25),
        "insert in place at a sample": lambda r, f: r.insert(obs, 2.0, inplace=True),
        "insert in place at times": lambda r, f: r.insert(
            obs, times, f.extrap_linear_forward, inplace=True
        ),
        "incr and align": lambda r, f: (r.incr(7), r.align())[1],
        "reset": lambda r, f: r.reset(),
    }.items():
        yield against_inferno(name, work)

    short, long = filled(record).ring, filled(record, 10 * SLOTS).ring
    seconds = measure(Case("push", lambda: long.push(obs), {"short": lambda: short.push(obs)}))
    yield Figure("push, time at 10x slots", seconds["ours"] / seconds["short"], "x", 1.5)


GROUPS = {"inferno": records}
