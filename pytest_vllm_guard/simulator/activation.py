"""Puts a process on the simulated GPU. Each descendant Python imports this too, so it is small."""

from __future__ import annotations

import ctypes
import functools
import os
import sys

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.hardware.gpus import SIMULATED_CLASS_VARIABLE, GpuTarget
from pytest_vllm_guard.simulator.policy import is_simulating_a_command

_PARTS_IN_TORCH = ("torch.allocator:install", "torch.aten:install", "sources.kernel_builds:install")
# Each part of the simulator is installed when the library that it concerns has been imported.
_PARTS = {
    "torch": (*_PARTS_IN_TORCH, "libraries.cache_write:install"),
    "cutlass.cute": ("libraries.cute_dsl:install",),
    "flashinfer.jit.env": ("libraries.flashinfer_paths:install",),
    "triton": ("triton.launches:install",),
}
# A command's own tests may be of the cache write itself, so torch does not stand in for that.
_PARTS_OF_A_COMMAND = {
    **_PARTS,
    "torch": (*_PARTS_IN_TORCH, "torch.torch_work:install"),
    "flashinfer.jit.core": ("libraries.flashinfer_builds:install",),
}
_PARTS_OF_A_REHEARSAL = {
    "torch": tuple(
        f"{name}:install"
        for name in ("torch.allowance", "cuda.handles", "torch.operations", "ranks.collectives")
    ),
    "torch._inductor.runtime.triton_heuristics": ("triton.autotuner:install_in_inductor",),
    "torch.distributed._symmetric_memory": ("ranks.peers:install_in_torch",),
    "cuda.bindings.runtime": ("ranks.peers:install_in_cuda_python",),
    "cudnn": ("libraries.unbuilt:install_in_cudnn",),
    "cutlass.cute": ("libraries.unbuilt:install_in_cute_dsl",),
    "flashinfer": ("libraries.unbuilt:install_in_flashinfer",),
    "flashinfer.comm.trtllm_ar": ("ranks.peers:install_in_flashinfer",),
    "flashinfer.comm.trtllm_mnnvl_ar": ("ranks.peers:install_in_flashinfer",),
    "flashinfer.jit.env": ("libraries.flashinfer_paths:install",),
    "tilelang.jit": ("libraries.unbuilt:install_in_tilelang",),
    "triton": ("triton.triton_kernels:install",),
    "vllm.distributed.device_communicators.shm_broadcast": (
        "ranks.collectives:install_in_vllms_queues",
    ),
    "vllm.distributed.utils": ("ranks.collectives:install_in_vllms_sums",),
    "vllm.forward_context": ("torch.effort:install_in_forward_context",),
    "vllm.v1.worker.gpu_worker": (
        "torch.effort:install_in_worker",
        "torch.host_tensors:install_in_worker",
    ),
}
REHEARSAL_VARIABLE = "GUARD_SIMULATED_REHEARSAL"  # as in cuda/native/profile.h


def activate(gpu_class: str | GpuTarget) -> None:
    """From now on, this process and all that it starts see one simulated GPU of this class.

    Call it before torch is imported. It builds the simulator if that has not been done.
    """
    active = os.environ.get(SIMULATED_CLASS_VARIABLE)
    name = gpu_class if isinstance(gpu_class, str) else gpu_class.gpu_class
    if not active:
        _load_the_stand_in(gpu_class)
    elif active != name:
        raise SetupError(
            f"this process is already on a simulated {active}; use another one for {name}"
        )
    _install_parts()


def _load_the_stand_in(gpu: str | GpuTarget) -> None:
    from pytest_vllm_guard.hardware.profiles import PROFILES
    from pytest_vllm_guard.simulator.environment import simulated_variables

    if not isinstance(gpu, GpuTarget):
        if gpu not in PROFILES:
            raise SetupError(f"{gpu!r} is no GPU class; use one of {', '.join(PROFILES)}")
        gpu = PROFILES[gpu].simulated()
    if "torch" in sys.modules:
        raise SetupError("torch has already loaded CUDA's libraries; call activate() before that")
    os.environ.update(simulated_variables(gpu))
    # A library that is loaded later finds these symbols first, as it would under LD_PRELOAD.
    folder = os.environ["LD_LIBRARY_PATH"].partition(os.pathsep)[0]
    ctypes.CDLL(f"{folder}/libcuda.so.1", os.RTLD_GLOBAL)
    ctypes.CDLL(f"{folder}/libnvidia-ml.so.1")


@functools.cache
def _install_parts() -> None:
    import wrapt

    from pytest_vllm_guard.simulator.cuda import execution

    execution.follow_the_parent()
    downloads = "pytest_vllm_guard.hardware.kernel_downloads:attach"
    wrapt.register_post_import_hook(downloads, "flashinfer.jit.cubin_loader")
    chosen = _PARTS_OF_A_COMMAND if is_simulating_a_command() else _PARTS
    chosen = _PARTS_OF_A_REHEARSAL if REHEARSAL_VARIABLE in os.environ else chosen
    for library, parts in chosen.items():
        for part in parts:
            wrapt.register_post_import_hook(f"{__package__}.{part}", library)
