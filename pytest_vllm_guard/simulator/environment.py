"""The variables that start a process on the simulated GPU."""

from __future__ import annotations

import importlib.util
import os
import sys
import uuid
from pathlib import Path

from pytest_vllm_guard.core.cache import cache_root, fingerprint
from pytest_vllm_guard.core.installed import versions
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.hardware.profiles import PROFILES, Profile
from pytest_vllm_guard.hardware.toolkit import find_toolkit
from pytest_vllm_guard.hardware.variables import common_variables, flashinfer_architecture, prepend
from pytest_vllm_guard.simulator.build.compilers import build_tools
from pytest_vllm_guard.simulator.build.stand_in import build_libraries

_NO_REPOSITORY = "file:///nonexistent/"


def count_variables(count: int) -> dict[str, str]:
    return {
        "GUARD_SIMULATED_COUNT": str(count),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count))),
    }


def simulator_variables(profile: Profile, libraries: Path) -> dict[str, str]:
    description = (  # in the order that native/profile.h reads
        *profile.capability,
        profile.multiprocessors,
        profile.shared_memory_kib << 10,
        profile.threads,
        profile.blocks,
        profile.memory_mib << 20,
        profile.names[0],
    )
    return {
        "GUARD_SIMULATED_GPU": " ".join(map(str, description)),
        "VLLM_GUARD_RUN": uuid.uuid4().hex,
        "LD_PRELOAD": prepend("LD_PRELOAD", libraries / "libcuda.so.1"),
        "LD_LIBRARY_PATH": prepend("LD_LIBRARY_PATH", libraries),
        **count_variables(1),
        # One allocation a tensor, so that an overrun is seen and new memory is untouched.
        "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
        "PYTORCH_CUDA_ALLOC_CONF": "",
        "PYTORCH_ALLOC_CONF": "",
        "TRITON_INTERPRET": "1",
        "TORCHDYNAMO_DISABLE": "1",
        "OMP_NUM_THREADS": "1",
    }


def simulated_variables(target: GpuTarget) -> dict[str, str]:
    """Builds the simulator if need be.

    Modules built for it would break a real server, so every cache is our own.
    """
    toolkit = find_toolkit(target.capability)
    tools, workspace, common = build_tools(toolkit), simulated_workspace(target), common_variables()
    return {
        **common,
        **simulator_variables(PROFILES[target.gpu_class], build_libraries(toolkit)),
        "PATH": os.pathsep.join((str(tools), common["PATH"])),
        "CUDA_HOME": str(toolkit.home),
        "FLASHINFER_CUDA_ARCH_LIST": flashinfer_architecture(target),
        "TORCH_CUDA_ARCH_LIST": "{}.{}".format(*target.capability),
        "FLASHINFER_WORKSPACE_BASE": str(workspace),
        "FLASHINFER_NVCC": str(tools / "nvcc"),
        "PYTORCH_NVCC": str(tools / "nvcc"),
        "FLASHINFER_NVCC_LAUNCHER": "",
        "FLASHINFER_EXTRA_LDFLAGS": f"-L{tools}",
        "FLASHINFER_NO_DOWNLOAD": "1",
        "FLASHINFER_CUBINS_REPOSITORY": _NO_REPOSITORY,  # some releases ignore NO_DOWNLOAD
        "VLLM_HAS_FLASHINFER_CUBIN": "1",  # choose as on a connected machine, without asking
        "VLLM_CACHE_ROOT": str(workspace / "vllm"),
        "TRITON_CACHE_DIR": str(workspace / "triton"),
        "TVM_FFI_CACHE_DIR": str(workspace.parent / "tvm-ffi"),
    }


def simulated_workspace(target: GpuTarget) -> Path:
    tools = build_tools(find_toolkit(target.capability))
    releases = map(versions().get, ("flashinfer-python", "torch"))
    # A checkout of FlashInfer has headers of its own, whatever version is installed.
    found = importlib.util.find_spec("flashinfer")
    checkout = [found.origin] if found and not str(found.origin).startswith(sys.prefix) else []
    stack = fingerprint(sys.prefix, tools, *releases, *checkout)
    return cache_root() / "modules" / stack / "sm{}{}".format(*target.capability)
