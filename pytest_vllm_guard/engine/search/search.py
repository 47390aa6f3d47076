"""Plays generated scenarios, keeps those that reach new states, and shrinks what fails."""

from __future__ import annotations

import math
import random
import time
import zlib
from collections import Counter
from typing import NamedTuple

from vllm import SamplingParams

from pytest_vllm_guard import known_bugs
from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.engine.search.causes import ingredients_of
from pytest_vllm_guard.engine.search.kinds import kinds_for
from pytest_vllm_guard.engine.search.results import PASSED, Find, Searched
from pytest_vllm_guard.engine.search.shrinking import shrink
from pytest_vllm_guard.engine.search.states import expected_mechanisms
from pytest_vllm_guard.engine.search.traffic import Actions, Traffic, joined
from pytest_vllm_guard.engine.search.trials import Outcome, Trials
from pytest_vllm_guard.engine.workloads.scenario import Scenario

_MOST_KEPT = 400
_MOST_FINDS = 12
_MOST_OF_A_CAUSE = 30
_TRIES_IF_KNOWN = 30
_FRESH_SHARE = 0.4
_ROUND = 10
"""A fork costs as much as a scenario, so it plays several. Each meets what the others left."""


class _Failure(NamedTuple):
    earlier: list[Actions]
    """The same engine had just played these."""
    actions: Actions
    outcome: Outcome


class Search:
    def __init__(self, scenario: Scenario, seed: str, excuses: bool, shrinks: int) -> None:
        """If it `excuses`, a known bug with no fix is only counted. A find gets `shrinks` tries."""
        self._excuses, self._shrinks = excuses, shrinks
        self._trials, setup = Trials(scenario), scenario.setup
        fields, config = SamplingParams.__struct_fields__, scenario.llm.vllm_config
        kinds, is_late = kinds_for(config, fields, scenario.model), scenario.can_be_late
        self._traffic = Traffic(setup, kinds, self._trials.block, seed, is_late)
        self._random = random.Random(f"{seed}/choices")
        self._kept: list[Actions] = []
        self._states: set[int] = set()
        self.first_met: dict[str, float] = {}
        """The search had run so many seconds when it met each cause."""
        self._failures: dict[str, list[_Failure]] = {}
        self._counts = Counter[str]()
        self._smallest: list[tuple[Find, Actions]] = []
        expected = expected_mechanisms(setup, kinds, is_late) if scenario.driver.recorder else []
        self.result = Searched(reached=dict.fromkeys(expected, 0))

    def run(self, examples: float, seconds: float, most_finds: float = math.inf) -> None:
        """It only notes failures. Call `shrink` afterwards."""
        __tracebackhide__ = True
        result = self.result
        while (left := examples - sum(result.outcomes.values())) > 0 and result.seconds < seconds:
            self._traffic.wanted = [name for name, count in result.reached.items() if not count]
            scenarios = [self._next() for _ in range(_ROUND)][: int(min(left, _ROUND))]
            started, outcomes = time.monotonic(), self._trials.play(scenarios)
            compiling = sum(each.seconds_of_compiling for each in outcomes)
            result.seconds += time.monotonic() - started - compiling
            for number, (actions, outcome) in enumerate(zip(scenarios, outcomes, strict=False)):
                self._count(outcome)
                if outcome.cause:
                    self._note_failure(scenarios[:number], actions, outcome)
                # One fault often lies beside another, so a failure is varied too.
                is_of_interest = not (outcome.is_declined or self._excuses_it(outcome.cause))
                if is_of_interest and not outcome.states <= self._states:
                    self._states |= outcome.states
                    self._kept = [*self._kept[-_MOST_KEPT:], actions]
            result.states = len(self._states)
            if last := self._trials.last:
                result.cut_short = last.text
            if last or sum(not self._excuses_it(e) for e in self.first_met) >= most_finds:
                break

    def fail_if_found(self) -> None:
        """Plays the gravest find in this process, so that the test fails as that scenario does."""
        __tracebackhide__ = True
        if found := [(find, actions) for find, actions in self._smallest if not find.is_excused]:
            find, actions = min(found, key=lambda each: (each[0].is_ours, bool(each[0].known_bug)))
            self._trials.raise_again(actions, find.cause)
            words = "\n".join([f"this failed, and not again: {find.text}", "", *find.actions])
            raise CheckFailed("search", words, "flaky")

    def _next(self) -> Actions:
        if self._kept and self._random.random() > _FRESH_SHARE:
            # The later ones reached the rarer states.
            count = len(self._kept)
            chosen = self._kept[max(self._random.randrange(count) for _ in range(2))]
            return self._traffic.changed(chosen, self._random.choice(self._kept))
        return self._traffic.fresh()

    def _count(self, outcome: Outcome) -> None:
        result, kind = self.result, "declined" if outcome.is_declined else PASSED
        if outcome.cause:
            kind = f"known bug {outcome.known_bug}" if outcome.known_bug else "failed"
        elif outcome.is_declined:
            result.declined = result.declined or outcome.text
        else:
            for name, count in outcome.counts.items():
                result.reached[name] = result.reached.get(name, 0) + count
        result.outcomes = dict(Counter(result.outcomes) + Counter([kind]))
        result.digest = zlib.crc32(str(outcome.digest).encode(), result.digest)

    def _note_failure(self, earlier: list[Actions], actions: Actions, outcome: Outcome) -> None:
        self.first_met.setdefault(cause := outcome.cause, round(self.result.seconds, 1))
        self._counts[cause] += 1
        kept = [*self._failures.get(cause, ()), _Failure(earlier, actions, outcome)]
        kept.sort(key=lambda each: len(each.actions))
        self._failures[cause] = kept[: 1 if outcome.known_bug else _MOST_OF_A_CAUSE]

    def _excuses_it(self, cause: str) -> bool:
        bug = known_bugs.catalogue().get(cause)
        return bool(bug and not bug.fixed_in and self._excuses)

    def shrink(self) -> None:
        """Turns failures into finds. One cause gives several if they need different things."""
        for cause, failures in self._failures.items():
            own: list[Find] = []
            for failure in failures:
                has_room = sum(not each.known_bug for each in self.result.finds) < _MOST_FINDS
                if not _twin_of(failure, own) and has_room and not self._excuses_it(cause):
                    failure = self._shrunk(failure)
                if twin := _twin_of(failure, own):
                    twin.count += 1
                elif has_room or not own:
                    own.append(self._find_of(failure))
            own[0].count += self._counts[cause] - sum(each.count for each in own)

    def _shrunk(self, failure: _Failure) -> _Failure:
        earlier, actions, outcome = failure

        def fails(candidate: Actions) -> bool:
            nonlocal outcome
            same = [each for each in self._trials.play([candidate]) if each.cause == outcome.cause]
            outcome = next(iter(same), outcome)
            return bool(same)

        if earlier and not self._trials.last and not fails(actions):
            actions = joined([*earlier, actions])
        tries = min(self._shrinks, _TRIES_IF_KNOWN) if outcome.known_bug else self._shrinks
        actions = shrink(actions, fails, tries)
        return _Failure([], actions, outcome)

    def _find_of(self, failure: _Failure) -> Find:
        _, actions, outcome = failure
        lines, needs = list(map(str, actions)), sorted(ingredients_of(actions))
        find = Find(outcome.cause, outcome.text, lines, needs, self.first_met[outcome.cause])
        find.known_bug, find.is_ours = outcome.known_bug, outcome.is_ours
        find.is_excused = self._excuses_it(outcome.cause)
        self._smallest.append((find, actions))
        self.result.finds.append(find)
        return find


def _twin_of(failure: _Failure, finds: list[Find]) -> Find | None:
    needs = ingredients_of(failure.actions)
    return next((each for each in finds if each.stands_for(failure.outcome.cause, needs)), None)
