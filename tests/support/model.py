"""A container beside the plain list of rows that it must equal.

A row is a dict from keys to cells. A view has the same cells as its base, and a copy has new ones.
"""

import dataclasses
import functools
from typing import Any

import described
import rows
import torch
from invariants import check_invariants
from torch import Tensor

from tdinterop import RaggedTensor, TensorClass, TensorDict, UnbatchedTensor

IDS = 24
FLOATS = ["tensor", "other"]
MASKED = ["count", "point", "tokens", "text", "struct"]
KEYS = ["ids", "other", "pair", *rows.KINDS, "colour", *MASKED]
NUMERIC = set(KEYS) - {"column", "whole", "colour", "text"}
KINDS = {
    "subclass": rows.Metres,
    "ragged": RaggedTensor,
    "tokens": RaggedTensor,
    "unbatched": UnbatchedTensor,
}


class Fields(rows.Everything):
    pair: TensorDict | None = None
    colour: Tensor | None = None
    count: Tensor | None = None
    point: Tensor | None = None
    tokens: RaggedTensor | None = None
    text: list[str] | None = None
    struct: TensorDict | None = None
    twin: Tensor | None = None


class NullList(list):
    """A null row of a ragged entry, which still has a length."""


@dataclasses.dataclass(eq=False)
class Cell:
    value: Any


@dataclasses.dataclass(eq=False)
class Pair:
    td: Any
    shape: torch.Size
    keys: list[str]
    rows: list[dict[str, Cell]]
    unbatched: Cell | None
    borrowed: bool = False  # Whether a write gives it an unbatched tensor of its own.
    is_view: bool = False
    fragile: bool = False  # Whether it has expanded or mapped entries, which may refuse a write.
    locked: bool = False

    @property
    def ids(self):
        return rows.ids_of(*self.shape) if self.shape else torch.tensor(0)

    def view(self, td, ids):
        """The model of `td`, which shows the rows `ids` of this one."""
        shown = [dict(self.rows[i]) for i in ids.flatten().tolist()]
        changes = {"shape": ids.shape, "keys": list(self.keys), "is_view": True, "locked": False}
        return dataclasses.replace(self, td=td, rows=shown, **changes)

    def copy(self, td, ids=None):
        """The model of a copy of everything, or of the rows `ids`."""
        out = self.view(td, self.ids if ids is None else ids)
        out.rows = [{key: Cell(cell.value) for key, cell in row.items()} for row in out.rows]
        out.is_view, out.fragile, out.borrowed = False, False, ids is not None
        if ids is None and self.unbatched:
            out.unbatched = Cell(self.unbatched.value)
        return out

    def select(self, keys):
        keys = [key for key in self.keys if key in keys]
        out = self.view(self.td.select(*keys), self.ids)
        out.is_view = self.is_view
        for key in set(self.keys) - set(keys):
            out.drop(key)
        return out

    def drop(self, key):
        self.keys.remove(key)
        self.unbatched = None if key == "unbatched" else self.unbatched
        for row in self.rows:
            row.pop(key, None)

    def share(self, other):
        """Take the cells of `other` in place of these."""
        self.keys += [key for key in other.keys if key not in self.keys]
        self.fragile |= other.fragile
        if other.unbatched:
            self.unbatched, self.borrowed = other.unbatched, other.borrowed
        for row, new in zip(self.rows, other.rows, strict=True):
            row.update(new)

    def values(self):
        return [{key: cell.value for key, cell in row.items()} for row in self.rows]

    def check(self):
        td = self.td
        check_invariants(td)
        assert (td.batch_size, td.is_locked) == (self.shape, self.locked)
        assert sorted(td.keys()) == sorted(self.keys)
        whole = {"whole": "for all"} if "whole" in self.keys else {}
        if self.unbatched:
            whole["unbatched"] = self.unbatched.value
            assert td["unbatched"].tolist() == self.unbatched.value
        expected = [
            whole | {key: None if type(v) is NullList else v for key, v in row.items()}
            for row in self.values()
        ]
        assert rows.flat_list(td.decode(), len(self.shape)) == expected
        for key in KINDS.keys() & self.keys if self.shape else ():
            assert type(td.get(key)) is KINDS[key]
        if "subclass" in self.keys:
            assert td["subclass"].origin == "sea level"
        if "count" in self.keys:
            assert td["count"].flatten().tolist() == [row["count"] or 0 for row in expected]
        if "point" in self.keys:
            nulls = [number is None for row in expected for number in row["point"]]
            assert td["point"].isnan().flatten().tolist() == nulls
            assert td.spec("point") == described.METRES


def row_of(i):
    features = [i + 1.0, i + 1.5, i + 1.75]
    row = {key: described.row(i)[key] for key in ["colour", *MASKED]}
    if row["tokens"] is None:
        row["tokens"] = NullList([None] * (i % 3))
    return row | {
        "ids": i,
        "other": -float(i),
        "pair": {"low": i / 2, "high": features},
        "tensor": features,
        "subclass": features,
        "nested": [{"x": x, "tag": f"{i}.{j}"} for j, x in enumerate(features)],
        "ragged": rows.ragged_row(i).tolist(),
        "column": f"row {i}",
    }


@functools.cache
def stock(relabel):
    """Every key for every id. With `relabel`, the same colours have other codes."""
    ids = torch.arange(IDS)
    td = rows.make(ids).update(described.make(ids).select("colour", *MASKED))
    td.update({"other": -ids.float(), "pair": {"low": ids / 2, "high": td["tensor"].clone()}})
    if relabel:
        spec = described.COLOURS.replace(labels=described.COLOURS.labels[::-1])
        td.set("colour", (2 - td["colour"]).where(td["colour"] >= 0, -1), spec=spec)
    cells = [{key: Cell(value) for key, value in row_of(i).items()} for i in range(IDS)]
    return Pair(td, ids.shape, KEYS, cells, Cell([1.0, 2.0, 3.0]))


def fresh(shape, keys, start, as_class=False):
    ids = (torch.arange(torch.Size(shape).numel()) + start) % IDS
    source = stock(start % 2).select(keys)
    td = source.td[ids].reshape(shape).clone()
    td = Fields.from_tensordict(td) if as_class else td
    return source.view(td, ids.view(shape)).copy(td)


def is_class(pair):
    return isinstance(pair.td, TensorClass)


def compute(fn, value, *others):
    """`fn` of each number. Nulls spread, strings stay, and uneven lists are a ValueError."""
    if isinstance(value, str):
        return value
    if any(part is None for part in (value, *others)):
        return None
    if isinstance(value, dict):
        return {key: compute(fn, value[key], *(o[key] for o in others)) for key in value}
    if isinstance(value, list):
        cls = NullList if NullList in map(type, (value, *others)) else list
        return cls(compute(fn, *parts) for parts in zip(value, *others, strict=True))
    return fn(value, *others)


def filled(value, number):
    """`number` in place of each number and each null."""
    if isinstance(value, dict):
        return {key: filled(part, number) for key, part in value.items()}
    if isinstance(value, list):
        return [filled(part, number) for part in value]
    return value if isinstance(value, str) else number
