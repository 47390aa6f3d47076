"""Runs the tiny model with the scheduling of --guard-deployment, and its own model's miniature."""

import pytest

from . import SUITE_MARKS, setups
from . import test_scenarios as scenarios

pytestmark = SUITE_MARKS
on_both_models = pytest.mark.guard_engine(setups=setups.with_its_miniature)

SCENARIOS = (
    scenarios.test_requests_come_and_go,
    scenarios.test_a_conversation,
    scenarios.test_updates_that_do_not_wait,
    scenarios.test_an_answer_ends_at_the_longest_length,
    scenarios.test_streams_are_aborted_at_work_and_at_rest,
)


def _name(scenario):
    return scenario.__name__.removeprefix("test_")


@on_both_models
@pytest.mark.parametrize("scenario", SCENARIOS, ids=_name)
def test_its_scheduling(engine, scenario):
    scenario(engine)


@on_both_models
def test_its_shortest_prompts(engine):
    engine.add("bystander", 9, max_tokens=24)
    for length in (1 + engine.setup.drafts, 1):
        engine.wait(2)
        engine.add(f"of {length}", length, max_tokens=8)
    engine.wait()
    assert len(engine.tokens("of 1")) == 8


@pytest.mark.guard_engine(setups=setups.of_deployment)
def test_its_stop_tokens(engine):
    scenarios.test_a_stop_token_ends_an_answer(engine)


@on_both_models
def test_its_generated_scenarios(search_scenarios):
    search_scenarios()
