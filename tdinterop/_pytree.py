"""Containers as pytrees, whose leaves are the tensors."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Size, Tensor

from tdinterop._entries.dense import kind
from tdinterop._entries.leaves import Bare, Wrapped, vmap_refusal
from tdinterop._entries.ragged import RaggedTensor
from tdinterop._entries.unbatched import from_leaf
from tdinterop._errors import EntryTypeError, add_key_path
from tdinterop._plans.dims import Names, to_names
from tdinterop._torch_private import (
    KeyEntry,
    MappingKey,
    mapped_by_stock_vmap,
    register_pytree_node,
)
from tdinterop._tree.node import Node, walk
from tdinterop._tree.sizing import assemble

_BARE = Bare()


class _Context(NamedTuple):
    """Everything but the tensors. It is a tuple, since strict export takes no other object."""

    cls: type[Node]
    recipes: tuple[tuple[str, Any], ...]  # None for a plain tensor or a nested container.
    batch: Size
    names: Names
    device: torch.device | None
    notes: Any

    # Batches of different sizes have the same structure.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Context) and self[:2] == other[:2]

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self[:2])


def register(cls: type[Node]) -> None:
    """Make one container class a pytree node. torch goes by the exact type."""
    register_pytree_node(
        cls,
        _flatten,
        _unflatten,
        flatten_with_keys_fn=_flatten_with_keys,
        serialized_type_name=f"{cls.__module__}.{cls.__qualname__}/{vars(cls).get('_rank', '')}",
        to_dumpable_context=_dump,
        from_dumpable_context=functools.partial(_load, cls),
    )


def _flatten_with_keys(node: Node) -> tuple[list[tuple[KeyEntry, Any]], _Context]:
    children: list[tuple[KeyEntry, Any]] = []
    recipes = []
    mappable = node._notes is None
    for key, entry in node._entries.items():
        if type(entry) is Tensor or isinstance(entry, Node):
            own, recipe = [entry], None
        else:
            own, recipe = kind(entry)._leaves()
            mappable = mappable and _can_vmap(entry)
        children += [(MappingKey(key), child) for child in own]
        recipes.append((key, None if recipe is None or recipe == _BARE else recipe))
    for mapped in () if mappable else mapped_by_stock_vmap(Node):
        for path, entry in [((), mapped), *walk(mapped)]:
            part = entry._notes if isinstance(entry, Node) else entry
            if part is not None and not _can_vmap(part):
                raise vmap_refusal(kind(part)._label, path)
    batch = node._batch_size
    if torch.compiler.is_dynamo_compiling() and any(type(e) is Tensor for _, e in walk(node)):
        batch = Size([0] * len(batch))  # It may be symbolic, and the leaves will tell it.
    context = _Context(type(node), tuple(recipes), batch, node._names, node._device, node._notes)
    return children, context


def _can_vmap(entry: Any) -> bool:
    own = kind(entry)
    return not (own._is_opaque() or (own._is_whole() and own._tensors()))


def _dump(context: _Context) -> Any:
    """For `torch.export.save`. Saved programs hold this, so it can only gain fields."""
    unbatched = {}
    for key, recipe in context.recipes:
        if isinstance(recipe, Wrapped) and recipe.wrap is from_leaf:
            unbatched[key] = recipe.ndim
        elif recipe is not None:
            raise EntryTypeError(
                "a saved program takes and returns plain tensors only. Use exclude() first.", (key,)
            )
    batch = [size if isinstance(size, int) else 0 for size in context.batch]
    keys = [key for key, _ in context.recipes]
    return {"keys": keys, "unbatched": unbatched, "batch_size": batch, "names": context.names}


def _load(cls: type[Node], dumped: Any) -> _Context:
    unbatched, batch = dumped["unbatched"], Size(dumped["batch_size"])
    recipes = [
        (key, Wrapped(from_leaf, unbatched[key]) if key in unbatched else None)
        for key in dumped["keys"]
    ]
    return _Context(cls, tuple(recipes), batch, to_names(dumped["names"], len(batch)), None, None)


def _flatten(node: Node) -> tuple[list[Any], _Context]:
    children, context = _flatten_with_keys(node)
    return [child for _, child in children], context


def _unflatten(children: Iterable[Any], context: _Context) -> Node:
    remaining = iter(children)
    entries = {}
    for key, recipe in context.recipes:
        try:
            entries[key] = (recipe or _BARE)(remaining)
        except Exception as error:
            add_key_path(error, key)
            raise
    # Not strict: inside torch.vmap the leaves have lost the dim that they had in common.
    return assemble(
        context.cls,
        entries,
        context.batch,
        context.names,
        context.device,
        context.notes,
        strict=False,
    )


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
