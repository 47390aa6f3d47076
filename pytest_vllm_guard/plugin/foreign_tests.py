"""Under `vllm-guard simulate`, runs each test of any suite with its kernels executed.

Such a test knows nothing of us, so its own outcome counts only if every kernel of it ran.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator, Iterator

import pytest

from pytest_vllm_guard.core.errors import HarnessError, NotChecked
from pytest_vllm_guard.plugin.fixtures import CASE, TARGET, gpu_of
from pytest_vllm_guard.simulator.commands import BUDGET_VARIABLE, budget, is_simulating_a_command
from pytest_vllm_guard.simulator.cuda import runtime

_GIGA = 1e9


def is_foreign(item: pytest.Item) -> bool:
    """A kernel family's case chooses for itself what is executed."""
    return is_simulating_a_command() and TARGET in item.stash and CASE not in item.stash


@contextlib.contextmanager
def executing(item: pytest.Item) -> Iterator[None]:
    __tracebackhide__ = True
    from pytest_vllm_guard.simulator.commands import sources

    gpu, earlier = gpu_of(item), runtime.count_launches()
    work = _GIGA * (item.config.getoption("guard_emulate") or float(os.environ[BUDGET_VARIABLE]))
    try:
        with gpu.watching(), budget.limited_to(work), gpu.emulating():
            yield
    except HarnessError as gap:
        raise NotChecked(f"a gap of the simulator: {gap}") from gap
    except NotChecked:
        raise
    except BaseException:
        gpu.emulations += [True] if runtime.count_launches() > earlier else []
        raise
    finally:
        if files := sorted({sources.file_of[name] for name in gpu.launched & {*sources.file_of}}):
            item.user_properties.append(("guard_compiled_from", files))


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
            self._made += (
                [fixturedef] if fixturedef.scope != "function" and budget.has_stopped() else []
            )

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
