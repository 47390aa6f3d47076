"""Every way to die fails that test alone, and is explained."""

import re
from xml.etree import ElementTree

import pytest

from pytest_vllm_guard.core.symbols import shorten
from pytest_vllm_guard.isolation.deaths import explain_signal
from pytest_vllm_guard.isolation.records import Delivery
from tests.support.helpers import MODES

pytestmark = pytest.mark.usefixtures("faults")

# What a test does: the start of its summary, and its native function.
DEATHS = {
    "native.site_divide()": ("Crashed with SIGFPE: an integer division by zero", "site_divide"),
    "native.site_null()": ("Crashed with SIGSEGV: an invalid memory access", "site_null"),
    "native.site_unbacked()": ("Crashed with SIGBUS", "site_unbacked"),
    "native.site_trap()": ("Crashed with SIGILL", "site_trap"),
    "native.site_abort()": ("Crashed with SIGABRT: abort() was called", "site_abort"),
    "native.uncaught()": ("Crashed with SIGABRT", "kernels::site_throw"),
    "native.site_overflow()": ("Crashed with SIGSEGV: a stack overflow", "site_overflow"),
    "native.in_a_thread(native.site_null)": (
        "Crashed with SIGSEGV in a second thread",
        "site_null",
    ),
    "native.in_a_thread(native.site_overflow)": (
        "Crashed with SIGSEGV in a second thread: a stack overflow",
        "site_overflow",
    ),
    "faulthandler.enable(2); native.site_divide()": ("Crashed with SIGFPE: an int", "site_divide"),
    "os.closerange(0, 4096); native.site_divide()": ("Crashed with SIGFPE", "site_divide"),
    "native.site_exit()": ("Crashed: the process exited with status 3", "site_exit"),
    "os._exit(0)": ("Crashed: the process exited with status 0", ""),
    "os.killpg(0, signal.SIGTERM)": ("Killed with SIGTERM: sent by itself", ""),
    "signal.raise_signal(signal.SIGUSR1)": ("Killed with SIGUSR1", ""),
}
DEATHS_WITH_NO_STACK = {
    "os.kill(os.getpid(), 9)": "Killed with SIGKILL: sent by a process, and not by the OOM killer",
    "os.killpg(0, 9)": "Killed with SIGKILL",
    "signal.raise_signal(signal.SIGRTMIN + 1)": "Killed with signal 35",
    "os.closerange(3, 4096)": "the test closed descriptors",
    "os.closerange(3, 4096); time.sleep(600)": "the test closed descriptors",
    "os.closerange(3, 4096); [os.open('x', os.O_CREAT) for _ in range(99)]": "closed descriptors",
    "os.kill(os.getppid(), 9); time.sleep(600)": "That was the fork server",
}


def each_followed_by_an_innocent(statements):
    tests = (
        f"def test_{n}(): {code}\ndef test_after_{n}(): pass" for n, code in enumerate(statements)
    )
    return "\n".join(["import faulthandler, os, signal, time\nfrom faults import native", *tests])


def junit_failures(path):
    cases = ElementTree.parse(path).iter("testcase")
    return {case.get("name"): "".join(case.itertext()) for case in cases}


@MODES
def test_a_death_fails_only_its_own_test(run_pytest, write, tmp_path, mode):
    write(each_followed_by_an_innocent([*DEATHS, *DEATHS_WITH_NO_STACK]))
    run = run_pytest("--guard", mode, "--junitxml=junit.xml")
    assert list(run.outcomes.values()) == ["failed", "passed"] * len(DEATHS | DEATHS_WITH_NO_STACK)
    junit = junit_failures(tmp_path / "junit.xml")
    for number, (summary, function) in enumerate(DEATHS.values()):
        name = f"test_{number}"
        finding, detail = run.results[name]["finding"], run.detail(name)
        assert finding["summary"].startswith(summary)
        assert finding["function"] == function
        assert finding["library"] == ("libfaults.so" if function else "")
        assert finding["where"] == f"test_it.py in {name}"
        assert "pluggy" not in detail.partition("Captured")[0]
        assert detail in junit[name]
        assert detail in run.output
    for number, text in enumerate(DEATHS_WITH_NO_STACK.values(), start=len(DEATHS)):
        assert text in run.detail(f"test_{number}")


def test_a_death_is_reported_in_its_phase(run_pytest, write):
    write("""
        import atexit, pytest
        from faults import native
        @pytest.fixture
        def on_the_way_in(): native.site_divide()
        @pytest.fixture
        def on_the_way_out():
            yield
            native.site_abort()
        def test_setup(on_the_way_in): pass
        def test_teardown(on_the_way_out): pass
        def test_exit_handler(): atexit.register(native.site_null)
    """)
    run = run_pytest("--guard")
    assert "ERROR test_it.py::test_setup - Crashed with SIGFPE" in run.output
    assert "ERROR at setup of test_setup" in run.output
    assert "ERROR at teardown of test_teardown" in run.output
    assert "ERROR at teardown of test_exit_handler" in run.output
    assert "2 passed, 3 errors" in run.output


@pytest.mark.parametrize("capture", ["fd", "sys"])
def test_all_output_so_far_is_kept(run_pytest, write, tmp_path, capture):
    write(r"""
        import logging, os, sys, pytest
        from faults import native
        @pytest.fixture
        def chatty(): print("from set-up")
        def test_earlier(): print("of another test"); logging.warning("of another test")
        def test_it(chatty):
            print("from Python", end="")
            print("from stderr", file=sys.stderr)
            os.write(1, b"<\xff\xfe\x00\x1b[31m>]]>")
            logging.warning("from logging")
            native.site_print()
            native.site_null()
    """)
    run = run_pytest(
        "--guard", "--guard-mode=reuse", f"--capture={capture}", "--junitxml=junit.xml"
    )
    junit = junit_failures(tmp_path / "junit.xml")["test_it"]
    for text in (run.output, run.detail("test_it"), junit):
        for origin in ("set-up", "Python", "stderr", "logging", "C's buffer"):
            assert f"from {origin}" in text
        assert "<\ufffd\ufffd" in text
        assert "another test" not in text
    assert "-----\nfrom Python<" in run.output


@pytest.mark.parametrize("ending", ["assert 0", "os.abort()"])
def test_a_flood_keeps_its_head_and_tail(run_pytest, write, ending):
    write(f"""
        import os, time
        def test_it():
            print("the " + "head")
            for _ in range(200): print("x" * 1_000_000)
            while os.fstat(1).st_blocks * 512 > 10_000_000: time.sleep(0.05)
            print("the " + "tail")
            {ending}
    """)
    run = run_pytest("--guard", "--timeout=60")
    assert re.search(
        r"the head\nx+\n\[... 199,800,218 bytes left out ...\]\nx+\nthe tail", run.output
    )
    assert len(run.output) < 300_000


@pytest.mark.parametrize("arguments", [[], ["test_a.py::test_a", "test_b.py", "test_c.py"]])
@pytest.mark.parametrize(
    ("fault", "text"), [("native.site_divide()", "SIGFPE"), ("1 / 0", "ZeroDivisionError")]
)
def test_a_file_that_only_the_fork_server_cannot_collect_fails_alone(
    run_pytest, write, arguments, fault, text
):
    source = f"import sys\nfrom faults import native\nif '-c' in sys.orig_argv: {fault}\n"
    write(source + "def test_a(): pass", "test_a.py")
    write("def test_b(): pass", "test_b.py")
    write(source + "def test_c(): pass", "test_c.py")
    run = run_pytest("--guard", "--guard-mode=reuse", *arguments)
    assert run.outcomes == {"test_a": "error", "test_b": "passed", "test_c": "error"}
    assert text in run.detail("test_a")
    assert "test_c.py" in run.detail("test_c")


def test_a_fork_server_that_cannot_start_stops_the_run_and_says_why(run_pytest, write):
    write("import sys, faults\nif '-c' in sys.orig_argv: faults.native.site_null()", "conftest.py")
    write("def test_one(): pass\ndef test_two(): pass")
    run = run_pytest("--guard")
    assert (run.status, run.outcomes) == (1, {"test_one": "error"})
    assert "did not start. Crashed with SIGSEGV" in run.detail("test_one")
    assert "conftest.py" in run.detail("test_one")


@pytest.mark.parametrize(
    ("options", "variables", "why"),
    [(["--guard-no-preload"], {}, "--guard-no-preload"), ([], {"CC": "absent"}, "install gcc")],
)
def test_without_the_recorder_it_says_what_is_missing(
    run_pytest, write, tmp_path, options, variables, why
):
    write(each_followed_by_an_innocent(["native.site_divide()"]))
    run = run_pytest("--guard", *options, env={**variables, "VLLM_GUARD_CACHE": tmp_path / "empty"})
    assert list(run.outcomes.values()) == ["failed", "passed"]
    assert run.results["test_0"]["finding"]["where"] == "test_it.py in test_0"
    assert re.search(rf"SIGFPE.*Missing: a crash's native stack.*{why}", run.output, re.DOTALL)


def test_the_oom_killer_is_named(run_pytest, write):
    """Its count is planted in a copy of the real file: a strike can end a whole container."""
    conftest = """
        import pathlib, shutil
        from pytest_vllm_guard.isolation import deaths
        deaths.KERNEL_COUNTERS = pathlib.Path(shutil.copyfile(deaths.KERNEL_COUNTERS, "vmstat"))
    """
    write(conftest, "conftest.py")
    write(r"""
        import os, pathlib, re
        from faults import hiding
        def devour():
            counters = pathlib.Path("vmstat")
            one_more = lambda count: str(int(count[0]) + 1)
            counters.write_text(re.sub(r"(?<=\noom_kill )\d+", one_more, counters.read_text()))
            os.kill(os.getpid(), 9)
        def test_itself(): devour()
        def test_worker(): assert hiding("fork", devour).exitcode == 0
    """)
    run = run_pytest("--guard")
    assert [result["finding"]["summary"] for result in run.results.values()] == [
        "Killed with SIGKILL: the kernel's OOM killer struck, as memory ran out",
        "A descendant was killed with SIGKILL: the kernel's OOM killer struck, as memory ran out",
    ]


def test_a_kernel_that_counts_no_oom_kills_gets_no_verdict():
    assert "this kernel does not say" in explain_signal(1, Delivery(9), out_of_memory=None).text


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("cudaError a::Run<128u, a::B<c>>(a::P, int*) [clone .cold]", "a::Run"),
        ("(anonymous namespace)::Plan::size() const", "Plan::size"),
        ("divide.part.0", "divide"),
        ("nanosleep@GLIBC_2", "nanosleep"),
    ],
)
def test_a_function_is_named_briefly(symbol, name):
    assert shorten(symbol) == name
