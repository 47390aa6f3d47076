"""A contract behind its real launcher: at a graph's replay, and with an argument that it lacks."""

import re
import subprocess

from ci.maintain.suite_runs import CHECKOUT, python_of
from tests.support.helpers import NEWEST

LAUNCH = """
    import os, sys
    from pytest_vllm_guard.hardware.profiles import PROFILES
    from pytest_vllm_guard.simulator.environment import simulated_variables
    from pytest_vllm_guard.simulator.policy import MINIATURE

    variables = os.environ | simulated_variables(PROFILES["h100"].simulated(), MINIATURE)
    os.execve(sys.executable, [sys.executable, sys.argv[1]], variables)
"""
CALLS = """
    import torch
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata
    from pytest_vllm_guard.simulator.cuda import ledger

    def ints(*values):
        return torch.tensor(values, dtype=torch.int32, device="cuda")

    def attend(**options):
        return flash_attn_varlen_func(
            q, cache, cache, 4, starts, 32, seqused_k=lengths, block_table=table, causal=True,
            **{"fa_version": 3, "num_splits": 1} | options,
        )

    q = torch.zeros(4, 4, 64, dtype=torch.bfloat16, device="cuda")
    cache = torch.arange(3.0, device="cuda").view(3, 1, 1, 1).repeat(1, 16, 2, 64).bfloat16()
    starts, lengths, table = ints(0, 1), ints(16), ints([2, 1])
    schedule = get_scheduler_metadata(
        1, 4, 32, 4, 2, 64, lengths, cu_seqlens_q=starts, page_size=16, causal=True, num_splits=1
    )
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attend(scheduler_metadata=schedule)
    for length, mean in [(16, 2), (32, 1.5)]:
        lengths.fill_(length)
        graph.replay()
        assert (out[0] == mean).all()
    assert ledger.take_problems() == ledger.Problems([], [])

    starts[1] = 4
    graph.replay()
    print(*(each.message for each in ledger.take_problems().faults))
    attend(cp_tot_seqused_k=lengths)
    print(*(each.text for each in ledger.take_problems().gaps))
    attend(fa_version=4, dynamic_causal=ints(1))
    print(*(each.text for each in ledger.take_problems().gaps))
"""


def test_a_stale_schedule_is_a_fault_and_an_unknown_argument_a_gap(write):
    command = [python_of(NEWEST), write(LAUNCH, "launch.py"), write(CALLS, "calls.py")]
    printed = subprocess.check_output(command, cwd=CHECKOUT, text=True)
    *_, stale, of_operation, of_function = printed.splitlines()
    assert "scheduler metadata was made for 2 rows" in stale
    assert re.search("FlashAttention 3.*this kind of context parallelism", of_operation)
    assert "FlashAttention 4 does not know its argument dynamic_causal" in of_function
