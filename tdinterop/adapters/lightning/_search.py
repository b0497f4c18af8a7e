"""Finding the containers in what Lightning calls a batch."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from tdinterop import TensorCollection


def containers(data: Any) -> Iterator[TensorCollection]:
    """The outermost containers in any nesting of mappings, lists, tuples and dataclasses."""
    if isinstance(data, TensorCollection):
        yield data
    elif isinstance(data, (Mapping, list, tuple)):
        for item in data.values() if isinstance(data, Mapping) else data:
            yield from containers(item)
    elif dataclasses.is_dataclass(data) and not isinstance(data, type):
        for field in dataclasses.fields(data):
            yield from containers(getattr(data, field.name, None))


def has_container(data: Any) -> bool:
    """Whether there is anything for the adapter to do."""
    return next(containers(data), None) is not None


def row_counts(data: Any) -> list[int]:
    """The length of each batch in `data`. A container with no batch dims may hold some."""
    counts = []
    for container in containers(data):
        counts += [len(container)] if container.batch_dims else row_counts([*container.values()])
    return counts
