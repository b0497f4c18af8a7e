"""Converting to and from the containers of the `tensordict` library."""

from __future__ import annotations

import dataclasses
import typing
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

from tdinterop import (
    Column,
    NonTensorData,
    NonTensorStack,
    RaggedTensor,
    TensorCollection,
    TensorDict,
    UnbatchedTensor,
    add_key_path,
    is_tensor_collection,
    lazy_stack,
)
from tdinterop.adapters._extras import needs_extra

with needs_extra("tensordict"):
    import tensordict  # type: ignore[import-not-found, unused-ignore]

if hasattr(tensordict, "__tdinterop__"):
    raise ImportError(
        "after tdinterop.compat.install() there is no real tensordict to convert to or from. "
        "Hand a container over as tensordict.TensorDict(td), or leave out install()."
    )

theirs: Any = tensordict  # Its annotations leave out much of what it accepts.

__all__ = ["from_tensordict", "to_tensordict"]

_C = TypeVar("_C", bound=TensorCollection)
_Path = tuple[str, ...]
_OBJECTS = (theirs.NonTensorDataBase, theirs.NonTensorStack)


@overload
def from_tensordict(source: Any, *, into: type[_C]) -> _C: ...
@overload
def from_tensordict(source: Any, *, into: None = None) -> TensorDict: ...
def from_tensordict(source: Any, *, into: Any = None) -> Any:
    """Convert a container of tensordict's, with its batch size, names, device and lock.

    Tensors are shared. A lazy stack is copied, and its uneven entries become ragged.

    Args:
        source: A TensorDict, lazy stack, tensorclass, sub-tensordict or TensorDictParams.
        into: The class of the result, such as a TensorClass. By default it is TensorDict.

    Raises:
        TypeError: If `source` is no container of tensordict's, or `into` no class of ours.
        KeyError: If only some members of a lazy stack have a key, or a key is no field of `into`.

    Examples:
        >>> import tensordict
        >>> theirs = tensordict.TensorDict(obs=torch.zeros(2, 3), batch_size=[2], names=["env"])
        >>> ours = from_tensordict(theirs)
        >>> ours.names, ours["obs"] is theirs["obs"]
        (['env'], True)
    """
    if not _is_container(source):
        raise TypeError(
            f"from_tensordict: expected a container of tensordict's, got {_name(type(source))}. "
            "TensorDict() takes other mappings."
        )
    if into is not None and not (isinstance(into, type) and issubclass(into, TensorCollection)):
        raise TypeError(f"from_tensordict: expected a tdinterop class as into, got {into!r:.60}.")
    cls: Any = into or TensorDict
    out = cls(_read(source, ()))
    _copy_locks(out, source, to_ours=True)
    return out


def to_tensordict(
    td: TensorCollection,
    *,
    into: type[Any] | None = None,
    drop_specs: bool = False,
    drop_nulls: bool = False,
) -> Any:
    """Convert to a container of tensordict's that shares the tensors.

    A container with a ragged entry becomes a lazy stack of views of its rows.

    Args:
        td: A TensorDict or a TensorClass.
        into: A tensorclass of tensordict's. By default the result is its TensorDict.
        drop_specs: Leave out specs, so that categories and times become plain integers.
        drop_nulls: Leave out masks, so that a null reads as the NaN, code or 0 in its slot.

    Raises:
        TypeError: If `td` is no container, or `into` no tensorclass.
        ValueError: If an entry has a spec or nulls, which tensordict cannot hold.
        KeyError: If a key is no field of `into`, or a field with no default is missing.

    Examples:
        >>> theirs = to_tensordict(TensorDict(ids=[[5, 6], [7]], batch_size=[2]))
        >>> type(theirs).__name__, theirs[1]["ids"].tolist()
        ('LazyStackedTensorDict', [7])
    """
    if not isinstance(td, TensorCollection):
        raise TypeError(f"to_tensordict: expected a tdinterop container, got {_name(type(td))}.")
    if into is not None and not (isinstance(into, type) and theirs.is_tensorclass(into)):
        raise TypeError(f"to_tensordict: expected a tensorclass as into, got {into!r:.60}.")
    for key in (None, *TensorCollection.keys(td, include_nested=True)):
        where = "the container" if key is None else f"key {key!r}"
        if not drop_specs and TensorCollection.spec(td, key) is not None:
            raise ValueError(
                f"to_tensordict: {where} has a spec, which tensordict cannot hold. Replace the "
                "entry with its decode(), or pass drop_specs=True to keep the bare values."
            )
        if not drop_nulls and TensorCollection.has_nulls(td, () if key is None else key):
            raise ValueError(
                f"to_tensordict: {where} has nulls, which tensordict cannot hold. Store valid() "
                "under a key of its own if you need it, and pass drop_nulls=True."
            )
    out = _as_class(_write(td, into, ()), into, ())
    _copy_locks(td, out, to_ours=False)
    return out


def _is_container(value: Any) -> bool:
    return bool(theirs.is_tensor_collection(type(value))) and not isinstance(value, _OBJECTS)


def _name(cls: type) -> str:
    return f"{cls.__module__.partition('.')[0]}.{cls.__name__}"


def _key(path: _Path) -> str:
    return repr(path[0] if len(path) == 1 else path)


def _read_value(value: Any) -> Any:
    """What the core stores when it is handed one of tensordict's objects, or a list of them."""
    if isinstance(value, list):
        items = [_read_value(item) for item in value]
        if items and all(map(is_tensor_collection, items)):
            return lazy_stack(items)
        return [item.data if isinstance(item, NonTensorData) else item for item in items]
    return from_tensordict(value) if _is_container(value) else _read_entry(value)


def _read(source: Any, path: _Path) -> TensorDict:
    if hasattr(type(source), "get_parent_tensordict"):
        # A sub-tensordict's own entries would be indexed even where they have no rows.
        source = source.get_parent_tensordict()[source.idx]
    names = source.names or None
    members = getattr(source, "tensordicts", None)
    if isinstance(members, list) and members:
        stacked = _stack([_read(member, path) for member in members], source.stack_dim, path)
        return TensorDict(stacked, device=source.device, names=names)
    out = TensorDict(batch_size=source.batch_size, device=source.device, names=names)
    for key, value in source.items():
        if _is_container(value):
            out[key] = _read(value, (*path, key))
        elif isinstance(value, theirs.NonTensorData) and not value.batch_size:
            # Taken as a row of a column, it stacks into a column whatever the object is.
            out[key] = Column(objects=[value.data], batch_size=[])
        else:
            out[key] = _read_entry(value)
    return out


def _read_entry(value: Any) -> Any:
    if isinstance(value, theirs.NonTensorStack):
        return NonTensorStack.from_list(value.tolist(), value.batch_size)
    if isinstance(value, theirs.NonTensorDataBase):
        return NonTensorData(value.data)
    if isinstance(value, theirs.UnbatchedTensor):
        return UnbatchedTensor(_linked(value, _unwrap))
    if isinstance(value, theirs.MemoryMappedTensor):
        return value.as_subclass(Tensor)
    if isinstance(value, Tensor) and value.layout is torch.jagged:
        jagged: Any = value
        if jagged.is_contiguous() and isinstance(jagged.shape[1], torch.SymInt):
            offsets = jagged.offsets()
            return RaggedTensor.from_values(
                jagged.values()[offsets[0] : offsets[-1]], offsets.diff()
            )
    return value


class _Link(torch.autograd.Function):
    """Carries gradients across their UnbatchedTensor, which autograd takes for a new leaf."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, convert: Callable[[Tensor], Any]) -> Any:
        return convert(tensor.detach())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _unwrap(grads[0]), None


def _linked(tensor: Tensor, convert: Callable[[Tensor], Any]) -> Any:
    return _Link.apply(tensor, convert) if tensor.requires_grad else convert(tensor)


def _unwrap(tensor: Any) -> Any:
    if not isinstance(tensor, theirs.UnbatchedTensor):
        return tensor
    if not hasattr(tensor, "__tensor_flatten__"):  # With an older torch it is a plain subclass.
        return tensor.as_subclass(Tensor)
    (inner,), _ = tensor.__tensor_flatten__()
    return getattr(tensor, inner)


def _stack(members: list[TensorDict], dim: int, path: _Path) -> TensorDict:
    keys = [member.keys(include_nested=True) for member in members]
    for number, own in enumerate(keys):
        for key in [k for k in (*keys[0], *own) if k not in own or k not in keys[0]]:
            full = (*path, *([key] if isinstance(key, str) else key))
            raise KeyError(
                f"from_tensordict: key {_key(full)}: expected it in every member of the lazy "
                f"stack, but member {number if key in keys[0] else 0} lacks it. Give it a value "
                "there, or exclude() it first."
            )
    try:
        return lazy_stack(members, dim)
    except Exception as error:
        add_key_path(error, *path)
        raise


def _copy_locks(ours: TensorCollection, other: Any, *, to_ours: bool) -> None:
    """Lock only the outermost locked containers, as our own `lock_` does."""
    if to_ours and other.is_locked:
        TensorCollection.lock_(ours)
    elif not to_ours and TensorCollection.is_locked.__get__(ours):
        other.lock_()
    else:
        shared = set(other.keys())
        for key, entry in TensorCollection.items(ours):
            if isinstance(entry, TensorCollection) and key in shared:
                _copy_locks(entry, other.get(key), to_ours=to_ours)


def _write(td: TensorCollection, into: Any, path: _Path, batch: Any = None) -> Any:
    """`batch` is the container that `td` is a row of. It tells which objects vary by row."""
    entries, size = dict(TensorCollection.items(td)), td.batch_size
    if size and size.numel() and any(isinstance(v, RaggedTensor) for v in entries.values()):
        batch = td if batch is None else batch
        members = [_write(row, into, path, batch) for row in TensorCollection.unbind(td)]
        return theirs.LazyStackedTensorDict(*members, stack_dim=0, stack_dim_name=td.names[0])
    classes, names = _nested_classes(into), td.names if any(td.names) else None
    out = theirs.TensorDict(batch_size=size, device=td.device, names=names)
    for key, entry in entries.items():
        kind = None if batch is None else TensorCollection.get(batch, key)
        if isinstance(entry, TensorCollection):
            inner, cls = (*path, key), classes.get(key)
            out.set(key, _as_class(_write(entry, cls, inner, kind), cls, inner))
        elif isinstance(kind, NonTensorData):
            # Among the members of a stack, only this wrapper stays one object for the batch.
            out.set(key, theirs.MetaData(kind.data, batch_size=size))
        elif isinstance(kind, NonTensorStack) and not size:
            out.set(key, _to_object_stack(td[key], kind.batch_size[batch.ndim :]))
        else:
            out.set(key, _write_entry(entry, size, (*path, key)))
    return out


def _write_entry(entry: Any, batch: torch.Size, path: _Path) -> Any:
    if isinstance(entry, Tensor):
        return entry
    if isinstance(entry, UnbatchedTensor):
        return _linked(entry.data, lambda data: theirs.UnbatchedTensor(data, batch))
    if isinstance(entry, NonTensorStack):
        return _to_object_stack(entry.tolist(), entry.batch_size)
    if not isinstance(entry, RaggedTensor):
        data = entry.data if isinstance(entry, NonTensorData) else entry
        return theirs.NonTensorData(data, batch_size=batch)
    if not entry.batch_size.numel():
        return entry.padded()  # A lazy stack with no members would have no keys.
    try:
        return entry.to_nested()
    except RuntimeError as error:
        raise ValueError(
            f"to_tensordict: key {_key(path)}: this ragged entry has more batch dims than its "
            "container, and is no jagged tensor. Give the container those dims, or use padded()."
        ) from error


def _to_object_stack(objects: Any, shape: torch.Size) -> Any:
    if not shape:
        return theirs.NonTensorData(objects)
    if not shape[0]:
        return (
            _to_object_stack([None], torch.Size([1]))
            .reshape([1] * len(shape))
            .expand(1, *shape[1:])[:0]
        )
    return theirs.NonTensorStack(*[_to_object_stack(part, shape[1:]) for part in objects])


def _nested_classes(into: Any) -> dict[str, Any]:
    """The fields of a tensorclass that are annotated as a tensorclass, or as an optional one."""
    if into is None:
        return {}
    try:
        hints = typing.get_type_hints(into)
    except NameError:
        hints = {field.name: field.type for field in dataclasses.fields(into)}
    return {
        name: cls
        for name, hint in hints.items()
        for cls in (hint, *typing.get_args(hint))
        if isinstance(cls, type) and theirs.is_tensorclass(cls)
    }


def _as_class(td: Any, into: Any, path: _Path) -> Any:
    if into is None:
        return td
    fields, keys = {field.name: field for field in dataclasses.fields(into)}, list(td.keys())
    for key in [key for key in keys if key not in fields]:
        raise KeyError(
            f"to_tensordict: key {_key((*path, key))}: is not a field of {into.__name__}, which "
            f"has {list(fields)}. Declare it, or exclude() it first."
        )
    out = into.from_tensordict(td)
    for name, field in fields.items():
        if name in keys:
            continue
        factory = field.default_factory
        default = field.default if factory is dataclasses.MISSING else factory()
        if default is dataclasses.MISSING:
            raise KeyError(
                f"to_tensordict: key {_key((*path, name))}: {into.__name__} needs this field, "
                f"and got {keys}. Set it, or give the field a default."
            )
        setattr(out, name, default)
    return out
