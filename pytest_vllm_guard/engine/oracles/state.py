"""Describes an engine's state in terms that are the same for every release."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Order:
    """Holds what the scheduler told the worker to compute for one request in one step."""

    start: int
    count: int
    drafts: int
    tokens: list[int]
    """These are all of the request's tokens that the scheduler knew."""
    blocks: list[int]


@dataclass(frozen=True)
class Row:
    """Holds what the worker gave the model in one row of its batch."""

    positions: list[int]
    tokens: list[int]
    blocks: list[int]


@dataclass
class Batch:
    orders: dict[str, Order]
    preempted: list[str]
    rows: list[Row] = field(default_factory=list)
    row_owners: list[str] = field(default_factory=list)
    """This names the request that the worker says each row belongs to."""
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
    """With async scheduling, earlier steps started these batches."""
    foreign_tokens: list[int]
    """A model was given these ids, which are outside the vocabulary."""
    requests: dict[str, RequestState]
    counters: dict[str, int]
    """These are the scheduler's own counters."""


@dataclass(frozen=True)
class Holdings:
    """Lists what an idle engine still holds."""

    requests: dict[str, list[str]]
    """This maps each part of the engine to the requests that it holds."""
    blocks: int
