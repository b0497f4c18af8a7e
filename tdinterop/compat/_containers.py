"""Containers that hand out their entries as tensordict's do, and take its keywords.

Programs sort entries by `isinstance`, and skip in silence what is neither a tensor nor a wrapped
object. So ragged rows come out as jagged tensors, and objects are always wrapped.
"""

# The parameters have tensordict's names and order.
# mypy: disable-error-code="override"

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Size, Tensor
from torch.nn import Module

from tdinterop import _tensordict
from tdinterop._collection import TensorCollection, load
from tdinterop._entries.convert import to_entry
from tdinterop._entries.dense import kind
from tdinterop._entries.ragged import RaggedTensor
from tdinterop._entries.reading import plainest
from tdinterop._entries.unbatched import UnbatchedTensor
from tdinterop._errors import ArgumentError, require_path
from tdinterop._files.saving import FilePath
from tdinterop._keys import Key
from tdinterop._methods.compat import Conversion, as_dict
from tdinterop._methods.placement import Device
from tdinterop._plans.dims import SizeLike
from tdinterop._tree.family import relate
from tdinterop._tree.insert import put
from tdinterop._tree.node import ABSENT, Node, attach, find, item, replace_entries, walk
from tdinterop.compat._objects import WRAPPERS, StandIn, wrap

_IN_A_FOLDER = "tensordict.safetensors"


def jagged(value: Any) -> Any:
    """Ragged rows as a jagged tensor, where torch has one for them. Other values pass."""
    if not isinstance(value, RaggedTensor):
        return value
    fits = len(value.batch_size) == 1 and len(value._ragged_dims()) == 1
    return value.to_nested() if fits else value


def _shown(value: Any) -> Any:
    if type(value) is Tensor:
        return value
    if isinstance(value, (Tensor, Node, RaggedTensor, UnbatchedTensor)):
        return jagged(value)
    return wrap(value)


def read_rows(value: Any, batch: Size) -> Any:
    """A jagged tensor or a list of tensors, read so that it comes out as it does in tensordict."""
    if isinstance(value, Tensor) and value.layout is torch.jagged:
        ragged: Any = to_entry(value, batch)
        # verl sets this by hand, after which the shape names another dim.
        ragged._arena.ragged_dim = value._ragged_idx - 1  # type: ignore[attr-defined]
        return ragged
    if type(value) is list and value and all(isinstance(row, Tensor) for row in value):
        is_even = len({(row.shape, row.dtype, row.device) for row in value}) == 1
        return torch.stack(value) if is_even else value
    return value


def refuse(**options: object) -> None:
    """Raise for the first of these options that is set."""
    for name, value in options.items():
        if value:
            raise ArgumentError(f"tdinterop cannot honour this value of {name}. Leave it out.")


def _target(prefix: FilePath, options: dict[str, Any]) -> FilePath:
    """The file for tensordict's folder. Its own options are taken out of `options`."""
    options.pop("num_threads", None)
    options.pop("copy_existing", None)  # Mapped tensors are always copied.
    refuse(return_early=options.pop("return_early", False))
    path = os.path.join(prefix, _IN_A_FOLDER) if os.path.isdir(prefix) else prefix
    if not options.pop("existsok", True) and os.path.exists(path):
        raise FileExistsError(f"{path} exists. Pass existsok=True to replace it.")
    return path


class Habits(TensorCollection):
    """What the two container forms share. `num_threads` and the like have no effect."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        return jagged(super().__getitem__(index))

    def get(self, key: Key, default: Any = None, **options: Any) -> Any:
        """An entry, or `default`."""
        value = super().get(key, ABSENT, **options)
        if value is ABSENT:
            return default
        return value if options.get("as_list") else _shown(value)

    def get_at(self, key: Key, index: Any, default: Any = None) -> Any:
        """Part of an entry, or `default`."""
        value = super().get_at(key, index, ABSENT)
        return default if value is ABSENT else _shown(value)

    def get_non_tensor(self, key: Key, default: Any = ABSENT) -> Any:
        """`self[key]`, or `default` if one is given and the key is missing."""
        return jagged(super().get_non_tensor(key, default))

    def values(
        self, include_nested: bool = False, leaves_only: bool = False, *, sort: bool = False
    ) -> list[Any]:
        """The entries as `get` gives them."""
        return list(map(_shown, super().values(include_nested, leaves_only, sort=sort)))

    def items(
        self, include_nested: bool = False, leaves_only: bool = False, *, sort: bool = False
    ) -> list[tuple[Any, Any]]:
        """The keys, each with its entry as `get` gives it."""
        pairs = super().items(include_nested, leaves_only, sort=sort)
        return [(key, _shown(value)) for key, value in pairs]

    def pop(self, key: Key, default: Any = ABSENT) -> Any:
        """Remove an entry and return it as `get` would."""
        return _shown(super().pop(key)) if default is ABSENT or key in self else default

    def popitem(self) -> tuple[str, Any]:
        """Remove the last entry and return it with its key."""
        key, value = super().popitem()
        return key, _shown(value)

    def setdefault(self, key: Key, default: Any = None) -> Any:
        """Set an entry if it is missing, and return the entry."""
        return _shown(super().setdefault(key, default))

    def select(self, *keys: Key, inplace: bool = False, strict: bool = True) -> Self:
        """Only these entries, in this order."""
        out = super().select(*keys, inplace=inplace, strict=strict)
        for path in map(require_path, keys[::-1]):
            for depth, key in enumerate(path):
                node = find(out, path[:depth], required=False)
                if isinstance(node, Node) and key in node._entries:
                    replace_entries(node, {key: node._entries[key], **node._entries})
        return out

    def to_dict(
        self, *, retain_none: bool = True, convert_tensors: Conversion = False
    ) -> dict[str, Any]:
        """Nested dicts of bare values. With `retain_none` they have the fields that are None."""
        out = as_dict(self, convert_tensors) if convert_tensors else _bare(self)
        for path in _none_fields(self) if retain_none else ():
            inner = out
            for key in path[:-1]:
                inner = inner[key]
            inner[path[-1]] = None
        return out

    def to_tensordict(self, *, retain_none: bool | None = None) -> TensorDict:
        """A copy, all of TensorDicts. With `retain_none` it has the fields that are None."""
        out = _rebuilt(TensorCollection.clone(self), keep_classes=False)
        for path in _none_fields(self) if retain_none else ():
            put(out, path, wrap(None))
        return out

    def to(
        self, *args: Any, num_threads: int | None = None, non_blocking_pin: bool = False, **to: Any
    ) -> Self:
        """Move or cast the entries. A cast gives a new container, even if it changes nothing."""
        out = super().to(*args, **to)
        casts = any(isinstance(arg, (torch.dtype, Tensor)) for arg in (*args, *to.values()))
        return TensorCollection.copy(out) if casts and out is self else out

    def float(self) -> Self:
        """`to(torch.float32)`."""
        return Habits.to(self, torch.float32)

    def double(self) -> Self:
        """`to(torch.float64)`."""
        return Habits.to(self, torch.float64)

    def half(self) -> Self:
        """`to(torch.float16)`."""
        return Habits.to(self, torch.float16)

    def bfloat16(self) -> Self:
        """`to(torch.bfloat16)`."""
        return Habits.to(self, torch.bfloat16)

    def pin_memory(self, num_threads: int | None = None) -> Self:
        """A copy in pinned memory."""
        return super().pin_memory()

    def consolidate(self, *, num_threads: int = 0, non_blocking: bool = False) -> Self:
        """A locked copy in one buffer."""
        return super().consolidate()

    def contiguous(self) -> Self:
        """A new container, whose tensors are contiguous."""
        return TensorCollection.copy(super().contiguous())

    def clone(self, recurse: bool = True) -> Self:
        """A copy, also of the Python objects."""
        out = super().clone(recurse)
        for path, entry in walk(out) if recurse else ():
            if isinstance(entry, WRAPPERS):
                find(out, path[:-1])._entries[path[-1]] = copy.deepcopy(entry)
        return out

    def save(self, prefix: FilePath, **options: Any) -> None:
        """Write one file."""
        super().save(_target(prefix, options), **options)

    def memmap(self, prefix: FilePath, **options: Any) -> Self:
        """A copy that lives in a file."""
        return super().memmap(_target(prefix, options), **options)

    def memmap_(self, prefix: FilePath, **options: Any) -> Self:
        """Move the entries into a file."""
        return super().memmap_(_target(prefix, options), **options)

    def memmap_like(self, prefix: FilePath, **options: Any) -> Self:
        """Zeros like these entries, in a file."""
        return super().memmap_like(_target(prefix, options), **options)

    @classmethod
    def load_memmap(
        cls,
        prefix: FilePath,
        device: Device | None = None,
        non_blocking: bool = False,
        *,
        num_threads: int = 0,
        mode: str | None = None,
        allow_pickle: bool = False,
    ) -> Any:
        """Open a saved container. Writes reach its file, if that is writable, unless `mode="c"`."""
        inside = os.path.join(prefix, _IN_A_FOLDER)
        prefix = inside if os.path.isfile(inside) else prefix
        if mode is None:
            stays = device is None or torch.device(device).type == "cpu"
            mode = "r+" if stays and os.access(prefix, os.W_OK) else "c"
        into = None if "_stands_for" in vars(cls._root) else cls
        return adopted(load(prefix, into=into, device=device, mode=mode, allow_pickle=allow_pickle))

    load = load_memmap  # type: ignore[assignment]

    @classmethod
    def from_module(
        cls,
        module: Module,
        as_module: bool = False,
        lock: bool = False,
        use_state_dict: bool = False,
        filter_empty: bool = True,
    ) -> Any:
        """A module's parameters and buffers."""
        refuse(use_state_dict=use_state_dict, filter_empty=not filter_empty)
        return adopted(super().from_module(module, as_module=as_module, lock=lock))

    @classmethod
    def from_modules(
        cls,
        *modules: Module,
        as_module: bool = False,
        lock: bool = True,
        use_state_dict: bool = False,
        lazy_stack: bool = False,
        expand_identical: bool = False,
    ) -> Any:
        """The parameters and buffers of several modules, stacked."""
        refuse(
            use_state_dict=use_state_dict, lazy_stack=lazy_stack, expand_identical=expand_identical
        )
        return adopted(super().from_modules(*modules, as_module=as_module, lock=lock))

    def to_module(
        self,
        module: Module,
        *,
        inplace: bool | None = None,
        return_swap: bool = True,
        non_blocking: bool = False,
    ) -> Any:
        """Put these tensors into a module, and return those that it had."""
        before = super().to_module(module, inplace=bool(inplace))
        return adopted(before) if return_swap else None


class TensorDict(Habits, _tensordict.TensorDict, metaclass=StandIn):
    """tdinterop's TensorDict, read as tensordict's is."""

    __module__ = "tdinterop.compat"
    __slots__ = ()
    _stands_for: ClassVar[Any] = _tensordict.TensorDict

    def __init__(self, /, source: Any = None, *args: Any, **entries: Any) -> None:
        if isinstance(source, Node):
            source = _rebuilt(source, keep_classes=True)
        super().__init__(source, *args, **entries)

    @classmethod
    def _prepare_value(cls, key: str, value: Any, batch: Size) -> Any:
        return read_rows(value, batch)

    @classmethod
    def _new_unsafe(
        cls,
        source: Mapping[Any, Any] | None = None,
        batch_size: SizeLike | None = None,
        device: Device | None = None,
        names: Sequence[str | None] | None = None,
        non_blocking: bool | None = None,
        lock: bool = False,
        nested: bool = True,
    ) -> Self:
        """The constructor, checks and all."""
        return cls._root(source, batch_size or (), device, names, lock=lock)  # type: ignore[no-any-return]


# What nested mappings become. It is a rank's class, since pickles and files leave out the name
# of a class that is its own `_plain`, and this one must come back.
Habits._plain = TensorDict._class_for(1)


def adopted(made: Any) -> Any:
    """Turn the plain TensorDicts in a container that nobody else holds into ours."""
    nodes = [made, *(entry for _, entry in walk(made))] if isinstance(made, Node) else []
    for node in nodes:
        if isinstance(node, Node) and node._root is _tensordict.TensorDict:
            node.__class__ = TensorDict._class_for(len(node._batch_size))
    return made


def _rebuilt(node: Node, *, keep_classes: bool) -> TensorDict:
    """Our TensorDict around the same leaves. Nested TensorClasses may keep their class."""
    out: Any = node._like({}, TensorDict)
    relate(node, (out,))
    for key, entry in node._entries.items():
        if isinstance(entry, Node) and not (keep_classes and entry._fields_by_name is not None):
            entry = _rebuilt(entry, keep_classes=keep_classes)
        attach(out, key, entry)
    return out  # type: ignore[no-any-return]


def _bare(node: Node) -> dict[str, Any]:
    def bare(entry: Any) -> Any:
        if isinstance(entry, Node):
            return _bare(entry)
        return jagged(plainest(entry)) if kind(entry)._numeric else item(entry)

    return {key: bare(entry) for key, entry in node._entries.items()}


def _none_fields(top: Node) -> Iterable[tuple[str, ...]]:
    for path, node in [((), top), *walk(top)]:
        if isinstance(node, Node):
            fields = node._fields_by_name or ()
            yield from ((*path, name) for name in fields if name not in node._entries)
