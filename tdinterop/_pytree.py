"""Containers as pytrees, whose leaves are the tensors."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Size, Tensor

from tdinterop._entries.base import Buffers, Entry
from tdinterop._entries.dense import Dense, kind
from tdinterop._entries.flattening import is_opaque, masks_of, to_buffers, values_of
from tdinterop._entries.forms import Form, from_children, to_children, vmap_refusal
from tdinterop._entries.placeholder import Placeholder
from tdinterop._entries.ragged import RaggedTensor
from tdinterop._entries.spec import Spec, to_fields
from tdinterop._entries.unbatched import UnbatchedTensor
from tdinterop._errors import ArgumentError, EntryTypeError, add_key_path, listing
from tdinterop._files.values import Values
from tdinterop._keys import Path
from tdinterop._packing.coding import decode_spec
from tdinterop._plans.dims import Names, to_names
from tdinterop._plans.ops import CLONE
from tdinterop._torch_private import (
    KeyEntry,
    MappingKey,
    depends_on_vmap,
    given_dynamic_shapes,
    has_storage,
    in_onnx_export,
    is_batched,
    is_fake,
    outside_transforms,
    register_pytree_node,
    vmap_level,
)
from tdinterop._tree.node import Node, Stored, leaves, shallow_copy
from tdinterop._tree.sizing import assemble
from tdinterop._tree.values import map_values

_VALUES = Values(allow_pickle=False, origin="the program")


class _Hidden(NamedTuple):
    """What is known of a container whose context has rows: strings, ragged sizes or masks."""

    path: Path  # The first such entry.
    label: str
    level: int  # The `vmap` in which it was flattened.
    memory: tuple[Any, ...] | None  # A weak reference to each leaf's storage.


class _Context(NamedTuple):
    """Everything but the tensors. It is a tuple, since strict export takes no other object."""

    cls: type[Node]
    forms: tuple[tuple[str, Form | _Leafless | None], ...]  # None if the child is the entry.
    batch: Size
    names: Names
    device: torch.device | None = None
    spec: Spec | None = None
    valid: Tensor | None = None
    hidden: _Hidden | None = None
    above: Path = ()  # The keys that lead to it, for errors.

    # Batches of different sizes have the same structure.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Context) and self[:2] == other[:2]

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self[:2])


@dataclass(frozen=True, eq=False)
class _Leafless:
    """A nested container of objects alone. Only its parent can tell what was done to its rows."""

    node: Node

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Leafless) and _structure(self.node) == _structure(other.node)

    def __hash__(self) -> int:
        return hash(type(self.node))


def _structure(node: Node) -> object:
    children, context = _flatten(node)
    return context, list(map(_structure, children))


def register(cls: type[Node]) -> None:
    """Make one container class a pytree node. torch goes by the exact type."""
    register_pytree_node(
        cls,
        _flatten,
        _unflatten,
        flatten_with_keys_fn=_flatten_with_keys,
        serialized_type_name=f"{cls.__module__}.{cls.__qualname__}/{_rank_in_name(cls)}",
        to_dumpable_context=_dump,
        from_dumpable_context=functools.partial(_load, cls),
    )


def _rank_in_name(cls: type[Node]) -> object:
    return "" if cls is cls._root else cls._rank


def _flatten_with_keys(node: Node) -> tuple[list[tuple[KeyEntry, Any]], _Context]:
    children: list[tuple[KeyEntry, Any]] = []
    forms: list[tuple[str, Form | _Leafless | None]] = []
    found: tuple[Path, str] | None = None if node._valid is None else ((), "null rows")
    for key, entry in node._entries.items():
        own: list[Any] = [entry]
        form: Form | _Leafless | None = None
        if isinstance(entry, Node):
            if (inner := _only_objects(entry)) is not None:
                own, form = [], _Leafless(shallow_copy(entry))
                found = found or ((key, *inner[0]), inner[1])
        elif type(entry) is not Tensor:
            own, form = to_children(entry)
            if found is None and is_opaque(entry):
                found = (key,), kind(entry)._label
        children += [(MappingKey(key), child) for child in own]
        forms.append((key, form))
    batch = node._batch_size
    if torch.compiler.is_dynamo_compiling():
        if _has_dense_rows(node):
            batch = Size([0] * len(batch))  # It may be symbolic, and the leaves will tell it.
    elif torch.SymInt in map(type, batch) and _has_dense_rows(node):
        batch = Size([0] * len(batch))  # A symbol cannot be copied or saved with the program.
    if found is not None and in_onnx_export():
        raise EntryTypeError(
            f"ONNX has tensors only, and would keep the example's {found[1]} for every batch. Use "
            "exclude(), or pass its values and a mask as plain entries.",
            (*_path_to(node), *found[0]),
        )
    hidden = found and _Hidden(*found, vmap_level(), _memory([child for _, child in children]))
    above = _path_to(node) if node._holders and any(form for _, form in forms) else ()
    return children, _Context(
        type(node),
        tuple(forms),
        batch,
        node._names,
        node._device,
        node._spec,
        node._valid,
        hidden,
        above,
    )


def _has_dense_rows(node: Node) -> bool:
    """Whether a leaf starts with the batch's dims."""
    for _, entry in leaves(node):
        if isinstance(entry, Tensor) or entry._to_buffers().kind is Dense:
            return True
    return False


def _path_to(node: Node) -> Path:
    for link, key in (node._holders or [])[-1:]:
        holder = link()
        if holder is not None and holder._entries.get(key) is node:
            return (*_path_to(holder), key)
    return ()


def _only_objects(node: Node) -> tuple[Path, str] | None:
    """If a container has rows of objects and no leaf, the first such entry and its label."""
    found = None
    for path, entry in leaves(node):
        if values_of(entry) is not None or isinstance(entry, Placeholder):
            return None
        if found is None and is_opaque(entry):
            found = path, kind(entry)._label
    return found


def _tensors(children: Iterable[Any]) -> list[Tensor]:
    """The numbers in children, which may be containers or ragged rows themselves."""
    found: list[Tensor | None] = []
    for child in children:
        if isinstance(child, Node):
            found += [values_of(entry) for _, entry in leaves(child)]
        elif isinstance(child, (Tensor, RaggedTensor)):
            found.append(values_of(child))
    return [tensor for tensor in found if tensor is not None]


def _memory(children: Iterable[Any]) -> tuple[Any, ...] | None:
    tensors = _tensors(children)
    if not tensors or not all(map(has_storage, tensors)):
        return None
    return tuple(weakref.ref(tensor.untyped_storage()) for tensor in tensors)


def _dump(context: _Context) -> Any:
    """For `torch.export.save`. Saved programs hold this, so it can only gain fields."""
    unbatched, specs = {}, {}
    for key, form in context.forms:
        if form is None:
            continue
        if not isinstance(form, Form) or not _is_storable(form.buffers):
            raise EntryTypeError(
                "a saved program takes and returns dense tensors with no mask. Use exclude(), or "
                "pass the values and a mask as plain entries.",
                (*context.above, key),
            )
        if form.buffers.kind is UnbatchedTensor:
            unbatched[key] = form.ndim
        if form.buffers.spec is not None:
            specs[key] = _dump_spec(form.buffers.spec, (*context.above, key))
    if context.valid is not None:
        raise EntryTypeError("a saved program cannot keep null rows. Pass the mask as an entry.")
    batch = [size if isinstance(size, int) else 0 for size in context.batch]
    keys = [key for key, _ in context.forms]
    dumped = {"keys": keys, "unbatched": unbatched, "batch_size": batch, "names": context.names}
    if context.spec is not None:
        dumped["spec"] = _dump_spec(context.spec, context.above)
    return dumped | {"specs": specs} if specs else dumped


def _is_storable(buffers: Buffers) -> bool:
    is_masked = buffers.valid_rows is not None or buffers.valid_items is not None
    return buffers.kind in (Dense, UnbatchedTensor) and not is_masked


def _dump_spec(spec: Spec, path: Path) -> Any:
    try:
        return _VALUES.to_json(to_fields(spec))
    except TypeError as error:
        raise EntryTypeError(
            "its spec holds an object that a saved program cannot. Keep to numbers, strings, dates "
            "and arrays in it.",
            path,
        ) from error


def _load(cls: type[Node], dumped: Any) -> _Context:
    unbatched, specs = dumped["unbatched"], dumped.get("specs", {})
    forms = []
    for key in dumped["keys"]:
        own: type[Entry] = UnbatchedTensor if key in unbatched else Dense
        form = Form(Buffers(own, spec=_load_spec(specs.get(key))), unbatched.get(key, 0))
        forms.append((key, form if key in unbatched or key in specs else None))
    batch = Size(dumped["batch_size"])
    names = to_names(dumped["names"], len(batch))
    return _Context(cls, tuple(forms), batch, names, spec=_load_spec(dumped.get("spec")))


def _load_spec(dumped: Any) -> Spec | None:
    return None if dumped is None else decode_spec(_VALUES.from_json(dumped))


def _flatten(node: Node) -> tuple[Any, _Context]:
    children, context = _flatten_with_keys(node)
    shapes = given_dynamic_shapes()
    if isinstance(shapes, dict):
        return _by_key(children, shapes), context
    return [child for _, child in children], context


def _by_key(children: list[tuple[Any, Any]], shapes: dict[Any, Any]) -> dict[str, Any]:
    """Export pairs `dynamic_shapes` with the children, so a dict of those needs a dict of these."""
    found = {entry.key: child for entry, child in children}
    if found.keys() != shapes.keys():
        raise ArgumentError(
            f"expected dynamic_shapes with the container's keys {listing(found)}, got "
            f"{listing(shapes)}. Give each its dims, as in {{key: {{0: Dim('rows')}}}}, or None."
        )
    return found


def _unflatten(children: Iterable[Any], context: _Context) -> Node:
    children, hidden, valid = list(children), context.hidden, context.valid
    is_copy = False
    if hidden is not None:
        _check_vmap(children, hidden, context.above)
        # A write must reach strings and masks exactly when it reaches the tensors beside them.
        is_copy = hidden.memory is None or hidden.memory != _memory(children)
        if any(map(is_fake, _tensors(children))):
            is_copy = False  # A copy would have no values, and export keeps these as constants.
        elif hidden.memory is None and not torch.compiler.is_compiling():
            _check_not_traced(context)
    remaining = iter(children)
    entries: dict[str, Stored] = {}
    for key, form in context.forms:
        try:
            if isinstance(form, _Leafless):
                with outside_transforms():
                    entries[key] = (
                        map_values(form.node, CLONE) if is_copy else shallow_copy(form.node)
                    )
            else:
                entries[key] = from_children(form, remaining, copy=is_copy)
        except Exception as error:
            add_key_path(error, *context.above, key)
            raise
    if valid is not None and is_copy:
        with outside_transforms(valid):
            valid = valid.clone()
    like = context.cls._make({}, context.batch, context.names, context.device, context.spec, valid)
    # Not strict: inside torch.vmap the leaves have lost the dim that they had in common.
    return assemble(like, entries, strict=False)


def _check_not_traced(context: _Context) -> None:
    """An exported program returns its leaves, and rebuilds all else from what it saw in tracing."""
    parts: list[tuple[Path, Tensor | None]] = [((), context.valid)]
    for key, form in context.forms:
        found = []
        if isinstance(form, _Leafless):
            found = [to_buffers(entry) for _, entry in leaves(form.node)]
        elif form is not None:
            own = form.buffers
            found = [own] if own.source is None else [own, to_buffers(own.source)]
        parts += [((key,), part) for own in found for part in (own.index, *masks_of(own))]
    for path, part in parts:
        if is_fake(part):
            raise EntryTypeError(
                "an exported program cannot return masks, ragged rows or strings that it has "
                "computed. Return the values and a mask as plain entries.",
                (*context.above, *path),
            )


def _check_vmap(children: list[Any], hidden: _Hidden, above: Path) -> None:
    """`torch.vmap` has no hook by which a pytree could refuse, but it unflattens its arguments."""
    # The tensors come first: the compiler tells one call from another by them, not by the level.
    tensors = _tensors(children)
    is_taken = is_batched if torch.compiler.is_compiling() else depends_on_vmap
    if (not tensors or any(is_taken(t) for t in tensors)) and vmap_level() > hidden.level:
        raise vmap_refusal(hidden.label, (*above, *hidden.path))


@dataclass
class _ForeignRows:
    """Stands in for a ragged entry while its rows are not tensors, and flattens to them again."""

    rows: list[Any]
    batch_size: Size

    def _rows(self) -> list[Any]:
        return self.rows


@dataclass(frozen=True)
class _RowKey:
    index: tuple[int, ...]

    def __str__(self) -> str:
        return str(list(self.index))

    def get(self, parent: Any) -> Any:
        return parent[self.index]


def _flatten_ragged(entry: RaggedTensor) -> tuple[list[Any], Size]:
    return entry._rows(), entry.batch_size


def _flatten_ragged_with_keys(entry: RaggedTensor) -> tuple[list[tuple[KeyEntry, Any]], Size]:
    keys = map(_RowKey, np.ndindex(*entry.batch_size))
    return list(zip(keys, entry._rows(), strict=True)), entry.batch_size


def _unflatten_ragged(children: Iterable[Any], batch: Size) -> Any:
    rows = list(children)
    if not all(isinstance(row, Tensor) for row in rows):
        return _ForeignRows(rows, batch)
    if rows and all(row.ndim == 0 for row in rows):
        return torch.stack(rows).view(batch)
    return RaggedTensor._from_rows(rows, batch)


# In a container, plain ragged rows are one flat leaf. These are rows with a type of their own.
for _cls in (RaggedTensor, _ForeignRows):
    register_pytree_node(
        _cls, _flatten_ragged, _unflatten_ragged, flatten_with_keys_fn=_flatten_ragged_with_keys
    )
