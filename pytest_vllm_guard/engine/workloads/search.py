"""Generates scenarios with Hypothesis, and shrinks the first that breaks an invariant."""

from __future__ import annotations

import os
import random
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import hypothesis
from hypothesis import strategies as st

from pytest_vllm_guard import known_bugs
from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.core.installed import versions
from pytest_vllm_guard.datatypes.engines import BLOCK_SIZE, Action
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.engine.workloads.scenario import Scenario
from pytest_vllm_guard.isolation.processes import ask_a_fork

Excuse = Callable[[dict[str, Any], CheckFailed], str | None]
"""Given a scenario's facts and failure, it names a known bug that excuses the failure, if any."""

_PASSED = "passed"
_EXCUSED = "excused "
_KNOWN = "known bug "
_DECLINED = f"{_EXCUSED}as not supported"
_STREAMS = ("talk", "chat")
_STOP_TOKENS = list(range(4, 128, 6))
_OPTIONS: tuple[dict[str, Any], ...] = (
    {"stop_token_ids": _STOP_TOKENS},
    {"stop_token_ids": _STOP_TOKENS, "min_tokens": 1},
    {"logprobs": 2},
    {"prompt_logprobs": 1},
    {"logit_bias": {7: 100.0}},
    {"allowed_token_ids": [5, 6, 7, 8]},
    {"temperature": 1.0, "top_k": 3, "seed": 1},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"regex": "(t1[0-9]*)+"},
)


def _sending(verb: str, names: tuple[str, ...]) -> st.SearchStrategy[Action]:
    def build(
        name: str, length: int, max_tokens: int, shared: int, options: dict[str, Any]
    ) -> Action:
        prefix = {"shared": shared} if shared else {}
        return Action(verb, (name, length), {"max_tokens": max_tokens, **prefix, **options})

    return st.builds(
        build,
        st.sampled_from(names),
        st.sampled_from((1, 2, 5, 9, BLOCK_SIZE - 1, BLOCK_SIZE, BLOCK_SIZE + 1, 30, 70)),
        st.sampled_from((1, 2, 3, 5, 8)),
        st.sampled_from((0, 0, 0, BLOCK_SIZE)),
        st.sampled_from((*[dict[str, Any]()] * len(_OPTIONS), *_OPTIONS)),
    )


def _without_misuse(actions: list[Action]) -> list[Action]:
    """Drops what no client could do, such as closing a stream that is not open."""
    kept, state = [], dict[str, str]()
    for action in actions:
        name = action.arguments[0] if action.verb in ("add", "update", "close", "abort") else ""
        allowed_after = {
            "add": (None, "abort"),
            "update": (None, "update", "abort"),
            "close": ("update",),
            "abort": ("add", "update", "close"),
        }
        if not name or state.get(name) in allowed_after[action.verb]:
            state[name] = action.verb
            kept.append(action)
    return kept


def scenarios() -> st.SearchStrategy[list[Action]]:
    plain = ("a", "b", "c")
    others = [Action("wait"), Action("preempt"), *(Action("close", (name,)) for name in _STREAMS)]
    others += [Action("abort", (name,)) for name in (*_STREAMS, "a")]
    kinds = {
        "step": st.sampled_from([Action("step", (count,)) for count in (1, 2, 3, 5)]),
        "add": _sending("add", plain),
        "update": _sending("update", _STREAMS),
        "other": st.sampled_from(others),
    }
    weighted = st.sampled_from(("add", "update", "update", "update", "step", "step", "other"))
    return st.lists(weighted.flatmap(kinds.__getitem__), min_size=1, max_size=14).map(
        _without_misuse
    )


class Search:
    def __init__(self, scenario: Scenario, excuse: Excuse, can_fork: bool) -> None:
        self.outcomes = Counter[str]()
        self._scenario = scenario
        self._excuse = excuse
        self._can_fork = can_fork
        self._tried: dict[str, str] = {}

    def run(self, examples: int, seed: int, shrink_seconds: float) -> None:
        """Searches, then replays the smallest failing scenario here so that the test fails."""
        __tracebackhide__ = True
        if not self._can_fork:
            return self._run_on_one_engine(examples, seed)
        # A known bug must not end the search, or be what a new fault shrinks to.
        for is_sought in (_is_new, lambda outcome: outcome.startswith(_KNOWN)):
            if (smallest := self._smallest(is_sought, examples, seed, shrink_seconds)) is not None:
                self._scenario.play(smallest)
                history = self._scenario.history.report(self._scenario.setup)
                message = f"a scenario failed once, then passed\n\n{history}"
                raise CheckFailed("search", message, "flaky")
        return None

    def _smallest(
        self, is_sought: Callable[[str], bool], examples: int, seed: int, shrink_seconds: float
    ) -> list[Action] | None:
        if self._tried and not any(map(is_sought, self._tried.values())):
            return None
        first: list[tuple[str, float]] = []

        def fails(actions: list[Action], is_timed: bool = True) -> bool:
            key = repr(actions)
            if key not in self._tried:
                if first and is_timed and time.monotonic() > first[0][1]:
                    return False
                self._tried[key] = ask_a_fork(lambda: self._try(actions)) or "crash"
                self.outcomes[self._tried[key]] += 1
            outcome = self._tried[key]
            if not is_sought(outcome):
                return False
            first.append((outcome, time.monotonic() + shrink_seconds))
            return outcome == first[0][0]

        if (smallest := _find(fails, examples, seed)) is not None:
            for index in reversed(range(len(smallest))):  # in case shrinking ran out of time
                shorter = _without_misuse(smallest[:index] + smallest[index + 1 :])
                smallest = shorter if fails(shorter, is_timed=False) else smallest
        return smallest

    def _try(self, actions: list[Action]) -> str:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        try:
            self._scenario.play(actions)
        except CheckFailed as failure:
            facts = self._scenario.facts()
            if excuse := self._excuse(facts, failure):
                return f"{_EXCUSED}{excuse}"
            bug = known_bugs.identify(
                facts, self._scenario.target, Finding.of_check(failure), versions()
            )
            return f"{_KNOWN}{bug.id}" if bug else failure.check
        except NotChecked:
            return _DECLINED
        except Exception as error:
            return type(error).__name__
        return _PASSED

    def _run_on_one_engine(self, examples: int, seed: int) -> None:
        """CUDA does not survive a fork, so the first failure ends the search, unshrunk."""
        __tracebackhide__ = True
        drawn: list[list[Action]] = []
        _find(lambda actions: bool(drawn.append(actions)), examples, seed)  # type: ignore[func-returns-value]
        for actions in drawn:
            self._scenario.start_over()
            try:
                self._scenario.play(actions)
                self.outcomes[_PASSED] += 1
            except NotChecked:
                self.outcomes[_DECLINED] += 1


def _is_new(outcome: str) -> bool:
    return outcome != _PASSED and not outcome.startswith((_EXCUSED, _KNOWN))


def _find(fails: Callable[[list[Action]], bool], examples: int, seed: int) -> list[Action] | None:
    settings = hypothesis.settings(
        max_examples=examples,
        database=None,
        deadline=None,
        phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    try:
        return hypothesis.find(scenarios(), fails, settings=settings, random=random.Random(seed))
    except hypothesis.errors.NoSuchExample:
        return None
