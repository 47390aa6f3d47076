"""Crashes, hangs and compilers, in real pytest processes."""

import os
import shutil
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import psutil
import pytest

MODES = pytest.mark.parametrize("mode", ["--guard-mode=fresh", "--guard-mode=reuse"])


@pytest.fixture
def faults(write, tmp_path):
    """A native library that really divides by zero, and really spins with the GIL held."""
    source = write("int divide(int a, int b) { return a / b; } void spin() { for (;;); }", "f.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", tmp_path / "f.so"], check=True)
    write("import ctypes\nnative = ctypes.PyDLL('./f.so')\n", "faults.py")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@MODES
@pytest.mark.usefixtures("faults")
def test_a_sigfpe_fails_only_its_own_test(run_pytest, write, tmp_path, mode):
    write("""
        from faults import native
        def plan_attention(): native.divide(12, 0)
        def test_before(): pass
        def test_crash():
            print("last words")
            plan_attention()
        def test_after(): pass
    """)
    run = run_pytest("--guard", mode, "--junitxml=junit.xml")
    assert run.outcomes == {"test_before": "passed", "test_crash": "failed", "test_after": "passed"}
    assert run.status == 1
    junit = ElementTree.parse(tmp_path / "junit.xml").find(".//failure").text
    for text in (run.output, run.results["test_crash"]["detail"], junit):
        assert "Crashed with SIGFPE" in text
        assert "line 3 in plan_attention" in text
    assert "pluggy" not in junit
    assert "last words" in run.output


@pytest.mark.usefixtures("faults")
def test_a_death_is_reported_in_its_phase(run_pytest, write):
    write("""
        import os, pytest
        from faults import native
        @pytest.fixture
        def on_the_way_in(): native.divide(1, 0)
        @pytest.fixture
        def on_the_way_out():
            yield
            os.abort()
        def test_setup(on_the_way_in): pass
        def test_teardown(on_the_way_out): pass
        def test_quiet_exit(): os._exit(0)
    """)
    run = run_pytest("--guard")
    assert "ERROR at setup of test_setup" in run.output
    assert "ERROR at teardown of test_teardown" in run.output
    assert "SIGABRT" in run.results["test_teardown"]["detail"]
    assert "exited with status 0" in run.results["test_quiet_exit"]["detail"]


@MODES
@pytest.mark.usefixtures("faults")
def test_a_hang_fails_only_its_own_test(run_pytest, write, mode):
    write("""
        import time, pytest
        from faults import native
        @pytest.mark.timeout(1)
        def test_sleeps(): time.sleep(600)
        @pytest.mark.timeout(1, func_only=True)
        def test_holds_the_gil(): native.spin()
        @pytest.mark.guard(default_timeout=1)
        def test_has_only_a_default(): time.sleep(600)
        def test_after(): pass
    """)
    run = run_pytest("--guard", mode)
    assert run.outcomes.pop("test_after") == "passed"
    for name in ("test_sleeps", "test_holds_the_gil", "test_has_only_a_default"):
        assert run.results[name]["finding"] == {
            "kind": "hang",
            "summary": "Timeout: no result after 1 s",
            "where": f"test_it.py in {name}",
        }


def test_the_users_timeout_replaces_the_default(run_pytest, write):
    write("""
        import time, pytest
        @pytest.mark.guard(default_timeout=0.1)
        def test_slow(): time.sleep(1)
    """)
    assert run_pytest("--timeout=60").status == 0
    assert run_pytest("--timeout=0").status == 0


@pytest.fixture
def slow_compiler(tmp_path):
    """A process that is called nvcc and takes as long as it is told to."""
    shutil.copy("/bin/sh", tmp_path / "nvcc")


@pytest.mark.usefixtures("slow_compiler")
def test_compiling_is_no_hang_and_has_its_own_limit(run_pytest, write):
    write("""
        import subprocess, time
        def compile_for(seconds):
            subprocess.run(["./nvcc", "-c", f"sleep {seconds}; true", "kernel.cu"])
        def test_compiles(): compile_for(4)
        def test_compiles_for_ever(): compile_for(600)
        def test_hangs_after_compiling():
            compile_for(1)
            time.sleep(600)
    """)
    run = run_pytest("--guard", "--timeout=2", "--guard-compile-timeout=8")
    assert run.outcomes["test_compiles"] == "passed"
    assert "vllm-guard: compiling kernel.cu" in run.output
    assert "still compiling after 8 s" in run.results["test_compiles_for_ever"]["detail"]
    assert "no result after 2 s" in run.results["test_hangs_after_compiling"]["detail"]


@pytest.mark.usefixtures("slow_compiler")
def test_waiting_for_another_workers_compiler_counts_as_compiling(tmp_path):
    from pytest_vllm_guard.isolation.compilers import compiling

    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as waiter,
        subprocess.Popen(["./nvcc", "-c", "read x", "k.cu"], cwd=tmp_path, stdin=subprocess.PIPE),
    ):
        wait_until(lambda: compiling(waiter.pid, tmp_path) == "k.cu, in another process")
        assert compiling(waiter.pid, tmp_path / "another cache") is None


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


@pytest.mark.parametrize("extra", [["--guard-mode=fresh"], ["--guard-mode=reuse"], ["-n2"]])
def test_outcomes_are_those_of_a_plain_run(run_pytest, write, extra):
    write("""
        import warnings, pytest
        @pytest.fixture
        def broken(): raise OSError
        def test_passes(tmp_path): (tmp_path / "file").touch()
        def test_fails(): assert [1] == [2]
        def test_errors(broken): pass
        def test_skips(): pytest.skip("not today")
        def test_warns(): warnings.warn("take care", FutureWarning)
        @pytest.mark.xfail
        def test_xfails(): assert 0
    """)
    plain, guarded = run_pytest(), run_pytest("--guard", *extra)
    assert guarded.outcomes == plain.outcomes
    assert len(set(plain.outcomes.values())) == 5
    assert guarded.results["test_skips"]["reason"] == "not today"
    assert "assert [1] == [2]" in guarded.output
    assert "FutureWarning: take care" in guarded.output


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


def test_a_host_that_cannot_fork_starts_executors_afresh(run_pytest, write):
    write("""
        import os, sys, types
        collected_in = os.getpid()
        in_a_fork = lambda: os.getpid() != collected_in
        sys.modules["torch"] = types.SimpleNamespace(
            cuda=types.SimpleNamespace(_is_in_bad_fork=in_a_fork))
        def test_is_no_fork(): assert not in_a_fork()
        def test_crash(): os.abort()
        def test_after(): pass
    """)
    run = run_pytest("--guard")
    assert list(run.outcomes.values()) == ["passed", "failed", "passed"]
    assert "an import initialised CUDA" in run.output


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_pytest(write, tmp_path, ending):
    write("""
        import os, subprocess, time
        def test_it():
            daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
            with open("draft", "w") as file: print(os.getppid(), os.getpid(), daemon.pid, file=file)
            os.rename("draft", "pids")
            time.sleep(600)
    """)
    command = [sys.executable, "-m", "pytest", "--guard"]
    with subprocess.Popen(
        command, cwd=tmp_path, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        wait_until((tmp_path / "pids").exists)
        os.kill(process.pid, ending)
    pids = list(map(int, (tmp_path / "pids").read_text().split()))
    wait_until(lambda: all(map(is_gone, pids)))


def test_ids_that_change_between_processes_stop_the_run(run_pytest, write):
    write("""
        import os, pytest
        @pytest.mark.parametrize("pid", [os.getpid()])
        def test_it(pid): pass
    """)
    run = run_pytest("--guard")
    assert run.status == 1
    assert "isolation needs test ids that are the same in every process" in run.output
