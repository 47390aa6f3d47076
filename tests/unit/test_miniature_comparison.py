"""The miniature's limits, its traffic, and what the supervisor makes of a failure."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.engine import second_act
from pytest_vllm_guard.engine.judgements import Deployment
from pytest_vllm_guard.engine.manifest import Failure, Miniature, Rehearsal
from pytest_vllm_guard.engine.miniature import choices
from pytest_vllm_guard.engine.miniature.comparison import Answer, Comparison
from pytest_vllm_guard.engine.miniature.traffic import CROWDED, Traffic
from pytest_vllm_guard.engine.oracles.step_report import CacheGroup, EngineLimits

ROUNDING = 0.01


def reference(tokens, first):
    """Each token's log-probability is minus the position before it."""
    exact = -np.arange(first, len(tokens), dtype=float)[:, None].repeat(4, 1)
    return [SimpleNamespace(numpy=each.copy) for each in (exact, exact + ROUNDING)]


def compared(errors):
    tables = [{1: error - position} for position, error in enumerate(errors, 6)]
    return Comparison([Answer("a part", "7", [0] * (7 + len(errors)), tables)], reference)


def test_the_limits_follow_the_references_rounding():
    found = compared([0.025, -0.01, 0, 0])
    assert (found.count, found.failure()) == (4, None)
    assert (found.limit, found.mean_limit) == pytest.approx((3 * ROUNDING, 2 * ROUNDING))


@pytest.mark.parametrize("error", [0.031, -0.031, math.nan, -math.inf])
def test_the_first_wrong_position_is_named(error):
    message = compared([0, 0, error, 5] + [0] * 999).failure().message
    assert "request 7 of 'a part'" in message
    assert "at position 9," in message
    assert "2 of 1,003 are beyond" in message


def test_a_small_error_everywhere_fails_too():
    assert "the mean error of 4 is 0.0250" in compared([0.025] * 4).failure().message


def test_a_small_error_in_one_request_fails_where_rounding_is_uneven():
    def uneven(tokens, first):
        exact = np.zeros((len(tokens) - first, 4))
        return [SimpleNamespace(numpy=each.copy) for each in (exact, exact + rounding)]

    def answers(error):
        sound = [Answer("early", "0", [0] * 11, [{1: ROUNDING}] * 10)] * 99
        return Comparison([*sound, Answer("late", "7", [0] * 11, [{1: error}] * 10)], uneven)

    rounding = np.array([10 * ROUNDING] + [0] * 9)[:, None]
    assert answers(0.029).failure() is None
    assert "that request's mean error is 0.031" in answers(0.031).failure().message
    assert answers(0.031).first_wrong_part == "late"
    assert answers(0.029).share_of_a_limit < 1 < answers(0.031).share_of_a_limit


TABLE = {5: -0.5, 6: -1.0, 7: -1.0, 8: -3.0}


@pytest.mark.parametrize(
    ("token", "tables", "options", "code"),
    [
        (5, [TABLE], {}, None),
        (6, [TABLE], {}, "not_likeliest"),
        (7, [TABLE], {"temperature": 1, "top_k": 2}, None),
        (8, [TABLE], {"temperature": 1, "top_k": 3}, "not_likeliest"),
        (8, [TABLE], {"temperature": 1, "allowed_token_ids": [8]}, None),
        (5, [TABLE], {"temperature": 1, "allowed_token_ids": [8]}, "not_allowed"),
        (9, [TABLE], {"temperature": 1}, "no_logprob"),
        (5, [], {}, "no_logprob"),
    ],
)
def test_a_token_must_be_one_that_its_request_could_get(token, tables, options, code):
    assert code_of(choices.check_choices, "7", [token], tables, options) == code


def code_of(check, *arguments):
    try:
        return check(*arguments)
    except CheckFailed as failure:
        return failure.symptoms[0].code.removeprefix("answers.")


@pytest.mark.parametrize(("count", "code"), [(2, None), (1, "no_logprob"), (0, "no_logprob")])
def test_each_token_of_a_scored_prompt_but_the_first_has_a_table(count, code):
    assert code_of(choices.check_prompt, "7", [4, 5, 6], [TABLE] * count) == code


def test_an_answer_alone_must_be_the_same_and_no_shorter():
    first = Answer("a part", "7", [0] * 9, [TABLE, TABLE])
    for alone in ([TABLE] * 2, [TABLE] * 3):
        assert code_of(choices.check_repeat, first, alone) is None
    for alone in ([], [TABLE], [TABLE, TABLE | {8: -3.0000001}]):
        assert code_of(choices.check_repeat, first, alone) == "not_invariant"


@pytest.mark.parametrize("block", [64, 80, 144, 192])
@pytest.mark.parametrize("seed", range(9))
def test_a_prompt_is_cut_within_its_first_block_and_its_answer_fills_a_second(block, seed):
    """vllm_43559 needs that, and a follow-up of the whole text."""
    limits, texts = EngineLimits(832, 320, 4, 1024, (CacheGroup(block),), block, True, 2), []
    parts = Traffic(limits, seed, texts).parts()
    sharing = next(each for each in parts if each.name in CROWDED).waves[0]
    texts += [each.arguments[1] + [20] * each.options["max_tokens"] for each in sharing]
    *first, second, _ = (len(each.arguments[1]) for each in sharing)
    assert 0 < limits.chunk - sum(first) < block < second
    assert max(*first, second) < 2 * block < len(texts[-2])
    assert any(each.arguments[1][: len(texts[-2])] == texts[-2] for each in next(parts).waves[0])


@pytest.mark.parametrize(("length", "block"), [(384, 16), (832, 144), (24, 16), (512, 512)])
def test_traffic_fits_the_context_and_follows_its_seed(length, block):
    limits = EngineLimits(length, 96, 6, 1024, (CacheGroup(block),), block, True, 3)

    def drawn(seed):
        parts = Traffic(limits, seed, [list(range(20, 20 + length))]).parts()
        return [each for part in parts for wave in part.waves for each in wave]

    sizes = [len(e.arguments[1]) + e.options["max_tokens"] for e in drawn(0) if e.verb == "add"]
    assert max(sizes) == length
    assert drawn(0) == drawn(0) != drawn(1)
    assert drawn(0)[0] == drawn(1)[0]


def test_answers_cross_the_place_where_a_window_leaves_its_first_block():
    limits = EngineLimits(512, 160, 6, 1024, (CacheGroup(64, keeps_all=False),), 64)
    *_, last = Traffic(limits, 0, [[20] * 200], window=80).parts()
    first_without_it = 64 + 80 - 1
    for each in last.waves[0]:
        start = len(each.arguments[1])
        assert start < first_without_it - 1 < start + each.options["max_tokens"] - 3


def act(failure=None, compared=9, **run):
    failure = failure and Failure("a stage", Finding(failure, "it is wrong"))
    rehearsal = Rehearsal(failure=failure, **{"checks": ["progress"]} | run)
    return Deployment("", rehearsal=rehearsal, miniature=Miniature(compared=compared))


def test_a_miniature_that_does_not_start_or_compare_is_our_gap():
    for found in (act("exception", checks=[]), act(compared=0)):
        run = second_act.miniature_of(found).run
        assert run.gaps
        assert not run.failure
    assert second_act.miniature_of(act("exception")).run.failure


def test_only_a_run_that_passes_names_a_feature():
    miniature = second_act.miniature_of(act("check"))
    miniature.features = ["drafts", "graphs", "batching"]
    others = {"drafts": act(), "graphs": act("check"), "batching": act(gaps=["a gap"])}
    second_act.find_features(miniature, lambda feature, _: others[feature], print)
    assert miniature.without == {"drafts": "passes", "graphs": "fails", "batching": "unknown"}
    assert miniature.run.failure.finding.summary == "it is wrong; it goes away without drafts"
