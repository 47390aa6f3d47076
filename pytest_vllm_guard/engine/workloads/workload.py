"""Draws a rehearsal's requests from the deployment's own limits."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

_FIRST_TOKEN, _LAST_TOKEN = 16, 1000  # special tokens lie outside these in nearly every vocabulary
_SHARERS = 16
_SHARED_TOKENS = 512
_SAMPLING: tuple[dict[str, Any], ...] = (
    {},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 1.0, "top_k": 20},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "seed": 7},
    {"temperature": 1.0, "min_p": 0.05},
    {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1},
    {"logprobs": 3},
    {"prompt_logprobs": 1},
    {"logit_bias": {_FIRST_TOKEN: 2.0}},
    {"min_tokens": 1},
    {"temperature": 1.0, "n": 2},
)


@dataclass(frozen=True)
class Limits:
    length: int
    chunk: int
    requests: int
    block: int
    """Prefixes are cached in multiples of this many tokens."""
    vocabulary: int
    caches_prefixes: bool
    drafts: int
    pooling_tasks: tuple[str, ...] = ()
    """A model that generates has none. A request that names no task has the first."""


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    answer: int
    """It must get exactly this many tokens, unless it is aborted."""
    options: dict[str, Any] = field(default_factory=dict)
    aborted_after: int | None = None
    """It is aborted once it has this many tokens. With 0, that is after its first step."""


@dataclass(frozen=True)
class Part:
    name: str
    waves: list[list[Request]]
    """The requests of a wave arrive together, once those of the wave before have ended."""
    aim: Literal["decode step", "prefix hit", "drafts", "preemption", "full batch"] | None = None


def draw(limits: Limits, seed: int) -> list[Part]:
    draws = random.Random(seed)
    tokens = range(min(_FIRST_TOKEN, limits.vocabulary // 2), min(_LAST_TOKEN, limits.vocabulary))

    def text(size: int) -> list[int]:
        return draws.choices(tokens, k=max(size, 0))

    if limits.pooling_tasks:
        return _for_pooling(limits, text)

    def request(prompt: list[int], answer: int, **others: Any) -> Request:
        answer = min(answer, limits.length // 2)
        return Request((prompt or text(1))[: limits.length - answer], answer, **others)

    def in_blocks(size: int) -> int:
        """Leaves a quarter of the context for a tail."""
        return min(-(-size // limits.block), limits.length * 3 // 4 // limits.block) * limits.block

    chunk, steps = limits.chunk, 4 + limits.drafts
    long = text(2 * chunk + draws.randint(1, chunk))
    parts = [
        Part("a short request", [[request(text(draws.randint(3, 12)), 2 * steps)]], "decode step"),
        Part("a prompt of several chunks", [[request(long, 2)]]),
    ]
    if limits.caches_prefixes:
        prefix = text(in_blocks(max(chunk // 2, 2 * limits.block)))
        # A layer with a state may save it only once a second request has shown where they part.
        tails = (1, 1, chunk // 2 + draws.randint(0, chunk // 2))
        waves = [[request(prefix + text(tail), 2)] for tail in tails]
        parts.append(Part("a prefix hit with a long tail", waves, "prefix hit"))
    shared = text(in_blocks(_SHARED_TOKENS))
    sharers = [request(shared + text(draws.randint(2, 40)), 3) for _ in range(_SHARERS + 1)]
    parts.append(Part("a shared prefix", [sharers[:1], sharers[1:]]))

    longest_prompt = max(min(chunk // limits.requests, 16), 1)
    crowd = [
        request(text(draws.randint(1, longest_prompt)), draws.randint(3, 3 + steps))
        for _ in range(limits.requests + 1)
    ]
    parts.append(Part("the most requests", [crowd], "full batch"))
    mixed = [request(text(draws.randint(4, 40)), steps, options=each) for each in _SAMPLING]
    random_only = [each for each in mixed[1:3] for _ in range(2)]
    parts.append(Part("mixed sampling options", [mixed, random_only]))
    if limits.drafts:
        repeating = [request(text(size) * 4, 3 * steps) for size in (3, 8, 21)]
        parts.append(Part("drafts", [repeating], "drafts"))
    aborted = [
        request(text(9), 2 * steps),
        request(text(9), 8 * steps, aborted_after=2),
        request(text(2 * chunk), 8 * steps, aborted_after=0),
    ]
    parts.append(Part("an abort", [aborted]))
    # Each will need another block a few tokens into its answer.
    margin = 3 * (1 + limits.drafts)
    growing = [request(text(in_blocks(margin + 1) - margin), 3 * margin) for _ in range(3)]
    parts.append(Part("a preemption", [growing], "preemption"))
    parts.append(Part("the longest context", [[request(text(limits.length), steps)]]))
    return parts


def _for_pooling(limits: Limits, text: Callable[[int], list[int]]) -> list[Part]:
    """Each request gets one result, and its prompt may fill the context."""

    def request(prompt: list[int], **others: Any) -> Request:
        return Request(prompt[: limits.length - 1], 1, **others)

    tasks = [[request(text(40), options={"task": each})] for each in limits.pooling_tasks[1:]]
    prefix = text(2 * limits.block)
    hits = [[request(prefix + text(tail))] for tail in (1, 1, limits.chunk // 2)]
    crowd = [request(text(1 + number % 16)) for number in range(limits.requests + 1)]
    uneven = [request(text(size)) for size in (9, 2 * limits.chunk + 1, limits.chunk // 2 + 1)]
    aborted = [request(text(9)), request(text(2 * limits.chunk), aborted_after=0)]
    # One of these is split between two steps, if the engine splits prompts.
    count = min(limits.chunk // limits.length + 1, limits.requests)
    full = [Request(text(limits.length), 1) for _ in range(count)]
    parts = [
        Part("a short request", [[request(text(7))]]),
        Part("the other pooling tasks", tasks),
        Part("long and short prompts", [uneven]),
        Part("a prefix hit with a long tail", hits if limits.caches_prefixes else [], "prefix hit"),
        Part("the most requests", [crowd]),
        Part("an abort", [aborted]),
        Part("prompts that fill the context", [[*full[:1], request(text(9)), *full[1:]]]),
    ]
    return [part for part in parts if part.waves]
