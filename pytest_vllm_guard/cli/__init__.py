"""The `vllm-guard` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from pytest_vllm_guard.cli import run


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(prog="vllm-guard")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("run", help=run.__doc__)
    # What follows the command is its own: argparse would take some of pytest's options.
    parser.parse_args(words[:1])
    return run.main(words[1:])
