"""Implements the `engine` fixture: scenarios on a model whose answers are known."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, TypeVar

from pytest_vllm_guard.core.errors import HarnessError
from pytest_vllm_guard.core.evidence import Check
from pytest_vllm_guard.core.findings import fail_with, locate, raised_in
from pytest_vllm_guard.datatypes.engines import Action, EngineSetup
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.engine.drivers.engines import UNLOGGED, Driver
from pytest_vllm_guard.engine.drivers.front_end import Call
from pytest_vllm_guard.engine.oracles.known_model import KnownModel
from pytest_vllm_guard.engine.oracles.tiny_models import seeded_tokens
from pytest_vllm_guard.engine.oracles.transcript import Transcript
from pytest_vllm_guard.engine.start.errors import explain
from pytest_vllm_guard.engine.workloads import state_clues
from pytest_vllm_guard.engine.workloads.facts import facts_of, outgrow_the_cache
from pytest_vllm_guard.engine.workloads.player import CannotGoOn, Player
from pytest_vllm_guard.engine.workloads.requests import ComparedRequest, News
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.simulator.cpu_platform import is_our_gap
from pytest_vllm_guard.simulator.cuda import ledger, streams

T = TypeVar("T")
Prompt = int | Sequence[int]

_DEFAULT_MAX_TOKENS = 4
_SLACK_STEPS = 20
_STEPS_IN_FLIGHT = 2


class Sent(NamedTuple):
    """Holds what a client did, in terms that need neither our engine nor our reference."""

    verb: str
    request: int | None
    received: list[int]
    """Each request, in the order of their starts, had got so many tokens by then."""
    prompt: Sequence[int] = ()
    options: dict[str, Any] | None = None


class Scenario(Player[ComparedRequest]):
    """It goes on past a broken invariant, to show what a user would have met."""

    def __init__(
        self,
        setup: EngineSetup,
        driver: Driver,
        model: KnownModel,
        target: GpuTarget,
        fault: CheckFailed | None = None,
    ) -> None:
        """If the engine has already met a `fault`, the first action fails with it."""
        self._earlier_fault = fault
        self.setup, self.target, self.model = setup, target, model
        self.greedy = model.greedy
        self._is_recurrent = bool(driver.llm.model_config.is_hybrid)
        self.checks: set[Check] = {"progress"}
        if setup.driver == "stepped":
            self.checks.add("invariants")
        self.can_be_late = setup.is_forked_on(target) and target.place == "simulated-gpu"
        if target.place == "simulated-gpu":
            self.checks |= {"refusals", "kernel-faults"}
        # Preemption may make each request compute the longest prompt again, so allow for that.
        prompt_steps = math.ceil(setup.max_model_len / setup.token_budget)
        super().__init__(driver, _SLACK_STEPS + setup.max_requests * prompt_steps)

    def _begin(self) -> None:
        super()._begin()
        self._has_outgrown_the_cache = self._has_failed = False
        self.sent: list[Sent] = []
        if self.can_be_late:
            streams.delay(0)

    def recover(self) -> bool:
        """Ends a scenario that failed, and says whether the engine is fit for another."""
        self._broken.clear()
        self._has_failed = False
        for request in self._requests:
            request.abort()
        with contextlib.suppress(CheckFailed, HarnessError, NotChecked):
            self._act(None, lambda: None)
            self._act(None, self._drain)
            return not any(each.check == "leak" for each in self._broken.values())
        return False

    def start_over(self) -> None:
        """Starts another scenario on the same engine. Call it once this one has finished."""
        self.driver.end()
        self._begin()

    def add(self, name: str, prompt: Prompt, **options: Any) -> None:
        self._send(Action("add", (name, prompt), options), None)

    def follow(self, name: str, earlier: str, prompt: Prompt, **options: Any) -> None:
        """Its prompt begins with all that an earlier request has sent and received so far."""
        self._send(Action("follow", (name, earlier, prompt), options), None)

    def delay(self, seed: int) -> None:
        """From here on, the seed decides when a simulated GPU works. Any other has its own pace."""
        __tracebackhide__ = True
        if self.can_be_late:
            streams.delay(seed)
        self._act(Action("delay", (seed,)), lambda: None)

    def update(self, name: str, prompt: Prompt, **options: Any) -> None:
        """The first update of a name opens its stream."""
        known = any(each.name == name and (each.is_live or each.is_open) for each in self._requests)
        self._send(Action("update", (name, prompt), options), self._stream(name) if known else None)

    def close(self, name: str) -> None:
        __tracebackhide__ = True
        self._note_sent("close", stream := self._stream(name))
        self._act(Action("close", (name,)), stream.close)

    def abort(self, name: str) -> None:
        __tracebackhide__ = True
        self._note_sent("abort", self._named(name))
        super().abort(name)

    def preempt(self) -> None:
        __tracebackhide__ = True
        self._note_sent("preempt")
        self._act(Action("preempt"), lambda: self._reset_cache(reset_running_requests=True))

    def finish(self) -> None:
        """Closes open streams and drains the engine. It follows each test that has not failed."""
        __tracebackhide__ = True
        if not self._has_failed:
            for request in self._requests:
                if request.is_open:
                    self.close(request.name)
            super().finish()
            self.raise_if_broken()

    def _drain(self) -> None:
        super()._drain()
        if self.setup.prefix_caching:  # or cached blocks would reach the next scenario
            self._reset_cache()
            self._advance()

    def _move(self) -> bool:
        if self.can_be_late and self._steps_without_news > _SLACK_STEPS:
            streams.catch_up()  # the engine polls, and meanwhile a real GPU would work
        return super()._move()

    def _reset_cache(self, **options: bool) -> None:
        self.run(self.llm.reset_prefix_cache(**options))

    def run(self, awaitable: Awaitable[T]) -> T:
        return self.driver.loop.run_until_complete(awaitable)

    def tokens(self, name: str) -> list[int]:
        return [token for token, _ in self._named(name).reply.received]

    prompt = staticmethod(seeded_tokens)

    def facts(self) -> dict[str, Any]:
        """Returns the facts that known bugs are matched on."""
        facts = facts_of(self.setup, self._requests, self.history)
        facts["recurrent"] = self._is_recurrent
        return {**facts, "outgrows_the_cache": self._has_outgrown_the_cache}

    def _stream(self, name: str) -> ComparedRequest:
        request = self._named(name)
        if not request.is_open:
            raise ValueError(f"{name!r} is no open stream; open one with update() and a new name")
        return request

    def _send(self, action: Action, request: ComparedRequest | None) -> None:
        __tracebackhide__ = True
        name, *earlier, prompt = action.arguments
        is_stream = action.verb == "update"
        if not is_stream and any(
            each.call.name == name and each.is_live for each in self._requests
        ):
            raise ValueError(f"{name!r} is still running; choose another name")
        options = {"max_tokens": _DEFAULT_MAX_TOKENS, **action.options}
        shared, words = options.pop("shared", 0), self.model.vocabulary
        if self.setup.is_miniature:
            options.setdefault("logprobs", 0)  # in 16 bits, a token alone says too little
        if isinstance(prompt, int):
            prompt = seeded_tokens(f"{name}/{len(request.chunks) if request else 0}", prompt)
        turns = (token for each in earlier for token in self._named(each).transcript.conversation)
        prompt = [*turns, *seeded_tokens("shared", shared), *prompt]
        if earlier and not prompt:
            raise NotChecked(f"{earlier[0]!r} did not fit, so there is nothing to follow")
        if not prompt or not all(token in range(words) for token in prompt):
            raise ValueError(f"the prompt of {name!r} needs one or more tokens below {words}")
        requests = [request] if request else self._start(name, is_stream, prompt, options)
        self._note_sent("update" if is_stream else "add", requests[0], prompt, options)

        def send_to_every_answer() -> None:
            for each in requests:
                each.send(prompt, options)

        self._act(action, send_to_every_answer)

    def _start(
        self, name: str, is_stream: bool, prompt: list[int], options: dict[str, Any]
    ) -> list[ComparedRequest]:
        """With `n`, each answer is a request, and has the name that vLLM gives it."""
        model = self.model
        if number := options.get("adapter"):
            if number not in range(1, len(model.adapters) + 1):
                raise ValueError(f"this engine has {len(model.adapters)} adapters, from 1 on")
            folder, model = model.adapters[number - 1]
            options["adapter"] = number, str(folder)
        call = Call(self.llm, self.driver.loop, name, None if is_stream else prompt, options)
        names = [f"{i}_{name}" for i in range(len(call.replies))] if call.replies[1:] else [name]
        strays, length = self._strays_for(name), self.setup.max_model_len
        started = [
            ComparedRequest(own, call, is_stream, Transcript(own, length, strays, model), index)
            for index, own in enumerate(names)
        ]
        self._requests += started
        return started

    def _note_sent(self, verb: str, request: ComparedRequest | None = None, *given: Any) -> None:
        counts = [len(each.reply.received) for each in self._requests]
        number = self._requests.index(request) if request else None
        self.sent.append(Sent(verb, number, counts, *given))

    def _strays_for(self, name: str) -> Iterable[int]:
        """Returns the tokens that may still be on their way to an aborted request of this name."""
        last = next((r for r in reversed(self._requests) if r.name == name), None)
        if last is None or not last.is_aborted or self.setup.random_ids:
            return ()
        in_flight = _STEPS_IN_FLIGHT * (1 + (self.setup.drafts if self.setup.speculation else 0))
        is_stepped = self.setup.driver == "stepped"  # or the core may have run far ahead
        return last.transcript.next_tokens(in_flight if is_stepped else self.setup.max_model_len)

    def _act(self, action: Action | None, work: Callable[[], object]) -> None:
        __tracebackhide__ = True
        if self._earlier_fault:
            self._has_failed = True
            raise self._earlier_fault
        try:
            super()._act(action, work)
        except CannotGoOn as end:
            ending: CheckFailed = end
        else:
            return
        if ending.check == "progress" and self._goes_on_alone():
            ending = ending.with_clue("goes_on_alone", "it goes on with the cache to itself")
        self._fail(ending)

    def _goes_on_alone(self) -> bool:
        """Tells a request that waits for others' KV blocks from one that the engine has lost."""
        if not (self._awaited() and outgrow_the_cache(self.setup, self._requests)):
            return False
        first = self._awaited()[0]
        others = [
            request
            for request in self._requests
            if request.is_live and request.call is not first.call
        ]
        self.history.note(f"to see what {first.name!r} waits for, the others are aborted")
        for request in others:
            request.abort()
        self._steps_without_news = 0
        try:
            self.driver.settle()
            self._await_answers()
        except CannotGoOn as end:
            if end.check != "progress":
                self._note_broken(end)
            return False
        return bool(others)

    def _stall(self, words: str, code: str) -> CheckFailed:
        for first in self._awaited():
            words += f" while {first.name!r} waits"
            return first.with_clue(CannotGoOn("progress", words, code, request=first.name))
        return CannotGoOn("progress", words, code)

    def _judge_news(self) -> None:
        self._has_outgrown_the_cache |= outgrow_the_cache(self.setup, self._requests)
        if self.target.place == "simulated-gpu":
            self._heed_the_simulator()
        if death := self._death():
            if self._is_our_doing(death) and not self._broken:
                self._has_failed = True
                message = f"the {self.target} cannot run this: {death}"
                raise HarnessError(message) from self.driver.error
            victims = [r.name for r in self._requests if r.is_live]
            self.history.note(f"the engine dies, and with it {victims}")
            raise CannotGoOn(
                "engine died", death, "error", error="" if death == UNLOGGED else death
            )
        super()._judge_news()

    def _is_our_doing(self, death: str) -> bool:
        if self.target.place == "simulated-gpu" and (error := self.driver.error):
            return explain(error, is_simulated=True).finding.kind == "harness"
        return self.target.simulated and is_our_gap(death)

    def _faults_of(
        self, request: ComparedRequest, news: News, has_ended: bool
    ) -> Iterator[CheckFailed]:
        if news:
            self.checks.add("tokens")
        for each in request.judge(news, has_ended):
            yield state_clues.with_clue(each, request, self.history) if self._is_recurrent else each

    def _heed_the_simulator(self) -> None:
        """After a kernel that did not finish, nothing that the engine does can be judged."""
        try:
            ledger.take_problems().raise_first()
        except CheckFailed as fault:  # a real GPU would end the engine here
            self._fail(fault)
        except NotChecked:
            self.raise_if_broken()
            self._has_failed = True
            raise

    def _death(self) -> str | None:
        """Says why the engine died, if it did.

        Either the core can die, or the front end's one task that hands out all requests' outputs.
        """
        if death := self.driver.death():
            return death
        errors = (request.call.error for request in self._requests)
        error = next(filter(None, errors), None) if self.llm.errored else None
        return locate(error.__cause__ or error) if error else None

    def raise_if_broken(self, error: Exception | None = None) -> None:
        """`error` is what the test itself raised. A broken invariant is its likely cause."""
        __tracebackhide__ = True
        if self._broken and not self._has_failed:
            if error and not isinstance(error, HarnessError | NotChecked):
                self._note_broken(raised_in("the test", error))
            self._fail()

    def _fail(self, ending: CheckFailed | None = None) -> NoReturn:
        __tracebackhide__ = True
        self._has_failed = True
        failures = list(self._broken.values())
        if ending:
            failures[:1] = [*ending.symptoms, *(replace(e, came_first=True) for e in failures[:1])]
        raise fail_with(failures, self.history.report(self.setup)) from self.driver.error
