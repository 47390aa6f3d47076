"""Runs vLLM's engine core in this process, behind its real AsyncLLM, one step at a time.

It replaces only the sockets and the busy loop between the two.
"""

from __future__ import annotations

import asyncio
import contextlib
import copy
import functools
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from types import SimpleNamespace
from typing import Any

from vllm.v1.engine.core_client import InprocClient

from pytest_vllm_guard import seams


class SteppedCore:
    def __init__(self, vllm_config: Any, executor_class: Any, **_: Any) -> None:
        self._client = InprocClient(vllm_config, executor_class, False)
        self._inbox: deque[Callable[[], object]] = deque()
        self._outbox: asyncio.Queue[Any] = asyncio.Queue()
        self.core = self._client.engine_core
        self.resources = SimpleNamespace(engine_dead=False, stop_requested=False)
        self.engine_ranks_managed = [0]
        # Threads would make steps unrepeatable, and do not survive a fork.
        executor, grammars = self.core.model_executor, self.core.structured_output_manager
        if getattr(executor, "async_output_thread", None):
            seams.replace("engine.output_thread", _Threadless(_StillRunning), on=executor)
        if not vllm_config.model_config.skip_tokenizer_init:
            seams.replace("engine.grammar_threads", _Threadless(_done_at_once), on=grammars)

    def use_a_new_loop(self) -> None:
        self._outbox = asyncio.Queue()

    def step(self) -> bool:
        """Handles the queued messages and runs one step. Returns False if the core is idle."""
        while self._inbox:
            self._inbox.popleft()()
        if not (self.core.scheduler.has_requests() or self.core.batch_queue):
            return False
        self._outbox.put_nowait(copy.deepcopy(self._client.get_output()))
        return True

    async def add_request_async(self, request: Any) -> None:
        # Copy it as the socket would, because both sides extend a stream's list of tokens.
        self._inbox.append(functools.partial(self._client.add_request, copy.deepcopy(request)))

    async def abort_requests_async(self, request_ids: list[str]) -> None:
        self._inbox.append(functools.partial(self._client.abort_requests, request_ids))

    async def reset_prefix_cache_async(self, *arguments: Any, **options: Any) -> bool:
        def reset() -> None:
            # vLLM refuses while an idle stream holds blocks, and only the caller would hear of it.
            with contextlib.suppress(RuntimeError):
                self._client.reset_prefix_cache(*arguments, **options)

        self._inbox.append(reset)
        return True

    async def get_output_async(self) -> Any:
        return await self._outbox.get()

    async def get_supported_tasks_async(self) -> Any:
        return self._client.get_supported_tasks()

    def shutdown(self, *_: Any, **__: Any) -> None:
        self._client.shutdown()


class _Threadless(Executor):
    def __init__(self, submit: Callable[..., Future[Any]]) -> None:
        vars(self)["submit"] = submit


class _StillRunning(Future[Any]):
    """Like work on a busy GPU, it is not done until someone waits for it."""

    def __init__(self, work: Callable[[], Any]) -> None:
        super().__init__()
        self._work = work

    def result(self, timeout: float | None = None) -> Any:
        if not self.done():
            self.set_result(self._work())
        return super().result()


def _done_at_once(work: Callable[..., Any], *arguments: Any) -> Future[Any]:
    future = Future[Any]()
    try:
        future.set_result(work(*arguments))
    except Exception as error:
        future.set_exception(error)
    return future
