"""Lightning passes `non_blocking` to tensors alone, so a container's move would wait."""

from __future__ import annotations

from typing import Any

import torch
from lightning_utilities import apply_to_collection

from tdinterop import TensorCollection
from tdinterop.adapters.lightning._search import has_container


def move_containers(data: Any, device: torch.device | str) -> Any:
    """`data` with its containers on their way to the device."""
    # Lightning's own moves to these two wait.
    if torch.device(device).type in ("cpu", "mps") or not has_container(data):
        return data
    return apply_to_collection(data, TensorCollection, lambda c: c.to(device, non_blocking=True))
