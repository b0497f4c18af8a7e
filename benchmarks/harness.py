"""Times contenders side by side and prints their ratios."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

ROUNDS = 15
ROUND_SECONDS = 0.02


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


@dataclass
class Figure:
    """A measurement that is no ratio."""

    name: str
    value: float
    unit: str
    limit: float | None = None


def measure(case: Case) -> dict[str, float]:
    """Each contender's best seconds a call. They take turns, so that noise hits all alike."""
    contenders = {"ours": case.ours, **case.others}
    if case.check is not None:
        for other in case.others.values():
            case.check(case.ours(), other())
    calls = {name: _calls_a_round(fn) for name, fn in contenders.items()}
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(case.rounds):
        for name, fn in contenders.items():
            best[name] = min(best[name], _time(fn, calls[name]))
    return best


def _calls_a_round(fn: Callable[[], object]) -> int:
    once = _time(fn, 1)
    return 1 if once > 10 * ROUND_SECONDS else max(1, int(ROUND_SECONDS / _time(fn, 2)))


def _time(fn: Callable[[], object], calls: int) -> float:
    gc.collect()
    start = time.perf_counter()
    for _ in range(calls):
        fn()
    return (time.perf_counter() - start) / calls


def report(title: str, items: Iterable[Case | Figure]) -> None:
    print(f"\n{title}")
    for item in items:
        if isinstance(item, Figure):
            verdict = "" if item.limit is None else _verdict(item.value, item.limit, item.limit)
            print(f"  {item.name:<36}{item.value:>9.3g} {item.unit:<3}{verdict}", flush=True)
            continue
        seconds = measure(item)
        cells = [_ratio(item, name, seconds["ours"] / seconds[name]) for name in item.others]
        line = f"  {item.name:<36}{_duration(seconds['ours'])}  {''.join(cells)}"
        print(line.rstrip(), flush=True)


def _ratio(case: Case, name: str, ratio: float) -> str:
    target = case.targets.get(name)
    if ratio < 0.8 if target is None else target < 1:
        text, goal = f"{1 / ratio:.1f}x faster than {name}", target and f"{1 / target:.3g}"
    else:
        text, goal = f"{ratio:.2f}x the time of {name}", target
    return f"{text + ('' if target is None else _verdict(ratio, target, goal)):<58}"


def _verdict(value: float, limit: float, shown: object) -> str:
    return f" (target {shown}: {'met' if value <= limit else 'MISSED'})"


def _duration(seconds: float) -> str:
    scale, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms")
    return f"{seconds * scale:>9.1f} {unit}"
