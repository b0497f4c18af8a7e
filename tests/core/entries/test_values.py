"""What a value becomes."""

import collections
import datetime

import numpy as np
import pytest
import torch

from tdinterop import NonTensorData, NonTensorStack, RaggedTensor, TensorDict
from tdinterop.testing import assert_close


def stored(value, batch_size=(2,)):
    return TensorDict(v=value, batch_size=batch_size).get("v")


def test_any_mapping_becomes_a_nested_container():
    nested = stored(collections.UserDict(ids=[[1, 2], [3, 4]]))
    assert isinstance(nested, TensorDict)
    assert (nested.batch_size, nested["ids"].tolist()) == ((2,), [[1, 2], [3, 4]])


def test_a_nested_container_is_shared_if_it_fits_and_copied_if_it_needs_batch_dims():
    fits, bare = TensorDict(batch_size=[2, 1]), TensorDict(x=torch.zeros(2), s=["a", "b"], t="c")
    assert stored(fits) is fits
    assert (stored(bare)[1]["s"], stored(bare)[1]["t"], bare.batch_size) == ("b", "c", ())


def test_a_numpy_array_is_shared():
    array = np.zeros((2, 4))[:, ::2]
    stored(array).add_(1)
    assert array.tolist() == [[1, 1], [1, 1]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "array",
    [
        np.broadcast_to(np.arange(3), (2, 3)),
        np.arange(2).astype(">f4"),
        np.arange(2)[::-1],
        np.array([(1, 2), (3, 4)], dtype="u1,f4")["f1"],
    ],
    ids=["read-only", "big-endian", "reversed", "unaligned"],
)
def test_an_array_that_torch_cannot_share_is_copied(array):
    before = array.tolist()
    assert stored(array).add_(1).tolist() == (array + 1).tolist()
    assert array.tolist() == before


@pytest.mark.parametrize("dtype", [str, object])
def test_an_array_of_strings_is_a_column(dtype):
    td = TensorDict(v=np.array([["a", "b"], ["c", "d"]], dtype), batch_size=[2])
    assert isinstance(td.get("v"), NonTensorStack)
    assert td[[1]]["v"] == [["c", "d"]]


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        ([1, 2**53 + 1], torch.int64),
        ([1, 2.5], torch.float32),
        ([True, False], torch.bool),
        ([[1], [2]], torch.int64),
        ([np.float64(0.1), np.float64(0.2)], torch.float64),
        ([torch.tensor(1), torch.tensor(2)], torch.int64),
    ],
)
def test_a_list_of_numbers_is_a_tensor(value, dtype):
    assert (stored(value).dtype, stored(value).tolist()) == (dtype, value)


@pytest.mark.parametrize(
    "value",
    [
        [torch.tensor([1]), torch.tensor([2])],
        [np.array([1]), np.array([2, 3])],
        [[1], [2, 3]],
        [[], [2**40]],
    ],
)
def test_a_list_of_tensors_or_of_uneven_numbers_is_ragged(value):
    ragged = stored(value)
    assert (type(ragged), ragged.dtype) == (RaggedTensor, torch.int64)
    assert [row.tolist() for row in ragged.unbind()] == [list(row) for row in value]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_torchs_nested_tensors_are_converted(layout):
    nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(3)], layout=layout)
    assert TensorDict(v=nested, batch_size=[2])[[1, 0]]["v"].lengths.tolist() == [3, 1]


@pytest.mark.parametrize(
    "value", [["a", "b"], [1, None], [{"k": 1}, {}], [(1,), (2,)], [["a"], []]]
)
def test_any_other_list_is_a_column(value):
    td = TensorDict(v=value, batch_size=[2])
    assert (type(td.get("v")), td["v"], td[1]["v"]) == (NonTensorStack, value, value[1])


def test_a_column_does_not_follow_the_list_that_it_came_from():
    value = ["a", "b"]
    column = stored(value)
    value[0] = "z"
    assert list(column) == ["a", "b"]


@pytest.mark.parametrize("value", ["text", b"ab", None, (1, 2), datetime.date(2020, 1, 1)])
def test_another_object_is_for_the_whole_batch_or_for_its_row(value):
    assert (type(stored(value)), stored(value).data) == (NonTensorData, value)
    assert stored(value, ()) is value
    assert torch.stack([TensorDict(v=value)] * 2)["v"] == [value, value]


def test_with_no_batch_dims_numbers_are_tensors_and_other_lists_are_objects():
    td = TensorDict(a=1, b=True, c=np.float16(2), d=[[1.0]], e=["x"], f=[[1], [2, 3]])
    assert [td[key].dtype for key in "abcd"] == [torch.int64, torch.bool, torch.half, torch.float]
    assert (td["a"].shape, td.get("e"), td.get("f")) == ((), ["x"], [[1], [2, 3]])


@pytest.mark.parametrize("value", [[2**70, 1], np.zeros(2, "m8[M]"), np.zeros(2, "i1,i1")])
def test_numbers_that_no_tensor_holds_are_refused(value):
    with pytest.raises(TypeError, match="entry 'v'"):
        stored(value)


def test_a_list_that_holds_itself_is_an_object():
    value = []
    value += [value, value]
    assert stored(value, ()) is value


def test_a_declared_device_moves_what_comes_in():
    td = TensorDict(batch_size=[1], device="meta")
    td.update(a=[1], r=[torch.ones(2)], n=TensorDict(b=[1], batch_size=[1]), s=["x"])
    assert {td[k].device.type for k in ("a", "r", "n", ("n", "b"))} == {"meta"}
    assert td["s"] == ["x"]


def test_a_writes_bare_value_is_read_as_its_target_needs():
    td = TensorDict(x=torch.zeros(2, 2).double(), o=[None, None], batch_size=[2])
    td[0] = {"x": 0.1, "o": [1, 2]}
    assert (td["x"].tolist(), td["o"]) == ([[0.1, 0.1], [0, 0]], [[1, 2], None])


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint64, torch.float8_e4m3fn, torch.cfloat])
def test_rows_of_rare_dtypes_are_read_and_written(dtype):
    numbers = torch.arange(4.0)
    td = TensorDict(a=numbers.to(dtype), b=numbers[:, None].to(dtype), batch_size=[4])
    td[[0, 1]] = td[[3, 2]]
    assert td["a"].tolist() == td["b"].flatten().tolist() == [3, 2, 2, 3]


def test_a_batch_size_that_is_found_later_gives_the_same_kinds():
    source = {"r": [torch.ones(2), torch.ones(3)], "ids": [[1, 2], [3]], "s": ["a", "b"]}
    assert_close(TensorDict.from_dict(source, auto_batch_size=True), TensorDict(source, [2]))


@pytest.mark.parametrize("value", [("a", "b"), (torch.ones(1),)])
def test_a_tuple_that_looks_like_rows_is_refused(value):
    with pytest.raises(RuntimeError, match="Pass a list"):
        stored(value)


def test_written_floats_keep_their_precision_and_their_range():
    td = TensorDict(wide=torch.zeros(1).double(), narrow=torch.zeros(1).half(), batch_size=[1])
    assert td.set_("wide", [1700000001.0])["wide"].item() == 1700000001
    with pytest.raises(RuntimeError, match="float16 can hold"):
        td.set_("narrow", 70000)


def test_objects_that_look_like_numbers_survive_to_dict():
    td = TensorDict(a=NonTensorData(3), b=NonTensorStack(0.1, 2), c=["x", "y"], batch_size=[2])
    assert td.to_dict()["c"] == ["x", "y"]
    assert_close(TensorDict(td.to_dict(), [2]), td)


def test_no_rows_have_no_say_in_kind_or_dtype():
    parts = [TensorDict(x=rows, batch_size=[len(rows)]) for rows in ([], [1, 2])]
    assert torch.equal(torch.cat(parts)["x"], torch.tensor([1, 2]))
    empty = TensorDict(r=[torch.ones(2)], batch_size=[1])[:0]
    assert empty.apply(torch.Tensor.long).dtype == torch.int64
