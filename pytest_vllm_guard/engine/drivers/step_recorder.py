"""Watches an engine's scheduler, in whichever process vLLM builds it, and changes nothing in it."""

from __future__ import annotations

import pkgutil
import re
from collections import deque
from collections.abc import Callable
from typing import Any

from pytest_vllm_guard import seams
from pytest_vllm_guard.engine.drivers import worker_observer
from pytest_vllm_guard.engine.oracles.step_report import (
    Batch,
    Blocks,
    CacheGroup,
    EngineLimits,
    Holdings,
    Order,
    RequestState,
    Row,
    StepReport,
)
from pytest_vllm_guard.seams.signatures import recognising

_RANDOM_SUFFIX = re.compile(r"-[0-9a-f]{8}$")
_UNSET_WHEN_NEGATIVE = {"num_cached_tokens"}


def name_in(config: Any) -> None:
    """Makes vLLM build a subclass of the scheduler that it would have built, with a `recorder`."""
    settings = config.scheduler_config
    own = getattr(settings, "get_scheduler_cls", lambda: settings.scheduler_cls)()
    path = own if isinstance(own, str) else f"{own.__module__}.{own.__qualname__}"
    seams.replace("engine.scheduler_class", f"{__name__}./{path.replace('.', '/')}", on=settings)


def __getattr__(name: str) -> type:
    """vLLM gives other processes only the name of that subclass, so the name holds its base's."""
    if not name.startswith("/"):
        raise AttributeError(name)
    own = pkgutil.resolve_name(name[1:].replace("/", "."))
    return type(own.__name__, (_Recorded, own), {})


class _Recorded:
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.recorder = StepRecorder(self)

    def schedule(self: Any, *arguments: Any, **options: Any) -> Any:
        running = list(self.running)
        output = super().schedule(*arguments, **options)  # type: ignore[misc]
        self.recorder.note_orders(output, running)
        return output

    def update_from_output(self, output: Any, result: Any) -> Any:
        self.recorder.note_results(output, result)
        return super().update_from_output(output, result)  # type: ignore[misc]


class StepRecorder:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self.limits = _limits_of(scheduler)
        self._in_flight: dict[int, Batch] = {}
        self._started: list[Batch] = []
        self._completed: list[Batch] = []
        self._rows: deque[list[Row]] = deque()
        self._names: dict[str, str] = {}
        self._reads_workers = True

    def watch_workers(self, rpc: Callable[..., list[Any]], is_simulated: bool) -> None:
        """`rpc` is the executor's `collective_rpc`. The scheduler hears from the last worker."""
        self._rpc = rpc
        self.why_no_rows: str | None = rpc(worker_observer.watch, args=(is_simulated,))[-1]

    def read_workers(self, reads: bool) -> None:
        """A report that asks the workers makes the engine wait for them. Call it while idle."""
        self._reads_workers = reads
        self._rpc(worker_observer.keep_watch, args=(reads,))

    def names(self) -> list[str]:
        return list(map(self._name, self._scheduler.requests))

    @property
    def has_news(self) -> bool:
        """A scheduler that waits for something makes empty batches. This drops them."""
        batches = (*self._started, *self._completed)
        if not any(each.orders or each.preempted for each in batches):
            self._started, self._completed = [], []
        return bool(self._started or self._completed)

    @property
    def has_ordered(self) -> bool:
        """Whether the scheduler has given the workers any token since the previous report."""
        return any(batch.orders for batch in self._started)

    def forget_names(self) -> None:
        self._names.clear()

    def _name(self, request_id: str) -> str:
        """Returns the scenario's name for a request, with a `+` for each earlier use of it."""
        if request_id not in self._names:
            name = _RANDOM_SUFFIX.sub("", request_id)
            while name in self._names.values():
                name += "+"
            self._names[request_id] = name
        return self._names[request_id]

    def note_orders(self, output: Any, ran: list[Any]) -> None:
        orders = {}
        for key, size in output.num_scheduled_tokens.items():
            request = self._scheduler.requests[key]
            drafts = len(output.scheduled_spec_decode_tokens.get(key, ()))
            start, tokens = request.num_computed_tokens - size, list(request.all_token_ids)
            orders[self._name(key)] = Order(start, size, drafts, tokens, self._blocks(key))
        preempted = getattr(output, "preempted_req_ids", None) or [
            each.request_id for each in ran if each.status.name == "PREEMPTED"
        ]
        hits = sum(new.num_computed_tokens > 0 for new in output.scheduled_new_reqs)
        is_full = len(self._scheduler.running) == self.limits.requests
        batch = Batch(orders, list(map(self._name, preempted)), is_full, hits)
        self._in_flight[id(output)] = batch
        self._started.append(batch)

    def note_results(self, output: Any, result: Any) -> None:
        batch = self._in_flight.pop(id(output))
        batch.row_owners = [self._name(key) for key in result.req_ids]
        samples = map(list, result.sampled_token_ids or ())
        batch.sampled = dict(zip(batch.row_owners, samples, strict=False))
        self._completed.append(batch)

    def _blocks(self, key: str) -> Blocks:
        return list(map(list, self._scheduler.kv_cache_manager.get_block_ids(key)))

    @recognising()
    def take_report(self) -> StepReport:
        """Reports what has happened since the previous report."""
        rows, foreign = (
            self._rpc(worker_observer.take_seen)[-1] if self._reads_workers else ([], [])
        )
        self._rows += rows
        for batch in self._completed:
            if batch.orders and self._reads_workers and not self.why_no_rows:
                # A worker takes its batches in order.
                batch.rows = (self._rows.popleft() or None) if self._rows else []
        requests = {
            self._name(key): RequestState(
                _counters(each),
                list(each.all_token_ids),
                list(each.block_hashes),
                self._blocks(key),
            )
            for key, each in self._scheduler.requests.items()
        }
        started, completed, self._started, self._completed = self._started, self._completed, [], []
        return StepReport(started, completed, foreign, requests, _counters(self._scheduler))

    @recognising()
    def holdings(self, llm: Any = None) -> Holdings:
        """`llm` is the front end, if that is in this process."""
        kept = {
            "the front end": llm.output_processor.request_states if llm else (),
            "the scheduler": self._scheduler.requests,
            "the worker": self._rpc(worker_observer.held_requests)[-1],
        }
        pool = self._scheduler.kv_cache_manager.block_pool
        blocks = pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()  # one is the null block
        return Holdings({who: list(map(self._name, keys)) for who, keys in kept.items()}, blocks)


def _limits_of(scheduler: Any) -> EngineLimits:
    config, cache = scheduler.vllm_config, scheduler.kv_cache_manager
    full = seams.get("engine.full_attention")
    managers = cache.coordinator.single_type_managers
    drafts = config.speculative_config.num_speculative_tokens if config.speculative_config else 0
    stages = config.parallel_config.pipeline_parallel_size
    depth = getattr(config.scheduler_config, "async_scheduling_depth", 2)
    runs_ahead = config.scheduler_config.async_scheduling or stages > 1
    return EngineLimits(
        length=config.model_config.max_model_len,
        chunk=config.scheduler_config.max_num_batched_tokens,
        requests=config.scheduler_config.max_num_seqs,
        vocabulary=config.model_config.get_vocab_size(),
        groups=tuple(CacheGroup(each.block_size, type(each) is full) for each in managers),
        hashed_block=getattr(cache.block_pool, "hash_block_size", config.cache_config.block_size),
        caches_prefixes=bool(config.cache_config.enable_prefix_caching),
        drafts=drafts,
        unsure_drafts=drafts * (stages + depth - 2) if runs_ahead else 0,
    )


def _counters(owner: Any) -> dict[str, int]:
    return {
        name: value
        for name, value in vars(owner).items()
        if name.startswith("num_") and type(value) is int and name not in _UNSET_WHEN_NEGATIVE
    }
