"""Gives each figure of speed its interval, and judges a loss."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from pytest_vllm_guard.live.measurement import ROUNDS, ROUNDS_IN_TURNS, Level, Measurement
from pytest_vllm_guard.report import document
from pytest_vllm_guard.report.measured import results
from pytest_vllm_guard.report.plots import Bar, plot
from pytest_vllm_guard.report.record import Result

SLOWER_PERCENT = 10.0
DRIFT_PERCENT = 60.0

_STUDENTS_T = {ROUNDS: 2.571, ROUNDS_IN_TURNS: 2.201}  # for 95%, by the count of values
# A comparison has about ten figures, and chance may carry each past this once in 1,000 times.
_STUDENTS_T_OF_AN_ALARM = 4.025
_DRAFTS = "drafts accepted"
_TINY = 1e-3
# Each has its unit, and whether more of it is better.
_KINDS = {
    "time to first token": ("ms", False),
    "time per token": ("ms", False),
    "throughput": ("tokens/s", True),
    _DRAFTS: ("%", True),
}


@dataclass(frozen=True)
class Figure:
    """Holds a geometric mean and half of its interval, as logarithms."""

    centre: float
    spread: float
    unit: str
    logs: tuple[float, ...]

    @classmethod
    def of(cls, values: list[float], unit: str) -> Figure:
        logs = tuple(math.log(min(max(each, _TINY), 1e12)) for each in values)
        return cls(fmean(logs), _STUDENTS_T[len(logs)] * _standard_error(logs), unit, logs)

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
        if len(values := _values(level, kind)) == measurement.rounds
    }


def labelled(measurement: Measurement) -> dict[str, str]:
    return {", ".join(key): str(figure) for key, figure in figures_of(measurement).items()}


def _values(level: Level, kind: str) -> list[float]:
    """A time of zero is none: the whole reply came in one piece."""
    rounds = level.rounds
    values = {
        "time to first token": [each.first_token_ms for each in rounds],
        "time per token": [each.per_token_ms for each in rounds],
        "throughput": [each.tokens_per_second for each in rounds],
        _DRAFTS: [100 * e.accepted_drafts / e.drafts for e in rounds if e.drafts > 0],
    }[kind]
    return [each for each in values if each > 0 or (each == 0 and kind == _DRAFTS)]


def _standard_error(values: Sequence[float]) -> float:
    mean, count = fmean(values), len(values)
    return math.sqrt(fmean((each - mean) ** 2 for each in values) / (count - 1))


def plots_of(measurements: dict[str, Measurement]) -> Iterator[document.Figure]:
    figures = {name: figures_of(each) for name, each in measurements.items()}
    for kind, (unit, more_is_better) in _KINDS.items():
        rows: dict[str, list[Bar]] = {}
        for name, found in figures.items():
            for level in (level for its_kind, level in found if its_kind == kind):
                rows.setdefault(level, []).append(found[kind, level].bar(name.lower()))
        title = f"{kind.capitalize()} ({'more' if more_is_better else 'less'} is better)"
        yield plot(title, unit, rows)


def took_turns(old: Measurement, new: Measurement) -> bool:
    return old.turns is not None and old.turns == new.turns


def results_of(
    old: Measurement, new: Measurement, percent: float, drift_percent: float
) -> Iterator[Result]:
    """A loss is how many times as long the same work takes."""
    after, allowed = figures_of(new), math.log1p(percent / 100)
    for (kind, level), was in figures_of(old).items():
        name = f"speed[{kind}, {level}]"
        if (now := after.get((kind, level))) is None:
            yield results.unchecked(name, f"the new record has no {kind} with {level}")
            continue
        loss = (was.centre - now.centre) * (1 if _KINDS[kind][1] else -1)
        if took_turns(old, new):  # both met the same drift, which drops out of each round's ratio
            error = _standard_error([a - b for a, b in zip(was.logs, now.logs, strict=True)])
            spread, doubt = _STUDENTS_T[new.rounds] * error, _STUDENTS_T_OF_AN_ALARM * error
        else:
            spread = math.hypot(was.spread, now.spread)
            doubt = spread if kind == _DRAFTS else spread + math.log1p(drift_percent / 100)
        factors = (math.exp(min(loss + sign * spread, 99)) for sign in (0, -1, 1))
        how = "by a factor of {:.2f} ({:.2f} to {:.2f})".format(*factors)
        if loss - doubt > allowed:
            yield results.failed(name, f"{kind} is worse {how} with {level}: {now}, after {was}")
        elif loss - spread > allowed and not took_turns(old, new):
            why = (
                f"{kind} with {level} is worse {how}, which a machine's drift can also do; time "
                "both servers in turns with `measure --old`, or lower --drift on a steady machine"
            )
            yield results.unchecked(name, why)
        elif loss > allowed or loss + spread > allowed + math.log(1.5):
            why = f"{kind} with {level} is too noisy to tell: it may be worse {how}"
            yield results.unchecked(name, why)
        else:
            yield results.passed(name)
