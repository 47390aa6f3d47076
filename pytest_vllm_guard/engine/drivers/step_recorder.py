"""Watches a stepped engine's scheduler, worker and models, and changes nothing in them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any

from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from pytest_vllm_guard.engine.oracles.state import (
    Batch,
    Holdings,
    Order,
    RequestState,
    Row,
    StepReport,
)

_RANDOM_SUFFIX = re.compile(r"-[0-9a-f]{8}$")
_UNSET_WHEN_NEGATIVE = {"num_cached_tokens"}


class StepRecorder:
    def __init__(self, llm: Any) -> None:
        self._llm = llm
        core = llm.engine_core.core
        self._scheduler = core.scheduler
        self._runner = core.model_executor.driver_worker.worker.model_runner
        self._running: dict[int, Batch] = {}
        self._latest: Batch | None = None
        self._started: list[Batch] = []
        self._completed: list[Batch] = []
        self._foreign: list[int] = []
        self._names: dict[str, str] = {}
        self._listen_to_the_scheduler()
        self._listen_to_the_models()

    def _listen_to_the_scheduler(self) -> None:
        schedule, update = self._scheduler.schedule, self._scheduler.update_from_output

        def scheduling(*arguments: Any, **options: Any) -> Any:
            output = schedule(*arguments, **options)
            self._note_orders(output)
            return output

        def updating(output: Any, result: Any) -> Any:
            self._note_results(output, result)
            return update(output, result)

        self._scheduler.schedule, self._scheduler.update_from_output = scheduling, updating

    def _listen_to_the_models(self) -> None:
        runner = self._runner
        model = runner.get_model()
        model.register_forward_pre_hook(
            lambda _, __, given: self._note_rows(given), with_kwargs=True
        )
        drafter = getattr(runner, "drafter", None) or getattr(runner, "speculator", None)
        models = filter(None, (model, getattr(drafter, "model", None)))
        for module in {module for each in models for module in each.modules()}:
            if isinstance(module, VocabParallelEmbedding):
                module.register_forward_pre_hook(lambda *given: self._note_tokens(*given))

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

    def _note_orders(self, output: Any) -> None:
        orders = {}
        for key, count in output.num_scheduled_tokens.items():
            request = self._scheduler.requests[key]
            drafts = len(output.scheduled_spec_decode_tokens.get(key, ()))
            start, tokens = request.num_computed_tokens - count, list(request.all_token_ids)
            orders[self._name(key)] = Order(start, count, drafts, tokens, self._blocks(key))
        batch = Batch(orders, [self._name(key) for key in output.preempted_req_ids or ()])
        self._latest = self._running[id(output)] = batch
        self._started.append(batch)

    def _note_results(self, output: Any, result: Any) -> None:
        batch = self._running.pop(id(output))
        batch.row_owners = [self._name(key) for key in result.req_ids]
        samples = map(list, result.sampled_token_ids or ())
        batch.sampled = dict(zip(batch.row_owners, samples, strict=False))
        self._completed.append(batch)

    def _note_rows(self, inputs: dict[str, Any]) -> None:
        metadata = get_forward_context().attn_metadata
        if self._latest is None or not metadata:
            return
        layer = next(iter(metadata.values()))
        tokens, positions = inputs["input_ids"].tolist(), inputs["positions"].tolist()
        spans = itertools.pairwise(layer.query_start_loc.tolist())
        self._latest.rows = [
            Row(positions[start:end], tokens[start:end], blocks)
            for (start, end), blocks in zip(spans, layer.block_table.tolist(), strict=False)
        ]

    def _note_tokens(self, embedding: Any, arguments: tuple[Any, ...]) -> None:
        size = embedding.org_vocab_size
        self._foreign += [
            token for token in arguments[0].flatten().tolist() if not 0 <= token < size
        ]

    def _blocks(self, key: str) -> list[int]:
        return list(self._scheduler.kv_cache_manager.get_block_ids(key)[0])

    def take_report(self) -> StepReport:
        """Reports what has happened since the previous report."""
        requests = {
            self._name(key): RequestState(
                counters_of(each),
                list(each.all_token_ids),
                list(each.block_hashes),
                self._blocks(key),
            )
            for key, each in self._scheduler.requests.items()
        }
        counters = counters_of(self._scheduler)
        report = StepReport(self._started, self._completed, self._foreign, requests, counters)
        self._started, self._completed, self._foreign = [], [], []
        return report

    def holdings(self) -> Holdings:
        return holdings_of(self._llm, self._runner, self._name)


def holdings_of(llm: Any, runner: Any, name: Callable[[str], str]) -> Holdings:
    """`runner` is None if the workers have processes of their own."""
    scheduler = llm.engine_core.core.scheduler
    kept: dict[str, Iterable[str]] = {
        "the front end": llm.output_processor.request_states,
        "the scheduler": scheduler.requests,
    }
    if runner:
        states = getattr(runner, "req_states", None)
        kept["the worker"] = states.req_id_to_index if states else runner.requests
    pool = scheduler.kv_cache_manager.block_pool
    blocks = pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()  # one is the null block
    return Holdings({who: list(map(name, keys)) for who, keys in kept.items()}, blocks)


def counters_of(owner: Any) -> dict[str, int]:
    return {
        name: value
        for name, value in vars(owner).items()
        if name.startswith("num_") and type(value) is int and name not in _UNSET_WHEN_NEGATIVE
    }
