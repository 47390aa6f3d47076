"""Sends requests to a server, under a watchdog that reads /metrics and not /health."""

from __future__ import annotations

import concurrent.futures
import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from pytest_vllm_guard.datatypes.errors import CheckFailed, Stalled
from pytest_vllm_guard.engine.drivers.server import Server
from pytest_vllm_guard.engine.oracles.tiny_models import seeded_tokens
from pytest_vllm_guard.engine.oracles.transcript import Transcript
from pytest_vllm_guard.live.client import RequestFailed
from pytest_vllm_guard.live.watchdog import Watchdog

_POLL_SECONDS = 0.2
_PREFIXES = 3
_PREFIX_TOKENS = 32
_LONGEST_REPLY_SECONDS = 3600


class Load:
    """Sends prompts that share prefixes, and checks the tokens if the server is exact."""

    def __init__(self, server: Server, stall_seconds: float) -> None:
        self.answered = 0
        self._server = server
        self._stall_seconds = stall_seconds
        self._numbers = itertools.count()
        self._pending: dict[Future[list[int]], tuple[str, list[int], int]] = {}

    def send(self, requests: int, max_tokens: int = 4) -> None:
        for number in itertools.islice(self._numbers, requests):
            name = f"request {number}"
            prompt = seeded_tokens(f"prefix {number % _PREFIXES}", _PREFIX_TOKENS)
            prompt += seeded_tokens(name, 1 + number % 7)
            reply = Future[list[int]]()
            self._pending[reply] = name, prompt, max_tokens
            # A daemon thread lets us exit even if a hung server never answers.
            threading.Thread(
                target=self._ask, args=(reply, prompt, max_tokens), daemon=True
            ).start()

    def _ask(self, reply: Future[list[int]], prompt: list[int], max_tokens: int) -> None:
        try:
            reply.set_result(self._server.complete(prompt, max_tokens, _LONGEST_REPLY_SECONDS))
        except RequestFailed as error:
            reply.set_exception(error)

    def watch(self, until: Callable[[], bool] = lambda: False) -> None:
        """Waits until every request has been answered, or until `until` returns true."""
        __tracebackhide__ = True
        self._server.checks.add("progress")
        watchdog = Watchdog(time.monotonic())
        while self._pending and not until():
            done, _ = concurrent.futures.wait(self._pending, _POLL_SECONDS)
            for reply in done:
                self._judge(reply, *self._pending.pop(reply))
            metrics = self._server.metrics()
            seconds = watchdog.stalled_for(time.monotonic(), metrics, bool(self._pending))
            if seconds > self._stall_seconds:
                raise Stalled(seconds, len(self._pending), self._server.health())

    def _judge(self, reply: Future[list[int]], name: str, prompt: list[int], count: int) -> None:
        __tracebackhide__ = True
        if error := reply.exception():
            raise CheckFailed(
                "harm", f"{name} was valid, and got {error}", "failed", request=name, error=error
            ) from error
        tokens = reply.result()
        if len(tokens) != count:
            raise CheckFailed(
                "tokens", f"{name} got {len(tokens)} tokens, not {count}", "count", request=name
            )
        if self._server.is_exact:
            self._server.checks.add("tokens")
            transcript = Transcript(name, max_model_len=len(prompt) + count)
            transcript.send(prompt, {"max_tokens": count})
            for token in tokens:
                transcript.receive(token)
        self.answered += 1
