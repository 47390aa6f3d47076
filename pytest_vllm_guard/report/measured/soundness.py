"""Finds what is wrong with one server's replies, with no other server to compare them with."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.live.measure.stages import ANSWERS, SHAPES
from pytest_vllm_guard.live.measurement import (
    AFTER_A_WHOLE_HIT,
    ALONE,
    EMPTY,
    GARBLED,
    HITS,
    IN_A_BATCH,
    LOWEST_LOGPROB,
    Measurement,
    Probe,
)
from pytest_vllm_guard.report.measured import results
from pytest_vllm_guard.report.measured.distances import (
    CONTINUATION,
    MOST_NOISE,
    PARTS,
    distance,
    noise,
)
from pytest_vllm_guard.report.record import Result

NUMBERS, TEXT, REPLIES = "numbers", "text", "text of replies"
STEADINESS, PREFIX_HITS = "agreement with itself", "prefix hits"

_OF_STAGE = {SHAPES: (REPLIES,), ANSWERS: (NUMBERS, TEXT, STEADINESS, PREFIX_HITS)}
_CONDITIONS = (ALONE, IN_A_BATCH, *HITS)
_FLAT_NATS = 0.01
_GROSS_NATS, _GROSS_MARGIN = 1.0, 4
_HOW = {EMPTY: "is empty", GARBLED: "has raw pieces of tokens or broken characters"}


class Flaw(NamedTuple):
    text: str
    code: str = ""
    is_fault: bool = True
    """Otherwise it only keeps us from telling."""


def flaws_of(measurement: Measurement) -> dict[str, Flaw]:
    probes = [each for each in measurement.probes if each.answers]
    found = {REPLIES: _of_replies(measurement)}
    if probes:
        found |= {NUMBERS: _of_numbers(probes), TEXT: _of_text(probes)}
        found[STEADINESS] = None if found[NUMBERS] else _of_steadiness(probes)
        found[PREFIX_HITS] = _of_hits(measurement)
    return {subject: flaw for subject, flaw in found.items() if flaw}


def ending_of(stage: str, measurement: Measurement, stop: Exception | None) -> Exception | None:
    """`stop` is what cut the stage short. A fault in the replies so far outweighs a gap."""
    flaws = [
        flaw for name, flaw in flaws_of(measurement).items() if name in _OF_STAGE.get(stage, ())
    ]
    faults = [each for each in flaws if each.is_fault]
    if faults and not isinstance(stop, CheckFailed):
        return CheckFailed(stage, faults[0].text, faults[0].code)
    return stop or (NotChecked(flaws[0].text) if flaws else None)


def lost_hits(old: Measurement, new: Measurement) -> Iterator[Result]:
    """A prompt can hit only in whole blocks, whose size may change with a release."""
    block = new.settings.get("block_size", "")
    shortest = 2 * int(block) if block.isdecimal() and len(block) < 10 else 0
    hit_before = {each.text_hash for each in old.probes if _whole_hit(each)}
    should_hit = [e for e in new.probes if e.text_hash in hit_before and e.length > shortest]
    if should_hit and all(_whole_hit(each) == 0 for each in should_hit):
        what = "no repeated prompt is found in the prefix cache, as it was on the old server"
        yield results.failed(PREFIX_HITS, what)


def _whole_hit(probe: Probe) -> int | None:
    return next((each.cache_hits for each in probe.under(AFTER_A_WHOLE_HIT)), None)


def _of_hits(measurement: Measurement) -> Flaw | None:
    hits = [_whole_hit(each) for each in measurement.probes]
    if any(hits) or measurement.has_no_prefix_cache:
        return None
    if 0 in hits:
        why = "no repeated prompt hit the prefix cache; --longest must be above its block size"
    else:
        why = "no hit of the prefix cache was counted, as that needs /metrics"
    return Flaw(f"answers from the prefix cache were not checked: {why}", is_fault=False)


def _of_numbers(probes: list[Probe]) -> Flaw | None:
    for probe in probes:
        for condition in _CONDITIONS:
            place = f"at {probe.name}, {condition}"
            for answer in probe.under(condition):
                if answer.not_numbers:
                    return Flaw(f"log-probabilities are NaN or infinite, first {place}", "nan")
                if not answer.steps or not all(each.logprobs for each in answer.steps):
                    return Flaw(
                        f"a reply has no tokens or no log-probabilities, first {place}", "empty"
                    )
                if any(max(e.logprobs.values()) <= LOWEST_LOGPROB for e in answer.steps):
                    return Flaw(f"no log-probability of a step is usable, {place}", is_fault=False)
    steps = [[*s.logprobs.values()] for p in probes for a in p.all_answers for s in a.steps]
    if all(len(each) > 1 and max(each) - min(each) < _FLAT_NATS for each in steps):
        why = "all tokens are equally likely, as with dummy weights, so the answers show nothing"
        return Flaw(why, is_fault=False)
    return None


def _of_text(probes: list[Probe]) -> Flaw | None:
    """A sound model may end one prompt with special tokens, or quote an odd character from it."""
    for condition in _CONDITIONS:
        fixed = [each for each in probes if each.is_of_the_fixed_text and each.under(condition)]
        for flaw, how in _HOW.items():
            count = sum(
                any(each.text and each.text.flaw == flaw for each in probe.under(condition))
                for probe in fixed
            )
            if count > len(fixed) / 2:
                return Flaw(
                    f"the text {how}, for {count} of {len(fixed)} prompts {condition}",
                    f"{flaw}_text",
                )
    return None


def _of_replies(measurement: Measurement) -> Flaw | None:
    """So short a reply may be empty, as when a model begins with special tokens."""
    texts = measurement.texts
    for name, text in texts.items():
        whole = texts.get(name.removeprefix("streamed "), text)
        if text.flaw == GARBLED:
            return Flaw(f"the text of a {name} {_HOW[GARBLED]}", "garbled")
        # A chat's parsers may hold a piece back, or trim it, in only one of the two forms.
        is_lost = text.flaw == EMPTY and not whole.flaw
        is_changed = text.tokens_hash == whole.tokens_hash and text.hash != whole.hash
        if name.endswith("completion") and (is_lost or is_changed):
            return Flaw(
                f"the text of a {name} is not the text that comes without streaming", "streamed"
            )
    return None


def _of_steadiness(probes: list[Probe]) -> Flaw | None:
    """No rounding moves most prompts' continuations by a whole nat."""
    for condition in _CONDITIONS[1:]:
        met = [e for e in probes if e.under(ALONE) and e.under(condition)]
        met = [e for e in met if condition not in HITS or e.under(condition)[0].cache_hits != 0]
        if not met:
            continue
        apart = median(
            min(distance(a, b, CONTINUATION) for a in e.under(ALONE) for b in e.under(condition))
            for e in met
        )
        usual = median(noise(each.under(ALONE), CONTINUATION) for each in met)
        if apart > max(_GROSS_NATS, _GROSS_MARGIN * usual):
            return Flaw(
                f"answers {condition} differ from those alone, typically by {apart:.2f} nats",
                "unsteady",
            )
    most = max(noise(each.all_answers, part) for each in probes for part in PARTS)
    if most > MOST_NOISE:
        why = (
            f"answers to one prompt differ from each other by {most:.2f} nats, and more than "
            f"{MOST_NOISE} could hide a fault or be one"
        )
        return Flaw(why, is_fault=False)
    return None
