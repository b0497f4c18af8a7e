"""Conversions and padding, against real tokenizers and the library's own collators."""

import pickle

import hiding
import numpy as np
import pytest
import torch
import transformers
from manual import ROOT, run_page
from torch import Tensor

from tdinterop import RaggedTensor, TensorClass, TensorDict, UnbatchedTensor
from tdinterop.adapters.transformers import DataCollator, from_encoding, from_output, tokenize
from tdinterop.testing import assert_close

TEXTS = ["a short one", "this sentence is a good deal longer than the others", "tiny"]
EXTRAS = {"return_offsets_mapping": True, "return_special_tokens_mask": True}


@pytest.fixture(scope="module")
def loaded():
    return transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")


@pytest.fixture(params=["right", "left"])
def tokenizer(loaded, request):
    loaded.padding_side = request.param
    return loaded


def lists(td):
    return {key: [row.tolist() for row in td.get(key, as_list=True)] for key in list(td.keys())}


def as_lists(encoding):
    return {key: [np.array(row).tolist() for row in rows] for key, rows in encoding.items()}


@pytest.mark.parametrize("texts", [TEXTS, ["same", "size"], ["one"]])
@pytest.mark.parametrize("padding", [False, True])
def test_tokens_are_ragged_unless_padded(tokenizer, texts, padding):
    td = tokenize(tokenizer, texts, padding=padding, **EXTRAS)
    assert td.batch_size == (len(texts),)
    assert {type(value) for value in td.values()} == {Tensor if padding else RaggedTensor}
    assert lists(td) == as_lists(tokenizer(texts, padding=padding, **EXTRAS))


def test_overflow_gives_more_rows_than_texts(loaded):
    options = {"truncation": True, "max_length": 6, "return_overflowing_tokens": True, **EXTRAS}
    td, encoding = tokenize(loaded, TEXTS, **options), loaded(TEXTS, **options)
    assert len(td) == len(encoding["input_ids"]) > len(TEXTS)
    assert lists(td) == as_lists(encoding)
    assert_close(from_encoding(encoding), td)


def test_one_text_no_texts_and_empty_texts(loaded):
    assert tokenize(loaded, "tiny").batch_size == ()
    assert tokenize(loaded, "tiny")["input_ids"].tolist() == loaded("tiny")["input_ids"]
    assert tokenize(loaded, "tiny", return_tensors="pt").batch_size == (1,)
    assert tokenize(loaded, []).batch_size == (0,)
    td = tokenize(loaded, ["", "a"], add_special_tokens=False, **EXTRAS)
    assert td["input_ids"].dtype == torch.int64
    assert td["offset_mapping"].lengths.tolist() == [0, 1]


@pytest.mark.parametrize("tensors", [None, "pt", "np"])
def test_a_padded_encoding_is_dense(tokenizer, tensors):
    encoding = tokenizer(TEXTS, padding=True, return_tensors=tensors)
    assert_close(from_encoding(encoding), tokenize(tokenizer, TEXTS, padding=True))


def test_an_image_processors_output():
    images = [np.full((3, 4, 4), i, np.float32) for i in range(3)]
    sizes = [(8, 8), (9, 7), (4, 4)]
    boxes = [transformers.BatchFeature({"boxes": torch.ones(n, 4)}) for n in (1, 0, 2)]
    for tensors in (None, "pt"):
        feature = transformers.BatchFeature({"pixel_values": images}, tensors)
        feature.update(original_sizes=sizes, labels=boxes)
        td = from_encoding(feature)
        assert td["pixel_values"].tolist() == np.stack(images).tolist()
        assert td["original_sizes"].tolist() == [list(size) for size in sizes]
        assert td["labels", "boxes"].lengths.tolist() == [1, 0, 2]
    uneven = from_encoding({"pixel_values": [images[0], images[1][:, :2]]})
    assert [row.shape[1] for row in uneven["pixel_values"].unbind()] == [4, 2]
    with pytest.raises(RuntimeError, match="'sizes' has 3 rows"):
        from_encoding({"pixel_values": images[:2], "sizes": sizes})


def test_an_output_is_indexed_by_row_when_the_batch_is_as_long_as_its_tuples():
    config = transformers.GPT2Config(
        vocab_size=9, n_embd=4, n_layer=2, n_head=2, attn_implementation="eager"
    )
    ids = torch.arange(9).view(3, 3)
    output = transformers.GPT2LMHeadModel(config)(
        ids, labels=ids, output_hidden_states=True, output_attentions=True, use_cache=True
    )
    td = from_output(output)
    assert set(td.keys()) == {"loss", "logits", "hidden_states", "attentions"}
    assert isinstance(td.get("loss"), UnbatchedTensor)
    assert td["loss"] is output.loss
    for layer, states in enumerate(output.hidden_states):
        assert torch.equal(td[1]["hidden_states", str(layer)], states[1])
    assert torch.equal(td[2]["attentions", "1"], output.attentions[1][2])


def test_an_output_that_has_other_rows_is_refused():
    output = {"logits": torch.zeros(2, 3), "router_logits": (torch.zeros(6, 4),)}
    with pytest.raises(RuntimeError, match=r"exclude=\['router_logits'\]"):
        from_output(output)
    assert list(from_output(output, exclude=["router_logits"]).keys()) == ["logits"]
    with pytest.raises(TypeError, match="return_dict"):
        from_output((torch.zeros(2),))


def assert_same_tensors(batch, expected):
    torch.testing.assert_close({**batch}, dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize("multiple", [None, 8])
@pytest.mark.parametrize("texts", [TEXTS, ["same", "size"]])
@pytest.mark.parametrize("label", [1, 0.5, [0.0, 1.0, 1.0], "tokens"], ids=str)
@pytest.mark.parametrize("mask", [True, False])
def test_padding_equals_the_librarys(tokenizer, texts, multiple, label, mask):
    options = {"return_special_tokens_mask": True, "return_attention_mask": mask}
    rows = [dict(tokenizer(text, **options)) for text in texts]
    if label == "tokens":
        rows = [row | {"labels": list(range(len(row["input_ids"])))} for row in rows]
        stock = transformers.DataCollatorForTokenClassification
    else:
        rows, stock = [row | {"label": label} for row in rows], transformers.DataCollatorWithPadding
    expected = stock(tokenizer, pad_to_multiple_of=multiple)(rows)
    assert_same_tensors(DataCollator(tokenizer, multiple)(rows), expected)


class Tokens(TensorClass):
    input_ids: Tensor
    attention_mask: Tensor
    token_type_ids: Tensor
    special_tokens_mask: Tensor
    offset_mapping: Tensor
    text: list[str]
    spans: RaggedTensor
    weights: UnbatchedTensor


@pytest.mark.parametrize("form", [TensorDict, Tokens])
def test_other_entries_are_carried_along(tokenizer, form):
    other = {
        "text": TEXTS,
        "spans": [torch.ones(n) for n in (1, 0, 2)],
        "weights": UnbatchedTensor(torch.ones(5)),
    }
    data = form(tokenize(tokenizer, TEXTS, **EXTRAS).update(other), batch_size=[3])
    padded = tokenize(tokenizer, TEXTS, padding=True, **EXTRAS).update(other)
    collator = pickle.loads(pickle.dumps(DataCollator(tokenizer)))
    assert_close(collator(data), form(padded, batch_size=[3]))
    assert_close(collator(list(data)), form(padded, batch_size=[3]))
    assert isinstance(data["input_ids"], RaggedTensor)
    rows = [dict(tokenizer(text, **EXTRAS), text=text) for text in TEXTS]
    assert_close(collator(rows), padded.exclude("spans", "weights"))


def test_what_cannot_be_padded_is_refused(loaded):
    data = tokenize(loaded, TEXTS)
    with pytest.raises(RuntimeError, match=r"'input_ids'.*truncation=True"):
        DataCollator(loaded, max_length=5)(data)
    with pytest.raises(RuntimeError, match="'token_type_ids' must be as long"):
        DataCollator(loaded)(data.replace(token_type_ids=data.flip(0)["token_type_ids"]))
    with pytest.raises(KeyError, match="input_ids"):
        DataCollator(loaded)(data.exclude("input_ids"))
    unpadded = pickle.loads(pickle.dumps(loaded))
    unpadded.pad_token = None
    with pytest.raises(ValueError, match="no padding token"):
        DataCollator(unpadded)(data)


def test_the_manual(tmp_path):
    assert run_page(ROOT / "docs" / "adapters" / "transformers.md", tmp_path) == []


@pytest.mark.parametrize("multiple", [None, 8])
def test_short_token_labels_are_padded_as_in_the_library(tokenizer, multiple):
    rows = [{**tokenizer(text), "labels": [1] * (n + 1)} for n, text in enumerate(TEXTS)]
    stock = transformers.DataCollatorForTokenClassification(tokenizer, pad_to_multiple_of=multiple)
    ours = DataCollator(tokenizer, multiple, labels="token")(rows)
    assert torch.equal(ours["labels"], stock(rows)["labels"])
    assert DataCollator(tokenizer, labels="sequence")(rows)["labels"].shape == (3, 3)
    with pytest.raises(RuntimeError, match="one shape"):
        DataCollator(tokenizer, labels="fixed")(rows)


def test_fixed_labels_as_wide_as_the_tokens_are_not_padded(loaded):
    rows = [{**loaded("tiny"), "labels": [0, 1, 1]}] * 2
    assert DataCollator(loaded, 8, labels="fixed")(rows)["labels"].tolist() == [[0, 1, 1]] * 2
    with pytest.raises(RuntimeError, match="longer than its tokens"):
        DataCollator(loaded, labels="token")([{**loaded("tiny"), "labels": [0] * 4}])
    with pytest.raises(ValueError, match="'fixed'"):
        DataCollator(loaded, labels="tokens")


def test_even_segmentation_maps_are_dense():
    maps = [np.zeros((4, 4), "int64")] * 2
    td = from_encoding({"pixel_values": [np.zeros((3, 4, 4))] * 2, "labels": maps})
    assert type(td["labels"]) is Tensor


@pytest.mark.parametrize("convert", [torch.as_tensor, np.array, lambda x: list(np.array(x))])
def test_flat_patches_are_split_by_image(convert):
    patches, grid = torch.rand(12, 5), [[1, 2, 2], [1, 2, 4]]
    td = from_encoding({"pixel_values": convert(patches.numpy()), "image_grid_thw": convert(grid)})
    assert td["pixel_values"].lengths.tolist() == [4, 8]
    assert torch.equal(td[1]["pixel_values"], patches[4:])


@pytest.mark.parametrize("labels", ["auto", "token", "sequence"])
def test_fields_may_hide_methods(tokenizer, labels):
    ids = tokenize(tokenizer, TEXTS)["input_ids"]
    td = hiding.plain(range(len(ids)), input_ids=ids, labels=ids)
    collator = DataCollator(tokenizer, labels=labels)
    assert_close(collator(list(hiding.hide(td))), hiding.hide(collator(td)))
