"""Starts vLLM's own `vllm serve` in a fork of this process, and watches it while it is asked."""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from vllm.entrypoints.cli.serve import ServeSubcommand

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.findings import fail_with
from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.engine.drivers.server import free_port
from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.engine.manifest import API_SERVER, Rehearsal
from pytest_vllm_guard.engine.oracles.invariants import Invariants, leaks_in
from pytest_vllm_guard.engine.oracles.step_report import EngineLimits, StepReport
from pytest_vllm_guard.engine.server import core_observer, silence
from pytest_vllm_guard.engine.server.core_observer import Observer, Requests, Spinning, Started
from pytest_vllm_guard.engine.server.line import Caller, Switchboard
from pytest_vllm_guard.engine.start import worker_errors
from pytest_vllm_guard.engine.start.vllm_serve import gpus_wanted
from pytest_vllm_guard.engine.workloads.history import History
from pytest_vllm_guard.fence.inside import on_import_everywhere
from pytest_vllm_guard.live.client import ServerClient
from pytest_vllm_guard.simulator.ranks.cluster import become_node

T = TypeVar("T")

NO_TIMEOUT = 1e6
"""A request waits this long, since the server's watch decides when it has stalled."""

_POLL_SECONDS = 0.01
_LOOK_SECONDS = 0.5
_MOST_STEPS_WITHOUT_A_TOKEN = 200
_OF_THE_WORKERS = ("implementation", "backends", "kernels", "weights_gib", "graphs_gib")


@dataclass
class Core:
    """This is one replica's engine core."""

    caller: Caller
    replica: int
    invariants: Invariants
    requests: list[str] = field(default_factory=list)
    fruitless_steps: int = 0


class RunningServer:
    limits: EngineLimits

    def __init__(
        self,
        options: argparse.Namespace,
        replicas: int,
        journal: Journal,
        other_nodes: Iterable[argparse.Namespace] = (),
        names_its_stages: bool = True,
    ) -> None:
        """Returns once the server answers. It forks, so no other thread may be at work."""
        self._journal, self._switchboard = journal, Switchboard()
        self.cores: list[Core] = []
        self.history = History()
        self.seen: set[str] = set()
        """A scheduler has had these requests."""
        self._looked, self._silence = time.monotonic(), silence.Silence(self._seconds_of_work)
        options.host, options.port = "127.0.0.1", free_port()
        self.model: str = (options.served_model_name or [options.model])[0]
        self.url = f"{'https' if options.ssl_certfile else 'http'}://127.0.0.1:{options.port}"
        self.key: str | None = next(iter(options.api_key or ()), None)
        self.client = ServerClient(self.url, self.key, sends_key_unverified=True)
        worker_errors.listen_in_every_worker()
        on_import_everywhere("server.core", core_observer.install)
        fork = multiprocessing.get_context("fork").Process
        nodes = enumerate((options, *other_nodes))
        self._nodes = [fork(target=_serve, args=(*each, journal.is_simulated)) for each in nodes]
        for node in self._nodes:
            node.start()
        self._switchboard.listen()
        self._is_up, self._names_stages = False, names_its_stages
        self.wait_until(lambda: len(self.cores) == replicas)
        self.cores.sort(key=lambda core: core.replica)
        self._begin(API_SERVER)
        self.run(self._await_health)
        self._is_up = True

    def _begin(self, stage: str) -> None:
        if self._names_stages and not self._is_up:
            self._journal.begin(stage)

    def _await_health(self) -> None:
        while self.client.health() is None:
            time.sleep(10 * _POLL_SECONDS)

    def run(self, work: Callable[[], T]) -> T:
        """Watches the server while another thread does this work, which may wait for replies."""
        result = Future[T]()

        def working() -> None:
            try:
                result.set_result(work())
            except BaseException as error:
                result.set_exception(error)

        threading.Thread(target=working, daemon=True).start()
        self.wait_until(result.done)
        if result.exception():
            self.require_health()
        return result.result()

    def ask(self, work: Callable[[Observer], T], *cores: Core) -> list[T]:
        """Runs this in each core, or in those given, between two steps. Any thread may ask."""
        replies = [core.caller.order(work) for core in cores or self.cores]
        if threading.current_thread() is threading.main_thread():
            self.wait_until(lambda: all(each.done() for each in replies), can_stall=False)
            self._hear_all()
        return [each.result() for each in replies]

    def ask_workers(self, work: Callable[..., T], *arguments: Any) -> list[T]:
        """`work` gets each worker, and then these arguments."""
        answers = self.ask(lambda core: core.executor.collective_rpc(work, args=arguments))
        return [each for of_a_core in answers for each in of_a_core]

    def wait_until(self, is_done: Callable[[], object], can_stall: bool = True) -> None:
        """Meanwhile it raises any fault that the server shows."""
        if can_stall:
            self._silence.end()
        while not is_done():
            with contextlib.suppress(queue.Empty):
                self._hear(*self._switchboard.news.get(timeout=_POLL_SECONDS))
            if time.monotonic() - self._looked > _LOOK_SECONDS:
                self._look()
            if can_stall and self._is_up and self._silence.is_a_stall() and not is_done():
                raise self._stall()

    def _hear_all(self) -> None:
        for _ in range(self._switchboard.news.qsize()):
            self._hear(*self._switchboard.news.get())

    def _hear(self, caller: Caller, news: Any) -> None:
        core = next((each for each in self.cores if each.caller is caller), None)
        match news:
            case Rehearsal(stages=stages) if self._names_stages:
                self._note_workers(news)
                if stages:
                    self._begin(stages[-1].name)
            case Started():
                self.limits, self.why_no_rows = news.limits, news.why_no_rows
                self.cores.append(Core(caller, news.replica, Invariants(news.limits)))
            case Requests() if core:
                core.requests = news.names
                self.seen.update(news.names)
            case Spinning():
                raise self._stall()
            case StepReport() if core:
                self._judge_step(core, news)

    def _note_workers(self, found: Rehearsal) -> None:
        vars(self._journal.found).update({n: v for n in _OF_THE_WORKERS if (v := vars(found)[n])})

    def _judge_step(self, core: Core, step: StepReport) -> None:
        self.history.note_step(step)
        if broken := list(core.invariants.broken_by(step)):
            raise fail_with(broken)
        if not any(batch.orders for batch in (*step.started, *step.completed)):
            return
        self._silence.end()
        self._journal.show_life()
        has_samples = any(any(batch.sampled.values()) for batch in step.completed)
        has_ended = not set(core.requests) <= step.requests.keys()  # pooling samples nothing
        idle = 0 if has_samples or has_ended else core.fruitless_steps + 1
        core.fruitless_steps = idle
        if idle > _MOST_STEPS_WITHOUT_A_TOKEN:
            message = f"no token in {idle} steps, with {len(core.requests)} waiting"
            raise CheckFailed("progress", message, "idle")

    def _look(self) -> None:
        self._looked = time.monotonic()
        self._journal.look_for_problems()
        for node in (each for each in self._nodes if not each.is_alive()):
            message = f"the server ended with status {node.exitcode}"
            raise worker_errors.first() or CheckFailed("progress", message, "died")
        if error := worker_errors.first():
            raise error

    def _seconds_of_work(self) -> float:
        others = sum(self.ask(silence.other_threads_seconds)) + silence.other_threads_seconds()
        return others + silence.front_ends_seconds(self._nodes[0].pid or 0)

    def _stall(self) -> CheckFailed:
        waiting = sum(len(core.requests) for core in self.cores)
        state = f"the scheduler runs none of its {waiting}" if waiting else "the engine is idle"
        message = f"a client waits in vain, and {state}"
        return CheckFailed("progress", message, "unscheduled" if waiting else "silent")

    def require_health(self) -> None:
        """A request that failed may only have been the first to meet a dying server."""
        if self.client.health() != 200:
            self._nodes[0].join(_LOOK_SECONDS)
        self._look()

    def require_rest(self) -> None:
        """Call it once every client has its answer, or has left."""
        self.wait_until(lambda: not any(core.requests for core in self.cores))
        while any(self.ask(Observer.is_busy)):
            time.sleep(_POLL_SECONDS)
        holdings = self.ask(lambda core: core.recorder.holdings())
        if leaks := [leak for each in holdings for leak in leaks_in(each)]:
            raise fail_with(leaks)

    def describe(self) -> None:
        self._note_workers(self.ask(Observer.describe, self.cores[0])[0])


def _serve(node: int, options: argparse.Namespace, is_simulated: bool) -> None:
    if is_simulated:  # each new Python would import vLLM again
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
        total, here = gpus_wanted(options)
        if here and here < total:
            become_node(node, here)
        seams.replace("server.spawning", lambda: None)
        seams.replace("server.spawning_workers", lambda: None)
    ServeSubcommand.cmd(options)
