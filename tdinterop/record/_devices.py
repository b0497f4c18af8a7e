"""Giving a device small tensors without waiting for it, and refusing work that torch replays."""

from __future__ import annotations

import inspect

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

_AUTOGRAD = ModuleTracker()  # Never entered: it is the public way to ask for a backward pass.


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on a device. The host does not wait, unless the copy could go wrong then."""
    if tensor.device == device:
        return tensor
    # Ordinary memory is read before `to` returns. Pinned memory may have changed by its turn.
    is_safe = tensor.is_cpu and not torch.compiler.is_compiling() and not tensor.is_pinned()
    return tensor.to(device, non_blocking=is_safe)


def refuse_replay(name: str, storage: Tensor | None) -> None:
    """Raise if this step would run again later, when the pointer is somewhere else."""
    if torch.compiler.is_compiling():
        return
    if _AUTOGRAD.is_bw and _is_recomputing():
        raise RuntimeError(
            f"{name} is used in a function that torch.utils.checkpoint runs again, which would "
            "repeat its writes and read later entries. Read before that function and pass the "
            "result in, and write after it."
        )
    if storage is not None and not storage.is_cpu and _is_capturing(storage.device):
        raise RuntimeError(
            f"{name} is used while a graph is captured, and every replay would use the slots of "
            "this step. Read and write it outside the captured work."
        )


def _is_recomputing() -> bool:
    """A backward hook may use a record, so the innermost caller among these two decides."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if module in ("torch.utils.checkpoint", "torch.autograd"):
            return bool(module == "torch.utils.checkpoint")
        frame = frame.f_back
    return False


def _is_capturing(device: torch.device) -> bool:
    # Only some kinds of device have graphs.
    ask = getattr(getattr(torch, device.type, None), "is_current_stream_capturing", None)
    return ask is not None and bool(ask())
