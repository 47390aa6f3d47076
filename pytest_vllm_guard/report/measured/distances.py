"""Says how far apart two answers to one prompt are, in nats of log-probability."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from pytest_vllm_guard.live.measurement import Answer, Step

PROMPT, CONTINUATION = PARTS = ("prompt", "continuation")
MOST_NOISE = 0.3

_WINDOW = 32
"""A difference is a mean over so many values, as rounding alone moves a single one far."""
_FEWEST = 16


class Difference(NamedTuple):
    nats: float
    position: int


def differences(one: Answer, other: Answer, part: str, length: int) -> list[Difference]:
    """Returns one for each window, in order. Its position is that of its first large value."""
    if part == PROMPT:
        pairs = zip(one.prompt_logprobs, other.prompt_logprobs, strict=False)
        values = [Difference(abs(a - b), place) for place, (a, b) in enumerate(pairs, 1)]
    else:
        values = list(_of_steps(one.steps, other.steps, length))
    last = max(len(values) - _WINDOW, 0)
    starts = [*range(0, last, _WINDOW // 2), last] if values else []
    return [_mean_of(values[start : start + _WINDOW]) for start in starts]


def distance(one: Answer, other: Answer, part: str) -> float:
    return max((each.nats for each in differences(one, other, part, 0)), default=0)


def noise(repeats: list[Answer], part: str) -> float:
    pairs = itertools.combinations(repeats, 2)
    return max((distance(*pair, part) for pair in pairs), default=0)


def _mean_of(window: list[Difference]) -> Difference:
    mean = sum(each.nats for each in window) / max(len(window), _FEWEST)
    return Difference(mean, next((e for e in window if e.nats > mean), window[0]).position)


def _of_steps(ones: list[Step], others: list[Step], length: int) -> Iterator[Difference]:
    """After the first token that differs, the two have other inputs and cannot be compared."""
    for position, (one, other) in enumerate(itertools.zip_longest(ones, others), length):
        if not (one and other and one.logprobs and other.logprobs):
            yield Difference(_WINDOW, position)  # an answer that is cut short
            return
        for token in sorted({*one.logprobs, *other.logprobs}):
            a, b = (_at_most(step, token) for step in (one, other))
            is_bound = token not in (one if a > b else other).logprobs
            yield Difference(0 if is_bound else abs(a - b), position)
        if one.token != other.token:
            # A greedy token is the likeliest, unless a wrong draft was accepted or the like.
            a, b = (max(s.logprobs.values()) - _at_most(s, s.token) for s in (one, other))
            yield Difference(_WINDOW * abs(a - b), position)
            return


def _at_most(step: Step, token: str) -> float:
    """A token that is not among the likeliest is no likelier than the last of them."""
    return step.logprobs.get(token, min(step.logprobs.values()))
