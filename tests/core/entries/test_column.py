"""One view of any leaf, and comparing it by what its values mean."""

import collections
import dataclasses
import datetime as dt
import itertools
import operator
import pickle
import zoneinfo
from decimal import Decimal

import numpy as np
import pytest
import torch

import tdinterop
from tdinterop import Column, NonTensorData, NonTensorStack, Spec, TensorDict, UnbatchedTensor
from tdinterop.testing import assert_close

T = torch.tensor
OPERATORS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
PARIS = zoneinfo.ZoneInfo("Europe/Paris")


def coded(spec, values):
    return Column(spec.encode(values), spec=spec)


def test_a_column_is_made_again_from_its_parts():
    td = TensorDict(batch_size=[3])
    items = tdinterop.RaggedTensor.from_list([T([True, False]), T([True]), T([True])])
    td.set("r", [[1, 2], [3], [4]], valid=(T([True, False, True]), items))
    own = td.column("r")
    assert (own.values.tolist(), own.sizes.tolist()) == ([1, 0, 0, 4], [[2], [1], [1]])
    assert own.valid_items.tolist() == [True, False, False, True]
    assert (own.shape, own.is_ragged, own.has_nulls, own.has_null_items) == ((3, None), *[True] * 3)
    again = Column(
        own.values, sizes=own.sizes, valid_rows=own.valid_rows, valid_items=own.valid_items
    )
    assert again.tolist() == own.tolist() == [[1, None], None, [4]]
    assert pickle.loads(pickle.dumps(own)).tolist() == own.tolist()
    assert own.replace(own.values * 2.0).tolist() == [[2, None], None, [8]]


def test_whole_batch_columns_and_objects():
    weights = Column(torch.ones(5), follows_rows=False)
    config = Column(objects=[[1, 2]], follows_rows=False)
    grid = Column(objects=[1, 2, 3, 4], batch_size=[2, 2])
    expected = TensorDict(
        w=UnbatchedTensor(torch.ones(5)), c=NonTensorData([1, 2]), batch_size=[2, 2]
    )
    expected["g"] = NonTensorStack.from_list([[1, 2], [3, 4]], [2, 2])
    assert_close(TensorDict(w=weights, c=config, g=grid, batch_size=[2, 2]), expected)


@pytest.mark.parametrize(
    "parts",
    [
        {"values": T([1, 2]), "sizes": [[3]]},
        {"values": T([1, 2]), "sizes": [1, 1]},
        {"values": T([1, 2]), "sizes": [[3], [-1]]},
        {"values": T([1, 2]), "valid_rows": [True]},
        {"values": T([1, 2]), "valid_rows": [1, 0]},
        {"values": T([1, 2]), "valid_items": [True]},
        {"values": T([1, 2]), "spec": Spec("categorical", labels="a")},
        {"objects": ["a"], "batch_size": [2]},
    ],
)
def test_parts_that_do_not_fit_are_refused(parts):
    with pytest.raises(RuntimeError, match="expected"):
        Column(**parts)


DAYS = [dt.datetime(2024, 1, 1), dt.datetime(2024, 1, 2, 12), None, dt.datetime(1960, 1, 1)]
ZONED = [day and day.replace(tzinfo=PARIS) for day in DAYS]
PRICES = [Decimal("1.10"), Decimal("-2.25"), None, Decimal(0)]
SPANS = [dt.timedelta(seconds=1), dt.timedelta(days=-1), None, dt.timedelta(0)]
MASK = [True, True, False, True]
SIZES = Spec("categorical", labels=["a", "b", "c"], ordered=True)
HALF = dt.timedelta(milliseconds=500)
# A column, its values, and operands, each with the Python value that it means.
MEANINGS = {
    "strings": (Column(objects=["b", "a", None, ""]), ["b", "a", None, ""], [("a", "a")]),
    "masked strings": (
        Column(objects=list("bacd"), valid_rows=MASK),
        ["b", "a", None, "d"],
        [("c", "c")],
    ),
    "labels": (coded(SIZES, ["b", "a", None, "c"]), ["b", "a", None, "c"], [(np.str_("b"), "b")]),
    "times": (
        coded(Spec("datetime", unit="s"), DAYS),
        DAYS,
        [
            ("2024-01-02T12:00", DAYS[1]),
            ("2024-01", DAYS[0]),
            (dt.date(2024, 1, 1), DAYS[0]),
            (np.datetime64("2024-01-02T12", "h"), DAYS[1]),
            (DAYS[3] + HALF, DAYS[3] + HALF),
        ],
    ),
    "far times": (
        coded(Spec("datetime", unit="ns"), DAYS),
        DAYS,
        [("9000-01-01", dt.datetime(9000, 1, 1))],
    ),
    "zoned times": (
        coded(Spec("datetime", unit="us", zone="Europe/Paris"), ZONED),
        ZONED,
        [("2024-01-02T12:00", ZONED[1]), ("2024-01-02T11:00Z", ZONED[1]), (ZONED[0], ZONED[0])],
    ),
    "times as objects": (Column(objects=DAYS), DAYS, [("2024-01-02T12:00", DAYS[1])]),
    "durations": (
        coded(Spec("duration", unit="s"), SPANS),
        SPANS,
        [(HALF, HALF), (np.timedelta64(1, "s"), SPANS[0])],
    ),
    "decimals": (
        Column(T([110, -225, 0, 0]), spec=Spec("decimal", scale=2), valid_rows=MASK),
        PRICES,
        [(1.1, PRICES[0]), (Decimal("1.105"), Decimal("1.105")), (0, 0)],
    ),
    "ids": (
        Column(T([2**53 + 1, 2**24 + 1, 0, -1]), valid_rows=MASK),
        [2**53 + 1, 2**24 + 1, None, -1],
        [(n, n) for n in (2.0**53, 2.0**24, 0, -0.5, 2**70, float("inf"), float("nan"))],
    ),
    "bytes": (
        Column(T([0, 255], dtype=torch.uint8)),
        [0, 255],
        [(256, 256), (-1, -1), (T(255), 255)],
    ),
    "floats": (
        Column(T([0.5, 2, 0, 1]), valid_rows=MASK),
        [0.5, 2, None, 1],
        [(Decimal("0.5"), 0.5)],
    ),
}


@pytest.mark.parametrize("name", MEANINGS)
def test_a_column_compares_as_its_python_values_do_and_a_null_never(name):
    column, values, operands = MEANINGS[name]
    for op, (operand, meaning) in itertools.product(OPERATORS, operands):
        expected = [value is not None and op(value, meaning) for value in values]
        assert op(column, operand).tolist() == expected, (op, operand)
    given, meanings = zip(*operands, strict=True)
    assert column.isin(given).tolist() == [v is not None and v in meanings for v in values]
    assert not column.isin([]).any()
    other = TensorDict(x=column, batch_size=[len(values)]).roll(1).column("x")
    for op in OPERATORS:
        pairs = zip(values, [values[-1], *values[:-1]], strict=True)
        assert op(column, other).tolist() == [None not in pair and op(*pair) for pair in pairs]


def test_columns_compare_across_labels_units_and_kinds():
    first = coded(Spec("categorical", labels="ab"), "aab")
    assert (first == coded(Spec("categorical", labels="cba"), "acb")).tolist() == [
        True,
        False,
        True,
    ]
    assert (Column(objects=list("abb")) != first).tolist() == [False, True, False]
    days = coded(Spec("datetime", unit="D"), ["2024-01-02", "2024-01-02", "1960-01-01"])
    times = coded(
        Spec("datetime", unit="ns"), ["2024-01-02", "2024-01-02T01:00", "1959-12-31T23:00"]
    )
    assert (days == times).tolist() == [True, False, False]
    assert (days < times).tolist() == (times > days).tolist() == [False, True, False]


def test_ragged_labels_compare_item_by_item():
    tags = Column(T([0, 1, -1, 1]), sizes=[[3], [0], [1]], spec=Spec("categorical", labels="ab"))
    assert (tags != "a").tolist() == [[False, True, False], [], [True]]


@pytest.mark.parametrize(
    ("compare", "error", "message"),
    [
        (lambda: MEANINGS["labels"][0] == "z", RuntimeError, r"\['a', 'b', 'c'\], got 'z'"),
        (lambda: MEANINGS["labels"][0].isin(["a", 0]), RuntimeError, "got 0"),
        (lambda: coded(Spec("categorical", labels="ab"), "a") < "b", TypeError, "no order"),
        (lambda: MEANINGS["strings"][0] == 501, TypeError, "holds str"),
        (lambda: MEANINGS["strings"][0] == ["a"], TypeError, "isin"),
        (lambda: MEANINGS["strings"][0].isin("ab"), TypeError, "list of values"),
        (lambda: MEANINGS["ids"][0] == "1", TypeError, "numbers"),
        (lambda: operator.eq(MEANINGS["ids"][0], None), TypeError, "valid_rows"),
        (lambda: MEANINGS["times"][0] > 5, TypeError, "datetime"),
        (lambda: MEANINGS["times"][0] > "1/2/2024", TypeError, "ISO"),
        (lambda: MEANINGS["times"][0] > ZONED[0], ValueError, "no zone"),
        (lambda: MEANINGS["zoned times"][0] > "2024-10-27T02:30", ValueError, "twice"),
        (lambda: bool(MEANINGS["ids"][0]), RuntimeError, "truth"),
        (lambda: np.asarray(MEANINGS["ids"][0]), TypeError, "nulls"),
    ],
)
def test_a_comparison_that_could_only_mislead_is_refused(compare, error, message):
    with pytest.raises(error, match=message):
        compare()


@pytest.mark.parametrize("flag", [True, False, np.True_])
def test_a_python_bool_chooses_no_rows(flag):
    td = TensorDict(x=torch.ones(2), r=[[1], [2, 3]], batch_size=[2])
    uses = [lambda: td[flag], lambda: td.__setitem__(flag, 0), lambda: td["r"][flag]]
    for use in [*uses, lambda: td.masked_fill(flag, 0), lambda: td.where(flag, td)]:
        with pytest.raises(TypeError, match=r"td.column\(key\) == value"):
            use()


def test_wrappers_compare_and_convert_by_their_values():
    td = TensorDict(
        s=["a", "b"], done=UnbatchedTensor(T(False)), off=NonTensorData(0), batch_size=[2]
    )
    copy = td.clone()
    assert td.get("s") == copy.get("s") != td.flip(0).get("s")
    assert td.get("done") == copy.get("done")
    assert not td.get("done")
    assert not td.get("off")
    assert np.asarray(td.get("done")).dtype == bool
    assert np.asarray(td.get("s")).tolist() == ["a", "b"]
    for mistake in (lambda: np.asarray(td.get("off")), lambda: td.get("s") == "a"):
        with pytest.raises(TypeError):
            mistake()
    assert NonTensorStack.from_list([NonTensorData("a")]).tolist() == ["a"]


def test_labels_are_written_by_name_and_codes_are_checked():
    td = TensorDict(c=coded(SIZES, "aaa"), batch_size=[3])
    td[:2] = {"c": ["c", None]}
    with pytest.raises(RuntimeError, match="codes from -1"):
        td[:] = {"c": T([0, 1, 3])}
    assert td.decode("c") == ["c", None, "a"]


@dataclasses.dataclass(frozen=True)
class Pair:
    first: object
    second: object = None


class Sparse:
    def toarray(self):
        raise AssertionError


def wrapped(value):
    array = np.empty((), object)
    array[()] = value
    return array


@pytest.mark.parametrize(
    "value",
    [
        (np.arange(3), np.zeros((3, 2))),
        ({"x": np.arange(3)},),
        (np.ones(1), np.ones(2), np.ones(4)),
        Pair(torch.ones(3)),
        range(3),
        collections.deque("abc"),
        {1: 1, 2: 2, 3: 3}.values(),
        iter([1, 2, 3]),
        wrapped(Sparse()),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_with_rows_is_a_whole_batch_object_only_when_asked(value):
    with pytest.raises((RuntimeError, TypeError), match="NonTensorData"):
        TensorDict(v=value, batch_size=[3])
    with pytest.raises((RuntimeError, TypeError), match="NonTensorData"):
        TensorDict(v=value, x=torch.ones(3)).auto_batch_size_()
    assert TensorDict(v=NonTensorData(value), batch_size=[3])["v"] is value


@pytest.mark.parametrize("value", [(224, 224, 3), (np.ones(2), np.ones(2)), range(5), Pair(3)])
def test_other_values_stay_whole(value):
    assert TensorDict(v=value, batch_size=[3])[[0]]["v"] is value


def test_containers_are_found_and_replaced_in_any_tree():
    td, Point = TensorDict(x=torch.ones(2), batch_size=[2]), collections.namedtuple("Point", "a b")
    plain = [1, 2]
    tree = {"p": Pair(td, plain), "q": [Point(td[:1], "text")]}
    assert list(map(len, tdinterop.find_containers(tree))) == [2, 1]
    lengths = tdinterop.map_containers(len, tree)
    assert lengths == {"p": Pair(2, plain), "q": [Point(1, "text")]}
    assert lengths["p"].second is plain
    assert tree["p"].first is td


def test_cat_makes_uneven_rows_ragged_when_asked():
    parts = [TensorDict(x=torch.ones(2, n), batch_size=[2]) for n in (1, 2)]
    assert tdinterop.cat(parts, uneven="ragged")["x"].lengths.tolist() == [1, 1, 2, 2]
    with pytest.raises(ValueError, match="uneven"):
        tdinterop.cat(parts, uneven="pad")


def test_nan_and_the_widest_integers_compare_by_value():
    floats = Column(T([1, float("nan"), 2]))
    assert (
        (floats != 1).tolist()
        == floats.isin([2, None, float("nan")]).tolist()
        == [False, False, True]
    )
    assert (Column(np.array([1, 2**63 + 1], np.uint64)) > 2**63).tolist() == [False, True]
    assert MEANINGS["labels"][0].isin(Column(objects=["a", None])).tolist() == [
        False,
        True,
        False,
        False,
    ]
    with pytest.raises(ValueError, match="UTC"):
        MEANINGS["zoned times"][0].isin([np.datetime64("2024-01-01")])
    with pytest.raises(TypeError, match="valid_items"):
        Column(np.ma.array([1, 2], mask=[0, 1]))


def test_a_write_through_a_wrapper_reaches_its_nulls():
    td = TensorDict(r=[T([1]), None, None], batch_size=[3])
    td.set("s", ["a", "-", "-"], valid=[True, False, False])
    td["r"][1], td.get("s")[1] = T([5, 6]), "new"
    td["r"][2:][0], td.get("s")[2:][0] = T([7]), "last"
    td.get("s")[0] = None
    assert td.decode("r") == [[1], [5, 6], [7]]
    assert (td.decode("s"), td.valid("s").tolist()) == ([None, "new", "last"], [False, True, True])
