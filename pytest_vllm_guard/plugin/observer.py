"""Runs in the test process, and reports what each GPU test checked and why it ended."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, get_args

import pytest

from pytest_vllm_guard.core.errors import HarnessError
from pytest_vllm_guard.core.evidence import Check
from pytest_vllm_guard.core.findings import Finding, message_of, origin_of, shorten_paths
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.engine.manifest import Miniature, Rehearsal
from pytest_vllm_guard.engine.start import settlement
from pytest_vllm_guard.hardware.kernel_downloads import explaining_shortages
from pytest_vllm_guard.isolation import pytest_internals
from pytest_vllm_guard.isolation.attachments import FINDING, Attachment
from pytest_vllm_guard.plugin import foreign_tests
from pytest_vllm_guard.plugin.causes import LoggedCause, cause_in_log
from pytest_vllm_guard.plugin.engine_fixtures import METRICS, SCENARIO, SERVER, SETUP
from pytest_vllm_guard.plugin.fixtures import CASE, GPU, TARGET, gpu_of
from pytest_vllm_guard.plugin.rehearse_fixture import REHEARSED, RehearsalFailed, rehearses
from pytest_vllm_guard.simulator.cuda import ledger
from pytest_vllm_guard.simulator.policy import policy
from pytest_vllm_guard.simulator.sources import compiled_files

_SUMMARY_LENGTH = 400
_CHECKS_IN_ORDER = get_args(Check)


@dataclass
class Observation:
    checks: list[Check] = field(default_factory=list)
    is_emulated: bool = False
    is_by_contract: bool = False
    facts: dict[str, Any] | None = None
    """These are a scenario's facts, which are known only once it has run."""
    logged_cause: LoggedCause | None = None
    metrics: list[str] = field(default_factory=list)
    finding: Finding | None = None
    """This is what the test raised. In the report, a descendant's crash takes its place."""
    rehearsal: Rehearsal | None = None
    miniature: Miniature | None = None


OBSERVATION = Attachment("guard_observation", Observation)


class Observer:
    def __init__(self, config: pytest.Config) -> None:
        self._fixtures = foreign_tests.SharedFixtures()
        if policy().foreign:
            config.pluginmanager.register(self._fixtures)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        if TARGET not in item.stash:
            return (yield)
        with _skipping_the_unchecked(), explaining_shortages():
            if SCENARIO in item.stash:
                try:
                    yield
                except Exception as error:
                    item.stash[SCENARIO].raise_if_broken(error)
                    raise
                item.stash[SCENARIO].finish()
                return None
            if SETUP in item.stash and item.stash[TARGET].place == "simulated-gpu":
                try:
                    return (yield)
                finally:  # what a server's kernels met is the cause of anything else
                    ledger.take_problems().raise_first()
            if SETUP in item.stash or rehearses(item):
                return (yield)
            is_foreign = foreign_tests.is_foreign(item)
            with foreign_tests.executing(item) if is_foreign else gpu_of(item).watching():
                return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        downloads = explaining_shortages() if TARGET in item.stash else contextlib.nullcontext()
        kernels: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if foreign_tests.is_foreign(item) and not item.get_closest_marker("skip"):
            kernels = self._fixtures.setting_up(item)
        with _skipping_the_unchecked(), downloads, kernels:
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None]:
        with foreign_tests.tearing_down(item, nextitem):
            yield

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        with _sparing_tensors(item, call):
            report = yield
        if TARGET in item.stash and (report.when == "call" or not report.passed):
            error = call.excinfo.value if call.excinfo else None
            # The marker expects a fault of vLLM's, and not one of ours.
            if hasattr(report, "wasxfail") and isinstance(error, HarnessError):
                report.outcome = "failed"
                del report.wasxfail
            finding = _finding(error) if report.failed and error is not None else None
            if finding:
                FINDING.put(report, finding)
            OBSERVATION.put(report, _observe(item, finding))
            for properties in (item.user_properties, report.user_properties):
                properties.extend(_properties_of(item))
        return report


def _properties_of(item: pytest.Item) -> list[tuple[str, list[str]]]:
    if not (gpu := item.stash.get(GPU, None)):
        return []
    lists = {
        "guard_compiled_from": compiled_files(gpu.launched),
        "guard_contracts": sorted(gpu.contracts) if True in gpu.emulations else [],
        "guard_unchecked_launchers": sorted(gpu.unchecked_launchers),
    }
    return [(name, names) for name, names in lists.items() if names]


def _observe(item: pytest.Item, finding: Finding | None) -> Observation:
    gpu, scenario = item.stash.get(GPU, None), item.stash.get(SCENARIO, None)
    server = item.stash.get(SERVER, None)
    made: set[str] = {check for each in (gpu, scenario, server) if each for check in each.checks}
    facts = scenario.facts() if scenario else None
    if rehearsed := item.stash.get(REHEARSED, None):
        made |= {"configuration", *(rehearsed.rehearsal.checks if rehearsed.rehearsal else ())}
        made |= {*(rehearsed.miniature.run.checks if rehearsed.miniature else ())}
        facts = settlement.facts_of(rehearsed)
    return Observation(
        checks=[check for check in _CHECKS_IN_ORDER if check in made],
        is_emulated=gpu is not None and set(gpu.emulations) == {True},
        is_by_contract=gpu is not None and bool(gpu.contracts),
        facts=facts,
        logged_cause=cause_in_log(server.log()) if server and finding else None,
        metrics=item.stash.get(METRICS, []),
        finding=finding,
        rehearsal=rehearsed.rehearsal if rehearsed else None,
        miniature=rehearsed.miniature if rehearsed else None,
    )


def _sparing_tensors(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> contextlib.AbstractContextManager[Any]:
    """pytest prints a failing function's arguments, and torch may convert gigabytes for that."""
    if not (call.excinfo and CASE in item.stash and GPU in item.stash):
        return contextlib.nullcontext()
    from pytest_vllm_guard.kernels.tensors import PrintingLayouts

    return PrintingLayouts()


@contextlib.contextmanager
def _skipping_the_unchecked() -> Iterator[None]:
    __tracebackhide__ = True
    try:
        yield
    except NotChecked as reason:
        raise pytest_internals.skip_at_the_test(str(reason)) from None


def _finding(error: BaseException) -> Finding:
    if isinstance(error, RehearsalFailed):
        return error.finding
    if isinstance(error, CheckFailed):
        return Finding.of_check(error)
    text = shorten_paths(message_of(error))
    if isinstance(error, HarnessError):
        text = text.replace(type(error).__name__, "Harness error", 1)
        return Finding("harness", text[:_SUMMARY_LENGTH])
    return Finding("exception", text[:_SUMMARY_LENGTH], origin_of(error))
