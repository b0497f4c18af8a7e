"""Through `wrap_dataset`, our Trainer reaches the losses that the stock one does on the Dataset."""

import datasets
import pytest
import tokenizers
import torch
import transformers
from datasets import ClassLabel, Dataset, Features, List, Value
from torch import nn
from torch.utils.data import Subset

from tdinterop import RaggedTensor, TensorDict, load
from tdinterop.adapters.datasets import _features, from_dataset, to_dataset, wrap_dataset
from tdinterop.adapters.transformers import Trainer

ROWS = 7
needs_json = pytest.mark.skipif(not hasattr(datasets, "Json"), reason="Datasets 4.0 has no Json")
GROUPED = (
    {"train_sampling_strategy": "group_by_length"}
    if hasattr(transformers.TrainingArguments, "train_sampling_strategy")
    else {"group_by_length": True}
)


class Classifier(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(2, 2)

    def forward(self, features, labels, length=None):
        logits = super().forward(features.view(len(features), -1, 2).mean(1))
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0, "[UNK]": 1}, "[UNK]"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")


def bert(cls=transformers.BertForSequenceClassification, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    return cls(transformers.BertConfig(vocab_size=9, num_hidden_layers=1, **sizes, **options))


def build(cls, model, data, folder, batch=2, parts=None, **options):
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=4,
        per_device_train_batch_size=batch,
        per_device_eval_batch_size=batch,
        learning_rate=0.1,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    return cls(model, arguments, train_dataset=data, **parts or {})


def losses(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def assert_trains_alike(model, ds, folder, wrap=wrap_dataset, **options):
    expected = losses(build(transformers.Trainer, model(), ds, folder, **options))
    assert len(set(expected)) > 1
    assert losses(build(Trainer, model(), wrap(ds), folder, **options)) == expected


def table(labels="int64", items="float32", length=2, label="labels"):
    features = Features({"features": List(Value(items), length), label: Value(labels)})
    rows = {"features": [[n, -n / 4] for n in range(ROWS)], label: [n % 2 for n in range(ROWS)]}
    return Dataset.from_dict(rows).cast(features)


def texts(ids="int64", **columns):
    rows = {"input_ids": [[1 + n] * (1 + n * 3 % 5) for n in range(ROWS)]}
    ds = Dataset.from_dict(rows | {"label": [n % 2 for n in range(ROWS)]} | columns)
    return ds.cast_column("input_ids", List(Value(ids)))


@pytest.mark.parametrize(
    "options",
    [
        *({"labels": dtype} for dtype in ("int8", "int32", "uint8", "uint16", "uint64")),
        {"labels": "int16", "label": "label"},
        {"items": "float64"},
        {"length": -1},
    ],
    ids=str,
)
def test_any_numbers(tmp_path, options):
    assert_trains_alike(Classifier, table(**options), tmp_path)


def test_half_floats(tmp_path):
    # With an old pyarrow the stock Trainer fails on them, so it gets the same numbers in float32.
    assert_trains_alike(
        Classifier, table(), tmp_path, lambda _: wrap_dataset(table(items="float16"))
    )


def test_a_stream_and_a_subset(tmp_path):
    ds = table("uint8", "float64", -1)
    assert_trains_alike(Classifier, ds.to_iterable_dataset(), tmp_path)
    assert_trains_alike(Classifier, ds, tmp_path, lambda ds: Subset(wrap_dataset(ds), range(ROWS)))


def test_even_lists_of_lists(tmp_path):
    ds = table().map(lambda row: {"nested": [row["features"]] * 3}, remove_columns="features")
    assert_trains_alike(Classifier, ds.rename_column("nested", "features"), tmp_path)


def test_uneven_lists_in_batches_of_one_row(tmp_path):
    assert_trains_alike(bert, texts(), tmp_path, batch=1)


def test_unsigned_tokens_and_even_labels_are_padded_as_the_library_does(tmp_path):
    ds = texts("uint16", label=[[n % 2, 0.5, 1.0] for n in range(ROWS)])
    parts = {"processing_class": tokenizer()}
    assert_trains_alike(lambda: bert(num_labels=3), ds, tmp_path, parts=parts)


def test_the_librarys_collators_get_lists(tmp_path):
    ds = texts("uint8").map(lambda row: {"labels": [row["label"]] * len(row["input_ids"])})
    ds = ds.remove_columns("label").cast_column("labels", List(Value("uint8")))
    parts = {"data_collator": transformers.DataCollatorForTokenClassification(tokenizer())}
    model = transformers.BertForTokenClassification
    assert_trains_alike(lambda: bert(model), ds, tmp_path, parts=parts)


def test_grouping_by_the_tokens_or_by_a_length_column(tmp_path):
    lengths = [2.5, 2.1, 7, 1, 2.9, 6, 4]
    parts = {"processing_class": tokenizer()}
    assert_trains_alike(bert, texts(length=lengths), tmp_path, parts=parts, **GROUPED)
    assert_trains_alike(Classifier, table().add_column("length", lengths), tmp_path, **GROUPED)


def test_a_model_keeps_the_kinds_and_dtypes_that_it_is_written_for(tmp_path):
    class Own(nn.Linear):
        def forward(self, features, even: RaggedTensor, uneven):
            assert features.dtype == torch.float64
            assert (type(even), type(uneven)) == (RaggedTensor, RaggedTensor)
            return {"loss": super().forward(features).sum()}

    class Whole(nn.Linear):
        def forward(self, batch):
            assert (batch["labels"].dtype, type(batch["even"])) == (torch.uint8, RaggedTensor)
            return {"loss": self.weight.sum()}

    ds = table("uint8", "float64").add_column("even", [[1]] * ROWS)
    data = wrap_dataset(ds.add_column("uneven", [[1]] * (ROWS - 1) + [[]]))
    for model in (Own(2, 1).double(), Whole(1, 1)):
        assert len(losses(build(Trainer, model, data, tmp_path))) == 4


@pytest.mark.parametrize("feature", [Value("int64"), Value("float32"), ClassLabel(2)], ids=str)
def test_a_null_label_is_an_error(tmp_path, feature):
    ds = table().remove_columns("labels").add_column("labels", [None] * ROWS, feature=feature)
    with pytest.raises(ValueError, match="'labels' has nulls"):
        build(Trainer, Classifier(), wrap_dataset(ds), tmp_path).train()


def chats():
    def chat(name, **arguments):
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        return [{"role": "user", "content": "hi"}, {"role": "assistant", "tool_calls": [call]}]

    return [chat("weather", city="Oslo"), chat("add", a=1, b=0.3), chat("add", b="2", a=None)]


@needs_json
def test_tool_calls_reach_a_chat_template_as_they_were_written(tmp_path):
    ds = Dataset.from_dict({"messages": chats()}, on_mixed_types="use_json")
    assert "Json" in str(ds.features)
    tools = tokenizer()
    tools.chat_template = (
        "{% for call in messages[1].tool_calls %}{{ call.function.arguments|tojson }}{% endfor %}"
    )
    from_dataset(ds).save(tmp_path / "file")
    for td in (wrap_dataset(ds)[:], load(tmp_path / "file")):
        assert td["messages"] == chats()
        assert tools.apply_chat_template(td["messages"][0], tokenize=False) == '{"city": "Oslo"}'
        assert to_dataset(td).features == ds.features
        assert from_dataset(to_dataset(td))["messages"] == chats()


@needs_json
def test_dicts_that_differ_are_exported_without_gaining_keys():
    td = TensorDict(batch_size=[3]).set("messages", chats())
    td["even"] = [[{"a": 1}], [], [{"a": 2}]]
    ds = to_dataset(td)
    assert ds[0]["messages"] == chats()[0]
    assert from_dataset(ds).decode() == td.decode()
    assert ds.features["even"] == List({"a": Value("int64")})


@needs_json
def test_json_strings_stay_strings_and_undecoded_json_stays_text():
    ds = Dataset.from_dict({"j": ['"12"', "12", None]}, Features(j=datasets.Json()))
    assert from_dataset(to_dataset(from_dataset(ds))).decode("j") == ["12", 12, None]
    raw = ds.cast_column("j", datasets.Json(decode=False))
    assert from_dataset(raw).decode("j") == ['"12"', "12", None]


def test_a_column_of_objects_leaves_the_others_converted_once(monkeypatch):
    ds = table().add_column("spans", [[{"n": n}] for n in range(ROWS)]).shuffle(0)
    ds = ds.add_column("last", list(range(ROWS)))
    data = wrap_dataset(ds)
    keys = list(from_dataset(ds).keys())
    monkeypatch.delattr(_features.Numbers, "read")
    batch = data[[3, -1]]
    assert list(batch.keys()) == keys
    assert batch.decode() == [ds[3], ds[-1]]
