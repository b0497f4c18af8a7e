"""Specs and nulls, through everything but the batch operations, which have their own file."""

import copy
import datetime as dt
import decimal
import io
import pickle

import numpy as np
import pytest
import torch
from described import COLOURS, METRES, TABLE, TIME, check, make
from processes import Processes
from rows import ids_of
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader

import tdinterop
from tdinterop import Collator, Spec, TensorClass, TensorDict, distributed
from tdinterop.testing import assert_close

T, IDS = torch.tensor, ids_of(7)


def column(values, spec=None, valid=None):
    return TensorDict(batch_size=[len(values)]).set("v", values, spec=spec, valid=valid)


def categories(codes, labels, **options):
    return column(codes, Spec("categorical", labels=labels, **options))


def through_torch(td):
    file = io.BytesIO()
    torch.save(td, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "trip",
    [
        lambda td: pickle.loads(pickle.dumps(td)),
        copy.deepcopy,
        through_torch,
        lambda td: td.consolidate(),
        lambda td: torch.cat(list(DataLoader(td, 3, num_workers=1))),
        lambda td: tdinterop.collate(list(td)),
        lambda td: td.clone().detach().contiguous().cpu().share_memory_(),
        lambda td: TensorDict(td).select(*td.keys()).replace(),
        lambda td: TensorDict(n=td, batch_size=[7]).copy()["n"],
        lambda td: td.rename_key_("point", "other").rename_key_("other", "point"),
        lambda td: tree_map(torch.clone, td),
        lambda td: td.apply(torch.clone),
        lambda td: td.new_zeros(7).update_(td),
        lambda td: td.neg().neg(),
        lambda td: td.mul_(2).div_(2, rounding_mode="floor"),
    ],
)
def test_specs_and_nulls_survive(trip):
    back = trip(make(IDS))
    check(back, IDS)
    assert_close(back, make(IDS))


@pytest.mark.parametrize("ids", [T(4), ids_of(0), ids_of(3, 2)], ids=["row", "none", "2d"])
def test_files_keep_them(ids, tmp_path):
    make(ids).save(tmp_path / "file")
    check(tdinterop.load(tmp_path / "file"), ids)
    check(make(ids).memmap(tmp_path / "file"), ids)


def test_a_stream_unites_labels_and_may_meet_its_first_null_late(tmp_path):
    parts = [
        categories([1, 0], "ab").set("n", [1, 2]),
        categories([0, 1], "cb").set("n", [3, 4], valid=[True, False]),
    ]
    tdinterop.save_batches(parts, tmp_path / "file", progress=False)
    td = tdinterop.load(tmp_path / "file")
    assert (td.decode("v"), td.decode("n")) == (list("bacb"), [1, 2, 3, None])


def gathers(rank):
    check(distributed.all_gather(make(IDS.split(4)[rank])), IDS)
    assert distributed.all_gather(categories([0], "ab"[rank])).decode("v") == ["a", "b"]
    total = distributed.all_reduce(make(IDS))
    assert (total.decode("count")[:3], total.decode("colour")[1]) == ([0, None, 4], "green")
    with pytest.raises(RuntimeError, match="nulls"):
        distributed.all_reduce(column([1], valid=[bool(rank)]))


def test_collectives_keep_them():
    with Processes(2) as processes:
        processes.run(gathers)


def test_the_entry_stays_a_plain_tensor_and_masks_are_no_keys():
    td = make(IDS)
    assert {type(td[key]) for key in ("colour", "count")} == {type(td.get("point"))} == {Tensor}
    assert len(td.keys(True, True)) == 8
    assert td[:4].valid("colour").tolist() == [True, True, True, False]
    assert (td.valid("point").shape, td.valid("point", per="row").shape) == ((7, 2), (7,))
    assert td.valid("tokens", per="item")[5].tolist() == [True, True]
    assert (td[:3].has_nulls("colour"), td[:4].has_nulls("colour")) == (False, True)
    assert "categorical i64[]" in repr(td)
    assert "count: i64[]?" in repr(td)
    assert td.to("meta").valid("count").is_meta


def test_a_new_tensor_drops_the_spec_and_written_rows_keep_it():
    td = make(IDS)
    td[1:][::2] = make(T([10, 11, 12]))
    td[[0, 6]] = td[[6, 0]]
    check(td, T([6, 10, 2, 11, 4, 12, 0]))
    td["point"] = td["point"] + 1
    assert (td.spec("point"), td.valid("point").all()) == (None, True)


def test_plain_values_labels_and_none_can_be_written():
    td = make(IDS)
    td[1] = {"count": 5, "colour": "blue", "point": None}
    td[3:5] = 0
    assert td.decode("count")[:5] == [0, 5, 2, 0, 0]
    assert (td.decode("colour")[1], td.decode("point")[1]) == ("blue", None)
    assert td.masked_fill(IDS == 5, 9).decode("count")[5] == 9
    assert td.fill_("count", 1).decode("count") == [1] * 7


def test_a_first_null_gets_a_mask_unless_it_comes_through_a_view():
    td, null = column([1, 2]), column([7], valid=[False])
    with pytest.raises(RuntimeError, match="first null"):
        td[1:][:] = null
    td[1:] = null
    assert td.decode("v") == [1, None]


def test_written_codes_are_recoded_and_unseen_labels_are_refused():
    td = categories([0, 0], "ab")
    td[:] = categories([0, -1], "bz")
    assert td.decode("v") == ["b", None]
    with pytest.raises(RuntimeError, match=r"entry 'v'.*got \['z'\]"):
        td[:] = categories([0, 1], "bz")


def test_numbers_in_other_units_are_not_written_or_relabelled():
    kelvin = column([280.0, 290.0], spec=Spec(attrs={"units": "K"}))
    celsius = column([7.0, 17.0], spec=Spec(attrs={"units": "degC"}))
    with pytest.raises(RuntimeError, match=r"entry 'v'.*units 'K', got 'degC'"):
        kelvin[0] = celsius[0]
    with pytest.raises(RuntimeError, match="units"):
        celsius.like(kelvin)
    kelvin[1:] = column([300.0], spec=Spec(attrs={"units": "K", "sensor": 2}))
    assert (kelvin["v"].tolist(), kelvin.spec("v").attrs) == ([280, 300], {"units": "K"})


def test_casts_and_maths_skip_codes_times_and_coordinates():
    td = make(IDS)
    for result in (td.half(), td * 2.5, td + td, td.clone().zero_(), td.apply(torch.neg)):
        assert_close(*(x.select("colour", "time", "latitude") for x in (result, td)))
    assert list(td.exclude("tokens").sum(0).keys()) == ["count", "point", "struct", "latitude"]


def test_nulls_spread_through_maths_and_their_slots_keep_their_values():
    first, second = (
        column([1, 2, 3], valid=[True, False, True]),
        column([1, 1, 1], valid=[True, True, False]),
    )
    assert ((first + second).decode("v"), (first + 1)["v"].tolist()) == ([2, None, None], [2, 0, 4])
    assert (column([1, 1, 1]) + first).decode("v") == [2, None, 4]
    assert first.float()["v"].isnan().tolist() == [False, True, False]
    assert (first.sum(0).decode("v"), first[::2].sum().decode("v")) == (None, 4)
    assert first.float().apply(torch.nan_to_num).decode("v") == [1, 0, 3]


def test_equality_goes_by_meaning():
    assert (make(IDS) == make(IDS)).all()
    assert (categories([0, 1], "ab") == categories([1, 1], "ba"))["v"].tolist() == [True, False]
    assert (column([0, 0], valid=[True, False]) != column([0, 0]))["v"].tolist() == [False, True]


def test_joins_unite_unordered_labels():
    joined = torch.cat([categories([1, 0], "ab"), categories([0, -1, 1], "cb")])
    assert (joined.decode("v"), joined.spec("v").labels) == (
        ["b", "a", "c", None, "b"],
        tuple("abc"),
    )


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (COLOURS.replace(ordered=True), COLOURS.replace(ordered=True, labels="abc"), "labels"),
        (COLOURS, COLOURS.replace(ordered=True), "ordered"),
        (TIME, TIME.replace(zone="UTC"), "zone"),
        (TIME, TIME.replace(calendar="noleap"), "calendar"),
        (Spec(attrs={"unit": "K"}), Spec(attrs={"unit": "C"}), "attrs"),
        (TIME, None, "no spec"),
    ],
)
def test_joins_refuse_numbers_that_mean_something_else(first, second, message):
    with pytest.raises(RuntimeError, match=f"cat: entry 'v'.*{message}"):
        torch.cat([column([0], first), column([0], second)])


@pytest.mark.parametrize(
    ("spec", "number", "value"),
    [
        (Spec("datetime", unit="ms", zone="+02:00"), 0, dt.datetime(1970, 1, 1, tzinfo=dt.UTC)),
        (Spec("datetime", unit="ns"), 1000, dt.datetime(1970, 1, 1, microsecond=1)),
        (Spec("datetime", unit="ns"), 1, np.datetime64(1, "ns")),
        (Spec("datetime", unit="D"), 1, dt.date(1970, 1, 2)),
        (Spec("duration", unit="s"), -(2**63), None),
        (Spec("duration", unit="s"), 60, dt.timedelta(minutes=1)),
        (Spec("decimal", scale=2), -110, decimal.Decimal("-1.10")),
    ],
)
def test_decoding(spec, number, value):
    (decoded,) = column([number], spec).decode("v")
    assert (type(decoded), decoded) == (type(value), value)


def test_like_gives_predictions_their_specs_and_coordinates():
    td = make(IDS)
    out = TensorDict(colour=IDS % 3, point=torch.ones(7, 2), score=IDS, batch_size=[7]).like(td)
    assert list(out.keys()) == ["colour", "point", "score", "time", "latitude"]
    assert (out.decode("colour")[3], out.spec("point"), out.spec()) == ("red", METRES, TABLE)
    assert out.valid("point").all()
    for wrong, message in [({"colour": IDS / 2}, "int64"), ({"point": torch.ones(7, 3)}, "dims")]:
        with pytest.raises(RuntimeError, match=f"like: entry.*{message}"):
            TensorDict(wrong, [7]).like(td)
    with pytest.raises(RuntimeError, match="same rows"):
        out[:2].like(td)


def test_a_tensorclass_and_a_collator_keep_them():
    class Row(TensorClass):
        tokens: Tensor
        colour: Tensor

    td = make(IDS).select("tokens", "colour")
    batch = Collator(pad={"tokens": -1}, into=Row)(list(td))
    assert (batch.decode("colour"), batch.spec()) == (td.decode("colour"), TABLE)
    assert batch.decode("tokens")[:5] == [[-1, -1], [1, -1], [2, 3], [-1, -1], None]


def test_a_spec_is_frozen_hashable_and_shared():
    assert make(IDS)[[1]].spec("colour") is COLOURS
    assert len({METRES, METRES.replace(), pickle.loads(pickle.dumps(METRES))}) == 1
    with pytest.raises(TypeError):
        METRES.attrs["unit"] = "km"
    with pytest.raises(AttributeError):
        METRES.role = "index"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"spec": COLOURS}, "codes from -1"),
        ({"valid": T([1, 0])}, "bools"),
        ({"valid": torch.ones(2, 2).bool()}, "mask with the batch's shape"),
        ({"valid": [True]}, "2 items"),
    ],
)
def test_a_spec_or_mask_that_does_not_fit_changes_nothing(options, message):
    td = column([1, 2])
    with pytest.raises(RuntimeError, match=f"set: entry 'v'.*{message}"):
        td.set("v", [5, 6], **options)
    assert td["v"].tolist() == [1, 2]


def test_nulls_are_not_left_behind():
    with pytest.raises(RuntimeError, match="nulls cannot follow"):
        tree_map(lambda t: t[:2], make(IDS).select("count"))
    with pytest.raises(RuntimeError, match=r"entry 'struct'.*null rows"):
        make(IDS).flatten_keys()


def test_like_does_not_reinterpret_numbers_that_have_a_meaning():
    assert categories([0], "b").like(categories([0], "ab")).decode("v") == ["b"]
    with pytest.raises(RuntimeError, match="unit"):
        column([1], TIME).like(column([1], TIME.replace(unit="ns")))


def test_columns_in_another_order_are_refused():
    first, second = (column([[1.0, 2.0]], Spec(columns=order)) for order in ("xy", "yx"))
    for mix in (first.sub, first.like, first.update_):
        with pytest.raises(RuntimeError, match="columns"):
            mix(second)


def test_an_update_does_not_put_another_index_on_the_rows():
    td = make(IDS)
    with pytest.raises(RuntimeError, match=r"entry 'time'.*indexes differ"):
        td.update(make(IDS.flip(0)).select("count", "time"))
    check(td.update(make(IDS).select("time")), IDS)
    check(td.update(make(IDS + 1)), IDS + 1)


def test_a_part_of_a_struct_with_other_null_rows_is_not_merged():
    td = make(IDS).set(("struct", "more"), IDS)
    with pytest.raises(RuntimeError, match=r"entry 'struct'.*null rows"):
        td.update(make(IDS + 1).select("struct"))
    assert td.update(make(IDS).select("struct")).decode("struct")[1] == {"inner": 1, "more": 1}
