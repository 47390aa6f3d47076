"""Words what a measurement shows as results, which every report can list."""

from __future__ import annotations

from dataclasses import replace

from pytest_vllm_guard.core.evidence import MEASURED
from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.report.record import MEASURE_PREFIX, Result


def passed(name: str) -> Result:
    return Result(MEASURE_PREFIX + name, "passed", evidence=MEASURED.name, of_deployment=True)


def failed(name: str, what: str, detail: str | None = None, size: int = 0) -> Result:
    finding = Finding("check", what)
    return replace(passed(name), outcome="failed", finding=finding, detail=detail, size=size)


def unchecked(name: str, why: str) -> Result:
    return Result(MEASURE_PREFIX + name, "not_checked", reason=why, of_deployment=True)


def result_of_stage(stage: str, ending: Exception | None, seconds: float = 0) -> Result:
    if ending is None:
        result = passed(stage)
    elif isinstance(ending, CheckFailed):
        result = failed(stage, ending.message)
        result.finding = Finding.of("check", replace(ending.symptoms[0], text=ending.message))
    else:
        result = unchecked(stage, str(ending))
    result.seconds = round(seconds, 1)
    return result
