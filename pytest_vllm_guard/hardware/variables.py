"""Chooses the environment variables under which vLLM and FlashInfer run on a GPU."""

from __future__ import annotations

import os
import sysconfig
from pathlib import Path

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.hardware.toolkit import Toolkit, find_toolkit

QUIET_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
"""With these, vLLM sends no usage statistics and listens on loopback alone."""


def prepend(variable: str, path: str | Path) -> str:
    return os.pathsep.join(filter(None, (str(path), os.environ.get(variable))))


def common_variables() -> dict[str, str]:
    return {
        **QUIET_VARIABLES,
        # With this, importing torch and vLLM leaves CUDA alone, so the fork server can fork.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        # FlashInfer runs ninja by name, and the environment may not have been activated.
        "PATH": prepend("PATH", sysconfig.get_path("scripts")),
    }


def real_variables(target: GpuTarget, toolkit: Toolkit | None) -> dict[str, str]:
    """On hardware FlashInfer compiles, caches and downloads as it would for a server."""
    defaults = {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # numbers the GPUs as NVML does
        "FLASHINFER_CUDA_ARCH_LIST": flashinfer_architecture(target),
    }
    variables = {name: os.environ.get(name, value) for name, value in defaults.items()}
    common = common_variables()
    if toolkit:  # some releases of vLLM turn FlashInfer off unless nvcc is on PATH
        variables["PATH"] = os.pathsep.join((common["PATH"], str(toolkit.nvcc.parent)))
    if toolkit and toolkit.from_wheels:
        variables["CUDA_HOME"] = str(toolkit.home)
    return {**common, **variables}


def toolkit_for(target: GpuTarget) -> Toolkit | None:
    """A real GPU can do without a compiler, if the kernels that it needs have been built."""
    try:
        return find_toolkit(target.capability)
    except SetupError:
        return None


def real_workspace() -> Path:
    return Path(os.environ.get("FLASHINFER_WORKSPACE_BASE") or Path.home()) / ".cache/flashinfer"


def flashinfer_architecture(target: GpuTarget) -> str:
    """Returns the architecture that FlashInfer would otherwise initialise CUDA to find.

    For 12.x, FlashInfer picks the suffix itself.
    """
    major, minor = target.capability
    return f"{major}.{minor}{'a' if 9 <= major <= 11 else ''}"


def is_batch_invariant() -> bool:
    return os.environ.get("VLLM_BATCH_INVARIANT", "0") != "0"
