"""The device that tests/device runs on: CUDA where there is one, and else the stand-in."""

import contextlib
import os
import shutil
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CPU, IS_CUDA = torch.device("cpu"), torch.cuda.is_available()
IS_MISSING = not IS_CUDA and shutil.which(os.environ.get("CXX", "c++")) is None

if IS_CUDA or IS_MISSING:
    DEVICE, BACKEND = torch.device("cuda", 0), "nccl"
else:
    import standin

    DEVICE, BACKEND = torch.device(standin.NAME, 0), standin.BACKEND

COUNT = torch.get_device_module(DEVICE).device_count()
needs_standin = pytest.mark.skipif(IS_CUDA, reason="CUDA does not tell what this test counts")
needs_two = pytest.mark.skipif(COUNT < 2, reason="needs two devices")


@contextlib.contextmanager
def watch():
    """Like `standin.watch`. CUDA tells only of waits, and not of all."""
    with _watch_cuda() if IS_CUDA else standin.watch() as events:
        yield events


@contextlib.contextmanager
def _watch_cuda():
    events = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield events
        finally:
            torch.cuda.set_sync_debug_mode("default")
    events += [f"wait {w.filename}:{w.lineno}" for w in caught if "called a sync" in str(w.message)]


def capture():
    """A block in which a graph is captured."""
    return torch.cuda.graph(torch.cuda.CUDAGraph()) if IS_CUDA else standin.capture()


def events(kind, fn):
    """The events of one kind while `fn()` runs."""
    with watch() as seen:
        fn()
    return [event for event in seen if event.startswith(kind)]


def waits(fn):
    return events("wait", fn)


def stored(td):
    """Every tensor that a container keeps, masks and layouts included: what a clone reads."""
    found, made = [t for t in td.values(True, True) if isinstance(t, torch.Tensor)], []

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            given = [t for t in tree_leaves(args) if isinstance(t, torch.Tensor)]
            found.extend(t for t in given if not any(t is other for other in made))
            out = func(*args, **(kwargs or {}))
            made.extend(tree_leaves(out))
            return out

    with Reads():
        td.clone()
    return found


def owns_its_memory(tensor):
    """False over a slice of a storage, which the pinned allocator, streams, IPC and MPS lose."""
    if not tensor.numel():
        return True
    if IS_CUDA and tensor.is_cpu:
        pytest.skip("CUDA does not list its pinned allocations")
    if IS_CUDA:
        blocks = [block for part in torch.cuda.memory_snapshot() for block in part["blocks"]]
        return tensor.untyped_storage().data_ptr() in {block["address"] for block in blocks}
    if tensor.is_cpu:
        # A slice may start where its allocation does, so the copy starts one byte later.
        rest = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())[1:]
        return not events("hazard", lambda: rest.to(DEVICE, non_blocking=True).cpu())
    stream = torch.accelerator.current_stream(tensor.device)
    return not events("hazard", lambda: tensor.record_stream(stream))


def check_owns_its_memory(td):
    slices = [t.shape for t in stored(td) if not owns_its_memory(t)]
    assert not slices, f"these tensors lie over slices of a storage: {slices}"
