"""The Datasets adapter with nothing but its extra."""

import importlib.util

import datasets
from torch.utils.data import DataLoader

from tdinterop.adapters.datasets import from_dataset, to_dataset, wrap_dataset


def test_a_data_set_comes_back_without_pillow_or_transformers():
    assert not any(map(importlib.util.find_spec, ["PIL", "transformers"]))
    ds = datasets.Dataset.from_dict({"ids": [[1, 2], [3]], "s": ["a", "b"]})
    (batch,) = DataLoader(wrap_dataset(ds), 2)
    assert to_dataset(batch).to_dict() == to_dataset(from_dataset(ds)).to_dict() == ds.to_dict()
