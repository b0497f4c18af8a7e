"""Modules that read their inputs from a container and write their outputs to it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias, overload

from torch.nn import Module, ModuleDict, ModuleList

from tdinterop._collection import TensorCollection
from tdinterop._disguises.tensordict import is_foreign, is_foreign_container
from tdinterop._errors import (
    ArgumentError,
    BatchError,
    EntryKeyError,
    EntryTypeError,
    listing,
    require_path,
)
from tdinterop._keys import Key, Path, to_key
from tdinterop._tensordict import TensorDict
from tdinterop._tree.insert import Journal, put
from tdinterop._tree.node import ABSENT, Node, find, item, walk

_IGNORED = "_"
_Keys: TypeAlias = Key | Sequence[Key]
_Inplace: TypeAlias = bool | Literal["empty"]


class TensorDictModuleBase(Module):
    """A module whose `forward` takes a container and returns one. Set its two lists of keys.

    Examples:
        >>> class Double(TensorDictModuleBase):
        ...     in_keys, out_keys = ["x"], ["y"]
        ...     def forward(self, batch):
        ...         return batch.set("y", batch["x"] * 2)
        >>> TensorDictSequential(Double())(TensorDict(x=3))["y"]
        tensor(6)
    """

    in_keys: list[Any]
    out_keys: list[Any]


class _Keyed(TensorDictModuleBase):
    """What a call means, for both a single module and a sequence."""

    inplace: _Inplace

    def forward(
        self, *args: Any, tensordict_out: TensorCollection | None = None, **inputs: Any
    ) -> Any:
        """Run on a container, and return the one that got the outputs.

        Given tensors instead, it returns the outputs themselves.

        Args:
            *args: One container, or tensors in the order of `in_keys`.
            tensordict_out: A container that takes the outputs in place of the input.
            **inputs: Tensors by their keys, in which `_` joins the parts of a nested key. Beside a
                container they are keywords for a single module's call.

        Raises:
            KeyError: If the container lacks an input.
            TypeError: If it gets neither one container nor all the inputs.
            RuntimeError: If a module returns another number of results than it has out keys.

        Examples:
            >>> add = TensorDictModule(torch.add, in_keys=["a", "b"], out_keys=["sum"])
            >>> add(TensorDict(a=1, b=2))["sum"], add(torch.tensor(1), b=torch.tensor(5))
            (tensor(3), tensor(6))
        """
        if not args and isinstance(inputs.get("tensordict"), Node):
            args = (inputs.pop("tensordict"),)
        if not args or not isinstance(args[0], Node):
            result = self._run(self._gather(args, inputs), None, {})
            outputs = [result[key] for key in self.out_keys if key != _IGNORED]
            return outputs[0] if len(outputs) == 1 else tuple(outputs)
        if len(args) > 1:
            raise EntryTypeError("expected one container. Give a second as tensordict_out=.")
        batch = args[0]
        if tensordict_out is None and self.inplace is not True:
            # With the class of the input, fields that are not outputs would be missing.
            tensordict_out = TensorDict._make({}, batch._batch_size, batch._names, batch._device)
        return self._run(batch, tensordict_out, inputs)

    def _run(self, batch: Any, out: Any, options: dict[str, Any]) -> Any:
        raise EntryTypeError("use TensorDictModule or TensorDictSequential.")

    def _gather(self, args: Sequence[Any], inputs: dict[str, Any]) -> TensorDict:
        if args and is_foreign_container(type(args[0])):
            raise EntryTypeError("got a container of tensordict's. Wrap it in our TensorDict().")
        keys = {"_".join(require_path(key)): key for key in self.in_keys}
        named = list(keys)[len(args) :]
        if len(args) > len(keys) or inputs.keys() != set(named):
            raise EntryTypeError(
                f"expected a container, or the inputs {list(keys)}; got {len(args)} by position "
                f"and {list(inputs)} by name. Wrap a dict in TensorDict()."
            )
        values = [*args, *(inputs[name] for name in named)]
        return TensorDict(dict(zip(keys.values(), values, strict=True)))


class TensorDictModule(_Keyed):
    """Calls a module or function on some entries, and stores what it returns.

    Args:
        module: What is called. It returns one value for each out key, or a mapping of them.
        in_keys: The entries to pass by position, or a mapping from argument names to keys.
        out_keys: Where the results go. One under `"_"` is dropped.
        inplace: Whether they go into the input. If not, a new TensorDict holds them alone.
        method: The name of a method of `module` to call instead.
        method_kwargs: More keyword arguments for each call.

    Raises:
        TypeError: If there is nothing to call, or a key is neither a string nor a tuple of them.

    Examples:
        >>> head = TensorDictModule(torch.nn.Linear(3, 2), in_keys=["x"], out_keys=["logits"])
        >>> batch = head(TensorDict(x=torch.ones(4, 3), batch_size=[4]))
        >>> list(batch.keys()), batch["logits"].shape
        (['x', 'logits'], torch.Size([4, 2]))
    """

    def __init__(
        self,
        module: Callable[..., Any],
        in_keys: _Keys | Mapping[str, Key],
        out_keys: _Keys,
        *,
        inplace: _Inplace = True,
        method: str | None = None,
        method_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if not callable(module if method is None else getattr(module, method, None)):
            raise EntryTypeError(f"expected something to call, got {module!r:.60}.")
        self._keywords = list(in_keys) if isinstance(in_keys, Mapping) else None
        if not all(isinstance(name, str) for name in self._keywords or ()):
            raise EntryTypeError(f"expected in_keys as {{argument: key}}, got {in_keys}.")
        self.module = module
        self.in_keys = _to_keys(list(in_keys.values()) if isinstance(in_keys, Mapping) else in_keys)
        self.out_keys = _to_keys(out_keys)
        self.inplace = inplace
        self.method, self.method_kwargs = method, dict(method_kwargs or {})

    def extra_repr(self) -> str:
        """The keys, for the module's `repr`. torch calls this.

        Examples:
            >>> TensorDictModule(torch.neg, "x", "y")
            TensorDictModule(in_keys=['x'], out_keys=['y'])
        """
        return f"in_keys={self.in_keys}, out_keys={self.out_keys}"

    def _run(self, batch: Any, out: Any, options: dict[str, Any]) -> Any:
        values = [self._read(batch, require_path(key)) for key in self.in_keys]
        options = {**self.method_kwargs, **options}
        if self._keywords is not None:
            values, options = [], {**dict(zip(self._keywords, values, strict=True)), **options}
        call = self.module if self.method is None else getattr(self.module, self.method)
        results = self._by_key(call(*values, **options))
        out = batch if out is None else out
        _put_all(out, [pair for pair in results if pair[0] != _IGNORED and pair[1] is not None])
        return out

    def _name(self) -> str:
        name = getattr(self.module, "__name__", type(self.module).__name__)
        return f"TensorDictModule({name}, {self.extra_repr()})"

    def _read(self, batch: Node, path: Path) -> Any:
        entry = find(batch, path, required=False)
        if entry is ABSENT:
            there = listing(to_key(path) for path, _ in walk(batch))
            raise EntryKeyError(f"is an input of {self._name()}. The keys there: {there}.", path)
        return item(entry)

    def _by_key(self, result: Any) -> list[tuple[Key, Any]]:
        keys = [key for key in self.out_keys if key != _IGNORED]
        if isinstance(result, Mapping):
            found = [(key, _look_up(result, key)) for key in keys]
            if all(value is not ABSENT for _, value in found):
                return found
        results = result if isinstance(result, tuple) else (result,)
        if isinstance(result, list) and len(self.out_keys) > 1:
            results = tuple(result)
        if len(results) != len(self.out_keys) and not (result is None and not keys):
            came = f"the keys {listing(result.keys())}" if isinstance(result, Mapping) else None
            raise BatchError(
                f"expected {len(self.out_keys)} results from {self._name()}, got "
                f'{came or len(results)}. Give each an out key; "_" drops one.'
            )
        return list(zip(self.out_keys, results, strict=False))


class TensorDictSequential(_Keyed):
    """Runs modules in turn on one container.

    `in_keys` are the keys that are read before any module writes them, and `out_keys` are all
    that are written.

    Args:
        *modules: Modules with `in_keys` and `out_keys`, or functions of a container; or one
            mapping from names to such.
        selected_out_keys: Store only these outputs. The others live only during the call.
        inplace: Whether the outputs go into the input. If not, a new TensorDict holds them alone.
            By default they do, until a module that was built with `inplace=False`.

    Raises:
        TypeError: If a module cannot be called, or is one of tensordict's.
        KeyError: If no module writes one of `selected_out_keys`.

    Examples:
        >>> steps = TensorDictModule(torch.neg, "x", "h"), TensorDictModule(torch.square, "h", "y")
        >>> net = TensorDictSequential(*steps)
        >>> net.in_keys, net.out_keys, net(TensorDict(x=3))["y"]
        (['x'], ['h', 'y'], tensor(9))
    """

    _overrules = False  # Whether the outputs go into the input whatever the modules say.

    def __init__(
        self, *modules: Any, selected_out_keys: _Keys | None = None, inplace: _Inplace | None = None
    ) -> None:
        super().__init__()
        self.module: Any
        if len(modules) == 1 and isinstance(modules[0], (Mapping, ModuleDict)):
            self.module = ModuleDict({name: _to_step(step) for name, step in modules[0].items()})
        else:
            listed = len(modules) == 1 and isinstance(modules[0], (list, tuple, ModuleList))
            self.module = ModuleList(map(_to_step, modules[0] if listed else modules))
        self.inplace, self._overrules = True if inplace is None else inplace, inplace is True
        self.in_keys, self.out_keys = [], []
        for step in self:
            reads, writes = _keys_of(step)
            self.in_keys += [k for k in reads if not _covers(self.out_keys + self.in_keys, k, True)]
            self.out_keys = [key for key in self.out_keys if key not in writes] + writes
        self._selected = selected_out_keys is not None
        if selected_out_keys is not None:
            self.out_keys = self._known(selected_out_keys, self.out_keys)

    def __len__(self) -> int:
        return len(self.module)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.module.values() if isinstance(self.module, ModuleDict) else self.module)

    @overload
    def __getitem__(self, index: int | str) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> TensorDictSequential: ...
    def __getitem__(self, index: int | str | slice) -> Any:
        if isinstance(index, slice):
            return self._of(dict(list(enumerate(self))[index]))
        return self.module[index] if isinstance(index, str) else list(self)[index]

    def select_subsequence(
        self, in_keys: _Keys | None = None, out_keys: _Keys | None = None
    ) -> TensorDictSequential:
        """The modules that can run from `in_keys` and that `out_keys` need. None is copied.

        Args:
            in_keys: The keys that the input will have. By default, the sequence's own.
            out_keys: The keys that are wanted. By default, all that can be made.

        Raises:
            KeyError: If no module that can run writes one of `out_keys`.
            ValueError: If no module is left.

        Examples:
            >>> first = TensorDictModule(torch.neg, "x", "h")
            >>> net = TensorDictSequential(first, TensorDictModule(torch.square, "h", "y"))
            >>> list(net.select_subsequence(out_keys=["h"])) == [first]
            True
        """
        have = list(self.in_keys) if in_keys is None else _to_keys(in_keys)
        start, kept = list(have), self._runnable(have)
        if out_keys is not None:
            kept = _needed(kept, self._known(out_keys, have))
        if not kept:
            raise ArgumentError(
                f"no module leads from {start} to {out_keys or 'an output'}. The sequence reads "
                f"{self.in_keys} and writes {self.out_keys}."
            )
        return self._of(kept)

    def _runnable(self, have: list[Any]) -> dict[int, Any]:
        """By position, the steps that can run. What they write is added to `have`."""
        kept = {}
        for number, step in enumerate(self):
            if isinstance(step, TensorDictSequential):
                inner = step._runnable(list(have))
                step = step._of(inner) if inner else None
            if step is not None and all(_covers(have, key) for key in _keys_of(step)[0]):
                kept[number] = step
                have += _keys_of(step)[1]
        return kept

    def _of(self, steps: dict[int, Any]) -> TensorDictSequential:
        chosen: Any = list(steps.values())
        if isinstance(self.module, ModuleDict):
            chosen = {list(self.module)[number]: step for number, step in steps.items()}
        out = TensorDictSequential(chosen, inplace=self.inplace)
        out._overrules = self._overrules
        if self._selected:
            out.out_keys = [key for key in self.out_keys if _covers(out.out_keys, key)]
            out._selected = True
        return out

    @staticmethod
    def _known(keys: _Keys, known: list[Any]) -> list[Any]:
        for key in _to_keys(keys):
            if not _covers(known, key):
                raise EntryKeyError(
                    f"no module that can run writes it. There are {listing(known)}.",
                    require_path(key),
                )
        return _to_keys(keys)

    def _run(self, batch: Any, out: Any, options: dict[str, Any]) -> Any:
        if options:
            raise EntryTypeError(f"a sequence takes no keywords beside a container: {options}.")
        apart = out is not None or self._selected
        work = TensorDict(batch) if apart else batch
        for step in self:
            result = step(work)
            if result is not work and getattr(step, "inplace", True) is not True:
                # It holds the outputs alone, and they must stay out of the caller's container.
                result = TensorCollection.replace(work, result)
            work = work if result is None else result
        if not apart:
            is_left = self._overrules and work is not batch
            return TensorCollection.update(batch, work) if is_left else work
        out = batch if out is None else out
        found = [(key, find(work, require_path(key), required=False)) for key in self.out_keys]
        _put_all(out, [pair for pair in found if pair[1] is not ABSENT])
        return out


class _Function(Module):
    """A step with no keys, so that it can stand in a ModuleList."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, batch: TensorCollection) -> Any:
        return self.function(batch)


def _to_step(step: Any) -> Module:
    if not callable(step):
        raise EntryTypeError(f"expected a module or a function, got {step!r:.60}.")
    if any(map(is_foreign, type(step).__mro__)) and hasattr(step, "in_keys"):
        raise EntryTypeError(
            f"{type(step).__name__} is tensordict's, and would misread our containers. Give "
            "`lambda td: from_tensordict(module(to_tensordict(td)))`, and keep it in your model."
        )
    return step if isinstance(step, Module) else _Function(step)


def _to_keys(keys: _Keys) -> list[Any]:
    """A list of keys. A tuple is one nested key."""
    listed: Iterable[Any] = [keys] if isinstance(keys, (str, tuple)) else keys
    return [to_key(require_path(key, "Give a list of keys.")) for key in listed]


def _keys_of(step: Module) -> tuple[list[Any], list[Any]]:
    reads, writes = (_to_keys(getattr(step, name, [])) for name in ("in_keys", "out_keys"))
    return list(dict.fromkeys(reads)), [key for key in dict.fromkeys(writes) if key != _IGNORED]


def _covers(keys: list[Any], key: Key, wholly: bool = False) -> bool:
    """Whether `key` is among `keys`, lies under one, or unless `wholly` lies above one."""
    path = require_path(key)
    return any(
        path[: len(other)] == other or (not wholly and other[: len(path)] == path)
        for other in map(require_path, keys)
    )


def _needed(steps: dict[int, Any], wanted: list[Any]) -> dict[int, Any]:
    kept = {}
    for number, step in reversed(steps.items()):
        writes = _keys_of(step)[1]
        useful = [key for key in wanted if _covers(writes, key)]
        # What a step with no keys does is not known, so it stays.
        if useful or not hasattr(step, "out_keys"):
            if isinstance(step, TensorDictSequential):
                step = step._of(_needed(dict(enumerate(step)), useful))
            kept[number] = step
            wanted = [key for key in wanted if not _covers(writes, key, True)] + _keys_of(step)[0]
    return dict(reversed(kept.items()))


def _look_up(result: Any, key: Key) -> Any:
    if isinstance(result, Node):
        return find(result, require_path(key), required=False)
    if key in result:
        return result[key]
    for part in require_path(key):
        result = result.get(part, ABSENT) if isinstance(result, Mapping) else ABSENT
    return result


def _put_all(out: Node, results: list[tuple[Key, Any]]) -> None:
    """If one is refused, none is stored."""
    if len(results) == 1:
        put(out, require_path(results[0][0]), results[0][1])
        return
    with Journal() as journal:
        for key, value in results:
            put(out, require_path(key), value, journal)
