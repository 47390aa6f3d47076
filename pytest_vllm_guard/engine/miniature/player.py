"""Plays a miniature's traffic on its server, and keeps each answer for the comparison."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from pytest_vllm_guard.datatypes.engines import Action
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.engine.miniature import choices, load
from pytest_vllm_guard.engine.miniature.comparison import Answer
from pytest_vllm_guard.engine.miniature.traffic import CROWDED, Traffic
from pytest_vllm_guard.engine.server.completions import Call, Completion
from pytest_vllm_guard.engine.server.core_observer import Observer
from pytest_vllm_guard.engine.server.running import RunningServer
from pytest_vllm_guard.engine.start import workers
from pytest_vllm_guard.engine.workloads.workload import MISSED, Part
from pytest_vllm_guard.live.client import RequestFailed

# Some sound settings rule it out, such as LoRA on the head. The request then goes without it.
_MAY_BE_REFUSED = "prompt_logprobs"
_MOST_HELD_STEPS = 500
_RAMP, _FOLLOWERS = 4, 8


class MiniaturePlayer:
    """Its verbs are those of an `Action`.

    One core is held while a wave arrives, so that a seed decides its steps. Replicas run freely,
    since they wait for one another.
    """

    last_part: str | None = None
    window: int | None = None
    sure_draft: int | None = None

    def __init__(self, server: RunningServer, journal: Journal) -> None:
        self.server, self._journal = server, journal
        self._can_hold = len(server.cores) == 1
        self.answers: list[Answer] = []
        self._texts: list[list[int]] = []
        self._asked: dict[str, Completion] = {}
        self._calls: list[Completion] = []

    def serve(self, seed: int) -> None:
        self.answers, self._texts = [], []
        if why := self.server.why_no_rows:
            sentence = f"The worker's positions, tokens and blocks were not checked: {why}."
            self._journal.leave_out(sentence)
        self._take_compiled()
        self.traffic = Traffic(self.server.limits, seed, self._texts, self.window, self.sure_draft)
        self.play_parts(self.traffic.parts())

    def apply_load(self, adapters: list[str], seed: int, round_: int) -> None:
        """Nothing holds the core or reads its workers, so that their own timing decides.

        A maintainer's later rounds ramp up.
        """
        server = self.server
        clients = 2 * server.limits.requests * len(server.cores) << round_ % _RAMP
        part = self.traffic.load([server.model, *adapters], seed, clients + _FOLLOWERS)
        self._journal.begin(f"serve: {part.name}")
        calls = load.apply(server, part.waves[0], clients)
        for call in calls:
            self._require_an_answer(call)
        server.require_rest()
        self._keep_answers(part.name, calls)

    def take_answers(self) -> list[Answer]:
        taken, self.answers = self.answers, []
        return taken

    def take_answers_by_model(self) -> dict[str, list[Answer]]:
        taken = defaultdict(list)
        for answer in self.take_answers():
            taken[self._asked[answer.request].options.get("model", "")].append(answer)
        return taken

    def play_parts(self, parts: Iterable[Part]) -> None:
        journal, totals = self._journal, self.server.history.totals
        for part in parts:
            journal.begin(f"serve: {part.name}")
            before = totals.copy()
            for wave in part.waves:
                self._keep_answers(part.name, self.play(wave))
            if part.aim in MISSED and totals[part.aim] == before[part.aim]:
                journal.leave_out(MISSED[part.aim])
            compiled = journal.found.compiled_while_serving
            compiled[:] = dict.fromkeys([*compiled, *self._take_compiled()])
            journal.raise_refusal()
            # After a gap the numbers can no longer mean anything.
            if journal.found.is_in_doubt or part.name == self.last_part:
                return

    def _take_compiled(self) -> list[str]:
        if not self._journal.is_simulated:
            return []
        return self.server.ask(lambda core: workers.take_compiled(core.executor))[0]

    def play(self, actions: Iterable[Action]) -> list[Completion]:
        server, can_hold, self._calls = self.server, self._can_hold, []

        def begin(core: Observer) -> None:
            core.recorder.forget_names()
            core.recorder.read_workers(True)
            if can_hold:
                core.hold()

        server.ask(begin)
        server.seen.clear()
        server.history.sampled.clear()
        for action in actions:
            getattr(self, action.verb)(*action.arguments, **action.options)
        server.ask(Observer.release)
        server.wait_until(lambda: all(each.has_ended for each in self._calls))
        for call in self._calls:
            self._require_an_answer(call)
        server.require_rest()
        server.ask(lambda core: core.recorder.read_workers(False))
        return self._calls

    def add(self, name: str, prompt: list[int], **options: Any) -> None:
        server = self.server
        call = self._asked[name] = Completion(server, name, prompt, options)
        server.wait_until(lambda: call.name_in_the_core in server.seen or call.has_ended)
        if _status_of(call) == 400 and _MAY_BE_REFUSED in options and not _is_of_nan(call):
            self._journal.leave_out(f"vLLM declined a request with {_MAY_BE_REFUSED}.")
            del options[_MAY_BE_REFUSED]
            self.add(name, prompt, **options)
        else:
            self._calls.append(call)

    def abort(self, name: str) -> None:
        call, cores = self._asked[name], self.server.cores
        call.abort()
        self.server.wait_until(lambda: all(call.name_in_the_core not in c.requests for c in cores))

    def step(self, count: int = 1) -> None:
        for _ in range(count):
            self._step()

    def _step(self) -> bool:
        """Returns False if there was nothing to do."""
        server, history = self.server, self.server.history
        steps = history.steps
        if self._can_hold and not server.ask(Observer.grant)[0]:
            return False
        cores = () if self._can_hold else server.cores  # a free one may run out of work
        server.wait_until(
            lambda: history.steps > steps or (cores and not any(each.requests for each in cores))
        )
        return history.steps > steps

    def wait(self, tokens: int) -> None:
        """Waits until the workers have sampled so many tokens for each request."""
        sampled = self.server.history.sampled
        for _ in range(_MOST_HELD_STEPS):
            if all(sampled[each.name_in_the_core] >= tokens for each in self._calls):
                return
            self._step()

    def squeeze(self) -> None:
        """Takes the free blocks, as other requests would, until a request is preempted."""
        server, totals = self.server, self.server.history.totals
        before = totals["preemptions"]
        for _ in range(_MOST_HELD_STEPS):
            server.ask(Observer.take_free_blocks)
            if totals["preemptions"] > before or not self._step():
                break
        server.ask(Observer.return_blocks)

    def _require_a_reply(self, call: Call) -> None:
        if call.error:
            self.server.require_health()
            if (status := _status_of(call)) in (401, 403, 429):
                raise NotChecked(f"a middleware turned us away ({call.error}); rehearse without it")
            message = f"request {call.name}, which is valid, got {call.error}"
            raise CheckFailed("requests", message, "failed", status=status)

    def _require_an_answer(self, call: Completion) -> None:
        """Sound settings may rule out one of our options, so only a plain request must pass."""
        if _is_of_nan(call):
            message = f"request {call.name} has NaN or infinity among its log-probabilities"
            raise CheckFailed("answers", message, "not_finite")
        if _status_of(call) == 400:
            raise NotChecked(f"vLLM declined one of the miniature's requests: {call.error}")
        self._require_a_reply(call)
        if not call.is_aborted and len(call.tokens) != (owed := call.options["max_tokens"]):
            message = f"a request for {owed} tokens ended with {len(call.tokens)}"
            raise CheckFailed("tokens", message, "count")

    def _keep_answers(self, part: str, calls: list[Completion]) -> None:
        """How much of its answer an aborted request has read depends on the sockets' timing."""
        for call in (each for each in calls if not each.is_aborted):
            choices.check_choices(call.name, call.tokens, call.tables, dict(call.options))
            if "prompt_logprobs" in call.options:
                choices.check_prompt(call.name, call.prompt, call.prompt_tables)
            self._asked[call.name] = call
            self._texts.append(text := call.prompt + call.tokens)
            self.answers.append(Answer(part, call.name, text, [*call.prompt_tables, *call.tables]))

    def repeat_alone(self, answers: list[Answer]) -> None:
        """Under batch invariance, neither other requests nor the cache may change one bit."""
        for first in [each for each in answers if each.part in CROWDED]:
            asked = self._asked[first.request]
            self.forget_prefixes()
            (alone,) = self.play([Action("add", (asked.name, asked.prompt), dict(asked.options))])
            choices.check_repeat(first, alone.tables)

    def forget_prefixes(self) -> None:
        self.server.ask(lambda core: core.core.reset_prefix_cache())


def _status_of(call: Call) -> int | None:
    return call.error.stated_status if isinstance(call.error, RequestFailed) else None


def _is_of_nan(call: Call) -> bool:
    return isinstance(call.error, RequestFailed) and call.error.is_of_nan
