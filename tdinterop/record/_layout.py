"""A value as a list of plain tensors, so that one code serves tensors and containers."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Size, Tensor, nn

from tdinterop._collection import TensorCollection
from tdinterop._entries.base import Buffers
from tdinterop._entries.dense import Dense
from tdinterop._entries.described import Described
from tdinterop._entries.flattening import masks_of, to_buffers
from tdinterop._entries.nulls import has_null
from tdinterop._entries.spec import Spec, check_own_dtype, from_fields, is_exact, null_of, to_fields
from tdinterop._files.values import Values
from tdinterop._keys import Path, to_key
from tdinterop._tensorclass import TensorClass
from tdinterop._tensordict import TensorDict
from tdinterop._tree.node import Node, view

Value: TypeAlias = Tensor | TensorCollection
_ESCAPES = str.maketrans({"%": "%25", ".": "%2E", "/": "%2F"})


@dataclass
class Layout:
    """All of a value but its numbers and its batch size. A bare tensor is all batch.

    Attributes:
        path: Where this part lies in the whole.
        shape: Its dims after the batch dims of the whole.
        entries: A container's parts; None for a tensor.
        cls: A container's TensorClass, if it has one.
        names: The names of a container's batch dims, in one observation.
        parts: The tensors below a container, in order.
    """

    path: Path = ()
    shape: tuple[int, ...] = ()
    spec: Spec | None = None
    entries: dict[str, Layout] | None = None
    cls: type[TensorClass] | None = None
    names: tuple[str | None, ...] = ()
    parts: list[Layout] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        self.parts = [leaf for part in (self.entries or {}).values() for leaf in part.leaves]

    @property
    def leaves(self) -> list[Layout]:
        """The parts that are tensors, in order."""
        return [self] if self.entries is None else self.parts

    def keys(self, stem: str) -> list[str]:
        """The name that each tensor has on the owner. Part of the stored format."""
        paths = [[key.translate(_ESCAPES) for key in leaf.path] for leaf in self.leaves]
        return ["/".join([stem, *path]) for path in paths]

    def batch(self, tensors: Sequence[Tensor]) -> Size:
        """The dims that the tensors have in common."""
        shape = tensors[0].shape
        return shape if self.entries is None else shape[: len(shape) - len(self.parts[0].shape)]

    def is_smooth(self, tensor: Tensor) -> bool:
        """Whether this leaf has values between two samples. A bare tensor always has."""
        is_float = tensor.is_floating_point() or tensor.is_complex()
        return not self.path or (is_float and not is_exact(self.spec))

    def blank(self, fill: complex = 0) -> complex:
        """What this leaf holds where nothing was observed. Codes and times get their null."""
        null = null_of(self.spec)
        return fill if null is None else null

    def split(self, value: object, batch: tuple[int, ...]) -> list[Tensor]:
        """The tensors of a value, which must have this layout and batch size."""
        if not isinstance(value, Tensor if self.entries is None else TensorCollection):
            wanted = "tensor" if self.entries is None else "container"
            raise TypeError(f"expected a {wanted}{_at(self.path)}, got {type(value).__name__}.")
        found: Any = value
        if found.shape != (*batch, *self.shape):
            raise ValueError(
                f"expected the shape {[*batch, *self.shape]}{_at(self.path)}, got "
                f"{list(found.shape)}. Reshape it, or initialize the record with another shape."
            )
        if self.entries is None:
            return [found]
        pairs = () if self.path else zip(self.names, found.names, strict=False)
        if any(None not in pair and pair[0] != pair[1] for pair in pairs):
            raise ValueError(
                f"expected the batch dims {list(self.names)}, got {found.names}. Use permute() or "
                "rename()."
            )
        if self.spec is not None:
            check_own_dtype(self.spec, TensorCollection.spec(found))
        entries = _entries(found, self.path)
        if entries.keys() != self.entries.keys():
            raise ValueError(
                f"expected the keys {list(self.entries)}{_at(self.path)}, got {list(entries)}. "
                "Use select() to give the record the keys that it has."
            )
        tensors = []
        for key, part in self.entries.items():
            entry = entries[key]
            if isinstance(entry, Buffers):
                (tensor,) = part.split(entry.values, batch)
                tensors.append(part._recoded(tensor, entry.spec, found.ndim))
            else:
                tensors += part.split(entry, batch)
        return tensors

    def _recoded(self, tensor: Tensor, spec: Spec | None, rank: int) -> Tensor:
        if spec == self.spec or (spec is None and not is_exact(self.spec)):
            return tensor
        if self.spec is None:
            raise ValueError(
                f"expected no spec{_at(self.path)}, got {spec}. Make the record from an "
                "observation that has it."
            )
        # Writing rows recodes labels, and refuses numbers that mean something else.
        size, dtype = tensor.shape[:rank], torch.int64 if self.spec.labels else None
        rows, given = TensorDict(batch_size=size), TensorDict(batch_size=size)
        rows.set(self.path, torch.full_like(tensor, self.blank(), dtype=dtype), spec=self.spec)
        rows[...] = given.set(self.path, tensor, spec=spec or self.spec)
        recoded: Tensor = rows[self.path]
        return recoded

    def join(self, tensors: Sequence[Tensor], *, lead: int = 0, last: Sequence[Any] = ()) -> Any:
        """The reverse of `split`, with `lead` more dims in front and those named `last` behind."""
        if self.entries is None:
            return tensors[0]
        batch = self.batch(tensors)
        own = self.names if lead + len(self.names) + len(last) == len(batch) else ()
        names = [None] * (len(batch) - len(own) - len(last)) + [*own]
        names += [None if name in own else name for name in last]
        return self._build(iter(tensors), batch, names)

    def _build(self, tensors: Iterator[Tensor], batch: Size, names: list[str | None]) -> Any:
        if self.entries is None:
            return next(tensors)
        own = self.names[len(self.names) - len(self.shape) :]
        out = TensorDict(batch_size=(*batch, *self.shape), names=[*names, *own])
        for key, part in self.entries.items():
            value = part._build(tensors, batch, names)
            # Not set(spec=), whose check of the codes would wait for the device at each read.
            has_spec = part.entries is None and part.spec is not None
            out[key] = Described(value, part.spec) if has_spec else value
        if self.spec is not None:
            out.set_spec(self.spec)
        return out if self.cls is None else self.cls._root(out)

    def to_json(self) -> dict[str, Any]:
        """Plain values for a state dict. Part of the stored format."""
        fields = None if self.spec is None else to_fields(self.spec)
        try:
            data = {"shape": self.shape, "spec": Values(allow_pickle=False).to_json(fields)}
        except TypeError as error:
            raise TypeError(
                f"the spec{_at(self.path)} holds an object that a state dict cannot. Keep to "
                "numbers, strings, dates and arrays in it."
            ) from error
        if self.entries is not None:
            data["class"] = self.cls and f"{self.cls.__module__}:{self.cls.__qualname__}"
            data["names"] = self.names
            data["entries"] = {key: part.to_json() for key, part in self.entries.items()}
        return data


def from_json(data: dict[str, Any], like: Layout, path: Path = ()) -> Layout:
    """The reverse of `to_json`. Classes are those of `like`, else found among imported modules."""
    fields = Values(allow_pickle=False).from_json(data["spec"])
    shape, spec = tuple(data["shape"]), None if fields is None else from_fields(fields)
    if "entries" not in data:
        return Layout(path, shape, spec)
    entries = {
        key: from_json(part, (like.entries or {}).get(key, Layout()), (*path, key))
        for key, part in data["entries"].items()
    }
    is_same = like.entries is not None and like.entries.keys() == entries.keys()
    cls = like.cls if is_same else _imported_class(data["class"])
    return Layout(path, shape, spec, entries, cls, tuple(data["names"]))


def layout_of(value: object, lead: int = 0) -> Layout:
    """The layout of a value whose first `lead` dims are no part of an observation."""
    if isinstance(value, Tensor):
        return Layout()
    if not isinstance(value, TensorCollection):
        raise TypeError(f"expected a tensor or a container, got {type(value).__name__}.")
    layout = _describe(value, (), value.ndim, lead)
    if not layout.leaves:
        raise ValueError("expected a container with at least one tensor, got an empty one.")
    return layout


def _describe(node: TensorCollection, path: Path, rank: int, lead: int) -> Layout:
    parts = {
        key: Layout((*path, key), tuple(entry.values.shape[rank:]), entry.spec)  # type: ignore[union-attr]
        if isinstance(entry, Buffers)
        else _describe(entry, (*path, key), rank, lead)
        for key, entry in _entries(node, path).items()
    }
    cls = node._root if isinstance(node, TensorClass) else None
    spec, names = TensorCollection.spec(node), tuple(node.names[lead:])
    return Layout(path, tuple(node.shape[rank:]), spec, parts, cls, names)


def _entries(node: TensorCollection, path: Path) -> dict[str, Buffers | TensorCollection]:
    """A container's nested containers and the buffers of its leaves, if a record can hold them."""
    if has_null(node._valid):
        raise ValueError(f"cannot record the null rows{_at(path)}. Keep the mask as a bool entry.")
    entries: dict[str, Any] = dict(node._entries)
    for key, entry in entries.items():
        if isinstance(entry, Node):
            continue
        entries[key] = buffers = to_buffers(entry)
        if buffers.kind is not Dense or type(buffers.values) not in (Tensor, nn.Parameter):
            raise TypeError(
                f"cannot record the {type(view(entry)).__name__}{_at((*path, key))}: expected a "
                "plain tensor with rows. Convert it to one, or leave it out with exclude()."
            )
        # A null code or time is a number, which the record keeps.
        if null_of(buffers.spec) is None and any(map(has_null, masks_of(buffers))):
            raise ValueError(
                f"cannot record the nulls{_at((*path, key))}. Keep the mask as a bool entry, and "
                "assign the plain tensor."
            )
    return entries


def _imported_class(name: str | None) -> type[TensorClass] | None:
    module, _, inner = (name or "").partition(":")
    found: Any = sys.modules.get(module)
    # By vars(), since an attribute of a lazy module may import something.
    found = functools.reduce(
        lambda at, key: getattr(at, "__dict__", {}).get(key), inner.split("."), found
    )
    return found if isinstance(found, type) and issubclass(found, TensorClass) else None


def _at(path: Path) -> str:
    return f" at {to_key(path)!r}" if path else ""
