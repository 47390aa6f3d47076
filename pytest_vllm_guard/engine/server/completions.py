"""Makes one request of a server, such as for a completion, in a thread of its own."""

from __future__ import annotations

import contextlib
import http.client
import math
import socket
import threading
from collections.abc import Mapping
from typing import Any

from pytest_vllm_guard.engine.server.running import NO_TIMEOUT, RunningServer
from pytest_vllm_guard.live.client import RequestFailed, ServerClient

_PLAIN = {"temperature": 0, "ignore_eos": True}
_AS_TOKENS = {"return_token_ids": True, "return_tokens_as_token_ids": True}


class Call(ServerClient):
    def __init__(
        self, server: RunningServer, name: str, path: str, body: object, is_streamed: bool = False
    ) -> None:
        super().__init__(server.url, server.key, sends_key_unverified=True)
        self.name = name
        self.replies: list[Any] = []
        self.error: Exception | None = None
        self.is_aborted = False
        self._thread = threading.Thread(
            target=self._read, args=(path, body, is_streamed), daemon=True
        )
        self._thread.start()

    @property
    def has_ended(self) -> bool:
        return not self._thread.is_alive()

    def abort(self) -> None:
        """Hangs up, as a client does."""
        self.is_aborted = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _connect(self, timeout: float) -> tuple[http.client.HTTPConnection, str | None]:
        connection, key = super()._connect(timeout)
        self._socket = connection.sock
        return connection, key

    def _read(self, path: str, body: object, is_streamed: bool) -> None:
        try:
            for reply in (
                self.stream(path, body, NO_TIMEOUT)
                if is_streamed
                else [self.ask(path, body, NO_TIMEOUT)]
            ):
                self._take_reply(reply)
        except (RequestFailed, AttributeError, LookupError, TypeError, ValueError) as error:
            self.error = None if self.is_aborted else error

    def _take_reply(self, reply: Any) -> None:
        self.replies.append(reply)


class Completion(Call):
    _PATH, _IN_THE_CORE = "/v1/completions", "cmpl-{}-0"

    def __init__(
        self, server: RunningServer, name: str, prompt: list[int], options: Mapping[str, Any]
    ) -> None:
        self.prompt, self.options = prompt, options
        self.name_in_the_core = self._IN_THE_CORE.format(name)
        self.tokens: list[int] = []
        self.tables: list[dict[int, float]] = []
        self.prompt_tables: list[dict[int, float]] = []
        """These have every log-probability that vLLM gave, with a table for each position."""
        body = {"model": server.model, "request_id": name} | ({"prompt": prompt} if prompt else {})
        body |= _PLAIN | _AS_TOKENS | dict(options)
        super().__init__(server, name, self._PATH, body, bool(body.get("stream")))

    def _take_reply(self, reply: Any) -> None:
        for choice in reply["choices"]:
            self._take(choice)

    def _take(self, choice: dict[str, Any]) -> None:
        for table in filter(None, choice.get("prompt_logprobs") or ()):
            self.prompt_tables.append({int(k): _number(v["logprob"]) for k, v in table.items()})
        for table in (choice["logprobs"] or {}).get("top_logprobs", ()):
            self.tables.append(_by_id(table))
        self.tokens += choice["token_ids"] or ()


class Chat(Completion):
    """Its `messages` are among its options, and the server says what tokens they became."""

    _PATH, _IN_THE_CORE = "/v1/chat/completions", "chatcmpl-{}"

    def _take_reply(self, reply: Any) -> None:
        self.prompt = reply.get("prompt_token_ids") or self.prompt
        super()._take_reply(reply)

    def _take(self, choice: dict[str, Any]) -> None:
        for chosen in (choice.get("logprobs") or {}).get("content") or ():
            named = {each["token"]: each["logprob"] for each in (chosen, *chosen["top_logprobs"])}
            self.tables.append(_by_id(named))
        self.tokens += choice.get("token_ids") or ()


def _by_id(table: dict[str, float | None]) -> dict[int, float]:
    return {int(token.partition(":")[2]): _number(value) for token, value in table.items()}


def _number(given: float | None) -> float:
    """A stream has null in place of NaN."""
    return math.nan if given is None else given
