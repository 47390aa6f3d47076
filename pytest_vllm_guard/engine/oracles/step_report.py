"""Describes an engine and its steps in terms that are the same for every release and model."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

Blocks = list[list[int]]
"""This has a request's blocks in each cache group. Block 0 is the null block."""


class CacheGroup(NamedTuple):
    block_size: int
    keeps_all: bool = True
    """A window or a state does not. It has the null block in place of one that it has let go."""


@dataclass(frozen=True)
class EngineLimits:
    length: int
    chunk: int
    requests: int
    vocabulary: int
    groups: tuple[CacheGroup, ...]
    hashed_block: int
    """A request may have a hash for each run of this many tokens."""
    caches_prefixes: bool = False
    drafts: int = 0
    unsure_drafts: int = 0
    """A scheduler that runs ahead counts on drafts that the worker may since have rejected."""

    @property
    def block(self) -> int:
        """Prefixes are cached in multiples of this. A state may have one block for the context."""
        return math.lcm(*(size for size, _ in self.groups if size < self.length))


class Order(NamedTuple):
    """Holds what the scheduler told the worker to compute for one request in one step."""

    start: int
    size: int
    drafts: int
    tokens: list[int]
    """These are all of the request's tokens that the scheduler knew."""
    blocks: Blocks


class Row(NamedTuple):
    """Holds what the worker prepared for the model in one row of its batch."""

    positions: list[int]
    tokens: list[int]
    """A later stage of a pipeline has none."""
    blocks: Blocks


@dataclass
class Batch:
    orders: dict[str, Order]
    preempted: list[str] = field(default_factory=list)
    is_full: bool = False
    """As many requests were running as may."""
    prefix_hits: int = 0
    rows: list[Row] | None = None
    """This is None where they cannot be compared with the orders."""
    row_owners: list[str] = field(default_factory=list)
    """This names the request that the worker says each row belongs to."""
    sampled: dict[str, list[int]] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(order.size for order in self.orders.values())


class RequestState(NamedTuple):
    counters: dict[str, int]
    tokens: list[int]
    block_hashes: list[bytes]
    blocks: Blocks


class StepReport(NamedTuple):
    started: list[Batch]
    completed: list[Batch]
    """With async scheduling or a pipeline, earlier steps started these batches."""
    foreign_tokens: list[int]
    """A model was given these ids, which are outside the vocabulary."""
    requests: dict[str, RequestState]
    counters: dict[str, int]
    """These are the scheduler's own counters."""


class Holdings(NamedTuple):
    """Lists what an idle engine still holds."""

    requests: dict[str, list[str]]
    """This maps each part of the engine to the requests that it holds."""
    blocks: int
