"""`Loader(device=)` pins, copies ahead, and never waits."""

import pytest
import rows
import torch
from devices import CPU, DEVICE, check_owns_its_memory, needs_standin, watch
from epochs import ids, numbered

from tdinterop import Collator
from tdinterop.data import Loader


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("collate", [None, Collator()], ids=["blocks", "batches"])
def test_every_kind_arrives_with_its_rows(family, collate, workers):
    options = {"collate_fn": collate, "num_workers": workers, "device": DEVICE}
    loader = Loader(family.make(rows.ids_of(30)), 4, shuffle=True, **options)
    planned, batches = loader._rows(), list(loader)  # All are sent before any is read.
    for taken, batch in zip(planned, batches, strict=True):
        assert batch.device == DEVICE
        check_owns_its_memory(batch)
        family.check(batch.to(CPU), torch.from_numpy(taken))


def test_whatever_a_collate_function_gives_is_moved():
    def parts(batch):
        return {"id": batch["id"], "more": (batch["tokens"], batch["name"], batch)}

    for batch in Loader(numbered(6), 4, collate_fn=parts, device=DEVICE):
        tokens, names, whole = batch["more"]
        assert batch["id"].device == tokens.device == whole.device == DEVICE
        assert names == [f"row {i}" for i in batch["id"].tolist()]


@pytest.mark.parametrize("target", [None, DEVICE, CPU])
def test_data_may_be_on_the_device_already(target):
    found = list(Loader(numbered(9).to(DEVICE), 2, shuffle=True, device=target))
    assert {batch["id"].device for batch in found} == {target or DEVICE}
    assert ids(found) == ids(Loader(numbered(9), 2, shuffle=True))


def test_workers_refuse_data_on_a_device():
    with pytest.raises(ValueError, match="num_workers=0"):
        next(iter(Loader(numbered(4).to(DEVICE), 2, num_workers=1)))


@needs_standin
def test_the_next_batch_is_on_its_way_and_nothing_waits():
    loader = Loader(numbered(12), 4, collate_fn=Collator(pad={"tokens": 0}), device=DEVICE)
    batches, uploads = iter(loader), []
    for step in range(3):
        with watch() as events:
            next(batches)
        assert not [event for event in events if event.startswith(("wait", "hazard"))]
        uploads.append(sum(event.startswith("upload") for event in events))
        assert loader.state_dict()["stages"][0][-1] == step + 1
    assert uploads == [2, 1, 0]
