"""Sends a measurement's requests, within its limits of time."""

from __future__ import annotations

import contextlib
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.live.client import RequestFailed
from pytest_vllm_guard.live.kinds.cases import GREEDY
from pytest_vllm_guard.live.measure.texts import harbour_log
from pytest_vllm_guard.live.measure.traffic import Traffic

COMPLETIONS = "/v1/completions"

_CHARACTERS_A_TOKEN = 5
_Item = TypeVar("_Item")
_Outcome = TypeVar("_Outcome")


class Session:
    def __init__(self, traffic: Traffic, model: str, seconds: float, stall: float) -> None:
        self.server, self.model, self._traffic = traffic.server, model, traffic
        self._deadline, self._stall = time.monotonic() + seconds, stall
        self._text: list[int] = []
        self._has_several_engines = False
        with contextlib.suppress(RequestFailed):
            self._has_several_engines = len(self.server.engines()) > 1

    def fixed_tokens(self, count: int) -> list[int]:
        """Returns the fixed text's start. It is tokenised in pieces that fit any context."""
        if len(self._text) < count:
            self._text = []
            lines = harbour_log(2 * _CHARACTERS_A_TOKEN * count + 1000).splitlines(keepends=True)
            for start in range(0, len(lines), 8):
                if len(self._text) <= count:
                    piece = "".join(lines[start : start + 8])
                    self._text += self.tokenise({"prompt": piece, "add_special_tokens": not start})
        return self._text[:count]

    def tokenise(self, prompt: dict[str, Any]) -> list[int]:
        with self._bounded() as timeout:
            reply = self.server.ask("/tokenize", {"model": self.model, **prompt}, timeout)
            return [int(each) for each in reply["tokens"]]

    def ask(self, path: str, body: dict[str, Any]) -> Any:
        """Each engine of a server has its own prefix cache, so a body with a salt goes to one."""
        engine = 0 if "cache_salt" in body and self._has_several_engines else None
        with self.sending() as timeout:
            return self.server.ask(path, self._completed(body), timeout, engine)

    def stream(self, path: str, body: dict[str, Any]) -> Iterator[Any]:
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        with self.sending() as timeout:
            yield from self.server.stream(path, self._completed(body) | streamed, timeout)

    @contextlib.contextmanager
    def sending(self) -> Iterator[float]:
        """Surrounds a request that the model has to answer, and gives its time limit."""
        with self._bounded() as timeout, self._traffic.ours():
            yield timeout

    def _completed(self, body: dict[str, Any]) -> dict[str, Any]:
        """A new salt keeps a request from the prefix cache."""
        return {"model": self.model, **GREEDY, "ignore_eos": True, "cache_salt": new_salt(), **body}

    @contextlib.contextmanager
    def _bounded(self) -> Iterator[float]:
        out_of_time = NotChecked("the time was up; raise --max-seconds, or lower --longest")
        if (left := self._deadline - time.monotonic()) <= 0:
            raise out_of_time
        try:
            yield min(left, self._stall)
        except RequestFailed as failure:
            if left < self._stall and time.monotonic() >= self._deadline:
                raise out_of_time from failure
            raise


def new_salt() -> str:
    return uuid.uuid4().hex


def at_once(send: Callable[[_Item], _Outcome], items: Sequence[_Item]) -> list[_Outcome]:
    with ThreadPool(len(items)) as pool:  # unlike an executor's, its threads never delay an exit
        return pool.map(send, items, chunksize=1)
