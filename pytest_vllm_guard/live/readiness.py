"""Asks the engines how they are, since one that is frozen leaves its metrics as they were."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass

from pytest_vllm_guard.live.client import ServerClient

READY, SLEEPING, SILENT, DEAD, FAILED = (
    "ready",
    "sleeping",
    "probe_timeout",
    "engine_dead",
    "probe_failed",
)
"""Apart from the first, these are the reasons that /health_generate gives."""

_MOST_SECONDS_APART = 10.0
_MOST_SECONDS_TO_ANSWER = 3.0


@dataclass(frozen=True)
class Readiness:
    state: str | None = None
    engines: tuple[str, ...] = ()
    """The state is of these engines, or of all if none is named."""

    def of(self, engine: str) -> str | None:
        return self.state if not self.engines or engine in self.engines else None


class Prober:
    """An idle engine runs its model for each probe, so one that is well is asked less often."""

    def __init__(self, server: ServerClient, stall_seconds: float) -> None:
        self._server = server
        self._apart = min(_MOST_SECONDS_APART, stall_seconds / 4)
        self._patience = min(_MOST_SECONDS_TO_ANSWER, max(stall_seconds / 4, 0.1))
        self._asked = -math.inf
        self.latest = Readiness()

    def poll(self) -> Readiness:
        if self.latest.state == SILENT or time.monotonic() - self._asked >= self._apart:
            self._asked = time.monotonic()
            self.latest = self._ask() or self.latest
        return self.latest

    def _ask(self) -> Readiness | None:
        """Returns None for a probe that was lost. The server keeps waiting after its timeout."""
        path = f"/health_generate?timeout_s={self._patience:g}"
        match self._server.reply_to(path, self._patience):
            case 200, _:
                return Readiness(READY)
            case 503, {"reason": str(reason), "engine_ranks": list(ranks)}:
                return Readiness(reason, tuple(map(str, ranks)))
            case 503, {"reason": str(reason)}:
                return Readiness(reason)
            case 404, _:  # a pause sets no metric, and releases with no such probe have this one
                is_paused = self._server.reply_to("/is_paused")[1] == {"is_paused": True}
                return Readiness(SLEEPING if is_paused else None)
        return Readiness() if self.latest.state == READY else None
