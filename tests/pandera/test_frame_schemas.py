"""The DataFrameSchema that a user already owns, on a container."""

import numpy as np
import pandas as pd
import pandera.pandas as pa
import pytest
import torch
from pandas.testing import assert_frame_equal
from pandera.config import config_context
from pandera.errors import SchemaError, SchemaErrors

from tdinterop import TensorClass, TensorDict
from tdinterop.adapters.pandas import from_pandas, to_pandas
from tdinterop.adapters.pandera import invalid_rows, validate

INDEXES = {
    "shuffled": pd.Index([40, 10, 30, 0, 20]),
    "repeated": pd.Index([0, 1, 0, 1, 0]),
    "levels": pd.MultiIndex.from_arrays([list("aabba"), [1, 1, 2, 2, 1]], names=["site", "n"]),
}


def birds(index=None):
    columns = {
        "mass": [3.5, np.nan, -1.0, 4.0, -2.0],
        "year": [2007, 2008, 2008, 2009, 2010],
        "kind": pd.Categorical(list("abcab")),
        "eggs": ["1", "two", "3", "-4", "5"],
    }
    return pd.DataFrame(columns, index)


def mass(*checks, **options):
    return {"columns": {"mass": pa.Column(float, list(checks), **options)}}


def failing(td, schema):
    return invalid_rows(td, schema).nonzero()[:, 0].tolist()


@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
@pytest.mark.parametrize(
    ("options", "rows"),
    [
        (mass(nullable=True), []),
        (mass(), [1]),
        (mass(pa.Check.gt(0), nullable=True), [2, 4]),
        (mass(pa.Check.gt(0, n_failure_cases=1)), [1, 2, 4]),
        (mass(pa.Check(lambda x: x > 0, element_wise=True), nullable=True), [2, 4]),
        (mass(pa.Check.gt(0), nullable=True) | {"drop_invalid_rows": True}, [2, 4]),
        ({"columns": {"^ma": pa.Column(float, pa.Check.gt(0), regex=True)}}, [1, 2, 4]),
        ({"columns": {"kind": pa.Column("category", pa.Check.isin(["a", "b"]))}}, [2]),
        ({"columns": {"year": pa.Column(int, unique=True)}}, [1, 2]),
        ({"columns": {"eggs": pa.Column(int, pa.Check.gt(0), coerce=True)}}, [1, 3]),
        ({"unique": ["kind"], "report_duplicates": "exclude_first"}, [3, 4]),
        ({"checks": pa.Check(lambda df: df["year"] < 2009)}, [3, 4]),
    ],
)
def test_invalid_rows_are_found_by_position(options, rows, index):
    td, schema = (
        from_pandas(birds(index), groups={"x": ["year", "mass"]}),
        pa.DataFrameSchema(**options),
    )
    with config_context(validation_enabled=False):
        assert failing(td, schema) == rows
    assert len(validate(td[~invalid_rows(td, schema)], schema)) == 5 - len(rows)


def test_the_index_is_checked_too():
    schema = pa.DataFrameSchema(index=pa.Index(int, pa.Check.lt(35), unique=True))
    assert failing(from_pandas(birds([40, 10, 30, 10, 20])), schema) == [0, 1, 3]
    levels = pa.MultiIndex([pa.Index(name="site"), pa.Index(int, pa.Check.lt(2), name="n")])
    assert failing(from_pandas(birds(INDEXES["levels"])), pa.DataFrameSchema(index=levels)) == [
        2,
        3,
    ]


def test_a_multi_index_that_must_be_unique():
    levels = pa.MultiIndex([pa.Index(name="site"), pa.Index(name="n")], unique=["site", "n"])
    index = pd.MultiIndex.from_arrays([list("aabba"), [1, 2, 1, 2, 1]], names=["site", "n"])
    assert failing(from_pandas(birds(index)), pa.DataFrameSchema(index=levels)) == [0, 4]


def test_a_check_that_reorders_its_result_blames_the_right_rows():
    schema = pa.DataFrameSchema(checks=pa.Check(lambda df: df["year"].sort_index() < 2009))
    assert failing(from_pandas(birds(INDEXES["shuffled"])), schema) == [3, 4]


@pytest.mark.parametrize(
    "options",
    [
        {"columns": {"absent": pa.Column()}},
        {"columns": {"eggs": pa.Column(int)}},
        {"strict": True},
        mass(pa.Check(lambda values: values.mean() > 9), nullable=True),
    ],
)
def test_a_failure_of_no_certain_row_raises(options):
    td, schema = from_pandas(birds()), pa.DataFrameSchema(**options)
    with pytest.raises(SchemaErrors):
        invalid_rows(td, schema)
    with pytest.raises((SchemaError, SchemaErrors)):
        validate(td, schema)


@pytest.mark.parametrize("groups", [None, {"x": ["year", "mass"]}])
@pytest.mark.parametrize("inplace", [False, True])
def test_validate_makes_the_changes_that_the_schema_makes_to_the_frame(groups, inplace):
    columns = {
        "mass": pa.Column(float, default=0.0),
        "year": pa.Column("int16", coerce=True),
        "kind": pa.Column("category"),
        "seen": pa.Column(bool, default=False),
    }
    index = pa.Index("int32", coerce=True)
    schema = pa.DataFrameSchema(columns, index=index, strict="filter", add_missing_columns=True)
    df = birds(INDEXES["shuffled"])
    td = from_pandas(df, groups=groups)
    out = validate(td, schema, inplace=inplace)
    assert_frame_equal(to_pandas(out), schema.validate(df), check_like=True)
    assert (out is td) == inplace
    assert not groups or out["x"][1].tolist() == [2008, 0]
    assert inplace or to_pandas(td).equals(df)


def test_a_model_checks_a_class_with_nested_keys_and_two_batch_dims():
    class Step(TensorClass):
        obs: TensorDict
        pixels: torch.Tensor

    class Model(pa.DataFrameModel):
        speed: float = pa.Field(alias="obs.speed", lt=5, coerce=True)

    obs = TensorDict(speed=torch.arange(6).view(2, 3), batch_size=[2, 3])
    steps = Step(obs=obs, pixels=torch.ones(2, 3, 4), batch_size=[2, 3])
    assert invalid_rows(steps, Model).nonzero().tolist() == [[1, 2]]
    out = validate(steps[:, :2], Model)
    assert isinstance(out, Step)
    assert (out.obs["speed"].dtype, out.pixels.shape) == (torch.float64, (2, 2, 4))
    assert out.obs["speed"].tolist() == [[0, 1], [3, 4]]


def test_only_the_invalid_rows_are_dropped_when_labels_repeat():
    td = from_pandas(birds(INDEXES["repeated"]))
    schema = pa.DataFrameSchema(**mass(pa.Check.gt(0)), drop_invalid_rows=True)
    assert validate(td, schema)["mass"].tolist() == [3.5, 4]
    with pytest.raises(ValueError, match="not in place"):
        validate(td, schema, inplace=True)


@pytest.mark.parametrize("call", [validate, invalid_rows])
def test_a_parser_that_moves_rows_is_refused(call):
    schema = pa.DataFrameSchema(**mass(), parsers=pa.Parser(lambda df: df.iloc[::-1]))
    with pytest.raises(ValueError, match="parsers"):
        call(from_pandas(birds())[[0, 2]], schema)
