"""The stock transformers.Trainer, with tiny models that are built from a config."""

import numpy as np
import pytest
import torch
import transformers
from batches import check, each_form, each_kind, each_ndim, make, row_ids
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from tdinterop import Collator, TensorClass, TensorDict, collate

LENGTHS = [3, 6, 2, 5, 6, 4, 2, 3, 5, 4]  # Batches of 4 leave an uneven last one.
FILL = {"input_ids": 0, "attention_mask": 0, "labels": -100}
BY_LENGTH = {"train_sampling_strategy": "group_by_length"}
needs_grouping = pytest.mark.skipif(
    not hasattr(transformers.TrainingArguments, "train_sampling_strategy"),
    reason="this Trainer's group_by_length reads only rows that are real dicts",
)


class Tokens(TensorClass):
    input_ids: Tensor
    labels: Tensor
    attention_mask: Tensor | None = None
    text: list[str] | None = None


def sentences():
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(1, 20, [length], generator=generator) for length in LENGTHS]
    return [{"input_ids": r, "attention_mask": torch.ones_like(r), "labels": r} for r in rows]


def pad_dicts(rows):
    return {key: pad_sequence([r[key] for r in rows], True, fill) for key, fill in FILL.items()}


def padded_dicts():
    columns = pad_dicts(sentences())
    return [{key: column[i] for key, column in columns.items()} for i in range(len(LENGTHS))]


def tokens(form, columns, batch_size):
    return (TensorDict if form == "TensorDict" else Tokens)(**columns, batch_size=batch_size)


def ragged_tokens(form):
    columns = {key: [row[key] for row in sentences()] for key in ("input_ids", "labels")}
    return tokens(form, columns, [len(LENGTHS)])


def padding_collator(**options):
    pad = {"input_ids": 0, "labels": -100}
    return Collator(pad=pad, mask={"input_ids": "attention_mask"}, **options)


def language_model():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=20,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    return transformers.LlamaForCausalLM(config)


@pytest.fixture
def trainer(tmp_path):
    def build(model, data, collator, **options):
        arguments = transformers.TrainingArguments(
            tmp_path,
            use_cpu=True,
            num_train_epochs=1,
            per_device_train_batch_size=4,
            per_device_eval_batch_size=4,
            learning_rate=0.01,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **options,
        )
        return transformers.Trainer(model, arguments, collator, data, data)

    return build


def outcome(trainer):
    """Train, evaluate and predict."""
    torch.manual_seed(0)  # group_by_length draws from the global generator.
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert len(set(losses)) > 1
    predicted = trainer.predict(trainer.eval_dataset)
    assert len(predicted.predictions) == len(trainer.eval_dataset)
    return {
        "losses": losses,
        "tokens": trainer.state.num_input_tokens_seen,
        "operations": trainer.state.total_flos,
        "eval_loss": trainer.evaluate()["eval_loss"],
        "predictions": predicted.predictions,
        "labels": predicted.label_ids,
    }


def assert_same_outcome(ours, plain):
    np.testing.assert_equal(outcome(ours), outcome(plain))


def padded_tokens(form, ndim, strings):
    columns = pad_dicts(sentences())
    if strings:
        words = [[f"word {token}" for token in row] for row in columns["input_ids"].tolist()]
        columns["text"] = words if ndim == 2 else [" ".join(row) for row in words]
    return tokens(form, columns, columns["input_ids"].shape[:ndim])


@each_form
@each_ndim
@pytest.mark.parametrize("collator", [collate, None], ids=["collate", "default"])
def test_padded_tokens_train_as_dicts_do(trainer, form, ndim, collator):
    ours = trainer(language_model(), padded_tokens(form, ndim, strings=False), collator)
    assert_same_outcome(ours, trainer(language_model(), padded_dicts(), None))


@each_form
@each_ndim
def test_a_model_that_takes_any_keyword_ignores_the_strings(trainer, form, ndim):
    ours = trainer(language_model(), padded_tokens(form, ndim, strings=True), collate)
    assert_same_outcome(ours, trainer(language_model(), padded_dicts(), None))


@each_form
def test_the_default_collator_skips_a_rows_string_as_it_does_in_a_dict(trainer, form):
    ours = trainer(language_model(), padded_tokens(form, 1, strings=True), None)
    assert set(next(iter(ours.get_train_dataloader()))) == set(FILL)
    assert_same_outcome(ours, trainer(language_model(), padded_dicts(), None))


@each_form
def test_the_default_collator_refuses_many_strings_in_a_row(trainer, form):
    with pytest.raises((TypeError, ValueError), match="str"):
        trainer(language_model(), padded_tokens(form, 2, strings=True), None).train()


@each_form
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_accumulation_steps": 2},
        {"label_smoothing_factor": 0.1},
        {"remove_unused_columns": False},
        {"bf16": True},
        {"include_num_input_tokens_seen": "all"},
        pytest.param(BY_LENGTH, marks=needs_grouping),
    ],
    ids=lambda options: next(iter(options), "defaults"),
)
def test_ragged_tokens_train_as_padded_dicts_do(trainer, form, options):
    ours = trainer(language_model(), ragged_tokens(form), padding_collator(), **options)
    assert_same_outcome(ours, trainer(language_model(), sentences(), pad_dicts, **options))


def test_a_collator_makes_a_tensorclass_of_dict_rows(trainer):
    ours = trainer(language_model(), sentences(), padding_collator(into=Tokens))
    assert isinstance(next(iter(ours.get_train_dataloader())), Tokens)
    assert_same_outcome(ours, trainer(language_model(), sentences(), pad_dicts))


@each_form
def test_tokens_are_counted_without_the_padding(trainer, form):
    options = {"include_num_input_tokens_seen": "non_padding"}
    ours = trainer(language_model(), ragged_tokens(form), padding_collator(), **options)
    ours.train()
    assert ours.state.num_input_tokens_seen == sum(LENGTHS)


@each_form
@needs_grouping
def test_group_by_length_reads_each_rows_length(trainer, form):
    ours = trainer(language_model(), ragged_tokens(form), padding_collator(), **BY_LENGTH)
    lengths = [n for b in ours.get_train_dataloader() for n in b["attention_mask"].sum(1).tolist()]
    assert lengths[0] == max(LENGTHS)
    assert sorted(lengths) == sorted(LENGTHS)


def test_a_sampler_that_reads_only_dicts_takes_rows_from_to_dict(trainer):
    is_recent = hasattr(transformers.TrainingArguments, "train_sampling_strategy")
    option = (
        {"train_sampling_strategy": "batch_rebalance"} if is_recent else {"group_by_length": True}
    )
    data = ragged_tokens("TensorDict")
    with pytest.raises(ValueError, match="items are dictionaries"):
        trainer(language_model(), data, padding_collator(), **option).get_train_dataloader()
    ours = trainer(language_model(), [row.to_dict() for row in data], padding_collator(), **option)
    lengths = [n for b in ours.get_train_dataloader() for n in b["attention_mask"].sum(1).tolist()]
    assert set(lengths) == set(LENGTHS)


@each_form
def test_the_default_collator_refuses_ragged_rows(trainer, form):
    with pytest.raises(RuntimeError, match="equal size"):
        trainer(language_model(), ragged_tokens(form), None).train()


class Regression(nn.Module):
    """Keeps the keywords that it is called with."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(3, 3)
        self.received = []

    def forward(self, x, ids, parts, strings=None, ragged=None, unbatched=None, whole=None):
        other = {"strings": strings, "ragged": ragged, "unbatched": unbatched, "whole": whole}
        self.received.append({"x": x, "ids": ids, "parts": parts} | other)
        y = self.layer(x / 16)
        return {"loss": (y - parts["size"] / 16).square().mean(), "y": y}


@each_form
@each_ndim
@each_kind
def test_prepared_inputs_keep_their_class_and_batch_size(trainer, form, ndim, kind):
    ids = row_ids(4, ndim)
    prepared = trainer(Regression(), None, collate)._prepare_inputs(make(ids, form, kind))
    check(prepared, ids, form, kind)


@each_form
@each_ndim
@each_kind
def test_every_entry_reaches_forward_with_its_rows(trainer, form, ndim, kind):
    ids, model = row_ids(10, ndim), Regression()
    data = make(ids, form, kind)
    dicts = [{"x": r["x"], "ids": r["ids"], "parts": r["parts"].to_dict()} for r in data]
    plain = trainer(Regression(), dicts, torch.utils.data.default_collate, label_names=["ids"])
    assert_same_outcome(trainer(model, data, collate, label_names=["ids"]), plain)
    assert len(model.received) == 9
    for keywords in model.received:
        expected = make(keywords["ids"], form, kind)
        assert type(keywords["parts"]) is type(expected["parts"])
        assert keywords["parts"].batch_size == expected["parts"].batch_size
        if kind == "ragged":
            assert torch.equal(keywords[kind].padded(-1), expected[kind].padded(-1))
        elif kind != "tensors":
            np.testing.assert_array_equal(keywords[kind], expected[kind])


@each_form
def test_a_column_that_forward_rejects_is_an_error(trainer, form):
    class Strict(Regression):
        def forward(self, x, ids, parts):
            return super().forward(x, ids, parts)

    with pytest.raises(TypeError, match="unexpected keyword argument 'strings'"):
        trainer(Strict(), make(row_ids(4), form, "strings"), collate).train()
