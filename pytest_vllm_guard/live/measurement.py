"""Defines what `vllm-guard measure` keeps of a server. docs/run-record.md describes it."""

from __future__ import annotations

from dataclasses import dataclass, field

from pytest_vllm_guard.live.kinds.subject import Outcome

ALONE, IN_A_BATCH, AFTER_A_HIT = CONDITIONS = ("alone", "in a batch", "after a prefix hit")
AFTER_A_WHOLE_HIT = "after a whole prefix hit"
HITS = (AFTER_A_HIT, AFTER_A_WHOLE_HIT)
"""A record has one answer for each of these, in this order, under the first one's name."""
ROUNDS, ROUNDS_IN_TURNS = 6, 12
"""Each level of concurrency is timed so often, on one server and on two that take turns."""
LOWEST_LOGPROB = -50.0
OWN_PROMPT = "your prompt"
EMPTY, GARBLED = "empty", "garbled"


@dataclass
class Text:
    """This is what a record keeps of a reply's text. The hashes are keyed with the prompt."""

    hash: str
    tokens_hash: str
    flaw: str | None = None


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
    text: Text | None = None
    not_numbers: int = 0
    """So many log-probabilities were NaN or infinite. They are kept as the lowest."""
    cache_hits: int | None = None
    """The server found so many tokens in its prefix cache. It is None if that is not known."""


@dataclass
class Probe:
    """One prompt, and the repeats of its answer under each condition."""

    name: str
    length: int
    text_hash: str
    tokens_hash: str
    answers: dict[str, list[Answer]] = field(default_factory=dict)

    def under(self, condition: str) -> list[Answer]:
        if condition in HITS:
            return self.answers.get(AFTER_A_HIT, [])[HITS.index(condition) :][:1]
        return self.answers.get(condition, [])

    @property
    def is_of_the_fixed_text(self) -> bool:
        return not self.name.startswith(OWN_PROMPT)

    @property
    def all_answers(self) -> list[Answer]:
        return [each for repeats in self.answers.values() for each in repeats]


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
    texts: dict[str, Text] = field(default_factory=dict)
    """This has the text of each kind of reply in `shapes`."""
    refusals: dict[str, str] = field(default_factory=dict)
    """This has the server's error for each kind of reply that it does not give."""
    turns: str | None = None
    """Two records have the same value here if their servers were timed in turns."""

    kinds: list[Outcome] = field(default_factory=list)

    @property
    def rounds(self) -> int:
        return ROUNDS_IN_TURNS if self.turns else ROUNDS

    @property
    def has_no_prefix_cache(self) -> bool:
        return self.settings.get("enable_prefix_caching", "").lower() == "false"

    @property
    def is_cut_short(self) -> bool:
        lacks_answers = any(len(each.answers) < len(CONDITIONS) for each in self.probes)
        return lacks_answers or any(len(each.rounds) < self.rounds for each in self.levels)

    def doubts(self, name: str) -> list[str]:
        """Says why the server of this name was not ours alone."""
        others = self.other_requests or 0
        if others < 0:
            return [
                f"The {name} did not count {-others:,} of our requests, as behind a load balancer."
            ]
        return (
            [f"The {name} had other traffic: {others:,} requests were not ours."] if others else []
        )
