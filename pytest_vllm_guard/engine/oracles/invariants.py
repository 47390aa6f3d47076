"""Checks what must hold inside an engine after every step."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_vllm_guard.core.findings import fail_with
from pytest_vllm_guard.datatypes.engines import BLOCK_SIZE, EngineSetup
from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.engine.oracles.state import Batch, Holdings, Order, Row, StepReport


class Invariants:
    def __init__(self, setup: EngineSetup) -> None:
        # An async scheduler counts on drafts that the worker may since have rejected.
        self._optimism = setup.drafts if setup.speculation and setup.scheduling == "async" else 0
        self._max_model_len = setup.max_model_len
        self._hashed: dict[bytes, list[int]] = {}

    def after_step(self, step: StepReport) -> None:
        if broken := list(self._broken_by(step)):
            raise fail_with(broken)

    def _broken_by(self, step: StepReport) -> Iterator[CheckFailed]:
        for token in step.foreign_tokens:
            yield CheckFailed(
                "placeholder", f"token {token} reached the model", "embedded", token=token
            )
        for batch in step.completed:
            yield from self._disagreements(batch)
        yield from negative_counters("the scheduler", step.counters)
        for name, request in step.requests.items():
            yield from negative_counters(repr(name), request.counters, name)
            if len(request.tokens) > self._max_model_len:
                message = f"{name!r} has {len(request.tokens)} tokens, beyond max_model_len"
                yield CheckFailed("length", message, "of_request", request=name)
            for index, digest in enumerate(request.block_hashes):
                prefix = request.tokens[: (index + 1) * BLOCK_SIZE]
                if self._hashed.setdefault(digest, prefix) != prefix:
                    message = f"block {index} of {name!r} has the hash of other tokens"
                    yield CheckFailed("block hashes", message, "stale", request=name)
            if len(set(request.blocks)) != len(request.blocks):
                yield CheckFailed(
                    "blocks",
                    f"{name!r} holds a block twice: {request.blocks}",
                    "twice",
                    request=name,
                )

    def _disagreements(self, batch: Batch) -> Iterator[CheckFailed]:
        if sorted(batch.row_owners) != sorted(batch.orders) or len(batch.rows) != len(batch.orders):
            ran = f"{len(batch.rows)} rows for {batch.row_owners}"
            yield CheckFailed(
                "agreement", f"the worker ran {ran}, not {list(batch.orders)}", "rows"
            )
            return
        for name, row in zip(batch.row_owners, batch.rows, strict=True):
            if difference := self._difference(batch.orders[name], row):
                code, words = difference
                message = f"the worker's row for {name!r} has {words}"
                yield CheckFailed("agreement", message, code, request=name)

    def _difference(self, order: Order, row: Row) -> tuple[str, str] | None:
        if len(row.tokens) != order.count:
            return "count", f"{len(row.tokens)} tokens; the scheduler ordered {order.count}"
        start = row.positions[0]
        is_one_run = row.positions == list(range(start, start + order.count))
        if not (is_one_run and order.start - self._optimism <= start <= order.start):
            ran = f"positions {start} to {row.positions[-1]}"
            return "positions", f"{ran}; the scheduler's start at {order.start}"
        for position, token, known in zip(
            row.positions, row.tokens, order.tokens[start:], strict=False
        ):
            if token != known:
                return "token", f"token {token} at position {position}; the scheduler has {known}"
        needed = row.positions[-1] // BLOCK_SIZE + 1
        if row.blocks[:needed] != order.blocks[:needed]:
            return "blocks", f"blocks {row.blocks[:needed]}; the scheduler has {order.blocks}"
        return None


def check_nothing_is_held(holdings: Holdings) -> None:
    """Checks for leaks, once every request has ended and the engine is idle."""
    leaks = [
        CheckFailed(
            "leak",
            f"{holder} still holds {name!r}, which has ended",
            "request",
            holder=holder,
            request=name,
        )
        for holder, names in holdings.requests.items()
        for name in names
    ]
    if holdings.blocks:
        leaks.append(
            CheckFailed(
                "leak", f"{holdings.blocks} KV blocks are in use, and no request is", "blocks"
            )
        )
    if leaks:
        raise fail_with(leaks)


def negative_counters(
    owner: str, counters: dict[str, int], request: str = ""
) -> Iterator[CheckFailed]:
    for name, value in counters.items():
        if value < 0:
            message = f"{name} of {owner} is {value}"
            yield CheckFailed("counters", message, "negative", counter=name, request=request)
