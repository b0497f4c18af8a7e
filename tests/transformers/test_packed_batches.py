"""Entries with one item a token, and packs, against each row alone in a real model."""

import pickle
import warnings

import pytest
import tiny_models as tiny
import torch
import transformers
from manual import ROOT, run_page
from torch import Tensor

from tdinterop import Collator, RaggedTensor, Spec, TensorClass, TensorDict, pack, unpack
from tdinterop.adapters.transformers import DataCollator, Trainer, tokenize

TEXTS = ["a b c d e", "f", "g h a", "b b", "c d e f", "h g f e d c b"]


@pytest.fixture(scope="module")
def tokenizer():
    return tiny.tokenizer()


@pytest.fixture
def data(tokenizer):
    td = tokenize(tokenizer, TEXTS)
    return td.update({"labels": td["input_ids"], "text": TEXTS})


def alone(model, rows):
    """Each row's logits, and the mean loss over all their tokens."""
    ids = [row[None] for row in rows["input_ids"]]
    logits = [model(input_ids=row).logits[0] for row in ids]
    loss = torch.nn.functional.cross_entropy(
        torch.cat([each[:-1] for each in logits]), torch.cat([row[0, 1:] for row in ids])
    )
    return torch.cat(logits), loss


def with_positions(packs):
    """Packs as other tools make them: no lengths, and positions that start again."""
    positions = [torch.cat([torch.arange(n) for n in row]) for row in packs["seq_lengths"]]
    return packs.exclude("seq_lengths").replace(position_ids=positions)


FORMS = {
    "packs": lambda packs: packs,
    "samples": list,
    "positions": with_positions,
    "positions and no mask": lambda packs: with_positions(packs).exclude("attention_mask"),
    "dicts": lambda packs: packs.select("input_ids", "seq_lengths").decode(),
}


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("multiple", [None, 16])
@pytest.mark.parametrize("padding_free", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_packed_rows_never_attend_to_each_other(data, form, padding_free, multiple, attention):
    model, packs = tiny.language_model(attention=attention), pack(data, 8)
    tokenizer = tiny.tokenizer(padding_side="left")
    batch = DataCollator(tokenizer, multiple, padding_free=padding_free)(FORMS[form](packs))
    assert len(batch) == (1 if padding_free else len(packs))
    assert batch["input_ids"].shape[1] % (multiple or 1) == 0
    output = model(**batch)
    logits, loss = alone(model, unpack(packs))
    torch.testing.assert_close(output.logits[batch["input_ids"] != 0], logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(output.loss, loss)
    # Flash attention cuts the flattened batch by these instead.
    starts = (batch["position_ids"].flatten() == 0).nonzero()[:, 0].tolist()
    assert batch["cu_seq_lens_q"].tolist() == [*starts, batch["input_ids"].numel()]
    assert batch["max_length_k"] == batch["cu_seq_lens_k"].diff().max()


@pytest.mark.parametrize("family", ["qwen3", "mistral", "gemma3_text", "phi3", "gpt2"])
def test_nor_in_other_families(tokenizer, data, family):
    model = tiny.language_model(family)
    logits = model(**DataCollator(tokenizer, padding_free=True)(data)).logits[0]
    torch.testing.assert_close(logits, alone(model, data)[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("labels", [False, True])
@pytest.mark.parametrize("padding", [None, "left", "right"])
def test_a_flat_batch_equals_the_librarys(tokenizer, labels, padding):
    rows = [dict(tokenizer(text)) for text in TEXTS]
    rows = [row | {"labels": row["input_ids"][::-1]} for row in rows] if labels else rows
    stock = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    expected = stock(rows)
    if padding:
        rows = DataCollator(tiny.tokenizer(padding_side=padding))(rows)
    batch = DataCollator(tokenizer, padding_free=True)(rows)
    torch.testing.assert_close({key: batch[key] for key in expected}, expected, rtol=0, atol=0)
    assert set(batch.keys()) - set(expected) == {"seq_lengths", "use_cache"}


def test_a_flat_batch_is_a_pack_whose_rows_get_their_logits(tokenizer, data):
    class Sample(TensorClass):
        input_ids: RaggedTensor
        text: list[str]

    model, rows = tiny.language_model(), Sample.from_tensordict(data.select("input_ids", "text"))
    batch = DataCollator(tokenizer, padding_free=True)(rows)
    back = unpack(batch.replace(logits=model(**batch).logits))
    assert back["text"] == TEXTS
    assert back["logits"].lengths.tolist() == data["input_ids"].lengths.tolist()


@pytest.mark.parametrize("key", ["assistant_masks", "completion_mask"])
def test_labels_that_are_made_follow_the_mask(tokenizer, key):
    rows = [{"input_ids": [2, 3, 4], key: [0, 0, 1]}, {"input_ids": [5, 6], key: [1, 1]}]
    batch = DataCollator(tokenizer, padding_free=True)(rows)
    assert batch["labels"].tolist() == [[-100, -100, 4, -100, 6]]


def test_empty_rows_and_no_padding_token():
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = None
    rows = [{"input_ids": ids} for ids in ([], [2, 3], [], [4])]
    assert DataCollator(tokenizer, padding_free=True)(rows)["cu_seq_lens_q"].tolist() == [0, 2, 3]


@pytest.mark.parametrize("padding_free", [False, True])
def test_null_labels_are_left_out_of_the_loss(tokenizer, padding_free):
    td = TensorDict(input_ids=[[2, 3, 4], [5]], batch_size=[2])
    td.set("labels", td["input_ids"], valid=td["input_ids"] != 3)
    labels = DataCollator(tokenizer, padding_free=padding_free)(td)["labels"]
    assert labels[0, 1:3].tolist() == [-100, 4]
    with pytest.raises(RuntimeError, match="'input_ids' has nulls"):
        DataCollator(tokenizer)(td.replace(input_ids=td.column("labels")))


@pytest.mark.parametrize("cls", [Trainer, transformers.Trainer], ids=["adapter", "stock"])
@pytest.mark.parametrize("padding_free", [False, True])
def test_a_trainer_has_the_loss_of_the_rows_alone(tokenizer, data, padding_free, cls, tmp_path):
    model = tiny.language_model()
    expected = alone(model, data)[1].item()
    trainer = cls(
        model,
        tiny.arguments(tmp_path, remove_unused_columns=cls is Trainer),
        data_collator=DataCollator(tokenizer, padding_free=padding_free),
        train_dataset=pack(data, 8),
    )
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("padding_free", [False, True])
def test_evaluating_packs(tokenizer, data, padding_free, tmp_path):
    model, collator = tiny.language_model(), DataCollator(tokenizer, padding_free=padding_free)
    trainer = Trainer(model, tiny.arguments(tmp_path), data_collator=collator)
    loss = trainer.evaluate(pack(data, 8))["eval_loss"]
    assert loss == pytest.approx(alone(model, data)[1].item(), rel=1e-5)


def test_a_model_that_ignores_the_boundaries_is_refused(tokenizer, data, tmp_path):
    config = transformers.BloomConfig(vocab_size=32, hidden_size=16, n_layer=1, n_head=2)
    model = transformers.BloomForCausalLM(config)
    options = {"data_collator": DataCollator(tokenizer), "train_dataset": pack(data, 8)}
    error, message = RuntimeError, "BloomForCausalLM ignores the boundaries"
    if transformers.__version__ < "5":  # There the model itself refuses them.
        error, message = ValueError, "unexpected arguments.*cu_seq_lens_q"
    with pytest.raises(error, match=message):
        Trainer(model, tiny.arguments(tmp_path), **options).train()


def test_what_cannot_be_kept_apart_is_refused(tokenizer, data):
    flat = DataCollator(tokenizer, padding_free=True)
    with pytest.raises(RuntimeError, match="labels='fixed'"):
        flat(data.replace(labels=torch.zeros(6)))
    with pytest.raises(RuntimeError, match="'position_ids' must count up"):
        flat([{"input_ids": [2, 3], "position_ids": p} for p in ([0, 1], [2, 3])])
    with pytest.raises(RuntimeError, match="'seq_lengths' must add up"):
        DataCollator(tokenizer)([{"input_ids": [2, 3], "seq_lengths": [1, 2]}])
    fixed = DataCollator(tokenizer, padding_free=True, labels="fixed")
    assert fixed(data.replace(labels=torch.arange(6)))["labels"].tolist() == [list(range(6))]


def test_positions_that_start_again_in_padding_keep_their_mask(tokenizer):
    row = {"input_ids": [0, 0, 2, 3], "attention_mask": [0, 0, 1, 1], "position_ids": [1, 1, 0, 1]}
    assert DataCollator(tokenizer)([row]).decode() == [row]


class TestPadding:
    @pytest.mark.parametrize(
        ("key", "fill"),
        [
            ("assistant_masks", 0),
            ("completion_mask", 0),
            ("mm_token_type_ids", 0),
            ("shift_labels", -100),
        ],
    )
    def test_the_librarys_names(self, key, fill):
        collator = DataCollator(tiny.tokenizer(padding_side="left"), 4)
        assert collator([{"input_ids": [2, 3, 4], key: [0, 1, 1]}])[key].tolist() == [
            [fill, 0, 1, 1]
        ]

    def test_the_users_own(self, tokenizer):
        td = TensorDict(input_ids=[[2, 3], [4]], spans=[[1], [2, 3]], batch_size=[2])
        td.update({"tag_labels": [[1, 2], [3]], "extra": {"weight": [[0.5, 1.0], [2.0]]}})
        batch = DataCollator(tokenizer)(td)
        assert batch["tag_labels"].tolist() == [[1, 2], [3, -100]]
        assert batch["extra", "weight"].tolist() == [[0.5, 1], [2, 0]]
        assert batch["spans"].tolist() == [[1], [2, 3]]
        options = {"per_token": {"tag_labels": -1}, "per_row": ["extra"]}
        batch = pickle.loads(pickle.dumps(DataCollator(tokenizer, **options)))(td)
        assert batch["tag_labels"].tolist() == [[1, 2], [3, -1]]
        assert isinstance(batch["extra", "weight"], RaggedTensor)

    EVEN = ({"input_ids": [2, 3, 4], "mine": [1, 2, 3]},) * 2
    ALIKE = ({"input_ids": [2, 3], "mine": [1, 2]}, {"input_ids": [4], "mine": [3]})
    UNLIKE = ({"input_ids": [2], "mine": [1, 2]}, {"input_ids": [3, 4], "mine": [3]})

    def test_even_rows_must_be_named_where_it_matters(self, tokenizer):
        assert DataCollator(tokenizer)(list(self.EVEN))["mine"].shape == (2, 3)
        for options in ({"pad_to_multiple_of": 4}, {"padding_free": True}):
            with pytest.raises(RuntimeError, match=r"'mine'.*per_token=.*per_row="):
                DataCollator(tokenizer, **options)(list(self.EVEN))
        for option, width in [("per_token", 4), ("per_row", 3)]:
            collator = DataCollator(tokenizer, 4, **{option: ["mine"]})
            assert collator(list(self.EVEN))["mine"].shape == (2, width)

    def test_a_later_coincidence_changes_nothing(self, tokenizer):
        collator = DataCollator(tokenizer, 4)
        collator(list(self.UNLIKE))
        assert collator(list(self.ALIKE))["mine"].tolist() == [[1, 2], [3]]
        assert collator(list(self.EVEN))["mine"].shape == (2, 3)

    def test_an_early_coincidence_is_found_out(self, tokenizer):
        collator = DataCollator(tokenizer, 4)
        assert type(collator(list(self.ALIKE))["mine"]) is Tensor
        assert collator(list(self.EVEN))["mine"].shape == (2, 4)
        with pytest.raises(RuntimeError, match=r"'mine'.*per_row="):
            collator(list(self.UNLIKE))

    def test_classes_that_a_later_row_has_as_many_tokens_as(self, tokenizer):
        collator = DataCollator(tokenizer, 4)
        for ids in ([2], [2, 3, 4]):
            assert collator([{"input_ids": ids, "labels": [0, 1, 1]}])["labels"].shape == (1, 3)

    def test_bad_options(self, tokenizer):
        with pytest.raises(ValueError, match="per_token and in per_row"):
            DataCollator(tokenizer, per_token=["x"], per_row=["x"])
        with pytest.raises(KeyError, match="mien"):
            DataCollator(tokenizer, per_token=["mien"])(list(self.ALIKE))
        with pytest.raises(TypeError, match="a processor that has one"):
            DataCollator(transformers.WhisperFeatureExtractor())


def test_the_manual(tmp_path):
    assert run_page(ROOT / "docs" / "fine-tuning.md", tmp_path) == []


def test_the_chat_guide_runs(tmp_path):
    assert run_page(ROOT / "docs/guides/chat.md", tmp_path) == []


def own_collator(rows):
    return {"input_ids": torch.stack([row["input_ids"] for row in rows])}


@pytest.mark.parametrize(
    "make",
    [
        lambda tokenizer: transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        lambda tokenizer: transformers.DataCollatorWithFlattening(),
        lambda tokenizer: Collator(pad={"input_ids": 0, "attention_mask": 0, "labels": -100}),
        lambda tokenizer: own_collator,
    ],
)
def test_a_collator_that_would_lose_the_boundaries_is_refused(data, tokenizer, make, tmp_path):
    trainer = Trainer(tiny.language_model(), tiny.arguments(tmp_path), make(tokenizer))
    with pytest.raises(RuntimeError, match=r"packs.*DataCollator\(tokenizer\)"):
        trainer.evaluate(pack(data, 8))


def test_narrow_labels_are_widened_for_the_boundaries(tokenizer):
    ids = [torch.tensor([4, 5]), torch.tensor([6, 7])]
    rows = TensorDict(input_ids=ids, labels=[row.byte() for row in ids], batch_size=[2])
    batch = DataCollator(tokenizer, padding_free=True)(rows)
    assert batch["labels"].tolist() == [[-100, 5, -100, 7]]


@pytest.mark.parametrize("padding_free", [False, True])
def test_labels_that_overrule_a_mask_warn(data, tokenizer, padding_free):
    data["assistant_masks"] = (data["input_ids"].positions() > 1).long()
    with pytest.warns(UserWarning, match="'assistant_masks' is 0"):
        DataCollator(tokenizer, padding_free=padding_free)(data)
    data["labels"] = data["labels"].masked_fill(data["assistant_masks"] == 0, -100)
    with warnings.catch_warnings(action="error"):
        DataCollator(tokenizer, padding_free=padding_free)(data)


def test_a_stock_loop_leaves_a_null_class_out_of_the_loss(data, tokenizer):
    data.set("labels", [1, 0, 1, 1, 0, 1], valid=[True, False, True, True, True, True])
    batch = DataCollator(tokenizer)(data[:3])
    assert ({**batch}["labels"].tolist(), batch.decode("labels")) == ([1, -100, 1], [1, None, 1])
    assert data["labels"][1] == 0


def test_metrics_get_the_inputs_of_flat_batches(data, tokenizer, tmp_path):
    trainer = Trainer(
        tiny.language_model(),
        tiny.arguments(tmp_path, include_for_metrics=["inputs"], per_device_eval_batch_size=2),
        DataCollator(tokenizer, padding_free=True),
        compute_metrics=lambda given: {"tokens": given.inputs["input_ids"].numel()},
    )
    assert trainer.evaluate(data)["eval_tokens"] == data["input_ids"].numel()


def test_a_split_with_other_codes_warns(data, tokenizer, tmp_path):
    train = data.copy().set("kind", list("ababab"), spec=Spec("categorical"))
    val = data.copy().set("kind", list("bbbbbb"), spec=Spec("categorical"))
    model, arguments = tiny.language_model(), tiny.arguments(tmp_path)
    trainer = Trainer(model, arguments, train_dataset=train, processing_class=tokenizer)
    with pytest.warns(UserWarning, match=r"\['kind'\] have other codes"):
        trainer.get_eval_dataloader(val)
