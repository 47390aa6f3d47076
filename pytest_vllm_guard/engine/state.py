"""What is seen of an engine, in terms that are the same for every release."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Order:
    """What the scheduler meant one request to compute in a step."""

    start: int
    count: int
    drafts: int
    tokens: list[int]
    """All of the request's that the scheduler knew."""
    blocks: list[int]


@dataclass(frozen=True)
class Row:
    """What the worker gave the model in one row of its batch."""

    positions: list[int]
    tokens: list[int]
    blocks: list[int]


@dataclass
class Batch:
    orders: dict[str, Order]
    preempted: list[str]
    rows: list[Row] = field(default_factory=list)
    row_owners: list[str] = field(default_factory=list)
    """Whose row the worker says each one is."""
    sampled: dict[str, list[int]] = field(default_factory=dict)


@dataclass(frozen=True)
class RequestState:
    counters: dict[str, int]
    tokens: list[int]
    block_hashes: list[bytes]
    blocks: list[int]


@dataclass(frozen=True)
class StepReport:
    started: list[Batch]
    completed: list[Batch]
    """With async scheduling, those that earlier steps started."""
    foreign_tokens: list[int]
    """Ids outside the vocabulary that a model was given."""
    requests: dict[str, RequestState]
    counters: dict[str, int]
    """The scheduler's own."""


@dataclass(frozen=True)
class Holdings:
    """What an idle engine still keeps."""

    requests: dict[str, list[str]]
    """By who keeps them."""
    blocks: int
