"""Python's numbers, lists and dicts, as JSON has them, on their way into typed entries."""

import datetime as dt
import math
from decimal import Decimal

import numpy as np
import pytest
import torch

import tdinterop
from tdinterop import Collator, Column, Spec, TensorDict

T = torch.tensor
ID = 2**53 + 1


def part(value):
    return TensorDict(v=value, batch_size=[len(value)])


def coded(values, logical="categorical", **fields):
    spec = Spec(logical, **fields)
    return part(Column(spec.encode(values), spec=spec))


def collated(values, **options):
    return Collator(missing="null", **options)([{"v": value} for value in values])


@pytest.mark.parametrize("other", [0.5, math.nan, np.float64(2)])
def test_no_list_passes_an_id_through_a_float(other):
    with pytest.raises(RuntimeError, match="no float can hold"):
        part([ID, other])
    with pytest.raises(RuntimeError, match="no float can hold"):
        part([[other, -ID]])


def test_an_id_that_only_float32_rounds_warns():
    with pytest.warns(UserWarning, match="rounds whole numbers"):
        part([2**60 + 2**10, 0.5])


def test_ids_among_objects_stay_exact():
    ints = part(T([1]))
    objects = part(Column(objects=[ID, 2.0]))
    assert objects.conform(ints).decode("v") == [ID, 2]
    assert tdinterop.cat([objects, ints]).decode("v") == [ID, 2, 1]
    with pytest.raises(RuntimeError, match="float or int"):
        part(Column(objects=[ID, 0.5])).conform(part(T([1.0]).double()))


def test_nan_beside_an_id_is_a_null():
    for batch in (
        tdinterop.cat([part(T([ID])), part(T([math.nan]))]),
        collated([ID, math.nan], dtypes={"v": torch.int64}),
    ):
        assert (batch["v"].dtype, batch.decode("v")) == (torch.int64, [ID, None])


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (torch.float64, [np.float32(1), 0.1]),
        (torch.int64, [np.int64(1), 20000001.0]),
        (torch.int64, [np.uint64(ID), np.float32(-1)]),
    ],
)
def test_numpy_numbers_do_not_narrow_their_neighbours(dtype, values):
    td = part(torch.zeros(2, dtype=dtype))
    td[:] = {"v": values}
    assert td.decode("v") == [np.asarray(value).item() for value in values]


@pytest.mark.parametrize(
    ("rows", "model"),
    [
        ([[0.1], None, []], [T([1.0]).double()]),
        ([[1, None], None, [ID, 3]], T([[1, 2]])),
        ([[[1, 2]], None, []], [T([[1, 2]])]),
        ([{"a": 1, "b": {"c": "x"}}, None], {"a": T([1]), "b": {"c": ["y"]}}),
    ],
)
def test_lists_and_dicts_with_nulls_conform(rows, model):
    template = TensorDict(v=model, batch_size=[1])[:0]
    batch = part(rows).conform(template)
    assert batch.decode("v") == rows
    key = ("v", "a") if isinstance(model, dict) else "v"
    assert batch.column(key).dtype == template.column(key).dtype


def test_decimals_conform_to_numbers_that_hold_them():
    for source in (part([Decimal("0.1"), None]), coded([0.1], "decimal", scale=1)):
        assert source.conform(part(T([1.0]).double())).decode("v")[0] == 0.1
        with pytest.raises(RuntimeError, match="Decimal"):
            source.conform(part(T([1])))
    assert part([Decimal(ID)]).conform(part(T([1]))).decode("v") == [ID]


def test_decimals_must_fit_the_templates_digits():
    template = coded([1], "decimal", precision=5, scale=2)
    assert part([Decimal("-999.99")]).conform(template).decode("v") == [Decimal("-999.99")]
    for source in (part([Decimal("1000")]), coded([-1000], "decimal", precision=9, scale=1)):
        with pytest.raises(RuntimeError, match=r"at most 5 digits, got -?1000"):
            source.conform(template)
    with pytest.raises(RuntimeError, match="expected decimals or finite numbers, got 'True'"):
        part([True]).conform(template)


@pytest.mark.parametrize(
    ("source", "labels"),
    [
        (part([12345]), ["12345"]),
        (part(["10"]), [10]),
        (part([True]), [1, 2]),
        (coded([10], labels=[10]), ["10"]),
        (part(["soon"]), [dt.date(2020, 1, 1)]),
        (part(["2020-01-01T00:00+01:00"]), [np.datetime64("2020-01-01")]),
    ],
)
def test_labels_of_another_type_are_not_merely_unknown(source, labels):
    with pytest.raises(RuntimeError, match="expected labels like"):
        source.conform(coded([], labels=labels), unknown="null")


@pytest.mark.parametrize("label", [dt.date(2020, 1, 1), np.datetime64("2020-01-01", "ns")])
def test_a_time_finds_its_label(label):
    source = part(["2020-01-01", dt.datetime(2020, 1, 1), "2020-01-02", None])
    batch = source.conform(coded([], labels=[label]), unknown="null")
    assert batch["v"].tolist() == [0, 0, -1, -1]


def test_a_first_null_is_not_written_through_what_conform_shares():
    source = part(T([1, 2]))
    with pytest.raises(RuntimeError, match="through a view"):
        source.conform(source[:0])[1] = {"v": None}
    assert source.decode("v") == [1, 2]


@pytest.mark.parametrize("samples", [[{"a": {"v": None}}] * 2, [{"a": None}] * 2, [{}] * 2])
def test_a_declared_key_that_no_sample_has_is_null(samples):
    key, samples = ("a", "v"), [{"n": 1, **sample} for sample in samples]
    batch = Collator(dtypes={key: torch.float64}, missing="null")(samples)
    assert (batch[key].dtype, batch.decode(key)) == (torch.float64, [None, None])
    batch = Collator(pad={key: 0}, mask={key: "real"}, dims={key: (-2, -1)}, missing="null")(
        samples
    )
    assert batch[key].shape == batch["real"].shape == (2, 0, 0)
    assert not batch.valid(key, per="row").any()
    batch = Collator(ragged=[key], missing="null")(samples)
    assert (batch[key].lengths.tolist(), batch.decode(key)) == ([0, 0], [None, None])


@pytest.mark.parametrize("options", [{}, {"dtypes": {"v": torch.int64}}])
@pytest.mark.parametrize(
    "rows", [[[1, None], [2, 3]], [[1, None], [None, ID]], [[None, None], [2, 3], None]]
)
def test_samples_may_have_nulls_in_their_lists(rows, options):
    batch = collated(rows, **options)
    assert (batch["v"].dtype, batch.decode("v")) == (torch.int64, rows)


def test_times_are_not_cast_to_floats():
    with pytest.raises(RuntimeError, match=r"'v'.*is a datetime"):
        collated([np.datetime64("2020-01-01")], dtypes={"v": torch.float32})


def test_a_stream_of_nulls_and_then_nan_is_of_floats(tmp_path):
    parts = [part(Column(objects=[None], valid_rows=[False])), part(T([math.nan]))]
    tdinterop.save_batches(parts, tmp_path / "rows", progress=False)
    rows = tdinterop.load(tmp_path / "rows")
    assert (rows["v"].isnan().tolist(), rows.valid("v").tolist()) == ([True] * 2, [False, True])


def test_a_stream_takes_missing_entries(tmp_path):
    parts = [TensorDict(batch_size=[1], **row) for row in [{"a": [1]}, {"b": ["x"]}, {"a": [0.5]}]]
    tdinterop.save_batches(iter(parts), tmp_path / "rows", progress=False, missing="null")
    rows = tdinterop.load(tmp_path / "rows")
    assert (rows.decode("a"), rows.decode("b")) == ([1, None, 0.5], [None, "x", None])
