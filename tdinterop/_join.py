"""Making one container from several."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from tdinterop._entries.dense import kind
from tdinterop._errors import BatchError, EntryTypeError
from tdinterop._foreign import is_foreign
from tdinterop._keys import Path
from tdinterop._plans.dims import Dim, find_dim
from tdinterop._plans.indexing import whole_region
from tdinterop._plans.joins import plan_cat, plan_stack
from tdinterop._tree.node import N, Node
from tdinterop._tree.rows import join_nodes
from tdinterop._tree.write import write


def stack(containers: Iterable[N], dim: int = 0, *, out: N | None = None) -> N:
    """Join containers along a new batch dim. Their keys and shapes must agree."""
    return _into(out, _stack(containers, dim, lazy=False))


def lazy_stack(samples: Iterable[N], dim: int = 0) -> N:
    """Like `stack`, but uneven entries become ragged. The result is a copy of the samples."""
    return _stack(samples, dim, lazy=True)


def cat(containers: Iterable[N], dim: Dim = 0, *, out: N | None = None) -> N:
    """Join containers along a batch dim that they have. Their keys and other dims must agree."""
    nodes = _check(containers)
    sizes = [node._batch_size for node in nodes]
    op = plan_cat(sizes, find_dim(dim, len(sizes[0]), nodes[0]._names))
    return _into(out, join_nodes(nodes, op))


def lazy_cat(containers: Iterable[N], dtypes: dict[Path, torch.dtype] | None = None) -> N:
    """Join the batches of a stream or of several ranks, where uneven entries become ragged.

    With `dtypes`, which collects those seen so far, an entry's dtype may not change.
    """
    nodes = _check(containers)
    if dtypes is not None:
        for node in nodes:
            _check_dtypes(node, dtypes)
    sizes = [node._batch_size for node in nodes]
    return join_nodes(nodes, plan_cat(sizes, find_dim(0, len(sizes[0])), lazy=True))


def _check_dtypes(node: Node, dtypes: dict[Path, torch.dtype], above: Path = ()) -> None:
    for key, entry in node._entries.items():
        path = (*above, key)
        if isinstance(entry, Node):
            _check_dtypes(entry, dtypes, path)
            continue
        for tensor in (entry,) if type(entry) is Tensor else kind(entry)._tensors():
            # An empty list has been given some dtype, which means nothing.
            if tensor.numel() and dtypes.setdefault(path, tensor.dtype) is not tensor.dtype:
                raise BatchError(
                    f"expected {dtypes[path]} in every container, got {tensor.dtype}. "
                    "Cast them to one dtype.",
                    path,
                )


def _stack(containers: Iterable[N], dim: int, *, lazy: bool) -> N:
    nodes = _check(containers)
    sizes = [node._batch_size for node in nodes]
    return join_nodes(nodes, plan_stack(sizes, find_dim(dim, len(sizes[0]) + 1), lazy=lazy))


def _check(containers: Iterable[N]) -> list[N]:
    nodes = list(containers)
    if not nodes:
        raise BatchError("expected at least one container, got none.")
    classes = set(map(type, nodes))
    if len(classes) == 1 and isinstance(nodes[0], Node):
        return nodes
    classes = {cls._root if issubclass(cls, Node) else cls for cls in classes}
    if len(classes) > 1 or not isinstance(nodes[0], Node):
        raise EntryTypeError(
            f"expected containers of one class, got {sorted(map(_name, classes))}. "
            "Convert them first; collate() takes plain dicts."
        )
    return nodes


def _name(cls: type) -> str:
    # tensordict's classes have the names of ours.
    return f"tensordict.{cls.__name__}" if is_foreign(cls) else cls.__name__


def _into(out: N | None, result: N) -> N:
    if out is None:
        return result
    if out._batch_size != result._batch_size:
        raise BatchError(
            f"expected out= with the batch size {list(result._batch_size)}, "
            f"got {list(out._batch_size)}."
        )
    write(out, whole_region(out._batch_size), result, create=True)
    return out
