"""The adapter's Trainers, in one process and in two."""

import inspect
import tempfile
import time

import described
import hiding
import numpy as np
import pytest
import torch
import transformers
from accelerate.data_loader import DataLoaderShard
from batches import Batch, Stream, check, each_form, each_kind, each_ndim, make, row_ids
from processes import Processes
from torch import nn

from tdinterop import (
    Collator,
    NonTensorData,
    RaggedTensor,
    TensorClass,
    TensorDict,
    UnbatchedTensor,
    cat,
    collate,
)
from tdinterop.adapters.transformers import DataCollator, Seq2SeqTrainer, Trainer, tokenize

ROWS = 11
TEXTS = [" ".join(["the quick brown fox jumps"[: 5 * n + 3]] * (n % 3 + 1)) for n in range(7)]
HAS_RESUMING_HOOK = hasattr(transformers.Trainer, "get_resumed_dataloader")
KEEPS_THE_EPOCH = "iteration" in inspect.signature(DataLoaderShard).parameters


def arguments(folder, batch=4, kind=transformers.TrainingArguments, **options):
    defaults = {
        "use_cpu": True,
        "num_train_epochs": 2,
        "per_device_train_batch_size": batch,
        "per_device_eval_batch_size": batch,
        "learning_rate": 0.01,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    return kind(folder, **defaults | options)


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(3, 3)

    def loss(self, x, parts):
        return (self.layer(x / 16) - parts["size"] / 16).square().mean()

    def forward(self, x, parts):
        return {"loss": self.loss(x, parts), "y": self.layer(x)}


class Echo(Keywords):
    """Takes the batch, checks it, and returns it with a loss."""

    def __init__(self, form, kind):
        super().__init__()
        self.form, self.kind = form, kind

    def forward(self, batch):
        check(batch, batch["ids"], self.form, self.kind)
        loss = UnbatchedTensor(self.loss(batch["x"], batch["parts"]))
        return TensorDict(loss=loss, y=self.layer(batch["x"]), batch=batch, batch_size=batch.shape)


class Sequential(Trainer):
    def _get_train_sampler(self, *_):  # Transformers 4.57 has no argument for it.
        return torch.utils.data.SequentialSampler(self.train_dataset)


def run(form, kind, ndim=1, batch=4, train_rows=ROWS, stream=False, shuffle=True, **options):
    """Train, evaluate and predict. Check the rows, and return the numbers."""
    ids, seen = row_ids(ROWS, ndim), []
    data, train = make(ids, form, kind), make(row_ids(train_rows, ndim), form, kind)
    if stream:
        data, train = Stream(data), Stream(train)

    def metrics(result):
        seen.append(result)
        return {"mean": result.predictions["y"].mean()}

    with tempfile.TemporaryDirectory() as folder:
        args = arguments(
            folder, batch, label_names=["ids"], include_for_metrics=["inputs"], **options
        )
        cls = Trainer if shuffle else Sequential
        trainer = cls(Echo(form, kind), args, None, train, data, compute_metrics=metrics)
        trainer.train()
        evaluated, predicted = trainer.evaluate(), trainer.predict(data)
    assert len(seen) == 2
    for result in [*seen, predicted]:
        check(result.predictions["batch"], ids, form, kind)
        assert result.label_ids.tolist() == ids.tolist()
    check(seen[0].inputs, ids, form, kind)
    assert trainer.args.include_for_metrics == ["inputs"]
    y = predicted.predictions["y"]
    with torch.no_grad():
        torch.testing.assert_close(y, trainer.model.layer(make(ids, form)["x"]))
        whole = trainer.model.loss(*make(ids, form).select("x", "parts").values()).item()
    return {
        "losses": losses(trainer),
        "y": y.flatten().tolist(),
        "metrics": [evaluated["eval_loss"], evaluated["eval_mean"], whole],
    }


def assert_alike(ours, expected):
    for key, numbers in expected.items():
        assert ours[key] == pytest.approx(numbers, rel=1e-4, abs=1e-5), key


@pytest.fixture(scope="module")
def processes():
    with Processes() as started:
        yield started


def on_rank(rank, args, options):
    return run(*args, **options)


@each_form
@each_kind
@each_ndim
def test_two_processes_equal_one(processes, form, kind, ndim):
    # 11 rows in batches of 2 x 2: the last step has 3 rows, and its first row again as a filler.
    order = {"shuffle": False}
    expected = run(form, kind, ndim, 4, [*range(ROWS), 0], **order)
    assert len(set(expected["losses"])) == 6
    for result in processes.run(on_rank, (form, kind, ndim, 2), order):
        assert_alike(result, expected)
        assert result["metrics"][0] == pytest.approx(result["metrics"][2], rel=1e-5)


@pytest.mark.parametrize(
    ("batch", "options"),
    [(4, {}), (8, {"accelerator_config": {"split_batches": True}})],
    ids=["a rank with only fillers", "split_batches"],
)
def test_two_processes_shuffle_and_accumulate_as_one_does(processes, batch, options):
    shared = {"gradient_accumulation_steps": 2, "train_rows": 32}
    expected = run("TensorClass", "ragged", 1, 8, **shared)
    for result in processes.run(on_rank, ("TensorClass", "ragged", 1, batch), shared | options):
        assert_alike(result, expected)


@each_form
@each_kind
def test_streams_in_one_process_and_in_two(processes, form, kind):
    options = {"max_steps": 3, "train_rows": 12}
    expected = run(form, kind, shuffle=False, **options)
    assert_alike(run(form, kind, stream=True, **options), expected)
    for result in processes.run(on_rank, (form, kind, 1, 2), options | {"stream": True}):
        assert_alike(result, expected)


def predict_padded_stream(rank):
    class Lengths(Keywords):
        def forward(self, input_ids):
            lengths = input_ids.sum(1).float()
            return {"loss": lengths.mean(), "lengths": lengths}

    rows = Stream([{"input_ids": [1] * (n + 1), "name": str(n)} for n in range(ROWS)])
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(Lengths(), arguments(folder, 2), Collator(pad={"input_ids": 0}))
        result = trainer.predict(rows)
    return result.predictions.tolist(), result.metrics["test_loss"]


def test_two_processes_share_a_stream_whose_batches_have_different_widths(processes):
    assert processes.run(predict_padded_stream) == [(list(range(1, ROWS + 1)), 6)] * 2


@each_form
@each_kind
def test_entries_that_forward_does_not_take_are_held_back(tmp_path, form, kind):
    data = make(row_ids(ROWS), form, kind)
    dicts = [{"x": row["x"], "parts": row["parts"].to_dict()} for row in data]
    ours = Trainer(Keywords(), arguments(tmp_path), None, data)
    plain = transformers.Trainer(
        Keywords(), arguments(tmp_path), torch.utils.data.default_collate, dicts
    )
    ours.train()
    plain.train()
    assert losses(ours) == losses(plain)
    assert ours.predict(data).predictions.tolist() == plain.predict(dicts).predictions[1].tolist()


def test_plain_dicts_keep_the_librarys_behaviour(tmp_path):
    class Flat(Keywords):
        def forward(self, x, labels):
            return {"loss": self.loss(x, {"size": labels}), "y": self.layer(x)}

    rows = [{"x": x, "labels": -x, "other": object()} for x in torch.rand(ROWS, 3)]
    results = []
    for kind in (Trainer, transformers.Trainer):
        trainer = kind(Flat(), arguments(tmp_path), None, rows)
        assert type(next(iter(trainer.get_train_dataloader()))) is dict
        trainer.train()
        results.append([losses(trainer), *trainer.predict(rows)[:2]])
    np.testing.assert_equal(*results)


@each_form
@pytest.mark.parametrize(("stream", "step"), [(False, 2), (False, 4), (True, 4)])
def test_resuming_repeats_the_rest_of_the_run(tmp_path, form, stream, step):
    if stream and not HAS_RESUMING_HOOK:
        pytest.skip("this Trainer has no get_resumed_dataloader, and takes the stock dispatcher")
    if step == 4 and not (HAS_RESUMING_HOOK or KEEPS_THE_EPOCH):
        pytest.skip("these versions resume a later epoch in the first one's order, for any data")
    data = make(row_ids(24 if stream else ROWS), form, "strings")

    def build():
        args = arguments(
            tmp_path, 2, save_strategy="steps", save_steps=2, gradient_accumulation_steps=2
        )
        args.max_steps = 6
        return Trainer(Echo(form, "strings"), args, None, Stream(data) if stream else data)

    whole, resumed = build(), build()
    whole.train()
    resumed.train(str(tmp_path / f"checkpoint-{step}"))
    assert losses(resumed) == losses(whole)
    assert torch.equal(resumed.model.layer.weight, whole.model.layer.weight)


def test_overrides_and_the_model_see_the_whole_batch(tmp_path):
    seen = []

    class Named(Keywords):
        def forward(self, batch):
            assert batch.names == ["row"]
            return TensorDict(loss=self.loss(batch["x"], batch["parts"]), y=batch["x"])

    class Mine(Trainer):
        def compute_loss(self, model, inputs, **options):
            seen.extend(inputs["strings"])
            return super().compute_loss(model, inputs, **options)

        def prediction_step(self, *args, **options):
            loss, predictions, labels = super().prediction_step(*args, **options)
            return loss, predictions * 2, labels

    data = make(row_ids(ROWS), "TensorDict", "strings").refine_names("row")
    trainer = Mine(Named(), arguments(tmp_path, num_train_epochs=1), None, data)
    trainer.train()
    assert sorted(seen) == sorted(data["strings"])
    assert torch.equal(trainer.predict(data).predictions["y"], data["x"] * 2)


class Doubler(Keywords):
    def forward(self, batch):
        width = batch["labels"].padded() * self.layer.bias[0]
        return Batch(x=width, ragged=batch["labels"], batch_size=batch.shape)


def ragged_labels():
    return TensorDict(labels=[torch.ones(n + 1) for n in range(ROWS)], batch_size=[ROWS])


def squared(outputs, labels, num_items_in_batch):
    return outputs.x.square().mean()


def test_ragged_labels_and_outputs_whose_width_changes(tmp_path):
    trainer = Trainer(Doubler(), arguments(tmp_path), compute_loss_func=squared)
    result = trainer.predict(ragged_labels())
    assert isinstance(result.predictions, Batch)
    assert result.predictions.x.lengths.tolist() == [4] * 4 + [8] * 4 + [11] * 3
    assert isinstance(result.label_ids, RaggedTensor)
    assert result.label_ids.lengths.tolist() == list(range(1, ROWS + 1))


def counts_ragged_labels(rank):
    counts = []

    def loss(outputs, labels, num_items_in_batch):
        counts.append(num_items_in_batch)
        return outputs["y"].sum()

    class Constant(Keywords):
        def forward(self, batch):
            return {"y": self.layer.bias.expand(len(batch), 3) + self.layer.weight.sum()}

    # One batch is even, so its labels are dense, and the others' are ragged.
    labels = [[1, 1], [1, 1], [1], [1, -100, 1], [1], [1, 1], [1], [1, 1]]
    rows = [{"labels": torch.tensor(row)} for row in labels]
    with tempfile.TemporaryDirectory() as folder:
        steps = 4 // (torch.distributed.get_world_size() if rank is not None else 1)
        options = {"gradient_accumulation_steps": steps, "average_tokens_across_devices": True}
        args = arguments(folder, 2, num_train_epochs=1, **options)
        Sequential(Constant(), args, collate, rows, compute_loss_func=loss).train()
    assert counts == [13] * steps


def test_ragged_labels_are_counted_for_accumulated_gradients(processes):
    counts_ragged_labels(None)
    processes.run(counts_ragged_labels)


def test_a_model_with_no_config_keeps_an_output_named_cache(tmp_path):
    class Caching(Keywords):
        def forward(self, batch):
            return batch.replace(cache=batch["x"])

    data = make(row_ids(ROWS), "TensorDict")
    predictions = Trainer(Caching(), arguments(tmp_path)).predict(data).predictions
    assert torch.equal(predictions["cache"], data["x"])


def test_a_batch_may_ask_for_a_loss_without_labels(tmp_path):
    class Contrastive(Keywords):
        def forward(self, x, return_loss=False):
            return {"loss": torch.ones(()), "y": x} if return_loss else {"y": x}

    class Doubling(Trainer):
        def compute_loss(self, *args, **options):
            loss, outputs = super().compute_loss(*args, **options)
            return loss * 2, outputs

    data = TensorDict(x=torch.ones(3, 2), return_loss=NonTensorData(True), batch_size=[3])
    assert Doubling(Contrastive(), arguments(tmp_path)).evaluate(data)["eval_loss"] == 2


def collate_the_first_slowly(rows):
    batch = collate(rows)
    time.sleep(0.5 if batch["ids"][0] == 0 else 0)
    return batch


@pytest.mark.skipif(
    not hasattr(transformers.TrainingArguments, "dataloader_in_order"),
    reason="this Trainer has no dataloader_in_order",
)
def test_predictions_are_in_order_even_if_training_batches_need_not_be(tmp_path):
    args = arguments(tmp_path, dataloader_num_workers=2, dataloader_in_order=False)
    trainer = Trainer(Echo("TensorDict", "tensors"), args, collate_the_first_slowly)
    result = trainer.predict(make(row_ids(ROWS), "TensorDict"))
    check(result.predictions["batch"], row_ids(ROWS), "TensorDict")
    assert not trainer.args.dataloader_in_order


def loss_with_a_nan_step(rank, filtered):
    class Mean(Keywords):
        def forward(self, labels):
            return {"loss": labels.mean(), "y": labels}

    labels = torch.tensor([torch.nan] * 2 + [1.0] * 6)
    rows = [TensorDict(labels=labels, batch_size=[8]), [{"labels": label} for label in labels]]
    with tempfile.TemporaryDirectory() as folder:
        args = arguments(folder, 2, logging_nan_inf_filter=filtered)
        return [Trainer(Mean(), args).evaluate(data)["eval_loss"] for data in rows]


@pytest.mark.parametrize("filtered", [False, True])
def test_two_processes_treat_a_nan_loss_as_the_library_does(processes, filtered):
    for ours, expected in processes.run(loss_with_a_nan_step, filtered):
        np.testing.assert_equal(ours, expected)


def test_metrics_by_batch_and_preprocessing_get_containers(tmp_path):
    seen = []

    def metrics(result, compute_result):
        seen.append(result.predictions)
        return {"rows": len(cat(seen))}

    trainer = Trainer(
        Doubler(),
        arguments(tmp_path, batch_eval_metrics=True),
        compute_loss_func=squared,
        compute_metrics=metrics,
        preprocess_logits_for_metrics=lambda output, labels: output.select("ragged"),
    )
    assert trainer.evaluate(ragged_labels())["eval_rows"] == ROWS
    assert cat(seen).ragged.lengths.tolist() == list(range(1, ROWS + 1))


def test_an_unbatched_output_that_changes_must_be_ignored_by_name(tmp_path):
    class Extra(Keywords):
        def forward(self, batch):
            return batch.replace(extra=UnbatchedTensor(batch["x"].sum()))

    trainer, data = Trainer(Extra(), arguments(tmp_path)), make(row_ids(ROWS), "TensorDict")
    with pytest.raises(RuntimeError, match=r"(?s)extra.*ignore_keys"):
        trainer.predict(data)
    check(trainer.predict(data, ignore_keys=["extra"]).predictions, row_ids(ROWS), "TensorDict")


def test_dict_rows_keep_their_columns_for_a_model_that_takes_the_batch(tmp_path):
    class Rows(Keywords):
        def forward(self, batch):
            return batch

    rows = [{"x": float(i), "name": f"row {i}"} for i in range(ROWS)]
    trainer = Trainer(Rows(), arguments(tmp_path), collate)
    assert trainer.predict(rows).predictions["name"] == [row["name"] for row in rows]
    assert trainer.args.remove_unused_columns


def test_data_parallel_is_refused(tmp_path):
    class TwoGpus(transformers.TrainingArguments):
        n_gpu = 2

    with pytest.raises(RuntimeError, match=r"DataParallel.*torchrun"):
        Trainer(nn.DataParallel(Keywords()), arguments(tmp_path))
    with pytest.raises(RuntimeError, match=r"DataParallel.*torchrun"):
        Trainer(Keywords(), arguments(tmp_path, kind=TwoGpus))


@pytest.mark.parametrize(
    "options", [{}, {"gradient_accumulation_steps": 2, "label_smoothing_factor": 0.1}], ids=str
)
def test_a_pretrained_model_has_the_losses_of_a_plain_dict_run(tmp_path, options):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    data = tokenize(tokenizer, TEXTS).update({"label": [n % 2 for n in range(7)], "text": TEXTS})
    dicts = [dict(tokenizer(text), label=n % 2) for n, text in enumerate(TEXTS)]
    results = []
    for kind, rows in [(Trainer, data), (transformers.Trainer, dicts)]:
        torch.manual_seed(0)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
        args = arguments(tmp_path, learning_rate=1e-4, **options)
        trainer = kind(model, args, None, rows, processing_class=tokenizer)
        trainer.train()
        predictions, labels, metrics = trainer.predict(rows)
        flos = trainer.state.total_flos
        results.append([losses(trainer), flos, predictions, labels, metrics["test_loss"]])
    np.testing.assert_equal(*results)


def translate(rank, ours, batch, steps):
    name = "google-t5/t5-small"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    texts, targets = [f"translate English to German: {text}" for text in TEXTS], TEXTS[::-1]
    if ours:
        rows = tokenize(tokenizer, texts, text_target=targets).update({"inputs": texts})
        kind, collator = Seq2SeqTrainer, DataCollator(tokenizer)
    else:
        rows = [dict(tokenizer(a, text_target=b)) for a, b in zip(texts, targets, strict=True)]
        kind, collator = transformers.Seq2SeqTrainer, transformers.DataCollatorForSeq2Seq(tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        options = {"predict_with_generate": True, "generation_max_length": 6, "max_steps": steps}
        args = arguments(folder, batch, transformers.Seq2SeqTrainingArguments, **options)
        args.learning_rate = 1e-4
        if steps > 0:  # One batch: the library's mean would overweigh a short last one.
            args.per_device_eval_batch_size = len(texts)
        trainer = kind(model, args, collator, rows, rows, tokenizer)
        trainer.compute_metrics = lambda result: {"rows": len(result.predictions)}
        if steps > 0:
            trainer.train()
        else:
            assert trainer.evaluate()["eval_rows"] == len(texts)
        predictions, labels, metrics = trainer.predict(rows)
    return predictions, labels, losses(trainer), metrics["test_loss"]


def test_generation_equals_a_plain_dict_run():
    np.testing.assert_equal(translate(0, True, 4, 2), translate(0, False, 4, 2))


def test_two_processes_generate_each_row_once(processes):
    expected = translate(0, True, 4, -1)
    for result in processes.run(translate, True, 2, -1):
        np.testing.assert_equal(result[0], expected[0])
        # The library fills labels with the padding id, 0, or with -100, by their batch's width.
        np.testing.assert_equal(result[1].clip(0), expected[1].clip(0))


def test_generate_gets_only_what_it_names(tmp_path):
    class Generator(Echo):
        def generate(self, ids, synced_gpus):
            return ids[:, None].repeat(1, 2)

    model, data = Generator("TensorDict", "strings"), make(row_ids(ROWS), "TensorDict", "strings")
    model.generation_config = transformers.GenerationConfig(max_length=2)
    options = {"predict_with_generate": True, "label_names": ["ids"]}
    args = arguments(tmp_path, kind=transformers.Seq2SeqTrainingArguments, **options)
    result = Seq2SeqTrainer(model, args).predict(data)
    assert result.predictions.tolist() == [[i, i] for i in range(ROWS)]
    assert result.label_ids.tolist() == list(range(ROWS))


@pytest.mark.parametrize("pops", [False, True])
def test_specs_and_nulls_reach_the_model_and_the_predictions(pops, tmp_path):
    class Model(Keywords):
        def forward(self, batch):
            described.check(batch.exclude("ids", "spare"), batch["ids"])
            loss = UnbatchedTensor(self.layer.weight.sum())
            return TensorDict(loss=loss, batch=batch, batch_size=batch.shape)

    class Popping(Trainer):
        def compute_loss(self, model, inputs, **options):
            inputs.pop("spare")
            return super().compute_loss(model, inputs, **options)

    ids = row_ids(7)
    data = described.make(ids).update(ids=ids, spare=ids)
    trainer = (Popping if pops else Trainer)(Model(), arguments(tmp_path), train_dataset=data)
    trainer.train()
    described.check(trainer.predict(data).predictions["batch"].exclude("ids", "spare"), ids)


class Labelled(TensorClass):
    input_ids: torch.Tensor
    label: torch.Tensor
    text: str


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(8, 2)

    def forward(self, input_ids, attention_mask=None, labels=None):
        logits = self.table(input_ids).mean(1)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


@pytest.mark.parametrize("form", [Labelled, TensorDict])
@pytest.mark.parametrize("foreign", [False, True])
def test_rows_with_a_label_and_a_string(tmp_path, form, foreign):
    ids, label = torch.arange(8).view(4, 2), torch.tensor([0, 1, 1, 0])
    data = form(input_ids=ids, label=label, text=list("abcd"), batch_size=[4])
    collator = None
    if foreign:
        name = "sentence-transformers/all-MiniLM-L6-v2"
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        collator = transformers.DataCollatorWithPadding(tokenizer)

    def metrics(result):
        return {"labels": result.label_ids.tolist()}

    trainer = Trainer(Classifier(), arguments(tmp_path), collator, data, compute_metrics=metrics)
    trainer.train()
    result = trainer.evaluate(data)
    assert result["eval_labels"] == label.tolist()
    assert result["eval_loss"] == pytest.approx(trainer.model(ids, labels=label)["loss"].item())


class Hidden(Keywords):
    """Takes a class whose fields hide the methods, and returns one."""

    def forward(self, batch):
        y = self.layer(batch.x)
        return hiding.make(batch.ids, y=y, loss=UnbatchedTensor(y.square().mean()))


class Named(Keywords):
    def forward(self, x):
        return {"loss": self.layer(x).square().mean()}


def uses_fields_that_hide_methods(rank):
    ids = torch.arange(ROWS)
    text, labels = [str(i) for i in range(ROWS)], [torch.ones(i % 3).long() for i in range(ROWS)]
    data = hiding.make(ids, ids=ids, x=torch.ones(ROWS, 3), text=text, labels=labels)
    with tempfile.TemporaryDirectory() as folder:
        args = arguments(folder, label_names=["ids", "text"], num_train_epochs=1)
        trainer = Trainer(Hidden(), args, None, data)
        trainer.train()
        result = trainer.predict(data)
        # A collator of the user's own gets only the entries that `forward` names.
        filtering = Trainer(Named(), arguments(folder), lambda rows: collate(rows), data)
        assert filtering.train().training_loss > 0
    assert isinstance(result.predictions, hiding.Hiding)
    assert result.predictions.inner.column.tolist() == data.inner.column.tolist()
    assert "loss" not in result.predictions
    assert result.label_ids.text == text


def test_fields_may_hide_methods(processes):
    uses_fields_that_hide_methods(0)
    processes.run(uses_fields_that_hide_methods)
