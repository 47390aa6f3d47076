"""Records what each case launches, for compare_with_hardware.py. Run it with --guard-json.

On a real GPU the launches come from torch's profiler, and on a simulated one from its log.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from kernel_tests import SUITE_MARKS, sweeps
from pytest_vllm_guard.datatypes.cases import AttentionCase
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.kernels.attention.flashinfer_support import explaining_refusals
from pytest_vllm_guard.kernels.gpu import Gpu

pytestmark = SUITE_MARKS

_KERNELS = re.compile(r"(?:Batch|Single)?(?:Prefill|Decode)With\w*?Kernel|Merge\w*?Kernel")


def mixed_cases(gpu: GpuTarget, tier: str) -> list[AttentionCase]:
    chosen = (sweeps.paged_prefill, sweeps.cascade, sweeps.batch_decode, sweeps.single_decode)
    return [case for sweep in chosen for case in sweep(gpu, tier)]


@pytest.mark.guard_cases(cases=mixed_cases)
def test_launches(
    case: AttentionCase, gpu: Gpu, tmp_path: Path, record_property: Callable[[str, Any], None]
) -> None:
    from pytest_vllm_guard.kernels import checks

    with explaining_refusals(case):
        call = checks.prepare(case, gpu)
        gpu.take_log()
        call.run()
    launches = _profile(call.run, tmp_path) if not gpu.simulated else _read_log(gpu)
    named = [(_KERNELS.search(name), *shape) for name, *shape in launches]
    ours = [[match[0], *shape] for match, *shape in named if match]
    assert ours
    record_property("launches", ours)


def _read_log(gpu: Gpu) -> list[tuple[Any, ...]]:
    """A record would keep a tuple only as text."""
    return [(x.kernel, [*x.grid], [*x.block], x.shared_memory) for x in gpu.take_log().launches]


def _profile(run: Callable[[], object], folder: Path) -> list[tuple[Any, ...]]:
    import torch

    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    profile.export_chrome_trace(str(folder / "trace.json"))
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    kernels = sorted((e for e in events if e.get("cat") == "kernel"), key=lambda e: e["ts"])
    return [
        (e["name"], *(e["args"][key] for key in ("grid", "block", "shared memory")))
        for e in kernels
    ]
