"""Each of the engine's checks, seen to fail on a planted fault and to pass without it."""

from dataclasses import replace

import pytest

from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.engine.oracles.invariants import Invariants, leaks_in
from pytest_vllm_guard.engine.oracles.known_model import TINY
from pytest_vllm_guard.engine.oracles.reference_model import Context, log_softmax
from pytest_vllm_guard.engine.oracles.step_report import (
    Batch,
    CacheGroup,
    EngineLimits,
    Holdings,
    Order,
    RequestState,
    Row,
    StepReport,
)
from pytest_vllm_guard.engine.oracles.tiny_models import seeded_tokens
from pytest_vllm_guard.engine.oracles.transcript import Transcript
from pytest_vllm_guard.live.metrics import Metrics
from pytest_vllm_guard.live.watchdog import Watchdog
from pytest_vllm_guard.triage.tracebacks import first_exception

PROMPT = seeded_tokens("prompt", 20)


def test_the_reference_is_the_same_whole_or_a_token_at_a_time():
    piecemeal = Context()
    logits = [piecemeal.extend([token]) for token in PROMPT][-1]
    assert logits == pytest.approx(Context().extend(PROMPT), abs=1e-4)


def test_one_wrong_token_in_the_context_mostly_changes_the_answer():
    changed = [[*PROMPT[:index], 3, *PROMPT[index + 1 :]] for index in range(len(PROMPT))]
    assert (
        sum(TINY.greedy(each, 4) != TINY.greedy(PROMPT, 4) for each in changed) > len(changed) / 2
    )


def test_a_turn_follows_all_but_the_last_token_of_the_one_before():
    transcript = Transcript("a", 128)
    transcript.send(PROMPT, {"max_tokens": 3})
    transcript.send([9], {"max_tokens": 2})
    first = TINY.greedy(PROMPT, 3)
    for token in first + TINY.greedy([*PROMPT, *first[:-1], 9], 2):
        assert transcript.is_owed
        transcript.receive(token)
    assert not transcript.is_owed
    with pytest.raises(CheckFailed, match="after its answer had ended"):
        transcript.receive(5)


BEST, SECOND, THIRD = map(int, Context().extend(PROMPT).argsort()[::-1][:3])


@pytest.mark.parametrize(
    ("options", "right", "wrong"),
    [
        ({}, BEST, SECOND),
        ({"thinking_token_budget": 1}, THIRD, -1),
        ({"temperature": 1.0, "min_p": 0.999}, BEST, SECOND),
        ({"temperature": 1.0, "top_p": 0.01}, BEST, SECOND),
        ({"bad_words": [f"t{BEST}", f"t5 t{SECOND}"]}, SECOND, BEST),
        ({"choice": ["t5t6"], "ignore_eos": False}, 5, 6),
        ({"logit_bias": {THIRD: 100}}, THIRD, BEST),
        ({"allowed_token_ids": [SECOND, THIRD]}, SECOND, BEST),
        ({"stop_token_ids": [BEST], "min_tokens": 1}, SECOND, BEST),
        ({"temperature": 1.0, "top_k": 2}, SECOND, THIRD),
        ({"regex": f"t{THIRD}"}, THIRD, BEST),
    ],
)
def test_sampling_options_decide_which_token_is_right(options, right, wrong):
    transcripts = Transcript("a", 128), Transcript("a", 128)
    for transcript in transcripts:
        transcript.send(PROMPT, {"max_tokens": 2, **options})
    transcripts[0].receive(right)
    with pytest.raises(CheckFailed, match="tokens: token 1 of answer 1"):
        transcripts[1].receive(wrong)


@pytest.mark.parametrize(("logprob", "text"), [(None, "has none"), (-9.0, "has -9.000, not")])
def test_logprobs_are_compared(logprob, text):
    transcript = Transcript("a", 128)
    transcript.send(PROMPT, {"max_tokens": 1, "logprobs": 0})
    with pytest.raises(CheckFailed, match=text):
        transcript.receive(BEST, logprob)


def forced(tokens, model=TINY, **options):
    transcript = Transcript("a", 128, model=model)
    sampled = {"temperature": 1.0, "max_tokens": 9}
    transcript.send(PROMPT, sampled | options)
    for token in tokens:
        assert transcript.is_owed
        transcript.receive(token)
    return transcript


@pytest.mark.parametrize(
    ("tokens", "options", "text", "reason"),
    [
        ([5, 6], {"max_tokens": 2}, " t5 t6", "length"),
        ([5, 7], {"stop_token_ids": [7]}, " t5", "stop"),
        ([5, 7], {"stop_token_ids": [7], "include_stop_str_in_output": True}, " t5 t7", "stop"),
        ([5, 2], {"ignore_eos": False}, " t5", "stop"),
        ([5, 6, 7], {"stop": ["6 t"]}, " t5 t", "stop"),
        ([5, 6, 7], {"stop": ["6 t"], "include_stop_str_in_output": True}, " t5 t6 t", "stop"),
        ([6, 5, 6], {"stop": ["t6"], "min_tokens": 1}, " t6 t5 ", "stop"),
        (
            [5, 6, 5, 6],
            {"repetition_detection": {"max_pattern_size": 2, "min_count": 2}},
            " t5 t6 t5 t6",
            "repetition",
        ),
    ],
)
def test_an_answer_has_one_end_one_text_and_one_reason(tokens, options, text, reason):
    transcript = forced(tokens, **options)
    assert not transcript.is_owed
    transcript.judge_end(text, reason)
    for wrong in ((text + "t", reason), (text, "abort")):
        with pytest.raises(CheckFailed, match="text"):
            transcript.judge_end(*wrong)


def test_a_table_must_have_the_likeliest_tokens_and_no_more():
    right = log_softmax(Context().extend(PROMPT))

    def receive(*tokens):
        forced([], logprobs=2).receive(BEST, right[BEST], {each: right[each] for each in tokens})

    receive(BEST, SECOND)
    for wrong in ((BEST, THIRD), (BEST, SECOND, THIRD, 0)):
        with pytest.raises(CheckFailed, match="log-probabilit"):
            receive(*wrong)


def test_processed_logprobs_are_those_of_the_tokens_that_are_left():
    model, raw = replace(TINY, reports_processed=True), log_softmax(Context().extend(PROMPT))
    forced([], model, logprobs=0, top_k=1).receive(BEST, 0.0)
    with pytest.raises(CheckFailed, match=r"not 0\.000"):
        forced([], model, logprobs=0, top_k=1).receive(BEST, raw[BEST])


def complaint_about(token, *chunks, strays=()):
    """Every chunk but the last gets one right token, and the last gets `token`."""
    transcript = Transcript("a", 128, strays)
    for index, options in enumerate(chunks):
        transcript.send([9] if index else PROMPT, {"max_tokens": 1, **options})
    for _ in chunks[1:]:
        transcript.receive(BEST)
    with pytest.raises(CheckFailed) as failure:
        transcript.receive(token)
    return failure.value.message


@pytest.mark.parametrize(
    ("token", "chunks", "strays", "clue"),
    [
        (SECOND, [{"stop_token_ids": [BEST], "min_tokens": 0}], (), "min_tokens is one more"),
        (SECOND, [{}], [SECOND], "owed to the aborted request"),
        (
            TINY.greedy([*PROMPT, 9], 1)[0],
            [{}, {"regex": "t5"}],
            (),
            "first chunk's structured output",
        ),
    ],
)
def test_a_clue_is_given_only_for_the_token_that_its_mistake_gives(token, chunks, strays, clue):
    assert clue in complaint_about(token, *chunks, strays=strays)
    assert clue not in complaint_about(token ^ 1, *chunks, strays=strays)


def test_looking_ahead_leaves_a_transcript_as_it_was():
    transcript = Transcript("a", 128)
    transcript.send(PROMPT, {"max_tokens": 3})
    assert list(transcript.next_tokens(9)) == TINY.greedy(PROMPT, 3)
    assert list(transcript.next_tokens(1)) == [BEST]


# This is a hybrid model. Its window has let go of two blocks, and its hashes are finer than blocks.
LIMITS = EngineLimits(
    128, 8, 4, 128, (CacheGroup(16), CacheGroup(6, keeps_all=False)), hashed_block=2
)
BLOCKS = [[4, 7], [0, 0, 9]]


def step(row=None, request=None, batch=None, **changes):
    row = Row([16, 17], PROMPT[16:18], [[4, 7, 0], [5, 6, 9, 0]])._replace(**row or {})
    orders = {"a": Order(16, 2, 0, PROMPT, BLOCKS)}
    batch = Batch(**{"orders": orders, "rows": [row], "row_owners": ["a"], **(batch or {})})
    state = RequestState({"num_x": 0}, PROMPT, [b"g", b"h"], BLOCKS)._replace(**request or {})
    return StepReport([batch], [batch], [], {"a": state}, {"num_y": 0})._replace(**changes)


def codes_of(*steps, limits=LIMITS):
    invariants = Invariants(limits)
    return [each.symptoms[0].code for one in steps for each in invariants.broken_by(one)]


def order(size=2, blocks=BLOCKS):
    return {"orders": {"a": Order(16, size, 0, PROMPT, blocks)}}


@pytest.mark.parametrize(
    ("faulty", "code"),
    [
        (step(foreign_tokens=[-1]), "placeholder.embedded"),
        (step(batch={"sampled": {"a": [128]}}), "placeholder.sampled"),
        (step(counters={"num_y": -1}), "counters.negative"),
        (step(request={"counters": {"num_x": -2}}), "counters.negative"),
        (step(request={"tokens": [*PROMPT[:3], 0]}), "block_hashes.stale"),
        (
            step(request={"tokens": [0, *PROMPT[1:]], "block_hashes": [b"i", b"h"]}),
            "block_hashes.stale",
        ),
        (step(request={"tokens": PROMPT * 7}), "length.of_request"),
        (step(batch={**order(size=9), "rows": None}), "length.of_step"),
        (step(request={"blocks": [[4, 7], [0, 9, 9]]}), "blocks.twice"),
        (step(batch={"row_owners": ["b"]}), "agreement.rows"),
        (step(batch={"row_owners": ["b"], "rows": None}), "agreement.rows"),
        (step(batch={"rows": []}), "agreement.rows"),
        (step(row={"positions": []}), "agreement.count"),
        (step(row={"positions": [15, 16]}), "agreement.positions"),
        (step(row={"tokens": [PROMPT[16], 0]}), "agreement.token"),
        (step(row={"blocks": [[4, 8], [0, 0, 9]]}), "agreement.blocks"),
        (step(row={"blocks": [[0, 7], [0, 0, 9]]}), "agreement.blocks"),
        (step(row={"blocks": [[4, 7], [0, 0, 8]]}), "agreement.blocks"),
        (step(row={"blocks": [[4, 7], [0, 0, 0]]}), "agreement.blocks"),
    ],
)
def test_each_invariant(faulty, code):
    assert codes_of(step(), faulty) == [code]


@pytest.mark.parametrize(
    "healthy",
    [
        step(row={"blocks": BLOCKS}, batch=order(blocks=[[4, 7], [5, 6, 9]])),
        step(row={"tokens": []}),
        step(request={"tokens": [*PROMPT[:4], 0]}),
    ],
    ids=["the worker lets go first", "a later stage", "tokens beyond the hashes"],
)
def test_what_a_healthy_engine_does_breaks_nothing(healthy):
    assert codes_of(step(), healthy) == []


def test_a_worker_may_start_earlier_only_by_the_drafts_in_flight():
    early = step(row={"positions": [14, 15], "tokens": PROMPT[14:16]})
    assert codes_of(early, limits=replace(LIMITS, unsure_drafts=2)) == []
    assert codes_of(early, limits=replace(LIMITS, unsure_drafts=1)) == ["agreement.positions"]


def test_every_invariant_that_a_step_breaks_is_reported():
    faulty = step(foreign_tokens=[-1], counters={"num_y": -1})
    assert codes_of(faulty) == ["placeholder.embedded", "counters.negative"]


@pytest.mark.parametrize("held", [Holdings({"the worker": ["a"]}, 0), Holdings({}, 2)])
def test_leaks(held):
    assert not list(leaks_in(Holdings({"the worker": []}, 0)))
    assert [each.check for each in leaks_in(held)] == ["leak"]


def test_the_watchdog_counts_only_time_with_work_and_no_token():
    watchdog = Watchdog(0)
    samples = [
        (1, 5, True),
        (3, 5, True),
        (4, None, True),
        (5, 6, True),
        (9, 6, False),
        (10, 6, True),
    ]
    stalls = [
        watchdog.stalled_for(now, tokens and Metrics(tokens, 1, 0, 0, 0), has_work)
        for now, tokens, has_work in samples
    ]
    assert stalls == [0, 2, 3, 0, 0, 1]


def test_the_first_exception_is_found_among_interleaved_processes():
    core, front = "(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:9] ", "(APIServer pid=6) "
    log = [
        f"{core}Traceback (most recent call last):",
        f'{core}  File "runner.py", line 3, in update',
        f"{front}Shutting: down",
        f"{core}    rows[name]",
        f"\x1b[0;36m{core}\x1b[0mKeyError: 'a'",
        f"{front}Traceback (most recent call last):",
        f'{front}  File "client.py", line 1, in get',
        f"{front}vllm.EngineDeadError: see above",
    ]
    assert first_exception("\n".join(log)) == "KeyError: 'a' (at runner.py in update)"
    assert first_exception("all is well") is None
