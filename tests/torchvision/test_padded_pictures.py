"""Padding pictures, with their boxes and key points."""

import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from tdinterop import Collator
from tdinterop.adapters.torchvision import PerSample


def sample(height, width, form="XYXY"):
    pixels = torch.zeros(3, height, width)
    pixels[:, 2:8, 3:12] = 1
    boxes = tv_tensors.BoundingBoxes([[3.0, 2, 12, 8]], format="XYXY", canvas_size=(height, width))
    return {
        "image": tv_tensors.Image(pixels),
        "mask": tv_tensors.Mask(pixels[0].long()),
        "boxes": v2.ConvertBoundingBoxFormat(form)(boxes),
    }


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("form", ["XYXY", "XYWH", "CXCYWH"])
def test_boxes_stay_on_their_pixels(side, form):
    collator = Collator({"image": 0, "mask": 0}, {"image": "real"}, side=side, multiple_of=32)
    batch = collator([sample(16, 30, form), sample(20, 40, form)])
    assert (batch["image"].shape, batch["mask"].shape) == ((2, 3, 32, 64), (2, 32, 64))
    assert batch["real"].sum((1, 2)).tolist() == [16 * 30, 20 * 40]
    flip = v2.Compose([v2.RandomHorizontalFlip(1.0), v2.ConvertBoundingBoxFormat("XYXY")])
    for row in PerSample(flip)(batch.exclude("real")):
        ys, xs = row["image"][0].nonzero().T
        assert row["boxes"].canvas_size == (32, 64)
        assert row["boxes"][0].tolist() == [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]


@pytest.mark.skipif(not hasattr(tv_tensors, "KeyPoints"), reason="torchvision has none yet.")
def test_key_points_move_with_a_picture_that_is_padded_on_the_left():
    samples = [
        sample(16, w) | {"points": tv_tensors.KeyPoints([[3.0, 2]], canvas_size=(16, w))}
        for w in (30, 40)
    ]
    points = Collator({"image": 0}, side="left")(samples)[0]["points"]
    assert (points.tolist(), points.canvas_size) == ([[13, 2]], (16, 40))


def test_a_picture_with_boxes_is_not_truncated():
    with pytest.raises(RuntimeError, match=r"'boxes'.*truncated"):
        Collator({"image": 0}, max_length=32, truncate=True)([sample(16, 30), sample(16, 40)])
