"""The reaper, which is the parent of a fork server or of one program.

It runs no test code, so it always survives to end the processes that tests started.
"""

from __future__ import annotations

import contextlib
import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from pytest_vllm_guard.isolation import crash_recorder, processes
from pytest_vllm_guard.isolation.wire import Wire

ROLE_VARIABLE = "PYTEST_GUARD_ROLE"

_AWAITED = {signal.SIGCHLD, signal.SIGTERM}


def command(function: str) -> list[str]:
    """Returns a command that runs a function of this module on the supervisor's import path."""
    code = (
        f"import json, os, sys; role = json.loads(os.environ[{ROLE_VARIABLE!r}]); "
        f"sys.path[:] = role['path']; import {__name__} as reaper; reaper.{function}(role)"
    )
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return [sys.executable, *flags, "-c", code]


def start(
    function: str,
    role: dict[str, Any],
    variables: Mapping[str, str],
    pass_fds: Iterable[int] = (),
    **options: Any,
) -> tuple[subprocess.Popen[bytes], Wire]:
    """In the supervisor: starts a reaper that runs `function`. `options` are those of Popen."""
    ours, theirs = socket.socketpair()
    role = {**role, "supervisor": os.getpid(), "wire": theirs.fileno()}
    with theirs:
        process = subprocess.Popen(
            command(function),
            env={**variables, ROLE_VARIABLE: json.dumps(role, default=str)},
            pass_fds=[theirs.fileno(), *pass_fds],
            start_new_session=True,
            **options,
        )
    return process, Wire(ours)


def dismiss(process: subprocess.Popen[bytes]) -> None:
    """In the supervisor: has a reaper end everything below it, and waits for that."""
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(10 * processes.GRACE_SECONDS)


def _take_charge(role: dict[str, Any]) -> Iterable[int]:
    """Returns the signal mask that the child must go back to."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    processes.on_parents_death(signal.SIGTERM)
    processes.adopt_orphans()
    # A core file of a process with torch in it takes seconds and most of a gigabyte.
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    if os.getppid() != role["supervisor"]:
        os._exit(0)
    return mask


def reap(role: dict[str, Any]) -> NoReturn:
    mask = _take_charge(role)
    if (fork_server := os.fork()) == 0:
        processes.on_parents_death(signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        wire = Wire.inherited(os.dup(role["wire"]))
        wire.send("born", pid=os.getpid())
        wire.close()
        run_pytest(role)
    status = _wait(fork_server)
    processes.end_descendants()
    if status is None:
        shutil.rmtree(role["records"], ignore_errors=True)
    else:
        Wire.inherited(role["wire"]).send("fork_server_ended", status=status)
    os._exit(0)


def reap_program(role: dict[str, Any]) -> NoReturn:
    mask, wire = _take_charge(role), Wire.inherited(role["wire"])
    if order := wire.receive():
        if (program := os.fork()) == 0:
            processes.on_parents_death(signal.SIGKILL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.chdir(order["folder"])
            os.execve(order["words"][0], order["words"], order["variables"])
        wire.send("born", pid=program)
        if (status := _wait(program)) is not None:
            wire.send("ended", status=status)
            # The supervisor must not mistake the deaths that we cause for the program's faults.
            signal.sigwait({signal.SIGTERM})
    processes.end_descendants()
    shutil.rmtree(role["scratch"], ignore_errors=True)
    os._exit(0)


def run_pytest(role: dict[str, Any]) -> NoReturn:
    for descriptor in (role["wire"], *role["output"], *role["terminal"]):
        if descriptor is not None:
            os.set_inheritable(descriptor, False)
    crash_recorder.watch_this_process(role["preloaded"], role["records"])
    import pytest

    sys.argv[:] = role["argv"]
    sys.exit(pytest.main(role["arguments"]))


def take_role() -> dict[str, Any] | None:
    """Takes this process's role out of the environment, so that no nested pytest inherits it."""
    text = os.environ.pop(ROLE_VARIABLE, None)
    role: dict[str, Any] | None = json.loads(text) if text else None
    return role


def _wait(child: int) -> int | None:
    """Returns the child's status, or None if the supervisor ends or dismisses us first."""
    while signal.sigwait(_AWAITED) == signal.SIGCHLD:
        pid, status = os.waitpid(child, os.WNOHANG)
        if pid:
            return os.waitstatus_to_exitcode(status)
    return None
