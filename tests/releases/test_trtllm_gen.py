"""trtllm-gen's launcher and its download. tests/long has the checks that build the launcher."""

import os
import subprocess
from collections import Counter

import pytest

from ci.maintain.suite_runs import python_of
from tests.support import launcher_calls
from tests.support.helpers import FLASHINFER_ALONE, MIDDLE, NEWEST, OLD
from tests.support.repository import Repository, installed

DOWNLOAD = """
import sys
from flashinfer.jit import cubin_loader as loader
from pytest_vllm_guard.hardware import kernel_downloads
kernel_downloads.attach(loader)
for name in sys.argv[2:]:
    source = loader.FLASHINFER_CUBINS_REPOSITORY + name
    print(loader.download_file(source, f"{sys.argv[1]}/{name}", delay=0))
"""


@pytest.mark.parametrize("stack", [OLD, FLASHINFER_ALONE, NEWEST])
def test_the_launcher_makes_only_calls_that_are_modelled(stack):
    calls = launcher_calls.written_in(installed(stack, "flashinfer"))
    assert calls >= {"cuModuleLoadData", "cuLaunchKernelEx", "cuTensorMapEncodeTiled"}
    assert launcher_calls.unmodelled(calls) == set()


def test_with_no_route_each_case_is_not_checked(run_suite, tmp_path):
    chosen = ["-m", "b200", "-k", "trtllm-gen and bf16", "--guard-mode=fresh"]
    suite = "kernel_tests/test_flashinfer.py::test_small_decode"
    with Repository() as gone:
        variables = gone.variables(tmp_path)
    variables["FLASHINFER_CUBINS_REPOSITORY"] = f"http://me:hunter2@{gone.address}/"
    run = run_suite(FLASHINFER_ALONE, *chosen, suite=suite, env=variables)
    assert len(run.results) > 1
    assert {result["reason"] for result in run.results.values()} == {
        "trtllm-gen's kernels are a download, and FLASHINFER_CUBINS_REPOSITORY cannot be reached "
        "(ConnectionError); name a mirror in FLASHINFER_CUBINS_REPOSITORY, "
        f"or copy them from a connected machine to {tmp_path}/.cache/flashinfer/cubins"
    }
    assert "hunter2" not in str(run.record)


def test_refusals_get_flashinfers_retries_and_end_no_other_download(tmp_path):
    answers = {"/once": [429, 429, b"1"], "/never": [503] * 9, "/later": [503], "/last": [b"4"] * 2}
    with Repository(answer=lambda path: answers[path].pop(0)) as repository:
        variables = repository.variables(tmp_path) | {
            "FLASHINFER_CUBINS_REPOSITORY": f"http://me:hunter2@{repository.address}/",
            "VLLM_GUARD_CACHE": str(tmp_path / "cache"),
        }
        names = ["once", "never", "never", "later", "last"]
        command = [python_of(MIDDLE), "-c", DOWNLOAD, tmp_path, *names]
        output = subprocess.check_output(command, env=os.environ | variables, text=True)
    assert output.split()[-5:] == ["True", "False", "False", "False", "True"]
    # A first try, our probe, and FlashInfer's four. The next file gets only the probe.
    assert Counter(repository.requests) == {"/once": 3, "/never": 6, "/later": 1, "/last": 2}
    written = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert b"attempt 1 failed" in written
    assert b"hunter2" not in written
