"""The PTX executor's scheduler, memory and collective instructions, on small CUDA kernels."""

import functools
import re
import subprocess

import numpy as np
import pytest

from pytest_vllm_guard.simulator.build.executor import FLAGS, SOURCES
from pytest_vllm_guard.simulator.cuda.log import short_name
from tests.support.executor_driver import compiled, launch, tensor_map

LANES = np.arange(32)


@pytest.fixture(scope="module")
def run():
    return functools.partial(launch, compiled("executor_kernels.cu", "90a"))


def integers(count):
    return np.zeros(count, np.int32)


def test_it_compiles_without_warnings():
    strict = ["-Wall", "-Wextra", "-Werror", "-fsyntax-only"]
    subprocess.run(["c++", *FLAGS, *strict, *SOURCES.glob("*.cpp")], check=True)


def test_every_thread_of_every_block_runs_once(run):
    out = integers((12, 70))
    assert run("positions", out, grid=(2, 3, 2), block=(5, 7, 2)) == "finished"
    assert (out == 1000 * np.arange(12)[:, None] + np.arange(70)).all()


def test_lanes_part_and_come_together(run):
    def steps(n):
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    out = integers(32)
    assert run("collatz", out) == "finished"
    assert out.tolist() == [steps((lane ^ 1) + 1) for lane in range(32)]


def test_shuffles_and_votes(run):
    out = integers((5, 32))
    assert run("exchanges", out) == "finished"
    assert (out[0] == LANES // 8 * 8 + 3).all()
    assert (out[1] == np.where(LANES % 16 < 2, LANES, LANES - 2)).all()
    assert (out[2] == np.where(LANES % 16 > 13, LANES, LANES + 2)).all()
    assert (out[3] == 0x49249249).all()
    assert (out[4] == 2).all()


def test_local_memory_and_signed_loads(run):
    choices, out = (LANES - 16).astype(np.int8), np.zeros(32, np.int64)
    assert run("private_table", choices, out) == "finished"
    assert (out == (LANES << 40) + (choices & 7) + choices).all()


def test_a_barrier_waits_for_the_warps_that_live(run):
    values = np.arange(96, dtype=np.int32)
    assert run("reverse", values, block=(128, 1, 1), shared=384) == "finished"
    assert values.tolist() == list(range(95, -1, -1))
    short = run("reverse", values, block=(128, 1, 1), shared=380)
    assert "4 bytes at offset 380 of shared memory of 380 bytes" in short


def test_a_named_barrier_counts_its_threads(run):
    out = integers(32)
    assert run("hand_over", out, 64, block=(64, 1, 1)) == "finished"
    assert (out == 7).all()
    stuck = run("hand_over", out, 96, block=(64, 1, 1))
    assert re.fullmatch(
        r"fault: deadlock in block \(0, 0, 0\): warp 0 at `bar.sync 1, %r\d+`", stuck
    )


def test_no_warp_laps_the_others_at_a_barrier(run):
    out = integers(64)
    assert run("arrive_then_sync", out, block=(64, 1, 1)) == "finished"
    assert out.tolist() == list(range(63, -1, -1))


def test_a_spinning_warp_lets_the_others_run(run):
    assert run("spin", integers(1), 40, block=(64, 1, 1)) == "finished"
    assert run("spin", integers(1), 99, block=(64, 1, 1)).startswith("fault: endless loop")


def test_atomics_of_many_blocks_lose_no_update(run):
    counts, tickets = integers(2), integers(400 * 64)
    launch = {"grid": (400, 1, 1), "block": (64, 1, 1), "threads": 4}
    assert run("take_tickets", counts, tickets, **launch) == "finished"
    assert counts.tolist() == [400 * 64, 400 * sum(range(64))]
    assert (np.sort(tickets) == np.arange(400 * 64)).all()
    stray = run("take_tickets", integers(1), tickets, **launch)
    assert re.search(r"4 bytes at offset 4 of an allocation of 4 bytes, .* at `(atom|red)", stray)


@pytest.mark.parametrize("threads", [1, 4])
def test_blocks_may_wait_for_one_another(run, threads):
    def meet(awaited, blocks):
        return run("meet", integers(1), awaited, grid=(blocks, 1, 1), threads=threads, steps=10**6)

    assert meet(5, blocks=5) == "finished"
    assert meet(2, blocks=1).startswith("fault: endless loop")
    assert meet(6, blocks=5).startswith("fault: deadlock in block (0, 0, 0): warp 0 at `ld.acquire")


def test_a_wait_for_a_block_that_has_not_started_is_not_the_kernels_fault(run):
    waiting = run("meet", integers(1), 300, grid=(300, 1, 1), threads=1)
    assert waiting == "unknown: a loop that may wait for a block that has not started"


@pytest.mark.parametrize("threads", [1, 4])
def test_a_cooperative_launch_has_a_barrier_across_its_grid(run, threads):
    values, shape = np.arange(300, dtype=np.int32), {"grid": (300, 1, 1), "block": (64, 1, 1)}
    ending = run("pass_round", values, integers(300), **shape, threads=threads, cooperative=True)
    assert (ending, values.tolist()) == ("finished", [*range(2, 300), 0, 1])
    assert run("pass_round", values, integers(300), **shape).startswith("fault: the kernel gave up")


def test_an_asynchronous_copy_lands_when_it_is_awaited(run):
    out = integers((2, 8))
    assert run("staged_copies", np.arange(1, 7, dtype=np.int32), out, block=(1, 1, 1)) == "finished"
    assert out.tolist() == [[1, 2, 3, 4, -1, -1, -1, -1], [1, 2, 3, 4, 5, 6, 0, 0]]


def halves(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float16)


def test_a_product_by_ldmatrix_and_mma(run):
    left, right, out = halves(16, 16), halves(16, 8), np.zeros((16, 8), np.float32)
    assert run("small_product", left, right, out) == "finished"
    assert np.allclose(out, left.astype(float) @ right, atol=1e-5)


def test_a_product_by_tma_and_wgmma(run):
    rows, out = halves(70, 16), np.zeros((64, 8), np.float32)
    described = tensor_map(3, "f16", (16, 70), (16, 72), swizzle=32)
    assert run("group_product", described, out, 72 * 32, rows, block=(128, 1, 1)) == "finished"
    assert np.allclose(out[:, :6], rows[:64].astype(float) @ rows[64:].T, atol=1e-5)
    assert not out[:, 6:].any()
    stuck = run("group_product", described, out, 73 * 32, rows, block=(128, 1, 1))
    assert "deadlock in block (0, 0, 0): warp 0, 1, 2, 3 at `mbarrier.try_wait" in stuck


@pytest.mark.parametrize(
    ("step", "text"),
    [
        (
            16,
            "4 bytes at offset 64 of an allocation of 64 bytes, in block (4, 0, 0), warp 0, at `ld",
        ),
        (-4, "outside every allocation, in block (1, 0, 0)"),
        (2, "misaligned access"),
    ],
)
def test_a_stray_access_names_the_first_block_that_makes_it(run, step, text):
    assert text in run("peek", integers(16), step, integers(1), grid=(500, 1, 1), threads=4)


@pytest.mark.parametrize(
    ("how", "right", "wrong", "text"),
    [
        (1, 15, 16, "there is no barrier 16"),
        (2, 1, 2, "an mbarrier has more arrivals than it expects"),
        (4, 0, 1, "an mbarrier has more arrivals than it expects"),
        (3, 16, 17, "a copy reads more bytes than it writes"),
    ],
)
def test_a_number_beyond_its_limit_is_a_fault(run, how, right, wrong, text):
    assert run("misbehave", integers(8), how, right, block=(1, 1, 1)) == "finished"
    assert run("misbehave", integers(8), how, wrong, block=(1, 1, 1)).startswith(f"fault: {text}")


def test_functions_tables_and_assertions(run):
    out, primes = np.zeros(32, np.int64), np.array([2, 3, 5, 7])
    assert run("calls", out, 32) == "finished"
    earlier = np.where(LANES, primes[(LANES - 1) % 4], 1)
    assert (out == earlier + (primes[LANES % 4] << 40) + LANES % 2).all()
    assert run("calls", out, 31).startswith("fault: an assertion failed")


def test_a_trap_is_a_fault(run):
    assert run("misbehave", integers(8), 0, 0).startswith("fault: the kernel gave up")


def test_an_unknown_instruction_is_named_if_it_is_reached(run):
    assert run("unusual", integers(1), 0) == "finished"
    assert run("unusual", integers(1), 1) == "unknown: `pmevent`"


def test_kernels_are_named_briefly():
    names = ["_ZN10flashinfer11MergeKernelILj8E6__halfEEvPT0_", "_Z4peek5Thing", "plain"]
    assert list(map(short_name, names)) == ["MergeKernel", "peek", "plain"]


def test_an_mbarrier_is_awaited_by_the_state_of_an_arrival(run):
    out = integers((3, 64))
    assert run("wait_by_state", out, block=(64, 1, 1)) == "finished"
    assert out.T.tolist() == [[7, 8, 9]] * 64


def test_each_warp_reads_a_ticket_before_the_first_goes_on(run):
    tickets, out = integers(1) + 9, integers(128)
    assert run("pass_a_ticket", tickets, integers(16), out, block=(128, 1, 1)) == "finished"
    assert set(out) == {9}


def test_a_barrier_counts_and_polls_its_threads(run):
    out = integers((3, 96))
    assert run("count_across_the_block", out, block=(96, 1, 1)) == "finished"
    assert (out == np.array([[32], [1], [2]])).all()


def test_lanes_find_their_equals_and_the_active_ones(run):
    out = np.zeros((4, 32), np.uint32)
    assert run("matches", out) == "finished"
    assert (out[0] == 0x11111111 << LANES % 4).all()
    assert (out[1:3] == np.array([[0], [2**32 - 2]])).all()
    assert out[3, :6].tolist() == [31] * 5 + [0]
