"""`vllm-guard upgrade`, run from an environment that has no vLLM."""

import subprocess
import sys
from pathlib import Path

import pytest

from ci.maintain.suite_runs import python_of
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.upgrade import stacks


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
    finds_uv = "import uv; uv.find_uv_bin()"  # a miniature fetches vLLM's source with it
    subprocess.run([stack.python, "-c", finds_uv], env=stack.variables, cwd=tmp_path, check=True)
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
