"""One rule unites the types of parts; a template fixes them; casts are exact or loud."""

import datetime as dt
import itertools
import math
import pickle
import warnings
from decimal import Decimal

import numpy as np
import pytest
import torch

import tdinterop
from tdinterop import Collator, Column, Spec, TensorClass, TensorDict, cat, collate
from tdinterop.testing import assert_close

T = torch.tensor
DAY, NOON = dt.datetime(2020, 1, 1), dt.datetime(2020, 1, 2, 13)
PANDAS = Spec(source={"pandas": {}})


def part(value):
    return TensorDict(v=value, batch_size=[len(value)])


def coded(values, logical="categorical", **fields):
    spec = Spec(logical, **fields)
    return Column(spec.encode(values), spec=spec)


def null(count=1):
    return Column(objects=[None] * count, valid_rows=[False] * count)


NULL_INT = Column(T([0]), valid_rows=[False])
# The parts, what their rows must read as, and the dtype.
RULE = {
    "ints widen": ([T([1], dtype=torch.uint8), T([-1], dtype=torch.int8)], [1, -1], torch.int16),
    "unsigned": (
        [T([2**31], dtype=torch.uint32), T([-1], dtype=torch.int8)],
        [2**31, -1],
        torch.int64,
    ),
    "small ints": ([T([3]), T([0.5])], [3, 0.5], torch.float32),
    "ids": ([T([20_000_001]), T([0.5]), T([1])], [20_000_001, 0.5, 1], torch.float64),
    "bools": ([T([True]), T([7])], [1, 7], torch.int64),
    "with nulls": (
        [Column(T([1, 0]), valid_rows=[True, False]), T([2.5])],
        [1, None, 2.5],
        torch.float32,
    ),
    "null and int": ([null(), T([2**60 + 1])], [None, 2**60 + 1], torch.int64),
    "null and text": ([NULL_INT, ["x"]], [None, "x"], None),
    "nan and text": ([T([math.nan]), ["x"]], [None, "x"], None),
    "nan and bool": ([T([math.nan]), T([True])], [None, True], torch.bool),
    "null and rows": ([NULL_INT, torch.ones(1, 2)], [None, [1, 1]], torch.float32),
    "null and ragged": ([null(), [T([1]), T([2, 3])]], [None, [1], [2, 3]], torch.int64),
    "null and labels": ([T([math.nan]), coded("a", labels="a")], [None, "a"], torch.int64),
    "only nulls": ([null(), NULL_INT, T([0.0])[:0]], [None, None], torch.int64),
    "empty lists": ([torch.ones(1, 0), T([[1, 2]]), null()], [[], [1, 2], None], torch.int64),
    "empty lists of text": ([torch.ones(1, 0), [["a"]]], [[], ["a"]], None),
    "bools as objects": (
        [Column(objects=[True, None], valid_rows=[True, False]), T([False])],
        [True, None, False],
        torch.bool,
    ),
    "dates and times": (
        [
            coded([DAY], "datetime", unit="D"),
            coded([NOON, None], "datetime", unit="s"),
            [DAY.date()],
        ],
        [DAY, NOON, None, DAY],
        torch.int64,
    ),
    "decimals": (
        [coded([1.5], "decimal", scale=1), coded([-0.25], "decimal", scale=2)],
        [Decimal("1.5"), Decimal("-0.25")],
        torch.int64,
    ),
    "labels": (
        [coded("b", labels="ab"), coded("c", labels="c"), coded("a", labels="ca")],
        list("bca"),
        torch.int64,
    ),
    "labels and text": ([coded("b", labels="ab"), ["z"]], ["b", "z"], None),
    "pandas": ([T([10001]), Column(objects=["K1A"], spec=PANDAS)], [10001, "K1A"], None),
}


@pytest.mark.parametrize("name", RULE)
def test_parts_join_in_any_order_in_memory_and_in_a_stream(name, tmp_path):
    values, expected, dtype = RULE[name]
    parts = list(map(part, values))
    ends = list(itertools.accumulate(map(len, parts)))
    rows = [expected[end - len(each) : end] for each, end in zip(parts, ends, strict=True)]
    for order in itertools.permutations(range(len(parts))):
        joined = cat([parts[at] for at in order], uneven="ragged")
        tdinterop.save_batches([parts[at] for at in order], tmp_path / "rows", progress=False)
        for result in (joined, tdinterop.load(tmp_path / "rows")):
            assert result.decode("v") == [row for at in order for row in rows[at]]
            assert result.column("v").dtype == dtype


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (T([10001]), ["00501"], "int64.*str"),
        (T([2**53 + 1]), T([0.5]), "no float can hold"),
        (T([2**63], dtype=torch.uint64), T([1]), "can hold"),
        (coded([DAY], "datetime", unit="s"), T([1]), r"datetime\[s\].*int64|int64.*datetime\[s\]"),
        (
            coded(["9000-01-01"], "datetime", unit="D"),
            coded([DAY], "datetime", unit="ns"),
            "exactly",
        ),
        (T([1]), torch.ones(1, 0), "empty lists"),
        (T([1]), [None], 'missing="null"'),
    ],
)
def test_what_cannot_be_united_is_refused_in_any_order(first, second, message):
    for pair in itertools.permutations([first, second]):
        with pytest.raises(RuntimeError, match=f"entry 'v'.*({message})"):
            cat(map(part, pair))


def test_empty_rows_keep_their_other_dims():
    batch = collate([{"masks": torch.ones(n, 2, size).bool()} for n, size in [(1, 3), (0, 4)]])
    assert [row.shape for row in batch["masks"].unbind()] == [(1, 2, 3), (0, 2, 4)]


def test_metadata_that_all_share_is_kept_and_units_must_agree():
    def described(day, **attrs):
        source = {"mine": {"day": day, "kind": "a"}}
        return part(
            Column(T([1.0]), spec=Spec(attrs={"day": day, "by": "x", **attrs}, source=source))
        )

    spec = cat([described(1, units="K"), described(2)]).spec("v")
    assert spec == Spec(attrs={"by": "x", "units": "K"}, source={"mine": {"kind": "a"}})
    for parts in itertools.permutations(
        [described(1, units="K"), described(1), described(1, units="C")]
    ):
        with pytest.raises(RuntimeError, match="units"):
            cat(parts)


def test_a_stream_whose_types_keep_widening_is_converted_once(tmp_path):
    values = [null(2), T([True]), T([20_000_001]), T([3]), T([0.5]), null(), T([4])]
    tdinterop.save_batches(map(part, values), tmp_path / "rows", progress=False)
    assert_close(tdinterop.load(tmp_path / "rows"), cat(map(part, values)))


SAMPLES = [
    {"x": 1, "image": torch.ones(2, 2), "info": {"lives": 3, "name": "a"}},
    {"x": None, "image": None, "tag": "t"},
    {"image": torch.ones(2, 2), "info": None, "tag": None},
]
ROWS = [
    {"x": 1, "image": [[1, 1]] * 2, "info": {"lives": 3, "name": "a"}, "tag": None},
    {"x": None, "image": None, "info": None, "tag": "t"},
    {"x": None, "image": [[1, 1]] * 2, "info": None, "tag": None},
]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_missing_entries_become_nulls_when_asked(order):
    samples = [SAMPLES[at] for at in order]
    rows = list(map(TensorDict, samples))
    joins = [
        lambda **options: Collator(**options)(samples),
        lambda **options: tdinterop.stack(rows, **options),
        lambda **options: tdinterop.lazy_stack(rows, **options),
        lambda **options: cat([row[None] for row in rows], **options),
    ]
    for join in joins:
        batch = join(missing="null")
        assert batch.decode() == [ROWS[at] for at in order]
        assert (batch["x"].dtype, batch["image"].shape) == (torch.int64, (3, 2, 2))
        assert batch.valid("tag").tolist() == [at == 1 for at in order]
        with pytest.raises(RuntimeError, match='missing="null"'):
            join()


def test_a_missing_row_is_all_padding():
    collator = Collator(pad={"ids": -1}, mask={"ids": "real"}, missing="null")
    batch = pickle.loads(pickle.dumps(collator))([{"ids": [1, 2]}, {"ids": None}, {}])
    assert batch["ids"].tolist() == [[1, 2], [-1, -1], [-1, -1]]
    assert batch["real"].sum(1).tolist() == [2, 0, 0]


class Row(TensorClass):
    pet: torch.Tensor
    age: torch.Tensor
    x: torch.Tensor
    born: torch.Tensor
    tokens: torch.Tensor
    note: str


def schema():
    columns = {"pet": coded(["cat"], labels=["cat", "dog"]), "age": T([1], dtype=torch.int16)}
    columns |= {"x": torch.ones(1, 2), "born": coded([DAY], "datetime", unit="s")}
    return Row(**columns, tokens=[T([1])], note=["n"], batch_size=[1])[:0]


def request(**changes):
    columns = {
        "note": coded("qr", labels="qr"),
        "tokens": T([[1], [2]]),
        "born": ["2020-01-01", None],
    }
    columns |= {"x": [T([1.0, 2]).double()] * 2, "age": T([3, math.nan]), "pet": ["dog", None]}
    return TensorDict(columns | changes, batch_size=[2])


def test_conform_gives_the_templates_keys_kinds_types_and_class(tmp_path):
    schema().save(tmp_path / "schema")
    for template in (schema(), tdinterop.load(tmp_path / "schema", into=Row)):
        batch = request().conform(template)
        assert isinstance(batch, Row)
        assert_close(batch[:0], template)
        assert list(batch.keys()) == list(template.keys())
        assert batch.decode() == [
            {"pet": "dog", "age": 3, "x": [1, 2], "born": DAY, "tokens": [1], "note": "q"},
            {"pet": None, "age": None, "x": [1, 2], "born": None, "tokens": [2], "note": "r"},
        ]


def test_conform_shares_all_entries_or_none():
    source = request()
    batch = source.conform(schema())
    assert batch.conform(schema()).x is batch.x
    batch[0] = batch[1]
    assert source["tokens"].tolist() == [[1], [2]]


def test_conform_takes_other_keys_and_labels_when_asked():
    other = request(pet=coded(["fox", "dog"], labels=["fox", "dog"]), user=T([1, 2])).exclude("x")
    options = {"missing": "null", "unknown": "null", "extra": "drop"}
    batch = other.conform(schema(), **options)
    assert (batch.decode("pet"), batch.decode("x"), batch.x.shape) == (
        [None, "dog"],
        [None] * 2,
        (2, 2),
    )
    for name, value in options.items():
        with pytest.raises((KeyError, RuntimeError), match=f'{name}="{value}"'):
            other.conform(schema(), **options | {name: "raise"})


@pytest.mark.parametrize(
    "change",
    [
        {"age": T([1.5, 2])},
        {"age": T([1, 70_000])},
        {"age": ["1", "2"]},
        {"x": T([[20_000_001, 1]] * 2)},
        {"x": torch.ones(2, 3)},
        {"x": [torch.ones(2), torch.ones(1)]},
        {"pet": T([0, 1])},
        {"pet": ["fox", "cat"]},
        {"born": T([0, 1])},
        {"born": coded(["2020-01-01T00:00:00.5", None], "datetime", unit="ms")},
        {"born": coded([DAY, DAY], "datetime", unit="s", zone="UTC")},
        {"tokens": T([1, 2])},
        {"note": T([501, 502])},
    ],
)
def test_conform_changes_no_value(change):
    with pytest.raises(RuntimeError, match=f"conform: entry '{next(iter(change))}'"):
        request(**change).conform(schema())


def test_conform_refuses_other_units():
    kelvin, celsius = (part(Column(T([1.0]), spec=Spec(attrs={"units": u}))) for u in "KC")
    with pytest.raises(RuntimeError, match="units"):
        celsius.conform(kelvin)


INTS = [torch.bool, *(getattr(torch, f"{u}int{n}") for u in ("", "u") for n in (8, 16, 32, 64))]
FLOATS = [torch.half, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
FLOATS += [torch.float8_e4m3fn, torch.float8_e5m2]
NUMBERS = [
    0,
    1,
    2,
    -1,
    200,
    1000,
    70_000,
    2**31,
    2**63,
    2**64 - 1,
    -(2**63),
    0.5,
    1e300,
    math.inf,
    math.nan,
]


def holds(dtype, number):
    """Whether a dtype has a number, or for floats one that it rounds to."""
    if dtype in INTS:
        low, high = (
            (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        )
        return math.isfinite(number) and number == int(number) and low <= number <= high
    if math.isinf(number):
        return dtype != torch.float8_e4m3fn
    return math.isnan(number) or abs(number) <= torch.finfo(dtype).max


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize("source", INTS + FLOATS[:4], ids=str)
def test_a_write_is_exact_or_loud_for_all_dtypes(source):
    for number, target in itertools.product(NUMBERS, INTS + FLOATS):
        if not holds(source, number):
            continue
        new = T([number], dtype=source if source in INTS else torch.float64).to(source)
        number, td = new.item(), part(torch.zeros(1, dtype=target))
        if not holds(target, number):
            with pytest.raises(RuntimeError, match="can hold"):
                td[:] = {"v": new}
            continue
        td[:] = {"v": new}
        stored = td["v"].item() if target in INTS else td["v"].to(torch.complex128).real.item()
        assert stored == (
            number if target in INTS else pytest.approx(float(number), rel=0.13, nan_ok=True)
        )


def test_python_numbers_reach_an_entry_directly():
    td = TensorDict(r=[torch.zeros(n, dtype=torch.float64) for n in (2, 1)], batch_size=[2])
    td.update(ids=torch.zeros(2, dtype=torch.uint64), n=T([0, 0]))
    td[0] = {"r": [1700000000.125, 0.1], "ids": 2**64 - 1}
    td[1:] = {"r": [[0.3, 0.7]], "ids": [2**63]}
    td[:] = {"n": [2**53 + 1, 2.0]}
    assert td.decode("r") == [[1700000000.125, 0.1], [0.3, 0.7]]
    assert (td.decode("ids"), td.decode("n")) == ([2**64 - 1, 2**63], [2**53 + 1, 2])


def test_values_with_a_meaning_are_written_by_it_or_refused():
    td = TensorDict(
        t=coded([DAY], "datetime", unit="s"), d=coded([1], "decimal", scale=2), batch_size=[1]
    )
    td.update(c=coded([1], labels=[1, 2, 3]), x=T([1.0]))
    td[0] = {"t": "2020-01-02T13:00", "d": Decimal("2.5"), "c": T(2), "x": None}
    assert td.decode() == [{"t": NOON, "d": Decimal("2.5"), "c": 3, "x": None}]
    for key in "dc":
        with pytest.raises(TypeError, match="could be the"):
            td[0] = {key: 2}
    with pytest.raises(TypeError, match="stored integers"):
        td[td.column("c") == td["c"][0]]


@pytest.mark.parametrize(
    "make", [lambda v: collate([{"t": v}] * 2), lambda v: TensorDict(t=[0.5, v])]
)
def test_python_floats_stay_float32_but_not_in_silence(make):
    with pytest.raises(RuntimeError, match="too large"):
        make(1e300)
    with pytest.warns(UserWarning, match=r"Collator\(dtypes=") as caught:
        assert make(1700000001.0)["t"].dtype == torch.float32
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        for harmless in (0.1, -1e9, 1e30, math.inf, math.nan):
            make(harmless)


@pytest.mark.filterwarnings("error")
def test_a_collator_gives_python_numbers_their_dtype():
    samples = [
        {"t": 1700000001.5, "a": {"r": [0.1]}, "n": T(1)},
        {"t": 2, "a": {"r": [0.2, 3]}, "n": T(2)},
    ]
    dtypes = {"t": torch.float64, ("a", "r"): torch.float64, "n": torch.int8}
    batch = Collator(pad={("a", "r"): 0}, dtypes=dtypes)(samples)
    assert (batch["t"].tolist(), batch["a", "r"].tolist()) == (
        [1700000001.5, 2],
        [[0.1, 0], [0.2, 3]],
    )
    assert batch["n"].dtype == torch.int8
    with pytest.raises(RuntimeError, match=r"'t'.*can hold"):
        Collator(dtypes={"t": torch.int64})(samples)


def test_ids_are_not_cast_to_half_precision_in_silence():
    td = TensorDict(ids=T([1]), x=T([1.0]), batch_size=[1])
    for cast in (td.half, td.bfloat16):
        with pytest.warns(UserWarning, match="'ids'.*floats_only"):
            cast()
    with warnings.catch_warnings(action="error"):
        assert td.to(torch.half, floats_only=True)["ids"].dtype == torch.int64


@pytest.mark.parametrize("skip_nulls", [False, True])
def test_statistics_of_large_integers_are_right_or_warn(skip_nulls):
    td = part(Column(T([1700000001, 1700000002, 1700000006]), valid_rows=[True] * 3))
    assert td.var(0, skip_nulls=skip_nulls)["v"] == 7
    with pytest.warns(UserWarning, match=r"double\(\)"):
        td.mean(0, skip_nulls=skip_nulls)


def test_samples_may_hold_times():
    times = [np.datetime64("2020-01-01"), np.datetime64("2020-01-02T13", "h"), np.datetime64("NaT")]
    batch = collate([{"t": time, "span": np.timedelta64(2, "m"), "own": DAY} for time in times])
    assert batch.decode("t") == [DAY, NOON, None]
    assert (batch.decode("span")[0], batch.decode("own")[0]) == (dt.timedelta(minutes=2), DAY)


def test_a_state_dict_of_other_labels_is_refused():
    first, second = part(coded("xy", labels="xy")), part(coded("yz", labels="yz"))
    with pytest.raises(RuntimeError, match=r"'v'.*other labels"):
        second.load_state_dict(pickle.loads(pickle.dumps(first.state_dict())))
    assert first.flip(0).load_state_dict(first.state_dict()).decode("v") == ["x", "y"]


def test_numbers_kept_as_objects_are_not_passed_over():
    for use in (lambda td: td.fill_nulls(0), lambda td: td.mean(0, skip_nulls=True)):
        with pytest.raises(TypeError, match="valid=mask"):
            use(part([1.0, None]))


def test_none_in_a_list_that_is_written_is_a_null():
    td = TensorDict(x=torch.ones(2).double(), y=torch.ones(2, 2).long(), batch_size=[2])
    td[:] = {"x": [0.1, None], "y": [[2**53 + 1, None], [3, 4]]}
    assert td.decode() == [{"x": 0.1, "y": [2**53 + 1, None]}, {"x": None, "y": [3, 4]}]
