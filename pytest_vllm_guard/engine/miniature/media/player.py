"""Plays requests that are no plain completions, and keeps each with the name of its part."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from pytest_vllm_guard.engine.miniature.player import MiniaturePlayer
from pytest_vllm_guard.engine.server.completions import Call, Chat, Completion
from pytest_vllm_guard.engine.workloads.workload import Part


class MediaPlayer(MiniaturePlayer):
    played: list[tuple[str, Any]]

    def play_parts(self, parts: Iterable[Part]) -> None:
        self.played = []
        super().play_parts(parts)

    def chat(self, name: str, **options: Any) -> None:
        call = self._asked[name] = Chat(self.server, name, [], options)
        self._calls.append(call)
        self.server.wait_until(lambda: call.name_in_the_core in self.server.seen or call.has_ended)

    def post(self, name: str, path: str, body: object, count: int, stream: bool = False) -> None:
        """Waits until the engine has `count` more requests."""
        awaited = len(self.server.seen) + count
        call: Any = Call(self.server, name, path, body, stream)
        self._calls.append(call)
        self.server.wait_until(lambda: len(self.server.seen) >= awaited or call.has_ended)

    def _require_an_answer(self, call: Call) -> None:
        if isinstance(call, Completion):
            super()._require_an_answer(call)
        else:
            self._require_a_reply(call)

    def _keep_answers(self, part: str, calls: list[Completion]) -> None:
        self.played += [(part, call) for call in calls if not call.is_aborted]
