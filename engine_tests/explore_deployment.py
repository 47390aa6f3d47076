"""`vllm-guard explore` runs this for a deployment, and the suite does not."""

import pytest

from pytest_vllm_guard.engine.search import setups

from . import SUITE_MARKS

pytestmark = SUITE_MARKS


@pytest.mark.guard_engine(setups=setups.for_deployment)
def test_its_traffic(search_scenarios):
    search_scenarios()
