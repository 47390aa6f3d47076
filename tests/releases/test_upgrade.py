"""`vllm-guard upgrade`, run from an environment that has no vLLM."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ci.maintain.running import python_of
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.upgrade import stacks
from tests.support.helpers import MIDDLE, NEWEST, wait_until

BUGS = "flashinfer_4002 or 4267 or (42655 and not async_llm)"


def test_a_downgrade_names_its_bugs_and_resumes_after_an_interruption(vllm_guard, tmp_path):
    python_of(MIDDLE)
    words = ["upgrade", "--from", python_of(NEWEST), "--to", "0.17.1", "--gpu", "b200"]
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
    regressed = next(line for line in verdict.splitlines() if line.startswith("Regressed"))
    for bug in ("vllm #42655", "flashinfer #4267", "flashinfer #4002"):
        assert bug in regressed
    assert "block_size 64 -> 16" in " ".join(verdict.split())
    assert "SIMULATED" in verdict
    assert "vllm #42655" in (tmp_path / "out/report.html").read_text()

    forward = vllm_guard("compare", "out/new.json", "out/old.json")
    assert forward.status == 0
    assert "Fixed: 3 cases" in forward.output
    assert not (tmp_path / "out/unfinished").exists()


def test_an_interpreter_is_lent_what_it_lacks_and_is_not_changed(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_GUARD_CACHE", str(tmp_path / "cache"))
    home = tmp_path / "stack"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "vllm-9.9.dist-info").mkdir()
    (packages / "vllm-9.9.dist-info/METADATA").write_text("Name: vllm\nVersion: 9.9\n")
    before = sorted(home.rglob("*"))

    stack = stacks.prepare(stacks.parse("--to", str(home)), PROFILES["b200"].simulated(), print)
    words = ["run", "kernel", "--collect-only", "-q", "-k", "4002"]
    listed = subprocess.check_output([*stack.command, *words], env=stack.variables, cwd=tmp_path)
    assert b"kernel_tests/test_known_bugs.py::test_flashinfer_4002" in listed
    assert stack.version == "9.9"
    assert sorted(home.rglob("*")) == before


@pytest.mark.parametrize(
    ("old", "message"),
    [
        ("newest", "neither a vLLM version"),
        ("/bin/true", "does not run as a Python"),
        ("0.0.999", "vLLM 0.0.999 did not install"),
        (None, "has no vLLM"),
    ],
)
def test_a_stack_that_cannot_be_had(vllm_guard, old, message):
    run = vllm_guard("upgrade", "--from", old or python_of("lint"), "--to", "0.17.1")
    assert run.status == 2
    assert message in run.output.splitlines()[-1]
    assert not Path(python_of("lint")).parents[2].joinpath("vllm-0.0.999").exists()
