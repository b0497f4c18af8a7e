"""Parts of one table whose types pandas inferred apart, and templates that give them one type."""

import importlib.util
import io
import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal
from processes import Processes

import tdinterop
from tdinterop import TensorClass, cat
from tdinterop.adapters.pandas import from_pandas, to_pandas
from tdinterop.distributed import all_gather

ROWS = 12
CELLS = {
    "count": ["1", "-2", "20000001"],
    "mass": ["1", "2", "3", "2.5"],
    "flag": ["True", "False"],
    "name": ["Ada", "Bo", "é"],
    "kind": ["b", "a", "c"],
    "day": ["2020-01-01", "1999-12-31"],
}
BACKENDS = [None, "numpy_nullable", *["pyarrow"] * bool(importlib.util.find_spec("pyarrow"))]
GROUPS = {"x": ["mass", "flag", "count"]}


def read(lines, backend=None, header=CELLS, **options):
    options |= {"dtype_backend": backend} if backend else {}
    return pd.read_csv(io.StringIO("\n".join([",".join(header), *lines])), **options)


def cut_table(seed, backend, count):
    """A table, and its parts in some order. Runs of blanks leave some parts nothing to go by."""
    rng, columns = np.random.default_rng(seed), []
    for options in CELLS.values():
        cells, start = rng.choice(options, ROWS), rng.integers(ROWS)
        cells[start : start + rng.integers(ROWS - 2)] = ""
        columns.append(cells)
    lines = [",".join(row) for row in zip(*columns, strict=True)]
    # With a dtype backend, pandas 2.2 turns blank dates into the text "<NA>".
    dates = [] if backend and pd.__version__.startswith("2.") else ["day"]
    options = {"dtype": {"kind": "category"}, "parse_dates": dates}
    bounds = [0, *np.sort(rng.integers(ROWS + 1, size=count - 1)), ROWS]
    parts = [
        read(lines[start:stop], backend, **options).set_axis(pd.RangeIndex(start, stop))
        for start, stop in (bounds[i : i + 2] for i in rng.permutation(count))
    ]
    return read(lines, backend, **options), parts


def values_of(column):
    return [None if pd.isna(cell) is True else cell for cell in column]


def assert_whole(td, whole, parts):
    grouped = GROUPS["x"] if "x" in td else []
    got, expected = to_pandas(td), whole.loc[[row for part in parts for row in part.index]]
    assert got.index.tolist() == expected.index.tolist()
    assert got.columns.tolist() == expected.columns.tolist()
    for label, column in expected.items():
        assert values_of(got[label]) == values_of(column), label
        if label in grouped:  # Where its parts disagree, it has the matrix's dtype.
            continue
        # A blank part need not make floats of integers, nor objects of bools, as pandas does.
        if got[label].dtype not in ("Int64", "boolean") or column.dtype not in (float, object):
            assert str(got[label].dtype) == str(column.dtype), label


@pytest.mark.parametrize("groups", [None, GROUPS], ids=["columns", "group"])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seed", range(10))
def test_the_parts_join_to_the_whole(seed, backend, groups, tmp_path):
    whole, parts = cut_table(seed, backend, 2 + seed % 5)
    tds = [from_pandas(part, groups=groups) for part in parts]
    assert_whole(cat(tds), whole, parts)
    tdinterop.save_batches(iter(tds), tmp_path / "rows", progress=False)
    assert_whole(tdinterop.load(tmp_path / "rows"), whole, parts)


def gather_parts(rank):
    for seed in range(8):
        for backend in BACKENDS:
            whole, parts = cut_table(seed, backend, 2)
            assert_whole(all_gather(from_pandas(parts[rank])), whole, parts)


def test_the_parts_of_two_ranks_join_to_the_whole():
    with Processes(2) as processes:
        processes.run(gather_parts)


@pytest.mark.parametrize(
    "groups", [None, {"x": ["kind", "mass", "flag"]}], ids=["columns", "group"]
)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seed", range(5))
def test_a_stored_template_gives_every_part_the_same_types(seed, backend, groups, tmp_path):
    whole, parts = cut_table(seed, backend, 4)
    train = from_pandas(whole, groups=groups)
    train[:0].save(tmp_path / "schema")
    template = tdinterop.load(tmp_path / "schema")
    for part in parts:
        td = from_pandas(part, like=template)
        assert list(td.keys()) == list(train.keys())
        for key in td.keys():  # noqa: SIM118
            assert (td.column(key).dtype, td.spec(key)) == (
                train.column(key).dtype,
                train.spec(key),
            )
        got, expected = to_pandas(td), whole.loc[part.index]
        assert got.dtypes.equals(expected.dtypes)
        assert [values_of(got[n]) for n in CELLS] == [values_of(expected[n]) for n in CELLS]


def test_a_template_gives_its_class_and_dtypes_and_refuses_what_does_not_fit():
    class Bird(TensorClass):
        mass: torch.Tensor
        kind: torch.Tensor

    df = pd.DataFrame({"mass": [3.5, 4.0], "kind": pd.Categorical(["a", "b"])})
    template = Bird.from_pandas(df, index=False).float()[:0]
    birds = from_pandas(pd.DataFrame({"kind": ["b", None], "mass": [5, 6]}), like=template)
    assert isinstance(birds, Bird)
    assert (birds.mass.dtype, birds.kind.tolist()) == (torch.float32, [1, -1])
    with pytest.raises(ValueError, match=r"'kind'.*\['z'\].*like="):
        from_pandas(df.assign(kind="z"), like=template)
    for other, name in [(df.assign(eggs=1), "eggs"), (df[["kind"]], "mass")]:
        with pytest.raises((KeyError, RuntimeError), match=name):
            from_pandas(other, like=template)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("step", [1, -1])
def test_numbers_and_text_become_objects(backend, step, tmp_path):
    chunks = read(["10001,0", ",0", "10002,0", "7,0", "K1A,0"], backend, "ab", chunksize=2)
    tds = [from_pandas(chunk) for chunk in chunks][::step]
    tdinterop.save_batches(tds, tmp_path / "rows", progress=False)
    for td in (cat(tds), tdinterop.load(tmp_path / "rows")):
        column = to_pandas(td).sort_index()["a"]
        assert (column.dtype, values_of(column)) == (object, [10001, None, 10002, 7, "K1A"])


@pytest.mark.parametrize("order", [[0, 1, 2], [1, 0, 2], [0, 2, 1]], ids=str)
def test_a_chunk_whose_dates_are_not_parsed_makes_objects_of_them_all(order, tmp_path):
    cells = [pd.Timestamp("2020"), "unknown", pd.Timestamp("2021")]
    tds = [from_pandas(pd.DataFrame({"day": [cells[at]]})) for at in order]
    tdinterop.save_batches(tds, tmp_path / "rows", progress=False)
    for td in (cat(tds), tdinterop.load(tmp_path / "rows")):
        assert to_pandas(td)["day"].tolist() == [cells[at] for at in order]


def joined(*columns, **options):
    return to_pandas(cat([from_pandas(pd.DataFrame({"a": c}), **options) for c in columns]))["a"]


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [
        ([20000001], np.float32([np.nan]), "float64"),
        (pd.array([1], "Int8"), pd.array([300], "Int16"), "Int16"),
        (np.array(["2020"], "M8[s]"), np.array([1], "M8[ns]"), "datetime64[ns]"),
        (pd.array(["x"], object), pd.array(["y"], "string"), pd.Series(["x"]).dtype),
        (pd.Categorical([1]), pd.Categorical([2.5]), "category"),
        (pd.Categorical([1]), pd.Categorical(["x"]), "category"),
        (pd.Categorical(["x"]), pd.Categorical([None], [1.5]), "category"),
        (pd.Categorical([1]), pd.Categorical([None], [1.5]), "category"),
        ([[1]], [[2.5]], object),
        ([[]], [["x"]], object),
        ([[1]], [["x"]], object),
        ([None], [[1]], object),
    ],
)
def test_the_dtype_follows_the_joined_data(first, second, dtype, step):
    got = joined(*[first, second][::step])
    assert got.dtype == dtype
    assert values_of(got)[::step] == [*values_of(pd.Series(first)), *values_of(pd.Series(second))]


@pytest.mark.parametrize(
    ("first", "second", "options"),
    [
        (pd.Categorical(["x"]), pd.Categorical(["y"]), {"groups": {"x": ["a"]}}),
        (pd.Categorical(["x"]), [0], {"groups": {"x": ["a"]}}),
        (*(pd.Categorical([pd.Period("2020", freq)]) for freq in "MD"), {}),
        (*(pd.Categorical([pd.Timestamp("2020", tz=zone)]) for zone in ("UTC", None)), {}),
        (*(pd.interval_range(0, 1, closed=side) for side in ("left", "right")), {}),
    ],
    ids=["codes", "codes and numbers", "periods", "zones", "intervals"],
)
def test_numbers_that_stand_for_different_things_are_not_joined(first, second, options):
    with pytest.raises(RuntimeError, match="like="):
        joined(first, second, **options)


def test_an_index_and_labels_outlast_a_change_of_type():
    first = pd.DataFrame({7: [1]}, pd.MultiIndex.from_tuples([(1, 2)], names=[None, "n"]))
    second = pd.DataFrame({7: ["x"]}, pd.MultiIndex.from_tuples([("a", 2.5)], names=[None, "n"]))
    got = to_pandas(cat([from_pandas(first), from_pandas(second)]))
    assert (got.index.names, got.index.tolist()) == ([None, "n"], [(1, 2), ("a", 2.5)])
    assert got[7].tolist() == [1, "x"]


def test_groups_get_the_codes_of_categories():
    groups = {"x": ["a"]}
    train = from_pandas(pd.DataFrame({"a": pd.Categorical(["x", "y"])}), groups=groups)
    test = from_pandas(pd.DataFrame({"a": ["y"]}), groups=groups, categories=train)
    assert test["x"].tolist() == [[1]]
    assert to_pandas(cat([train, test]))["a"].tolist() == ["x", "y", "y"]


def test_chunks_in_order_give_the_range_index_back_and_shared_attrs_stay():
    chunks = list(read([f"{row},x" for row in range(5)], None, "ab", chunksize=2))
    for number, chunk in enumerate(chunks):
        chunk.attrs = {"site": "Palmer", "chunk": number}
    got = to_pandas(cat([from_pandas(chunk) for chunk in chunks]))
    assert_frame_equal(got, pd.concat(chunks), check_index_type=True)
    assert got.attrs == {"site": "Palmer"}


def imported(values, dtype=None, **options):
    return from_pandas(pd.DataFrame({"a": pd.Series(values, dtype=dtype)}), index=False, **options)


@pytest.mark.parametrize("dtype", [object, "string"])
@pytest.mark.parametrize("values", [[1234], [1234, "AB1"]])
def test_numbers_do_not_pass_a_template_of_text(values, dtype):
    text = imported(["01234"], dtype)
    with pytest.raises(RuntimeError, match="expected text"):
        imported(values, like=text[:0])
    for mixed in (imported([1, "x"]), cat([text, imported([1])])):
        assert imported(values, like=mixed[:0]).decode("a") == values


@pytest.mark.parametrize(
    ("source", "model"),
    [
        (pd.cut([0.5], [0, 1], right=False), pd.cut([0.5], [0, 1])),
        ([0.5], pd.cut([0.5], [0, 1])),
        tuple(pd.Categorical([pd.Period(ordinal=648, freq=freq)]) for freq in "MD"),
        tuple(pd.Categorical([pd.Timestamp("2024", tz=zone)]) for zone in (None, "UTC")),
        (pd.Categorical([pd.Period("2024-01")]), [648]),
    ],
)
def test_conform_refuses_categories_of_another_type(source, model):
    with pytest.raises(RuntimeError, match=r"categories of the type.*like="):
        imported(source).conform(imported(model)[:0], unknown="null")


def test_nan_is_a_null_beside_a_nullable_dtype(tmp_path):
    columns = [([1], None), ([np.nan], None), ([2], "Int64"), ([0.5, np.nan], None)]
    for order in itertools.permutations(columns, 3):
        tds = [imported(*column) for column in order]
        tdinterop.save_batches(tds, tmp_path / "rows", progress=False)
        expected = pd.concat([pd.Series(values, dtype=dtype) for values, dtype in order])
        for td in (cat(tds), tdinterop.load(tmp_path / "rows")):
            assert to_pandas(td)["a"].isna().tolist() == expected.isna().tolist()
            assert td.column("a").has_nulls == (expected.dtype == "Float64")


@pytest.mark.parametrize(
    "columns",
    [
        [([None], "string"), ([np.nan], None)],
        [([pd.Timestamp("2020")], None), (["x"], None)],
        [([2**53 + 1], None), ([np.nan], None), (["x"], None)],
    ],
)
def test_a_stream_joins_as_cat_does(columns, tmp_path):
    for order in itertools.permutations(columns):
        tds = [imported(*column) for column in order]
        tdinterop.save_batches(tds, tmp_path / "rows", progress=False)
        assert_frame_equal(to_pandas(tdinterop.load(tmp_path / "rows")), to_pandas(cat(tds)))


def test_a_column_is_not_joined_with_an_index():
    tds = [from_pandas(pd.DataFrame(row)) for row in [{"x": [1], "index": [50]}, {"x": [2]}]]
    with pytest.raises(RuntimeError, match=r"'index'.*role"):
        cat(tds, missing="null")


def test_an_index_that_does_not_fit_the_template_can_be_left_out():
    template, df = from_pandas(pd.DataFrame({"x": [1]}))[:0], pd.DataFrame({"x": [2]}, ["k"])
    with pytest.raises(RuntimeError, match="index=False"):
        from_pandas(df, like=template)
    assert from_pandas(df, like=template, index=False).decode() == [{"x": 2}]


def test_na_in_a_sample_is_a_null():
    batch = tdinterop.Collator(missing="null")([{"x": pd.NA}, {"x": 1}])
    assert (batch["x"].dtype, batch.decode("x")) == (torch.int64, [None, 1])
