"""Tables go into containers and come back as Arrow itself would have left them."""

import datetime as dt
import random
from decimal import Decimal

import duckdb
import hiding
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.dataset as pads
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from manual import ROOT, run_page
from torch.utils.data import DataLoader

import tdinterop
from tdinterop import NonTensorData, RaggedTensor, Spec, TensorClass, TensorDict, UnbatchedTensor
from tdinterop.adapters.arrow import from_arrow, iter_arrow, to_arrow

PAIR = pa.struct([("n", pa.int8()), ("s", pa.string())])
WORDS = pa.dictionary(pa.int8(), pa.string())
POOLS = [
    (pa.null(), [None]),
    (pa.bool_(), [True, False]),
    (pa.int8(), [-128, 5]),
    (pa.int64(), [2**53 + 1, -(2**63)]),
    (pa.uint16(), [65535, 1]),
    (pa.uint64(), [2**64 - 1, 0]),
    (pa.float16(), [np.float16(0.5), np.float16(-2)]),
    (pa.float64(), [0.1, float("inf")]),
    (pa.string(), ["", "é"]),
    (pa.string_view(), ["a", "more than twelve bytes"]),
    (pa.large_binary(), [b"\xff", b""]),
    (pa.timestamp("ns", "Europe/Paris"), [1, 2**62]),
    (pa.timestamp("s"), [-(2**34), 2**37]),
    (pa.date32(), [-1, 20000]),
    (pa.date64(), [0, 86400000]),
    (pa.time32("s"), [0, 86399]),
    (pa.time64("ns"), [1, 2]),
    (pa.duration("ms"), [-1, 7]),
    (pa.month_day_nano_interval(), [(1, 2, 3)]),
    (pa.decimal128(18, 3), [Decimal("-999999999999999.999"), Decimal(1)]),
    (pa.decimal256(50, 1), [Decimal(10**40), Decimal("0.1")]),
    (WORDS, ["a", "b", "c"]),
    (pa.list_(pa.int32()), [[], [1, None], [2, 3, 4]]),
    (pa.large_list(pa.field("element", pa.float32(), False)), [[0.5], []]),
    (pa.list_view(pa.bool_()), [[True, None], []]),
    (pa.list_(pa.timestamp("ns")), [[1, None], []]),
    (pa.list_(WORDS), [["x", None], ["y"]]),
    (pa.list_(pa.float32(), 2), [[1, None], [2, 3]]),
    (pa.list_(pa.list_(pa.int8(), 1), 2), [[[1], [None]]]),
    (pa.list_(pa.list_(pa.int8(), 2)), [[[1, None], [2, 3]], []]),
    (pa.list_(pa.list_(pa.timestamp("ns", "UTC"))), [[None, [], [1, None]], []]),
    (pa.list_(pa.string()), [["a", None], []]),
    (pa.list_(PAIR), [[None, {"n": 1, "s": None}], []]),
    (pa.fixed_shape_tensor(pa.int16(), [2, 2], ["h", "w"]), [[1, 2, 3, None]]),
    (pa.struct([("p", PAIR), pa.field("k", pa.int8(), False)]), [{"k": 1}, {"p": {}, "k": 2}]),
    (pa.map_(pa.string(), pa.timestamp("ms", "+02:00")), [[("a", 1), ("b", None)], []]),
]
if hasattr(pa, "decimal32"):  # pyarrow has had all of these types since version 19.
    POOLS += [(pa.decimal32(5, 2), [Decimal("-1.10")]), (pa.uuid(), [bytes(range(16))])]
    POOLS += [(pa.decimal64(12, -2), [Decimal("-1.1E+3")]), (pa.json_(), ["[1]"])]
    POOLS += [(pa.bool8(), [0, 1]), (pa.opaque(pa.binary(), "shape", "test"), [b"a"])]
SCHEMA = pa.schema(
    [
        pa.field(f"c{i}", kind, metadata={"n": "1"} if i % 2 else None)
        for i, (kind, _) in enumerate(POOLS)
    ],
    {"origin": "test", b"raw": b"\xff"},
)


def make_rows(count, seed=0):
    choose = random.Random(seed).choice
    return [[choose([None, *pool]) for _, pool in POOLS] for _ in range(count)]


def build(rows):
    return pa.table(
        [pa.array([r[i] for r in rows], f.type) for i, f in enumerate(SCHEMA)], schema=SCHEMA
    )


def chunked(rows, cut):
    """Two chunks with dictionaries of their own, neither at the start of its buffers."""
    spare = make_rows(3, 9)
    return pa.concat_tables([build(spare + part).slice(3) for part in (rows[:cut], rows[cut:])])


def check(td, expected):
    actual = to_arrow(td)
    actual.validate(full=True)
    assert actual.schema.equals(expected.schema, check_metadata=True)
    for field, mine, theirs in zip(actual.schema, actual.columns, expected.columns, strict=True):
        if "dictionary" in str(field.type):
            mine, theirs = mine.to_pylist(), theirs.to_pylist()
        assert mine == theirs, field


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 9), st.integers(0, 999))
def test_the_law(tmp_path_factory, count, seed):
    rng, rows = random.Random(seed), make_rows(count, seed)
    cut, order = rng.randint(0, count), rng.sample(range(count), count)
    mask = [rng.random() < 0.5 for _ in rows]
    table = chunked(rows, cut)
    td = from_arrow(table)
    check(td, table)
    check(td[cut:], table.slice(cut))
    check(td[torch.tensor(order, dtype=torch.int64)], build([rows[i] for i in order]))
    kept = [row for row, keep in zip(rows, mask, strict=True) if keep]
    check(td[torch.tensor(mask, dtype=torch.bool)], build(kept))
    turned = pa.concat_tables([table.slice(cut), table.slice(0, cut)])
    check(torch.cat(td.split([cut, count - cut])[::-1]), turned)
    check(torch.cat([from_arrow(build(rows[cut:])), from_arrow(build(rows[:cut]))]), turned)
    if count:
        check(tdinterop.collate(td.unbind(0)), table)
    file = tmp_path_factory.mktemp("law") / "file"
    td.save(file)
    check(tdinterop.load(file), table)


def test_the_law_through_a_worker():
    table = chunked(make_rows(7), 3)
    loader = DataLoader(list(from_arrow(table)), 3, num_workers=1, collate_fn=tdinterop.collate)
    check(torch.cat(list(loader)), table)


def test_kinds_and_specs_follow_from_the_schema():
    tables = [build(make_rows(6)), build([[None] * len(POOLS)]), SCHEMA.empty_table()[:0]]
    full, *others = map(from_arrow, tables)
    for td in others:
        for key in full.keys(True):
            assert type(td.get(key)) is type(full.get(key))
            specs = [each.spec(key) and each.spec(key).replace(labels=()) for each in (td, full)]
            assert specs[0] == specs[1]


def test_imports_and_exports_copy_unless_asked_not_to():
    source = np.arange(3)
    table = pa.table({"n": source})
    td = from_arrow(table)
    exported = to_arrow(td)
    td["n"].zero_()
    assert table["n"].to_pylist() == exported["n"].to_pylist() == [0, 1, 2]
    assert from_arrow(table, copy=False)["n"].data_ptr() == source.ctypes.data


def test_nan_is_no_null_and_odd_encodings_are_kept():
    runs = pa.RunEndEncodedArray.from_arrays([2, 3], [7, None])
    labels = pa.DictionaryArray.from_arrays([2, 1, 0], ["a", None, "a"])
    td = from_arrow(pa.table({"x": [float("nan"), None, 1], "runs": runs, "labels": labels}))
    back = to_arrow(td)
    assert (back["x"].null_count, back["runs"].chunk(0)) == (1, runs)
    assert td.decode("labels") == ["a", None, "a"]


def test_polars():
    size = pl.Enum(["small", "a;é", "large"])
    df = pl.DataFrame(
        {
            "size": pl.Series(["large", None, "small"], dtype=size),
            "sizes": pl.Series([["large"], None, []], dtype=pl.List(size)),
            "deep": pl.Series([[{"s": "large"}], None, []], dtype=pl.List(pl.Struct({"s": size}))),
            "kind": pl.Series(["b", "a", None], dtype=pl.Categorical),
            "text": ["more than twelve bytes", None, ""],
            "point": pl.Series([[1, 2], None, [3, None]], dtype=pl.Array(pl.Int8, 2)),
            "struct": [{"a": 1, "b": "x"}, None, {"a": None, "b": "y"}],
            "when": pl.Series([1, None, 3]).cast(pl.Datetime("ns", "Asia/Tokyo")),
            "price": [Decimal("1.50"), None, Decimal("-2.25")],
        }
    )
    td = from_arrow(df)
    assert (td["size"].tolist(), td.spec("size").labels) == ([2, -1, 0], ("small", "a;é", "large"))
    for rows in ([2, 0, 1], slice(1, 2), slice(0, 0)):
        back = pl.DataFrame(to_arrow(td[rows]))
        assert (back.schema, back.equals(df[rows])) == (df.schema, True)
    assert pl.from_arrow(td).struct.unnest().equals(df)
    assert (
        torch.cat([from_arrow(df[:1]), from_arrow(df[1:])]).decode("size") == df["size"].to_list()
    )


def test_duckdb():
    query = """select i, i::decimal(9, 2) d, i::hugeint h, [i, null] l, {'a': i} s, map {'k': i} m,
        'b'::enum('a', 'b') e, to_days(i::int) gap,
        date '2020-01-01' + i::int t from range(4) r(i)"""
    with duckdb.connect() as db:
        td = from_arrow(db.sql(query))
        assert td.decode("e") == ["b"] * 4
        back = db.from_arrow(to_arrow(td.flip(0))).fetchall()
        assert back == db.sql(f"{query} order by i desc").fetchall()


def test_parquet_streams_into_a_file(tmp_path):
    words = list("abcabddeef")
    for part in range(2):
        rows = range(5 * part, 5 * part + 5)
        labels = pa.array([words[i] for i in rows]).dictionary_encode()
        table = pa.table({"n": rows, "w": labels, "l": [None if i == 8 else [i] * i for i in rows]})
        (tmp_path / f"data/part={part}").mkdir(parents=True)
        pq.write_table(table, tmp_path / f"data/part={part}/rows.parquet", row_group_size=3)
    batches = list(iter_arrow(tmp_path / "data", 4))
    assert [b["w"].tolist() for b in batches] == [[0, 1, 2, 0], [1, 3, 3, 4], [4, 5]]
    tdinterop.save_batches(batches, tmp_path / "file", progress=False)
    check(
        tdinterop.load(tmp_path / "file"),
        pq.ParquetDataset(tmp_path / "data", partitioning=pads.partitioning(flavor="hive")).read(),
    )
    some = pads.dataset(tmp_path / "data").filter(pads.field("n") > 7)
    assert from_arrow(some, columns=["n"]).decode() == [{"n": 8}, {"n": 9}]
    pq.write_table(pa.table({"late": [1]}), tmp_path / "data/part=1/z.parquet")
    (batch,) = iter_arrow(tmp_path / "data", 11)
    assert (batch.decode("late"), batch.decode("n")) == ([None] * 10 + [1], [*range(10), None])


def test_any_container_exports():
    td = TensorDict(
        weights=torch.ones(2, 1, 2, dtype=torch.bfloat16, requires_grad=True),
        z=torch.full((2, 1), 1 + 2j).conj(),
        boxes=RaggedTensor.from_list([[torch.ones(1, 2)], [torch.ones(2, 1)]], [2, 1]),
        steps=TensorDict(n=torch.arange(4).view(2, 1, 2), batch_size=[2, 1, 2]),
        name=[["a"], ["b"]],
        run=NonTensorData("first"),
        scale=UnbatchedTensor(torch.tensor([3])),
        batch_size=[2, 1],
    )
    codes = torch.tensor([[-1], [1]])
    td.set("kind", codes, spec=Spec("categorical", labels=[10, 20], source={"other": 1}))
    td.set("days", codes, spec=Spec("duration", unit="D", attrs={"range": [0, 1]}))
    td.set("month", codes, spec=Spec("period", unit="M"))
    table = pa.table(td)
    assert table.to_pylist()[1] == {
        "weights": [1, 1],
        "z": {"real": 1, "imag": -2},
        "boxes": [[1], [1]],
        "steps": [{"n": 2}, {"n": 3}],
        "name": "b",
        "run": "first",
        "scale": [3],
        "kind": 20,
        "days": dt.timedelta(1),
        "month": 1,
    }
    assert table.field("days").metadata == {b"range": b"[0, 1]"}
    assert table.field("month").metadata == {b"logical": b"period", b"unit": b"M"}
    assert to_arrow(td[1, 0]).to_pylist()[0]["name"] == "b"
    assert from_arrow(to_arrow(td.empty())).batch_size == (2,)


def test_a_tensorclass_exports():
    class Row(TensorClass):
        valid: torch.Tensor
        spec: torch.Tensor

    row = Row(valid=torch.ones(1), spec=torch.zeros(1), batch_size=[1])
    assert to_arrow(row).to_pydict() == {"valid": [1], "spec": [0]}


def test_what_has_changed_since_the_import_is_exported_as_it_is():
    fields = [pa.field("n", pa.int8(), False), ("l", pa.large_list(pa.int8())), ("s", pa.binary())]
    td = from_arrow(pa.table([[1, 2], [[1], []], [b"a", b"b"]], schema=pa.schema(fields)))
    td[0] = {"n": None}
    td[:] = {"s": ["x", "y"]}
    back = to_arrow(tdinterop.Collator(pad={"l": 0})(td / 2))
    assert back.to_pydict() == {"n": [None, 1], "l": [[0.5], [0]], "s": ["x", "y"]}
    assert back.field("n") == pa.field("n", pa.float32())


def ordered(labels):
    return pa.DictionaryArray.from_arrays([0], labels, ordered=True)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([1])]), "Split it"),
        (pa.array([-(2**63)], pa.timestamp("ns")), "Cast it to int64"),
        (pa.array([[None]], pa.list_(pa.list_(pa.int8(), 2))), "no fixed size"),
        (pa.chunked_array([ordered(["a", "b"]), ordered(["b", "a"])]), "one dictionary"),
    ],
)
def test_what_cannot_be_kept_names_its_column(column, message):
    table = pa.table({"bad": column, "good": [1] * len(column)})
    with pytest.raises((TypeError, ValueError), match=f"from_arrow: entry 'bad'.*{message}"):
        from_arrow(table)
    for columns in ("good", ["good"], ["good", "good"]):
        assert list(from_arrow(table, columns=columns).keys()) == ["good"]


@pytest.mark.parametrize("values", [[1, "a"], ["a", b"b"], [["a"], [b"b"]], [object(), object()]])
def test_objects_that_arrow_cannot_hold_name_their_entry(values):
    with pytest.raises((TypeError, ValueError), match=r"to_arrow: entry \('a', 'b'\)"):
        to_arrow(TensorDict({"a": {"b": tdinterop.NonTensorStack(*values)}}, [2]))


def test_bad_arguments():
    table = pa.table([[1], [2]], names=["a", "a"])
    with pytest.raises(ValueError, match=r"entry 'a'.*Rename"):
        from_arrow(table)
    with pytest.raises(KeyError, match="column 'b' not found"):
        from_arrow(table, columns=["b"])
    with pytest.raises(TypeError, match="__arrow_c_stream__"):
        from_arrow({"a": [1]})
    with pytest.raises(TypeError, match="single column"):
        from_arrow(pl.Series([1]))
    with pytest.raises(TypeError, match="Int128"):
        from_arrow(pl.DataFrame({"a": pl.Series([1], dtype=pl.Int128)}))
    with pytest.raises(ValueError, match="positive batch_size"):
        iter_arrow(table, 0)


def test_the_manual(tmp_path):
    assert run_page(ROOT / "docs/adapters/arrow.md", tmp_path) == []


@pytest.mark.parametrize(
    "spec",
    [
        Spec("period", unit="M"),
        Spec("datetime", unit="D", calendar="noleap"),
        Spec("prng_key", impl="threefry2x32"),
        Spec(role="coordinate"),
    ],
)
def test_meaning_and_role_come_back(spec):
    keys = torch.tensor([4, 5], dtype=torch.uint32 if spec.impl else torch.int64)
    table = to_arrow(TensorDict(batch_size=[2]).set("x", keys, spec=spec))
    back = from_arrow(table)
    assert back.spec("x").replace(source={}) == spec
    assert (back["x"].dtype, back["x"].tolist()) == (keys.dtype, [4, 5])
    assert to_arrow(back).equals(table, check_metadata=True)
    back.set("x", keys, spec=Spec(source=back.spec("x").source))
    assert not to_arrow(back).field("x").metadata


@pytest.mark.parametrize("ids", [[1, 2], [[1, 2], [3, 4]]])
def test_fields_may_hide_every_method(ids):
    assert to_arrow(hiding.make(ids)).equals(to_arrow(hiding.plain(ids)))
    assert to_arrow(hiding.make(ids)).num_columns == len(hiding.HIDDEN) + 1
