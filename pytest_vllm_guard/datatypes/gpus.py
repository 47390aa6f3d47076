"""What is known about a GPU, real or simulated."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuTarget:
    """The GPU that a test runs on."""

    gpu_class: str
    """A marker's name, such as `b200`, or a name derived from an unlisted device's."""
    name: str
    capability: tuple[int, int]
    memory_mib: int
    simulated: bool
    count: int = 1

    @property
    def family(self) -> str | None:
        major, minor = self.capability
        if major == 8:
            return "ada" if minor == 9 else "ampere"
        return {9: "hopper", 10: "blackwell", 11: "blackwell", 12: "blackwell"}.get(major)

    @property
    def markers(self) -> frozenset[str]:
        return frozenset(name for name in (self.gpu_class, self.family) if name)

    @property
    def has_bf16(self) -> bool:
        return self.capability >= (8, 0)

    def __str__(self) -> str:
        if not self.memory_mib:
            return f"{self.name} (no GPU)"
        return f"{self.name} ({'SIMULATED' if self.simulated else 'real'})"


@dataclass(frozen=True)
class Launch:
    """One kernel launch that the simulated GPU received."""

    kernel: str
    library: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_memory: int


@dataclass(frozen=True)
class DeviceLog:
    """What the simulated GPU saw since its log was last read."""

    launches: tuple[Launch, ...] = ()
    refusals: tuple[str, ...] = ()
    """Calls that a real GPU of this class would have failed."""
    unmodelled: tuple[str, ...] = ()
    estimated_occupancy: tuple[str, ...] = ()
    """Kernels whose occupancy was asked for while their register count was unknown."""
    asked_about_clusters: bool = False
