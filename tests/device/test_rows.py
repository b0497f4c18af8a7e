"""Rows, masks and refusals are on a device what they are on the CPU."""

import described
import pytest
import torch
from devices import CPU, DEVICE, events, needs_standin
from rows import ids_of, make

import tdinterop
from tdinterop import Collator, RaggedTensor, Spec, TensorDict
from tdinterop.testing import assert_close

T, IDS = torch.tensor, ids_of(6)
MASK = IDS % 3 != 1
NUMBERS = (torch.Tensor, RaggedTensor)
LETTERS = Spec("categorical", labels="ab")

each_side = pytest.mark.parametrize("side", [DEVICE, CPU], ids=["device operands", "cpu operands"])


def written(td, index, rows):
    td[index] = rows
    return td


# Each takes a container, and a function that puts a tensor where the operands are.
OPERATIONS = {
    "positions": lambda td, put: td[put(T([5, 0, -1]))],
    "a 0-d position": lambda td, put: td[put(T(4))],
    "no positions": lambda td, put: td[put(IDS[:0])],
    "a mask": lambda td, put: td[put(MASK)],
    "two indices": lambda td, put: td.reshape(2, 3)[put(T([1, 0])), put(T([2, 2]))],
    "gather": lambda td, put: td.gather(0, put(T([3, 3, 1]))),
    "repeat_interleave": lambda td, put: td.repeat_interleave(put(IDS % 3), 0),
    "cat": lambda td, put: tdinterop.cat([td[4:], td[:3]]),
    "stack": lambda td, put: tdinterop.stack([td[3:], td[:3]], 1),
    "collate": lambda td, put: tdinterop.collate(list(td)),
    "pad": lambda td, put: Collator(pad={"ragged" if "ragged" in td else "tokens": 0})(list(td)),
    "where": lambda td, put: td.where(put(MASK), td.flip(0)),
    "masked_fill": lambda td, put: td.masked_fill(put(MASK), 7),
    "write positions": lambda td, put: written(td, put(T([0, -1])), put(td[2:4].clone())),
    "write a mask": lambda td, put: written(td, put(MASK), put(td[2:].clone())),
    "write a number": lambda td, put: written(td, put(MASK), 3),
    "write one row to many": lambda td, put: written(td, put(MASK), put(td[4].clone())),
    "update_": lambda td, put: td.update_(put(td.flip(0))),
    "new_zeros": lambda td, put: written(td.new_zeros(6), slice(None), put(td)),
    "maths": lambda td, put: td * 2 + td,
    "maths in place": lambda td, put: td.mul_(2).add_(td),
    "a cast": lambda td, put: td.half(),
    "equal": lambda td, put: td == td.roll(3, 0),
    "unequal": lambda td, put: td != td.roll(3, 0),
    "less": lambda td, put: td < 3,
    "sum": lambda td, put: td.exclude("ragged", "tokens").sum(0),
}


@each_side
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_result_is_the_cpus_and_all_of_it_is_on_the_device(name, side, family):
    expected = OPERATIONS[name](family.make(IDS), lambda value: value)
    actual = OPERATIONS[name](family.make(IDS).to(DEVICE), lambda value: value.to(side))
    assert_close(actual.cpu(), expected, equal_nan=True)
    assert actual.device == DEVICE
    assert {t.device for t in actual.values(True, True) if isinstance(t, torch.Tensor)} == {DEVICE}
    tensors = [key for key in actual.keys(True) if isinstance(actual.get(key), NUMBERS)]
    assert [key for key in tensors if actual.valid(key).device != DEVICE] == []


@needs_standin
@pytest.mark.parametrize("name", OPERATIONS)
def test_nothing_makes_a_float64_there_which_mps_lacks(name, family):
    td = family.make(IDS).to(DEVICE)
    assert events("float64", lambda: OPERATIONS[name](td, lambda value: value.to(DEVICE))) == []


@needs_standin
@pytest.mark.parametrize(
    "value",
    [0.1, [0.1, 0.2], T([1, 2]), T([1.0, 2.0]), T([1.0, 2.0], dtype=torch.float64)],
    ids=str,
)
def test_nor_does_the_check_of_a_narrowing_write(value):
    td = TensorDict(h=torch.zeros(2, dtype=torch.float16), batch_size=[2]).to(DEVICE)
    if isinstance(value, torch.Tensor) and value.dtype != torch.float64:
        value = value.to(DEVICE)
    rows = value if isinstance(value, float) else {"h": value}
    assert events("float64", lambda: written(td, slice(None), rows)) == []


def test_rows_on_the_cpu_take_an_index_from_the_device(family):
    td = family.make(IDS)
    family.check(td[T([4, 1], device=DEVICE)], T([4, 1]))
    family.check(td[MASK.to(DEVICE)], IDS[MASK])
    td[T([0], device=DEVICE)] = family.make(T([9])).to(DEVICE)
    family.check(td, T([9, 1, 2, 3, 4, 5]))


def test_entries_on_two_devices_stay_in_step():
    td = TensorDict(here=IDS.clone(), there=IDS.to(DEVICE), name=list("012345"), batch_size=[6])
    for side in (CPU, DEVICE):
        td[T([0, 1], device=side)] = td[T([5, 4], device=side)]
        part = td[MASK.to(side)]
        assert (part["here"].device, part["there"].device) == (CPU, DEVICE)
        assert part["here"].tolist() == part["there"].tolist() == [5, 2, 3, 5]
        assert part["name"] == list("5235")


@each_side
@pytest.mark.parametrize("index", [[0, 0], [1, -1], [1, 0, 1, 0]], ids=str)
def test_a_row_that_an_index_repeats_is_written_whole(index, side, family):
    """The last wins, as on the CPU. A device's kernel may take another for each key."""
    td, new = family.make(ids_of(2)).to(DEVICE), 7 + ids_of(len(index))
    td[T(index, device=side)] = family.make(new).to(DEVICE)
    family.check(td.cpu(), written(ids_of(2), T(index), new))


@pytest.mark.parametrize("name", ["add", "add_", "where", "where_", "cat"])
def test_rows_on_another_device_are_refused_as_in_torch(name):
    td, other = make(IDS).to(DEVICE), make(IDS + 1)
    args = [MASK, other] if "where" in name else [other.exclude("ragged")]
    td = td if "where" in name else td.exclude("ragged")
    before = td.cpu()
    with pytest.raises(RuntimeError, match="device"):
        tdinterop.cat([td, *args]) if name == "cat" else getattr(td, name)(*args)
    assert_close(td.cpu(), before)


class TestMasks:
    @pytest.mark.parametrize("device", [DEVICE, torch.device("meta")], ids=["device", "meta"])
    def test_every_mask_moves_with_its_container(self, device):
        td = described.make(IDS).to(device)
        assert [key for key in td.keys(True) if td.valid(key).device != device] == []
        assert td.valid("tokens", per="item").device == device

    @pytest.mark.parametrize("valid", [[True, False], T([True, False])], ids=["list", "tensor"])
    @pytest.mark.parametrize("kind", ["tensor", "ragged", "nested"])
    def test_a_given_mask_goes_to_its_datas_device(self, kind, valid):
        td = make(ids_of(2)).set("nested", {"x": torch.ones(2)})
        value = td.to(DEVICE).get(kind)
        td = TensorDict(batch_size=[2]).set("y", value, valid=valid)
        assert td.valid("y", per="row").device == DEVICE
        joined = tdinterop.cat([td, td.to(DEVICE)])
        assert joined.valid("y", per="row").tolist() == [True, False, True, False]

    def test_a_mask_from_the_device_goes_to_data_on_the_cpu(self):
        td = TensorDict(batch_size=[2]).set("y", [1, 2], valid=T([True, False], device=DEVICE))
        assert (td.valid("y").device, td.decode("y")) == (CPU, [1, None])

    def test_a_first_null_gets_its_mask_there(self):
        td = TensorDict(y=T([1, 2]), batch_size=[2]).to(DEVICE)
        td[1:] = TensorDict(batch_size=[1]).set("y", [7], valid=[False])
        assert (td.valid("y").device, td.decode("y")) == (DEVICE, [1, None])

    def test_those_of_strings_are_on_the_containers_device(self):
        td = TensorDict(x=torch.ones(2), name=["a", "b"], batch_size=[2]).to(DEVICE)
        assert (td["x"] * td.valid("name")).tolist() == [1, 1]
        assert (td["x"] * (td == td[[0, 0]])["name"]).tolist() == [1, 0]

    def test_that_of_padding_is_beside_the_rows(self):
        ragged = make(IDS).to(DEVICE)["ragged"]
        assert (ragged.padded().device, ragged.mask().device) == (DEVICE, DEVICE)
        assert torch.equal(ragged.mask().cpu(), make(IDS)["ragged"].mask())

    def test_joins_unite_labels(self):
        first = TensorDict(batch_size=[2], device=DEVICE).set("c", [1, -1], spec=LETTERS)
        second = first.copy().set("c", [0, 1], spec=LETTERS.replace(labels="ca"))
        assert tdinterop.cat([first, second]).decode("c") == ["b", None, "c", "a"]


def table():
    td = TensorDict(
        n=T([1, 2]),
        byte=T([1, 2], dtype=torch.uint8),
        half=T([1, 2], dtype=torch.float16),
        ragged=RaggedTensor.from_list([torch.ones(1).half(), torch.ones(2).half()]),
        name=["a", "b"],
        batch_size=[2],
    )
    return td.set("code", [0, 1], spec=LETTERS)


def codes(values, labels):
    spec = LETTERS.replace(labels=labels)
    return TensorDict(batch_size=[2]).set("code", values, spec=spec)


ALL, BIG = slice(None), T([1.0, 1e6])
MISTAKES = {
    "a float overflows": lambda td, put: written(td, ALL, {"n": T([7, 7]), "half": put(BIG)}),
    "an int overflows a float": lambda td, put: written(td, ALL, {"half": put(BIG.long())}),
    "in set_": lambda td, put: td.set_("half", put(BIG)),
    "in update_": lambda td, put: td.update_({"n": put(T([7, 7])), "half": put(BIG)}),
    "in ragged rows": lambda td, put: written(td, 1, {"ragged": put(BIG)}),
    "in a fill": lambda td, put: td.masked_fill_(put(T([True, False])), 1e6),
    "in padding": lambda td, put: td["ragged"].padded(1e6),
    "an int overflows": lambda td, put: written(td, ALL, {"byte": put(T([1, 256]))}),
    "a negative byte": lambda td, put: written(td, ALL, {"byte": put(T([1, -1]))}),
    "a fraction": lambda td, put: written(td, ALL, {"n": put(T([1, 1.5]))}),
    "a high code": lambda td, put: td.set("code", put(T([0, 2])), spec=LETTERS),
    "a low code": lambda td, put: td.set("code", put(T([0, -2])), spec=LETTERS),
    "an unknown label": lambda td, put: written(td, ALL, put(codes([0, 1], "az"))),
    "like": lambda td, put: put(TensorDict(code=T([0, 2]), batch_size=[2])).like(td),
    "write past the end": lambda td, put: written(td, put(T([0, 2])), td.flip(0)),
    "write before the start": lambda td, put: written(td, put(T([0, -3])), td.flip(0)),
    "fill past the end": lambda td, put: written(td.select("n"), put(T([0, 2])), 0),
    "a short mask": lambda td, put: td[put(T([True]))],
    "read past the end": lambda td, put: td[put(T([0, 2]))],
    "read no entries": lambda td, put: td.empty()[put(T([2]))],
    "read by index_select": lambda td, put: td.index_select(0, put(T([2]))),
    "read by gather": lambda td, put: td.gather(0, put(T([2]))),
}


def outcome(name, td, put):
    try:
        MISTAKES[name](td, put)
    except (RuntimeError, IndexError, ValueError) as error:
        return type(error), str(error)
    return None


@each_side
@pytest.mark.parametrize("name", MISTAKES)
def test_what_the_cpu_refuses_is_refused_alike_and_changes_nothing(name, side):
    if name.startswith("read") and torch.device(side).type == "cuda":
        pytest.skip("CUDA refuses such a read by an assertion, which ends the process's use of it.")
    expected, td = outcome(name, table(), lambda value: value), table().to(DEVICE)
    assert expected is not None
    assert outcome(name, td, lambda value: value.to(side)) == expected
    assert_close(td.cpu(), table())
