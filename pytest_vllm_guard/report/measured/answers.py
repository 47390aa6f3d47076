"""Finds where two servers' answers part by more than each differs from itself."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from pytest_vllm_guard.live.measurement import (
    AFTER_A_HIT,
    ALONE,
    HITS,
    IN_A_BATCH,
    Answer,
    Measurement,
    Probe,
)
from pytest_vllm_guard.report.document import Figure
from pytest_vllm_guard.report.measured import results
from pytest_vllm_guard.report.measured.distances import (
    MOST_NOISE,
    PARTS,
    PROMPT,
    Difference,
    differences,
    noise,
)
from pytest_vllm_guard.report.plots import Bar, plot
from pytest_vllm_guard.report.record import Result

FLOOR = 0.1
_MARGIN = 2
_COMPARED = (ALONE, IN_A_BATCH, *HITS)


@dataclass(frozen=True)
class _Parting:
    part: str
    nats: float
    limit: float
    position: int | None
    """This is where they first differ beyond the limit."""


class Answers:
    def __init__(self, old: Measurement, new: Measurement, floor: float) -> None:
        known = {(each.name, each.text_hash): each for each in new.probes}
        self._pairs = [(each, known.get((each.name, each.text_hash))) for each in old.probes]
        self._extents = [_extent_of(old), _extent_of(new)]
        self._allowed = {part: max(floor, _MARGIN * _noise_of(old, new, part)) for part in PARTS}
        self._partings = {
            (condition, before.name): self._parting(before, after, condition)
            for condition in _COMPARED
            for before, after in self._pairs
            if after and before.tokens_hash == after.tokens_hash
        }

    def gaps(self) -> Iterator[str]:
        if unmatched := self._extents[1] - self._extents[0]:
            yield f"The old record lacks {len(unmatched):,} of the new one's answers."

    def results(self) -> Iterator[Result]:
        for before, after in self._pairs:
            if after is None:
                why = "the new record lacks this prompt; measure both with the same options"
                yield results.unchecked(f"answers[{before.name}]", why)
            elif before.tokens_hash != after.tokens_hash:
                what = "the same text gives other tokens, so the tokenizer or template has changed"
                yield results.failed(f"answers[{before.name}]", what)
        for condition in _COMPARED:
            yield from self._results_under(condition)

    def plots(self) -> Iterator[Figure]:
        for condition in _COMPARED:
            rows = {
                name: [Bar("limit", each.limit), Bar("apart", each.nats)]
                for (under, name), each in self._partings.items()
                if each and under == condition
            }
            yield plot(f"Answers {condition}: old against new", "nats", rows)

    def _results_under(self, condition: str) -> Iterator[Result]:
        """The shortest prompt that parts names the finding of all, so they are listed together."""
        what = None
        for probe in sorted((each for each, _ in self._pairs), key=lambda each: each.length):
            if (parting := self._partings.get((condition, probe.name))) is None:
                continue
            name = f"answers[{probe.name}, {condition}]"
            if parting.position is None:
                yield results.passed(name)
                continue
            own = (
                f"answers part {condition}, at {probe.name}: from position {parting.position:,}, "
                f"in the {parting.part}, by up to {parting.nats:.2f} nats where "
                f"{parting.limit:.2f} is allowed"
            )
            alone = self._partings.get((ALONE, probe.name))
            remark = " (alone they agree)" if alone and alone.position is None else ""
            what = what or own + remark
            yield results.failed(name, what, own, probe.length)

    def _parting(self, old: Probe, new: Probe, condition: str) -> _Parting | None:
        """An answer that agrees says nothing of the prefix cache unless it came from there."""
        standards = old.answers.get(AFTER_A_HIT if condition in HITS else condition, [])
        pairs = [*itertools.product(standards, new.under(condition))]
        found = [self._of_part(pairs, part, old.length) for part in PARTS if pairs]
        if parted := [each for each in found if each.position is not None]:
            return parted[0]
        if condition in HITS and not any(each.cache_hits for each in new.under(condition)):
            return None
        return max(found, key=lambda each: each.nats / each.limit, default=None)

    def _of_part(self, pairs: list[tuple[Answer, Answer]], part: str, length: int) -> _Parting:
        """Every repeat of the new server must differ from every one of the old."""
        limit = self._allowed[part]
        each_pair = (differences(*pair, part, length) or [Difference(0, 0)] for pair in pairs)
        closest = min(each_pair, key=max)
        position = next((each.position for each in closest if each.nats > limit), None)
        return _Parting(part, max(closest).nats, limit, position)


def _noise_of(old: Measurement, new: Measurement, part: str) -> float:
    # Batches round differently, so the old server's conditions are repeats of one another.
    of_old = [noise(each.all_answers, part) for each in old.probes]
    # The new one's are not, as that would hide a fault in one of them. Such a fault also
    # makes some repeats differ, so only what is typical of a condition counts as noise.
    typical = max(_typical_noise(new, condition, part) for condition in (ALONE, IN_A_BATCH))
    return max([min(typical, MOST_NOISE), *of_old])


def _typical_noise(measurement: Measurement, condition: str, part: str) -> float:
    repeats = [probe.under(condition) for probe in measurement.probes]
    if part == PROMPT:  # only short prompts are scored
        repeats = [each for each in repeats if any(answer.prompt_logprobs for answer in each)]
    return median(noise(each, part) for each in repeats) if repeats else 0


def _extent_of(measurement: Measurement) -> set[tuple[str, str]]:
    return {
        (each.text_hash, condition) for each in measurement.probes for condition in each.answers
    }
