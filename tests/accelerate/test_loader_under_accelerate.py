"""The Loader under the adapter's Accelerator."""

import accelerate
import pytest
import torch
from accelerate.state import AcceleratorState, GradientState
from processes import Processes
from resuming import ROWS, Net, check_killed_and_resumed, die, loader, rows
from torch.utils.data import DataLoader

from tdinterop import cat
from tdinterop.adapters.accelerate import Accelerator, gather_for_metrics
from tdinterop.testing import assert_close


@pytest.fixture(scope="module")
def processes():
    with Processes(2) as started:
        yield started


def accelerator(cls=Accelerator, steps=1, **options):
    AcceleratorState._reset_state()  # The state is global.
    GradientState._reset_state()
    config = accelerate.DataLoaderConfiguration(**options)
    return cls(cpu=True, gradient_accumulation_steps=steps, dataloader_config=config)


def train(rank, folder, mode):
    host, net = accelerator(), Net()
    optimizer = torch.optim.SGD(net.parameters(), 0.3, momentum=0.5)
    model, optimizer, data = host.prepare(net, optimizer, loader())
    if mode == "resumed":
        host.load_state(folder)
    for _ in range(data.epoch, 3):
        for batch in data:
            if mode == "killed" and len(net.seen) == 5:
                die()
            optimizer.zero_grad()
            host.backward(model(batch))
            optimizer.step()
            if mode == "killed" and len(net.seen) == 4:
                host.save_state(folder)
    return net.outcome()


def test_two_ranks_that_are_killed_end_with_the_same_weights(processes, tmp_path):
    check_killed_and_resumed(processes, train, tmp_path)


def gathers(rank):
    host, whole, tensors = accelerator(), [], []
    for batch in host.prepare(loader(shuffle=False)):
        whole.append(host.gather_for_metrics(batch))
        ids, named = host.gather_for_metrics((batch["id"], {"x": batch["x"]}))
        assert torch.equal(named["x"], whole[-1]["x"])
        assert host.gather(torch.tensor(rank)).tolist() == [0, 1]
        assert host.gather_for_metrics([str(n) for n in batch["id"]]) == [str(n) for n in ids]
        tensors += ids.tolist()
    assert_close(cat(whole), rows())
    assert tensors == list(range(ROWS))
    stock = accelerator(accelerate.Accelerator)
    parts = [gather_for_metrics(stock, batch) for batch in stock.prepare(loader(shuffle=False))]
    assert_close(cat(parts), rows())


def test_uneven_batches_are_gathered_in_order(processes):
    processes.run(gathers)


def ids_in(data):
    return [batch["id"].tolist() for batch in data]


def test_gradients_are_synchronised_at_the_last_step_and_a_break_ends_the_pass():
    host, synced = accelerator(steps=2), []
    data = host.prepare(loader())
    for _ in data:
        with host.accumulate():
            synced.append(host.sync_gradients)
    assert synced == [False, True, False, True, True]
    next(iter(data))
    assert not host.gradient_state.in_dataloader


def test_batches_are_skipped_once_with_or_without_a_loaded_state():
    host, source = accelerator(), loader()
    first, second = ids_in(source), ids_in(source)
    assert ids_in(host.skip_first_batches(host.prepare(loader()), 2)) == first[2:]
    source.set_epoch(0)
    for step, _ in enumerate(source, 1):
        data = host.prepare(loader())
        data.load_state_dict(source.state_dict())
        rest = host.skip_first_batches(data, step % len(data))  # As Accelerate's examples count.
        assert (len(rest), ids_in(rest)) == (5 - step % 5, first[step:] or second)


def test_split_batches_is_refused():
    with pytest.raises(ValueError, match="split_batches"):
        accelerator(split_batches=True).prepare(loader())


@pytest.mark.parametrize("dispatch", [False, True])
def test_a_stateful_dataloader_does_not_write_old_data_back(dispatch):
    host = accelerator(use_stateful_dataloader=True, dispatch_batches=dispatch)
    first, changed = host.prepare(DataLoader(rows(), 5)), rows()
    next(iter(first))
    changed["id"] += 100
    second = host.prepare(DataLoader(changed, 5))
    second.load_state_dict(first.state_dict())
    assert [row for ids in ids_in(second) for row in ids] == list(range(105, 100 + ROWS))
