"""Containers as pytrees, whose leaves are the tensors."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Size, Tensor

from tdinterop._entries.dense import kind
from tdinterop._entries.leaves import Bare
from tdinterop._entries.ragged import RaggedTensor
from tdinterop._errors import blame
from tdinterop._plans.dims import Names
from tdinterop._torch_private import KeyEntry, MappingKey, register_pytree_node
from tdinterop._tree.node import Node
from tdinterop._tree.sizing import assemble

_BARE = Bare()


@dataclass(frozen=True)
class _Context:
    """Everything but the tensors. Batches of different sizes have the same structure."""

    cls: type[Node]
    recipes: tuple[tuple[str, Any], ...]
    batch: Size = field(compare=False)
    names: Names = field(compare=False)
    device: torch.device | None = field(compare=False)
    notes: Any = field(compare=False)


def register(cls: type[Node]) -> None:
    """Make one container class a pytree node. torch goes by the exact type."""
    register_pytree_node(cls, _flatten, _unflatten, flatten_with_keys_fn=_flatten_with_keys)


def _flatten_with_keys(node: Node) -> tuple[list[tuple[KeyEntry, Any]], _Context]:
    children: list[tuple[KeyEntry, Any]] = []
    recipes = []
    for key, entry in node._entries.items():
        own, recipe = ([entry], _BARE) if isinstance(entry, Node) else kind(entry)._leaves()
        children += [(MappingKey(key), child) for child in own]
        recipes.append((key, recipe))
    context = _Context(
        type(node), tuple(recipes), node._batch_size, node._names, node._device, node._notes
    )
    return children, context


def _flatten(node: Node) -> tuple[list[Any], _Context]:
    children, context = _flatten_with_keys(node)
    return [child for _, child in children], context


def _unflatten(children: Iterable[Any], context: _Context) -> Node:
    remaining = iter(children)
    entries = {}
    for key, recipe in context.recipes:
        try:
            entries[key] = recipe(remaining)
        except Exception as error:
            blame(error, key)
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
