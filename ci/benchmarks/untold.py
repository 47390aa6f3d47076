"""`search.py` runs this on vLLM 0.17.1. The search is not told what it is to find."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

import pytest

from pytest_vllm_guard.engine.deployed_setups import FEW_BLOCKS
from pytest_vllm_guard.engine.search.search import Search
from pytest_vllm_guard.engine.workloads.scenario import Scenario

BUGS = {"vllm_42490", "vllm_42655", "vllm_49377"}
SECONDS = 300


# `explore` gives this to the tiny model of a deployment with a draft model and async scheduling.
@pytest.mark.guard_engine(speculation="mixed", prefix_caching=True, kv_blocks=FEW_BLOCKS)
@pytest.mark.parametrize("seed", range(10))
def test_seed(engine: Scenario, seed: int, record_property: Callable[[str, object], None]) -> None:
    """The seconds are those of the wall, with the shrinking of other finds."""
    search, started = Search(engine, str(seed), True, 150), time.monotonic()
    found: dict[str, int] = {}
    while not found.keys() >= BUGS and time.monotonic() - started < SECONDS:
        search.run(sum(search.result.outcomes.values()) + 10, math.inf)
        for find in search.result.finds:
            found.setdefault(find.known_bug or find.cause, round(time.monotonic() - started))
    record_property("found", found)
    record_property(
        "unknown", [[e.text, e.actions] for e in search.result.finds if not e.known_bug]
    )
