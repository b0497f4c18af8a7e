"""Ragged rows. Each class adds one job to the last: `rows`, `entry`, `items`, then `tensor`."""

from tdinterop._entries.ragged.tensor import RaggedTensor, describe_rows

__all__ = ["RaggedTensor", "describe_rows"]
