"""The base of both container forms."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self, TypeGuard, TypeVar, overload

import torch
from torch import Size

import tdinterop
from tdinterop import _pytree
from tdinterop._disguises.protocol import FrameworkMethods
from tdinterop._entries.nulls import fit_rows, moved
from tdinterop._errors import ArgumentError, EntryTypeError, require_path
from tdinterop._files.saving import FilePath
from tdinterop._files.stores import Options, load_from
from tdinterop._keys import Key
from tdinterop._methods.applying import ApplyMethods
from tdinterop._methods.autograd import AutogradMethods
from tdinterop._methods.compat import CompatMethods
from tdinterop._methods.converting import ConvertingMethods
from tdinterop._methods.display import DisplayMethods
from tdinterop._methods.indexing import IndexMethods
from tdinterop._methods.mapping import MappingMethods
from tdinterop._methods.maths import MathsMethods
from tdinterop._methods.modules import ModuleMethods
from tdinterop._methods.operators import OperatorMethods
from tdinterop._methods.placement import Device, to_device
from tdinterop._methods.reductions import ReductionMethods
from tdinterop._methods.shapes import ShapeMethods
from tdinterop._methods.sizes import SizeMethods
from tdinterop._methods.specs import SpecMethods
from tdinterop._methods.state_dicts import StateDictMethods
from tdinterop._methods.storing import StoringMethods
from tdinterop._methods.torch_functions import TorchFunctions
from tdinterop._packing.processes import reduce_for_process
from tdinterop._plans.dims import SizeLike, to_size
from tdinterop._tree.insert import fill
from tdinterop._tree.sizing import pad_names
from tdinterop._tree.write import mark_shared


class TensorCollection(
    OperatorMethods,
    SizeMethods,
    MappingMethods,
    CompatMethods,
    IndexMethods,
    ShapeMethods,
    ApplyMethods,
    MathsMethods,
    ReductionMethods,
    AutogradMethods,
    StateDictMethods,
    DisplayMethods,
    TorchFunctions,
    StoringMethods,
    SpecMethods,
    ModuleMethods,
    ConvertingMethods,
    FrameworkMethods,
):
    """Entries that share their leading dims: a TensorDict or a TensorClass.

    It has the methods of both. Use it in annotations and `isinstance`, or to call a method that a
    field hides.

    Examples:
        >>> class Normal(TensorClass):
        ...     mean: torch.Tensor
        >>> TensorCollection.mean(Normal(mean=[1.0, 3.0], batch_size=[2])).mean
        tensor(2.)
    """

    __slots__ = ()

    @classmethod
    def _register(cls) -> None:
        _pytree.register(cls)
        ForkingPickler.register(cls, reduce_for_process)
        if cls is cls._root:
            torch.serialization.add_safe_globals([cls])

    def to_tensordict(self) -> tdinterop.TensorDict:
        """A TensorDict around the same entries. Nested TensorClasses keep their class.

        Examples:
            >>> class Pet(TensorClass):
            ...     age: torch.Tensor
            >>> td = Pet(age=[3, 9], batch_size=[2]).to_tensordict()
            >>> list(td.set("name", ["Rex", "Tom"]).keys())
            ['age', 'name']
        """
        plain: Any = self._plain
        return plain(self)  # type: ignore[no-any-return]

    @classmethod
    def load_memmap(cls, path: FilePath, *, mode: str = "c", allow_pickle: bool = False) -> Self:
        """Another name for `load`. See `load` for an example, and for its errors.

        Args:
            path: A file that `save` or `memmap` wrote.
            mode: "c" keeps writes in this process, "r+" writes them to the file, "r" refuses them.
            allow_pickle: Whether the file may run any code.
        """
        return load(path, into=cls, mode=mode, allow_pickle=allow_pickle)

    @classmethod
    def load(cls, path: FilePath, *, mode: str = "c", allow_pickle: bool = False) -> Self:
        """Open a saved container as this class. `tdinterop.load` has more options.

        Args:
            path: A file that `save` or `memmap` wrote.
            mode: "c" keeps writes in this process, "r+" writes them to the file, "r" refuses them.
            allow_pickle: Whether the file may run any code.

        Raises:
            ValueError: If the file is damaged, or from a later release.
            TypeError: If it lacks a field of this class that has no default.

        Examples:
            >>> _ = TensorDict(name=["Rex", "Tom"], batch_size=[2]).save("pets.safetensors")
            >>> TensorDict.load("pets.safetensors")[1]["name"]
            'Tom'
        """
        return load(path, into=cls, mode=mode, allow_pickle=allow_pickle)

    @classmethod
    def from_dict(
        cls,
        source: Mapping[Any, Any],
        *,
        batch_size: SizeLike | None = None,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        device: Device | None = None,
        names: Sequence[str | None] | None = None,
    ) -> Self:
        """Make a container from nested mappings, with a batch size that is given or found.

        Args:
            source: The entries. Nested mappings become nested containers.
            batch_size: The dims that every entry starts with.
            auto_batch_size: Instead, take all the leading dims that the entries share.
            batch_dims: Take at most this many of them.
            device: If given, every tensor is kept on it.
            names: A name or None for each batch dim.

        Raises:
            ValueError: If a batch size is both given and to be found.
            RuntimeError: If an entry does not start with the given one.

        Examples:
            >>> TensorDict.from_dict({"x": torch.ones(2, 3), "id": ["a", "b"]}, batch_dims=1).shape
            torch.Size([2])
        """
        if not auto_batch_size and batch_dims is None:
            return cls._root(source, batch_size=batch_size, device=device, names=names)  # type: ignore[no-any-return]
        if batch_size is not None:
            raise ArgumentError("give a batch_size, or have it found, but not both.")
        out: Self = SizeMethods.auto_batch_size_(cls._root(source, device=device), batch_dims)
        out.names = names
        return out


def settings(
    source: object,
    batch_size: SizeLike | None,
    names: Sequence[str | None] | None,
    device: Device | None,
) -> tuple[Size | None, Sequence[str | None] | None, torch.device | None]:
    """A constructor's batch size, names and device. A container gives those that were left out."""
    batch = None if batch_size is None else to_size(batch_size)
    if not isinstance(source, TensorCollection):
        return batch, names, None if device is None else to_device(device)
    batch = source._batch_size if batch is None else batch
    names = pad_names(source._names, len(batch)) if names is None else names
    return batch, names, source._device if device is None else to_device(device)


def is_tensor_collection(value: object) -> TypeGuard[TensorCollection]:
    """Whether `value` is a TensorDict or a TensorClass, or one of their classes.

    Args:
        value: Anything.

    Examples:
        >>> is_tensor_collection(TensorDict()), is_tensor_collection({})
        (True, False)
    """
    return issubclass(value if isinstance(value, type) else type(value), TensorCollection)


_C = TypeVar("_C", bound=TensorCollection)


@overload
def load(
    path: FilePath,
    *,
    into: type[_C],
    keys: Iterable[Key] | None = None,
    device: Device | None = None,
    mode: str = "c",
    allow_pickle: bool = False,
    storage_options: Options = None,
) -> _C: ...
@overload
def load(
    path: FilePath,
    *,
    into: None = None,
    keys: Iterable[Key] | None = None,
    device: Device | None = None,
    mode: str = "c",
    allow_pickle: bool = False,
    storage_options: Options = None,
) -> TensorCollection: ...
def load(
    path: FilePath,
    *,
    into: Any = None,
    keys: Iterable[Key] | None = None,
    device: Device | None = None,
    mode: str = "c",
    allow_pickle: bool = False,
    storage_options: Options = None,
) -> Any:
    """Open a saved container, or any safetensors file. It is mapped: rows are read when used.

    Args:
        path: The file, or an fsspec URL, from which it is downloaded whole.
        into: The class of the result. By default it is the saved class if this program has
            imported it, else TensorDict. A class from `__main__` is never found.
        keys: Only these entries.
        device: Move the tensors there.
        mode: "c" keeps writes in this process, "r+" writes them to the file, and "r" refuses them.
        allow_pickle: Whether the file may run any code.
        storage_options: For fsspec's file system, such as credentials.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If it is damaged, from a later release, or needs `allow_pickle`.
        KeyError: If it lacks one of `keys`.

    Examples:
        >>> pets = TensorDict(age=[3, 9], name=["Rex", "Tom"], batch_size=[2])
        >>> _ = pets.save("pets.safetensors")
        >>> load("pets.safetensors", keys=["name"]).decode()
        [{'name': 'Rex'}, {'name': 'Tom'}]
    """
    if into is not None and not (isinstance(into, type) and issubclass(into, TensorCollection)):
        raise EntryTypeError(f"expected a container class as into, got {into!r:.60}.")
    target = to_device(device)
    if mode == "r+" and target is not None and target.type != "cpu":
        raise ArgumentError(f"a container on {target} cannot write to the file. Use mode='c'.")
    paths = (
        None
        if keys is None
        else [require_path(k) for k in ([keys] if isinstance(keys, str) else keys)]
    )
    node: Any = load_from(path, storage_options, mode, paths, allow_pickle)
    if into is not None and node._root is not into._root:
        source, node = node, node._like({}, into)
        # With keys, the fields that were left out stay absent.
        fill(node, into._root(source) if keys is None else source)
        if mode != "c":
            mark_shared(node)
    node = node if target is None else node.to(target)
    node._locked = mode == "r"
    return node


def inherit_spec(node: TensorCollection, source: object) -> None:
    """A container that is made from another has its spec and its null rows too."""
    if isinstance(source, TensorCollection):
        valid = fit_rows(source._valid, node._batch_size)
        node._spec = source._spec
        node._valid = valid if node._device is None else moved(valid, node._device)
