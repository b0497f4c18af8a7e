"""A container reaches another process when shared memory runs out, and no loader hangs."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from rows import ids_of, make
from systems import count_descriptors, in_fork, needs_linux, set_limit
from torch.nn import Parameter
from torch.utils.data import DataLoader

from tdinterop import TensorDict
from tdinterop.testing import assert_close

pytestmark = needs_linux
SLOW = "came through a pipe.*shm-size"


def large(rows):
    return make(ids_of(rows)).set("large", torch.randn(rows, 70_000))


def refuse_shared_memory(worker=None):
    set_limit("FSIZE", 4096)


def remove_leftovers(process):
    """torch leaves an empty file for each buffer that it could not get."""
    for path in Path("/dev/shm").glob(f"torch_{process}_*"):
        path.unlink()


def from_worker(dataset, **options):
    options |= {"multiprocessing_context": "fork", "worker_init_fn": refuse_shared_memory}
    batches = iter(DataLoader(dataset, num_workers=1, timeout=60, **options))
    try:
        return list(batches)
    finally:
        remove_leftovers(batches._workers[0].pid)


def test_batches_come_through_the_pipe():
    td = large(4)
    with pytest.warns(RuntimeWarning, match=SLOW):
        batches = from_worker(td, batch_size=2)
    assert all(batch.is_consolidated() for batch in batches)
    assert_close(torch.cat(batches), td)


@pytest.mark.parametrize(
    "convert", [Parameter, torch.Tensor.to_sparse], ids=["parameter", "sparse"]
)
def test_so_do_the_tensors_that_torch_sends_itself(convert):
    dense = torch.randn(2, 5000)
    (batch,) = from_worker([0], collate_fn=lambda _: TensorDict(x=convert(dense.clone())))
    assert (type(batch["x"]), batch["x"].layout) == (type(convert(dense)), convert(dense).layout)
    assert torch.equal(batch["x"].to_dense(), dense)


def test_a_batch_that_cannot_be_pickled_is_an_error_in_the_loop():
    with pytest.raises(RuntimeError, match=r"(?s)could not send its batch.*cannot pickle.*lock"):
        from_worker([0], collate_fn=lambda _: TensorDict(guard=threading.Lock()))


def test_failures_do_not_use_up_the_workers_descriptors():
    def collate(_):
        return TensorDict(x=torch.zeros(70_000), held=count_descriptors())

    with pytest.warns(RuntimeWarning, match=SLOW):
        first, *_, last = from_worker(range(100), collate_fn=collate)
    assert last["held"] - first["held"] < 40


def test_any_queue_falls_back_to_the_pipe():
    td, queue = large(2), multiprocessing.get_context("fork").Queue()

    def send():
        refuse_shared_memory()
        queue.put(td)
        try:
            with pytest.warns(RuntimeWarning, match=SLOW):
                assert_close(queue.get(timeout=60), td)
        finally:
            remove_leftovers(os.getpid())

    in_fork(lambda: (torch.set_num_threads(1), send()))


def test_a_loader_works_with_a_small_dev_shm():
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=8m tmpfs /dev/shm && "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"]).returncode:
        pytest.skip("cannot mount a private /dev/shm")
    # The first batch fits, and is kept. For the others there is no room.
    script = """
import os, torch, tdinterop
td = tdinterop.TensorDict(x=torch.randn(12, 1_100_000), batch_size=[12])
parts = [[0], [1], [2, 3, 4, 5], *([n] for n in range(6, 12))]
loader = torch.utils.data.DataLoader(
    td, batch_sampler=parts, num_workers=1, timeout=60, multiprocessing_context="fork"
)
batches = list(loader)
assert torch.equal(torch.cat(batches)["x"], td["x"])
assert not [name for name in os.listdir("/dev/shm") if name.startswith("torch_")]
"""
    done = subprocess.run([*mount, sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "came through a pipe" in done.stderr
