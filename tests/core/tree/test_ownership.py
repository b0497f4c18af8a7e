"""A copy shares nothing that can be written, and a write harms no row that it did not name."""

import gc
import os
import pickle
import shutil
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._pytree import tree_map

import tdinterop
from tdinterop import Collator, RaggedTensor, Spec, TensorDict
from tdinterop.testing import assert_close

PACKAGE = os.path.dirname(tdinterop.__file__)


def table():
    td = TensorDict(name=["a", "b"], meta={"note": ["p", "q"]}, r=[[1], [2, 3]], batch_size=[2])
    td.set("n", [1, 2], valid=[True, True]).set("c", [0, 1], spec=Spec("categorical", labels="xy"))
    return td.set("inner", {"v": [5, 6]}, valid=[True, True])


def overwrite(td):
    source = TensorDict(name=["z"], meta={"note": ["z"]}, r=torch.tensor([[9]]), batch_size=[1])
    source.set("n", [0], valid=[False]).set("inner", {"v": [0]}, valid=[False])
    td[:1] = source


COPIES = {
    "clone": lambda td: td.clone(),
    "tree_map": lambda td: tree_map(torch.clone, td),
    "index": lambda td: td[[0, 1]],
    "cat": lambda td: tdinterop.cat([td]),
    "pickle": lambda td: pickle.loads(pickle.dumps(td)),
    "cast": lambda td: td.to(torch.int32),
    "fill_nulls": lambda td: td.fill_nulls(0),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_write_to_a_copy_or_to_its_source_stays_there(name):
    td = table()
    overwrite(COPIES[name](td))
    copy = COPIES[name](td)
    overwrite(td)
    assert copy.decode() == table().decode() != td.decode()


def test_a_tree_map_that_keeps_the_tensors_keeps_whole_rows():
    td, expected = table(), table()
    overwrite(tree_map(torch.detach, td))
    overwrite(expected)
    assert td.decode() == expected.decode()


def test_two_entries_given_one_mask_keep_their_own_nulls():
    seen = torch.ones(2, dtype=torch.bool)
    td = TensorDict(batch_size=[2]).set("a", [1, 2], valid=seen).set("b", [10, 20], valid=seen)
    td[0] = {"a": None, "b": 7}
    assert td.decode() == [{"a": None, "b": 7}, {"a": 2, "b": 20}]
    assert seen.all()


def test_a_padded_batch_has_masks_of_its_own():
    td = TensorDict(batch_size=[2]).set("r", [[1], [2, 3]], valid=[True, True])
    Collator(pad={"r": 0})(td)[0] = {"r": None}
    assert not td.has_nulls("r")


def lines_of(fn, stop_at=None):
    """How many lines of the package `fn` runs. At line `stop_at`, Ctrl-C comes."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        count += event == "line"
        if count == stop_at:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        fn()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize(("key", "value"), [("r", [9] * 30), ("s", "new")])
def test_an_interrupted_write_spoils_no_other_row(key, value):
    def fresh():
        td = TensorDict(r=[[0, 0, 0], [1], [2, 2]], s=["a", "b", "c"], batch_size=[3])[[2, 1, 0]]
        td[0] = {"r": [7]}
        return td, td[1:]

    td, _ = fresh()
    expected = td.decode(key)[1:]
    for stop_at in range(1, lines_of(lambda td=td: td.__setitem__(0, {key: value}))):
        td, view = fresh()
        with pytest.raises(KeyboardInterrupt):
            lines_of(lambda td=td: td.__setitem__(0, {key: value}), stop_at)
        assert td.decode(key)[1:] == view.decode(key) == expected
        td[0] = {key: value}
        assert td.decode(key) == [value, *expected]


def test_a_buffer_that_cannot_grow_spoils_no_row():
    class NoMemory(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.cat:
                raise MemoryError
            return func(*args, **(kwargs or {}))

    td = TensorDict(r=[[0, 0, 0], [1], [2, 2]], batch_size=[3])
    td[0] = {"r": [7]}
    with pytest.raises(MemoryError), NoMemory():
        td[1] = {"r": torch.full([50], 8)}
    td[1] = {"r": [8, 8]}
    assert td.decode("r") == [[7], [8, 8], [2, 2]]


def test_views_follow_a_buffer_through_its_growth():
    td = TensorDict(r=[[[i], [i, i]] for i in range(3)], s=[["a", "b"]] * 3, batch_size=[3, 2])
    column, alias = td.transpose(0, 1)[1], td.detach()
    for step in range(1, 40):
        column[2] = {"r": [step] * step, "s": str(step)}
        assert td.decode()[2] == alias.decode()[2]
        assert td.decode()[2] == [{"r": [2], "s": "a"}, {"r": [step] * step, "s": str(step)}]
    assert column.decode("r")[:2] == [[0, 0], [1, 1]]


def test_a_thread_reads_rows_that_nobody_writes_as_they_are():
    lengths = 1 + torch.arange(400) % 7
    ragged = RaggedTensor.from_values(torch.arange(400).repeat_interleave(lengths), lengths)
    td = TensorDict(r=ragged, s=list(map(str, range(400))), batch_size=[400])
    kept, done, seen = torch.arange(300, 400), threading.Event(), []
    expected = td[kept].decode()

    def read():
        while not done.is_set():
            seen.append(td[kept].decode() == expected == td[300:].decode())

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read)
        try:
            for step in range(400):
                td[:200] = {"r": torch.full((200, 1 + step % 11), -1), "s": ["-"] * 200}
        finally:
            done.set()
            sys.setswitchinterval(interval)
    reader.result()
    assert set(seen) == {True}


@pytest.mark.parametrize(
    "read",
    [
        lambda td: td["r"].detach().tolist(),
        lambda td: td.detach().decode("r"),
        lambda td: td.data.decode("r"),
    ],
    ids=["rows", "container", "data"],
)
def test_rows_are_read_as_they_are_if_the_buffer_moves_in_the_middle(read):
    td = TensorDict(r=[[1.0], [2.0, 2.0], [3.0]], batch_size=[3])
    view = td[1:]

    class Interrupting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if func in (torch.Tensor.detach, torch.Tensor.data.__get__):
                td[0] = {"r": [0.0] * (2 * len(td["r"][0]) + 20)}
            return result

    with Interrupting():
        assert read(view) == [[2, 2], [3]]
    assert len(td["r"][0]) > 1


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not write over a mapped file.")
@pytest.mark.parametrize("name", ["clone", "tree_map", "index", "cat"])
def test_a_copy_of_a_loaded_file_no_longer_reads_it(name, tmp_path):
    table().save(tmp_path / "data")
    table().flip(0).save(tmp_path / "newer")
    copy = COPIES[name](tdinterop.load(tmp_path / "data"))
    shutil.copyfile(tmp_path / "newer", tmp_path / "data")
    assert copy.decode() == table().decode()


class Picture:
    pass


@pytest.mark.parametrize(
    "copy", [lambda td: td[[0]], lambda td: td[:1].clone(), lambda td: tdinterop.stack([td[0]])]
)
def test_a_copy_of_one_row_lets_go_of_the_other_rows_objects(copy):
    td = TensorDict(picture=[Picture() for _ in range(100)], batch_size=[100])
    references = [weakref.ref(picture) for picture in td["picture"]]
    kept = copy(td)
    del td
    gc.collect()
    assert [ref() for ref in references if ref()] == kept["picture"]


def nested(count):
    return TensorDict({f"k{i}": {"x": torch.zeros(1)} for i in range(count)}, batch_size=[1])


def hold(count):
    child = TensorDict(x=torch.zeros(1), batch_size=[1])
    return [TensorDict(child=child, batch_size=[1]) for _ in range(count)]


def describe_each(count):
    td = TensorDict(batch_size=[1])
    for i in range(count):
        td.set((f"k{i}", "x"), [1], valid=[False])


@pytest.mark.parametrize(
    "work",
    [
        lambda n: nested(n).rename_key_("k0", "first"),
        lambda n: nested(n).lock_().unlock_().rename("row").flatten_keys().unflatten_keys(),
        lambda n: nested(n).update(nested(n)).auto_batch_size_(0),
        lambda n: TensorDict({(f"k{i}", "x"): torch.zeros(1) for i in range(n)}, [1]),
        lambda n: tree_map(torch.neg, nested(n)),
        hold,
        describe_each,
    ],
)
def test_work_is_linear_in_the_nested_containers_and_the_holders(work):
    assert lines_of(lambda: work(256)) < 5 * lines_of(lambda: work(64))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_a_state_dict_keeps_nulls(assign, masked):
    def make(first):
        td = table().set("m", torch.ones(2, 2), valid=[[True, first], [True, True]])
        return td if masked else td.update(n=[1, 2], m=torch.ones(2, 2))

    source = make(False).set("m", torch.ones(2, 2), valid=[[True, False], [True, True]])
    overwrite(source)
    state = pickle.loads(pickle.dumps(source.state_dict()))
    loaded = make(True).load_state_dict(state, assign=assign)
    assert loaded.decode() == source.decode()
    assert loaded.decode()[0]["inner"] is loaded.decode()[0]["n"] is None
    assert_close(source.clone().load_state_dict(source.state_dict(), assign=assign), source)


def test_a_state_dict_with_no_masks_loads_as_valid():
    td = TensorDict(batch_size=[2]).set("n", [5, 6], valid=[True, False])
    assert td.load_state_dict({"n": torch.tensor([1, 2])}).decode("n") == [1, 2]
