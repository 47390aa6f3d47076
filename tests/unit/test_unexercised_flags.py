"""A flag that only the API server acts on is no case, and that is no loss against an older run."""

from pytest_vllm_guard.core.errors import Status
from pytest_vllm_guard.engine.judgements import Deployment, Judgement
from pytest_vllm_guard.engine.start.settlement import facts_of
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.report.check_records import record_of
from pytest_vllm_guard.report.comparison import compare

GPU = PROFILES["b200"].simulated()


def checked(*passed, unexercised=()):
    judgements = [Judgement(subject, "passed") for subject in ("configuration", *passed)]
    return Deployment("vllm serve m", "b200", judgements, unexercised=list(unexercised))


def test_an_older_record_that_passed_the_flag_shows_no_loss():
    old, new = checked("-tp", "--port"), checked("-tp", unexercised=["--port"])
    verdict = compare(*(record_of(each, GPU, ["check"]) for each in (old, new)))
    assert (verdict.status, verdict.sections) == (Status.NOTHING_FOUND, [])


def test_known_bugs_still_match_on_it():
    assert facts_of(checked("-tp", unexercised=["--port"]))["flags"] == ["-tp", "--port"]
