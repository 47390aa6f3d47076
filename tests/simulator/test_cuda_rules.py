"""The stand-in answers calls at the edge of CUDA's rules as a real H100 did."""

import os
import subprocess

from ci.maintain.suite_runs import CHECKOUT
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.hardware.toolkit import find_toolkit
from pytest_vllm_guard.simulator.environment import stand_in_variables
from pytest_vllm_guard.simulator.policy import REHEARSAL

SUPPORT = CHECKOUT / "tests/support"
# At times the card had not yet finished this stream's work (600). The stand-in's is done at once.
TIMED_ROW = "capture, cudaStreamQuery(other)"


def rows_of(text):
    return dict(line.rsplit(": ", 1) for line in text.splitlines() if not line.startswith("#"))


def test_the_stand_in_gives_a_cards_answers(libraries, tmp_path):
    probe = tmp_path / "probe"
    build = [find_toolkit((9, 0)).nvcc, "-std=c++20", "-arch=sm_90", "-cudart=none", "-o", probe]
    build += [SUPPORT / "cuda_probe.cu", "-Xlinker", libraries / "libcuda.so.1"]
    subprocess.run(build, check=True)
    variables = {**stand_in_variables(PROFILES["h100"], libraries), **REHEARSAL.variables()}
    found = rows_of(subprocess.check_output(probe, env=os.environ | variables, text=True))
    expected = rows_of((SUPPORT / "cuda_answers.txt").read_text())
    expected[TIMED_ROW] = expected[TIMED_ROW].replace("600/", "0/")
    assert found == expected
