"""A handle to a module's tensor, with constraints on its shape."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from tdinterop._collection import TensorCollection
from tdinterop._torch_private import owner as memory_of
from tdinterop.record._layout import Layout, Value, layout_of
from tdinterop.record._observations import Observation, to_value
from tdinterop.record._state_dict import enrol
from tdinterop.record._storage import Storage, is_ignored, kept_options, set_data


class ShapedTensor:
    """A handle to a tensor that a module keeps as a buffer, or as a parameter if it is one.

    Args:
        owner: The module.
        name: What the names of the attributes on the owner are made from.
        value: A tensor, a NumPy array, a container or dict of those, or None. A dict gets as many
            batch dims as the constraints need.
        constraints: The size that a dim must have, for some dims; a container's batch dims.
        persist_data: Whether the value is in the owner's state dict.
        persist_constraints: Whether the constraints are.
        strict: Whether each constraint needs a dim of its own.
        live: Whether assigning a value that does not fit is an error. If not, `valid` turns false.

    Raises:
        RuntimeError: If `value` does not fit the constraints.
        TypeError: If the owner is no module, or `value` has an entry that is no plain tensor.
        ValueError: If the name is no identifier or is taken, or a size is negative.

    Examples:
        >>> layer = torch.nn.Module()
        >>> trace = ShapedTensor(layer, "trace", torch.zeros(2, 3), constraints={-1: 3})
        >>> trace.value = torch.zeros(2, 4)
        >>> trace.valid, [name for name, _ in layer.named_buffers()]
        (False, ['_trace_data'])
    """

    class LinkedAttributes(NamedTuple):
        """The names of the attributes on the owner."""

        data: str
        constraints: str

    _LEAD: ClassVar[int] = 0  # How many dims lie in front of those that constraints number.

    def __init__(
        self,
        owner: nn.Module,
        name: str,
        value: Observation | None,
        constraints: Mapping[int, int] | None = None,
        persist_data: bool = True,
        persist_constraints: bool = False,
        strict: bool = True,
        live: bool = False,
    ) -> None:
        if not isinstance(owner, nn.Module):
            raise TypeError(f"expected an nn.Module as the owner, got {type(owner).__name__}.")
        if not isinstance(name, str) or not name.isidentifier():
            raise ValueError(f"expected an identifier as the name, got {name!r}.")
        self._name, self._storage = name, Storage(f"_{name}_data")
        self.strict, self.live = strict, live
        self._persist = {"data": persist_data, "constraints": persist_constraints}
        self._constrain(dict(_constraint(*pair) for pair in (constraints or {}).items()))
        first = self._observed(value)
        if is_ignored(first):
            self._storage.replace([first])
        else:
            layout = layout_of(first)
            if not _fits(first.shape, self._constraints, strict):
                raise RuntimeError(self._misfit(first.shape))
            enrol(owner, self, check_only=True)  # Before a parameter is given its slots.
            self._start(layout.split(first, first.shape), layout)
        enrol(owner, self)

    @classmethod
    def create(cls, owner: nn.Module, name: str, *args: Any, **options: Any) -> Self:
        """Construct one from the same arguments, and set it as the owner's attribute `name`.

        Args:
            owner: The module that keeps the storage and the handle.
            name: The attribute's name.
            *args: The constructor's arguments after `name`.
            **options: The constructor's keywords.

        Raises:
            ValueError: If the owner has a tensor or a module of that name.

        Examples:
            >>> layer = torch.nn.Module()
            >>> _ = RecordTensor.create(layer, "spikes", 1.0, 3.0, torch.zeros(2))
            >>> layer.spikes
            RecordTensor('spikes', storage=[3, 2])
        """
        if isinstance(getattr(owner, name, None), (Tensor, nn.Module)):
            raise ValueError(f"the owner has a tensor or module called {name!r}. Use another name.")
        handle = cls(owner, name, *args, **options)
        setattr(owner, name, handle)
        return handle

    @staticmethod
    def resize(
        value: Tensor, dim: int, size: int, preserve_tail: bool = True, fill: complex = 0
    ) -> Tensor:
        """Cut or pad a tensor along one dim.

        Args:
            value: The tensor. A parameter is resized through its `.data`, and returned.
            dim: The dim that changes.
            size: Its new size.
            preserve_tail: Whether to cut or pad at the front. If not, it is at the end.
            fill: The value of the padding.

        Raises:
            ValueError: If `size` is negative.

        Examples:
            >>> x = torch.tensor([1, 2, 3])
            >>> ShapedTensor.resize(x, 0, 2).tolist(), ShapedTensor.resize(x, 0, 4).tolist()
            ([2, 3], [0, 1, 2, 3])
        """
        dim, size = _constraint(dim, size)
        old = value.shape[dim]
        kept = value.narrow(dim, max(old - size, 0) if preserve_tail else 0, min(old, size))
        shape = list(value.shape)
        shape[dim] = max(size - old, 0)
        padding = value.new_full(shape, fill)
        out = torch.cat([padding, kept] if preserve_tail else [kept, padding], dim)
        if not isinstance(value, nn.Parameter):
            return out
        set_data(value, out.detach())
        return value

    def __repr__(self) -> str:
        shape = None if self.ignored else list(self._size())
        return f"{type(self).__name__}({self._name!r}, storage={shape})"

    @property
    def owner(self) -> nn.Module | None:
        """The module; None once it is gone, since a handle does not keep it alive."""
        return self._storage.owner

    @property
    def name(self) -> str:
        """The name that it was given."""
        return self._name

    @property
    def attributes(self) -> Any:
        """The names of the attributes on the owner, as `LinkedAttributes`. Only read them."""
        fields = self.LinkedAttributes._fields
        return self.LinkedAttributes._make(f"_{self._name}_{field}" for field in fields)

    @property
    def value(self) -> Any:
        """The live storage. A parameter takes a tensor into its `.data`, and refuses None."""
        tensors = self._storage.tensors()
        return tensors[0] if self.ignored else self._storage.layout.join(tensors, lead=self._LEAD)

    @value.setter
    def value(self, value: Observation | None) -> None:
        self._assign(self._observed(value, self._LEAD))

    @value.deleter
    def value(self) -> None:
        self._empty()

    @property
    def constraints(self) -> dict[int, int]:
        """A copy of the constraints. `reconstrain` changes them."""
        return dict(self._constraints)

    @property
    def ignored(self) -> bool:
        """Whether the value is None, an uninitialised buffer or parameter, or of shape (0,)."""
        return all(map(is_ignored, self._storage.tensors()))

    @property
    def valid(self) -> bool:
        """Whether the value is ignored or fits the constraints."""
        return self.ignored or self._accepts(self._size())

    @property
    def dimensionality(self) -> int:
        """The fewest dims that the storage can have."""
        return self._LEAD + _fewest_dims(self._constraints, self.strict)

    def compatible(self, tensor: Value) -> bool:
        """Whether `tensor` would fit the constraints as the storage.

        Args:
            tensor: A tensor or a container. For a record, it has the slots as its first dim.

        Examples:
            >>> trace = ShapedTensor(torch.nn.Module(), "trace", None, constraints={-1: 3})
            >>> trace.compatible(torch.ones(5, 3)), trace.compatible(torch.ones(3, 5))
            (True, False)
        """
        return self._accepts(tensor.shape)

    def reconstrain(self, dim: int, size: int | None) -> Any:
        """Add, change or (with None) remove a constraint, and return the value.

        A new constraint must hold already. A changed one resizes the value, which keeps its
        tail or gets zeros in front.

        Args:
            dim: The constraint's dim. For a record, it is a dim of one observation.
            size: The size that the dim must have, or None.

        Raises:
            ValueError: If a new constraint does not hold, there is none to remove, or `size` is
                negative.
            RuntimeError: If the value would not fit the constraints even when resized.

        Examples:
            >>> trace = ShapedTensor(torch.nn.Module(), "trace", torch.tensor([1, 2]), {0: 2})
            >>> trace.reconstrain(0, 3).tolist(), trace.constraints
            ([0, 1, 2], {0: 3})
        """
        constraints = self.constraints
        if size is None:
            if constraints.pop(dim, None) is None:
                raise ValueError(f"{self._name} has no constraint on dim {dim} to remove.")
        else:
            dim, size = _constraint(dim, size)
            constraints[dim] = size
            if not self.ignored:
                self._conform(dim, constraints)
        self._constrain(constraints)
        return self.value

    def _observed(self, obs: object, extra: int = 0) -> Any:
        """A tensor or container, which has `extra` more batch dims than one observation."""
        if obs is None or isinstance(obs, (Tensor, TensorCollection)):
            return obs
        if self.ignored:
            return to_value(obs, self.dimensionality - self._LEAD + extra, Layout(), {})
        layout, tensors = self._storage.layout, self._storage.tensors()
        dtypes = {leaf.path: t.dtype for leaf, t in zip(layout.leaves, tensors, strict=True)}
        return to_value(obs, len(self._size()) - self._LEAD + extra, layout, dtypes)

    def _conform(self, dim: int, constraints: dict[int, int]) -> None:
        shape, is_new = list(self._size()[self._LEAD :]), dim not in self._constraints
        if not is_new and -len(shape) <= dim < len(shape):
            shape[dim] = constraints[dim]
        if not _fits(shape, constraints, self.strict):
            raise (ValueError if is_new else RuntimeError)(self._misfit(shape, constraints))
        self._resize(self._LEAD + dim % len(shape), shape[dim])

    def _resize(self, dim: int, size: int) -> None:
        storage = self._storage
        if self._size()[dim] != size:
            pairs = zip(storage.tensors(), storage.layout.leaves, strict=True)
            storage.replace([self.resize(t, dim, size, fill=leaf.blank()) for t, leaf in pairs])

    def _start(self, tensors: list[Tensor], layout: Layout) -> None:
        self._storage.replace(tensors, layout)

    def _assign(self, value: Any) -> None:
        if is_ignored(value):
            self._storage.replace([value], Layout())
            return
        layout = layout_of(value, self._LEAD)
        if self.live and not self._accepts(value.shape):
            raise ValueError(self._misfit(value.shape))
        tensors = layout_of(value).split(value, value.shape)
        if self._LEAD and not isinstance(value, nn.Parameter):
            olds = map(self._storage.get, layout.keys(self._storage.stem))
            tensors = list(map(_unshared, tensors, olds))
        self._storage.replace(tensors, layout)

    def _empty(self, lazy: bool = False) -> None:
        def empty(old: Any) -> Any:
            options = kept_options(old)
            if not lazy:
                return torch.empty(0, **options)
            is_parameter = isinstance(old, nn.Parameter)
            return (nn.UninitializedParameter if is_parameter else nn.UninitializedBuffer)(
                **options
            )

        self._storage.replace([empty(old) for old in self._storage.tensors()])

    def _constrain(self, constraints: dict[int, int]) -> None:
        self._constraints = constraints
        self._storage.show(f"_{self._name}_constraints", dict(constraints))

    def _size(self) -> torch.Size:
        return self._storage.layout.batch(self._storage.tensors())

    def _accepts(self, shape: Sequence[int]) -> bool:
        return _fits(shape[self._LEAD :], self._constraints, self.strict)

    def _misfit(self, shape: Sequence[int], constraints: dict[int, int] | None = None) -> str:
        return (
            f"{self._name} expected a shape that fits {constraints or self._constraints}"
            f"{', each on a dim of its own' if self.strict else ''}, got {list(shape)}. "
            "Reshape it, or use reconstrain()."
        )


def _unshared(tensor: Tensor, old: Tensor | None) -> Tensor:
    """A ring is written in place, so it copies what it is given, unless that is its own memory."""
    is_own = type(old) is Tensor and memory_of(tensor) == memory_of(old) != 0
    if is_own and tensor.is_contiguous():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _constraint(dim: int, size: int) -> tuple[int, int]:
    if size < 0:
        raise ValueError(f"expected a size of 0 or more for dim {dim}, got {size}.")
    return operator.index(dim), operator.index(size)


def _fewest_dims(constraints: Mapping[int, int], strict: bool) -> int:
    front, back = max([-1, *constraints]) + 1, -min([0, *constraints])
    return front + back if strict else max(front, back)


def _fits(shape: Sequence[int], constraints: Mapping[int, int], strict: bool) -> bool:
    has_dims = len(shape) >= _fewest_dims(constraints, strict)
    return has_dims and all(shape[dim] == size for dim, size in constraints.items())
