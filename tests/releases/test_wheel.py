"""pytest treats a plugin from a wheel differently from the editable one that our stacks have."""

import subprocess

import uv

from ci.maintain.suite_runs import CHECKOUT, python_of
from tests.support.helpers import NEWEST


def test_a_wheel_warns_of_nothing(run_pytest, vllm_guard, write, tmp_path):
    site, python = tmp_path / "site", python_of(NEWEST)
    install = [uv.find_uv_bin(), "pip", "install", "--quiet", "--no-deps", "--python", python]
    subprocess.run([*install, "--target", site, CHECKOUT], check=True)
    variables = {"PYTHONPATH": str(site)}
    write("[pytest]\nfilterwarnings = error", "pytest.ini")
    write(f"""
        import pytest_vllm_guard
        def test_it(): assert pytest_vllm_guard.__file__.startswith("{site}")
    """)
    run = run_pytest("--guard", "test_it.py", python=python, env=variables)
    assert (run.status, run.outcomes) == (0, {"test_it": "passed"})

    words = ("run", "engine", "--collect-only", "-q", "-Werror", "-pno:asyncio")
    run = vllm_guard(*words, stack=NEWEST, env=variables)
    assert run.status == 0
    assert "Warning" not in run.output
