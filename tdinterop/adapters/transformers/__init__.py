"""Hugging Face Transformers: tokenizers, model outputs, padding and the Trainer."""

from tdinterop.adapters._extras import needs_extra

with needs_extra("transformers"):
    from tdinterop.adapters.transformers._collator import DataCollator
    from tdinterop.adapters.transformers._convert import from_encoding, from_output, tokenize
    from tdinterop.adapters.transformers._trainer import Seq2SeqTrainer, Trainer, TrainerMixin

__all__ = [
    "DataCollator",
    "Seq2SeqTrainer",
    "Trainer",
    "TrainerMixin",
    "from_encoding",
    "from_output",
    "tokenize",
]
