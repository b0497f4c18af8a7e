"""torchvision's v2 transforms row by row, and its detection models."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tdinterop import Column, RaggedTensor, TensorCollection, TensorDict, lazy_stack
from tdinterop.adapters._extras import needs_extra

with needs_extra("torchvision"):
    import PIL.Image
    from torchvision import tv_tensors
    from torchvision.transforms import v2

__all__ = ["PerSample", "from_detection", "to_detection"]

_C = TypeVar("_C", bound=TensorCollection)
_Key = str | tuple[str, ...]
_Path = tuple[str, ...]
_PIXELS = (tv_tensors.Image, tv_tensors.Video)
_CHANNELS = (1, 3, 4)
_KEY_POINTS: Any = getattr(tv_tensors, "KeyPoints", ())  # New in torchvision 0.23.


class PerSample(nn.Module):
    """Applies a v2 transform to each row of a batch, with random parameters of its own.

    Images come back dense if they are of one size, and any entry whose rows differ comes back
    ragged.

    Args:
        transform: It gets each row as a container, and returns one.
        image: The key, or a list of keys, of plain tensors that hold images; they come back plain.
            Without it the rows must hold an `Image` or a `Video`.

    Raises:
        ValueError: If `ToPureTensor` is a step other than the last.

    Examples:
        >>> from torchvision.transforms import v2
        >>> batch = collate([{"pixels": torch.rand(3, 8, width)} for width in (8, 12)])
        >>> PerSample(v2.RandomCrop(4), image="pixels")(batch)["pixels"].shape
        torch.Size([2, 3, 4, 4])
    """

    def __init__(
        self, transform: Callable[[Any], Any], image: _Key | list[_Key] | None = None
    ) -> None:
        super().__init__()
        if any(isinstance(step, v2.ToPureTensor) for step in _steps(transform)[:-1]):
            raise ValueError(
                "PerSample: after ToPureTensor, a transform could take the labels for the image. "
                "Put ToPureTensor last."
            )
        self.transform = transform
        self.image = image

    def forward(self, batch: _C) -> _C:
        """Transform the rows into a container of the same class and batch size.

        See `PerSample` for an example.

        Args:
            batch: A container with any number of batch dims, or none.

        Raises:
            TypeError: If `batch` or the transform's result is no container, or a row has no image.
            ValueError: If a plain image looks as if its channels came last.
        """
        _check_container("PerSample", batch)
        rows = [self._transform_row(row) for row in TensorCollection.reshape(batch, -1)]
        if not rows:
            return batch.copy()
        result: _C = TensorCollection.reshape(lazy_stack(rows), batch.batch_size)
        result.names = batch.names
        return result

    def _transform_row(self, row: _C) -> _C:
        named = [self.image] if isinstance(self.image, (str, tuple)) else self.image or []
        plain = {key: row[key].ndim for key in named if _is_plain_image(key, row[key])}
        for key, ndim in plain.items():
            pixels = row[key][None] if ndim == 2 else row[key]
            _set_pixels(row, key, pixels.as_subclass(tv_tensors.Image))
        image_types = _image_types(row)
        if not image_types:
            raise TypeError(
                f"PerSample: expected an Image or a Video among {_keys(_leaves(row))}, or "
                "torchvision would take the first tensor for one. Name the image with image=, "
                "or wrap it in tv_tensors.Image."
            )
        result: _C = _with_image_types(self.transform, image_types)(row)
        _check_container("PerSample's transform", result)
        for path, value in _leaves(result).items():
            is_map = isinstance(value, tv_tensors.Mask) and value.ndim == 2
            if isinstance(value, _PIXELS) or is_map:
                # Set again, so that rows which a resize has evened out stack as a dense entry.
                _set_pixels(result, path, value.as_subclass(type(value)))
        for key, ndim in plain.items():
            pixels = result[key].as_subclass(Tensor)
            _set_pixels(result, key, pixels.squeeze(0) if ndim == 2 else pixels)
        return result


def _set_pixels(row: TensorCollection, key: _Key, pixels: Tensor) -> None:
    """Store an entry's numbers under another class or shape, with its spec and its nulls."""
    old = TensorCollection.column(row, key)
    row[key] = Column(
        pixels,
        batch_size=old.batch_size,
        spec=old.spec,
        valid_rows=old.valid_rows if old.has_nulls else None,
        valid_items=old.valid_items if old.has_null_items else None,
    )


def _children(transform: Any) -> list[Any]:
    if type(transform) is nn.Sequential:
        return list(transform)
    children = getattr(transform, "transforms", None)
    return list(children) if isinstance(children, (list, tuple, nn.ModuleList)) else []


def _steps(transform: Any) -> list[Any]:
    return [step for child in _children(transform) for step in _steps(child)] or [transform]


def _image_types(row: TensorCollection) -> dict[_Path, type[Tensor]]:
    return {path: type(value) for path, value in _leaves(row).items() if isinstance(value, _PIXELS)}


def _with_image_types(
    transform: Any, image_types: dict[_Path, type[Tensor]]
) -> Callable[[Any], Any]:
    """`transform`, with the images given their classes again before each of its steps."""
    children = [_with_image_types(child, image_types) for child in _children(transform)]
    if not children:
        return functools.partial(_run_step, transform, image_types)
    if type(transform) is nn.Sequential:
        return v2.Compose(children)  # type: ignore[no-any-return]
    # A copy makes its own random choices of steps, and the caller's object stays as it is.
    wrapped: Callable[[Any], Any] = copy.copy(transform)
    vars(wrapped)["transforms"] = children
    return wrapped


def _run_step(step: Callable[[Any], Any], image_types: dict[_Path, type[Tensor]], row: Any) -> Any:
    # With no Image or Video, torchvision takes the first plain tensor for one.
    if isinstance(row, TensorCollection):
        image_types.update(_image_types(row))
        leaves = _leaves(row)
        for path, cls in image_types.items():
            if type(value := leaves.get(path)) is Tensor:
                _set_pixels(row, path, value.as_subclass(cls))
        if not any(
            isinstance(value, (*_PIXELS, PIL.Image.Image)) for value in _leaves(row).values()
        ):
            raise TypeError(
                f"PerSample: expected an image in {_keys(image_types)} before "
                f"{type(step).__name__}, which could take the labels for one. Let the step before "
                "it return an Image."
            )
    return step(row)


def _is_plain_image(key: _Key, value: Any) -> bool:
    if isinstance(value, _PIXELS):
        return False
    if not isinstance(value, Tensor) or isinstance(value, tv_tensors.TVTensor) or value.ndim < 2:
        raise TypeError(
            f"PerSample: entry {key!r}: expected an image of shape [..., H, W] in each row, got "
            f"{_describe(value)}. Give image= the key of the pixels."
        )
    if value.ndim > 2 and value.shape[-1] in _CHANNELS and value.shape[-3] not in _CHANNELS:
        raise ValueError(
            f"PerSample: entry {key!r}: expected [C, H, W] in each row, but {list(value.shape)} "
            "looks like [H, W, C]. Use movedim(-1, -3); if the shape is right, wrap it in "
            "tv_tensors.Image."
        )
    return True


def to_detection(
    batch: TensorCollection,
    *,
    image: _Key | None = None,
    boxes: _Key | None = None,
    labels: _Key | None = None,
) -> tuple[list[Tensor], list[dict[str, Any]] | None]:
    """The `(images, targets)` for a detection model. With no boxes, `targets` is None.

    Boxes become XYXY floats, and plain ones are taken to be XYXY. The targets carry the other
    entries along.

    Args:
        batch: A container with one batch dim.
        image: The image's key. By default, the one `Image`, else "image" or "images".
        boxes: The boxes' key. By default, the one `BoundingBoxes`, else "boxes".
        labels: The classes' key. By default "labels" or "label", first beside the boxes.

    Raises:
        TypeError: If `batch` is no container.
        KeyError: If the image, the boxes' labels or a named entry is missing.
        ValueError: If there is not one batch dim, several entries could play one part, or the
            boxes are rotated or do not match the image's size, the labels or the masks.

    Examples:
        >>> row = {"image": torch.rand(3, 8, 8), "boxes": torch.tensor([[1, 1, 4, 4]])}
        >>> images, targets = to_detection(collate([row | {"labels": torch.tensor([2])}]))
        >>> images[0].shape, targets
        (torch.Size([3, 8, 8]), [{'boxes': tensor([[1., 1., 4., 4.]]), 'labels': tensor([2])}])
    """
    _check_container("to_detection", batch)
    if batch.batch_dims != 1:
        raise ValueError(
            f"to_detection: expected one batch dim, got {list(batch.batch_size)}. Use reshape(-1)."
        )
    images, targets = [], []
    for number, row in enumerate(batch):
        entries = _leaves(row)
        pixels = _take(entries, "image", image, tv_tensors.Image, ("image", "images"))
        if pixels is None:
            raise KeyError(
                f"to_detection: expected an image among {_keys(entries)}. Name it with image=."
            )
        images.append(pixels[1].as_subclass(Tensor))
        found = _take(entries, "boxes", boxes, tv_tensors.BoundingBoxes, ("boxes",))
        if found is not None:
            targets.append(_target(number, entries, *found, labels, images[-1]))
    return images, targets or None


def _take(
    entries: dict[_Path, Any], role: str, key: _Key | None, cls: type | None, names: Sequence[str]
) -> tuple[_Path, Any] | None:
    """Remove and return the entry that is named, else the one of this class, else of this name."""
    if key is not None:
        paths = [_path(key)]
        if paths[0] not in entries:
            raise KeyError(f"to_detection: expected {role}={key!r} among {_keys(entries)}.")
    else:
        paths = [path for path, value in entries.items() if cls and isinstance(value, cls)]
        paths = paths or [path for path in entries if path[-1] in names]
    if len(paths) > 1:
        raise ValueError(f"to_detection: any of {_keys(paths)} could be the {role}. Pass {role}=.")
    return (paths[0], entries.pop(paths[0])) if paths else None


def _target(
    number: int,
    entries: dict[_Path, Any],
    path: _Path,
    boxes: Any,
    labels: _Key | None,
    image: Tensor,
) -> dict[str, Any]:
    def refuse(at: _Path, text: str) -> ValueError:
        return ValueError(f"to_detection: entry {_keys([at])[0]!r}, row {number}: {text}")

    if not isinstance(boxes, Tensor) or boxes.ndim > 2 or boxes.shape[-1:] != (4,):
        raise refuse(path, f"expected upright boxes, [N, 4], got {_describe(boxes)}. Convert them.")
    corners = boxes.as_subclass(Tensor).reshape(-1, 4)
    corners = corners if corners.is_floating_point() else corners.float()
    if isinstance(boxes, tv_tensors.BoundingBoxes):
        if tuple(boxes.canvas_size) != image.shape[-2:]:
            raise refuse(
                path,
                f"expected the image's size {tuple(image.shape[-2:])} for a canvas, got "
                f"{boxes.canvas_size}. Transform the boxes together with the image.",
            )
        corners = v2.functional.convert_bounding_box_format(
            corners, boxes.format, tv_tensors.BoundingBoxFormat.XYXY
        )

    beside = [(*path[:-1], name) for name in ("labels", "label")]
    labels = next((key for key in beside if key in entries), None) if labels is None else labels
    found = _take(entries, "labels", labels, None, ("labels", "label"))
    if found is None:
        raise KeyError(f"to_detection: expected labels among {_keys(entries)}. Pass labels=.")
    classes = found[1]
    if not isinstance(classes, Tensor) or classes.is_floating_point() or classes.ndim > 1:
        raise refuse(found[0], f"expected integer classes, got {_describe(classes)}. Encode them.")
    target = {"boxes": corners, "labels": classes.reshape(-1).long()}
    sources = {"boxes": path, "labels": found[0]}

    for at, value in entries.items():
        # Entries beside the boxes describe the same objects, and models look for them by name.
        name = at[-1] if at[:-1] == path[:-1] else ".".join(at)
        if isinstance(value, tv_tensors.Mask) and value.ndim == 3 and name == "mask":
            name = "masks"
        if isinstance(value, _KEY_POINTS) and value.ndim == 3:
            name, value = "keypoints", nn.functional.pad(value.as_subclass(Tensor), (0, 1), value=1)
        if name in target:
            raise refuse(at, f"{_keys([sources[name]])[0]!r} is the {name!r}. exclude() one.")
        target[name] = value.as_subclass(Tensor) if isinstance(value, Tensor) else value
        sources[name] = at
    for name in ("labels", "masks", "keypoints"):
        if name in target and len(target[name]) != len(corners):
            raise refuse(
                sources[name],
                f"expected one for each of {len(corners)} boxes, got {len(target[name])}. Filter "
                "them together, as with SanitizeBoundingBoxes' labels_getter.",
            )
    return target


def from_detection(
    outputs: Sequence[Mapping[str, Tensor]], images: Sequence[Tensor] | None = None
) -> TensorDict:
    """A detection model's predictions as a batch, in which every entry is ragged.

    Args:
        outputs: What the model returns in eval mode: a dict for each image.
        images: Those that the model saw. With them, the boxes are `BoundingBoxes` on their
            canvases, and else plain XYXY tensors.

    Raises:
        TypeError: If `outputs` is no list of dicts, as the losses of training mode are not.
        ValueError: If there are more or fewer images than outputs.
        KeyError: If the dicts differ in their keys.

    Examples:
        >>> outputs = [{"boxes": torch.ones(n, 4), "scores": torch.ones(n)} for n in (2, 0)]
        >>> from_detection(outputs)["boxes"].lengths.tolist()
        [2, 0]
    """
    if isinstance(outputs, Mapping) or not all(isinstance(row, Mapping) for row in outputs):
        raise TypeError(
            "from_detection: expected a list with one dict for each image. In training mode a "
            "model returns its losses: call model.eval()."
        )
    if images is not None and len(images) != len(outputs):
        raise ValueError(f"from_detection: expected {len(outputs)} images, got {len(images)}.")
    keys = list(outputs[0]) if outputs else []
    for number, row in enumerate(outputs):
        if set(row) != set(keys):
            raise KeyError(f"from_detection: expected {keys} in row {number}, got {list(row)}.")
    columns = {key: [row[key] for row in outputs] for key in keys}
    if images is not None and "boxes" in columns:
        columns["boxes"] = [
            tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=tuple(image.shape[-2:]))
            for boxes, image in zip(columns["boxes"], images, strict=True)
        ]
    entries = {
        key: RaggedTensor.from_list(rows) if rows[0].ndim else torch.stack(rows)
        for key, rows in columns.items()
    }
    return TensorDict(entries, batch_size=[len(outputs)])


def _leaves(row: TensorCollection) -> dict[_Path, Any]:
    return {_path(key): row[key] for key in row.keys(include_nested=True, leaves_only=True)}


def _path(key: _Key) -> _Path:
    return (key,) if isinstance(key, str) else key


def _keys(paths: Iterable[_Path]) -> list[_Key]:
    return [path[0] if len(path) == 1 else path for path in paths]


def _describe(value: object) -> str:
    details = f" of {value.dtype}, {list(value.shape)}" if isinstance(value, Tensor) else ""
    return type(value).__name__ + details


def _check_container(caller: str, value: object) -> None:
    if not isinstance(value, TensorCollection):
        raise TypeError(
            f"{caller}: expected a container, got {type(value).__name__}. Use tdinterop.collate "
            "to make one from samples."
        )
