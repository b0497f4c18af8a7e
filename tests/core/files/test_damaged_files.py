"""A damaged file gives an error that names it, or valid data.

Set TDINTEROP_DAMAGED_FILES for a longer run.
"""

import json
import os
import subprocess
import sys
import tracemalloc

import described
import pytest
import torch
from rows import ids_of, make

from tdinterop import NonTensorData, Spec, TensorDict, load

damage = pytest.importorskip("damage", reason="needs the resource module")
COUNT = int(os.environ.get("TDINTEROP_DAMAGED_FILES", "1500"))
LONG = {"range": [0, 10**6, 1]}


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_random_damage_never_crashes_hangs_imports_or_allocates(tmp_path):
    command = [sys.executable, damage.__file__, tmp_path, "0", str(COUNT)]
    done = subprocess.run(command, stdout=subprocess.PIPE, timeout=120 + COUNT)
    assert done.returncode == 0, f"died at seed {(tmp_path / 'seed').read_text()}"
    report = json.loads(done.stdout)
    assert report["faults"] == {}
    assert report["counts"]["valid"] > COUNT / 10
    assert report["counts"]["refused"] > COUNT / 2


@pytest.fixture
def path(tmp_path):
    td = described.make(ids_of(4)).update(make(ids_of(4), ["ragged", "column", "whole"]))
    td.set("empty", torch.ones(4, 0)).save(tmp_path / "file")
    return tmp_path / "file"


def edit(path, code):
    header, ours, body = damage.split(path.read_bytes())

    def table(name):
        start, stop = header[name]["data_offsets"]
        return memoryview(body)[start:stop].cast("q")

    def spec(**fields):
        return {"dict": [list(pair) for pair in fields.items()]}

    top = ours["container"]
    exec(code, locals() | {"e": top["entries"], "LONG": LONG})
    path.write_bytes(damage.join(header, ours, body))


@pytest.mark.parametrize(
    "code",
    [
        # A few bytes that stand for very many things.
        "e['whole']['data'] = {'tuple': LONG}",
        "e['colour']['spec'] = spec(logical='categorical', labels=LONG)",
        "e['point']['spec'] = spec(dims={'array': ['<f8', [10**6, 0], {'bytes': ['']}]})",
        "top.update(batch_size=[1] * 1000, entries={})",
        "top.update(batch_size=[2**62, 2**62], entries={})",
        "header['empty']['shape'] = [4, 0, 2**62]",
        "e['again'] = e['ragged']",
        # Parts that are sound, but don't go together.
        "e['ragged']['data']['types'] = [{'class': {'class': ['int']}, 'attributes': spec()}]",
        "e['count']['rows']['kind'] = 'unbatched'",
        "e['count']['rows'] = e['point'].pop('items')",
        "e['count']['rows'] = e['tokens'].pop('items')",
        "e['latitude']['items'] = e['point'].pop('items') | {'kind': 'unbatched'}",
        "e['latitude']['rows'] = e['count'].pop('rows')",
        "top['notes']['data'] = e.pop('column')",
        "e['time']['spec'] = spec(logical='decimal', scale='two')",
        "e['time']['spec'] = spec(logical='datetime', unit='s', zone=1)",
        # Values that no save writes.
        "e['whole']['data'] = {'zone': ['x' * 300]}",
        "e['whole']['data'] = {'numpy_dtype': ['(1000,)f8', spec()]}",
        "e['whole']['data'] = {'pickle': ['gAVOLg==']}",
        "ours['version'] = True",
    ],
)
def test_what_save_never_writes_is_refused_by_name(path, code):
    edit(path, code)
    with pytest.raises(ValueError, match=str(path)):
        load(path)


def test_an_empty_ragged_row_cannot_have_sizes_that_overflow(path):
    TensorDict(r=[torch.ones(0, 2, 2)], batch_size=[1]).save(path)
    edit(path, "table('r:layout')[3] = table('r:layout')[4] = 2**62")
    with pytest.raises(ValueError, match=f"{path}.*overflow"):
        load(path)


def test_a_ragged_entry_with_no_rows_cannot_have_endless_dims(path):
    make(ids_of(0), ["ragged"]).save(path)
    edit(path, "header['ragged:layout']['shape'] = [0, 10**12]")
    with pytest.raises(ValueError, match=str(path)):
        load(path)


def test_with_no_rows_a_mask_may_have_other_dims_than_its_data(path):
    described.make(ids_of(0)).save(path)
    edit(path, "header['tokens:layout']['shape'] = [0, 4]")
    assert load(path).clone()["tokens"].dtype == torch.int64


def test_a_whole_batch_none_may_have_a_mask(path):
    TensorDict(batch_size=[2]).set("a", NonTensorData(None), valid=[True, False]).save(path)
    assert load(path).decode() == [{"a": None}, {"a": None}]


def test_a_long_batch_with_no_rows_costs_no_memory(path):
    described.make(ids_of(0)).select("tokens", "text").reshape(10**6, 0).save(path)
    tracemalloc.start()
    try:
        assert load(path).batch_size == (10**6, 0)
        edit(path, "top['batch_size'].append(1); del e['tokens']")
        with pytest.raises(ValueError, match=str(path)):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


def test_an_item_is_never_read_as_utf_16(path):
    TensorDict(a=[(1, 2)], batch_size=[1]).save(path)
    item = b'\xfe{"tuple":[1,2]}'
    path.write_bytes(path.read_bytes().replace(item, b"\xfe" + b"1\0" * 7 + b"\xff"))
    with pytest.raises(ValueError, match=f"{path} has a column"):
        load(path)["a"]


def test_an_item_that_starts_inside_another_is_not_cut_short(path):
    edit(path, "table('column:starts')[1] += 1")
    assert load(path)[0]["column"] == "row 0"
    with pytest.raises(ValueError, match=f"{path} has a column"):
        load(path)["column"]


def test_rows_that_name_one_item_do_not_multiply_it(path):
    edit(path, "table('column:starts')[1] = 0")
    first, second = load(path)["column"][:2]
    assert first == "row 0"
    assert first is second


def test_a_pickle_in_a_column_is_refused_by_name(tmp_path):
    td = TensorDict(a=[slice(1)], batch_size=[1])
    td.save(path := tmp_path / "file", allow_pickle=True)
    edit(path, "e['a']['data']['pickled'] = False")
    with pytest.raises(ValueError, match=f"{path}.*allow_pickle"):
        load(path)["a"]


def test_a_time_zone_that_does_not_exist_is_named(path):
    edit(path, "e['time']['spec'] = spec(logical='datetime', unit='s', zone='Nowhere')")
    with pytest.raises(ValueError, match=r"'time'.*zone.*'Nowhere'"):
        load(path).decode("time")


@pytest.mark.parametrize("fields", [{"zone": 1}, {"scale": "two"}, {"scale": 1.5}])
def test_a_spec_that_could_not_be_loaded_cannot_be_made(fields):
    with pytest.raises(TypeError, match=next(iter(fields))):
        Spec(**fields)


def test_a_size_that_could_not_be_loaded_is_not_saved(path):
    with pytest.raises(ValueError, match="64 dims"):
        TensorDict(a=NonTensorData(1), batch_size=[1] * 65).save(path)


def test_an_empty_tensor_needs_no_alignment(tmp_path):
    td = TensorDict(a=torch.ones(3, dtype=torch.bool), b=torch.ones(3, 0), batch_size=[3])
    assert td.memmap(tmp_path / "file")["b"].shape == (3, 0)
