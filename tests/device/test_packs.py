"""Packing, and collating packs and images, on a device against the CPU."""

import described
import pytest
import tiny_models
import torch
from devices import DEVICE, waits

from tdinterop import RaggedTensor, TensorDict, find_per_token, pack, unpack
from tdinterop.adapters.transformers import DataCollator, from_encoding
from tdinterop.testing import assert_close

LENGTHS = [3, 1, 0, 8, 5, 2]


def rows():
    ids = RaggedTensor.from_list([2 + torch.arange(n) for n in LENGTHS])
    pictures = [torch.ones(n % 3, 2) * n for n in LENGTHS]
    entries = {"pictures": pictures, "x": torch.arange(6.0), "text": list("abcdef")}
    return TensorDict(input_ids=ids, weight=ids / 2, **entries, batch_size=[6])


def check(result, expected):
    assert result["input_ids"].device == DEVICE
    assert_close(result.cpu(), expected.cpu(), equal_nan=True)


@pytest.mark.parametrize("strategy", ["best_fit", "in_order"])
@pytest.mark.parametrize(("room", "overflow"), [(8, "raise"), (4, "truncate"), (4, "split")])
def test_pack_and_unpack(strategy, room, overflow):
    td = described.make(torch.arange(6)).update(rows())
    options = {"strategy": strategy, "overflow": overflow}
    packs, expected = pack(td.to(DEVICE), room, **options), pack(td, room, **options)
    check(packs, expected)
    check(unpack(packs), unpack(expected))


def test_packing_does_not_wait():
    td = rows().to(DEVICE)
    assert waits(lambda: (find_per_token(td), pack(td, 8))) == []


@pytest.mark.parametrize("padding_free", [False, True])
@pytest.mark.parametrize("form", ["rows", "padded", "packs"])
def test_the_collator(form, padding_free):
    encoding = {"input_ids": rows()["input_ids"].tolist(), "pixel_values": torch.rand(3, 3, 2, 2)}
    td = from_encoding(encoding, images_per_row=[2, 0, 0, 1, 0, 0]).update(rows())
    if form != "rows":
        td = pack(td, 8) if form == "packs" else DataCollator(tiny_models.tokenizer())(rows())
    collator = DataCollator(
        tiny_models.tokenizer(), 4, padding_free=padding_free, per_token=["weight"]
    )
    batch = collator(td.to(DEVICE))
    check(batch, collator(td))
    assert {batch[key].device for key in ("weight", "cu_seq_lens_q") if key in batch} == {DEVICE}
