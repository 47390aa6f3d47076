"""ci/maintain/compare_with_hardware.py notices each kind of difference."""

import subprocess
import sys

import pytest

from ci.maintain.suite_runs import CHECKOUT
from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.report.record import Result, RunRecord

LAUNCH = ["BatchPrefillWithPagedKVCacheKernel", [4, 1, 8], [32, 4, 1]]
WRONG = Result("a", "failed", evidence="hardware", finding=Finding("check", "output: it is off"))


def launched(shared_memory):
    return Result("a", "passed", properties={"launches": [[*LAUNCH, shared_memory]]})


@pytest.mark.parametrize(
    ("real", "simulated", "status", "text"),
    [
        (launched(1024), launched(1024), 0, "1 same launch"),
        (launched(1024), launched(2048), 1, "a: another launch of Batch"),
        (launched(1024), Result("a", "failed"), 1, "passed on hardware, failed simulated"),
        (WRONG, Result("a", "passed", evidence="host-only"), 0, "was not emulated"),
        (WRONG, Result("a", "passed", evidence="emulated"), 1, "failed on hardware, passed"),
    ],
)
def test_it(tmp_path, real, simulated, status, text):
    for name, result in (("real", real), ("simulated", simulated)):
        record = RunRecord.begin([], "quick")
        record.results = [result]
        record.write(tmp_path / name)
    command = [
        sys.executable,
        CHECKOUT / "ci/maintain/compare_with_hardware.py",
        "real",
        "simulated",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == status
    assert text in done.stdout
