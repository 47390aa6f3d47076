"""Says what a failure was, whether two are the same, and whether one says anything of vLLM."""

from __future__ import annotations

import re
from collections.abc import Mapping

from pytest_vllm_guard import known_bugs
from pytest_vllm_guard.report.record import BOTH_MINIATURES, MINIATURE, REHEARSAL_PREFIX, Result

_FIRST_ERROR_LINES = re.compile(r"^E +(.*)(?:\nE\b.*)*", re.MULTILINE)
DIFFERS_BY_RUN = re.compile(r"0x[0-9a-f]+|pytest-\d+(?:/popen-gw\d+)?")
_OF_THE_MACHINE = re.compile(
    r"(Import|ModuleNotFound|OS|FileNotFound|Permission|Connection\w*|Memory)Error\b"
)
_LONGEST = 300
_ASSERTIONS = ("AssertionError", "Failed")
_UNDER_TEST = re.compile(r"(^|/)(vllm|flashinfer)/")


def errors_in(detail: str) -> list[str]:
    """Returns the first line of each exception in pytest's text of a failure."""
    return _FIRST_ERROR_LINES.findall(detail) or detail.strip().splitlines()[-1:]


def _place_of(result: Result) -> str:
    is_of_a_stage = result.id.startswith(REHEARSAL_PREFIX) and not result.is_of_a_request
    if result.id == BOTH_MINIATURES or not is_of_a_stage:
        return ""
    if result.id == MINIATURE:
        stages = (result.case or {}).get("stage")
        return f"in the miniature's stage {stages[0]!r}: " if stages else "in the miniature: "
    return f"in the stage {result.id.removeprefix(REHEARSAL_PREFIX)!r}: "


def what_happened(result: Result) -> str:
    if result.finding:
        family = f"{result.family}: " if result.family else ""
        return f"{_place_of(result)}{family}{result.finding}"
    errors = result.raised[:-1] or errors_in(result.detail or "")[:1]
    text = "; from ".join(errors).replace("AssertionError: assert ", "assert ")
    return result.reason or text[:_LONGEST] or result.outcome


def cause_of(result: Result) -> str:
    """Returns a key that is equal for results that are listed together."""
    if result.is_of_check:
        return f"{result.id} {result.outcome}"
    return result.known_bug or (result.finding.cause if result.finding else what_happened(result))


def signature(result: Result) -> str:
    """Returns a key that is equal for one failure in two runs."""
    if result.finding:
        return result.finding.cause
    return "\n".join(result.raised) or printed(result)


def printed(result: Result) -> str:
    return DIFFERS_BY_RUN.sub("N", "\n".join(errors_in(result.detail or "")))


def _is_alike(old: Result, new: Result) -> bool:
    has_causes = old.raised and new.raised and new.finding and new.finding.kind == "exception"
    same_causes = not has_causes or old.raised[1:-1] == new.raised[1:-1]
    return signature(old) == signature(new) and same_causes


def fails_as_before(old: Result, new: Result, stack: Mapping[str, str]) -> bool:
    """Whether a test fails on `stack` in no way but those in which it failed before."""
    if not old.is_failing or not set(new.later_failures) <= {signature(old), *old.later_failures}:
        return False
    if new.is_of_check or _is_alike(old, new):
        return True
    # A bug's words may change between releases, but past its fix other words are another fault.
    bug = known_bugs.catalogue().get(new.known_bug or "")
    if not (bug and old.known_bug == bug.id and old.finding and new.finding):
        return False
    return old.finding.kind == new.finding.kind and not bug.is_fixed_in(stack)


def is_broken(result: Result) -> bool:
    """Whether a test failed before it could judge vLLM: in a fixture, or of the machine."""
    if result.known_bug or result.is_of_check or result.outcome not in ("failed", "error"):
        return False
    finding = result.finding
    if result.outcome == "error":
        return True
    if finding and result.is_of_rehearsal:  # what is ours, or the machine's, became a gap
        return False
    if finding is None:
        return any(
            map(_OF_THE_MACHINE.match, result.raised[:1] or errors_in(result.detail or "")[-1:])
        )
    if finding.kind != "exception" or finding.summary.startswith(_ASSERTIONS):
        return False
    return bool(_OF_THE_MACHINE.match(finding.summary)) or not _UNDER_TEST.search(finding.where)
