"""Hugging Face Datasets, as containers and as torch datasets that give containers."""

from tdinterop.adapters._extras import needs_extra

with needs_extra("datasets"):
    from tdinterop.adapters.datasets._export import to_dataset
    from tdinterop.adapters.datasets._wrappers import from_dataset, wrap_dataset

__all__ = ["from_dataset", "to_dataset", "wrap_dataset"]
