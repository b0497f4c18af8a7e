"""Classify handwritten digits under three stock trainers, with one container and no glue."""

import tempfile

import lightning
import torch
import transformers
from accelerate import Accelerator
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm import trange

from tdinterop import TensorClass, collate

EPOCHS, BATCH_SIZE, LEARNING_RATE = 5, 64, 0.01


class Digits(TensorClass):
    pixels: Tensor
    labels: Tensor
    name: list[str]


def load() -> Digits:
    digits = load_digits()
    return Digits(
        pixels=torch.tensor(digits.images / 16, dtype=torch.float32),
        labels=digits.target,
        name=[f"scan {i}" for i in range(len(digits.target))],
        batch_size=[len(digits.target)],
    )


class Classifier(lightning.LightningModule):
    """A LightningModule is an nn.Module, so all three trainers can use it."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    # transformers.Trainer calls `model(**batch)`, so every field is a parameter.
    def forward(self, pixels, labels, name):
        logits = self.layers(pixels)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}

    def training_step(self, batch: Digits):
        loss = self(**batch)["loss"]
        self.log("loss", loss, on_step=False, on_epoch=True, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=LEARNING_RATE)


def with_lightning(model: Classifier, data: Digits) -> None:
    trainer = lightning.Trainer(
        max_epochs=EPOCHS,
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(data, BATCH_SIZE, shuffle=True))


def with_accelerate(model: Classifier, data: Digits) -> None:
    accelerator = Accelerator()
    model, optimizer, loader = accelerator.prepare(
        model, model.configure_optimizers(), DataLoader(data, BATCH_SIZE, shuffle=True)
    )
    for _ in trange(EPOCHS, unit="epoch"):
        for batch in loader:
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()


def with_transformers(model: Classifier, data: Digits) -> None:
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=EPOCHS,
            per_device_train_batch_size=BATCH_SIZE,
            learning_rate=LEARNING_RATE,
            save_strategy="no",
            report_to="none",
            dataloader_pin_memory=False,
        )
        transformers.Trainer(model, arguments, data_collator=collate, train_dataset=data).train()


def main() -> None:
    torch.manual_seed(0)
    digits = load()
    train, held_out = digits[torch.randperm(len(digits))].split([1400, len(digits) - 1400])
    print(train)

    results = {}
    for framework, fit in [
        ("Lightning", with_lightning),
        ("Accelerate", with_accelerate),
        ("Transformers", with_transformers),
    ]:
        print(f"\n{framework}", flush=True)
        model = Classifier()
        fit(model, train)
        guesses = model.cpu()(**held_out)["logits"].argmax(-1)
        results[framework] = held_out[guesses != held_out.labels]  # Names stay with their rows.

    print(f"\nAccuracy on {len(held_out)} held-out digits (chance is 10%):")
    for framework, missed in results.items():
        accuracy = 1 - len(missed) / len(held_out)
        print(f"  {framework:<13}{accuracy:6.1%}   first misses: {', '.join(missed.name[:3])}")
    if any(len(missed) > len(held_out) / 5 for missed in results.values()):
        raise SystemExit("A model scored under 80%.")


if __name__ == "__main__":
    main()
