"""Train a small forecaster on windows of a netCDF file, and write its forecast as netCDF.

    python examples/forecast.py
    python examples/forecast.py --data sst.nc --variables sst --keep latitude longitude

It needs the xarray extra and netCDF4. With no file it makes one, of waves that travel east.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
import xarray as xr
from torch import nn
from torch.utils.data import DataLoader

from tdinterop.adapters.xarray import Channels, Windows, to_xarray

STEPS = 2  # How many past steps the model sees.


def make_archive(path):
    """Six-hourly fields on the surface and on three levels, with one day missing."""
    coords = {
        "time": xr.date_range("2024-01-01", periods=120, freq="6h"),
        "level": ("level", [850, 500, 250], {"units": "hPa"}),
        "lat": ("lat", np.linspace(-35, 35, 8), {"units": "degrees_north"}),
        "lon": ("lon", np.arange(0, 360, 22.5), {"units": "degrees_east"}),
    }
    data = xr.Dataset(coords=coords, attrs={"title": "travelling waves"})
    step = xr.DataArray(np.arange(120), dims="time")
    wave = np.cos(np.radians(data.lat)) * np.sin(np.radians(2 * data.lon) - 0.7 * step)
    data["t2m"] = (285 + 8 * wave).astype("float32").drop_attrs(deep=False)
    data["wind"] = (wave * 9000 / data.level).astype("float32").drop_attrs(deep=False)
    data["t2m"].attrs["units"], data["wind"].attrs["units"] = "K", "m s-1"
    data.transpose("time", "level", ...).drop_isel(time=range(40, 44)).to_netcdf(path)


class Forecaster(nn.Module):
    """Predicts the change from the last step. Cells with no data, such as land, stay NaN."""

    def __init__(self, example):
        super().__init__()
        mean = example.nanmean((0, 1, 3, 4), keepdim=True)
        spread = (example - mean).square().nanmean((0, 1, 3, 4), keepdim=True).sqrt()
        self.register_buffer("mean", mean)
        self.register_buffer("spread", spread.clamp_min(1e-6))
        channels = example.shape[2]
        self.change = nn.Conv2d(STEPS * channels, channels, 3, padding=1, padding_mode="replicate")
        nn.init.zeros_(self.change.weight)

    def forward(self, past):
        scaled = ((past - self.mean) / self.spread).nan_to_num()
        return past[:, -1:] + self.change(scaled.flatten(1, 2)).unsqueeze(1) * self.spread

    def error(self, forecast, truth):
        scaled = (forecast - truth) / self.spread
        return scaled[~scaled.isnan()].square().mean()


def run(data, variables, keep, epochs, out):
    split = int(0.8 * data.sizes["time"])
    train = Windows(data.isel(time=slice(split)), inputs=STEPS, targets=1)
    test = Windows(data.isel(time=slice(split, None)), inputs=STEPS, targets=1)
    loader = DataLoader(train, batch_size=16, shuffle=True)

    example = next(iter(loader))["inputs"]
    channels = Channels(example, variables, keep=keep)
    print(f"{len(train)} windows of {channels.labels}")
    model = Forecaster(channels.stack(example).float())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(epochs):
        for batch in loader:
            past, truth = (channels.stack(batch[key]).float() for key in ("inputs", "targets"))
            optimizer.zero_grad()
            model.error(model(past), truth).backward()
            optimizer.step()

    batch = next(iter(DataLoader(test, batch_size=len(test))))
    past, truth = (channels.stack(batch[key]).float() for key in ("inputs", "targets"))
    with torch.no_grad():
        predicted = model(past)
    errors = model.error(predicted, truth), model.error(past[:, -1:], truth)
    print("error {:.4f}; with no change from the last step {:.4f}".format(*errors))

    # The targets lend their times, and each variable its units. One step a window is a time axis.
    forecast = to_xarray(channels.unstack(predicted, like=batch["targets"]).flatten())
    forecast.to_netcdf(out)
    print(f"wrote {out}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path)
    parser.add_argument("--variables", nargs="+", default=["t2m", "wind"])
    parser.add_argument("--keep", nargs=2, default=["lat", "lon"])
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--out", type=Path, default=Path("forecast.nc"))
    args = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        if args.data is None:
            make_archive(Path(folder, "waves.nc"))
        with xr.open_dataset(args.data or Path(folder, "waves.nc")) as data:
            run(data, args.variables, args.keep, args.epochs, args.out)


if __name__ == "__main__":
    main()
