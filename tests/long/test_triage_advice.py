"""Triage's advice names only flags and variables that each release has."""

import json
import os
import re
import subprocess

import pytest

from ci.maintain.suite_runs import python_of
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.simulator.environment import simulated_variables
from pytest_vllm_guard.triage.families import FAMILIES
from tests.support.helpers import MIDDLE, NEWEST, OLD

KNOWS = """
import json, pathlib, subprocess, sys, vllm
from pytest_vllm_guard.engine.start import vllm_serve
from vllm import envs
names, site = json.load(sys.stdin), pathlib.Path(vllm.__file__).parents[1]
parser = vllm_serve.ServeParser()
backends = "".join(path.read_text() for path in site.glob("vllm/v1/attention/backends/*.py"))
homes = ["torch/lib/libc10_cuda.so", "torch/utils", "nvidia/nccl/lib", "flashinfer/jit"]
homes += ["huggingface_hub/constants.py"]

def knows(name):
    if name.startswith("--"):
        return name in parser.flag_defaults()
    if name.startswith("VLLM_"):
        return name in envs.environment_variables
    if name.startswith("vllm:"):
        return name.removesuffix("_total") in (site / "vllm/v1/metrics/loggers.py").read_text()
    if name.endswith("_ATTN"):
        return f'"{name}' in backends
    if name.startswith("PYTHON"):
        return name in subprocess.getoutput(f"{sys.executable} --help-env; {sys.executable} -h")
    return subprocess.run(["grep", "-rqF", name, *homes], cwd=site).returncode == 0

print(json.dumps([name for name in names if not knows(name)]))
"""


@pytest.mark.parametrize("stack", [OLD, MIDDLE, NEWEST])
def test_every_flag_and_variable_in_the_advice_exists(stack):
    python = python_of(stack)
    ask = "import importlib.metadata as m; print(m.version('vllm'))"
    version = subprocess.check_output([python, "-c", ask], text=True).strip()
    advice = " ".join(step for family in FAMILIES.values() for step in family.advice(version))
    advice = re.sub(r"`vllm-guard [^`]*`", "", advice)
    names = set(re.findall(r"--[a-z][\w-]+|\b[A-Z]+(?:_[A-Z]+)+|PYTHON[A-Z]+|vllm:\w+", advice))
    made_up = ["--request-timeout", "NO_SUCH_VARIABLE", "VLLM_WORKER_TIMEOUT"]
    variables = {**os.environ, **simulated_variables(PROFILES["b200"].simulated())}
    asked = json.dumps([*names, *made_up])
    answer = subprocess.check_output([python, "-c", KNOWS], input=asked, text=True, env=variables)
    assert len(names) > 25
    assert json.loads(answer.splitlines()[-1]) == made_up
