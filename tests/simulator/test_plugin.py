"""Options and markers, up to the point where a GPU is needed."""

import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from ci.maintain.suite_runs import CHECKOUT, python_of
from pytest_vllm_guard.plugin.selection import names_in

GPU_TESTS = """
    import pytest
    def test_any(gpu): pass
    @pytest.mark.h100
    def test_h100(): pass
    @pytest.mark.ada
    def test_ada(gpu): pass
    def test_plain(): pass
"""


def collected(run):
    return [line.partition("::")[2] for line in run.output.splitlines() if "::test" in line]


def the_one_error(run):
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert "Traceback" not in run.output
    (line,) = [line for line in run.output.splitlines() if line.startswith("ERROR")]
    return line


def test_an_unused_plugin_changes_nothing_and_imports_no_library(write, tmp_path):
    write("""
        import os, sys, pytest
        @pytest.fixture
        def gpu(): return "the project's own"
        def test_it(gpu):
            assert not {"torch", "numpy", "pynvml", "vllm", "flashinfer"} & set(sys.modules)
            assert os.getppid() == int(os.environ["PARENT"])
    """)
    output = subprocess.check_output(
        ["sh", "-c", 'PARENT=$$ "$0" -m pytest -v; true', sys.executable], cwd=tmp_path, text=True
    )
    assert "test_it.py::test_it PASSED" in output
    assert "vllm-guard:" not in output
    assert "= vllm-guard =" not in output


@pytest.mark.parametrize(
    ("expression", "tests"),
    [
        ("", ["test_any[b200]", "test_h100[h100]", "test_ada[l4]", "test_plain"]),
        ("b200", ["test_any[b200]"]),
        ("rtx4090", ["test_any[rtx4090]", "test_ada[rtx4090]"]),
        (
            "hopper",
            [
                *(f"test_any[{each}]" for each in ("gh200", "h100", "h20", "h200")),
                "test_h100[h100]",
            ],
        ),
        ("hopper and not h100", ["test_any[gh200]", "test_any[h20]", "test_any[h200]"]),
        ("not hopper", ["test_any[b200]", "test_ada[l4]", "test_plain"]),
    ],
)
def test_markers_choose_the_simulated_gpus(run_pytest, write, expression, tests):
    write(GPU_TESTS)
    run = run_pytest("--collect-only", "-q", "--guard-gpu=sim", "-m", expression)
    assert sorted(collected(run)) == sorted(tests)


def test_a_marker_chooses_the_gpu_of_cases_too(run_pytest, write):
    write("""
        import pytest
        pytestmark = pytest.mark.guard_cases(cases={"one": 1})
        @pytest.mark.a100
        def test_marked(case): pass
        def test_any(case): pass
    """)
    run = run_pytest("--collect-only", "-q", "--guard-gpu=sim")
    assert collected(run) == ["test_marked[a100-one]", "test_any[b200-one]"]


MARKED_PARAMETERS = """
    import pytest
    pytestmark = pytest.mark.guard(mode="MODE")
    ASKED = [pytest.param("H100", marks=pytest.mark.h100), "B200"]

    def require(name):
        import torch
        assert name in torch.cuda.get_device_name()

    @pytest.fixture(params=ASKED)
    def of_fixture(request): return request.param
    @pytest.mark.h100
    def test_function(gpu): require("H100")
    @pytest.mark.parametrize("name", ASKED)
    def test_parameter(gpu, name): require(name)
    @pytest.mark.guard_cases(cases=lambda gpu, tier: {"own": gpu.name})
    def test_cases(case, of_fixture):
        require(of_fixture)
        require(case)
"""


@pytest.mark.parametrize(("mode", "workers"), [("fresh", 0), ("reuse", 2)])
def test_each_test_of_a_run_gets_the_class_that_it_asks_for(run_pytest, write, mode, workers):
    write(MARKED_PARAMETERS.replace("MODE", mode))
    run = run_pytest("--guard-gpu=sim", f"-n{workers}")
    assert run.outcomes == dict.fromkeys(
        [
            "test_function[h100]",
            *("test_parameter[h100-H100]", "test_parameter[b200-B200]"),
            *("test_cases[h100-own-H100]", "test_cases[b200-own-B200]"),
        ],
        "passed",
    )


def test_a_marked_parameter_does_not_replace_a_real_gpu(run_pytest, write, machine_with):
    write(MARKED_PARAMETERS.replace("MODE", "fresh"))
    run = run_pytest("-k", "H100", env=machine_with("NVIDIA B200", "b200"))
    assert {each["reason"] for each in run.results.values()} == {"needs h100, not an NVIDIA B200"}


def test_a_users_file_in_the_suites_folder_gets_its_class(run_pytest, write, tmp_path):
    write("""
        import pytest
        @pytest.mark.h100
        @pytest.mark.guard_cases(cases={"one": 1})
        def test_mine(case): pass
    """)
    suite = tmp_path / "kernel_tests"
    suite.mkdir()
    for name in ("test_mine.py", "test_known_bugs.py"):
        shutil.copy(tmp_path / "test_it.py", suite / name)
    (tmp_path / "conftest.py").write_text(
        "import pathlib\nfrom pytest_vllm_guard.plugin import selection\n"
        "selection.suites_root = pathlib.Path.cwd"
    )
    run = run_pytest("--collect-only", "-q", "--guard-gpu=sim", suite)
    assert collected(run) == ["test_mine[b200-one]", "test_mine[h100-one]"]


@pytest.mark.parametrize(
    ("expression", "names"),
    [
        ("a or not b", {"a": True, "b": False}),
        ("not (a or not b) and c", {"a": False, "b": True, "c": True}),
        ("multi_gpu(count=4) and not not a", {"multi_gpu": True, "a": True}),
    ],
)
def test_reading_a_marker_expression(expression, names):
    assert names_in(expression) == names


@pytest.mark.parametrize(
    ("device", "gpu_class", "ids"),
    [("NVIDIA H100 PCIe", "h100", "h100"), ("NVIDIA GB200", "b200", "gb200")],
)
def test_with_no_markers_the_present_gpu_is_used(
    run_pytest, write, machine_with, device, gpu_class, ids
):
    write("def test_any(gpu): pass")
    run = run_pytest("--collect-only", "-q", env=machine_with(device, gpu_class))
    assert collected(run) == [f"test_any[{ids}]"]
    assert f"{device} (real)" in run.output


@pytest.mark.parametrize(
    ("device", "asked"), [("NVIDIA GB200", "b200"), ("NVIDIA L40S", "l4"), ("NVIDIA H20", "h200")]
)
def test_another_class_of_gpu_stops_the_run(run_pytest, write, machine_with, device, asked):
    write(GPU_TESTS)
    line = the_one_error(run_pytest("-m", asked, env=machine_with(device)))
    assert device in line
    assert "--guard-gpu=sim" in line


def test_a_hidden_gpu_is_never_simulated_instead(run_pytest, write, machine_with):
    write(GPU_TESTS)
    env = {**machine_with("NVIDIA B200", "b200"), "CUDA_VISIBLE_DEVICES": ""}
    assert "unusable" in the_one_error(run_pytest("-m", "b200", env=env))


def test_a_gpu_that_cuda_cannot_use_stops_the_run(run_pytest, write, machine_with):
    write("def test_one(gpu): pass\ndef test_two(gpu): pass")
    run = run_pytest("-m", "b300", env=machine_with("NVIDIA B300 SXM6 AC", "b300"))
    assert run.status == 1
    assert run.outcomes == {"test_one[b300]": "error"}
    assert not run.record["complete"]


def test_a_fault_in_readying_the_gpu_is_no_verdict_on_a_test(run_pytest, write):
    write("import torch\ntorch.ones = None\ndef test_one(gpu): pass")
    run = run_pytest("--guard-gpu=sim")
    assert (run.status, *run.outcomes.values()) == (1, "error")
    assert "could not be made ready: TypeError" in run.output


def test_needs_that_the_gpu_does_not_meet_are_not_checked(run_pytest, write, machine_with):
    write("""
        import pytest
        @pytest.mark.b200
        def test_class(): pass
        @pytest.mark.multi_gpu
        def test_count(): pass
    """)
    run = run_pytest(env=machine_with("NVIDIA H100 PCIe"))
    assert [result["reason"] for result in run.results.values()] == [
        "needs b200, not an NVIDIA H100 PCIe",
        "needs 2 GPUs; this machine has 1",
    ]


def test_an_unknown_class_gets_one_line(run_pytest, write):
    write(GPU_TESTS)
    assert "'b2000', which is no GPU class" in the_one_error(run_pytest("-m", "b2000"))


def test_an_unknown_class_gets_one_line_under_xdist(run_pytest, write):
    write(GPU_TESTS)
    run = run_pytest("-m", "b2000", "-n2")
    assert run.status != 0
    assert "'b2000', which is no GPU class" in run.output
    assert "Traceback" not in run.output


def test_a_missing_library_gets_one_line(run_pytest):
    run = run_pytest("kernel_tests", "--guard-gpu=sim", python=python_of("lint"), cwd=CHECKOUT)
    assert "torch is not installed" in the_one_error(run)


@pytest.mark.parametrize(
    ("option", "complaint"),
    [
        ("--guard-gpu=fake", "invalid choice"),
        ("--guard-compile-timeout=soon", "no number of seconds"),
        ("--guard-json=.", "is no plain file"),
        ("--guard-json=test_it.py/record.json", "choose another path"),
        ("--pdb", "which a simulated GPU needs"),
    ],
)
def test_a_bad_option_is_named(run_pytest, write, option, complaint):
    write(GPU_TESTS)
    run = run_pytest("--guard-gpu=sim", option)
    the_one_error(run)
    assert complaint in run.output


@pytest.mark.parametrize(
    ("marker", "complaint"),
    [
        ("guard(mode='often')", "use 'fresh' or 'reuse'"),
        ("guard(default_timeout='long')", "number of seconds"),
        ("guard_cases([])", "guard_cases(cases="),
        ("known_bug('vllm_0')", "no known bug"),
    ],
)
def test_a_bad_marker_is_named(run_pytest, write, marker, complaint):
    write(f"import pytest\n@pytest.mark.{marker}\ndef test_it(gpu): pass")
    assert complaint in the_one_error(run_pytest("--guard-gpu=sim"))


def test_an_xfail_marker_does_not_cover_a_harness_error(run_pytest, write):
    write("""
        import pytest
        from pytest_vllm_guard.core.errors import HarnessError
        pytestmark = [pytest.mark.b200, pytest.mark.xfail]
        def test_ours(): raise HarnessError("a gap")
        def test_theirs(): assert 0
    """)
    run = run_pytest("--guard-gpu=sim")
    assert (run.status, *run.outcomes.values()) == (1, "error", "xfailed")


def test_a_different_symptom_fails_and_one_cause_is_shown_once(run_pytest, write, tmp_path):
    write("""
        import pytest
        from pytest_vllm_guard.datatypes.cases import AttentionCase
        CASES = [AttentionCase("single_decode", "cuda-core", (1,), (keys,), kv_heads=32)
                 for keys in (4096, 300, 1000)]
        @pytest.mark.known_bug("flashinfer_1027")
        @pytest.mark.guard_cases(cases=CASES)
        def test_it(case): raise RuntimeError(f"<b>no room</b> for {case.kv_lens[0]} keys")
    """)
    run = run_pytest("--guard-gpu=sim", "-m", "rtx3060", "--junitxml=junit.xml")
    assert list(run.outcomes.values()) == ["failed"] * 3
    assert run.record["known_bugs"] == {}
    assert run.output.count("def test_it(case)") == 1
    assert "3 cases: RuntimeError: <b>no room</b> for 300 keys" in run.output
    assert "3 failed" in run.output.splitlines()[-1]
    assert len(ElementTree.parse(tmp_path / "junit.xml").findall(".//failure")) == 3

    command = re.search(r"smallest: (.*)", run.output)[1]
    again = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert "for 300 keys" in again.stdout
    assert "1 failed" in again.stdout
