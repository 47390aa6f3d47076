"""Watches a worker in its own process. `collective_rpc` calls each public function with it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from pytest_vllm_guard import seams
from pytest_vllm_guard.engine.oracles.step_report import Row
from pytest_vllm_guard.simulator.policy import policy
from pytest_vllm_guard.simulator.torch import effort
from pytest_vllm_guard.simulator.torch.replay import when_reached

_observers: dict[Any, _Observer] = {}


def watch(worker: Any, is_simulated: bool) -> str | None:
    """Returns why its rows cannot be compared with the scheduler's orders, if they cannot."""
    runner, config = worker.model_runner, worker.vllm_config
    observer = _observers[runner] = _Observer(runner, is_simulated)
    speculation = config.speculative_config
    is_adaptive = getattr(speculation, "enable_adaptive_verification", False)
    if is_adaptive or getattr(speculation, "method", None) == "ngram_gpu":
        return "the worker drops drafts by itself"
    if getattr(config.parallel_config, "prefill_context_parallel_size", 1) > 1:
        return "each worker has only a part of a prompt"
    if getattr(config.model_config, "is_diffusion", False):
        return "a diffusion model has no one order of tokens"
    if policy().compute == "steering" and getattr(runner, "use_async_spec_decode", False):
        return "a compiled kernel corrects them for rejected drafts, and it was not executed"
    seams.around(
        "engine.inputs", observer.after_v2 if _is_v2(runner) else observer.after_v1, on=runner
    )
    return None


def keep_watch(worker: Any, is_watching: bool) -> None:
    """On a real GPU, reading a buffer makes the host wait, which would hide its races."""
    _observers[worker.model_runner].is_watching = is_watching


def take_seen(worker: Any) -> tuple[list[list[Row]], list[int]]:
    """Returns the rows of each batch since the last call, and the ids outside the vocabulary.

    The list of a batch that the GPU has not yet reached is still empty.
    """
    observer = _observers[worker.model_runner]
    seen, observer.batches, observer.foreign = (observer.batches, observer.foreign), [], []
    return seen


def held_requests(worker: Any) -> list[str]:
    runner = worker.model_runner
    return list(runner.req_states.req_id_to_index if _is_v2(runner) else runner.requests)


def _is_v2(runner: Any) -> bool:
    return hasattr(runner, "req_states")


class _Observer:
    """Reads the runner's buffers, since a graph replays from them and never calls the model."""

    def __init__(self, runner: Any, is_simulated: bool) -> None:
        self.batches: list[list[Row]] = []
        self.foreign: list[int] = []
        self.is_watching = True
        self._runner, self._is_simulated = runner, is_simulated
        # A compiled model calls no hook, and at full size a drafter's tokens are not computed.
        if runner.model_config.enforce_eager and policy().compute == "all":
            drafter = getattr(runner, "drafter", None) or getattr(runner, "speculator", None)
            models = filter(None, (runner.get_model(), getattr(drafter, "model", None)))
            for module in {module for each in models for module in each.modules()}:
                if isinstance(module, VocabParallelEmbedding):
                    module.register_forward_pre_hook(lambda *given: self._note_tokens(*given))

    def after_v2(self, prepare: Callable[..., Any], batch: Any) -> Any:
        prepared = prepare(batch)
        splits = getattr(self._runner.block_tables, "blocks_per_kv_block", itertools.repeat(1))
        starts = batch.query_start_loc[: batch.num_reqs + 1]
        tables = list(zip(prepared[0], splits, strict=False))
        self._note_rows(starts, batch.positions, batch.input_ids, tables)
        return prepared

    def after_v1(self, prepare: Callable[..., Any], *arguments: Any) -> Any:
        prepared, runner = prepare(*arguments), self._runner
        starts = runner.query_start_loc.gpu[: runner.input_batch.num_reqs + 1]
        # Where the host computes them, a model with rotations of its own gets no copy.
        positions = runner.positions if torch.is_tensor(runner.positions) else runner.positions.cpu
        tables = [
            (getattr(e.block_table, "gpu", e.block_table), getattr(e, "blocks_per_kv_block", 1))
            for e in runner.input_batch.block_table.block_tables
        ]
        self._note_rows(starts, positions, runner.input_ids.gpu, tables)
        return prepared

    def _note_rows(
        self, starts: Any, positions: Any, tokens: Any, tables: list[tuple[Any, int]]
    ) -> None:
        """With each table comes the number of the kernel's blocks in one of the scheduler's."""
        if self.is_watching:
            self.batches.append(rows := list[Row]())
            self._when_reached(
                functools.partial(self._fill, rows), starts, positions, tokens, tables
            )

    def _fill(
        self, rows: list[Row], starts: Any, positions: Any, tokens: Any, tables: list[Any]
    ) -> None:
        starts = starts.tolist()
        positions = positions[: starts[-1]].tolist()
        is_only_stage = self._runner.parallel_config.pipeline_parallel_size == 1
        tokens = tokens[: starts[-1]].tolist() if is_only_stage else []
        count, most = len(starts) - 1, max(positions, default=0) + 1
        if self._is_simulated and not all(effort.is_small(t[:count]) for t, _ in tables):
            tables = []  # it is too large for the simulator to have computed
        groups = [(t[:count, : most * k : k] // k).tolist() for t, k in tables]
        rows += [
            Row(positions[start:end], tokens[start:end], [group[row] for group in groups])
            for row, (start, end) in enumerate(itertools.pairwise(starts))
        ]

    def _when_reached(self, read: Callable[..., None], *tensors: Any) -> None:
        """On a simulated GPU, a copy would be audited as vLLM's own, and would make it wait."""
        if self._is_simulated:
            when_reached("our observer of the worker", read, *tensors)
        else:
            read(*tensors)

    def _note_tokens(self, embedding: Any, arguments: tuple[Any, ...]) -> None:
        def note(tokens: torch.Tensor) -> None:
            known = range(embedding.org_vocab_size)
            self.foreign += [token for token in tokens.flatten().tolist() if token not in known]

        if self.is_watching:
            self._when_reached(note, arguments[0])
