"""Other libraries' arrays are converted or refused, and never kept as opaque objects."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr

from tdinterop import TensorClass, TensorDict


class Loose(TensorClass):
    v: list[float]


@pytest.mark.parametrize("batch_size", [[], [2]])
@pytest.mark.parametrize("cls", [TensorDict, Loose])
@pytest.mark.parametrize(
    ("value", "adapter"),
    [
        (pd.DataFrame({"a": [1, 2]}), "pandas"),
        (pd.Series([1, 2]), "pandas"),
        (pd.Index([1, 2]), "pandas"),
        (pd.Categorical(["a", "b"]), "pandas"),
        (xr.DataArray([1, 2]), "xarray"),
        (xr.Dataset({"a": ("x", [1, 2])}), "xarray"),
        (pa.table({"a": [1, 2]}), "arrow"),
        (pa.chunked_array([[1, 2]]), "arrow"),
        (pa.array([1, None]), "arrow"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_array_with_more_than_numbers_names_its_adapter(value, adapter, cls, batch_size):
    with pytest.raises(TypeError, match=rf"entry 'v'.*tdinterop\.adapters\.{adapter}"):
        cls(v=value, batch_size=batch_size)


def test_a_frame_is_no_source():
    with pytest.raises(TypeError, match=r"adapters\.pandas"):
        TensorDict(pd.DataFrame({"a": [1, 2]}), [2])


@pytest.mark.parametrize("make", [jnp.array, pa.array])
def test_an_immutable_array_is_copied(make):
    array = make([1, 2])
    assert TensorDict(v=array, batch_size=[2]).add_(1)["v"].tolist() == [2, 3]
    assert array.tolist() == [1, 2]


def test_a_list_of_jax_arrays_is_ragged():
    td = TensorDict(v=[jnp.ones(1), jnp.ones(3)], batch_size=[2])
    assert td["v"].lengths.tolist() == [1, 3]


def test_a_timestamp_is_one_object():
    assert TensorDict(v=pd.Timestamp(2020, 1, 1), batch_size=[2])[0]["v"].year == 2020


@pytest.mark.parametrize("make", [pd.Series, pa.array])
def test_a_foreign_mask_names_its_fix(make):
    td, mask = TensorDict(x=[1, 2], batch_size=[2]), make([False, True])
    with pytest.raises(TypeError, match=r"np.asarray"):
        td[mask]
    assert td[np.asarray(mask)]["x"].tolist() == [2]


def test_the_frame_constructor_names_the_converter():
    with pytest.raises(TypeError, match="to_pandas"):
        pd.DataFrame(TensorDict(x=[1, 2], batch_size=[2]))
