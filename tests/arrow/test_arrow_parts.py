"""Parts of one table whose types differ: files, chunks and shards."""

import datetime as dt
import itertools
import random
import re
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import tdinterop
from tdinterop import Collator, NonTensorData, NonTensorStack, TensorClass, TensorDict, cat
from tdinterop.adapters.arrow import _objects, from_arrow, iter_arrow, to_arrow

DAY, NOON = dt.date(2020, 1, 1), dt.datetime(2020, 1, 2, 12)


def write(folder, *tables):
    paths = [folder / f"part-{number}.parquet" for number in range(len(tables))]
    for table, path in zip(tables, paths, strict=True):
        pq.write_table(table if isinstance(table, pa.Table) else pa.table(table), path)
    return paths


def one(values, kind=None, **metadata):
    array = pa.array(values, kind)
    return pa.table([array], schema=pa.schema([pa.field("a", array.type, True, metadata or None)]))


def words(*values):
    return pa.array(values).dictionary_encode()


@pytest.mark.parametrize(
    ("parts", "kind", "values"),
    [
        ([[None], ["x"]], pa.string(), [None, "x"]),
        ([pa.nulls(1, pa.float64()), ["x"]], pa.string(), [None, "x"]),
        ([pa.nulls(1, pa.string()), [1], [2.5]], pa.float64(), [None, 1, 2.5]),
        ([[[]], [[1]]], pa.list_(pa.int64()), [[], [1]]),
        ([[[1], None], [[2.5, None]]], pa.list_(pa.float64()), [[1], None, [2.5, None]]),
        ([[[None], None], [[1]]], pa.list_(pa.int64()), [[None], None, [1]]),
        ([[True], [7]], pa.int64(), [1, 7]),
        ([np.uint8([200]), np.int8([-1])], pa.int16(), [200, -1]),
        ([np.float32([1]), [1700000001.5]], pa.float64(), [1, 1700000001.5]),
        ([[2**20], np.float32([0.5])], pa.float32(), [2**20, 0.5]),
        ([[1], [20000001], np.float32([0.5])], pa.float64(), [1, 20000001, 0.5]),
        ([[DAY], [NOON]], pa.timestamp("us"), [dt.datetime(2020, 1, 1), NOON]),
        ([[Decimal("10.5")], [Decimal("0.25")]], None, [Decimal("10.5"), Decimal("0.25")]),
        ([[Decimal(10**30)], [Decimal("0.5")]], None, [Decimal(10**30), Decimal("0.5")]),
        ([[float("nan")], ["x"]], pa.string(), [None, "x"]),
        ([words("b"), ["a"]], pa.string(), ["b", "a"]),
        ([words("b"), words("a", "b")], None, ["b", "a", "b"]),
        (
            [[{"role": "user"}, None], [{"role": "bot", "tool": "search"}]],
            None,
            [{"role": "user", "tool": None}, None, {"role": "bot", "tool": "search"}],
        ),
    ],
    ids=lambda value: None,
)
def test_files_unite_as_cat_unites_them(tmp_path, parts, kind, values):
    paths = write(tmp_path, *({"a": part} for part in parts))
    whole = from_arrow(tmp_path)
    assert whole.decode("a") == values
    united = to_arrow(whole).field("a").type
    assert kind in (None, united)
    for order in itertools.permutations(paths):
        joined = to_arrow(cat([from_arrow(path) for path in order], missing="null"))
        batches = [to_arrow(batch) for batch in iter_arrow(list(order), 1)]
        assert pa.concat_tables(batches).to_pylist() == joined.to_pylist()
        if not pa.types.is_struct(united):  # Its fields are in the order first seen.
            assert {batch.field("a").type for batch in batches} == {united}
        assert kind in (None, joined.field("a").type)


def test_objects_and_maps_unite_inside(tmp_path):
    pairs = [pa.map_(pa.string(), kind) for kind in (pa.int8(), pa.float32())]
    paths = write(
        tmp_path,
        {"l": [[{"n": 1}]], "m": pa.array([[("a", 1)]], pairs[0])},
        {"l": [[{"n": 2.5, "s": "x"}]], "m": pa.array([[("b", 0.5)]], pairs[1])},
    )
    lists = [[{"n": 1, "s": None}], [{"n": 2.5, "s": "x"}]]
    for td in from_arrow(paths), cat([from_arrow(path) for path in paths]):
        assert to_arrow(td).to_pydict() == {"l": lists, "m": [[("a", 1)], [("b", 0.5)]]}


@pytest.mark.parametrize(
    ("first", "later", "shown"),
    [
        (one([10001]), one(["00501"]), ("int64", "string")),
        (one([float("nan")] * 2**14 + [2.5]), one(["x"]), ("double", "string")),
        (one([2**53 + 1]), one([0.5]), ("int64", "double")),
        (one([{"b": [[1]]}]), one([{"b": [["x"]]}]), ("int64", "string")),
        (one(["x"]), one([b"x"]), ("string", "binary")),
        (one([{"b": 1}]), one([1]), ("struct<b: int64>", "int64")),
        (one([280.0], units="K"), one([7.0], units="degC"), ("'K'", "'degC'")),
        (one([1], logical="period", unit="M"), one([1]), ("'M'}", "int64")),
    ],
)
def test_an_error_names_the_column_both_types_and_both_files(tmp_path, first, later, shown):
    paths = write(
        tmp_path, *(table.append_column("fine", [[1] * len(table)]) for table in (first, later))
    )
    found = ".*".join(
        re.escape(f"{kind} in {path}") for kind, path in zip(shown, paths, strict=True)
    )
    with pytest.raises(ValueError, match=f"from_arrow: entry .?'a'.*{found}"):
        from_arrow(tmp_path)
    with pytest.raises(ValueError, match=f"iter_arrow: entry .?'a'.*{found}"):
        iter_arrow(tmp_path, 1)
    assert from_arrow(tmp_path, columns=["fine"]).decode("fine") == [1] * (len(first) + 1)


def test_units_must_agree_and_shared_metadata_is_kept(tmp_path):
    with pytest.raises(RuntimeError, match="units"):
        cat([from_arrow(one([280.0], units="K")), from_arrow(one([7.0], units="degC"))])
    tables = one([1], units="K", day="1"), one([2.5], units="K", day="2")
    tables = [t.replace_schema_metadata({"by": "us", "n": str(n)}) for n, t in enumerate(tables)]
    for td in from_arrow(write(tmp_path, *tables)), cat(list(map(from_arrow, tables))):
        schema = to_arrow(td).schema
        assert (schema.metadata, schema.field("a").metadata) == ({b"by": b"us"}, {b"units": b"K"})


def test_a_file_that_lacks_a_column_gives_nulls(tmp_path):
    required = pa.table([[3]], schema=pa.schema([pa.field("b", pa.int8(), False)]))
    write(tmp_path, {"a": [1, 2]}, required)
    assert from_arrow(tmp_path, columns=["b"]).decode("b") == [None, None, 3]
    table = to_arrow(from_arrow(tmp_path, columns=["b", "a"]))
    assert list(table.to_pydict().items()) == [("b", [None, None, 3]), ("a", [1, 2, None])]
    assert len(from_arrow(tmp_path, columns=[])) == 3
    with pytest.raises(KeyError, match="column 'c' not found"):
        from_arrow(tmp_path, columns=["c"])


def test_globs_and_no_data(tmp_path):
    for nothing in tmp_path, tmp_path / "*.parquet", []:
        with pytest.raises((ValueError, FileNotFoundError), match=r"no (Parquet )?file"):
            iter_arrow(nothing, 4)
    paths = write(tmp_path, {"a": [0]}, {"a": [1]}, {"a": [2]})
    assert from_arrow(tmp_path / "**/part-[02].parquet").decode("a") == [0, 2]
    assert from_arrow((paths[2], str(tmp_path / "*-[01].*"))).decode("a") == [2, 0, 1]
    assert from_arrow(paths[1].rename(tmp_path / "[1].parquet")).decode("a") == [1]


POOLS = {
    "number": [None, 1, 2**40 + 1, 0.5],
    "count": [None, None, 7],
    "flag": [None, True, False],
    "text": [None, None, "", "00501"],
    "when": [None, NOON],
    "price": [None, Decimal("1.5"), Decimal("100.25")],
    "tokens": [None, [], [None], [1, 2], [0.5]],
    "words": [None, [], ["a", None]],
    "boxes": [None, [], [[]], [[1, 2], [3]]],
    "turn": [None, {"role": "user"}, {"tool": {"n": 1}}, {"tool": {"n": 0.5, "tags": ["x"]}}],
    "turns": [None, [], [{"role": "user"}], [{"n": 1}, None]],
}


@pytest.mark.parametrize("seed", range(25))
def test_the_parts_of_a_table_join_to_the_whole(tmp_path, seed):
    rng = random.Random(seed)
    rows = [{name: rng.choice(pool) for name, pool in POOLS.items()} for _ in range(8)]
    cuts = [0, *sorted(rng.choices(range(9), k=3)), 8]
    parts = rng.sample([rows[start:end] for start, end in itertools.pairwise(cuts)], 4)

    def inferred(rows):
        return pa.table({name: pa.array([row[name] for row in rows]) for name in POOLS})

    whole, tables = inferred([row for part in parts for row in part]), list(map(inferred, parts))
    containers, paths = list(map(from_arrow, tables)), write(tmp_path, *tables)
    tdinterop.save_batches(containers, tmp_path / "parts", progress=False)
    tdinterop.save_batches(iter_arrow(paths, 3), tmp_path / "stream", progress=False)
    saved = [tdinterop.load(tmp_path / name) for name in ("parts", "stream")]
    for td in cat(containers), from_arrow(paths), *saved:
        table = to_arrow(td)
        table.validate(full=True)
        assert table.to_pylist() == whole.to_pylist()
        for name in POOLS.keys() - {"price", "turn", "turns"}:  # Their digits and order may differ.
            assert table.field(name).type == whole.field(name).type


def test_like_gives_every_shard_the_same_codes_and_dtypes(tmp_path):
    train = pa.table({"pet": words("cat", "dog"), "x": np.float32([1, 2]), "ids": [[1], [2, 3]]})
    from_arrow(train)[:0].save(tmp_path / "schema")
    like = tdinterop.load(tmp_path / "schema")
    shards = [
        pa.table({"x": [3], "ids": [[]], "pet": ["dog"]}),
        pa.table({"pet": words("dog"), "x": [None], "ids": [[4]]}),
        pa.table({"pet": ["dog"], "x": [0.5], "ids": [[None]]}),
    ]
    for shard in shards:
        for td in from_arrow(shard, like=like), *iter_arrow(shard, 2, like=like):
            assert td["pet"].tolist() == [1]
            assert to_arrow(td).schema == train.schema
            assert td.decode() == shard.to_pylist()
    with pytest.raises(RuntimeError, match="bird"):
        from_arrow(shards[0].set_column(2, "pet", [["bird"]]), like=like)
    with pytest.raises(TypeError, match="container as like"):
        iter_arrow(train, 2, like=train.schema)


def test_like_gives_its_class():
    class Row(TensorClass):
        x: torch.Tensor

    row = from_arrow(pa.table({"x": [1]}), like=Row(x=torch.ones(3), batch_size=[3]))
    assert (isinstance(row, Row), row.x.dtype, len(row)) == (True, torch.float32, 1)


def test_lists_of_lists_of_two_types_are_padded_unrounded():
    td = cat([from_arrow(one([[[2**24 + 1]]])), from_arrow(one([[[0.1]]]))])
    assert Collator(pad={"a": 0})(td)["a"].tolist() == [[[2**24 + 1]], [[0.1]]]


def test_no_strings_export_as_strings():
    td = TensorDict({"s": ["a"], "inner": {"s": ["b"]}}, [1])
    assert to_arrow(td[:0]).schema == to_arrow(td).schema


def test_more_strings_than_one_array_holds_export_at_any_depth(monkeypatch):
    text = "x" * 200
    pairs = pa.array([[(text, b"y" * 200)]] * 2, pa.map_(pa.string(), pa.binary()))
    table = pa.table({"s": [{"t": text}, None], "l": [[{"t": [text]}], None], "m": pairs})
    td = from_arrow(table)
    td["own"], td["run"] = NonTensorStack({"t": [text]}, None), NonTensorData(text)
    td["top"] = [text, text]
    before = to_arrow(td)
    monkeypatch.setattr(_objects, "_MAX_BYTES", 100)
    after = to_arrow(td)
    after.validate(full=True)
    assert after.to_pylist() == before.to_pylist()
    large = [field.name for field in after.schema if "large_string" in str(field.type)]
    assert large == ["s", "l", "m", "own", "run"]


@pytest.mark.parametrize(
    ("kind", "dtype", "number"),
    [
        (pa.float64(), torch.float64, 0.1),
        (pa.float32(), torch.float32, 1),
        (pa.int8(), torch.int8, 1),
    ],
)
def test_lists_of_lists_are_padded_in_their_dtype(kind, dtype, number):
    td = from_arrow(one([[[number, 2], [3]], [[5]], [[]]], pa.list_(pa.list_(kind))))
    pad = Collator(pad={"a": 0})
    assert pad(td[:2])["a"].tolist() == [[[number, 2], [3, 0]], [[5, 0], [0, 0]]]
    assert {pad(rows)["a"].dtype for rows in (td, td[2:], td.unbind(0))} == {dtype}
    assert to_arrow(pad(td[:2]))["a"].to_pylist() == pad(td[:2])["a"].tolist()


def imported(values, kind=None, **metadata):
    return from_arrow(one(values, kind, **metadata))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (one([[0.5]], pa.large_list(pa.float64())), one([["a"]])),
        (one([b"a"]), one(["a"])),
        (one([Decimal(1)], pa.decimal128(38, 2)), one(["a"])),
        (one([["a"]]), one(["a"])),
    ],
)
def test_typed_objects_of_different_types_are_not_joined(first, second):
    for pair in itertools.permutations([first, second]):
        with pytest.raises(RuntimeError, match="same kind of value"):
            cat(map(from_arrow, pair))


def test_numbers_do_not_pass_a_template_of_text():
    with pytest.raises(RuntimeError, match="expected text, got int"):
        TensorDict(a=[1234, None], batch_size=[2]).conform(imported(["01234"])[:0])


def test_an_error_shows_no_serialized_field():
    with pytest.raises(RuntimeError, match=r"exactly as Spec\(logical='datetime', unit='D'\)"):
        TensorDict(a=["2024-01-01T05:00"], batch_size=[1]).conform(imported([], pa.date32()))


def test_times_of_day_stay_such_and_keep_to_their_range():
    times = [dt.time(1, 2), dt.time(3, 4, 5, 6)]
    joined = cat([imported(times[:1], pa.time32("s")), imported(times[1:], pa.time64("us"))])
    assert to_arrow(joined)["a"].to_pylist() == times
    with pytest.raises(RuntimeError, match="times of day"):
        imported([dt.timedelta(2)]).conform(joined[:0])
    joined[0] = {"a": dt.timedelta(2)}
    with pytest.raises(ValueError, match="do not fit time64"):
        to_arrow(joined)


def test_a_decimal_with_too_many_digits_is_not_exported():
    td = imported([Decimal(1)], pa.decimal128(5, 2))
    td[0] = {"a": Decimal("123456.25")}
    with pytest.raises(ValueError, match="do not fit decimal128"):
        to_arrow(td)


def test_units_that_only_the_stored_field_has_must_agree():
    stored = imported([1.0], note="n", units="K")
    stored.set("a", stored["a"], spec=stored.spec("a").replace(attrs={}))  # As 0.1 left it.
    assert cat([stored, imported([2.0], units="K")]).spec("a").attrs == {"units": "K"}
    for join in (cat, lambda pair: pair[1].conform(pair[0])):
        with pytest.raises(RuntimeError, match="units 'K', got 'degC'"):
            join([stored, imported([2.0], units="degC")])


def test_a_file_of_nan_beside_ids_gives_nulls(tmp_path):
    write(tmp_path, one([1]), one([np.nan]), one([2**53 + 1]))
    assert from_arrow(tmp_path).decode("a") == [1, None, 2**53 + 1]


def test_a_partition_key_keeps_its_text(tmp_path):
    for name in ("zip=01234/day=1", "zip=10001/day=20"):
        (tmp_path / name).mkdir(parents=True)
        write(tmp_path / name, one([1]))
    td = from_arrow(tmp_path)
    assert (td.decode("zip"), td.decode("day")) == (["01234", "10001"], [1, 20])
    like = from_arrow(pa.table({"a": [1, 2], "zip": ["0", "1"], "day": words("20", "1")}))
    assert from_arrow(tmp_path, like=like).decode("day") == ["1", "20"]


def test_a_named_range_index_is_a_column(tmp_path):
    pd = pytest.importorskip("pandas")
    indexes = [pd.RangeIndex(10, 40, 10, name="id"), pd.Index([5, 7, 8], name="id")]
    frames = [pd.DataFrame({"a": [1, 2, 3]}, index) for index in indexes]
    tables = list(map(pa.Table.from_pandas, frames))
    write(tmp_path, *tables)
    for td in (
        from_arrow(tmp_path),
        cat(iter_arrow(tmp_path, 2)),
        cat(map(from_arrow, tables)),
        cat(from_arrow(table.to_reader()) for table in tables),
    ):
        pd.testing.assert_frame_equal(to_arrow(td.flip(0)).to_pandas(), pd.concat(frames)[::-1])
    with pytest.warns(UserWarning, match="'id' is only in pandas' metadata"):
        iter_arrow(tables[0].to_reader(), 2)
