"""The adapters for tables and arrays take a container on a device as they take it on the CPU."""

import described
import pandas as pd
import pandera.tensordict as pa
import pytest
import torch
from devices import DEVICE, watch
from pandera import Check
from rows import ids_of

from tdinterop.adapters.arrow import to_arrow
from tdinterop.adapters.pandas import to_pandas
from tdinterop.adapters.pandera import infer_schema, invalid_rows, validate
from tdinterop.adapters.xarray import to_xarray
from tdinterop.testing import assert_close

IDS = ids_of(7)


def table():
    return described.make(IDS).exclude("latitude")


def test_pandas():
    pd.testing.assert_frame_equal(to_pandas(table().to(DEVICE)), to_pandas(table()))


def test_arrow():
    assert to_arrow(table().to(DEVICE)).equals(to_arrow(table()), check_metadata=True)


def test_xarray():
    td = described.make(IDS).exclude("tokens", "struct").rename("row")
    assert to_xarray(td.to(DEVICE)).identical(to_xarray(td))


COLUMNS = {
    "a bound": ("count", pa.Tensor(checks=Check.gt(2), nullable=True)),
    "a bound past float32": ("point", pa.Tensor(checks=Check.gt(1e300), nullable=True)),
    "no nulls": ("point", pa.Tensor()),
    "labels": ("colour", pa.Tensor(checks=Check.isin(["red", "blue"]), nullable=True)),
    "numbers": ("count", pa.Tensor(checks=Check.isin([0, 4]), nullable=True)),
    "ragged rows": ("tokens", pa.Tensor(checks=Check.lt(3), nullable=True)),
    "strings": ("text", pa.Tensor(checks=Check.str_endswith("3"), nullable=True)),
    "a function": ("point", pa.Tensor(checks=Check(lambda t: t[:, 1] > -3), nullable=True)),
    "a cast": ("point", pa.Tensor(torch.uint8, coerce=True, nullable=True)),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_pandera_finds_the_same_rows_with_no_float64(name):
    schema, td = pa.TensorDictSchema(dict([COLUMNS[name]])), table().to(DEVICE)
    with watch() as seen:
        rows = invalid_rows(td, schema)
    assert rows.any()
    assert (rows.device, rows.tolist()) == (DEVICE, invalid_rows(table(), schema).tolist())
    assert "float64" not in seen


def test_pandera_infers_and_coerces():
    td, cast = table().to(DEVICE), {"count": pa.Tensor(torch.float16, coerce=True, nullable=True)}
    with watch() as seen:
        result = validate(validate(td, infer_schema(td)), pa.TensorDictSchema(cast))
    assert result["count"].device == DEVICE
    assert_close(result.cpu(), validate(table(), pa.TensorDictSchema(cast)), equal_nan=True)
    assert "float64" not in seen
