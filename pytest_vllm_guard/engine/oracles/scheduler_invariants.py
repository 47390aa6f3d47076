"""Watches a rehearsed engine's scheduler, and checks what must hold whatever the numbers are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from pytest_vllm_guard.core.findings import fail_with
from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.engine.drivers.step_recorder import counters_of, holdings_of
from pytest_vllm_guard.engine.oracles.invariants import check_nothing_is_held, negative_counters
from pytest_vllm_guard.engine.start.workers import runner_in_this_process
from pytest_vllm_guard.engine.workloads.workload import Limits


class Invariants:
    def __init__(self, llm: Any, limits: Limits) -> None:
        self._llm, self._limits = llm, limits
        self._scheduler = scheduler = llm.engine_core.core.scheduler
        self.seen = Counter[str]()
        """This counts what the steps have had in them, by the names of the workload's aims."""
        schedule, update = scheduler.schedule, scheduler.update_from_output

        def scheduling(*arguments: Any, **options: Any) -> Any:
            running = list(scheduler.running)
            output = schedule(*arguments, **options)
            self._note(output, running)
            _raise(self._broken_by_orders(output))
            return output

        def updating(output: Any, result: Any) -> Any:
            _raise(self._broken_by_results(output, result))
            return update(output, result)

        scheduler.schedule, scheduler.update_from_output = scheduling, updating

    def _note(self, output: Any, running: list[Any]) -> None:
        self.seen["tokens"] += output.total_num_scheduled_tokens
        self.seen["drafts"] += len(output.scheduled_spec_decode_tokens)
        self.seen["prefix hit"] += any(new.num_computed_tokens for new in output.scheduled_new_reqs)
        self.seen["preemption"] += any(each.status.name == "PREEMPTED" for each in running)
        self.seen["full batch"] += len(self._scheduler.running) == self._limits.requests

    def _broken_by_orders(self, output: Any) -> Iterator[CheckFailed]:
        yield from negative_counters("the scheduler", counters_of(self._scheduler))
        if (total := output.total_num_scheduled_tokens) > self._limits.chunk:
            yield CheckFailed(
                "length", f"a step has {total} tokens, beyond max_num_batched_tokens", "of_step"
            )
        for key in output.num_scheduled_tokens:
            request = self._scheduler.requests[key]
            yield from negative_counters("a request", counters_of(request))
            if request.num_tokens > self._limits.length:
                message = f"a request has {request.num_tokens} tokens, beyond max_model_len"
                yield CheckFailed("length", message, "of_request")
            for group in self._scheduler.kv_cache_manager.get_block_ids(key):
                blocks = list(
                    filter(None, group)
                )  # the null block stands for those outside a window
                if len(set(blocks)) != len(blocks):
                    yield CheckFailed("blocks", "a request holds a block twice", "twice")

    def _broken_by_results(self, output: Any, result: Any) -> Iterator[CheckFailed]:
        ordered = output.num_scheduled_tokens.keys()
        if ordered and sorted(result.req_ids) != sorted(ordered):
            ran = f"{len(result.req_ids)} rows, and not the {len(ordered)} requests of the step"
            yield CheckFailed("agreement", f"the worker ran {ran}", "rows")
        for tokens in result.sampled_token_ids or ():
            for token in tokens:
                if not 0 <= token < self._limits.vocabulary:
                    yield CheckFailed("placeholder", f"token {token} was sampled", "sampled")

    def check_when_idle(self) -> None:
        runner = runner_in_this_process(self._llm.engine_core.core.model_executor)
        check_nothing_is_held(holdings_of(self._llm, runner, lambda _key: "a request"))


def _raise(failures: Iterator[CheckFailed]) -> None:
    if broken := list(failures):
        raise fail_with(broken)
