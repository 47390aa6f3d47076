"""The `vllm-guard` command."""

from __future__ import annotations

import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from pytest_vllm_guard.cli.parser import Parser
from pytest_vllm_guard.core.errors import SetupError, Status
from pytest_vllm_guard.core.secrets import remember_secrets
from pytest_vllm_guard.core.text import fit_to_show

COMMANDS = {
    "run": "run the shipped suites, from any folder",
    "check": "will this `vllm serve` start on the installed vLLM, and with what?",
    "rehearse": "start this `vllm serve`'s real engine without its weights, and send it requests",
    "explore": "play generated traffic on a miniature, and shrink what fails",
    "simulate": "run any command, such as vLLM's own tests, on a simulated GPU",
    "measure": "record a live server's answers and speed, for compare",
    "compare": "what regressed and what was fixed, between two run records",
    "report": "show a run record, or write it as HTML or Markdown",
    "upgrade": "check, test and compare two stacks, for one verdict",
    "bisect": "find the first release on which a failure appears, or goes away",
    "triage": "name the cause of a crash from its logs",
    "watch": "is a live server still producing tokens?",
    "cache": "show or clear what we have built and installed",
}


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    parser = Parser(prog="vllm-guard")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    # What follows the command is its own: argparse would take some of pytest's options.
    name = parser.parse_args(words[:1]).command
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        remember_secrets(words)
        return int(importlib.import_module(f"{__name__}.{name}").main(words[1:]))
    except SetupError as error:
        print(fit_to_show(f"vllm-guard {name}: {error}"), file=sys.stderr)
        return Status.BAD_INPUT
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as under `head`; Python would flush, and fail again, on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
