"""Turns a checked deployment into a run record, which can be compared and swept."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.evidence import evidence_for
from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.core.installed import versions
from pytest_vllm_guard.engine.judgements import Deployment, Judgement
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.report.commands import in_this_python
from pytest_vllm_guard.report.record import CHECK_PREFIX, Result, RunRecord
from pytest_vllm_guard.report.verdict import judge_run


def record_of(deployment: Deployment, gpu: GpuTarget, arguments: Sequence[str]) -> RunRecord:
    record = RunRecord.begin(arguments, "quick")
    rerun = rerun_of(arguments)
    record.results = [_result(each, gpu, rerun) for each in deployment.judgements]
    record.add_gpu(gpu)
    record.deployments = {gpu.gpu_class: deployment}
    record.complete, record.selected = True, len(record.results)
    record.exit_status = int(judge_run(record).status)
    return record


def rerun_of(arguments: Sequence[str]) -> str:
    return in_this_python(
        ["pytest_vllm_guard", *(w for w in arguments if not w.startswith("--json="))]
    )


def _result(judgement: Judgement, gpu: GpuTarget, rerun: str) -> Result:
    name, text = CHECK_PREFIX + judgement.subject, f"{judgement.subject}: {judgement.text}"
    result = Result(name, judgement.outcome, gpu=gpu.gpu_class, of_deployment=True)
    if judgement.outcome == "not_checked":
        result.reason = text
    else:
        result.evidence = evidence_for(gpu.place, "not computed").name
        result.ran_on, result.checks = gpu.place, ["configuration"]
    if judgement.outcome == "failed":
        result.finding, result.rerun = Finding("check", text, code=judgement.code), rerun
    return result


def recorded_deployment(path: Path, gpu: GpuTarget) -> Deployment:
    record = RunRecord.read(path)
    if (
        record.stack == versions()
        and record.deployments
        and gpu.gpu_class not in record.deployments
    ):
        raise SetupError(f"{path} is not for {gpu.gpu_class}; add -m {min(record.deployments)}")
    if gpu.gpu_class not in record.deployments or record.stack != versions():
        raise SetupError(
            f"{path} has no deployment that this stack resolved for {gpu.gpu_class}; "
            f"write one with: vllm-guard check --gpu {gpu.gpu_class} --json PATH -- vllm serve ..."
        )
    return record.deployments[gpu.gpu_class]
