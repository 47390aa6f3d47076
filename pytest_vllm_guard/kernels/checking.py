"""Joins adapters to oracles: runs a case through the installed libraries, and judges it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from pytest_vllm_guard.core.errors import CheckFailed, HarnessError, NoPtx, NotChecked
from pytest_vllm_guard.core.installed import is_installed
from pytest_vllm_guard.core.probing import recognising
from pytest_vllm_guard.kernels.attention import reference
from pytest_vllm_guard.kernels.attention.case import AttentionCase
from pytest_vllm_guard.kernels.attention.flashinfer_support import explaining_refusals
from pytest_vllm_guard.kernels.attention.inputs import Attended, PlannedCall
from pytest_vllm_guard.kernels.attention.launch_audit import audit_launches, audit_refusals
from pytest_vllm_guard.kernels.attention.plan_audit import audit_plan
from pytest_vllm_guard.kernels.gpu import Gpu
from pytest_vllm_guard.simulator.build.compilers import explain_build_failure
from pytest_vllm_guard.simulator.cuda import runtime


def check_attention(case: AttentionCase, gpu: Gpu, budget: float) -> float | None:
    """Returns the largest error as a share of the tolerance, if any numbers were compared.

    A simulated GPU executes the kernels if the case's work is within `budget`.
    """
    __tracebackhide__ = True
    with explaining_refusals(case), recognising():
        call = plan(case, gpu)
        # Before the run, which a bad plan could take down with it.
        for each in call.plans:
            audit_plan(call.inputs.case, each)
        attended = _run_simulated(call, gpu, budget) if gpu.simulated else call.run()
        gpu.synchronize()
    return None if attended is None else _compare(call, attended, gpu)


def _run_simulated(call: PlannedCall, gpu: Gpu, budget: float) -> Attended | None:
    """None where no kernel was executed."""
    __tracebackhide__ = True
    is_executable = not any(each.is_prebuilt for each in call.plans)
    if is_executable and call.inputs.case.work * call.slowness <= budget:
        with contextlib.suppress(NoPtx), gpu.emulating():
            attended = call.run()
            _audit_simulated_run(call, gpu)
            return attended
        gpu.take_log()  # of a run that went on without some kernel's output
    call.run()
    _audit_simulated_run(call, gpu)
    gpu.emulations.append(False)
    return None


def _compare(call: PlannedCall, attended: Attended, gpu: Gpu) -> float:
    __tracebackhide__ = True
    inputs = call.inputs
    allowed = reference.tolerance(inputs.output_dtype, call.multiplies_in_fp8)
    given = [tensor for tensor in attended if tensor is not None]
    with gpu.direct(inputs.query, inputs.keys, inputs.values, *given) as tensors:
        query, keys, values, output, *sums = tensors
        return reference.compare(inputs.case, query, keys, values, output, allowed, *sums)


def plan(case: AttentionCase, gpu: Gpu) -> PlannedCall:
    if case.api != "vllm":
        from pytest_vllm_guard.kernels.attention import flashinfer_calls

        return flashinfer_calls.plan(case, gpu)
    if not is_installed("vllm"):
        raise NotChecked("vLLM is not installed")
    from pytest_vllm_guard.kernels.attention import vllm_calls

    return vllm_calls.plan(case, gpu)


def _audit_simulated_run(call: PlannedCall, gpu: Gpu) -> None:
    log = gpu.take_log()
    audit_launches(call.inputs.case, call.plans, log)
    if log.asked_about_clusters:
        # The answer picks the kernel and differs from chip to chip, so try the other extreme too.
        runtime.set_scarce_clusters(True)
        try:
            call.run()
        finally:
            runtime.set_scarce_clusters(False)
        audit_launches(call.inputs.case, call.plans, gpu.take_log())


@contextlib.contextmanager
def watching(gpu: Gpu) -> Iterator[None]:
    """Around any GPU test: pins a late fault on it, and tells our gaps from its failures."""
    __tracebackhide__ = True
    try:
        yield
        gpu.synchronize()
        gpu.release_memory()
    except (CheckFailed, HarnessError, NotChecked):
        with contextlib.suppress(HarnessError):
            gpu.take_log()
        raise
    except Exception as error:
        log = gpu.take_log()
        # Without its caching allocator, as on a simulated GPU, torch passes CUDA's own error on.
        if isinstance(error, torch.OutOfMemoryError) or "CUDA error: out of memory" in str(error):
            raise NotChecked("the GPU has too little free memory for this case") from error
        if gpu.simulated and "Ninja build failed" in str(error):
            raise HarnessError(explain_build_failure(str(error))) from error
        audit_refusals(log)
        raise
    audit_refusals(gpu.take_log())
