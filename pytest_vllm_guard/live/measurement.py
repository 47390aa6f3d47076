"""Defines what `vllm-guard measure` keeps of a server. docs/run-record.md describes it."""

from __future__ import annotations

from dataclasses import dataclass, field

ALONE, IN_A_BATCH, AFTER_A_HIT = CONDITIONS = ("alone", "in a batch", "after a prefix hit")
ROUNDS = 6
"""Each level of concurrency is timed so often."""


@dataclass
class Step:
    """One generated token. A token's name is a hash that only the prompt's owner can undo."""

    token: str
    logprobs: dict[str, float]
    """These are of that token and of the likeliest others."""


@dataclass
class Answer:
    prompt_logprobs: list[float]
    """These begin at the second token. A request for them cannot hit the prefix cache."""
    steps: list[Step]


@dataclass
class Probe:
    """One prompt, and the repeats of its answer under each condition."""

    name: str
    length: int
    text_hash: str
    tokens_hash: str
    answers: dict[str, list[Answer]] = field(default_factory=dict)


@dataclass
class Round:
    """These are the means over requests that were sent at once."""

    first_token_ms: float
    per_token_ms: float
    tokens_per_second: float
    drafts: float = 0
    accepted_drafts: float = 0


@dataclass
class Level:
    concurrency: int
    input_tokens: int
    output_tokens: int
    rounds: list[Round] = field(default_factory=list)


@dataclass
class Measurement:
    settings: dict[str, str] = field(default_factory=dict)
    probes: list[Probe] = field(default_factory=list)
    levels: list[Level] = field(default_factory=list)
    shapes: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each kind of reply, this has the type of each field, by its path."""
    other_requests: int | None = None
    """The server had so many more requests than we sent. It is None if /metrics does not say."""
    notes: list[str] = field(default_factory=list)

    @property
    def is_cut_short(self) -> bool:
        lacks_answers = any(len(each.answers) < len(CONDITIONS) for each in self.probes)
        return lacks_answers or any(len(each.rounds) < ROUNDS for each in self.levels)

    def doubts(self, name: str) -> list[str]:
        """Says why the server of this name was not ours alone."""
        others = self.other_requests or 0
        if others < 0:
            return [
                f"The {name} did not count {-others:,} of our requests, as behind a load balancer."
            ]
        return [f"The {name} had other traffic: {others:,} requests were not ours."] * bool(others)
