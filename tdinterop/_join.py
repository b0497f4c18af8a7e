"""Making one container from several."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal, TypeAlias, overload

from torch import Tensor

from tdinterop._disguises.tensordict import is_foreign
from tdinterop._entries.ragged import RaggedTensor
from tdinterop._entries.ragged.joins import cat_ragged
from tdinterop._errors import ArgumentError, BatchError, EntryTypeError
from tdinterop._plans.dims import Dim, find_dim
from tdinterop._plans.indexing import whole_region
from tdinterop._plans.joins import plan_cat, plan_stack
from tdinterop._tree.joining import join_nodes
from tdinterop._tree.node import N, Node
from tdinterop._tree.write import write

Missing: TypeAlias = Literal["raise", "null"]


def stack(
    containers: Iterable[N], dim: int = 0, *, out: N | None = None, missing: Missing = "raise"
) -> N:
    """Join containers along a new batch dim, in a copy. Their own objects become a column.

    Args:
        containers: They must have one class, the same keys, and the same shapes. For uneven entries
            use `lazy_stack`, and for plain dicts `collate`.
        dim: Where the new dim goes among the batch dims.
        out: A container of the result's batch size to write it into.
        missing: With "null", a key that some containers lack, or hold None for, gives nulls.

    Raises:
        RuntimeError: If the sizes, kinds or specs do not fit together, or there is no container.
        KeyError: If the keys differ.
        TypeError: If they are not containers of one class.
        IndexError: If `dim` is out of range.

    Examples:
        >>> samples = [TensorDict(name="a", age=30), TensorDict(name="b")]
        >>> stack(samples, missing="null").decode()
        [{'name': 'a', 'age': 30}, {'name': 'b', 'age': None}]
    """
    return _into(out, _stack(containers, dim, missing, lazy=False))


def lazy_stack(samples: Iterable[N], dim: int = 0, *, missing: Missing = "raise") -> N:
    """Like `stack`, but uneven entries become ragged. The result is a copy of the samples.

    Args:
        samples: Containers with one class, the same keys, and one batch size. An entry may differ
            in its sizes, but not in its number of dims.
        dim: Where the new dim goes among the batch dims.
        missing: With "null", a key that some samples lack, or hold None for, gives nulls.

    Raises:
        RuntimeError: If the batch sizes, kinds or specs do not fit together, or there is no sample.
        KeyError: If the keys differ.
        TypeError: If they are not containers of one class.
        IndexError: If `dim` is out of range.

    Examples:
        >>> lazy_stack([TensorDict(ids=[1, 2]), TensorDict(ids=[3])])["ids"]
        RaggedTensor(batch_size=[2], rows=i64[*])
    """
    return _stack(samples, dim, missing, lazy=True)


@overload
def cat(
    containers: Iterable[N],
    dim: Dim = 0,
    *,
    out: N | None = None,
    uneven: Literal["raise", "ragged"] = "raise",
    missing: Missing = "raise",
) -> N: ...
@overload
def cat(containers: Iterable[RaggedTensor | Tensor], dim: int = 0) -> RaggedTensor: ...
def cat(
    containers: Iterable[Any],
    dim: Dim = 0,
    *,
    out: Any = None,
    uneven: str = "raise",
    missing: str = "raise",
) -> Any:
    """Join containers along a batch dim that they have, or RaggedTensors along any dim.

    Args:
        containers: They must have one class, the same keys, and the same other batch dims.
            Among RaggedTensors there may be tensors, such as one more token for each row.
        dim: The batch dim, by number or by name. For ragged rows it is counted as in the padded
            tensor, so with 1 each row is joined to its partners.
        out: A container of the result's batch size to write it into.
        uneven: With "ragged", an entry whose rows differ in shape between the containers, as
            in batches that were padded apart, becomes a RaggedTensor.
        missing: With "null", a key that some containers lack, or hold None for, gives nulls.

    Raises:
        RuntimeError: If the sizes, kinds or specs do not fit together, or there is no container.
        KeyError: If the keys differ.
        TypeError: If they are not containers of one class.
        IndexError: If `dim` is out of range.
        ValueError: If no batch dim has that name, or an option is none of its choices.

    Examples:
        >>> short, long = (TensorDict(ids=torch.ones(1, n), batch_size=[1]) for n in (2, 3))
        >>> cat([short, long], uneven="ragged")["ids"].lengths
        tensor([2, 3])
    """
    if uneven not in ("raise", "ragged"):
        raise ArgumentError(f"expected uneven='raise' or 'ragged', got {uneven!r}.")
    nodes = list(containers)
    if nodes and not isinstance(nodes[0], Node) and out is None and isinstance(dim, int):
        for part in nodes:
            if isinstance(part, RaggedTensor):
                return cat_ragged(part, nodes, dim)
    if any(isinstance(part, dict) for part in nodes):
        raise EntryTypeError(
            "expected containers, got a dict, which does not say where its rows are. Write "
            "cat([TensorDict.from_dict(part, batch_dims=1) for part in parts])."
        )
    sizes = [node._batch_size for node in _check(nodes)]
    op = plan_cat(sizes, find_dim(dim, len(sizes[0]), nodes[0]._names), lazy=uneven == "ragged")
    op.missing = takes_nulls(missing)
    return _into(out, join_nodes(nodes, op))


def takes_nulls(choice: object, option: str = "missing") -> bool:
    """Read an option that is "raise" or "null"."""
    if choice not in ("raise", "null"):
        raise ArgumentError(f"expected {option}='raise' or 'null', got {choice!r}.")
    return choice == "null"


def _stack(containers: Iterable[N], dim: int, missing: str, *, lazy: bool) -> N:
    nodes = _check(containers)
    sizes = [node._batch_size for node in nodes]
    op = plan_stack(sizes, find_dim(dim, len(sizes[0]) + 1), lazy=lazy)
    op.missing = takes_nulls(missing)
    return join_nodes(nodes, op)


def _check(containers: Iterable[N]) -> list[N]:
    nodes = list(containers)
    if not nodes:
        raise BatchError("expected at least one container, got none.")
    classes = set(map(type, nodes))
    if len(classes) == 1 and isinstance(nodes[0], Node):
        return nodes
    classes = {cls._root if issubclass(cls, Node) else cls for cls in classes}
    # The TensorDict of `compat` differs from ours only in how it is read.
    if all(issubclass(cls, Node) and cls._plain._root is cls for cls in classes):
        return nodes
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
