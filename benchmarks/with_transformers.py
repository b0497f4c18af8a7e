"""A step of the adapter's Trainer on a container, against the stock Trainer's on a dict."""

import copy
import tempfile

import torch
import transformers
from harness import Case

from tdinterop.adapters.transformers import DataCollator, Trainer, tokenize

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [" ".join(["some words"] * (n % 8 + 8)) for n in range(16)]


def stepper(kind, model, folder, fetch):
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, learning_rate=0.0, report_to="none"
    )
    trainer = kind(copy.deepcopy(model), arguments)
    trainer.create_optimizer()
    trainer.current_gradient_accumulation_steps = 1

    def step():
        torch.manual_seed(0)  # The same dropout, so that the losses can be compared.
        (batch,), count = trainer.get_batch_samples(iter([fetch()]), 1, arguments.device)
        loss = trainer.training_step(trainer.model, batch, count)
        trainer.floating_point_ops(batch)
        trainer.optimizer.step()
        trainer.model.zero_grad()
        return loss

    return step


def transformers_step():
    """From 16 unpadded rows to the optimizer's step."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    data = tokenize(tokenizer, TEXTS).update({"labels": [0, 1] * 8, "text": TEXTS})
    dicts = [dict(tokenizer(text), labels=n % 2) for n, text in enumerate(TEXTS)]
    ours, theirs = DataCollator(tokenizer), transformers.DataCollatorWithPadding(tokenizer)
    rows = list(range(len(TEXTS)))
    tiny = transformers.BertConfig(
        hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2
    )
    classifier = transformers.AutoModelForSequenceClassification
    models = {"MiniLM": classifier.from_pretrained(NAME), "2 x 64": classifier.from_config(tiny)}
    with tempfile.TemporaryDirectory() as folder:
        for name, model in models.items():
            plain = stepper(transformers.Trainer, model, folder, lambda: theirs(dicts))
            yield Case(
                f"Trainer step, {name}",
                stepper(Trainer, model, folder, lambda: ours(data.__getitems__(rows))),
                {"a dict": plain},
                {"a dict": 1.03},
                torch.testing.assert_close,
            )


GROUPS = {"transformers": transformers_step}
