"""Runs an emulated case again where chance may explain a wrong result, or hide one."""

from __future__ import annotations

from collections.abc import Callable

from pytest_vllm_guard.core.findings import fail_with
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.kernels.gpu import Gpu
from pytest_vllm_guard.simulator.cuda.chance import ALL_BLOCKS, IN_STEP, LARGE_WORD

Check = Callable[[], float | None]
_OF_CHANCE = ("kernel.race", "kernel.unwritten")


def with_second_run(check: Check, gpu: Gpu) -> float | None:
    __tracebackhide__ = True
    gpu.unwritten_reads.clear()
    earlier = len(gpu.emulations)
    try:
        share = check()
    except CheckFailed as fault:
        if not any(gpu.emulations[earlier:]):
            raise
        raise _explained(fault, check, gpu) from fault.__cause__
    # Its NaN did not reach the output, but another value may.
    if gpu.unwritten_reads and (hidden := _fault_with(check, gpu, unwritten=LARGE_WORD)):
        raise hidden.with_clue("unwritten", gpu.unwritten_reads[0])
    return share


def _explained(fault: CheckFailed, check: Check, gpu: Gpu) -> CheckFailed:
    if _code(fault) not in _OF_CHANCE and gpu.chance.watched < ALL_BLOCKS:
        cause = _fault_with(check, gpu, watched=ALL_BLOCKS)
        fault = cause if cause and _code(cause) in _OF_CHANCE else fault
    if _code(fault) == "kernel.race":  # it must not hide another fault
        other = _fault_with(check, gpu, seed=IN_STEP, watched=0)
        return fail_with([fault, other]) if other else fault
    return fault.with_clue("unwritten", gpu.unwritten_reads[0]) if gpu.unwritten_reads else fault


def _code(fault: CheckFailed) -> str:
    return fault.symptoms[0].code


def _fault_with(check: Check, gpu: Gpu, **changes: int) -> CheckFailed | None:
    usual = gpu.chance
    gpu.chance = usual._replace(**changes)
    try:
        check()
    except CheckFailed as fault:
        return fault
    except NotChecked:
        pass  # the first run's result stands
    finally:
        gpu.chance = usual
    return None
