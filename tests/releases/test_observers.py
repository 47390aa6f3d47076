"""The engine's observers leave a deployment's choices alone, and do not vanish in silence."""

import subprocess

from ci.maintain.suite_runs import python_of
from tests.support.helpers import NEWEST

THEIR_SCHEDULER = """
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

class Theirs(AsyncScheduler):
    pass
"""
NAMES_THE_SCHEDULER = """
import types
from vllm.config import SchedulerConfig
from pytest_vllm_guard.engine.drivers import step_recorder

for own, is_async in [(None, False), (None, True), ("their_scheduler.Theirs", True)]:
    settings = SchedulerConfig.default_factory(scheduler_cls=own, async_scheduling=is_async)
    step_recorder.name_in(types.SimpleNamespace(scheduler_config=settings))
    # Another process gets no more than the name.
    other = SchedulerConfig.default_factory(scheduler_cls=settings.scheduler_cls)
    bases = [each.__name__ for each in other.get_scheduler_cls().__bases__]
    print("built:", *bases, settings.async_scheduling)
"""
AUDITS_A_MOVED_BACKEND = """
import pathlib, sys, types
from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.engine.oracles import attention_audit
from pytest_vllm_guard.hardware.gpus import CPU_PLATFORM

sys.modules["vllm"] = types.ModuleType("vllm")  # it has no backend where we look
layers = types.SimpleNamespace(static_forward_context={})
worker = types.SimpleNamespace(vllm_config=types.SimpleNamespace(compilation_config=layers))
executor = types.SimpleNamespace(collective_rpc=lambda call, args: call(worker, *args))
journal = Journal(pathlib.Path("journal.json"), False)
for backend in ("TRITON_ATTN", "FLASHINFER"):
    journal.found.backends = {"attention": [backend]}
    attention_audit.begin(executor, CPU_PLATFORM, journal)
    print(backend, journal.found.gap_codes, "engine.flashinfer_plans" in str(journal.found.gaps))
"""


def printed_by(script, folder):
    command = [python_of(NEWEST), "-c", script]
    return subprocess.check_output(command, cwd=folder, text=True, timeout=300).splitlines()


def test_the_observer_extends_the_scheduler_that_vllm_would_have_built(tmp_path):
    (tmp_path / "their_scheduler.py").write_text(THEIR_SCHEDULER)
    lines = printed_by(NAMES_THE_SCHEDULER, tmp_path)
    assert [line for line in lines if line.startswith("built:")] == [
        "built: _Recorded Scheduler False",
        "built: _Recorded AsyncScheduler True",
        "built: _Recorded Theirs True",
    ]


def test_a_backend_that_has_moved_is_a_gap_for_the_deployments_that_use_it(tmp_path):
    lines = printed_by(AUDITS_A_MOVED_BACKEND, tmp_path)
    assert lines == ["TRITON_ATTN [] False", "FLASHINFER ['unaudited'] True"]
