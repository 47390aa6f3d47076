"""Starts a deployment's own server, with its real weights, for `measure --start`."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.installed import require_installed
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.deployment.variables import Variables
from pytest_vllm_guard.engine.server import Server
from pytest_vllm_guard.hardware.driver import compatibility_variables
from pytest_vllm_guard.hardware.variables import common_variables
from pytest_vllm_guard.report.terminal import show

_KEY = "vllm-guard"
# The last of a repeated flag counts, so these undo the deployment's own key and certificate.
_PLAIN_HTTP = ("--api-key", _KEY, "--ssl-keyfile=", "--ssl-certfile=")


@contextlib.contextmanager
def serving(command: ServeCommand, seconds: float) -> Iterator[Server]:
    require_installed("vllm")
    if command.model:
        raise SetupError("--model stands in for the weights, which a measurement needs; omit it")
    theirs = Variables.of(command)
    variables = theirs.over(os.environ, command) | common_variables()
    folder = command.folder if os.path.isdir(command.folder) else None  # noqa: PTH112
    variables |= compatibility_variables(variables, folder)
    if theirs.notes:
        show(theirs.notes)
    words = [*command.local_arguments, *_PLAIN_HTTP]
    # The server inherits our variables, of which the deployment may unset some.
    for name in {*command.unset_variables} - {*variables}:
        os.environ.pop(name, None)
    server = Server(words, variables, is_exact=False, folder=folder, api_key=_KEY)
    try:
        server.await_ready(seconds)
        yield server
    finally:
        server.stop()
        with contextlib.redirect_stdout(sys.stderr):
            show(["The server's log:", server.log()])
