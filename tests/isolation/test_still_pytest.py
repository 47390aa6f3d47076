"""An isolated run has the outcomes of a plain one, with pytest's options and others' plugins."""

import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.support.helpers import MODES

ORDINARY = """
    import logging, random, sys, unittest, warnings, pytest
    random.seed(7)
    warnings.warn("while collecting")
    class OwnWarning(FutureWarning): pass
    @pytest.fixture
    def broken(): raise OSError
    @pytest.fixture
    def broken_teardown():
        yield
        raise OSError
    def test_seed(): assert random.random() == random.Random(7).random()
    def test_passes(tmp_path): (tmp_path / "file").touch()
    def test_fails(): assert [1] == [2]
    def test_errors(broken): pass
    def test_errors_later(broken_teardown): pass
    def test_skips(): pytest.skip("not today")
    def test_warns(): warnings.warn("take care", OwnWarning)
    @pytest.mark.filterwarnings("error")
    def test_warning_is_an_error(): warnings.warn("no")
    @pytest.mark.xfail
    def test_xfails(): assert 0
    @pytest.mark.xfail
    def test_xpasses(): pass
    @pytest.mark.xfail(strict=True)
    def test_xpasses_strictly(): pass
    def test_caplog(caplog):
        logging.warning("noted")
        assert caplog.messages == ["noted"]
    def test_capture(capfd):
        print("mine")
        assert capfd.readouterr().out == "mine\\n"
    def test_properties(record_property): record_property("shape", [1, {"a": None}])
    @pytest.fixture(scope="session")
    def card(record_testsuite_property):
        record_testsuite_property("card", 200)
        yield
        record_testsuite_property("left", "<cool>")
    def test_suite_property(card, record_testsuite_property): record_testsuite_property("n", 1)
    def test_it_again(card, record_testsuite_property): record_testsuite_property("n", 1)
    def test_its_name_is_text(record_testsuite_property): record_testsuite_property(1, 1)
    def test_attribute(record_xml_attribute): record_xml_attribute("assertions", 3)
    def test_patches(monkeypatch):
        monkeypatch.setattr("json.dumps", None)
        monkeypatch.setattr("os.getpid", lambda: 1)
    def test_exits(): sys.exit(0)
    if hasattr(pytest, "Subtests"):
        def test_subtests(subtests):
            for number in range(3):
                with subtests.test(number=number): assert number != 1
    class Old(unittest.TestCase):
        def test_subtest(self):
            for number in range(3):
                with self.subTest(number=number): self.assertNotEqual(number, 1)
        @unittest.expectedFailure
        def test_expected(self): self.fail()
"""


def counts(run):
    return run.output.splitlines()[-1].strip("= ").rpartition(" in ")[0]


def junit(path):
    suite = ElementTree.parse(path).find("testsuite")
    properties = [(each.get("name"), each.get("value")) for each in suite.findall("properties/*")]
    return sorted(properties), [
        (case.get("name"), case.get("assertions"), [(e.tag, e.get("value")) for e in case.iter()])
        for case in suite.iter("testcase")
    ]


@pytest.mark.parametrize("extra", [[], ["-x"], ["--maxfail=3"], ["-k", "sub", "-x"]], ids=str)
def test_outcomes_are_those_of_a_plain_run(run_pytest, write, tmp_path, extra):
    write(ORDINARY)
    write("[pytest]\njunit_family = xunit1", "pytest.ini")
    plain = run_pytest("--junitxml=plain.xml", *extra)
    assert plain.status == 1
    for mode in ("fresh", "reuse"):
        guarded = run_pytest("--guard", f"--guard-mode={mode}", "--junitxml=guarded.xml", *extra)
        assert (guarded.status, guarded.outcomes) == (plain.status, plain.outcomes)
        assert counts(guarded) == counts(plain)
        assert junit(tmp_path / "guarded.xml") == junit(tmp_path / "plain.xml")
        if not extra:
            assert guarded.results["test_skips"]["reason"] == "not today"
            assert "assert [1] == [2]" in guarded.output
            assert "OwnWarning: take care" in guarded.output


@pytest.mark.usefixtures("faults")
def test_a_crash_is_an_xfail_only_under_one_that_applies(run_pytest, write):
    write("""
        import pytest
        from faults import native
        @pytest.fixture
        def marks(request): request.applymarker(pytest.mark.xfail)
        @pytest.mark.xfail(reason="known")
        def test_applies(): native.site_null()
        def test_added(marks): native.site_null()
        @pytest.mark.xfail(False, reason="elsewhere")
        def test_false(): native.site_null()
        @pytest.mark.xfail("sys.platform == 'win32'")
        def test_false_text(): native.site_null()
        @pytest.mark.xfail(raises=ValueError)
        def test_other_exception(): native.site_null()
    """)
    assert list(run_pytest("--guard").outcomes.values()) == ["xfailed"] * 2 + ["failed"] * 3
    assert set(run_pytest("--guard", "--runxfail").outcomes.values()) == {"failed"}


def test_last_failed_reruns_the_test_that_crashed(run_pytest, write):
    write("import os\ndef test_fine(): pass\ndef test_crash(): os.abort()")
    run_pytest("--guard")
    assert run_pytest("--guard", "--lf").outcomes == {"test_crash": "failed"}


def test_fixtures_of_every_scope_live_as_long_as_in_a_plain_run(run_pytest, write, tmp_path):
    conftest = """
        import pytest
        def noting(scope):
            @pytest.fixture(scope=scope, autouse=True, name=scope)
            def fixture():
                with open("events", "a") as file: print("up", scope, file=file)
                yield
                with open("events", "a") as file: print("down", scope, file=file)
            return fixture
        a, b, c, d, e = map(noting, ("session", "package", "module", "class", "function"))
    """
    write(conftest, "package/conftest.py")
    write("", "package/__init__.py")
    for name in "ab":
        write(
            "class TestIt:\n def test_1(self): pass\n def test_2(self): pass",
            f"package/test_{name}.py",
        )

    def events(*options):
        assert run_pytest(*options).status == 0
        lines = (tmp_path / "events").read_text().splitlines()
        (tmp_path / "events").unlink()
        return lines

    plain = events()
    assert events("--guard", "--guard-mode=reuse") == plain
    assert events("--guard") == (plain[:5] + plain[-5:]) * 4


def test_a_wide_fixture_that_fails_as_a_process_is_retired_is_reported(run_pytest, write):
    write("""
        import pytest
        @pytest.fixture(scope="session")
        def server():
            yield
            raise OSError("would not stop")
        def test_fails(server): assert 0
        def test_after(): pass
    """)
    run = run_pytest("--guard", "--guard-mode=reuse")
    assert counts(run) == "1 failed, 1 passed, 1 error"
    assert "ERROR test_it.py::test_fails - OSError: would not stop" in run.output


def test_what_plugins_and_tests_write_to_the_terminal_is_shown_once(run_pytest, write, tmp_path):
    write("""
        import logging
        def test_it(capsys, tmp_path):
            logging.warning("a live " + "log")
            with capsys.disabled(): print("past " + "capture")
    """)
    output = run_pytest("--guard", "--log-cli-level=INFO", "--setup-show", "--log-file=log").output
    for text in ("a live log", "past capture", "SETUP    F capsys", "PASSED"):
        assert output.count(text) == 1
    assert (tmp_path / "log").read_text().count("a live log") == 1


@pytest.mark.parametrize("flag", ["--pdb", "--trace"])
def test_a_debugger_turns_isolation_off_and_says_so(run_pytest, write, flag):
    write("import sys\ndef test_it(): assert sys.orig_argv[1] == '-m'")
    write("[pytest]\naddopts = --pdbcls=absent:Debugger", "pytest.ini")
    write(
        "import unittest.mock\nclass Debugger:\n def __init__(self): self.runcall = lambda f: f()",
        "absent.py",
    )
    run = run_pytest("--guard", flag)
    assert run.outcomes == {"test_it": "passed"}
    assert f"{flag} turns vllm-guard's isolation off" in run.output


def test_pytest_exit_ends_the_run_with_its_status(run_pytest, write):
    write("import pytest\ndef test_it(): pytest.exit('enough', 7)\ndef test_never(): assert 0")
    run = run_pytest("--guard")
    assert run.status == 7
    assert "Exit: enough" in run.output


COVERED = """
    def first():
        return 1
    def second():
        return 2
    def never():
        return 3
"""
COVERING = """
    import covered
    def test_first(): covered.first()
    def test_second(): covered.second()
"""


@pytest.mark.parametrize("extra", ["--guard-mode=fresh", "--guard-mode=reuse", "-n2"])
def test_pytest_cov_sees_the_test_processes(run_pytest, write, tmp_path, extra):
    write(COVERED, "covered.py")
    write(COVERING)
    run_pytest("--guard", extra, "--cov=covered", "--cov-report=json", plugins=["pytest_cov"])
    report = json.loads((tmp_path / "coverage.json").read_text())
    assert report["files"]["covered.py"]["missing_lines"] == [7]


def test_coverage_run_sees_the_test_processes(write, tmp_path):
    write(COVERED, "covered.py")
    write(COVERING)
    write("[run]\npatch = subprocess\nsource = covered", ".coveragerc")
    for words in ("run -m pytest --guard", "combine", "json"):
        subprocess.run([sys.executable, "-m", "coverage", *words.split()], cwd=tmp_path, check=True)
    report = json.loads((tmp_path / "coverage.json").read_text())
    assert report["files"]["covered.py"]["missing_lines"] == [7]


@MODES
def test_asyncio_and_hypothesis(run_pytest, write, mode):
    write("""
        import asyncio, pytest, pytest_asyncio
        from hypothesis import given, strategies
        @pytest_asyncio.fixture
        async def loop(): yield asyncio.get_running_loop()
        @pytest.mark.asyncio
        @pytest.mark.parametrize("again", [0, 1])
        async def test_loop(loop, again): assert loop is asyncio.get_running_loop()
        @pytest.mark.asyncio
        async def test_fails(): assert await asyncio.sleep(0)
        @given(strategies.integers())
        def test_shrinks(number): assert number < 1000
    """)
    plugins = ["asyncio", "hypothesispytest"]
    run = run_pytest("--guard", mode, "--hypothesis-show-statistics", plugins=plugins)
    assert list(run.outcomes.values()) == ["passed", "passed", "failed", "failed"]
    assert "number=1000" in run.output
    assert re.search(r"Hypothesis Statistics.*test_shrinks", run.output, re.DOTALL)


@pytest.mark.parametrize("extra", ["--guard-mode=fresh", "--guard-mode=reuse", "-n2"])
def test_rerunfailures_reruns_failures_crashes_and_hangs(run_pytest, write, tmp_path, extra):
    write("""
        import os, time, pytest
        def attempt(name):
            with open(name, "a") as file:
                file.write("x")
                return file.tell()
        @pytest.mark.flaky(reruns=2)
        def test_fails_once(): assert attempt("once") > 1
        @pytest.mark.flaky(reruns=3)
        @pytest.mark.timeout(1)
        def test_recovers():
            number = attempt("recovers")
            if number == 1: os.abort()
            assert number != 2
            if number == 3: time.sleep(600)
        @pytest.mark.flaky(reruns=2)
        def test_always_crashes():
            attempt("always")
            os.abort()
        @pytest.mark.flaky(reruns=2, only_rerun="SIGSEGV")
        def test_not_this_signal():
            attempt("filtered")
            os.abort()
    """)
    run = run_pytest("--guard", extra, plugins=["rerunfailures"])
    attempts = {
        name: len((tmp_path / name).read_text())
        for name in ("once", "recovers", "always", "filtered")
    }
    assert attempts == {"once": 2, "recovers": 4, "always": 3, "filtered": 1}
    assert counts(run) == "2 failed, 2 passed, 6 rerun"
    assert "Crashed with SIGABRT" in run.detail("test_always_crashes")


def test_a_fork_works_after_a_parallel_torch_operation(run_pytest, write):
    write("""
        import torch
        torch.set_num_threads(2)
        def work(): return torch.ones(1 << 22).sum()
        work()
        def test_it(): assert work() == 1 << 22
    """)
    assert run_pytest("--guard", "--timeout=30").status == 0


def test_a_thread_from_collection_makes_test_processes_start_afresh(run_pytest, write):
    write("""
        import concurrent.futures, os
        pool = concurrent.futures.ThreadPoolExecutor(1)
        pool.submit(int).result()
        def test_uses_it(): assert pool.submit(int).result(30) == 0
        def test_crash():
            print("last " + "words")
            os.abort()
    """)
    run = run_pytest("--guard")
    assert list(run.outcomes.values()) == ["passed", "failed"]
    assert "an import started the thread" in run.output
    assert "last words" in run.detail("test_crash")


@pytest.mark.parametrize(
    ("mode", "processes"), [("fresh", [0, 1, 2, 3, 4]), ("reuse", [0, 0, 0, 1, 1])]
)
def test_reuse_keeps_a_process_until_a_test_fails(run_pytest, write, tmp_path, mode, processes):
    write("""
        import os, pytest
        @pytest.fixture(scope="session", autouse=True)
        def shared():
            yield
            with open("torn_down", "a") as file: file.write("x")
        @pytest.mark.parametrize("number", range(5))
        def test_it(number, record_property):
            record_property("pid", os.getpid())
            assert number != 2
    """)
    run = run_pytest("--guard", f"--guard-mode={mode}")
    pids = [result["properties"]["pid"] for result in run.results.values()]
    distinct = list(dict.fromkeys(pids))
    assert [distinct.index(pid) for pid in pids] == processes
    assert (tmp_path / "torn_down").read_text() == "x" * len(distinct)


def test_marked_and_plain_tests_mix(run_pytest, write):
    write("""
        import os, pytest
        @pytest.fixture(scope="module")
        def pid(): return os.getpid()
        def test_plain(pid, record_property): record_property("pid", pid)
        @pytest.mark.guard
        def test_marked(pid, record_property): record_property("pid", pid)
    """)
    write("def test_in_another_module(): pass", "test_later.py")
    run = run_pytest()
    assert run.status == 0
    assert run.results["test_plain"]["properties"] != run.results["test_marked"]["properties"]


def test_uncaptured_output_is_shown_once(run_pytest, write):
    write("def test_it(): print('live' + ' output')")
    output = run_pytest("--guard", "-s").output
    assert output.count("live output") == 1
    assert output.count("test session starts") == 1


def test_a_fork_server_that_cannot_fork_starts_test_processes_afresh(run_pytest, write):
    write("""
        import os, sys, types
        collected_in = os.getpid()
        in_a_fork = lambda: os.getpid() != collected_in
        cuda = sys.modules["torch.cuda"] = types.SimpleNamespace(_is_in_bad_fork=in_a_fork)
        sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
        def test_is_no_fork(): assert not in_a_fork()
        def test_crash(): os.abort()
        def test_after(): pass
    """)
    run = run_pytest("--guard")
    assert list(run.outcomes.values()) == ["passed", "failed", "passed"]
    assert "an import initialised CUDA" in run.output


def test_an_id_that_changes_between_processes_fails_its_test(run_pytest, write):
    write("""
        import os, pytest
        @pytest.mark.parametrize("pid", [os.getpid()])
        def test_it(pid): pass
        def test_after(): pass
    """)
    run = run_pytest("--guard")
    assert list(run.outcomes.values()) == ["error", "passed"]
    assert "isolation needs test ids that are the same in every process" in run.output
