"""What TrainerMixin leaves to the trainer that it wraps, and what it keeps from a model."""

import pytest
import torch
import transformers
from torch import nn

from tdinterop import Collator, Spec, TensorDict, collate
from tdinterop.adapters.transformers import Trainer, TrainerMixin

ROWS = 6
GROUPED = (
    {"train_sampling_strategy": "group_by_length"}
    if hasattr(transformers.TrainingArguments, "train_sampling_strategy")
    else {"group_by_length": True}
)


def arguments(folder, **options):
    return transformers.TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=1,
        per_device_train_batch_size=ROWS,
        per_device_eval_batch_size=2,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options,
    )


def rows():
    n = torch.arange(ROWS)
    return TensorDict(x=n[:, None] * 1.0, labels=n % 2, weight=n * 0.0 + 3, batch_size=[ROWS])


class Classifier(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(1, 2)

    def forward(self, x, labels=None):
        logits = super().forward(x)
        loss = {} if labels is None else {"loss": nn.functional.cross_entropy(logits, labels)}
        return loss | {"logits": logits}


class Weighted(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        weight = inputs.get("weight", torch.ones(1))  # It stays in the inputs, as the text does.
        outputs = model(**inputs)
        loss = outputs["loss"] * weight.mean()
        return (loss, outputs) if return_outputs else loss


class Mixed(TrainerMixin, Weighted):
    pass


def plain_loss(data):
    return Classifier()(data["x"], data["labels"])["loss"].item()


@pytest.mark.parametrize("label", ["labels", "label"])
def test_a_wrapped_loss_gets_every_entry_and_the_model_its_own(tmp_path, label):
    data = rows().exclude("labels").update({label: rows()["labels"], "text": list("abcdef")})
    trainer = Mixed(Classifier(), arguments(tmp_path), Collator(), data)
    expected = pytest.approx(3 * plain_loss(rows()))
    assert trainer.evaluate(data)["eval_loss"] == expected
    assert trainer.train().training_loss == expected
    assert not trainer.model._forward_pre_hooks


def test_declared_columns_reach_a_collator_and_a_models_kwargs(tmp_path):
    class Declaring(transformers.Trainer):
        def _set_signature_columns_if_needed(self):
            self._signature_columns = ["x", "labels", "weight"]

    class Mine(TrainerMixin, Declaring):
        pass

    class Open(Classifier):
        def forward(self, x, labels, **kwargs):
            assert "text" not in kwargs
            return {"loss": super().forward(x, labels)["loss"] * kwargs["weight"].mean()}

    data = rows().update(text=list("abcdef"))
    for collator in (None, transformers.DefaultDataCollator(), lambda samples: collate(samples)):
        trainer = Mine(Open(), arguments(tmp_path), collator, data)
        assert trainer.train().training_loss == pytest.approx(3 * plain_loss(data))


def test_a_wrapped_prediction_step_runs(tmp_path):
    class Scaling(transformers.Trainer):
        def prediction_step(self, model, inputs, *args, **options):
            loss, logits, labels = super().prediction_step(model, inputs, *args, **options)
            return loss, logits * inputs["weight"][:, None], labels

    class Mine(TrainerMixin, Scaling):
        pass

    data = rows().update(text=list("abcdef"))
    result = Mine(Classifier(), arguments(tmp_path)).predict(data)
    expected = 3 * Classifier()(data["x"])["logits"]
    torch.testing.assert_close(torch.from_numpy(result.predictions), expected)


def test_predict_keeps_the_order_when_rows_are_grouped_by_length(tmp_path):
    class Lengths(Classifier):
        def forward(self, input_ids):
            return {"loss": self.weight.sum(), "length": input_ids.sum(1)}

    lengths = [2, 5, 1, 6, 3, 4]
    data = TensorDict(input_ids=[torch.ones(n) for n in lengths], batch_size=[ROWS])
    collator = Collator(pad={"input_ids": 0})
    trainer = Trainer(Lengths(), arguments(tmp_path, **GROUPED), collator, data)
    assert trainer.predict(data).predictions.tolist() == lengths
    (batch,) = trainer.get_train_dataloader()
    assert batch["input_ids"].sum(1).tolist() == sorted(lengths, reverse=True)


def with_a_null(key):
    data = rows()
    return data.set(key, data[key], valid=torch.arange(ROWS) != 2)


@pytest.mark.parametrize("key", ["labels", "x"])
@pytest.mark.parametrize("collator", [None, transformers.DefaultDataCollator()], ids=bool)
@pytest.mark.parametrize("cls", [Trainer, Mixed])
def test_no_null_reaches_forward_as_a_bare_tensor(tmp_path, cls, collator, key):
    trainer = cls(Classifier(), arguments(tmp_path), collator, with_a_null(key))
    for run in (trainer.train, lambda: trainer.predict(with_a_null(key))):
        with pytest.raises(ValueError, match=f"'{key}' has nulls"):
            run()


def test_a_null_that_nothing_reads_does_no_harm_and_one_that_a_loss_reads_is_loud(tmp_path):
    data = with_a_null("weight")
    loss = Trainer(Classifier(), arguments(tmp_path), None, data).train().training_loss
    assert loss == pytest.approx(plain_loss(data))
    with pytest.raises(AttributeError, match="Column"):
        Mixed(Classifier(), arguments(tmp_path), None, data).train()


def test_filled_null_labels_are_left_out_of_the_loss(tmp_path):
    data = with_a_null("labels").fill_nulls({"labels": -100})
    loss = Trainer(Classifier(), arguments(tmp_path), None, data).train().training_loss
    assert loss == pytest.approx(plain_loss(data[[0, 1, 3, 4, 5]]))


def test_metrics_never_see_a_null_label_as_0(tmp_path):
    class Whole(Classifier):
        def forward(self, batch):
            known = batch[batch.valid("labels")]
            return {"loss": self.weight.sum() * len(known), "y": batch["x"]}

    trainer = Trainer(Whole(), arguments(tmp_path))
    assert "eval_loss" in trainer.evaluate(with_a_null("labels"))
    with pytest.raises(ValueError, match="'labels' has nulls"):
        trainer.predict(with_a_null("labels"))
    coded = rows().set("labels", [0, -1] * 3, spec=Spec("categorical", labels=["a"]))
    assert trainer.predict(coded).label_ids.tolist() == [0, -1] * 3
