"""A whole `vllm-guard upgrade`, run from an environment that has no vLLM."""

import signal
import subprocess

from ci.maintain.suite_runs import python_of
from tests.support.helpers import MIDDLE, NEWEST, wait_until

BUGS = "flashinfer_4002 or 4267 or (42655 and not async_llm)"


def test_a_downgrade_names_its_bugs_and_resumes_after_an_interruption(vllm_guard, tmp_path):
    python_of(MIDDLE)
    words = [
        "upgrade",
        "--only=full",
        "--from",
        python_of(NEWEST),
        "--to",
        "0.17.1",
        "--gpu",
        "b200",
    ]
    words += ["-k", BUGS, "--out", "out"]
    command = [python_of("lint"), "-m", "pytest_vllm_guard", *words]
    with subprocess.Popen(command, cwd=tmp_path) as first:
        wait_until((tmp_path / "out/new-kernel.json").exists, seconds=600)
        second = vllm_guard(*words, stack="lint")
        first.send_signal(signal.SIGTERM)
    assert second.status == 2
    assert "another upgrade is writing to" in second.output
    assert first.returncode == 130

    run = vllm_guard(*words, stack="lint")
    assert run.status == 1
    assert "new (0.17.1) check: kept from the interrupted run" in run.output
    verdict = run.output[run.output.index("Old: vllm") :]
    assert len(verdict.splitlines()) < 40
    regressed = verdict[verdict.index("Regressed: ") :]
    for bug in ("vllm #42655", "flashinfer #4267", "flashinfer #4002"):
        assert bug in regressed
    assert "block_size 64 -> 16" in " ".join(verdict.split())
    assert "SIMULATED" in verdict
    assert "vllm #42655" in (tmp_path / "out/report.html").read_text()

    forward = vllm_guard("compare", "out/new.json", "out/old.json")
    assert forward.status == 0
    assert "Fixed: 3 cases" in forward.output
    assert not (tmp_path / "out/unfinished").exists()
