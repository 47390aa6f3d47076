"""No verdict depends on our own wording, and an old record gets what a new one has."""

import ast
import itertools
import json
import signal
from dataclasses import replace

import pytest

from ci.maintain.sightings import sightings_of
from pytest_vllm_guard import known_bugs
from pytest_vllm_guard.core.errors import Status
from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.core.suites import PACKAGE
from pytest_vllm_guard.engine.manifest import KernelUse
from pytest_vllm_guard.isolation.deaths import explain_signal
from pytest_vllm_guard.isolation.records import Delivery
from pytest_vllm_guard.report import coverage
from pytest_vllm_guard.report.comparison import compare
from pytest_vllm_guard.report.migration import migrate
from pytest_vllm_guard.report.record import Result, RunRecord, as_json
from pytest_vllm_guard.report.verdict import judge_run
from tests.unit.test_promises import RELEASES

SIGHTED = [seen.finding for bug in known_bugs.catalogue().values() for seen in sightings_of(bug)]
OUR_PROSE = {"summary", "reason", "gaps", "left_out", "notes", "advice", "title", "detail"}


def reworded(value, is_prose=False):
    """Spells our sentences backwards. The words of a library's exception are not ours."""
    if isinstance(value, list):
        return [reworded(each, is_prose) for each in value]
    if isinstance(value, dict):
        prose = OUR_PROSE | ({"text"} if value.get("code") or "subject" in value else set())
        if value.get("kind") == "exception":
            return value
        return {name: reworded(each, name in prose) for name, each in value.items()}
    return value[::-1] if is_prose and isinstance(value, str) else value


def in_other_words(record, folder):
    fields = {"format_version": 1, **reworded(json.loads(as_json(record)))}
    (folder / "reworded.json").write_text(json.dumps(fields))
    return RunRecord.read(folder / "reworded.json")


def essence(verdict):
    sections = {
        section.title: sorted(each.id for cause in section.causes for each in cause.results)
        for section in verdict.sections
    }
    decision = verdict.decision
    parts = coverage.parts_of(verdict.runs["New"], decision.judged) if decision else []
    return verdict.status, sections, len(verdict.gaps), [(each.name, each.level) for each in parts]


def failing(*findings):
    results = [Result(f"t[{n}]", "failed", finding=each) for n, each in enumerate(findings)]
    results.append(Result("passes", "passed"))
    return RunRecord("0", "", [], "quick", {"vllm": "0.17.1"}, complete=True, results=results)


def test_rewording_a_record_changes_no_verdict_and_no_comparison(tmp_path):
    records = [RunRecord.read(path) for path in sorted(RELEASES.glob("*/*.record.json"))]
    with_tokenizer = RunRecord.read(RELEASES / "4ad5dd3/rehearsal.record.json")
    with_tokenizer.deployment.rehearsal.left_out = []
    with_tokenizer.deployment.rehearsal.left_out_codes = []
    records += [with_tokenizer, failing(*SIGHTED), failing(*SIGHTED[1:], SIGHTED[0])]
    others = [in_other_words(each, tmp_path) for each in records]
    for record, other in zip(records, others, strict=True):
        assert essence(judge_run(other)) == essence(judge_run(record))
    for old, (new, other) in itertools.product(records, zip(records, others, strict=True)):
        assert essence(compare(old, other)) == essence(compare(old, new))


def test_failures_with_the_same_words_are_told_apart_by_their_codes():
    owed, extra = (Finding("check", "words", code=each) for each in ("tokens.owed", "tokens.extra"))
    assert compare(failing(owed), failing(owed)).status == Status.NOTHING_FOUND
    assert compare(failing(owed), failing(extra)).status == Status.FOUND


def as_it_was_recorded(finding):
    return replace(finding, code="", symptoms=())


def test_an_old_records_failure_is_the_same_as_a_new_ones():
    old, new = migrate(failing(*map(as_it_was_recorded, SIGHTED))), failing(*SIGHTED)
    for was, now in zip(old.results, SIGHTED, strict=False):
        listed = [[(s.text, s.came_first) for s in each.symptoms] for each in (was.finding, now)]
        assert listed[0] == listed[1]
    assert compare(old, new).status == compare(new, old).status == Status.NOTHING_FOUND
    shifted = essence(compare(old, failing(*SIGHTED[1:], SIGHTED[0])))
    assert len(shifted[1]["Regressed"]) > 0.9 * len(SIGHTED)


@pytest.mark.parametrize("of_a_descendant", [False, True])
@pytest.mark.parametrize("in_main_thread", [False, True])
def test_an_old_crash_gets_the_code_of_a_new_one(of_a_descendant, in_main_thread):
    delivery = Delivery(signal.SIGSEGV, in_main_thread=in_main_thread)
    crash = Finding.of("crash", explain_signal(1, delivery, False, of_a_descendant))
    assert migrate(failing(as_it_was_recorded(crash))).results[0].finding == crash


def test_an_old_rehearsal_gets_codes_and_roles():
    deployment = RunRecord.read(RELEASES / "4ad5dd3/rehearsal.record.json").deployment
    assert deployment.rehearsal.left_out_codes == ["no_tokenizer"]
    assert {"attention", "GEMM"} <= {use.role for use in deployment.rehearsal.kernels}


def test_a_report_goes_by_the_role_that_was_recorded():
    record = RunRecord.read(RELEASES / "4ad5dd3/rehearsal.record.json")
    record.deployment.rehearsal.kernels = [KernelUse("gemm", 1, "listed", role="sampling")]
    levels = dict(essence(compare(record, record))[3])
    assert (levels["GEMM"], levels["sampling"]) == (coverage.HOST_SIDE, coverage.UNCHECKED)


def test_each_check_of_ours_has_a_code():
    without = [
        f"{path.relative_to(PACKAGE)}:{node.lineno}"
        for path in PACKAGE.rglob("*.py")
        if path.name != "findings.py"  # it joins failures that have theirs
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "CheckFailed"
        if len(node.args) < 3
    ]
    assert without == []
