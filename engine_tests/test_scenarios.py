"""Tests ordinary use. Each step is checked, so tests assert only that they reached their case."""

import pytest

from . import SUITE_MARKS, setups

pytestmark = SUITE_MARKS


@pytest.mark.guard_engine(setups=setups.with_miniatures(setups.ALL))
def test_requests_come_and_go(engine):
    engine.add("long", 40, max_tokens=5)
    engine.add("short", 3, max_tokens=2)
    engine.add("dropped", 6, max_tokens=30)
    engine.step(4)
    engine.abort("dropped")
    engine.add("late", 17, max_tokens=3)
    engine.wait()
    assert len(engine.tokens("long")) == 5


@pytest.mark.guard_engine(setups=setups.with_miniatures(setups.ALL))
def test_a_conversation(engine):
    """The client waits for each answer before it sends the next chunk."""
    for length in (7, 20):
        engine.update("talk", length, max_tokens=3)
        engine.wait()
    assert len(engine.tokens("talk")) == 6


@pytest.mark.guard_engine(setups=setups.with_miniatures(setups.ALL))
def test_updates_that_do_not_wait(engine):
    engine.add("bystander", 5, max_tokens=8)
    engine.update("talk", 4, max_tokens=2)
    engine.step(2)
    engine.update("talk", 18, max_tokens=2)
    engine.update("talk", 1, max_tokens=2)
    engine.wait()
    assert len(engine.tokens("talk")) == 6


@pytest.mark.guard_engine(setups=setups.those(lambda setup: setup.speculation))
def test_drafts_are_kept_as_far_as_they_are_right(engine):
    ngram = engine.setup.speculation == "ngram"  # it drafts only after a token that it has seen
    engine.add(
        "a",
        list(range(3, 103)) if ngram else 6,
        max_tokens=24 if engine.setup.speculation == "mixed" else 9,
    )
    engine.wait()
    drafts, accepted = (engine.history.totals[name] for name in ("drafts", "accepted"))
    assert drafts
    expected = {"accepted": [drafts], "rejected": [0], "mixed": range(1, drafts)}
    assert accepted in expected.get(engine.setup.speculation, range(drafts + 1))


@pytest.mark.guard_engine(setups=setups.with_miniatures(setups.NONE, lambda each: each.speculation))
def test_a_stream_goes_on_after_drafts_were_kept_and_dropped(engine):
    """With so few tokens allowed, every kind of drafter is often right and often wrong."""
    few = {"max_tokens": 16, "allowed_token_ids": [20, 21, 22], "temperature": 2.0, "seed": 1}
    engine.add("bystander", 19, max_tokens=40)
    for prompt in ([20, 21, 22, 21, 20, 22, 20], 18, 2):
        engine.update("talk", prompt, **few)
        engine.wait()
    assert 0 < engine.history.totals["accepted"] < engine.history.totals["drafts"]


@pytest.mark.guard_engine(setups=setups.those(quick=(setups.PLAIN, setups.SYNC, setups.ACCEPTED)))
def test_a_stop_token_ends_an_answer(engine):
    """With speculation, the stop token arrives among other accepted drafts."""
    prompt = engine.prompt("stops", 6)
    answer = engine.greedy(prompt, 3)
    engine.add("a", prompt, max_tokens=9, stop_token_ids=answer[-1:])
    engine.add("b", prompt, max_tokens=5, stop_token_ids=answer[:1], min_tokens=2)
    engine.add("eager", prompt, max_tokens=9, stop_token_ids=[7], logit_bias={7: 100}, min_tokens=3)
    engine.wait()
    assert engine.tokens("eager")[3:] == [7]
    if not engine.setup.is_miniature:  # in 16 bits, a near tie may lead past the stop token
        assert engine.tokens("a") == answer[: answer.index(answer[-1]) + 1]


@pytest.mark.guard_engine(setups=setups.CORE)
def test_a_stop_token_ends_only_its_turn(engine):
    prompt = engine.prompt("stops", 6)
    options = {"max_tokens": 4, "stop_token_ids": engine.greedy(prompt, 2)[-1:]}
    engine.update("talk", prompt, **options)
    engine.update("talk", 5, **options)
    engine.wait()
    assert len(engine.tokens("talk")) > 2


@pytest.mark.guard_engine(setups=setups.those(lambda setup: setup.prefix_caching))
def test_a_cached_prefix_is_used(engine):
    engine.add("first", 5, shared=48, max_tokens=2)
    engine.wait()
    before = engine.history.totals["scheduled"]
    engine.add("second", 9, shared=48, max_tokens=2)
    engine.wait()
    assert engine.history.totals["scheduled"] - before < 48


@pytest.mark.guard_engine(setups=setups.CORE)
def test_the_same_block_after_another_prefix_is_not_shared(engine):
    block = engine.prompt("the same", 16)
    for name in ("first", "second", "first again"):
        engine.add(name, [*engine.prompt(name.split()[0], 16), *block, 5], max_tokens=2)
        engine.wait()
    assert engine.tokens("first again") == engine.tokens("first")


@pytest.mark.guard_engine(setups=setups.those(quick=(setups.PLAIN, setups.SYNC)))
def test_a_shared_block_outlives_its_first_reader(engine):
    """The third request needs nearly every block, just after the first is aborted."""
    engine.add("first", 2, shared=32, max_tokens=60)
    engine.step(5)
    engine.add("second", 2, shared=32, max_tokens=14)
    engine.step(3)
    engine.abort("first")
    engine.add("third", 120, max_tokens=1)
    engine.wait()
    assert len(engine.tokens("second")) == 14


@pytest.mark.guard_engine(setups=setups.with_miniatures(setups.CORE))
def test_an_answer_ends_at_the_longest_length(engine):
    engine.add("a", engine.setup.max_model_len - 3, max_tokens=9)
    engine.wait()
    assert len(engine.tokens("a")) == 3


@pytest.mark.guard_engine(setups=setups.with_miniatures(setups.CORE))
def test_streams_are_aborted_at_work_and_at_rest(engine):
    engine.update("resting", 5, max_tokens=2)
    engine.wait()
    engine.update("working", 9, max_tokens=9)
    engine.update("working", 9, max_tokens=9)
    engine.add("bystander", 4, max_tokens=6)
    engine.step(2)
    engine.abort("resting")
    engine.abort("working")
    engine.wait()
    assert len(engine.tokens("bystander")) == 6


@pytest.mark.guard_engine(setups=setups.those(quick=(setups.PLAIN, setups.SYNC)))
def test_penalties_count_what_came_before(engine):
    """With so few tokens allowed, the penalties decide which one wins."""
    few = {"max_tokens": 8, "allowed_token_ids": [5, 6, 7, 8]}
    for name in ("frequency_penalty", "presence_penalty", "repetition_penalty"):
        engine.add(name, [5, 9, 6], **few, **{name: 2.0})
    engine.wait()
    assert len(set(engine.tokens("frequency_penalty"))) > 1


CHANGES = {
    "max_tokens": {"max_tokens": 5},
    "stop_token_ids": {"stop_token_ids": list(range(3, 128))},
    "logit_bias": {"logit_bias": {7: 100.0}},
    "allowed_token_ids": {"allowed_token_ids": [5, 6]},
    "temperature": {"temperature": 1.0, "top_k": 2, "seed": 1},
    "prompt_logprobs": {"prompt_logprobs": 1},
    "regex": {"regex": "(t1[0-9]*)+"},
}


@pytest.mark.parametrize("option", CHANGES)
@pytest.mark.guard_engine(setups=setups.those(quick=(setups.SYNC,)))
def test_an_option_is_turned_on_and_off_between_chunks(engine, option):
    for options in ({}, CHANGES[option], {}):
        engine.update("talk", 3, **{"max_tokens": 2, **options})
        engine.wait()
    assert len(engine.tokens("talk")) >= 5


@pytest.mark.guard_engine(
    setups=setups.with_miniatures(setups.those(quick=(setups.PLAIN, setups.MIXED)))
)
def test_generated_scenarios(search_scenarios):
    search_scenarios()
