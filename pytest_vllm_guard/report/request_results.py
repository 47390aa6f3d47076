"""Gives each case of `live.kinds` a result, for a miniature or a live server."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from pytest_vllm_guard.engine import wrong_replies
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.known_bugs.bug import Facts
from pytest_vllm_guard.live.kinds.subject import Outcome
from pytest_vllm_guard.live.kinds.tools import PLAIN_CALL
from pytest_vllm_guard.report.record import BugStatus, Result, RunRecord

# A parser that fits its template gets at least the plainest case right.
_PLAINEST = {"an answer after reasoning": "--reasoning-parser", PLAIN_CALL: "--tool-call-parser"}


def misfit_parser(results: Sequence[Result]) -> str | None:
    wrong = [each.id for each in results if each.outcome == "failed" and not each.known_bug]
    return next((f for case, f in _PLAINEST.items() if any(f"[{case}]" in e for e in wrong)), None)


def results_of(
    kinds: Sequence[Outcome], passed: Result, facts: Facts, gpu: GpuTarget, record: RunRecord
) -> Iterator[Result]:
    """Each is like `passed`, with its case after the id. Known bugs are added to the record."""
    for case, finding, bug, is_excused in wrong_replies.judged(kinds, facts, gpu, record.stack):
        result = replace(passed, id=f"{passed.id}[{case}]", finding=finding, seconds=0.0)
        if finding:
            result.outcome = "xfailed" if is_excused else "failed"
        if bug:
            result.known_bug = bug.id
            record.known_bugs[bug.id] = BugStatus.present(bug, record.stack)
        yield result
