"""Says what to do about a failure that a deployment meets on the new stack."""

from __future__ import annotations

import re
from dataclasses import replace

from packaging.version import InvalidVersion

from pytest_vllm_guard import known_bugs
from pytest_vllm_guard.report.record import CHECK_PREFIX, REHEARSAL_PREFIX, Result, RunRecord
from pytest_vllm_guard.report.verdict import Section
from pytest_vllm_guard.triage.families import FAMILIES

_MOST_STEPS = 2
_LINK = re.compile(r" \(\[\w+\]\(\S+\)\)")


def with_remedies(section: Section, old: RunRecord, new: RunRecord) -> Section:
    passed = {result.id for result in old.results if result.outcome == "passed"}
    old_bugs = {each.known_bug for each in old.results if each.known_bug and each.is_failing}
    before, after = (each.stack.get("vllm") for each in (old, new))

    def remedy(result: Result) -> str:
        worked = result.id in passed and result.known_bug not in old_bugs
        return _remedy_for(result, new, before if worked and before != after else None)

    causes = [replace(cause, remedy=remedy(cause.results[0])) for cause in section.causes]
    return replace(section, causes=causes)


def _remedy_for(result: Result, new: RunRecord, working_release: str | None) -> str:
    """`working_release` is a release of vLLM on which the case passed."""
    if result.is_of_check:
        return _of_check(result.id.removeprefix(CHECK_PREFIX))
    stay = f"stay on vllm {working_release}" if working_release else ""
    if bug := new.known_bugs.get(result.known_bug or ""):
        advice = bug.advice or "no fix is known"
        if bug.has_later_fix:
            return _sentence(f"{advice}, or {stay}" if stay else advice)
        entry = known_bugs.catalogue().get(result.known_bug or "")
        ways = [stay, f"avoid its trigger: {_LINK.sub('', entry.trigger)}" if entry else ""]
        return _sentence("; ".join(filter(None, (advice, ", or ".join(filter(None, ways))))))
    if result.id.startswith(REHEARSAL_PREFIX) and new.way_round and new.way_round.found:
        return _sentence(
            f"take the way round below, or {stay}" if stay else "take the way round below"
        )
    if steps := _steps(result.family, new.stack.get("vllm")):
        return " ".join(steps[:_MOST_STEPS]) + (f" Until then, {stay}." if stay else "")
    return _sentence(f"no remedy is known; {f'{stay}, and ' if stay else ''}report it to vLLM")


def _of_check(subject: str) -> str:
    if subject.startswith("-"):
        return f"Correct {subject}, or take it out of the command line."
    if subject.startswith("VLLM_"):
        return f"Correct {subject}, or unset it."
    if subject == "memory":
        return "Lower --max-model-len, or give the model more GPUs."
    return "Change what the message names. `vllm-guard check -v` shows vLLM's log."


def _steps(family: str | None, version: str | None) -> list[str]:
    if family not in FAMILIES:
        return []
    try:
        return FAMILIES[family].advice(version)
    except InvalidVersion:
        return FAMILIES[family].advice(None)


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."
