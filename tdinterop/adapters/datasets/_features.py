"""The reader for each feature. Arrow's types say most of it; labels and images need more."""

from __future__ import annotations

import json
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdinterop import Column, RaggedTensor, Spec
from tdinterop.adapters._tables import Mask
from tdinterop.adapters.arrow import _arrays as arrays
from tdinterop.adapters.arrow._objects import to_objects
from tdinterop.adapters.arrow._reading import (
    Fields,
    Leaf,
    Numbers,
    Objects,
    Reader,
    plan_column,
    plan_struct,
)
from tdinterop.adapters.datasets._json import LISTS, JsonReader, has_json

_ARRAYS = (datasets.Array2D, datasets.Array3D, datasets.Array4D, datasets.Array5D)
_WIDE_MODES = {"I": "int32", "I;16": "uint16", "F": "float32"}
_BYTE_MODES = ("L", "P", "LA", "RGB", "RGBA")


def plan_features(features: datasets.Features) -> Fields:
    """The reader of tables that have these features."""
    return Fields(list(features.arrow_schema), lambda field: _plan(field, features[field.name]))


def _plan(field: pa.Field, feature: Any) -> Reader | Fields:
    if isinstance(feature, dict):
        return plan_struct(field, lambda child: _plan(child, feature[child.name]))
    if isinstance(feature, datasets.Image) and feature.decode:
        return _Images(feature)
    if has_json(feature):
        return JsonReader(field, feature, arrays.to_source(field) | _to_source(feature))
    reader = plan_column(field)
    inner = _innermost(feature)
    if isinstance(inner, datasets.Value):
        return reader
    source = arrays.to_source(field) | _to_source(feature)
    if isinstance(reader, Numbers):
        if isinstance(inner, datasets.ClassLabel):
            # The names are the spec's labels alone, or a join could not unite them.
            reader.leaf = _Labels(inner.names)
        else:
            reader.spec_fields = reader.spec_fields | {"source": source}
    elif isinstance(reader, (Objects, Fields)):
        reader.spec = Spec(source=source)
    return reader


def _innermost(feature: Any) -> Any:
    return _innermost(feature.feature) if isinstance(feature, LISTS) else feature


def is_compact(feature: Any) -> bool:
    """Whether a feature takes about as much memory in a container as it does in Arrow."""
    if isinstance(feature, dict):
        return all(map(is_compact, feature.values()))
    if isinstance(feature, datasets.Value):
        return True
    if not isinstance(_innermost(feature), (datasets.Value, datasets.ClassLabel, *_ARRAYS)):
        return False
    return isinstance(plan_column(datasets.Features(x=feature).type[0]), Numbers)


def _to_source(feature: Any) -> dict[str, str]:
    return {"datasets": json.dumps(datasets.Features(feature=feature).to_dict())}


def source_feature(spec: Spec | None) -> Any:
    """The feature that an entry came from, if its Arrow type does not tell."""
    text = None if spec is None else spec.source.get("datasets")
    return None if text is None else datasets.Features.from_dict(json.loads(text))["feature"]


class _Labels(Leaf):
    """Both -1 and None are null. Only None is masked, so that each can be given back."""

    def __init__(self, names: list[str]) -> None:
        super().__init__(logical="categorical", labels=tuple(names))
        Spec(**self.meaning)  # Names that repeat are refused now, while the column is known.

    def read(self, array: pa.Array) -> tuple[NDArray[Any], Mask | None]:
        codes, valid = arrays.numbers(array), arrays.validity(array)
        codes = codes if valid is None else np.where(valid, codes, -1)
        count = len(self.meaning["labels"])
        if codes.size and not -1 <= codes.min() <= codes.max() < count:
            raise ValueError(
                f"expected labels from -1 to {count - 1}, got some from {codes.min()} to "
                f"{codes.max()}. Cast the column to plain integers."
            )
        return codes, valid


def image_dtype(feature: datasets.Image) -> torch.dtype:
    """The dtype of the feature's pixels."""
    return getattr(torch, _WIDE_MODES.get(feature.mode, "uint8"))  # type: ignore[no-any-return]


class _Images:
    """Pixels with the channels first. They are ragged, since no feature fixes their size."""

    def __init__(self, feature: datasets.Image) -> None:
        self._feature, self._spec = feature, Spec(source=_to_source(feature))

    def read(self, array: pa.Array, copy: bool) -> Column:
        blank = torch.empty(0, 0, 0, dtype=image_dtype(self._feature), device="cpu")
        rows = [blank if file is None else self._pixels(file) for file in to_objects(array)]
        images = RaggedTensor.from_list(rows) if rows else RaggedTensor.from_list([blank])[:0]
        return Column(images, spec=self._spec, valid_rows=arrays.validity(array))

    def _pixels(self, file: dict[str, Any]) -> Tensor:
        try:
            image = self._feature.decode_example(file)
        except OSError as error:
            raise ValueError(
                f"cannot decode an image ({error}). Filter it out, or cast the column to "
                "Image(decode=False)."
            ) from error
        if self._feature.mode is None and image.mode not in _BYTE_MODES:
            if image.mode.startswith(tuple(_WIDE_MODES)):
                raise ValueError(
                    f"has an image of mode {image.mode}, which uint8 cannot hold. Cast the "
                    f"column to Image(mode={image.mode[:4]!r})."
                )
            image = image.convert("L" if image.mode == "1" else "RGB")
        pixels = torch.from_numpy(np.atleast_3d(np.array(image)))
        return pixels.permute(2, 0, 1).to(image_dtype(self._feature))
