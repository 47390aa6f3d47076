"""Runs the first rank of each pipeline stage on the simulated GPU, each in a process of its own.

The engine's process has the last stage, whose answers the scheduler reads. It forks the others.
"""

from __future__ import annotations

import multiprocessing
import os
import queue
import signal
from concurrent.futures import Future
from typing import Any

import cloudpickle

from pytest_vllm_guard import seams
from pytest_vllm_guard.engine.start.errors import Explained, explain
from pytest_vllm_guard.simulator.cuda import runtime
from pytest_vllm_guard.simulator.ranks.post import use_post

_UniProc = seams.get("ranks.executor")
_BATCHES = seams.find("ranks.batches")
_STEPS = ("execute_model", "sample_tokens", "take_draft_token_ids")
_POLL_SECONDS = 0.2
_FORKING = multiprocessing.get_context("fork")


def present_ranks(config: Any) -> list[int]:
    parallel = config.parallel_config
    each = parallel.world_size // parallel.pipeline_parallel_size
    return list(range(0, parallel.world_size, each))


class _Post:
    """Implements the simulator's `Post`. An error in its place ends the wait for a message."""

    def __init__(self, present: list[int]) -> None:
        self.ranks = present
        self.rank = present[-1]
        self.others: list[Any] = []
        self._inboxes = {rank: _FORKING.Queue() for rank in present}

    def send(self, rank: int, message: Any) -> None:
        self._inboxes[rank].put(message)

    def receive(self) -> Any:
        return self.wait_for(self._inboxes[self.rank])

    def wait_for(self, inbox: Any) -> Any:
        while True:
            try:
                message = inbox.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                if not all(each.is_alive() for each in self.others):
                    os.kill(os.getpid(), signal.SIGTERM)  # the supervisor explains the death
                continue
            if isinstance(message, Explained):
                raise message
            return message


class StagesExecutor(_UniProc):  # type: ignore[misc, valid-type]
    supports_pp = True
    if _BATCHES:
        max_concurrent_batches = _BATCHES

    def _init_executor(self) -> None:
        present = present_ranks(self.vllm_config)
        if len(present) > 1:
            seams.get("ranks.workers_rank")  # without it, every stage would be the first
        self._post = post = _Post(present)
        self._orders = {rank: _FORKING.Queue() for rank in present[:-1]}
        self._answers = {rank: _FORKING.Queue() for rank in present[:-1]}
        self._has_started = False
        use_post(post)
        runtime.allow_forks(True)
        for rank in present[:-1]:
            process = _FORKING.Process(target=self._serve, args=(rank,), daemon=True)
            process.start()
            post.others.append(process)
        super()._init_executor()
        self._collect()
        self._has_started = True

    def _distributed_args(self) -> tuple[str, int, int]:
        return super()._distributed_args()[0], self._post.rank, 0

    def _serve(self, rank: int) -> None:
        self._post.rank, self._post.others = rank, []
        try:
            super()._init_executor()
            self._answers[rank].put(cloudpickle.dumps(None))
            while True:
                method, args, kwargs = cloudpickle.loads(self._orders[rank].get())
                (result,) = super().collective_rpc(method, args=args, kwargs=kwargs)
                self._answers[rank].put(cloudpickle.dumps(None if method in _STEPS else result))
        except Exception as error:
            explained = explain(error, is_simulated=True)
            explained.detail = f"On rank {rank}:\n{explained.detail}"
            self._post.send(self._post.ranks[-1], explained)
            for answers in self._answers.values():
                answers.put(explained)
            signal.pause()

    def _collect(self) -> list[Any]:
        return [cloudpickle.loads(self._post.wait_for(each)) for each in self._answers.values()]

    def collective_rpc(
        self,
        method: Any,
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        if not (self._has_started and self._orders):
            return super().collective_rpc(method, timeout, args, kwargs, **options)

        def arguments_of(stage: int) -> tuple[Any, ...]:
            # Each worker picks its own out of this list, and takes itself for the first.
            return ([args[0][stage]],) if method == "initialize_from_config" else args

        for stage, orders in enumerate(self._orders.values()):
            orders.put(cloudpickle.dumps((method, arguments_of(stage), kwargs)))
        own = super().collective_rpc(method, timeout, arguments_of(-1), kwargs, **options)
        if isinstance(own, Future) and own.done():
            own.result()  # after an error the others may wait for ever
        others = self._collect()
        return own if method in _STEPS or not isinstance(own, list) else [*others, *own]
