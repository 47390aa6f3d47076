"""Runs an emulated case again where chance may explain a wrong result, or hide one."""

from __future__ import annotations

from collections.abc import Callable

from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.kernels.gpu import Gpu
from pytest_vllm_guard.simulator.cuda.chance import ALL_BLOCKS, LARGE_WORD


def with_second_run(check: Callable[[], float | None], gpu: Gpu) -> float | None:
    __tracebackhide__ = True
    gpu.unwritten_reads.clear()
    earlier = len(gpu.emulations)
    try:
        share = check()
        if gpu.unwritten_reads:  # its NaN did not reach the output, but another value may
            _again(check, gpu, unwritten=LARGE_WORD)
    except CheckFailed as fault:
        was_emulated = any(gpu.emulations[earlier:]) and fault.check != "kernel"
        if was_emulated and gpu.chance.watched < ALL_BLOCKS and not gpu.unwritten_reads:
            try:
                _again(check, gpu, watched=ALL_BLOCKS)
            except CheckFailed as cause:
                if cause.check == "kernel":
                    raise cause from fault
        if was_emulated and gpu.unwritten_reads:
            raise fault.with_clue("unwritten", gpu.unwritten_reads[0]) from None
        raise
    return share


def _again(check: Callable[[], float | None], gpu: Gpu, **changes: int) -> None:
    __tracebackhide__ = True
    usual = gpu.chance
    gpu.chance = usual._replace(**changes)
    try:
        check()
    finally:
        gpu.chance = usual
