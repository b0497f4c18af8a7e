"""Finding out whether a model keeps the sequences of a packed row apart."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from tdinterop import TensorCollection, TensorDict
from tdinterop.adapters.transformers._packed import Sequences, is_packed

_PART = 4
NEEDS_OUR_COLLATOR = (
    "Trainer: these rows are packs, and this collator does not tell the model where their parts "
    "end, so they would attend to each other. Pass data_collator=DataCollator(tokenizer)."
)


_Keywords: TypeAlias = Callable[[TensorDict], dict[str, Any]]


class PackCheck:
    """A trainer's check of its batches. It tries the model once, at the first packed one."""

    def __init__(self) -> None:
        self._is_tried = False

    def check(self, trainer: Any, batch: Any, keywords: _Keywords) -> None:
        """Refuse packs whose parts would attend to each other, in a container or TRL's dict."""
        is_ours = isinstance(batch, TensorCollection)
        is_flat = is_ours and "cu_seq_lens_q" in batch
        if is_ours and not is_flat and is_packed(batch) and "position_ids" not in batch:
            raise RuntimeError(NEEDS_OUR_COLLATOR)
        if not self._is_tried and (is_flat if is_ours else _has_restarts(batch)):
            # A sharded model runs only through its wrapper, and on all ranks at once.
            is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
            if not is_sharded and trainer.model.main_input_name == "input_ids":
                _try_model(trainer.model, keywords)
            self._is_tried = True


def _has_restarts(inputs: Any) -> bool:
    positions = inputs.get("position_ids") if "attention_mask" not in inputs else None
    return isinstance(positions, Tensor) and bool((positions[..., 1:] == 0).any())


def _try_model(model: nn.Module, keywords: _Keywords) -> None:
    """Raise if changing a pack's first sequence changes what the model gives for its second."""
    config: Any = model.config
    special = {v for k, v in vars(config).items() if "token_i" in k and isinstance(v, int)}
    ids = [number for number in range(2 * _PART + len(special)) if number not in special]
    first, second = ids[:_PART], ids[_PART : 2 * _PART]
    device = next(model.parameters()).device

    def change(parts: list[int]) -> float:
        rows = [_row(start + second, parts, device) for start in (first, second)]
        outputs: list[Tensor] = [model(**keywords(row))[0] for row in rows]
        if outputs[0].shape[:2] != (1, 2 * _PART):  # It gives nothing for each token.
            return 0.0
        return float((outputs[0].float() - outputs[1].float())[0, _PART:].abs().max())

    modes = [(module, module.training) for module in model.modules()]
    try:
        with torch.no_grad():
            model.eval()
            leak, whole = change([_PART, _PART]), change([2 * _PART])
    finally:
        for module, mode in modes:
            module.training = mode
    # Against the change with no boundary, since a mixture of experts rounds by its neighbours.
    if leak > whole / 5:
        raise RuntimeError(
            f"Trainer: {type(model).__name__} ignores the boundaries in a packed row, so its "
            "sequences would attend to each other. Pad the rows instead of packing them."
        )


def _row(ids: list[int], parts: list[int], device: torch.device) -> TensorDict:
    row = TensorDict(
        input_ids=torch.tensor([ids]), seq_lengths=torch.tensor([parts]), batch_size=[1]
    )
    out = TensorDict(batch_size=[1])
    Sequences(row, "input_ids", ["input_ids"], torch.tensor([len(ids)])).add_to(
        out, {"input_ids": 0}, 1
    )
    return out.to(device)
