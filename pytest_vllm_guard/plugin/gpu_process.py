"""Starts CUDA in a test process, and tells when a process can no longer be forked for that."""

from __future__ import annotations

import ctypes
import os
import sys

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.hardware.targets import SIMULATE_INSTEAD
from pytest_vllm_guard.simulator.cuda import log, runtime

_CUDA_ERROR_NOT_INITIALIZED = 3


def start(target: GpuTarget) -> None:
    """Readies this process for tests on the GPU, or raises SetupError."""
    import torch

    if target.simulated:
        runtime.allow_forks(False)  # a test's own fork is refused, as on a real GPU
    try:
        torch.ones(1, device="cuda").item()
    except (AssertionError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0]
        remedy = (
            "install a CUDA build of torch"
            if target.simulated
            else f"mend it, or {SIMULATE_INSTEAD}"
        )
        raise SetupError(f"torch cannot use the {target} ({reason}); {remedy}") from error
    name = torch.cuda.get_device_name(0)
    if _card_of(name) != _card_of(target.name):
        raise SetupError(
            f"NVML's first GPU is an {target.name} but CUDA's is an {name}; "
            "set CUDA_DEVICE_ORDER=PCI_BUS_ID, and choose one in CUDA_VISIBLE_DEVICES"
        )
    if target.simulated:
        log.start_afresh()  # libraries probe for features as they are imported


def _card_of(device_name: str) -> str:
    """NVML and CUDA each make up the rest of a MIG slice's name."""
    return device_name.partition(" MIG")[0]


def fork_hazard() -> str | None:
    """Says why CUDA cannot work here, if it was started before the fork. Call it in the child."""
    spoiled = sys.modules.get("torch") and seams.get("simulator.bad_fork")()
    return "an import initialised CUDA" if spoiled or _driver_is_initialised() else None


def _driver_is_initialised() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    if hasattr(driver, "guard_take_log"):
        return False
    # In a fork of a process that used it, cuInit fails with this; otherwise it starts the driver.
    return bool(driver.cuInit(0) == _CUDA_ERROR_NOT_INITIALIZED)
