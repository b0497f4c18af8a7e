"""The entry kinds, used on their own."""

import pickle
import weakref

import pytest
import torch
from rows import Metres, metres

from tdinterop import NonTensorStack, RaggedTensor, TensorDict, UnbatchedTensor, lazy_stack

T = torch.tensor


def tokens():
    return RaggedTensor.from_list([T([1, 2, 3]), T([], dtype=torch.int64), T([4])])


def test_padding_and_its_mask():
    ragged = tokens()
    assert ragged.lengths.tolist() == [3, 0, 1]
    assert ragged.padded().tolist() == [[1, 2, 3], [0, 0, 0], [4, 0, 0]]
    assert ragged.padded(-1, "left").tolist() == [[1, 2, 3], [-1, -1, -1], [-1, -1, 4]]
    for side in ("left", "right"):
        assert torch.equal(ragged.mask(side), ragged.padded(0, side) > 0)
    assert ragged[:0].padded().shape == (0, 0)


def test_any_dim_may_differ():
    ragged = RaggedTensor.from_list([torch.ones(1, 2), torch.ones(2, 1)])
    assert ragged.padded().tolist() == [[[1, 1], [0, 0]], [[1, 0], [1, 0]]]
    assert torch.equal(ragged.mask(dims=2), ragged.padded() > 0)


def test_rows_are_indexed_and_assigned():
    ragged = tokens()
    ragged[1] = T([7, 8])
    ragged[0][0] = 9
    assert [row.tolist() for row in ragged[[1, 0]]] == [[7, 8], [9, 2, 3]]
    assert [row.tolist() for row in ragged.to_nested().unbind()] == [[9, 2, 3], [7, 8], [4]]


def test_long_rows_are_shuffled():
    rows = [torch.randn(n) for n in (900, 700, 800)]
    assert all(map(torch.equal, RaggedTensor.from_list(rows)[[2, 0]], [rows[2], rows[0]]))


def test_dense_and_ragged_entries_are_read_alike():
    td = TensorDict(r=tokens(), d=torch.ones(3, 2), batch_size=[3])
    for key in ("r", "d"):
        rows = td.get(key, as_list=True)
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=5)
        assert torch.equal(td.get(key, as_padded_tensor=True, padding_value=5), padded)


def test_joining_dense_with_ragged_gives_ragged():
    dense, ragged = (TensorDict(r=r, batch_size=[len(r)]) for r in (T([[8, 9]]), tokens()))
    assert torch.cat([dense, ragged])["r"].lengths.tolist() == [2, 3, 0, 1]


def test_apply_sees_each_ragged_row_as_a_batch_of_one():
    td = TensorDict(r=tokens(), batch_size=[3])
    assert td.apply(lambda t: t.cumsum(1))["r"].padded().tolist()[::2] == [[1, 3, 6], [4, 0, 0]]
    assert td.apply(lambda t: t.sum(1))["r"].tolist() == [6, 0, 4]


def test_each_ragged_row_keeps_its_own_metadata():
    td = lazy_stack([TensorDict(m=metres(torch.ones(2), origin)) for origin in "abc"])
    td[1] = TensorDict(m=metres(torch.ones(5), "d"))
    td = pickle.loads(pickle.dumps(torch.cat([td[[2]], td[:2].clone()]).double()))
    assert [(type(row), row.origin) for row in td["m"]] == [(Metres, o) for o in "cad"]


def test_a_ring_buffer_lets_go_of_overwritten_rows():
    td = TensorDict(r=[torch.zeros(0, dtype=torch.int64)] * 4, batch_size=[4])
    watched = []
    for step in range(300):
        item = {step}
        watched.append(weakref.ref(item))
        td[step % 4] = TensorDict(o=item, r=torch.full((step % 7,), step))
    assert td["o"] == [{296}, {297}, {298}, {299}]
    assert [row.tolist() for row in td["r"]] == [[n] * (n % 7) for n in range(296, 300)]
    assert sum(reference() is not None for reference in watched) <= 12
    assert td[0]["r"].untyped_storage().nbytes() <= 8 * 100


def test_a_column_is_indexed_and_assigned():
    column = NonTensorStack("a", "b", "c")
    column[1:][0] = "z"
    assert (len(column), column[1], column[[2, 0]].tolist()) == (3, "z", ["c", "a"])
    assert NonTensorStack.from_list([[1, 2]], [1, 2])[0, 1] == 2


def test_an_unbatched_tensor_shows_its_data():
    data = torch.ones(7, requires_grad=True)
    td = TensorDict(u=UnbatchedTensor(data), batch_size=[2, 3])
    wrapper = td.flatten().get("u")
    assert td["u"] is wrapper.data is data
    assert (wrapper.batch_size, td.get("u").batch_size, wrapper.shape) == ((6,), (2, 3), (7,))
    assert (wrapper.dtype, wrapper.device) == (data.dtype, data.device)
    assert wrapper.data_ptr() == wrapper.untyped_storage().data_ptr() == data.data_ptr()
    (td * 3).get("u").backward(torch.ones(7))
    assert wrapper.grad.tolist() == [3] * 7
    wrapper.load_state_dict(UnbatchedTensor(torch.zeros(7)).state_dict())
    assert not data.any()


def test_assigning_rows_spares_an_unbatched_tensor_and_an_update_through_a_view_does_not():
    td = TensorDict(u=UnbatchedTensor(T([1, 2])), batch_size=[2])
    td[:] = td + 1
    assert td["u"].tolist() == [1, 2]
    td[0].update_(u=T([5, 6]))
    assert td["u"].tolist() == [5, 6]


@pytest.mark.parametrize("side", ["top", None])
def test_an_unknown_side_is_refused(side):
    with pytest.raises(ValueError, match="'left' or 'right'"):
        tokens().padded(0, side)


def test_rows_are_cut_from_one_tensor_and_joined_again():
    values = torch.arange(8).view(4, 2)
    ragged = RaggedTensor.from_values(values, T([1, 0, 3]))
    assert [row.tolist() for row in ragged] == [values[:1].tolist(), [], values[1:].tolist()]
    assert torch.equal(ragged[[2, 1, 0]].values(), values.roll(-1, 0))
    with pytest.raises(RuntimeError, match="add up to 4"):
        RaggedTensor.from_values(values, T([1]))
    with pytest.raises(RuntimeError, match="first dim"):
        RaggedTensor.from_list([torch.ones(1, 2), torch.ones(2, 1)]).values()
