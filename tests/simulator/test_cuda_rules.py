"""CUDA's rules for captures, registered memory and batches of copies, on the stand-in."""

import os
import subprocess

from ci.maintain.suite_runs import CHECKOUT
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.hardware.toolkit import find_toolkit
from pytest_vllm_guard.simulator.environment import stand_in_variables
from pytest_vllm_guard.simulator.policy import REHEARSAL

SUPPORT = CHECKOUT / "tests/support"


def rows_of(text):
    return dict(line.rsplit(": ", 1) for line in text.splitlines() if not line.startswith("#"))


def test_the_stand_in_gives_cudas_answers(libraries, tmp_path):
    probe = tmp_path / "probe"
    build = [find_toolkit((9, 0)).nvcc, "-std=c++20", "-arch=sm_90", "-cudart=none", "-o", probe]
    build += [SUPPORT / "cuda_probe.cu", "-Xlinker", libraries / "libcuda.so.1"]
    subprocess.run(build, check=True)
    variables = {**stand_in_variables(PROFILES["h200"], libraries), **REHEARSAL.variables()}
    found = rows_of(subprocess.check_output(probe, env=os.environ | variables, text=True))
    expected = rows_of((SUPPORT / "cuda_answers.txt").read_text())
    assert {name: found[name] for name in expected} == expected
