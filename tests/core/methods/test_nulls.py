"""Reducing without nulls, and filling them."""

import datetime as dt
import math

import pytest
import torch

from tdinterop import Spec, TensorDict

T = torch.tensor
NAMES = ["sum", "mean", "prod", "std", "var", "amax", "amin", "logsumexp", "any", "all"]
VALID = T([[1, 0, 1, 1], [0, 1, 1, 0], [1, 1, 1, 1]]).bool()


def grid():
    numbers = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
    td = TensorDict(
        nan=numbers.masked_fill(~VALID, math.nan), s=[list("abcd")] * 3, batch_size=[3, 4]
    )
    td.set("rows", (numbers * 5).long(), valid=VALID)
    td.set("items", numbers[..., None], valid=VALID[..., None])
    return td.set("nested", {"x": numbers}, valid=VALID)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("key", ["nan", "rows", "items", ("nested", "x")])
def test_a_reduction_that_skips_nulls_is_that_of_the_rest(name, key):
    td = grid()
    data = td[key].view(3, 4)
    data = data.float() if name in ("mean", "std", "var", "logsumexp") else data

    def reduce(values):
        return getattr(values, name)(0)

    expected = torch.stack([reduce(row[valid]) for row, valid in zip(data, VALID, strict=True)])
    result = getattr(td, name)(1, skip_nulls=True)
    torch.testing.assert_close(result[key].view(3), expected)
    assert not result.has_nulls(key)
    assert "s" not in result
    assert getattr(td, name)(1, keepdim=True, skip_nulls=True)[key].shape[:2] == (3, 1)
    if name not in ("any", "all"):
        whole = getattr(td, name)(skip_nulls=True)[key]
        torch.testing.assert_close(whole.view(()), reduce(data[VALID]))


def test_extremes_and_totals_skip_nulls():
    td = TensorDict(batch_size=[3]).set("n", [-4, 0, -2], valid=[True, False, True])
    values, indices = td.max(0, skip_nulls=True)
    assert (values["n"], indices["n"], td.min(skip_nulls=True)["n"]) == (-2, 2, -4)
    assert (td.sum(reduce=True, skip_nulls=True), td.mean(reduce=True, skip_nulls=True)) == (-6, -3)
    assert td.all(skip_nulls=True)
    assert not td.all()


def test_no_value_gives_a_sum_of_zero_and_a_null_mean():
    td = TensorDict(batch_size=[2]).set("n", [1, 2], valid=[False, False])
    results = [
        getattr(td, name)(0, skip_nulls=True).decode("n") for name in ("sum", "mean", "amax")
    ]
    assert results == [0, None, None]
    assert td.fill_nulls(td.mean(0, skip_nulls=True)).decode("n") == [None, None]


def test_gradients_pass_by_the_nulls():
    x = T([1.0, math.nan, 3.0], requires_grad=True)
    td = TensorDict(x=x, batch_size=[3])
    (td.mean(0, skip_nulls=True)["x"] + td.fill_nulls(0)["x"].sum()).backward()
    assert x.grad.tolist() == [1.5, 0, 1.5]


def table():
    td = TensorDict(pay=T([1.0, 3.0, math.nan]), name=["a", None, "c"], batch_size=[3])
    td.set("age", [30, 0, 34], valid=[True, False, True])
    td.set("pet", [0, -1, 1], spec=Spec("categorical", labels=["cat", "dog"]))
    days = Spec("datetime", unit="D")
    return td.set("day", days.encode([None, "2024-01-02", None]), spec=days)


def test_a_table_is_normalised():
    td = table()
    result = (td - td.mean(0, skip_nulls=True)).fill_nulls(0)
    assert (result.decode("pay"), result.decode("age")) == ([-1, 1, 0], [-2, 0, 2])
    assert (result.decode("pet"), result["name"]) == (["cat", None, "dog"], ["a", None, "c"])


def test_each_key_takes_its_own_kind_of_value():
    td = table()
    filled = td.fill_nulls({"name": "?", "pet": "dog", "day": "2000-01-01"})
    assert filled.decode()[1] == {
        "pay": 3,
        "name": "?",
        "age": None,
        "pet": "dog",
        "day": dt.date(2024, 1, 2),
    }
    assert filled.decode("day")[0] == dt.date(2000, 1, 1)
    assert td.fill_nulls(td.mean(0, skip_nulls=True)).decode("age") == [30, 32, 34]
    earlier = td.fill_nulls(td.roll(1))
    assert earlier.decode()[1] == td.decode()[1] | {"name": "a", "age": 30, "pet": "cat"}
    assert earlier.decode("day") == [None, dt.date(2024, 1, 2), dt.date(2024, 1, 2)]


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (0.5, RuntimeError, "'age'.*can hold"),
        ({"pet": "fox"}, RuntimeError, "'pet'.*labels"),
        ({"age": "old"}, TypeError, "'age'.*numbers"),
        ({"agee": 1}, KeyError, "agee"),
        ("?", TypeError, "by key"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(value, error, message):
    with pytest.raises(error, match=message):
        table().fill_nulls(value)


def test_the_null_rows_of_a_nested_container_are_filled_or_go_on_in_its_entries():
    td = TensorDict(batch_size=[2]).set("n", {"x": [1, 2], "s": ["a", "b"]}, valid=[True, False])
    assert td.fill_nulls(7).decode("n") == [{"x": 1, "s": "a"}, {"x": 7, "s": None}]
    assert td.fill_nulls({}).decode("n") == [{"x": 1, "s": "a"}, None]


def test_isnan_sees_the_nan_in_a_null_slot():
    td = TensorDict(batch_size=[2]).set("x", torch.ones(2, 2), valid=[[True, False], [True, True]])
    assert td.isnan().decode("x") == [[False, True], [False, False]]
    assert td.isnan().any()
