"""Under mixed precision Accelerate casts a model's output, and rebuilds containers to do so."""

from __future__ import annotations

from typing import Any

import torch
from accelerate.utils.operations import ConvertOutputsToFp32, convert_to_fp32
from torch import Tensor

from tdinterop import TensorCollection
from tdinterop.adapters.accelerate._flatten import has_container, map_leaves


def keep_containers(model: torch.nn.Module) -> None:
    """Make the wrapper around a prepared model's `forward` cast containers whole."""
    # It is changed and not replaced, since `unwrap_model` follows this chain to undo it.
    forward: Any = vars(model).get("forward")
    while forward is not None:
        if type(forward) is ConvertOutputsToFp32:
            forward.__class__ = _ConvertOutputs
        forward = getattr(forward, "__wrapped__", None)


class _ConvertOutputs(ConvertOutputsToFp32):  # type: ignore[misc]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = self.model_forward(*args, **kwargs)
        return map_leaves(_to_fp32, output) if has_container(output) else convert_to_fp32(output)


def _to_fp32(leaf: Any) -> Any:
    if not isinstance(leaf, TensorCollection):
        return convert_to_fp32(leaf)
    return TensorCollection.apply(leaf, _widened)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
