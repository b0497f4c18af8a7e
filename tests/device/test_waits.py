"""How often the host waits for the device. Each wait leaves a GPU idle until more work comes."""

import described
import pytest
import rows
import torch
from devices import DEVICE, events, needs_standin, waits
from rows import ids_of

import tdinterop
from tdinterop import TensorDict

T, IDS = torch.tensor, ids_of(8)
ORDER, MASK = T([5, 0, 3]), IDS % 3 == 0


def wide(keys):
    return TensorDict({f"k{i}": torch.ones(8, 4) for i in range(keys)}, [8])


def write(td, index, value):
    td[index] = value


@pytest.mark.parametrize("prepare", ["clone", "pin_memory", "consolidate"])
def test_a_non_blocking_move_does_not_wait(prepare, family):
    td = getattr(family.make(IDS), prepare)()
    assert waits(lambda: td.to(DEVICE, non_blocking=True)) == []


def test_nor_does_one_that_casts(family):
    td = family.make(IDS).pin_memory()
    assert waits(lambda: td.to(DEVICE, torch.bfloat16, non_blocking=True, floats_only=True)) == []


@pytest.mark.parametrize("prepare", ["clone", "pin_memory", "consolidate"])
def test_a_blocking_move_waits_once_at_most(prepare, family):
    td = getattr(family.make(IDS), prepare)()
    assert len(waits(lambda: td.to(DEVICE))) <= 1


def test_a_move_to_the_cpu_waits_no_more_for_more_keys():
    few, many = wide(2).to(DEVICE), wide(32).to(DEVICE)
    assert len(waits(many.cpu)) <= len(waits(few.cpu))


@needs_standin
def test_a_pinned_batch_is_uploaded_by_one_copy():
    td = wide(32).pin_memory()
    assert len(events("upload", lambda: td.to(DEVICE, non_blocking=True))) == 1


NO_WAIT = {
    "a slice": lambda td: td[2:6],
    "a stepped slice": lambda td: td[::2],
    "a row": lambda td: td[3],
    "split": lambda td: td.split(3),
    "minibatches": lambda td: list(td.minibatches(4)),
    "reshape": lambda td: td.reshape(2, 4),
    "clone": lambda td: td.clone(),
    "detach": lambda td: td.detach(),
    "select": lambda td: td.select(*list(td.keys())[:3]),
    "to where it is": lambda td: td.to(DEVICE),
    "a cast": lambda td: td.to(torch.bfloat16, floats_only=True),
    "cat": lambda td: tdinterop.cat([td, td]),
    "maths": lambda td: td * 2,
    "zero_": lambda td: td.zero_(),
    "fill a slice": lambda td: write(td, slice(2, 6), 3),
    "fill a row": lambda td: write(td, 2, 3),
    "valid": lambda td: [td.valid(key) for key in td.keys(True)],
    "repr": repr,
}


@pytest.mark.parametrize("name", NO_WAIT)
def test_everyday_work_does_not_wait(name, family):
    td = family.make(IDS).to(DEVICE)
    assert waits(lambda: NO_WAIT[name](td)) == []


def test_filling_with_a_number_does_not_wait():
    td, mask = wide(4).to(DEVICE), MASK.to(DEVICE)
    assert waits(lambda: td.fill_("k0", 0.5)) == []
    assert waits(lambda: td.masked_fill(mask, 0.5)) == []
    assert waits(lambda: td.masked_fill_(mask, 0.5)) == []
    assert waits(lambda: td.where(mask, 0.5)) == []


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("index", [slice(None), slice(None, None, 2)], ids=["all", "with gaps"])
def test_padding_ragged_rows_does_not_wait(side, index):
    ragged = rows.make(IDS).to(DEVICE)[index]["ragged"]
    assert waits(lambda: (ragged.padded(-1, side), ragged.mask(side), ragged.lengths)) == []
    assert torch.equal(
        ragged.padded(-1, side).cpu(), rows.make(IDS)[index]["ragged"].padded(-1, side)
    )


def test_nor_does_padding_rows_with_nulls():
    td = described.make(IDS).to(DEVICE)
    assert waits(lambda: td.get("tokens", as_padded_tensor=True)) == []


BY_INDEX = {
    "positions": lambda td, put: td[put(ORDER)],
    "a mask": lambda td, put: td[put(MASK)],
    "two indices": lambda td, put: td.reshape(2, 4)[:, put(ORDER % 4)],
    "index_select": lambda td, put: td.index_select(0, put(ORDER)),
    "gather": lambda td, put: td.gather(0, put(ORDER)),
    "masked_fill": lambda td, put: td.masked_fill(put(MASK), 0),
    "where": lambda td, put: td.where(put(MASK), td),
    "write positions": lambda td, put: write(td, put(ORDER), td[:3].clone()),
    "write a mask": lambda td, put: write(td, put(MASK), td[:3].clone()),
    "fill positions": lambda td, put: write(td, put(ORDER), 0),
}
FROM_THE_CPU = BY_INDEX | {
    "a list": lambda td, put: td[[5, 0, 3]],
    "a shuffle": lambda td, put: next(td.minibatches(4, shuffle=True)),
    "a loader's batch": lambda td, put: td.__getitems__([5, 0, 3]),
}


@pytest.mark.parametrize("name", FROM_THE_CPU)
def test_an_index_from_the_cpu_is_uploaded_once(name):
    td = wide(32).to(DEVICE)
    for kind in ("upload", "wait"):
        assert len(events(kind, lambda: FROM_THE_CPU[name](td, lambda index: index))) <= 1


@pytest.mark.parametrize("name", BY_INDEX)
def test_an_index_on_the_device_waits_no_more_for_more_keys(name):
    def count(keys):
        td = wide(keys).update({f"s{i}": list("abcdefgh") for i in range(keys)}).to(DEVICE)
        return len(waits(lambda: BY_INDEX[name](td, lambda i: i.to(DEVICE, non_blocking=True))))

    assert count(16) == count(1)
