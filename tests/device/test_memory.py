"""Moves, pinning and copies: the data arrives whole, in memory that torch can keep track of."""

import contextlib
import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from devices import CPU, DEVICE, check_owns_its_memory, needs_two, stored
from rows import ids_of
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data import DataLoader

import tdinterop
from tdinterop import RaggedTensor, TensorDict

IDS = ids_of(6)


def through_torch(td, **options):
    file = io.BytesIO()
    torch.save(td, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False, **options)


def through_a_file(td, **options):
    td.save("file", allow_pickle=True)
    return tdinterop.load("file", allow_pickle=True, **options)


def from_a_worker(td, **options):
    (batch,) = DataLoader(td, len(td), num_workers=1, **options)
    return batch


def pickled(td):
    return pickle.loads(pickle.dumps(td))


TO_THE_DEVICE = {
    "to": lambda td: td.to(DEVICE),
    "non-blocking": lambda td: td.to(DEVICE, non_blocking=True),
    "pinned": lambda td: td.pin_memory().to(DEVICE, non_blocking=True),
    "pinned rows": lambda td: torch.cat([td, td]).pin_memory()[6:].to(DEVICE, non_blocking=True),
    "consolidated before": lambda td: td.consolidate().to(DEVICE),
    "consolidated after": lambda td: td.to(DEVICE).consolidate(),
    "a worker's batch": lambda td: from_a_worker(td).to(DEVICE),
    "a worker's pinned batch": lambda td: from_a_worker(td, pin_memory=True).to(DEVICE),
    "unpickled before": lambda td: pickled(td).to(DEVICE),
    "pickled there": lambda td: pickled(td.to(DEVICE)),
    "torch.load": lambda td: through_torch(td.to(DEVICE)),
    "map_location": lambda td: through_torch(td, map_location=DEVICE),
    "map_location, consolidated": lambda td: through_torch(td.consolidate(), map_location=DEVICE),
    "load": lambda td: through_a_file(td, device=DEVICE),
    "loaded before": lambda td: through_a_file(td).to(DEVICE),
    "deepcopy": lambda td: copy.deepcopy(td.to(DEVICE)),
    "deepcopy, consolidated": lambda td: copy.deepcopy(td.consolidate().to(DEVICE)),
    "clone, consolidated": lambda td: td.consolidate().to(DEVICE).clone(),
}


@pytest.mark.parametrize("way", TO_THE_DEVICE)
def test_no_tensor_on_a_device_lies_over_a_slice_of_a_storage(way, family, tmp_path):
    with contextlib.chdir(tmp_path):
        td = TO_THE_DEVICE[way](family.make(IDS))
    assert {t.device for t in td.values(True, True) if isinstance(t, torch.Tensor)} == {DEVICE}
    family.check(td.cpu(), IDS)
    check_owns_its_memory(td)


PINNING = {
    "pin_memory": lambda td: td.pin_memory(),
    "twice": lambda td: td.pin_memory().pin_memory(),
    "consolidated": lambda td: td.consolidate().pin_memory(),
    "unpickled": lambda td: pickled(td).pin_memory(),
    "a loader": lambda td: next(iter(DataLoader(td, len(td), pin_memory=True))),
    "a loader with a worker": lambda td: from_a_worker(td, pin_memory=True),
}


@pytest.mark.parametrize("way", PINNING)
def test_no_pinned_tensor_lies_over_a_slice_of_a_storage(way, family):
    td = PINNING[way](family.make(IDS))
    family.check(td, IDS)
    assert all(t.is_pinned() for t in td.values(True, True) if isinstance(t, torch.Tensor))
    check_owns_its_memory(td)


TO_THE_CPU = {
    "cpu": lambda td: td.cpu(),
    "non-blocking": lambda td: td.to("cpu", non_blocking=True),
    "consolidated": lambda td: td.consolidate().cpu(),
    "consolidated, non-blocking": lambda td: td.consolidate().to("cpu", non_blocking=True),
    "the constructor": lambda td: TensorDict(td, device="cpu"),
    "map_location": lambda td: through_torch(td, map_location="cpu"),
    "a file": lambda td: through_a_file(td, device="cpu"),
}


@pytest.mark.parametrize("way", TO_THE_CPU)
def test_a_move_to_the_cpu_is_safe_to_read_and_gives_ordinary_memory(way, family, tmp_path):
    with contextlib.chdir(tmp_path):
        td = TO_THE_CPU[way](family.make(IDS).to(DEVICE))
    family.check(td, IDS)
    assert {(t.device, t.is_pinned()) for t in stored(td)} == {(CPU, False)}


@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_compiled_move_to_the_cpu_is_safe_to_read(non_blocking):
    def total(td):
        return td.to("cpu", non_blocking=non_blocking)["x"].sum()

    td = TensorDict(x=torch.arange(4.0), batch_size=[4]).to(DEVICE)
    assert torch.compile(total, backend="eager", fullgraph=True)(td).item() == 6


def test_a_pinned_source_may_be_written_after_a_blocking_move(family):
    source = family.make(IDS).pin_memory()
    moved = source.to(DEVICE)
    for tensor in stored(source):
        tensor.zero_()
    family.check(moved.cpu(), IDS)


@needs_two
def test_a_move_between_devices(family):
    second = torch.device(DEVICE.type, 1)
    for td in (family.make(IDS).to(DEVICE), family.make(IDS).consolidate().to(DEVICE)):
        moved = td.to(second)
        assert {t.device for t in stored(moved)} <= {second, CPU}
        family.check(moved[IDS.flip(0).to(DEVICE)].cpu(), IDS.flip(0))
        check_owns_its_memory(moved)


def test_gradients_flow_through_moves():
    x, values = torch.ones(2, requires_grad=True), torch.ones(3, requires_grad=True)
    ragged = RaggedTensor.from_values(values, torch.tensor([1, 2]))
    td = (TensorDict(x=x, ragged=ragged, batch_size=[2]).pin_memory().to(DEVICE) * 3).cpu()
    (td["x"].sum() + td["ragged"].padded().sum()).backward()
    assert (x.grad.tolist(), values.grad.tolist()) == ([3, 3], [3, 3, 3])


_HANDLES = []


def _open_handle(number):
    return _HANDLES[number].detach()


def as_another_process_gets_it(td):
    """torch sends a device's memory by a handle. Here the handle is opened in this process."""

    def reduce(tensor):
        if tensor.is_cpu:
            return reduce_tensor(tensor)
        _HANDLES.append(tensor)
        return _open_handle, (len(_HANDLES) - 1,)

    file = io.BytesIO()
    pickler = ForkingPickler(file)
    pickler.dispatch_table[torch.Tensor] = reduce
    pickler.dump(td)
    return pickle.loads(file.getvalue())


@pytest.mark.parametrize("writer", ["sender", "receiver"])
@pytest.mark.parametrize("shared", [False, True], ids=["as it is", "share_memory_"])
def test_rows_stay_whole_in_device_memory_that_another_process_has(writer, shared):
    """The numbers would change for both and the strings for one, so the write may be refused."""
    sender = TensorDict(id=torch.tensor([0, 0]), name=["0", "0"], batch_size=[2]).to(DEVICE)
    receiver = as_another_process_gets_it(sender.share_memory_() if shared else sender)
    with contextlib.suppress(RuntimeError):
        (sender if writer == "sender" else receiver)[0] = {"id": torch.tensor(1), "name": "1"}
    for td in (sender, receiver):
        assert td["id"].tolist() == [int(name) for name in td["name"]]
