"""Drives an AsyncLLM, either one step at a time or freely with its core in another process."""

from __future__ import annotations

import asyncio
import contextlib
import os
import random
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import IO, Any, Protocol

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.errors import HarnessError
from pytest_vllm_guard.core.findings import locate
from pytest_vllm_guard.engine.drivers import front_end, step_recorder, stepped_core
from pytest_vllm_guard.seams.signatures import recognising
from pytest_vllm_guard.triage.tracebacks import first_exception

_POLL_SECONDS = 0.005
_IDLE_SECONDS = 0.1
_STALL_SECONDS = 15.0
UNLOGGED = "something that it did not log"
# In a traceback, a line of carets may stand between the statement and the error.
_BARE_ASSERT = re.compile(r"  (assert .*)\n(?:.*\^\n)?.*\bAssertionError$", re.MULTILINE)
_ids = random.Random()


class Driver(Protocol):
    llm: Any
    loop: asyncio.AbstractEventLoop
    error: BaseException | None = None
    """This is what the core raised, if it ran in this process."""
    recorder: step_recorder.StepRecorder | None = None

    def begin(self) -> None:
        """Prepares for a scenario."""

    def end(self) -> None:
        """Cleans up after a scenario, whether it passed or failed."""

    def settle(self) -> None:
        """Lets the front end do all that it can without the core."""

    def advance(self, is_awaited: bool, has_news: Callable[[], bool]) -> bool:
        """Lets the core work, and returns whether it did anything."""

    def holding_blocks(self) -> contextlib.AbstractContextManager[Callable[[], None]]:
        """Yields a function that takes every free block, until the context ends."""
        raise ValueError("only a stepped engine can be squeezed")

    def death(self) -> str | None:
        """Says what killed the core, if it is dead."""


class ThreadlessLoop(asyncio.SelectorEventLoop):
    _ready: Any

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        async def call() -> Any:
            return func(*args)

        return self.create_task(call())

    def run_until_idle(self) -> None:
        while self._ready:
            self.stop()
            self.run_forever()


class SteppedDriver(Driver):
    """The suite and a rehearsal both start their engine here, once they have vLLM's `config`."""

    loop: ThreadlessLoop
    recorder: step_recorder.StepRecorder

    def __init__(self, config: Any, is_simulated: bool = False) -> None:
        step_recorder.name_in(config)
        seams.note_use("engine.busy_loop")
        with seams.replace("engine.core_client", stepped_core.SteppedCore):
            self.llm = front_end.start(config)
        seams.replace("engine.random_ids", lambda: f"{_ids.getrandbits(64):016x}")
        self.core = self.llm.engine_core.core
        self.executor, self.recorder = self.core.model_executor, self.core.scheduler.recorder
        self.recorder.watch_workers(self.executor.collective_rpc, is_simulated)

    def begin(self) -> None:
        """Makes a new event loop, since a fork cannot share its parent's."""
        self.loop = ThreadlessLoop()
        self.llm.engine_core.use_a_new_loop()
        self.recorder.forget_names()
        _ids.seed(0)

    def end(self) -> None:
        for task in asyncio.all_tasks(self.loop):
            task.cancel()
        self.settle()
        self.loop.close()
        self.llm.output_handler = None

    def settle(self) -> None:
        self.loop.run_until_idle()

    def advance(self, is_awaited: bool, has_news: Callable[[], bool]) -> bool:
        if self.error:
            return False
        try:
            with recognising():
                moved: bool = self.llm.engine_core.step()
        except HarnessError:
            raise
        except Exception as error:
            self.error = error
            return True
        self.settle()
        return moved

    @contextlib.contextmanager
    def holding_blocks(self) -> Iterator[Callable[[], None]]:
        """To fill a real model's cache with requests would take too long."""
        pool, held = self.core.scheduler.kv_cache_manager.block_pool, list[Any]()
        yield lambda: held.extend(pool.get_new_blocks(pool.get_num_free_blocks()))
        pool.free_blocks(held)

    def death(self) -> str | None:
        return locate(self.error) if self.error else None


class FreeDriver(Driver):
    """Runs an unmodified AsyncLLM. Nothing inside vLLM is replaced or watched."""

    def __init__(self, config: Any) -> None:
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self.loop = asyncio.new_event_loop()
        try:
            with _output_to(self._log):
                self.llm = front_end.start(config)
        except BaseException:
            self.end()
            raise

    def begin(self) -> None:
        self._log.truncate(0)

    def end(self) -> None:
        print(self._read_log())

    def settle(self) -> None:
        self.loop.run_until_complete(asyncio.sleep(_POLL_SECONDS))

    def advance(self, is_awaited: bool, has_news: Callable[[], bool]) -> bool:
        deadline = time.monotonic() + (_STALL_SECONDS if is_awaited else _IDLE_SECONDS)
        while not has_news() and time.monotonic() < deadline:
            self.settle()
        return has_news()

    def death(self) -> str | None:
        if not self.llm.engine_core.resources.engine_dead:
            return None
        log = self._read_log()
        death = first_exception(log) or UNLOGGED
        if statement := _BARE_ASSERT.search(log):
            return death.replace("AssertionError (at", f"AssertionError: {statement[1]} (at")
        return death

    def _read_log(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")


@contextlib.contextmanager
def _output_to(log: IO[bytes]) -> Iterator[None]:
    """Sends the output of processes started in this context to `log`.

    It also redirects the descriptors of sys.stdout and sys.stderr, which a fork would keep using.
    """
    descriptors = {1, 2}
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
        with contextlib.suppress(OSError):
            descriptors.add(stream.fileno())
    saved = {descriptor: os.dup(descriptor) for descriptor in descriptors}
    for descriptor in descriptors:
        os.dup2(log.fileno(), descriptor)
    try:
        yield
    finally:
        for descriptor, copy in saved.items():
            os.dup2(copy, descriptor)
            os.close(copy)
