"""Brings a record of an earlier release up to date. No other module knows how those differ.

The sentences here are the ones that those releases wrote, so they never change. A kernel that has
no role gets one from `KernelUse`, as a new one does.
"""

from __future__ import annotations

import re
from dataclasses import replace

from pytest_vllm_guard.core.findings import CRASHED, OF_A_DESCENDANT, Finding
from pytest_vllm_guard.datatypes.errors import Symptom
from pytest_vllm_guard.engine.judgements import NO_PLAIN_DEFAULT, Deployment, Judgement
from pytest_vllm_guard.engine.manifest import Rehearsal
from pytest_vllm_guard.report.failures import printed
from pytest_vllm_guard.report.record import Result, RunRecord

_NEXT_SYMPTOM = re.compile("; (before that|also), ")
_FAULT = re.compile(
    r"(?:Crashed|(A descendant) crashed) with (\w+)( in a second thread)?: (?!sent|a stack)"
)
_FAILING_LINE = re.compile(r"^> +(.*)", re.MULTILINE)
_RANDOM = re.compile(r"[0-9a-f]{32}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|_mm_[\w-]{22}")
_LEFT_OUT = {
    "No tokenizer could be had": "no_tokenizer",
    "No processor could be had": "no_processor",
    "The model's folder lacks its": "no_remote_code",
    "The model's own code was not run": "no_remote_code",
    "The config.json of": "no_drafter",
}
_JUDGED = {
    ".*: the rehearsal settled this$": "rehearsed",
    "configuration: .*config.json with --model": "no_model",
    "missing tokenizer: ": "no_tokenizer",
    "missing remote code: ": "no_remote_code",
    "missing drafter: ": "no_drafter",
}


def migrate(record: RunRecord) -> RunRecord:
    """Only adds what a record lacks."""
    for result in record.results:
        result.finding = result.finding and _with_symptoms(result.finding)
        _migrate_rehearsal(result.rehearsal)
    for deployment in record.deployments.values():
        deployment.judgements = list(map(_with_code, deployment.judgements))
        _migrate_rehearsal(deployment.rehearsal)
    for bug in record.known_bugs.values():
        bug.has_later_fix |= (bug.advice or "").startswith("move to")
    return record


def _migrate_rehearsal(rehearsal: Rehearsal | None) -> None:
    if rehearsal and (failure := rehearsal.failure):
        rehearsal.failure = replace(failure, finding=_with_symptoms(failure.finding))
    if rehearsal and not rehearsal.left_out_codes:
        said = rehearsal.left_out
        codes = (code for old, code in _LEFT_OUT.items() if any(s.startswith(old) for s in said))
        rehearsal.left_out_codes = list(dict.fromkeys(codes))


def _with_code(judgement: Judgement) -> Judgement:
    line = f"{judgement.subject}: {judgement.text}"
    codes = (code for old, code in _JUDGED.items() if re.match(old, line))
    return judgement if judgement.code else replace(judgement, code=next(codes, ""))


def _with_symptoms(finding: Finding) -> Finding:
    """A fault in host code gets its code. Other symptoms go by their words, as they always did."""
    if finding.code or len(finding.symptoms) > 1 or finding.kind in ("exception", "harness"):
        return finding
    text, *rest = _NEXT_SYMPTOM.split(finding.summary)
    pairs = zip(rest[::2], rest[1::2], strict=True)
    first, others = Symptom(text), [Symptom(each, came_first=how != "also") for how, each in pairs]
    if found := _FAULT.match(text):
        clues = (found[1] and OF_A_DESCENDANT, found[3] and "second_thread")
        values = {"signal": found[2], "cause": "fault"}
        first = Symptom(text, CRASHED, values, tuple(filter(None, clues)))
    return finding.having([first, *others])


def steady_defaults(deployment: Deployment) -> dict[str, str]:
    """Earlier releases kept a random default as it was drawn, so only its looks can tell."""
    plain = (each for each in deployment.flag_defaults.items() if each[1] != NO_PLAIN_DEFAULT)
    return {flag: text for flag, text in plain if not _RANDOM.search(text)}


def in_common_terms(old: Result, new: Result) -> tuple[Result, Result]:
    """Leaves out of two failures what only the record of one of them says."""
    if old.finding and new.finding:
        before, after = _coded_like(old.finding, new.finding), _coded_like(new.finding, old.finding)
        return replace(old, finding=before), replace(new, finding=after)
    if old.finding or new.finding or (old.raised and new.raised):
        return old, new
    # The first release kept only pytest's text of an exception.
    lines = [_FAILING_LINE.findall(each.detail or "")[:1] for each in (old, new)]
    was, now = lines if all(lines) else ([], [])
    return replace(old, raised=[printed(old), *was]), replace(new, raised=[printed(new), *now])


def _coded_like(own: Finding, other: Finding) -> Finding:
    pairs = zip(own.symptoms, other.symptoms, strict=False)
    alike = [ours if theirs.code else Symptom(ours.text) for ours, theirs in pairs]
    return own.having([*alike, *own.symptoms[len(alike) :]])
