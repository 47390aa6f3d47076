"""Checks what must hold inside any engine after every step, whatever its numbers are."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.engine.oracles.step_report import (
    Batch,
    EngineLimits,
    Holdings,
    Order,
    RequestState,
    Row,
    StepReport,
)


class Invariants:
    def __init__(self, limits: EngineLimits) -> None:
        self._limits = limits
        self._prefixes: dict[bytes, int] = {}
        """This has our own fingerprint of the tokens for which each of vLLM's hashes stands."""
        self._earlier: dict[str, RequestState] = {}

    def broken_by(self, step: StepReport) -> Iterator[CheckFailed]:
        for token in step.foreign_tokens:
            message = f"token {token} reached the model"
            yield CheckFailed("placeholder", message, "embedded", token=token)
        for batch in step.started:
            if batch.size > self._limits.chunk:
                message = f"a step has {batch.size} tokens, beyond max_num_batched_tokens"
                yield CheckFailed("length", message, "of_step")
        for batch in step.completed:
            yield from self._disagreements(batch)
            for token in itertools.chain(*batch.sampled.values()):
                if not 0 <= token < self._limits.vocabulary:
                    yield CheckFailed("placeholder", f"token {token} was sampled", "sampled")
        yield from _negative(step.counters)
        for name, request in step.requests.items():
            yield from _negative(request.counters, name)
            if len(request.tokens) > self._limits.length:
                message = f"{name!r} has {len(request.tokens)} tokens, beyond max_model_len"
                yield CheckFailed("length", message, "of_request", request=name)
            yield from self._stale_hashes(name, request)
            for blocks in (list(filter(None, group)) for group in request.blocks):
                if len(set(blocks)) != len(blocks):
                    message = f"{name!r} holds a block twice: {_some(blocks)}"
                    yield CheckFailed("blocks", message, "twice", request=name)
        self._earlier = step.requests

    def _stale_hashes(self, name: str, request: RequestState) -> Iterator[CheckFailed]:
        tokens, hashes, earlier = request.tokens, request.block_hashes, self._earlier.get(name)
        if earlier and (earlier.tokens, earlier.block_hashes) == (tokens, hashes):
            return  # a long prompt stays the same through all its chunks
        size, prefix = self._limits.hashed_block, 0
        for index, digest in enumerate(hashes):
            prefix = hash((prefix, *tokens[index * size : (index + 1) * size]))
            if self._prefixes.setdefault(digest, prefix) != prefix:
                message = f"block {index} of {name!r} has the hash of other tokens"
                yield CheckFailed("block hashes", message, "stale", request=name)

    def _disagreements(self, batch: Batch) -> Iterator[CheckFailed]:
        owners, rows = batch.row_owners, batch.rows
        count = len(owners if rows is None else rows)
        if batch.orders and (sorted(owners), count) != (sorted(batch.orders), len(batch.orders)):
            ran = f"{count} rows for {_some(owners)}, not {_some(list(batch.orders))}"
            yield CheckFailed("agreement", f"the worker ran {ran}", "rows")
            return
        for name, row in zip(owners, rows or (), strict=False):
            for code, words in itertools.islice(self._differences(batch.orders[name], row), 1):
                message = f"the worker's row for {name!r} has {words}"
                yield CheckFailed("agreement", message, code, request=name)

    def _differences(self, order: Order, row: Row) -> Iterator[tuple[str, str]]:
        """Each difference would cause the later ones, so only the first has a meaning."""
        if len(row.positions) != order.size:
            yield "count", f"{len(row.positions)} tokens; the scheduler ordered {order.size}"
        start, last = row.positions[0], row.positions[-1]
        is_one_run = row.positions == list(range(start, start + order.size))
        if not (is_one_run and order.start - self._limits.unsure_drafts <= start <= order.start):
            ran = f"positions {start} to {last}"
            yield "positions", f"{ran}; the scheduler's start at {order.start}"
        knowns = order.tokens[start : last + 1]
        for position, token, known in zip(row.positions, row.tokens, knowns, strict=False):
            if token != known:
                yield "token", f"token {token} at position {position}; the scheduler has {known}"
        for group, used, given in zip(self._limits.groups, row.blocks, order.blocks, strict=False):
            first, needed = start // group.block_size, last // group.block_size + 1
            used, given = used[:needed], given[:needed]
            # Either side may be the first to let go of a block that this step does not write.
            pairs = enumerate(zip(used, given, strict=False))
            kept = ((a, b) for index, (a, b) in pairs if b and (a or index >= first))
            if used != given and (group.keeps_all or any(a != b for a, b in kept)):
                yield "blocks", f"blocks {_some(used)}; the scheduler has {_some(given)}"


def leaks_in(holdings: Holdings) -> Iterator[CheckFailed]:
    """Call it once every request has ended and the engine is idle."""
    for holder, names in holdings.requests.items():
        for name in names:
            message = f"{holder} still holds {name!r}, which has ended"
            yield CheckFailed("leak", message, "request", holder=holder, request=name)
    if holdings.blocks:
        message = f"{holdings.blocks} KV blocks are in use, and no request is"
        yield CheckFailed("leak", message, "blocks")


def _negative(counters: dict[str, int], request: str = "") -> Iterator[CheckFailed]:
    for name, value in counters.items():
        if value < 0:
            message = f"{name} of {repr(request) if request else 'the scheduler'} is {value}"
            yield CheckFailed("counters", message, "negative", counter=name, request=request)


def _some(items: list[int] | list[str]) -> str:
    return str(items) if len(items) <= 16 else f"{len(items)} that end with {items[-8:]}"
