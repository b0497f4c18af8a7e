"""A data set of Parquet files has the rows and the types that `from_arrow` gives."""

import datetime as dt
import json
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
from tdinterop.data import open_dataset, write_dataset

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


def put(path, metadata=None, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns, metadata=metadata), path, row_group_size=2)


def test_a_partition_keeps_its_leading_zeros(tmp_path):
    for n, name in enumerate(["z=01/shop=7", "z=1/shop=8", "z=2/shop=8"]):
        put(tmp_path / name / "0.parquet", n=[n])
    check(data := open_dataset(tmp_path), from_arrow(tmp_path))
    assert (data[:].decode("z"), data[:].decode("shop")) == (["01", "1", "2"], [7, 8, 8])
    like = from_arrow(pa.table({"n": [0], "z": ["a"], "shop": ["b"]}))
    assert open_dataset(tmp_path, like=like)[:].decode("shop") == ["7", "8", "8"]


def class_labels(*names):
    label = {"names": names, "_type": "ClassLabel"}
    features = {"label": label, "tags": {"feature": label, "_type": "List"}, "box": {"of": label}}
    return {"huggingface": json.dumps({"info": {"features": features}})}


@pytest.mark.parametrize("columns", [None, ["label"]])
def test_class_labels_are_united_by_their_names(tmp_path, columns):
    codes = {"label": [0, -1, 1], "tags": [[1, 0], None, []], "box": [{"of": 1}] * 3}
    put(tmp_path / "a.parquet", class_labels("neg", "pos"), **codes)
    put(tmp_path / "b.parquet", class_labels("pos", "neg", "unused"), **codes)
    data = pickle.loads(pickle.dumps(open_dataset(tmp_path, columns=columns)))
    assert data.schema.spec("label").labels == ("neg", "pos", "unused")
    assert data[:].decode("label") == ["neg", None, "pos", "pos", None, "neg"]
    if columns is None:
        assert data[:].decode("tags") == [["pos", "neg"], None, [], ["neg", "pos"], None, []]
        assert data[[0, 5]].decode(("box", "of")) == ["pos", "neg"]
    other = open_dataset(tmp_path / "b.parquet", columns=columns, like=data.schema)
    assert other[:]["label"].tolist() == [1, -1, 0]
    assert from_arrow([tmp_path / "b.parquet"] * 2)["label"].tolist() == [0, -1, 1] * 2
    with pytest.raises(ValueError, match=r"ClassLabel names of 'label'.*a\.parquet.*b\.parquet"):
        from_arrow(tmp_path, columns=columns)


def test_a_code_that_has_no_name_is_refused(tmp_path):
    put(tmp_path / "a.parquet", class_labels("neg", "pos"), label=[0, 2])
    with pytest.raises(ValueError, match=r"none for 2.*a\.parquet"):
        open_dataset(tmp_path)[:]
    put(tmp_path / "a.parquet", class_labels("neg", "pos"), label=[0, 1])
    put(tmp_path / "b.parquet", label=[0, 1])
    with pytest.raises(ValueError, match=r"a\.parquet and .*b\.parquet"):
        open_dataset(tmp_path)[:]


def test_parquet_is_found_under_any_name_but_not_in_hidden_folders(tmp_path):
    root = tmp_path / "_root"
    names = ["000000_0", "a.parq", "b.pq", "c.parquet", "x.PARQUET", "z.parquet.gzip"]
    for n, name in enumerate([*names, "c.parquet.bak", "_temporary/0/d.parquet"]):
        put(root / name, n=[n])
    for name in ("README", "README.md", "_SUCCESS"):
        (root / name).write_text("These are no data.")
    store, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/_root"
    store.put(f"{root}/", url, recursive=True)
    for top in (root, url):
        for source in (top, f"{top}/*", f"{top}/**"):
            assert open_dataset(source)[:]["n"].tolist() == [0, 1, 2, 3, 4, 5]
        for pattern, n in [("**/*.parquet", 3), ("*.bak", 6), ("_temp*/*/*", 7)]:
            assert open_dataset(f"{top}/{pattern}")[:]["n"].tolist() == [n]
    store.rm(f"/{tmp_path.name}", recursive=True)


def test_a_delta_table_is_refused(tmp_path):
    put(path := tmp_path / "table/day=1/a.parquet", n=[1])
    put(tmp_path / "table/_delta_log/0.checkpoint.parquet", add=[1])
    for source in (tmp_path, tmp_path / "table", path.parent, f"{tmp_path}/**/*.parquet"):
        with pytest.raises(ValueError, match="table has a _delta_log"):
            open_dataset(source)
    assert len(open_dataset([path])) == 1


@pytest.mark.parametrize("read", [open_dataset, from_arrow])
def test_names_that_differ_only_by_case_or_spaces_warn(tmp_path, read):
    put(tmp_path / "a.parquet", label=[1], x=[1], X=[2])
    put(tmp_path / "b.parquet", **{"Label ": [2]}, x=[1], X=[2])
    for columns in (None, ["label"]):
        with pytest.warns(UserWarning, match=r"'label' in .*a\.parquet and 'Label ' in") as seen:
            assert read(tmp_path, columns=columns)[:].decode("label") == [1, None]
        assert [each.filename for each in seen] == [__file__]


def test_a_pandas_index_is_read_as_by_from_arrow(tmp_path):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"n": range(5)})
    for name, index in [("a", pd.RangeIndex(10, 20, 2)), ("b", pd.Index([7, 1, 3, 2, 9]))]:
        frame.set_axis(index).to_parquet(tmp_path / f"plain-{name}.parquet")
        named = frame.set_axis(index.rename("id"))
        named.to_parquet(tmp_path / f"named-{name}.parquet", row_group_size=2)
    for pattern in ("plain-*", "named-a*", "named-*"):
        check(data := open_dataset(f"{tmp_path}/{pattern}"), from_arrow(f"{tmp_path}/{pattern}"))
    assert data[:].decode("id") == [10, 12, 14, 16, 18, 7, 1, 3, 2, 9]
    for given in (frame, [frame]):
        with pytest.raises(TypeError, match=r"got DataFrame.*from_pandas"):
            write_dataset(given, tmp_path / "out")


def test_a_table_is_told_its_way_into_write_dataset(tmp_path):
    table = pa.table({"n": [1]})
    for given in (table, table.to_reader(), table.to_batches()):
        with pytest.raises(TypeError, match="from_arrow"):
            write_dataset(given, tmp_path)


def test_from_arrow_passes_over_unfinished_files_and_warns_of_a_delta_table(tmp_path):
    put(tmp_path / "day=1" / "0.parquet", n=[1])
    put(tmp_path / "_temporary" / "0.parquet", n=[2])
    assert from_arrow(f"{tmp_path}/**/*.parquet").decode("n") == [1]
    assert from_arrow(f"{tmp_path}/_temp*/*.parquet").decode("n") == [2]
    (tmp_path / "_delta_log").mkdir()
    with pytest.warns(UserWarning, match="Delta table"):
        from_arrow(tmp_path)
