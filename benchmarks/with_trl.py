"""Packing and padding-free collating, against TRL and Transformers, and their gain in a step."""

import os
import time

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets
import numpy as np
import tokenizers
import torch
import transformers
import trl
from harness import Case, Figure, same

from tdinterop import RaggedTensor, TensorDict, pack
from tdinterop.adapters.transformers import DataCollator

ROWS, ROOM, WORDS = 10_000, 1024, 1000
datasets.disable_progress_bars()


def conversations():
    """Lengths with a long tail, as those of chats have: a median of 150 tokens."""
    random = np.random.default_rng(0)
    lengths = torch.from_numpy(random.lognormal(5, 0.8, ROWS).clip(8, ROOM).astype(np.int64))
    ids = RaggedTensor.from_values(torch.randint(1, WORDS, [int(lengths.sum())]), lengths)
    labels = ids.masked_fill(ids.positions() < lengths[:, None] // 2, -100)
    return TensorDict(input_ids=ids, labels=labels, batch_size=[ROWS])


def as_dataset(td):
    return datasets.Dataset.from_dict({key: rows.tolist() for key, rows in td.items()})


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"_": 0}, "_"))
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="_", model_input_names=names
    )


def packing():
    td = conversations()
    dataset = as_dataset(td)
    whole = {"batch_size": None}
    ours = lambda: pack(td, ROOM)  # noqa: E731
    others = {
        "pack_dataset": lambda: trl.pack_dataset(dataset, ROOM),
        "pack_dataset in one batch": lambda: trl.pack_dataset(dataset, ROOM, map_kwargs=whole),
    }
    yield Case("pack 10,000 rows", ours, others, {"pack_dataset": 1 / 5})
    fewest = min(len(other()) for other in others.values())
    yield Figure("packs, for each of TRL's", len(ours()) / fewest, "times", limit=1)
    yield Figure("tokens in the packs", 100 * td["input_ids"].numel() / len(ours()) / ROOM, "%")


def padding_free():
    td, ours = conversations(), DataCollator(tokenizer(), padding_free=True)
    theirs = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    dataset = as_dataset(td)
    for size in (8, 32):
        rows = torch.randperm(ROWS)[:size].tolist()
        yield Case(
            f"read and flatten {size} rows",
            lambda rows=rows: ours(td.__getitems__(rows)),
            {"DataCollatorWithFlattening": lambda rows=rows: theirs(dataset.__getitems__(rows))},
            {"DataCollatorWithFlattening": 1 / 2},
            lambda mine, other: same({key: mine[key] for key in other}, other),
        )


def training():
    """Forward and backward over the same 128 rows, in a Llama of 4 layers of width 128."""
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes, vocab_size=WORDS, num_hidden_layers=4)
    model, td = transformers.LlamaForCausalLM(config), conversations()[:128]
    epochs = {
        "padded, 8 rows a step": (td.split(8), DataCollator(tokenizer())),
        "packed, 1 pack a step": (
            pack(td, ROOM).split(1),
            DataCollator(tokenizer(), padding_free=True),
        ),
    }
    best = dict.fromkeys(epochs, float("inf"))
    for _ in range(3):
        for name, (batches, collator) in epochs.items():
            start = time.process_time()
            for batch in batches:
                model(**collator(batch)).loss.backward()
            best[name] = min(best[name], time.process_time() - start)
    for name, seconds in best.items():
        yield Figure(name, td["input_ids"].numel() / seconds / 1000, "thousand tokens a second")


GROUPS = {fn.__name__: fn for fn in (packing, padding_free, training)}
