"""However a test reaches torch or Triton, it meets the same simulated GPU."""

import pytest

from ci.maintain.suite_runs import python_of
from tests.support.helpers import NEWEST, OLD

TORCH = """
    import ctypes, threading, pytest, torch, torch.distributed as dist
    import torch.nn.functional as F
    pytestmark = pytest.mark.h100
    def work(): return (torch.arange(4, device="cuda").to(torch.float16) * 2).contiguous().tolist()
    RIGHT = [0, 2, 4, 6]

    def test_a_thread():
        found = []
        thread = threading.Thread(target=lambda: found.append(work()))
        thread.start(), thread.join()
        assert found == [RIGHT]
    def test_inference_mode():
        with torch.inference_mode(): assert work() == RIGHT
    def test_a_default_device():
        with torch.device("cuda"): assert torch.ones(3).cumsum(0).tolist() == [1, 2, 3]

    @torch.library.custom_op("ours::shifted", mutates_args=())
    def shifted(x: torch.Tensor) -> torch.Tensor: return x.flip(0) + 1
    shifted.register_fake(torch.empty_like)
    def test_a_custom_operation():
        assert shifted(torch.arange(3.0, device="cuda")).tolist() == [3, 2, 1]
    def test_opcheck():
        assert set(torch.library.opcheck(shifted, (torch.ones(3).cuda(),)).values()) == {"SUCCESS"}
    def test_autograd():
        x = torch.tensor([1.0, 2.0], device="cuda", requires_grad=True)
        (x * x).sum().backward()
        assert x.grad.tolist() == [2, 4]

    def test_generators():
        def draw(generator=None): return torch.rand(4, device="cuda", generator=generator).tolist()
        own, cpu_state = torch.Generator("cuda").manual_seed(1), torch.get_rng_state()
        first, state, second = draw(own), own.get_state(), draw(own)
        assert first != second == draw(own.set_state(state))
        assert first == draw(own.manual_seed(1)) != draw(own.manual_seed(2))
        torch.cuda.manual_seed(1)
        assert [draw(), draw()] == [first, second]
        assert torch.get_rng_state().equal(cpu_state)

    def test_numbers_as_operands():
        x = torch.arange(3, device="cuda", dtype=torch.int8)
        assert ((x % 2).tolist(), (2**x).tolist(), (x & 1).dtype) == ([0, 1, 0], [1, 2, 4], x.dtype)
    @pytest.mark.filterwarnings("ignore:An output")
    @pytest.mark.parametrize("size", [0, 1, 3, 5])
    def test_an_output_is_resized(size):
        out = torch.empty(size, device="cuda")
        assert torch.add(torch.ones(3, device="cuda"), 1, out=out) is out
        assert out.tolist() == [2, 2, 2]
    @pytest.mark.filterwarnings("ignore:An output")
    def test_only_the_output_is_resized():
        values, order = torch.tensor([3, 1, 2], device="cuda"), torch.tensor([1, 2, 0]).cuda()
        out = torch.empty(1, dtype=torch.int64, device="cuda")
        torch.searchsorted(values, values, sorter=order, out=out)
        assert (out.tolist(), order.tolist()) == ([2, 0, 1], [1, 2, 0])
    def test_the_cache_write_in_any_mode(gpu):
        from vllm import _custom_ops
        rows = torch.tensor([1.0, 2.0, 4000.0]).view(3, 1, 1).repeat(1, 1, 16).half().cuda()
        cache = torch.zeros(2, 1, 4, 1, 16, dtype=torch.uint8, device="cuda")
        slots, scale = torch.tensor([2, -1, 0]).cuda(), torch.tensor(2.0).cuda()
        with gpu.emulating(), torch.inference_mode():
            _custom_ops.reshape_and_cache_flash(rows, rows, *cache, slots, "fp8", scale, scale)
        stored = cache.view(torch.float8_e4m3fn).float()[:, 0, :, 0, 0]
        assert stored.tolist() == [[448, 0, 0.5, 0]] * 2
    def test_what_cuda_does_in_its_own_way():
        x = torch.randn(1, 2, 8, 64).half()
        for call in (lambda t: F.scaled_dot_product_attention(t, t, t),
                     lambda t: t.softmax(-1, torch.float32),
                     lambda t: F.conv1d(t[0], t[0, :, :, :3])):
            torch.testing.assert_close(call(x.cuda()).cpu(), call(x))
    def test_a_negative_zero_keeps_its_sign():
        assert torch.full((2,), -0.0, device="cuda").signbit().all()

    def test_out_of_memory_can_be_caught():
        with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate 90.00 GiB"):
            torch.zeros(90 << 30, dtype=torch.uint8, device="cuda")
        assert work() == RIGHT
        cuda, address = ctypes.CDLL(None), ctypes.byref(ctypes.c_void_p())
        assert cuda.cudaMalloc(address, ctypes.c_size_t(1 << 40)) == cuda.cudaGetLastError() == 2
    def test_nccl_with_one_rank():
        dist.init_process_group("nccl", rank=0, world_size=1, store=dist.HashStore())
        ours, gathered = torch.arange(4.0, device="cuda"), torch.zeros(4, device="cuda")
        dist.all_reduce(ours), dist.all_gather([gathered], ours)
        dist.destroy_process_group()
        assert gathered.tolist() == [0, 1, 2, 3]

    def test_bad_out_of_memory(): torch.empty(90 << 30, dtype=torch.uint8, device="cuda")
    def test_bad_escape(): torch.cuda._sleep(1)
    def test_bad_escape_while_emulating(gpu):
        with gpu.emulating(): torch.cuda._sleep(1)
    def test_bad_operation():
        x = torch.ones(1, 1, 8, 64, device="cuda").half()
        with pytest.raises(Exception):  # catching it must not make the test pass
            torch.ops.aten._scaled_dot_product_flash_attention(x, x, x)
    def test_bad_product(gpu):
        with gpu.emulating(): ctypes.CDLL(None).cublasGemmEx()
    def test_bad_cublas_call(): ctypes.CDLL(None).cublasSaxpy_v2()
    def test_bad_check_after_a_gap():
        from pytest_vllm_guard.datatypes.errors import CheckFailed
        ctypes.CDLL(None).cublasSaxpy_v2()
        raise CheckFailed("output", "it is what the missing call left")
    def test_bad_ranks():
        ctypes.CDLL(None).ncclCommInitRank(ctypes.byref(ctypes.c_void_p()), 2)
"""

TRITON = """
    import threading, pytest, torch, triton, triton.language as tl
    @triton.jit
    def total(values, out, SIZE: tl.constexpr):
        tl.store(out, tl.load(values + tl.arange(0, SIZE)).to(tl.float32).sum())
    def summed(size):
        out = torch.zeros(1, device="cuda")
        total[(1,)](torch.full((size,), 1.5, device="cuda", dtype=torch.bfloat16), out, size)
        return out.item()
    def test_emulated(gpu):
        with gpu.emulating(), torch.inference_mode():
            assert [summed(8), summed(16)] == [12, 24]
    def test_a_damaged_cache(gpu, monkeypatch, tmp_path):
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
        assert summed(256) == 384
        (path,) = tmp_path.glob("*/total.json")
        path.write_bytes(path.read_bytes()[:-2]), total.device_caches.clear()
        assert summed(256) == 384
    def test_tritons_own_launcher_serves(gpu, monkeypatch):
        seen = []
        monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", seen.append)
        summed(8)
        with gpu.emulating(): summed(8)
        assert [each.get()["name"] for each in seen] == ["total", "total"]
    @triton.jit
    def count_steps(out, end):
        for _ in tl.range(0, end, step=4): tl.store(out, tl.load(out) + 1)
    def test_a_kernel_runs_even_where_others_are_only_logged(gpu):
        count_steps[(1,)](out := torch.zeros(1, device="cuda"), 4)
        assert out.item() == 1
    def test_bad_bounds_outside_emulation(gpu):
        total[(1,)](torch.ones(7).cuda(), torch.zeros(1).cuda(), 8)
    def test_a_cpu_tensor_is_refused(gpu):
        with pytest.raises(ValueError, match="cpu tensor"): count_steps[(1,)](torch.zeros(1), 1)
    def test_a_thread(gpu):
        found = []
        thread = threading.Thread(target=lambda: found.append(summed(8)))
        thread.start(), thread.join()
        assert found == [12]
        assert [launch.kernel for launch in gpu.take_log().launches] == ["total"]

    @triton.jit
    def square(values, out, SIZE: tl.constexpr, DEPTH: tl.constexpr):
        rows, depths = tl.arange(0, SIZE), tl.arange(0, DEPTH)
        tile = tl.load(values + rows[:, None] * DEPTH + depths[None, :])
        tl.store(out + rows[:, None] * SIZE + rows[None, :], tl.dot(tile, tl.trans(tile)))
    def operands(): return torch.ones(16, 4096).half().cuda(), torch.zeros(16, 16).cuda()
    def test_an_autotuner_takes_what_fits(gpu):
        configs = [triton.Config({"DEPTH": depth}) for depth in (4096, 32, 16)]
        values, out = operands()
        triton.autotune(configs, key=[])(square)[(1,)](values, out, SIZE=16)
        assert out.unique().tolist() == [32]
    def test_bad_shared_memory(gpu): square[(1,)](*operands(), 16, 4096)
    def test_bad_kernel(gpu): summed(7)
    def test_bad_bounds(gpu):
        with gpu.emulating(): total[(1,)](torch.ones(7).cuda(), torch.zeros(1).cuda(), 8)
    @triton.jit
    def of_every_type(out, pair, flag, wide, real, nothing=None, LAST: tl.constexpr = 9):
        tl.store(out, pair[0] + tl.load(pair[1]))
        tl.store(out + 1, tl.where(flag, wide >> 32, LAST) + (real * 2).to(tl.int64))
    def test_arguments_reach_the_ptx(gpu):
        out, pair = torch.zeros(2).long().cuda(), (-5, torch.tensor([2]).cuda())
        with gpu.emulating(): of_every_type[(1,)](out, pair, real=1.5, wide=-7 << 32, flag=True)
        assert out.tolist() == [-3, -4] and "kernel-faults" in gpu.checks
    def test_a_product_of_integers(gpu):
        @triton.jit
        def square(small, out):
            places = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
            tl.store(out + places, tl.dot(tl.load(small + places), tl.load(small + places)))
        small, out = torch.full((32, 32), 3).char().cuda(), torch.zeros(32, 32).int().cuda()
        with gpu.emulating(): square[(1,)](small, out)
        assert out.unique().item() == 288 and "kernel-faults" in gpu.checks
    def test_the_sine_of_a_large_number_carries_between_words(gpu):
        @triton.jit
        def sine(out): tl.store(out, tl.sin(tl.load(out)))
        with gpu.emulating(): sine[(1,)](out := torch.full((1,), 1e9, device="cuda"))
        assert out.item() == pytest.approx(0.5458434) and "kernel-faults" in gpu.checks
    def test_a_grid_sized_by_its_registers_meets_at_a_barrier(gpu):
        @triton.jit
        def meet(count, out):
            tl.atomic_add(count, 1)
            while tl.atomic_add(count, 0) < tl.num_programs(0): pass
            tl.store(out + tl.program_id(0), tl.atomic_add(count, 0))
        count, out = torch.zeros(1).int().cuda(), torch.zeros(300).int().cuda()
        compiled = meet.warmup(count, out, grid=(1,))
        compiled._init_handles()
        assert 4 <= compiled.n_regs < 32  # the stand-in alone would say 32
        with gpu.emulating(): meet[(300,)](count, out, launch_cooperative_grid=True)
        assert out.unique().tolist() == [300]
    def test_bad_grid(gpu):
        out = torch.zeros(1, device="cuda")
        with gpu.emulating(): count_steps[(9000,)](out, 0, launch_cooperative_grid=True)
    def test_bad_instruction(gpu):
        @triton.jit
        def newer(out):
            one = tl.full((1,), 1, tl.int32)
            tl.store(out + tl.arange(0, 1), tl.inline_asm_elementwise(
                "{ .reg .pred p; elect.sync $0|p, $1; }", "=r,r", [one], tl.int32, True, 1))
        with gpu.emulating(): newer[(1,)](torch.zeros(1, dtype=torch.int32, device="cuda"))
    def test_bad_assembly(gpu):
        @triton.jit
        def local(out):
            one = tl.full((1,), 1, tl.int32)
            moved = tl.inline_asm_elementwise(
                "pmevent 1; mov.b32 $0, $1;", "=r,r", [one], tl.int32, False, 1)
            tl.store(out + tl.arange(0, 1), moved)
        local[(1,)](torch.zeros(1, dtype=torch.int32, device="cuda"))
"""


def bad_results(run):
    """The outcome and cause of the tests that should go wrong. All others must have passed."""
    results = {name.partition("[")[0]: result for name, result in run.results.items()}
    assert {r["outcome"] for name, r in run.results.items() if "bad" not in name} == {"passed"}
    return {
        name.removeprefix("test_bad_"): f"{r['outcome']}: {r['reason'] or r['finding']['summary']}"
        for name, r in results.items()
        if "bad" in name
    }


@pytest.fixture(params=[NEWEST, OLD])
def python(request):
    """The simulator leans on insides of torch and Triton, so the oldest of each is tried too."""
    return python_of(request.param)


def test_every_way_to_torch(run_pytest, write, python):
    write(TORCH)
    bad = bad_results(run_pytest("--guard-gpu=sim", "--guard-mode=reuse", python=python))
    assert bad["out_of_memory"].startswith("failed: OutOfMemoryError: CUDA out of memory.")
    for name in ("escape", "escape_while_emulating"):
        assert bad[name].startswith("error: Harness error: torch launched its own spin_kernel")
    assert bad["operation"].startswith("error: Harness error: the simulated GPU cannot run torch's")
    assert bad["product"] == "not_checked: the kernel cublasGemmEx is machine code only"
    assert bad["cublas_call"].endswith("the simulated GPU does not model cublasSaxpy_v2")
    assert bad["check_after_a_gap"] == bad["cublas_call"]
    assert bad["ranks"].endswith("does not model an NCCL communicator of several ranks")


def test_a_users_own_triton_kernels(run_pytest, write, python):
    write(TRITON)
    run = run_pytest("--guard-gpu=sim", "-m", "l4", "--guard-mode=reuse", python=python)
    bad = bad_results(run)
    assert run.results["test_emulated[l4]"]["evidence"] == "emulated"
    assert bad["shared_memory"].startswith("failed: launch audit: the GPU would refuse a kernel")
    assert bad["bounds_outside_emulation"].startswith("failed: kernel: total: out-of-bounds")
    assert bad["bounds"].startswith("failed: kernel: total: out-of-bounds access: 4 bytes at")
    assert bad["instruction"].startswith("failed: PTXASError")  # it came with Hopper
    assert "would refuse a cooperative launch of 9000 blocks" in bad["grid"]
    assert bad["kernel"].startswith("failed: CompilationError")
    assert bad["assembly"] == "not_checked: the PTX executor does not know `pmevent`, in local"


def test_the_cute_dsl_generates_nothing(run_pytest, write):
    write("""
        def test_it(seeded_randn):
            import cutlass.cute as cute
            @cute.jit
            def launcher(): pass
            launcher()
        def test_compiled(seeded_randn):
            import flashinfer
            flashinfer.rmsnorm(seeded_randn(4, 64), seeded_randn(64))
    """)
    run = run_pytest("--guard-gpu=sim", "--guard-mode=reuse", python=python_of(NEWEST))
    assert ["CuTe DSL" in result["reason"] for result in run.results.values()] == [True, True]
