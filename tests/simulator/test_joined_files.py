"""A module's kernels are compiled with their caller, and apart if that fails."""

import subprocess

import pytest

from pytest_vllm_guard.hardware.toolkit import find_toolkit
from pytest_vllm_guard.simulator.build.compilers import build_tools

HEADER = """
template <int N> __global__ void kernel() {}
template <int N> cudaError_t Dispatched() { kernel<N><<<1, 1>>>(); return cudaSuccess; }
"""
KERNELS = '#include "kernels.cuh"\ntemplate cudaError_t Dispatched<1>();\n'
CALLER = """
template <int N> cudaError_t Dispatched();
cudaError_t run(bool usual) { return usual ? Dispatched<1>() : Dispatched<2>(); }
"""
CLASH = "static const int limit = 1;\n"


@pytest.mark.parametrize("extra", ["", CLASH], ids=["together", "apart"])
def test_the_callers_object_has_just_the_kernels_that_were_asked_for(tmp_path, extra):
    (tmp_path / "kernels.cuh").write_text(HEADER)
    (tmp_path / "batch_decode_kernel.cu").write_text(KERNELS + extra)
    (tmp_path / "batch_decode.cu").write_text(CALLER + extra)
    (module := tmp_path / "module").mkdir()
    nvcc = build_tools(find_toolkit((9, 0))) / "nvcc"
    flags = ("--generate-dependencies-with-compile", "-gencode=arch=compute_90,code=sm_90")

    def symbols_of(name):
        files = ("-MF", "a.d", "-c", tmp_path / f"{name}.cu", "-o", module / f"{name}.o")
        subprocess.run([nvcc, *flags, *files], cwd=module, check=True)
        return subprocess.check_output(["nm", "-C", files[-1]], text=True)

    assert "Dispatched" not in symbols_of("batch_decode_kernel")
    symbols = symbols_of("batch_decode")
    assert "W cudaError Dispatched<1>()" in symbols
    assert "U cudaError Dispatched<1>()" not in symbols
    assert "U cudaError Dispatched<2>()" in symbols
    assert "kernels.cuh" in (module / "a.d").read_text()
    assert any("kernelILi1E" in each.read_text() for each in module.glob("*.resources"))
    assert len(list(module.glob("*.o"))) == (3 if extra else 2)
