"""Chooses the environment variables that start a process on the simulated GPU."""

from __future__ import annotations

import dataclasses
import importlib.util
import json
import os
import sys
import uuid
from importlib import metadata
from pathlib import Path

from pytest_vllm_guard.core.cache import cache_root, fingerprint
from pytest_vllm_guard.core.installed import versions
from pytest_vllm_guard.hardware.gpus import (
    SIMULATED_CLASS_VARIABLE,
    SIMULATED_TARGET_VARIABLE,
    GpuTarget,
)
from pytest_vllm_guard.hardware.profiles import Profile, profile_of
from pytest_vllm_guard.hardware.toolkit import find_toolkit
from pytest_vllm_guard.hardware.variables import common_variables, flashinfer_architecture, prepend
from pytest_vllm_guard.simulator.build import repairs
from pytest_vllm_guard.simulator.build.compilers import build_tools
from pytest_vllm_guard.simulator.build.stand_in import build_libraries
from pytest_vllm_guard.simulator.cuda.execution import executor_variables
from pytest_vllm_guard.simulator.policy import Policy, policy

_REPLACED = "GUARD_SIMULATOR_REPLACED"


def count_variables(count: int) -> dict[str, str]:
    return {
        "GUARD_SIMULATED_COUNT": str(count),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count))),
    }


def stand_in_variables(profile: Profile, libraries: Path) -> dict[str, str]:
    description = (  # in the order that native/profile.h reads
        *profile.capability,
        profile.multiprocessors,
        profile.shared_memory_kib << 10,
        profile.threads,
        profile.blocks,
        int(profile.is_integrated),
        profile.memory_mib << 20,
        profile.names[0],
    )
    return {
        "GUARD_SIMULATED_GPU": " ".join(map(str, description)),
        "VLLM_GUARD_RUN": uuid.uuid4().hex,
        "LD_PRELOAD": prepend("LD_PRELOAD", libraries / "libcuda.so.1"),
        "LD_LIBRARY_PATH": prepend("LD_LIBRARY_PATH", libraries),
        **count_variables(1),
        "TRITON_INTERPRET": "0",  # the simulator compiles each kernel before it runs it
        "OMP_NUM_THREADS": "1",
    }


def simulated_variables(target: GpuTarget, chosen: Policy | None = None) -> dict[str, str]:
    """Returns the variables for this simulated GPU, and builds the simulator if need be.

    Modules built for it would break a real server, so every cache is our own. The policy is this
    process's, unless another is chosen.
    """
    toolkit = find_toolkit(target.capability)
    tools, workspace, common = build_tools(toolkit), simulated_workspace(target), common_variables()
    repairs.remove_garbled_sources(workspace)
    repairs.remove_outdated_recipes(workspace)
    addons = _shared_folder("tvm-ffi", "apache-tvm-ffi", "torch")
    repairs.remove_broken_libraries(addons)
    libraries = build_libraries(toolkit)
    variables = {
        **common,
        SIMULATED_CLASS_VARIABLE: target.gpu_class,
        SIMULATED_TARGET_VARIABLE: json.dumps(dataclasses.asdict(target)),
        "PYTHONPATH": prepend("PYTHONPATH", Path(__file__).with_name("startup")),
        **stand_in_variables(profile_of(target), libraries),
        "PATH": os.pathsep.join((str(tools), common["PATH"])),
        "CUDA_HOME": str(toolkit.home),
        "FLASHINFER_CUDA_ARCH_LIST": flashinfer_architecture(target),
        "TORCH_CUDA_ARCH_LIST": "{}.{}".format(*target.capability),
        "FLASHINFER_WORKSPACE_BASE": str(workspace),
        "FLASHINFER_NVCC": str(tools / "splitting_nvcc"),
        "PYTORCH_NVCC": str(tools / "nvcc"),
        "FLASHINFER_NVCC_LAUNCHER": "",
        "FLASHINFER_EXTRA_LDFLAGS": f"-L{tools}",
        "VLLM_HAS_FLASHINFER_CUBIN": "1",  # choose as on a connected machine, without asking
        "VLLM_CACHE_ROOT": str(workspace / "vllm"),
        "TRITON_CACHE_DIR": str(_shared_folder("triton-ptx", "triton")),
        "TRITON_LIBCUDA_PATH": str(libraries),
        # An older Triton links with -lcuda, and our tools have a library of that name.
        "LIBRARY_PATH": prepend("LIBRARY_PATH", tools),
        "TVM_FFI_CACHE_DIR": str(addons),
    }
    variables |= _variables_of(chosen or policy(), workspace, tools)
    outside = variables_outside()
    return {**variables, _REPLACED: json.dumps({name: outside.get(name) for name in variables})}


def _variables_of(chosen: Policy, workspace: Path, tools: Path) -> dict[str, str]:
    variables = chosen.variables()
    if chosen.execution == "from_the_start":
        variables |= executor_variables()
    if chosen.allocator == "exact":
        variables["PYTORCH_CUDA_ALLOC_CONF"] = variables["PYTORCH_ALLOC_CONF"] = "backend:native"
    if chosen.contracts:  # it takes minutes to compile, and vLLM avoids it for seeded requests
        variables["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    if chosen.torch_kernels == "replaced":
        return variables | {
            "TORCHDYNAMO_DISABLE": "1",
            "DG_JIT_CACHE_DIR": str(workspace / "deep_gemm"),
            "DG_JIT_NVCC_COMPILER": str(tools / "ptx_nvcc"),
        }
    caches = workspace / "rehearsal"  # their "cubins" are no machine code
    return variables | {
        "DG_JIT_CACHE_DIR": str(caches / "deep_gemm"),
        "DG_JIT_NVCC_COMPILER": str(tools / "naming_nvcc"),
        "TILELANG_CACHE_DIR": str(caches / "tilelang"),
        "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "VLLM_CACHE_ROOT": str(caches / "vllm"),
    }


def variables_outside() -> dict[str, str]:
    """Returns this process's variables as they would be off the simulated GPU."""
    variables = dict(os.environ)
    replaced = json.loads(variables.pop(_REPLACED, "{}"))
    return {name: value for name, value in (variables | replaced).items() if value is not None}


def _shared_folder(name: str, *packages: str) -> Path:
    """Any environment that has these releases of the packages may use what is built there."""
    releases = [found and found.version for found in map(_distribution, packages)]
    return cache_root() / "modules" / f"{name}-{fingerprint(releases)}"


def _distribution(package: str) -> metadata.Distribution | None:
    return next(iter(metadata.distributions(name=package)), None)


def simulated_workspace(target: GpuTarget) -> Path:
    tools = build_tools(find_toolkit(target.capability))
    releases = map(versions().get, ("flashinfer-python", "torch"))
    # A checkout of FlashInfer has headers of its own, whatever version is installed.
    found = importlib.util.find_spec("flashinfer")
    checkout = [found.origin] if found and not str(found.origin).startswith(sys.prefix) else []
    stack = fingerprint(sys.prefix, tools, *releases, *checkout)
    return cache_root() / "modules" / stack / "sm{}{}".format(*target.capability)
