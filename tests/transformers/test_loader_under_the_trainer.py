"""A Loader in the place of the Trainer's data sets."""

import tempfile

import pytest
import torch
import transformers
from processes import Processes
from resuming import ROWS, Net, check_killed_and_resumed, die, loader, out_of_order, rows

from tdinterop import Collator, UnbatchedTensor
from tdinterop.adapters.transformers import Trainer
from tdinterop.data import Loader
from tdinterop.testing import assert_close


@pytest.fixture(scope="module")
def processes():
    with Processes(2) as started:
        yield started


def arguments(folder, **options):
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    return transformers.TrainingArguments(
        folder, **quiet | {"num_train_epochs": 3, "learning_rate": 0.1} | options
    )


class Model(Net):
    dies_at = None

    def forward(self, batch):
        if len(self.seen) == self.dies_at:
            die()
        return batch.replace(loss=UnbatchedTensor(super().forward(batch)))


def train(rank, folder, mode):
    model = Model()
    model.dies_at = 5 if mode == "killed" else None
    data = loader(seed=7 if mode == "resumed" else 1)  # The checkpoint has the seed.
    trainer = Trainer(model, arguments(folder, save_strategy="steps", save_steps=4), None, data)
    trainer.train(str(folder / "checkpoint-4") if mode == "resumed" else None)
    return model.outcome()


@pytest.mark.skipif(
    torch.__version__ < "2.7", reason="the stock Trainer cannot load an optimizer on two CPU ranks"
)
def test_two_ranks_that_are_killed_end_with_the_same_weights(processes, tmp_path):
    check_killed_and_resumed(processes, train, tmp_path)


def test_any_step_resumes_with_accumulated_gradients_and_evaluation(tmp_path):
    def build(data, **options):
        options = {"gradient_accumulation_steps": 2, "save_steps": 1, "eval_steps": 2} | options
        args = arguments(tmp_path, save_strategy="steps", eval_strategy="steps", **options)
        return Trainer(Model(), args, None, data, data)

    whole = build(loader())
    whole.train()
    for step, batches in [(2, 4), (3, 5), (4, 7)]:
        rest = build(loader(), save_steps=99)
        rest.train(str(tmp_path / f"checkpoint-{step}"))
        assert rest.model.outcome() == (whole.model.seen[batches:], whole.model.outcome()[1])
    path = str(tmp_path / "checkpoint-2")
    for data, reason in [(loader(2), "batch_size"), (Loader(rows().flip(0), 3), "other data")]:
        with pytest.raises(ValueError, match=rf"(?s){reason}.*ignore_data_skip"):
            build(data).train(path)
    assert build(loader(2), ignore_data_skip=True, max_steps=3).train(path).global_step == 3


class Padded(Net):
    def forward(self, id, tokens, labels):
        return {"loss": labels.mean(), "id": id, "length": tokens.sum(1)}


def evaluates(rank):
    def metrics(result):
        assert result.label_ids.tolist() == list(range(ROWS))
        assert len(result.losses) == ROWS
        return {}

    def as_dict(batch):
        return pad(batch).select("id", "tokens", "labels").to_dict()

    pad, labelled = Collator(pad={"tokens": 0}), rows().replace(labels=torch.arange(ROWS) * 1.0)
    with tempfile.TemporaryDirectory() as folder:
        for data in out_of_order():
            result = Trainer(Model(), arguments(folder)).predict(data)
            assert_close(result.predictions, rows())
            assert result.metrics["test_loss"] == pytest.approx(Net()(rows()).item())
        args = arguments(folder, include_for_metrics=["loss"])
        for collate_fn in (None, as_dict):  # Without its own, a Loader uses the Trainer's.
            data = Loader(labelled, 3, shuffle=True, collate_fn=collate_fn)
            result = Trainer(Padded(), args, pad, compute_metrics=metrics).predict(data)
            ids, lengths = result.predictions
            assert ids.tolist() == list(range(ROWS))
            assert lengths.tolist() == labelled["tokens"].lengths.tolist()
            assert result.metrics["test_loss"] == pytest.approx((ROWS - 1) / 2)


def test_predictions_are_in_order_and_the_loss_is_a_mean_over_rows(processes):
    evaluates(0)
    processes.run(evaluates)
