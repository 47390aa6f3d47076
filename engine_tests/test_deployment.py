"""Runs the tiny model with the scheduling of --guard-deployment, and its own model's miniature."""

import pytest

from pytest_vllm_guard.engine.deployed_setups import of_deployment

from . import SUITE_MARKS
from . import test_scenarios as scenarios

pytestmark = [*SUITE_MARKS, pytest.mark.guard_engine(setups=of_deployment)]

SCENARIOS = (
    scenarios.test_requests_come_and_go,
    scenarios.test_a_conversation,
    scenarios.test_updates_that_do_not_wait,
    scenarios.test_a_stop_token_ends_an_answer,
    scenarios.test_an_answer_ends_at_the_longest_length,
    scenarios.test_streams_are_aborted_at_work_and_at_rest,
)


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda each: each.__name__[len("test_") :])
def test_its_scheduling(engine, scenario):
    scenario(engine)


def test_its_shortest_prompts(engine):
    engine.add("bystander", 9, max_tokens=24)
    for length in (1 + engine.setup.drafts, 1):
        engine.wait(2)
        engine.add(f"of {length}", length, max_tokens=8)
    engine.wait()
    assert len(engine.tokens("of 1")) == 8


def test_its_generated_scenarios(search_scenarios):
    search_scenarios()
