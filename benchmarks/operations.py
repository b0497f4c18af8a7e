"""Every core operation against tensordict, on 2, 16 and 500 keys and in both container forms."""

import statistics
from types import SimpleNamespace

import tensordict
import torch
from core import ROWS
from harness import Case, Figure, same

import tdinterop

KEYS = (2, 16, 500)
PICKS, MASK = torch.randperm(ROWS)[:64], torch.rand(ROWS) < 0.5
ONE = torch.ones(ROWS, 8)


# Eight reads a call, or the call itself would be most of the time.
def read_field(td):
    return td.k0, td.k1, td.k0, td.k1, td.k0, td.k1, td.k0, td.k1


def read_key(td):
    return td["k0"], td["k1"], td["k0"], td["k1"], td["k0"], td["k1"], td["k0"], td["k1"]


class Subject:
    """One library's container, and what the operations need beside it."""

    def __init__(self, library, form, data):
        if form == "class":
            namespace = {"__annotations__": dict.fromkeys(data, torch.Tensor)}
            cls = type(library.TensorClass)("Batch", (library.TensorClass,), namespace)
            self.build = lambda values: cls(**values, batch_size=[ROWS])
            self.read, self.write = read_field, lambda td: setattr(td, "k1", ONE)
        else:
            self.build = lambda values: library.TensorDict(values, [ROWS])
            self.read, self.write = read_key, lambda td: td.__setitem__("k1", ONE)
        self.data = {key: tensor.clone() for key, tensor in data.items()}
        self.td, self.other = self.build(self.data), self.build(data)
        self.rows, self.part = self.other[:64].unbind(0), self.other[PICKS]
        self.half = list(data)[::2]


def written(td, index, value):
    td[index] = value
    return td


OPERATIONS = {
    "construction": lambda s: s.build(s.data),
    "read 8 entries": lambda s: s.read(s.td),
    "set an entry": lambda s: s.write(s.td),
    "update": lambda s: s.td.update(s.other),
    "select": lambda s: s.td.select(*s.half),
    "to_dict": lambda s: s.td.to_dict(),
    "int index": lambda s: s.td[3],
    "slice": lambda s: s.td[8:72],
    "tensor index": lambda s: s.td[PICKS],
    "mask": lambda s: s.td[MASK],
    "write a row": lambda s: written(s.td, 3, s.rows[0]),
    "write 64 rows": lambda s: written(s.td, PICKS, s.part),
    "update_": lambda s: s.td.update_(s.other),
    "reshape": lambda s: s.td.reshape(16, 16),
    "unsqueeze": lambda s: s.td.unsqueeze(0),
    "split": lambda s: s.td.split(64),
    "unbind 64 rows": lambda s: s.part.unbind(0),
    "stack 64 rows": lambda s: torch.stack(s.rows),
    "cat": lambda s: torch.cat([s.td, s.other]),
    "clone": lambda s: s.td.clone(),
    "detach": lambda s: s.td.detach(),
    "cast": lambda s: s.td.to(torch.float64),
    "apply": lambda s: s.td.apply(torch.neg),
    "add": lambda s: s.td + s.other,
    "multiply in place": lambda s: s.td.mul_(1.0),
    "mean": lambda s: s.td.mean(0),
}


def each(fn):
    return lambda s: {key: fn(tensor) for key, tensor in s.td.items()}


def parts(fn):
    return lambda s: [dict(zip(s.td, row)) for row in zip(*map(fn, s.td.values()))]  # noqa: B905


def assigned(index, source):
    def write(s):
        for tensor, new in zip(s.td.values(), source(s).values(), strict=True):
            tensor[index] = new
        return s.td

    return write


# The same work on a plain dict with no checks: about what torch alone costs.
LOOPS = {
    "int index": each(lambda t: t[3]),
    "slice": each(lambda t: t[8:72]),
    "tensor index": each(lambda t: t[PICKS]),
    "mask": each(lambda t: t[MASK]),
    "write a row": assigned(3, lambda s: s.rows[0]),
    "write 64 rows": assigned(PICKS, lambda s: s.part),
    "update_": lambda s: {k: t.copy_(s.other[k]) for k, t in s.td.items()},
    "reshape": each(lambda t: t.view(16, 16, 8)),
    "unsqueeze": each(lambda t: t[None]),
    "split": parts(lambda t: t.split(64)),
    "unbind 64 rows": lambda s: parts(torch.unbind)(SimpleNamespace(td=s.part)),
    "stack 64 rows": lambda s: {k: torch.stack([row[k] for row in s.rows]) for k in s.td},
    "cat": lambda s: {k: torch.cat([t, s.other[k]]) for k, t in s.td.items()},
    "clone": each(torch.Tensor.clone),
    "detach": each(torch.Tensor.detach),
    "cast": each(torch.Tensor.double),
    "apply": each(torch.neg),
    "add": lambda s: {k: t + s.other[k] for k, t in s.td.items()},
    "multiply in place": each(lambda t: t.mul_(1.0)),
    "mean": each(lambda t: t.mean(0)),
}


def as_dicts(subject):
    plain = {name: getattr(subject, name).to_dict() for name in ("td", "other", "part")}
    return SimpleNamespace(**plain, rows=[row.to_dict() for row in subject.rows])


def same_but_for_none(ours, theirs):
    """tensordict's class form sets the fields that `select` leaves out to None."""
    if tensordict.is_tensorclass(theirs):
        theirs = theirs.to_tensordict(retain_none=False)
    same(ours, theirs)


def operations():
    gains = []
    for form in ("dict", "class"):
        for keys in KEYS:
            data = {f"k{i}": torch.randn(ROWS, 8) for i in range(keys)}
            for name, fn in OPERATIONS.items():
                ours, theirs = Subject(tdinterop, form, data), Subject(tensordict, form, data)
                is_field = (form, name) == ("class", "read 8 entries")
                case = Case(
                    f"{name}, {keys} keys, {form}",
                    lambda fn=fn, s=ours: fn(s),
                    {"tensordict": lambda fn=fn, s=theirs: fn(s)},
                    {"tensordict": 1 / 3 if is_field else 1 / 0.7 if name == "update_" else 1},
                    same_but_for_none,
                    rounds=7,
                )
                if name in LOOPS and form == "dict":
                    plain = as_dicts(Subject(tdinterop, form, data))
                    case.others["the loop"] = lambda fn=LOOPS[name], s=plain: fn(s)
                yield case
                gains.append(case.seconds["tensordict"] / case.seconds["ours"])
    yield Figure("geometric mean of the gains", statistics.geometric_mean(gains), "x", least=2.5)


GROUPS = {"operations": operations}
