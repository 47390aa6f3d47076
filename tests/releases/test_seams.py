"""Each row of the table of seams holds on each supported release."""

import os
import subprocess

import pytest

from ci.maintain.suite_runs import CHECKOUT, python_of
from tests.support.helpers import FLASHINFER_ALONE, MIDDLE, NEWEST, OLD


def check_seams(stack, *rows, variables=None):
    command = [python_of(stack), "-m", "ci.maintain.check_seams", *rows]
    env = os.environ | (variables or {})
    return subprocess.run(command, cwd=CHECKOUT, env=env, capture_output=True, text=True)


@pytest.mark.parametrize("stack", [FLASHINFER_ALONE, OLD, MIDDLE, "vllm-0.26.0", NEWEST])
def test_a_release_breaks_no_seam(stack):
    done = check_seams(stack)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_rename_is_named_by_its_seam(altered):
    variables = altered("huggingface_hub", "utils/_http.py", "def get_session(", "def session(")
    done = check_seams(NEWEST, "fence.hub_client", variables=variables)
    assert done.returncode == 1
    assert "fence.hub_client" in done.stdout
