"""Real releases on mocks of the nodes that users have, and on the newer GPU classes."""

import subprocess

import pytest

from ci.maintain.suite_runs import CHECKOUT, python_of
from tests.support.helpers import MIDDLE, MODELS, NEWEST

SERVE = ("vllm", "serve", MODELS / "windowed", "--max-model-len", "4096")
BUILD_THE_STAND_IN = """
from pytest_vllm_guard.hardware.toolkit import find_toolkit
from pytest_vllm_guard.simulator.build.stand_in import build_libraries
print(build_libraries(find_toolkit((10, 0))))
"""
DRIVER = """
    int cuDriverGetVersion(int* version) { return *version = VERSION, 0; }
    int cuInit(void) { return 0; }
    int cuDeviceGet(int* device) { return *device = 0; }
    int cuDeviceTotalMem_v2(long* bytes) { return *bytes = 81079L << 20, 0; }
"""


def test_older_vllm_finds_the_gpu_of_each_worker(run_pytest, write, node):
    write("""
        import os
        def test_it(gpu):
            from vllm.platforms import current_platform
            assert current_platform.get_device_capability() == (10, 0)
            assert os.environ["CUDA_VISIBLE_DEVICES"] in ("1", "2")
    """)
    build = [python_of(MIDDLE), "-c", BUILD_THE_STAND_IN]  # for the CUDA of its own torch
    libraries = subprocess.check_output(build, text=True, cwd=CHECKOUT).strip()
    machine = node("www") | {"CUDA_VISIBLE_DEVICES": "GPU-card1,GPU-card2"}
    machine["LD_PRELOAD"] = f"{libraries}/libcuda.so.1"
    run = run_pytest("-n1", "--guard-gpu=real", python=python_of(MIDDLE), env=machine)
    assert run.outcomes == {"test_it[b200]": "passed"}


@pytest.fixture
def old_driver(node, libraries, mock_nvml, write, tmp_path):
    """A node whose driver runs CUDA 12.8, and the folder of a package that runs 13.2."""
    # Under another name, the stand-in serves torch and leaves the choice of a driver open.
    runtime = tmp_path / "libmock.so.1"
    stand_in = (libraries / "libcuda.so.1").read_bytes()
    runtime.write_bytes(stand_in.replace(b"libcuda.so.1", runtime.name.encode()))
    for folder, version in {"old": 12080, "compat": 13020}.items():
        source = write(DRIVER, f"{folder}/driver.c")
        build = ["cc", "-shared", "-fPIC", f"-DVERSION={version}", source, "-Wl,--no-as-needed"]
        build += [runtime, f"-Wl,-rpath,{tmp_path}"]  # which answers every other call
        subprocess.run([*build, "-o", source.with_name("libcuda.so.1")], check=True)
    paths = {"LD_PRELOAD": runtime, "LD_LIBRARY_PATH": f"{tmp_path / 'old'}:{mock_nvml.parent}"}
    return node("w", "h100") | paths, tmp_path / "compat"


def test_forward_compatibility_gives_check_the_newer_driver(check, old_driver):
    machine, package = old_driver
    asking = ("VLLM_ENABLE_CUDA_COMPATIBILITY=1", f"VLLM_CUDA_COMPATIBILITY_PATH={package}")
    run = check("--trust-code", "--", *asking, *SERVE, env=machine)
    assert (run.status, run.problems) == (0, {})
    # This is CUDA's total, where the mock of NVML says 95,400 MiB.
    share = run.deployment["settings"]["gpu_memory_utilization"]
    assert run.deployment["memory"]["usable"] == round(81079 / 1024 * share, 2)


def test_a_scripts_own_library_path_leaves_an_old_driver_unjudged(check, old_driver):
    machine, package = old_driver
    run = check("--", f"LD_LIBRARY_PATH={package}", *SERVE, env=machine)
    assert (run.status, run.problems) == (3, {})
    assert "export its LD_LIBRARY_PATH here" in " ".join(run.output.split())


def test_forward_compatibility_gives_tests_the_newer_driver(run_pytest, write, old_driver):
    write("""
        import ctypes
        def test_it(gpu):
            version = ctypes.c_int()
            ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
            assert version.value == 13020
    """)
    machine, package = old_driver
    machine |= {"VLLM_ENABLE_CUDA_COMPATIBILITY": "1", "VLLM_CUDA_COMPATIBILITY_PATH": package}
    assert run_pytest(python=python_of(NEWEST), env=machine).outcomes == {"test_it[h100]": "passed"}


@pytest.mark.parametrize("stack", [MIDDLE, NEWEST])
def test_check_fails_beside_a_lost_card_as_the_server_does(check, node, stack):
    machine = node("wx", "h100") | {"CUDA_VISIBLE_DEVICES": "0"}
    run = check("--", *SERVE, stack=stack, env=machine)
    assert run.status == 1
    assert "(GPU is lost)" in run.problems["GPUs"]
    assert "NVML cannot read GPU 1" in run.output


def test_check_judges_the_slice_that_the_command_chooses(check, node):
    machine = node("w2", "h200") | {"CUDA_VISIBLE_DEVICES": "0"}
    run = check("--", "CUDA_VISIBLE_DEVICES=MIG-card1-slice1", *SERVE, env=machine)
    share = run.deployment["settings"]["gpu_memory_utilization"]
    assert run.deployment["memory"]["usable"] == round(16 * share, 2)


@pytest.mark.parametrize(
    ("name", "gib"),
    [
        ("gb200", 184.3),
        ("gh200", 94.5),
        ("h20", 95.0),
        ("a800", 79.2),
        ("rtxpro6000", 95.0),
        ("gb10", 119.6),
        ("a100_pcie_40gb", 39.4),
    ],
)
def test_check_budgets_from_the_memory_of_a_simulated_class(check, name, gib):
    run = check("--guard-gpu=sim", f"--gpu={name}", "--", *SERVE)
    assert (run.status, run.problems) == (0, {})
    share = run.deployment["settings"]["gpu_memory_utilization"]
    assert run.deployment["memory"]["usable"] / share == pytest.approx(gib, abs=0.06)


@pytest.mark.parametrize("name", ["gb200", "gh200", "h20", "a800", "rtxpro6000", "gb10"])
def test_kernels_of_flashinfer_and_triton_run_on_a_class(run_suite, name):
    run = run_suite(NEWEST, "-m", name, "-k", "flashinfer_1027 or triton-t1-h128-bf16")
    seen = [(each["gpu"], each["outcome"], each["evidence"]) for each in run.results.values()]
    assert seen == [(name, "passed", "emulated")] * 2


@pytest.mark.parametrize(
    ("name", "bug"),
    [("h20", "flashinfer_fa3_ragged_hnd"), ("gb200", "vllm_fp8_query_without_trtllm")],
)
def test_a_bug_that_names_hardware_is_known_on_a_newer_class(run_suite, name, bug):
    run = run_suite(NEWEST, "-m", name, "-k", bug)
    assert {each["known_bug"] for each in run.results.values()} == {bug}
