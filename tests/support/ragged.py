"""Every operation of a RaggedTensor, and a check of it against a loop over the rows.

An operation is one function, which is called on ragged operands and on those of each row:

    a, b    data of equal shapes        m    a mask like them     k   a bool for each item
    w       one value a row             d    a row's first dim    i   an index over the batch
    c       rows of other lengths       v    a value for each of a row's last dim
    start, count   a run within each row
"""

import contextlib
import functools
import math
import operator
import random
import zlib
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

import tdinterop
from tdinterop import RaggedTensor, TensorDict

S = slice
LOUD = (RuntimeError, TypeError, IndexError, NotImplementedError)
DTYPES = [torch.float32, torch.int64, torch.float64, torch.bool, torch.half, torch.uint8]
DTYPES += [torch.bfloat16]
# None is a dim that varies.
ROWS = {"tokens": (None,), "frames": (None, 3), "audio": (2, None), "images": (2, None, None)}
ROWS |= {"clips": (None, 2, 3), "grids": (None, None)}
BATCHES = {
    "some": ((5,), [3, 1, 4, 2, 6]),
    "no rows": ((0,), []),
    "one row": ((1,), [3]),
    "empty rows": ((4,), [0, 2, 0, 5]),
    "all empty": ((2,), [0, 0]),
    "as many rows as items": ((3,), [3, 3, 3]),
    "two batch dims": ((2, 3), [2, 3, 1, 2, 4, 3]),
    "long rows": ((3,), [130, 97, 260]),
}
STORES = ["tidy", "sliced", "strided", "shuffled", "overwritten"]


@dataclass
class Operation:
    fn: object
    loop: object = None  # For one row, where `fn` does not suit a tensor.
    waits: bool = False  # Whether it takes lengths from a tensor on the device.
    needs_items: bool = False  # Whether only the rows' first dim may vary.
    writes: bool = False


def floats(t):
    return t if t.is_floating_point() else t.float()


def reduced(name, row, dims, keepdim=False):
    """torch's reduction, and the manual's result for no items."""
    row = floats(row) if name in ("mean", "logsumexp") else row
    row = row.bool() if name in ("any", "all") else row
    if name in ("amax", "amin") and not all(row.shape[dim] for dim in dims):
        if row.dtype == torch.bool:
            low, high = False, True
        elif row.is_floating_point():
            low, high = -math.inf, math.inf
        else:
            low, high = torch.iinfo(row.dtype).min, torch.iinfo(row.dtype).max
        return row.new_full(row.sum(dims, keepdim).shape, low if name == "amax" else high)
    return getattr(row, name)(dims, keepdim)


def reduction(name, pick, keepdim):
    def dims(x):
        return pick(list(range(x.d, x.a.ndim)))

    return Operation(
        lambda x: getattr(x.a, name)(dims(x), keepdim),
        lambda x: reduced(name, x.a, dims(x), keepdim),
    )


def written(index, value):
    def fn(x):
        x.a[index(x)] = value(x)
        return x.a

    return fn


def in_place(fn, operand):
    def run(x):
        assert fn(x.a, operand(x)) is x.a
        return x.a

    return run


def fill(x):
    return True if x.a.dtype == torch.bool else 7


def unpadded(side):
    def fn(x):
        length = int(x.a.lengths.max()) + 1 if x.a.lengths.numel() else 1
        block, mask = x.a.padded(1, side, length=length), x.a.mask(side, length=length)
        return RaggedTensor.from_padded(block, mask)

    return fn


def from_offsets(x):
    lengths = x.a.offsets().diff().view(x.a.batch_size)
    return RaggedTensor.from_values(x.a.values(), lengths)


def joined(parts, dim):
    return lambda x: torch.cat(parts(x), dim(x))


OPERANDS = {
    "number": lambda x: 2,
    "rows": lambda x: x.b,
    "one a row": lambda x: x.w,
    "vector": lambda x: x.v,
}
ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"]
INDEXES = {
    "1:": (S(1, None),),
    ":-1": (S(-1),),
    "-2:": (S(-2, None),),
    ":50": (S(50),),
    "3:1": (S(3, 1),),
    "1::2": (S(1, None, 2),),
    "0": (0,),
    "-1": (-1,),
    "..., 1:": (..., S(1, None)),
    "..., -1": (..., -1),
    "..., None": (..., None),
    "::3, 0": (S(None, None, 3), 0),
    "-1, :2": (-1, S(2)),
    "1:, None": (S(1, None), None),
}
TABLE = {
    "neg": lambda x: -x.a,
    "pos": lambda x: +(x.a * 1),
    "invert": lambda x: ~x.a,
    "abs()": lambda x: abs(x.a),
    "where": lambda x: x.a.where(x.m, x.b),
    "where, one a row": lambda x: x.a.where(x.w > 2, 0),
    "torch.where": lambda x: torch.where(x.m, x.w, x.a),
    "torch.where, keywords": lambda x: torch.where(x.m, input=x.a, other=x.b),
    "masked_fill": lambda x: x.a.masked_fill(x.m, fill(x)),
    "torch.masked_fill": lambda x: torch.masked_fill(x.a, x.w > 2, fill(x)),
    "clamp": lambda x: x.a.clamp(2, 4),
    "clamp, tensors": lambda x: (x.a * 1).clamp(x.w, x.b),
    "torch.clamp": lambda x: torch.clamp(x.a, max=x.w),
    "torch.add, alpha": lambda x: torch.add(x.w, x.a, alpha=2),
    "torch.minimum": lambda x: torch.minimum(x.a, x.b),
    "torch.lerp": lambda x: torch.lerp(x.a, x.b, x.w),
    "torch.logical_and": lambda x: torch.logical_and(x.a, x.m),
    "torch.nan_to_num": lambda x: torch.nan_to_num(input=x.a, nan=3.0),
    "torch.zeros_like": lambda x: torch.zeros_like(x.a, dtype=torch.int32),
    "torch.special.expit": lambda x: torch.special.expit(x.a),
    "F.relu": lambda x: F.relu(x.a - 3),
    "F.gelu": lambda x: F.gelu(x.a, approximate="tanh"),
    "F.logsigmoid": lambda x: F.logsigmoid(x.a),
    "F.softmax": Operation(lambda x: F.softmax(x.a, dim=x.d), lambda x: floats(x.a).softmax(0)),
    "torch.sum": lambda x: torch.sum(x.a, dim=x.d, keepdim=True),
    "torch.cumsum": lambda x: torch.cumsum(x.a, x.d),
    "centred": Operation(
        lambda x: x.a - x.a.mean(-1, keepdim=True), lambda x: x.a - floats(x.a).mean(-1, True)
    ),
    "a mask for each item": lambda x: x.a * x.k[(..., *[None] * (x.a.ndim - x.k.ndim))],
    "to": lambda x: x.a.to(torch.float64),
    "drop items": Operation(lambda x: x.a[x.k], waits=True),
    "drop numbers": Operation(lambda x: x.a[x.m], waits=True),
    "narrow": Operation(
        lambda x: x.a.narrow(x.d, x.start, x.count),
        lambda x: x.a.narrow(0, int(x.start), int(x.count)),
        waits=True,
    ),
    "narrow, ints": lambda x: x.a.narrow(x.d, -1, 1),
    "narrow, last dim": lambda x: torch.narrow(x.a, -1, 1, 1),
    "cat": joined(lambda x: [x.a, x.c, x.b], lambda x: x.d),
    "cat, two dtypes": joined(lambda x: [x.a, x.b.to(torch.float64)], lambda x: x.d),
    "cat, last dim": joined(lambda x: [x.a, x.b], lambda x: -1),
    "cat, axis": lambda x: torch.concatenate([x.c, x.a], axis=x.d),
    "cat, a tensor": Operation(
        lambda x: tdinterop.cat([x.item, x.a], dim=x.d),
        lambda x: torch.cat([x.item, x.a]),
        needs_items=True,
    ),
    "map_values": Operation(
        lambda x: x.a.map_values(lambda a, b: torch.stack([a, a * b], -1), x.b),
        lambda x: torch.stack([x.a, x.a * x.b], -1),
        needs_items=True,
    ),
    "positions": Operation(lambda x: x.a.positions(), lambda x: torch.arange(len(x.a))),
    "padded, right": Operation(unpadded("right"), lambda x: x.a, waits=True, needs_items=True),
    "padded, left": Operation(unpadded("left"), lambda x: x.a, waits=True, needs_items=True),
    "offsets": Operation(from_offsets, lambda x: x.a, waits=True, needs_items=True),
    "write under a mask": Operation(written(lambda x: x.m, fill), writes=True),
    "write under an item mask": Operation(written(lambda x: x.k, fill), writes=True),
    "write rows under a mask": Operation(
        written(lambda x: x.k, lambda x: x.b[x.k]), waits=True, writes=True
    ),
    "write a number to all": Operation(written(lambda x: ..., fill), writes=True),
    "write one a row": Operation(written(lambda x: (*x.i, S(1, None)), lambda x: x.w), writes=True),
}
for name in [
    "abs",
    "exp",
    "log",
    "sqrt",
    "sigmoid",
    "tanh",
    "isnan",
    "isfinite",
    "clone",
    "detach",
]:
    TABLE[name] = lambda x, name=name: getattr(x.a, name)()
    TABLE[f"torch.{name}"] = lambda x, name=name: getattr(torch, name)(x.a)
for name in ["float", "long"]:
    TABLE[name] = lambda x, name=name: getattr(x.m, name)()
for name in [*ARITHMETIC, "eq", "ne", "lt", "le", "gt", "ge"]:
    fn = getattr(operator, f"__{name}__")
    for kind, other in OPERANDS.items():
        TABLE[f"{name}, {kind}"] = lambda x, fn=fn, other=other: fn(x.a, other(x))
        if kind in ("number", "one a row"):
            TABLE[f"{name}, {kind} first"] = lambda x, fn=fn, other=other: fn(other(x), x.a)
        if name in ARITHMETIC and kind != "vector":
            update = in_place(getattr(operator, f"__i{name}__"), other)
            TABLE[f"{name} in place, {kind}"] = Operation(update, writes=True)
PICKS = {"first": lambda d: d[:1], "last": lambda d: d[-1:], "all": list, "ends": lambda d: d[::2]}
for name in ["sum", "mean", "amax", "amin", "any", "all", "logsumexp"]:
    for kind, pick in PICKS.items():
        TABLE[f"{name} over {kind}"] = reduction(name, pick, False)
        TABLE[f"{name} over {kind}, keepdim"] = reduction(name, pick, True)
for name in ["softmax", "log_softmax", "cumsum"]:
    for kind, dim in {"first": lambda x: x.d, "last": lambda x: -1}.items():
        cast = floats if name != "cumsum" else torch.clone
        TABLE[f"{name} along {kind}"] = Operation(
            lambda x, name=name, dim=dim: getattr(x.a, name)(dim(x)),
            lambda x, name=name, dim=dim, cast=cast: getattr(cast(x.a), name)(dim(x)),
        )
for name, index in INDEXES.items():
    at = functools.partial(lambda x, index: (*x.i, *index), index=index)
    TABLE[f"[{name}]"] = lambda x, at=at: x.a[at(x)]
    TABLE[f"[{name}] = number"] = Operation(written(at, fill), writes=True)
    TABLE[f"[{name}] = rows"] = Operation(written(at, lambda x, at=at: x.b[at(x)]), writes=True)
TABLE = {name: op if isinstance(op, Operation) else Operation(op) for name, op in TABLE.items()}


def draw(shape, dtype, generator):
    """Small values with no zero divisor, and no ties among wide floats."""
    if dtype == torch.bool:
        return torch.rand(shape, generator=generator) < 0.5
    return (1 + 4 * torch.rand(shape, generator=generator, dtype=torch.float64)).to(dtype)


def store(rows, batch, how, example):
    """The rows as a RaggedTensor, whose buffer may hold them in any order and among others."""
    count, junk = (
        len(rows),
        torch.full_like(example, math.nan if example.is_floating_point() else 1),
    )
    if how == "sliced" or not rows:
        entry = RaggedTensor.from_list([junk, *rows, junk])[1:-1]
        entry = entry.clone() if how == "tidy" else entry
    elif how == "strided":
        entry = RaggedTensor.from_list([each for row in rows for each in (row, junk)])[::2]
    elif how == "shuffled":
        entry = RaggedTensor.from_list(rows[::-1])[list(range(count))[::-1]]
    elif how == "overwritten":
        entry = RaggedTensor.from_list([junk] * count)
        for at in reversed(range(count)):
            entry[at] = rows[at]
    else:
        entry = RaggedTensor.from_list(rows)
    return TensorDict(r=entry, batch_size=[count]).reshape(batch)["r"]


def rows_of(result, batch):
    if isinstance(result, RaggedTensor):
        assert result.batch_size == batch
        return list(TensorDict(r=result, batch_size=batch).reshape(math.prod(batch))["r"].unbind())
    assert result.shape[: len(batch)] == batch
    return list(result.reshape((math.prod(batch), *result.shape[len(batch) :])).unbind())


def make_rows(kind, lengths, dtype, generator, spoil):
    """The operands of each row."""
    found = []
    for number, length in enumerate(lengths):
        sizes = iter([length, 1 + (length + number) % 3 if length else 2])
        shape = [next(sizes) if size is None else size for size in ROWS[kind]]
        count = shape[0] // 2
        row = {
            "a": draw(shape, dtype, generator),
            "b": draw(shape, dtype, generator),
            "c": draw([number % 3, *shape[1:]], dtype, generator),
            "m": draw(shape, torch.bool, generator),
            "k": draw(shape[:1], torch.bool, generator),
            "w": draw([1] * len(shape), dtype, generator),
            "item": draw([1, *shape[1:]], dtype, generator),
            "start": torch.tensor(min(number, shape[0] - count)),
            "count": torch.tensor(count),
        }
        if spoil and number % 2 == 0:
            row["a"].view(-1)[:1] = [math.nan, math.inf, -math.inf][number // 2 % 3]
        found.append(row)
    return found


def weighted(rows):
    flat = torch.cat([row.reshape(-1) for row in rows])
    return (flat * (torch.arange(len(flat), device=flat.device) % 5 - 1.5)).sum()


def check_case(op, kind, batch_name, how, dtype, spoil, device, watch):
    """Whether there was a result to compare; else both refused."""
    (batch, lengths), generator = BATCHES[batch_name], torch.Generator().manual_seed(0)
    example, *rows = make_rows(kind, [7, *lengths], dtype, generator, False)
    if spoil:
        rows = make_rows(kind, lengths, dtype, generator, True)
    vector = draw([ROWS[kind][-1] or 1], dtype, generator)
    tracked = dtype in (torch.float32, torch.float64) and not spoil
    leaves = [row[key].requires_grad_() for row in rows for key in "abw"] if tracked else []

    def loop(row):
        x = SimpleNamespace(**{key: t.clone() for key, t in row.items()}, v=vector, d=0, i=())
        return (op.loop or op.fn)(x)

    moved = [{key: t.detach().to(device) for key, t in row.items()} for row in rows]
    ours = [row[key].requires_grad_() for row in moved for key in "abw"] if tracked else []
    x = SimpleNamespace(v=vector.to(device), d=len(batch), i=(S(None),) * len(batch))
    for key, like in example.items():
        parts, like = [row[key] for row in moved], like.to(device)
        if key in ("a", "b", "c", "m", "k"):
            own = STORES[(STORES.index(how) + (key in "bm")) % len(STORES)]
            setattr(x, key, store(parts, batch, own, like))
        elif key != "item" or op.needs_items:
            block = torch.stack(parts) if parts else like.new_empty((0, *like.shape))
            setattr(x, key, block.view(*batch, *like.shape))
    try:
        expected = [loop(row) for row in rows or [example]]
    except LOUD:
        if any(lengths):
            with pytest.raises(LOUD):
                op.fn(x)
        return False
    with contextlib.nullcontext() if op.waits else watch():
        result = op.fn(x)
    assert (result.dtype, result.device.type) == (expected[0].dtype, device.type)
    assert result.ndim == len(batch) + expected[0].ndim
    found = rows_of(result, batch)
    slack = {"rtol": 0.03, "atol": 0.03} if dtype in (torch.half, torch.bfloat16) else {}
    slack = slack if result.dtype.is_floating_point else {}
    for row, want in zip(found, expected[: len(rows)], strict=True):
        torch.testing.assert_close(row.cpu(), want, equal_nan=True, **slack)
    if not op.writes:
        for row, given in zip(rows_of(x.a, batch), rows, strict=True):
            torch.testing.assert_close(row.cpu(), given["a"], equal_nan=True, rtol=0, atol=0)
    if rows and any(want.requires_grad and want.numel() for want in expected):
        try:
            wanted = torch.autograd.grad(weighted(expected), leaves, materialize_grads=True)
        except RuntimeError:  # torch has no such derivative, or overwrote what that needs.
            return True
        with contextlib.nullcontext() if op.waits else watch():
            grads = torch.autograd.grad(weighted(found), ours, materialize_grads=True)
        grads = [grad.cpu() for grad in grads]
        torch.testing.assert_close(grads, list(wanted), equal_nan=True, rtol=1e-4, atol=1e-4)
    elif any(lengths) and not any(want.requires_grad for want in expected):
        assert not result.requires_grad
    return True


def cases(name, count):
    """A seeded choice in which each shape of rows and of batches, store and dtype has its turn."""
    rng = random.Random(zlib.crc32(name.encode()))
    kinds = [k for k in ROWS if not TABLE[name].needs_items or None not in ROWS[k][1:]]
    axes = [rng.sample(list(axis), len(axis)) for axis in (kinds, BATCHES, STORES, DTYPES)]
    for dtype in (torch.float64, torch.int64):
        yield "frames", "some", "tidy", dtype, False
    for step in range(count):
        kind, batch, how, dtype = (axis[(step + step // 24) % len(axis)] for axis in axes)
        yield kind, batch, how, dtype, dtype.is_floating_point and rng.random() < 0.3


def check(name, count, device=torch.device("cpu"), watch=contextlib.nullcontext):  # noqa: B008
    compared = 0
    for case in cases(name, count):
        try:
            compared += check_case(TABLE[name], *case, device, watch)
        except BaseException as error:
            error.add_note(f"in the case {case}")
            raise
    assert compared, "torch refused every case"
