"""The stand-in runtime, through small CUDA programs and torch, as users' own tests meet it."""

import re
import subprocess

import pytest

from pytest_vllm_guard.core.toml import read_toml
from pytest_vllm_guard.hardware.toolkit import find_toolkit
from pytest_vllm_guard.simulator.build.compilers import explain_build_failure
from pytest_vllm_guard.simulator.build.stand_in import CXX_FLAGS, NATIVE
from pytest_vllm_guard.simulator.build.stubs import TABLE

NVML = "libnvidia-ml.so.1"
KERNELS = """
    #include <cuda.h>
    #include <cuda_runtime.h>
    __global__ void kernel() {}
    extern "C" int launch(int blocks_y, int threads, int shared, int opt_in) {
      if (opt_in) cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared);
      kernel<<<dim3(1, blocks_y), threads, shared>>>();
      return 0;
    }
    extern "C" int overrun(void* device) {
      static char bytes[64];
      return cudaMemcpy(device, bytes, sizeof bytes, cudaMemcpyHostToDevice);
    }
    __global__ void count(int* out) { out[threadIdx.x] = threadIdx.x; }
    __global__ void unusual() { asm volatile("pmevent 1;"); }
    extern "C" void launch_count(int* out, int threads) { count<<<1, threads>>>(out); }
    extern "C" void launch_unusual() { unusual<<<1, 1>>>(); }
    extern "C" int launch_cluster(unsigned blocks, unsigned size) {
      cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
      cluster.val.clusterDim = {size, 1, 1};
      const cudaLaunchConfig_t config = {blocks, 32, 0, nullptr, &cluster, 1};
      return cudaLaunchKernelEx(&config, kernel);
    }
    extern "C" int encode(void* address, int rank, int box, int stride, int step, int swizzle) {
      CUtensorMap map;
      const cuuint64_t sizes[] = {64, 64}, strides[] = {cuuint64_t(stride)};
      const cuuint32_t boxes[] = {cuuint32_t(box), 8}, steps[] = {1, cuuint32_t(step)};
      return cuTensorMapEncodeTiled(&map, {}, rank, address, sizes, strides, boxes, steps,
                                    {}, CUtensorMapSwizzle(swizzle), {}, {});
    }
    extern "C" int describe(int is_known, int* out) {
      cudaFuncAttributes a = {};
      is_known ? cudaFuncGetAttributes(&a, count) : cudaFuncGetAttributes(&a, kernel);
      out[0] = a.ptxVersion, out[1] = a.maxThreadsPerBlock, out[2] = a.maxDynamicSharedSizeBytes;
      return 0;
    }
    extern "C" int make_graph() {
      cudaGraph_t graph;
      return cudaGraphCreate(&graph, 0);
    }
"""


@pytest.fixture
def kernels(write, tmp_path):
    """A library that ignores every status, as some launchers do."""
    toolkit = find_toolkit((10, 0))
    options = ["-shared", "-Xcompiler=-fPIC", "-cudart=none", "-o", tmp_path / "kernels.so"]
    options += ["--no-compress", "-arch=sm_80"]
    subprocess.run([toolkit.nvcc, *options, write(KERNELS, "kernels.cu")], check=True)


def summaries(run):
    return {name: (r["finding"] or {}).get("summary") for name, r in run.results.items()}


def test_the_native_code_compiles_without_warnings():
    headers = find_toolkit((10, 0)).home / "include"
    strict = ["-Wall", "-Wextra", "-Werror", "-fsyntax-only", "-isystem", headers]
    subprocess.run(["c++", *CXX_FLAGS, *strict, *NATIVE.glob("*.cpp")], check=True)


@pytest.mark.usefixtures("kernels")
def test_what_a_gpu_would_refuse_fails_the_test(run_pytest, write):
    write("""
        import ctypes, pytest
        @pytest.fixture
        def library():
            ctypes.CDLL("./kernels.so", ctypes.RTLD_GLOBAL)
            return ctypes.CDLL(None)
        def test_fits(gpu, library):
            library.launch(65535, 1024, 99 << 10, True)
            (launch,) = gpu.take_log().launches
            assert (launch.grid, launch.block) == ((1, 65535, 1), (1024, 1, 1))
        def test_grid(gpu, library): library.launch(65536, 32, 0, False)
        def test_block(gpu, library): library.launch(1, 1025, 0, False)
        def test_no_opt_in(gpu, library): library.launch(1, 32, 49 << 10, False)
        def test_large_shared(gpu, library): library.launch(1, 32, 100 << 10, True)
        def test_copy(gpu, library, seeded_randn):
            tensor = seeded_randn(8)
            library.overrun(ctypes.c_void_p(tensor.data_ptr()))
        def test_memset(gpu, library, workspace):
            library.cudaMemset(ctypes.c_void_p(workspace.data_ptr() + 1), 0, len(workspace))
        def test_free(gpu, library): library.cudaFree(ctypes.c_void_p(256))
        @pytest.mark.parametrize("blocks, size", [(16, 8), (16, 16), (9, 2)])
        def test_cluster(gpu, library, blocks, size): library.launch_cluster(blocks, size)
        RIGHT = {"address": 256, "rank": 2, "box": 64, "stride": 64, "step": 8, "swizzle": 2}
        MAPS = {"right": {}, "address": {"address": 264}, "rank": {"rank": 0}, "box": {"box": 272},
                "stride": {"stride": 72}, "row": {"box": 24}, "swizzle": {"swizzle": 1},
                "step of 0": {"step": 0}, "step of 9": {"step": 9}}
        @pytest.mark.parametrize("name", MAPS)
        def test_map(gpu, library, name): library.encode(*(RIGHT | MAPS[name]).values())
        @pytest.mark.parametrize("is_known", [1, 0])
        def test_attributes(gpu, library, is_known):
            library.describe(is_known, found := (ctypes.c_int * 3)())
            assert list(found) == [80, 512, 47 << 10]  # the PTX is of its own architecture
        def test_unmodelled(gpu, library): library.make_graph()
        def test_host_dereference(workspace): ctypes.string_at(workspace.data_ptr(), 1)
    """)
    write("_Z5countPi 128 1024", "kernels.resources")
    run = run_pytest("--guard-gpu=sim", "-m", "l4 or b200")
    found = summaries(run)
    assert found["test_attributes[l4-1]"] is found["test_attributes[b200-1]"] is None
    assert "does not model the attributes of a prebuilt kernel" in found["test_attributes[l4-0]"]
    assert found["test_fits[l4]"] is None
    assert "refuse a grid of 1x65536x1 blocks" in found["test_grid[l4]"]
    assert "refuse a block of 1025x1x1 threads" in found["test_block[l4]"]
    assert "where the kernel's limit is 49152" in found["test_no_opt_in[l4]"]
    assert "where the GPU's limit is 101376" in found["test_large_shared[l4]"]
    assert found["test_large_shared[b200]"] is None
    assert "a copy of 64 bytes overruns" in found["test_copy[l4]"]
    assert "a memset of 413138944 bytes overruns" in found["test_memset[l4]"]
    assert "not allocated is freed" in found["test_free[l4]"]
    assert found["test_cluster[b200-16-8]"] is None
    assert "a cluster of 16x1x1 in a grid of 16x1x1" in found["test_cluster[b200-16-16]"]
    assert "a cluster of 2x1x1 in a grid of 9x1x1" in found["test_cluster[b200-9-2]"]
    assert found["test_map[b200-right]"] is None
    for name in ("address", "rank", "box", "stride", "row", "swizzle", "step of 0", "step of 9"):
        assert re.search(f"refuse a tensor map .*{name}", found[f"test_map[b200-{name}]"])
    assert "SIGSEGV" in found["test_host_dereference[l4]"]
    unmodelled = run.results["test_unmodelled[l4]"]
    assert (unmodelled["outcome"], unmodelled["evidence"]) == ("error", None)
    assert "does not model cudaGraphCreate" in found["test_unmodelled[l4]"]


@pytest.mark.usefixtures("kernels")
def test_a_users_own_kernel_is_executed_on_request(run_pytest, write):
    write("""
        import ctypes, pytest, torch
        def counted(threads):
            out = torch.zeros(4, dtype=torch.int32, device="cuda")
            ctypes.CDLL("./kernels.so").launch_count(ctypes.c_void_p(out.data_ptr()), threads)
            return out.tolist()
        def test_unasked(gpu): assert counted(4) == [0] * 4
        def test_right(gpu):
            with gpu.emulating(): assert counted(4) == [0, 1, 2, 3]
        def test_stray(gpu):
            with gpu.emulating(): assert counted(5) == [0, 1, 2, 3]
        def test_unknown(gpu):
            with gpu.emulating(): ctypes.CDLL("./kernels.so").launch_unusual()
        def test_no_kernel(gpu):
            with gpu.emulating(): assert torch.ones(1, device="cuda").item() == 1
    """)
    run = run_pytest("--guard-gpu=sim", "--guard-mode=reuse")
    assert [(r["outcome"], r["evidence"]) for r in run.results.values()] == [
        ("passed", "host-only"),
        ("passed", "emulated"),
        ("failed", "emulated"),
        ("not_checked", None),
        ("passed", "host-only"),
    ]
    assert summaries(run)["test_stray[b200]"].startswith(
        "kernel: count: out-of-bounds access: 4 bytes at offset 16 of an allocation of 16 bytes, "
        "in block (0, 0, 0), warp 0, at `st.global"
    )
    assert "1 case: the PTX executor does not know `pmevent`" in run.output
    assert [r["checks"] for r in run.results.values()][:2] == [
        ["refusals"],
        ["refusals", "kernel-faults", "races"],
    ]

    without = run_pytest("--guard-gpu=sim", "--guard-emulate=0", "-k", "right or stray")
    assert set(without.outcomes.values()) == {"not_checked"}
    assert "--guard-emulate is 0" in without.output


@pytest.mark.usefixtures("kernels")
def test_a_childs_kernels_and_faults_belong_to_its_test(run_pytest, write):
    write("""
        import subprocess, sys
        def child(code, *flags):
            start = "import ctypes, torch; kernels = ctypes.CDLL('./kernels.so'); "
            return subprocess.check_output([sys.executable, *flags, "-c", start + code], text=True)
        COUNT = ("out = torch.arange(4, dtype=torch.int32, device='cuda') * 0; "
                 "kernels.launch_count(ctypes.c_void_p(out.data_ptr()), {}); print(out.tolist())")
        def test_right(gpu):
            with gpu.emulating(): assert child(COUNT.format(4)) == "[0, 1, 2, 3]\\n"
        def test_stray(gpu):
            with gpu.emulating(): child(COUNT.format(5))
        def test_refused(gpu): child("kernels.launch(1, 1025, 0, 0)")
        def test_without_our_python(gpu):
            assert child("print(torch.ones(1, device='cuda').item())", "-I") == "1.0\\n"
    """)
    run = run_pytest("--guard-gpu=sim")
    assert list(run.outcomes.values()) == ["passed", "failed", "failed", "error"]
    _, stray, refused, escaped = summaries(run).values()
    assert "count: out-of-bounds access" in stray
    assert "refuse a block of 1025x1x1 threads" in refused
    assert escaped.startswith("Harness error: torch launched its own vectorized_elementwise_kernel")


def test_torch_and_the_fixtures_work_on_a_simulated_gpu(run_pytest, write, tmp_path):
    write("""
        import os, unittest, pytest, torch
        pytestmark = pytest.mark.rtx3060
        def test_device(gpu):
            properties = torch.cuda.get_device_properties(gpu.device)
            assert (properties.major, properties.minor) == (8, 6)
            assert properties.multi_processor_count == 28
            assert gpu.simulated and not gpu.runs_kernels
        def test_operations(gpu):
            numbers = torch.arange(6, device="cuda")
            numbers[2:] *= 2
            assert numbers.is_cuda and numbers.cumsum(0).tolist() == [0, 1, 5, 11, 19, 29]
            assert torch.zeros_like(numbers).sum().item() == 0
        @pytest.mark.parametrize("again", [0, 1])
        def test_seeded(seeded_randn, again, record_property):
            record_property("drawn", seeded_randn(3).tolist())
        def test_large_buffers_take_no_memory(gpu):
            assert gpu.workspace(11 << 10)[-1].item() == 0
        def test_a_fork_is_refused_as_on_hardware():
            if os.fork() == 0: os._exit(torch.cuda._is_in_bad_fork())
            assert os.wait()[1] != 0
        class Old(unittest.TestCase):
            def test_unittest(self): self.assertIn("3060", torch.cuda.get_device_name())
    """)
    run = run_pytest("--guard-gpu=sim", "-v", "--junitxml=junit.xml")
    assert run.status == 0
    results = run.results
    assert {result["evidence"] for result in results.values()} == {"host-only"}
    first, second = (results[f"test_seeded[rtx3060-{n}]"]["properties"]["drawn"] for n in (0, 1))
    assert first == second
    assert "PASSED (host-only)" in run.output
    junit = (tmp_path / "junit.xml").read_text()
    assert junit.count('name="guard_evidence" value="host-only"') == len(results)
    assert "RTX 3060 (SIMULATED)" in junit


def test_the_table_lists_exactly_the_calls_that_are_modelled(libraries):
    def strong_symbols(name):
        listing = subprocess.check_output(["nm", "-D", libraries / name], text=True)
        return set(re.findall(r" T ((?:__)?(?:cu|nvml|nccl)\w+?)(?:_v\d)?$", listing, re.MULTILINE))

    listed = [name for part in read_toml(TABLE).values() for each in part.values() for name in each]
    assert sorted(listed) == sorted({*strong_symbols("libcuda.so.1"), *strong_symbols(NVML)})


def test_a_missing_header_comes_with_its_remedy():
    log = "FAILED: a.o\nfill.h:52:10: fatal error: curand_kernel.h: No such file or directory"
    assert explain_build_failure(log).endswith("curand_kernel.h; run: pip install nvidia-curand")
