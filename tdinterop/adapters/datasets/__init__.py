"""Hugging Face Datasets, as containers and as torch datasets that give containers."""

from tdinterop.adapters.datasets._export import to_dataset
from tdinterop.adapters.datasets._wrappers import from_dataset, wrap_dataset

__all__ = ["from_dataset", "to_dataset", "wrap_dataset"]
