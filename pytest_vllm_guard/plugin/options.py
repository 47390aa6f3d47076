"""The command-line options."""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path

import pytest

from pytest_vllm_guard.core import numbers
from pytest_vllm_guard.hardware.targets import GPU_OPTION
from pytest_vllm_guard.simulator.sources import csrc_folder

MODES = ("fresh", "reuse")


def add_options(parser: pytest.Parser) -> None:
    add = parser.getgroup("vllm-guard").addoption
    add("--guard", action="store_true", help="isolate every test from crashes and hangs")
    add(
        "--guard-mode",
        choices=MODES,
        help="give each test a new process (default), or keep one until a test fails",
    )
    add("--guard-gpu", **GPU_OPTION)
    add(
        "--guard-tier",
        choices=("quick", "full"),
        default="quick",
        help="how wide the sweeps are (default: quick)",
    )
    add(
        "--guard-emulate",
        type=numbers.work,
        metavar="WORK",
        help="with no GPU, execute the kernels of cases up to so many billion multiplications "
        "(default: 1, or 20 in the full tier; 0 for none)",
    )
    add("--guard-source", type=Path, metavar="PATH", help=csrc_folder.HELP)
    add(
        "--guard-known",
        choices=("auto", "fail"),
        default="auto",
        help="auto (default) makes a known bug with no released fix an xfail",
    )
    add(
        "--guard-no-preload",
        action="store_true",
        help="preload no crash recorder into isolated tests and the programs that they start",
    )
    add("--guard-json", metavar="PATH", help="write the run record to this file")
    add("--guard-html", metavar="PATH", help="write the report as one page")
    add("--guard-markdown", metavar="PATH", help="write a summary for a pull request")
    add(
        "--guard-min-checked",
        type=numbers.count,
        metavar="COUNT",
        help="fail the run if fewer cases than this were checked",
    )
    add(
        "--guard-resume",
        action="store_true",
        help="keep the results that the --guard-json record has, and run only the other tests",
    )
    add(
        "--guard-deployment",
        metavar="'vllm serve ...'",
        help="also sweep this deployment: a command line, a file, - or check's record",
    )
    add("--guard-reached", action="append", type=Path, help=argparse.SUPPRESS)  # for `upgrade`
    add(
        "--guard-server",
        metavar="NUMBER|NAME",
        help="which server to take, if the file of --guard-deployment starts several",
    )
    add(
        "--guard-trust-code",
        action="store_true",
        help="run the code that the deployment names, such as its plugins and the model's own",
    )
    add(
        "--guard-compile-timeout",
        type=numbers.limit_seconds,
        default=1800.0,
        metavar="SECONDS",
        help="how long one test may wait for compilers, apart from --timeout (default: 1800)",
    )
    add(
        "--guard-examples",
        type=numbers.count,
        metavar="COUNT",
        help="how many scenarios to generate for each engine (default: 12, or 300 in the full "
        "tier), and how many attention shapes (100, or 3000)",
    )
    add(
        "--guard-search-seconds",
        type=numbers.positive_seconds,
        metavar="SECONDS",
        help="generate scenarios for this long on each engine",
    )
    add("--guard-shards", type=int, default=1, help=argparse.SUPPRESS)  # `explore` gives these two
    add("--guard-scripts", type=Path, help=argparse.SUPPRESS)
    add(
        "--guard-seed",
        type=int,
        default=0,
        metavar="SEED",
        help="seed what is generated, and the order of emulated warps",
    )
    add(
        "--guard-serve",
        type=_command_line,
        metavar="'[vllm serve] MODEL FLAGS'",
        help="what the `server` fixture starts, in place of the tiny model",
    )
    add(
        "--guard-soak",
        type=numbers.limit_seconds,
        default=0.0,
        metavar="SECONDS",
        help="repeat the server's load test for this long (default: one round)",
    )
    add(
        "--guard-stall",
        type=numbers.positive_seconds,
        default=60.0,
        metavar="SECONDS",
        help="how long a server under load may go without a token (default: 60)",
    )


def _command_line(text: str) -> str:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error}; quote it as for a shell") from None
    arguments = words[2:] if words[:2] == ["vllm", "serve"] else words
    if not arguments:
        raise argparse.ArgumentTypeError("give what follows `vllm serve`: the model, then flags")
    return shlex.join(arguments)
