"""Starts vLLM's engine behind its real AsyncLLM, in this process."""

from __future__ import annotations

import logging
from typing import Any

from vllm.v1.executor.abstract import Executor

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.drivers.engines import SteppedDriver
from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.engine.start import stages
from pytest_vllm_guard.engine.start.first_start import FirstStart


def start(config: Any, journal: Journal, first: FirstStart | None = None) -> SteppedDriver:
    _stand_as_first_replica(config, journal)
    if journal.is_simulated:
        from pytest_vllm_guard.engine.start.pipeline import StagesExecutor, present_ranks

        executor, journal.found.ranks = StagesExecutor, present_ranks(config)
        # vLLM would take the class in place of its executor's name, but it branches on that name.
        seams.replace("start.executor", lambda _: executor)
    else:
        executor = Executor.get_class(config)
        journal.found.ranks = list(range(config.parallel_config.world_size))
    _hear_the_cache_size(journal)
    stages.follow(executor, journal, first)
    journal.begin("load")
    return SteppedDriver(config, journal.is_simulated)


def _stand_as_first_replica(config: Any, journal: Journal) -> None:
    """Does what vLLM does for the engine of data-parallel rank 0, in a process of its own."""
    parallel = config.parallel_config
    if parallel.data_parallel_size == 1:
        return
    parallel.data_parallel_rank = parallel.data_parallel_rank_local = 0
    if not getattr(config.model_config, "is_moe", True):  # each replica stands alone
        if separate := seams.find("start.lone_replica"):
            separate(parallel)
        else:
            parallel.data_parallel_size = parallel.data_parallel_size_local = 1
    elif not journal.is_simulated:
        raise NotChecked(
            "replicas that share experts cannot be rehearsed on real GPUs; add --guard-gpu=sim"
        )


def _hear_the_cache_size(journal: Journal) -> None:
    """Releases count a hybrid model's tokens differently, so we take the figure that vLLM logs."""

    def hearing(record: logging.LogRecord) -> bool:
        if said := seams.pattern("start.kv_tokens").search(record.getMessage()):
            journal.found.kv_tokens = int(said[1].replace(",", ""))
        return True

    logger = logging.getLogger("vllm.v1.core.kv_cache_utils")
    logger.setLevel(logging.INFO)
    logger.addFilter(hearing)
