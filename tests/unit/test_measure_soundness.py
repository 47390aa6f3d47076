"""`measure` and `compare` are never green on nothing, and blame no sound server."""
# ruff: noqa: F811

import json
import math

import pytest

from pytest_vllm_guard.report.comparison import compare
from pytest_vllm_guard.report.record import RunRecord
from tests.support.scripted_server import said, server  # noqa: F401

REPLIES = ["--only=shapes", "--only=answers"]


def logprobs(value):
    def change(choice, *_):
        for each in choice["logprobs"]["top_logprobs"]:
            each.update(dict.fromkeys(each, value))

    return change


def text(value, when=lambda asked: True):
    return lambda choice, asked, _: when(asked) and choice.update(text=value)


def one_of_the_prompt(value):
    def change(choice, *_):
        for each in choice.get("prompt_logprobs", [{}])[-1].values():
            each["logprob"] = value

    return change


def no_tokens(choice, *_):
    choice["logprobs"] = {"tokens": [], "top_logprobs": []}


def after_a_whole_hit(nats, always=0):
    def change(choice, _, is_a_whole_hit):
        for each in choice["logprobs"]["top_logprobs"]:
            each.update({k: v - always - nats * is_a_whole_hit for k, v in each.items()})

    return change


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        *((logprobs(each), 1, "are NaN") for each in (None, math.nan, math.inf, -9999.0)),
        *((one_of_the_prompt(each), 1, "are NaN") for each in (None, -9999.0)),
        (no_tokens, 1, "has no tokens"),
        (logprobs(-60), 3, "is usable"),
        (logprobs(-10.8), 3, "equally likely"),
        *((text(each), 1, "is empty") for each in ("", None, "  ")),
        *(
            (text(each), 1, "raw pieces")
            for each in ("Ġaway", "▁a", "a<0x0A>", "a\ufffda", "\ufffd")
        ),
        (text("Ġa", lambda asked: "messages" in asked), 1, "of a chat has raw pieces"),
        (text("", lambda asked: "stream" in asked), 1, "of a streamed completion is not"),
        (text("a", lambda asked: "stream" in asked), 1, "of a streamed completion is not"),
        (after_a_whole_hit(5), 1, "after a whole prefix hit differ from those alone"),
        (after_a_whole_hit(0.5), 3, "differ from each other"),
    ],
)
def test_nonsense_shows_in_one_record_and_never_agrees(server, capsys, change, status, words):
    sound = server.measure(*REPLIES)
    server.change = change
    flawed = server.measure(*REPLIES, status=status)
    assert words in capsys.readouterr().out
    assert compare(sound, flawed).status in (status, 1)
    assert (compare(flawed, flawed).status, compare(flawed, sound).status != 0) == (3, True)


def test_nan_that_the_server_cannot_write_is_its_fault(server, capsys):
    error = {"error": {"message": "Out of range float values are not JSON compliant: nan"}}
    server.trouble = lambda *_: (error, 400)
    server.measure("--only=answers", status=1)
    assert "computed NaN" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (text("a" * 8, lambda asked: asked["max_tokens"] == 8), "other text"),
        (text("", lambda asked: len(asked.get("prompt", "")) == 61), "first at 61 tokens"),
        (text("", lambda asked: "messages" in asked), "of a chat is now empty"),
        (after_a_whole_hit(0.28), "answers part after a whole prefix hit"),
        (after_a_whole_hit(0.28, always=0.3), "answers part alone"),
    ],
)
def test_what_shows_only_beside_the_old_server(server, change, words):
    old = server.measure(*REPLIES)
    server.change = change
    status, found = said(compare(old, server.measure(*REPLIES)))
    assert (status, words in found) == (1, True)


def test_what_a_sound_server_may_do(server):
    old = server.measure(*REPLIES)

    def change(choice, *_):
        choice["text"] += "\ufffd" * (len(choice["text"]) == 16)  # it ends within a character
        for each in choice["logprobs"]["top_logprobs"]:
            each["masked"] = -9999.0

    server.change = change
    assert said(compare(old, server.measure(*REPLIES))) == (0, "")
    server.change = text("", lambda asked: len(asked.get("prompt", "")) == 61)  # special tokens
    server.measure(*REPLIES)


def hit_cases(old, new):
    ids = (each.id for each in compare(old, new).runs["New"].results if each.outcome == "passed")
    return [each.partition("[")[2] for each in ids if "hit]" in each]


@pytest.mark.parametrize("engines", [1, 8])
def test_a_prefix_case_passes_only_with_a_hit(server, engines):
    server.engines = engines  # they take requests in turn, and each has its own cache
    record = server.measure("--only=answers")
    assert len(cases := hit_cases(record, record)) == 2 * 4
    assert not any(each.startswith("13 tokens") for each in cases)


def test_a_cache_that_is_on_and_never_hit(server):
    old = server.measure("--only=answers")
    server.caches = False
    new = server.measure("--only=answers", status=3)
    assert (compare(new, new).status, hit_cases(new, new)) == (3, [])
    assert said(compare(old, new))[0] == 1
    new.measurement.settings["block_size"] = "512"  # no prompt was long enough
    assert said(compare(old, new))[0] == 3


def test_a_cache_that_is_off_has_no_cases(server):
    server.caches = server.says_it_caches = False
    record = server.measure("--only=answers")
    assert (compare(record, record).status, hit_cases(record, record)) == (0, [])


def test_hits_that_are_not_counted_are_not_checked(server):
    server.has_metrics = False
    record = server.measure("--only=answers", "--assume-idle", status=3)
    assert (compare(record, record).status, hit_cases(record, record)) == (3, [])


def test_a_baseline_of_an_earlier_release_still_serves(server):
    new, fields = server.measure(*REPLIES), json.loads(server.path.read_text())
    for name in ("texts", "refusals", "turns"):
        del fields["measurement"][name]
    for probe in fields["measurement"]["probes"]:
        for answer in (each for repeats in probe["answers"].values() for each in repeats):
            del answer["text"], answer["not_numbers"], answer["cache_hits"]
    server.path.write_text(json.dumps(fields))
    verdict = compare(RunRecord.read(server.path), new)
    assert (verdict.status, "text was not compared" in " ".join(verdict.caveats)) == (0, True)


@pytest.mark.parametrize(
    ("error", "status"),
    [("chat template is required but none was configured", 0), ("something broke", 1)],
)
def test_a_chat_that_gives_500_does_not_end_the_measurement(server, error, status):
    old = server.measure(*REPLIES)
    server.trouble = lambda asked, _: "messages" in asked and ({"error": {"message": error}}, 500)
    new = server.measure(*REPLIES, status=status)
    assert (new.results[-1].id, new.results[-1].outcome) == ("measure::answers", "passed")
    assert (compare(old, new).status, new.measurement.other_requests) == (1, 0)


def test_a_timed_reply_that_is_cut_short_is_no_speed(server, capsys):
    events = {"choices": [{"text": "a"}], "usage": {"completion_tokens": 2}}
    server.trouble = lambda *_: (f"data: {json.dumps(events)}\n\ndata: [DONE]", 200)
    server.measure("--only=speed", status=3)
    assert "counted 2 tokens, and 3" in capsys.readouterr().out
