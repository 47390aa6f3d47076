"""Decides which GPUs a run and each of its tests use."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass
from typing import Any

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.hardware.machine import Machine, inspect_machine
from pytest_vllm_guard.hardware.profiles import PROFILES

GPU_OPTION: dict[str, Any] = {
    "choices": ("auto", "real", "sim"),
    "default": "auto",
    "help": "auto (default) simulates only on a machine with no NVIDIA device",
}
"""This defines --guard-gpu, for pytest and for our commands."""
SIMULATE_INSTEAD = "pass --guard-gpu=sim to use a simulated GPU"


@dataclass(frozen=True)
class Targets:
    asked: Set[str]
    """These are the GPU classes and generations that -m names."""
    real: GpuTarget | None
    """This is the GPU to use, or None to simulate one."""
    default_class: str = "b200"

    def for_test(self, marked: Set[str]) -> list[GpuTarget]:
        """Returns the GPUs for a test with these hardware markers. With none, any GPU will do."""
        if self.real:
            return [self.real]
        everything = [profile.simulated() for profile in PROFILES.values()]
        allowed = [gpu for gpu in everything if not marked or gpu.markers & marked]
        if wanted := [gpu for gpu in allowed if gpu.markers & self.asked]:
            return wanted
        allowed.sort(key=lambda gpu: gpu.gpu_class != self.default_class)
        first_of_each = [next(gpu for gpu in allowed if name in gpu.markers) for name in marked]
        return [gpu for gpu in allowed if gpu in first_of_each] or allowed[:1]


def choose_targets(mode: str, asked: Set[str], machine: Machine, option: str = "-m") -> Targets:
    gpu = machine.gpu
    if machine.simulated_class:
        if mode == "real":
            raise SetupError("--guard-gpu=real, but this process is on a simulated GPU; drop one")
        return Targets(asked, None, machine.simulated_class)
    if mode == "sim":
        if gpu and gpu.gpu_class in PROFILES:
            return Targets(asked, None, gpu.gpu_class)
        return Targets(asked, None)
    if machine.problem:
        raise SetupError(
            f"this machine's NVIDIA GPU is unusable ({machine.problem}); mend it, "
            f"or {SIMULATE_INSTEAD}"
        )
    if gpu is None:
        if mode == "real":
            raise SetupError(
                f"--guard-gpu=real, but this machine has no NVIDIA GPU; {SIMULATE_INSTEAD}"
            )
        return Targets(asked, None)
    if asked and not gpu.markers & asked:
        raise SetupError(
            f"{option} asks for {' or '.join(sorted(asked))}, but this machine's GPU is an "
            f"{gpu.name}; drop {option} to test that one, or {SIMULATE_INSTEAD}"
        )
    return Targets(asked, gpu)


def choose_gpu(mode: str, gpu_class: str | None) -> GpuTarget:
    """Chooses the GPU for a command, from its --guard-gpu and --gpu."""
    targets = choose_targets(mode, {gpu_class} if gpu_class else set(), inspect_machine(), "--gpu")
    return targets.for_test(set())[0]


def gpu_options(gpu: GpuTarget) -> list[str]:
    return ["--guard-gpu=sim", "-m", gpu.gpu_class] if gpu.simulated else ["--guard-gpu=real"]
