"""Checks that two servers make the same text of the same tokens."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_vllm_guard.live.measurement import EMPTY, Measurement, Text
from pytest_vllm_guard.report.measured import results
from pytest_vllm_guard.report.record import Result

_OTHER_TEXT = "the same tokens give other text than on the old server"


def is_lacking_in(measurement: Measurement) -> bool:
    answers = [answer for each in measurement.probes for answer in each.all_answers]
    has_text = measurement.texts or any(each.text for each in answers)
    return bool(answers or measurement.shapes) and not has_text


def results_of(old: Measurement, new: Measurement) -> Iterator[Result]:
    """A tie may give other tokens, whose text cannot be compared."""
    before, after = _of_answers(old), _of_answers(new)
    known: dict[str, set[str]] = {}
    for _, text in before:
        known.setdefault(text.tokens_hash, set()).add(text.hash)
    shared = [(name, text) for name, text in after if text.tokens_hash in known]
    if changed := [name for name, text in shared if text.hash not in known[text.tokens_hash]]:
        yield results.failed("text[answers]", f"{_OTHER_TEXT}, first at {changed[0]}")
    elif shared:
        yield results.passed("text[answers]")
    elif before and after:
        yield results.unchecked("text[answers]", "no two answers have the same tokens")
    for reply in (each for each in old.texts if each in new.texts):
        name, was, now = f"text[{reply}]", old.texts[reply], new.texts[reply]
        if now.flaw == EMPTY and not was.flaw:
            yield results.failed(name, f"the text of a {reply} is now empty")
        elif was.flaw or was.tokens_hash != now.tokens_hash:
            continue
        elif was.hash == now.hash:
            yield results.passed(name)
        else:
            yield results.failed(name, f"{_OTHER_TEXT}, in a {reply}")


def _of_answers(measurement: Measurement) -> list[tuple[str, Text]]:
    return [(e.name, each.text) for e in measurement.probes for each in e.all_answers if each.text]
