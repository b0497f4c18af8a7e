"""The walks between a container and its manifest, which is made anew for each use."""

from __future__ import annotations

from typing import Any
from weakref import ref

import torch
from torch import Size, Tensor

from tdinterop._entries.coding import Decoder, Encoder
from tdinterop._entries.dense import Dense, kind
from tdinterop._entries.described import Described
from tdinterop._entries.leaves import Placeholder
from tdinterop._entries.objects import NonTensorData, NonTensorStack
from tdinterop._entries.ragged import RaggedTensor
from tdinterop._entries.spec import from_fields
from tdinterop._entries.unbatched import UnbatchedTensor
from tdinterop._errors import BatchError, blame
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


def encode(node: Node, encoder: Encoder, path: Path = ()) -> dict[str, Any]:
    """Describe a container. A plain tensor's description is just the encoder's reference."""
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
        blame(error, key)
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
            blame(error, key)
            raise
    if "notes" in manifest:
        node._notes = _decode_described(manifest["notes"], decoder, batch)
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
    spec = from_fields(decoder.value(description["spec"])) if "spec" in description else None
    entry = Described(data, spec, rows, items)
    check_described(entry)
    return entry


def _decode_bare(description: dict[str, Any], decoder: Decoder, batch: Size) -> Any:
    cls = _KINDS.get(description["kind"])
    if cls is None:
        raise BatchError(f"expected one of the kinds {list(_KINDS)}, got {description['kind']!r}.")
    entry = kind(cls._decode(description, decoder))
    return entry._fit(batch)
