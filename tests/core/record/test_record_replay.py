"""Activation checkpointing runs a function twice, and a record must not go along in silence."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tdinterop import RecordTensor

each_way = pytest.mark.parametrize("use_reentrant", [True, False])


def filled():
    record = RecordTensor(nn.Module(), "trace", 1.0, 3.0, torch.zeros(()))
    for step in (1.0, 2.0):
        record.push(torch.tensor(step))
    return record


USES = {
    "push": lambda record: record.push(torch.tensor(7.0)),
    "push with no gradient": torch.no_grad()(lambda record: record.push(torch.tensor(7.0))),
    "peek": lambda record: record.peek(),
    "select": lambda record: record.select(0.5),
    "reset": lambda record: record.reset(),
    "initialize": lambda record: record.initialize(()),
    "assign": lambda record: setattr(record, "value", torch.ones(3)),
}


@each_way
@pytest.mark.parametrize("name", USES)
def test_a_use_in_the_second_run_is_refused_and_changes_nothing(name, use_reentrant):
    def step(x):
        USES[name](record)
        return x.sin()

    record = filled()
    out = checkpoint(step, torch.ones((), requires_grad=True), use_reentrant=use_reentrant)
    record.push(torch.tensor(9.0))
    before = record.readrange(3)
    with pytest.raises(RuntimeError, match=r"trace is used in a function that torch\.utils\.check"):
        out.backward()
    assert torch.equal(record.readrange(3), before)


@each_way
def test_reading_before_and_writing_after_gives_the_right_gradient(use_reentrant):
    record, x = filled(), torch.tensor(3.0, requires_grad=True)
    for _ in range(2):
        record.push(checkpoint(torch.mul, x, record.peek(), use_reentrant=use_reentrant))
    record.peek().backward()
    assert (record.readrange(3).tolist(), x.grad) == ([2, 6, 18], 12)


@each_way
def test_a_backward_hook_may_record_gradients(use_reentrant):
    def step(x):
        inner = x * 2
        if inner.requires_grad:
            inner.register_hook(record.push)
        return inner.square()

    record = filled()
    checkpoint(step, torch.tensor(3.0, requires_grad=True), use_reentrant=use_reentrant).backward()
    assert record.readrange(3).tolist() == [1, 2, 12]
