"""What a framework has put in a tensor's place, and will ask for again."""

from __future__ import annotations

from typing import Any

from torch import Size

from tdinterop._entries.base import Buffers, Entry, Leaf
from tdinterop._entries.pool import Box


class Placeholder(Entry):
    """A pytree leaf that is no tensor, or the shape that Accelerate's dispatcher sends ahead."""

    __slots__ = ("form", "value")
    _name = "placeholder"
    _label = "a placeholder that a framework put in place of a tensor"

    def __init__(self, value: Any, form: Any = None) -> None:
        self.value = value
        self.form = form  # What a tensor in its place would become, if not a plain entry.

    def _view(self) -> Any:
        return self.value

    def _shape(self) -> Size | None:
        shape = getattr(self.value, "shape", None)
        return Size(shape) if isinstance(shape, tuple) and self.form is None else None

    def _to_buffers(self) -> Buffers:
        return Buffers(Placeholder, None, None, Box(self.value), self)

    @classmethod
    def _from_buffers(cls, buffers: Buffers) -> Leaf:
        return cls(buffers.extra.value) if buffers.source is None else buffers.source
