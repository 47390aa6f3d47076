"""Loads the GPU classes that have a marker and can be simulated."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from pytest_vllm_guard.core.toml import read_toml
from pytest_vllm_guard.hardware.gpus import GpuTarget

GENERATIONS = ("ampere", "ada", "hopper", "blackwell")


@dataclass(frozen=True)
class Profile:
    gpu_class: str
    names: list[str]
    capability: list[int]
    multiprocessors: int
    memory_mib: int
    shared_memory_kib: int
    threads: int
    blocks: int

    def simulated(self) -> GpuTarget:
        major, minor = self.capability
        return GpuTarget(
            self.gpu_class, self.names[0], (major, minor), self.memory_mib, simulated=True
        )


PROFILES = {
    gpu_class: Profile(gpu_class, **fields)
    for gpu_class, fields in read_toml(Path(__file__).with_name("profiles.toml")).items()
}
HARDWARE_MARKERS = frozenset((*PROFILES, *GENERATIONS))


def classify(device_name: str) -> str:
    """Finds a device's GPU class by its whole name, so a GB200 is no B200 and an L40S no L4."""
    for profile in PROFILES.values():
        if device_name in profile.names:
            return profile.gpu_class
    derived = re.sub(r"nvidia|geforce|tesla|[^a-z0-9]", "", device_name.lower()) or "gpu"
    return f"unlisted_{derived}" if derived in HARDWARE_MARKERS else derived
