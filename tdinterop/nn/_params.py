"""A container as a module's parameters and buffers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import Size, Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_buffer_registration_hook

from tdinterop._collection import TensorCollection
from tdinterop._errors import BatchError, EntryTypeError, Error, LockedError, listing
from tdinterop._keys import Key, to_path
from tdinterop._methods.modules import ModuleMethods
from tdinterop._packing.consolidating import fills_storage
from tdinterop._tensordict import TensorDict
from tdinterop._torch_private import (
    EXTRA_STATE,
    CastSkipping,
    SequenceKey,
    owner,
    register_pytree_node,
)
from tdinterop._tree.family import relate
from tdinterop._tree.insert import put
from tdinterop._tree.node import Node
from tdinterop._tree.sharing import warning_of_stale
from tdinterop._tree.write import mark_shared
from tdinterop.nn._contents import Contents, take_apart
from tdinterop.nn._restoring import check_fit, read_contents


class TensorDictParams(CastSkipping):
    """A container that lives in a model, and travels with its weights.

    Its tensors are parameters and buffers, and its specs, labels and strings are in the state
    dict too. Index it as a container, or call it for the container around the live tensors.
    Integers, masks, coordinates and ragged rows are always buffers.

    Args:
        source: A container or a mapping. Its parameters are kept. Any other tensor is shared, as
            `nn.Parameter` shares it, unless it is a part of a larger one.
        no_convert: Keep floats that are no parameters as buffers. By default they are trained.
        lock: Refuse to add, replace or delete entries.

    Raises:
        TypeError: If it holds an object that only pickle could store.

    Examples:
        >>> model = torch.nn.Linear(2, 1)
        >>> model.stats = TensorDictParams(TensorDict(mean=torch.ones(2)), no_convert=True)
        >>> model.half().stats["mean"]
        tensor([1., 1.], dtype=torch.float16)
    """

    def __init__(
        self,
        source: TensorCollection | Mapping[Any, Any] | None = None,
        *,
        no_convert: bool = False,
        lock: bool = False,
    ) -> None:
        super().__init__()
        self._no_convert, self._is_locked, self._contents = no_convert, lock, Contents()
        self._anchor = TensorDict()  # Its relatives are the containers that were handed out.
        module: Any = self
        module.register_load_state_dict_pre_hook(before_load)
        self._hold(source if isinstance(source, Node) else TensorDict(source))

    def forward(self) -> Any:
        """The container around the live tensors. It is locked, and writes in place reach them.

        Examples:
            >>> params = TensorDictParams(TensorDict(w=torch.ones(2)))
            >>> (params() * 3)["w"].sum().backward()
            >>> params["w"].grad.tolist()
            [3.0, 3.0]
        """
        return self._handed_out(self._contents.build(self._tensor))

    @property
    def data(self) -> Any:
        """The same container outside autograd, for writes in place such as `lerp_`."""
        return self._handed_out(self._contents.build(lambda name: self._tensor(name).data))

    @property
    def batch_size(self) -> Size:
        """The container's."""
        return Size(self._contents.manifest["batch_size"])

    def __getitem__(self, index: Any) -> Any:
        """An entry, or some rows."""
        path = to_path(index)
        if path is None:
            return self.forward()[index]
        name = self._contents.plain_name(path)
        if name is not None:
            return self._tensor(name)
        found = _sealed(self._contents.build(self._tensor, path[0]))[index]
        return self._handed_out(found) if isinstance(found, Node) else found

    def __setitem__(self, index: Any, value: Any) -> None:
        """Add or replace an entry, or write rows in place. An optimizer knows no new parameter."""
        path = to_path(index)
        if path is None:
            with torch.no_grad():
                self.data[index] = value
            return
        name = self._contents.plain_name(path)
        if name is not None and value is self._tensor(name):  # As after `+=`.
            return
        node = self._unlocked()
        put(node, path, value)
        self._hold(node)

    def __delitem__(self, key: Key) -> None:
        node = self._unlocked()
        del node[key]
        self._hold(node)

    def __iter__(self) -> Iterator[Any]:
        yield from self.forward()

    def __contains__(self, key: Key) -> bool:
        return key in self.forward()

    def keys(self, include_nested: bool = False, leaves_only: bool = False) -> Iterable[Any]:
        """The container's keys, in order.

        Args:
            include_nested: Whether to go into nested containers too, whose keys come as tuples.
            leaves_only: Whether to leave out the nested containers themselves.

        Examples:
            >>> params = TensorDictParams({"head": {"w": torch.ones(2)}})
            >>> list(params.keys()), list(params.keys(include_nested=True, leaves_only=True))
            (['head'], [('head', 'w')])
        """
        return TensorCollection.keys(self.forward(), include_nested, leaves_only)

    def values(self, include_nested: bool = False, leaves_only: bool = False) -> Iterable[Any]:
        """The live entries, in the order of `keys`. See `items` for an example.

        Args:
            include_nested: Whether to go into nested containers too.
            leaves_only: Whether to leave out the nested containers themselves.
        """
        return [value for _, value in self.items(include_nested, leaves_only)]

    def items(self, include_nested: bool = False, leaves_only: bool = False) -> Iterable[Any]:
        """Pairs of a key and its live entry, in the order of `keys`.

        Args:
            include_nested: Whether to go into nested containers too, whose keys come as tuples.
            leaves_only: Whether to leave out the nested containers themselves.

        Examples:
            >>> params = TensorDictParams({"w": torch.ones(2), "steps": torch.tensor(0)})
            >>> [(key, value.requires_grad) for key, value in params.items()]
            [('w', True), ('steps', False)]
        """
        node = self.forward()
        pairs = TensorCollection.items(node, include_nested, leaves_only)
        return [(key, self._handed_out(v) if isinstance(v, Node) else v) for key, v in pairs]

    def to_module(self, module: Module, *, inplace: bool = False) -> Any:
        """Give a module these tensors, and return those that it had. `with` puts them back.

        It is the container's `to_module`.

        Args:
            module: Its parameters and buffers are named by the keys.
            inplace: Whether to copy the values into the module's own tensors instead.

        Raises:
            KeyError: If the module has no tensor for a key.
            TypeError: If `module` is no module.

        Examples:
            >>> layer = torch.nn.Linear(2, 1, bias=False)
            >>> with TensorDictParams({"weight": torch.ones(1, 2)}).to_module(layer):
            ...     layer(torch.tensor([3.0, 4.0])).item()
            7.0
        """
        return TensorCollection.to_module(self.forward(), module, inplace=inplace)

    def get_extra_state(self) -> Tensor:
        """All but the tensors, as bytes: some savers take tensors only. torch calls this.

        See `set_extra_state` for an example.
        """
        return torch.frombuffer(bytearray(self._contents.to_bytes()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        """Take saved specs and strings, if they fit the tensors. torch calls this.

        Args:
            state: What `get_extra_state` gave.

        Raises:
            RuntimeError: If it cannot be read, or does not fit the keys and tensors that are here.

        Examples:
            >>> saved, params = (TensorDictParams(TensorDict(unit=unit)) for unit in ("km", "m"))
            >>> params.set_extra_state(saved.get_extra_state())
            >>> params["unit"]
            'km'
        """
        saved = read_contents(state, self._contents)
        if saved is not self._contents:  # Transformers comes here with no `before_load`.
            self._restore(saved, {n: t for n, t in self._tensors().items() if t.numel()})

    def extra_repr(self) -> str:
        """The batch size and the keys, for the module's `repr`. torch calls this.

        Examples:
            >>> TensorDictParams(TensorDict(w=torch.ones(2), batch_size=[2]))
            TensorDictParams(batch_size=[2], keys=['w'])
        """
        keys = listing(self._contents.manifest["entries"])
        return f"batch_size={list(self.batch_size)}, keys={keys}"

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name[:1] != "_" and name not in self._contents.names and hasattr(TensorDict, name):
                raise AttributeError(
                    f"a TensorDictParams is a module, and has no {name!r}. Call it for the "
                    f"container, as in params().{name}, or write in place through params.data."
                )
            return super().__getattr__(name)

    def _tensor(self, name: str) -> Tensor:
        # Not from torch's tables, since FSDP and DataParallel put attributes in their place.
        return getattr(self, name)  # type: ignore[no-any-return]

    def _tensors(self) -> dict[str, Tensor]:
        return {name: self._tensor(name) for name in self._contents.names}

    def _skips_casts(self) -> list[Tensor]:
        return [self._tensor(name) for name in self._contents.exact]

    def _handed_out(self, node: Node) -> Any:
        relate(self._anchor, (node,))
        return _sealed(node)

    def _replacing(self) -> AbstractContextManager[None]:
        return warning_of_stale(self._anchor, lambda: self._tensors().values())

    def _unlocked(self) -> Any:
        if self._is_locked:
            raise LockedError("it was built with lock=True. Write in place, through its data.")
        return self._contents.build(self._tensor)

    def _hold(self, node: Node) -> None:
        """Make a container's tensors the only ones. Those that are here stay as they are."""
        old = self._tensors()
        contents, tensors = take_apart(node, {*dir(self), EXTRA_STATE} - old.keys())
        held = {owner(tensor): tensor for tensor in old.values()}
        with torch.inference_mode(False):
            for name, tensor in tensors.items():
                is_trainable = contents.is_trainable(name)
                stays = is_trainable if _is_parameter(tensor) else tensor is old.get(name)
                if not stays:
                    tensors[name] = _own(tensor, is_trainable and not self._no_convert, held)
        self._install(contents, tensors)

    def _install(self, contents: Contents, tensors: dict[str, Tensor]) -> None:
        kept = {name for name, old in self._tensors().items() if tensors.get(name) is old}
        with self._replacing():
            for name in set(self._contents.names) - kept:
                delattr(self, name)
            self._contents = contents
            for name, tensor in tensors.items():
                if name in kept:
                    continue
                if isinstance(tensor, Parameter):
                    self.register_parameter(name, tensor)
                else:
                    self.register_buffer(name, tensor, persistent=name not in contents.empty)

    def _restore(self, saved: Contents, given: dict[str, Tensor]) -> None:
        """Take the saved contents, and make room for the tensors that torch then copies in."""
        live = self._tensors()
        given = given | {n: torch.empty(size, dtype=t) for n, (t, size) in saved.empty.items()}
        # Savers keep one name of a tied tensor.
        ties = {id(live[name]): tensor for name, tensor in given.items() if name in live}
        given = {n: ties[id(live[n])] for n in saved.names if id(live.get(n)) in ties} | given
        absent = [name for name in saved.names if name not in given]
        if absent:
            is_torn = any((v in given) != (layout in given) for v, layout in saved.ragged.items())
            if saved is not self._contents or is_torn:
                raise BatchError(
                    f"the checkpoint lacks {listing(absent)}, and what is here would not go with "
                    "its labels, strings or rows. Load all its tensors together."
                )
            return  # torch lists what is missing.
        check_fit(self._contents, live, saved, given)
        home = next((tensor.device for tensor in live.values()), None)
        tensors = {}
        with torch.inference_mode(False):
            for name in saved.names:
                is_trained = saved.is_trainable(name) and not (self._no_convert or live)
                room = _room(live.get(name), given[name], name in saved.exact, home)
                tensors[name] = Parameter(room) if is_trained else room
        self._install(saved, tensors)


def before_load(
    module: TensorDictParams, state: dict[str, Any], prefix: str, metadata: Any, *_: Any
) -> None:
    """Check a checkpoint before torch copies any of it. Pickled modules name this hook."""
    if prefix + EXTRA_STATE not in state:
        return
    try:
        saved = read_contents(state[prefix + EXTRA_STATE], module._contents)
        found = {name: state.get(prefix + name) for name in saved.names}
        given = {name: tensor for name, tensor in found.items() if isinstance(tensor, Tensor)}
        module._restore(saved, given)
    except Error as error:
        problem = str(error).removeprefix("before_load: ")
        raise RuntimeError(f"cannot load {prefix[:-1] or 'TensorDictParams'}: {problem}") from error
    if metadata.get("assign_to_params_buffers"):  # Empty tensors go where the others will be.
        for name in saved.empty:
            old = module._tensor(name)
            home = next(iter(given.values()), state[prefix + EXTRA_STATE] if old.is_meta else old)
            setattr(module, name, torch.empty_like(old, device=home.device))
    state[prefix + EXTRA_STATE] = module.get_extra_state()  # So that it is not read again.


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, Parameter)


def _own(tensor: Tensor, is_trained: bool, held: dict[int, Tensor]) -> Tensor:
    """A tensor that can be saved and loaded by itself. `held` has the others, by their memory."""
    tensor = tensor.detach()
    if type(tensor) is Tensor and tensor.layout is torch.strided:
        is_whole = tensor.is_contiguous() and fills_storage(tensor) and not tensor.is_inference()
        twin = held.get(owner(tensor))
        if is_whole and twin is not None and tensor.is_floating_point() and tensor.numel():
            form = (tensor.dtype, tensor.shape, is_trained)
            if form == (twin.dtype, twin.shape, _is_parameter(twin)):
                return twin  # A tied weight.
        if not is_whole or twin is not None:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
    held[owner(tensor)] = kept = Parameter(tensor) if is_trained else tensor
    return kept


def _room(old: Tensor | None, new: Tensor, is_exact: bool, home: torch.device | None) -> Tensor:
    """What a saved tensor is copied into. Floats keep the precision that the module was given."""
    if old is None:
        return torch.empty_like(new, device=home)
    is_cast = old.is_floating_point() and new.is_floating_point() and not is_exact
    dtype = old.dtype if is_cast else new.dtype
    if _is_parameter(old) or (old.shape, old.dtype) == (new.shape, dtype):
        return old
    return torch.empty(new.shape, dtype=dtype, device=old.device)


def _sealed(node: Node) -> Any:
    """A write that would not reach the module is refused."""
    mark_shared(node)
    node._locked = True
    return node


def _refuse_container(module: Module, name: str, buffer: object) -> None:
    """torch takes anything with `__torch_function__` as a buffer, and fails much later."""
    if isinstance(buffer, Node):
        raise EntryTypeError(
            f"a container cannot be the buffer {name!r}. Assign the attribute "
            "tdinterop.nn.TensorDictParams(td, no_convert=True), which has buffers."
        )


register_module_buffer_registration_hook(_refuse_container)
ModuleMethods._to_params = staticmethod(
    lambda node: TensorDictParams(node, no_convert=True, lock=node._locked)
)
# So that `torch.vmap` and `torch.func` take it. What they rebuild is the container.
register_pytree_node(
    TensorDictParams,
    lambda params: ([params.forward()], None),
    lambda children, _: next(iter(children)),
    flatten_with_keys_fn=lambda params: ([(SequenceKey(0), params.forward())], None),
)
