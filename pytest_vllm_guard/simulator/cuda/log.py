"""What the simulated GPU was asked to do."""

from __future__ import annotations

from dataclasses import dataclass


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
