"""Watches an engine core in its own process, and can hold it between two steps.

The core keeps its own loop and queues. A held core goes on taking requests, and only does not
step, so that a wave of requests meets the scheduler in the same way each time.
"""

from __future__ import annotations

import contextlib
import copy
import os
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

from pytest_vllm_guard import seams
from pytest_vllm_guard.engine.drivers import step_recorder
from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.engine.manifest import Miniature, Rehearsal
from pytest_vllm_guard.engine.oracles.step_report import EngineLimits
from pytest_vllm_guard.engine.server.line import Line
from pytest_vllm_guard.engine.start import stages, worker_errors, workers
from pytest_vllm_guard.engine.start.errors import explain
from pytest_vllm_guard.simulator.ranks import link

_ORDER = object()
"""Our orders pass through the core's own queue, as requests of this type, so no lock is needed."""
_POLL_SECONDS = 0.002
_MOST_EMPTY_STEPS = 8000
"""Each takes a millisecond or more. A grammar or a connector needs far less in a miniature."""


class Started(NamedTuple):
    replica: int
    limits: EngineLimits
    why_no_rows: str | None


class Requests(NamedTuple):
    """The scheduler has these, after a message that was no step."""

    names: list[str]


class Spinning(NamedTuple):
    """The scheduler has requests, and for very many steps it has run none."""


class _TellingJournal(Journal):
    """It tells its owner what it would have saved."""

    line: Line
    teller: int

    def save(self) -> None:
        if os.getpid() == self.teller:  # a forked worker has the same connection
            self.line.tell(copy.copy(self.found))


def install(_core: ModuleType) -> None:
    seams.around("server.core", _start)
    seams.around("server.processes", _keeping_errors_of)


def _start(start: Any, core: Any, config: Any, executor: Any, *a: Any, **k: Any) -> None:
    journal = _TellingJournal.reopen()
    journal.line, journal.teller, journal.deployment.miniature = Line(), os.getpid(), Miniature()
    with _keeping_errors():
        step_recorder.name_in(config)
        stages.follow(executor, journal)
        journal.begin("load")
        start(core, config, executor, *a, **k)
        Observer(core, journal)


def _keeping_errors_of(run: Callable[..., None], *arguments: Any) -> None:
    with _keeping_errors():
        run(*arguments)


@contextlib.contextmanager
def _keeping_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        worker_errors.keep(error)
        raise


class Observer:
    """An order is a function of this, which the core's loop runs between two steps."""

    def __init__(self, core: Any, journal: _TellingJournal) -> None:
        self.core, self.executor, self.journal = core, core.model_executor, journal
        self.recorder: step_recorder.StepRecorder = core.scheduler.recorder
        self._line, self._names = journal.line, list[str]()
        self._grants: int | None = None
        self._taken_blocks: list[Any] = []
        self._empty_steps = 0
        self.recorder.watch_workers(self.executor.collective_rpc, journal.is_simulated)
        self.recorder.read_workers(False)
        if journal.is_simulated and workers.runner_in_this_process(self.executor):
            link.join()  # a lone rank meets no other, and its stack would be missing from a stall
        seams.around("server.loop", _keeping_errors_of, on=core)
        seams.around("server.step", self._step, on=core)
        seams.around("server.messages", self._handle, on=core)
        self._line.hand_orders_to(lambda order: core.input_queue.put_nowait((_ORDER, order)))
        replica = getattr(core, "engine_index", 0)
        self._line.tell(Started(replica, self.recorder.limits, self.recorder.why_no_rows))

    def hold(self) -> None:
        self._grants = 0

    def grant(self) -> bool:
        """Lets a held core take one step. Returns False if it has nothing to do."""
        self._grants = int(self.is_busy())
        return bool(self._grants)

    def release(self) -> None:
        self._grants = None

    def is_busy(self) -> bool:
        return bool(self.core.scheduler.has_requests() or self.core.batch_queue)

    def take_free_blocks(self) -> None:
        """To fill the cache with requests would take too long."""
        pool = self.core.scheduler.kv_cache_manager.block_pool
        self._taken_blocks += pool.get_new_blocks(pool.get_num_free_blocks())

    def return_blocks(self) -> None:
        taken, self._taken_blocks = self._taken_blocks, []
        self.core.scheduler.kv_cache_manager.block_pool.free_blocks(taken)

    def describe(self) -> Rehearsal:
        workers.describe(self.executor, self.journal)
        return self.journal.found

    def _handle(self, handle: Callable[..., None], kind: Any, message: Any) -> None:
        if kind is _ORDER:
            self._line.obey(message, self, lambda e: explain(e, self.journal.is_simulated))
        else:
            handle(kind, message)
            self._tell_of_requests()

    def _tell_of_requests(self) -> None:
        if (names := self.recorder.names()) != self._names:
            self._names = names
            self._line.tell(Requests(names))

    def _step(self, step: Callable[[], bool]) -> bool:
        if self._grants == 0:
            while self.core.input_queue.empty() and not getattr(self.core, "_deferred_inputs", ()):
                time.sleep(_POLL_SECONDS)
            return False
        has_executed = step()
        has_news = self.recorder.has_news
        if self._grants or has_news:
            self._line.tell(self.recorder.take_report())
        self._empty_steps = 0 if has_news or not self._names else self._empty_steps + 1
        if self._empty_steps == _MOST_EMPTY_STEPS:
            self._line.tell(Spinning())
        self._grants = self._grants and 0
        self._tell_of_requests()
        return has_executed
