"""The tests of clusters, where each launch that finishes is repeated on the card."""

from __future__ import annotations

import functools
from collections.abc import Callable

import pytest

from ci.maintain.executor_on_card.both import on_both  # noqa: F401
from tests.simulator.test_clusters import (  # noqa: F401
    test_a_block_knows_its_place,
    test_a_multicast_reaches_the_blocks_of_its_mask,
    test_blocks_send_to_one_another,
    test_blocks_use_the_shared_memory_of_their_cluster,
)
from tests.support.executor_driver import compiled, launch


@pytest.fixture
def run() -> Callable[..., str]:
    return functools.partial(launch, compiled("cluster_kernels.cu", "90a"))
