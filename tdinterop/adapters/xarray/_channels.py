"""Several variables as the channels of one tensor."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdinterop import Spec, TensorCollection, TensorDict, UnbatchedTensor
from tdinterop.adapters.xarray._metadata import KeyInErrors, as_names, require

_Key = str | tuple[str, ...]


class _Variable(NamedTuple):
    key: _Key
    spec: Spec
    dtype: torch.dtype
    is_static: bool
    levels: dict[Any, list[Any]]  # For each dim that becomes channels, its labels.
    grid: dict[Any, list[Any] | None]  # The same for the dims that are kept, if they have any.

    @property
    def sizes(self) -> list[int]:
        return [len(labels) for labels in self.levels.values()]


class Channels:
    """Packs variables into one `(*batch, channel, *keep)` tensor, and unpacks such a tensor.

    A variable gives one channel for each position along its other dims, such as levels. Only
    names, sizes and specs are kept, so it is small and pickles.

    Args:
        td: A container from `from_xarray` or `Windows`, or any whose specs name their dims.
        variables: Their keys, or their paths in a tree, in the order of the channels.
        keep: The dims that follow the channels. Every variable must have them.

    Attributes:
        labels: A name for each channel, such as "t2m" or "z[level=500]".

    Raises:
        KeyError: If `td` lacks a variable.
        TypeError: If one holds times, labels, objects or ragged rows.
        ValueError: If one has no names for its dims, or lacks a dim in `keep`.

    Examples:
        >>> import xarray as xr
        >>> z = (("time", "level", "x"), torch.zeros(4, 2, 3).numpy())
        >>> td = from_xarray(xr.Dataset({"z": z}, {"level": [850, 500]}), "time")
        >>> channels = Channels(td, ["z"], keep="x")
        >>> channels.labels, channels.stack(td).shape
        (['z[level=850]', 'z[level=500]'], torch.Size([4, 2, 3]))
    """

    def __init__(
        self,
        td: TensorCollection,
        variables: str | Iterable[str | tuple[str, ...]],
        keep: str | Iterable[str] = ("lat", "lon"),
    ) -> None:
        td, keys = _plain(td), as_names(variables, "variables")
        keys = tuple(_as_key(td, key) for key in keys)
        if not keys:
            raise ValueError("expected at least one variable, got none.")
        require(keys, td.keys(include_nested=True, leaves_only=True), "variable")
        self._keep = as_names(keep, "keep")
        self._variables = [self._describe(td, key) for key in keys]
        dims = self._variables[0].spec.dims or ()
        self._grid = [td[keys[0]].shape[dims.index(dim) - len(dims)] for dim in self._keep]
        self.labels = [label for variable in self._variables for label in _labels(variable)]

    def _describe(self, td: TensorDict, key: _Key) -> _Variable:
        column, spec = td.column(key), td.spec(key)
        with KeyInErrors(*_as_path(key)):
            if column.dtype is None or column.is_ragged or (spec and spec.logical):
                raise TypeError(
                    "expected plain numbers, got times, labels or objects. Leave it out."
                )
            if spec is None or spec.dims is None:
                raise ValueError(
                    "its dims have no names. Use like(), or set it with Spec(dims=...)."
                )
            require(self._keep, spec.dims, "dim")
            shape = td[key].shape
            sizes = zip(spec.dims, shape[len(shape) - len(spec.dims) :], strict=True)
            levels = {
                dim: _coordinate(td, key, dim) or list(range(size))
                for dim, size in sizes
                if dim not in self._keep
            }
            for dim, labels in levels.items():
                if labels and isinstance(labels[0], list):
                    raise ValueError(f"expected the same {dim} in all rows, got {labels!r:.200}.")
        grid = {dim: _coordinate(td, key, dim) for dim in self._keep}
        return _Variable(key, spec, column.dtype, not column.follows_rows, levels, grid)

    def stack(self, td: TensorCollection) -> Tensor:
        """A new tensor in the variables' common dtype. A static one is repeated for every row.

        See `Channels` for an example.

        Args:
            td: A container with these variables, and any batch size.

        Raises:
            KeyError: If it lacks a variable.
            ValueError: If one has other dims, sizes, levels or units, or its grid is flipped or
                rolled; or if its integers have nulls, or do not fit the common dtype.
        """
        td = _plain(td)
        keys = [variable.key for variable in self._variables]
        require(keys, td.keys(include_nested=True, leaves_only=True), "variable")
        dtype = functools.reduce(torch.promote_types, [td[key].dtype for key in keys])
        parts = []
        for variable in self._variables:
            with KeyInErrors(*_as_path(variable.key)):
                parts.append(self._pack(td, variable, dtype))
        return torch.cat(parts, td.ndim)

    def _pack(self, td: TensorDict, variable: _Variable, dtype: torch.dtype) -> Tensor:
        values, dims = td[variable.key], self._spec(td, variable).dims or ()
        batch = td.shape if td.column(variable.key).follows_rows else ()
        sizes = dict(zip((*variable.levels, *self._keep), variable.sizes + self._grid, strict=True))
        expected = (*batch, *(sizes[dim] for dim in dims))
        if values.shape != expected:
            raise ValueError(
                f"expected the shape {list(expected)}, with the dims {list(dims)} last, got "
                f"{list(values.shape)}. Make other Channels for this container."
            )
        if not values.is_floating_point():
            if td.has_nulls(variable.key):
                raise ValueError("has nulls, which would read as 0. Cast it to a float first.")
            if not _fits(values, dtype):
                raise ValueError(f"has values that {dtype} cannot hold. Use double() first.")
        rank = len(batch)
        values = values.permute((*range(rank), *(rank + dims.index(dim) for dim in sizes)))
        shape = (math.prod(variable.sizes), *self._grid)
        return values.reshape((*batch, *shape)).to(dtype).expand((*td.shape, *shape))  # type: ignore[no-any-return]

    def _spec(self, td: TensorDict, variable: _Variable) -> Spec:
        """A variable's spec in `td`, which must agree on what each channel is."""
        spec = td.spec(variable.key) if variable.key in td else None
        spec = variable.spec if spec is None or spec.dims is None else spec
        if set(spec.dims or ()) != {*variable.levels, *self._keep}:
            raise ValueError(f"expected the dims {variable.spec.dims}, got {spec.dims}.")
        for dim, labels in variable.levels.items():
            found = _coordinate(td, variable.key, dim)
            if found and found != labels:
                raise ValueError(f"expected {dim} = {labels}, got {found}. Select the same ones.")
        for dim, known in variable.grid.items():
            found = _coordinate(td, variable.key, dim)
            # Other places may be another patch. The same ones are a flipped or rolled field.
            if known and found and found != known and _is_reordered(found, known):
                raise ValueError(
                    f"expected {dim} in the order {known!r:.80}, got {found!r:.80}. Use sortby()."
                )
        units = [each.attrs.get("units") for each in (variable.spec, spec)]
        if all(isinstance(unit, str) for unit in units) and units[0] != units[1]:
            raise ValueError(
                f"expected the units {units[0]!r}, got {units[1]!r}. Convert it, or correct attrs."
            )
        return spec

    def unstack(self, tensor: Tensor, like: TensorCollection | None = None) -> TensorDict:
        """The variables in `tensor`, with their specs. Gradients pass, and no value is changed.

        So a float gets its old dtype only if that holds its values. A variable is an int, a bool
        or static again if it equals `like`'s; where `like` lacks it, if its values allow that and
        need no gradient.

        Args:
            tensor: What `stack` gives, or a prediction of that shape.
            like: A container with the same rows, for its coordinates, names and attributes.

        Raises:
            ValueError: If the tensor has another shape, or `like` other levels or units.

        Examples:
            >>> import xarray as xr
            >>> t2m = (("time", "x"), torch.zeros(4, 3).numpy(), {"units": "K"})
            >>> td = from_xarray(xr.Dataset({"t2m": t2m}), "time")
            >>> predicted = Channels(td, "t2m", keep="x").unstack(torch.ones(4, 1, 3), like=td)
            >>> to_xarray(predicted)["t2m"].dims, to_xarray(predicted)["t2m"].units
            (('time', 'x'), 'K')
        """
        shape = (len(self.labels), *self._grid)
        rank = max(tensor.ndim - len(shape), 0)
        model = TensorDict(batch_size=tensor.shape[:rank]) if like is None else _plain(like)
        if tensor.shape != (*model.shape, *shape):
            raise ValueError(
                f"expected the shape {[*model.shape, *shape]}: the batch, the channels and "
                f"{list(self._keep)}. Got {list(tensor.shape)}."
            )
        out = TensorDict(batch_size=model.shape).like(model)
        parts = tensor.split_with_sizes([math.prod(v.sizes) for v in self._variables], rank)
        for variable, part in zip(self._variables, parts, strict=True):
            with KeyInErrors(*_as_path(variable.key)):
                spec = self._spec(model, variable)
            packed = [*variable.levels, *self._keep]
            values = part.reshape((*model.shape, *variable.sizes, *self._grid))
            values = values.permute(
                (*range(rank), *(rank + packed.index(d) for d in spec.dims or ()))
            )
            out.set(variable.key, _restored(values, variable, model), spec=spec)
        return out


def _plain(td: TensorCollection) -> TensorDict:
    if not isinstance(td, TensorCollection):
        raise TypeError(f"expected a container, got {type(td).__name__}. Use from_xarray() first.")
    return TensorDict(td)


def _as_key(td: TensorDict, name: Any) -> Any:
    is_path = isinstance(name, str) and "/" in name and name not in td
    return tuple(name.strip("/").split("/")) if is_path else name


def _as_path(key: _Key) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else key


def _is_reordered(first: list[Any], second: list[Any]) -> bool:
    return not isinstance(first[0], list) and set(first) == set(second)


def _coordinate(td: TensorDict, key: _Key, dim: Any) -> list[Any] | None:
    """A dim's labels, from the variable's own group or one above; each row's, if they differ."""
    path = _as_path(key)
    for depth in reversed(range(len(path))):
        name = (*path[:depth], str(dim))
        spec = td.spec(name) if name in td else None
        if spec is not None and spec.dims == (dim,):
            rows = [td[name].tolist() if spec.calendar else td.decode(name)]
            if td.column(name).follows_rows:
                for _ in td.shape:  # Collated samples have one each.
                    rows = [row for part in rows for row in part]
            if not rows or any(row != rows[0] for row in rows):
                return rows
            return [float(f"{v:.7g}") if isinstance(v, float) else v for v in rows[0]]
    return None


def _labels(variable: _Variable) -> Iterable[str]:
    name = "/".join(_as_path(variable.key))
    for labels in itertools.product(*variable.levels.values()):
        place = ", ".join(f"{d}={label}" for d, label in zip(variable.levels, labels, strict=True))
        yield f"{name}[{place}]" if place else name


def _fits(values: Tensor, dtype: torch.dtype) -> bool:
    """Whether a cast changes no value."""
    if values.dtype == dtype:
        return True
    values = values.detach()
    back = (values if dtype.is_complex or not values.is_complex() else values.real).to(dtype)
    back = back if values.is_complex() or not back.is_complex() else back.real
    return _equal(back.to(values.dtype), values)


def _equal(first: Tensor, second: Tensor) -> bool:
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def _restored(values: Tensor, variable: _Variable, model: TensorDict) -> Any:
    """A prediction stays a float with rows, even if it happens to be all zeros or one row."""
    has_grad = variable.dtype.is_floating_point or variable.dtype.is_complex
    if has_grad and _fits(values, variable.dtype):
        values = values.to(variable.dtype)
    if has_grad and not variable.is_static:
        return values
    key, shapes = variable.key, (values.shape, values.shape[model.ndim :])
    has_original = key in model and isinstance(model[key], Tensor) and model[key].shape in shapes
    if has_original:
        is_unchanged = _equal(values, model[key].detach().to(values.device))
    else:
        is_unchanged = not values.requires_grad
    if not is_unchanged:
        return values
    values = values.to(variable.dtype) if _fits(values, variable.dtype) else values
    if not variable.is_static:
        return values
    if not model.shape.numel():  # No row is left to hold it.
        return model.get(key) if has_original and not model.column(key).follows_rows else values
    first = values[(0,) * model.ndim]
    return UnbatchedTensor(first) if _equal(values, first) else values
