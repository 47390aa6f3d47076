"""The files that may have a kernel of vLLM's are found by its name."""

from pytest_vllm_guard.simulator.sources.files import files_for


def test_a_kernel_is_found_through_the_headers_that_lead_to_it(write, tmp_path):
    files = {
        "own.cu": "template <int N>\n__global__ void __launch_bounds__(32)\n    norm(int*) {}",
        "inner.cuh": "__global__ void norm(float*) {}",
        "moe/outer.h": '#include "../inner.cuh"',
        "moe/user.cu": '#include "outer.h"',
        "caller.cu": "__global__ void other() { norm(0); }",
        "longer.cu": "__global__ void rms_norm(int*) {}",
        "rocm/own.cu": "__global__ void norm(int*) {}",
    }
    for name, text in files.items():
        write(text, f"csrc/{name}")
    csrc = tmp_path / "csrc"
    assert files_for("norm", csrc) == [csrc / "own.cu", csrc / "moe/user.cu"]
