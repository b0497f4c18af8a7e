"""What comes in through one of the pandas and Arrow adapters, and leaves through the other."""

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import tdinterop
from tdinterop.adapters.arrow import from_arrow, to_arrow
from tdinterop.adapters.pandas import from_pandas, to_pandas


def exported(column):
    return to_arrow(from_pandas(pd.DataFrame({"x": column}), index=False))


@pytest.mark.parametrize("unit", ["s", "ns"])
@pytest.mark.parametrize("zone", ["Asia/Tokyo", "+05:30"])
def test_categories_keep_their_zone(unit, zone):
    column = pd.Series(pd.date_range("2020", periods=2, tz=zone, unit=unit), dtype="category")
    table = exported(column)
    assert table["x"].type.value_type == pa.timestamp(unit, zone)
    pd.testing.assert_series_equal(to_pandas(from_arrow(table))["x"], column.rename("x"))


@pytest.mark.parametrize("cells", [[], [None]])
def test_strings_that_show_no_value_export_as_strings(cells):
    table = pa.table({"text": pa.array(cells, pa.string()), "blob": pa.array(cells, pa.binary())})
    assert to_pandas(from_arrow(table)).dtypes.tolist() == [pd.Series(["a"]).dtype, object]


def test_objects_keep_their_nanoseconds():
    time = pd.Timestamp("2020-01-01 00:00:00.000000001", tz="Asia/Tokyo")
    for cell in (time, pd.Timedelta(1), [time], {"at": time}):
        assert exported(pd.Series([cell, None], dtype=object))["x"].to_pylist() == [cell, None]
    with pytest.raises(TypeError, match=r"'x'.*zone"):
        exported(pd.Series([time, time.tz_localize(None)], dtype=object))


def test_maths_leaves_an_index_alone():
    df = pd.DataFrame({"x": [1.0, 2.0]}, index=pd.Index([7, 3], name="id"))
    for td in (from_arrow(df), from_arrow(to_arrow(from_pandas(df)))):
        pd.testing.assert_frame_equal(to_pandas(td * 2), df * 2)
    assert to_arrow(from_arrow(df)).equals(pa.table(df), check_metadata=True)


def test_periods_come_back():
    column = pd.Series(["2020-01", None], dtype="period[M]", name="x")
    pd.testing.assert_series_equal(to_pandas(from_arrow(exported(column)))["x"], column)
    with pytest.raises(TypeError, match=r"'x'.*periods"):
        exported(column.astype("category"))


def test_bins_are_exported_as_their_bounds():
    bins = pd.cut([5, 1, 99], [0, 4, 10])
    assert from_arrow(exported(bins)).decode("x") == [[4, 10], [0, 4], None]
    with pytest.raises(TypeError, match=r"'x'.*dictionary_decode"):
        from_arrow(pd.DataFrame({"x": bins}))
    unordered = pa.DictionaryArray.from_arrays([1, 0], pa.array([[1], [2, 3]]))
    assert from_arrow(pa.table({"x": unordered})).decode("x") == [[2, 3], [1]]


def test_objects_keep_their_instant_when_arrow_is_told_to_ignore_zones(monkeypatch):
    monkeypatch.setenv("PYARROW_IGNORE_TIMEZONE", "1")
    time = pd.Timestamp("2020-01-01", tz="Asia/Tokyo")
    assert exported(pd.Series([time], dtype=object))["x"].to_pylist() == [time]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda times: times.dictionary_encode(),
        lambda times: pa.ListArray.from_arrays([0, 1, 3], times),
        lambda times: pa.StructArray.from_arrays([times], ["t"]),
    ],
    ids=["dictionary", "list", "struct"],
)
def test_zoned_times_come_back_when_pyarrow_is_told_to_ignore_zones(wrap, monkeypatch):
    monkeypatch.setenv("PYARROW_IGNORE_TIMEZONE", "1")  # Importing Pandera does this.
    array = wrap(pa.array([0, None, 5]).cast(pa.timestamp("us", "Asia/Tokyo")))
    back = to_pandas(from_pandas(pd.DataFrame({"c": pd.arrays.ArrowExtensionArray(array)})))
    assert pa.array(back["c"]).equals(array)


def test_an_error_names_the_operation_and_the_column_once():
    twice = pd.arrays.ArrowExtensionArray(pa.DictionaryArray.from_arrays([0], ["a", "a"]))
    with pytest.raises(ValueError, match=r"^from_pandas: entry 'x': expected labels that differ"):
        from_pandas(pd.DataFrame({"x": twice}))


def test_structs_and_lists_from_read_parquet_save_without_pickle(tmp_path):
    columns = {
        "answers": [{"text": ["a", "b"], "start": [1, 2]}, None, {"text": [], "start": []}],
        "turns": [[{"role": "user", "tools": ["x"]}], [], None],
        "boxes": [[[1.0, 2.0], [3.0]], None, [[4.0]]],
        "words": [[["a"], ["b", None]], [[]], None],
        "counts": [[1, None], [2], None],
    }
    pq.write_table(pa.table(columns), tmp_path / "in")
    df = pd.read_parquet(tmp_path / "in")
    from_pandas(df).save(tmp_path / "out")
    assert repr(to_pandas(tdinterop.load(tmp_path / "out")).to_dict()) == repr(df.to_dict())


@pytest.mark.parametrize("index", [None, "key"])
def test_parquet_files_that_pandas_wrote_join(tmp_path, index):
    frames = [
        pd.DataFrame({"key": list("abc")[:rows], "id": pd.array([None, 2**53 + 1, 3][:rows])})
        for rows in (2, 3)
    ]
    frames = [frame.set_index(index) if index else frame for frame in frames]
    paths = [tmp_path / f"{number}.parquet" for number in range(2)]
    for frame, path in zip(frames, paths, strict=True):
        frame.to_parquet(path)
    for td in from_arrow(tmp_path), torch.cat([from_arrow(path) for path in paths]):
        expected = pd.concat(frames, ignore_index=index is None)
        pd.testing.assert_frame_equal(to_arrow(td).to_pandas(), expected)
