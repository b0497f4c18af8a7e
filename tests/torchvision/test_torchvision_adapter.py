"""PerSample, and batches for detection models."""

import pickle

import described
import hiding
import pytest
import torch
from batches import each_form, each_ndim
from manual import ROOT, run_page
from torch import Tensor, nn
from torchvision import tv_tensors
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.rpn import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign
from torchvision.transforms import v2
from torchvision.tv_tensors import BoundingBoxes, Image, Mask

from tdinterop import (
    NonTensorData,
    RaggedTensor,
    TensorClass,
    TensorDict,
    UnbatchedTensor,
    collate,
)
from tdinterop.adapters.torchvision import PerSample, from_detection, to_detection
from tdinterop.testing import assert_close


class Photo(TensorClass):
    labels: Tensor
    image: Tensor
    boxes: BoundingBoxes | None = None
    masks: Mask | None = None
    name: str | None = None
    weights: UnbatchedTensor | None = None
    source: str | None = None


def build(form, batch_size=(), **entries):
    return (TensorDict if form == "TensorDict" else Photo)(**entries, batch_size=batch_size)


def sample(i, count, width=48):
    """The labels come first, where a transform could take them for pixels."""
    pixels = torch.rand(3, 32, width, generator=torch.Generator().manual_seed(i))
    boxes = torch.tensor([[2.0 + 9 * j, 4 + i, 8, 12] for j in range(count)]).view(count, 4)
    return {
        "labels": 1 + torch.arange(count) % 2,
        "image": Image(pixels),
        "boxes": BoundingBoxes(boxes, format="XYWH", canvas_size=(32, width)),
        "masks": Mask((pixels[:1] > 0.5).expand(count, -1, -1).to(torch.uint8)),
        "name": f"photo {i}",
    }


def photos(form, counts=(2, 0, 3, 1), widths=(48, 40, 36, 48)):
    samples = [sample(i, *sizes) for i, sizes in enumerate(zip(counts, widths, strict=True))]
    batch = collate([build(form, **one) for one in samples])
    batch["weights"], batch["source"] = UnbatchedTensor(torch.ones(5, 5)), NonTensorData("camera")
    return batch, samples


def assert_rows(batch, samples):
    for row, expected in zip(batch.reshape(-1), samples, strict=True):
        assert row["name"] == expected["name"]
        for key in ["labels", "image", "boxes", "masks"]:
            assert (type(row[key]), vars(row[key])) == (type(expected[key]), vars(expected[key]))
            assert torch.equal(row[key], expected[key])


@each_form
@pytest.mark.parametrize("way", ["sample", "batch", "per sample"])
def test_boxes_follow_a_flip_and_a_resize(form, way):
    corners = [[2.0, 4, 20, 30], [10, 10, 40, 28]]
    boxes = BoundingBoxes(corners, format="XYXY", canvas_size=(32, 48))
    data = build(form, labels=torch.arange(2), image=Image(torch.rand(3, 32, 48)), boxes=boxes)
    data = data if way == "sample" else collate([data, data])
    transform = v2.Compose([v2.RandomHorizontalFlip(1), v2.Resize((16, 24))])
    out = (PerSample(transform) if way == "per sample" else transform)(data)
    assert type(out) is type(data)
    for row in out.reshape(-1):
        assert row["boxes"].tolist() == [[14, 2, 23, 15], [4, 5, 19, 14]]
        assert (row["boxes"].canvas_size, row["labels"].tolist()) == ((16, 24), [0, 1])


@each_form
class TestPerSample:
    @each_ndim
    @pytest.mark.parametrize("widths", [(48,) * 4, (48, 40, 36, 48)], ids=["dense", "ragged"])
    @pytest.mark.parametrize("counts", [(3,) * 4, (2, 0, 3, 1)], ids=["even", "uneven"])
    def test_it_equals_a_loop_over_dicts(self, form, ndim, widths, counts):
        steps = [v2.RandomCrop(14), v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes()]
        transform, (batch, samples) = v2.Compose(steps), photos(form, counts, widths)
        batch = batch if ndim == 1 else batch.reshape(2, 2).rename("a", "b")
        torch.manual_seed(0)
        out = PerSample(transform)(batch)
        torch.manual_seed(0)
        assert_rows(out, [transform(one) for one in samples])
        assert_rows(batch, samples)
        assert (type(out), out.batch_size, out.names) == (type(batch), batch.shape, batch.names)
        assert (type(out["image"]), out["image"].shape[ndim:]) == (Image, (3, 14, 14))
        assert sum(out["boxes"].lengths.flatten()) < sum(counts)
        assert_close(out.select("weights", "source"), batch.select("weights", "source"))

    def test_images_of_different_sizes_stay_ragged(self, form):
        batch, samples = photos(form)
        flip = v2.RandomHorizontalFlip(1)
        out = pickle.loads(pickle.dumps(PerSample(flip)))(batch)
        assert isinstance(out["image"], RaggedTensor)
        assert_rows(out, [flip(one) for one in samples])

    @pytest.mark.parametrize("shape", [(3, 4, 6), (4, 6)], ids=["colour", "grey"])
    def test_a_named_plain_image_flips_by_row_and_labels_stay(self, form, shape):
        torch.manual_seed(0)
        image, labels = torch.rand(shape).expand(16, *shape), torch.rand(16, 4, 6)
        batch = build(form, [16], labels=labels, image=image)
        out = PerSample(v2.RandomHorizontalFlip(), image="image")(batch)
        flipped = [torch.equal(row, image[0].flip(-1)) for row in out["image"]]
        kept = [torch.equal(row, image[0]) for row in out["image"]]
        assert 0 < sum(flipped) == 16 - sum(kept) < 16
        assert type(out["image"]) is type(batch["image"]) is Tensor
        assert torch.equal(out["labels"], labels)

    def test_an_unmarked_image_is_refused(self, form):
        batch = build(form, [2], labels=torch.arange(2), image=torch.rand(2, 3, 4, 4))
        with pytest.raises(TypeError, match=r"\['labels', 'image'\].*image="):
            PerSample(v2.RandomHorizontalFlip())(batch)
        with pytest.raises(TypeError, match="entry 'labels': expected an image"):
            PerSample(v2.RandomHorizontalFlip(), image="labels")(batch)

    def test_a_single_sample_and_an_empty_batch(self, form):
        flip, one = v2.RandomHorizontalFlip(1), sample(0, 2)
        out = PerSample(flip)(build(form, **one))
        assert out.batch_size == ()
        assert_rows(out, [flip(one)])
        empty = photos(form)[0][:0]
        assert_close(PerSample(flip)(empty), empty)


def test_several_nested_images_share_a_draw_and_keep_gradients():
    x = torch.rand(4, 3, 8, 8, requires_grad=True)
    batch = TensorDict(left=x, views={"right": 2 * x}, batch_size=[4], device="cpu")
    out = PerSample(v2.RandomCrop(4), image=["left", ("views", "right")])(batch)
    assert torch.equal(2 * out["left"], out["views", "right"])
    assert out.device == batch.device
    out["left"].sum().backward()
    assert x.grad.sum() == 4 * 3 * 4 * 4


@pytest.mark.parametrize("chain", [v2.Compose, lambda steps: nn.Sequential(*steps)])
def test_images_may_not_lose_their_mark_midway(chain):
    with pytest.raises(ValueError, match="Put ToPureTensor last"):
        PerSample(chain([v2.ToPureTensor(), v2.RandomHorizontalFlip()]))


def detector():
    torch.manual_seed(0)
    backbone = nn.Conv2d(3, 4, 4, stride=4)
    backbone.out_channels = 4
    return MaskRCNN(
        backbone,
        num_classes=3,
        min_size=32,
        max_size=48,
        rpn_anchor_generator=AnchorGenerator(((8, 16),), ((1.0,),)),
        box_roi_pool=MultiScaleRoIAlign(["0"], 3, 1),
        mask_roi_pool=MultiScaleRoIAlign(["0"], 4, 1),
        box_batch_size_per_image=16,
        box_detections_per_img=4,
    )


@each_form
class TestDetection:
    def test_a_step_equals_one_on_lists_and_dicts(self, form):
        (batch, samples), model = photos(form), detector()
        by_hand = [v2.ConvertBoundingBoxFormat("XYXY")(one) for one in samples]
        torch.manual_seed(1)
        expected = model([one["image"] for one in by_hand], by_hand)
        torch.manual_seed(1)
        losses = model(*to_detection(batch))
        torch.testing.assert_close(losses, expected)
        before = model.backbone.weight.clone()
        sum(losses.values()).backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        assert not torch.equal(model.backbone.weight, before)

    def test_an_evaluation_comes_back_by_row(self, form):
        images, targets = to_detection(photos(form)[0].exclude("boxes"))
        assert targets is None
        with torch.no_grad():
            outputs = detector().eval()(images)
        out = from_detection(outputs, images)
        assert out.batch_size == (4,)
        assert all(isinstance(entry, RaggedTensor) for entry in out.values())
        for row, expected, image in zip(out, outputs, images, strict=True):
            assert len(row["scores"]) > 0
            assert row["boxes"].canvas_size == image.shape[-2:]
            assert all(torch.equal(row[key], expected[key]) for key in expected)

    def test_other_entries_ride_along(self, form):
        target = to_detection(photos(form)[0])[1][2]
        assert (target["name"], target["source"]) == ("photo 2", "camera")
        assert target["boxes"][0].tolist() == [2, 6, 10, 18]


@pytest.mark.parametrize("marked", [False, True], ids=["plain", "KeyPoints"])
def test_nested_objects_key_points_and_named_keys(marked):
    objects = {"bbox": torch.tensor([[1, 2, 3, 4]] * 2), "kind": sample(0, 2)["labels"].int()}
    if not marked:
        objects["keypoints"] = torch.tensor([[[5.0, 5, 1]] * 3] * 2)
    elif hasattr(tv_tensors, "KeyPoints"):
        objects["at"] = tv_tensors.KeyPoints(torch.full((2, 3, 2), 5.0), canvas_size=(32, 48))
    else:
        pytest.skip("this torchvision has no KeyPoints")
    batch = collate([{"pixels": torch.rand(3, 32, 48), "objects": objects}])
    keys = {"image": "pixels", "boxes": ("objects", "bbox"), "labels": ("objects", "kind")}
    (target,) = to_detection(batch, **keys)[1]
    assert (target["boxes"].dtype, target["labels"].dtype) == (torch.float32, torch.int64)
    assert target["keypoints"].tolist() == [[[5, 5, 1]] * 3] * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": torch.arange(3)}, "'labels', row 0: expected one for each of 2 boxes, got 3"),
        ({"labels": torch.rand(2)}, "expected integer classes"),
        ({"image": Image(torch.rand(3, 8, 8))}, r"'boxes', row 0: expected the image's size"),
        ({"depth": Image(torch.rand(1, 32, 48))}, "could be the image. Pass image="),
        ({"labels": None}, "Pass labels="),
        ({"image": None}, "Name it with image="),
    ],
)
def test_targets_that_do_not_fit_are_refused(change, message):
    entries = {key: value for key, value in (sample(0, 2) | change).items() if value is not None}
    with pytest.raises((KeyError, ValueError), match=message):
        to_detection(collate([entries]))


def test_no_detections_and_no_images():
    nothing = {"boxes": torch.zeros(0, 4), "scores": torch.zeros(0)}
    assert from_detection([nothing] * 2)["boxes"].lengths.tolist() == [0, 0]
    assert from_detection([]).batch_size == (0,)


def test_losses_are_no_predictions():
    with pytest.raises(TypeError, match=r"model\.eval"):
        from_detection({"loss": torch.zeros(())})


def test_the_manual_runs(tmp_path):
    assert run_page(ROOT / "docs" / "adapters" / "torchvision.md", tmp_path) == []


def test_per_sample_keeps_specs_and_nulls():
    ids = torch.arange(4)
    batch = described.make(ids).set(
        "image", torch.ones(4, 3, 4, 4), spec=described.METRES, valid=ids > 0
    )
    out = PerSample(v2.Resize(2), image="image")(batch)
    assert (out.spec("image"), out.valid("image").tolist()) == (
        described.METRES,
        (ids > 0).tolist(),
    )
    described.check(out.exclude("image"), ids)


@each_form
@pytest.mark.filterwarnings("ignore:The transform `ToTensor")
@pytest.mark.parametrize("way", ["lambda", "pil"])
@pytest.mark.parametrize(
    "nest", [v2.Compose, lambda s: nn.Sequential(*s), lambda s: v2.RandomApply(nn.ModuleList(s), 1)]
)
def test_a_step_that_unmarks_the_image_leaves_the_labels_alone(form, way, nest):
    labels, image = torch.arange(32).view(2, 4, 4), (torch.rand(2, 3, 8, 8) > 0.5).float()
    flip = v2.RandomHorizontalFlip(1)
    steps = [v2.Lambda(lambda x: x * 1, Image), flip]
    if way == "pil":
        steps = [v2.ToPILImage(), flip, flip, v2.ToTensor(), flip]
    batch = build(form, [2], labels=labels, image=Image(image))
    out = PerSample(v2.Compose([nest(steps)]))(batch)
    assert torch.equal(out["labels"], labels)
    assert torch.equal(out["image"], image.flip(-1))


def test_a_step_that_drops_the_image_is_refused():
    steps = v2.Compose([lambda row: row.exclude("image"), v2.RandomHorizontalFlip()])
    with pytest.raises(TypeError, match="could take the labels"):
        PerSample(steps)(TensorDict(sample(0, 1)))


def test_channels_last_is_refused():
    with pytest.raises(ValueError, match=r"'image'.*movedim"):
        PerSample(v2.Resize(4), image="image")(TensorDict(image=torch.zeros(8, 10, 3)))


def test_fields_may_hide_methods():
    image, boxes = torch.arange(8.0).view(2, 1, 2, 2), torch.tensor([[[0.0, 0, 1, 1]]] * 2)
    td = hiding.make([0, 1], image=image, boxes=boxes, labels=torch.tensor([[3], [4]]))
    flipped = PerSample(v2.RandomHorizontalFlip(1), "image")(td)
    assert_close(flipped, td.copy().update(image=image.flip(-1)))
    _, targets = to_detection(td)
    assert targets[1]["labels"].tolist() == [4]
    assert targets[1]["inner.column"] == td.inner.column[1]
