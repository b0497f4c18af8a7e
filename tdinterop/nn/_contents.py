"""All of a container but its tensors, which a module keeps. docs/models.md gives the format."""

from __future__ import annotations

import inspect
import json
import sys
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Size, Tensor

from tdinterop._entries.described import as_described
from tdinterop._entries.layout import gather, tidy, used_subclasses
from tdinterop._entries.pool import Pool, count, take
from tdinterop._entries.spec import Spec, is_exact, to_fields
from tdinterop._entries.subclasses import Subclass, Subclasses
from tdinterop._entries.vision import from_vision, to_vision
from tdinterop._errors import ArgumentError, EntryTypeError
from tdinterop._files.values import Values
from tdinterop._keys import Path
from tdinterop._packing.coding import Description, decode_leaf, decode_spec
from tdinterop._packing.manifest import decode, encode
from tdinterop._tree.describing import spec_of
from tdinterop._tree.node import Node, attach, leaves

_VERSION = 1
_ESCAPES = str.maketrans({"%": "%25", ".": "%2E", "/": "%2F"})
_VALUES = Values(allow_pickle=False, origin="the checkpoint")


@dataclass
class Contents:
    """A manifest, which refers to tensors by name and to objects by number. It is never changed.

    Attributes:
        objects: Specs, strings, classes and the like, each with the word for what it is.
        exact: The tensors that casts must skip: all but floats that measure something.
        fixed: The other floats that cannot be trained: ragged rows and tensor subclasses.
        ragged: For the values of each ragged entry, the name of their layout.
        empty: The dtype and shape of each tensor with no numbers. A state dict leaves those out,
            since savers take them for one shared tensor, and drop all but the first.
    """

    manifest: Description = field(default_factory=dict)
    names: list[str] = field(default_factory=list)
    objects: list[tuple[str, Any]] = field(default_factory=list)
    exact: list[str] = field(default_factory=list)
    fixed: list[str] = field(default_factory=list)
    ragged: dict[str, str] = field(default_factory=dict)
    empty: dict[str, tuple[torch.dtype, Size]] = field(default_factory=dict)

    def build(self, tensor: Callable[[str], Tensor], only: str | None = None) -> Any:
        """The container around the tensors that have these names, or with `only` that key."""
        manifest, entries = self.manifest, self.manifest["entries"]
        if only is not None and only in entries:
            manifest = {**manifest, "entries": {only: entries[only]}}
        return _build(manifest, _Decoder(self.objects, tensor))

    def check(self, tensor: Callable[[str], Tensor]) -> None:
        """Raise unless these tensors make a container, as they may not in a checkpoint."""
        decode(self.manifest, _Decoder(self.objects, tensor))

    def plain_name(self, path: Path) -> str | None:
        """The name of the tensor that is a whole entry, if the entry is no more than that."""
        found: Any = self.manifest
        for key in path:
            found = found.get("entries", {}).get(key) if isinstance(found, dict) else None
        return found if isinstance(found, str) else None

    def paths(self) -> list[Path]:
        """Where the leaves lie."""
        return _paths(self.manifest)

    def is_trainable(self, name: str) -> bool:
        """Whether a tensor may be a parameter."""
        return name not in self.exact and name not in self.fixed and name not in self.empty

    def to_bytes(self) -> bytes:
        """As JSON, for a state dict."""
        objects = [[word, _to_json(word, value)] for word, value in self.objects]
        empty = {name: _VALUES.to_json(form) for name, form in self.empty.items()}
        data = {"version": _VERSION, **vars(self), "objects": objects, "empty": empty}
        return json.dumps(data, separators=(",", ":")).encode()


def from_bytes(text: bytes, like: Contents) -> Contents:
    """The reverse of `to_bytes`. Classes are those of `like`, else found among imported modules."""
    data = json.loads(text)
    if (version := data.pop("version")) != _VERSION:
        raise ArgumentError(f"expected version {_VERSION}, got {version}. Upgrade tdinterop.")
    classes = {cls.__qualname__: cls for word, cls in like.objects if word == "class" and cls}
    data["objects"] = [(word, _from_json(word, value, classes)) for word, value in data["objects"]]
    data["empty"] = {name: _VALUES.from_json(form) for name, form in data["empty"].items()}
    if any(shape.numel() for _, shape in data["empty"].values()):
        raise ArgumentError("expected a size of 0 in the shape of each empty tensor.")
    return Contents(**data)


def take_apart(node: Node, reserved: Container[str]) -> tuple[Contents, dict[str, Tensor]]:
    """A container's contents, and its tensors under names that are not `reserved`."""
    encoder = _Encoder(node, reserved)
    encoder.contents.manifest = _without_devices(encode(node, encoder))
    return encoder.contents, encoder.tensors


class _Encoder:
    def __init__(self, node: Node, reserved: Container[str]) -> None:
        self.path: Path = ()
        self.contents = Contents()
        self.tensors: dict[str, Tensor] = {}
        self._reserved = reserved
        self._exact = {path for path, leaf in leaves(node) if is_exact(spec_of(leaf))}

    def tensor(self, tensor: Tensor, *, rows: bool = True) -> str:
        return self._add(tensor)

    def ragged(self, values: Tensor, layout: Tensor, subclasses: Subclasses) -> Any:
        self._refuse_training(values)
        tidied, subclasses = used_subclasses(tidy(layout), subclasses)
        name = self._add(gather(values.detach(), layout), "values")
        self.contents.fixed.append(name)
        self.contents.ragged[name] = self._add(tidied.to(values.device), "layout")
        types = [None if each is None else self._keep("subclass", each) for each in subclasses]
        return {"values": name, "layout": self.contents.ragged[name], "types": types}

    def column(self, objects: Pool, index: Tensor) -> Any:
        return {"objects": self._keep("value", take(objects, index)), "shape": list(index.shape)}

    def value(self, value: Any) -> int:
        return self._keep("value", value)

    def spec(self, spec: Spec) -> int:
        return self._keep("spec", spec)

    def subclass(self, subclass: Subclass) -> int:
        name = self.contents.names[-1]  # A subclass comes just after its tensor.
        self._refuse_training(self.tensors[name])
        self.contents.fixed.append(name)
        return self._keep("subclass", subclass)

    def container_class(self, cls: type) -> int:
        return self._keep("class", cls)

    def _add(self, tensor: Tensor, *part: str) -> str:
        name = "/".join(key.translate(_ESCAPES) for key in (*self.path, *part))
        while not name or name in self._reserved or name in self.tensors:
            name += "_"
        self.tensors[name] = tensor
        self.contents.names.append(name)
        if self.path in self._exact or not (tensor.is_floating_point() or tensor.is_complex()):
            self.contents.exact.append(name)
        if not tensor.numel():
            self.contents.empty[name] = (tensor.dtype, tensor.shape)
        return name

    def _keep(self, word: str, value: Any) -> int:
        try:
            _to_json(word, value)  # Now, and not at the first checkpoint.
        except TypeError as error:
            raise EntryTypeError(
                "holds an object that a state dict cannot. Keep to numbers, strings, dates, arrays "
                "and torchvision's tensors, or use exclude()."
            ) from error
        self.contents.objects.append((word, value))
        return len(self.contents.objects) - 1

    @staticmethod
    def _refuse_training(tensor: Tensor) -> None:
        if tensor.requires_grad and tensor.is_leaf:
            raise EntryTypeError(
                "requires grad, but ragged rows and tensor subclasses are kept as buffers. "
                "Detach it, or train a plain tensor."
            )


class _Decoder:
    def __init__(self, objects: list[tuple[str, Any]], tensor: Callable[[str], Tensor]) -> None:
        self._objects, self._tensor = objects, tensor

    def tensor(self, reference: str) -> Tensor:
        return self._tensor(reference)

    def ragged(self, reference: Any) -> tuple[Tensor, Tensor, Subclasses]:
        types = tuple(None if each is None else self.value(each) for each in reference["types"])
        return self._tensor(reference["values"]), self._tensor(reference["layout"]).cpu(), types

    def column(self, reference: Any) -> tuple[Pool, Tensor]:
        objects, shape = self.value(reference["objects"]), Size(reference["shape"])
        if len(objects) != shape.numel():
            raise ArgumentError(f"expected objects in the shape {list(shape)}, got {len(objects)}.")
        return objects, count(shape)

    def value(self, reference: int) -> Any:
        return self._objects[reference][1]

    def spec(self, reference: int) -> Any:
        return self.value(reference)

    def subclass(self, reference: int) -> Any:
        return self.value(reference)

    def container_class(self, reference: int) -> Any:
        return self.value(reference)


def _build(manifest: Description, decoder: _Decoder) -> Node:
    """`decode` without its checks of a manifest, which a compiled graph cannot make."""
    batch, entries, names = Size(manifest["batch_size"]), manifest["entries"], manifest.get("names")
    cls = decoder.container_class(manifest["class"]) if "class" in manifest else None
    cls = Node._plain if cls is None else cls._class_for_keys(entries.keys())
    node: Node = cls._make({}, batch, None if names is None else tuple(names), None)
    for key, entry in entries.items():
        if isinstance(entry, str):
            attach(node, key, decoder.tensor(entry))
        elif "entries" in entry:
            attach(node, key, _build(entry, decoder))
        else:
            attach(node, key, decode_leaf(entry, decoder, batch))
    if "notes" in manifest:
        own = as_described(decode_leaf(manifest["notes"], decoder, batch))
        node._spec, node._valid = own.spec, own.rows
    return node


def _without_devices(manifest: Description) -> Description:
    """The tensors follow the module, so they alone say where the container is."""
    manifest.pop("device", None)
    for entry in manifest["entries"].values():
        if isinstance(entry, dict) and "entries" in entry:
            _without_devices(entry)
    return manifest


def _paths(manifest: Description | str) -> list[Path]:
    if isinstance(manifest, str) or "entries" not in manifest:
        return [()]
    return [(key, *path) for key, entry in manifest["entries"].items() for path in _paths(entry)]


def _to_json(word: str, value: Any) -> Any:
    if word == "class":
        return value and [value.__module__, value.__qualname__]
    if word == "subclass":
        value = from_vision(value) or (value.cls, value.attributes)
    return _VALUES.to_json(to_fields(value) if word == "spec" else value)


def _from_json(word: str, data: Any, classes: dict[str, type]) -> Any:
    if word == "class":
        return data and (classes.get(data[1]) or _imported_class(*data))
    value = _VALUES.from_json(data)
    if word == "subclass":
        return to_vision(*value)
    return decode_spec(value) if word == "spec" else value


def _imported_class(module: str, name: str) -> type | None:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = inspect.getattr_static(found, part, None)  # getattr itself might import.
    return found if isinstance(found, type) and issubclass(found, Node) else None
