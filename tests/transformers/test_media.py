"""Images, videos and audio stay with their rows, and reach the model as the processor made them."""

import crossing
import numpy as np
import pytest
import tiny_models as tiny
import torch
import transformers
from PIL import Image
from processes import Processes
from torch import Tensor

import tdinterop
from tdinterop import pack, unpack
from tdinterop.adapters.transformers import DataCollator, Trainer, from_encoding

RANDOM = np.random.default_rng(0)
ORDER = [2, 1, 3, 0]


def picture(height, width):
    return Image.fromarray(RANDOM.integers(0, 255, (height, width, 3), np.uint8))


def clip(frames, side):
    return RANDOM.integers(0, 255, (frames, side, side, 3), np.uint8)


def sound(seconds):
    return RANDOM.normal(size=int(16_000 * seconds)).astype("float32")


class Vision:
    """Four rows and four images, of which two rows have none."""

    def __init__(self, name):
        self.processor, self.model = getattr(tiny, name)()
        image = "<image>" if name == "llava" else "<|vision_start|><|image_pad|>"
        self.texts = [f"{image}{image} a {image} b", "b c d", f"e {image} f", "g h"]
        self.images = [[picture(16, 16), picture(8, 24), picture(8, 8)], [], [picture(24, 16)], []]
        self.videos = [[], [], [], []]
        if name == "qwen2_vl":
            self.texts[3] += " <|vision_start|><|video_pad|> a <|vision_start|><|video_pad|> b"
            self.videos[3] = [clip(2, 16), clip(4, 8)]

    def encode(self, rows, **options):
        media = {
            name: items
            for name in ("images", "videos")
            if (items := [item for row in rows for item in getattr(self, name)[row]])
        }
        options = options or {"padding": True, "return_tensors": "pt"}
        return self.processor(text=[self.texts[row] for row in rows], **media, **options)

    def data(self, **options):
        return from_encoding(self.encode(range(4), **options or {"padding": False}), self.processor)


@pytest.fixture(scope="module", params=["llava", "qwen2_vl"])
def vision(request):
    return Vision(request.param)


def assert_as_the_processor_made_it(batch, encoding):
    expected = {key: torch.as_tensor(value) for key, value in encoding.items()}
    torch.testing.assert_close({**batch}, expected, rtol=0, atol=0)


@pytest.mark.parametrize("rows", [ORDER, [1], [3, 1], [2]], ids=str)
def test_shuffled_rows_give_the_processors_batch_and_its_logits(vision, rows, tmp_path):
    vision.data().save(tmp_path / "rows.safetensors")
    data, collator = tdinterop.load(tmp_path / "rows.safetensors"), DataCollator(vision.processor)
    encoding = vision.encode(rows)
    assert_as_the_processor_made_it(collator([data[row] for row in rows]), encoding)
    batch = collator(data[rows])
    assert_as_the_processor_made_it(batch, encoding)
    assert torch.equal(vision.model(**batch).logits, vision.model(**encoding).logits)


def test_rows_that_were_padded_or_encoded_one_by_one(vision):
    collator, expected = DataCollator(vision.processor), vision.encode(ORDER)
    padded = vision.data(padding=True, return_tensors="pt")
    assert_as_the_processor_made_it(collator(padded[ORDER]), expected)
    parts = [from_encoding(vision.encode([row]), vision.processor) for row in ORDER]
    assert_as_the_processor_made_it(collator([part[0] for part in parts]), expected)
    joined = tdinterop.cat(parts, uneven="ragged", missing="null")
    assert_as_the_processor_made_it(collator(joined), expected)


@pytest.fixture(scope="module")
def ranks():
    with Processes(2) as processes:
        yield processes


def test_rows_cross_ranks_of_which_one_has_no_images(vision, ranks):
    data = vision.data()
    for gathered in ranks.run(crossing.gather_shares, [data[[1]], data[[2, 3, 0]]]):
        batch = DataCollator(vision.processor)(gathered)
        assert_as_the_processor_made_it(batch, vision.encode([1, 2, 3, 0]))


def test_counts_stand_in_for_the_processor(vision):
    counts = {"images_per_row": [3, 0, 1, 0], "videos_per_row": list(map(len, vision.videos))}
    data = from_encoding(vision.encode(range(4), padding=False), **counts)
    tdinterop.testing.assert_close(data, vision.data())
    for wrong in ([3, 0, 0, 0], [4, 0], [5, -1, 0, 0], [3.0, 0.0, 1.0, 0.0], 2):
        with pytest.raises(ValueError, match="images_per_row"):
            from_encoding(vision.encode(range(4)), images_per_row=wrong)


@pytest.mark.parametrize("rows", [range(4), [0, 1], [0]], ids=str)
def test_without_either_it_raises(vision, rows):
    with pytest.raises(RuntimeError, match="the processor, or images_per_row="):
        from_encoding(vision.encode(rows))


@pytest.mark.parametrize("text", ["<image> <image> a", "<image> a <image>"])
def test_one_token_an_image(text):
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    processor = transformers.LlavaProcessor(images, tiny.tokenizer(), patch_size=16)
    encoding = processor(text=[text, "b c"], images=[picture(16, 16)] * 2)
    assert from_encoding(encoding, processor)["pixel_values"].lengths.tolist() == [2, 0]
    with pytest.raises(RuntimeError, match="images_per_row="):
        from_encoding(encoding)


def test_an_entry_that_may_follow_rows_or_images_is_refused():
    vision = Vision("llava")
    encoding = {**vision.encode(range(4)), "num_crops": torch.ones(4)}
    with pytest.raises(RuntimeError, match="'num_crops' may have an item for each row or"):
        from_encoding(encoding, vision.processor)


def test_pairs_of_a_text_and_an_image_stay_dense():
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    processor = transformers.CLIPProcessor(images, tiny.tokenizer())
    encoding = processor(text=["a b a", "h c"], images=[picture(16, 16)] * 2)
    for options in ({}, {"processor": processor}, {"images_per_row": 1}):
        batch = DataCollator(processor)(from_encoding(encoding, **options))
        assert type(batch.get("pixel_values")) is Tensor
        assert batch["pixel_values"].shape == (2, 3, 16, 16)


def test_patches_with_one_image_a_row_and_no_processor():
    vision = Vision("qwen2_vl")
    data = from_encoding(vision.encode([2, 2]))
    assert data["image_grid_thw"].shape == (2, 3)
    assert_as_the_processor_made_it(DataCollator(tiny.tokenizer())(data), vision.encode([2, 2]))


def test_tiles_that_each_call_padded_to_its_own_number():
    images = transformers.LlavaNextImageProcessor(
        size={"shortest_edge": 8}, crop_size=8, image_grid_pinpoints=[[8, 16], [16, 16]]
    )
    vision = Vision("llava")
    vision.processor = transformers.LlavaNextProcessor(images, tiny.tokenizer(), patch_size=4)
    vision.texts[0], vision.images[0] = "<image> a <image>", [picture(8, 16), picture(4, 8)]
    parts = [from_encoding(vision.encode(rows), vision.processor) for rows in ([0, 1], [2, 0])]
    batch = DataCollator(vision.processor)(tdinterop.cat(parts, uneven="ragged")[:3])
    expected = vision.encode([0, 1, 2])
    assert torch.equal(batch["pixel_values"], expected["pixel_values"])
    assert torch.equal(batch["image_sizes"], expected["image_sizes"])


def train(model, processor, data, folder):
    trainer = Trainer(
        model,
        tiny.arguments(folder, learning_rate=0.0),
        data_collator=DataCollator(processor),
        train_dataset=data,
    )
    loss = trainer.train().training_loss
    assert trainer.evaluate(data)["eval_loss"] == pytest.approx(loss, rel=1e-5)
    return loss


def test_a_training_step(vision, tmp_path):
    data, encoding = vision.data(), vision.encode(range(4))
    data["labels"] = data["input_ids"].masked_fill(data["input_ids"].positions() == 0, -100)
    labels = encoding["input_ids"].masked_fill(encoding["attention_mask"] == 0, -100)
    expected = vision.model(**encoding, labels=labels).loss.item()
    loss = train(vision.model, vision.processor, data, tmp_path)
    assert loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("padding_free", [False, True])
def test_packs_with_images(vision, padding_free):
    packs = pack(vision.data().replace(row=torch.arange(4)), 20)
    collator = DataCollator(vision.processor, padding_free=padding_free)
    if "image_grid_thw" in packs:
        with pytest.raises(RuntimeError, match="attend to each other"):
            collator(packs)
        return
    batch = collator(packs)
    expected = [vision.model(**vision.encode([row])).logits[0] for row in unpack(packs)["row"]]
    logits = vision.model(**batch).logits[batch["input_ids"] != 0]
    torch.testing.assert_close(logits, torch.cat(expected), atol=1e-4, rtol=0)
    assert "seq_parts" not in batch


def test_whisper_with_rows_that_have_no_sound(tmp_path):
    processor, model = tiny.whisper()
    sounds = [sound(0.5), sound(0), sound(1), sound(0.2)]
    texts = ["one", "this row has text alone", "three words here", "four"]

    def encode(rows, **options):
        audio, text = [sounds[row] for row in rows], [texts[row] for row in rows]
        return processor(audio=audio, text=text, sampling_rate=16_000, **options)

    data = from_encoding(encode(range(4)), processor)
    batch, encoding = DataCollator(processor)(data[ORDER]), encode(ORDER)
    labels = [torch.tensor(row) for row in encoding["labels"]]
    expected = model(
        torch.from_numpy(np.stack(encoding["input_features"])),
        labels=torch.nn.utils.rnn.pad_sequence(labels, True, -100),
    )
    assert torch.equal(model(**batch).logits, expected.logits)
    assert train(model, processor, data, tmp_path) == pytest.approx(expected.loss.item(), rel=1e-5)

    encoding = {"input_features": data["input_features"][:1], "labels": [[1], [2, 3]]}
    with pytest.raises(RuntimeError, match="an empty clip"):
        DataCollator(processor)(from_encoding(encoding, audios_per_row=[0, 1]))


def test_waveforms_are_padded_by_their_feature_extractor():
    extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained("facebook/wav2vec2-base-960h")
    processor = transformers.Wav2Vec2Processor(extractor, tokenizer)
    sounds = [sound(0.01), sound(0.02)]
    data = from_encoding(processor(audio=sounds, text=["HI", "A"], sampling_rate=16_000), processor)
    batch = DataCollator(processor)(data)
    expected = extractor(sounds, sampling_rate=16_000, padding=True, return_tensors="pt")
    assert torch.equal(batch["input_values"], expected["input_values"])
    assert (batch["labels"] == -100).tolist() == [[False, False], [False, True]]


def test_clips_follow_their_audio_tokens():
    extractor = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    processor = transformers.Qwen2AudioProcessor(extractor, tiny.tokenizer())
    texts, sounds = ["<|AUDIO|> a <|AUDIO|>", "b", "c <|AUDIO|>"], [*map(sound, (0.3, 0.5, 0.2))]
    data = from_encoding(processor(text=texts, audio=sounds, sampling_rate=16_000), processor)
    expected = processor(
        text=texts[::-1],
        audio=[sounds[2], *sounds[:2]],
        sampling_rate=16_000,
        padding=True,
        return_tensors="pt",
    )
    assert_as_the_processor_made_it(DataCollator(processor)(data.flip(0)), expected)


@pytest.mark.parametrize("collator", [None, True])
def test_the_trainer_learns_packs_of_images_but_not_their_placeholders(collator, tmp_path):
    vision = Vision("llava")
    model, processor = vision.model, vision.processor
    alone = [vision.encode([row]) for row in range(4)]
    logits = torch.cat([model(**row).logits[0, :-1] for row in alone])
    ids = torch.cat([row["input_ids"][0, 1:] for row in alone])
    is_text = ids != processor.image_token_id
    expected = torch.nn.functional.cross_entropy(logits[is_text], ids[is_text]).item()
    collator = collator and DataCollator(processor, padding_free=True)
    trainer = Trainer(model, tiny.arguments(tmp_path), collator, processing_class=processor)
    packs = pack(vision.data(), 64)
    assert trainer.evaluate(packs)["eval_loss"] == pytest.approx(expected, rel=1e-4)


def test_pixels_that_have_lost_their_spec_are_refused():
    vision = Vision("llava")
    data = vision.data()
    data["pixel_values"] = data["pixel_values"].clone()
    with pytest.raises(RuntimeError, match=r"'pixel_values'.*from_encoding"):
        DataCollator(vision.processor)(data)
