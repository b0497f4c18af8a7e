"""tensordict's TensorClass, which is built as a dataclass is, and its decorator."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
from torch import Size, Tensor

from tdinterop import _tensorclass
from tdinterop._collection import TensorCollection, settings
from tdinterop._disguises.fields import ORIGINAL
from tdinterop._entries.base import Entry
from tdinterop._entries.convert import is_mapping
from tdinterop._entries.objects import NonTensorData
from tdinterop._errors import ArgumentError, EntryTypeError
from tdinterop._fields import Field, read_annotations
from tdinterop._plans.dims import NO_BATCH, to_names
from tdinterop._tree.insert import put
from tdinterop._tree.node import ABSENT, Node
from tdinterop.compat._containers import Habits, TensorDict, jagged, read_rows, refuse
from tdinterop.compat._modules import TensorDictBase

_FLAGS = ("autocast", "frozen", "kw_only", "nocast", "shadow", "tensor_only")
_SETTINGS = ("batch_size", "names", "device")
# What @dataclass writes. A container has its own.
_OF_DATACLASSES = (
    *("__init__", "__repr__", "__eq__", "__lt__", "__le__", "__gt__", "__ge__", "__hash__"),
    *("__setattr__", "__delattr__", "__dataclass_fields__", "__dataclass_params__"),
)


class _Field(Field):
    """A field under the options of its class."""

    __slots__ = ("_flags",)

    def __init__(self, field: Field, flags: frozenset[str]) -> None:
        super().__init__(field.name, field.annotation, field.options)
        self._flags = flags
        # TensorDictBase only stands for other classes, so a mapping must not become one.
        self._classes = [TensorDict if cls is TensorDictBase else cls for cls in self._classes]

    def prepare(self, value: Any, batch: Size) -> Any:
        if value is None or isinstance(value, Entry):
            return super().prepare(value, batch)
        value = self.cast(value)
        if "nocast" in self._flags and isinstance(value, (int, float, np.generic, np.ndarray)):
            if batch and np.shape(value)[: len(batch)] == batch:
                raise ArgumentError("with nocast this array would not follow the rows.")
            return NonTensorData(value)
        if type(value) in (bool, int, float) and not batch and "autocast" not in self._flags:
            return value  # It becomes a tensor, whatever the annotation, so stacked ones compute.
        if len(self._classes) == 1 and is_mapping(value) and not isinstance(value, Node):
            (cls,) = self._classes
            if issubclass(cls, TensorClass):
                return cls.from_dict(value, batch_size=batch)
        return super().prepare(read_rows(value, batch), batch)

    def cast(self, value: Any) -> Any:
        """What `autocast` adds. Storing a tensor skips `prepare`, so this is called before too."""
        casts = "autocast" in self._flags and self.annotation in (bool, int, float, str)
        is_bare = value is not None and not isinstance(value, Entry)
        return self.annotation(value) if casts and is_bare else value

    def __set__(self, node: Node, value: Any) -> None:
        super().__set__(node, self.cast(value))

    def __get__(self, node: Node | None, owner: type | None = None) -> Any:
        return jagged(super().__get__(node, owner))


class _Type(_tensorclass._TensorClassType):
    def __init__(cls: Any, name: str, bases: Any, namespace: dict[str, Any], **flags: Any) -> None:
        if "_rank" not in namespace:
            fields = cls._fields_by_name
            for key in fields:
                fields[key] = _Field(fields[key], cls._flags)
                setattr(cls, key, fields[key])


class TensorClass(Habits, _tensorclass.TensorClass, metaclass=_Type):
    """A container with declared fields, which may be given by position or by an own `__init__`.

    Its options are class keywords, or go in brackets: `TensorClass["frozen"]`.
    """

    __slots__ = ("_is_new",)  # True while `__init__` runs. Unset in the results of methods.

    _flags: ClassVar[frozenset[str]] = frozenset()
    _has_own_init: ClassVar[bool] = False
    _takes_init: ClassVar[bool] = True

    def __init_subclass__(
        cls, *, skip_post_init_on_rebuild: bool = True, cast_filter: object = None, **flags: bool
    ) -> None:
        refuse(skip_post_init_on_rebuild=not skip_post_init_on_rebuild, cast_filter=cast_filter)
        given = {name: flags.pop(name) for name in _FLAGS if name in flags}
        super().__init_subclass__(**flags)
        inherited = {flag for base in cls.__bases__ for flag in getattr(base, "_flags", ())}
        cls._flags = frozenset(name for name in _FLAGS if given.get(name, name in inherited))
        if len(cls._flags & {"autocast", "nocast", "tensor_only"}) > 1:
            raise ArgumentError("choose one of autocast, nocast and tensor_only.")
        # As in a dataclass, an `__init__` is not inherited.
        init = vars(cls).get("__init__", TensorClass.__init__)
        cls._has_own_init = init is not TensorClass.__init__
        type.__setattr__(cls, "__init__", _once(init) if cls._has_own_init else init)
        _take_in_dataclasses(cls)
        if "frozen" in cls._flags or cls.__dictoffset__:
            type.__setattr__(cls, "__setattr__", _guard(cls.__setattr__))

    def __class_getitem__(cls, flags: Any) -> Any:
        listed = flags if isinstance(flags, tuple) else (flags,)
        if not all(isinstance(flag, str) for flag in listed):
            return types.GenericAlias(cls, flags)
        return _with_flags(cls, frozenset(listed))

    # `__init__` is called from here, without the settings. Python's own call of it does nothing.
    def __new__(cls, /, *args: Any, **values: Any) -> Self:
        if ORIGINAL in values or (len(args) == 1 and _is_conversion(cls, args[0], values)):
            return _convert(cls, *args, **values)  # type: ignore[no-any-return]
        batch, names, device = settings(None, *[values.pop(name, None) for name in _SETTINGS])
        lock = "lock" not in cls._fields_by_name and values.pop("lock", False)
        batch = batch or NO_BATCH
        node: Any = cls._make({}, batch, to_names(names, len(batch)), device)
        node._is_new = True
        cls.__init__(node, *args, **values)
        node._is_new = False
        for name, field in cls._fields_by_name.items() if cls._has_own_init else ():
            if name not in node._entries:
                default = field.default(bool(node._batch_size))
                put(node, (name,), None if default is ABSENT else default)
        node._locked = node._locked or bool(lock) or "frozen" in cls._flags
        return node  # type: ignore[no-any-return]

    def __init__(self, /, *args: Any, **values: Any) -> None:
        if not getattr(self, "_is_new", False):
            return
        cls = type(self)
        for name in _SETTINGS[:2]:  # From an own `__init__`, through `super()`.
            if name in values:
                object.__setattr__(self, name, values.pop(name))
        values = _bind(cls, args, values)
        if not cls._has_own_init:
            values = cls._complete(values, bool(self._batch_size))
        # `__post_init__` sees these as they were given, and may replace them.
        raw = {k: v for k, v in values.items() if isinstance(v, (dict, tuple))}
        for name, value in values.items():
            field = cls._fields_by_name.get(name)
            value = field.cast(value) if isinstance(field, _Field) else value
            put(self, (name,), NonTensorData(value) if name in raw else value)
        self.__post_init__()
        for name, value in raw.items():
            entry = self._entries.get(name)
            if isinstance(entry, NonTensorData) and entry.data is value:
                put(self, (name,), value)

    @classmethod
    def _parameters(cls) -> list[inspect.Parameter]:
        if cls._root._has_own_init:
            own = list(inspect.signature(cls.__init__).parameters.values())[1:]
            return [p for p in own if p.kind is not p.VAR_KEYWORD and p.name not in _SETTINGS]
        first = {
            f.name: f.parameter(inspect.Parameter.POSITIONAL_OR_KEYWORD) for f in _positional(cls)
        }
        # A signature cannot show a required argument after an optional one.
        required = [p.default is p.empty for p in first.values()]
        if required != sorted(required, reverse=True):
            first = {}
        return [*first.values(), *(p for p in super()._parameters() if p.name not in first)]

    @classmethod
    def from_tensordict(cls, tensordict: Any, non_tensordict: Any = None) -> Self:
        """An instance around the entries of a container, and the objects of a mapping."""
        source = TensorDict(tensordict)
        for key, value in (non_tensordict or {}).items():
            if value is not None:
                put(source, (key,), NonTensorData(value))
        return _convert(cls._root, source)  # type: ignore[no-any-return]

    @classmethod
    def from_dict(cls, source: Mapping[Any, Any], **options: Any) -> Self:
        """Make an instance from a mapping of its fields."""
        if options.get("auto_batch_size") or options.get("batch_dims") is not None:
            return cls.from_tensordict(TensorDict.from_dict(source, **options))
        options = {k: v for k, v in options.items() if k not in ("auto_batch_size", "batch_dims")}
        if cls._has_own_init or isinstance(source, Node):
            return cls.from_tensordict(TensorDict(source, **options))
        return cls._root(**source, **options)  # type: ignore[no-any-return]

    @classmethod
    def _class_for_keys(cls, keys: Any) -> type[Any]:
        return cls if keys <= cls._fields_by_name.keys() else TensorDict


def tensorclass(cls: type | None = None, /, **options: Any) -> Any:
    """Make a TensorClass of a class with annotated fields, which may be a dataclass."""
    frame = inspect.currentframe()
    scope = frame.f_back.f_locals if frame and frame.f_back else {}
    if cls is None:
        return functools.partial(_decorate, options=options, scope=scope)
    return _decorate(cls, options, scope)


def _decorate(cls: Any, options: dict[str, Any], scope: Mapping[str, Any]) -> Any:
    """The class again, on our base, since a base cannot be added to one that exists."""
    namespace = {name: value for name, value in vars(cls).items() if not _is_plumbing(name, value)}
    namespace["__qualname__"] = cls.__qualname__
    namespace["__annotations__"] = read_annotations(cls, scope)
    namespace |= _defaults(cls, namespace["__annotations__"])
    for value in namespace.values():
        if (cell := _class_cell(value, cls)) is not None:
            namespace = namespace | {"__classcell__": cell}  # So that `super()` finds the new one.
    bases = tuple(base for base in cls.__bases__ if base is not object)
    if issubclass(cls, TensorClass):
        options = dict.fromkeys(cls._flags, True) | options
    else:
        bases += (TensorClass,)
        if "__dataclass_params__" in vars(cls) and cls.__dataclass_params__.frozen:
            options = {"frozen": True} | options
    return types.new_class(cls.__name__, bases, options, lambda body: body.update(namespace))


def _is_plumbing(name: str, value: object) -> bool:
    """Whether Python, @dataclass or our metaclass put this into a class's namespace."""
    made = ("__dict__", "__weakref__", "__slots__", "__abstractmethods__", "_abc_impl")
    ours = ("_root", "_ranks", "_rank", "_flags", "_has_own_init", "_fields_by_name")
    lazy = ("__annotate_func__", "__annotations_cache__")
    is_slot = isinstance(value, types.MemberDescriptorType)
    return name in made + ours + lazy or is_slot or _is_generated(name, value)


def _is_generated(name: str, value: Any) -> bool:
    if name not in _OF_DATACLASSES:
        return False
    code = getattr(inspect.unwrap(value), "__code__", None)
    return code is None or code.co_qualname.startswith("__create_fn__")


def _class_cell(value: Any, cls: type) -> types.CellType | None:
    """The cell through which a method's bare `super()` knows its class."""
    for method in [getattr(value, name, value) for name in ("__func__", "fget", "fset", "func")]:
        function = inspect.unwrap(method) if isinstance(method, types.FunctionType) else None
        names = function.__code__.co_freevars if isinstance(function, types.FunctionType) else ()
        if function is not None and "__class__" in names:
            cell: types.CellType = function.__closure__[names.index("__class__")]
            if cell.cell_contents is cls:
                return cell
    return None


def _defaults(cls: Any, names: Mapping[str, Any]) -> dict[str, Any]:
    """How a dataclass or a TensorClass declared these fields, which its attributes have lost."""
    if issubclass(cls, TensorClass):
        return {name: field.options for name, field in cls._fields_by_name.items()}
    fields = vars(cls).get("__dataclass_fields__", {})
    return {name: fields[name] for name in names if name in fields}


def _take_in_dataclasses(cls: Any) -> None:
    """Declare the fields of bases that are plain dataclasses, and hide their generated methods."""
    plain = [base for base in cls.__mro__[1:] if not issubclass(base, Node)]
    plain = [base for base in plain if "__dataclass_fields__" in vars(base)]
    plain = [base for base in plain if base not in TensorCollection.__mro__]
    known = {
        name for base in cls.__bases__ for name in getattr(base, "_fields_by_name", None) or ()
    }
    annotations: dict[str, Any] = {}
    defaults: dict[str, Any] = {}
    for base in reversed(plain):
        own = {k: v for k, v in read_annotations(base, {}).items() if k not in known}
        annotations |= own
        defaults |= _defaults(base, own)
    for name, default in defaults.items():
        if name not in vars(cls):
            type.__setattr__(cls, name, default)
    if annotations:
        cls.__annotations__ = annotations | inspect.get_annotations(cls)
    for name in _OF_DATACLASSES if plain else ():
        if _is_generated(name, getattr(cls, name)):
            type.__setattr__(cls, name, getattr(TensorClass, name))


def _guard(assign: Callable[[Any, str, Any], None]) -> Callable[[Any, str, Any], None]:
    """A `__setattr__` for a class that is frozen, or that a mixin has given a `__dict__`."""

    def guarded(self: Any, name: str, value: Any) -> None:
        cls = type(self)
        if "frozen" in cls._flags and name in cls._fields_by_name:
            raise dataclasses.FrozenInstanceError(f"{cls.__name__} is frozen, so {name!r} stays.")
        if not name.startswith("__") and not hasattr(getattr(cls, name, None), "__set__"):
            raise AttributeError(
                f"{name!r} is not a field of {cls.__name__}, so indexing would lose it. Declare it."
            )
        assign(self, name, value)

    return guarded


@functools.cache
def _with_flags(cls: type, flags: frozenset[str]) -> type:
    unknown = sorted(flags - {*_FLAGS, "skip_post_init_on_rebuild"})
    if unknown:
        raise ArgumentError(f"expected options among {list(_FLAGS)}, got {unknown}.")
    return types.new_class(cls.__name__, (cls,), dict.fromkeys(flags, True))


def _once(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def __init__(self: Any, /, *args: Any, **values: Any) -> None:
        if getattr(self, "_is_new", False):
            init(self, *args, **values)

    return __init__


def _positional(cls: Any) -> list[Field]:
    fields = [] if "kw_only" in cls._flags else cls._fields_by_name.values()
    return [field for field in fields if field.options.init and field.options.kw_only is not True]


def _bind(cls: Any, args: tuple[Any, ...], values: dict[str, Any]) -> dict[str, Any]:
    names = [field.name for field in _positional(cls)]
    if len(args) > len(names) or values.keys() & names[: len(args)]:
        raise EntryTypeError(
            f"{cls.__name__} takes {names} by position, each once; got {len(args)} by position "
            f"and {list(values)} by name. Give batch_size as a keyword."
        )
    return dict(zip(names, args, strict=False)) | values


def _is_conversion(cls: Any, value: Any, values: dict[str, Any]) -> bool:
    """Whether a lone argument holds all the fields, as when a framework copies a batch."""
    fields = cls._fields_by_name
    if not is_mapping(value) or isinstance(value, Tensor) or values.keys() - set(_SETTINGS):
        return False
    keys = set(value.keys())
    if not keys <= fields.keys():
        return False
    if cls._rank >= 0 or not keys:
        return bool(cls._rank >= 0)
    if cls._has_own_init or not _positional(cls):
        return isinstance(value, Node) or not cls._has_own_init
    first, *others = _positional(cls)
    is_enough = all(field.default(False) is not ABSENT for field in others)
    if is_enough and (first._classes or first._keeps_value):
        raise EntryTypeError(
            f"the argument could be the field {first.name!r} or all the fields of {cls.__name__}. "
            "Give it as a keyword, or use from_tensordict()."
        )
    return True


def _convert(cls: Any, *args: Any, **values: Any) -> Any:
    return _tensorclass.TensorClass.__new__(cls, *args, **values)
