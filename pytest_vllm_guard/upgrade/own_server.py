"""Starts a deployment's own server, with its real weights, for `measure --start`."""

from __future__ import annotations

import contextlib
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.errors import HARNESS_EXIT_STATUS, SetupError
from pytest_vllm_guard.core.installed import require_installed
from pytest_vllm_guard.core.text import fit_to_show, say, show_lines
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked, StartFailed
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.engine.drivers.server import Server, free_port
from pytest_vllm_guard.engine.safety import consent
from pytest_vllm_guard.engine.start import refusals
from pytest_vllm_guard.engine.start.errors import lack_of_this_machine
from pytest_vllm_guard.engine.start.launch import Start
from pytest_vllm_guard.fence.folder import Fence
from pytest_vllm_guard.hardware.gpus import CPU_PLATFORM, GpuTarget
from pytest_vllm_guard.hardware.machine import inspect_machine
from pytest_vllm_guard.hardware.variables import common_variables, real_variables, toolkit_for

_KEY = "vllm-guard"
_PROGRAM = "pytest_vllm_guard.engine.safety.server"
_NOTE = re.compile(r"^vllm-guard: (.*)", re.MULTILINE)


@contextlib.contextmanager
def serving(command: ServeCommand, seconds: float) -> Iterator[tuple[Server, list[str]]]:
    """Yields the server, and notes on how it differs from the deployment's."""
    require_installed("vllm")
    if command.model:
        raise SetupError("--model stands in for the weights, which a measurement needs; omit it")
    gpu = _gpu_for(command)
    ours = real_variables(gpu, toolkit_for(gpu)) if gpu else common_variables()
    start = Start.of(_PROGRAM, command, gpu or CPU_PLATFORM, ours)
    if start.theirs.withheld:
        raise _not_tried(f"{', '.join(start.theirs.withheld)} names code; {consent.REMEDY}")
    say("starting the server")
    with (
        tempfile.TemporaryDirectory() as scratch,
        start.fenced(Path(scratch)) as (fence, variables),
    ):
        fence.keep_port(port := free_port())
        server = Server(
            [*command.local_arguments, "--api-key", _KEY],  # the last of a repeated flag counts
            variables,
            is_exact=False,
            folder=start.folder,
            api_key=_KEY,
            program=start.words(str(gpu.count if gpu else 0)),
            port=port,
        )
        try:
            _await(server, seconds, gpu, fence)
            notes = [*start.theirs.notes, *_NOTE.findall(server.log())]
            yield server, list(map(fit_to_show, notes))
        finally:
            server.stop()
            with contextlib.redirect_stdout(sys.stderr):
                show_lines(["The server's log:", server.log()])


def _gpu_for(command: ServeCommand) -> GpuTarget | None:
    """With none, vLLM may still have another platform."""
    machine = inspect_machine(setting=command.cards)
    if machine.problem:
        raise _not_tried(f"this machine's NVIDIA GPU is unusable ({machine.problem})")
    return machine.gpu if machine.gpu and not machine.gpu.simulated else None


def _await(server: Server, seconds: float, gpu: GpuTarget | None, fence: Fence) -> None:
    try:
        server.await_ready(seconds)
    except StartFailed as failure:
        if failure.status == HARNESS_EXIT_STATUS:
            raise _not_tried(server.log().strip().rpartition("\n")[2]) from None
        if why := fence.refused() or _why_it_is_ours(failure.cause or "", server.log(), gpu):
            raise _not_tried(f"{why}; {failure.message}") from None
        cause = failure.cause and fit_to_show(failure.cause)
        raise StartFailed(failure.status, cause, failure.seconds) from None
    except CheckFailed as late:  # a download or a compiler may take any time
        raise _not_tried(f"{late.message}; {fence.refused() or 'raise --max-seconds'}") from None


def _why_it_is_ours(cause: str, log: str, gpu: GpuTarget | None) -> str | None:
    if seams.pattern("upgrade.remote_code").search(cause) and consent.REMEDY in log:
        return f"the model has code of its own; {consent.REMEDY}"
    kind, _, text = cause.partition(": ")
    if kind == "FileNotFoundError" or refusals.is_unreachable(Exception(cause)):
        return "a file that it needs is not to be had here"
    if seams.pattern("upgrade.busy_gpu").search(cause):
        return "another process has the memory of its GPUs"
    return lack_of_this_machine(kind, text) or (None if gpu else "this machine has no NVIDIA GPU")


def _not_tried(why: str) -> NotChecked:
    return NotChecked(fit_to_show(f"the server could not be started here: {why}"))
