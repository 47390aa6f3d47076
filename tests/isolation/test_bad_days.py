"""On a bad day, pytest's exit status, its reports, `report` and `compare` all agree."""

import json
import signal
import subprocess
import sys

import pytest

from pytest_vllm_guard.cli import main
from tests.support.helpers import wait_until

OK = "import pytest\ndef test_ok(): pass\n"
STALE = {
    "r.md": "## vllm-guard: Nothing failed",
    "r.html": "<!DOCTYPE html><title>vllm-guard: Nothing failed</title>",
    "r.xml": '<?xml version="1.0" encoding="utf-8"?><testsuites name="pytest tests">',
}
REPORTS = ("--guard-markdown=r.md", "--guard-html=r.html")
BAD_DAYS = {
    "collection": ("import gone", ["--continue-on-collection-errors"], 1, "No module named"),
    "collection under xdist": ("import gone", ["-n1"], 1, "test_it.py could not be collected"),
    "an exit": ("def test_a(): pytest.exit('', 0)", [], 5, "stopped after 1 of 2 tests"),
    "an exit in the teardown": (
        "def test_a(request): request.addfinalizer(lambda: pytest.exit('', 0))",
        ["--guard"],
        5,
        "stopped after 1 of 2 tests",
    ),
    "only the set-up": ("", ["--setup-only"], 5, "stopped after 0 of 1 tests"),
    "every GPU test skipped": (
        "@pytest.mark.multi_gpu(2)\ndef test_a(): pass",
        ["--guard-gpu=sim"],
        5,
        "GPU or engine tests was checked",
    ),
    "never run": (
        "@pytest.mark.xfail(run=False)\ndef test_a(): pass",
        ["-k", "test_a"],
        5,
        "Nothing was checked",
    ),
}


@pytest.mark.parametrize("day", BAD_DAYS)
def test_nothing_calls_it_green(run_pytest, write, tmp_path, capsys, day):
    source, options, status, gap = BAD_DAYS[day]
    write(OK, "test_first.py")
    write(f"import pytest\n{source}")
    run = run_pytest(*options, *REPORTS)
    assert run.status == run.record["exit_status"] == status
    record = str(tmp_path / "record.json")
    assert (main(["report", record]), main(["compare", record, record])) == (3, 3)
    pages = [(tmp_path / name).read_text() for name in ("r.md", "r.html")]
    assert all(gap in text.replace("`", "") for text in (run.output, *pages))
    assert capsys.readouterr().out.count(gap) >= 2


def test_a_run_that_uses_no_option_of_ours_is_left_alone(write, tmp_path):
    write("import pytest\ndef test_a(): pytest.skip()")
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True)
    assert (done.returncode, b"Verdict" in done.stdout) == (0, False)


def test_a_plugin_that_fails_the_run_leaves_no_green_record(run_pytest, write, tmp_path):
    write("def pytest_sessionfinish(session): session.exitstatus = 1", "conftest.py")
    write(OK)
    assert (run_pytest().status, main(["report", str(tmp_path / "record.json")])) == (1, 3)


def test_each_new_way_to_fail_is_a_regression(run_pytest, write, tmp_path, capsys):
    write("""
        import ctypes, os, unittest, pytest
        NEW = os.environ["SIDE"] == "new"
        def test_ok(): pass
        def test_as_before(tmp_path): raise ValueError(object(), tmp_path)
        def test_fixed(): NEW or ctypes.string_at(0)
        @pytest.mark.xfail(raises=AssertionError)
        def test_new_crash(): assert NEW and ctypes.string_at(0)
        def test_new_line():
            assert bool(NEW)
            assert bool(not NEW)
        def test_new_cause(): raise RuntimeError("died") from (KeyError if NEW else ValueError)()
        def test_new_second_line(): raise AssertionError("\\n" + ("NaN" if NEW else "1 differs"))
        def test_other_numbers(): raise AssertionError(f"wrong\\n{os.getpid()} differ")
        def test_new_teardown(request):
            request.addfinalizer(lambda: NEW and ctypes.string_at(0))
            assert 0
    """)
    for side in ("old", "new"):
        run_pytest("--guard", "--tb=no", f"--guard-json={side}.json", env={"SIDE": side})
    capsys.readouterr()
    assert main(["compare", str(tmp_path / "old.json"), str(tmp_path / "new.json")]) == 1
    regressed, _, rest = capsys.readouterr().out.partition("\nFixed: 1 case")
    assert "Regressed: 5 cases" in regressed
    assert all(f"test_new_{name}" in regressed for name in ("crash", "line", "cause", "teardown"))
    assert "Failing on both: 2 cases" in rest


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests came with pytest 9")
def test_a_test_with_a_skipped_subtest_ran_only_in_part(run_pytest, write):
    write("""
        import pytest
        def test_it(subtests):
            with subtests.test(): pytest.skip("no kernel")
            with subtests.test(): pass
    """)
    run = run_pytest()
    assert (run.status, run.results["test_it"]["reason"]) == (5, "it ran only in part: no kernel")


@pytest.mark.parametrize(("passes", "options"), [(1, []), (1500, []), (1, ["--guard", "-n1"])])
def test_a_killed_run_has_its_results_and_no_stale_report(write, tmp_path, passes, options):
    write(f"""
        import pathlib, time, pytest
        @pytest.mark.parametrize("number", range({passes}))
        def test_passes(number): pass
        def test_fails(): assert 0
        def test_hangs(): pathlib.Path("started").touch(); time.sleep(100)
    """)
    stale = [write(text, name) for name, text in STALE.items()]
    record = write('{"format_version": 1, "tool_version": "0", "results": []}', "r.json")
    command = [sys.executable, "-m", "pytest", "-q", "--guard-json=r.json", "--junitxml=r.xml"]
    with subprocess.Popen([*command, *REPORTS, *options], cwd=tmp_path) as process:
        try:
            wait_until((tmp_path / "started").exists)
            wait_until(lambda: len(json.loads(record.read_text())["results"]) == passes + 1)
        finally:
            process.send_signal(signal.SIGINT if options else signal.SIGKILL)
    assert options or not any(path.exists() for path in stale)
    assert main(["report", str(record)]) == 1


def test_no_report_outlives_a_run_or_a_command_that_cannot_start(run_pytest, write, tmp_path):
    write("import gone", "conftest.py")
    stale = write(STALE["r.md"], "r.md")
    assert (run_pytest(*REPORTS).status, stale.exists()) == (4, False)
    for command in (["compare", "gone.json", "gone.json"], ["check", "gone.sh"]):
        write(STALE["r.md"], "r.md")
        assert (main([*command, f"--markdown={stale}"]), stale.exists()) == (2, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([f"--guard-html={'a' * 300}"], "File name too long"),
        (["--guard-html=test_it.py/r.html"], "cannot write"),
        (["--guard-html=/proc/r.html"], "cannot write"),
        (["--guard-markdown=."], "no plain file"),
        (["--guard-json=same", "--guard-html=sub/../same"], "named twice"),
        (["--guard-json=test_it.py", "--guard-deployment=test_it.py"], "named twice"),
        (["--guard-json", "test_it.py"], "is no run record of ours"),
    ],
)
def test_a_bad_output_path_is_refused_before_the_run(run_pytest, write, options, message):
    test = write("def test_it(): open('ran', 'w')")
    run = run_pytest(*options)
    assert (run.status, test.exists(), test.with_name("ran").exists()) == (4, True, False)
    assert message in run.output.strip()
    assert len(run.output.strip().splitlines()) == 1


def test_an_output_that_is_lost_during_the_run_is_named(run_pytest, write):
    write("import os\ndef test_it(): os.rmdir('out'); open('out', 'w')")
    run = run_pytest("--guard-html=out/r.html")
    assert (run.status, run.outcomes) == (4, {"test_it": "passed"})
    assert "ERROR: cannot write" in run.output
    assert "Traceback" not in run.output


def test_output_has_no_secret_or_control_character_and_is_strict_json(run_pytest, write, tmp_path):
    write(r"""
        import ctypes, sys, pytest
        def test_crash(request, record_property):
            record_property("odd", [float("nan"), "\udc80"])
            print("\x1b]0;title\x07\u202e", request.config.getoption("guard_serve").split()[-1])
            sys.stdout.flush()
            ctypes.string_at(0)
        @pytest.mark.xfail(reason="mine")
        def test_expected(): raise ValueError("\x1b[2J\x08")
        def test_values(record_property): record_property("odd", [float("inf"), "\udc80"])
    """)
    run = run_pytest(
        "--guard", "--guard-serve=m --api-key sk-LEAKED1", "--junitxml=r.xml", *REPORTS
    )
    texts = [(tmp_path / name).read_text() for name in ("r.md", "r.html", "r.xml", "record.json")]
    for text in (run.output, *texts):
        assert not any(each in text for each in ("LEAKED", "\x1b", "\x07", "\x08", "\u202e"))
    json.loads(texts[-1], parse_constant=pytest.fail)
    assert run.results["test_values"]["properties"]["odd"] == ["inf", "?"]
    assert "Marked as xfail: 1 case" in texts[0]
    assert "Known bugs" not in texts[0]
