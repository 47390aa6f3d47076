"""Takes a server through the stages of a measurement, and says how each one ended."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_vllm_guard.core.errors import CheckFailed, NotChecked, SetupError
from pytest_vllm_guard.live.addresses import why_unusable
from pytest_vllm_guard.live.client import RequestFailed, ServerClient
from pytest_vllm_guard.live.measurement import Level, Measurement
from pytest_vllm_guard.live.measuring import answers, shapes, speed
from pytest_vllm_guard.live.measuring.prompts import Prompt
from pytest_vllm_guard.live.measuring.session import Session

SHAPES, ANSWERS, SPEED = STAGES = ("shapes", "answers", "speed")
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


class Measuring:
    def __init__(self, server: ServerClient, wishes: Wishes) -> None:
        self._server, self._wishes = server, wishes
        model = _first_model(server)
        self._session = Session(server, model["id"], wishes.seconds, wishes.stall_seconds)
        self._context = int(model.get("max_model_len") or wishes.longest)
        self._before = server.metrics()
        self.measurement = Measurement(_settings(server, model))
        self.version = _version(server)

    def run(self, stage: str, say: Callable[[str], None]) -> None:
        """Raises CheckFailed if the server broke down, and NotChecked if it would not serve us."""
        steps = {SHAPES: self._shapes, ANSWERS: self._answers, SPEED: self._speed}[stage]
        doing = "the start"
        try:
            for doing in steps():
                say(f"{stage}: {doing}")
        except RequestFailed as failure:
            raise self._explained(failure, f"at {doing}", stage) from None
        except _ODD_REPLY as error:
            lack = f"{type(error).__name__}: {error}" if not self._wishes.prompts else "a field"
            raise NotChecked(f"at {doing}, a reply lacked what vLLM's have ({lack})") from None
        self._count_other_requests()

    def _shapes(self) -> Iterator[str]:
        return shapes.note_all(self._session, self.measurement)

    def _answers(self) -> Iterator[str]:
        longest, notes = min(self._context, self._wishes.longest), self.measurement.notes
        if longest < self._context:
            notes.append(f"The context's edge was not reached; --longest={self._context} does so.")
        yield "tokenising"
        asked = answers.questions(self._session, longest, self._wishes.prompts)
        self.measurement.probes = [each.probe for each in asked]
        yield from answers.ask_all(self._session, asked)
        after = self._server.metrics()
        if self._before and after and after.cache_hits == self._before.cache_hits:
            notes.append("No request hit the prefix cache, so that was not checked.")

    def _speed(self) -> Iterator[str]:
        output = min(self._wishes.output_tokens, self._context // 2)
        sizes = min(self._wishes.input_tokens, self._context - output), output
        self.measurement.levels = [Level(each, *sizes) for each in self._wishes.concurrency]
        return speed.time_all(self._session, self.measurement.levels)

    def _count_other_requests(self) -> None:
        time.sleep(0.1)  # the server counts a request just after its reply
        if self._before and (now := self._server.metrics()):
            seen = now.finished - self._before.finished + now.running + now.waiting
            self.measurement.other_requests = round(seen) - len(self._session.requests)

    def _explained(self, failure: RequestFailed, when: str, stage: str) -> Exception:
        # An error may quote the prompt.
        is_private = failure.body and self._wishes.prompts and stage == ANSWERS
        got = f"HTTP {failure.status}" if is_private else str(failure)
        if failure.timed_out:
            waited = f"no whole reply in {self._wishes.stall_seconds:g} s (see --stall-after)"
            return CheckFailed("progress", f"the server stalled {when}: {waited}")
        if failure.status is not None and failure.status < 500:
            return NotChecked(f"the server refused a request {when}: {got}")
        health = self._server.health()
        if health == 200 and failure.status == 503:
            return NotChecked(f"the server was too busy {when}: {got}")
        fate = "failed a request" if health == 200 else "died"
        return CheckFailed("progress", f"the server {fate} {when}: {got}; give its log to triage")


def _first_model(server: ServerClient) -> dict[str, Any]:
    try:
        match server.ask("/v1/models", None, _FIRST_SECONDS):
            case {"data": [{"id": str()} as model, *_]}:
                if isinstance(model.get("max_model_len"), int | None):
                    return dict(model)
        raise RequestFailed("no model", 200)
    except RequestFailed as failure:
        raise SetupError(why_unusable(server.url, "/v1/models", failure)) from None


def _settings(server: ServerClient, model: dict[str, Any]) -> dict[str, str]:
    settings = {
        "model": str(model.get("root") or model["id"]),
        "max_model_len": str(model.get("max_model_len")),
    }
    with contextlib.suppress(RequestFailed):
        cache = server.cache_settings()
        settings |= {name: cache[name] for name in _CACHE_SETTINGS if name in cache}
    return settings


def _version(server: ServerClient) -> str:
    with contextlib.suppress(RequestFailed, *_ODD_REPLY):
        return str(server.ask("/version", None, _FIRST_SECONDS)["version"])
    return "unknown"
