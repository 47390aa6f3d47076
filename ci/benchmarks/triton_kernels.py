"""Measures Triton's kernels on the PTX executor, beside Triton's interpreter.

    $(ci/stack vllm) -m ci.benchmarks.triton_kernels

The GPU is a simulated A100, for which the PTX executor knows every instruction of these kernels.
"""

from __future__ import annotations

import contextlib
import sys
import time

from ci.benchmarks.costs import report
from pytest_vllm_guard.datatypes.cases import AttentionCase
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.kernels.mla import MlaCase
from pytest_vllm_guard.kernels.moe import MoeCase
from pytest_vllm_guard.kernels.protocol import KernelCase
from pytest_vllm_guard.kernels.recurrent import RecurrentCase
from pytest_vllm_guard.kernels.sampling import SamplingCase
from pytest_vllm_guard.simulator import activate

CASES: dict[str, KernelCase] = {
    "attention": AttentionCase("vllm", "triton", (33, 1), (161, 400)),
    "MLA": MlaCase("TRITON_MLA", (1, 1, 1), (17, 64, 700), 16),
    "delta net": RecurrentCase("gdn", ((130, 5), (2,)), dtype="fp16", backend="triton"),
    "experts": MoeCase("given", 21),
    "rejection sampler": SamplingCase("rejection", 100, 1001, drafts=2),
}


def seconds(case: KernelCase, interprets: bool) -> float:
    """Times the whole call, with its inputs. The first of three rounds compiles."""
    from pytest_vllm_guard.kernels import checks
    from pytest_vllm_guard.kernels.gpu import Gpu

    gpu, times = Gpu(PROFILES["a100"].simulated()), []
    call = checks.prepare(case, gpu)
    from pytest_vllm_guard.simulator.triton import launches

    chosen = launches.interpreting() if interprets else contextlib.nullcontext()
    with gpu.emulating(threads=1), chosen:
        for _ in range(3):
            started, output = time.perf_counter(), call.run()
            times.append(time.perf_counter() - started)
    call.compare(output)
    return min(times)


def main() -> int:
    activate("a100")
    met = []
    for name, case in CASES.items():
        executed, interpreted = seconds(case, interprets=False), seconds(case, interprets=True)
        what = f"{name}: {executed:.3f} s from PTX, {interpreted:.3f} s interpreted; the gain"
        met.append(report(what, interpreted / executed, low=1))
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
