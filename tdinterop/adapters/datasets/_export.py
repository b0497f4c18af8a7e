"""From a container to a Dataset."""

from __future__ import annotations

import io
import uuid
from typing import Any

import datasets
import pyarrow as pa
import torch
from torch import Tensor

from tdinterop import Column, Spec, TensorCollection, TensorDict
from tdinterop.adapters._tables import converting, entry_of
from tdinterop.adapters.arrow import _arrays as arrays
from tdinterop.adapters.arrow._writing import flat_rows, to_table, write_array
from tdinterop.adapters.datasets._features import image_dtype, source_feature
from tdinterop.adapters.datasets._json import write_json


def to_dataset(td: TensorCollection) -> datasets.Dataset:
    """A Dataset in memory that holds a copy of the container. Its batch dims are flattened.

    Args:
        td: Any container. An entry that came from a Dataset gets its feature back if that still
            fits, and a categorical with string labels becomes a `ClassLabel`.

    Raises:
        TypeError: If `td` is no container, or Datasets has no feature for an entry.
        ValueError: If it has no entries, or has objects that Arrow cannot hold.

    Examples:
        >>> to_dataset(TensorDict(ids=[[5, 6], [7]], text=["a b", "c"], batch_size=[2]))[1]
        {'ids': [7], 'text': 'c'}
    """
    rows = flat_rows(td, "to_dataset")
    if not rows.keys():
        raise ValueError("to_dataset: a Dataset needs a column, but the container has no entries.")
    columns, features = _columns(rows)
    info = datasets.DatasetInfo(features=datasets.Features(features))
    # With no fingerprint, the Dataset would hash all its data.
    return datasets.Dataset(to_table(columns, len(rows)), info, fingerprint=uuid.uuid4().hex[:16])


def _columns(td: TensorDict) -> tuple[list[tuple[pa.Field, pa.Array]], dict[str, Any]]:
    columns, features = [], {}
    for key in td.keys():  # noqa: SIM118
        with converting(key):
            array, feature = _column(entry_of(td, key), td.spec(key) or Spec())
            kind = datasets.Features({key: feature}).arrow_schema.field(0).type
            array = array if array.type == kind else array.cast(kind)
        columns.append((pa.field(key, kind), array))
        features[key] = feature
    return columns, features


def _column(entry: Column | TensorCollection, spec: Spec) -> tuple[pa.Array, Any]:
    """An entry's array and its feature."""
    original, labels = source_feature(spec), None
    if isinstance(entry, TensorCollection) and entry.batch_dims == 1:
        entry = TensorDict(entry)
        columns, features = _columns(entry)
        array = arrays.join_struct(columns, len(entry), entry.valid().numpy(force=True))
        return array, original if _fits(original, array) else features
    # Datasets lacks Arrow's tensor extension, so such a column is written as plain lists.
    is_tensor = "fixed_shape_tensor" in spec.source.get("arrow", {}).get("type", "")
    if isinstance(entry, Column):
        if (written := write_json(entry, original)) is not None:
            return written
        if isinstance(original, datasets.Image) and _holds_images(entry, original):
            rows = zip(entry.rows(), entry.valid_rows.tolist(), strict=True)
            files = [{"bytes": _encoded(row, original.mode)} if ok else None for row, ok in rows]
            return pa.array(files, original.pa_type), original
        if spec.logical == "categorical" and all(isinstance(name, str) for name in spec.labels):
            # The codes as plain integers, so that -1 stays -1 and what is masked becomes None.
            labels, entry = datasets.ClassLabel(names=list(spec.labels)), entry.replace(spec=None)
    array = write_array(entry, None if is_tensor else arrays.source_field(spec))
    return array, original if _fits(original, array) else _feature(array.type, labels)


def _fits(feature: Any, array: pa.Array) -> bool:
    return feature is not None and datasets.Features(x=feature).type[0].type == array.type


def _feature(kind: pa.DataType, leaf: Any = None) -> Any:
    if pa.types.is_struct(kind):
        return {field.name: _feature(field.type) for field in kind}
    if pa.types.is_large_list(kind):
        return datasets.LargeList(_feature(kind.value_type, leaf))
    if arrays.is_list(kind):
        return datasets.List(_feature(kind.value_type, leaf), getattr(kind, "list_size", -1))
    if pa.types.is_dictionary(kind):
        return _feature(kind.value_type)
    if leaf is not None:
        return leaf
    try:
        return datasets.Features.from_arrow_schema(pa.schema([("x", kind)]))["x"]
    except ValueError as error:
        raise TypeError(
            f"Datasets has no feature for {kind}. Convert the entry, or exclude() it."
        ) from error


def _holds_images(column: Column, feature: datasets.Image) -> bool:
    """Whether the rows that are not null are still pixels that a file can hold exactly."""
    if not column.follows_rows or column.dtype != image_dtype(feature):
        return False
    sizes = column.sizes[column.valid_rows.cpu()]
    channels = 4 if column.dtype == torch.uint8 else 1
    return all(len(row) == 3 and 0 not in row and row[0] <= channels for row in sizes.tolist())


def _encoded(row: Tensor, mode: str | None) -> bytes:
    import PIL.Image  # Datasets does not require it.

    pixels, file = row.permute(1, 2, 0).squeeze(2).numpy(force=True), io.BytesIO()
    image = PIL.Image.fromarray(pixels)
    if mode in ("CMYK", "YCbCr", "LAB") and PIL.Image.getmodebands(mode) == len(row):
        image = PIL.Image.frombytes(mode, image.size, pixels.tobytes())
    elif mode == "1" and len(row) == 1 and pixels.max() <= 1:
        image = PIL.Image.fromarray(pixels.astype(bool))
    elif mode in ("1", "HSV"):
        raise TypeError(f"no file of mode {mode} holds these pixels. set() the entry anew.")
    image.save(file, "PNG" if image.mode in ("1", "L", "LA", "RGB", "RGBA") else "TIFF")
    return file.getvalue()
