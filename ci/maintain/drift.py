"""Counts the verdicts on speed under simulated drift, for the table in docs/trials.md.

The speed wanders within a factor of 1.6, and no real server is involved. A quiet machine's rounds
have 2% of noise. A noisy one's have 8%, and one round in 20 is disturbed.

$(ci/stack unit) -m ci.maintain.drift
"""

from __future__ import annotations

import math
import random
from collections import Counter
from collections.abc import Iterator

from pytest_vllm_guard.live.measure.turns import take_turns
from pytest_vllm_guard.live.measurement import Level, Measurement, Round
from pytest_vllm_guard.report.measured.verdicts import Tolerances, judge

# Each has the noise of a round, and the chance that something disturbs one.
MACHINES = {"quiet": (0.02, 0.0), "noisy": (0.08, 0.05)}
_RANGE = math.log(1.6)


class Machine:
    """Its speed wanders, and jumps between measurements, within a factor of 1.6."""

    def __init__(self, kind: str, seed: int) -> None:
        self._noise, self._bursts = MACHINES[kind]
        self._random, self._drift = random.Random(seed), 0.0

    def pause(self) -> None:
        self._drift = self._random.uniform(0, _RANGE)

    def time(self, measurement: Measurement, slower: float) -> Iterator[str]:
        draw = self._random
        for number in range(measurement.rounds):
            for level in measurement.levels:
                yield f"round {number}"
                self._drift = min(max(self._drift + draw.gauss(0, 0.02), 0), _RANGE)
                burst = draw.uniform(0, 0.5) * (draw.random() < self._bursts)
                a, b, c = (
                    100 * slower * math.exp(self._drift + burst + draw.gauss(0, self._noise))
                    for _ in range(3)
                )
                level.rounds.append(Round(a, b, 1e4 / c))


def verdicts(kind: str, in_turns: bool, slower: float, trials: int) -> Counter[str]:
    found: Counter[str] = Counter()
    for seed in range(trials):
        machine = Machine(kind, seed)
        old, new = (
            Measurement(levels=[Level(n, 8, 8) for n in (1, 4, 16)], turns="x" * in_turns or None)
            for _ in range(2)
        )
        runs = [machine.time(old, 1), machine.time(new, slower)]
        for together in [runs] if in_turns else [runs[:1], runs[1:]]:
            machine.pause()
            take_turns(together, lambda _: None)
        outcomes = {each.outcome for each in judge(old, new, Tolerances()).results}
        found[next(e for e in ("failed", "not_checked", "passed") if e in outcomes)] += 1
    return found


if __name__ == "__main__":
    for kind in MACHINES:
        for in_turns in (True, False):
            for slower in (1, 1.2, 1.5, 2, 3):
                way = "in turns" if in_turns else "apart"
                print(kind, way, slower, dict(verdicts(kind, in_turns, slower, 1000)), flush=True)
