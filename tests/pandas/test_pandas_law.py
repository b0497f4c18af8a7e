"""Exporting after an operation gives what pandas gives for that operation."""

import datetime as dt
import importlib.util
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

import tdinterop
from tdinterop.adapters.pandas import from_pandas, to_pandas

N = 6
NUMPY = "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16"
NULLABLE = "Int8 Int16 Int32 Int64 UInt8 UInt16 UInt32 UInt64 Float32 Float64 boolean"


def objects(*cells):
    return pd.Series(np.fromiter(cells, object), dtype=object)


def kinds():
    counts, words = [1, 0, None, 1, 1, 0], ["b", "", None, "é\n", "b", "nan"]
    days = pd.to_datetime(["2021-10-31 00:30", "2021-10-31 01:30", None] * 2)
    far = np.array(["1500-01-01", "9999-12-31", "NaT"] * 2, "M8[s]")
    steps = pd.date_range("2020", periods=N + 1, tz="Asia/Tokyo")
    yield from ((code, np.array([3, 0, 7, 1, 100, 5]).astype(code)) for code in NUMPY.split())
    yield from ((name, pd.array(counts, name)) for name in NULLABLE.split())
    yield from {
        "floats": [np.nan, np.inf, -0.0, 1e-310, 0.1, 2.0],
        "wide": pd.array([2**53 + 1, None, -(2**63), 2**63 - 1, 0, 1], "Int64"),
        "unsigned": np.array([2**64 - 1, 0, 2**63, 1, 2, 3], "u8"),
        "str": pd.array(words, "str"),
        "string": pd.array(words, "string[python]"),
        "object str": objects("a", None, np.nan, pd.NA, pd.NaT, "f"),
        "object int": objects(2**70, 1, None, 3, 4, 5),
        "object bool": objects(True, False, None, True, True, False),
        "mixed": objects(10001, "K1A", None, 2.5, True, [1]),
        "mixed arrays": objects(*[np.ones(1), np.ones(2, "f4")] * 3),
        "nothing": objects(*[None] * N),
        "bytes": objects(b"\xff", b"", None, b"a", b"b", b"c"),
        "date": objects(*[dt.date(2020, 1, 1 + i) for i in range(N)]),
        "decimal": objects(*map(Decimal, ["1.10", "-2", "1E+30", "0.001", "5"]), None),
        "dict": objects({"a": 1}, {}, None, {"b": [1]}, {"a": 2}, {"a": 3}),
        "tuple": objects((1, 2), (), None, ("a",), (3, 4), (5, 6)),
        "category": pd.Categorical(words, ["unused", "nan", "b", "é\n", ""]),
        "ordered": pd.Categorical(counts, [1, 0], ordered=True),
        "cut": pd.cut([1, 5, 9, 20, 2, 7], [0, 2.5, 6, 10]),
        "cut times": pd.cut(steps[:N], steps[::2]),
        "time category": pd.Categorical(days),
        "period category": pd.Categorical(days.to_period("h")),
        "mixed category": pd.Categorical([1, "1", None, 1, "a", 2.5]),
        **{f"datetime {unit}": days.as_unit(unit) for unit in ("s", "ms", "us")},
        "nanoseconds": days.as_unit("ns") + pd.Timedelta(1, "ns"),
        "far": far,
        "far zoned": pd.DatetimeIndex(far).tz_localize("UTC"),
        "zoned": days.tz_localize("UTC").tz_convert("Europe/Paris"),
        "offset": days.tz_localize(dt.timezone(-dt.timedelta(hours=3, minutes=30))),
        "dateutil": days.tz_localize("dateutil/Asia/Tokyo"),
        "timedelta": days - days[0],
        "period": days.to_period("Q-NOV"),
        "interval": pd.interval_range(0, N, closed="both"),
        "float interval": pd.arrays.IntervalArray.from_tuples([(0, 0.5), None, (1, 2)] * 2),
        "time interval": pd.IntervalIndex.from_breaks(steps),
        "sparse": pd.arrays.SparseArray([0, 0, 3, 0, 1, 0]),
        "sparse float": pd.arrays.SparseArray([np.nan, 1.5, np.nan, 0, 1, 2]),
        "sparse str": pd.arrays.SparseArray(["a", np.nan, "b", np.nan, "c", "d"]),
        "list": objects([1, 2], [], None, [2**53 + 1], [4, None], [6]),
        "even list": objects(*[[i + 0.1] * N for i in range(N)]),
        "word list": objects(["a"], [], None, ["b", "c"], ["d"], ["e"]),
        "deep list": objects([[1], [2, 3]], [], None, [[4]], [[]], [[5]]),
        "array": objects(None, *[np.arange(i, dtype="f4") for i in range(N - 1)]),
        "matrix": objects(None, *[np.full((i + 1, 5 - i), i, "u1") for i in range(N - 1)]),
        "word array": objects(*[np.array(["a"] * i, object) for i in range(N)]),
    }.items()
    if importlib.util.find_spec("pyarrow"):
        import pyarrow as pa

        money, lists = [Decimal("-1.25"), None, Decimal("3")] * 2, [[1, None], None, [2, 3]] * 2
        for array in [
            pa.array([2**53 + 1, None, 3] * 2),
            pa.array([0.5, None, 2] * 2, pa.float32()),
            pa.array([True, None, False] * 2),
            pa.array(words),
            pa.array(words).dictionary_encode(),
            pa.array(counts, pa.timestamp("ns", "Europe/Paris")),
            pa.array(counts, pa.duration("ms")),
            pa.array(counts, pa.date32()),
            pa.array(counts, pa.time64("us")),
            pa.array(money, pa.decimal128(9, 2)),
            pa.array(money, pa.decimal128(38, 2)),
            pa.array(lists, pa.list_(pa.int16())),
            pa.array(lists, pa.list_(pa.int16(), 2)),
            pa.array([{"a": 1, "b": "x"}, None, {"a": None, "b": "y"}] * 2),
        ]:
            yield f"arrow {array.type}", pd.arrays.ArrowExtensionArray(array)
        if hasattr(pa, "bool8"):  # Since pyarrow 18.
            yield "arrow bool8", pd.arrays.ArrowExtensionArray(pa.array(counts, pa.bool8()))


def frames():
    every = pd.DataFrame(dict(kinds()))
    small = every[["i8", "str", "category", "f4"]]
    yield "every kind", every, {}
    yield "shared", every.iloc[::-1], {"copy": False}
    yield "groups", every.iloc[:, :26], {"groups": {"x": ["f4", "Int8", "?"], "y": ["u1", "i2"]}}
    for name in ("str", "object str", "wide", "cut", "zoned", "period", "interval", "tuple"):
        yield f"{name} index", small.set_axis(pd.Index(every[name], tupleize_cols=False)), {}
    yield "multi-index", every.set_index(["category", "zoned", "wide", "str"])[["f4"]], {}
    gaps = pd.MultiIndex([[2**53 + 1, 5], ["a"]], [[0, -1, 1, 0, 1, 1], [0] * N])
    yield "gaps in a level", small.set_axis(gaps), {}
    yield "one level", small.set_axis(pd.MultiIndex.from_arrays([range(N)])), {}
    yield "index named as a column", small.rename_axis("str"), {}
    for name, labels in {
        "int": [3, 2, 1, 0],
        "clashing": [1, "1", "index", "1_1"],
        "duplicate": ["a", "a", "b", "a"],
        "tuple": pd.Index([("a", 1), ("a", 2), "a.1", None], tupleize_cols=False),
        "multi": pd.MultiIndex.from_product([["a", "b"], [1, 2]], names=["top", None]),
        "time": pd.DatetimeIndex(["2020", "2021", "2022", "2024"], name="year"),
        "categorical": pd.CategoricalIndex(list("dcba")),
    }.items():
        yield f"{name} labels", small.set_axis(labels, axis=1), {}
    noted = small.copy()
    noted.attrs = {"units": {"f4": "m"}, "made": pd.Timestamp("2020", tz="UTC"), 1: [2]}
    yield "attrs", noted, {}
    yield "no rows", every.iloc[:0], {}
    yield "no columns", every[[]], {}
    yield "nothing", pd.DataFrame(), {}
    yield "series", every["cut"], {}
    yield "unnamed series", every["Int8"].rename(None), {}


FRAMES = {name: (df, options) for name, df, options in frames()}
each_frame = pytest.mark.parametrize(("df", "options"), FRAMES.values(), ids=FRAMES)


def assert_same(got, expected):
    is_series = isinstance(expected, pd.Series)
    check = pd.testing.assert_series_equal if is_series else pd.testing.assert_frame_equal
    if isinstance(expected.index, pd.MultiIndex):  # As the manual says.
        expected = expected.set_axis(expected.index.remove_unused_levels())
    check(got, expected, check_exact=True)
    assert got.attrs == expected.attrs
    # pandas takes a list for an array, and one Decimal for another of the same value.
    for (_, mine), (_, theirs) in (
        [] if is_series else zip(got.items(), expected.items(), strict=True)
    ):
        if theirs.dtype == object:
            assert list(map(repr, mine)) == list(map(repr, theirs))


def operate(name, td, rows, rng, folder):
    """The container after an operation, and the source's rows that it should then hold."""
    size = len(rows)
    if name == "slice":
        part = slice(rng.integers(2), size - rng.integers(2), rng.integers(1, 3))
        return td[part], rows[part]
    if name in ("permute", "mask"):
        chosen = rng.permutation(size) if name == "permute" else rng.random(size) < 0.7
        return td[torch.from_numpy(chosen)], rows[chosen]
    if name == "split":
        cut = int(rng.integers(size + 1))
        return torch.cat(td.split([cut, size - cut])[::-1]), np.roll(rows, -cut)
    if name == "collate":
        return tdinterop.collate(list(td.unbind(0))) if size else td, rows
    if name == "pickle":
        return pickle.loads(pickle.dumps(td)), rows
    td.save(folder / "table.safetensors")
    return tdinterop.load(folder / "table.safetensors"), rows


@each_frame
@pytest.mark.parametrize("seed", range(3))
def test_the_law_holds_through_any_sequence_of_operations(df, options, seed, tmp_path):
    rng, before = np.random.default_rng(seed), df.copy()
    td, rows = from_pandas(df, **options), np.arange(len(df))
    assert_same(to_pandas(td), df)
    for name in rng.permutation(["slice", "permute", "mask", "split", "collate", "pickle", "save"]):
        td, rows = operate(name, td, rows, rng, tmp_path)
        assert_same(to_pandas(td), df.iloc[rows])
    assert_same(df, before)


@pytest.mark.parametrize("name", ["every kind", "groups", "multi-index", "attrs", "series"])
def test_the_law_holds_through_a_worker(name):
    df, options = FRAMES[name]
    rows, order = list(from_pandas(df, **options).unbind(0)), [4, 2, 0, 5, 1, 3]
    loader = DataLoader(rows, 4, sampler=order, num_workers=1, collate_fn=tdinterop.collate)
    assert_same(to_pandas(torch.cat(list(loader))), df.iloc[order])


@each_frame
def test_parts_that_were_imported_apart_can_be_joined(df, options):
    parts = [from_pandas(part, **options) for part in (df.iloc[:2], df.iloc[2:4], df.iloc[4:])]
    assert_same(to_pandas(torch.cat(parts)), df)


@each_frame
def test_a_stored_template_with_no_rows_gives_the_frame_back(df, options, tmp_path):
    from_pandas(df, **options)[:0].save(tmp_path / "schema")
    assert_same(to_pandas(from_pandas(df, like=tdinterop.load(tmp_path / "schema"))), df)


def test_every_kind_survives_a_cast_and_a_write():
    df, _ = FRAMES["every kind"]
    td = from_pandas(df)
    td[:2] = td[[3, 2]]
    assert_same(to_pandas(td), df.iloc[[3, 2, 2, 3, 4, 5]])
    real = df.drop(columns=["c8", "c16"])
    assert_same(to_pandas(from_pandas(real).float()).isna(), real.isna())
