"""Takes a server through the stages of a measurement, and says how each one ended."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.secrets import hide_in_text
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.live.addresses import why_unusable
from pytest_vllm_guard.live.client import RequestFailed, ServerClient
from pytest_vllm_guard.live.kinds import workload
from pytest_vllm_guard.live.kinds.subject import Subject
from pytest_vllm_guard.live.measure import answers, shapes, speed
from pytest_vllm_guard.live.measure.prompts import Prompt
from pytest_vllm_guard.live.measure.session import Session
from pytest_vllm_guard.live.measure.traffic import Traffic
from pytest_vllm_guard.live.measurement import Level, Measurement

SHAPES, ANSWERS, SPEED, REQUESTS = STAGES = ("shapes", "answers", "speed", "requests")
SHORTEST = 32

_FIRST_SECONDS = 30.0
_CACHE_SETTINGS = ("cache_dtype", "enable_prefix_caching", "block_size", "num_gpu_blocks")
_ODD_REPLY = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


@dataclass(frozen=True)
class Wishes:
    prompts: Sequence[Prompt]
    longest: int
    concurrency: Sequence[int]
    input_tokens: int
    output_tokens: int
    seconds: float
    stall_seconds: float
    most_scored: int


class Measuring:
    def __init__(self, traffic: Traffic, wishes: Wishes, turns: str | None = None) -> None:
        """This sends no request that the model has to answer."""
        server = self._server = traffic.server
        self._traffic, self._wishes = traffic, wishes
        model = _first_model(server)
        self._session = Session(traffic, model["id"], wishes.seconds, wishes.stall_seconds)
        self._context = int(model.get("max_model_len") or wishes.longest)
        self._knows_its_context = bool(model.get("max_model_len"))
        self._has_broken_down = False
        self.measurement = Measurement(_settings(server, model), turns=turns)
        self.version = _version(server)

    def steps(self, stage: str) -> Iterator[str]:
        """Yields what it is about to do, and has no request under way meanwhile.

        It raises CheckFailed if the server is at fault, and NotChecked if it cannot be measured.
        """
        if self._has_broken_down:
            raise NotChecked("the server broke down in an earlier stage")
        steps = (self._shapes, self._answers, self._speed, self._requests)[STAGES.index(stage)]
        doing = "the start"
        try:
            self._traffic.require_no_others()
            for doing in steps():
                yield doing
                self._traffic.require_no_others()
        except RequestFailed as failure:
            raise self._explained(failure, f"at {doing}", stage) from None
        except _ODD_REPLY as error:
            lack = f"{type(error).__name__}: {error}" if not self._wishes.prompts else "a field"
            why = f"at {doing}, a reply lacked what vLLM's have ({hide_in_text(lack)})"
            raise NotChecked(why) from None
        finally:
            if not self._has_broken_down:
                self.measurement.other_requests = self._traffic.others()

    def _shapes(self) -> Iterator[str]:
        return shapes.note_all(self._session, self.measurement)

    def _answers(self) -> Iterator[str]:
        longest, notes = min(self._context, self._wishes.longest), self.measurement.notes
        if longest < self._context:
            notes.append(f"The context's edge was not reached; --longest={self._context} does so.")
        yield "tokenising"
        asked = answers.questions(self._session, longest, self._wishes.prompts)
        self.measurement.probes = [each.probe for each in asked]
        if self.measurement.has_no_prefix_cache:
            notes.append("The server's prefix cache is off, so it has no cases.")
        yield from answers.ask_all(self._session, asked, self._wishes.most_scored)

    def _speed(self) -> Iterator[str]:
        output = min(self._wishes.output_tokens, self._context // 2)
        sizes = min(self._wishes.input_tokens, self._context - output), output
        self.measurement.levels = [Level(each, *sizes) for each in self._wishes.concurrency]
        return speed.time_all(self._session, self.measurement.levels, self.measurement.rounds)

    def _requests(self) -> Iterator[str]:
        subject = Subject(
            self._server,
            self._session.model,
            self._context,
            at_once=max(self._wishes.concurrency),
            seconds=min(_FIRST_SECONDS, self._wishes.stall_seconds),
            reaches_the_edge=self._knows_its_context and self._context <= self._wishes.longest,
            has_other_traffic=self._traffic.may_be_busy,
            sending=self._session.sending,
        )
        notes = self.measurement.notes
        for kind, send in workload.parts(subject):
            yield kind
            self.measurement.kinds.append(outcome := send())
            notes += [each for each in outcome.left_out if each not in notes]

    def _explained(self, failure: RequestFailed, when: str, stage: str) -> Exception:
        # An error may quote the prompt.
        is_private = failure.body and self._wishes.prompts and stage == ANSWERS
        got = f"HTTP {failure.status}" if is_private else str(failure)
        if failure.is_of_nan:
            message = f"the server computed NaN or infinity {when}: {got}"
            return CheckFailed("numbers", message, "not_finite", error=got)
        if failure.timed_out:
            self._has_broken_down = True
            waited = f"no whole reply in {self._wishes.stall_seconds:g} s (see --stall-after)"
            return CheckFailed("progress", f"the server stalled {when}: {waited}", "no_reply")
        if failure.status is not None and (
            failure.status < 500 or shapes.lacks_a_template(failure)
        ):
            return NotChecked(f"the server refused a request {when}: {got}")
        health = self._server.health()
        if health == 200 and failure.status == 503:
            return NotChecked(f"the server was too busy {when}: {got}")
        self._has_broken_down = health != 200
        code, fate = ("failed", "failed a request") if health == 200 else ("died", "died")
        message = f"the server {fate} {when}: {got}; give its log to triage"
        return CheckFailed("progress", message, code, error=got)


def _first_model(server: ServerClient) -> dict[str, Any]:
    try:
        match server.ask("/v1/models", None, _FIRST_SECONDS):
            case {"data": [{"id": str()} as model, *_]}:
                if isinstance(model.get("max_model_len"), int | None):
                    return dict(model)
        raise RequestFailed("no model", 200)
    except RequestFailed as failure:
        raise SetupError(why_unusable(server, "/v1/models", failure)) from None


def _settings(server: ServerClient, model: dict[str, Any]) -> dict[str, str]:
    settings = {
        "model": str(model.get("root") or model["id"]),
        "max_model_len": str(model.get("max_model_len")),
    }
    with contextlib.suppress(RequestFailed):
        cache = server.cache_settings()
        settings |= {name: cache[name] for name in _CACHE_SETTINGS if name in cache}
    return {name: hide_in_text(value) for name, value in settings.items()}


def _version(server: ServerClient) -> str:
    with contextlib.suppress(RequestFailed, *_ODD_REPLY):
        return hide_in_text(str(server.ask("/version", None, _FIRST_SECONDS)["version"]))
    return "unknown"
