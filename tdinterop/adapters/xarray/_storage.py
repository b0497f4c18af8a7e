"""How a variable was stored, under `source["storage"]`. A join keeps the items that all share.

They are its encoding, with the items that turn values into stored numbers as one, and the dtype
if that has a width or a byte order which the spec's has not.
"""

from __future__ import annotations

import contextlib
import copy
import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from tdinterop import Spec

DTYPE = "tdinterop dtype"
_CODEC, _PACKED = "tdinterop codec", "tdinterop packing"
_NULLS = ("_FillValue", "missing_value")
_PACKING = ("dtype", "scale_factor", "add_offset", "_Unsigned", "units", *_NULLS)


def storage_of(encoding: Mapping[Any, Any]) -> dict[Any, Any]:
    """The items for an encoding."""
    storage: dict[Any, Any] = {}
    for name, value in encoding.items():
        (storage.setdefault(_PACKED, {}) if name in _PACKING else storage)[name] = _to_plain(value)
    return storage


def encoding_of(spec: Spec | None, values: Any = None) -> dict[Any, Any]:
    """A new encoding, without the packing if writing `values` with it would corrupt them."""
    encoding: dict[Any, Any] = _from_plain(spec.source.get("storage", {})) if spec else {}
    encoding.pop(DTYPE, None)
    packing = encoding.pop(_PACKED, {})
    return encoding | packing if _can_pack(values, packing) else encoding


def _can_pack(values: Any, packing: Mapping[str, Any]) -> bool:
    """xarray casts to the stored integers unchecked, so that 300 K may be read back as -1."""
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "iuf" or not values.size:
        return True
    dtype = np.dtype(packing.get("dtype", "f8"))
    if dtype.kind not in "iu":
        return True
    sign = {"true": "u", "false": "i"}.get(str(packing.get("_Unsigned")), dtype.kind)
    limits = np.iinfo(f"{sign}{dtype.itemsize}")
    nulls = [n for name in _NULLS for n in np.ravel(packing.get(name, [])) if n is not None]
    nulls = [int(n) for n in nulls if np.isfinite(n)]
    if not nulls and np.isnan(values).any():
        return False

    def packed(numbers: Any) -> Any:
        return (numbers - np.float64(packing.get("add_offset", 0))) / packing.get("scale_factor", 1)

    if "scale_factor" not in packing and np.nan_to_num(np.modf(packed(values))[0]).any():
        return False
    ends = [ufunc.reduce(values, axis=None) for ufunc in (np.fmin, np.fmax)]
    low, high = np.sort(packed(np.array(ends)).round())
    # An integer variable holds its fill value as it is, where a float one has NaN.
    taken = np.array(nulls if values.dtype.kind == "f" else []).astype(limits.dtype)
    if any(low <= null <= high and (packed(values).round() == null).any() for null in taken):
        return False
    return not (low < limits.min or high > limits.max)


def _to_plain(encoding: Any) -> Any:
    """A copy of an encoding with zarr's codecs as their settings, which save without pickle."""
    if isinstance(encoding, dict):
        return {name: _to_plain(value) for name, value in encoding.items()}
    if type(encoding) in (tuple, list):
        return type(encoding)(map(_to_plain, encoding))
    library = type(encoding).__module__.partition(".")[0]
    if library in ("zarr", "numcodecs") and hasattr(encoding, "to_dict"):
        settings = encoding.to_dict()
        if settings == {"name": "bytes"}:  # Or from_dict would give it this machine's byte order.
            settings["configuration"] = {"endian": None}
        return {_CODEC: ("zarr", settings)}
    if library == "numcodecs":
        return {_CODEC: (library, encoding.get_config())}
    return copy.deepcopy(encoding)


def _from_plain(encoding: Any) -> Any:
    """The reverse of `_to_plain`. Where zarr is not installed, a codec stays as its settings."""
    if type(encoding) in (tuple, list):
        return type(encoding)(map(_from_plain, encoding))
    if not isinstance(encoding, dict):
        return copy.deepcopy(encoding)
    if _CODEC not in encoding:
        return {name: _from_plain(value) for name, value in encoding.items()}
    library, settings = copy.deepcopy(encoding[_CODEC])
    with contextlib.suppress(ImportError):
        if library == "numcodecs":
            return importlib.import_module("numcodecs").get_codec(settings)
        registry = importlib.import_module("zarr.registry")
        return registry.get_codec_class(settings["name"]).from_dict(settings)
    return settings
