"""How each kind comes back from pytree leaves, which need not be tensors.

An entry's `_leaves` gives one of these recipes. They compare equal when two containers have the
same structure, whatever their batch sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Size, Tensor

from tdinterop._entries.base import Entry, Nested
from tdinterop._entries.coding import Decoder, Encoder
from tdinterop._errors import BatchError


class Placeholder(Entry):
    """Something that a framework has put in a tensor's place, and will ask for again."""

    __slots__ = ("recipe", "value")
    _label = "a placeholder that a framework put in place of a tensor"

    def __init__(self, value: Any, recipe: Any = None) -> None:
        self.value = value
        self.recipe = recipe or Bare()

    def _view(self) -> Any:
        return self.value

    def _describe(self, rank: int) -> str:
        return f"<{type(self.value).__name__}>"

    def _shape(self) -> Size | None:
        shape = getattr(self.value, "shape", None)
        return Size(shape) if isinstance(shape, tuple) and self.recipe == Bare() else None

    def _is_opaque(self) -> bool:
        return False

    def _leaves(self) -> tuple[list[Any], Any]:
        return [self.value], self.recipe

    # Accelerate's dispatcher pickles a batch of placeholders.
    def _encode(self, encoder: Encoder) -> Any:
        return {"kind": "placeholder", "data": encoder.value(self.value)}

    @staticmethod
    def _decode(description: dict[str, Any], decoder: Decoder) -> Placeholder:
        return Placeholder(decoder.value(description["data"]))


@dataclass(frozen=True)
class Bare:
    """The child is the entry."""

    def __call__(self, leaves: Iterator[Any]) -> Any:
        leaf = next(leaves)
        return leaf if isinstance(leaf, (Tensor, Nested, Entry)) else Placeholder(leaf)


@dataclass(frozen=True)
class Wrapped:
    """The child is a tensor that `wrap` turns into the entry."""

    wrap: Callable[[Tensor, int], Entry]
    ndim: int = field(compare=False)

    def __call__(self, leaves: Iterator[Any]) -> Any:
        leaf = next(leaves)
        return self.wrap(leaf, self.ndim) if isinstance(leaf, Tensor) else Placeholder(leaf, self)


@dataclass(frozen=True, eq=False)
class Kept:
    """There is no child: the entry holds Python objects, and travels in the context."""

    entry: Entry

    def __call__(self, leaves: Iterator[Any]) -> Entry:
        return self.entry

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Kept) or type(self.entry) is not type(other.entry):
            return False
        return self.entry is other.entry or self.entry._difference(other.entry, None) is None

    def __hash__(self) -> int:
        return hash(type(self.entry))


def vmap_refusal(label: str, path: tuple[str, ...] = ()) -> BatchError:
    """The error for an entry whose leaves do not have the container's rows."""
    return BatchError(
        f"torch.vmap cannot map {label}, whose leaves do not have the batch's rows. "
        "Use tdinterop.vmap, or exclude() first.",
        path,
    )
