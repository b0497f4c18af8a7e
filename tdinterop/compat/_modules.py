"""What `tensordict.nn` has beyond `tdinterop.nn`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tdinterop import _tensordict, nn
from tdinterop._errors import ArgumentError, warn
from tdinterop._keys import Key, Path
from tdinterop._methods.placement import Device
from tdinterop._tree.node import Node
from tdinterop.compat._containers import TensorDict, jagged
from tdinterop.compat._objects import StandIn


class TensorDictBase(TensorDict):
    """For `isinstance`, any TensorDict or TensorDictParams. A TensorClass is neither."""

    __slots__ = ()
    _stands_for = (_tensordict.TensorDict, nn.TensorDictParams)


class _NewOutputs(nn.TensorDictModuleBase, metaclass=StandIn):
    """With `inplace=False`, the new container is read as tensordict's is too."""

    inplace: Any

    def forward(self, *args: Any, **inputs: Any) -> Any:
        result = super().forward(*args, **inputs)
        is_new = self.inplace is not True and inputs.get("tensordict_out") is None
        return TensorDict(result) if is_new and isinstance(result, TensorDict) else result


class TensorDictSequential(_NewOutputs, nn.TensorDictSequential):
    """`tdinterop.nn.TensorDictSequential`."""

    _stands_for = nn.TensorDictSequential


class TensorDictModule(_NewOutputs, nn.TensorDictModule):
    """`tdinterop.nn.TensorDictModule`, with two more keywords.

    Args:
        out_to_in_map: Whether a mapping as `in_keys` goes from arguments to keys, or back.
        strict: Has no effect: a missing input is always an error.
    """

    _stands_for = nn.TensorDictModule

    def __init__(
        self,
        module: Callable[..., Any],
        in_keys: Any,
        out_keys: Any,
        *,
        out_to_in_map: bool | None = None,
        strict: bool = False,
        **options: Any,
    ) -> None:
        if out_to_in_map is False and isinstance(in_keys, Mapping):
            if len(set(in_keys.values())) < len(in_keys):
                raise ArgumentError(f"expected one key for each argument, got {in_keys}.")
            in_keys = {argument: key for key, argument in in_keys.items()}
        super().__init__(module, in_keys, out_keys, **options)

    def _read(self, batch: Node, path: Path) -> Any:
        return jagged(super()._read(batch, path))


class CudaGraphModule:
    """Calls a function or a module as it is. The results are those of a graph, but not the speed.

    No graph is recorded, so `warmup` and `device` have no effect.
    """

    def __init__(
        self,
        module: Callable[..., Any],
        warmup: int = 2,
        in_keys: Sequence[Key] | None = None,
        out_keys: Sequence[Key] | None = None,
        device: Device | None = None,
    ) -> None:
        warn(
            "tdinterop's CudaGraphModule records no graph, and calls the function each time. "
            'For CUDA graphs, use torch.compile(mode="reduce-overhead").'
        )
        self.module = module
        self.in_keys = getattr(module, "in_keys", None) if in_keys is None else in_keys
        self.out_keys = getattr(module, "out_keys", None) if out_keys is None else out_keys

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the function."""
        return self.module(*args, **kwargs)
