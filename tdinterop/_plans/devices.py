"""Bringing indexes, masks and numbers to the device of their data, with no wait of the host."""

from __future__ import annotations

from typing import TypeAlias

import torch
from torch import Tensor

from tdinterop._torch_private import has_storage

# One part of an index, as torch reads it. A mask has become positions by now.
Part: TypeAlias = "int | slice | Tensor | None"
CPU = torch.device("cpu")


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, which waits only where the result or the source could be spoilt."""
    if tensor.device == device:
        return tensor
    # A copy from ordinary memory is staged before the call returns, except by MPS.
    is_staged = tensor.is_cpu and device.type != "mps" and has_storage(tensor)
    return tensor.to(device, non_blocking=is_staged and not tensor.is_pinned())


class SharedIndex:
    """An index for entries that may lie on several devices. It is sent to each of them once."""

    __slots__ = ("_copies", "parts")

    def __init__(self, parts: tuple[Part, ...]) -> None:
        self.parts = parts
        self._copies: dict[str, tuple[Part, ...]] = {}

    def on(self, device: torch.device) -> tuple[Part, ...]:
        """The index for a tensor on `device`."""
        name = str(device)
        if name not in self._copies:
            self._copies[name] = tuple(
                [upload(part, device) if isinstance(part, Tensor) else part for part in self.parts]
            )
        return self._copies[name]
