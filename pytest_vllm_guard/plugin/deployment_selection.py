"""Gives the tests that ask for it the deployment of --guard-deployment."""

from __future__ import annotations

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import pytest

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.engine.judgements import Deployment
from pytest_vllm_guard.hardware.gpus import GpuTarget


def is_record(source: str) -> bool:
    if not source.endswith(".json") or "vllm serve" in source:
        return False
    with contextlib.suppress(OSError), open(source, "rb") as file:  # noqa: PTH123
        return b'"apiVersion"' not in file.read(200)  # as `kubectl get -o json` begins
    return True


def share_stream(config: pytest.Config) -> None:
    """Reads a stream before any other process starts, as each of them may need its text."""
    if not (source := config.getoption("guard_deployment")):
        return
    from pytest_vllm_guard.deployment import texts

    capture = config.pluginmanager.getplugin("capturemanager")
    if capture and source == texts.STANDARD_INPUT:
        capture.suspend_global_capture(in_=True)
    try:
        texts.share_stream(source)
    finally:
        if capture and source == texts.STANDARD_INPUT:  # only the outputs were suspended before
            capture.resume_global_capture()
            capture.suspend_global_capture()


class Deployments:
    def __init__(self, config: pytest.Config, shared: dict[str, Any]) -> None:
        """`shared` is what the supervisor has resolved, so that no fork server does it again."""
        self._config = config
        self._resolved: dict[str, Deployment | SetupError] = {}
        if shared:
            import msgspec

            self._resolved.update(msgspec.convert(shared, dict[str, Deployment]))

    def on(self, gpu: GpuTarget) -> Deployment:
        if gpu.gpu_class not in self._resolved:
            try:
                self._resolved[gpu.gpu_class] = self._resolve(gpu)
            except SetupError as error:
                self._resolved[gpu.gpu_class] = SetupError(f"--guard-deployment: {error}")
        found = self._resolved[gpu.gpu_class]
        if isinstance(found, SetupError):
            raise found
        return found

    def _resolve(self, gpu: GpuTarget) -> Deployment:
        from pytest_vllm_guard.deployment import commands, input_screen
        from pytest_vllm_guard.engine import supervisor
        from pytest_vllm_guard.report import check_records

        source = self._config.getoption("guard_deployment")
        if source is None:
            raise SetupError("a selected test needs this option; give it your `vllm serve ...`")
        if is_record(source):
            return check_records.recorded_deployment(Path(source), gpu)
        command = commands.from_text(source, self._config.getoption("guard_server"))
        command.trusts_code = self._config.getoption("guard_trust_code")
        input_screen.screen(command)
        preloads = not self._config.getoption("guard_no_preload")
        return supervisor.check(command, gpu, preloads=preloads)

    def for_fork_servers(self) -> dict[str, Any]:
        """Leaves out the long lists, because the result travels in an environment variable."""
        return {
            name: dataclasses.asdict(found)
            | {"flag_defaults": {}, "known_variables": [], "metrics": []}
            | {"rehearsal": None, "miniature": None}
            for name, found in self._resolved.items()
            if isinstance(found, Deployment)
        }
