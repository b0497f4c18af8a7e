"""A container as the argument of `log_dict`."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from tdinterop import TensorCollection, find_containers


def to_metrics(metrics: Any) -> Any:
    """A container's entries by name, nested keys joined by a slash. Anything else as it is."""
    if not (isinstance(metrics, (dict, TensorCollection)) and find_containers(metrics)):
        return metrics
    named = {}
    for name, value in _numbers(metrics, ()):
        if name in named:
            raise ValueError(f"log_dict: two entries would be logged as {name!r}. Rename one.")
        named[name] = value
    return named


def _numbers(metrics: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(metrics, dict):  # A MetricCollection gives one, with containers in it.
        for name, value in metrics.items():
            yield from _numbers(value, (*path, name))
        return
    if not isinstance(metrics, TensorCollection):
        yield "/".join(path), metrics
        return
    for key in metrics.keys(include_nested=True, leaves_only=True):
        value = metrics[key]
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
        if isinstance(value, Tensor) and TensorCollection.has_nulls(metrics, key):
            value = torch.full_like(value, math.nan, dtype=torch.float32)  # An integer's is 0.
        yield "/".join((*path, key) if isinstance(key, str) else (*path, *key)), value
