"""Data sets go into containers and come back, and feed loaders and the Trainer."""

import datetime as dt
import pickle
import random

import datasets
import hiding
import numpy as np
import pandas as pd
import PIL.Image
import pyarrow as pa
import pytest
import tokenizers
import torch
import transformers
from datasets import Array2D, ClassLabel, Dataset, Features, Image, LargeList, List, Value
from hypothesis import given, settings
from hypothesis import strategies as st
from manual import ROOT, run_page
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader

import tdinterop
from tdinterop import Collator, RaggedTensor, Spec, TensorClass, TensorDict
from tdinterop.adapters.arrow import from_arrow
from tdinterop.adapters.datasets import from_dataset, to_dataset, wrap_dataset
from tdinterop.adapters.pandas import from_pandas
from tdinterop.adapters.transformers import DataCollator, Trainer

LABEL = ClassLabel(names=["no", "yes"])
POOLS = {
    "count": (Value("int64"), [2**53 + 1, 0]),
    "score": (Value("float64"), [0.1]),
    "text": (Value("string"), ["", "é"]),
    "when": (Value("timestamp[us, tz=UTC]"), [dt.datetime(2020, 1, 2, tzinfo=dt.UTC)]),
    "label": (LABEL, [-1, 0, 1]),
    "tags": (List(LABEL), [[], [1, -1, None]]),
    "tokens": (LargeList(Value("int32")), [[1, 2], [None], []]),
    "point": (List(Value("float32"), length=2), [[1, None], [2, 3]]),
    "grid": (Array2D((2, 1), "int8"), [[[1], [2]], [[3], [4]]]),
    "boxes": (Array2D((None, 2), "float32"), [[[1, 2]], [[1, 2], [3, 4]]]),
    "meta": ({"kind": LABEL, "name": Value("string")}, [{"kind": 1, "name": None}]),
    "spans": (List({"kind": LABEL}), [[], [{"kind": 0}, None]]),
    "pair": (datasets.Translation(["de", "en"]), [{"de": "ja", "en": "yes"}]),
    "file": (Image(decode=False), [{"bytes": b"abc", "path": "a.png"}]),
}
if hasattr(datasets, "Json"):  # Datasets 4.0 lacks it.
    POOLS["json"] = (datasets.Json(), ['{"a": 1}', "[]"])
BULKY = ("spans", "pair", "file", "json")
FEATURES = Features({name: feature for name, (feature, _) in POOLS.items()})


class Row(TensorClass):
    input_ids: Tensor
    name: str


def make(count, seed=0):
    choose, schema = random.Random(seed).choice, FEATURES.arrow_schema
    rows = {
        name: [choose([None, *pool]) for _ in range(count)] for name, (_, pool) in POOLS.items()
    }
    return Dataset(pa.table([pa.array(rows[f.name], f.type) for f in schema], schema=schema))


def check(td, expected):
    actual = to_dataset(td)
    assert (actual.features, len(actual)) == (expected.features, len(expected))
    mine, theirs = (ds.with_format("arrow")[:] for ds in (actual, expected))
    for name in expected.column_names:
        assert mine[name] == theirs[name], name


def numbered(count=12):
    rows = range(count)
    return Dataset.from_dict(
        {
            "input_ids": [[1 + n % 3] * (1 + n % 4) for n in rows],
            "label": [n % 2 for n in rows],
            "name": [str(n) for n in rows],
        }
    ).cast_column("label", LABEL)


def names(batches):
    return [int(name) for batch in batches for name in batch["name"]]


@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 9), st.integers(0, 999))
def test_the_law(tmp_path_factory, count, seed):
    rng, ds = random.Random(seed), make(count, seed).shuffle(seed)
    cut, order = rng.randint(0, count), rng.sample(range(count), count)
    mask = torch.tensor([rng.random() < 0.5 for _ in order], dtype=torch.bool)
    td = from_dataset(ds)
    check(td, ds)
    check(td[:cut], ds.select(range(cut)))
    check(td[torch.tensor(order, dtype=torch.int64)], ds.select(order))
    check(td[mask], ds.select(mask.nonzero()[:, 0].tolist()))
    turned = ds.select([*range(cut, count), *range(cut)])
    check(torch.cat(td.split([cut, count - cut])[::-1]), turned)
    if count:
        check(tdinterop.collate(td.unbind(0)), ds)
        # With no lists of objects or files, the wrapper converts all rows at once.
        for source in (ds, ds.select_columns([name for name in POOLS if name not in BULKY])):
            batches = DataLoader(wrap_dataset(source), 2, sampler=[n - count for n in order])
            check(torch.cat(list(batches)), source.select(order))
    file = tmp_path_factory.mktemp("law") / "file"
    td.save(file)
    check(tdinterop.load(file), ds)


@pytest.mark.parametrize("streams", [False, True])
def test_the_law_through_a_pickle_and_a_worker(streams):
    ds = make(7)
    source = ds.to_iterable_dataset() if streams else ds
    wrapped = pickle.loads(pickle.dumps(wrap_dataset(source)))
    check(torch.cat(list(DataLoader(wrapped, 3, num_workers=1, collate_fn=tdinterop.collate))), ds)
    check(from_dataset(source), ds)


def test_features_decide_the_kinds():
    td = from_dataset(make(1))
    assert (td["count"].dtype, td["score"].dtype) == (torch.int64, torch.float64)
    assert (td["grid"].shape, td["point"].shape) == ((1, 2, 1), (1, 2))
    assert {type(td[key]) for key in ("tags", "tokens", "boxes")} == {RaggedTensor}
    assert td.spec(("meta", "kind")).labels == ("no", "yes")
    ds = Dataset.from_dict({"y": [1, -1, None]}, Features(y=LABEL))
    assert from_dataset(ds).decode("y") == ["yes", None, None]


@pytest.mark.parametrize("mode", [None, "F", "CMYK", "1"])
def test_images_are_decoded_and_come_back_with_their_pixels(mode, tmp_path):
    rng = np.random.default_rng(0)
    pixels = [rng.integers(255, size=size, dtype=np.uint8) for size in [(2, 4, 3), (3, 1)]]
    images = [*map(PIL.Image.fromarray, pixels), None]
    ds = Dataset.from_dict({"image": images}, Features(image=Image(mode=mode)))
    from_dataset(ds).save(tmp_path / "file")
    td = tdinterop.load(tmp_path / "file")
    assert (td["image"][0].shape[1:], td.valid("image").tolist()) == ((2, 4), [True, True, False])
    back = to_dataset(td.flip(0))
    assert (back.features, back[0]["image"]) == (ds.features, None)
    for row in range(2):
        assert np.array_equal(back[2 - row]["image"], ds[row]["image"])
    assert to_dataset(td[:0]).features == ds.features
    assert to_dataset(td.double()).features["image"] == List(List(List(Value("float64"))))


def test_any_container_exports_and_can_be_stored(tmp_path):
    td = from_arrow(
        pa.table(
            {
                "word": pa.array(["b", None]).dictionary_encode(),
                "size": pa.array([10, 20]).dictionary_encode(),
                "grid": pa.array([[1, 2], [3, 4]], pa.fixed_shape_tensor(pa.int8(), [1, 2])),
            }
        )
    )
    td["out", "logits"] = torch.ones(2, 1, dtype=torch.bfloat16, requires_grad=True)
    to_dataset(td).save_to_disk(tmp_path)
    ds = datasets.load_from_disk(tmp_path)
    assert ds.features["word"] == ClassLabel(names=["b"])
    assert ds[1] == {"word": -1, "size": 20, "grid": [[3, 4]], "out": {"logits": [1]}}


def test_joined_labels_are_exported_as_they_are_now():
    other = Dataset.from_dict({"label": [0]}, Features(label=ClassLabel(names=["maybe"])))
    joined = to_dataset(
        torch.cat([from_dataset(numbered(2), columns=["label"]), from_dataset(other)])
    )
    assert (joined.features["label"].names, joined[:]) == (
        ["no", "yes", "maybe"],
        {"label": [0, 1, 2]},
    )


def test_a_wrapper_follows_selections_formats_and_concatenation():
    ds = numbered().select([7, 2, 5])
    wrapped = wrap_dataset(ds, columns=["input_ids", "name"], into=Row)
    (batch,) = DataLoader(wrapped, 3, collate_fn=Collator(pad={"input_ids": 0}))
    assert (isinstance(batch, Row), batch.input_ids.shape, names([batch])) == (
        True,
        (3, 4),
        [7, 2, 5],
    )
    assert (wrapped[-1].name, names([wrapped[::-2]])) == ("5", [5, 7])
    assert names(DataLoader(ConcatDataset([wrapped, wrapped]), 4)) == [7, 2, 5] * 2
    assert list(from_dataset(ds.with_format("torch", ["label"])).keys()) == ["label"]
    wrapped[0].input_ids.zero_()
    for each in (wrapped, pickle.loads(pickle.dumps(wrapped))):
        assert each[0].input_ids.tolist() == [2] * 4
    assert ds.format["type"] is None
    with pytest.raises(IndexError):
        wrapped[3]


@pytest.mark.parametrize("shards", [1, 3])
def test_workers_share_out_a_stream(shards):
    stream = wrap_dataset(numbered().to_iterable_dataset(shards))
    assert sorted(names(DataLoader(stream, 5, num_workers=2))) == list(range(12))
    loader = DataLoader(stream.batched(5), None, num_workers=2, collate_fn=tdinterop.collate)
    assert sorted(names(loader)) == list(range(12))


def test_a_stream_is_reshuffled_as_its_source_is():
    ds = numbered().to_iterable_dataset(3).shuffle(seed=0, buffer_size=4)
    stream, orders = wrap_dataset(ds), []
    for epoch in range(2):
        stream.set_epoch(epoch)
        orders.append(names(stream.batched(5)))
        assert orders[-1] == [int(row["name"]) for row in ds]
    assert orders[0] != orders[1]


def test_a_stream_with_no_features_keeps_the_types_of_its_first_rows():
    def stream(late):
        rows = Dataset.from_dict({"n": range(300)}).to_iterable_dataset()
        return rows.map(lambda row: {"x": 1 if row["n"] < 256 else late})

    assert from_dataset(stream(None)).decode("x") == [1] * 256 + [None] * 44
    with pytest.raises(TypeError, match=r"entry 'x'.*features"):
        from_dataset(stream(0.5))


@pytest.mark.parametrize(("streams", "collates"), [(False, True), (True, True), (False, False)])
def test_the_trainer_learns_from_a_wrapper(streams, collates, tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0, "[UNK]": 1}, "[UNK]"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    config = transformers.BertConfig(
        vocab_size=4, hidden_size=4, intermediate_size=4, num_hidden_layers=1, num_attention_heads=1
    )
    model = transformers.BertForSequenceClassification(config)
    before, ds = model.classifier.weight.detach().clone(), numbered()
    data = wrap_dataset(ds.to_iterable_dataset() if streams else ds)
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=3, use_cpu=True, report_to="none", save_strategy="no"
    )
    options = {"data_collator": DataCollator(tokenizer)} if collates else {}
    trainer = Trainer(model, arguments, train_dataset=data, processing_class=tokenizer, **options)
    trainer.train()
    assert not torch.equal(model.classifier.weight, before)
    assert trainer.predict(data).label_ids.tolist() == [0, 1] * 6


def test_bad_input():
    ds = numbered()
    with pytest.raises(TypeError, match=r"splits: \['train'\]"):
        from_dataset(datasets.DatasetDict(train=ds))
    with pytest.raises(KeyError, match="column 'x' not found"):
        wrap_dataset(ds, columns=["x"])
    with pytest.raises(TypeError, match="TensorClass"):
        wrap_dataset(ds, into=dict)
    with pytest.raises(ValueError, match="transform"):
        wrap_dataset(ds.with_transform(dict))
    with pytest.raises(ValueError, match=r"entry 'y'.*plain integers"):
        from_dataset(Dataset(pa.table({"y": [-100]}, Features(y=LABEL).arrow_schema)))
    deep = Dataset.from_dict({"image": [PIL.Image.new("F", (1, 1))]})
    with pytest.raises(ValueError, match=r"entry 'image'.*Image\(mode='F'\)"):
        from_dataset(deep)
    pairs = pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8()))
    with pytest.raises(TypeError, match=r"to_dataset: entry 'm'.*exclude"):
        to_dataset(from_arrow(pa.table({"m": pairs})))
    with pytest.raises(TypeError, match=r"to_dataset: entry 'o'.*one type"):
        to_dataset(TensorDict(batch_size=[2]).set("o", ["a", b"b"], spec=Spec()))


def test_the_manual(tmp_path):
    assert run_page(ROOT / "docs/adapters/datasets.md", tmp_path) == []


@pytest.mark.parametrize("values", [["a", "b", None], [[1], []]])
def test_a_stream_with_no_features_may_hold_nulls_and_empty_lists(values):
    stream = Dataset.from_dict({"s": values}).to_iterable_dataset().map(lambda row: {"y": 1})
    assert from_dataset(stream).decode("s") == values


def test_a_late_null_in_a_stream_with_no_features_asks_for_them():
    ds = Dataset.from_dict({"s": ["a"] * 300 + [None]})
    with pytest.raises(ValueError, match="features="):
        from_dataset(ds.to_iterable_dataset().map(lambda row: {"y": 1}))


def test_categories_of_intervals_and_zoned_times_are_exported_as_values():
    times = pd.date_range("2020", periods=2, tz="Asia/Tokyo", unit="s")
    frame = pd.DataFrame({"cut": pd.cut([1, 99], [0, 4, 10]), "t": pd.Categorical(times)})
    ds = to_dataset(from_pandas(frame, index=False))
    assert ds[:] == {"cut": [[0, 4], None], "t": list(times)}
    assert ds.features["t"] == Value("timestamp[s, tz=Asia/Tokyo]")


def test_fields_may_hide_every_method():
    td = hiding.plain([1, 2, 3])
    ds = to_dataset(hiding.hide(td))
    assert ds.to_list() == td.decode()
    for source in (ds, ds.to_iterable_dataset()):
        (batch,) = DataLoader(wrap_dataset(source, into=hiding.Hiding), 3, collate_fn=Collator())
        assert isinstance(batch, hiding.Hiding)
        assert TensorDict(batch).decode() == td.decode()


@pytest.mark.parametrize("is_stream", [False, True])
def test_like_gives_every_shard_the_same_codes_and_dtypes(tmp_path, is_stream):
    train = TensorDict(x=torch.ones(2), batch_size=[2])
    train.set("pet", [0, 1], spec=tdinterop.Spec("categorical", labels=["cat", "dog"]))
    train[:0].save(tmp_path / "schema")
    like = tdinterop.load(tmp_path / "schema")
    text = datasets.Dataset.from_dict({"pet": ["dog", "cat"], "x": [1, None]})
    for ds in text, text.cast_column("pet", datasets.ClassLabel(names=["dog", "cat"])):
        ds = ds.to_iterable_dataset() if is_stream else ds
        wrapped = pickle.loads(pickle.dumps(wrap_dataset(ds, like=like)))
        for td in (
            from_dataset(ds, like=like),
            *DataLoader(wrapped, 2, collate_fn=tdinterop.collate),
        ):
            assert (td["pet"].tolist(), td["x"].dtype) == ([1, 0], torch.float32)
            assert (list(td.keys()), td.decode("x")) == (["x", "pet"], [1, None])
    with pytest.raises(TypeError, match="container as like"):
        wrap_dataset(text, like=text)


def test_like_settles_a_stream_whose_first_rows_show_less():
    ds = datasets.Dataset.from_dict({"n": range(300)}).to_iterable_dataset()
    ds = ds.map(lambda row: {"n": row["n"] if row["n"] < 256 else row["n"] + 0.5})
    td = from_dataset(ds, like=TensorDict(n=torch.ones(0), batch_size=[0]))
    assert (td["n"].dtype, td["n"][255:257].tolist()) == (torch.float32, [255, 256.5])
