"""Tells of each break or gap as soon as a step of the new stack has recorded it."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.report.comparison import is_a_break
from pytest_vllm_guard.report.failures import cause_of, what_happened
from pytest_vllm_guard.report.green import is_needed
from pytest_vllm_guard.report.manifests import place_of
from pytest_vllm_guard.report.reach import Reach
from pytest_vllm_guard.report.record import Result, RunRecord
from pytest_vllm_guard.report.verdict import bug_name
from pytest_vllm_guard.upgrade.steps import Step

_MOST_CAUSES = 10


class Breaks:
    def __init__(self, old: list[Step], new: list[Step], gpu: GpuTarget) -> None:
        self._pairs, self._where = (
            list(zip(old, new, strict=True)),
            place_of(gpu.name, gpu.simulated),
        )
        self._told: set[str] = set()
        self._told_gaps: set[str] = set()

    def untold(self) -> Iterator[str]:
        if not (first := self._pairs[0][1].record()):
            return
        reach = Reach(first) if first.has_rehearsal else None
        for gap in first.results if first.complete else ():
            if is_needed(gap) and not gap.is_checked and gap.id not in self._told_gaps:
                self._told_gaps.add(gap.id)
                yield f"NOT CHECKED on {self._pairs[0][1].stack.version}: {gap.reason}"
        for old, new in self._pairs:
            for was, result, record in _failures(old, new):
                cause = cause_of(result)
                is_news = cause not in self._told and len(self._told) < _MOST_CAUSES
                if is_news and (not reach or reach.includes(result)):
                    self._told.add(cause)
                    before = f" {old.stack.version} {_DID[was.outcome]}." if was else ""
                    what = _describe(result, record)
                    yield f"FAILS on {new.stack.version}, {self._where}: {what}.{before}"


_DID = {
    "passed": "passed that",
    "not_checked": "did not check it",
    **dict.fromkeys(("failed", "error", "xfailed"), "failed too"),
}


def _failures(old: Step, new: Step) -> Iterator[tuple[Result | None, Result, RunRecord]]:
    if not (record := new.record()):
        return
    earlier = old.record()
    before = {each.id: each for each in earlier.results} if earlier else {}
    for result in (each for each in record.results if each.is_failing):
        was = before.get(result.id)
        # A known bug, or a test of the suites, is no break if the old stack fails it too.
        can_wait = result.outcome == "xfailed" or (result.known_bug and not result.is_of_rehearsal)
        if (was or old.is_done() or not can_wait) and is_a_break(was, result, record):
            yield was, result, record


def _describe(result: Result, record: RunRecord) -> str:
    what = what_happened(result).partition("\n")[0].rstrip(".")
    if result.is_of_check:
        return what
    if not result.is_of_rehearsal:
        what = f"{result.id.partition('::')[2]}: {what}"
    if result.known_bug and (bug := record.known_bugs.get(result.known_bug)):
        what += f". Known bug {bug_name(result.known_bug)}: {bug.advice}"
    return what
