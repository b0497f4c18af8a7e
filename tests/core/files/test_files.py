"""Saving and loading."""

import datetime as dt
import decimal
import fractions
import json
import os
import pathlib
import re
import subprocess
import sys
import uuid

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from rows import FORMS, KINDS, Everything, check, ids_of, make
from systems import needs_posix, replaces_mapped_file

from tdinterop import NonTensorData, NonTensorStack, TensorDict, collate, load, save_batches
from tdinterop.testing import assert_close

T, IDS = torch.tensor, ids_of(4)
STORED = [kind for kind in KINDS if kind != "subclass"]
DATA = pathlib.Path(__file__).parent / "data"


@pytest.fixture
def path(tmp_path):
    make(IDS, STORED).save(tmp_path / "file")
    return tmp_path / "file"


def round_trip(td, path, **options):
    td.save(path, **options)
    back = load(path, **options)
    assert list(back.keys(True)) == list(td.keys(True))
    return back


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [(), (0,), (1,), (2, 3)])
def test_everything_comes_back(form, shape, path):
    td = make(ids_of(*shape), KINDS[::-1], form, names=["a", None][: len(shape)])
    assert_close(round_trip(td, path, allow_pickle=True), td)


def test_a_version_1_file_opens_for_good():
    td = load(DATA / "version1.safetensors")
    check(td["rows"], ids_of(2, 3), STORED)
    assert td["rows"].names == ["env", "time"]
    assert td["objects"] == [(1, b"\xff", {2: None}), dt.date(2020, 2, 29)]
    assert td["complex"].tolist() == [1j, 2]


def test_a_version_1_pickle_opens_for_good():
    check(torch.load(DATA / "version1.pt", weights_only=True), ids_of(2, 3), STORED)


def test_the_library_opens_our_files_and_we_open_its(path):
    with safetensors.safe_open(path, "pt") as file:
        assert torch.equal(file.get_tensor("nested.x"), make(IDS)["nested", "x"])
        assert json.loads(file.metadata()["tdinterop"])["version"] == 1
        assert bytes(file.get_tensor("column:text").tolist()).startswith(b"row 0\xffrow 1")
    plain = {"a.b": torch.ones(3).half(), "c": T(2), "d": T([True])}
    safetensors.torch.save_file(plain, path)
    assert_close(load(path), TensorDict(plain))


def test_awkward_keys(path):
    keys = ["shape", "_type", "__metadata__", "a/b", "..", "", "A", "a", "k" * 300, "\ud800", "\0"]
    td = TensorDict({key: i for i, key in enumerate([*keys, "n.x", ("n", "x"), "s:text"])}, s="v")
    assert_close(round_trip(td, path), td)


@replaces_mapped_file
def test_awkward_tensors(path):
    dtypes = [torch.bool, torch.complex128, torch.uint16, torch.float8_e5m2fnuz, torch.bfloat16]
    td = TensorDict({str(dtype): torch.ones(3).to(dtype) for dtype in dtypes})
    td.update(empty=torch.ones(2, 0), scalar=1.5, strided=ids_of(3, 3).T, conjugate=T([1j]).conj())
    td["gradient"] = torch.ones(2, requires_grad=True) * 2
    back = round_trip(td, path)
    for key, value in td.items():
        assert (back[key].dtype, back[key].tolist()) == (value.dtype, value.tolist())
    assert len(safetensors.torch.load_file(path)) == len(td.keys())
    assert round_trip(TensorDict({"n": {}}, [5]), path)["n"].batch_size == (5,)


OBJECTS = [
    *[None, True, 1, -(10**5000), 0.1, float("nan"), float("-inf"), 1j, "", "é\0\ud800"],
    *[b"\xff", bytearray(b"a"), (1, (2,)), [1, [None]], {1: "a", (2, 3): {"tuple": [1]}}, {1}],
    *[frozenset("a"), range(1, 9, 2), dt.date(2020, 2, 29), dt.time(1, 2), dt.timedelta(-1, 2, 3)],
    dt.datetime(1500, 1, 1, 2, 3, 4, 5, dt.timezone(dt.timedelta(hours=2), "Z"), fold=1),
    *[
        pathlib.Path("a/b"),
        pathlib.PureWindowsPath("c:/a"),
        decimal.Decimal("1.10"),
        uuid.UUID(int=7),
    ],
    *[np.float32(0.1), np.arange(2), np.datetime64("2020"), torch.Size([1]), torch.float16],
    np.array([[{"text": np.array(["a", None], object)}, 1]], object),
]


def test_common_objects_need_no_pickle(path):
    td = TensorDict(column=NonTensorStack(*OBJECTS), whole=NonTensorData(OBJECTS))
    back = round_trip(td, path)
    assert_close(back, td)
    assert list(map(repr, back["column"][4:])) == list(map(repr, OBJECTS[4:]))


@pytest.mark.parametrize("kind", ["column", "whole", "subclass"])
def test_anything_else_needs_pickle_on_both_sides(kind, path):
    half = fractions.Fraction(1, 2)
    values = {"column": [None] * 3 + [half], "whole": half, "subclass": make(IDS)["subclass"]}
    td = TensorDict({"ids": IDS, "n": {"odd": values[kind]}}, [4])
    with pytest.raises(TypeError, match=r"save: entry \('n', 'odd'\).*allow_pickle"):
        td.save(path)
    check(load(path), IDS, STORED)
    assert os.listdir(path.parent) == ["file"]
    assert_close(round_trip(td, path, allow_pickle=True), td)
    with pytest.raises(ValueError, match=r"load: entry \('n', 'odd'\).*allow_pickle"):
        load(path)
    assert torch.equal(load(path, keys=["ids"])["ids"], IDS)


def test_keys_and_device(path):
    td = load(path, keys=[("nested", "x"), "ids"], device="meta", into=Everything)
    assert list(td.keys(True, True)) == ["ids", ("nested", "x")]
    assert (type(td).__name__, td.ids.is_meta) == ("Everything", True)
    with pytest.raises(KeyError, match=r"\('nested', 'y'\).*\['x', 'tag'\]"):
        load(path, keys=[("nested", "y")])


def test_by_default_writes_stay_in_the_process(path):
    td = load(path)
    td["tensor"].mul_(5)
    td[:] = make(IDS + 1, STORED)
    check(td, IDS + 1, STORED)
    check(load(path), IDS, STORED)


def test_writes_reach_a_file_that_is_open_for_them_or_are_refused(path):
    td = load(path, mode="r+")
    for value in ({"column": "else"}, {"ragged": torch.ones(9, 2)}, {"other": 1}):
        with pytest.raises(RuntimeError, match="file"):
            td[0] = {"ids": 9, **value}
    with pytest.raises(RuntimeError, match="file"):
        td.set_("whole", "else")
    td.mul_(2)
    assert_close(load(path), make(IDS, STORED) * 2)


def test_a_read_only_container_refuses_writes(path):
    td = load(path, mode="r")
    assert td.is_locked
    for write in (td.zero_, td[1:].zero_):
        with pytest.raises(RuntimeError, match="read-only"):
            write()
    td["ids"].zero_()  # torch cannot refuse this, but it neither crashes nor reaches the file.
    check(load(path), IDS, STORED)


@replaces_mapped_file
def test_a_reader_keeps_its_data_and_may_overwrite_its_own_file(path):
    td = load(path)
    td[2:].save(path)
    check(td, IDS, STORED)
    check(load(path), IDS[2:], STORED)


def test_preallocating_over_an_old_file_gives_zeros(path):
    assert not make(IDS, ["tensor", "ragged"]).memmap_like(path).any()
    assert load(path)["ragged"].lengths.tolist() == [1, 2, 3, 1]


@needs_posix
def test_a_save_keeps_permissions_and_follows_a_link(path):
    path.chmod(0o640)
    link = path.with_name("link")
    link.symlink_to(path)
    TensorDict(a=1).save(link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777, load(path)["a"]) == (True, 0o640, 1)
    with pytest.raises(IsADirectoryError, match="one file"):
        TensorDict().save(path.parent)


@pytest.mark.skipif(sys.platform == "win32", reason="limits the size of files")
def test_a_process_that_dies_while_it_saves_leaves_the_old_file(path):
    script = f"""
import resource, signal, torch, tdinterop
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
tdinterop.TensorDict(a=torch.ones(2**20)).save({str(path)!r})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode < 0
    check(load(path), IDS, STORED)


def test_a_class_from_main_is_a_tensordict_elsewhere(path):
    script = f"""
import torch, tdinterop
class Everything(tdinterop.TensorClass):
    ids: torch.Tensor
assert isinstance(Everything(ids=[0], batch_size=[1]).memmap({str(path)!r}), Everything)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    check(load(path), ids_of(1), [])
    check(load(path, into=Everything), ids_of(1), [], "class")


def rewrite(path, change):
    """Edit the header, and our part of it, as a damaged or dishonest file would have them."""
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    ours = json.loads(header["__metadata__"]["tdinterop"])
    top = ours["container"]
    exec(change, {"header": header, "ours": ours, "top": top, "entries": top["entries"]})
    header["__metadata__"]["tdinterop"] = json.dumps(ours)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


@pytest.mark.parametrize(
    "change",
    [
        "header['ids']['shape'] = [10**12]",
        "header['ids']['data_offsets'][1] = 10**12",
        "top['batch_size'] = [10**12]",
        "top['entries'] = 5",
        "entries['ids'] = 'nope'",
        "entries['ids'] = {'kind': 'module'}",
        "entries['ragged']['data']['layout'] = 'tensor'",
        "entries['ragged']['data']['values'] = 'ids'",
        "entries['ragged']['data']['types'] = [{'class': 'this', 'attributes': {'dict': []}}]",
        "entries['whole']['data'] = {'bytes': [10**12]}",
        "entries['nested']['batch_size'] = [3]",
        "ours['as_bytes'] = {'ids': {'dtype': 'complex128', 'shape': [10**12]}}",
    ],
)
@pytest.mark.parametrize("mode", ["c", "r+"])
def test_a_header_that_lies_is_an_error_that_names_the_file(path, change, mode):
    rewrite(path, change)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=re.escape(f"{path} is damaged")):
        load(path, mode=mode)
    assert path.read_bytes() == before


@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_a_truncated_file_is_an_error_that_names_it(path, keep):
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ValueError, match=re.escape(f"{path} is damaged")):
        load(path)


def test_damaged_text_is_an_error_when_it_is_read(path):
    path.write_bytes(path.read_bytes().replace(b"row 2", b"row \xc3"))
    assert load(path)[1]["column"] == "row 1"
    with pytest.raises(ValueError, match=re.escape(f"{path} has a column")):
        load(path)["column"]


def test_a_newer_version_says_so(path):
    rewrite(path, "ours['version'] = 99")
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        load(path)


def test_loading_imports_nothing_that_the_file_names(path):
    rewrite(path, "top['class'] = ['this', 'Box']")
    check(load(path), IDS, STORED)
    assert "this" not in sys.modules


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sizes", [[4, 0, 1, 2], [0, 7], [7]])
def test_a_stream_is_saved_as_its_batches_joined(form, sizes, path, capsys):
    td = make(ids_of(7, 2), KINDS, form, names=["a", "b"])
    save_batches(iter(td.split(sizes)), path, allow_pickle=True)
    assert_close(load(path, allow_pickle=True), td)
    assert "7 rows" in capsys.readouterr().err
    save_batches([td[:0]], path, progress=False, allow_pickle=True)
    assert_close(load(path, allow_pickle=True), td[:0])
    assert capsys.readouterr().err == ""


@replaces_mapped_file
def test_a_streams_kinds_do_not_depend_on_its_first_batches(path):
    rows = [[], [], [1, 2], [3, 4], [5], [6, 7, 8], [], []]
    batches = [collate([{"ids": row} for row in rows[i : i + 2]]) for i in range(0, 8, 2)]
    for batch, part in zip(batches, "aabb", strict=True):
        batch["part"] = part
    for start in (0, 1):
        save_batches(batches[start:], path, progress=False)
        td = load(path)
        assert (td["ids"].dtype, [row.tolist() for row in td["ids"]]) == (
            torch.int64,
            rows[2 * start :],
        )
        assert td["part"] == list("aaaabbbb")[2 * start :]


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (lambda td: td.exclude("ids"), "entry 'ids'.*same keys"),
        (lambda td: td.replace(ids=["text"] * len(td)), "entry 'ids'.*int64.*str"),
        (lambda td: td + 1, "entry 'unbatched'"),
        (lambda td: td.to_dict(), "containers"),
    ],
)
def test_a_stream_that_fails_leaves_the_old_file(last, message, path):
    td = make(IDS + 9, STORED)
    with pytest.raises((RuntimeError, TypeError), match=f"save_batches: .*{message}"):
        save_batches([td, td, last(td)], path, progress=False)
    check(load(path), IDS, STORED)
    assert os.listdir(path.parent) == ["file"]


def test_a_loaded_tensor_is_saved_by_torch_without_the_rest_of_the_file(path):
    torch.save(load(path).select("ids", "tensor").to_dict(), path.with_name("torch"))
    assert torch.load(path.with_name("torch"))["ids"].untyped_storage().nbytes() == 32


@pytest.mark.parametrize(
    "cut", [lambda td, path: td.save(path), lambda td, path: td["ids"].share_memory_()]
)
@replaces_mapped_file
def test_a_write_that_would_no_longer_reach_the_file_is_refused(cut, path):
    td = load(path, mode="r+")
    cut(td, path)
    with pytest.raises(RuntimeError, match=r"entry 'ids'.*oad"):
        td[0] = {"ids": 9}


def test_a_stream_may_reuse_its_objects_and_hold_empty_batches(path):
    def batches(state):
        for state["step"] in range(2):
            yield TensorDict(x=torch.ones(0), o=None, batch_size=[0])
            yield TensorDict(x=torch.ones(1, 3), o=NonTensorData(state), batch_size=[1])

    save_batches(batches({}), path, progress=False)
    assert (load(path)["o"], load(path)["x"].shape) == ([{"step": 0}, {"step": 1}], (2, 3))


@pytest.mark.parametrize("odd", ["", "a\0b", "é\udc80", None, ["x"]])
def test_a_long_run_of_strings_is_read_as_each_one_is(tmp_path, odd):
    texts = [odd if i % 7 == 3 else f"text {i}" for i in range(101)]
    TensorDict(text=NonTensorStack(*texts), batch_size=[101]).save(tmp_path / "file")
    loaded = load(tmp_path / "file")
    for part in (slice(None), slice(3, 60), slice(4, None, 2)):
        assert loaded[part]["text"] == texts[part]
    assert loaded[[5] * 40]["text"] == [texts[5]] * 40
