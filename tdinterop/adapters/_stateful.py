"""torchdata's StatefulDataLoader takes its data set's `state_dict` for a position.

A container's is all its tensors, which would go into every checkpoint, and back over the data.
"""

from __future__ import annotations

from typing import TypeVar

from torch.utils.data import DataLoader, Subset

from tdinterop import TensorCollection

_L = TypeVar("_L")


def hide_state(loader: _L) -> _L:
    """`loader`, changed to read its container through a Subset, which has no `state_dict`."""
    if isinstance(loader, DataLoader) and isinstance(loader.dataset, TensorCollection):
        # A DataLoader refuses setattr here, lest its sampler no longer fit. It still does.
        vars(loader)["dataset"] = Subset(loader.dataset, range(len(loader.dataset)))
    return loader


def hide_if_stateful(loader: _L) -> _L:
    """`hide_state`, for a loader that saves a state."""
    return hide_state(loader) if hasattr(loader, "state_dict") else loader
