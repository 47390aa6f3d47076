"""Each of the engine's checks, seen to fail on a planted fault and to pass without it."""

import dataclasses

import pytest

from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.datatypes.engines import EngineSetup
from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.engine.oracles.invariants import Invariants, check_nothing_is_held
from pytest_vllm_guard.engine.oracles.reference_model import Context, greedy
from pytest_vllm_guard.engine.oracles.state import (
    Batch,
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
    assert sum(greedy(each, 4) != greedy(PROMPT, 4) for each in changed) > len(changed) / 2


def test_a_turn_follows_all_but_the_last_token_of_the_one_before():
    transcript = Transcript("a", 128)
    transcript.send(PROMPT, {"max_tokens": 3})
    transcript.send([9], {"max_tokens": 2})
    first = greedy(PROMPT, 3)
    for token in first + greedy([*PROMPT, *first[:-1], 9], 2):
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
        ({"min_p": 0.1}, THIRD, -1),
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
        (greedy([*PROMPT, 9], 1)[0], [{}, {"regex": "t5"}], (), "first chunk's structured output"),
    ],
)
def test_a_clue_is_given_only_for_the_token_that_its_mistake_gives(token, chunks, strays, clue):
    assert clue in complaint_about(token, *chunks, strays=strays)
    assert clue not in complaint_about(token ^ 1, *chunks, strays=strays)


def test_looking_ahead_leaves_a_transcript_as_it_was():
    transcript = Transcript("a", 128)
    transcript.send(PROMPT, {"max_tokens": 3})
    assert list(transcript.next_tokens(9)) == greedy(PROMPT, 3)
    assert list(transcript.next_tokens(1)) == [BEST]


def step(row=None, owners=("a",), request=None, **changes):
    row = dataclasses.replace(Row([16, 17], PROMPT[16:18], [4, 7, 0]), **row or {})
    batch = Batch({"a": Order(16, 2, 0, PROMPT, [4, 7])}, [], [row], list(owners))
    state = dataclasses.replace(RequestState({"num_x": 0}, PROMPT, [b"h"], [4, 7]), **request or {})
    return dataclasses.replace(StepReport([], [batch], [], {"a": state}, {"num_y": 0}), **changes)


@pytest.mark.parametrize(
    ("faulty", "text"),
    [
        (step(foreign_tokens=[-1]), "placeholder: token -1"),
        (step(counters={"num_y": -1}), "counters: num_y of the scheduler"),
        (step(request={"counters": {"num_x": -2}}), "counters: num_x of 'a'"),
        (step(request={"tokens": [3] * 20}), "block hashes: block 0"),
        (step(request={"tokens": PROMPT * 7}), "beyond max_model_len"),
        (step(request={"blocks": [4, 4]}), "holds a block twice"),
        (step(owners=["b"]), "agreement: the worker ran"),
        (step(row={"tokens": [1]}), "has 1 tokens"),
        (step(row={"positions": [15, 16]}), "has positions 15 to 16"),
        (step(row={"tokens": [PROMPT[16], 0]}), "token 0 at position 17"),
        (step(row={"blocks": [4, 8]}), "has blocks"),
    ],
)
def test_each_invariant(faulty, text):
    invariants = Invariants(EngineSetup())
    invariants.after_step(step())
    with pytest.raises(CheckFailed, match=text):
        invariants.after_step(faulty)


def test_every_invariant_that_a_step_breaks_is_reported():
    with pytest.raises(CheckFailed) as failure:
        Invariants(EngineSetup()).after_step(step(foreign_tokens=[-1], counters={"num_y": -1}))
    symptoms = Finding.of_check(failure.value).symptoms
    assert [each.code for each in symptoms] == ["placeholder.embedded", "counters.negative"]


@pytest.mark.parametrize("held", [Holdings({"the worker": ["a"]}, 0), Holdings({}, 2)])
def test_leaks(held):
    check_nothing_is_held(Holdings({"the worker": []}, 0))
    with pytest.raises(CheckFailed, match="leak"):
        check_nothing_is_held(held)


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
