"""Shards, their index, and commits that lose no row."""

import hashlib
import json
import os
import pickle
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import described
import pytest
import rows
import torch
import torch.distributed as dist
from processes import Processes

from tdinterop import TensorClass, TensorDict, load
from tdinterop.data import Loader, commit_shards, mix, open_dataset, write_dataset, write_shards

KINDS = [kind for kind in rows.KINDS if kind != "subclass"]


def numbered(start, stop):
    return TensorDict(n=torch.arange(start, stop), batch_size=[stop - start])


def write(batches, folder, mode="create"):
    return write_dataset(batches, folder, mode=mode, shard_bytes=32, progress=False)


def numbers(source):
    return open_dataset(source)[:]["n"].tolist()


def index_of(folder):
    return sorted(folder.glob("_index/*/index.json"))[-1]


def shards_of(folder):
    return [folder / shard["path"] for shard in json.loads(index_of(folder).read_text())["shards"]]


def test_shards_are_ordinary_files_that_the_index_lists(tmp_path, capsys):
    ids = torch.arange(40)
    data = write_dataset(rows.make(ids, KINDS).split([3, 0, 30, 7]), tmp_path, shard_bytes=2000)
    rows.check(data[:], ids, KINDS)
    assert "40 rows saved" in capsys.readouterr().err
    index, start = json.loads(index_of(tmp_path).read_text()), 0
    assert (index["format"], len(index["shards"])) == (1, 3)
    for shard in index["shards"]:
        stored = (tmp_path / shard["path"]).read_bytes()
        assert (len(stored), hashlib.sha256(stored).hexdigest()) == (shard["size"], shard["sha256"])
        rows.check(load(tmp_path / shard["path"]), ids[start : start + shard["rows"]], KINDS)
        start += shard["rows"]
    assert start == 40


def test_specs_nulls_and_classes_are_kept(tmp_path):
    class Local(TensorClass):
        n: torch.Tensor

    ids = torch.arange(12)
    write_dataset(described.make(ids).split(5), tmp_path / "a", shard_bytes=300, progress=False)
    described.check(open_dataset(tmp_path / "a")[ids.flip(0)], ids.flip(0))
    assert isinstance(write(Local(numbered(0, 9)), tmp_path / "b")[[8, 0]], Local)


def test_text_counts_towards_a_shards_size(tmp_path):
    text = TensorDict(s=["x" * (500 + n) for n in range(1000)], batch_size=[1000])
    sizes = [shard.size for shard in write_shards(text, tmp_path, shard_bytes=200_000)]
    assert all(100_000 < size < 300_000 for size in sizes[:-1])
    assert len(sizes) > 3


def test_a_stream_may_reuse_its_batch_and_is_not_kept(tmp_path):
    def stream():
        batch = TensorDict(n=torch.zeros(3, dtype=torch.int64), batch_size=[3])
        for step in range(40):
            batch["n"].copy_(torch.arange(3) + 3 * step)
            yield batch.set("s", [str(step) * 50_000] * 3)

    tracemalloc.start()
    data = write_dataset(stream(), tmp_path, shard_bytes=10**6, progress=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert data[:]["n"].tolist() == list(range(120))
    assert peak < data._nbytes / 3


def test_a_data_set_may_have_no_rows(tmp_path):
    data = write([numbered(0, 0)], tmp_path)
    assert (len(data), data[:]["n"].dtype, data._bounds.tolist()) == (0, torch.int64, [0])
    assert write(numbered(0, 2), tmp_path, "append")[:]["n"].tolist() == [0, 1]
    before = sorted(tmp_path.rglob("*"))
    assert len(write([], tmp_path, "append")) == len(write(numbered(0, 0), tmp_path, "append")) == 2
    with pytest.raises(RuntimeError, match="at least one batch"):
        write([], tmp_path, "overwrite")
    assert sorted(tmp_path.rglob("*")) == before


def test_the_modes(tmp_path):
    first = write(numbered(0, 6), tmp_path, "append")
    with pytest.raises(FileExistsError, match="append"):
        write(iter(pytest.fail, None), tmp_path)
    write(numbered(6, 9), tmp_path, "append")
    assert (len(first), numbers(tmp_path)) == (6, list(range(9)))
    old, mapped = shards_of(tmp_path), first[0]
    numbered(0, 1).save(tmp_path / "mine.safetensors")
    waiting = write_shards(numbered(50, 51), tmp_path)
    write(numbered(20, 25), tmp_path, "overwrite")
    assert numbers(tmp_path) == list(range(20, 25))
    assert not any(path.exists() for path in old)
    assert (tmp_path / "mine.safetensors").exists()
    assert commit_shards(waiting, tmp_path, mode="append")[-1]["n"] == 50
    assert first[0]["n"] == mapped["n"]
    with pytest.raises(FileNotFoundError, match="overwritten"):
        first[5]
    assert all(path.stat().st_size < 50 for path in sorted(tmp_path.glob("_index/*/*"))[:-1])


def test_a_data_set_can_be_overwritten_with_its_own_rows(tmp_path):
    data = write(numbered(0, 9), tmp_path)
    write((data[at : at + 3].flip(0) for at in (6, 3, 0)), tmp_path, "overwrite")
    assert numbers(tmp_path) == list(range(9))[::-1]


def test_an_index_never_hides_files_that_were_data(tmp_path):
    numbered(0, 2).save(tmp_path / "loose.safetensors")
    for mode in ("create", "append"):
        with pytest.raises(FileExistsError, match=r"loose\.safetensors"):
            write(numbered(2, 4), tmp_path, mode)
    write_shards(numbered(2, 4), tmp_path)
    assert numbers(tmp_path) == [0, 1]


@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_a_stream_that_fails_changes_nothing(tmp_path, mode):
    def stream(last):
        yield numbered(10, 20)
        yield last()

    write(numbered(0, 6), tmp_path)
    before = sorted(tmp_path.rglob("*"))
    for last, error in [
        (lambda: 1 / 0, ZeroDivisionError),
        (lambda: {"n": 1}, TypeError),
        (lambda: numbered(0, 1)[0], TypeError),
        (lambda: numbered(0, 1).set("m", [1]), KeyError),
        (lambda: numbered(0, 1).set("n", ["text"]), RuntimeError),
    ]:
        with pytest.raises(error):
            write(stream(last), tmp_path, mode)
        assert sorted(tmp_path.rglob("*")) == before


def test_bad_arguments_write_nothing(tmp_path):
    for bad in ({"mode": "w"}, {"shard_bytes": 0}, {"shard_bytes": 1e6}):
        with pytest.raises(ValueError, match="expected"):
            write_dataset(numbered(0, 1), tmp_path / "a", **bad)
    assert not list(tmp_path.iterdir())


def test_one_commit_takes_in_the_shards_of_many_tasks(tmp_path):
    tasks = [write_shards(b, tmp_path) for b in (numbered(0, 2), [], numbered(2, 3) / 4)]
    first, none, second = pickle.loads(pickle.dumps(tasks))
    stray = write_shards(numbered(7, 8), tmp_path)
    with pytest.raises(FileNotFoundError, match="no shard has been committed"):
        open_dataset(tmp_path)
    with pytest.raises(TypeError, match="flat list"):
        commit_shards(tasks, tmp_path)
    with pytest.raises(ValueError, match="twice"):
        commit_shards(first + first, tmp_path)
    with pytest.raises(FileNotFoundError, match=first[0].path):
        commit_shards(first, tmp_path / "elsewhere")
    commit_shards(second + none + first, tmp_path)
    assert numbers(tmp_path) == numbers(f"{tmp_path}/*.safetensors") == [0.5, 0, 1]
    with pytest.raises(ValueError, match="in no commit"):
        open_dataset(tmp_path / stray[0].path)
    with pytest.raises(ValueError, match="already"):
        commit_shards(stray + first, tmp_path, mode="append")
    assert commit_shards(first + stray, tmp_path, mode="overwrite")[:]["n"].tolist() == [0, 1, 7]


def test_a_commit_that_comes_in_between_is_never_lost(tmp_path):
    def stream(batch, between):
        yield batch
        write(between, tmp_path, "append")

    with pytest.raises(FileExistsError):
        write(stream(numbered(8, 9), numbered(0, 1)), tmp_path)
    write(stream(numbered(2, 3), numbered(1, 2).float()), tmp_path, "append")
    with pytest.raises(FileExistsError, match="meanwhile"):
        write(stream(numbered(8, 9), numbered(3, 4)), tmp_path, "overwrite")
    assert numbers(tmp_path) == [0, 1, 2, 3]
    assert open_dataset(tmp_path).schema["n"].dtype == torch.float32
    assert sorted(tmp_path.glob("shard-*")) == sorted(shards_of(tmp_path))


def test_verify_names_each_bad_shard(tmp_path):
    data = write(numbered(0, 16), tmp_path)
    data.verify()
    sound, flipped, short, missing = shards_of(tmp_path)
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"\x01")
    os.truncate(short, short.stat().st_size - 8)
    for source in (tmp_path, f"{tmp_path}/*"):
        with pytest.raises(ValueError, match=f"{short.name} was cut short"):
            open_dataset(source)
    with pytest.raises(ValueError, match=short.name):
        data[8]
    missing.unlink()
    with pytest.raises(ValueError, match="3 of 4 files") as caught:
        data.verify()
    named = [path.name in str(caught.value) for path in (sound, flipped, short, missing)]
    assert named == [False, True, True, True]


def test_a_missing_shard_is_noticed_however_the_folder_is_reached(tmp_path):
    write(numbered(0, 8), tmp_path / "inner")
    (missing := shards_of(tmp_path / "inner")[1]).unlink()
    for source in (tmp_path, tmp_path / "inner", f"{tmp_path}/*/*.safetensors"):
        with pytest.raises(FileNotFoundError, match=missing.name):
            open_dataset(source)


def change_index(folder, change):
    index = json.loads(index_of(folder).read_text())
    change(index)
    index_of(folder).write_text(json.dumps(index))


@pytest.mark.parametrize("path", ["../x", "/etc/x", "..", "a/../../x", "..\\x", "C:x", "s3://b/x"])
def test_an_indexs_paths_stay_in_its_folder(tmp_path, path):
    write(numbered(0, 2), tmp_path)
    change_index(tmp_path, lambda index: index["shards"][0].update(path=path))
    for use in (open_dataset, lambda folder: write(numbered(0, 1), folder, "overwrite")):
        with pytest.raises(ValueError, match=r"index\.json is damaged.*in the folder"):
            use(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda index: index.update(format=2), "Upgrade"),
        (lambda index: index.pop("shards"), "damaged"),
        (lambda index: index.update(schema="AAAA"), "damaged"),
        (lambda index: index["shards"].extend(index["shards"]), "listed once"),
        (lambda index: index["shards"][0].update(rows=-1), "damaged"),
        (lambda index: index["shards"][0].update(rows=3), "expected 3 rows in"),
    ],
)
def test_a_bad_index_is_an_error(tmp_path, change, message):
    write(numbered(0, 2), tmp_path)
    change_index(tmp_path, change)
    with pytest.raises(ValueError, match=message):
        open_dataset(tmp_path)[0]


def test_a_lost_version_never_brings_back_an_older_one(tmp_path):
    for mode in ("create", "append"):
        write(numbered(0, 2), tmp_path, mode)
    shutil.rmtree(index_of(tmp_path).parent)
    with pytest.raises(ValueError, match="lost the newest version"):
        open_dataset(tmp_path)


def test_overwrite_deletes_no_listed_file_of_another_name(tmp_path):
    write(numbered(0, 2), tmp_path)
    shards_of(tmp_path)[0].rename(tmp_path / "mine.safetensors")
    change_index(tmp_path, lambda index: index["shards"][0].update(path="mine.safetensors"))
    assert numbers(tmp_path) == [0, 1]
    write(numbered(5, 6), tmp_path, "overwrite")
    assert len(load(tmp_path / "mine.safetensors")) == 2


@pytest.fixture(scope="module")
def apart(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("fork is safe only on Linux")
    script = Path(rows.__file__).with_name("datasets_apart.py")
    command = [sys.executable, script, tmp_path_factory.mktemp("apart")]
    return json.loads(subprocess.check_output(command, timeout=600))


@pytest.mark.parametrize("mode", ["create", "append", "overwrite"])
def test_a_killed_writer_leaves_the_old_data_set_or_the_new(apart, mode):
    assert apart[mode].keys() == {"old", "new"}


def test_processes_that_append_at_once_lose_no_row(apart):
    assert apart["appends"]["codes"] == [0] * 4
    assert sorted(apart["appends"]["rows"]) == [100 * w + n for w in range(4) for n in range(20)]


def test_of_processes_that_create_at_once_one_succeeds(apart):
    found = apart["creates"]
    assert sorted(found["codes"]) == [0, 2, 2]
    assert found["rows"] == [100 * found["codes"].index(0) + n for n in range(5)]
    assert found["files"] == 2


def test_5000_files_keep_no_descriptor(apart):
    assert apart["many"] == {"is_right": True, "descriptors": 0}


def write_on_every_rank(rank, root):
    mine, outcomes = numbered(3 * rank, 3 * rank + 3), {}
    for mode in ("create", "append", "overwrite"):
        for turn in range(2):  # One after the other, so that no race gives them away.
            try:
                if turn == rank:
                    outcomes[mode] = len(write(mine, root / mode, mode))
            except FileExistsError:
                outcomes[mode] = "refused"
            dist.barrier()
    parts = [None, None]
    dist.all_gather_object(parts, write_shards(mine, root / "together"))
    if rank == 0:
        commit_shards(parts[0] + parts[1], root / "together")
        write(numbered(7, 8), root / "overwrite", "overwrite")
    return outcomes


def test_ranks_never_lose_each_others_rows_in_silence(tmp_path):
    with Processes() as ranks:
        first, second = ranks.run(write_on_every_rank, tmp_path)
    assert first == {"create": 3, "append": 3, "overwrite": 3}
    assert second == {"create": "refused", "append": 6, "overwrite": "refused"}
    assert numbers(tmp_path / "together") == numbers(tmp_path / "append") == list(range(6))
    assert numbers(tmp_path / "overwrite") == [7]
    assert len(write(numbered(0, 2), tmp_path / "overwrite", "overwrite")) == 2  # A later job.


@pytest.mark.parametrize("count", [0, 23])
def test_a_data_set_is_written_in_blocks(tmp_path, monkeypatch, count):
    ids = torch.arange(count)
    data = write_dataset(rows.make(ids, KINDS), tmp_path, shard_bytes=2000, progress=False)
    monkeypatch.setattr("tdinterop.data._writing._BLOCK_ROWS", 5)
    rows.check(write_dataset(data, tmp_path, mode="overwrite", progress=False)[:], ids, KINDS)


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_a_part_with_only_nan_beside_vectors_is_nulls(tmp_path, dtype, step):
    blank = TensorDict(v=torch.full([2], torch.nan), batch_size=[2])
    parts = [blank, TensorDict(v=torch.ones(2, 3, dtype=dtype), batch_size=[2])][::step]
    for number, part in enumerate(parts):
        part.save(tmp_path / f"{number}.safetensors")
        appended = write_dataset(part, tmp_path / "appended", mode="append", progress=False)
    for data in (
        appended,
        open_dataset(tmp_path / "*.safetensors"),
        write_dataset(parts, tmp_path / "one", progress=False),
        write_dataset(parts, tmp_path / "many", shard_bytes=1, progress=False),
    ):
        assert data[:].decode("v") == [None, None, [1] * 3, [1] * 3][::step]
        assert (data[:]["v"].shape, data[:]["v"].dtype) == ((4, 3), dtype)


def test_a_mixture_is_written_through_a_loader(tmp_path):
    mixture = mix([numbered(0, 2), numbered(2, 4)])
    with pytest.raises(TypeError, match="Pass a Loader"):
        write(mixture, tmp_path)
    write(Loader(mixture, 3), tmp_path)
    assert sorted(numbers(tmp_path)) == [0, 1, 2, 3]
