"""A container as an xarray object."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from tdinterop import Column, Spec, TensorCollection, TensorDict
from tdinterop.adapters.xarray._arrays import Mask, decode
from tdinterop.adapters.xarray._import import from_xarray
from tdinterop.adapters.xarray._metadata import KeyInErrors, attrs_of, metadata_of
from tdinterop.adapters.xarray._storage import encoding_of

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


class _Item(NamedTuple):
    name: Any
    variable: xr.Variable
    is_coord: bool
    metadata: Mapping[str, Any]


def to_xarray(
    td: TensorCollection,
    *,
    like: TensorCollection | xr.Dataset | xr.DataArray | xr.DataTree | None = None,
) -> Any:
    """A new Dataset from any container; a DataArray or DataTree if it came from one.

    Args:
        td: The container. Nested containers that came from xarray become a tree's groups; the
            keys of any others are joined by dots.
        like: A container or xarray object with the same rows. It lends its coordinates, and the
            dims and attributes of the variables that `td` has too.

    Raises:
        TypeError: If `td` is no container, or has a ragged entry.
        ValueError: If `like` has dims in another order or other coordinates, if two entries would
            get one name, or if ints or bools of several dims have nulls.
        RuntimeError: If `like` has another number of rows.

    Examples:
        >>> import xarray as xr
        >>> data = xr.Dataset({"t2m": ("time", [1.0, 2.0], {"units": "K"})}, {"time": [6, 12]})
        >>> predicted = TensorDict(t2m=[3.0, 4.0], batch_size=[2], names=["time"])
        >>> t2m = to_xarray(predicted, like=data)["t2m"]
        >>> t2m.sel(time=12).item(), t2m.units
        (4.0, 'K')
    """
    if not isinstance(td, TensorCollection):
        raise TypeError(f"expected a container, got {type(td).__name__}. Use TensorDict(...).")
    td = TensorDict(td)  # A TensorClass may have fields in the place of methods.
    if like is not None:
        model = TensorDict(like) if isinstance(like, TensorCollection) else _model(td, like)
        _check_model(td, model, ())
        td = td.like(model)
    return _group(td, (), _batch_dims(td, [], ""), None)


def _model(td: TensorDict, like: Any) -> TensorDict:
    dims = _known_dims(td, is_top=True)
    if None in dims:
        raise ValueError(
            f"expected a name for each batch dim, to find them in like=, got {td.names}. "
            "Set td.names, or pass a container as like=."
        )
    if isinstance(like, xr.Dataset):  # It may be lazy, and far larger than what it lends.
        unused = [name for name in like.data_vars if isinstance(name, str) and name not in td]
        kept = like.drop_vars(unused)
        like = kept if set(dims) <= set(kept.dims) else like
    return from_xarray(like, dims, copy=False)


def _check_model(td: TensorDict, model: TensorDict, path: tuple[str, ...]) -> None:
    """Refuse to label values with dims or coordinates that they are known not to have."""
    specs = {key: model.spec(key) or Spec() for key, _ in model.items()}
    if td.batch_size != model.batch_size and not path:
        raise RuntimeError(
            f"to_xarray: expected like= to have the batch size {list(td.batch_size)}, got "
            f"{list(model.batch_size)}. Select the same rows in it."
        )
    lent = [spec for key, spec in specs.items() if key not in td and spec.role != "data"]
    lent_dims = {dim for spec in lent for dim in metadata_of(spec).get("dims", ())}
    for key, spec in specs.items():
        mine, theirs, name = td.get(key), model.get(key), (*path, key) if path else key
        if isinstance(mine, TensorCollection) and isinstance(theirs, TensorCollection):
            _check_model(TensorDict(mine), TensorDict(theirs), (*path, key))
        elif key in td and (own := td.spec(key)) is not None:
            dims, others = own.dims or (), spec.dims or ()
            if any(dim in others and others.index(dim) != i for i, dim in enumerate(dims)):
                raise ValueError(
                    f"entry {name!r}: expected like's dims {list(others)}, got {list(dims)}. "
                    "transpose() like to the same order."
                )
            is_shared = spec.role != "data" and lent_dims & set(metadata_of(spec).get("dims", ()))
            if is_shared and not np.array_equal(*(_labels(each, key) for each in (td, model))):
                raise ValueError(
                    f"entry {name!r}: expected the values that like has, since like lends other "
                    "coordinates along the same dim, got others. Select the same ones in like."
                )


def _labels(td: TensorDict, key: str) -> Any:
    value = td[key]
    return value.nan_to_num().numpy(force=True) if isinstance(value, Tensor) else value


def _known_dims(td: TensorDict, is_top: bool) -> list[Any]:
    """The batch dims' names, or None. Stacking rows leaves one unnamed, where they had lost one."""
    names = td.names
    for entry in td.values():  # A nested container may have named them already.
        if isinstance(entry, TensorCollection):
            names = [mine or theirs for mine, theirs in zip(names, entry.names, strict=False)]
    specs = {key: td.spec(key) for key, v in td.items() if not isinstance(v, TensorCollection)}
    metadata = next(filter(None, map(metadata_of, [td.spec(), *specs.values()])), None)
    if metadata:
        lost = [dim for dim in metadata["batch"] if dim not in names]
    else:  # A frame's index names its rows.
        lost = [key for key, spec in specs.items() if spec and spec.role == "index" and is_top]
    if len(lost) == names.count(None) == 1:  # Of several, nothing tells the order.
        return [name or lost[0] for name in names]
    return list(names)


def _batch_dims(td: TensorDict, above: list[Any], prefix: str) -> list[Any]:
    names = _known_dims(td, is_top=not above)
    spare = [*above, *(f"{prefix}dim_{i}" for i in range(len(above), td.ndim))]
    return [name or other for name, other in zip(names, spare, strict=True)]


def _group(td: TensorDict, path: tuple[str, ...], dims: list[Any], valid: Mask) -> Any:
    metadata, valid = metadata_of(td.spec()), _valid_rows(td, valid)
    children = {
        key: TensorDict(entry)
        for key, entry in td.items()
        if isinstance(entry, TensorCollection) and metadata_of(TensorCollection.spec(entry))
    }
    items = list(_items(td.exclude(*children) if children else td, path, dims, valid, ""))
    arrays = [item for item in items if not item.is_coord]
    used = {dim for item in items for dim in item.variable.dims}
    is_array = len(arrays) == 1 and used == set(arrays[0].variable.dims)
    if metadata.get("kind") == "DataArray" and is_array and not (children or path):
        (array,) = arrays
        coords = _dataset([item for item in items if item.is_coord]).coords
        out = xr.DataArray(array.variable, coords, name=array.name)
        out.name, out.encoding = array.name, array.variable.encoding
        return out
    dataset = _dataset(items)
    dataset.attrs, dataset.encoding = attrs_of(td.spec()), encoding_of(td.spec())
    if not (children or path or metadata.get("kind") == "DataTree"):
        return dataset
    groups = {
        key: _group(child, (*path, key), _batch_dims(child, dims, f"{key}_"), valid)
        for key, child in children.items()
    }
    return xr.DataTree(dataset, groups, metadata.get("name"))


def _valid_rows(td: TensorDict, above: Mask) -> Mask:
    """The rows where neither this container nor one above it is null; None for all of them."""
    own = td.valid().numpy(force=True) if td.has_nulls(()) else None
    return _and_masks(own, above, td.shape)


def _and_masks(valid: Mask, rows: Mask, shape: tuple[int, ...]) -> Mask:
    """One mask of `shape` from two that may lack its last dims, or be None."""
    masks = [
        m.reshape(m.shape + (1,) * (len(shape) - m.ndim)) for m in (valid, rows) if m is not None
    ]
    return np.broadcast_to(masks[0] & masks[-1], shape) if masks else None


def _items(
    td: TensorDict, path: tuple[str, ...], dims: list[Any], valid: Mask, prefix: str
) -> Iterator[_Item]:
    for key, entry in td.items():
        name: Any = prefix + key
        if isinstance(entry, TensorCollection):
            child = TensorDict(entry)
            below = _batch_dims(child, dims, f"{name}_")
            yield from _items(child, (*path, key), below, _valid_rows(child, valid), f"{name}.")
            continue
        spec = td.spec(key) or Spec()
        metadata = metadata_of(spec)
        if spec.columns and "pandas" in spec.source:
            spec = spec.replace(dims=None)  # Every group of a frame has the same name for its own.
        with KeyInErrors(*path, key):
            variable = _variable(td, key, spec, dims, valid, name)
        # A key that was renamed since the import is the name that the user wants.
        name = spec.label if metadata.get("key") == name else name
        yield _Item(name, variable, spec.role != "data", metadata)
        if spec.columns and variable.ndim:
            dim, labels = variable.dims[-1], np.fromiter(spec.columns, object)
            yield _Item(dim, xr.Variable((dim,), labels), True, {})


def _variable(
    td: TensorDict, key: str, spec: Spec, batch: list[Any], rows: Mask, name: str
) -> xr.Variable:
    column, metadata = td.column(key), metadata_of(spec)
    if not column.follows_rows:
        batch, rows = [], None
    array, valid = _read(column, td[key], len(batch), metadata)
    valid = _and_masks(valid, rows, array.shape)
    extra = range(array.ndim - len(batch))
    dims = [*batch, *([f"{name}_dim_{i}" for i in extra] if spec.dims is None else spec.dims)]
    if len(dims) != array.ndim or len(set(dims)) != len(dims):
        raise ValueError(
            f"expected one name for each dim of the shape {list(array.shape)}, got {dims}. "
            "Set td.names, or give it a spec with other dims."
        )
    for dim in _expanded_dims(batch, spec):
        axis = dims.index(dim)
        if not array.shape[axis] and dim in metadata["batch"]:
            raise ValueError(
                f"it was expanded along {dim!r}, which is empty now, so its values are gone. "
                "exclude() it, or keep a row."
            )
        if _is_constant(array, axis) and (valid is None or _is_constant(valid, axis)):
            first: Any = (*[slice(None)] * axis, 0, ...)
            array, valid = array[first], None if valid is None else valid[first]
            dims.remove(dim)
    order = _ordered(dims, metadata)
    axes = [dims.index(dim) for dim in order]
    valid = None if valid is None else valid.transpose(axes)
    values = decode(array.transpose(axes).copy(), valid, spec)
    # Without fastpath, xarray infers a type for objects again, and makes NaN of None.
    as_is = bool(metadata) and isinstance(values, np.ndarray) and values.dtype == object
    return xr.Variable(order, values, attrs_of(spec), encoding_of(spec, values), fastpath=as_is)


def _read(column: Column, value: Any, rank: int, metadata: Mapping[str, Any]) -> tuple[Any, Mask]:
    """An entry as an array, and a mask if it has nulls. `value` is the entry as `td[key]`."""
    if column.is_ragged:
        raise TypeError("xarray has no ragged variables. Use padded() first, or exclude() it.")
    is_numeric = column.dtype is not None
    if is_numeric:
        if value.is_floating_point() and value.dtype not in _NUMPY_FLOATS:
            value = value.float()  # NumPy has no bfloat16 or float8, and this is exact.
        array = value.numpy(force=True)
    else:
        shape: Any = column.shape if rank else ()
        shape = (*shape[:rank], *metadata["sizes"]) if "sizes" in metadata else tuple(shape)
        flat = [value]
        for _ in shape:
            flat = [item for part in flat for item in part]
        array = np.fromiter(flat, object, len(flat)).reshape(shape)
        if not (rank or metadata) and isinstance(value, (str, int, float, complex, np.generic)):
            array = np.array(value)
    if not column.has_nulls:
        return array, None
    valid = column.valid_items.reshape(array.shape) if is_numeric else column.valid_rows
    return array, valid.numpy(force=True)


def _expanded_dims(batch: list[Any], spec: Spec) -> list[Any]:
    """The batch dims that a variable never had, and loses again unless it varies along them."""
    metadata = metadata_of(spec)
    if not metadata:
        return []
    foreign = [dim for dim in batch if dim not in metadata["dims"]]
    is_index = spec.role == "index" and metadata["dims"][0] in (*batch, *(spec.dims or ()))
    return [dim for dim in foreign if is_index or dim in metadata["batch"]]


def _is_constant(array: Any, axis: int) -> bool:
    if not array.shape[axis] or not array.strides[axis]:
        return bool(array.shape[axis])
    first = array.take([0], axis)
    return bool(((array == first) | ((array != array) & (first != first))).all())


def _ordered(dims: list[Any], metadata: Mapping[str, Any]) -> list[Any]:
    """The variable's own order. New dims take the place of the first that it lost, or go first."""
    own = metadata.get("dims", ())
    kept = [dim for dim in own if dim in dims]
    place = next((i for i, dim in enumerate(own) if dim not in dims), 0)
    return [*kept[:place], *(dim for dim in dims if dim not in own), *kept[place:]]


def _dataset(items: list[_Item]) -> xr.Dataset:
    variables: dict[Any, Any] = {item.name: item.variable for item in items}
    for name, variable, is_coord, _ in items:
        if variable is not variables[name] and not (is_coord and variables[name].equals(variable)):
            raise ValueError(f"two entries would both be called {name!r}. Use rename_key_() first.")
    # An entry that is named after a dim is a coordinate to xarray, whatever its role here.
    dims = {dim for item in items for dim in item.variable.dims}
    coords = {i.name: i.variable for i in items if i.is_coord or i.name in dims}
    for name, variable in coords.items():
        if isinstance(variable.data, pd.api.extensions.ExtensionArray):
            # Or an index is made by way of NumPy, where nullable ints are floats.
            index = pd.Index(variable.data)
            coords[name] = xr.Variable(variable.dims, index, variable.attrs, variable.encoding)
    data = {name: variable for name, variable in variables.items() if name not in coords}
    out = xr.Dataset(data, xr.Coordinates(coords, indexes={}))[list(variables)]
    for name, variable, _, metadata in items:
        if variable.ndim == 1 and variable.dims == metadata.get("dims"):
            has_index = metadata.get("indexed") and name in coords
        else:  # Its dims are new, so xarray's default holds.
            has_index = variable.dims == (name,)
        if has_index and name not in out.xindexes:
            out = out.set_xindex([name])
        elif "stacked" in metadata and name == metadata["stacked"][1][0]:
            out = _stacked(out, *metadata["stacked"])
    return out


def _stacked(data: xr.Dataset, dim: Any, levels: tuple[Any, ...], attrs: Any) -> xr.Dataset:
    """Make a MultiIndex of its levels again, or of one row's levels its tuple."""
    shapes = {data[level].dims if level in data.coords else None for level in levels}
    if shapes == {(dim,)}:
        data = data.set_xindex(levels)
    elif shapes == {()} and dim not in data.dims:
        label = tuple(data[level].expand_dims(dim).to_index()[0] for level in levels)
        data = data.assign_coords({dim: ((), np.fromiter([label], object).reshape(()))})
    else:
        return data
    data[dim].attrs.update(deepcopy(attrs))
    return data
