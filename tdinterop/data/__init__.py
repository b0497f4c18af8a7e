"""Data sets of many files, and a loader for them."""

from tdinterop.data._dataset import Dataset
from tdinterop.data._loader import Loader
from tdinterop.data._mixing import mix
from tdinterop.data._opening import open_dataset
from tdinterop.data._writing import commit_shards, write_dataset, write_shards

__all__ = [
    "Dataset",
    "Loader",
    "commit_shards",
    "mix",
    "open_dataset",
    "write_dataset",
    "write_shards",
]
