"""What release 0.1.0 stored from this adapter opens for good, and joins with fresh data."""

import pytest
import torch
from release_0_1 import FORMS, stored, unpickle
from torchvision import tv_tensors
from torchvision.transforms import v2

import tdinterop
from tdinterop.adapters.torchvision import PerSample, from_detection, to_detection
from tdinterop.testing import assert_close

FOREIGN = {"transform": v2.Transform}


def samples():
    def sample(width, boxes):
        pixels = torch.arange(4 * width, dtype=torch.uint8).view(1, 4, width)
        return {
            "image": tv_tensors.Image(pixels),
            "mask": tv_tensors.Mask(pixels[0] % 2),
            "boxes": tv_tensors.BoundingBoxes(boxes, format="XYWH", canvas_size=(4, width)),
            "labels": torch.arange(len(boxes)),
        }

    return tdinterop.collate([sample(6, [[0, 0, 2, 2], [1, 1, 3, 2]]), sample(4, [[1, 0, 1, 3]])])


def dense():
    pixels = torch.arange(8.0).view(2, 1, 2, 2)
    image, video = tv_tensors.Image(pixels), tv_tensors.Video(pixels[:, None])
    return tdinterop.TensorDict(image=image, video=video, batch_size=[2])


def detections():
    boxes = [torch.tensor([[0.0, 1.0, 2.0, 3.0]]), torch.zeros(0, 4)]
    outputs = [{"boxes": b, "labels": b[:, 0].long(), "scores": b[:, 1]} for b in boxes]
    return from_detection(outputs, [torch.zeros(3, 4, 6), torch.zeros(3, 4, 4)])


def key_points():
    points = [tv_tensors.KeyPoints([[1, 2]] * n, canvas_size=(4, 6)) for n in (1, 2)]
    return tdinterop.collate([{"points": each} for each in points])


BATCHES = {"samples": samples, "dense": dense, "detections": detections}
# torchvision 0.23 added key points and gave boxes an attribute, so the release stored both kinds.
STEM = "torchvision" if hasattr(tv_tensors, "KeyPoints") else "torchvision21"
if STEM == "torchvision":
    BATCHES["key_points"] = key_points


def to_store():
    batches = {f"{STEM}_{name}": make() for name, make in BATCHES.items()}
    return {**batches, "torchvision_per_sample": PerSample(v2.RandomHorizontalFlip(1), "pixels")}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", BATCHES)
def test_it_equals_and_joins_fresh_data(name, form):
    old, fresh = stored(f"{STEM}_{name}", form), BATCHES[name]()
    assert_close(old, fresh)
    assert_close(tdinterop.cat([old, fresh]), tdinterop.cat([fresh, fresh]))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("stem", sorted({"torchvision21", STEM}))
def test_its_boxes_keep_their_meaning(stem, form):
    old = stored(f"{stem}_samples", form)
    boxes = old[1]["boxes"]
    assert (boxes.format.name, boxes.canvas_size) == ("XYWH", (4, 4))
    _, targets = to_detection(old)
    assert targets[0]["boxes"].tolist() == [[0, 0, 2, 2], [1, 1, 4, 3]]


@pytest.mark.parametrize("form", FORMS)
def test_boxes_from_before_clamping_modes_transform_and_join(form):
    old, fresh = stored("torchvision21_samples", form), samples()
    assert_close(tdinterop.cat([old, fresh]), tdinterop.cat([fresh, fresh]))
    crops = []
    for batch in (old, fresh):
        torch.manual_seed(0)
        crops.append(PerSample(v2.RandomCrop(2))(batch))
    assert_close(*crops)


def test_a_pickled_transform():
    old = unpickle("torchvision_per_sample", transform=v2.RandomHorizontalFlip(1))
    batch = tdinterop.TensorDict(pixels=torch.arange(4.0).view(2, 1, 1, 2), batch_size=[2])
    assert old(batch)["pixels"].flatten().tolist() == [1, 0, 3, 2]
