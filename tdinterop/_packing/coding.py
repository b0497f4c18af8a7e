"""A leaf as a description in a manifest, and back.

Its buffers go to an `Encoder`, and the references that it gives go into a small dict.
Whether the parts go into a buffer or a file is the encoder's business.
"""

from __future__ import annotations

from typing import Any, Protocol, TypeAlias

from torch import Size, Tensor

from tdinterop._entries.base import Buffers, Entry, Leaf
from tdinterop._entries.dense import Dense, kind
from tdinterop._entries.described import Described, check_described
from tdinterop._entries.flattening import shape_of, to_buffers
from tdinterop._entries.layout import SIZES
from tdinterop._entries.objects import NonTensorData, NonTensorStack
from tdinterop._entries.placeholder import Placeholder
from tdinterop._entries.pool import Box, Pool
from tdinterop._entries.ragged import RaggedTensor
from tdinterop._entries.spec import Spec, from_fields
from tdinterop._entries.subclasses import Subclass, Subclasses, as_plain, subclass_of, with_subclass
from tdinterop._entries.unbatched import UnbatchedTensor
from tdinterop._errors import BatchError
from tdinterop._keys import Path
from tdinterop._plans.dims import check_rows

Description: TypeAlias = dict[str, Any]

_KINDS: dict[str, type[Entry]] = {
    cls._name: cls
    for cls in (Dense, RaggedTensor, NonTensorStack, NonTensorData, UnbatchedTensor, Placeholder)
}
_SPEC_PARTS = {"labels": tuple, "dims": tuple, "columns": tuple, "attrs": dict, "source": dict}


class Encoder(Protocol):
    """Takes the parts of entries. Each method returns a reference for the manifest."""

    path: Path  # The entry that is being encoded.

    def tensor(self, tensor: Tensor, *, rows: bool = True) -> Any:
        """A tensor with no subclass; `rows` is false for a whole-batch one."""

    def ragged(self, values: Tensor, layout: Tensor, subclasses: Subclasses) -> Any:
        """The rows that `layout` shows of a buffer."""

    def column(self, objects: Pool, index: Tensor) -> Any:
        """The objects that `index` shows of a pool."""

    def value(self, value: Any) -> Any:
        """One Python object."""

    def spec(self, spec: Spec) -> Any:
        """What an entry or a container means."""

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

    def column(self, reference: Any) -> tuple[Pool, Tensor]:
        """A pool and an index over it."""

    def value(self, reference: Any) -> Any:
        """One Python object."""

    def spec(self, reference: Any) -> Spec:
        """What an entry or a container means."""

    def subclass(self, reference: Any) -> Subclass:
        """A tensor's subclass and metadata."""

    def container_class(self, reference: Any) -> type | None:
        """A container's class; None if it is not known here."""


def encode_leaf(leaf: Leaf, encoder: Encoder) -> Description:
    """Describe a leaf."""
    buffers = to_buffers(leaf)
    values, index, name = buffers.values, buffers.index, buffers.kind._name
    if name not in _KINDS:
        raise kind(leaf)._undefined("storing")
    if values is not None and index is None:
        description = _encode_tensor(name, values, encoder, rows=not buffers.kind._whole)
    elif values is not None and index is not None:
        description = {"kind": name, "data": encoder.ragged(values, index, buffers.extra)}
        description |= {"ragged_dim": buffers.ragged_dim} if buffers.ragged_dim else {}
    elif index is not None:
        description = {"kind": name, "data": encoder.column(buffers.extra.open(), index)}
    else:
        description = {"kind": name, "data": encoder.value(buffers.extra.value)}
    if not isinstance(leaf, Described):
        return description
    description = {"kind": leaf._name, "data": description}
    if leaf.spec is not None:
        description["spec"] = encoder.spec(leaf.spec)
    path = encoder.path
    for name, mask in [("rows", leaf.rows), ("items", leaf.items)]:
        if mask is not None:
            encoder.path = (*path, f"valid_{name}")
            description[name] = encode_leaf(mask, encoder)
    return description


def decode_leaf(description: Description, decoder: Decoder, batch: Size) -> Leaf:
    """The reverse of `encode_leaf`. The description may come from a file, so it is checked."""
    if description["kind"] != Described._name:
        return _decode_bare(description, decoder, batch)
    data, rows, items = (
        _decode_bare(description[name], decoder, batch) if name in description else None
        for name in ("data", "rows", "items")
    )
    if data is None or not isinstance(rows, Tensor | None) or not _masks_fit(data, rows, items):
        raise BatchError("expected data, and masks that have its rows.")
    spec = decoder.spec(description["spec"]) if "spec" in description else None
    entry = Described(data, spec, rows, items)
    check_described(entry)
    return entry.gathered()


def decode_spec(fields: dict[str, Any]) -> Spec:
    """`from_fields`, for fields that cannot be trusted."""
    # A spec copies these, and a range or an empty array of any length takes a few bytes of a file.
    for name in fields.keys() & _SPEC_PARTS:
        if type(fields[name]) is not _SPEC_PARTS[name]:
            raise BatchError(f"expected a {_SPEC_PARTS[name].__name__} as a spec's {name}.")
    return from_fields(fields)


def _masks_fit(data: Leaf, rows: Tensor | None, items: Leaf | None) -> bool:
    if not isinstance(items, Tensor | RaggedTensor | None):
        return False
    if rows is None:
        return True
    if kind(data)._whole:
        return kind(data)._item() is None
    return (shape_of(data) or ())[: rows.ndim] == rows.shape


def _decode_bare(description: Description, decoder: Decoder, batch: Size) -> Leaf:
    cls, data = _KINDS.get(description["kind"]), description.get("data")
    if cls is None:
        raise BatchError(f"expected one of the kinds {list(_KINDS)}, got {description['kind']!r}.")
    if cls in (Dense, UnbatchedTensor):
        buffers = Buffers(cls, _decode_tensor(description, decoder))
    elif cls is RaggedTensor:
        values, layout, subclasses = decoder.ragged(data)
        dim = description.get("ragged_dim", 0)
        if type(dim) is not int or not 0 <= dim < layout.shape[-1] - SIZES:
            raise BatchError(f"expected one of the rows' dims as the ragged one, got {dim!r:.40}.")
        buffers = Buffers(cls, values, layout, subclasses, ragged_dim=dim)
    elif cls is NonTensorStack:
        objects, index = decoder.column(data)
        check_rows(index.shape, batch)  # Fitting it to more dims would read it all.
        buffers = Buffers(cls, None, index, Box(objects))
    else:
        buffers = Buffers(cls, None, None, Box(decoder.value(data)))
    return kind(cls._from_buffers(buffers))._fit(batch)


def _encode_tensor(name: str, tensor: Tensor, encoder: Encoder, *, rows: bool) -> Description:
    """The description of an entry that is one tensor, which may have a subclass."""
    subclass, plain = subclass_of(tensor), tensor
    if subclass is not None:
        plain = (
            as_plain(tensor.detach()).requires_grad_(tensor.requires_grad)
            if tensor.is_leaf
            else as_plain(tensor)
        )
    description = {"kind": name, "data": encoder.tensor(plain, rows=rows)}
    return description if subclass is None else description | {"type": encoder.subclass(subclass)}


def _decode_tensor(description: Description, decoder: Decoder) -> Tensor:
    tensor = decoder.tensor(description["data"])
    if "type" not in description:
        return tensor
    # A leaf must stay one, so it requires grad only after it has its class.
    wrapped = with_subclass(
        tensor.detach() if tensor.is_leaf else tensor, decoder.subclass(description["type"])
    )
    return wrapped.requires_grad_() if tensor.requires_grad and tensor.is_leaf else wrapped
