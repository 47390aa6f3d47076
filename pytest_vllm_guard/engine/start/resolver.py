"""Has the installed vLLM judge a command line, in a process of its own."""

from __future__ import annotations

import contextlib
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import msgspec

from pytest_vllm_guard.core import installed
from pytest_vllm_guard.core.relay import Relay
from pytest_vllm_guard.core.text import fit_to_show
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.deployment.variables import LOGGING_VARIABLE
from pytest_vllm_guard.engine.judgements import Deployment, Judgement
from pytest_vllm_guard.engine.safety import consent
from pytest_vllm_guard.engine.start.launch import Start
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.hardware.variables import real_variables, toolkit_for
from pytest_vllm_guard.isolation.processes import on_parents_death
from pytest_vllm_guard.simulator.environment import simulated_variables

_LIMIT_SECONDS = 900
_POLL_SECONDS = 0.1
_LOGGING_LEFT_OUT = "It was left out, as it names the server's logs and may name code."
_MAY_REACH_OUT = ("command line", "configuration", "model")


def resolve(command: ServeCommand, gpu: GpuTarget, shows_log: bool = False) -> Deployment:
    installed.require_installed("vllm")
    ours = simulated_variables(gpu) if gpu.simulated else real_variables(gpu, toolkit_for(gpu))
    start = Start.of(f"{__package__}.checks", command, gpu, ours)
    last_line = ""

    def hear(lines: str) -> None:
        nonlocal last_line
        last_line = lines.strip().rpartition("\n")[2][:200] or last_line
        if shows_log:
            print(lines, end="", file=sys.stderr, flush=True)

    with (
        tempfile.TemporaryDirectory() as scratch,
        start.fenced(Path(scratch)) as (fence, variables),
    ):
        output, request = Path(scratch, "deployment.json"), msgspec.json.encode((command, gpu))
        with contextlib.closing(Relay(hear)) as relay:
            ending = _run_judge(request, replace(start, variables=variables), output, relay)
        refused = fence.refused()
        if output.exists():
            found = msgspec.json.decode(output.read_bytes(), type=Deployment)
        else:
            found = Deployment(
                str(command), gpu.gpu_class, [Judgement("start", "not_checked", "Python ended")]
            )
    found.notes += start.theirs.notes
    found.judgements += map(consent.judgement_of, start.theirs.withheld)
    if command.variables.get(LOGGING_VARIABLE):
        passed = Judgement(LOGGING_VARIABLE, "passed")
        untried = Judgement(LOGGING_VARIABLE, "not_checked", _LOGGING_LEFT_OUT)
        found.judgements = [untried if each == passed else each for each in found.judgements]
    if refused:
        _allow_for(refused, found)
    if ending:
        found.notes.append(f"vLLM's process ended {ending}. Its last line: {last_line}")
    found.command, found.notes = fit_to_show(str(command)), list(map(fit_to_show, found.notes))
    found.judgements = [
        Judgement(fit_to_show(each.subject), each.outcome, fit_to_show(each.text))
        for each in found.judgements
    ]
    return found


def _allow_for(refused: str, found: Deployment) -> None:
    """The stage that stopped the check may have failed only because of the fence."""
    stages = [each for each in found.judgements if each.subject in _MAY_REACH_OUT]
    if stopped := next((each for each in stages if each.outcome != "passed"), None):
        doubted = Judgement(stopped.subject, "not_checked", f"{refused}. Then: {stopped.text}")
        found.judgements[found.judgements.index(stopped)] = doubted
    else:
        found.notes.append(f"{refused}.")


def _run_judge(request: bytes, start: Start, output: Path, relay: Relay) -> str | None:
    """Says how the process ended, if it did not end well."""
    deadline = time.monotonic() + _LIMIT_SECONDS
    with tempfile.TemporaryFile() as given:
        given.write(request)
        given.seek(0)
        process = subprocess.Popen(
            start.words(output),
            stdin=given,
            stdout=relay.file,
            stderr=subprocess.STDOUT,
            cwd=start.folder,
            env=start.variables,
            preexec_fn=lambda: on_parents_death(signal.SIGKILL),
        )
    try:
        while process.poll() is None:
            if time.monotonic() > deadline:
                return f"when {_LIMIT_SECONDS} s had passed"
            relay.pass_on()
            time.sleep(_POLL_SECONDS)
    finally:
        process.kill()
        process.wait()
    return f"with status {process.returncode}" if process.returncode else None
