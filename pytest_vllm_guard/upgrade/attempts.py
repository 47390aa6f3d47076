"""Rehearses a deployment once, and says how that went against a failure that is sought."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_vllm_guard.engine import second_act
from pytest_vllm_guard.engine.acts import Only
from pytest_vllm_guard.engine.manifest import STOPPED, Rehearsal
from pytest_vllm_guard.engine.start import settlement
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.hardware.targets import gpu_options
from pytest_vllm_guard.report.failures import fails_as_before, signature, what_happened
from pytest_vllm_guard.report.migration import in_common_terms
from pytest_vllm_guard.report.record import MINIATURE, REHEARSAL_PREFIX, Result, RunRecord
from pytest_vllm_guard.upgrade.stacks import Stack
from pytest_vllm_guard.upgrade.steps import Listener, Step, run_steps


class Outcome(enum.Enum):
    SAME = "fails"
    PASSES = "passes"
    """It got through the stage of that failure, whatever came later."""
    OTHER = "fails otherwise"
    UNKNOWN = "could not tell"


@dataclass(frozen=True)
class Attempt:
    outcome: Outcome
    why: str = ""
    """This has the other failure, or the reason why it could not tell."""
    record: RunRecord | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        return self.outcome.value + (f": {self.why}" if self.why else "")


Judge = Callable[[RunRecord], Attempt]


@dataclass(frozen=True)
class Sought:
    """One failure of a deployment's rehearsal, and what it takes to meet it again."""

    result: Result
    act: Only
    last_stage: str
    gap_codes: frozenset[str] = frozenset()
    """It showed in spite of these gaps, so they do not hide it."""

    def __str__(self) -> str:
        return what_happened(self.result)

    def judge(self, record: RunRecord) -> Attempt:
        found = [each.result for each in failures_in(record)]
        if any(self._is(each, record) for each in found):
            return Attempt(Outcome.SAME, record=record)
        if self._is_passed_in(record):
            others = (what_happened(each) for each in found if each.outcome == "failed")
            why = next((f"it has another failure, {each}" for each in others), "")
            return Attempt(Outcome.PASSES, why, record)
        # A wrong reply does not end a run, so it stands in the way of no other result.
        if in_the_way := [e for e in found if not e.is_of_a_request or e.id == self.result.id]:
            return Attempt(Outcome.OTHER, what_happened(in_the_way[0]), record)
        run = _run_of(record, self.act)
        gaps = [*(run.gaps if run else ()), *(e.reason for e in record.results if e.reason)]
        return Attempt(Outcome.UNKNOWN, gaps[0] if gaps else "it did not get so far", record)

    def _is(self, other: Result, record: RunRecord) -> bool:
        """A failure may move to another stage. Two of a check must also give the same reason."""
        own = self.result
        if (own.is_of_check or own.is_of_a_request or other.is_of_check) and own.id != other.id:
            return False
        if own.is_of_check:
            return signature(own) == signature(other)
        if own.finding and other.finding and own.finding.kind == other.finding.kind == "hang":
            # Of a process that spins, each look finds another frame.
            return (own.id, own.finding.code) == (other.id, other.finding.code)
        return fails_as_before(*in_common_terms(own, other), record.stack)

    def _is_passed_in(self, record: RunRecord) -> bool:
        own, run = self.result, _run_of(record, self.act)
        now = next((each for each in record.results if each.id == own.id), None)
        if own.is_of_check:  # a flag that was left out has no result
            is_configured = bool(record.deployment and record.deployment.is_configured)
            return now.outcome == "passed" if now else is_configured
        if own.is_of_a_request:
            return bool(now and now.outcome == "passed")
        if run is None or not {STOPPED, *self.gap_codes}.issuperset(run.gap_codes):
            return False
        if run.failure and run.stage_to_repeat == self.last_stage:
            return False
        return run.finished or self.last_stage in settlement.passed_stages(run)


def failures_in(record: RunRecord) -> list[Sought]:
    """Lists those of its deployment. What ended the run comes first, and wrong replies last."""
    own = (e for e in record.results if e.is_of_check or e.id.startswith(REHEARSAL_PREFIX))
    failing = sorted(
        (each for each in own if each.is_failing and record.deployment),
        key=lambda each: (each.is_of_a_request, each.outcome == "xfailed", each.is_of_check),
    )
    return list(filter(None, (_sought(each, record) for each in failing)))


def _sought(result: Result, record: RunRecord) -> Sought | None:
    assert record.deployment
    miniature = record.deployment.miniature
    if result.is_of_check:
        needs_a_start = result.id.endswith(("::model", "::attention", "::memory"))
        return Sought(result, "full", "KV cache" if needs_a_start else "configuration")
    if result.is_of_a_request and miniature:
        # All kinds of request for text are sent together, so any of them names that part.
        return Sought(result, "miniature", f"serve: {miniature.kinds[0].kind}")
    act: Only = "miniature" if result.id == MINIATURE else "full"
    if not ((run := _run_of(record, act)) and run.failure and result.finding):
        return None
    if miniature and act == "miniature":
        result = replace(result, finding=second_act.undiagnosed(result.finding, miniature))
    return Sought(result, act, run.stage_to_repeat, frozenset(run.gap_codes))


def _run_of(record: RunRecord, act: Only) -> Rehearsal | None:
    if not (deployment := record.deployment):
        return None
    if act == "full":
        return deployment.rehearsal
    return deployment.miniature.run if deployment.miniature else None


@dataclass(frozen=True)
class Trial:
    """One rehearsal with no diagnosis. A complete record at `path` is taken for its result."""

    title: str
    stack: Stack
    gpu: GpuTarget
    deployment: Sequence[str]
    """These are further arguments of `rehearse`, of which the last give the deployment."""
    path: Path

    def step(self, only: Only | None = None, last_stage: str = "") -> Step:
        options = [*gpu_options(self.gpu, "--gpu"), f"--json={self.path}", "--no-diagnosis"]
        options += [f"--only={only}", f"--last-stage={last_stage}"] if only else []
        return Step(self.title, self.stack, ["rehearse", *options, *self.deployment], self.path)

    def attempt(
        self, sought: Sought, is_whole: bool = False, listener: Listener | None = None
    ) -> Attempt:
        """Runs only that failure's act, as far as its stage, unless it `is_whole`."""
        step = self.step() if is_whole else self.step(sought.act, sought.last_stage)
        return attempt_step(step, sought.judge, listener)


def attempt_step(step: Step, judge: Judge, listener: Listener | None = None) -> Attempt:
    run_steps([step], listener=listener)
    record = step.record()
    if record is None or not record.complete:
        return Attempt(Outcome.UNKNOWN, step.why_unfinished())
    return judge(record)
