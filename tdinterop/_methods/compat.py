"""The methods that exist only because programs written for tensordict call them."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor

from tdinterop import _join
from tdinterop._entries.base import nest
from tdinterop._entries.column import Column
from tdinterop._entries.subclasses import subclass_of
from tdinterop._errors import ArgumentError, BatchError, EntryTypeError, add_key_path, require_path
from tdinterop._keys import Key
from tdinterop._methods.applying import ApplyMethods
from tdinterop._methods.combine import combine, combine_
from tdinterop._methods.indexing import IndexMethods
from tdinterop._methods.mapping import Source, chosen
from tdinterop._methods.maths import MathsMethods
from tdinterop._methods.placement import PlacementMethods
from tdinterop._methods.reductions import ReductionMethods
from tdinterop._methods.shapes import ShapeMethods
from tdinterop._methods.sizes import SizeMethods
from tdinterop._methods.specs import SpecMethods
from tdinterop._methods.structure import StructureMethods
from tdinterop._methods.torch_functions import HANDLERS, weighted
from tdinterop._plans.dims import Dim, find_dim
from tdinterop._plans.indexing import Index, plan_index, plan_region
from tdinterop._tree.node import ABSENT, N, Node, find, item, leaves, shallow_copy, tensors, view
from tdinterop._tree.rows import map_rows
from tdinterop._tree.write import write

Conversion = bool | Literal["numpy"]


class CompatMethods(IndexMethods, ShapeMethods, ApplyMethods, SpecMethods):
    """Each is a short way to call other methods, and keeps their checks.

    Examples:
        >>> td = TensorDict(x=torch.zeros(2), name=["a", "b"], batch_size=[2])
        >>> td.set_at_("x", 1.0, 0).sign().int().tolist(convert_tensors=True)
        [{'x': 1, 'name': 'a'}, {'x': 0, 'name': 'b'}]
    """

    __slots__ = ()

    @staticmethod
    def cat(input: Iterable[N], dim: Dim = 0, *, out: N | None = None) -> N:
        """Join containers along a batch dim that they have, as `tdinterop.cat` does.

        Args:
            input: Containers of one class, with the same keys and the same other batch dims.
            dim: A batch dim, by number or by name.
            out: A container of the result's batch size to write it into.

        Raises:
            RuntimeError: If the sizes, kinds or specs do not fit together.
            KeyError: If the keys differ.

        Examples:
            >>> td = TensorDict(name=["a", "b"], batch_size=[2])
            >>> TensorDict.cat([td, td[:1]])["name"]
            ['a', 'b', 'a']
        """
        return _join.cat(input, dim, out=out)

    @staticmethod
    def stack(input: Iterable[N], dim: builtins.int = 0, *, out: N | None = None) -> N:
        """Join containers along a new batch dim, as `tdinterop.stack` does.

        Args:
            input: Containers of one class, with the same keys and shapes.
            dim: Where the new dim goes.
            out: A container of the result's batch size to write it into.

        Raises:
            RuntimeError: If the sizes, kinds or specs do not fit together.
            KeyError: If the keys differ.

        Examples:
            >>> TensorDict.stack([TensorDict(name="a"), TensorDict(name="b")])["name"]
            ['a', 'b']
        """
        return _join.stack(input, dim, out=out)

    @staticmethod
    def lazy_stack(input: Iterable[N], dim: builtins.int = 0) -> N:
        """Like `stack`, but uneven entries become ragged, as in `tdinterop.lazy_stack`.

        Args:
            input: Containers of one class, with the same keys and batch size. They are copied.
            dim: Where the new dim goes.

        Raises:
            RuntimeError: If the batch sizes, kinds or specs do not fit together.
            KeyError: If the keys differ.

        Examples:
            >>> samples = [TensorDict(ids=[1, 2]), TensorDict(ids=[3])]
            >>> TensorDict.lazy_stack(samples)["ids"].tolist()
            [[1, 2], [3]]
        """
        return _join.lazy_stack(input, dim)

    @staticmethod
    def maybe_dense_stack(input: Iterable[N], dim: builtins.int = 0) -> N:
        """Another name for `lazy_stack`, which keeps even entries dense.

        See `lazy_stack` for an example.

        Args:
            input: Containers of one class, with the same keys and batch size.
            dim: Where the new dim goes.

        Raises:
            RuntimeError: If the batch sizes, kinds or specs do not fit together.
            KeyError: If the keys differ.
        """
        return _join.lazy_stack(input, dim)

    @property
    def sorted_keys(self) -> list[str]:
        """The top level's keys, in alphabetical order."""
        return sorted(self._entries)

    def get_non_tensor(self, key: Key, default: Any = ABSENT) -> Any:
        """The bare value under a key, as `self[key]` gives it, where `get` gives a wrapper.

        Args:
            key: A string, or a tuple of strings for a nested entry.
            default: What a missing key gives.

        Raises:
            KeyError: If the key is missing, and there is no default.

        Examples:
            >>> td = TensorDict(name=["a", "b"], batch_size=[2])
            >>> td.get_non_tensor("name"), td.get_non_tensor("source", "unknown")
            (['a', 'b'], 'unknown')
        """
        entry = find(self, require_path(key), required=default is ABSENT)
        return default if entry is ABSENT else item(entry)

    def get_at(self, key: Key, index: Index, default: Any = None) -> Any:
        """Part of the entry under a key.

        Args:
            key: A string, or a tuple of strings for a nested entry.
            index: An index of the batch dims. In a tensor, it may reach any dim.
            default: What a missing key gives.

        Raises:
            IndexError: If the index is out of range.

        Examples:
            >>> td = TensorDict(x=[[1, 2], [3, 4]], name=["a", "b"], batch_size=[2])
            >>> td.get_at("x", (1, 0)), td.get_at("name", 1)
            (tensor(3), 'b')
        """
        entry = find(self, require_path(key), required=False)
        if entry is ABSENT:
            return default
        value = view(entry)
        if isinstance(value, Node) or (isinstance(value, Tensor) and subclass_of(value) is None):
            whole: Any = value
            return whole[index]
        rows = map_rows(StructureMethods.select(self, key), plan_index(self._batch_size, index))
        return view(find(rows, require_path(key)))

    def set_at_(
        self, key: Key, value: Any, index: Index, *, non_blocking: builtins.bool = False
    ) -> Self:
        """Write a value into part of an entry.

        Args:
            key: That of an existing entry.
            value: A number, or what has the part's shape.
            index: An index of the batch dims. In a plain tensor, it may reach any dim.
            non_blocking: Ignored, since the write always waits. tensordict's programs pass it.

        Raises:
            KeyError: If the key is missing.
            IndexError: If the index is out of range.
            RuntimeError: If the value does not fit the part's shape or dtype.

        Examples:
            >>> td = TensorDict(x=[[1, 2], [3, 4]], batch_size=[2])
            >>> td.set_at_("x", 0, (1, 0))["x"].tolist()
            [[1, 2], [0, 4]]
        """
        path = require_path(key)
        entry = find(self, path)
        target: Node = self
        source = {path: value}
        if isinstance(entry, Tensor) and find(self, path[:-1])._valid is None:
            # With every dim as a batch dim, the write has its usual checks.
            target = Node._plain._make({path[-1]: entry}, entry.shape, None, None)
            is_number = isinstance(value, (Tensor, int, float, complex))
            source = value if is_number else {path[-1:]: value}
        write(target, plan_region(target._batch_size, index), source, create=False)
        return self

    def update_at_(
        self,
        source: Source,
        idx: Index,
        clone: builtins.bool = False,
        *,
        keys_to_update: Iterable[Key] | None = None,
        non_blocking: builtins.bool = False,
    ) -> Self:
        """Write into some rows of existing entries. Unlike `self[idx] = source`, it adds no key.

        Args:
            source: A container or a mapping with the new rows.
            idx: An index of the batch dims.
            clone: Ignored, since the values are always copied.
            keys_to_update: Write only these keys of the source.
            non_blocking: Ignored, since the write always waits. tensordict's programs pass it.

        Raises:
            KeyError: If a key of the source is missing here.
            IndexError: If the index is out of range.
            RuntimeError: If a value does not fit its rows' shape or dtype.

        Examples:
            >>> td = TensorDict(x=[1, 2], name=["a", "b"], batch_size=[2])
            >>> td.update_at_({"x": 9, "name": "z"}, 1).decode()
            [{'x': 1, 'name': 'a'}, {'x': 9, 'name': 'z'}]
        """
        region = plan_region(self._batch_size, idx)
        write(self, region, chosen(source, {}, keys_to_update), create=False)
        return self

    def tensor_split(
        self, indices_or_sections: builtins.int | Sequence[builtins.int] | Tensor, dim: Dim = 0
    ) -> tuple[Self, ...]:
        """Views of so many nearly equal parts along `dim`, or of the parts between positions.

        Args:
            indices_or_sections: The number of parts, or the positions at which to cut.
            dim: A batch dim, by number or by name.

        Raises:
            IndexError: If `dim` is out of range.
            ValueError: If no batch dim has that name.
            RuntimeError: If the number of parts is not positive.

        Examples:
            >>> td = TensorDict(name=list("abcd"), batch_size=[4])
            >>> [part["name"] for part in td.tensor_split(3)]
            [['a', 'b'], ['c'], ['d']]
        """
        at = find_dim(dim, len(self._batch_size), self._names)
        ids = torch.arange(self._batch_size[at], device="cpu")
        cuts: Any = indices_or_sections
        spans = [(int(part[0]) if len(part) else 0, len(part)) for part in ids.tensor_split(cuts)]
        return tuple(ShapeMethods.narrow(self, at, *span) for span in spans)

    def numpy(self) -> dict[str, Any]:
        """Nested dicts of arrays that share the memory. Ragged rows give a tuple of arrays.

        Raises:
            RuntimeError: If numbers have nulls, which would be lost, or require grad.
            TypeError: If a tensor is not on the CPU, or NumPy lacks its dtype.

        Examples:
            >>> arrays = TensorDict(ids=[[1, 2], [3]], name=["a", "b"], batch_size=[2]).numpy()
            >>> [row.shape for row in arrays["ids"]], arrays["name"]
            ([(2,), (1,)], ['a', 'b'])
        """
        return as_dict(self, "numpy")

    def tolist(
        self, *, convert_nodes: builtins.bool = True, convert_tensors: Conversion = False
    ) -> Any:
        """The rows in a list, with one level for each batch dim. `decode` also takes nulls.

        Args:
            convert_nodes: Whether each row is a dict. If not, it is a container.
            convert_tensors: True makes lists of a row's tensors, and "numpy" makes arrays.

        Raises:
            RuntimeError: If the rows become dicts, and their numbers have nulls.
            ValueError: If `convert_tensors` is given with `convert_nodes=False`.

        Examples:
            >>> td = TensorDict(ids=[[1, 2], [3]], name=["a", "b"], batch_size=[2])
            >>> td.tolist(convert_tensors=True)
            [{'ids': [1, 2], 'name': 'a'}, {'ids': [3], 'name': 'b'}]
        """
        if convert_tensors and not convert_nodes:
            raise ArgumentError("convert_tensors needs convert_nodes=True.")
        rows = list(IndexMethods.__iter__(ShapeMethods.flatten(self)))
        parts = [as_dict(row, convert_tensors) for row in rows] if convert_nodes else rows
        return nest(parts, self._batch_size)

    def backward(
        self,
        gradient: Node | None = None,
        retain_graph: builtins.bool | None = None,
        create_graph: builtins.bool = False,
        inputs: Node | Sequence[Tensor] | None = None,
    ) -> None:
        """One `torch.autograd.backward` for all the tensors that require grad.

        Args:
            gradient: A gradient for each, under the same key. Single numbers need none.
            retain_graph: Whether the graph is kept.
            create_graph: Whether the gradients have a graph of their own.
            inputs: Only these tensors, or those of this container, get a gradient.

        Raises:
            RuntimeError: If no entry requires grad, or one with several numbers has no gradient.

        Examples:
            >>> w = torch.tensor(3.0, requires_grad=True)
            >>> TensorDict(policy_loss=w * w, value_loss=2 * w).backward()
            >>> w.grad.item()
            8.0
        """
        pairs = weighted(self, gradient)
        if not pairs:
            raise BatchError("no entry requires grad.")
        if isinstance(inputs, Node):
            inputs = [tensor for tensor in tensors(inputs) if tensor.requires_grad]
        outputs, weights = zip(*pairs, strict=True)
        torch.autograd.backward(outputs, weights, retain_graph, create_graph, inputs=inputs)

    def detach_(self) -> Self:
        """Cut the entries off from the autograd graph. A view is replaced by a detached one.

        Examples:
            >>> td = TensorDict(y=torch.ones(2, requires_grad=True) * 2, batch_size=[2])
            >>> td.requires_grad, td.detach_().requires_grad
            (True, False)
        """
        detached = PlacementMethods.detach(self)
        for path, entry in leaves(self):
            if isinstance(entry, Tensor) and entry._base is None:
                entry.detach_()
            else:
                find(self, path[:-1])._entries[path[-1]] = find(detached, path)
        return self

    def is_shared(self) -> builtins.bool:
        """Whether there are tensors, and all of them are in shared memory.

        See `share_memory_` for an example.
        """
        filled = [tensor for tensor in tensors(self) if tensor.numel()]
        return bool(filled) and all(t.is_cpu and t.is_shared() for t in filled)  # type: ignore[no-untyped-call]

    def sin(self) -> Self:
        """The sines. See `abs` for an example."""
        return combine(self, torch.sin)

    def sin_(self) -> Self:
        """`sin` in place. See `abs_` for an example.

        Raises:
            RuntimeError: If an entry holds integers or bools.
        """
        return combine_(self, torch.sin)

    def cos(self) -> Self:
        """The cosines. See `abs` for an example."""
        return combine(self, torch.cos)

    def cos_(self) -> Self:
        """`cos` in place. See `abs_` for an example.

        Raises:
            RuntimeError: If an entry holds integers or bools.
        """
        return combine_(self, torch.cos)

    def tan(self) -> Self:
        """The tangents. See `abs` for an example."""
        return combine(self, torch.tan)

    def tan_(self) -> Self:
        """`tan` in place. See `abs_` for an example.

        Raises:
            RuntimeError: If an entry holds integers or bools.
        """
        return combine_(self, torch.tan)

    def tanh(self) -> Self:
        """The hyperbolic tangents. See `abs` for an example."""
        return combine(self, torch.tanh)

    def tanh_(self) -> Self:
        """`tanh` in place. See `abs_` for an example.

        Raises:
            RuntimeError: If an entry holds integers or bools.
        """
        return combine_(self, torch.tanh)

    def sigmoid(self) -> Self:
        """The logistic function of the values. See `abs` for an example."""
        return combine(self, torch.sigmoid)

    def sigmoid_(self) -> Self:
        """`sigmoid` in place. See `abs_` for an example.

        Raises:
            RuntimeError: If an entry holds integers or bools.
        """
        return combine_(self, torch.sigmoid)

    def sign(self) -> Self:
        """The signs: -1, 0 or 1. See `abs` for an example."""
        return combine(self, torch.sign)

    def sign_(self) -> Self:
        """`sign` in place. See `abs_` for an example."""
        return combine_(self, torch.sign)

    def floor(self) -> Self:
        """The values, rounded down. See `abs` for an example."""
        return combine(self, torch.floor)

    def floor_(self) -> Self:
        """`floor` in place. See `abs_` for an example."""
        return combine_(self, torch.floor)

    def ceil(self) -> Self:
        """The values, rounded up. See `abs` for an example."""
        return combine(self, torch.ceil)

    def ceil_(self) -> Self:
        """`ceil` in place. See `abs_` for an example."""
        return combine_(self, torch.ceil)

    def round(self) -> Self:
        """The nearest whole numbers; a half goes to the even one. See `abs` for an example."""
        return combine(self, torch.round)

    def round_(self) -> Self:
        """`round` in place. See `abs_` for an example."""
        return combine_(self, torch.round)

    def reciprocal(self) -> Self:
        """`1 / self`. See `abs` for an example."""
        return combine(self, torch.reciprocal)

    def reciprocal_(self) -> Self:
        """`reciprocal` in place. See `abs_` for an example.

        Raises:
            RuntimeError: If an entry holds integers or bools.
        """
        return combine_(self, torch.reciprocal)

    def log1p(self) -> Self:
        """`log(1 + self)`, exact near zero. See `abs` for an example."""
        return combine(self, torch.log1p)

    def log1p_(self) -> Self:
        """`log1p` in place. See `abs_` for an example.

        Raises:
            RuntimeError: If an entry holds integers or bools.
        """
        return combine_(self, torch.log1p)

    def expm1(self) -> Self:
        """`exp(self) - 1`, exact near zero. See `abs` for an example."""
        return combine(self, torch.expm1)

    def expm1_(self) -> Self:
        """`expm1` in place. See `abs_` for an example.

        Raises:
            RuntimeError: If an entry holds integers or bools.
        """
        return combine_(self, torch.expm1)

    def bool(self) -> Self:
        """Cast the numbers to bool. See `float` for an example."""
        return _cast(self, torch.bool)

    def int(self) -> Self:
        """Cast the numbers to int32. See `float` for an example."""
        return _cast(self, torch.int32)

    def int32(self) -> Self:
        """Cast the numbers to int32. See `float` for an example."""
        return _cast(self, torch.int32)

    def int64(self) -> Self:
        """Cast the numbers to int64. See `float` for an example."""
        return _cast(self, torch.int64)

    def uint8(self) -> Self:
        """Cast the numbers to uint8. See `float` for an example."""
        return _cast(self, torch.uint8)

    def float16(self) -> Self:
        """Cast the numbers to float16. See `float` for an example."""
        return _cast(self, torch.float16)

    def float32(self) -> Self:
        """Cast the numbers to float32. See `float` for an example."""
        return _cast(self, torch.float32)

    def float64(self) -> Self:
        """Cast the numbers to float64. See `float` for an example."""
        return _cast(self, torch.float64)


def as_dict(node: SpecMethods, conversion: Conversion) -> dict[str, Any]:
    """Nested dicts of bare values, with the tensors left as they are, or as lists or arrays."""
    if conversion not in _CONVERSIONS:
        raise ArgumentError(f"expected convert_tensors as a bool or 'numpy', got {conversion!r}.")
    convert, out = _CONVERSIONS[conversion], {}
    for key, entry in node._entries.items():
        try:
            value: Any = item(entry)
            column = None if isinstance(entry, Node) else Column._of(entry, node._batch_size)
            has_numbers = column is None or column.dtype is not None
            if has_numbers and type(entry) is not Tensor and SpecMethods.has_nulls(node, key):
                raise BatchError("has nulls, which would be lost. Use decode() or fill_nulls().")
            if column is None:
                value = as_dict(value, conversion)
            elif has_numbers and isinstance(value, Tensor):
                value = convert(value)
            elif has_numbers:
                value = nest(list(map(convert, column.rows())), node._batch_size)
                value = tuple(value) if conversion == "numpy" else value
            out[key] = value
        except Exception as error:
            add_key_path(error, key)
            raise
    return out


_CONVERSIONS: dict[Conversion, Callable[[Tensor], Any]] = {
    False: lambda tensor: tensor,
    True: Tensor.tolist,
    "numpy": Tensor.numpy,
}


def _as_function(method: Callable[..., Any]) -> Callable[..., Any]:
    name = method.__name__

    def function(input: object, *args: Any, **options: Any) -> Any:
        if not isinstance(input, Node):
            raise EntryTypeError(f"torch.{name} takes a container as its first argument only.")
        # In these places torch reads a flag or an operand where the method reads dims.
        if name in ("std", "var") and any(isinstance(arg, bool) for arg in args):
            raise ArgumentError(f"give torch.{name} its correction and keepdim as keywords.")
        if name in ("max", "min") and args and isinstance(args[0], (Tensor, Node)):
            return getattr(MathsMethods, f"{name}imum")(input, *args, **options)
        return method(input, *args, **options)

    return function


# These functions of torch mean what the methods of their names do. `select` and `empty` do not.
_FUNCTIONS = {
    CompatMethods: "sin cos tan tanh sigmoid sign floor ceil round reciprocal log1p expm1 "
    "sin_ cos_ tan_ tanh_ sigmoid_ floor_ ceil_ round_ reciprocal_ log1p_ expm1_ "
    "tensor_split detach_",
    MathsMethods: "add sub mul div pow neg abs exp log sqrt lerp clamp clamp_min clamp_max "
    "maximum minimum isnan isfinite neg_ abs_ exp_ log_ sqrt_ clamp_ clamp_min_ clamp_max_",
    ReductionMethods: "sum mean prod std var amax amin max min all any logsumexp softmax",
    ShapeMethods: "reshape unflatten transpose movedim repeat_interleave flip roll narrow "
    "index_select masked_select chunk",
    ApplyMethods: "masked_fill zero_ detach",
    SizeMethods: "numel",
}
HANDLERS.update(
    (getattr(torch, name), _as_function(getattr(owner, name)))
    for owner, names in _FUNCTIONS.items()
    for name in names.split()
)


def _cast(node: N, dtype: torch.dtype) -> N:
    """A new container even if no dtype changes, as in tensordict."""
    out = PlacementMethods.to(node, dtype)  # type: ignore[type-var]
    return shallow_copy(node) if out is node else out
