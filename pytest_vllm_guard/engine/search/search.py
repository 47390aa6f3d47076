"""Plays generated scenarios, keeps those that reach new states, and shrinks what fails."""

from __future__ import annotations

import os
import random
import signal
import time
import zlib
from collections import Counter
from dataclasses import dataclass, field

import msgspec

from pytest_vllm_guard import known_bugs
from pytest_vllm_guard.core.errors import HarnessError
from pytest_vllm_guard.core.findings import Finding, locate, without_numbers
from pytest_vllm_guard.core.installed import versions
from pytest_vllm_guard.datatypes.engines import BLOCK_SIZE
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.engine.search.causes import cause_of, ingredients_of
from pytest_vllm_guard.engine.search.results import PASSED, Find, Searched
from pytest_vllm_guard.engine.search.shrinking import shrink
from pytest_vllm_guard.engine.search.states import Coverage, expected_mechanisms
from pytest_vllm_guard.engine.search.traffic import Actions, Traffic
from pytest_vllm_guard.engine.workloads.scenario import Scenario
from pytest_vllm_guard.isolation.processes import ask_a_fork
from pytest_vllm_guard.simulator.cuda import streams

_MOST_KEPT = 400
_MOST_FINDS = 12
_FRESH_SHARE = 0.4
_SECONDS_WITHOUT_COMPILING = 10.0
_MOST_CPU_SECONDS = 300


@dataclass
class _Outcome:
    cause: str = ""
    """This is empty if the scenario passed, or was declined."""
    text: str = ""
    known_bug: str | None = None
    is_declined: bool = False
    is_ours: bool = False
    states: set[int] = field(default_factory=set)
    counts: dict[str, int] = field(default_factory=dict)
    digest: int = 0


class Search:
    def __init__(self, scenario: Scenario, seed: str, excuses: bool, shrinks: int) -> None:
        """If it `excuses`, a known bug with no fix is only counted. A find gets `shrinks` tries."""
        self._scenario, self._excuses, self._shrinks = scenario, excuses, shrinks
        setup, recorder = scenario.setup, scenario.driver.recorder
        self._can_fork = setup.is_forked_on(scenario.target)
        self._block = recorder.limits.block if recorder else BLOCK_SIZE
        self._traffic = Traffic(setup, self._block, seed, scenario.can_be_late)
        self._random = random.Random(f"{seed}/choices")
        self._kept: list[Actions] = []
        self._states: set[int] = set()
        self._smallest: list[tuple[Find, Actions]] = []
        expected = expected_mechanisms(setup, scenario.can_be_late) if recorder else []
        self.result = Searched(reached=dict.fromkeys(expected, 0))

    def run(self, examples: float, seconds: float) -> None:
        """Neither limit counts the shrinking."""
        __tracebackhide__ = True
        result = self.result
        while sum(result.outcomes.values()) < examples and result.seconds < seconds:
            started, actions = time.monotonic(), self._next()
            outcome = self._try(actions)
            result.seconds += min(time.monotonic() - started, _SECONDS_WITHOUT_COMPILING)
            self._count(outcome)
            if outcome.cause:
                self._note_failure(actions, outcome)
            elif not outcome.states <= self._states:
                self._states |= outcome.states
                self._kept = [*self._kept[-_MOST_KEPT:], actions]
            result.states = len(self._states)

    def fail_if_found(self) -> None:
        """Plays the gravest find in this process, so that the test fails as that scenario does."""
        __tracebackhide__ = True
        found = [(find, actions) for find, actions in self._smallest if not find.is_excused]
        if found:
            _, actions = min(found, key=lambda each: (each[0].is_ours, bool(each[0].known_bug)))
            self._scenario.play(actions)
            history = self._scenario.history.report(self._scenario.setup)
            raise CheckFailed(
                "search", f"a scenario failed once, then passed\n\n{history}", "flaky"
            )

    def _next(self) -> Actions:
        if self._kept and self._random.random() > _FRESH_SHARE:
            # The later ones reached the rarer states.
            count = len(self._kept)
            chosen = self._kept[max(self._random.randrange(count) for _ in range(2))]
            return self._traffic.changed(chosen, self._random.choice(self._kept))
        return self._traffic.fresh()

    def _count(self, outcome: _Outcome) -> None:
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

    def _note_failure(self, actions: Actions, outcome: _Outcome) -> None:
        def twin_of(actions: Actions) -> Find | None:
            needs = ingredients_of(actions)
            twins = (each for each in self.result.finds if each.stands_for(outcome.cause, needs))
            return next(twins, None)

        def fails(candidate: Actions) -> bool:
            nonlocal outcome
            if is_same := (other := self._try(candidate)).cause == outcome.cause:
                outcome = other
            return is_same

        bug = known_bugs.catalogue().get(outcome.known_bug or "")
        is_excused = bool(bug and not bug.fixed_in and self._excuses)
        has_room = sum(not each.known_bug for each in self.result.finds) < _MOST_FINDS
        if not (twin_of(actions) or is_excused) and (bug or has_room):
            actions = shrink(actions, fails, self._shrinks)
        if twin := twin_of(actions):
            twin.count += 1
        elif bug or has_room:
            lines, seconds = list(map(str, actions)), round(self.result.seconds, 1)
            find = Find(
                outcome.cause, outcome.text, lines, sorted(ingredients_of(actions)), seconds
            )
            find.known_bug, find.is_excused = outcome.known_bug, is_excused
            find.is_ours = outcome.is_ours
            self._smallest.append((find, actions))
            self.result.finds.append(find)

    def _try(self, actions: Actions) -> _Outcome:
        """CUDA does not survive a fork, so on a real GPU the first failure ends the search."""
        __tracebackhide__ = True
        if not self._can_fork:
            self._scenario.start_over()
            return self._play(actions)
        if answer := ask_a_fork(lambda: msgspec.json.encode(self._in_a_fork(actions)).decode()):
            return msgspec.json.decode(answer, type=_Outcome)
        return _Outcome("crash", "the engine's process crashed, or would not stop")

    def _in_a_fork(self, actions: Actions) -> _Outcome:
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        signal.setitimer(signal.ITIMER_PROF, _MOST_CPU_SECONDS)
        try:
            return self._play(actions)
        except CheckFailed as failure:
            finding = Finding.of_check(failure)
            about = self._scenario.facts(), self._scenario.target, finding, versions()
            if bug := known_bugs.identify(*about):
                return _Outcome(bug.id, str(finding.abridged()), bug.id)
            cause = cause_of(finding, known_bugs.unexplained(*about))
            return _Outcome(cause, str(finding.abridged()))
        except Exception as error:
            text = locate(error)
            return _Outcome(without_numbers(text), text, is_ours=isinstance(error, HarnessError))

    def _play(self, actions: Actions) -> _Outcome:
        __tracebackhide__ = True
        scenario = self._scenario
        scenario.history.listener = seen = Coverage(self._block, scenario.setup.max_model_len)
        delayed = streams.count_delayed() if scenario.can_be_late else 0
        try:
            scenario.play(actions)
        except NotChecked as reason:
            return _Outcome(text=str(reason), is_declined=True)
        if scenario.can_be_late:
            seen.counts["late work"] = streams.count_delayed() - delayed
        digest = zlib.crc32(scenario.history.report(scenario.setup).encode())
        return _Outcome(states=seen.states, counts=seen.counts, digest=digest)
