"""Runs each command of the manual, narrowed to a few tests, in a folder that has what it names."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from ci.maintain.suite_runs import CHECKOUT, python_of
from tests.support.helpers import MODELS, NEWEST, OLD

FEW = "flashinfer_4002 or (deployment and fa2-longest_decode) or (49377 and not async_llm)"
COMMANDS = [
    line.strip()
    for page in (CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md")))
    for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)
    for line in block.replace("\\\n", " ").splitlines()
]
RUN_ELSEWHERE = {
    r"h100 examples/serve.sh": "tests/releases/test_headline.py",
    r"tests/(unit)?$|check_seams": ".ci/run",
    r"ci.maintain.prove_bugs": "ci/matrix",
    r"pip install": "test_adoption.py",
    r"^docker run|--to python3": "test_image.py",
    r"vllm-guard bisect|--json failure.json": "test_bisect.py",
    r"--guard-soak": "test_engine_matrix.py",
    r"vllm-guard measure": "ci/maintain/try_measure.py",
    r"vllm-guard simulate": "ci/maintain/survey.py",
    r"^export ": "test_fence.py and test_trtllm_gen.py",
}
STATUSES = {"triage": 1, "compare old": 3, "report new": 1}
FLAGS = ["-tp", "8", "--attention-backend", "FLASHINFER", "--max-model-len", "8192"]
# With no such setting, the backend is trtllm-gen, whose kernels our tests do not download.
FLAGS += ["--attention-config.use_trtllm_attention=0", "--enforce-eager"]
CONTAINER = {"name": "vllm", "image": "vllm/vllm-openai:v0.17.1", "args": ["./MODEL", *FLAGS]}
POD = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "it"}}
POD["spec"] = {"hostIPC": True, "containers": [CONTAINER]}


@pytest.fixture
def shell(write, tmp_path):
    """The models have the shapes of the README's, and two layers."""
    config = json.loads((MODELS / "moe/config.json").read_text()) | {"num_hidden_layers": 2}
    for name in ("MODEL", "qwen3-coder-480b-fp8"):
        write(json.dumps(config), f"{name}/config.json")
    write(f"vllm serve ./MODEL {' '.join(FLAGS)}", "serve.sh")
    shutil.copytree(CHECKOUT / "examples", tmp_path / "examples")
    write(json.dumps(POD), "deployment.yaml")
    write("#!/bin/sh\ncat deployment.yaml", "bin/helm").chmod(0o755)
    for name in ("server.log", "dmesg.txt"):
        shutil.copy(CHECKOUT / "tests/support/logs/worker_sigfpe_27194.log", tmp_path / name)
    for name in ("old.json", "new.json"):
        shutil.copy(
            CHECKOUT / "tests/support/releases/82081ea/failing.record.json", tmp_path / name
        )

    def run(command, stack=NEWEST):
        path = f"{tmp_path}/bin:{Path(python_of(stack)).parent}:{os.environ['PATH']}"
        return subprocess.run(
            command,
            shell=True,
            cwd=tmp_path,
            env={**os.environ, "PATH": path},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )

    return run


(HEADLINE,) = (each for each in COMMANDS if "qwen3-coder-480b-fp8" in each)


def test_the_readmes_rehearsal_prints_what_the_readme_shows(shell):
    shown = re.search(r"\n```\n(Failed.*?)```", (CHECKOUT / "README.md").read_text(), re.DOTALL)[1]
    done = shell(HEADLINE, OLD)
    assert done.returncode == 1, done.stdout
    for part in shown.split("..."):
        assert " ".join(part.split()) in " ".join(done.stdout.split())


@pytest.mark.parametrize(
    "command",
    [
        each
        for each in COMMANDS
        if each != HEADLINE and not re.search("|".join(RUN_ELSEWHERE), each)
    ],
)
def test_it_runs(command, shell):
    command = re.sub(r"^vllm-guard upgrade", rf"\g<0> --only=full -k '{FEW}'", command)
    if command.startswith("vllm-guard run"):
        command += f" -k '{FEW}'"
    done = shell(command)
    status = next((STATUSES[each] for each in STATUSES if each in command), 0)
    assert done.returncode == status, done.stdout
