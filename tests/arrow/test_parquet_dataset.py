"""A data set of Parquet files has the rows and the types that `from_arrow` gives."""

import datetime as dt
import pickle
import sys

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader

from tdinterop import TensorDict
from tdinterop.adapters.arrow import from_arrow
from tdinterop.data import open_dataset

TABLES = {
    "year=2023/kind=a%20b": {
        "id": [1, 20_000_001, 3],
        "pet": pa.array(["cat", "dog", None]).dictionary_encode(),
        "tokens": [[1], [], [2, 3]],
        "point": [{"x": 1}, None, {"x": 3}],
        "when": pa.array([dt.datetime(2020, 1, 1)] * 3, pa.timestamp("ms")),
        "text": [None] * 3,
    },
    "year=2024/kind=__HIVE_DEFAULT_PARTITION__": {
        "pet": pa.array(["fox", "cat", "fox", "owl", "dog"]).dictionary_encode(),
        "id": pa.array([0.5, 1, 2, 3, 4], pa.float32()),
        "tokens": [[4], None, [5, None], [6], [7, 8, 9]],
        "point": [{"x": n, "tag": label} for n, label in enumerate(["a", "b", "a", None, "c"])],
        "when": pa.array([dt.datetime(2021, 1, 1)] * 5, pa.timestamp("us")),
        "text": list("abcde"),
        "late": [True] * 5,
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("parquet")
    for name, columns in TABLES.items():
        (root / name).mkdir(parents=True)
        pq.write_table(pa.table(columns), root / name / "0.parquet", row_group_size=2)
    pq.write_table(pa.table(columns).slice(0, 0), root / name / "1.parquet")
    (root / "_SUCCESS").touch()
    return root


def types(td):
    columns = {key: td.column(key) for key in td.keys(True, True)}
    return [(key, c.dtype, c.is_ragged, c.spec) for key, c in columns.items()]


def check(data, whole):
    assert len(data) == len(whole)
    assert types(data.schema) == types(whole)
    for index in ([-1, 0, 2, 1], slice(1, None), *([row] for row in range(len(whole)))):
        assert data[index].decode() == whole[index].decode()
        assert types(data[index]) == types(whole)


@pytest.mark.parametrize("columns", [None, ["year", "tokens", "pet"], ["late"]])
def test_rows_and_types_are_those_of_from_arrow(folder, columns):
    whole = from_arrow(folder, columns=columns)
    for source in (folder, f"{folder}/**/*.parquet"):
        check(pickle.loads(pickle.dumps(open_dataset(source, columns=columns))), whole)


def test_a_field_of_a_struct_can_be_chosen(folder):
    data = open_dataset(folder, columns=[("point", "tag")])
    assert data[[7, 0]].decode() == [{"point": {"tag": "c"}}, {"point": {"tag": None}}]
    with pytest.raises(KeyError, match="absent"):
        open_dataset(folder, columns=["absent"])


def test_row_groups_are_the_units(folder):
    data = open_dataset(folder)
    assert (data._bounds.tolist(), data._shard_bounds.tolist()) == ([0, 2, 3, 5, 7, 8], [0, 3, 8])
    assert not data._splittable
    assert data._lengths("tokens").tolist() == [1, 0, 2, 1, 0, 2, 1, 3]
    assert data._read(3, 5).decode("pet") == ["fox", "cat"]
    assert 0 < open_dataset(folder, columns=["id"])._nbytes < data._nbytes


def test_results_are_copies(folder):
    data = open_dataset(folder)
    for index in (slice(0, 2), [0, 1], 0):
        data[index]["id"].zero_()
        assert data[index]["id"].all()


def test_like_gives_the_codes_of_another_data_set(folder, tmp_path):
    schema = open_dataset(folder, columns=["pet"]).schema
    pq.write_table(pa.table({"pet": ["owl", "cat"], "more": [1, 2]}), tmp_path / "new.parquet")
    data = open_dataset(tmp_path, columns=["pet"], like=schema)
    assert data[:]["pet"].tolist() == [3, 0]


def test_ordered_labels_and_labels_in_lists_keep_one_code(tmp_path):
    sizes = pa.DictionaryArray.from_arrays([2, 0, 1, 1], ["S", "M", "L"], ordered=True)
    tags = pa.ListArray.from_arrays([0, 1, 1, 3, 4], pa.array(list("abca")).dictionary_encode())
    path = tmp_path / "no extension"
    pq.write_table(pa.table({"size": sizes, "tags": tags}), path, row_group_size=1)
    check(open_dataset(path), from_arrow(path))


@pytest.mark.parametrize("is_cached", [False, True])
def test_remote_files_read_the_same(folder, tmp_path, is_cached):
    store = fsspec.filesystem("memory")
    store.put(f"{folder}/", f"/{tmp_path.name}", recursive=True)
    data = open_dataset(f"memory://{tmp_path.name}", cache=tmp_path if is_cached else None)
    check(data, from_arrow(folder))
    data.verify()
    assert data._fingerprint == open_dataset(folder)._fingerprint
    assert len(list(tmp_path.iterdir())) == 2 * is_cached
    store.rm(f"/{tmp_path.name}", recursive=True)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(sys.platform != "linux", reason="fork is safe only on Linux")
def test_forked_workers_read_it(folder):
    data = open_dataset(folder)
    loader = DataLoader(data, 3, num_workers=2, multiprocessing_context="fork", timeout=120)
    assert [row for batch in loader for row in batch.decode()] == data[:].decode()


def test_damage_is_named(tmp_path):
    path, numbers = tmp_path / "a.parquet", pa.table({"n": torch.arange(1000).numpy()})
    pq.write_table(numbers, path, compression=None, use_dictionary=False, write_page_checksum=True)
    sound = path.read_bytes()
    path.write_bytes(sound[:4000] + b"?" + sound[4001:])
    data = open_dataset(path)
    for read in (data.verify, lambda: data[0]):
        with pytest.raises(ValueError, match=r"a\.parquet is damaged"):
            read()
    path.write_bytes(sound[:-10])
    with pytest.raises(ValueError, match=r"a\.parquet is damaged"):
        open_dataset(path)


def test_files_that_do_not_go_together_are_refused(tmp_path):
    pq.write_table(pa.table({"n": [1]}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"n": ["one"]}), tmp_path / "b.parquet")
    with pytest.raises(ValueError, match=r"a\.parquet and .*b\.parquet"):
        open_dataset(tmp_path)
    TensorDict(n=[1], batch_size=[1]).save(tmp_path / "c.safetensors")
    with pytest.raises(ValueError, match="one format"):
        open_dataset(tmp_path)
