"""What release 0.1.0 stored from this adapter opens for good, and joins with fresh data."""

import datetime as dt
from decimal import Decimal

import pyarrow as pa
import pytest
from release_0_1 import FORMS, stored

import tdinterop
from tdinterop.adapters.arrow import from_arrow, to_arrow


def table():
    point = pa.struct([("x", pa.float32()), ("tag", pa.string())])
    columns = {
        "int": pa.array([1, None, 3], pa.int16()),
        "float": pa.array([0.5, None, 2.0]),
        "flag": pa.array([True, None, False]),
        "text": pa.array(["é", None, ""]),
        "large": pa.array(["a", "b", "c"], pa.large_string()),
        "bytes": pa.array([b"\xff", None, b""]),
        "nothing": pa.nulls(3),
        "size": pa.array(["large", None, "small"]).dictionary_encode(),
        "seen": pa.array([0, None, 60], pa.timestamp("s", "UTC")),
        "day": pa.array([dt.date(2020, 2, 29), None, dt.date(1970, 1, 1)]),
        "clock": pa.array([dt.time(1, 2), None, dt.time(3, 4)]),
        "age": pa.array([1, None, 3], pa.duration("ms")),
        "price": pa.array([Decimal("1.50"), None, Decimal("-0.01")], pa.decimal128(5, 2)),
        "wide": pa.array([Decimal(10**30), None, Decimal(1)], pa.decimal128(38, 0)),
        "tokens": pa.array([[1, None], None, []], pa.list_(pa.int32())),
        "pairs": pa.array([[1, 2], None, [5, 6]], pa.list_(pa.int64(), 2)),
        "lists": pa.array([[[1], [2, 3]], None, [[]]]),
        "words": pa.array([["a", "b"], None, []]),
        "point": pa.array([{"x": 1, "tag": "a"}, None, {"x": None, "tag": "c"}], point),
        "points": pa.array([[{"x": 1, "tag": "a"}], None, []], pa.list_(point)),
        "map": pa.array([[("a", 1)], None, []], pa.map_(pa.string(), pa.int64())),
    }
    required = pa.field("id", pa.int64(), nullable=False, metadata={"unit": "1"})
    return pa.table(columns, metadata={"by": "us"}).append_column(required, [[7, 8, 9]])


def to_store():
    return {"arrow": from_arrow(table())}


@pytest.mark.parametrize("form", FORMS)
def test_it_exports_and_joins(form):
    old, fresh = stored("arrow", form), from_arrow(table())
    assert to_arrow(old).equals(table(), check_metadata=True)
    for parts in ([old, fresh], [fresh, old]):
        joined = to_arrow(tdinterop.cat(parts))
        assert joined.equals(pa.concat_tables([table(), table()]), check_metadata=True)


@pytest.mark.parametrize("form", FORMS)
def test_its_values(form):
    old = stored("arrow", form)
    assert old.decode("size") == ["large", None, "small"]
    assert old.decode("tokens") == [[1, None], None, []]
    assert old.decode("price") == [Decimal("1.50"), None, Decimal("-0.01")]
    assert old.decode("point") == [{"x": 1, "tag": "a"}, None, {"x": None, "tag": "c"}]
