"""Describes a planner's decisions, which an adapter reads out of the library's private buffers."""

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
    """With a paged cache, this holds each request's page numbers."""


@dataclass(frozen=True)
class Scratch:
    """Says where a plan that splits keys into chunks keeps its partial results."""

    chunk_size: int
    output_indptr: Integers
    merge_indptr: Integers | None
    values_offset: int
    sums_offset: int
    workspace_bytes: int


@dataclass(frozen=True)
class TiledSchedule:
    """FA2 and CUDA-core decode run one block for each (request, query tile, KV chunk)."""

    kernel: str
    heads_axis: int
    """This axis of the grid counts KV heads."""
    blocks: int
    query_tile: int | None
    """A tile has this many rows, counting each query head of a group.

    If it is None, each request is one tile.
    """
    tiles: Integers
    """Each block that is not masked off has a row of (request, query tile, KV chunk)."""
    scratch: Scratch | None


@dataclass(frozen=True)
class PersistentSchedule:
    """FA3 gives each multiprocessor a list of (request, query tile, head)."""

    kernel: str
    query_tile: int
    same_for_all_heads: bool
    work_indptr: Integers
    tiles: Integers
    query_lens: Integers
    kv_lens: Integers


@dataclass(frozen=True)
class NoSchedule:
    """The backend's launcher divides the work by itself."""

    kernel: str
    heads_axis: int | None = None
    is_prebuilt: bool = False
    """Its kernel comes as machine code, and may load whole pages."""


Schedule = TiledSchedule | PersistentSchedule | NoSchedule


@dataclass(frozen=True)
class Plan:
    """Holds one kernel's share of a case. A schedule's `kernel` is a pattern for its name."""

    wanted: Requests
    schedule: Schedule
    given: Requests | None = None
    """The kernel will get these lengths and pages. It is set if the library derives them."""

    @property
    def is_prebuilt(self) -> bool:
        return isinstance(self.schedule, NoSchedule) and self.schedule.is_prebuilt
