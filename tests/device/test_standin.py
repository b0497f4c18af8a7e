"""The rules that the other tests count on. On CUDA, these check that the rules are CUDA's."""

import pytest
import torch
from devices import DEVICE, events, needs_standin, owns_its_memory, waits


def test_operands_must_be_on_one_device():
    there = torch.ones(2, device=DEVICE)
    assert (there[torch.tensor([1])] + torch.tensor(1)).tolist() == [2]
    with pytest.raises(RuntimeError, match="same device"):
        there + torch.ones(2)
    with pytest.raises(TypeError, match="cpu"):
        there.numpy()


def test_waits_are_counted():
    here, there = torch.ones(2), torch.ones(2, device=DEVICE)
    for fn in (there.cpu, there.nonzero, there[0].item, lambda: here.to(DEVICE)):
        assert len(waits(fn)) == 1
    assert waits(lambda: here.to(DEVICE, non_blocking=True) + there) == []


def test_a_slice_of_a_storage_does_not_own_its_memory():
    for whole in (torch.ones(8, device=DEVICE), torch.ones(8).pin_memory()):
        part = whole.new_empty(0).set_(whole.untyped_storage()[16:])
        assert owns_its_memory(whole[4:])
        assert not owns_its_memory(part)


@needs_standin
def test_a_non_blocking_copy_to_the_host_ends_at_the_next_wait():
    here = torch.ones(2, device=DEVICE).to("cpu", non_blocking=True)
    assert here.tolist() != [1, 1]
    torch.accelerator.synchronize()
    assert here.tolist() == [1, 1]


@needs_standin
def test_a_non_blocking_copy_reads_pinned_memory_late():
    here = torch.zeros(2).pin_memory()
    there = here.to(DEVICE, non_blocking=True)
    here.fill_(1)
    assert there.tolist() == [1, 1]


@needs_standin
def test_float64_is_noticed():
    there = torch.ones(2, device=DEVICE)
    assert events("float64", there.double)
    assert not events("float64", there.exp)
