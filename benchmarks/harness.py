"""Times contenders side by side, and reports their ratios."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import torch

ROUNDS = 15
ROUND_SECONDS = 0.01


@dataclass
class Case:
    """One piece of work, done by `ours` and by each of `others`."""

    name: str
    ours: Callable[[], object]
    others: dict[str, Callable[[], object]] = field(default_factory=dict)
    # For a contender, the greatest acceptable ratio of our time to its time.
    targets: dict[str, float] = field(default_factory=dict)
    # Checks that our result (first) equals a contender's (second).
    check: Callable[[object, object], None] | None = None
    rounds: int = ROUNDS
    clock: Callable[[], float] = time.perf_counter
    seconds: dict[str, float] = field(default_factory=dict)  # Filled in by `measure`.


@dataclass
class Figure:
    """A measurement that is no ratio of two contenders' times."""

    name: str
    value: float
    unit: str
    limit: float | None = None
    least: float | None = None


def same(ours, theirs):
    """The usual check: equal tensors in like mappings and sequences."""
    if isinstance(ours, torch.Tensor):
        torch.testing.assert_close(ours, theirs)
    elif isinstance(ours, (tuple, list)):
        for pair in zip(ours, theirs, strict=True):
            same(*pair)
    elif hasattr(ours, "keys"):
        assert set(ours.keys()) == set(theirs.keys())
        for key, value in ours.items():
            same(value, theirs.get(key))
    else:
        assert ours == theirs


def measure(case: Case) -> dict[str, float]:
    """Each contender's best seconds a call. They take turns, so that noise hits all alike."""
    contenders = {"ours": case.ours, **case.others}
    if case.check is not None:
        for other in case.others.values():
            case.check(case.ours(), other())
    calls = {name: _calls_a_round(fn) for name, fn in contenders.items()}
    best = case.seconds = dict.fromkeys(contenders, float("inf"))
    for _ in range(case.rounds):
        for name, fn in contenders.items():
            best[name] = min(best[name], _time(fn, calls[name], case.clock))
    return best


def _calls_a_round(fn: Callable[[], object]) -> int:
    once = _time(fn, 1)
    return 1 if once > 10 * ROUND_SECONDS else max(1, int(ROUND_SECONDS / _time(fn, 3)))


def _time(fn: Callable[[], object], calls: int, clock=time.perf_counter) -> float:
    gc.collect()
    start = clock()
    for _ in range(calls):
        fn()
    return (clock() - start) / calls


def results(items: Iterable[Case | Figure]) -> Iterator[dict]:
    """A record for each figure, and for each contender of each case."""
    for item in items:
        if isinstance(item, Figure):
            target = item.least if item.limit is None else item.limit
            met = item.value >= (item.least or 0) if item.limit is None else item.value <= target
            record = {"name": item.name, "value": item.value, "unit": item.unit}
            yield record | {"target": target, "met": None if target is None else bool(met)}
            continue
        seconds = measure(item)
        for name in item.others:
            ratio, target = seconds["ours"] / seconds[name], item.targets.get(name)
            yield {
                "name": item.name,
                "against": name,
                "seconds": seconds["ours"],
                "ratio": ratio,
                "target": target,
                "met": None if target is None else ratio <= target,
            }


def to_line(record: dict) -> str:
    """One row of the table."""
    target = record["target"]
    if "ratio" not in record:
        text = f"{record['value']:>9.3g} {record['unit']}"
    else:
        ratio, seconds = record["ratio"], record["seconds"]
        text = f"{seconds * 1e6:>9.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:>9.1f} ms"
        if ratio < 1 if target is None else target <= 1:
            text += f"  {1 / ratio:.2f}x the speed of {record['against']}"
            target = target and 1 / target
        else:
            text += f"  {ratio:.2f}x the time of {record['against']}"
    verdict = (
        "" if target is None else f"target {target:.3g}: {'met' if record['met'] else 'MISSED'}"
    )
    return f"  {record['name']:<48}{text:<58}{verdict}".rstrip()
