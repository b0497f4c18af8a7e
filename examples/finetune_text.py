"""Fine-tune a small chat model to answer orders with a record, on packs with no padding.

    python examples/finetune_text.py
    torchrun --nproc-per-node 2 examples/finetune_text.py
    accelerate launch --multi_gpu --num_processes 2 examples/finetune_text.py

All three give the same result, also on a machine with no GPU. It needs tdinterop[transformers],
and downloads about 270 MB. The chats are made from phrases that a language model wrote: they show
how the parts fit, and measure nothing.
"""

import argparse
import random

import torch
import transformers

from tdinterop import pack, unpack
from tdinterop.adapters.accelerate import Accelerator
from tdinterop.adapters.transformers import DataCollator, from_encoding
from tdinterop.data import Loader

ORDERS = [
    "Send {count} {thing} to {town}.",
    "We need {count} more {thing} in {town}, please.",
    "Our shop in {town} has run out of {thing}. Could you ship {count}?",
]
# The model's own format. The generation block marks the assistant's tokens.
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role + '\n' }}{% if turn.role == 'assistant' %}"
    "{% generation %}{{ turn.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ turn.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"
)
PACKS = 2  # A step's, over all processes, so that their number does not change the steps.


def chats(tokenizer, count, things, towns):
    rng, conversations = random.Random(0), []
    for _ in range(count):
        turns = []
        for _ in range(rng.choice([1, 1, 1, 2])):
            facts = {"count": rng.randint(2, 9), "thing": rng.choice(things)}
            facts["town"] = rng.choice(towns)
            turns.append({"role": "user", "content": rng.choice(ORDERS).format(**facts)})
            turns.append(
                {"role": "assistant", "content": "{town}: {count} {thing}".format(**facts)}
            )
        conversations.append(turns)
    data = from_encoding(
        tokenizer.apply_chat_template(
            conversations,
            chat_template=TEMPLATE,
            return_dict=True,
            return_assistant_tokens_mask=True,
        )
    )
    data["labels"] = data["input_ids"].masked_fill(data["assistant_masks"] == 0, -100)
    data["order"] = [turns[0]["content"] for turns in conversations]  # It stays with its tokens.
    return data


@torch.no_grad()
def score(model, packs, collator, device):
    """Each chat, with its mean loss on the assistant's tokens."""
    parts = []
    for batch in Loader(packs, PACKS, collate_fn=collator, device=device, world_size=1):
        targets = batch["labels"].roll(-1, 1)
        losses = torch.nn.functional.cross_entropy(
            model(**batch).logits.mT, targets, reduction="none"
        )
        rows = unpack(batch.replace(losses=losses))  # A flat batch is one pack.
        loss = rows["losses"].sum(1) / rows["assistant_masks"].sum(1)
        parts.append(rows.select("order").replace(loss=loss))
    return torch.cat(parts)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--rate", type=float, default=5e-4)
    options = parser.parse_args()
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    processes, device = accelerator.num_processes, accelerator.device
    if PACKS % processes:
        parser.error(f"the number of processes must divide the packs in a step, {PACKS}.")

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    things, towns = ["lamps", "chairs", "cups", "books"], ["Paris", "Rome", "Berlin", "Madrid"]
    train = pack(chats(tokenizer, 64, things, towns), 96)
    test = pack(chats(tokenizer, 7, ["tables", "phones", "bags"], ["London", "Vienna", "Oslo"]), 96)
    collator = DataCollator(tokenizer, padding_free=True)
    # It finds the processes by itself, and gives each pack to one of them.
    loader = Loader(
        train, PACKS // processes, shuffle=True, drop_last=True, collate_fn=collator, device=device
    )

    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    # Only the last layers learn, so that a CPU will do.
    learning = model.requires_grad_(False).model.layers[-8:].requires_grad_(True)
    before = score(model.to(device), test, collator, device)
    optimizer = torch.optim.AdamW(learning.parameters(), options.rate)
    shared, optimizer = accelerator.prepare(model.train(), optimizer)

    for _ in range(options.epochs):
        for batch in loader:
            # Each token weighs the same, in whichever process it is.
            tokens = accelerator.reduce((batch["labels"] != -100).sum().float(), "mean")
            accelerator.backward(shared(**batch, num_items_in_batch=tokens).loss)
            optimizer.step()
            optimizer.zero_grad()

    if accelerator.is_main_process:
        after = score(model.eval(), test, collator, device)
        for row in after:
            print(f"{row['loss']:7.4f}  {row['order']}")
        print(f"{before['loss'].mean():7.4f}  test loss before")
        print(f"{after['loss'].mean():7.4f}  test loss after, in {processes} processes")
    accelerator.end_training()


if __name__ == "__main__":
    main()
