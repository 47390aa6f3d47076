"""Every way to hang ends at the limit, with its stacks. Compiling is no hang."""

import errno
import platform
import shutil
import subprocess

import pytest

from pytest_vllm_guard.isolation.compilers import compiling
from tests.support.helpers import MODES, wait_until

HANGS = """
    import os, signal, time, pytest
    from faults import hiding, python_site
    @pytest.fixture
    def stuck_teardown():
        yield
        python_site("site_spin")
    def test_sleep(): time.sleep(600)
    def test_spin(): python_site("site_spin")
    def test_deadlock(): python_site("site_deadlock")
    def test_stop(): os.kill(os.getpid(), signal.SIGSTOP)
    def test_teardown(stuck_teardown): assert 0
    def test_descendant(): hiding("fork", python_site, "site_spin")
    def test_after(): pass
"""


@MODES
@pytest.mark.usefixtures("faults")
def test_a_hang_fails_only_its_own_test(run_pytest, write, mode):
    write(HANGS)
    run = run_pytest("--guard", mode, "--timeout=1")
    assert run.outcomes["test_after"] == "passed"
    for name in ("sleep", "spin", "deadlock", "stop", "descendant"):
        finding = run.results[f"test_{name}"]["finding"]
        assert finding["kind"] == "hang"
        assert finding["summary"].startswith("Timeout: no result after 1 s")
        assert f" in test_{name}" in run.detail(f"test_{name}")
    for name in ("spin", "deadlock"):
        finding = run.results[f"test_{name}"]["finding"]
        assert (finding["library"], finding["function"]) == ("libfaults.so", f"site_{name}")
    assert "stopped, as by SIGSTOP" in run.detail("test_stop")
    assert "site_spin" in run.detail("test_descendant").partition("is still running")[2]
    assert "in stuck_teardown" in run.output.partition("ERROR at teardown of test_teardown")[2]


@pytest.fixture
def forbid_ptrace(write):
    """A seccomp filter, as a container may have, for pytest and all below it."""
    calls = {"x86_64": (101, 310), "aarch64": (117, 270)}[platform.machine()]
    source = f"""
        import ctypes, struct
        load_number, allow = (0x20, 0, 0, 0), (6, 0, 0, 0x7FFF0000)
        refuse = (6, 0, 0, 0x50000 | {errno.EPERM})
        steps = [load_number, (0x15, 2, 0, {calls[0]}), (0x15, 1, 0, {calls[1]}), allow, refuse]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *s) for s in steps))
        prctl = ctypes.CDLL(None).prctl
        assert prctl(38, 1, 0, 0, 0) == 0
        assert prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0
    """
    write(source, "conftest.py")


@pytest.mark.usefixtures("faults", "forbid_ptrace")
def test_without_ptrace_rights_it_gives_what_it_can_and_says_what_is_missing(run_pytest, write):
    write(HANGS)
    run = run_pytest("--guard", "--timeout=1", "-k", "spin or deadlock or descendant or after")
    assert run.outcomes["test_after"] == "passed"
    for name in ("test_spin", "test_descendant"):
        assert "site_spin (libfaults.so)" in run.detail(name)
        assert "in python_site" in run.detail(name)
        assert "other threads, as pystack has no ptrace rights here" in run.detail(name)
    assert "Missing: its stacks, as pystack has no ptrace rights" in run.detail("test_deadlock")


def test_a_process_is_asked_to_end_before_it_is_made_to(run_pytest, write, tmp_path):
    write("""
        import pathlib, signal, time
        def test_it():
            signal.signal(signal.SIGTERM, lambda *_: pathlib.Path("asked").touch())
            time.sleep(600)
        def test_after(): pass
    """)
    assert list(run_pytest("--guard", "--timeout=1").outcomes.values()) == ["failed", "passed"]
    assert (tmp_path / "asked").exists()


def test_each_source_of_a_limit(run_pytest, write):
    write("""
        import time, pytest
        @pytest.fixture
        def slow():
            time.sleep(1.5)
            yield
            time.sleep(1.5)
        @pytest.mark.timeout(1)
        def test_marker(): time.sleep(600)
        @pytest.mark.timeout(1, func_only=True)
        def test_call_only(): time.sleep(600)
        @pytest.mark.guard(default_timeout=1)
        def test_default(): time.sleep(600)
        @pytest.mark.timeout(1, func_only=True)
        def test_slow_fixture(slow): pass
    """)
    run = run_pytest("--guard")
    assert run.outcomes.pop("test_slow_fixture") == "passed"
    for name in ("test_marker", "test_call_only", "test_default"):
        assert run.results[name]["finding"]["summary"] == "Timeout: no result after 1 s"
        assert run.results[name]["finding"]["where"] == f"test_it.py in {name}"


def test_the_users_timeout_replaces_the_default(run_pytest, write):
    write("""
        import time, pytest
        @pytest.mark.guard(default_timeout=0.1)
        def test_slow(): time.sleep(1)
    """)
    assert run_pytest("--timeout=60").status == 0
    assert run_pytest("--timeout=0").status == 0


def test_a_marker_of_no_limit_lifts_the_default(run_pytest, write):
    write("""
        import time, pytest
        @pytest.mark.timeout(0)
        @pytest.mark.guard(default_timeout=0.1)
        def test_slow(): time.sleep(1)
    """)
    assert run_pytest().status == 0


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
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as waiter,
        subprocess.Popen(["./nvcc", "-c", "read x", "k.cu"], cwd=tmp_path, stdin=subprocess.PIPE),
    ):
        wait_until(lambda: compiling(waiter.pid, [], tmp_path) == "k.cu, in another process")
        assert compiling(waiter.pid, [], tmp_path / "another cache") is None
