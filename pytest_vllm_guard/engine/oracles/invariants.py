"""Checks what must hold inside an engine after every step."""

from __future__ import annotations

from pytest_vllm_guard.core.errors import CheckFailed
from pytest_vllm_guard.engine.setups import BLOCK_SIZE, EngineSetup
from pytest_vllm_guard.engine.state import Batch, Holdings, Order, Row, StepReport


class Invariants:
    def __init__(self, setup: EngineSetup) -> None:
        # An async scheduler counts on drafts that the worker may since have rejected.
        self._optimism = setup.drafts if setup.speculation and setup.scheduling == "async" else 0
        self._max_model_len = setup.max_model_len
        self._hashed: dict[bytes, list[int]] = {}

    def after_step(self, step: StepReport) -> None:
        if step.foreign_tokens:
            raise CheckFailed("placeholder", f"token {step.foreign_tokens[0]} reached the model")
        for batch in step.completed:
            self._check_rows(batch)
        _check_counters("the scheduler", step.counters)
        for name, request in step.requests.items():
            _check_counters(repr(name), request.counters)
            if len(request.tokens) > self._max_model_len:
                message = f"{name!r} has {len(request.tokens)} tokens, beyond max_model_len"
                raise CheckFailed("length", message)
            for index, digest in enumerate(request.block_hashes):
                prefix = request.tokens[: (index + 1) * BLOCK_SIZE]
                if self._hashed.setdefault(digest, prefix) != prefix:
                    message = f"block {index} of {name!r} has the hash of other tokens"
                    raise CheckFailed("block hashes", message)
            if len(set(request.blocks)) != len(request.blocks):
                raise CheckFailed("blocks", f"{name!r} holds a block twice: {request.blocks}")

    def _check_rows(self, batch: Batch) -> None:
        if sorted(batch.row_owners) != sorted(batch.orders) or len(batch.rows) != len(batch.orders):
            ran = f"{len(batch.rows)} rows for {batch.row_owners}"
            raise CheckFailed("agreement", f"the worker ran {ran}, not {list(batch.orders)}")
        for name, row in zip(batch.row_owners, batch.rows, strict=True):
            if difference := self._difference(batch.orders[name], row):
                raise CheckFailed("agreement", f"the worker's row for {name!r} has {difference}")

    def _difference(self, order: Order, row: Row) -> str | None:
        if len(row.tokens) != order.count:
            return f"{len(row.tokens)} tokens; the scheduler ordered {order.count}"
        start = row.positions[0]
        is_one_run = row.positions == list(range(start, start + order.count))
        if not (is_one_run and order.start - self._optimism <= start <= order.start):
            return (
                f"positions {start} to {row.positions[-1]}; the scheduler's start at {order.start}"
            )
        for position, token, known in zip(
            row.positions, row.tokens, order.tokens[start:], strict=False
        ):
            if token != known:
                return f"token {token} at position {position}; the scheduler has {known}"
        needed = row.positions[-1] // BLOCK_SIZE + 1
        if row.blocks[:needed] != order.blocks[:needed]:
            return f"blocks {row.blocks[:needed]}; the scheduler has {order.blocks}"
        return None


def check_nothing_is_held(holdings: Holdings) -> None:
    """Checks for leaks, once every request has ended and the engine is idle."""
    for holder, names in holdings.requests.items():
        if names:
            raise CheckFailed("leak", f"{holder} still holds {names[0]!r}, which has ended")
    if holdings.blocks:
        raise CheckFailed("leak", f"{holdings.blocks} KV blocks are in use, and no request is")


def _check_counters(owner: str, counters: dict[str, int]) -> None:
    for name, value in counters.items():
        if value < 0:
            raise CheckFailed("counters", f"{name} of {owner} is {value}")
