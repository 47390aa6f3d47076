"""Run records: reading, resuming and comparing them, and their reports."""

import html.parser

import pytest

from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.engine.judgements import Deployment
from pytest_vllm_guard.report import comparison
from pytest_vllm_guard.report.record import BugStatus, Result, RunRecord

LINK = "https://github.com/vllm-project/vllm/issues/42655"
MARKUP = "<script>document.title='ran'</script><img src=x> `` @all \x1b[2J \udc80"


def passed(name="t", evidence="host-only", **fields):
    return Result(name, "passed", evidence=evidence, **fields)


def failed(name="t", why="crashed at 1", evidence="host-only", outcome="failed", **fields):
    return Result(name, outcome, evidence=evidence, finding=Finding("crash", why), **fields)


def skipped(name="t", **fields):
    return Result(name, "not_checked", reason="needs a download", **fields)


def record(*results, simulated=True, complete=True, **fields):
    gpu = {"gpu_class": "b200", "name": "NVIDIA B200", "capability": (10, 0), "memory_mib": 1}
    return RunRecord(
        "0.1.0",
        "2026-01-01",
        [],
        "quick",
        **{"stack": {"vllm": "1"}, **fields},
        complete=complete,
        gpus={"b200": {**gpu, "simulated": simulated, "count": 1}},
        known_bugs={"vllm_42655": BugStatus("present", "A title", [LINK], "move on")},
        results=[passed("steady"), *filter(None, results)],
    )


HARNESS_ERROR = Result("t", "error", finding=Finding("harness", "Harness error: an unknown API"))


@pytest.mark.parametrize(
    ("old", "new", "section", "status"),
    [
        (passed(), passed(), None, 0),
        (None, passed(), None, 0),
        (passed(), failed(), comparison.REGRESSED, 1),
        (passed(), failed(outcome="xfailed"), comparison.REGRESSED, 1),
        (failed(), failed(why="hung"), comparison.REGRESSED, 1),
        (skipped(), failed(), comparison.NEWLY_FAILING, 1),
        (None, failed(), comparison.NEWLY_FAILING, 1),
        (failed(), passed(), comparison.FIXED, 0),
        (failed(), failed(why="crashed at 2"), comparison.BOTH, 0),
        (failed("check::memory"), failed("check::memory"), comparison.BOTH, 1),
        (failed("check::--swap-space"), None, None, 0),
        (passed(), skipped(), comparison.NEWLY_UNCHECKED, 3),
        (failed(), None, comparison.NEWLY_UNCHECKED, 3),
        (passed(), HARNESS_ERROR, comparison.NEWLY_UNCHECKED, 3),
        (failed(evidence="hardware"), passed(evidence="emulated"), comparison.NEWLY_UNCHECKED, 3),
        (passed(evidence="emulated"), passed(), comparison.NEWLY_UNCHECKED, 3),
        (failed(evidence="hardware"), passed(evidence="served"), comparison.NEWLY_UNCHECKED, 3),
        (passed(evidence="hardware"), passed(evidence="served"), None, 0),
        (passed(evidence="later"), passed(evidence="later"), None, 0),
        (passed(evidence="emulated"), passed(evidence="later"), comparison.NEWLY_UNCHECKED, 3),
        (failed(evidence="later"), passed(evidence="hardware"), comparison.NEWLY_UNCHECKED, 3),
        (passed(evidence="later"), failed(), comparison.REGRESSED, 1),
        (skipped(), skipped(), comparison.UNCHECKED, 0),
        (skipped(), skipped(of_deployment=True), comparison.UNCHECKED, 3),
    ],
)
def test_each_change_of_a_result(old, new, section, status):
    verdict = comparison.compare(record(old), record(new))
    assert [each.title for each in verdict.sections] == ([section] if section else [])
    assert verdict.status == status


def test_nothing_in_common_is_no_pass():
    empty = record()
    empty.results = []
    assert comparison.compare(empty, record()).status == 3


@pytest.fixture
def compare(vllm_guard, tmp_path):
    def run(old, new, *arguments):
        old.write(tmp_path / "old.json")
        new.write(tmp_path / "new.json")
        return vllm_guard("compare", "old.json", "new.json", *arguments)

    return run


def test_a_comparison_groups_by_cause_and_lists_what_changed(compare):
    def side(version, block_size, metric):
        deployment = Deployment("", settings={"block_size": block_size}, metrics=[metric])
        return {"stack": {"vllm": version}, "deployments": {"b200": deployment}}

    old = record(*map(passed, "abc"), simulated=False, **side("1", 16, "vllm:was"))
    bug = {"known_bug": "vllm_42655"}
    failures = failed("a", size=9, rerun="big", **bug), failed("b", size=1, rerun="small", **bug)
    run = compare(old, record(*failures, complete=False, selected=4, **side("2", 64, "vllm:is")))
    assert run.status == 1
    for text in (
        f"2 cases: vllm #42655: A title\n    move on\n    {LINK}",
        "rerun: small",
        "1 case: not in the new run",
        "vllm   1 -> 2",
        "block_size   16 -> 64",
        "Metrics that are gone (1): vllm:was",
        "Metrics that are new (1): vllm:is",
        "The old run was on hardware and the new one was SIMULATED",
        "New run: The run is incomplete: it stopped after 3 of 4 tests",
    ):
        assert text in run.output


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-20], "is damaged, or is not JSON"),
        (lambda text: "", "is damaged, or is not JSON"),
        (lambda text: "[]", "is no run record"),
        (lambda text: text.replace('n": 1', 'n": 2', 1), "upgrade pytest-vllm-guard"),
        (lambda text: text.replace('"passed"', "7"), "$.results[0].outcome"),
        (lambda text: "[" * 100_000, "has more than 200 levels"),
        (lambda text: "[" * 300 + "]" * 300, "has more than 200 levels"),
    ],
)
def test_a_record_that_cannot_be_read_says_why(vllm_guard, tmp_path, damage, message):
    path = tmp_path / "record.json"
    record().write(path)
    path.write_text(damage(path.read_text()))
    run = vllm_guard("report", path)
    assert (run.status, run.output.count("\n")) == (2, 1)
    assert message in run.output


def test_a_record_past_the_limit_is_refused(vllm_guard, tmp_path):
    with (tmp_path / "record.json").open("wb") as sparse:
        sparse.truncate(2**40)
    run = vllm_guard("report", "record.json")
    assert run.status == 2
    assert "larger than the limit of 512 MiB" in run.output


def test_a_report_does_not_overwrite_its_record(compare, tmp_path):
    assert compare(record(), record(), "--html=old.json").status == 2
    assert RunRecord.read(tmp_path / "old.json") == record()


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_has_the_verdict_first_and_keeps_text_as_text(compare, tmp_path):
    def case(keys, page_size):
        return {"case": {"head_size": 128, "longest_kv": keys, "page_size": page_size}}

    bad = failed(
        MARKUP, MARKUP, detail=f"a stack {MARKUP}", rerun=f"pytest {MARKUP}", **case(99, 16)
    )
    new = record(bad, passed("a", "emulated", **case(99, 16)), passed("b", **case(70000, 64)))
    new.known_bugs["vllm_42655"].links = ["javascript:alert(1)"]
    new.results.append(failed("c", known_bug="vllm_42655"))
    run = compare(record(passed(MARKUP), passed("c")), new, "--html=r.html", "--markdown=r.md")
    assert "\x1b" not in run.output

    page = Page((tmp_path / "r.html").read_text())
    assert not {tag for tag, _ in page.tags} & {"script", "img", "link"}
    assert all(found["href"].startswith("#") for tag, found in page.tags if tag == "a")
    assert page.text.index("2 cases regressed.") < page.text.index("Regressed: 2 cases")
    assert "a stack <script>document.title='ran'</script>" in page.text
    assert "pytest <script>" in page.text
    cells = [(found["class"], found["title"]) for tag, found in page.tags if "title" in found]
    assert cells == [
        ("cell failed", "1 failed; 1 passed, emulated"),
        ("cell host-only", "1 passed, host-only: no numbers checked"),
    ]
    assert "- 1 case: ``` <script>document.title='ran'" in (tmp_path / "r.md").read_text()


def test_a_kind_of_evidence_from_a_later_release_is_kept_and_shown(vllm_guard, tmp_path):
    case = {"head_size": 128, "longest_kv": 9, "page_size": 16}
    later = record(passed("a", "foreseen", ran_on="a farm", checks=["omens"], case=case))
    later.write(tmp_path / "later.json")
    assert RunRecord.read(tmp_path / "later.json") == later
    run = vllm_guard("report", "later.json", "--html=r.html", "--markdown=r.md")
    assert (run.status, "1 foreseen" in run.output) == (0, True)
    titles = [found.get("title") for _, found in Page((tmp_path / "r.html").read_text()).tags]
    assert "1 passed, with another kind of evidence" in titles


def test_pytest_writes_the_reports_itself(run_pytest, write, tmp_path):
    write("def test_it(): assert 1 == 2")
    run_pytest("--guard-html=out/r.html", "--guard-markdown=out/r.md")
    assert "1 case failed, of 1 checked." in Page((tmp_path / "out/r.html").read_text()).text
    assert "`assert 1 == 2`" in (tmp_path / "out/r.md").read_text()


def test_too_few_checked_cases_fail_the_run(run_pytest, write):
    write("import pytest\ndef test_a(): pass\ndef test_b(): pytest.skip('no')")
    assert run_pytest("--guard-min-checked=1").status == 0
    run = run_pytest("--guard-min-checked=2")
    assert run.status == pytest.ExitCode.NO_TESTS_COLLECTED
    assert "Too few cases were checked: 1, and 2 are required." in run.output
