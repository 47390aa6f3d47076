"""`search.py` runs this on vLLM 0.17.1. The search is not told what it is to find."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import pytest

from pytest_vllm_guard.datatypes.engines import EngineSetup
from pytest_vllm_guard.engine.deployed_setups import FEW_BLOCKS
from pytest_vllm_guard.engine.search.search import Search
from pytest_vllm_guard.engine.workloads.scenario import Scenario

SECONDS = 300
# `explore` gives these to the tiny model of a default deployment, and of one with a drafter.
DEFAULT = EngineSetup(prefix_caching=True, kv_blocks=FEW_BLOCKS)
BUGS = {
    DEFAULT: {"vllm_49377"},
    replace(DEFAULT, speculation="accepted"): {"vllm_42490", "vllm_42655"},
}


@pytest.mark.guard_engine(setups=list(BUGS))
@pytest.mark.parametrize("seed", range(10))
def test_seed(engine: Scenario, seed: int, record_property: Callable[[str, object], None]) -> None:
    search = Search(engine, str(seed), True, 0)
    while not search.first_met.keys() >= BUGS[engine.setup] and search.result.seconds < SECONDS:
        search.run(sum(search.result.outcomes.values()) + 10, math.inf)
    record_property("found", search.first_met)
    record_property("outcomes", search.result.outcomes)
