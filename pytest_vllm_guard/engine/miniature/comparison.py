"""Compares the log-probabilities that an engine gave with those of the reference.

The reference is given the engine's own tokens, so one wrong choice cannot spoil what follows.
Its limits come from how far the reference moves when it rounds as the deployment does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from pytest_vllm_guard.datatypes.errors import CheckFailed

# The engine and the rounded reference draw their errors alike, but not the same ones.
_TIMES_THE_LARGEST, _TIMES_THE_MEAN = 3, 2
_LEAST_ROUNDING = 1e-4  # sums in fp32 depend on their order

Logprobs = Callable[..., tuple[Any, Any]]
"""Given tokens, a first position and any inputs, it returns the exact and the rounded rows."""


@dataclass(frozen=True)
class Answer:
    part: str
    request: str
    tokens: list[int]
    """The prompt comes first."""
    tables: Sequence[Mapping[int, float]]
    """The engine gave these for the last tokens, one table for each."""
    inputs: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The reference gets these too, such as an image's pixels."""
    is_pooled: bool = False
    """Its tables are then the rows of its output, and the reference gets all of its tokens."""


class Difference(NamedTuple):
    error: float
    rounding: float
    answer: Answer
    position: int
    token: int
    given: float
    expected: float


class Comparison:
    def __init__(
        self, answers: Iterable[Answer], logprobs: Logprobs, company: Comparison | None = None
    ) -> None:
        """Answers that are too few for limits of their own join a `company` that has passed."""
        self._by_answer: list[list[Difference]] = [*company._by_answer] if company else []
        self._by_answer += [list(_differences_in(each, logprobs)) for each in answers]
        self._differences = [each for own in self._by_answer for each in own]
        errors, roundings = np.array([each[:2] for each in self._differences]).reshape(-1, 2).T
        self.count = len(errors)
        self.largest_error, self.mean_error = float(errors.max()), float(errors.mean())
        self.limit = _TIMES_THE_LARGEST * max(float(roundings.max()), _LEAST_ROUNDING)
        self.mean_limit = _TIMES_THE_MEAN * max(float(roundings.mean()), _LEAST_ROUNDING)
        # A small fault of one request is lost in the mean of all, and may pass the largest limit.
        noisiest = max(fmean(each.rounding for each in own) for own in self._by_answer)
        self._answer_limit = _TIMES_THE_LARGEST * max(noisiest, _LEAST_ROUNDING)

    @property
    def share_of_a_limit(self) -> float:
        of_an_answer = max(map(_mean_error, self._by_answer)) / self._answer_limit
        return max(self.largest_error / self.limit, self.mean_error / self.mean_limit, of_an_answer)

    @property
    def first_wrong_part(self) -> str | None:
        wrong = [each for each in self._differences if each.error > self.limit]
        return next((each.answer.part for each in wrong or self._first_wrong_answer()), None)

    def _first_wrong_answer(self) -> list[Difference]:
        return next((own for own in self._by_answer if _mean_error(own) > self._answer_limit), [])

    def failure(self) -> CheckFailed | None:
        if wrong := [each for each in self._differences if each.error > self.limit]:
            extent = (
                f"{len(wrong):,} of {self.count:,} are beyond the limit of {_shown(self.limit)}, "
                f"by up to {_shown(self.largest_error)}"
            )
            return _wrong(wrong[0], extent)
        if own := self._first_wrong_answer():
            extent = (
                f"that request's mean error is {_shown(_mean_error(own))}, "
                f"and its limit is {_shown(self._answer_limit)}"
            )
            return _wrong(max(own, key=lambda each: each.error), extent)
        if self.mean_error > self.mean_limit:
            extent = (
                f"the mean error of {self.count:,} is {self.mean_error:.4f}, "
                f"and its limit is {self.mean_limit:.4f}"
            )
            return _wrong(max(self._differences, key=lambda each: each.error), extent)
        return None


def _mean_error(differences: list[Difference]) -> float:
    return fmean(each.error for each in differences)


def _differences_in(answer: Answer, logprobs: Logprobs) -> Iterable[Difference]:
    first = len(answer.tokens) - len(answer.tables)
    tokens = answer.tokens if answer.is_pooled else answer.tokens[:-1]
    exact, rounded = (each.numpy() for each in logprobs(tokens, first - 1, **answer.inputs))
    for row, table in enumerate(answer.tables):
        for token, given in table.items():
            expected = float(exact[row, token])
            error = math.inf if math.isnan(given) else abs(given - expected)
            rounding = abs(float(rounded[row, token]) - expected)
            yield Difference(error, rounding, answer, first + row, token, given, expected)


def _shown(value: float) -> str:
    return f"{value:.5f}" if 0 < abs(value) < 0.01 else f"{value:.3f}"


def _wrong(each: Difference, extent: str) -> CheckFailed:
    given = _shown(each.given)
    what = f"a log-probability of {given} for token {each.token} at position {each.position}"
    if each.answer.is_pooled:
        what = f"{given} as value {each.token} of its output"
    message = (
        f"request {each.answer.request} of {each.answer.part!r} has {what}, and the reference "
        f"has {_shown(each.expected)}; {extent}"
    )
    return CheckFailed("answers", message, "wrong", part=each.answer.part)
