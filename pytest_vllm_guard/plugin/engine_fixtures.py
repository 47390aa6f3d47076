"""Fixtures for tests of vLLM's engine. Each imports vLLM only when it is used."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from pytest_vllm_guard.core.errors import HarnessError
from pytest_vllm_guard.core.variables import changed_variables
from pytest_vllm_guard.datatypes.engines import Driver, EngineSetup
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.plugin.fixtures import DEPLOYMENT, TARGET, uses_fixture_of

if TYPE_CHECKING:
    from pytest_vllm_guard.engine.drivers.server import Server
    from pytest_vllm_guard.engine.workloads.injection import Detection
    from pytest_vllm_guard.engine.workloads.load import Load
    from pytest_vllm_guard.engine.workloads.scenario import Scenario

SETUP = pytest.StashKey[EngineSetup]()
ASKED = pytest.StashKey[GpuTarget]()
SCENARIO = pytest.StashKey["Scenario"]()
SERVER = pytest.StashKey["Server"]()
METRICS = pytest.StashKey[list[str]]()
DRIVER_OF_FIXTURE: dict[str, Driver | None] = {
    "async_engine": "async_llm",
    "server": "server",
    "start_server": "server",
    "engine": None,
}

_EXAMPLES = {"quick": 12, "full": 300}
_SHRINKING_TRIES = {"quick": 40, "full": 150}
_FINDS_TO_ALLOW_FOR = 4
_SECONDS_AN_EXAMPLE = 5.0


def extra_seconds(item: pytest.Item) -> float:
    """Returns the seconds that a soak or a search adds to a test's default time limit."""
    option = item.config.getoption
    if uses_fixture_of(__name__, "search_scenarios", item):
        shrinking = _FINDS_TO_ALLOW_FOR * _SHRINKING_TRIES[option("guard_tier")]
        searching = option("guard_search_seconds") or _examples(item.config) * _SECONDS_AN_EXAMPLE
        return float(searching + shrinking * _SECONDS_AN_EXAMPLE)
    return option("guard_soak") if uses_fixture_of(__name__, "server_load", item) else 0.0


def compares_tokens(item: pytest.Item) -> bool:
    if uses_fixture_of(__name__, "server", item):
        from pytest_vllm_guard.engine.drivers.settings import is_exact

        is_ours = not item.config.getoption("guard_serve")
        return is_ours and is_exact(item.stash[SETUP], item.stash[TARGET])
    return not uses_fixture_of(__name__, "start_server", item)


def _examples(config: pytest.Config) -> int:
    examples: int = config.getoption("guard_examples") or _EXAMPLES[config.getoption("guard_tier")]
    return examples


def _setup_of(request: pytest.FixtureRequest) -> EngineSetup:
    if SETUP not in request.node.stash:
        name = request.fixturename
        pytest.fail(f"name `{name}` among the test's arguments: it is set up at collection", False)
    setup: EngineSetup = request.node.stash[SETUP]
    return setup


@pytest.fixture(scope="session")
def guard_running() -> Iterator[dict[Any, Server]]:
    """The server that tests share. With it end the engines that have processes of their own."""
    servers: dict[Any, Server] = {}
    yield servers
    _stop_all(servers)
    # Importing that module would import vLLM.
    if starts := sys.modules.get("pytest_vllm_guard.engine.drivers.starts"):
        starts.stop_free_engines()


def _stop_all(servers: dict[Any, Server]) -> None:
    while servers:
        servers.popitem()[1].stop()


def _scenario(request: pytest.FixtureRequest) -> Iterator[Scenario]:
    from pytest_vllm_guard.engine.drivers.settings import engine_variables
    from pytest_vllm_guard.engine.drivers.starts import engine_for
    from pytest_vllm_guard.engine.workloads.scenario import Scenario

    setup, target = _setup_of(request), request.node.stash[TARGET]
    with changed_variables(engine_variables(setup)):  # vLLM reads some at each request
        started = engine_for(setup, target, request.node.stash.get(DEPLOYMENT, None))
        scenario = Scenario(setup, started.driver, started.model, target, started.fault)
        request.node.stash[SCENARIO] = scenario
        yield scenario
        if folder := request.config.getoption("guard_scripts"):
            from pytest_vllm_guard.engine.search.scripts import write_script

            write_script(folder / f"{request.node.originalname}.py", scenario, started.arguments)
        scenario.driver.end()


@pytest.fixture
def engine(request: pytest.FixtureRequest, guard_running: object) -> Iterator[Scenario]:
    """vLLM's real engine, stepped by hand, with invariants checked after every step."""
    yield from _scenario(request)


@pytest.fixture
def async_engine(request: pytest.FixtureRequest, guard_running: object) -> Iterator[Scenario]:
    """The same verbs on an untouched AsyncLLM, whose core runs freely in its own process."""
    yield from _scenario(request)


@pytest.fixture
def search_scenarios(request: pytest.FixtureRequest, engine: Scenario) -> Callable[[], None]:
    """Plays generated scenarios, and fails with the smallest that breaks an invariant."""
    from pytest_vllm_guard.engine.search.results import PASSED, PROPERTY
    from pytest_vllm_guard.engine.search.search import Search

    option = request.config.getoption

    def run() -> None:
        __tracebackhide__ = True
        seed, seconds = (
            f"{option('guard_seed')}/{request.node.name}",
            option("guard_search_seconds"),
        )
        tries = _SHRINKING_TRIES[option("guard_tier")]
        search = Search(engine, seed, option("guard_known") == "auto", tries)
        is_timed = seconds and not option("guard_examples")
        try:
            examples = math.inf if is_timed else _examples(request.config)
            search.run(examples, seconds or math.inf, option("maxfail") or math.inf)
            search.shrink()
        finally:
            request.node.user_properties.append(("guard_scenarios", search.result.outcomes))
            request.node.user_properties.append((PROPERTY, dataclasses.asdict(search.result)))
        search.fail_if_found()
        if PASSED not in search.result.outcomes:
            raise NotChecked("every generated scenario was declined, or met a known bug")
        engine.checks.add("tokens")  # it may have compared them in forks

    return run


def _new_server(request: pytest.FixtureRequest, own: str | None, *extra: str) -> Server:
    from pytest_vllm_guard.engine.drivers import settings, starts
    from pytest_vllm_guard.engine.drivers.server import Server

    setup, target = _setup_of(request), request.node.stash[TARGET]
    if own:
        return Server([*shlex.split(own), *extra], os.environ, is_exact=False)
    why_no_worker = starts.check_features(setup, target)
    return Server(
        [*settings.serve_arguments(setup, target, has_workers=not why_no_worker), *extra],
        os.environ | settings.engine_variables(setup),
        settings.is_exact(setup, target),
        why_no_worker,
    )


@pytest.fixture
def server(request: pytest.FixtureRequest, guard_running: dict[Any, Server]) -> Iterator[Server]:
    """A real `vllm serve` on loopback. In `reuse` mode it is kept while it is sound."""
    setup, own = _setup_of(request), request.config.getoption("guard_serve")
    running = guard_running.get(setup)
    is_new = running is None or running.is_spoiled or running.process.poll() is not None
    if is_new or running is None:
        _stop_all(guard_running)
        running = guard_running[setup] = _new_server(request, own)
    request.node.stash[SERVER] = running
    running.checks.clear()
    try:
        if is_new:
            _check_smoke(running, is_ours=not own)
            request.node.stash[METRICS] = running.metric_names()
        yield running
    finally:
        print(running.take_new_log())


def _check_smoke(server: Server, is_ours: bool) -> None:
    from pytest_vllm_guard.engine.workloads.load import Load

    try:
        server.await_ready()
        smoke = Load(server, stall_seconds=float("inf"))  # a first request may compile
        smoke.send(1)
        smoke.watch()
    except CheckFailed as failure:
        if not is_ours:
            raise
        raise HarnessError(f"the smoke check of the server failed: {failure}") from failure


@pytest.fixture
def start_server(
    request: pytest.FixtureRequest, guard_running: dict[Any, Server]
) -> Iterator[Callable[..., Server]]:
    """`start_server(*flags)` starts a server with more flags, or raises StartFailed."""
    _stop_all(guard_running)
    with contextlib.ExitStack() as started:

        def start(*flags: str) -> Server:
            new = request.node.stash[SERVER] = _new_server(request, None, *flags)
            started.callback(new.stop)
            started.callback(lambda: print(new.log()))
            new.await_ready()
            return new

        yield start


@pytest.fixture
def server_load(request: pytest.FixtureRequest, server: Server) -> Load:
    """Sends checked requests to `server`, and watches its progress."""
    from pytest_vllm_guard.engine.workloads.load import Load

    return Load(server, request.config.getoption("guard_stall"))


@pytest.fixture
def inject_fault(request: pytest.FixtureRequest, server: Server) -> Callable[..., Any]:
    """`with inject_fault(title, signal) as detection`: signals a process of the busy server."""
    from pytest_vllm_guard.engine.workloads.injection import inject
    from pytest_vllm_guard.engine.workloads.load import Load

    @contextlib.contextmanager
    def injecting(
        title: str, fault: signal.Signals, stall_seconds: float = 5
    ) -> Iterator[Detection]:
        load = Load(server, stall_seconds)
        with inject(server, load, title, fault) as detection:
            request.node.user_properties.append(("guard_injected", str(detection)))
            request.node.user_properties.append(("guard_diagnosis", detection.diagnosis))
            yield detection

    return injecting
