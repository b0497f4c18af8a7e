"""An xarray object as a container."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import torch
import xarray as xr
from xarray.indexes import PandasIndex, PandasMultiIndex

from tdinterop import Column, NonTensorData, Spec, TensorDict, UnbatchedTensor
from tdinterop.adapters.xarray._arrays import encode
from tdinterop.adapters.xarray._metadata import KeyInErrors, as_names, require
from tdinterop.adapters.xarray._storage import DTYPE, storage_of


def from_xarray(
    data: xr.Dataset | xr.DataArray | xr.DataTree,
    batch_dims: str | Iterable[str],
    *,
    variables: str | Iterable[Hashable] | None = None,
    copy: bool = True,
) -> TensorDict:
    """A container with an entry for each variable and coordinate, and one nested for each group.

    Args:
        data: A Dataset, DataArray or DataTree. Lazy variables are read.
        batch_dims: The dims that go first, and give the container its names. What has none of
            them is unbatched, and what has only some is an expanded view. With no batch dims the
            result is one sample, and `collate` stacks all of it.
        variables: The data variables to take, with their coordinates; for a tree, their paths.
        copy: If False, tensors share memory with `data` where they can, and write through to it.

    Raises:
        TypeError: If `data` is anything else, or has a dtype, an array or an index that a
            container cannot hold.
        ValueError: If a batch dim is unknown, or differs in size between a tree's groups.
        KeyError: If a variable is unknown.

    Examples:
        >>> import xarray as xr
        >>> data = xr.Dataset({"t2m": (("x", "time"), [[1, 2, 3], [4, 5, 6]], {"units": "K"})})
        >>> td = from_xarray(data, "time")
        >>> td.names, td[0]["t2m"].tolist(), td.spec("t2m").dims
        (['time'], [1, 4], ('x',))
    """
    if not isinstance(data, (xr.Dataset, xr.DataArray, xr.DataTree)):
        raise TypeError(f"expected a Dataset, DataArray or DataTree, got {type(data).__name__}.")
    dims = as_names(batch_dims, "batch_dims")
    groups = _groups(data)
    require(dims, [dim for group in groups.values() for dim in group.dims], "dim")
    batch = {dim: _size(dim, groups) for dim in dims}
    if variables is not None:
        groups = _selected(groups, as_names(variables, "variables"))
    if isinstance(data, xr.DataArray):
        return to_container(data, batch, copy=copy)
    nodes = {path: to_container(g, batch, copy=copy, path=path) for path, g in groups.items()}
    if isinstance(data, xr.DataTree):
        for path, node in nodes.items():
            node.set_spec(_own_spec(groups[path], "DataTree", batch, None if path else data.name))
            if path:
                nodes[()].set(path, node)
    return nodes[()]


def _groups(data: Any) -> dict[tuple[str, ...], Any]:
    """Each node's own variables, parents first. The top keeps what it inherits from above."""
    if not isinstance(data, xr.DataTree):
        return {(): data}
    return {
        () if node is data else tuple(path.split("/")): node.to_dataset(inherit=node is data)
        for path, node in data.subtree_with_keys
    }


def _size(dim: str, groups: Mapping[tuple[str, ...], Any]) -> int:
    sizes = {"/" + "/".join(path): g.sizes[dim] for path, g in groups.items() if dim in g.dims}
    if len(set(sizes.values())) > 1:
        raise ValueError(
            f"expected one size for the batch dim {dim!r}, got {sizes}. Convert each group alone."
        )
    return int(next(iter(sizes.values())))


def _selected(groups: dict[tuple[str, ...], Any], wanted: tuple[Any, ...]) -> Any:
    if isinstance(groups[()], xr.DataArray):
        require(wanted, [groups[()].name], "variable")
        return groups
    found = {
        "/".join((*path, str(name))) if path else name: (path, name)
        for path, group in groups.items()
        for name in group.variables
    }
    require(wanted, found, "variable")
    chosen = [found[name] for name in wanted]
    if len(groups) == 1:
        return {(): groups[()][list(wanted)]}
    # A parent's coordinates stay, since its children may inherit them.
    return {
        path: group.drop_vars([name for name in group.data_vars if (path, name) not in chosen])
        for path, group in groups.items()
        if not path or any(place[: len(path)] == path for place, _ in chosen)
    }


def to_container(
    data: xr.Dataset | xr.DataArray,
    batch: Mapping[str, int],
    *,
    copy: bool = True,
    path: tuple[str, ...] = (),
    index_role: str = "index",
) -> TensorDict:
    """One group's variables."""
    td = TensorDict(batch_size=list(batch.values()), names=list(batch))
    coords, indexes = data.coords.variables, dict(data.xindexes)
    found: list[tuple[Any, xr.Variable, bool]]
    if isinstance(data, xr.DataArray):
        td.set_spec(Spec(source={"xarray": {"kind": "DataArray", "batch": tuple(batch)}}))
        found = [(data.name, data.variable, False), *((n, v, True) for n, v in coords.items())]
    else:
        td.set_spec(_own_spec(data, "Dataset", batch, None))
        found = [(name, variable, name in coords) for name, variable in data.variables.items()]
    taken = {name for name, _, _ in found}
    for name, variable, is_coord in found:
        index = indexes.get(name) if is_coord else None
        if isinstance(index, PandasMultiIndex) and name == index.dim:
            continue  # Its tuples are made of its levels, which are entries.
        key, fields = name, {"role": "coordinate" if is_coord else "data"}
        with KeyInErrors(*path, str(name)):
            metadata = _index_metadata(index, coords)
            if not isinstance(name, str) or (name in coords and not is_coord):
                key = "data" if name is None else str(name)
                while key in taken:
                    key += "_"
                taken.add(key)
                metadata["key"], fields["label"] = key, name
            if index is not None and variable.dims == (name,) and (name in batch or not batch):
                fields["role"] = index_role
            # An index must not change under xarray's feet, so it is never shared.
            _put(td, key, variable, batch, fields, metadata, copy or index is not None)
    return td


def _own_spec(data: xr.Dataset, kind: str, batch: Iterable[str], name: Any) -> Spec:
    metadata = {"kind": kind, "batch": tuple(batch), "name": name}
    source = {"xarray": metadata, "storage": storage_of(data.encoding)}
    return Spec(attrs=data.attrs and deepcopy(data.attrs), source=source)


def _index_metadata(index: Any, coords: Mapping[Any, xr.Variable]) -> dict[str, Any]:
    if index is None:
        return {}
    if type(index) is PandasMultiIndex:
        return {"stacked": (index.dim, tuple(index.index.names), deepcopy(coords[index.dim].attrs))}
    if type(index) is not PandasIndex:
        raise TypeError(
            f"has a {type(index).__name__}, which cannot be rebuilt from values. "
            "Use drop_indexes() first."
        )
    return {"indexed": True}


def _put(
    td: TensorDict,
    key: str,
    variable: xr.Variable,
    batch: Mapping[str, int],
    fields: dict[str, Any],
    metadata: dict[str, Any],
    copy: bool,
) -> None:
    own, encoded = variable.dims, encode(variable)
    if len(set(own)) != len(own):
        raise ValueError(f"expected dims that differ, got {own}. Rename one of them.")
    others = [dim for dim in own if dim not in batch]
    order = [own.index(dim) for dim in (*batch, *others) if dim in own]
    sizes = tuple(encoded.array.shape[own.index(dim)] for dim in others)
    is_static = bool(batch) and len(others) == len(own)
    shape = sizes if is_static else (*batch.values(), *sizes)
    spread = (*(slice(None) if dim in own else None for dim in batch if not is_static), ...)

    def arranged(array: Any) -> Any:
        return array.transpose(order)[spread]

    entry: Any
    array, valid = arranged(encoded.array), None
    if encoded.valid is not None and not encoded.valid.all():
        if is_static:  # Only rows have masks.
            array = np.where(arranged(encoded.valid), array.astype(object), np.array(None))
        else:
            valid = torch.tensor(arranged(encoded.valid)).expand(shape).clone()
    if array.dtype.kind in "biufc":
        entry = _to_tensor(array, copy)
        entry = entry if entry.shape == shape else entry.expand(shape)
        entry = UnbatchedTensor(entry) if is_static else entry
    else:
        metadata["sizes"] = sizes  # Nested lists cannot tell them, if they are empty or hold lists.
        array = deepcopy(array) if copy and array.dtype == object else array
        array = np.broadcast_to(array, shape)
        if is_static:
            entry = NonTensorData(array.tolist())
        else:
            entry = Column(objects=array.reshape(-1).tolist(), batch_size=shape)
    metadata |= {**encoded.metadata, "dims": own, "batch": tuple(batch)}
    storage = storage_of(variable.encoding)
    if encoded.exact_dtype:
        storage[DTYPE] = encoded.exact_dtype
    attrs, source = variable.attrs, {"xarray": metadata, "storage": storage}
    fields |= encoded.fields
    spec = Spec(dims=others, attrs=attrs and deepcopy(attrs), source=source, **fields)
    td.set(key, entry, spec=spec, valid=valid)


def _to_tensor(array: Any, copy: bool) -> torch.Tensor:
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    elif copy or not _can_share(array):
        array = array.copy()
    return torch.from_numpy(array)


def _can_share(array: Any) -> bool:
    is_odd = any(step < 0 or step % array.itemsize for step in array.strides)
    return array.flags.writeable and array.flags.aligned and not is_odd
