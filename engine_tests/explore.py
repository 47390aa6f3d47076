"""`vllm-guard explore` runs this if it has no deployment, and the suite does not."""

import pytest

from pytest_vllm_guard.engine.search import setups

from . import SUITE_MARKS

pytestmark = SUITE_MARKS


@pytest.mark.guard_engine(setups=setups.matrix)
def test_pairs_of_features(search_scenarios):
    search_scenarios()
