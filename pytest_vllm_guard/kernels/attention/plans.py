"""A planner's decisions, read out of the library's private buffers by an adapter."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Requests:
    """The work that one plan has to cover."""

    query_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    pages: tuple[Integers, ...] | None = None
    """Each request's page numbers, for a paged cache."""


@dataclass(frozen=True)
class Scratch:
    """Where a plan that splits keys into chunks keeps its partial results."""

    chunk_size: int
    output_indptr: Integers
    merge_indptr: Integers | None
    values_offset: int
    sums_offset: int
    workspace_bytes: int


@dataclass(frozen=True)
class TiledSchedule:
    """FA2 and CUDA-core decode: a block for each (request, query tile, KV chunk)."""

    kernel: str
    heads_axis: int
    """The axis of the grid that counts KV heads."""
    blocks: int
    query_tile: int | None
    """Rows a tile, counting each query head of a group. None: a request is one tile."""
    tiles: Integers
    """A row of (request, query tile, KV chunk) for each block that is not masked off."""
    scratch: Scratch | None


@dataclass(frozen=True)
class PersistentSchedule:
    """FA3: a list of (request, query tile, head) for each multiprocessor."""

    kernel: str
    query_tile: int
    same_for_all_heads: bool
    work_indptr: Integers
    tiles: Integers
    query_lens: Integers
    kv_lens: Integers


@dataclass(frozen=True)
class NoSchedule:
    """A backend whose launcher divides the work by itself."""

    kernel: str
    heads_axis: int | None = None
    is_prebuilt: bool = False
    """Its kernel comes as machine code, and may load whole pages."""


Schedule = TiledSchedule | PersistentSchedule | NoSchedule


@dataclass(frozen=True)
class Plan:
    """One attention kernel's share of a case. A schedule's `kernel` is a pattern for its name."""

    wanted: Requests
    schedule: Schedule
    given: Requests | None = None
    """The lengths and pages that the kernel will be handed, where the library derives them."""

    @property
    def is_prebuilt(self) -> bool:
        return isinstance(self.schedule, NoSchedule) and self.schedule.is_prebuilt
