"""What columns become, the options, exports of other containers, and bad input."""

import datetime as dt
from decimal import Decimal

import hiding
import numpy as np
import pandas as pd
import pytest
import torch
from manual import ROOT, run_page
from pandas.testing import assert_frame_equal
from torch import Tensor

from tdinterop import NonTensorData, RaggedTensor, Spec, TensorClass, TensorDict, UnbatchedTensor
from tdinterop.adapters.pandas import from_pandas, to_pandas

ODD_ZONE = dt.timezone(dt.timedelta(seconds=90))


@pytest.fixture
def df():
    return pd.DataFrame(
        {
            "mass": [3.5, 4.25, 5.0],
            "kind": pd.Categorical(["b", "a", None]),
            "eggs": pd.array([2, None, 1], "Int64"),
            "name": ["x", "y", "z"],
            "year": [2007, 2008, 2009],
        },
        index=[30, 10, 20],
    )


def test_columns_are_plain_tensors_with_specs_and_masks(df):
    td = from_pandas(df.assign(ids=[[1, 2], [3, 4], [5, 6]]))
    assert list(td.keys()) == ["mass", "kind", "eggs", "name", "year", "ids", "index"]
    assert (td["mass"].dtype, td.spec("mass")) == (torch.float64, None)
    assert (td["kind"].tolist(), td.spec("kind").labels) == ([1, 0, -1], ("a", "b"))
    assert (td["eggs"].tolist(), td.valid("eggs").tolist()) == ([2, 0, 1], [True, False, True])
    assert td["name"] == ["x", "y", "z"]
    assert isinstance(td["ids"], RaggedTensor)
    assert (td.float() * 2)["index"].tolist() == [30, 10, 20]


def test_methods_of_both_container_forms(df):
    class Bird(TensorClass):
        mass: Tensor
        name: list[str]
        valid: Tensor  # Hides a method.
        index: Tensor

    df = df.rename(columns={"eggs": "valid"})
    assert_frame_equal(TensorDict.from_pandas(df).to_pandas(), df)
    birds = Bird.from_pandas(df, columns=["mass", "name", "valid"])
    assert isinstance(birds, Bird)
    assert_frame_equal(birds.flip(0).to_pandas(), df[["mass", "name", "valid"]].iloc[::-1])


def test_columns_are_chosen_in_order_and_the_index_can_be_left_out(df):
    td = from_pandas(df, columns=["year", "mass"], index=False)
    assert_frame_equal(to_pandas(td), df[["year", "mass"]].reset_index(drop=True))
    assert_frame_equal(to_pandas(from_pandas(df, columns="year")), df[["year"]])


def test_a_default_index_aligns_shuffled_predictions(df):
    df = df.reset_index(drop=True)
    shuffled = from_pandas(df)[[2, 0, 1]]
    guesses = TensorDict(kind=shuffled["kind"], p=shuffled["mass"], batch_size=[3]).like(shuffled)
    df[["guess", "p"]] = guesses.to_pandas()
    assert df["guess"].equals(df["kind"])
    assert df["p"].equals(df["mass"])


def test_an_index_keeps_its_frequency_while_the_rows_have_one():
    df = pd.DataFrame({"x": range(8)}, index=pd.date_range("2020", periods=8, tz="Asia/Tokyo"))
    td = from_pandas(df)
    for rows in (slice(None), slice(2, 4), slice(None, None, 2), [3, 0, 1]):
        assert_frame_equal(to_pandas(td[rows]), df.iloc[rows])
    joined = torch.cat([td, from_pandas(df.iloc[[3, 0, 1]])])
    assert_frame_equal(to_pandas(joined), pd.concat([df, df.iloc[[3, 0, 1]]]))


def test_only_copy_false_shares_memory(df):
    df.attrs["tags"] = ["a"]
    before, td = df.copy(), from_pandas(df)
    out = to_pandas(td)
    out.attrs["tags"].append("b")
    for key in ("mass", "kind", "eggs", "index"):
        td[key].zero_()
    assert_frame_equal(df, before)
    assert_frame_equal(out, before)
    assert to_pandas(td).attrs == df.attrs == {"tags": ["a"]}
    assert np.shares_memory(from_pandas(df, copy=False)["mass"].numpy(), df["mass"].to_numpy())


def test_big_endian_numbers_come_back():
    df = pd.DataFrame({"x": np.array([1, 258], ">i4")})
    td = from_pandas(df)
    assert td["x"].tolist() == [1, 258]
    assert_frame_equal(to_pandas(td), df)


def test_a_group_is_one_matrix(df):
    td = from_pandas(df, groups={"x": ["year", "mass", "eggs"]})
    assert list(td.keys()) == ["x", "kind", "name", "index"]
    assert td.decode("x")[1] == [2008.0, 4.25, None]
    assert_frame_equal(to_pandas(td), df)
    assert to_pandas(td / 2)["year"].tolist() == [1003.5, 1004, 1004.5]
    assert to_pandas(td.float())["year"].dtype == "float32"
    assert list(from_pandas(df, columns=[], groups={"x": ["mass"]}).keys()) == ["x", "index"]


@pytest.mark.parametrize("blank", [np.nan, None])
def test_a_group_takes_categoricals_and_bools_with_blanks(df, blank):
    df = df.assign(mass=df["mass"].astype("float32"), wild=[True, blank, False])
    td = from_pandas(df, groups={"x": ["mass", "kind", "wild"]})
    assert td["x"].dtype == torch.float32
    assert td.decode("x") == [[3.5, 1, 1], [4.25, 0, None], [5, None, 0]]
    assert_frame_equal(to_pandas(td), df)
    assert_frame_equal(to_pandas(td.double())[["kind"]], df[["kind"]])
    assert to_pandas(td + 0.5)["kind"].tolist()[:2] == [1.5, 0.5]
    assert from_pandas(df, groups={"x": ["kind"]})["x"].dtype == torch.int64


def test_an_empty_column_of_strings_exports_as_strings(df):
    for td in (TensorDict(name=["a"], batch_size=[1]), from_pandas(df)):
        assert to_pandas(td[:0])["name"].dtype == df["name"].dtype


@pytest.mark.parametrize("dtype", ["category", "str", object])
def test_categories_reuse_a_vocabulary(df, dtype):
    train = from_pandas(df)
    test = from_pandas(
        df.assign(kind=pd.Series(["b", None, "b"], df.index, dtype)), categories=train
    )
    assert test["kind"].tolist() == [1, -1, 1]
    assert test.spec("kind") == train.spec("kind")
    with pytest.raises(ValueError, match=r"entry 'kind'.*\['c', 'd'\].*has not seen"):
        from_pandas(df.assign(kind=pd.Series(list("cad"), df.index, dtype)), categories=train)


def test_categories_match_intervals_and_ignore_unused_labels():
    train = from_pandas(pd.DataFrame({"bin": pd.cut([1, 3], [0, 2, 4])}))
    test = pd.DataFrame({"bin": pd.cut([3], [2, 4, 6])})
    assert from_pandas(test, categories=train)["bin"].tolist() == [1]
    with pytest.raises(ValueError, match="has not seen"):
        from_pandas(pd.DataFrame({"bin": [3]}), categories=train)


def test_a_join_unites_categories():
    parts = [pd.DataFrame({"c": pd.Categorical(list(text))}) for text in ("ba", "cb")]
    assert to_pandas(torch.cat([from_pandas(part) for part in parts]))["c"].tolist() == list("bacb")


def test_what_is_there_now_is_exported(df):
    td = from_pandas(df)
    halves = to_pandas(td.float() / 2)
    assert halves["eggs"].dtype == "Float32"
    assert halves["eggs"].tolist() == [1, pd.NA, 0.5]
    td["kind"] = torch.tensor([0.5, 1, 2])
    assert to_pandas(td)["kind"].tolist() == [0.5, 1, 2]
    out = TensorDict(name=torch.ones(3), eggs=torch.ones(3, 2), batch_size=[3]).like(td).to_pandas()
    assert (out["name"].dtype, out["eggs"][10].tolist()) == ("float32", [1, 1])


def test_a_renamed_key_is_the_new_label_and_a_new_one_is_padded():
    td = from_pandas(pd.DataFrame([[1, 2]], columns=[5, 6]))
    td.rename_key_("5", "five")
    assert set(to_pandas(td).columns) == {"five", 6}
    td = from_pandas(pd.DataFrame({("a", "b"): [1]})).set("p", torch.ones(1))
    assert list(to_pandas(td).columns) == [("a", "b"), ("p", "")]


def test_any_container_exports():
    numbers = torch.arange(6.0).view(2, 3)
    td = TensorDict(
        half=numbers.bfloat16(),
        grad=numbers.clone().requires_grad_(),
        obs={"pixels": numbers[..., None].expand(2, 3, 4), "word": [list("abc"), list("def")]},
        inner=TensorDict(v=torch.ones(2, 3, 2), batch_size=[2, 3, 2]),
        tokens=RaggedTensor.from_values(torch.arange(15), numbers.long()),
        origin=NonTensorData(["file"]),
        scale=UnbatchedTensor(torch.tensor(2.0)),
        batch_size=[2, 3],
        names=["env", "step"],
    )
    td.set("count", numbers.long(), valid=numbers != 1)
    td.set("price", numbers.long(), spec=Spec("decimal", scale=2))
    td.set("day", numbers.long(), spec=Spec("datetime", unit="D"))
    out = to_pandas(td)
    assert out.index.names == ["env", "step"]
    assert [str(out[name].dtype) for name in ("half", "obs.word", "count")] == [
        "float32",
        str(pd.Series(["a"]).dtype),
        "Int64",
    ]
    row = {key: np.asarray(cell).tolist() for key, cell in out.loc[(1, 0)].items()}
    assert row == {
        "half": 3,
        "grad": 3,
        "obs.pixels": [3] * 4,
        "obs.word": "d",
        "inner.v": [1, 1],
        "tokens": [3, 4, 5],
        "origin": ["file"],
        "scale": 2,
        "count": 3,
        "price": Decimal("0.03"),
        "day": dt.datetime(1970, 1, 4),
    }
    assert out["count"].isna().tolist() == [False, True, False, False, False, False]
    assert to_pandas(td[1, 0])["obs.word"].tolist() == ["d"]


def test_a_null_container_is_null_in_each_column():
    td = TensorDict(batch_size=[2])
    td.set("a", TensorDict(n=[1, 2], s=["x", "y"], batch_size=[2]), valid=[True, False])
    assert to_pandas(td).isna().to_numpy().tolist() == [[False, False], [True, True]]


@pytest.mark.parametrize(
    ("values", "options", "error", "text"),
    [
        (np.ones(2, np.longdouble), {}, TypeError, "entry 'c'.*astype"),
        (pd.date_range("2020", periods=2, tz=ODD_ZONE), {}, TypeError, "'c'.*IANA"),
        ([2**53 + 1, 0], {"groups": {"x": ["c", "f"]}}, ValueError, "'c'.*9007199254740993"),
        ([2**63 - 1, 0], {"groups": {"x": ["c", "f"]}}, ValueError, "'c'.*exactly"),
        (["a", "b"], {"groups": {"x": ["c"]}}, TypeError, "entry 'c'.*takes numbers"),
        ([True, 2], {"groups": {"x": ["c"]}}, TypeError, "entry 'c'.*takes numbers"),
        ([1, 2], {"groups": {"f": ["c"]}}, ValueError, "group 'f'.*Rename"),
        ([1, 2], {"groups": {"x": []}}, ValueError, "group 'x'"),
        ([1, 2], {"groups": {"x": ["c"], "y": ["c"]}}, ValueError, "another group"),
        ([1, 2], {"groups": {"x": ["d"]}}, KeyError, r"\['d'\].*\['c', 'f'\]"),
        ([1, 2], {"columns": ["d"]}, KeyError, r"\['d'\].*\['c', 'f'\]"),
        ([1, 2], {"columns": "cf"}, KeyError, r"\['cf'\].*\['c', 'f'\]"),
        ([1, 2], {"categories": {"c": [1]}}, TypeError, "categories="),
        ([1, 2], {"like": {"c": [1]}}, TypeError, "like="),
        ([1, 2], {"like": TensorDict(), "categories": TensorDict()}, ValueError, "Leave out"),
    ],
)
def test_bad_input_names_the_column_and_changes_nothing(values, options, error, text):
    df = pd.DataFrame({"c": values, "f": [0.5, 1.5]})
    before = repr(df)
    with pytest.raises(error, match=text):
        from_pandas(df, **options)
    assert repr(df) == before


def test_what_is_no_table_or_has_no_place_in_one_is_refused():
    with pytest.raises(TypeError, match="DataFrame or a Series, got dict"):
        from_pandas({"a": [1]})
    with pytest.raises(TypeError, match="container, got dict"):
        to_pandas({"a": [1]})
    td = TensorDict(batch_size=[1]).set(
        "t", [1], spec=Spec("datetime", unit="s", calendar="noleap")
    )
    with pytest.raises(TypeError, match=r"entry 't'.*noleap"):
        to_pandas(td)


@pytest.mark.filterwarnings("error")
def test_the_manual_runs(tmp_path):
    assert run_page(ROOT / "docs" / "adapters" / "pandas.md", tmp_path) == []


def test_groups_in_another_order_are_not_mixed_up():
    df = pd.DataFrame({"x": [1.0], "y": [2.0]})
    first, second = (from_pandas(df, groups={"f": list(order)}) for order in ("xy", "yx"))
    with pytest.raises(RuntimeError, match="columns"):
        first[0] = second[0]


@pytest.mark.parametrize("reference", [{"c": ["a", "b"]}, {"other": pd.Categorical(["a"])}])
def test_categories_that_cannot_give_the_codes_are_refused(reference):
    train = from_pandas(pd.DataFrame(reference))
    with pytest.raises(ValueError, match="categories="):
        from_pandas(pd.DataFrame({"c": pd.Categorical(["b"])}), categories=train)


@pytest.mark.parametrize("ids", [[1, 2], [[1, 2], [3, 4]]])
def test_fields_may_hide_every_method(ids):
    df = to_pandas(hiding.make(ids))
    pd.testing.assert_frame_equal(df, to_pandas(hiding.plain(ids)))
    assert len(df.columns) == 2 * len(hiding.HIDDEN)
    known = from_pandas(pd.DataFrame({"spec": pd.Categorical(["a", "b"])}), index=False)
    assert from_pandas(pd.DataFrame({"spec": ["b"]}), categories=hiding.hide(known))["spec"] == 1


def test_ragged_rows_with_more_dims_than_the_batch_become_lists():
    rows = [[torch.tensor([1]), torch.tensor([2, 3])]]
    td = TensorDict(r=RaggedTensor.from_list(rows, [1, 2]), batch_size=[1])
    assert to_pandas(td)["r"].tolist() == [[[1], [2, 3]]]
