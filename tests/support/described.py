"""A container with specs and nulls of every sort, all of which follow from the rows' ids."""

import datetime as dt

import torch
from rows import flat_list

from tdinterop import RaggedTensor, Spec, TensorDict, UnbatchedTensor

COLOURS = Spec("categorical", labels=["red", "green", "blue"])
TIME = Spec("datetime", unit="s", role="index")
METRES = Spec(attrs={"unit": "m"}, dims=["axis"])
LATITUDE = Spec(role="coordinate")
TABLE = Spec(attrs={"title": "rows"})


def row(i):
    """What `decode` must give for the row with this id."""
    tokens = [None if (i + n) % 4 == 0 else i + n for n in range(i % 3)]
    return {
        "colour": None if i % 4 == 3 else COLOURS.labels[i % 4],
        "time": dt.datetime(1970, 1, 1) + dt.timedelta(seconds=i),
        "count": None if i % 2 else i,
        "point": [None if i % 3 == 0 else i, -i],
        "tokens": None if i % 5 == 4 else tokens,
        "text": None if i % 3 == 1 else f"row {i}",
        "struct": None if i % 4 == 2 else {"inner": i},
        "latitude": [10.0, 20.0],
    }


def make(ids):
    n = torch.cat([ids.flatten(), torch.tensor([1])])
    tokens = RaggedTensor.from_list([i + torch.arange(i % 3) for i in n.tolist()])
    present = RaggedTensor.from_list([part % 4 != 0 for part in tokens.unbind()])
    td = TensorDict(batch_size=n.shape).set_spec(TABLE)
    td.set("colour", (n % 4).where(n % 4 < 3, -1), spec=COLOURS).set("time", n, spec=TIME)
    td.set("count", n.clone(), valid=n % 2 == 0)
    has_x = torch.stack([n % 3 != 0, n >= 0], 1)
    td.set("point", torch.stack([n, -n], 1).float(), spec=METRES, valid=has_x)
    td.set("tokens", tokens, valid=(n % 5 != 4, present))
    td.set("text", [f"row {i}" for i in n.tolist()], valid=n % 3 != 1)
    td.set("struct", {"inner": n.clone()}, valid=n % 4 != 2)
    td.set("latitude", UnbatchedTensor(torch.tensor([10.0, 20.0])), spec=LATITUDE)
    return td[:-1].clone().reshape(ids.shape)


def check(td, ids):
    assert td.batch_size == ids.shape
    assert flat_list(td.decode(), ids.ndim) == [row(i) for i in ids.flatten().tolist()]
    specs = [td.spec(key) for key in ("colour", "time", "point", "latitude", "count", None)]
    assert specs == [COLOURS, TIME, METRES, LATITUDE, None, TABLE]
    assert torch.equal(td["count"], ids * (ids % 2 == 0))
    assert torch.equal(td["point"][..., 0].isnan(), ids % 3 == 0)
