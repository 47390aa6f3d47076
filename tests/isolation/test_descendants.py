"""The processes that a test starts: their deaths are explained, and none is left behind."""

import os
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from pytest_vllm_guard.isolation.crash_recorder import C_FLAGS, NATIVE
from tests.support.helpers import MODES, is_gone, wait_until

pytestmark = pytest.mark.usefixtures("faults")


@pytest.mark.parametrize("extra", [[], ["-n1"]], ids=str)
def test_a_death_at_any_depth_is_the_cause(run_pytest, write, tmp_path, extra):
    write("""
        import subprocess, sys, pytest
        from faults import hiding, program, python_site
        def worker():
            print("the worker's last " + "words")
            python_site("site_divide")
        @pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
        def test_worker(method):
            hiding(method, hiding, method, worker)
            raise RuntimeError("cancelled")
        def test_program(): subprocess.run(["sh", "-c", f"{program}; exit 1"], check=True)
        def test_expected(): assert subprocess.run(program).returncode == -8
    """)
    run = run_pytest("--guard", "--junitxml=junit.xml", *extra)
    assert run.outcomes.pop("test_expected") == "passed"
    failures = ElementTree.parse(tmp_path / "junit.xml").iter("failure")
    for (name, result), junit in zip(list(run.results.items())[:4], failures, strict=True):
        assert result["finding"]["summary"].startswith("A descendant crashed with SIGFPE")
        assert result["finding"]["function"] == "site_divide"
        assert junit.get("message").startswith("A descendant crashed with SIGFPE")
        if name != "test_program":
            for text in (result["detail"], junit.text, run.output):
                assert "RuntimeError: cancelled" in text
                assert "in worker\n" in text
                assert "the worker's last words" in text
    assert run.results["test_program"]["finding"]["library"] == "divides"


def test_a_descendant_that_hung_is_shown_whatever_its_parent_did(run_pytest, write):
    write("""
        import os, subprocess, time, pytest
        from faults import hiding, python_site
        def test_left():
            hiding("fork", python_site, "site_deadlock", patience=1)
            raise TimeoutError
        @pytest.mark.parametrize("how", ["terminate", "kill"])
        def test_ended(how):
            worker = hiding("fork", python_site, "site_spin", patience=1)
            getattr(worker, how)()
            worker.join()
            raise TimeoutError
        def test_program():
            subprocess.Popen(["sleep", "600"])
            time.sleep(0.5)
            raise TimeoutError
        @pytest.mark.timeout(2)
        def test_waits_for_the_dead():
            hiding("fork", python_site, "site_null")
            time.sleep(600)
    """)
    run = run_pytest("--guard")
    assert "site_deadlock (libfaults.so)" in run.detail("test_left")
    assert [leak["command"] for leak in run.record["leaks"]] == [
        "a fork of the test's Python",
        "sleep 600",
    ]
    assert "pystack reads only Python processes" in run.detail("test_program")
    assert "Killed with SIGTERM" in run.detail("test_ended[terminate]")
    assert "site_spin (libfaults.so)" in run.detail("test_ended[terminate]")
    assert "Killed with SIGKILL" in run.detail("test_ended[kill]")
    assert "Missing: its stacks" in run.detail("test_ended[kill]")
    assert "nanosleep" in run.detail("test_program").partition("(sleep 600)")[2]
    summary = run.results["test_waits_for_the_dead"]["finding"]["summary"]
    assert summary.startswith("Timeout: no result after 2 s. A descendant crashed with SIGSEGV")


def test_a_crash_in_an_earlier_test_is_shown_and_not_blamed(run_pytest, write):
    write("""
        import subprocess
        from faults import program
        def test_expected(): subprocess.run(program)
        def test_fails(): assert 0
        def test_fails_in_a_new_process(): assert 0
    """)
    run = run_pytest("--guard", "--guard-mode=reuse")
    assert "died before this test" in run.detail("test_fails")
    assert run.results["test_fails"]["finding"] is None
    assert "SIGFPE" not in run.detail("test_fails_in_a_new_process")


def test_descendants_do_not_notice_the_recorder(run_pytest, write, tmp_path):
    write("import builtins; builtins.theirs = True", "site/sitecustomize.py")
    sanitised = write("int main(void) { return 0; }", "sanitised.c")
    subprocess.run(
        ["cc", "-fsanitize=address", sanitised, "-o", tmp_path / "sanitised"], check=True
    )
    write("""
        import os, signal, subprocess, sys
        def python(code): subprocess.run([sys.executable, "-c", code], check=True)
        def test_handlers():
            python("import signal as s; assert s.getsignal(s.SIGTERM) is s.SIG_DFL")
        def test_ignored_signals_stay_ignored():
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            python("import signal as s; s.raise_signal(s.SIGHUP)")
        def test_sitecustomize():
            python("import sys; assert theirs and 'startup' not in str(sys.path)")
        def test_descriptors():
            python("import os; assert len(os.listdir('/proc/self/fd')) == 4")
        def test_address_sanitizer(): subprocess.run("./sanitised", check=True)
        def test_an_orphan_is_reaped():
            pid = int(subprocess.check_output("true & echo $!", shell=True))
            while os.path.exists(f"/proc/{pid}"): pass
        def test_a_fork_that_returns_reports_nothing():
            if pid := os.fork(): os.waitpid(pid, 0)
    """)
    run = run_pytest("--guard", "--timeout=60", env={"PYTHONPATH": tmp_path / "site"})
    assert "= 7 passed in" in run.output


def test_the_recorder_compiles_without_warnings(tmp_path):
    strict = ["-Wall", "-Wextra", "-Werror", "-shared", "-o", tmp_path / "crash_recorder.so"]
    subprocess.run(["cc", *C_FLAGS, *strict, *NATIVE.glob("*.c")], check=True)


@MODES
def test_a_leak_is_ended_and_reported(run_pytest, write, tmp_path, mode):
    conftest = """
        import subprocess
        def pytest_configure(config): config.server = subprocess.Popen(["sleep", "600"])
        def pytest_unconfigure(config):
            config.server.kill()
            with open("unconfigured", "a") as file: file.write("x")
    """
    write(conftest, "conftest.py")
    write("""
        import multiprocessing, psutil, subprocess, time
        def test_leaks():
            subprocess.run("trap '' TERM; setsid sleep 601 &", shell=True)
        def test_tidy():
            context = multiprocessing.get_context("spawn")
            context.Process(target=time.sleep, args=[600], daemon=True).start()
        def test_the_conftests_server_lives_on(pytestconfig):
            assert psutil.Process(pytestconfig.server.pid).status() == 'sleeping'
    """)
    run = run_pytest("--guard", mode, "--junitxml=junit.xml")
    assert run.status == 0
    (leak,) = run.record["leaks"]
    assert (leak["command"], leak["test"]) == ("sleep 601", "test_it.py::test_leaks")
    assert is_gone(leak["pid"])
    assert f"test_it.py::test_leaks: process {leak['pid']} (sleep 601)" in run.output
    assert 'name="guard_leak"' in (tmp_path / "junit.xml").read_text()
    assert (tmp_path / "unconfigured").read_text() == "xx"


STARTS_A_DAEMON = """
    import os, pathlib, subprocess, sys, time, pytest
    from faults import native
    def start_and(wait):
        daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
        pathlib.Path("draft").write_text(f"{os.getppid()} {os.getpid()} {daemon.pid}")
        os.rename("draft", "pids")
        wait()
    @pytest.fixture
    def tidy():
        yield
        pathlib.Path("torn_down").touch()
"""


@pytest.mark.parametrize(
    ("ending", "code", "extra"),
    [
        (signal.SIGINT, "def test_it(tidy): start_and(lambda: time.sleep(600))", []),
        (signal.SIGINT, "def test_it(): start_and(native.site_deadlock)", []),
        (signal.SIGKILL, "def test_it(): start_and(native.site_deadlock)", []),
        (signal.SIGKILL, "def test_it(): start_and(native.site_deadlock)", ["-n1"]),
        (
            signal.SIGKILL,
            "def test_it(): pass\n    if '-c' in sys.orig_argv: start_and(native.site_spin)",
            [],
        ),
    ],
)
def test_nothing_outlives_pytest(write, tmp_path, ending, code, extra):
    write(f"{STARTS_A_DAEMON}    {code}")
    (tmp_path / "temporary").mkdir()
    with subprocess.Popen(
        [sys.executable, "-m", "pytest", "--guard", *extra],
        cwd=tmp_path,
        env={**os.environ, "TMPDIR": str(tmp_path / "temporary")},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        wait_until((tmp_path / "pids").exists)
        os.kill(process.pid, ending)
    pids = list(map(int, (tmp_path / "pids").read_text().split()))
    wait_until(lambda: all(map(is_gone, pids)))
    wait_until(lambda: not list((tmp_path / "temporary").glob("pytest-guard-*")))
    assert (tmp_path / "torn_down").exists() == ("tidy" in code)


def test_a_crash_of_our_own_background_work_is_not_a_tests(run_pytest, write):
    write("""
        import os, signal, pytest
        from pytest_vllm_guard.isolation import crash_recorder
        @pytest.mark.parametrize("ours", [True, False])
        def test_it(ours):
            if (pid := os.fork()) == 0:
                if ours: crash_recorder.stop_recording()
                if (inner := os.fork()) == 0: os.kill(os.getpid(), signal.SIGFPE)
                os.waitpid(inner, 0), os._exit(0)
            os.waitpid(pid, 0)
            assert 1 == 2
    """)
    results = run_pytest("--guard").results.values()
    assert ["SIGFPE" in str(each["finding"]) for each in results] == [False, True]
