"""Keeps a server full of clients for a while, with nothing holding its engine."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_vllm_guard.datatypes.engines import Action
from pytest_vllm_guard.engine.miniature.traffic import LEAVES_AFTER
from pytest_vllm_guard.engine.server.completions import Completion
from pytest_vllm_guard.engine.server.running import RunningServer


def apply(server: RunningServer, requests: Sequence[Action], clients: int) -> list[Completion]:
    """Each client sends its next request as soon as its last one has ended."""
    waiting, calls = list(reversed(requests)), list[Completion]()
    active: dict[Completion, int | None] = {}

    def is_over() -> bool:
        for call, patience in list(active.items()):
            if patience is not None and len(call.tokens) >= patience:
                call.abort()
            if call.has_ended:
                del active[call]
        while waiting and len(active) < clients:
            (name, prompt), options = waiting[-1].arguments, dict(waiting.pop().options)
            patience = options.pop(LEAVES_AFTER, None)
            calls.append(Completion(server, name, prompt, options))
            active[calls[-1]] = patience
        return not active

    server.wait_until(is_over)
    return calls
