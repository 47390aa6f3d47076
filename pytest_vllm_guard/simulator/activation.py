"""Puts a process on the simulated GPU. Each descendant Python imports this too, so it is small."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Iterator

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.hardware.gpus import SIMULATED_CLASS_VARIABLE, GpuTarget
from pytest_vllm_guard.simulator.policy import Policy, policy


def _parts(chosen: Policy) -> Iterator[tuple[str, str]]:
    """Yields each part of the simulator, after the seam whose module it waits for."""
    yield "simulator.prebuilt_folder", "libraries.flashinfer_paths:install"
    if chosen.allocator == "exact":
        yield "simulator.torch", "torch.allocator:install"
    elif chosen.allocator == "bounded":
        yield "simulator.torch", "torch.allocator:install_bounds"
    else:
        yield "simulator.torch", "torch.allowance:install"
    if chosen.torch_kernels == "replaced":
        yield "simulator.torch", "torch.aten:install"
    else:
        yield "simulator.torch", "cuda.handles:install"
        operations = "computed" if chosen.compute == "all" else "steered"
        yield "simulator.torch", f"torch.{operations}:install"
    if chosen.compute == "all":
        yield "simulator.torch", "sources.kernel_builds:install"
    else:
        yield "simulator.forward_context", "torch.effort:install_in_forward_context"
        yield "simulator.worker", "torch.effort:install_in_worker"
        yield "simulator.worker", "torch.host_tensors:install_in_worker"
    if chosen.foreign:
        yield "simulator.torch", "torch.torch_work:install"
        yield "simulator.bulk_builds", "libraries.flashinfer_paths:build_only_on_call"
    elif chosen.torch_kernels == "replaced":  # a foreign test may be of the cache write itself
        yield "simulator.torch", "libraries.cache_write:install"
    if chosen.weights == "dummy":
        yield "simulator.load_config", "libraries.dummy_weights:install"
    if chosen.contracts:
        yield "simulator.torch", "contracts:install"
        yield "contracts_products.humming_inputs", "libraries.humming:install"
    if chosen.libraries == "built":
        yield "simulator.cute_calls", "libraries.cute_dsl:install"
        yield "simulator.cute_builds", "libraries.cute_dsl:install_in_builds"
    else:
        yield "simulator.cudnn", "libraries.unbuilt:install_in_cudnn"
        yield "simulator.cute_calls", "libraries.unbuilt:install_in_cute_calls"
        yield "simulator.cute_builds", "libraries.unbuilt:install_in_cute_builds"
        yield "simulator.flashinfer_modules", "libraries.unbuilt:install_in_flashinfer"
        yield "simulator.tilelang", "libraries.unbuilt:install_in_tilelang"
    yield "triton.package", "triton.launches:install"
    if chosen.torch_kernels == "launched":
        yield "triton.inductors_tuner", "triton.autotuner:install_in_inductor"
    if chosen.ranks != "refused":
        yield "ranks.rendezvous", "ranks.peers:install_in_torch"
        yield "ranks.copy", "ranks.peers:install_in_cuda_python"
        yield "ranks.workspace", "ranks.peers:install_in_flashinfer"
        yield "ranks.multicast_buffer", "ranks.peers:install_in_mnnvl"
    if chosen.ranks == "absent":
        yield "ranks.operators", "ranks.collectives:install"
        yield "ranks.queues", "ranks.cluster:install_in_queues"
        yield "ranks.sums", "ranks.cluster:install_in_sums"
    elif chosen.ranks == "real":
        yield "ranks.operators", "ranks.groups:install"
        yield "ranks.operators", "ranks.moving:install"
        yield "ranks.operators", "ranks.writes:install"
        yield "ranks.spinning", "ranks.spinning:install"
        yield "ranks.custom_group", "contracts.all_reduces:install_in_vllm"
        yield "ranks.fused_group", "contracts.all_reduces:install_in_flashinfer"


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
    from pytest_vllm_guard.simulator.cuda import execution, log, runtime

    execution.follow_the_parent()
    seams.unfit_modules.tell = lambda error: runtime.gap(str(error), log.BROKEN_SEAM)
    if policy().graphs == "replayed":  # no memory is counted, so garbage may stay frozen
        seams.replace("simulator.thaw", lambda: None)
    seams.on_import("hardware.download", "pytest_vllm_guard.hardware.kernel_downloads:attach")
    for seam_id, part in _parts(policy()):
        seams.on_import(seam_id, f"{__package__}.{part}")
