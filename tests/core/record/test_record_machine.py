"""Any sequence of calls leaves a record of tensors, and one of containers, like a list."""

import copy
import math

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from torch import nn

from tdinterop import RecordTensor, TensorDict
from tdinterop.record import extrap_neighbors, interp_linear

ROWS, DT = 2, 0.5
numbers = st.integers(-99, 99).map(float)
offsets = st.integers(-7, 7)
flags = st.booleans()


def each_row(strategy):
    return st.lists(strategy, min_size=ROWS, max_size=ROWS)


def shared_or_each(strategy):
    return strategy | each_row(strategy)


def rows_of(given):
    return given if isinstance(given, list) else [given] * ROWS


def argument(given):
    return torch.tensor(given) if isinstance(given, list) else given


class Records(RuleBasedStateMachine):
    """`self.rows[r]` lists row r's entries, oldest first, so that offset k is its item -k."""

    def __init__(self):
        super().__init__()
        self.owner, self.rows = self.fresh(), [[0.0] * 3 for _ in range(ROWS)]

    def fresh(self):
        owner = nn.Module()
        for name, obs in self.forms([0.0] * ROWS).items():
            RecordTensor.create(owner, name, DT, 3 * DT, obs, persist_temporal=True)
        return owner

    def forms(self, values, grad=False):
        x = torch.tensor(values, requires_grad=grad)
        pair = x[..., None].expand(*x.shape, 2)
        return {"bare": x, "boxed": TensorDict(x=x, inner={"pair": pair}, batch_size=x.shape)}

    def write_both(self, method, values, *args, grad=False, **options):
        for name, obs in self.forms(values, grad).items():
            getattr(getattr(self.owner, name), method)(obs, *args, **options)

    def read_both(self, expected, method, *args):
        bare, boxed = (getattr(r, method)(*args) for r in (self.owner.bare, self.owner.boxed))
        for got in (bare, boxed["x"], boxed["inner", "pair"][..., 1]):
            assert got.tolist() == expected

    def at(self, offset):
        return -offset % len(self.rows[0])

    def span(self, length, offset, forward):
        first = offset if forward else offset + length - 1
        return [self.at(first - i) for i in range(length)]

    def steps(self, quarters):
        """Ages in steps, which are exact in binary and inside the record."""
        count = 4 * len(self.rows[0]) - 3
        return (
            [q % count / 4 for q in quarters]
            if isinstance(quarters, list)
            else quarters % count / 4
        )

    @rule(values=each_row(numbers), inplace=flags, grad=flags)
    def push(self, values, inplace, grad):
        self.write_both("push", values, inplace, grad=grad)
        self.rows = [[*row[1:], value] for row, value in zip(self.rows, values, strict=True)]

    @rule()
    def pop(self):
        self.read_both([row[-1] for row in self.rows], "pop")
        self.rows = [[row[-1], *row[:-1]] for row in self.rows]

    @rule(steps=offsets, index=offsets)
    def move_and_align(self, steps, index):
        for ring in (self.owner.bare, self.owner.boxed):
            ring.decr(steps)
            ring.align(index % ring.recordsz)
        self.rows = [row[self.at(steps) :] + row[: self.at(steps)] for row in self.rows]

    @rule(values=each_row(numbers), offset=offsets, inplace=flags, grad=flags)
    def write(self, values, offset, inplace, grad):
        self.read_both([row[self.at(offset)] for row in self.rows], "read", offset)
        self.write_both("write", values, offset, inplace, grad=grad)
        for row, value in zip(self.rows, values, strict=True):
            row[self.at(offset)] = value

    @rule(length=offsets, offset=shared_or_each(offsets), forward=flags, inplace=flags)
    def read_and_write_a_range(self, length, offset, forward, inplace):
        length %= len(self.rows[0]) + 1
        spans = [self.span(length, k, forward) for k in rows_of(offset)]
        old = [[row[i] for i in span] for row, span in zip(self.rows, spans, strict=True)]
        self.read_both(old, "readrange", length, argument(offset), forward)
        new = [[float(10 * r + i) for i in range(length)] for r in range(ROWS)]
        self.write_both("writerange", new, argument(offset), forward, inplace)
        for row, span, values in zip(self.rows, spans, new, strict=True):
            for i, value in zip(span, values, strict=True):
                row[i] = value

    @rule(quarters=shared_or_each(st.integers(0, 40)))
    def select(self, quarters):
        steps, nearest, linear = self.steps(quarters), [], []
        for row, age in zip(self.rows, rows_of(steps), strict=True):
            newer, older = row[-1 - math.floor(age)], row[-1 - math.ceil(age)]
            nearest.append(newer if age % 1 < 0.5 else older)
            linear.append(newer + (older - newer) * (age % 1))
        self.read_both(nearest, "select", argument(steps) * DT)
        self.read_both(linear, "select", argument(steps) * DT, interp_linear)

    @rule(
        values=each_row(numbers),
        quarters=shared_or_each(st.integers(0, 40)),
        offset=offsets,
        both=flags,
    )
    def insert(self, values, quarters, offset, both):
        steps, extrap = self.steps(quarters), extrap_neighbors if both else None
        self.write_both("insert", values, argument(steps) * DT, extrap, offset=offset)
        for row, age, value in zip(self.rows, rows_of(steps), values, strict=True):
            for back in [math.floor(age), math.ceil(age)] if both else [math.floor(age + 0.5)]:
                row[self.at(offset + back)] = value

    @rule(slots=st.integers(1, 6))
    def resize(self, slots):
        self.owner.bare.duration = self.owner.boxed.duration = slots * DT
        self.rows = [([0.0] * slots + row)[-slots:] for row in self.rows]

    @rule(fill=numbers, where=st.none() | each_row(flags))
    def reset(self, fill, where):
        for ring in (self.owner.bare, self.owner.boxed):
            ring.reset(fill, argument(where))
        for row, ended in zip(self.rows, where or [True] * ROWS, strict=True):
            row[:] = [fill] * len(row) if ended else row

    @rule()
    def save_load_and_copy(self):
        owner = self.fresh()
        owner.load_state_dict(self.owner.state_dict())
        self.owner = copy.deepcopy(owner)

    @invariant()
    def history_is_the_list(self):
        assert self.owner.bare.history()["value"].T.tolist() == self.rows
        assert self.owner.boxed.history()["x"].tolist() == self.rows
        assert self.owner.bare.pointer == self.owner.boxed.pointer == self.owner._bare_pointer


TestRecords = Records.TestCase
TestRecords.settings = settings(
    max_examples=40, stateful_step_count=30, derandomize=True, database=None, deadline=None
)
