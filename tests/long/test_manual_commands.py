"""Runs each command of the manual, narrowed to a few tests, in a folder that has what it names."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from ci.maintain.suite_runs import CHECKOUT, python_of
from tests.support.helpers import MODELS, NEWEST

FEW = "flashinfer_4002 or (deployment and fa2-longest_decode) or (49377 and not async_llm)"
COMMANDS = [
    line.partition("  #")[0].strip()
    for page in (CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md")))
    for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)
    for line in block.replace("\\\n", " ").splitlines()
]
RUN_ELSEWHERE = {
    r"tests/(unit)?$": ".ci/run",
    r"ci.maintain.(prove_bugs|plant_faults)": "ci/matrix",
    r"pip install|ci/guard": "test_adoption.py",
    r"^docker run|--to python3": "test_image.py",
    r"--guard-soak": "test_engine_matrix.py",
    r"vllm-guard watch": "test_server_faults.py",
    r"vllm-guard measure": "ci/maintain/try_measure.py",
    r"vllm-guard simulate|unearth|^tar |^cd ": "ci/maintain/survey.py",
    r"compare_with_hardware": "test_hardware_comparison.py",
}
STATUSES = {"triage": 1, "compare old": 3, "report new": 1, "--guard-gpu=real": 4}


@pytest.mark.parametrize(
    "command", [each for each in COMMANDS if not re.search("|".join(RUN_ELSEWHERE), each)]
)
def test_it_runs(command, write, tmp_path):
    for name in ("ci", "kernel_tests", "engine_tests"):
        (tmp_path / name).symlink_to(CHECKOUT / name)
    shutil.copytree(MODELS / "moe", tmp_path / "MODEL")
    write("vllm serve MODEL -tp 8", "serve.sh")
    write("model: MODEL\ntensor-parallel-size: 8\n", "serve.yaml")
    for name in ("server.log", "dmesg.txt"):
        shutil.copy(CHECKOUT / "tests/support/logs/worker_sigfpe_27194.log", tmp_path / name)
    for name in ("old.json", "new.json"):
        shutil.copy(
            CHECKOUT / "tests/support/releases/82081ea/failing.record.json", tmp_path / name
        )
    command = re.sub(r"^vllm-guard upgrade", rf"\g<0> -k '{FEW}'", command)
    command += f" -k '{FEW}'" if re.search(r"\bpytest |vllm-guard run", command) else ""
    path = f"{Path(python_of(NEWEST)).parent}:{os.environ['PATH']}"
    place = CHECKOUT if "ci/pytest" in command or "ci/stack" in command else tmp_path
    done = subprocess.run(
        command, shell=True, cwd=place, env={**os.environ, "PATH": path}, check=False
    )
    assert done.returncode == next((STATUSES[each] for each in STATUSES if each in command), 0)
