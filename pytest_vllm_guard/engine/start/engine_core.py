"""Starts vLLM's engine behind its real AsyncLLM, and follows the stages of that start."""

from __future__ import annotations

import functools
import logging
import re
from collections.abc import Callable
from typing import Any
from unittest import mock

from vllm.v1.executor.abstract import Executor

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.drivers.engines import SteppedDriver
from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.engine.judgements import GIB
from pytest_vllm_guard.engine.start import workers
from pytest_vllm_guard.seams.signatures import require

_STAGES = {
    "determine_available_memory": "profile",
    "initialize_from_config": "KV cache",
    "compile_or_warm_up_model": "warm-up",
}
_KV_TOKENS = re.compile(r"KV cache size: ([\d,]+) tokens")


def start(config: Any, journal: Journal) -> SteppedDriver:
    _stand_as_first_replica(config, journal)
    if journal.is_simulated:
        from pytest_vllm_guard.engine.start.pipeline import StagesExecutor, present_ranks

        executor, journal.found.ranks = StagesExecutor, present_ranks(config)
    else:
        executor = Executor.get_class(config)
        journal.found.ranks = list(range(config.parallel_config.world_size))
    _hear_the_cache_size(journal)
    backend = require("VllmBackend", "vllm.compilation.backends")
    backend.__call__ = _as_stage(backend.__call__, "compile", journal)
    journal.begin("load")
    with mock.patch.object(Executor, "get_class", return_value=_followed(executor, journal)):
        return SteppedDriver(config, journal.is_simulated)


def _stand_as_first_replica(config: Any, journal: Journal) -> None:
    """Does what vLLM does for the engine of data-parallel rank 0, in a process of its own."""
    parallel = config.parallel_config
    if parallel.data_parallel_size == 1:
        return
    parallel.data_parallel_rank = parallel.data_parallel_rank_local = 0
    if not getattr(config.model_config, "is_moe", True):  # each replica stands alone
        if separate := getattr(parallel, "reconfigure_for_independent_dp_rank", None):
            separate()
        else:
            parallel.data_parallel_size = parallel.data_parallel_size_local = 1
    elif not journal.is_simulated:
        raise NotChecked(
            "replicas that share experts cannot be rehearsed on real GPUs; add --guard-gpu=sim"
        )


def _followed(executor: Any, journal: Journal) -> Any:
    class Followed(executor):  # type: ignore[misc]
        def _init_executor(self) -> None:
            super()._init_executor()
            workers.describe(self, journal)
            if runner := workers.runner_in_this_process(self):
                runner.capture_model = _as_stage(runner.capture_model, "graph capture", journal)

        def collective_rpc(self, method: Any, *arguments: Any, **options: Any) -> Any:
            if method in _STAGES:
                journal.begin(_STAGES[method])
            result = super().collective_rpc(method, *arguments, **options)
            if method == "determine_available_memory":
                workers.describe(self, journal)
                journal.found.kv_available_gib = round(result[0] / GIB, 2)
                journal.begin("KV cache")
            return result

    return Followed


def _as_stage(function: Callable[..., Any], stage: str, journal: Journal) -> Callable[..., Any]:
    @functools.wraps(function)
    def staged(*arguments: Any, **options: Any) -> Any:
        with journal.interrupted_by(stage):
            result = function(*arguments, **options)
        if stage == "graph capture" and isinstance(result, int):
            journal.found.graphs_gib = round(result / GIB, 2)
        return result

    return staged


def _hear_the_cache_size(journal: Journal) -> None:
    """Releases count a hybrid model's tokens differently, so we take the figure that vLLM logs."""

    def hearing(record: logging.LogRecord) -> bool:
        if said := _KV_TOKENS.search(record.getMessage()):
            journal.found.kv_tokens = int(said[1].replace(",", ""))
        return True

    logger = logging.getLogger("vllm.v1.core.kv_cache_utils")
    logger.setLevel(logging.INFO)
    logger.addFilter(hearing)
