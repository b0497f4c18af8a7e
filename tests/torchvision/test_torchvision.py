"""torchvision's tensor types, and its stock v2 transforms."""

import copy
import io
import pickle

import pytest
import torch
from batches import each_form, each_ndim
from torch import Tensor
from torch.utils.data import DataLoader, default_collate
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.tv_tensors import BoundingBoxes, Image, Mask, Video

import tdinterop
from tdinterop import RaggedTensor, TensorClass, TensorDict, cat, collate, lazy_stack, stack
from tdinterop.testing import assert_close

# KeyPoints and the boxes' clamping_mode came with torchvision 0.23.
IS_RECENT = hasattr(tv_tensors, "KeyPoints")
POINT_SETS = ["boxes", "points"] if IS_RECENT else ["boxes"]
needs_key_points = pytest.mark.skipif(not IS_RECENT, reason="this torchvision has no KeyPoints")
each_point_set = pytest.mark.parametrize(
    "key", ["boxes", pytest.param("points", marks=needs_key_points)]
)


class Scene(TensorClass):
    labels: Tensor | None = None
    image: Image | None = None
    mask: Mask | None = None
    video: Video | None = None
    boxes: BoundingBoxes | None = None
    points: Tensor | None = None
    objects: TensorDict | None = None
    name: str | None = None


class Labelled(TensorClass):
    image: Tensor  # With no Image, torchvision takes the first tensor for one.
    labels: Tensor
    name: list[str]


def scene(form, entries, batch_size=()):
    return (TensorDict if form == "TensorDict" else Scene)(**entries, batch_size=batch_size)


def plain(i, count=2, size=(8, 10), keys=None):
    """Sample `i` as a dict. The labels come first, where a transform could take them for pixels."""
    pixels = torch.arange(3.0 * size[0] * size[1]).view(3, *size) / 512 + i / 16
    corners = torch.tensor([[j + i % 2, j, 3.0, 2] for j in range(count)]).view(count, 4)
    clamping = {"clamping_mode": "hard"} if IS_RECENT else {}
    entries = {
        "labels": 10 * i + torch.arange(count),
        "image": Image(pixels),
        "mask": Mask((pixels[0] * 512).long() % 5),
        "video": Video(torch.stack([pixels, pixels / 2])),
        "boxes": BoundingBoxes(corners, format="XYWH", canvas_size=size, **clamping),
    }
    if IS_RECENT:
        entries["points"] = tv_tensors.KeyPoints(corners[:, :2] + 1, canvas_size=size)
    entries["name"] = f"scene {i}"
    return {key: entries[key] for key in keys or entries}


def assert_same(actual, expected):
    """Compare a container with a dict: each value, its type and its metadata."""
    assert list(actual.keys()) == list(expected)
    for key, value in expected.items():
        if isinstance(value, dict):
            assert_same(actual[key], value)
        elif isinstance(value, Tensor):
            assert type(actual[key]) is type(value), key
            assert vars(actual[key]) == vars(value), key
            torch.testing.assert_close(actual[key], value, rtol=0, atol=0)
        else:
            assert actual[key] == value


def assert_rows(batch, form, samples):
    assert isinstance(batch, TensorDict if form == "TensorDict" else Scene)
    for row, sample in zip(batch.reshape(-1), samples, strict=True):
        assert_same(row, sample)


@pytest.fixture(params=["even", "counts differ", "sizes differ"])
def samples(request):
    counts = [2] * 4 if request.param == "even" else [2, 0, 3, 1]
    sizes = [(8, 10 + (i if request.param == "sizes differ" else 0)) for i in range(4)]
    return [plain(i, counts[i], sizes[i]) for i in range(4)]


def batch_of(form, samples, ndim=1):
    batch = collate([scene(form, sample) for sample in samples])
    return batch if ndim == 1 else batch.reshape(2, -1)


def saved_and_loaded(batch):
    file = io.BytesIO()
    torch.save(batch, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


ROW_OPERATIONS = {
    "slice": lambda x: x[1:],
    "list": lambda x: x[[1, 0, 1]],
    "mask": lambda x: x[torch.arange(len(x)) % 2 == 1],
    "new dim": lambda x: x[None],
    "flip": lambda x: x.flip(0),
    "transpose": lambda x: x.transpose(0, -1),
    "split": lambda x: x.split(1)[1],
    "cat": lambda x: torch.cat([x[1:], x]),
    "stack": lambda x: torch.stack([x, x.flip(0)], dim=1),
    "restack": lambda x: torch.stack(x.unbind(0)[::-1]),
    "clone": lambda x: x.clone(),
    "move": lambda x: x.to("cpu", non_blocking=True),
    "pickle": lambda x: pickle.loads(pickle.dumps(x[1:])),
    "save": saved_and_loaded,
    "deepcopy": copy.deepcopy,
}


@each_form
@each_ndim
class TestTypesAndMetadata:
    @pytest.mark.parametrize("name", ROW_OPERATIONS)
    def test_they_follow_their_rows(self, form, ndim, samples, name):
        batch = batch_of(form, samples, ndim)
        ids = ROW_OPERATIONS[name](torch.arange(4).view(batch.batch_size))
        out = ROW_OPERATIONS[name](batch)
        assert out.batch_size == ids.shape
        assert_rows(out, form, [samples[i] for i in ids.flatten()])

    def test_they_survive_a_cast(self, form, ndim, samples):
        def double(value):
            is_float = isinstance(value, Tensor) and value.is_floating_point()
            return value.to(torch.float64) if is_float else value

        out = batch_of(form, samples, ndim).to(torch.float64, floats_only=True)
        assert_rows(out, form, [{key: double(v) for key, v in s.items()} for s in samples])

    def test_they_survive_a_move_to_another_device(self, form, ndim, samples):
        out = batch_of(form, samples, ndim).to("meta").reshape(-1)
        for row, sample in zip(out, samples, strict=True):
            for key in ["image", "mask", "video", *POINT_SETS]:
                assert (type(row[key]), vars(row[key])) == (type(sample[key]), vars(sample[key]))
                assert (row[key].shape, row[key].is_meta) == (sample[key].shape, True)

    def test_an_assigned_row_brings_its_own(self, form, ndim):
        samples = [plain(i, keys=POINT_SETS) for i in range(4)]
        new = plain(7, count=3, size=(20, 30), keys=POINT_SETS)
        batch = batch_of(form, samples, ndim)
        batch[(0,) * ndim] = scene(form, new)
        assert_rows(batch, form, [new, *samples[1:]])


@each_form
class TestBatching:
    def test_even_images_stay_dense(self, form):
        batch = batch_of(form, [plain(i) for i in range(3)])
        assert [type(batch[key]) for key in ("image", "mask", "video")] == [Image, Mask, Video]
        assert batch["image"].shape == (3, 3, 8, 10)

    def test_a_loader_keeps_each_rows_types(self, form, samples):
        for data in [batch_of(form, samples), [scene(form, sample) for sample in samples]]:
            assert_rows(cat(list(DataLoader(data, 3))), form, samples)

    @each_point_set
    @pytest.mark.parametrize("join", [stack, lazy_stack, collate, default_collate])
    @pytest.mark.parametrize("rows", [1, 2])
    def test_point_sets_are_ragged_even_when_counts_are_equal(self, form, key, join, rows):
        samples = [plain(i, keys=[key]) for i in range(rows)]
        batch = join([scene(form, sample) for sample in samples])
        assert isinstance(batch[key], RaggedTensor)
        assert_rows(batch, form, samples)

    @each_point_set
    def test_point_sets_are_ragged_after_a_sample_gains_a_dim(self, form, key):
        sample = plain(0, keys=[key])
        batch = scene(form, sample).unsqueeze(0)
        assert isinstance(batch[key], RaggedTensor)
        assert_rows(batch, form, [sample])

    @each_point_set
    @pytest.mark.parametrize("join", [stack, collate])
    def test_each_row_keeps_its_own_canvas_size(self, form, key, join):
        samples = [plain(i, size=(8, 10 + i), keys=[key]) for i in range(3)]
        batch = join([scene(form, sample) for sample in samples])
        assert [row.canvas_size for row in batch[key].unbind()] == [(8, 10), (8, 11), (8, 12)]

    @each_point_set
    @pytest.mark.parametrize("counts", [(2, 2), (2, 3)], ids=["equal", "unequal"])
    @pytest.mark.parametrize("widths", [(10, 10), (10, 12)], ids=["one canvas", "two canvases"])
    def test_point_sets_are_ragged_in_a_container_of_objects(self, form, key, counts, widths):
        objects = [plain(i, counts[i], (8, widths[i]), ["labels", key]) for i in range(2)]
        rows = [{"objects": TensorDict(o, batch_size=[len(o[key])])} for o in objects]
        batch = batch_of(form, rows)
        assert isinstance(batch["objects", key], RaggedTensor)
        assert_rows(batch, form, [{"objects": o} for o in objects])
        assert_rows(flip(batch), form, [{"objects": flipped_points(o, key)} for o in objects])


def flip(data):
    """A flip that leaves plain tensors alone, as it does whenever there is an Image."""
    return v2.RandomHorizontalFlip(1)(Image(torch.zeros(1, 8, 10)), data)[1]


def flipped_points(objects, key):
    return objects | {key: v2.functional.horizontal_flip(objects[key])}


def seeded(transform, data):
    torch.manual_seed(0)
    return transform(data)


TRANSFORMS = {
    "flip": v2.RandomHorizontalFlip(1),
    "resize": v2.Resize((16, 12)),
    "pad": v2.Pad(2),
    "convert": v2.Compose([v2.ConvertBoundingBoxFormat("XYXY"), v2.ToDtype(torch.float64, True)]),
    "crop": v2.RandomResizedCrop(6),
    "jitter": v2.ColorJitter(0.5, 0.5),
}


@each_form
class TestTransforms:
    def test_boxes_follow_a_flipped_image_and_labels_stay(self, form):
        sample = plain(0)
        out = v2.RandomHorizontalFlip(1)(scene(form, sample))
        assert torch.equal(out["image"], sample["image"].flip(-1))
        assert out["boxes"].tolist() == [[7, 0, 3, 2], [6, 1, 3, 2]]
        assert out["labels"].tolist() == [0, 1]

    @pytest.mark.parametrize("name", TRANSFORMS)
    def test_a_sample_changes_as_a_dict_does(self, form, name):
        sample = scene(form, plain(1))
        out = seeded(TRANSFORMS[name], sample)
        assert type(out) is type(sample)
        assert_same(out, seeded(TRANSFORMS[name], plain(1)))
        assert_same(sample, plain(1))

    @pytest.mark.parametrize("name", TRANSFORMS)
    def test_a_row_of_a_batch_changes_as_a_dict_does(self, form, samples, name):
        row = batch_of(form, samples)[2]
        out = seeded(TRANSFORMS[name], row)
        assert type(out) is type(row)
        assert_same(out, seeded(TRANSFORMS[name], samples[2]))

    @each_ndim
    @pytest.mark.parametrize("name", ["flip", "resize", "pad", "convert"])
    def test_a_batch_changes_as_each_row_does(self, form, ndim, samples, name):
        batch = batch_of(form, samples, ndim)
        out = TRANSFORMS[name](batch)
        assert type(out) is type(batch)
        assert out.batch_size == batch.batch_size
        assert_rows(out, form, [TRANSFORMS[name](sample) for sample in samples])

    def test_one_random_draw_serves_the_whole_batch(self, form):
        samples = [plain(i, count=i + 1) for i in range(3)]
        out = seeded(v2.RandomCrop(6), batch_of(form, samples))
        assert_rows(out, form, [seeded(v2.RandomCrop(6), sample) for sample in samples])

    @pytest.mark.parametrize("mix", [v2.CutMix, v2.MixUp])
    @pytest.mark.parametrize("image_type", [Image, Tensor])
    def test_mixing_finds_the_images_and_the_labels(self, form, mix, image_type):
        images = torch.stack([plain(i)["image"] for i in range(4)]).as_subclass(image_type)
        columns = {"image": images, "labels": torch.tensor([2, 0, 1, 2]), "name": list("abcd")}
        batch = (TensorDict if form == "TensorDict" else Labelled)(**columns, batch_size=[4])
        out = seeded(mix(num_classes=3), batch)
        assert type(out) is type(batch)
        assert (out.batch_size, out["labels"].shape) == ((4,), (4, 3))
        assert_same(out, seeded(mix(num_classes=3), columns))


def with_an_empty_box(i=0):
    sample = plain(i, count=3, keys=["labels", "image", "boxes", "name"])
    sample["boxes"][1, 2:] = 0
    return sample


@each_form
class TestSanitizing:
    def test_a_sample_loses_the_box_and_its_label(self, form):
        sample = scene(form, with_an_empty_box())
        out = v2.SanitizeBoundingBoxes()(sample)
        assert type(out) is type(sample)
        assert out["labels"].tolist() == [0, 2]
        assert_same(out, v2.SanitizeBoundingBoxes()(with_an_empty_box()))

    @pytest.mark.parametrize("count", [1, 3], ids=["ragged labels", "dense labels"])
    def test_a_row_of_a_batch_loses_the_box_and_its_label(self, form, count):
        other = plain(0, count, keys=list(with_an_empty_box()))
        batch = batch_of(form, [other, with_an_empty_box(1)])
        out = v2.SanitizeBoundingBoxes()(batch[1])
        assert out["labels"].tolist() == [10, 12]
        assert_same(out, v2.SanitizeBoundingBoxes()(with_an_empty_box(1)))
        assert_rows(batch, form, [other, with_an_empty_box(1)])

    def test_a_container_of_objects_shrinks(self, form):
        sample = with_an_empty_box()
        objects = TensorDict(labels=sample["labels"], boxes=sample["boxes"], batch_size=[3])
        sanitize = v2.SanitizeBoundingBoxes(labels_getter=lambda s: s["objects", "labels"])
        out = sanitize(scene(form, {"image": sample["image"], "objects": objects}))
        assert out["objects"].batch_size == (2,)
        assert out["objects", "labels"].tolist() == [0, 2]
        assert out["objects", "boxes"].tolist() == [[0, 0, 3, 2], [2, 2, 3, 2]]

    def test_a_whole_batch_with_ragged_labels_is_refused(self, form):
        batch = batch_of(form, [with_an_empty_box(), plain(1, keys=list(with_an_empty_box()))])
        with pytest.raises(ValueError, match="must be a tensor"):
            v2.SanitizeBoundingBoxes()(batch)


def test_files_and_weights_only_keep_each_type_and_its_metadata(tmp_path):
    def one(size):
        sample = TensorDict(
            image=Image(torch.rand(3, 4, 4)),
            mask=Mask(torch.ones(size, 4)),
            video=Video(torch.rand(2, 3, 4, 4)),
            boxes=BoundingBoxes(torch.rand(size, 4), format="XYWH", canvas_size=(size, 9)),
        )
        if IS_RECENT:
            sample["points"] = tv_tensors.KeyPoints(torch.rand(size, 2), canvas_size=(size, 9))
        return sample

    batch = tdinterop.collate([one(1), one(2), one(3)])
    batch.save(tmp_path / "one")
    tdinterop.save_batches(batch.split(2), tmp_path / "stream", progress=False)
    torch.save(batch, tmp_path / "torch")
    assert_close(tdinterop.load(tmp_path / "one"), batch)
    assert_close(tdinterop.load(tmp_path / "stream"), batch)
    assert_close(torch.load(tmp_path / "torch", weights_only=True), batch)
