"""How one rehearsal went against the failure of another."""

from dataclasses import replace

import pytest

from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.datatypes.errors import Symptom
from pytest_vllm_guard.engine import second_act
from pytest_vllm_guard.engine.judgements import Deployment, Judgement
from pytest_vllm_guard.engine.manifest import (
    COMPARISON,
    IN_A_LAYER,
    STOPPED,
    Failure,
    Miniature,
    Rehearsal,
    Stage,
)
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.live.kinds.subject import Outcome as Kind
from pytest_vllm_guard.report.rehearsal_records import record_of_rehearsal
from pytest_vllm_guard.upgrade.attempts import Outcome, failures_in

STAGES = ["configuration", "load", "profile", "KV cache", "warm-up", "serve: a", "serve: b"]
CONFIGURED = Judgement("configuration", "passed")


def run(last, error=None, gap=None):
    stages = [Stage(each) for each in STAGES[: STAGES.index(last) + 1]]
    found = Rehearsal(stages, finished=not error and gap in (None, STOPPED))
    found.failure = error and Failure(last, Finding("exception", error, "vllm/a.py in f"))
    if gap:
        found.add_gap(f"the gap {gap}", gap)
    return found


def record(rehearsal=None, miniature=None, judgements=(CONFIGURED,)):
    found = Deployment("", "h100", list(judgements), rehearsal=rehearsal, miniature=miniature)
    return record_of_rehearsal(found, PROFILES["h100"].simulated(), ["rehearse"])


@pytest.mark.parametrize(
    ("later", "outcome", "why"),
    [
        (run("profile", "KeyError: 7 at 00ffeeddccbbaa998877"), Outcome.SAME, ""),
        (run("load", "KeyError: 3 at 0123456789abcdef0123"), Outcome.SAME, ""),
        (run("profile", gap=STOPPED), Outcome.PASSES, ""),
        (run("serve: b"), Outcome.PASSES, ""),
        (run("warm-up", "TypeError"), Outcome.PASSES, ""),
        (run("profile", "TypeError"), Outcome.OTHER, "in the stage 'profile': TypeError"),
        (run("load", "TypeError"), Outcome.OTHER, "in the stage 'load': TypeError"),
        (run("load", gap="harness"), Outcome.UNKNOWN, "the gap harness"),
        (run("serve: b", gap="broken_seam"), Outcome.UNKNOWN, "the gap broken_seam"),
    ],
)
def test_a_failure_at_full_size(later, outcome, why):
    (sought,) = failures_in(record(run("profile", "KeyError: 3 at 0123456789abcdef0123")))
    assert (sought.act, sought.last_stage) == ("full", "profile")
    attempt = sought.judge(record(later))
    assert attempt.outcome == outcome
    assert attempt.why.startswith(why)


def test_an_inner_stage_may_come_until_the_start_is_over():
    failed = run("profile", "KeyError")
    failed.stages.append(Stage("graph capture"))
    failed.failure = replace(failed.failure, stage="graph capture")
    (sought,) = failures_in(record(failed))
    assert sought.last_stage == "warm-up"
    assert sought.judge(record(run("KV cache", "TypeError"))).outcome == Outcome.OTHER


def test_a_process_that_spins_is_one_failure_wherever_it_was_caught():
    def hung(stage, where):
        failed = run(stage, "unused")
        failed.failure = Failure(stage, Finding("hang", "silence", where, code="timeout.silence"))
        return record(failed)

    (sought,) = failures_in(hung("profile", "vllm/ports.py in find"))
    assert sought.judge(hung("profile", "socket.py in close")).outcome == Outcome.SAME
    assert sought.judge(hung("load", "socket.py in close")).outcome == Outcome.OTHER


def test_a_refused_configuration():
    def refused(text, subject="configuration"):
        return record(judgements=[Judgement(subject, "failed", text)])

    (sought,) = failures_in(refused("at most 16 heads"))
    assert sought.judge(refused("at most 32 heads")).outcome == Outcome.SAME
    assert sought.judge(refused("no such model")).outcome == Outcome.OTHER
    assert sought.judge(refused("no such flag", "command line")).outcome == Outcome.OTHER
    assert sought.judge(record(run("configuration", gap=STOPPED))).outcome == Outcome.PASSES


@pytest.mark.parametrize("code", ["", "answers.wrong"])
def test_a_diagnosis_makes_no_other_failure(code):
    def miniature(*clues):
        failed = run("serve: a", "unused")
        failed.stages.append(Stage(COMPARISON))
        failed.failure = Failure(COMPARISON, Finding.of("check", Symptom("wrong", code, {}, clues)))
        return Miniature(failed, features=["drafts"], compared=1)

    diagnosed = miniature(IN_A_LAYER)
    passing = Deployment("", rehearsal=run("serve: a"), miniature=Miniature(compared=1))
    second_act.find_features(diagnosed, lambda *_: passing, print)
    assert "goes away" in diagnosed.run.failure.finding.summary
    (sought,) = failures_in(record(miniature=diagnosed))
    assert (sought.act, sought.last_stage) == ("miniature", "serve: a")
    assert sought.judge(record(miniature=miniature())).outcome == Outcome.SAME


def test_each_wrong_reply_is_a_failure_of_its_own():
    def replies(*wrong, cases=("x", "y")):
        faults = [Symptom("wrong", "replies.wrong", {"case": each}) for each in wrong]
        kind = Kind("chats", cases=list(cases), faults=faults)
        return record(miniature=Miniature(run("serve: b"), compared=1, kinds=[kind]))

    x, y = failures_in(replies("x", "y"))
    assert x.judge(replies("y")).outcome == Outcome.PASSES
    assert y.judge(replies("y")).outcome == Outcome.SAME
    assert x.judge(replies("y", cases=["y"])).outcome == Outcome.UNKNOWN
