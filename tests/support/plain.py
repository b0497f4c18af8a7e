"""Results of either library as Python values, so that `==` compares them exactly."""

import dataclasses

import numpy as np
import torch


def plain(value):
    name = type(value).__name__
    if isinstance(value, torch.Tensor):
        rows = [row.tolist() for row in value.unbind()] if value.is_nested else value.tolist()
        return "jagged" if value.is_nested else "tensor", str(value.dtype), rows
    if isinstance(value, np.ndarray):
        return "array", str(value.dtype), plain(value.tolist())
    if name in ("NonTensorData", "MetaData"):
        return "object", tuple(value.shape), plain(value.data)
    if name == "NonTensorStack":
        return "column", tuple(value.shape), plain(value.tolist())
    if hasattr(value, "auto_batch_size_"):
        return name, tuple(value.batch_size), plain(dict(value.items()))
    if dataclasses.is_dataclass(value):
        return name, plain(vars(value))
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(plain, value))
    return value
