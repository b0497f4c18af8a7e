"""Collectives on a back end that takes only tensors on the rank's own device, as NCCL does."""

import functools

import described
import pytest
import rows
import torch
import torch.distributed as dist
from devices import BACKEND, COUNT, CPU, DEVICE, IS_CUDA, check_owns_its_memory, needs_two, waits
from processes import Processes
from rows import ids_of
from torch import nn

from tdinterop import TensorDict, distributed
from tdinterop.testing import assert_close

pytestmark = needs_two
FAMILIES = {"rows": rows, "described": described}


@pytest.fixture(scope="module")
def run():
    with Processes(2, timeout=120, gpus=IS_CUDA) as processes:
        yield processes.run


def own_device():
    return torch.device(DEVICE.type, dist.get_rank() % COUNT)


@functools.cache
def group_of(*ranks):
    """Every rank must call this, also one that is no member."""
    torch.accelerator.set_device_index(own_device().index)
    return dist.new_group(list(ranks), backend=BACKEND)


def hands_over(rank, name, family, on_device):
    family, group, ids = FAMILIES[family], group_of(0, 1), ids_of(5)
    device, mine = own_device() if on_device else CPU, ids.tensor_split(2)[rank]
    whole, part = family.make(ids).to(device), family.make(mine).to(device)
    if name in ("all_gather", "gather"):
        result = getattr(distributed, name)(part, group=group)
    elif name in ("broadcast", "scatter"):
        result = getattr(distributed, name)(None if rank else whole, group=group)
    else:
        result = (
            distributed.recv(0, group=group) if rank else distributed.send(whole, 1, group=group)
        )
    if rank == {"gather": 1, "recv": 0}.get(name):
        assert result is None
        return
    family.check(result.cpu(), mine if name == "scatter" else ids)
    assert result.device == device
    assert {t.device for t in result.values(True, True) if isinstance(t, torch.Tensor)} == {device}
    if on_device:
        check_owns_its_memory(result)


@pytest.mark.parametrize("on_device", [True, False], ids=["device", "cpu"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", ["all_gather", "gather", "broadcast", "scatter", "recv"])
def test_rows_arrive_on_the_receivers_device_in_memory_of_their_own(run, name, family, on_device):
    run(hands_over, name, family, on_device)


def reduces(rank, on_device):
    group, base = group_of(0, 1), rows.make(ids_of(3))
    mine = (base * (rank + 1)).to(own_device() if on_device else CPU)
    assert_close(distributed.all_reduce(mine, group=group).cpu(), base * 3)


@pytest.mark.parametrize("on_device", [True, False], ids=["device", "cpu"])
def test_all_reduce(run, on_device):
    run(reduces, on_device)


def all_raise(rank):
    group = group_of(0, 1)
    td = TensorDict({"ab"[rank]: torch.ones(2)}, [2]).to(own_device())
    for collective in (distributed.all_gather, distributed.gather, distributed.all_reduce):
        with pytest.raises((RuntimeError, KeyError), match=r"'[ab]'"):
            collective(td, group=group)


def test_a_mistake_reaches_every_rank(run):
    run(all_raise)


def counts_waits(rank, name):
    groups, counts = [group_of(0), group_of(0, 1)], {}
    for size, group in enumerate(groups, 1):
        for keys in (2, 16) if rank < size else ():
            td = TensorDict({str(i): torch.ones(4) for i in range(keys)}, [4]).to(own_device())
            collective = functools.partial(getattr(distributed, name), td, group=group)
            counts[size, keys] = len(waits(collective))
    return counts


@pytest.mark.parametrize("name", ["all_gather", "gather", "broadcast", "scatter", "all_reduce"])
def test_waits_grow_with_neither_the_ranks_nor_the_keys(run, name):
    counts, _ = run(counts_waits, name)
    assert len(set(counts.values())) == 1, f"waits by (ranks, keys): {counts}"


def moves_inputs(rank):
    class Echo(nn.Linear):
        def forward(self, batch):
            return batch

    model = Echo(1, 1).to(own_device())
    distributed.move_inputs(model)
    batch = model(rows.make(ids_of(3)).pin_memory())
    assert batch["tensor"].device == own_device()
    rows.check(batch.cpu(), ids_of(3))


def test_move_inputs_goes_to_each_ranks_device(run):
    run(moves_inputs)
