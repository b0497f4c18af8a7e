"""Pandera's schemas and models on containers."""

import collections
import datetime as dt
import pickle
from decimal import Decimal

import hiding
import manual
import numpy as np
import pandera.tensordict as pa
import pytest
import torch
from pandera import Check
from pandera.api.dataframe.model_components import check, dataframe_check, parser
from pandera.config import config_context
from pandera.errors import SchemaError, SchemaErrors, SchemaInitError, SchemaWarning
from torch import tensor
from torch.utils.data import DataLoader

from tdinterop import NonTensorData, RaggedTensor, Spec, TensorClass, TensorDict, UnbatchedTensor
from tdinterop.adapters.pandera import Validated, infer_schema, invalid_rows, validate
from tdinterop.testing import assert_close

NAN = float("nan")
SIZES = Spec("categorical", labels=["small", "medium", "large"], ordered=True)


class Point(TensorClass):
    x: torch.Tensor
    valid: torch.Tensor | None = None


def schema_of(**keys):
    return pa.TensorDictSchema(keys)


def one(value, **notes):
    return TensorDict(batch_size=[len(value)]).set("x", value, **notes)


def failing(td, **component):
    return invalid_rows(td, schema_of(x=pa.Tensor(**component))).nonzero()[:, 0].tolist()


@pytest.mark.parametrize("form", [TensorDict, Point])
def test_schemas_and_models_take_both_forms(form):
    class Model(pa.TensorDictModel):
        x: torch.float32 = pa.Field(shape=(None, 2), ge=0, no_inf=True)

    td = form(x=torch.ones(3, 2), batch_size=[3])
    for schema in (Model, Model.to_schema()):
        out = schema.validate(td)
        assert_close(out, td)
        assert out["x"].data_ptr() != td["x"].data_ptr()
        assert schema.validate(td, inplace=True) is td
        for bad in (-td, td / 0, td.double(), form(x=torch.ones(3), batch_size=[3])):
            with pytest.raises(SchemaError, match="'x'"):
                schema.validate(bad)


def test_a_single_row_with_no_batch_dims():
    td = TensorDict(x=RAGGED, s=["a", None, "c"], w=torch.ones(3).requires_grad_(), batch_size=[3])
    schema = schema_of(
        x=pa.Tensor(torch.float32, (None,), Check.ge(0), coerce=True),
        s=pa.Tensor(checks=Check.str_length(1)),
        w=pa.Tensor(torch.float64, (), Check.ge(0), coerce=True),
    )
    assert [invalid_rows(row, schema).item() for row in td.unbind(0)] == [False, True, True]
    assert schema.validate(td[0])["w"].requires_grad


def test_a_null_struct_and_a_ragged_entry_under_more_batch_dims():
    inner = TensorDict(x=[[1], [2, -1], [], [3]], batch_size=[4]).reshape(2, 2)
    td = TensorDict(batch_size=[2]).set("a", inner, valid=tensor([[True, True], [True, False]]))
    part = pa.Tensor(shape=(None, 2, None), checks=Check.ge(0), nullable=True)
    assert invalid_rows(td, pa.TensorDictSchema({("a", "x"): part})).tolist() == [True, False]
    assert invalid_rows(td, schema_of(a=pa.Tensor())).tolist() == [False, True]


def test_lazy_reports_everything():
    td = TensorDict(a={"b": tensor([1, -1])}, c=torch.ones(2), batch_size=[2])
    keys = {("a", "b"): pa.Tensor(checks=Check.ge(0)), "c": pa.Tensor(torch.int64)}
    keys |= {"d": pa.Tensor(), "e": pa.Tensor(required=False)}
    with pytest.raises(SchemaErrors, match="failed greater_than") as caught:
        pa.TensorDictSchema(keys, batch_size=(3,)).validate(td, lazy=True)
    counts = {"WRONG_DATATYPE": 2, "COLUMN_NOT_IN_DATAFRAME": 1, "DATAFRAME_CHECK": 1}
    assert caught.value.error_counts == counts


def test_every_failing_row_is_reported():
    td = TensorDict(x=torch.arange(60).reshape(30, 2), batch_size=[30])
    schema = schema_of(x=pa.Tensor(checks=Check.lt(11)))
    with pytest.raises(SchemaError, match="25 of 30 rows") as caught:
        schema.validate(td)
    assert caught.value.failure_cases["index"] == list(range(5, 30))
    assert caught.value.failure_cases["failure_case"][:2] == [11, 12]
    assert torch.equal(invalid_rows(td.reshape(5, 6), schema), torch.arange(30).view(5, 6) >= 5)


DAYS = Spec("datetime", unit="D")
CENTS = Spec("decimal", precision=5, scale=2)
RAGGED = [tensor([1, 2]), tensor([], dtype=torch.int64), tensor([3, -1, 5])]
CASES = [
    (one(tensor([1, 2, 1])), Check.eq(1), [1]),
    (one(tensor([1, 2, 1])), Check.ne(1, name="renamed"), [0, 2]),
    (one(tensor([1, 2, 3])), Check.notin([2, 2.5]), [1]),
    (one(tensor([1, 2, 3])), Check.in_range(1, 2.5, include_min=False), [0, 2]),
    (one(tensor([0.1, 0.2])), Check.le(0.1), [1]),
    (one(tensor([0.1, 0.2])), Check.gt(0.1), [0]),
    (one(tensor([1.0, float("inf")]).half()), Check.le(1e6), [1]),
    (one(tensor([0.1, 0.2]).double()), Check.isin([tensor(0.2).item()]), [0]),
    (one(tensor([44, 200], dtype=torch.uint8)), Check.eq(300), [0, 1]),
    (one(tensor([44, 200], dtype=torch.uint8)), Check.in_range(-1, 300), []),
    (one(tensor([2**53, 2**53 + 1])), Check.le(2.0**53), [1]),
    (one(tensor([1, 2**63 + 1], dtype=torch.uint64)), Check.le(2**63), [1]),
    (one(tensor([1, 9], dtype=torch.uint16)), Check.le(5), [1]),
    (one(tensor([True, False])), Check.eq(True), [1]),
    (one(tensor([1.0, NAN, -1.0])), Check.ge(0), [2]),
    (one(tensor([1.0, NAN, -1.0])), Check.ge(0, ignore_na=False), [1, 2]),
    (one(tensor([1.0, NAN, 3.0])), Check(lambda t: t.mean() == 2), []),
    (one([5, 5, 0], valid=[True, False, True]), Check(lambda t: t > 0), [2]),
    (one(torch.eye(3) * tensor([1, 2, 1])), Check(lambda t: t.sum(-1) == 1), [1]),
    (one(tensor([1, 2, 3])), Check(lambda n: n in (1, 3), element_wise=True), [1]),
    (one(RAGGED), Check.ge(0), [2]),
    (one(RAGGED), Check(lambda t: t != 2), [0]),
    (one([torch.ones(1, 2), -torch.ones(2, 3)]), Check.gt(0), [1]),
    (one(["ab", None, "c"]), Check.eq("ab"), [2]),
    (one(["ab", None, "c"]), Check.notin(["ab"]), [0]),
    (one(["ab", None, "c"]), Check.str_length(2, 3), [2]),
    (one(["ab", None, "c"]), Check.str_matches("c"), [0]),
    (one(["ab", None, "c"]), Check(lambda s: s > "b"), [0]),
    (one([0, 2, -1, 1], spec=SIZES), Check.isin(["small", "large"]), [3]),
    (one([0, 2, -1, 1], spec=SIZES), Check.ge("medium"), [0]),
    (one([0, 2, -1, 1], spec=SIZES), Check.str_startswith("l"), [0, 3]),
    (one([0, 2, -1, 1], spec=SIZES), Check(lambda s: s != "large"), [1]),
    (one([0, 2, -1, 1], spec=SIZES), Check(str.islower, element_wise=True), []),
    (one([0, 1, 2], spec=DAYS), Check.ge(dt.datetime(1970, 1, 2, 12)), [0, 1]),
    (
        one([0, 1], spec=Spec("datetime", unit="s", zone="UTC")),
        Check.gt("1970-01-01T01:00+01"),
        [0],
    ),
    (one([59, 61], spec=Spec("duration", unit="s")), Check.lt(dt.timedelta(minutes=1)), [1]),
    (one([10, 11], spec=CENTS), Check.le(0.1), [1]),
    (one([10, 11], spec=CENTS), Check.isin([Decimal("0.11")]), [0]),
]


@pytest.mark.parametrize(("td", "test", "rows"), CASES)
def test_checks_find_the_rows(td, test, rows):
    assert failing(td, checks=test, nullable=True) == rows


def test_nulls_by_nan_mask_code_or_none():
    items = tensor([[True, True], [True, False]])
    for td in [
        one(tensor([1.0, NAN])),
        one([1, 2], valid=[True, False]),
        one(torch.ones(2, 2).long(), valid=items),
        one([0, -1], spec=SIZES),
        one(["a", None]),
        one(RAGGED[:2], valid=[True, False]),
    ]:
        assert (failing(td), failing(td, nullable=True)) == ([1], [])


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (tensor([1.0, 1.7]), torch.int64),
        (tensor([1, 300]), torch.uint8),
        (tensor([1, -1], dtype=torch.int8), torch.uint8),
        (tensor([1, 2**24 + 1]), torch.float32),
        (tensor([1, 2**63 - 1]), torch.float64),
        (tensor([1.0, 2.0**63]), torch.int64),
        (tensor([0.1, 1e6]), torch.float16),
        (tensor([1, 2]), torch.bool),
        ([tensor([1.0]), tensor([2.0, 2.5])], torch.int32),
    ],
)
def test_a_lossy_cast_fails(values, dtype):
    td, schema = one(values), schema_of(x=pa.Tensor(dtype, coerce=True))
    assert invalid_rows(td, schema).tolist() == [False, True]
    assert schema.validate(td[:1])["x"].dtype == dtype
    with pytest.raises(SchemaError, match="without loss"):
        schema.validate(td)


@pytest.mark.parametrize("dtype", [torch.int32, torch.float64])
@pytest.mark.parametrize("inplace", [False, True])
def test_coercion_keeps_specs_and_nulls(dtype, inplace):
    spec = Spec(attrs={"unit": "g"})
    for td in [
        one([1, 2], spec=spec, valid=[True, False]),
        one(torch.ones(2, 2), spec=spec, valid=tensor([[True, False], [True, True]])),
        one([tensor([1.0]), tensor([2.0, 3.0])], spec=spec, valid=[False, True]),
    ]:
        before = td.decode("x")
        out = schema_of(x=pa.Tensor(dtype, coerce=True, nullable=True)).validate(
            td, inplace=inplace
        )
        assert (out["x"].dtype, out.spec("x"), out.decode("x")) == (dtype, spec, before)
        assert (td["x"].dtype == dtype) == inplace


def test_nan_becomes_a_null_integer_and_codes_are_never_cast():
    schema = schema_of(x=pa.Tensor(torch.int32, coerce=True, nullable=True))
    assert schema.validate(one(tensor([1.0, NAN]))).decode("x") == [1, None]
    assert schema.validate(one([tensor([1.0, NAN])])).decode("x") == [[1, None]]
    with pytest.raises(SchemaError, match="categorical"):
        schema.validate(one([0], spec=SIZES))


def test_a_failure_in_place_changes_nothing():
    td = one(tensor([-1]))
    with pytest.raises(SchemaError):
        validate(
            td, schema_of(x=pa.Tensor("float32", None, Check.ge(0), coerce=True)), inplace=True
        )
    assert td["x"].dtype == torch.int64


def test_a_name_is_one_size():
    schema = schema_of(x=pa.Tensor(shape=("B", "T")), y=pa.Tensor(shape=("B", "T")))
    td = TensorDict(x=torch.ones(2, 3), y=torch.ones(2, 3), batch_size=[2])
    assert_close(schema.validate(td), td)
    with pytest.raises(SchemaError, match="'T' as in 'x'"):
        schema.validate(td.replace(y=torch.ones(2, 4)))
    ragged = TensorDict(x=[[1], [1, 2], []], y=[[1], [1], []], batch_size=[3])
    assert invalid_rows(ragged, schema).tolist() == [False, True, False]


def test_checks_of_the_whole_container():
    td = TensorDict(a=tensor([1, 5, -1]), b=tensor([2, 2, 2]), batch_size=[3])
    for test, rows in [
        (Check(lambda td: td["a"] < td["b"]), [False, True, False]),
        (Check(lambda row: row["a"] < row["b"], element_wise=True), [False, True, False]),
        (Check(lambda td: td > 0), [False, False, True]),
        (Check.ge(0), [False, False, True]),
    ]:
        assert invalid_rows(td, pa.TensorDictSchema(checks=test)).tolist() == rows


def test_what_no_row_is_to_blame_for_raises():
    td = TensorDict(w=UnbatchedTensor(tensor([1, -1])), s=NonTensorData("a"), batch_size=[2])
    td["x"] = tensor([1, 2])
    for keys in [
        {"w": pa.Tensor(checks=Check.ge(0))},
        {"s": pa.Tensor(checks=Check.eq("b"))},
        {"x": pa.Tensor(checks=Check(lambda t: t.sum() == 0))},
        {"x": pa.Tensor(checks=Check(lambda t: t.nothing, raise_warning=True))},
        {"x": pa.Tensor(checks=Check.eq("a"))},
        {"y": pa.Tensor()},
    ]:
        with pytest.raises(SchemaErrors):
            invalid_rows(td, schema_of(**keys))


class Base(pa.TensorDictModel):
    x: torch.int64 = pa.Field(unique=True)
    text: None = pa.Field(required=False, isin=["a"])

    class Config:
        strict = True
        coerce = True

    @check("x")
    def even(cls, x):
        return x % 2 == 0


class Derived(Base):
    class Config:
        batch_size = (None,)

    @dataframe_check
    def small(cls, td):
        return td["x"] < 10


def test_a_models_methods_and_config_are_inherited():
    td = one(tensor([0.0, 1.0, 12.0, 4.0, 4.0, 6.0])).set("text", list("aaaaab"))
    assert invalid_rows(td, Derived).tolist() == [False, True, True, True, True, True]
    assert validate(td[:1], Derived)["x"].dtype == torch.int64
    with pytest.raises(SchemaError, match="strict"):
        validate(td[:1].set("y", [1]), Derived)


@pytest.mark.parametrize("option", [{"on_missing_columns": "warn"}, {"to_format": "dict"}])
def test_an_option_that_would_do_nothing_is_refused(option):
    class Model(Base):
        Config = type("Config", (), option)

    with pytest.raises(SchemaInitError, match=f"Config.{next(iter(option))}"):
        validate(one([0]), Model)


def test_a_parser_is_refused():
    class Parsed(Base):
        @parser("x")
        def double(cls, x):
            return x * 2

    with pytest.raises(SchemaInitError, match="parser double"):
        validate(one([0]), Parsed)


def test_strict_spares_the_index():
    td = TensorDict(a={"b": [1], "c": [1]}, d={"e": [1]}, batch_size=[1])
    td.set("index", [7], spec=Spec(role="index"))
    schema = pa.TensorDictSchema({("a", "b"): pa.Tensor()}, metadata={"strict": True})
    with pytest.raises(SchemaErrors) as caught:
        schema.validate(td, lazy=True)
    assert [error.column_name for error in caught.value.schema_errors] == [("a", "c"), "d"]
    assert list(validate(td, schema, strict="filter").keys(True, True)) == [("a", "b"), "index"]
    assert "d" in td


def test_warnings_depth_and_turning_off():
    td = one([-1])
    with pytest.warns(SchemaWarning, match="'x'"):
        schema_of(x=pa.Tensor(checks=Check.ge(0, raise_warning=True))).validate(td)
    with config_context(validation_enabled=False):
        assert schema_of(y=pa.Tensor()).validate(td) is td
    with config_context(validation_depth="SCHEMA_ONLY"):
        assert_close(schema_of(x=pa.Tensor(checks=Check.ge(0))).validate(td), td)
    with config_context(validation_depth="DATA_ONLY"):
        assert_close(schema_of(x=pa.Tensor(torch.float32)).validate(td), td)


@pytest.mark.parametrize("workers", [0, 1])
def test_validated_in_a_loader(workers):
    schema = schema_of(x=pa.Tensor(torch.float32, checks=Check.ge(0), coerce=True))
    samples = [{"x": tensor(n)} for n in (0, -1, 2, -3)]
    every_other = DataLoader(samples, collate_fn=Validated(schema, every=2), num_workers=workers)
    assert [batch["x"].dtype for batch in every_other] == [torch.float32] * 4
    with pytest.raises(SchemaError, match="greater_than_or_equal_to"):
        list(DataLoader(samples, collate_fn=Validated(schema), num_workers=workers))


def test_validated_pickles():
    schema = schema_of(x=pa.Tensor(torch.int64, checks=Check.ge(0)))
    collate_fn = pickle.loads(pickle.dumps(Validated(schema)))
    assert collate_fn([{"x": tensor(1)}])["x"].tolist() == [1]
    with pytest.raises(SchemaError):
        collate_fn([{"x": tensor(-1)}])


def test_the_manual(tmp_path):
    assert manual.run_page(manual.ROOT / "docs/adapters/pandera.md", tmp_path) == []


def test_intervals_meet_labels_that_are_pairs_of_bounds():
    interval = collections.namedtuple("Interval", "left right closed")  # pandas may be absent.
    source = {"pandas": {"categories": ("interval", ("numpy", "int64"), "right")}}
    spec = Spec("categorical", labels=[(0, 4), (4, 10)], ordered=True, source=source)
    td, low = one(tensor([0, 1]), spec=spec), interval(0, 4, "right")
    assert failing(td, checks=Check.isin([low])) == [1]
    assert failing(td, checks=Check.notin([low])) == [0]
    assert failing(td, checks=Check.gt(low)) == [0]
    with pytest.raises(SchemaErrors, match="closed='right'"):
        failing(td, checks=Check.eq(interval(0, 4, "left")))


def test_fields_may_hide_every_method():
    td = hiding.make([1, 2, 3])
    schema = infer_schema(td)
    assert len(schema.keys) == 2 * len(hiding.HIDDEN)
    assert type(schema.validate(td)) is type(td)
    first, inner = hiding.HIDDEN[0], ("inner", hiding.HIDDEN[0])
    keys = {
        first: pa.Tensor(checks=[Check.ge(2)]),
        inner: pa.Tensor(dtype=torch.int64, coerce=True),
        "inner": pa.Tensor(checks=[Check(lambda row: row[first] < 3, element_wise=True)]),
    }
    schema = pa.TensorDictSchema(keys=keys)
    assert invalid_rows(td, schema).tolist() == [True, False, True]
    for inplace in (False, True):
        out = validate(td[1:2], schema, strict="filter", inplace=inplace)
        assert set(out.keys(True, True)) == {first, inner}
        assert out[inner].dtype == torch.int64


def test_ragged_rows_with_more_dims_than_the_batch():
    rows = [[tensor([2]), tensor([2, 3])], [tensor([4]), tensor([5, 0])]]
    td = TensorDict(x=RaggedTensor.from_list(rows, [2, 2]), batch_size=[2])
    schema = schema_of(x=pa.Tensor(checks=[Check.ge(1)]))
    assert invalid_rows(td, schema).tolist() == [False, True]


def test_a_bound_for_zoned_times_has_a_zone_or_is_numpys_and_in_utc():
    td = TensorDict(batch_size=[2])
    td.set("x", tensor([0, 60]), spec=Spec("datetime", unit="s", zone="+05:00"))
    schema = schema_of(x=pa.Tensor(checks=[Check.ge(np.datetime64("1970-01-01T00:00:00.5"))]))
    assert invalid_rows(td, schema).tolist() == [True, False]
    with pytest.raises(SchemaError, match="time zone"):
        validate(td, schema_of(x=pa.Tensor(checks=[Check.ge("1970-01-01")])))
    with pytest.raises(SchemaError, match="no finer than nanoseconds"):
        validate(td, schema_of(x=pa.Tensor(checks=[Check.ge(np.datetime64(1, "ps"))])))


def test_the_tables_guide_runs(tmp_path):
    assert manual.run_page(manual.ROOT / "docs/guides/tables.md", tmp_path) == []
