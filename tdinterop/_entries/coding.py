"""What an entry needs to describe itself, and to come back from the description.

An entry hands its parts to an `Encoder` and puts the references that it gets into a small dict.
Whether the parts go into a buffer or a file is the encoder's business.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from torch import Tensor

from tdinterop._entries.subclasses import Subclass, as_plain, subclass_of, with_subclass
from tdinterop._keys import Path

Subclasses: TypeAlias = tuple[Subclass | None, ...]


class Encoder(Protocol):
    """Takes the parts of entries. Each method returns a reference for the manifest."""

    path: Path  # The entry that is being encoded.

    def tensor(self, tensor: Tensor, *, rows: bool = True) -> Any:
        """A tensor with no subclass; `rows` is false for a whole-batch one."""

    def ragged(self, values: Tensor, layout: Tensor, subclasses: Subclasses) -> Any:
        """The rows that `layout` shows of a buffer."""

    def column(self, objects: Sequence[Any], index: Tensor) -> Any:
        """The objects that `index` shows of a pool."""

    def value(self, value: Any) -> Any:
        """One Python object."""

    def subclass(self, subclass: Subclass) -> Any:
        """A tensor's subclass and metadata."""

    def container_class(self, cls: type) -> Any:
        """A container's class, other than TensorDict."""


class Decoder(Protocol):
    """Gives back the part for each reference that the matching `Encoder` made."""

    def tensor(self, reference: Any) -> Tensor:
        """A tensor with no subclass."""

    def ragged(self, reference: Any) -> tuple[Tensor, Tensor, Subclasses]:
        """A buffer, a layout over it, and the subclasses that the layout refers to."""

    def column(self, reference: Any) -> tuple[Sequence[Any], Tensor]:
        """A pool and an index over it."""

    def value(self, reference: Any) -> Any:
        """One Python object."""

    def subclass(self, reference: Any) -> Subclass:
        """A tensor's subclass and metadata."""

    def container_class(self, reference: Any) -> type | None:
        """A container's class; None if it is not known here."""


def encode_tensor(kind: str, tensor: Tensor, encoder: Encoder, *, rows: bool = True) -> Any:
    """The description of an entry that is one tensor, which may have a subclass."""
    subclass, plain = subclass_of(tensor), tensor
    if subclass is not None:
        plain = (
            as_plain(tensor.detach()).requires_grad_(tensor.requires_grad)
            if tensor.is_leaf
            else as_plain(tensor)
        )
    description = {"kind": kind, "data": encoder.tensor(plain, rows=rows)}
    return description if subclass is None else description | {"type": encoder.subclass(subclass)}


def decode_tensor(description: dict[str, Any], decoder: Decoder) -> Tensor:
    """The reverse of `encode_tensor`."""
    tensor = decoder.tensor(description["data"])
    if "type" not in description:
        return tensor
    # A leaf must stay one, so it requires grad only after it has its class.
    wrapped = with_subclass(
        tensor.detach() if tensor.is_leaf else tensor, decoder.subclass(description["type"])
    )
    return wrapped.requires_grad_() if tensor.requires_grad and tensor.is_leaf else wrapped
