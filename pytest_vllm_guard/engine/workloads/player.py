"""Plays actions on any engine, and checks what follows each step."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from pytest_vllm_guard.core.findings import key_of
from pytest_vllm_guard.datatypes.engines import Action
from pytest_vllm_guard.datatypes.errors import CheckFailed, Symptom
from pytest_vllm_guard.engine.drivers.engines import Driver
from pytest_vllm_guard.engine.oracles.invariants import Invariants, leaks_in
from pytest_vllm_guard.engine.workloads.history import History
from pytest_vllm_guard.engine.workloads.requests import News, Request

R = TypeVar("R", bound=Request)


class CannotGoOn(CheckFailed):
    pass


class Player(abc.ABC, Generic[R]):
    """Its public methods are the verbs of an `Action`. A subclass knows the model's requests."""

    def __init__(self, driver: Driver, step_budget: int) -> None:
        self.llm, self.driver = driver.llm, driver
        self._step_budget = step_budget
        self._patience = 0
        """Between two tokens, steps may compute this many before they count against the budget."""
        self._begin()

    def _begin(self) -> None:
        self.history = History()
        self._invariants = self.driver.recorder and Invariants(self.driver.recorder.limits)
        self._requests: list[R] = []
        self._steps_without_news = self._tokens_without_news = 0
        self._broken: dict[object, Symptom] = {}
        self.driver.begin()

    @abc.abstractmethod
    def add(self, name: str, prompt: Any, **options: Any) -> None: ...

    def abort(self, name: str) -> None:
        __tracebackhide__ = True
        call = self._named(name).call

        def abort_every_answer() -> None:
            for request in filter(lambda each: each.call is call, self._requests):
                request.abort()

        self._act(Action("abort", (name,)), abort_every_answer)

    def step(self, count: int = 1) -> None:
        __tracebackhide__ = True
        self._act(Action("step", (count,)), lambda: [self._advance() for _ in range(count)])

    def wait(self, tokens: int | None = None) -> None:
        """With `tokens`, it waits only until each request has that many."""
        __tracebackhide__ = True
        action = Action("wait", () if tokens is None else (tokens,))
        self._act(action, lambda: self._await_answers(tokens))

    def squeeze(self) -> None:
        """Takes the free blocks, as other requests would, until a request is preempted."""
        __tracebackhide__ = True

        def work() -> None:
            totals, before = self.history.totals, self.history.totals["preemptions"]
            with self.driver.holding_blocks() as take_free_blocks:
                while self._awaited() and totals["preemptions"] == before:
                    take_free_blocks()
                    self._advance_for_answers()

        self._act(Action("squeeze"), work)

    def play(self, actions: Iterable[Action]) -> None:
        __tracebackhide__ = True
        for action in actions:
            getattr(self, action.verb)(*action.arguments, **action.options)
        self.finish()

    def finish(self) -> None:
        __tracebackhide__ = True
        self._act(None, self._drain)

    def _drain(self) -> None:
        self._await_answers()
        while self._advance():
            pass
        if recorder := self.driver.recorder:
            self._note_broken(*leaks_in(recorder.holdings(self.llm)))

    def _named(self, name: str) -> R:
        for request in reversed(self._requests):
            if request.call.name == name and request.reply is request.call.replies[0]:
                return request
        raise ValueError(f"no request is called {name!r}; start one with add() or update()")

    def _act(self, action: Action | None, work: Callable[[], object]) -> None:
        __tracebackhide__ = True
        if action:
            self.history.note_action(action)
        self._steps_without_news = 0
        work()
        self.driver.settle()
        self._judge_news()

    def _awaited(self) -> list[R]:
        return [request for request in self._requests if request.is_awaited]

    def _has_news(self) -> bool:
        return any(request.has_news for request in self._requests)

    def _await_answers(self, tokens: int | None = None) -> None:
        while any(tokens is None or len(each.reply.received) < tokens for each in self._awaited()):
            self._advance_for_answers()

    def _advance_for_answers(self) -> None:
        if not self._advance() and self._awaited():
            raise self._stall("the engine is silent", "silent")

    def _move(self) -> bool:
        return self.driver.advance(bool(self._awaited()), self._has_news)

    def _advance(self) -> bool:
        moved, computed = self._move(), 0
        if moved and self.driver.recorder and self._invariants:
            step = self.driver.recorder.take_report()
            computed = sum(batch.size for batch in step.started)
            self.history.note_step(step)
            self._note_broken(*self._invariants.broken_by(step))
        self._tokens_without_news += computed
        if self._has_news():
            self._steps_without_news = self._tokens_without_news = 0
        elif not computed or self._tokens_without_news > self._patience:
            self._steps_without_news += moved
        self._judge_news()
        if self._steps_without_news > self._step_budget:
            raise self._stall(f"{self._step_budget} steps gave no token", "no_token")
        return moved

    @abc.abstractmethod
    def _stall(self, words: str, code: str) -> CheckFailed: ...

    def _judge_news(self) -> None:
        for request in filter(lambda each: each.has_news, self._requests):
            tokens, has_ended = request.take_news()
            self.history.note_news(request.name, [token for token, _ in tokens], has_ended)
            for failure in self._faults_of(request, tokens, has_ended):
                self._note_broken(failure)

    def _faults_of(self, request: R, news: News, has_ended: bool) -> Iterable[CheckFailed]:
        return request.judge(news, has_ended)

    def _note_broken(self, *failures: CheckFailed) -> None:
        for symptom in (each for failure in failures for each in failure.symptoms):
            # A fault repeats step after step with other numbers. Only these two set it apart.
            kind = key_of(symptom), symptom.values.get("answer"), symptom.values.get("token")
            if kind not in self._broken:
                self._broken[kind] = symptom
                self.history.note(f"BROKEN: {symptom.text}")
