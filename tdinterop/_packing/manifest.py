"""The walks between a container and its manifest, which is made anew for each use."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any
from weakref import ref

import torch
from torch import Size, Tensor

from tdinterop._entries.base import Entry
from tdinterop._entries.coding import Decoder, Encoder
from tdinterop._entries.dense import Dense, kind
from tdinterop._entries.described import Described
from tdinterop._entries.leaves import Placeholder
from tdinterop._entries.objects import NonTensorData, NonTensorStack
from tdinterop._entries.ragged import RaggedTensor
from tdinterop._entries.spec import Spec, from_fields
from tdinterop._entries.unbatched import UnbatchedTensor
from tdinterop._errors import ArgumentError, BatchError, add_key_path
from tdinterop._keys import Path
from tdinterop._plans.dims import check_rows, merge_names, to_names, to_size
from tdinterop._tree.describing import check_described
from tdinterop._tree.insert import check_depth
from tdinterop._tree.node import Node
from tdinterop._tree.sizing import forget_wrong_device

# These names are part of the file format.
_KINDS: dict[str, Any] = {
    "tensor": Dense,
    "ragged": RaggedTensor,
    "column": NonTensorStack,
    "object": NonTensorData,
    "unbatched": UnbatchedTensor,
    "placeholder": Placeholder,
}
_SPEC_PARTS = {"labels": tuple, "dims": tuple, "columns": tuple, "attrs": dict, "source": dict}
MAX_DIMS = 64  # Each number of batch dims costs a class.


def check_size(size: Sequence[int]) -> None:
    """Refuse a size that would overflow in torch, as it can even if one of its dims is 0."""
    if len(size) > MAX_DIMS or math.prod(filter(None, size)) >> 63:
        raise ArgumentError(
            f"expected at most {MAX_DIMS} dims and under 2**63 items, got {list(size)!r:.200}."
        )


def encode(node: Node, encoder: Encoder, path: Path = ()) -> dict[str, Any]:
    """Describe a container. A plain tensor's description is just the encoder's reference."""
    check_size(node._batch_size)
    entries = {}
    try:
        for key, entry in node._entries.items():
            encoder.path = (*path, key)
            if type(entry) is Tensor:
                entries[key] = encoder.tensor(entry)
            elif isinstance(entry, Node):
                entries[key] = encode(entry, encoder, encoder.path)
            else:
                entries[key] = kind(entry)._encode(encoder)
    except Exception as error:
        add_key_path(error, key)
        raise
    manifest = {"kind": "container", "batch_size": list(node._batch_size), "entries": entries}
    if node._notes is not None:
        encoder.path = path
        manifest["notes"] = node._notes._encode(encoder)
    if node._names is not None:
        manifest["names"] = list(node._names)
    if node._device is not None:
        manifest["device"] = str(node._device)
    if node._root is not node._plain:
        manifest["class"] = encoder.container_class(node._root)
    return manifest


def decode(manifest: dict[str, Any], decoder: Decoder, depth: int = 0) -> Node:
    """Make the container again. The manifest may come from a file, so it is checked."""
    check_depth(depth)
    batch: Size = to_size(manifest["batch_size"])
    check_size(batch)
    rank, described = len(batch), manifest["entries"]
    cls: Any = decoder.container_class(manifest["class"]) if "class" in manifest else None
    cls = Node._plain if cls is None else cls._class_for_keys(described.keys())
    device = torch.device(manifest["device"]) if "device" in manifest else None
    entries: dict[str, Any] = {}
    node: Node = cls._make(entries, batch, to_names(manifest.get("names"), rank), device)
    for key, description in described.items():
        try:
            if type(description) is not dict:
                entries[key] = tensor = decoder.tensor(description)
                check_rows(tuple(tensor.shape), batch)
            elif description["kind"] == "container":
                entries[key] = child = decode(description, decoder, depth + 1)
                child._holders = (ref(node),)
                check_rows(child._batch_size, batch)
                child._names = merge_names(child._names, node._names, len(child._batch_size))
            else:
                entries[key] = _decode_entry(description, decoder, batch)
        except Exception as error:
            add_key_path(error, key)
            raise
    if "notes" in manifest:
        node._notes = _decode_described(manifest["notes"], decoder, batch)
        if not isinstance(node._notes.data, NonTensorData) or node._notes.data.data is not None:
            raise BatchError("expected a container's notes to hold no data.")
    forget_wrong_device(node)
    return node


def _decode_entry(description: dict[str, Any], decoder: Decoder, batch: Size) -> Any:
    """An entry that is neither a plain tensor nor a container."""
    if description["kind"] == "described":
        return _decode_described(description, decoder, batch)
    return _decode_bare(description, decoder, batch)


def _decode_described(description: dict[str, Any], decoder: Decoder, batch: Size) -> Described:
    data, rows, items = (
        _decode_bare(description[name], decoder, batch) if name in description else None
        for name in ("data", "rows", "items")
    )
    spec = _decode_spec(decoder.value(description["spec"])) if "spec" in description else None
    entry = Described(data, spec, rows, items)
    check_described(entry)
    if data is None or not _masks_fit(kind(data), rows, items):
        raise BatchError("expected data, and masks that have its rows.")
    return entry


def _decode_spec(fields: dict[str, Any]) -> Spec:
    # A spec copies these, and a range or an empty array of any length takes a few bytes of a file.
    for name in fields.keys() & _SPEC_PARTS:
        if type(fields[name]) is not _SPEC_PARTS[name]:
            raise BatchError(f"expected a {_SPEC_PARTS[name].__name__} as a spec's {name}.")
    return from_fields(fields)


def _masks_fit(data: Entry, rows: Any, items: Any) -> bool:
    if items is not None and not isinstance(items, (Tensor, RaggedTensor)):
        return False
    if not isinstance(rows, Tensor):
        return rows is None
    if data._is_whole():
        return data._item() is None
    return (data._shape() or ())[: rows.ndim] == rows.shape


def _decode_bare(description: dict[str, Any], decoder: Decoder, batch: Size) -> Any:
    cls = _KINDS.get(description["kind"])
    if cls is None:
        raise BatchError(f"expected one of the kinds {list(_KINDS)}, got {description['kind']!r}.")
    entry = kind(cls._decode(description, decoder))
    if isinstance(entry, NonTensorStack):
        check_rows(entry.batch_size, batch)  # Fitting it to more dims would read it all.
    return entry._fit(batch)
