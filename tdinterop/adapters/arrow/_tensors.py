"""Ray's tensor types, which are read whether or not Ray is imported."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from tdinterop import Column, Spec
from tdinterop.adapters._tables import Mask, as_numpy
from tdinterop.adapters.arrow import _arrays as arrays

_FIXED = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_VARIABLE = "ray.data.arrow_variable_shaped_tensor"


def _extension(field: pa.Field) -> tuple[str, bytes]:
    """A type's name and parameters. Those of one that pyarrow does not know are metadata."""
    if isinstance(field.type, pa.ExtensionType):
        return field.type.extension_name, field.type.__arrow_ext_serialize__()
    metadata = field.metadata or {}
    name = metadata.get(b"ARROW:extension:name", b"").decode(errors="replace")
    return name, metadata.get(b"ARROW:extension:metadata", b"")


def shape_of(field: pa.Field) -> list[int | None] | None:
    """The shape of each row's tensor, with None where it varies. None for any other field."""
    if not (field.metadata or isinstance(field.type, pa.ExtensionType)):
        return None
    name, parameters = _extension(field)
    if name not in (*_FIXED, _VARIABLE):
        return None
    if isinstance(field.type, pa.ExtensionType):
        return list(field.type.shape)
    try:
        return [None] * json.loads(parameters) if name == _VARIABLE else json.loads(parameters)
    except ValueError:
        raise ValueError("Ray has pickled this tensor's shape. Read it with Ray.") from None


def item_type(field: pa.Field) -> pa.DataType:
    """The type of the items in one of Ray's tensors."""
    kind = arrays.unwrap_type(field.type)
    return arrays.innermost(kind.field("data").type if pa.types.is_struct(kind) else kind)


class Uneven:
    """Reads tensors of any shapes, which are a struct of each one's data and shape."""

    def __init__(self, ndim: int, spec: Spec) -> None:
        self.ndim, self.spec = ndim, spec

    def read(self, array: pa.Array, copy: bool) -> Column:
        """Ragged rows, in memory of their own."""
        array = arrays.unwrap(array)
        data, shapes = array.flatten()
        ranks, flat = arrays.split_list(shapes)
        valid, items = arrays.validity(data), arrays.split_list(data)[1]
        shown = np.ones(len(array), bool) if valid is None else valid
        if (ranks != shown * self.ndim).any():
            raise ValueError(f"expected {self.ndim} sizes in each shape, as its type says.")
        sizes = np.zeros((len(array), self.ndim), np.int64)
        sizes[shown] = arrays.numbers(flat).reshape(-1, self.ndim)
        values = torch.from_numpy(arrays.numbers(items).copy())
        masks: dict[str, Any] = {"valid_rows": valid, "valid_items": arrays.validity(items)}
        return Column(values, sizes=sizes, spec=self.spec, **masks)


def to_storage(column: Column, kind: pa.DataType) -> pa.Array:
    """A column's rows in the layout of Ray's tensors: `kind` is their list, or their struct."""
    assert column.values is not None
    values, sizes = as_numpy(column.values), column.sizes.numpy()
    rows: Mask | None = None
    items: Mask | None = None
    if column.has_nulls:
        rows, items = as_numpy(column.valid_rows), as_numpy(column.valid_items)
        items |= np.repeat(~rows, sizes.prod(1))
    flat = arrays.from_numbers(values, pa.from_numpy_dtype(values.dtype), items)
    if not pa.types.is_struct(kind):
        return arrays.join_list(flat, sizes.prod(1), kind, rows)
    data = arrays.join_list(flat, sizes.prod(1), kind.field(0).type)
    ranks = np.full(len(sizes), sizes.shape[1])
    shapes = arrays.join_list(pa.array(sizes.reshape(-1)), ranks, kind.field(1).type)
    return arrays.join_struct(list(zip(kind, (data, shapes), strict=True)), len(sizes), rows)


def follow(column: Column, field: pa.Field) -> pa.Array | None:
    """The column in the type of Ray's that it came from, if it still fits that."""
    shape = shape_of(field)
    if shape is None or column.values is None or (column.spec and column.spec.logical):
        return None
    own = list(column.shape[1:])
    fits = len(own) == len(shape) if None in shape else own == shape
    if not fits or column.values.is_complex() or column.valid_rows.ndim != 1:
        return None
    if pa.from_numpy_dtype(as_numpy(column.values[:0]).dtype) != item_type(field):
        return None
    return arrays.wrap(to_storage(column, arrays.unwrap_type(field.type)), field.type)
