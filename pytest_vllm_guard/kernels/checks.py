"""Runs a case of any kernel family through the installed libraries, and makes every check."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
from collections.abc import Iterator
from typing import Any

import torch

from pytest_vllm_guard.core.errors import HarnessError, NoPtx, root_cause
from pytest_vllm_guard.core.findings import fail_with, raised_in
from pytest_vllm_guard.core.installed import is_installed
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.kernels.gpu import TOO_LITTLE_MEMORY, Gpu, audit_refusals
from pytest_vllm_guard.kernels.protocol import KernelCall, KernelCase, KernelFamily
from pytest_vllm_guard.kernels.registry import families, family_of
from pytest_vllm_guard.kernels.second_runs import with_second_run
from pytest_vllm_guard.kernels.symptoms import of_refused_run, with_clues
from pytest_vllm_guard.seams.signatures import recognising
from pytest_vllm_guard.simulator import contracts
from pytest_vllm_guard.simulator.cuda import execution, ledger, runtime

_LIBRARY_NAMES = {"vllm": "vLLM", "flashinfer": "FlashInfer"}
_NOT_EXECUTED = object()


def check_kernel(case: KernelCase, gpu: Gpu, budget: float) -> float | None:
    """Returns the largest error as a share of the tolerance, if any numbers were compared.

    A simulated GPU executes the kernels if that costs no more than `budget`.
    """
    __tracebackhide__ = True
    return with_second_run(lambda: _check_once(case, gpu, budget), gpu)


def _check_once(case: KernelCase, gpu: Gpu, budget: float) -> float | None:
    __tracebackhide__ = True
    family, call = _family_of(case), None
    try:
        with (
            _naming_causes(gpu),
            family.explaining_refusals(case),
            recognising(),
            _with_contracts(family, case, gpu),
        ):
            call = prepare(case, gpu)
            if call.has_plan:  # audit first, because a bad plan could crash the run
                _audit_plan(family, call, gpu)
            output = _run_simulated(call, gpu, budget) if gpu.simulated else call.run()
            gpu.synchronize()
    except (CheckFailed, HarnessError, NotChecked):
        raise
    except Exception as error:
        if (log := gpu.take_log()).refusals:
            raise of_refused_run(call, log, error) from error
        raise
    if output is _NOT_EXECUTED:
        return None
    gpu.checks.add("numbers")
    with _naming_causes(gpu):
        try:
            return call.compare(output)
        except CheckFailed as fault:
            raise with_clues(fault, family, "in_output", call, output) from None


@contextlib.contextmanager
def _with_contracts(family: KernelFamily, case: KernelCase, gpu: Gpu) -> Iterator[None]:
    __tracebackhide__ = True
    if not (gpu.simulated and (parts := family.adapter(case).contracts)):
        yield
        return
    ledger.take_unrun()
    try:
        with contracts.in_force(parts):
            yield
    finally:
        _note_unrun(gpu)


def _note_unrun(gpu: Gpu) -> bool:
    """Returns whether a contract stood for a launcher too, which has then launched nothing."""
    unrun = ledger.take_unrun()
    gpu.contracts.update(each.name for each in unrun if each.evidence == "contract")
    gpu.unchecked_launchers.update(listed := [e.name for e in unrun if e.evidence == "listed"])
    return bool(listed)


def _audit_plan(family: KernelFamily, call: KernelCall[Any], gpu: Gpu) -> None:
    __tracebackhide__ = True
    gpu.checks.add("plan")
    try:
        return call.audit_plan()
    except CheckFailed as fault:
        faults = [with_clues(fault, family, "in_plan", call)]
        is_understood = faults[0] is not fault
    # Its kernels would give wrong numbers, but its launches can still be audited.
    if is_understood and gpu.simulated:
        try:
            with contextlib.suppress(NotChecked):
                _run_simulated(call, gpu, budget=0)
        except HarnessError:
            raise
        except CheckFailed as later:
            faults.append(later)
        except Exception as error:
            faults.append(raised_in("run", error))
    raise fail_with(faults)


def prepare(case: KernelCase, gpu: Gpu) -> KernelCall[Any]:
    adapter = _family_of(case).adapter(case)
    if not is_installed(adapter.library):
        raise NotChecked(f"{_LIBRARY_NAMES.get(adapter.library, adapter.library)} is not installed")
    call: KernelCall[Any] = importlib.import_module(adapter.module).prepare(case, gpu)
    return call


def _family_of(case: KernelCase) -> KernelFamily:
    family = family_of(case)
    if family is None:
        known = ", ".join(each.case_type.__name__ for each in families())
        raise HarnessError(f"{type(case).__name__} is no kernel family's case; use {known}")
    return family


def _run_simulated(call: KernelCall[Any], gpu: Gpu, budget: float) -> Any:
    __tracebackhide__ = True
    planning = gpu.take_log()
    audit_refusals(planning)

    def run_and_audit() -> tuple[Any, bool]:
        __tracebackhide__ = True
        output, log = call.run(), gpu.take_log()
        if _note_unrun(gpu):
            audit_refusals(log)
            return output, log.asked_about_clusters
        gpu.checks.add("launches")
        audit_refusals(log)
        estimated = planning.estimated_occupancy + log.estimated_occupancy
        call.audit_launches(dataclasses.replace(log, estimated_occupancy=estimated))
        return output, log.asked_about_clusters

    def run_on_every_chip() -> Any:
        __tracebackhide__ = True
        output, asked_about_clusters = run_and_audit()
        if asked_about_clusters:
            # The answer picks the kernel and differs from chip to chip, so try the other extreme.
            with runtime.scarce_clusters():
                run_and_audit()
        return output

    if budget and call.emulation_cost <= budget:
        with contextlib.suppress(NoPtx), gpu.emulating():
            output = run_on_every_chip()
            gpu.synchronize()
            gpu.emulations.append(True)  # even if the library did all with torch's operations
            return output
        gpu.take_log()  # drops the log of a run that lacked some kernel's output
    with execution.skipping():
        run_on_every_chip()
    gpu.emulations.append(False)
    return _NOT_EXECUTED


@contextlib.contextmanager
def _naming_causes(gpu: Gpu) -> Iterator[None]:
    __tracebackhide__ = True
    try:
        yield
    except torch.OutOfMemoryError as error:  # a sweep's largest cases exceed a small GPU
        gpu.take_log()
        raise NotChecked(TOO_LITTLE_MEMORY) from error
    except Exception as error:
        if not type(error).__module__.startswith("triton.compiler"):
            raise
        reason = str(root_cause(error)).strip().rpartition("\n")[2]
        message = f"a Triton kernel does not compile: {reason}"
        raise CheckFailed("compilation", message, "triton", error=reason) from error
