"""Consolidating, pickling and copying."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from rows import FORMS, KINDS, Metres, check, ids_of, make, metres
from torch.utils._python_dispatch import TorchDispatchMode

from tdinterop import TensorDict, UnbatchedTensor, load
from tdinterop.testing import assert_close

T, IDS = torch.tensor, ids_of(3)


def through_torch(value):
    file = io.BytesIO()
    torch.save(value, file)
    with torch.serialization.safe_globals([Metres]):
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def out_of_band(value):
    buffers = []
    data = pickle.dumps(value, 5, buffer_callback=buffers.append)
    return pickle.loads(data, buffers=[bytes(buffer) for buffer in buffers])


TRIPS = {
    **{f"protocol {n}": lambda x, n=n: pickle.loads(pickle.dumps(x, n)) for n in (2, 4, 5)},
    "read-only buffers": out_of_band,
    "deepcopy": copy.deepcopy,
    "torch.save": through_torch,
    "queue": lambda x: pickle.loads(ForkingPickler.dumps(x)),
}
each_trip = pytest.mark.parametrize("trip", TRIPS.values(), ids=TRIPS)


@each_trip
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 3)])
def test_everything_comes_back(trip, form, shape):
    td = make(ids_of(*shape), KINDS[::-1], form, names=["a", None][: len(shape)])
    for source in (td, td.consolidate()):
        back = trip(source)
        check(back, ids_of(*shape), form=form)
        assert_close(back, td)
        assert list(back.keys(True)) == list(td.keys(True))
    assert (back.is_consolidated(), back.is_locked) == (True, False)


WRITES = {
    "x['tensor'] = torch.zeros(3)": False,
    "x['other'] = torch.zeros(3)": False,
    "x['column'] = ['p', 'q', 'r']": True,
    "x['whole'] = 'else'": True,
    "x.set_('whole', 'else')": True,
    "x.set_('column', ['p', 'q', 'r'])": True,
    "x['tensor'].mul_(2)": True,
    "x['nested']['x'] = torch.zeros(3, 3)": False,
    "x[0] = x[2]": False,
    "del x['ids']": False,
    "x.update(ids=T([7, 8, 9]))": False,
    "x.popitem()": False,
    "x.select('ids', 'tensor', inplace=True)": False,
    "x.exclude('ragged', inplace=True)": False,
    "x['nested'].select('tag', inplace=True)": False,
    "x.exclude(('nested', 'x'), inplace=True)": False,
    "x.batch_size = []": True,
    "x.names = ['row']": True,
    "x['tensor'].data = torch.zeros(3, 3)": False,
    "x['tensor'].set_(torch.zeros(3, 3))": False,
    "x['tensor'].t_()": False,
    "x['tensor'].requires_grad_()": True,
}


@each_trip
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_the_copy_reaches_its_next_pickle(write, trip):
    td, expected = trip(make(IDS).consolidate()), make(IDS)
    for x in (td, expected):
        exec(write, {"x": x, "torch": torch, "T": T})
    assert td.is_consolidated() == WRITES[write]
    assert_close(trip(td), expected)
    assert trip(td).requires_grad == expected.requires_grad


def test_an_untouched_copy_is_sent_from_its_own_buffer():
    td, buffers = pickle.loads(pickle.dumps(make(IDS).consolidate())), []
    data = pickle.dumps(td, 5, buffer_callback=buffers.append)
    assert len(buffers) == 1
    assert pickle.loads(data, buffers=buffers)["tensor"].data_ptr() == td["tensor"].data_ptr()


@pytest.mark.parametrize("consolidated", [False, True])
@pytest.mark.parametrize("dumps", [pickle.dumps, ForkingPickler.dumps])
def test_a_pickle_holds_only_what_the_entries_show(consolidated, dumps):
    rows = 4096
    td = TensorDict(x=torch.ones(rows, 256), small=torch.ones(rows).byte(), batch_size=[rows])
    td["r"] = [metres(row, f"origin {i}") for i, row in enumerate(td["x"])]
    td["s"] = [f"text {i}" for i in range(rows)]
    td = td.consolidate() if consolidated else td
    for part in (td[:2], td[[5, 1]], td[7], td.select("small"), td.select("r")[:2]):
        assert not part.is_consolidated() or part.bytes() < 5000
        assert part.bytes() < len(dumps(part)) < part.bytes() + 1000
    assert copy.deepcopy(td[:2])["x"].untyped_storage().nbytes() < 5000


@each_trip
def test_odd_tensors_come_back(trip):
    td = TensorDict(
        byte=torch.ones(1, dtype=torch.uint8),
        wide=torch.ones(1, dtype=torch.complex128),
        small=torch.ones(3).to(torch.float8_e4m3fn),
        unsigned=torch.ones(1, dtype=torch.uint16),
        conjugate=T([1j]).conj(),
        negative=T([1j]).conj().imag,
        expanded=torch.ones(1).expand(2, 2),
        empty=torch.ones(0, 2),
    )
    back = trip(td)
    for key, value in td.items():
        assert (back[key].dtype, back[key].tolist()) == (value.dtype, value.tolist())
        assert back[key].data_ptr() % value.itemsize == 0


@pytest.mark.parametrize("trip", [TRIPS["protocol 4"], copy.deepcopy, TRIPS["queue"]])
def test_tensors_that_are_not_plain_bytes_come_back(trip):
    back = trip(TensorDict(sparse=torch.eye(2).to_sparse(), meta=torch.ones(2, device="meta"), x=1))
    assert (back["sparse"].to_dense().tolist(), back["meta"].is_meta) == ([[1, 0], [0, 1]], True)


@each_trip
@pytest.mark.parametrize("consolidated", [False, True])
def test_parameters_flags_and_ties_survive(trip, consolidated):
    weight = torch.nn.Parameter(torch.ones(2))
    td = TensorDict(a=weight, tied=weight, off=torch.nn.Parameter(torch.ones(2), False))
    td.update(
        u=UnbatchedTensor(torch.ones(2).requires_grad_()), m=metres(torch.ones(2)).requires_grad_()
    )
    back = trip(td.consolidate() if consolidated else td)
    assert back["a"] is back["tied"]
    assert [type(back[key]) for key in ("a", "off")] == [torch.nn.Parameter] * 2
    assert [back[key].requires_grad for key in ("a", "off", "u", "m")] == [True, False, True, True]
    assert all(back[key].is_leaf for key in ("a", "u", "m"))


@pytest.mark.parametrize("trip", [TRIPS["protocol 4"], copy.deepcopy])
def test_a_modules_parameter_stays_its_own(trip):
    module = torch.nn.Linear(2, 2)
    module, td = trip((module, TensorDict(dict(module.named_parameters()))))
    assert td["weight"] is module.weight


def test_consolidating_keeps_the_graph_and_tensors_stay_independent():
    leaf = torch.ones(2, requires_grad=True)
    td = TensorDict(a=leaf * 3, b=torch.ones(2), c=torch.ones(2)).consolidate()
    loss = (td["a"] * td["b"]).sum()
    td["c"].zero_()
    assert torch.autograd.grad(loss, leaf)[0].tolist() == [3, 3]


def test_only_dense_tensors_on_one_device_are_consolidated():
    with pytest.raises(RuntimeError, match=r"consolidate: entry 'b'.*to\(\)"):
        TensorDict(a=1, b=torch.ones(1, device="meta")).consolidate()


def test_a_state_dict_loads_with_weights_only():
    check(make(IDS + 1).load_state_dict(through_torch(make(IDS).state_dict())), IDS)


def test_torch_save_of_a_loaded_container_holds_the_data(tmp_path):
    make(IDS).save(tmp_path / "file", allow_pickle=True)
    torch.save(load(tmp_path / "file", mode="r+", allow_pickle=True), tmp_path / "torch")
    (tmp_path / "file").unlink()
    check(torch.load(tmp_path / "torch", weights_only=False), IDS)


def test_map_location_moves_a_container():
    file = io.BytesIO()
    torch.save(make(IDS, ["tensor", "ragged"]).cpu(), file)
    back = torch.load(io.BytesIO(file.getvalue()), map_location="meta")
    assert (back["tensor"].is_meta, back["ragged"].lengths.tolist()) == (True, [1, 2, 3])


class Copies(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default):
            self.count += not result.is_cpu
        return result


gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=gpu)])
def test_a_packed_batch_moves_by_one_copy(device):
    td = make(IDS).consolidate()
    with Copies() as copies:
        moved = td.to(device)
    assert (copies.count, moved.is_consolidated(), moved.device.type) == (1, True, device)
    assert repr(moved) == repr(make(IDS).to(device))
    if device == "cuda":
        check(moved.cpu(), IDS)
        check(pickle.loads(pickle.dumps(moved)).cpu(), IDS)


@gpu
def test_pinning_packs():
    td = make(IDS).pin_memory()
    assert (td.is_consolidated(), td["tensor"].is_pinned()) == (True, True)
    check(td.to("cuda", non_blocking=True).cpu(), IDS)


@pytest.mark.parametrize("trip", [TRIPS["protocol 4"], TRIPS["queue"], copy.deepcopy])
def test_torch_saves_the_tensors_of_a_container_that_travelled(trip):
    td = TensorDict(x=torch.ones(3, 2), m=T([True, False, True]), batch_size=[3])
    assert_close(TensorDict(through_torch(trip(td).to_dict()), [3]), td)
    assert torch.equal(through_torch(trip(td.consolidate())["x"]), td["x"])


def test_an_optimizers_tensor_stays_its_own():
    td = TensorDict(w=torch.ones(2, requires_grad=True), other=torch.ones(2))
    td, held = pickle.loads(pickle.dumps((td, [td["w"]])))
    assert td["w"] is held[0]


def test_ragged_rows_in_another_order_are_not_consolidated():
    td = make(ids_of(2, 2), ["ragged"], with_ids=False).consolidate()
    assert (td.is_consolidated(), td.transpose(0, 1).is_consolidated()) == (True, False)
