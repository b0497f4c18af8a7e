"""Any sequence of operations does to containers what it does to plain lists of rows.

Set TDINTEROP_MACHINE_RUNS for a longer run.
"""

import copy
import io
import operator
import os
import pickle
import random
import sys
import tempfile

import pytest
import torch
from choices import any_index, copying, viewing
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from model import FLOATS, IDS, KEYS, NUMERIC, Cell, compute, filled, fresh, is_class

from tdinterop import NonTensorData, TensorDict, cat, collate, lazy_stack, load, save_batches, stack
from tdinterop._errors import BatchError, Error, LockedError

LIVE, MOST_ROWS, MOST_SUMS = 4, 18, 8
SHAPES = [(3,), (4,), (2, 3), (3, 3), (1,), (0,), (), (2, 0), (2, 1, 2)]
# The first three hold only plain tensors, and so take the fast paths.
KEY_SETS = [FLOATS, [*FLOATS, "pair"], [*FLOATS, "ids"], KEYS, KEYS]
# One seed for a rule's many small choices, which costs far less than a strategy for each.
step = rule(rng=st.integers(0, 2**32).map(random.Random))


class Containers(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.live, self.files, self.sums = [], [], 0
        self.made = []  # A view knows its base weakly, so none may be freed at a chance moment.
        self.folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=sys.platform == "win32")

    def teardown(self):
        with self.folder:
            for path, pair in self.files:  # Each holds the writes of mode "r+", and no others.
                pair.copy(load(path, allow_pickle=True)).check()

    @initialize(
        shape=st.sampled_from(SHAPES),
        keys=st.sampled_from(KEY_SETS) | st.lists(st.sampled_from(KEYS), min_size=1, unique=True),
        start=st.integers(0, IDS),
        as_class=st.booleans(),
    )
    def begin(self, shape, keys, start, as_class):
        self.keys = keys
        self.keep(fresh(shape, keys, start, as_class))

    @invariant()
    def containers_equal_their_rows(self):
        for pair in self.live:
            pair.check()

    def keep(self, pair):
        self.made.append(pair)
        if len(pair.rows) > MOST_ROWS or len(pair.shape) > 4:
            return pair.check()
        if len(self.live) == LIVE:
            # One with no rows goes first, or soon there would be nothing left to get wrong.
            self.live.remove(min(self.live, key=lambda old: bool(old.rows)))
        self.live.append(pair)

    def partner(self, rng, like, shape, keys):
        """Rows to go with `like`: new ones, or live ones, which may share its memory."""
        fitting = [p for p in self.live if p.shape == shape and set(keys) <= set(p.keys)]
        fitting = [p for p in fitting if is_class(p) == is_class(like)]
        if fitting and rng.random() < 0.6:
            return rng.choice(fitting).select(keys)
        return fresh(shape, keys, rng.randrange(IDS), is_class(like))

    def attempt(self, pair, write, *, whole=False):
        """Whether a write was made. If not, the invariant finds anything that it changed."""
        try:
            write()
        except LockedError:
            if pair.fragile or (whole and pair.unbatched and pair.borrowed and pair.is_view):
                return False
            raise
        return True

    def store(self, pair, ids, values, unbatched=None):
        for i, new in zip(ids.flatten().tolist(), values, strict=True):
            for key, value in new.items():
                pair.rows[i][key].value = value
        if unbatched is not None:
            if pair.borrowed:
                pair.unbatched, pair.borrowed = Cell(None), False
            pair.unbatched.value = unbatched

    @step
    def view(self, rng):
        pair = rng.choice(self.live)
        fn = viewing(rng, pair.shape)
        self.keep(pair.view(fn(pair.td), fn(pair.ids)))

    @step
    def reshape(self, rng):
        pair = rng.choice(self.live)
        shape = rng.choice([(len(pair.rows),), pair.shape[::-1], (1, len(pair.rows))])
        ids = pair.ids.view(shape)
        if rng.random() < 0.25:
            out = pair.view(pair.td.expand(2, *pair.shape), pair.ids.expand(2, *pair.shape))
            out.fragile = True
        elif pair.td.contiguous() is pair.td:
            out = pair.view(rng.choice([pair.td.view, pair.td.reshape])(shape), ids)
        else:
            out = pair.view(None, ids).copy(pair.td.reshape(shape).clone())
        self.keep(out)

    @step
    def copy_rows(self, rng):
        pair = rng.choice(self.live)
        if pair.shape:
            fn = copying(rng, pair.shape)
            self.keep(pair.copy(fn(pair.td), fn(pair.ids)))

    @step
    def join(self, rng):
        pair = rng.choice(self.live)
        other = self.partner(rng, pair, pair.shape, pair.keys)
        join = rng.choice([stack, lazy_stack, *[cat] * 2 * bool(pair.shape)])
        dim = rng.randrange(len(pair.shape) + (join is not cat))
        if pair.unbatched and pair.unbatched.value != other.unbatched.value:
            with pytest.raises(BatchError, match="'unbatched'"):
                join([pair.td, other.td], dim)
            other.td.update(pair.td.select("unbatched"))
        both = pair.view(None, pair.ids)
        both.rows += other.rows
        ids = (torch.cat if join is cat else torch.stack)(
            [pair.ids, pair.ids + len(pair.rows)], dim
        )
        self.keep(both.copy(join([pair.td, other.td], dim), ids))

    @step
    def take_apart_and_join(self, rng):
        pair = rng.choice(self.live)
        if pair.shape and pair.shape[0]:
            td = rng.choice([stack, collate])(list(pair.td))
            self.keep(pair.copy(td, pair.ids))

    @step
    def write_rows(self, rng):
        pair = rng.choice(self.live)
        index = any_index(rng, pair.shape)
        ids = pair.ids[index]
        keys = [key for key in pair.keys if key != "unbatched" and rng.random() < 0.85]
        source = self.partner(rng, pair, ids.shape, keys)
        if self.attempt(pair, lambda: pair.td.__setitem__(index, source.td)):
            self.store(pair, ids, source.values())

    @step
    def shift_rows(self, rng):
        pair = rng.choice(self.live)
        if pair.shape:
            later = rng.choice([slice(1, None), torch.arange(pair.shape[0])[1:]])
            values = pair.view(None, pair.ids[:-1]).values()
            if self.attempt(pair, lambda: pair.td.__setitem__(later, pair.td[:-1])):
                self.store(pair, pair.ids[1:], values)

    @step
    def fill_rows(self, rng):
        pair = rng.choice(self.live).select(set(KEYS) - {"struct"})
        index, number = any_index(rng, pair.shape), rng.randrange(9)
        if self.attempt(pair, lambda: pair.td.__setitem__(index, number)):
            rows = pair.view(None, pair.ids[index]).values()
            values = [
                {k: filled(v, number) for k, v in row.items() if k in NUMERIC} for row in rows
            ]
            self.store(pair, pair.ids[index], values)

    @step
    def write_bare_values(self, rng):
        pair = rng.choice(self.live)
        given = {"column": "new", "other": 7, "colour": "blue", "count": None, "text": None}
        given = {key: value for key, value in given.items() if key in pair.keys}
        index = any_index(rng, pair.shape)
        if self.attempt(pair, lambda: pair.td.__setitem__(index, given)):
            self.store(pair, pair.ids[index], [given] * pair.ids[index].numel())

    @step
    def write_in_place(self, rng):
        pair = rng.choice(self.live)
        source = self.partner(rng, pair, pair.shape, [k for k in pair.keys if rng.random() < 0.85])
        write = rng.choice([pair.td.update_, pair.td.copy_])
        if self.attempt(pair, lambda: write(source.td), whole=True):
            is_new = source.unbatched and source.unbatched is not pair.unbatched
            self.store(pair, pair.ids, source.values(), source.unbatched.value if is_new else None)

    @step
    def refused_write(self, rng):
        pair = rng.choice(self.live)
        index = any_index(rng, pair.shape)
        shape = pair.ids[index].shape
        source = fresh(shape, pair.keys, rng.randrange(IDS)).td
        wrong = {
            "tensor": torch.ones(*shape, 4),
            "other": torch.ones(*shape, 1),
            "ids": torch.full(shape, 0.5),
            "pair": {"low": torch.ones(shape), "high": torch.ones(*shape, 2)},
            "column": torch.ones(*shape, 2),
            "ragged": torch.ones(*shape, 2),
            "whole": NonTensorData("for some"),
            "count": torch.full(shape, 0.5),
        }
        keys = [key for key in wrong if key in pair.keys]
        if keys and shape.numel():
            key = rng.choice(keys)
            source.del_(key).set(key, wrong[key])  # Last, so that all the others were right.
            with pytest.raises(Error, match="entry"):
                pair.td[index] = source

    @step
    def change_keys(self, rng):
        pair = rng.choice(self.live)
        keys = rng.sample(self.keys, rng.randint(1, len(self.keys)))
        source, td = self.partner(rng, pair, pair.shape, keys), pair.td
        if pair.locked:
            with pytest.raises(LockedError):
                td.update(source.td.clone()) if set(keys) - {"whole"} else td.clear()
            td.unlock_()
            pair.locked = False
        elif rng.random() < 0.2:
            wrong = {"twin": torch.ones(99)} if pair.shape else {1: torch.ones(())}
            with pytest.raises(Error, match=r"entry 'twin'|a key must be"):
                td.update(source.td.to_dict() | wrong)
        elif rng.random() < 0.3 and len(pair.keys) > 1:
            key = rng.choice(pair.keys)
            del td[key]
            pair.drop(key)
        else:
            td.update(source.td)
            pair.share(source)

    @step
    def maths(self, rng):
        pair, in_place = rng.choice(self.live), rng.random() < 0.6
        if "tensor" in pair.keys and rng.random() < 0.3:
            pair = pair.select([*FLOATS, "pair"])  # For the fast paths.
        name, fn = rng.choice([("add", operator.add), ("sub", operator.sub), ("maximum", max)])
        self.sums += 1  # Only so many, since the numbers must stay exact in float32.
        if self.sums <= MOST_SUMS and rng.random() < 0.5:
            other = self.partner(rng, pair, pair.shape, pair.keys)
            operand, others, unbatched = other.td, other.values(), other.unbatched
        else:
            operand = rng.randrange(4)
            others = [
                filled(row, operand) | {"struct": {"inner": operand}} for row in pair.values()
            ]
            unbatched = Cell([operand] * 3)
        method = getattr(pair.td, name + "_" * in_place)
        try:
            values = [
                {k: compute(fn, v, theirs[k]) for k, v in row.items() if k in NUMERIC}
                for row, theirs in zip(pair.values(), others, strict=True)
            ]
        except ValueError:
            with pytest.raises(BatchError, match="ragged rows of equal shapes"):
                method(operand)
            return
        whole = pair.unbatched and compute(fn, pair.unbatched.value, unbatched.value)
        if not in_place:
            pair = pair.copy(method(operand))
            self.keep(pair)
        if not in_place or self.attempt(pair, lambda: method(operand), whole=True):
            self.store(pair, pair.ids, values, whole)

    @step
    def maths_on_a_tensor_under_two_keys(self, rng):
        pair = rng.choice(self.live).select(FLOATS)
        if "tensor" in pair.keys:
            pair.td["twin"] = rng.choice([pair.td["tensor"], pair.td["tensor"][..., 0]])
            values = [compute(operator.neg, row) for row in pair.values()]
            if self.attempt(pair, pair.td.neg_):
                self.store(pair, pair.ids, values)

    @step
    def copy_all(self, rng):
        pair = rng.choice(self.live)
        ways = [
            lambda td: td.clone(),
            lambda td: td.consolidate(),
            lambda td: pickle.loads(pickle.dumps(td, rng.choice([2, 4, 5]))),
            lambda td: pickle.loads(pickle.dumps(td.consolidate(), 5)),
            through_torch,
            copy.deepcopy,
        ]
        way = rng.choice(ways)
        out = pair.copy(way(pair.td))
        out.locked = way is ways[1]
        assert is_class(out) == is_class(pair)
        assert out.td.is_consolidated() or not out.locked
        self.keep(out)

    @step
    def preallocate(self, rng):
        pair = rng.choice(self.live).select(set(KEYS) - {"unbatched"})
        if pair.shape and pair.shape[0]:
            room = TensorDict(batch_size=pair.shape)
            for i in rng.sample(range(pair.shape[0]), pair.shape[0]):
                room[i] = pair.td[i]
            self.keep(pair.copy(room))

    @step
    def file(self, rng):
        pair, mode = rng.choice(self.live), rng.choice(["c", "c", "r", "r+"])
        path = os.path.join(self.folder.name, str(len(self.made)))
        if pair.shape and rng.random() < 0.3:
            save_batches(pair.td.split(2), path, progress=False, allow_pickle=True)
        else:
            pair.td.save(path, allow_pickle=True)
        out = pair.copy(load(path, mode=mode, allow_pickle=True))
        out.fragile, out.locked = mode != "c", mode == "r"
        assert is_class(out) == is_class(pair)
        self.files.append((path, out.view(None, out.ids) if mode == "r+" else pair.copy(None)))
        self.keep(out)


def through_torch(td):
    torch.save(td, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


TestContainers = Containers.TestCase
TestContainers.settings = settings(
    max_examples=int(os.environ.get("TDINTEROP_MACHINE_RUNS", "100")),
    stateful_step_count=30,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def masked_rows(valid):
    inner = TensorDict(x=torch.ones(len(valid)), batch_size=[len(valid)])
    return TensorDict(batch_size=[len(valid)]).set("n", inner, valid=torch.tensor(valid))


@pytest.mark.parametrize("name", ["add", "add_"])
@pytest.mark.parametrize("valid", [None, [False, True, True]])
@pytest.mark.parametrize("part", [lambda td: td, lambda td: td["n"]])
def test_a_nested_row_is_null_where_either_operands_is(name, valid, part):
    td = masked_rows(valid) if valid else TensorDict(n={"x": torch.ones(3)}, batch_size=[3])
    out = getattr(part(td), name)(part(masked_rows([True, False, True])))
    rows = out.decode("n") if "n" in out else out.decode()
    assert rows == [None if valid else {"x": 2}, None, {"x": 2}]


def test_uneven_nested_rows_keep_their_null_numbers_and_refuse_other_nulls():
    def sample(values):
        inner = TensorDict(batch_size=[len(values)])
        return TensorDict(n=inner.set("x", values, valid=torch.arange(len(values)) > 0))

    td = pickle.loads(pickle.dumps(lazy_stack([sample([1, 2]), sample([3, 4, 5])])))
    assert td.decode(("n", "x")) == [[None, 2], [None, 4, 5]]
    with pytest.raises(BatchError, match=r"'x'.*no null objects"):
        lazy_stack([sample(["a", "b"]), sample(["a", "b", "c"])])
