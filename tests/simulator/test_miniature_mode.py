"""The simulated GPU as a miniature uses it, under torch and Triton alone."""

import os
import subprocess
import sys

from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.simulator.environment import simulated_variables
from pytest_vllm_guard.simulator.policy import MINIATURE

TESTS = """
    import pytest, torch, triton, triton.language as tl
    from pytest_vllm_guard.simulator.cuda import execution, ledger, runtime

    @pytest.fixture(autouse=True)
    def no_problem_is_left():
        yield
        assert ledger.take_problems() == ledger.Problems([], [])

    def the_fault():
        (fault,) = ledger.take_problems().faults
        return fault.message

    def captured(work):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = work()
        return graph, result

    # A kernel that has met a fault is not executed again, so each test has its own.
    @triton.jit
    def add(source, out, amount, SIZE: tl.constexpr, TEST: tl.constexpr):
        at = tl.arange(0, SIZE)
        tl.store(out + at, tl.load(source + at) + amount + TEST)

    def test_large_results_are_computed():
        a = torch.randn(300, 400).bfloat16()
        product = (a.cuda() @ a.cuda().T).cpu()
        assert torch.equal(product, (a.float() @ a.float().T).bfloat16())

    def test_a_product_has_only_positive_nans():
        a = torch.full((64, 64), -torch.nan).bfloat16().cuda()
        for product in (a @ a, torch.mm(a, a, out=torch.empty_like(a)), a.clone().addmm_(a, a)):
            assert product.isnan().all() and (product.view(torch.int16) > 0).all()

    def test_a_replay_does_what_was_captured_and_the_capture_does_nothing():
        x, total = torch.ones(8, device="cuda"), torch.zeros(8, device="cuda")
        pinned, number = torch.ones(8).pin_memory(), torch.tensor(2.0)
        add[(1,)](x, x.clone(), 0.5, 8, 0)

        def work():
            x.copy_(pinned, non_blocking=True)
            add[(1,)](x * number, out := torch.empty_like(x), 0.5, 8, 0)
            return total.add_(out)

        graph, _ = captured(work)
        assert not total.any()
        pinned.fill_(3)
        number.fill_(100)  # the graph has its value of before
        graph.replay(), graph.replay()
        assert total.tolist() == [2 * (3 * 2 + 0.5)] * 8

    def test_a_graph_keeps_an_address_and_not_a_tensor():
        held = [torch.ones(8, device="cuda")]
        address = held[0].data_ptr()
        graph, result = captured(lambda: held[0] * 2)
        held.clear()
        other = torch.full((8,), 7.0, device="cuda")
        assert other.data_ptr() == address
        graph.replay()
        assert result.tolist() == [14] * 8

    def test_a_graph_whose_memory_is_gone_meets_a_fault():
        held = [torch.ones(30 << 20, dtype=torch.uint8, device="cuda")]
        graph, _ = captured(lambda: held[0][:8] * 2)
        held.clear()
        torch.cuda.empty_cache()
        graph.replay()
        assert "has been freed" in the_fault()

    def test_an_overrun_never_reaches_the_next_tensor():
        first, second = (torch.zeros(128, device="cuda") for _ in range(2))
        add[(1,)](torch.ones(256, device="cuda"), first, 1.0, 256, 1)
        assert "of an allocation of 512 bytes" in the_fault()
        assert not second.any()

    def test_a_read_just_past_a_tensor_gives_nan_and_one_further_on_is_a_fault():
        out = torch.zeros(512, device="cuda")
        add[(1,)](torch.ones(200, device="cuda"), out, 1.0, 256, 0)
        assert out[:256].isnan().tolist() == [False] * 200 + [True] * 56
        assert ledger.take_problems() == ledger.Problems([], [])
        add[(1,)](torch.ones(200, device="cuda"), out, 1.0, 512, 4)
        assert "out-of-bounds access" in the_fault()

    def test_each_graph_of_a_pool_has_its_own_bounds():
        x, pool = torch.ones(256, device="cuda"), torch.cuda.graph_pool_handle()
        graphs, places = {}, set()
        for test, size in ((2, 256), (3, 200)):
            add[(1,)](x, x.clone(), 1.0, 256, test)
            with torch.cuda.graph(graphs.setdefault(size, torch.cuda.CUDAGraph()), pool):
                add[(1,)](x, out := torch.empty(size, device="cuda"), 1.0, 256, test)
                places.add(out.data_ptr())
                del out
        assert len(places) == 1
        graphs[256].replay()
        assert ledger.take_problems() == ledger.Problems([], [])
        graphs[200].replay()
        assert "of an allocation of 800 bytes" in the_fault()

    @triton.jit
    def reverse_and_clear(scratch, out):
        at = tl.arange(0, 128)
        tl.store(scratch + at, at)
        tl.store(out + at, tl.load(scratch + 127 - at))
        tl.store(out + 255 - at, -1)
        tl.store(out + 128 + at, at)

    def test_a_kernel_meets_its_own_stores_in_their_order():
        scratch, out = torch.zeros(2, 256, dtype=torch.int32, device="cuda")
        reverse_and_clear[(1,)](scratch, out)
        assert out.tolist() == [*reversed(range(128)), *range(128)]

    @triton.jit
    def add_in_place_and_spread(held, out):
        value = tl.load(held) + 1
        tl.store(held, value)
        tl.store(out + tl.arange(0, 128), value)

    def test_warps_that_share_a_value_all_load_it_before_one_stores_it():
        held, out = torch.zeros(1, device="cuda"), torch.zeros(128, device="cuda")
        add_in_place_and_spread[(1,)](held, out)
        assert out.tolist() == [1] * 128

    def test_an_operation_that_torch_compiles_with_nvrtc_is_computed():
        assert torch.tensor(0.5, device="cuda").erfinv().item() == pytest.approx(0.476936)

    def test_a_stray_index_is_a_fault():
        torch.ones(4, device="cuda")[torch.tensor([9], device="cuda")]
        assert "device-side assertion" in the_fault()

    def test_a_launch_that_did_not_run_is_a_gap_unless_it_has_a_contract():
        with execution.paused():
            runtime.library().guard_launch_machine_code(b"closed")
            ledger.note_listed("CuTe DSL", "generated")
        assert ledger.take_problems() == ledger.Problems([], [])
        runtime.library().guard_launch_machine_code(b"closed")
        ledger.note_listed("CuTe DSL", "generated")
        closed, generated = ledger.take_problems().gaps
        assert "closed is machine code only" in closed.text and "generated" in generated.text
"""


def assert_all_pass(tests, count):
    variables = {**os.environ, **simulated_variables(PROFILES["h100"].simulated(), MINIATURE)}
    command = [sys.executable, "-m", "pytest", "-q", tests]
    variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    variables["USE_PYTORCH_KERNEL_CACHE"] = "0"
    done = subprocess.run(command, cwd=tests.parent, env=variables, capture_output=True, text=True)
    assert f"{count} passed" in done.stdout, done.stdout + done.stderr
    assert done.returncode == 0


def test_torch_and_triton_in_a_miniature(write):
    assert_all_pass(write(TESTS), 13)
