"""Clusters of blocks in the PTX executor, on small CUDA kernels."""

import functools

import numpy as np
import pytest

from tests.support.executor_driver import compiled, launch


@pytest.fixture(scope="module", params=[0, 5])
def run(request):
    return functools.partial(
        launch, compiled("cluster_kernels.cu", "100a"), seed=request.param, watched=99
    )


def test_a_block_knows_its_place(run):
    out = np.zeros((4, 6, 5), np.int32)
    assert run("places", out, grid=(6, 4, 1), cluster=(3, 2, 1), block=(1, 1, 1)) == "finished"
    for y, x in np.ndindex(4, 6):
        rank, index, place = x % 3 + 3 * (y % 2), x // 3 + y // 2 * 10, x % 3 + y % 2 * 10
        assert out[y, x].tolist() == [rank, 6, index, place, 4]


def test_blocks_use_the_shared_memory_of_their_cluster(run):
    out, shape = np.zeros(8, np.int32), {"grid": (8, 1, 1), "block": (64, 1, 1)}
    assert run("neighbours", out, 0, **shape) == "finished"
    assert out.tolist() == [256001, 2, 3, 0, 256005, 6, 7, 4]
    assert run("neighbours", out, 1, **shape).startswith("fault: out-of-bounds access")
    assert "no multiple of its cluster" in run("neighbours", out, 0, grid=(6, 1, 1))


def test_a_multicast_reaches_the_blocks_of_its_mask(run):
    numbers, out = np.arange(32, dtype=np.int32), np.zeros((4, 32), np.int32)
    shape = {"grid": (4, 1, 1), "cluster": (2, 1, 1)}
    assert run("multicast", numbers, out, 0b11, **shape) == "finished"
    assert (out == numbers).all()
    stuck = run("multicast", numbers, out, 0b01, **shape)
    assert stuck.startswith("fault: deadlock")
    assert "at `mbarrier.try_wait" in stuck
    assert "at `barrier.cluster.wait" in stuck


def test_blocks_send_to_one_another(run):
    out, shape = np.zeros((2, 5), np.int32), {"grid": (2, 1, 1), "cluster": (2, 1, 1)}
    assert run("send_across", out, block=(1, 1, 1), **shape) == "finished"
    assert out.tolist() == [[10, 11, 12, 13, 8], [0, 1, 2, 3, 7]]


def test_a_block_takes_over_the_tiles_of_others(run):
    visits, visitors = np.zeros(20, np.int32), np.zeros(20, np.int32)
    assert run("persistent", visits, visitors, grid=(5, 4, 1), block=(1, 1, 1)) == "finished"
    assert (visits == 1).all()
    assert 1 < len(set(visitors)) < 20
