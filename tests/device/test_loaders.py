"""A DataLoader feeds a device the right rows, however the loop moves them."""

import pytest
import torch
from devices import DEVICE, watch
from rows import ids_of
from torch.utils.data import DataLoader

from tdinterop import Collator, TensorDict

each_loader = pytest.mark.parametrize(
    "options",
    [{"pin_memory": True}, {"num_workers": 1}, {"pin_memory": True, "num_workers": 1}],
    ids=["pinning", "a worker", "both"],
)


@each_loader
def test_an_entry_survives_a_non_blocking_copy_when_its_batch_is_freed(options):
    td = TensorDict(x=torch.ones(64, 16), y=torch.arange(64), batch_size=[64])
    labels = [batch["y"].to(DEVICE, non_blocking=True) for batch in DataLoader(td, 4, **options)]
    assert torch.cat(labels).tolist() == list(range(64))


@each_loader
def test_whole_batches_survive_it(options, family):
    loader = DataLoader(family.make(ids_of(30)), 4, **options)
    with watch() as seen:
        batches = [batch.to(DEVICE, non_blocking=True) for batch in loader]
    family.check(torch.cat(batches).cpu(), ids_of(30))
    assert [event for event in seen if event.startswith(("wait", "hazard"))] == []


@each_loader
def test_collated_and_padded_batches_survive_it(options):
    samples = [{"label": i, "tokens": [i] * (i % 2 + 1)} for i in range(32)]
    loader = DataLoader(samples, 2, collate_fn=Collator(pad={"tokens": -1}), **options)
    tokens = [batch["tokens"].to(DEVICE, non_blocking=True) for batch in loader]
    assert torch.cat(tokens).tolist() == [[i, i if i % 2 else -1] for i in range(32)]


def test_a_dataset_on_the_device_gives_batches_there(family):
    order = [4, 1, 0, 3, 2]
    batches = list(DataLoader(family.make(ids_of(5)).to(DEVICE), 2, sampler=order))
    assert {batch.device for batch in batches} == {DEVICE}
    family.check(torch.cat(batches).cpu(), torch.tensor(order))
