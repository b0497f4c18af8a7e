"""Real tokenizers, processors and models, built small from their configs."""

import tokenizers
import torch
import transformers

SPECIAL = ["<image>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|AUDIO|>"]
SPECIAL += ["<|audio_bos|>", "<|audio_eos|>"]
WORDS = {word: i for i, word in enumerate(["<pad>", "<unk>", *"abcdefgh", *SPECIAL])}
TEXT = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.5,  # So that a wrong context shows in the logits.
    "bos_token_id": 1,
    "eos_token_id": 1,
}


def tokenizer(cls=transformers.PreTrainedTokenizerFast, **options):
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(WORDS, unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    options |= {"model_input_names": ["input_ids", "attention_mask"], "pad_token": "<pad>"}
    made = cls(tokenizer_object=core, unk_token="<unk>", **options)
    made.add_special_tokens({"additional_special_tokens": SPECIAL})
    return made


def language_model(family="llama", attention="sdpa"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TEXT, pad_token_id=0)
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention
    ).eval()


def llava():
    torch.manual_seed(0)
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    processor = transformers.LlavaProcessor(images, tokenizer(), patch_size=8)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(
        **sizes, num_hidden_layers=2, image_size=16, patch_size=8
    )
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=transformers.LlamaConfig(**TEXT),
        image_token_index=WORDS["<image>"],
    )
    return processor, transformers.LlavaForConditionalGeneration(config).eval()


def qwen2_vl():
    torch.manual_seed(0)
    sizes = {"patch_size": 4, "min_pixels": 64, "max_pixels": 1024}
    # Before version 5, a processor takes only its own model's class of tokenizer.
    own = [transformers.Qwen2TokenizerFast] if transformers.__version__.startswith("4.") else []
    processor = transformers.Qwen2VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(**sizes),
        tokenizer=tokenizer(*own),
        video_processor=transformers.Qwen2VLVideoProcessor(**sizes),
    )
    config = transformers.Qwen2VLConfig(
        text_config=TEXT | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}},
        vision_config={"depth": 1, "embed_dim": 8, "hidden_size": 16, "num_heads": 2}
        | {"patch_size": 4, "initializer_range": 0.5},
        image_token_id=WORDS["<|image_pad|>"],
        video_token_id=WORDS["<|video_pad|>"],
        vision_start_token_id=WORDS["<|vision_start|>"],
    )
    return processor, transformers.Qwen2VLForConditionalGeneration(config).eval()


def whisper():
    torch.manual_seed(0)
    processor = transformers.WhisperProcessor(
        transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1),
        transformers.AutoTokenizer.from_pretrained("openai/whisper-tiny"),
    )
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sides.items()}
    config = transformers.WhisperConfig(
        **sizes, d_model=8, num_mel_bins=8, max_source_positions=50, init_std=0.5
    )
    return processor, transformers.WhisperForConditionalGeneration(config).eval()


def arguments(folder, **options):
    quiet = {"use_cpu": True, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    return transformers.TrainingArguments(folder, **quiet | {"max_steps": 1} | options)
