"""The simulated GPU follows each field of its policy, and names a seam that it cannot fit."""

import dataclasses
import os
import subprocess
import sys

import pytest

from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.simulator.environment import simulated_variables
from pytest_vllm_guard.simulator.policy import REHEARSAL, SIMULATE, SUITE


def printed_under(policy, script):
    variables = os.environ | simulated_variables(PROFILES["l4"].simulated(), policy)
    return subprocess.check_output([sys.executable, script], env=variables, text=True).strip()


def test_fields_combine_beyond_the_presets(write):
    script = write("""
        import torch
        from pytest_vllm_guard.simulator.cuda import ledger
        ones = torch.ones(512, 512, device="cuda")
        print((ones @ ones)[0, 0].item(), torch.cuda.memory_allocated() > 0)
        assert not ledger.take_problems().gaps
    """)
    assert printed_under(REHEARSAL, script) == "0.0 True"
    assert printed_under(dataclasses.replace(REHEARSAL, compute="all"), script) == "512.0 True"


@pytest.mark.parametrize("policy", [SUITE, SIMULATE, REHEARSAL])
def test_no_policy_loads_the_executor_where_ptx_is_forbidden(write, monkeypatch, policy):
    script = write("print('executor.so' in open('/proc/self/maps').read())")
    assert printed_under(policy, script) == str(policy != SUITE)
    monkeypatch.setenv("GUARD_NO_PTX", "1")
    assert printed_under(policy, script) == "False"


def test_a_broken_seam_is_our_gap_though_its_error_is_swallowed(write):
    write("", "flashinfer/__init__.py")
    script = write("""
        import contextlib
        from pytest_vllm_guard.simulator.cuda import log
        with contextlib.suppress(Exception):
            import flashinfer
        log.start_afresh()  # as a test's process does, after the fork server's imports
        (gap,) = log.take_log().gaps
        print(gap.code, gap.text)
    """)
    assert printed_under(SUITE, script).startswith("broken_seam This release breaks our seam")
