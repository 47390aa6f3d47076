"""`vllm-guard simulate` runs commands and suites that know nothing of it, with no false result."""

import json

import pytest

from ci.maintain.suite_runs import python_of
from tests.support.helpers import NEWEST

KERNELS = """
    import torch, triton, triton.language as tl
    @triton.jit
    def double(values, SIZE: tl.constexpr):
        places = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
        tl.store(values + places, 2 * tl.load(values + places))
    def doubled(count, blocks=1):
        double[(blocks,)](values := torch.ones(count, device="cuda"), 8)
        return values.sum().item()
"""

SUITE = """
    import os, signal, pytest, torch
    from kernels import double, doubled
    from vllm import _custom_ops
    NAME = torch.cuda.get_device_name()
    def activated():
        out = torch.zeros(1, 8).half().cuda()
        torch.ops._C.silu_and_mul(out, torch.full((1, 16), 20.0).half().cuda())
        return out
    def unread():
        weights = torch.zeros(1, 2).cuda()
        _custom_ops.moe_sum(torch.zeros(1, 2, 2).cuda(), weights)
        return weights

    @pytest.mark.parametrize("gpu", ["its own"])
    def test_right(gpu): assert (doubled(8), "H100" in NAME, gpu) == (16, True, "its own")
    def test_wrong(): assert doubled(8) == 17
    def test_stray(): doubled(7)
    def test_crash(): os.kill(os.getpid(), signal.SIGFPE)
    def test_from_source(): assert activated().unique().tolist() == [400]
    def test_holds_by_luck(): unread()
    def test_catches_everything():
        try: unread().sum()
        except Exception: pass
    def test_expects_an_error():
        with pytest.raises(ValueError): unread()
    @pytest.fixture(scope="module")
    def shared(): return unread()
    def test_first_user(shared): pass
    def test_second_user(shared): assert not shared.any()
    def test_long_launch(): double[(1 << 26,)](torch.empty(1 << 29, device="cuda"), 8)
    def test_long_operation(): torch.empty(1 << 34, dtype=torch.uint8, device="cuda").add_(1)
    def test_our_gap(): torch.cuda._sleep(1)
    def test_leaves_a_mess():
        torch.set_default_dtype(torch.bfloat16)
        unread().sum()
        torch.set_default_dtype(torch.float32)
    def test_after_the_mess(): assert torch.ones(1).dtype == torch.float32
    def test_timed():
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(), end.record()
        assert start.elapsed_time(end) < 1e9
    def timed(work):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(); result = work(); end.record()
        return result, start.elapsed_time(end)
    def test_wrong_and_timed():
        total, time = timed(lambda: doubled(8))
        print(time, torch.cuda.memory_allocated())
        assert total == 17, f"in {time} ms"
    def test_memory():
        before = torch.cuda.memory_allocated()
        kept = torch.ones(8, device="cuda")
        assert (torch.cuda.memory_allocated() - before) / 1024 > 0
    def test_links_a_module_as_flashinfers_conftest_does():
        import flashinfer, pathlib
        from flashinfer.jit.core import build_jit_specs
        from flashinfer.jit.page import gen_page_module
        build_jit_specs([spec := gen_page_module()])
        assert not spec.aot_path.is_relative_to(pathlib.Path(flashinfer.__file__).parents[1])
        spec.aot_path.parent.mkdir(parents=True, exist_ok=True)
        spec.aot_path.touch()
        assert spec.get_library_path() != spec.aot_path
"""


@pytest.fixture
def simulate(vllm_guard, write):
    write(KERNELS, "kernels.py")

    def run(*words, options=()):
        command = ("simulate", "--gpu=h100", *options, "--", python_of(NEWEST), *words)
        return vllm_guard(*command, stack=NEWEST)

    return run


def test_a_suite_gets_only_results_that_its_kernels_gave(simulate, write, tmp_path):
    write(SUITE, "test_theirs.py")
    done = simulate("-m", "pytest", "--guard-json=record.json", "test_theirs.py")
    results = json.loads((tmp_path / "record.json").read_text())["results"]
    found = {
        each["id"].partition("::test_")[2]: (
            each["outcome"],
            each["reason"] or (each["finding"] or {}).get("summary") or each["evidence"],
        )
        for each in results
    }
    assert done.status == 1, done.output
    assert all(" simulate --gpu=h100 -- " in each["rerun"] for each in results if each["finding"])
    assert found.pop("right[its own]") == ("passed", "emulated")
    for name in ("after_the_mess", "links_a_module_as_flashinfers_conftest_does"):
        assert found.pop(name) == ("passed", "host-only")
    assert next(r["evidence"] for r in results if r["id"].endswith("wrong")) == "emulated"
    failures = {"wrong": "assert 16", "stray": "double: out-of-bounds", "crash": "SIGFPE"}
    unchecked = {"long_launch": "work budget", "long_operation": "work budget", "our_gap": "gap"}
    failures["wrong_and_timed"] = "in nan ms"
    unchecked |= {"timed": "failed on time", "memory": "failed on the memory of tensors"}
    for name, (outcome, text) in found.items():
        assert outcome == ("failed" if name in failures else "not_checked"), name
        assert (failures | unchecked).get(name, "is machine code only") in text, name
    assert len(found) == 16


def test_a_script_runs_and_its_faults_are_explained(simulate, write):
    script = write(
        """
        import ctypes, subprocess, sys
        from kernels import doubled
        print("sum", doubled(8))
        subprocess.run([sys.executable, "-c", "import kernels; kernels.doubled(7)"])
        ctypes.CDLL(None).cudaSetDevice(5)
        ctypes.string_at(8)
    """,
        "repro.py",
    )
    done = simulate(script)
    assert done.status == 139
    for text in ("sum 16.0", "a fault in a kernel: double: out-of-bounds", "Crashed with SIGSEGV"):
        assert text in done.output


STRAY = "double[(1,)](torch.ones(7, device='cuda'), 8)"
TIME = "(a := torch.cuda.Event(enable_timing=True)).record(); t = a.elapsed_time(a)"


@pytest.mark.parametrize(
    ("options", "code", "status", "text"),
    [
        ([], f"{TIME}; assert doubled(8) == 16", 0, "does not measure time"),
        ([], f"{TIME}; assert t < 5", 3, "it failed on time"),
        ([], STRAY, 1, "a fault in a kernel"),
        ([], "torch.cuda._sleep(1)", 3, "not checked"),
        (["--guard-emulate=0"], "doubled(8)", 3, "--guard-emulate is 0"),
    ],
    ids=["timed", "too slow", "stray", "skipped", "no PTX"],
)
def test_what_a_child_met_decides_though_the_script_ignores_it(
    simulate, write, options, code, status, text
):
    imports = "from kernels import *; from pytest_vllm_guard.simulator.cuda.runtime import *"
    write(f"{imports}\n{code}\nprint('the end')", "child.py")
    done = simulate(
        "-c", "import os, sys; os.system(sys.executable + ' child.py')", options=options
    )
    assert (done.status, text in done.output) == (status, True)
    assert status or "the end" in done.output


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--gpu=h100"], "give the command after --"),
        (["--source=.", "--", "true"], "has no csrc/"),
        (["--source=kernels.py", "--", "true"], "cannot unpack"),
        (["--", "no-such-program"], "cannot run no-such-program"),
    ],
)
def test_bad_input_is_refused(vllm_guard, write, words, complaint):
    write(KERNELS, "kernels.py")
    done = vllm_guard("simulate", *words, stack=NEWEST)
    assert (done.status, complaint in done.output) == (2, True)


def test_with_no_budget_not_even_an_early_plugin_executes_ptx(simulate, write):
    write(
        """
        from kernels import double, torch
        double[(1,)](torch.ones(8, device="cuda"), 8)
        assert "executor.so" not in open("/proc/self/maps").read()
    """,
        "early.py",
    )
    write("def test_it(): pass", "test_theirs.py")
    done = simulate("-m", "pytest", "-p", "early", "--guard-emulate=0", "test_theirs.py")
    assert (done.status, "--guard-emulate is 0" in done.output) == (3, True)
