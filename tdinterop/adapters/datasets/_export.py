"""From a container to a Dataset."""

from __future__ import annotations

import io
import uuid
from typing import Any

import datasets
import pyarrow as pa
import torch
from torch import Tensor

from tdinterop import RaggedTensor, Spec, TensorCollection, TensorDict, UnbatchedTensor
from tdinterop.adapters._tables import naming
from tdinterop.adapters.arrow import _arrays as arrays
from tdinterop.adapters.arrow._reading import Path
from tdinterop.adapters.arrow._writing import flat_rows, to_table, write_column
from tdinterop.adapters.datasets._features import image_dtype, noted_feature

_NAME = "to_dataset"


def to_dataset(td: TensorCollection) -> Any:
    """A Dataset in memory that holds a copy of the container. Its batch dims are flattened."""
    rows = flat_rows(td, _NAME)
    if not rows.keys():
        raise ValueError(f"{_NAME}: a Dataset needs a column, but the container has no entries.")
    columns, features = _columns(rows, ())
    info = datasets.DatasetInfo(features=datasets.Features(features))
    # With no fingerprint, the Dataset would hash all its data.
    return datasets.Dataset(to_table(columns, len(rows)), info, fingerprint=uuid.uuid4().hex[:16])


def _columns(td: TensorCollection, path: Path) -> tuple[list[tuple[Any, Any]], dict[str, Any]]:
    columns, features = [], {}
    for key in td.keys():  # noqa: SIM118
        with naming(_NAME, (*path, key)):
            array, feature = _column(td, key, path)
            kind = datasets.Features({key: feature}).arrow_schema.field(0).type
            array = array if array.type == kind else array.cast(kind)
        columns.append((pa.field(key, kind), array))
        features[key] = feature
    return columns, features


def _column(td: TensorCollection, key: str, path: Path) -> tuple[Any, Any]:
    entry, spec = td.get(key), td.spec(key) or Spec()
    noted, labels = noted_feature(spec), None
    if isinstance(entry, TensorCollection) and entry.batch_dims == 1:
        inner = TensorCollection.to_tensordict(entry)
        columns, features = _columns(inner, (*path, key))
        array = arrays.join_struct(columns, len(td), inner.valid().numpy(force=True))
        return array, noted if _fits(noted, array) else features
    if isinstance(noted, datasets.Image) and (images := _images(td, key, noted)) is not None:
        return images, noted
    # Datasets has no such extension, so its dims become lists.
    is_tensor = "fixed_shape_tensor" in spec.source.get("arrow", {}).get("type", "")
    if spec.logical == "categorical" and all(isinstance(name, str) for name in spec.labels):
        # The codes as they are, so that -1 stays -1 and what is masked becomes None.
        labels = datasets.ClassLabel(names=list(spec.labels))
        td = _with_spec(td, key, Spec(source={} if is_tensor else spec.source))
    elif is_tensor:
        td = _with_spec(td, key, spec.replace(source={}))
    array = write_column(td, key, _NAME, path)[1]
    if _fits(noted, array):
        return array, noted
    return array, _feature(array.type, labels)


def _with_spec(td: TensorCollection, key: str, spec: Spec) -> TensorCollection:
    """The entry alone, with its masks and another spec."""
    entry, alone = td.get(key), TensorDict(batch_size=td.batch_size)
    if isinstance(entry, UnbatchedTensor) or not td.has_nulls(key):
        return alone.set(key, entry, spec=spec)
    # `valid` counts the null code as well. With the codes cleared, only the masks are left.
    probe = td.select(key).clone()
    TensorDict(codes=probe.get(key), batch_size=td.batch_size).zero_()
    rows, items = probe.valid(key, per="row"), probe.valid(key, per="item")
    is_flat = isinstance(entry, Tensor) and entry.ndim == 1
    codes = td.select(key).clone().get(key)
    return alone.set(key, codes, spec=spec, valid=rows if is_flat else (rows, items))


def _fits(feature: Any, array: Any) -> bool:
    return feature is not None and datasets.Features(x=feature).type[0].type == array.type


def _feature(kind: Any, leaf: Any = None) -> Any:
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


def _images(td: TensorCollection, key: str, feature: Any) -> Any:
    """The pixels in files that lose nothing, or None if they are no longer images."""
    entry = td.get(key)
    if not isinstance(entry, (Tensor, RaggedTensor)) or entry.dtype != image_dtype(feature):
        return None
    rows = list(zip(entry.unbind(), td.valid(key, per="row").tolist(), strict=True))
    if not all(_is_image(row) for row, valid in rows if valid):
        return None
    files = [{"bytes": _encoded(row, feature.mode)} if valid else None for row, valid in rows]
    return pa.array(files, feature.pa_type)


def _is_image(row: Any) -> bool:
    if not isinstance(row, Tensor) or row.ndim != 3 or not row.numel():
        return False
    return len(row) <= (4 if row.dtype == torch.uint8 else 1)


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
