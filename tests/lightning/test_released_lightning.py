"""What release 0.1.0 stored from this adapter opens for good, and joins with fresh data."""

import torch
from release_0_1 import every_kind, unpickle

from tdinterop import Collator, cat
from tdinterop.adapters.lightning import DataModule
from tdinterop.testing import assert_close


def to_store():
    collator = Collator(pad={"tokens": 0})
    return {"lightning_data": DataModule(val=every_kind(), batch_size=2, collate_fn=collator)}


def test_a_pickled_data_module():
    first, last = unpickle("lightning_data").val_dataloader()
    assert torch.equal(first["tokens"], torch.tensor([[1, 2, 3], [0, 0, 0]]))
    rest = every_kind().exclude("tokens")
    assert_close(cat([first.exclude("tokens"), rest[2:]]), rest)
    assert last["text"] == ["three"]
