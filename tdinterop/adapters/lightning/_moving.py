"""Lightning passes `non_blocking` to tensors alone, so a container's move would wait."""

from __future__ import annotations

from typing import Any

import torch

from tdinterop import map_containers


def move_containers(data: Any, device: torch.device | str) -> Any:
    """`data` with its containers on their way to the device."""
    # Lightning's own moves to these two wait.
    if torch.device(device).type in ("cpu", "mps"):
        return data
    return map_containers(lambda container: container.to(device, non_blocking=True), data)
