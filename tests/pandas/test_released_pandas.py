"""What release 0.1.0 stored from this adapter opens for good, and joins with fresh data."""

import datetime as dt
import decimal

import numpy as np
import pandas as pd
import pytest
from release_0_1 import FORMS, stored

import tdinterop
from tdinterop.adapters.pandas import from_pandas, to_pandas

# pandas 3 has other types for text and times, so the release stored the frames of both.
MAJOR = 2 if pd.__version__.startswith("2.") else 3
GROUPS = {"grouped": {"features": ["mass", "eggs"]}}


def frames():
    times = pd.to_datetime(["2020-01-01", None, "2020-01-03"])
    plain = pd.DataFrame(
        {
            "mass": [3.5, np.nan, 4.0],
            "count": np.array([1, 2, 3], "uint16"),
            "flag": [True, False, True],
            "eggs": pd.array([2, None, 1], "Int64"),
            "maybe": pd.array([True, None, False], "boolean"),
            "species": pd.Categorical(["Adelie", None, "Gentoo"]),
            "size": pd.Categorical([2, 1, 2], ordered=True),
            "name": ["Ada", None, "Cy"],
            "text": pd.array(["a", None, "c"], "string[python]"),
            "price": [decimal.Decimal("1.5"), None, decimal.Decimal("-2")],
            "date": [dt.date(2020, 2, 29), None, dt.date(1970, 1, 1)],
            "seen": times,
            "zoned": times.tz_localize("UTC"),
            "age": times - times[0],
            "month": times.to_period("M"),
            "span": pd.interval_range(0, 3),
            7: [7, 8, 9],
        }
    )
    plain.attrs["title"] = "penguins"
    numbers = plain[["mass", "eggs", "count"]]
    index = pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)], names=["site", None])
    columns = pd.MultiIndex.from_tuples([("x", "mass"), ("x", "eggs"), ("y", "count")])
    return {
        "plain": plain,
        "grouped": numbers.set_axis(pd.date_range("2020-01-01", periods=3, name="day")),
        "levels": numbers.set_axis(index).set_axis(columns, axis=1),
    }


def convert(name):
    return from_pandas(frames()[name], groups=GROUPS.get(name))


def to_store():
    return {f"pandas{MAJOR}_{name}": convert(name) for name in frames()}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", frames())
def test_it_exports_and_joins(name, form):
    old, df = stored(f"pandas{MAJOR}_{name}", form), frames()[name]
    back = to_pandas(old)
    pd.testing.assert_frame_equal(back, df, check_exact=True)
    assert back.attrs == df.attrs
    for parts in ([old, convert(name)], [convert(name), old]):
        joined = to_pandas(tdinterop.cat(parts))
        pd.testing.assert_frame_equal(joined, pd.concat([df, df]), check_exact=True)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("major", sorted({2, MAJOR}))
def test_its_values_also_under_a_later_pandas(major, form):
    old = stored(f"pandas{major}_plain", form)
    assert old.decode("eggs") == [2, None, 1]
    assert old.decode("species") == ["Adelie", None, "Gentoo"]
    assert old.decode("seen") == [dt.datetime(2020, 1, 1), None, dt.datetime(2020, 1, 3)]
    assert to_pandas(old)["name"].dropna().tolist() == ["Ada", "Cy"]
    assert from_pandas(pd.DataFrame({"species": ["Gentoo"]}), categories=old)["species"] == 1


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", frames())
def test_what_pandas_2_imported_joins_with_a_later_import(name, form):
    df = frames()[name]
    # pandas 2 counted in nanoseconds, and a join never changes the unit of times.
    for key in {"seen", "zoned", "age"} & set(df.columns):
        df[key] = df[key].dt.as_unit("ns")
    df.index = df.index.as_unit("ns") if name == "grouped" else df.index
    old, fresh = stored(f"pandas2_{name}", form), from_pandas(df, groups=GROUPS.get(name))
    for parts in ([old, fresh], [fresh, old], [fresh, fresh, old]):
        joined, expected = to_pandas(tdinterop.cat(parts)), pd.concat([df] * len(parts))
        assert joined.columns.tolist() == expected.columns.tolist()
        assert joined.index.tolist() == expected.index.tolist()
        values = [each.astype(object).where(each.notna(), None) for each in (joined, expected)]
        assert values[0].to_numpy().tolist() == values[1].to_numpy().tolist()
        assert joined.attrs == df.attrs
