"""One array across DLPack, in either direction."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from tdinterop import TensorDict

SCALARS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_NUMPY = (np.ndarray, np.generic)
_NARROW = {
    torch.int64: torch.int32,
    torch.uint64: torch.uint32,
    torch.float64: torch.float32,
    torch.complex128: torch.complex64,
}


def is_x64() -> bool:
    """Whether JAX has 64-bit types here and now."""
    return bool(jax.enable_x64.value)


def is_key(value: Any) -> bool:
    """Whether a value is an array of typed PRNG keys, or the shape and dtype of one."""
    typed = isinstance(value, (jax.Array, jax.ShapeDtypeStruct))
    return typed and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def to_tensor(array: Any, copy: bool) -> Tensor:
    """A JAX or NumPy array as a tensor."""
    try:
        if isinstance(array, _NUMPY):
            tensor = _from_numpy(array)
        else:
            try:
                # Agreeing on a stream takes as long as the conversion, and a CPU has none.
                tensor = from_dlpack(array.__dlpack__() if _runs_on_cpu() else array)
            except BufferError:  # It may lie on several devices.
                first = min(array.devices(), key=lambda device: device.id)
                tensor = from_dlpack(jax.device_put(array, first))
    except (AttributeError, TypeError, ValueError, RuntimeError, BufferError) as error:
        if isinstance(array, jax.core.Tracer):
            message = "is being traced. Convert it outside jit, vmap and grad."
        elif (name := str(array.dtype)).startswith("float8") and _lacks_dlpack(name):
            return to_tensor(array.view(np.uint8), copy).view(getattr(torch, name))
        else:
            message = (
                f"is an array of {array.dtype} that torch cannot take ({error}). It needs a live "
                "array in this process, of a dtype that torch has: see astype()."
            )
        raise TypeError(message) from error
    return tensor.clone() if copy else tensor


def _lacks_dlpack(name: str) -> bool:
    """Older versions of torch have float8, but can pass it on only as bytes."""
    if not (hasattr(torch, name) and hasattr(jnp, name)):
        return False
    try:
        torch.empty(0, dtype=getattr(torch, name), device="cpu").__dlpack__()
    except (RuntimeError, BufferError):
        return True
    return False


@functools.cache
def _runs_on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _from_numpy(array: Any) -> Tensor:
    if array.dtype.kind not in "biufc" or array.dtype.isbuiltin == 2:
        # Only JAX can pass on bfloat16 and its kin. It refuses strings and objects.
        return from_dlpack(jnp.array(array))
    tensor: Tensor = TensorDict(array=array)["array"]
    return tensor


def to_array(tensor: Tensor, copy: bool) -> jax.Array:
    """A tensor as a JAX array. The copy is torch's, since JAX may make its own later or never."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.dtype in _NARROW and not is_x64():
        tensor, copy = _narrowed(tensor), False
    try:
        # DLPack refuses a lazily conjugated tensor, and silently drops a lazy negation.
        if copy or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        return jnp.from_dlpack(tensor)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        name = str(tensor.dtype).removeprefix("torch.")
        if name.startswith("float8") and _lacks_dlpack(name):
            return to_array(tensor.view(torch.uint8), False).view(getattr(jnp, name))
        raise TypeError(
            f"JAX cannot take this tensor of {tensor.dtype} on {tensor.device} "
            f"({error}). It needs a dense tensor, of a dtype and on a device that JAX has."
        ) from error


def check_scalar(value: complex) -> complex:
    """A Python number as it is, if JAX can hold it."""
    tensor = scalar_tensor(value)
    if tensor.dtype in _NARROW and not is_x64():
        _narrowed(tensor)
    return value


def scalar_tensor(value: complex) -> Tensor:
    """A Python number as a 0-d tensor, exactly."""
    if type(value) is int and not -(2**63) <= value < 2**63:
        raise ValueError(f"expected an int of 64 bits, got {value}. Use a float.")
    return torch.tensor(value, dtype=SCALARS[type(value)], device="cpu")


def _narrowed(wide: Tensor) -> Tensor:
    """Floats may be rounded. Nothing may wrap round or become infinite."""
    narrow = wide.to(_NARROW[wide.dtype])
    if wide.is_floating_point() or wide.is_complex():
        lost = narrow.isinf() & ~wide.isinf()
    else:
        lost = narrow.to(wide.dtype) != wide
    if lost.any():
        first = wide.reshape(-1)[int(lost.reshape(-1).byte().argmax())].item()
        raise ValueError(
            f"expected values that fit {narrow.dtype}, since JAX is in 32-bit "
            f"mode, got {first}. Call jax.config.update('jax_enable_x64', True), or exclude() it."
        )
    return narrow
