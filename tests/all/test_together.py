"""The adapters in one process, and data that goes through several of them."""

import importlib
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from manual import ROOT, run_page
from torch.utils.data import DataLoader

import tdinterop
from tdinterop import RecordTensor, TensorDict, adapters
from tdinterop.testing import assert_close

NAMES = [name for name in adapters._NAMES if name != "ray"]  # It is not in the extra `all`.


@pytest.fixture(autouse=True)
def everything_imported():
    for name in NAMES:
        importlib.import_module(f"tdinterop.adapters.{name}")


def frame():
    return pd.DataFrame(
        {
            "x": np.linspace(0, 1, 7, dtype="float32"),
            "big": pd.array([2**53 + 1, None, 3, 4, 5, 6, 7], "Int64"),
            "kind": pd.Categorical(list("abcabca")),
            "when": pd.date_range("2020-03-28", periods=7, tz="Europe/Oslo"),
            "name": [f"row {i}" for i in range(7)],
        }
    )


def test_the_adapters_import_in_the_reverse_order_too():
    code = "; ".join(f"import tdinterop.adapters.{name}" for name in reversed(NAMES))
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_table_keeps_its_values_through_arrow_datasets_pandera_and_a_file(tmp_path):
    td = adapters.pandas.from_pandas(frame(), index=False)
    rows = td.decode()
    td = adapters.arrow.from_arrow(adapters.arrow.to_arrow(td))
    dataset = adapters.datasets.wrap_dataset(adapters.datasets.to_dataset(td))
    tdinterop.save_batches(DataLoader(dataset, 3), tmp_path / "file", progress=False)
    td = tdinterop.load(tmp_path / "file")
    td = adapters.pandera.validate(td, adapters.pandera.infer_schema(td))
    assert td.decode() == rows
    assert adapters.pandas.to_pandas(td)["big"][0] == 2**53 + 1


def test_lightning_predicts_with_a_jax_model_and_pandas_gets_its_rows_back():
    import lightning

    class Model(lightning.LightningModule):
        double = staticmethod(adapters.jax.wrap_jax(lambda tree: {"y": 2 * tree["x"]}))

        def predict_step(self, batch):
            return batch.update(self.double(batch.select("x")))

    df = frame().iloc[[3, 1, 6, 0, 2]]
    loader = DataLoader(adapters.pandas.from_pandas(df), 2)
    trainer = lightning.Trainer(accelerator="cpu", barebones=True)
    out = adapters.pandas.to_pandas(torch.cat(trainer.predict(Model(), loader)))
    pd.testing.assert_frame_equal(out, df.assign(y=2 * df["x"]))


def test_accelerate_keeps_xarrays_coordinates():
    times = pd.date_range("2000-01-01", periods=5)
    source = xr.Dataset(
        {"t": (("time", "lat"), np.arange(15.0).reshape(5, 3), {"units": "K"})},
        {"time": times, "lat": [0.0, 1.0, 2.0]},
    )
    accelerator = adapters.accelerate.Accelerator(cpu=True)
    loader = accelerator.prepare(DataLoader(adapters.xarray.from_xarray(source, "time"), 2))
    gathered = torch.cat([accelerator.gather_for_metrics(batch) for batch in loader])
    xr.testing.assert_identical(adapters.xarray.to_xarray(gathered), source)


def test_a_jax_state_is_recorded_and_exported():
    owner, states = torch.nn.Module(), [{"q": jnp.full(2, 1.0 * i)} for i in range(4)]
    RecordTensor.create(owner, "past", 1, 3, adapters.jax.from_jax(states[0]))
    for state in states:
        owner.past.push(adapters.jax.from_jax(state))
    assert adapters.jax.to_jax(owner.past.peek())["q"].tolist() == [3, 3]
    assert adapters.xarray.to_xarray(owner.past.history())["q"].values.tolist() == [[1, 2, 3]] * 2


def test_tensordicts_container_goes_to_pandas_and_back():
    td = TensorDict(x=torch.arange(3), s=list("abc"), batch_size=[3])
    df = adapters.pandas.to_pandas(TensorDict(adapters.tensordict.to_tensordict(td)))
    assert df.to_dict("list") == {"x": [0, 1, 2], "s": list("abc")}
    assert_close(
        TensorDict(adapters.pandas.from_pandas(df).select("x").to_dict(), [3]), td.select("x")
    )


def test_the_training_guide_runs(tmp_path):
    assert run_page(ROOT / "docs/guides/training.md", tmp_path) == []
