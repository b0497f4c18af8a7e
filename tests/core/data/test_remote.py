"""Files and data sets at URLs: fsspec's store in memory, and HTTP on loopback."""

import os
import pickle
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
import rows
import torch
from fsspec.implementations.memory import MemoryFileSystem
from serving import serve
from torch.utils.data import DataLoader

from tdinterop import TensorDict, load, save_batches
from tdinterop.data import commit_shards, open_dataset, write_dataset, write_shards

KINDS = [kind for kind in rows.KINDS if kind != "subclass"]
IDS = torch.arange(30)


@pytest.fixture
def url(tmp_path, monkeypatch):
    """A place in the memory store. No test may leave a temporary file."""
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    yield f"memory://{tmp_path.name}"
    MemoryFileSystem.store.clear()
    assert not list(scratch.iterdir())


@pytest.fixture
def server(tmp_path):
    pytest.importorskip("aiohttp")
    with serve(tmp_path) as server:
        yield server


def write(ids, folder, **how):
    return write_dataset(rows.make(ids, KINDS), folder, shard_bytes=1500, progress=False, **how)


def shards_sent(server):
    return sorted(name for name, _ in server.sent if name.startswith("shard-"))


def test_save_and_load_take_urls(url, tmp_path):
    td = rows.make(IDS, KINDS)
    td.save(f"{url}/file")
    rows.check(load(f"{url}/file"), IDS, KINDS)
    assert list(load(f"{url}/file", keys=["ids"]).keys()) == ["ids"]
    locked = load(f"{url}/file", mode="r")
    assert locked.is_locked
    rows.check(pickle.loads(pickle.dumps(locked)), IDS, KINDS)
    td.save(f"file://{tmp_path}/local")
    assert fsspec.filesystem("memory").cat(f"{url}/file") == (tmp_path / "local").read_bytes()
    load(f"file://{tmp_path}/local", mode="r+")["ids"].zero_()
    assert not load(tmp_path / "local")["ids"].any()


def test_what_a_url_cannot_do_is_refused(url, tmp_path):
    td = rows.make(IDS, [])
    with pytest.raises(FileNotFoundError, match="absent"):
        load(f"{url}/absent")
    fsspec.filesystem("memory").pipe(f"{url}/bad", b"not a file of ours")
    with pytest.raises(ValueError, match=r"memory://.*bad is damaged"):
        load(f"{url}/bad")
    with pytest.raises(ValueError, match="for a URL"):
        load(f"{url}/bad", mode="r+")
    for call in (td.memmap, lambda path: save_batches([td], path)):
        with pytest.raises(ValueError, match="expected a local path"):
            call(f"{url}/file")
    with pytest.raises(ValueError, match="storage_options"):
        td.save(tmp_path / "file", storage_options={"anon": True})


def test_storage_options_reach_the_file_system(tmp_path):
    options = {"path": str(tmp_path), "target_protocol": "file"}
    rows.make(IDS, KINDS).save("dir://a.safetensors", storage_options=options)
    assert os.listdir(tmp_path) == ["a.safetensors"]
    rows.check(load("dir://a.safetensors", storage_options=options), IDS, KINDS)
    data = open_dataset("dir://*.safetensors", storage_options=options)
    rows.check(pickle.loads(pickle.dumps(data))[:], IDS, KINDS)


def test_a_data_set_is_written_to_a_store_and_read_from_it(url, tmp_path):
    write(IDS + 100, url)
    write(IDS[:20], url, mode="overwrite")
    commit_shards(write_shards(rows.make(IDS[20:], KINDS), url), url, mode="append")
    with pytest.raises(FileExistsError):
        write(IDS, url)
    write(IDS[:20], tmp_path / "local")
    local = commit_shards(
        write_shards(rows.make(IDS[20:], KINDS), tmp_path / "local"),
        tmp_path / "local",
        mode="append",
    )
    for source in (url, f"{url}/*"):
        data = pickle.loads(pickle.dumps(open_dataset(source)))
        rows.check(data[IDS.flip(0)], IDS.flip(0), KINDS)
        assert data._lengths("ragged").tolist() == (IDS % 3 + 1).tolist()
        assert (data._fingerprint, data._splittable) == (local._fingerprint, False)
        data.verify()
    assert len(fsspec.filesystem("memory").glob(f"{url}/shard-*")) == len(data._bounds) - 1


def test_threads_that_append_to_a_store_at_once_lose_no_row(url):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda ids: write(ids, url, mode="append"), IDS.split(3)))
    assert sorted(open_dataset(url)[:]["ids"].tolist()) == IDS.tolist()


class Careless(MemoryFileSystem):
    """As a server that takes the condition of a write and ignores it."""

    protocol = ("careless", "s3")
    _strip_protocol = classmethod(lambda cls, path: "/" + path.split("://")[-1].strip("/"))

    def pipe_file(self, path, value, mode="overwrite", **kwargs):
        super().pipe_file(path, value)


class Repeating(Careless):
    """As a client that gets no answer to a write, and sends it again."""

    def pipe_file(self, path, value, mode="overwrite", **kwargs):
        for _ in range(2):
            MemoryFileSystem.pipe_file(self, path, value, mode)


def test_a_store_that_could_lose_a_commit_is_refused(url, tmp_path):
    fsspec.register_implementation("careless", Careless, clobber=True)
    options = {"path": str(tmp_path), "target_protocol": "file"}
    for folder, given in [("careless://set", None), ("dir://set", options)]:
        with pytest.raises(ValueError, match="only if it is absent"):
            write(IDS, folder, mode="append", storage_options=given)
    assert not any("shard" in name for name in [*MemoryFileSystem.store, *os.listdir(tmp_path)])


def test_a_commit_that_is_sent_twice_counts_once(url):
    fsspec.register_implementation("repeating", Repeating, clobber=True)
    write(IDS[:10], "repeating://set")
    rows.check(write(IDS[10:], "repeating://set", mode="append")[:], IDS, KINDS)


def test_http_needs_no_listing_and_sends_only_the_shards_that_are_read(server, tmp_path):
    for ids in IDS.split(5):
        local = write(ids, tmp_path / "set", mode="append")
    data = open_dataset(f"{server.url}/set")
    assert (len(data), data._fingerprint, shards_sent(server)) == (30, local._fingerprint, [])
    rows.check(data[[29, 28]], IDS[[29, 28]], KINDS)
    rows.check(data[27], IDS[27], KINDS)
    assert len(shards_sent(server)) == 1
    for call in (
        lambda: write(IDS, f"{server.url}/new"),
        lambda: local[:1].save(f"{server.url}/x"),
    ):
        with pytest.raises(ValueError, match=server.url):
            call()


@pytest.mark.parametrize("has_ranges", [True, False])
def test_files_with_no_index_are_opened_by_their_headers(tmp_path, has_ranges):
    pytest.importorskip("aiohttp")
    whole = rows.make(IDS, KINDS).set("wide", torch.zeros(30, 20_000))
    for number, part in enumerate(whole.split(15)):
        part.save(tmp_path / f"{number}.safetensors")
    with serve(tmp_path, has_ranges=has_ranges, lists=True) as server:
        files = [f"{server.url}/{number}.safetensors" for number in (0, 1)]
        for source in (files, f"{server.url}/*.safetensors", f"{server.url}/"):
            data = open_dataset(source)
            rows.check(data.schema.exclude("wide"), IDS[:0], KINDS)
        assert data._lengths("ragged").tolist() == (IDS % 3 + 1).tolist()
        assert data._fingerprint == open_dataset(tmp_path)._fingerprint
        assert (sum(size for _, size in server.sent) < 300_000) == has_ranges
        rows.check(data[10:20].exclude("wide"), IDS[10:20], KINDS)
        rows.check(load(files[1]).exclude("wide"), IDS[15:], KINDS)


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_download_is_checked(server, tmp_path, is_cached):
    write(IDS, tmp_path / "set")
    flipped, short, missing = sorted((tmp_path / "set").glob("shard-*"))
    sound = flipped.read_bytes()
    flipped.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
    short.write_bytes(short.read_bytes()[:-8])
    missing.unlink()
    data = open_dataset(f"{server.url}/set", cache=tmp_path / "cache" if is_cached else None)
    for row, path in zip(data._bounds.tolist(), (flipped, short, missing), strict=False):
        with pytest.raises((ValueError, FileNotFoundError), match=f"{server.url}/set/{path.name}"):
            data[row]
    with pytest.raises(ValueError, match="3 of 3"):
        data.verify()
    assert not list(tmp_path.glob("cache/*"))
    flipped.write_bytes(sound)
    rows.check(data[:2], IDS[:2], KINDS)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(sys.platform != "linux", reason="fork is safe only on Linux")
def test_forked_workers_share_a_cache_that_gets_each_shard_once(server, tmp_path):
    write(IDS, tmp_path / "set")
    names = sorted(path.name for path in (tmp_path / "set").glob("shard-*"))
    for workers in (2, 0):
        data = open_dataset(f"{server.url}/set", cache=tmp_path / "cache")
        assert not data._splittable
        how = {"multiprocessing_context": "fork", "timeout": 60} if workers else {}
        loader = DataLoader(data, 4, num_workers=workers, **how)
        for batch, ids in zip(loader, IDS.split(4), strict=True):
            rows.check(batch, ids, KINDS)
        assert shards_sent(server) == names
    assert len(os.listdir(tmp_path / "cache")) == len(names)


def test_a_bad_copy_in_the_cache_is_fetched_again_or_named(url, tmp_path):
    write(IDS, url)
    open_dataset(url, cache=tmp_path / "cache")[:]
    short, flipped, _ = (tmp_path / "cache").iterdir()
    os.truncate(short, 100)
    data = open_dataset(url, cache=tmp_path / "cache")
    rows.check(data[:], IDS, KINDS)
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"?")
    with pytest.raises(ValueError, match=f"{flipped.name}, the cache's copy"):
        data.verify()


def test_the_cache_never_gives_a_file_that_has_been_replaced(url, tmp_path):
    for number in (1, 2):
        TensorDict(n=[number], batch_size=[1]).save(f"{url}/a.safetensors")
        assert open_dataset(url, cache=tmp_path / "cache")[0]["n"] == number
    stale = open_dataset(url)
    TensorDict(n=[3], batch_size=[1]).save(f"{url}/a.safetensors")
    with pytest.raises(ValueError, match="has changed"):
        stale[0]


def test_a_signed_url_is_read_and_its_secret_is_not_shown(server, tmp_path):
    rows.make(IDS, KINDS).save(tmp_path / "a.safetensors")
    data = open_dataset(f"{server.url}/a.safetensors?token=secret")
    rows.check(data[:], IDS, KINDS)
    assert "secret" not in repr(data)
