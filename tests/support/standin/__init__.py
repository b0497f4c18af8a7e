"""Two pretend GPUs, "standin:0" and "standin:1", for machines that have none.

Importing this builds a small PrivateUse1 back end with the C++ compiler, once for each version of
torch, and loads it. That cannot be undone, so these tests have a process of their own.

Its tensors are plain `torch.Tensor`s with real storages, so they take the same paths through a
library as CUDA tensors do. CPU kernels compute the values. These rules of CUDA are kept:

- Operands must be on one device, except CPU scalars and CPU indices. `.numpy()` is refused.
- A non-blocking copy to the host holds garbage until the host waits.
- A non-blocking copy from pinned memory reads its source late: at the next kernel or wait.
- Freed pinned memory is handed out again at once, unless a copy from it was recorded. As in
  torch's CachingHostAllocator, a copy is recorded only if the tensor's storage is the allocation
  itself or its data starts where the allocation does.
- `record_stream` is ignored, and here logged, for a storage that the allocator did not make.
- In `t[rows] = values`, the first of repeated rows wins. On a CPU the last does; on CUDA any may.
- The back end "standin_ccl" of `torch.distributed` takes only tensors on the current device.

Not modelled: real streams, CUDA's lack of kernels for some dtypes, IPC, graphs, Inductor, speed.
"""

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import os
import subprocess
import types
from pathlib import Path

import torch
import torch.distributed as dist

NAME, BACKEND = "standin", "standin_ccl"
HERE = Path(__file__).parent


def _build():
    sources = b"".join(
        path.read_bytes() for path in sorted([*HERE.glob("*.h"), *HERE.glob("*.cpp")])
    )
    key = hashlib.sha256(sources + torch.__version__.encode()).hexdigest()[:16]
    folder, root = HERE.parents[2] / "build" / NAME, Path(torch.__file__).parent
    folder.mkdir(parents=True, exist_ok=True)
    library, partial = folder / f"{key}.so", folder / "partial.so"
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", "-w"]
            command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
            command += [f"-I{root / 'include'}", HERE / "backend.cpp"]
            command += [f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu", "-o", partial]
            subprocess.run(command, check=True)
            partial.replace(library)
    return library


_library = ctypes.CDLL(str(_build()))
_library.standin_take_log.restype = ctypes.c_char_p


@contextlib.contextmanager
def _logging(is_on):
    before = _library.standin_set_logging(is_on)
    try:
        yield
    finally:
        _library.standin_set_logging(before)


@contextlib.contextmanager
def watch():
    """Give a list, which gets a line for each event when the block ends. Blocks do not nest.

    A line starts with "wait", "upload", "download", "kernel", "hazard" or "float64".
    """
    events = []
    try:
        with _logging(True):
            yield events
    finally:
        events += _library.standin_take_log().decode().splitlines()


_captures = []


@contextlib.contextmanager
def capture():
    """In this block the stream says that it is capturing a graph. The work runs all the same."""
    _captures.append(None)
    try:
        yield
    finally:
        _captures.pop()


def _set_device(device):
    index = device if isinstance(device, int) or device is None else torch.device(device).index
    if index is not None and index >= 0:
        _library.standin_set_device(index)


@contextlib.contextmanager
def _device(device):
    before = _library.standin_current_device()
    _set_device(device)
    try:
        yield
    finally:
        _set_device(before)


class _Group(dist.ProcessGroup):
    """gloo behind NCCL's rule for devices. Its own copies are not logged."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def _run(self, name, *args):
        current, pairs = torch.device(NAME, _library.standin_current_device()), []

        def staged(value):
            if isinstance(value, list):
                return [staged(item) for item in value]
            if not isinstance(value, torch.Tensor):
                return value
            if value.device != current or not value.is_contiguous():
                raise RuntimeError(f"{name}: expected a contiguous tensor on the current device.")
            pairs.append((value, value.cpu()))
            return pairs[-1][1]

        with _logging(False), torch.no_grad():
            getattr(self._gloo, name)(*map(staged, args)).wait()
            for tensor, copy in pairs:
                tensor.copy_(copy)
        future = torch.futures.Future()
        future.set_result(args[0] if args else None)
        return torch._C._distributed_c10d._create_work_from_future(future)

    allgather = functools.partialmethod(_run, "allgather")
    allreduce = functools.partialmethod(_run, "allreduce")
    broadcast = functools.partialmethod(_run, "broadcast")
    gather = functools.partialmethod(_run, "gather")
    scatter = functools.partialmethod(_run, "scatter")
    send = functools.partialmethod(_run, "send")
    recv = functools.partialmethod(_run, "recv")

    def barrier(self, opts=None):
        return self._run("barrier")

    def getBackendName(self):
        return BACKEND


_module = types.ModuleType(f"torch.{NAME}")
vars(_module).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    _lazy_init=lambda: None,
    _is_in_bad_fork=lambda: False,
    device_count=lambda: 2,
    current_device=_library.standin_current_device,
    set_device=_set_device,
    device=_device,
    synchronize=lambda device=None: torch.accelerator.synchronize(device),
    current_stream=lambda device=None: torch.accelerator.current_stream(device),
    is_current_stream_capturing=lambda: bool(_captures),
    manual_seed_all=lambda seed: None,
    get_rng_state=lambda device=None: torch.get_rng_state(),
    set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
)
torch.utils.rename_privateuse1_backend(NAME)
torch._register_device_module(NAME, _module)
torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
_library.standin_install()
# `torch.accelerator.empty_cache()` and the memory statistics then do nothing.
torch._C._accelerator_isAllocatorInitialized = lambda: False
dist.Backend.register_backend(BACKEND, _Group, devices=[NAME])
