"""Many files read as the one container that `cat` would make of them."""

import datetime as dt
import os
import pickle
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import described
import numpy as np
import pytest
import rows
import torch
from safetensors.torch import save_file
from torch.utils.data import DataLoader, Subset

from tdinterop import RaggedTensor, Spec, TensorClass, TensorDict, UnbatchedTensor, cat, load
from tdinterop.data import Loader, open_dataset, write_dataset
from tdinterop.data._sources import Files

KINDS = [kind for kind in rows.KINDS if kind != "subclass"]
IDS = torch.arange(23)
SIZES = [5, 0, 1, 10, 7]


def save_all(parts, folder):
    folder.mkdir(exist_ok=True)
    for number, part in enumerate(parts):
        part.save(folder / f"{number}.safetensors")
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_all(rows.make(IDS, KINDS).split(SIZES), tmp_path_factory.mktemp("rows"))


@pytest.fixture(scope="module")
def data(folder):
    return open_dataset(folder)


INDICES = [
    *(0, 5, -1, -23, np.int32(6), torch.tensor(7)),
    *(slice(None), slice(3, 17), slice(6, 16), slice(-4, 99), slice(1, None, 5), slice(4, 2)),
    *([22, 0, 5, 5, -1, 6], [8, 7], [], range(3, 9), np.array([20, 1], np.uint8)),
    *(torch.tensor([9, -9], dtype=torch.int32), IDS % 3 == 0, torch.tensor([[1, 20], [6, 0]])),
]


@pytest.mark.parametrize("index", INDICES, ids=str)
def test_rows_come_as_from_one_container(data, index):
    wanted = torch.from_numpy(index).long() if isinstance(index, np.ndarray) else index
    rows.check(data[index], IDS[wanted], KINDS)


def test_a_slice_may_run_backwards(data):
    rows.check(data[::-2], IDS.flip(0)[::2], KINDS)


@pytest.mark.parametrize("index", [23, -24, [0, 23], torch.tensor([-24]), [True], [0.5]], ids=str)
def test_rows_that_are_not_there_are_refused(data, index):
    with pytest.raises(IndexError):
        data[index]


def test_a_key_is_no_index(data):
    with pytest.raises(TypeError, match="columns="):
        data["ids"]


def test_it_tells_what_it_holds(data, folder):
    assert len(data) == 23
    rows.check(data.schema, IDS[:0], KINDS)
    assert [int(row["ids"]) for row in data] == IDS.tolist()
    assert all(part in repr(data) for part in ("23 rows", "5 files", folder.name, "'ragged'"))


def test_specs_nulls_and_more_batch_dims_come_through(tmp_path):
    for ids in (IDS, rows.ids_of(23, 2)):
        data = open_dataset(save_all(described.make(ids).split(SIZES), tmp_path / str(ids.ndim)))
        described.check(data[[22, 3, 9, 4]], ids[[22, 3, 9, 4]])
        described.check(data[2:20], ids[2:20])


@pytest.mark.parametrize("index", [1, slice(1, 3), [1, 2], [1, 9]], ids=str)
def test_results_are_copies(folder, index):
    data = open_dataset(folder)
    for batch in (data[index], data.schema):
        batch.select("ids", "tensor", "ragged").zero_()
        batch["unbatched"].zero_()
        del batch["column"]
    rows.check(data[:], IDS, KINDS)
    rows.check(open_dataset(folder)[:], IDS, KINDS)


def test_sources_are_files_folders_globs_and_lists(folder, tmp_path, monkeypatch):
    def ids(source):
        return open_dataset(source)[:]["ids"].tolist()

    assert ids(folder / "3.safetensors") == list(range(6, 16))
    assert ids(f"{folder}/[02].*") == list(range(6))
    assert ids([folder / "2.safetensors", f"file://{folder}/0.*"]) == [5, 0, 1, 2, 3, 4]
    root = tmp_path / "a [bracket]"
    shutil.copytree(folder, root / "first")
    write_dataset(rows.make(IDS + 23, KINDS), root / "second", progress=False)
    for name in ("notes.txt", ".hidden.safetensors", "_SUCCESS"):
        (root / "first" / name).write_text("no data")
    monkeypatch.chdir(root)
    relative = open_dataset("*")
    assert ids(root) == ids("**/*.safetensors") == ids(["first", "second"]) == list(range(46))
    monkeypatch.chdir(tmp_path)
    assert relative[:]["ids"].tolist() == list(range(46))


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege there")
def test_links_are_followed_once(folder, tmp_path):
    (tmp_path / "a.safetensors").symlink_to(folder / "2.safetensors")
    (tmp_path / "more").symlink_to(folder)
    (tmp_path / "circle").symlink_to(tmp_path)
    assert open_dataset(tmp_path)[:]["ids"].tolist() == [5, *range(23)]
    (tmp_path / "b.safetensors").symlink_to(tmp_path / "gone")
    with pytest.raises(FileNotFoundError, match=r"b\.safetensors"):
        open_dataset(tmp_path)


def test_bad_sources_are_named(folder, tmp_path):
    for source in (tmp_path, tmp_path / "absent", f"{tmp_path}/*.safetensors"):
        with pytest.raises(FileNotFoundError, match=tmp_path.name):
            open_dataset(source)
    save_file({"weight": torch.ones(2)}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"model\.safetensors has no batch dim"):
        open_dataset(tmp_path)
    with pytest.raises(ValueError, match="empty list"):
        open_dataset([])
    with pytest.raises(TypeError, match="a path or a URL"):
        open_dataset(3)
    with pytest.raises(ValueError, match="storage_options are for a URL"):
        open_dataset(folder, storage_options={"anon": True})


def test_columns_choose_and_order_the_keys(folder, tmp_path):
    written = write_dataset(rows.make(IDS, KINDS), tmp_path, shard_bytes=999, progress=False)
    for source in (folder, tmp_path):
        data = open_dataset(source, columns=[("nested", "x"), "ids"])
        for batch in (data.schema, data[[20, 1]], data[3:9]):
            assert list(batch.keys(True, True)) == [("nested", "x"), "ids"]
        assert data[[20, 1]]["ids"].tolist() == [20, 1]
        assert 0 < data._nbytes < written._nbytes / 3
        with pytest.raises(KeyError, match="absent"):
            open_dataset(source, columns=["absent"])


class Plain(TensorClass):
    ids: torch.Tensor
    column: list[str]


class WithDefault(Plain):
    split: str = "train"


def test_into_gives_the_class_as_load_does(tmp_path):
    source = save_all(rows.make(IDS, ["column"]).split(SIZES), tmp_path)
    for cls in (Plain, WithDefault):
        data = open_dataset(source, into=cls)
        wanted = load(source / "0.safetensors", into=cls)
        for batch in (data[:5], data[[0, 1, 2, 3, 4]], data._read(0, 5), data[:9][:5]):
            assert isinstance(batch, cls)
            assert batch.decode() == wanted.decode()
        assert list(data.schema.keys()) == list(wanted.keys())
    with pytest.raises(TypeError, match="column"):
        open_dataset(save_all([rows.make(IDS, [])], tmp_path / "few"), into=Plain)


def one(values, **how):
    return TensorDict(batch_size=[len(values)]).set("x", values, **how)


def pets(codes, *labels, ordered=False):
    return one(codes, spec=Spec("categorical", labels=labels, ordered=ordered))


def times(values, unit):
    return one(values, spec=Spec("datetime", unit=unit))


FROM_PANDAS = Spec(source={"pandas": {}})
UNITED = {
    "labels": [pets([0, 1], "cat", "dog"), pets([1, 0, -1], "fox", "cat"), pets([0], "cat")],
    "labels and text": [pets([0, 1], "cat", "dog"), one(["fox"])],
    "widths": [one(torch.tensor([1, 2], dtype=torch.int8)), one([300]), one([True])],
    "small integers": [one([1, 2]), one([0.5])],
    "ids": [one([0.5]), one([1, 2, 20_000_001, 3]), one([0.25])],
    "nulls": [one([0.0, 0.0], valid=[False, False]), one([7, 8]), one([0, 9], valid=[False, True])],
    "blank text": [one([float("nan")] * 2), one(["a"])],
    "blank lists": [one([float("nan")] * 2), one([torch.ones(1), torch.ones(2)])],
    "blank vectors": [one(np.full(2, np.nan)), one(torch.ones(1, 3))],
    "times": [times([1, 2], "s"), times([5], "ms"), one([dt.date(2020, 1, 1)])],
    "decimals": [one([15], spec=Spec("decimal", scale=s, precision=9)) for s in (1, 2)],
    "long decimals": [
        one([15], spec=Spec("decimal", scale=1, precision=9)),
        one([Decimal(10) ** 30]),
    ],
    "padded apart": [one(torch.ones(2, 2)), one(torch.ones(1, 3)), one(torch.ones(1, 0))],
    "ragged": [one(torch.ones(2, 2).long()), one([torch.ones(1), torch.ones(3)])],
    "whole": [TensorDict(x=name, batch_size=[2]) for name in ("a", "a", "b")],
    "mixed": [one([1, 2], spec=FROM_PANDAS), one(["a"], spec=FROM_PANDAS)],
    "nested": [TensorDict(x={"n": n, "s": ["a"]}, batch_size=[1]) for n in ([1], [0.5])],
    "key order": [
        TensorDict(x=[1], y=[2], batch_size=[1]),
        TensorDict(y=[3], x=[4], batch_size=[1]),
    ],
}


def types(td):
    columns = {key: td.column(key) for key in td.keys(True, True)}
    return [(key, c.dtype, c.is_ragged, c.follows_rows, c.spec) for key, c in columns.items()]


def opened(parts, tmp_path):
    return open_dataset(save_all(parts, tmp_path))


def written(parts, tmp_path):
    return write_dataset(parts, tmp_path, shard_bytes=1, progress=False)


def appended(parts, tmp_path):
    for part in parts:
        write_dataset(part, tmp_path, mode="append", progress=False)
    return open_dataset(tmp_path)


@pytest.mark.parametrize("make", [opened, written, appended])
@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("case", UNITED)
def test_types_are_united_as_cat_unites_them(case, step, make, tmp_path):
    parts = UNITED[case][::step]
    data, whole = make(parts, tmp_path), cat(parts, uneven="ragged")
    assert types(data.schema) == types(whole)
    for index in [
        *([row] for row in range(len(whole))),
        slice(None),
        list(range(len(whole)))[::-1],
    ]:
        assert data[index].decode() == whole[index].decode()
        assert types(data[index]) == types(whole)


REFUSED = {
    "huge ids": [one([1, 2**60, 2**53 + 1]), one([0.5])],
    "text": [one([1]), one(["a"])],
    "order": [pets([0], "a", "b", ordered=True), pets([0], "b", "a", ordered=True)],
    "units": [one([1.0], spec=Spec(attrs={"units": units})) for units in ("m", "ft")],
    "far times": [times([0, 10**11], "s"), times([1], "ns")],
    "keys": [one([1]), one([1]).set("y", [2])],
    "unbatched": [one([1]).set("u", UnbatchedTensor(torch.tensor([n]))) for n in (1, 2)],
    "batch dims": [one(torch.ones(2, 2)), TensorDict(x=torch.ones(2, 2), batch_size=[2, 2])],
}


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("case", REFUSED)
def test_types_that_cannot_be_united_are_refused(case, step, tmp_path):
    first, second = REFUSED[case][::step]
    with pytest.raises(RuntimeError, match=r"[01]\.safetensors"):
        opened([first, second], tmp_path / "loose")[:]
    appended([first], tmp_path / "set")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(RuntimeError):
        appended([second], tmp_path / "set")
    assert sorted(tmp_path.rglob("*")) == before
    assert open_dataset(tmp_path / "set")[:].decode() == first.decode()


def test_like_gives_the_codes_of_another_data_set(tmp_path):
    schema = pets([0], "fox", "dog", "cat")[:0]
    folder = save_all([pets([0, 1], "cat", "dog"), one(["fox"]), one(["owl"])], tmp_path)
    data = open_dataset(folder, like=schema)
    assert (data[:3]["x"].tolist(), data.schema.spec("x")) == ([2, 1, 0], schema.spec("x"))
    with pytest.raises(RuntimeError, match=r"owl.*2\.safetensors"):
        data[3]
    with pytest.raises(KeyError, match="'y'"):
        open_dataset(folder, like=one([1]).set("y", [1]))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("start", [None, "fork", "spawn"])
def test_a_stock_dataloader_gives_batches(data, start):
    if start == "fork" and sys.platform != "linux":
        pytest.skip("fork is safe only on Linux")
    data[[0, 22]]  # Workers start from a process that has shards open.
    order = torch.randperm(23, generator=torch.Generator().manual_seed(0))
    how = {"num_workers": 1, "multiprocessing_context": start} if start else {}
    batches = list(DataLoader(Subset(data, order.tolist()), 10, **how))
    for batch, ids in zip(batches, order.split(10), strict=True):
        rows.check(batch, ids, KINDS)


def test_a_pickle_has_paths_and_no_rows(tmp_path):
    data = write_dataset(one(torch.rand(100, 1000)), tmp_path, shard_bytes=10**5, progress=False)
    wanted = data[:]["x"]
    assert len(pickle.dumps(data)) < 5000
    assert torch.equal(pickle.loads(pickle.dumps(data))[:]["x"], wanted)


def test_threads_read_at_once_while_shards_are_closed(folder, monkeypatch):
    monkeypatch.setattr("tdinterop.data._shards._MAPPINGS", 2)
    data = open_dataset(folder)

    def read(seed):
        ids = torch.randperm(23, generator=torch.Generator().manual_seed(seed))
        view = data._read(6, 16)
        rows.check(data[ids], ids, KINDS)
        data._release()
        rows.check(view, IDS[6:16], KINDS)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(read, range(12)))


def test_a_file_that_changes_or_goes_is_named(tmp_path):
    data = opened([one([1, 2]), one([3, 4]), one([5, 6])], tmp_path)
    one([7, 8]).save(tmp_path / "1.safetensors")
    os.utime(tmp_path / "1.safetensors", (1, 1))
    (tmp_path / "2.safetensors").unlink()
    with pytest.raises(ValueError, match=r"1\.safetensors has changed"):
        data[2]
    with pytest.raises(FileNotFoundError, match=r"2\.safetensors"):
        data[4]


def copy_over(path):
    one(torch.arange(4000) + 9000).save(other := path.with_suffix(".new"))
    shutil.copy(other, path)


@pytest.mark.skipif(sys.platform == "win32", reason="a mapped file cannot be changed there")
@pytest.mark.parametrize("change", [copy_over, lambda path: os.truncate(path, 5000)])
def test_a_shard_that_changes_in_place_after_a_read_is_named(tmp_path, change):
    one(torch.arange(4000)).save(path := tmp_path / "u.safetensors")
    os.utime(path, (1, 1))
    data = open_dataset(path)
    batches = iter(Loader(open_dataset(path), 100, buffer_bytes=8000))
    join = Files(data).fetch(np.arange(3000, 4000))
    data._release()  # As the window before it does.
    assert data[0]["x"] == next(batches)["x"][0] == 0
    change(path)
    seen = []
    for read in (lambda: data[:], lambda: data[[-1]], join, data._release):
        with pytest.raises(ValueError, match=r"u\.safetensors has changed"):
            read()
    with pytest.raises(ValueError, match=r"u\.safetensors has changed"):
        seen.extend(row for batch in batches for row in batch["x"].tolist())
    assert seen == list(range(100, 100 + len(seen)))


@pytest.mark.skipif(sys.platform == "win32", reason="a mapped file cannot be changed there")
def test_an_open_shard_outlives_its_name(tmp_path):
    data = opened([one([1, 2]), one([3, 4])], tmp_path)
    data[:]
    one([7, 8, 9]).save(tmp_path / "0.safetensors")
    (tmp_path / "1.safetensors").unlink()
    assert data[:]["x"].tolist() == [1, 2, 3, 4]
    data._release()


@pytest.mark.parametrize(("place", "value"), [(0, 3), (0, -1), (0, 2**62), (1, 1), (2, 2**40)])
def test_a_damaged_ragged_row_is_an_error_when_it_is_read(tmp_path, place, value):
    path = tmp_path / "0.safetensors"
    one([torch.ones(n) for n in (1, 1, 2, 3)]).save(path)
    sound = np.array([2, 0, 2])
    damaged = np.where(np.arange(3) == place, value, sound)
    path.write_bytes(path.read_bytes().replace(sound.tobytes(), damaged.tobytes()))
    data = open_dataset(path)
    assert data[0]["x"].tolist() == [1]
    for read in (lambda: data[2], lambda: data[[2, 0]], data.verify, lambda: data._lengths("x")):
        with pytest.raises(ValueError, match=r"0\.safetensors is damaged"):
            read()


def test_what_the_loader_reads_by(data, tmp_path):
    assert data._bounds.tolist() == data._shard_bounds.tolist() == [0, 5, 6, 16, 23]
    assert data._splittable
    assert data._lengths("ragged").tolist() == (IDS % 3 + 1).tolist()
    assert data._lengths(("nested", "x")).tolist() == [3] * 23
    assert data._read(7, 9).is_memmap()
    with pytest.raises(IndexError, match="one unit"):
        data._read(4, 6)
    with pytest.raises(TypeError, match="ragged"):
        data._lengths("ids")
    blank = one(torch.zeros(1, 4), valid=[False])
    uneven = opened([*UNITED["ragged"], blank], tmp_path)
    assert uneven._lengths("x").tolist() == uneven[:]["x"].lengths.tolist() == [2, 2, 1, 3, 0]


def test_shards_with_the_first_labels_are_not_converted(tmp_path):
    data = opened([pets([0], "cat"), pets([1], "cat", "dog"), pets([0], "dog")], tmp_path)
    reads = [data._read(row, row + 1) for row in range(3)]
    assert [read.is_memmap() for read in reads] == [True, True, False]
    assert reads[0].spec("x") is reads[1].spec("x") is reads[2].spec("x")


@pytest.mark.parametrize("make", [opened, appended])
def test_the_fingerprint_is_the_datas(make, tmp_path):
    cases = [[[1], [2]], [[1], [2]], [[2], [1]], [[1], [3]], [[1], [2], [2]]]
    sets = [make(list(map(one, each)), tmp_path / str(at)) for at, each in enumerate(cases)]
    first, *others = (data._fingerprint for data in sets)
    assert first == others[0]
    assert len(set(others)) == 4
    assert all(0 <= number < 2**63 for number in others)


def resident_bytes(folder):
    total, is_ours = 0, False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        is_ours = is_ours if line.split()[0].endswith(":") else str(folder) in line
        total += int(line.split()[1]) * 1024 if is_ours and line.startswith("Rss:") else 0
    return total


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_only_the_rows_asked_for_are_touched_and_their_pages_are_let_go(tmp_path):
    count = 200_000
    tokens = RaggedTensor.from_values(torch.arange(count), torch.ones(count, dtype=torch.int64))
    write_dataset(one(tokens), tmp_path, progress=False)
    for path in tmp_path.glob("shard-*"):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    data = open_dataset(tmp_path)
    assert data[[5, 100_000]]["x"].values().tolist() == [5, 100_000]
    assert 0 < resident_bytes(tmp_path) < 500_000
    assert int(data._read(0, count)["x"].values().sum()) == count * (count - 1) // 2
    assert resident_bytes(tmp_path) > 6_000_000
    data._release()
    assert resident_bytes(tmp_path) == 0


def test_a_class_comes_back_as_it_does_from_load(tmp_path):
    plain = Plain(rows.make(IDS, ["column"]))
    write_dataset(plain, tmp_path / "set", shard_bytes=200, progress=False)
    for source in (tmp_path / "set", save_all(plain.split(SIZES), tmp_path / "files")):
        data, loaded = open_dataset(source), load(next(source.glob("*.safetensors")))
        assert isinstance(loaded, Plain)
        assert type(data[0]) is type(loaded[0])  # Each number of batch dims has its subclass.
        for batch in (data.schema, data[:], data[[22, 0]], next(iter(Loader(data, 2)))):
            assert type(batch) is type(loaded)


def test_other_formats_are_told_the_way_in(tmp_path):
    (tmp_path / "x.csv").write_text("a,b\n1,2\n3,4\n")
    with pytest.raises(ValueError, match=r"x\.csv is neither.*from_pandas.*chunksize"):
        open_dataset(tmp_path / "x.csv")
    with pytest.raises(FileNotFoundError, match="from_pandas"):
        open_dataset(tmp_path)
    (tmp_path / "state.json").write_text("{}")
    with pytest.raises(FileNotFoundError, match="wrap_dataset"):
        open_dataset(tmp_path)


def test_a_file_in_two_entries_is_refused_unless_they_are_the_same(folder):
    for other in (folder / "0.safetensors", f"{folder}/*.safetensors"):
        with pytest.raises(ValueError, match=r"0\.safetensors is in both"):
            open_dataset([folder, other])
    assert open_dataset([folder, f"{folder}/"])[:]["ids"].tolist() == IDS.tolist() * 2
