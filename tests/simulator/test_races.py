"""The PTX executor's seeded orders and race detector, on small CUDA kernels."""

import functools
import re

import numpy as np
import pytest

from pytest_vllm_guard.simulator.cuda.chance import IN_STEP, NAN_WORD
from tests.support.executor_driver import compiled, launch

SEEDS = range(8)


@pytest.fixture(scope="module")
def run():
    module = compiled("race_kernels.cu", "90a", "-lineinfo")
    return functools.partial(launch, module, block=(64, 1, 1), watched=1)


def buffers():
    return np.arange(1, 129, dtype=np.int32), np.zeros(192, np.int32)


@pytest.mark.parametrize(
    ("kernel", "write", "other", "shape"),
    [
        ("read_too_early", "st.shared", "read `ld.shared", {}),
        ("overwritten_too_early", "st.shared", "read `ld.shared", {}),
        ("races_that_cancel", "st.shared", "read `ld.shared", {}),
        ("two_writers", "st.shared", "write `st.shared", {}),
        ("sum_not_yet_cleared", "(st|atom).shared", "write `(st|atom).shared", {}),
        ("through_global_memory", "st.global", "read `ld.global", {}),
        ("flag_with_no_fence", "st.shared", "read `ld.shared", {}),
        ("copy_not_awaited", "cp.async.ca", "read `ld.shared", {}),
        ("copy_never_awaited", "cp.async.ca", "read `ld.shared", {}),
        ("all_volatile", "st.volatile", "read `ld.volatile", {}),
        ("bulk_load_not_awaited", "cp.async.bulk", "read `ld.shared", {}),
        ("bulk_store_not_awaited", "st.shared", "read `cp.async.bulk", {}),
        ("product_not_awaited", "st.shared", "read `wgmma.mma_async", {"block": (128, 1, 1)}),
        ("neighbour_not_awaited", "st.shared", "read `ld", {"grid": (2, 1, 1)}),
    ],
)
def test_a_missing_barrier_or_wait_is_named_in_every_order(run, kernel, write, other, shape):
    for seed in SEEDS:
        assert run(kernel, *buffers(), 1, seed=seed, **shape) == "finished"
        ending = run(kernel, *buffers(), 0, seed=seed, **shape)
        assert re.match(rf"race: .* orders the write `{write}.* and the {other}", ending)


def test_a_race_is_named_as_the_cause_of_a_fault(run):
    endings = [run("index_not_awaited", *buffers(), 0, seed=seed) for seed in SEEDS]
    assert all(each.startswith("race:") for each in endings)
    assert {"here it led to this: out-of-bounds" in each for each in endings} == {False, True}


def test_a_race_names_its_lines_and_warps(run):
    line = r"\(race_kernels.cu:\d+\) in block \(0, 0, 0\)"
    assert re.search(f"{line}, warp 0 and .* {line}, warp 1$", run("read_too_early", *buffers(), 0))


def test_the_replays_leave_the_result_of_the_order_that_ran(run):
    for seed in SEEDS:
        watched, plain = buffers(), buffers()
        run("through_global_memory", *watched, 0, seed=seed)
        assert run("through_global_memory", *plain, 0, seed=seed, watched=0) == "finished"
        assert (watched[1] == plain[1]).all()


def test_warps_that_keep_in_step_get_away_with_a_race(run):
    numbers, out = buffers()
    assert run("through_global_memory", numbers, out, 0, watched=0) == "finished"
    assert out[:32].tolist() == [0] * 32
    numbers, out = buffers()
    assert run("through_global_memory", numbers, out, 0, watched=0, seed=IN_STEP) == "finished"
    assert out[:64].tolist() == list(range(64, 0, -1))


def test_a_benign_race_is_no_finding(run):
    for seed in SEEDS:
        numbers, out = buffers()
        assert run("benign", numbers, out, 0, seed=seed) == "finished"
        assert (out[:64] == 1 + 1 + 33).all()
    numbers[1] = -1  # now the racing read is kept
    assert run("benign", numbers, out, 0).startswith("race:")


@pytest.mark.parametrize("kernel", ["check_then_store", "volatile_under_a_lock"])
def test_an_idiom_with_one_result_is_no_finding(run, kernel):
    for seed in SEEDS:
        assert run(kernel, *buffers(), 0, seed=seed, block=(128, 1, 1)) == "finished"


def test_a_flag_that_nothing_wrote_may_be_zero(run):
    assert run("flag_never_cleared", *buffers(), 0).startswith("unwritten shared")


def test_memory_that_nothing_wrote_is_named_where_it_reaches_the_output(run):
    numbers, out = np.arange(64, dtype=np.float32), np.zeros(64, np.float32)
    assert run("maximum", numbers, out, 64) == "finished"
    assert re.match(r"unwritten shared: .* read by `ld.shared", run("maximum", numbers, out, 60))
    assert not np.isnan(out).any()
    numbers.view(np.uint32)[5] = NAN_WORD
    assert re.match(r"unwritten global: .* read by `ld.global", run("maximum", numbers, out, 64))


def test_copies_end_as_late_as_they_may(run):
    numbers, out = buffers()
    assert run("bulk_load_not_awaited", numbers, out, 0, watched=0) == "finished"
    assert out[:64].tolist() == [*range(1, 33), *[0] * 32]
    assert run("bulk_store_not_awaited", numbers, out, 0, watched=0) == "finished"
    assert out[:8].tolist() == [5, 6, 7, 8] * 2


def test_the_seed_decides_the_order_of_blocks_and_warps(run):
    def order(seed):
        out, shape = np.zeros(400, np.int32), {"grid": (100, 1, 1), "block": (128, 1, 1)}
        run("order_of_starts", np.zeros(1, np.int32), out, **shape, threads=1, seed=seed)
        assert sorted(out) == list(range(400))
        return tuple(out)

    assert order(0) == tuple(range(400))
    assert order(3) == order(3)
    firsts = [order(seed)[0] for seed in SEEDS]
    assert len({each // 4 for each in firsts}) > 2
    assert len({each % 4 for each in firsts}) > 2
