"""Plays a search's scenarios so that a failure does not end it, and says how each went."""

from __future__ import annotations

import os
import signal
import time
import zlib
from dataclasses import dataclass, field

import msgspec

from pytest_vllm_guard import known_bugs
from pytest_vllm_guard.core.findings import Finding, locate, without_numbers
from pytest_vllm_guard.core.installed import versions
from pytest_vllm_guard.datatypes.engines import BLOCK_SIZE
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.engine.search.causes import cause_of
from pytest_vllm_guard.engine.search.states import Coverage
from pytest_vllm_guard.engine.search.traffic import Actions
from pytest_vllm_guard.engine.workloads.scenario import Scenario
from pytest_vllm_guard.isolation.processes import ask_a_fork
from pytest_vllm_guard.simulator.cuda import log, streams

_MOST_CPU_SECONDS = 300
_SECONDS_WITHOUT_COMPILING = 10.0


@dataclass
class Outcome:
    cause: str = ""
    """This is empty if the scenario passed, or was declined."""
    text: str = ""
    known_bug: str | None = None
    is_declined: bool = False
    is_ours: bool = False
    states: set[int] = field(default_factory=set)
    counts: dict[str, int] = field(default_factory=dict)
    digest: int = 0
    seconds_of_compiling: float = 0


class Trials:
    """Neither real CUDA nor a worker's process survives a fork. Such an engine is used again."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario, recorder = scenario, scenario.driver.recorder
        self._can_fork = scenario.setup.is_forked_on(scenario.target)
        self.block = recorder.limits.block if recorder else BLOCK_SIZE
        self.last: Outcome | None = None
        """This left an engine that cannot be forked unfit for more."""
        self._error: Exception | None = None

    def play(self, scenarios: list[Actions]) -> list[Outcome]:
        """Plays them in turn, up to the first that does not pass."""
        __tracebackhide__ = True
        if self.last:
            return []
        if not self._can_fork:
            outcomes = self._in_turn(scenarios)
            if self._error and not self._scenario.recover():
                self.last = outcomes[-1]
            return outcomes
        if answer := ask_a_fork(lambda: msgspec.json.encode(self._in_a_fork(scenarios)).decode()):
            return msgspec.json.decode(answer, type=list[Outcome])
        earlier = self.play(scenarios[:-1]) if scenarios[1:] else []
        if earlier and earlier[-1].text:
            return earlier
        return [*earlier, Outcome("crash", "the engine's process crashed, or would not stop")]

    def raise_again(self, actions: Actions, cause: str) -> None:
        __tracebackhide__ = True
        if not self.last:
            self._scenario.start_over()
            self._scenario.play(actions)
        elif self._error and self.last.cause == cause:
            raise self._error

    def _in_a_fork(self, scenarios: list[Actions]) -> list[Outcome]:
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        if self._scenario.target.place == "simulated-gpu":
            log.start_afresh()  # or the parent would take this fork's faults for its own
        signal.setitimer(signal.ITIMER_PROF, _MOST_CPU_SECONDS)
        return self._in_turn(scenarios)

    def _in_turn(self, scenarios: list[Actions]) -> list[Outcome]:
        outcomes, self._error = list[Outcome](), None
        for actions in scenarios:
            started = time.monotonic()
            seen = Coverage(self.block, self._scenario.setup.max_model_len)
            try:
                outcomes.append(self._passed(actions, seen))
            except Exception as error:
                outcomes.append(self._outcome_of(error))
                self._error = error
            outcomes[-1].states = seen.states
            seconds = time.monotonic() - started
            outcomes[-1].seconds_of_compiling = max(0, seconds - _SECONDS_WITHOUT_COMPILING)
            if self._error:
                break
        return outcomes

    def _passed(self, actions: Actions, seen: Coverage) -> Outcome:
        __tracebackhide__ = True
        scenario = self._scenario
        scenario.start_over()
        scenario.history.listener = seen
        delayed = streams.count_delayed() if scenario.can_be_late else 0
        scenario.play(actions)
        if scenario.can_be_late:
            seen.counts["late work"] = streams.count_delayed() - delayed
        digest = zlib.crc32(scenario.history.report(scenario.setup).encode())
        return Outcome(counts=seen.counts, digest=digest)

    def _outcome_of(self, error: Exception) -> Outcome:
        if isinstance(error, NotChecked):
            return Outcome(text=str(error), is_declined=True)
        if not isinstance(error, CheckFailed):  # a scenario makes that of whatever vLLM raises
            text = locate(error)
            return Outcome(without_numbers(text), text, is_ours=True)
        finding = Finding.of_check(error)
        about = self._scenario.facts(), self._scenario.target, finding, versions()
        if bug := known_bugs.identify(*about):
            return Outcome(bug.id, str(finding.abridged()), bug.id)
        return Outcome(cause_of(finding, known_bugs.unexplained(*about)), str(finding.abridged()))
