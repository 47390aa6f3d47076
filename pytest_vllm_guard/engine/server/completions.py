"""Asks a server for one completion of given tokens, in a thread of its own."""

from __future__ import annotations

import contextlib
import http.client
import math
import socket
import threading
from collections.abc import Mapping
from typing import Any

from pytest_vllm_guard.engine.server.running import RunningServer
from pytest_vllm_guard.live.client import RequestFailed, ServerClient

_PATH = "/v1/completions"
_PLAIN = {"temperature": 0, "ignore_eos": True}
_AS_TOKENS = {"return_token_ids": True, "return_tokens_as_token_ids": True}
_NEVER = 1e6  # whoever watches the server decides when it has stalled


class Completion(ServerClient):
    def __init__(
        self, server: RunningServer, name: str, prompt: list[int], options: Mapping[str, Any]
    ) -> None:
        super().__init__(server.url, server.key, sends_key_unverified=True)
        self.name, self.prompt, self.options = name, prompt, options
        self.name_in_the_core = f"cmpl-{name}-0"
        self.tokens: list[int] = []
        self.tables: list[dict[int, float]] = []
        self.prompt_tables: list[dict[int, float]] = []
        """These have every log-probability that vLLM gave, with a table for each position."""
        self.error: Exception | None = None
        self.is_aborted = False
        body = {"model": server.model, "prompt": prompt, "request_id": name}
        self._thread = threading.Thread(
            target=self._read, args=(body | _PLAIN | _AS_TOKENS | dict(options),), daemon=True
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

    def _read(self, body: dict[str, Any]) -> None:
        try:
            is_streamed = body.get("stream")
            replies = (
                self.stream(_PATH, body, _NEVER) if is_streamed else [self.ask(_PATH, body, _NEVER)]
            )
            for reply in replies:
                for choice in reply["choices"]:
                    self._take(choice)
        except (RequestFailed, AttributeError, LookupError, TypeError, ValueError) as error:
            self.error = None if self.is_aborted else error

    def _take(self, choice: dict[str, Any]) -> None:
        for table in filter(None, choice.get("prompt_logprobs") or ()):
            self.prompt_tables.append({int(k): _number(v["logprob"]) for k, v in table.items()})
        for table in (choice["logprobs"] or {}).get("top_logprobs", ()):
            self.tables.append({int(k.partition(":")[2]): _number(v) for k, v in table.items()})
        self.tokens += choice["token_ids"] or ()


def _number(given: float | None) -> float:
    """A stream has null in place of NaN."""
    return math.nan if given is None else given
