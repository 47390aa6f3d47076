"""One call puts a process on the simulated GPU, with its collection and its children."""

import os
import subprocess
import sys

import pytest

from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.simulator.environment import simulated_variables

AT_IMPORT = """
    import pytest, torch
    NAMES = [torch.cuda.get_device_name(i).split()[-1] for i in range(torch.cuda.device_count())]
    ONES = torch.ones(2, device="cuda") if NAMES else None
    @pytest.mark.parametrize("name", NAMES)
    def test_gpu(gpu, name): assert (ONES + 1).tolist() == [2, 2]
"""


@pytest.mark.parametrize("options", [("--guard-gpu=sim", "-n1"), ("--guard", "--guard-gpu=sim")])
def test_collection_sees_the_gpu_and_plain_tests_do_not(run_pytest, write, options):
    write("import torch", "conftest.py")
    write(AT_IMPORT)
    write(
        "import os\ndef test_plain(): assert 'GUARD_SIMULATED_GPU' not in os.environ", "test_z.py"
    )
    run = run_pytest(*options)
    assert run.outcomes == {"test_gpu[b200-B200]": "passed", "test_plain": "passed"}


def test_a_module_that_starts_cuda_can_still_be_forked(run_pytest, write):
    write(AT_IMPORT)
    run = run_pytest("--guard-gpu=sim", "-m", "l4")
    assert run.outcomes == {"test_gpu[l4-L4]": "passed"}
    assert "afresh" not in run.output


def test_a_conftest_may_activate_and_is_never_taken_for_hardware(run_pytest, write):
    write("from pytest_vllm_guard.simulator import activate\nactivate('l4')", "conftest.py")
    write(AT_IMPORT + "    def test_plain(): assert (ONES * 3).tolist() == [3, 3]")
    run = run_pytest()
    assert run.outcomes == {"test_gpu[l4-L4]": "passed", "test_plain": "passed"}
    assert run.results["test_gpu[l4-L4]"]["ran_on"] == "simulated-gpu"
    assert "this process is on a simulated GPU" in run_pytest("--guard-gpu=real").output


def test_one_call_reaches_spawned_children_and_keeps_a_sitecustomize(write, tmp_path, monkeypatch):
    write("import builtins; builtins.theirs = 'kept'", "site/sitecustomize.py")
    script = write("""
        import multiprocessing
        def look():
            import torch
            return torch.cuda.get_device_name(), torch.ones(2, device="cuda").sum().item(), theirs
        if __name__ == "__main__":
            from pytest_vllm_guard.simulator import activate
            activate("t4")
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(*pool.apply(look), *look())
    """)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    printed = subprocess.check_output([sys.executable, script], text=True)
    assert printed.split() == ["Tesla", "T4", "2.0", "kept"] * 2


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("activate('h1000')", "'h1000' is no GPU class; use one of b200"),
        ("import torch; activate('h100')", "call activate() before that"),
        ("activate('h100'); activate('h100'); activate('t4')", "already on a simulated h100"),
    ],
)
def test_a_call_that_cannot_work_says_why(code, complaint):
    script = f"from pytest_vllm_guard.simulator import activate; {code}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert complaint in done.stderr.splitlines()[-1]


def test_the_stand_in_replaces_no_code_of_cpp_libraries():
    """With our instance of std::regex in place of its own, pystack aborted as it was imported."""
    variables = os.environ | simulated_variables(PROFILES["h100"].simulated())
    subprocess.run([sys.executable, "-c", "import pystack.engine"], env=variables, check=True)
