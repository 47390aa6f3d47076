"""Gathers all that went wrong in a kernel's call, so that a known bug cannot hide another fault."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
from typing import Any

import torch

from pytest_vllm_guard.core.errors import HarnessError
from pytest_vllm_guard.core.findings import fail_with, raised_in
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.kernels.protocol import KernelCall, KernelFamily
from pytest_vllm_guard.simulator.cuda.log import DeviceLog, refusal_of


def with_clues(
    failure: CheckFailed, family: KernelFamily, finder: str, *arguments: Any
) -> CheckFailed:
    """Adds what `finder` says in the family's module `mistakes`, which a family need not have."""
    module = f"{__package__}.{family.name}.mistakes"
    if importlib.util.find_spec(module):
        with contextlib.suppress(torch.OutOfMemoryError):  # the failure stands without them
            for code, words in getattr(importlib.import_module(module), finder)(*arguments):
                failure = failure.with_clue(code, words)
    return failure


def of_refused_run(call: KernelCall[Any] | None, log: DeviceLog, error: Exception) -> CheckFailed:
    """Lists every refusal, the error that the library made of it, and any fault of the launches."""
    faults = [refusal_of(each) for each in log.refusals]
    faults.append(raised_in("run", error))
    if call is not None:
        try:
            call.audit_launches(log)
        except CheckFailed as fault:
            faults.append(fault)
        except (HarnessError, NotChecked):
            pass  # the refusal stands, whatever the audit cannot follow
    return fail_with(faults)
