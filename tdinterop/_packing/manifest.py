"""The walks between a container and its manifest, which is made anew for each use."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any
from weakref import ref

import torch
from torch import Size, Tensor

from tdinterop._entries.described import Described
from tdinterop._entries.objects import NonTensorData
from tdinterop._errors import ArgumentError, BatchError, add_key_path
from tdinterop._keys import Path
from tdinterop._packing.coding import Decoder, Description, Encoder, decode_leaf, encode_leaf
from tdinterop._plans.dims import check_rows, merge_names, to_names, to_size
from tdinterop._tree.insert import check_depth
from tdinterop._tree.node import Node, Stored
from tdinterop._tree.sizing import forget_wrong_device

MAX_DIMS = 64  # Each number of batch dims costs a class.


def check_size(size: Sequence[int]) -> None:
    """Refuse a size that would overflow in torch, as it can even if one of its dims is 0."""
    if len(size) > MAX_DIMS or math.prod(filter(None, size)) >> 63:
        raise ArgumentError(
            f"expected at most {MAX_DIMS} dims and under 2**63 items, got {list(size)!r:.200}."
        )


def encode(node: Node, encoder: Encoder, path: Path = ()) -> Description:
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
                entries[key] = encode_leaf(entry, encoder)
    except Exception as error:
        add_key_path(error, key)
        raise
    manifest = {"kind": "container", "batch_size": list(node._batch_size), "entries": entries}
    if node._spec is not None or node._valid is not None:
        encoder.path = path
        # The format has a container's own spec and mask as those of an entry that holds None.
        own = Described(NonTensorData(None), node._spec, node._valid)
        manifest["notes"] = encode_leaf(own, encoder)
    if node._names is not None:
        manifest["names"] = list(node._names)
    if node._device is not None:
        manifest["device"] = str(node._device)
    if node._root is not node._plain:
        manifest["class"] = encoder.container_class(node._root)
    return manifest


def decode(manifest: Description, decoder: Decoder, depth: int = 0) -> Node:
    """Make the container again. The manifest may come from a file, so it is checked."""
    check_depth(depth)
    batch: Size = to_size(manifest["batch_size"])
    check_size(batch)
    rank, described = len(batch), manifest["entries"]
    cls: Any = decoder.container_class(manifest["class"]) if "class" in manifest else None
    cls = Node._plain if cls is None else cls._class_for_keys(described.keys())
    device = torch.device(manifest["device"]) if "device" in manifest else None
    entries: dict[str, Stored] = {}
    node: Node = cls._make(entries, batch, to_names(manifest.get("names"), rank), device)
    for key, description in described.items():
        try:
            if type(description) is not dict:
                entries[key] = tensor = decoder.tensor(description)
                check_rows(tuple(tensor.shape), batch)
            elif description["kind"] == "container":
                entries[key] = child = decode(description, decoder, depth + 1)
                child._holders = [(ref(node), key)]
                check_rows(child._batch_size, batch)
                child._names = merge_names(child._names, node._names, len(child._batch_size))
            else:
                entries[key] = decode_leaf(description, decoder, batch)
        except Exception as error:
            add_key_path(error, key)
            raise
    if "notes" in manifest:
        own = decode_leaf(manifest["notes"], decoder, batch)
        if (
            not isinstance(own, Described)
            or not isinstance(own.data, NonTensorData)
            or own.data.data is not None
        ):
            raise BatchError("expected a container's own spec and mask to come with no data.")
        node._spec, node._valid = own.spec, own.rows
    forget_wrong_device(node)
    return node
