"""Finding out whether a model keeps the sequences of a packed row apart."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tdinterop import TensorDict
from tdinterop.adapters.transformers._packed import Sequences

_PART = 4
NEEDS_OUR_COLLATOR = (
    "Trainer: these rows are packs, and this collator does not tell the model where their parts "
    "end, so they would attend to each other. Pass data_collator=DataCollator(tokenizer)."
)


def check_boundaries(model: nn.Module, keywords: Callable[[TensorDict], dict[str, Any]]) -> None:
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
