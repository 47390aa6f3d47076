"""The figures of a server's /metrics that tell whether it makes progress."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Metrics:
    """From a server's /metrics."""

    tokens: float
    """Prompt and generated, so far."""
    running: float
    waiting: float
    drafts: float
    cache_hits: float
    kv_usage: float = 0.0
    preemptions: float = 0.0
