"""A container as the argument of `log_dict`."""

from __future__ import annotations

import numbers
from typing import Any

from torch import Tensor
from torchmetrics import Metric

from tdinterop import TensorCollection


def to_metrics(metrics: Any) -> Any:
    """A container's entries by name, nested keys joined by a slash. Anything else as it is."""
    if not isinstance(metrics, TensorCollection):
        return metrics
    named = {}
    for key in metrics.keys(include_nested=True, leaves_only=True):
        name, value = key if isinstance(key, str) else "/".join(key), metrics[key]
        if isinstance(value, Tensor) and value.numel() != 1:
            raise ValueError(
                f"log_dict: entry {key!r}: expected one number, got the shape "
                f"{list(value.shape)}. Reduce the container first, as with mean()."
            )
        if not isinstance(value, (Tensor, numbers.Number, Metric)):
            raise ValueError(
                f"log_dict: entry {key!r}: expected one number, got a {type(value).__name__}. "
                "Reduce it, or use exclude()."
            )
        if name in named:
            raise ValueError(f"log_dict: two entries would be logged as {name!r}. Rename one.")
        named[name] = value
    return named
