"""TRL's trainers, with PEFT, reach the same losses from a container as from a Dataset."""

import peft
import pytest
import tokenizers
import torch
import transformers
import trl
from datasets import Dataset
from manual import ROOT, run_page

from tdinterop import TensorDict, pack
from tdinterop.adapters.datasets import wrap_dataset
from tdinterop.adapters.transformers import DataCollator, TrainerMixin, tokenize

WORDS = ["<pad>", "<unk>", "<eos>", "user", "assistant", "city", "None", *"abcdef"]
TEXTS = ["a b c", "d e", "f a b c d", "b", "c c d e", "e f"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} {% for call in m.tool_calls or [] %}"
    "{% for key, value in call.function.arguments.items() %}{{ key }} {{ value }} {% endfor %}"
    "{% endfor %}<eos> {% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
)


class SFTTrainer(TrainerMixin, trl.SFTTrainer):
    pass


class DPOTrainer(TrainerMixin, trl.DPOTrainer):
    pass


def make_tokenizer():
    core = tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>")
    core = tokenizers.Tokenizer(core)
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", chat_template=TEMPLATE
    )


def losses(cls, data, folder, collator=None, **options):
    """Those of three steps, of the evaluation set and of a set that is passed to `evaluate`."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes)
    arguments = (trl.SFTConfig if issubclass(cls, trl.SFTTrainer) else trl.DPOConfig)(
        str(folder),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        max_steps=3,
        per_device_train_batch_size=2,
        learning_rate=0.05,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    trainer = cls(
        transformers.LlamaForCausalLM(config),
        args=arguments,
        data_collator=collator,
        train_dataset=data,
        eval_dataset={"held": data},
        processing_class=make_tokenizer(),
        peft_config=peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()
    steps = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert len(set(steps)) == 3
    return [*steps, trainer.evaluate()["eval_held_loss"], trainer.evaluate(data)["eval_loss"]]


def chat(n, text):
    arguments = {"city": "a"} if n % 2 else {"b": n, "c": "d"}
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return [
        {"role": "user", "content": text},
        {"role": "assistant", "content": "e", "tool_calls": [call]},
    ]


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"text": TEXTS * 3}, {"packing": True, "max_length": 8}),
        ({"prompt": [f"{text} " for text in TEXTS], "completion": TEXTS[::-1]}, {}),
        ({"messages": [chat(*pair) for pair in enumerate(TEXTS)]}, {}),
    ],
    ids=["packed text", "completions", "tool calls"],
)
def test_sft(tmp_path, columns, options):
    ds = Dataset.from_dict(columns, on_mixed_types="use_json")
    expected = losses(trl.SFTTrainer, ds, tmp_path, **options)
    data = wrap_dataset(ds) if "prompt" in columns else TensorDict(columns, [len(ds)])
    assert losses(SFTTrainer, data, tmp_path, **options) == expected


def test_sft_on_tokens_with_a_mask_and_with_our_collator(tmp_path):
    td = tokenize(make_tokenizer(), [f"a {text}" for text in TEXTS]).select("input_ids")
    td["completion_mask"] = [(torch.arange(n) >= n // 2).long() for n in td["input_ids"].lengths]
    options = {"completion_only_loss": True}
    expected = losses(trl.SFTTrainer, Dataset.from_list(td.decode()), tmp_path, **options)
    assert losses(SFTTrainer, td, tmp_path, **options) == expected
    ours = losses(SFTTrainer, td, tmp_path, DataCollator(make_tokenizer()), **options)
    assert ours == pytest.approx(expected)


def test_dpo(tmp_path):
    columns = {"prompt": [f"{text} " for text in TEXTS], "chosen": TEXTS[::-1], "rejected": TEXTS}
    ds = Dataset.from_dict(columns)
    expected = losses(trl.DPOTrainer, ds, tmp_path)
    assert losses(DPOTrainer, TensorDict(columns, [len(ds)]), tmp_path) == expected


def test_the_manual(tmp_path):
    assert run_page(ROOT / "docs/adapters/trl.md", tmp_path) == []


@pytest.mark.parametrize("options", [{"packing": True}, {"max_length": 4}])
def test_packs_are_not_packed_or_cut_again(options, tmp_path):
    packs = pack(tokenize(make_tokenizer(), TEXTS).select("input_ids"), 8)
    with pytest.raises(ValueError, match="packing=False, and a max_length of 8"):
        losses(SFTTrainer, packs, tmp_path, **options)


def test_encoded_images_are_not_dropped(tmp_path):
    rows = tokenize(make_tokenizer(), TEXTS).set("pixel_values", torch.ones(6, 3, 2, 2))
    with pytest.raises(ValueError, match="would drop entry 'pixel_values'"):
        losses(SFTTrainer, rows, tmp_path)


def test_a_model_that_ignores_trls_boundaries_is_refused(tmp_path):
    config = transformers.BloomConfig(vocab_size=len(WORDS), hidden_size=8, n_head=2, n_layer=1)
    trainer = SFTTrainer(
        transformers.BloomForCausalLM(config),
        trl.SFTConfig(str(tmp_path), use_cpu=True, bf16=False, max_steps=1, report_to=[]),
        train_dataset=pack(tokenize(make_tokenizer(), TEXTS).select("input_ids"), 8),
        processing_class=make_tokenizer(),
    )
    with pytest.raises(RuntimeError, match="ignores the boundaries"):
        trainer.train()
