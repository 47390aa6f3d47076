"""Under `vllm-guard simulate`, runs each test of any suite with its kernels executed.

Such a test knows nothing of us, so its own outcome counts only if every kernel of it ran.
"""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator

import pytest

from pytest_vllm_guard.core.errors import HarnessError
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.isolation.attachments import FINDING
from pytest_vllm_guard.isolation.contract import RETIRES_ITS_PROCESS
from pytest_vllm_guard.plugin.fixtures import CASE, TARGET, gpu_of, work_budget
from pytest_vllm_guard.plugin.missing_resources import what_cut_it_short, what_was_lacking
from pytest_vllm_guard.simulator import budget
from pytest_vllm_guard.simulator.cuda import runtime
from pytest_vllm_guard.simulator.policy import policy

_CUT_SHORT = pytest.StashKey[bool]()


def is_foreign(item: pytest.Item) -> bool:
    """A kernel family's case chooses for itself what is executed."""
    return policy().foreign and TARGET in item.stash and CASE not in item.stash


@contextlib.contextmanager
def executing(item: pytest.Item) -> Iterator[None]:
    __tracebackhide__ = True
    try:
        with _executing(item):
            yield
    except NotChecked as reason:
        item.stash[_CUT_SHORT] = item.session.stash[_CUT_SHORT] = True
        if isinstance(reason.__cause__, HarnessError):  # CUDA's libraries remember an error
            item.stash[RETIRES_ITS_PROCESS] = True
        raise


@contextlib.contextmanager
def tearing_down(item: pytest.Item, following: pytest.Item | None) -> Iterator[None]:
    """A test that we cut short has not tidied up, which must not fail a fixture or a later test.

    The other cases of its function make the same changes, so they may keep the process.
    """
    function = item.nodeid.partition("[")[0]
    is_its_last = following is None or following.nodeid.partition("[")[0] != function
    if is_its_last and _CUT_SHORT in item.session.stash:
        item.stash[RETIRES_ITS_PROCESS] = True
    with contextlib.suppress(Exception) if _CUT_SHORT in item.stash else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def _executing(item: pytest.Item) -> Iterator[None]:
    __tracebackhide__ = True
    gpu, earlier = gpu_of(item), runtime.count_launches()
    try:
        with (
            gpu.watching(),
            budget.limited_to(work_budget(item.config, "foreign")),
            gpu.emulating(),
        ):
            yield
    except HarnessError as gap:
        raise NotChecked(f"a gap of the simulator: {gap}") from gap
    except NotChecked:
        raise
    except BaseException as error:
        if not isinstance(error, CheckFailed) and (reason := what_was_lacking(error)):
            raise NotChecked(reason) from error
        gpu.emulations += [True] if runtime.count_launches() > earlier else []
        raise


def excuse_if_cut_short(report: pytest.TestReport) -> None:
    """The supervisor calls this, since such a test's own process is gone."""
    if (finding := FINDING.get(report)) and (reason := what_cut_it_short(finding)):
        path, line, _ = report.location
        report.outcome, report.longrepr = "skipped", (path, (line or 0) + 1, f"Skipped: {reason}")
        FINDING.put(report, None)


class SharedFixtures:
    """A fixture that was set up without a kernel's output is no good to later tests either."""

    def __init__(self) -> None:
        self._made: list[pytest.FixtureDef[object]] = []
        self._spoiled: dict[pytest.FixtureDef[object], str] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[object]
    ) -> Generator[None, object, object]:
        self._spoiled.pop(fixturedef, None)
        try:
            return (yield)
        finally:
            if fixturedef.scope != "function" and budget.has_stopped():
                self._made.append(fixturedef)

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[object]) -> None:
        self._spoiled.pop(fixturedef, None)

    @contextlib.contextmanager
    def setting_up(self, item: pytest.Item) -> Iterator[None]:
        __tracebackhide__ = True
        self._made.clear()
        try:
            with executing(item):
                yield
        except NotChecked as reason:
            self._spoiled |= dict.fromkeys(self._made, str(reason))
            raise
        for fixture, why in self._spoiled.items():
            if fixture.argname in getattr(item, "fixturenames", ()):
                raise NotChecked(why)
