"""Is a live server still producing tokens? Unlike /health, this suits a liveness probe."""

from __future__ import annotations

import os
from collections.abc import Iterator

import psutil

from pytest_vllm_guard.cli.parser import Parser
from pytest_vllm_guard.core.errors import SetupError, Status
from pytest_vllm_guard.core.numbers import positive_seconds
from pytest_vllm_guard.core.text import show_lines
from pytest_vllm_guard.live import addresses
from pytest_vllm_guard.live.client import PROBE_SECONDS
from pytest_vllm_guard.live.watch import Watch


def main(words: list[str]) -> int:
    parser = Parser(
        "vllm-guard watch",
        description=__doc__,
        epilog=addresses.EPILOG,
    )
    add = parser.add_argument
    add("url", metavar="URL", help="such as http://127.0.0.1:8000")
    add(
        "--stall-after",
        type=positive_seconds,
        default=60.0,
        metavar="SECONDS",
        help="how long a busy engine may make no progress (default: 60)",
    )
    add(
        "--for",
        dest="seconds",
        type=positive_seconds,
        metavar="SECONDS",
        help="how long to watch (default: until a stall)",
    )
    add(
        "--pid",
        type=int,
        help="on a stall, print the stacks of this process and its descendants",
    )
    addresses.add_key_option(parser)
    options = parser.parse_args(words)
    root = _process(options.pid) if options.pid is not None else None
    probe_seconds = min(PROBE_SECONDS, max(options.stall_after, 1))
    server = addresses.client_for(options.url, probe_seconds, options.send_key_unverified)
    status, text = Watch(server, options.stall_after, lambda line: show_lines([line])).run(
        options.seconds
    )
    show_lines([text])
    if root and status == Status.FOUND:
        show_lines(_stacks(root))
    return status


def _process(pid: int) -> psutil.Process:
    try:
        return psutil.Process(pid)
    except (psutil.Error, ValueError, OverflowError):
        raise SetupError(f"--pid: there is no process {pid} here; give the server's") from None


def _stacks(root: psutil.Process) -> Iterator[str]:
    from pytest_vllm_guard.isolation.inspection import read_stacks

    try:
        tree = [each for each in (root, *root.children(recursive=True)) if each.pid != os.getpid()]
    except psutil.Error:
        yield f"Process {root.pid} has ended."
        return
    for stacks in read_stacks(tree):
        yield f"\nThe {stacks.name} is {stacks.state}:\n\n{stacks.describe()}"
