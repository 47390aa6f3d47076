"""Each oracle passes a sound front end, and finds a fault in another."""

import random
from dataclasses import replace

import pytest

from pytest_vllm_guard.cli import main
from pytest_vllm_guard.engine import wrong_replies
from pytest_vllm_guard.hardware.gpus import CPU_PLATFORM
from pytest_vllm_guard.live.kinds import schemas, workload
from pytest_vllm_guard.live.measure import traffic
from pytest_vllm_guard.report.comparison import compare
from pytest_vllm_guard.report.record import RunRecord
from tests.support.small_front_end import FrontEnd


def outcomes_of(fault="", seed=0, reasons=True, only=None, **changes):
    with FrontEnd(fault, reasons) as server:
        parts = workload.parts(replace(server.subject(seed), **changes))
        return {kind: send() for kind, send in parts if only in (None, kind)}


@pytest.mark.parametrize("seed", range(4))
def test_a_sound_front_end_passes_every_kind(seed):
    found = outcomes_of(seed=seed, reasons=seed < 3)
    assert [e.faults + e.left_out + e.gaps for e in found.values()] == [[]] * len(found)
    assert all(each.cases for each in found.values())
    assert len(found) == 10 - (seed == 3)


FAULTS = {
    "special tokens are shown": ("completions", "text"),
    "a cut prompt is repeated": ("completions", "text"),
    "one token too many": ("completions", "runs_on"),
    "every end is a stop": ("chat", "finish"),
    "the usage is wrong": ("completions", "usage"),
    "a stop string stays": ("stop strings", "text"),
    "min_tokens is lost": ("limits of length", "too_short"),
    "max_tokens is reserved": ("limits of length", "refused"),
    "a long prompt is an error": ("limits of length", "failed"),
    "the template is broken": ("chat", "refused"),
    "a stream loses its end": ("responses", "text"),
    "reasoning stays in the text": ("reasoning", "reasoning"),
    "allOf is ignored": ("structured output", "schema"),
    "the mask lets a stop token through": ("structured output", "not_json"),
    "arguments become strings": ("tool calls", "calls"),
    "a call stays in the text": ("tool calls", "text"),
    "a cut call is whole": ("tool calls", "cut_call"),
    "a forced call is not masked": ("tools under a grammar", "schema"),
    "a format masks calls": ("tools under a grammar", "call_masked"),
    "nothing is aborted": ("disconnects", "not_aborted"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found(fault):
    kind, code = FAULTS[fault]
    found = outcomes_of(fault, only=kind)[kind]
    assert f"requests.{code}" in {each.code for each in found.faults}


@pytest.mark.parametrize(
    ("fault", "codes"),
    [("", set()), ("a cached image is lost", {"requests.other_prompt"}), ("no images", set())],
)
def test_a_live_server_gets_images_if_it_takes_them(fault, codes):
    found = outcomes_of(fault, only="images", puppet=None)["images"]
    # Of two requests with one new image, the later finds it cached.
    twins = {"requests.differs"} if codes else set()
    assert {each.code for each in found.faults} - twins == codes
    assert len(found.cases) == (0 if fault == "no images" else 6)


def test_a_script_that_is_not_followed_is_our_gap():
    found = outcomes_of("the script is lost", only="stop strings", reasons=False)["stop strings"]
    assert found.gaps
    assert not found.faults


def test_a_model_with_no_template_is_not_at_fault_for_that():
    found = outcomes_of("the template is broken", reasons=False, has_template=False)
    assert not any(each.faults for each in found.values())
    assert "renders no chat" in found["chat"].left_out[0]
    assert found["structured output"].cases


@pytest.mark.parametrize("seed", range(20))
def test_each_generated_schema_has_a_value_on_either_side(seed):
    for shape in schemas.generate(random.Random(seed)):
        assert not any(schemas.broken(shape.schema, shape.good))
        assert any(schemas.broken(shape.schema, shape.bad))


@pytest.mark.parametrize(
    ("fault", "release", "flags", "bug", "is_excused"),
    [
        ("a cut prompt is repeated", "0.36.0", ["--tool-call-parser"], "vllm_48853", True),
        ("allOf is ignored", "0.26.0", [], "vllm_56556", True),
        ("allOf is ignored", "0.26.0", ["--tool-call-parser"], "vllm_56556", False),
        ("allOf is ignored", "0.36.0", [], None, False),
        ("a stop string stays", "0.26.0", [], None, False),
    ],
)
def test_which_wrong_replies_fail_a_deployment(fault, release, flags, bug, is_excused):
    kinds = list(outcomes_of(fault, only=FAULTS[fault][0]).values())
    facts = {"act": ["miniature"], "flags": flags}
    judged = wrong_replies.judged(kinds, facts, CPU_PLATFORM, {"vllm": release})
    wrong = {(each.bug and each.bug.id, each.is_excused) for each in judged if each.finding}
    assert wrong == {(bug, is_excused)}


@pytest.fixture
def measured(tmp_path, monkeypatch):
    monkeypatch.setattr(traffic, "_SECONDS_APART", 0)

    def measure(fault, status):
        path = tmp_path / f"{fault}.json"
        with FrontEnd(fault) as server:
            assert main(["measure", server.url, f"--json={path}", "--only=requests"]) == status
        return RunRecord.read(path)

    return measure


def test_measure_sends_the_kinds_and_keeps_no_text(measured):
    sound, faulty = measured("", 0), measured("a stop string stays", 1)
    assert len([each for each in sound.results if each.is_of_a_request]) > 25
    assert "words" not in str(faulty.results)
    assert [compare(sound, each).status for each in (sound, faulty)] == [0, 1]


def test_a_known_bug_of_a_request_counts_only_as_a_regression(measured):
    sound, known = measured("", 0), measured("a cut prompt is repeated", 0)
    assert list(known.known_bugs) == ["vllm_48853"]
    before_the_kinds = replace(sound, results=sound.results[:1])
    assert [compare(each, known).status for each in (sound, known, before_the_kinds)] == [1, 0, 0]
