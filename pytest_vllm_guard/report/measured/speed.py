"""Gives each figure of speed its interval, and judges a loss."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean, stdev

from pytest_vllm_guard.live.measurement import ROUNDS, Level, Measurement
from pytest_vllm_guard.report.measured import results
from pytest_vllm_guard.report.plots import Bar, Plot
from pytest_vllm_guard.report.record import Result

SLOWER_PERCENT = 10.0

_STUDENTS_T = 2.571  # for 95% and ROUNDS values
_TINY = 1e-3
# Each has its unit, and whether more of it is better.
_KINDS = {
    "time to first token": ("ms", False),
    "time per token": ("ms", False),
    "throughput": ("tokens/s", True),
    "drafts accepted": ("%", True),
}


@dataclass(frozen=True)
class Figure:
    """Holds a geometric mean and half of its interval, as logarithms."""

    centre: float
    spread: float
    unit: str

    @classmethod
    def of(cls, values: list[float], unit: str) -> Figure:
        logs = [math.log(min(max(each, _TINY), 1e12)) for each in values if not math.isnan(each)]
        logs += [0] * (2 - len(logs))  # only a damaged record has so few
        return cls(fmean(logs), _STUDENTS_T * stdev(logs) / math.sqrt(len(logs)), unit)

    def bar(self, name: str) -> Bar:
        return Bar(name, *(math.exp(self.centre + sign * self.spread) for sign in (0, -1, 1)))

    def __str__(self) -> str:
        bar = self.bar("")
        return f"{bar.value:,.1f} {self.unit} ({bar.low:,.1f} to {bar.high:,.1f})"


def figures_of(measurement: Measurement) -> dict[tuple[str, str], Figure]:
    """The keys are a kind of figure and a level."""
    return {
        (kind, f"{level.concurrency} at once"): Figure.of(values, unit)
        for kind, (unit, _) in _KINDS.items()
        for level in measurement.levels
        if len(values := _values(level, kind)) == ROUNDS
    }


def _values(level: Level, kind: str) -> list[float]:
    rounds = level.rounds
    return {
        "time to first token": [each.first_token_ms for each in rounds],
        "time per token": [each.per_token_ms for each in rounds],
        "throughput": [each.tokens_per_second for each in rounds],
        "drafts accepted": [100 * e.accepted_drafts / e.drafts for e in rounds if e.drafts > 0],
    }[kind]


def plots_of(measurements: dict[str, Measurement]) -> Iterator[Plot]:
    figures = {name: figures_of(each) for name, each in measurements.items()}
    for kind, (unit, more_is_better) in _KINDS.items():
        rows: dict[str, list[Bar]] = {}
        for name, found in figures.items():
            for level in (level for its_kind, level in found if its_kind == kind):
                rows.setdefault(level, []).append(found[kind, level].bar(name.lower()))
        title = f"{kind.capitalize()} ({'more' if more_is_better else 'less'} is better)"
        yield from [Plot(title, unit, rows)] * bool(rows)


def results_of(old: Measurement, new: Measurement, percent: float) -> Iterator[Result]:
    """A loss is how many times as long the same work takes."""
    after, allowed = figures_of(new), math.log1p(percent / 100)
    for (kind, level), was in figures_of(old).items():
        name = f"speed[{kind}, {level}]"
        if (now := after.get((kind, level))) is None:
            yield results.unchecked(name, f"the new record has no {kind} with {level}")
            continue
        loss = (was.centre - now.centre) * (1 if _KINDS[kind][1] else -1)
        spread = math.hypot(was.spread, now.spread)
        factors = (math.exp(min(loss + sign * spread, 99)) for sign in (0, -1, 1))
        how = "by a factor of {:.2f} ({:.2f} to {:.2f})".format(*factors)
        if loss - spread > allowed:
            yield results.failed(name, f"{kind} is worse {how} with {level}: {now}, after {was}")
        elif loss > allowed or loss + spread > allowed + math.log(1.5):
            why = f"{kind} with {level} is too noisy to tell: it may be worse {how}"
            yield results.unchecked(name, why)
        else:
            yield results.passed(name)
