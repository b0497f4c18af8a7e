"""Containers between processes: DataLoader workers, shared memory and mapped files."""

import multiprocessing
import pickle
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import children
import pytest
import torch
from rows import KINDS, check, ids_of, make
from systems import START_METHODS, needs_linux, replaces_mapped_file
from torch.utils.data import DataLoader

from tdinterop import Spec, TensorDict, cat, collate, load
from tdinterop.testing import assert_close

T, IDS = torch.tensor, ids_of(4)
STORED = [kind for kind in KINDS if kind != "subclass"]


@pytest.fixture(scope="module", params=START_METHODS)
def in_child(request):
    context = multiprocessing.get_context(request.param)
    ours, theirs = context.Pipe()
    process = context.Process(target=children.serve, args=(theirs,), daemon=True)
    process.start()
    theirs.close()

    def run(code, container):
        ours.send((code, container))
        assert ours.poll(60)
        return ours.recv()

    yield run
    process.kill()


@pytest.mark.parametrize("start", START_METHODS)
def test_a_batch_leaves_a_worker_as_one_buffer(start):
    # Small enough for the pipe, then in shared memory, then too large to copy out of it.
    td = make(ids_of(45)).set("large", torch.randn(45, 2**15))
    parts = [[0], [1, 2, 3, 4], list(range(5, 45))]
    loader = DataLoader(td, batch_sampler=parts, num_workers=1, multiprocessing_context=start)
    for batch, rows in zip(loader, parts, strict=True):
        assert batch.is_consolidated()
        assert_close(batch, td[rows])
        batch[0] = td[0]
        assert_close(pickle.loads(ForkingPickler.dumps(batch))[0], td[0])


@needs_linux
def test_many_keys_and_many_kept_batches_need_few_descriptors():
    script = """
import resource, torch, tdinterop
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
td = tdinterop.TensorDict({str(i): torch.full((200, 80), i) for i in range(500)}, [200])
kept = list(torch.utils.data.DataLoader(td, 2, num_workers=2, multiprocessing_context="fork"))
assert (torch.cat(kept) == td).all()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


@pytest.mark.parametrize("consolidated", [False, True])
def test_another_process_writes_to_shared_memory(in_child, consolidated):
    td = (make(IDS).consolidate() if consolidated else make(IDS)).share_memory_()
    assert in_child("x.mul_(2); result = x.is_consolidated()", td) == consolidated
    in_child("x.exclude('unbatched').mul_(3)", td[::2])
    expected = make(IDS) * 2
    expected[::2] = expected[::2] * 3
    assert_close(td, expected)


@pytest.mark.parametrize("write", ["x[0] = x[1]", "x.set_('whole', 'else')"])
def test_a_write_that_shared_memory_cannot_carry_is_refused_there_too(in_child, write):
    td = make(IDS).share_memory_()
    assert isinstance(in_child(write, td), RuntimeError)
    check(td, IDS)


def test_an_ordinary_container_is_copied(in_child):
    td = make(IDS)
    in_child("x.zero_()", td)
    check(td, IDS)


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_mapped_file_goes_by_path(in_child, mode, tmp_path):
    make(ids_of(3000), STORED).save(tmp_path / "file")
    td = load(tmp_path / "file", mode=mode)
    assert len(ForkingPickler.dumps(td)) < 2000
    assert in_child("result = x.is_memmap()", td) is True
    check(in_child("result = x[[2, 0]]", td[5::2]), T([9, 5]), STORED)


def test_processes_fill_a_preallocated_file(in_child, tmp_path):
    td = TensorDict(a=torch.ones(3), b=7).expand(4).memmap_like(tmp_path / "file")
    in_child("x[:2] = 5", td)
    td[3] = 6
    assert load(tmp_path / "file")["b"].tolist() == [5, 5, 0, 6]


EDITS = [
    "x['tensor'].mul_(2)",
    "x['ragged'][1].zero_()",
    "x.unlock_()['ids'] = x['ids'] + 1",
    "x.unlock_()['column'] = ['p', 'q', 'r', 's']",
    "x.unlock_().exclude('nested', inplace=True).names = ['row']",
    pytest.param("(x + 1).save(path)", marks=replaces_mapped_file),
    pytest.param("path.unlink()", marks=replaces_mapped_file),
]


@pytest.mark.parametrize("mode", ["c", "r", "r+"])
@pytest.mark.parametrize("edit", EDITS)
def test_the_receiver_sees_what_the_sender_sees(in_child, edit, mode, tmp_path):
    make(IDS, STORED).save(tmp_path / "file")
    td = load(tmp_path / "file", mode=mode)
    exec(edit, {"x": td, "path": tmp_path / "file"})
    assert_close(in_child("result = x.clone()", td), td)


@replaces_mapped_file
def test_a_file_that_is_replaced_on_the_way_is_an_error(tmp_path):
    td = make(IDS, STORED).memmap(tmp_path / "file")
    message = ForkingPickler.dumps(td)
    td.save(tmp_path / "file")
    with pytest.raises(ValueError, match="was replaced"):
        pickle.loads(message)


@pytest.mark.parametrize("start", START_METHODS)
def test_a_workers_batches_come_with_the_spec_that_the_receiver_has(start):
    many = Spec("categorical", labels=[f"label {i}" for i in range(1000)])
    td = TensorDict(batch_size=[6]).set("many", torch.arange(6), spec=many)
    td.set("few", torch.ones(6), spec=Spec(attrs={"units": "m"}))
    batches = list(DataLoader(td, 2, num_workers=1, multiprocessing_context=start))
    assert all(batch.spec("many") is many for batch in batches)
    assert_close(cat(batches), td)


def test_labels_that_a_worker_made_arrive_each_time():
    loader = DataLoader(children.LateLabels(), None, num_workers=1, collate_fn=collate)
    assert [batch.decode("c")[0] for batch in loader] == [*range(140)] * 2
