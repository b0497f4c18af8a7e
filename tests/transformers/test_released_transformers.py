"""What release 0.1.0 stored from this adapter opens for good, and joins with fresh data."""

import pytest
import tokenizers
import torch
from release_0_1 import FORMS, stored, unpickle
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.modeling_outputs import SequenceClassifierOutput

import tdinterop
from tdinterop.adapters.transformers import DataCollator, from_output, tokenize
from tdinterop.testing import assert_close

FOREIGN = {"tokenizer": PreTrainedTokenizerBase}


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"_": 0, "a": 1, "b": 2}, "_"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    names = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_", model_input_names=names)


def tokens(texts=("a b a", "b")):
    return tokenize(tokenizer(), list(texts), return_offsets_mapping=True)


def output():
    logits = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    return from_output(SequenceClassifierOutput(torch.tensor(0.5), logits, (logits, -logits)))


def to_store():
    return {
        "transformers_tokens": tokens(),
        "transformers_output": output(),
        "transformers_collator": DataCollator(tokenizer(), 4, 4, labels="token"),
    }


@pytest.mark.parametrize("form", FORMS)
def test_tokens(form):
    joined = tdinterop.cat([stored("transformers_tokens", form), tokens(["b a"])])
    assert_close(joined, tokens(["a b a", "b", "b a"]))
    batch = DataCollator(tokenizer())(joined)
    assert batch["input_ids"].tolist() == [[1, 2, 1], [2, 0, 0], [2, 1, 0]]


@pytest.mark.parametrize("form", FORMS)
def test_a_model_output(form):
    old = stored("transformers_output", form)
    assert_close(old, output())
    joined = tdinterop.cat([old, output()])
    assert joined["hidden_states", "1"].tolist() == [[-1, -2], [-3, -4]] * 2
    assert joined["loss"] == 0.5


def test_a_pickled_collator():
    old = unpickle("transformers_collator", tokenizer=tokenizer())
    batch = old([{"input_ids": [1, 2], "labels": [5, 6]}, {"input_ids": [2], "labels": [7]}])
    assert batch["input_ids"].tolist() == [[1, 2, 0, 0], [2, 0, 0, 0]]
    assert batch["attention_mask"].tolist() == [[1, 1, 0, 0], [1, 0, 0, 0]]
    assert batch["labels"].tolist() == [[5, 6, -100, -100], [7, -100, -100, -100]]
    with pytest.raises((ValueError, RuntimeError), match="max_length"):
        old([{"input_ids": [1] * 5}])
