"""What the `engine` fixture gives: a scenario's verbs, with the checks that follow each step."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Awaitable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

from pytest_vllm_guard.adapters.front_end import Call
from pytest_vllm_guard.datatypes.engines import Action, EngineSetup
from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.engine.drivers import Driver
from pytest_vllm_guard.engine.history import History
from pytest_vllm_guard.engine.requests import Request
from pytest_vllm_guard.oracles import reference_model
from pytest_vllm_guard.oracles.engine_invariants import Invariants, check_nothing_is_held
from pytest_vllm_guard.oracles.tiny_models import seeded_tokens

T = TypeVar("T")
Prompt = int | Sequence[int]

_DEFAULT_MAX_TOKENS = 4
_SLACK_STEPS = 20
_STEPS_TO_SEE_A_DEATH = 30


class Scenario:
    """docs/engine-suite.md describes the methods."""

    def __init__(self, setup: EngineSetup, driver: Driver) -> None:
        self.setup = setup
        self.llm = driver.llm
        self.driver = driver
        # Enough to compute the longest prompt once for each request, as preemption may need.
        self._step_budget = _SLACK_STEPS + setup.max_requests * -(
            -setup.max_model_len // setup.token_budget
        )
        self._begin()

    def _begin(self) -> None:
        self.history = History(self.setup)
        self._invariants = Invariants(self.setup)
        self._requests: list[Request] = []
        self._steps_without_news = 0
        self._has_failed = False
        self.driver.begin()

    def start_over(self) -> None:
        """Another scenario on the same engine, once this one has finished."""
        self.driver.end()
        self._begin()

    def add(self, name: str, prompt: Prompt, **options: Any) -> None:
        if any(request.name == name and request.is_live for request in self._requests):
            raise ValueError(f"{name!r} is still running; choose another name")
        self._send(Action("add", (name, prompt), options), None)

    def update(self, name: str, prompt: Prompt, **options: Any) -> None:
        """The first update of a name opens its stream."""
        known = any(request.name == name and not request.is_aborted for request in self._requests)
        self._send(Action("update", (name, prompt), options), self._stream(name) if known else None)

    def close(self, name: str) -> None:
        stream = self._stream(name)
        with self._acting(Action("close", (name,))):
            stream.is_open = False
            stream.call.close()

    def abort(self, name: str) -> None:
        request = self._named(name)
        with self._acting(Action("abort", (name,))):
            request.is_aborted, request.is_open = True, False
            request.call.abort()

    def preempt(self) -> None:
        with self._acting(Action("preempt")):
            self.run(self.llm.reset_prefix_cache(reset_running_requests=True))

    def step(self, count: int = 1) -> None:
        __tracebackhide__ = True
        with self._acting(Action("step", (count,))):
            for _ in range(count):
                self._advance()

    def wait(self) -> None:
        __tracebackhide__ = True
        with self._acting(Action("wait")):
            self._await_answers()

    def finish(self) -> None:
        """Follows every test that has not failed."""
        __tracebackhide__ = True
        if self._has_failed:
            return
        for request in self._requests:
            if request.is_open:
                self.close(request.name)
        with self._checking():
            self._await_answers()
            while self._advance():
                pass
            if holdings := self.driver.holdings():
                check_nothing_is_held(holdings)
            if self.setup.prefix_caching:  # or it would reach the next scenario on this engine
                self.run(self.llm.reset_prefix_cache())
                self.driver.advance(False, lambda: False)

    def play(self, actions: Iterable[Action]) -> None:
        __tracebackhide__ = True
        for action in actions:
            getattr(self, action.verb)(*action.arguments, **action.options)
        self.finish()

    def run(self, awaitable: Awaitable[T]) -> T:
        return self.driver.loop.run_until_complete(awaitable)

    def tokens(self, name: str) -> list[int]:
        return [token for token, _ in self._named(name).call.received]

    prompt = staticmethod(seeded_tokens)
    greedy = staticmethod(reference_model.greedy)

    def facts(self) -> dict[str, Any]:
        """What known bugs are matched on."""
        requests, verbs = self._requests, Counter(action.verb for action in self.history.actions)
        streams = [request for request in requests if request.is_stream]
        return {
            **self.setup.facts(),
            "requests": len(requests),
            "streams": len(streams),
            "chunks": max((len(stream.chunks) for stream in streams), default=0),
            "aborts": verbs["abort"],
            "preemptions": verbs["preempt"] + self.history.totals["preemptions"],
            "reuses_a_name": len({request.name for request in requests}) < len(requests),
            "overflows": any(request.transcript.overflowed for request in requests),
            "options": sorted({name for r in requests for chunk in r.chunks for name in chunk}),
            "changed_options": sorted({name for r in streams for name in r.changed_options()}),
        }

    def _named(self, name: str) -> Request:
        for request in reversed(self._requests):
            if request.name == name:
                return request
        raise ValueError(f"no request is called {name!r}; start one with add() or update()")

    def _stream(self, name: str) -> Request:
        request = self._named(name)
        if not request.is_open:
            raise ValueError(f"{name!r} is no open stream; open one with update() and a new name")
        return request

    def _send(self, action: Action, request: Request | None) -> None:
        __tracebackhide__ = True
        name, prompt = action.arguments
        options = {"max_tokens": _DEFAULT_MAX_TOKENS, **action.options}
        shared = options.pop("shared", 0)
        if isinstance(prompt, int):
            prompt = seeded_tokens(f"{name}/{len(request.chunks) if request else 0}", prompt)
        prompt = [*seeded_tokens("shared", shared), *prompt]
        if not prompt:
            raise ValueError(f"the prompt of {name!r} is empty; give it at least one token")
        with self._acting(action):
            if request is None:
                is_stream = action.verb == "update"
                call = Call(
                    self.llm, self.driver.loop, name, None if is_stream else prompt, options
                )
                request = Request(name, call, is_stream, self.setup.max_model_len)
                self._requests.append(request)
            request.send(prompt, options)

    @contextlib.contextmanager
    def _acting(self, action: Action) -> Iterator[None]:
        __tracebackhide__ = True
        self.history.note_action(action)
        self._steps_without_news = 0
        with self._checking():
            yield
            self.driver.settle()
            self._judge_news()

    @contextlib.contextmanager
    def _checking(self) -> Iterator[None]:
        __tracebackhide__ = True
        try:
            yield
        except CheckFailed as broken:
            failure = broken
        else:
            return
        self._fail(failure)

    def _awaited(self) -> list[str]:
        return [request.name for request in self._requests if request.is_awaited]

    def _has_news(self) -> bool:
        return any(request.has_news for request in self._requests)

    def _await_answers(self) -> None:
        while waiting := self._awaited():
            if not self._advance() and self._awaited():
                raise CheckFailed("progress", f"the engine is silent while {waiting[0]!r} waits")

    def _advance(self) -> bool:
        moved = self.driver.advance(bool(self._awaited()), self._has_news)
        self._steps_without_news = 0 if self._has_news() else self._steps_without_news + moved
        if moved and (step := self.driver.take_report()):
            self.history.note_step(step)
            self._invariants.after_step(step)
        if self.driver.death():
            raise _Died
        self._judge_news()
        if self._steps_without_news > self._step_budget:
            waiting = "".join(f" while {name!r} waits" for name in self._awaited()[:1])
            raise CheckFailed("progress", f"{self._step_budget} steps gave no token{waiting}")
        return moved

    def _judge_news(self) -> None:
        for request in self._requests:
            if request.has_news:
                request.judge(*self._take_news(request))

    def _take_news(self, request: Request) -> tuple[list[tuple[int, float | None]], bool]:
        tokens, has_ended = request.take_news()
        got = f"gets {[token for token, _ in tokens]}" if tokens else ""
        self.history.note(
            f"  {request.name!r} " + " and ".join(filter(None, (got, "ends" * has_ended)))
        )
        return tokens, has_ended

    def _fail(self, broken: CheckFailed) -> NoReturn:
        """Goes on a little, to see what a user would have met."""
        __tracebackhide__ = True
        self._has_failed = True
        if not isinstance(broken, _Died):
            self.history.note(f"BROKEN: {broken}")
        for _ in range(0 if broken.check == "progress" else _STEPS_TO_SEE_A_DEATH):
            if self.driver.death() or not self.driver.advance(
                bool(self._awaited()), self._has_news
            ):
                break
            if step := self.driver.take_report():
                self.history.note_step(step)
            for request in filter(lambda each: each.has_news, self._requests):
                self._take_news(request)
        check, message = broken.check, broken.message
        if death := self.driver.death():
            self.history.note(f"DIED: {death}")
            victims = sum(r.is_live or r.call.error is not None for r in self._requests)
            before = "" if isinstance(broken, _Died) else f"; before that, {broken}"
            check, message = "engine died", f"{death}{before}"
            self.history.note(f"Requests that fail with it: {victims}")
        raise CheckFailed(check, f"{message}\n\n{self.history}") from self.driver.error


class _Died(CheckFailed):
    def __init__(self) -> None:
        super().__init__("engine died", "")
