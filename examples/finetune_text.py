"""Fine-tune a small pretrained model to tell praise from complaints.

    python examples/finetune_text.py
    torchrun --nproc-per-node 2 examples/finetune_text.py
    accelerate launch --multi_gpu --num_processes 2 examples/finetune_text.py

All three give the same result, also on a machine with no GPU. It needs tdinterop[transformers],
and downloads about 90 MB. The reviews are made from phrases that a language model wrote, and are
model-labelled: they show how the parts fit, and measure nothing.
"""

import argparse
import os
import tempfile

import torch
import transformers

from tdinterop.adapters.transformers import Trainer, tokenize

COMPLAINTS = [
    "broke after two days",
    "is a waste of money",
    "was a real disappointment",
    "feels cheap and flimsy",
    "never worked, and nobody would help",
    "is awful",
    "is the worst that I have owned",
    "let me down",
]
PRAISE = [
    "works perfectly",
    "is worth every penny",
    "was a lovely surprise",
    "feels solid and well made",
    "has been a joy to use from the start",
    "is excellent",
    "is the best that I have owned",
    "makes me happy",
]
BATCH = 8  # Over all processes, so that their number does not change the steps.


def reviews(tokenizer, things, phrases):
    pairs = [
        (f"The {thing} {phrase}.", label)
        for thing in things
        for label, choices in enumerate([COMPLAINTS, PRAISE])
        for phrase in choices[phrases]
    ]
    texts = [text for text, _ in pairs]
    data = tokenize(tokenizer, texts)  # Ragged: each batch is padded when it is drawn.
    data["labels"] = [label for _, label in pairs]
    data["text"] = texts  # It stays with its row, and is held back from the model.
    return data


def accuracy(result):
    right = result.predictions.argmax(-1) == result.label_ids
    return {"accuracy": right.mean()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, default=4)
    options = parser.parse_args()
    processes = int(os.environ.get("WORLD_SIZE", "1"))
    if BATCH % processes:
        parser.error(f"the number of processes must divide the batch size, {BATCH}.")

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    train = reviews(tokenizer, ["kettle", "lamp", "new phone", "chair"], slice(5))
    test = reviews(tokenizer, ["bicycle", "radio"], slice(5, None))[:-1]  # Uneven: 11 rows.

    transformers.set_seed(0)
    config = transformers.AutoConfig.from_pretrained(options.model, num_labels=2)
    # Dropout would draw other numbers in each process.
    config.hidden_dropout_prob = config.attention_probs_dropout_prob = 0.0
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        options.model, config=config
    )
    # Its loss is a plain mean. The Trainer would otherwise scale it by the number of processes.
    model.accepts_loss_kwargs = False

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=not torch.cuda.is_available(),
            num_train_epochs=options.epochs,
            per_device_train_batch_size=BATCH // processes,
            per_device_eval_batch_size=BATCH // processes,
            learning_rate=1e-4,
            logging_strategy="epoch",
            save_strategy="no",
            report_to="none",
        )
        trainer = Trainer(
            model,
            arguments,
            train_dataset=train,
            processing_class=tokenizer,
            compute_metrics=accuracy,
        )
        train_loss = trainer.train().training_loss
        result = trainer.predict(test)

    if trainer.is_world_process_zero():
        test["praise"] = torch.from_numpy(result.predictions).softmax(-1)[:, 1]
        for row in test:
            print(f"{row['praise']:.4f}  {row['text']}")
        print(f"{train_loss:.4f}  training loss")
        print(f"{result.metrics['test_loss']:.4f}  test loss")
        print(f"{result.metrics['test_accuracy']:.4f}  test accuracy, in {processes} processes")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
