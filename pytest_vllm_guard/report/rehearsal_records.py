"""Turns a rehearsed deployment into a run record, with a result for each stage."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from pytest_vllm_guard import known_bugs
from pytest_vllm_guard.core.evidence import evidence_for, evidence_of_a_miniature
from pytest_vllm_guard.engine.judgements import REHEARSED, Deployment
from pytest_vllm_guard.engine.manifest import Failure, Miniature, Rehearsal
from pytest_vllm_guard.engine.start import settlement
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.report import request_results
from pytest_vllm_guard.report.check_records import record_of, rerun_of
from pytest_vllm_guard.report.record import (
    CHECK_PREFIX,
    MINIATURE,
    REHEARSAL_PREFIX,
    REQUESTS,
    WHOLE_REHEARSAL,
    BugStatus,
    Result,
    RunRecord,
)
from pytest_vllm_guard.report.verdict import judge_run
from pytest_vllm_guard.triage.families import family_of_failure

_BEFORE_THE_GPU = ("import", "configuration")


def record_of_rehearsal(
    deployment: Deployment, gpu: GpuTarget, arguments: Sequence[str]
) -> RunRecord:
    record = record_of(deployment, gpu, arguments)
    unchecked = Result(WHOLE_REHEARSAL, "not_checked", gpu=gpu.gpu_class, of_deployment=True)
    if rehearsal := deployment.rehearsal:
        evidence = evidence_for(gpu.place, "not compared").name
        passed = replace(unchecked, outcome="passed", evidence=evidence, ran_on=gpu.place)
        passed.checks = rehearsal.checks
        settled = {each.subject for each in deployment.judgements if each.code == REHEARSED}
        for result in record.results:
            if result.id.removeprefix(CHECK_PREFIX) in settled:
                result.evidence = evidence
        record.results += _passed_stages(rehearsal, passed)
        if rehearsal.failure:
            failed = _of_stage(passed, rehearsal.failure.stage, rehearsal)
            record.results.append(_failed(failed, rehearsal.failure, gpu, record))
        if rehearsal.gaps or not (rehearsal.finished or rehearsal.failure):
            reason = "; ".join(rehearsal.gaps) or "The rehearsal did not finish."
            record.results.append(replace(unchecked, reason=reason))
        elif not rehearsal.failure:
            record.results.append(passed)
    if deployment.miniature:
        record.results.append(_of_the_miniature(deployment.miniature, gpu, record))
        record.results += _of_requests(deployment, deployment.miniature, gpu, record)
    if not deployment.is_rehearsed:
        reason = f"Nothing was rehearsed, as {settlement.obstacle(deployment)}."
        record.results.append(replace(unchecked, reason=reason))
    record.selected = len(record.results)
    record.exit_status = int(judge_run(record).status)
    return record


def _passed_stages(rehearsal: Rehearsal, passed: Result) -> Iterator[Result]:
    for name in settlement.passed_stages(rehearsal):
        yield _of_stage(passed, name, rehearsal)


def _of_stage(result: Result, name: str, rehearsal: Rehearsal) -> Result:
    checks = rehearsal.checks
    if name in _BEFORE_THE_GPU:
        checks = [each for each in checks if each in ("configuration", "start")]
    elif not name.startswith("serve"):
        checks = [each for each in checks if each not in ("progress", "invariants")]
    seconds = round(sum(stage.seconds for stage in rehearsal.stages if stage.name == name), 2)
    return replace(result, id=REHEARSAL_PREFIX + name, seconds=seconds, checks=checks)


def _of_the_miniature(miniature: Miniature, gpu: GpuTarget, record: RunRecord) -> Result:
    run = miniature.run
    seconds = round(sum(stage.seconds for stage in run.stages), 2)
    result = Result(MINIATURE, "not_checked", seconds, gpu.gpu_class, of_deployment=True)
    if not (run.failure or miniature.has_passed):
        why = "; ".join(run.gaps) or "It did not finish."
        return replace(result, reason=f"The miniature: {why}")
    evidence = evidence_of_a_miniature(gpu.place).name
    result = replace(result, evidence=evidence, ran_on=gpu.place, checks=run.checks)
    if run.failure:
        return _failed(result, run.failure, gpu, record)
    return replace(result, outcome="passed")


def _of_requests(
    deployment: Deployment, miniature: Miniature, gpu: GpuTarget, record: RunRecord
) -> Iterator[Result]:
    if miniature.run.is_in_doubt:
        return iter(())
    passed = Result(REHEARSAL_PREFIX + REQUESTS, "passed", gpu=gpu.gpu_class, of_deployment=True)
    passed.evidence, passed.ran_on = evidence_of_a_miniature(gpu.place).name, gpu.place
    passed.checks = ["HTTP"]
    facts = settlement.facts_of(deployment)
    return request_results.results_of(miniature.kinds, passed, facts, gpu, record)


def _failed(result: Result, failure: Failure, gpu: GpuTarget, record: RunRecord) -> Result:
    """Completes the result of a failure, and adds its known bug to the record."""
    facts = settlement.facts_of(record.deployments[gpu.gpu_class])
    bug = known_bugs.identify(facts, gpu, failure.finding, record.stack)
    if bug:
        record.known_bugs[bug.id] = BugStatus.present(bug, record.stack)
    family = family_of_failure(str(failure.finding))
    return replace(
        result,
        outcome="failed",
        rerun=rerun_of(record.arguments),
        case=facts,
        finding=failure.finding,
        detail=failure.detail,
        known_bug=bug.id if bug else None,
        family=family.name if family else None,
    )
