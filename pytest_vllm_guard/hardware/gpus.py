"""Describes a GPU, real or simulated."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pytest_vllm_guard.core.evidence import Place

SIMULATED_CLASS_VARIABLE = "GUARD_SIMULATED_CLASS"
"""It is set in every process that is on a simulated GPU."""
SIMULATED_TARGET_VARIABLE = "GUARD_SIMULATED_TARGET"
"""It describes that GPU, in JSON."""


@dataclass(frozen=True)
class GpuTarget:
    """Describes the GPU that a test runs on."""

    gpu_class: str
    """This is a marker's name, such as `b200`. For an unlisted GPU it comes from the GPU's name."""
    name: str
    capability: tuple[int, int]
    memory_mib: int
    simulated: bool
    count: int = 1
    multiprocessors: int = 0
    """This is 0 for an unlisted card."""
    models: tuple[str, ...] = ()
    """These are the listed class and form that the card is, such as `h100` and `h100_nvl`."""
    is_slice: bool = False
    """It is a MIG slice of such a card, with a name, memory and multiprocessors of its own."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> GpuTarget:
        tuples: dict[str, Any] = {name: tuple(fields[name]) for name in ("capability", "models")}
        return cls(**fields | tuples)

    @property
    def generation(self) -> str | None:
        major, minor = self.capability
        if major == 8:
            return "ada" if minor == 9 else "ampere"
        return {9: "hopper", 10: "blackwell", 11: "blackwell", 12: "blackwell"}.get(major)

    @property
    def markers(self) -> frozenset[str]:
        return frozenset(name for name in (self.gpu_class, *self.models, self.generation) if name)

    @property
    def place(self) -> Place:
        if self == CPU_PLATFORM:
            return "cpu-platform"
        return "simulated-gpu" if self.simulated else "gpu"

    @property
    def computes_engines(self) -> bool:
        """Whether the simulator has a way to compute each of vLLM's default kernels for it."""
        return self.capability[0] in (8, 9, 10)

    @property
    def has_bf16(self) -> bool:
        return self.capability >= (8, 0)

    def __str__(self) -> str:
        if not self.memory_mib:
            return f"{self.name} (no GPU)"
        return f"{self.name} ({'SIMULATED' if self.simulated else 'real'})"


CPU_PLATFORM = GpuTarget("cpu", "CPU platform", (0, 0), 0, simulated=True)
