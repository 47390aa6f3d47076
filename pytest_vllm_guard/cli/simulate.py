"""Runs any command on a simulated GPU, with its kernels executed, and exits as it does."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from pytest_vllm_guard.cli.arguments import add_gpu_class
from pytest_vllm_guard.cli.parser import Parser
from pytest_vllm_guard.core.text import say
from pytest_vllm_guard.hardware.targets import choose_gpu
from pytest_vllm_guard.isolation.foreground import run_in_the_foreground
from pytest_vllm_guard.simulator.commands import COMMAND_VARIABLE, problems
from pytest_vllm_guard.simulator.cuda.execution import executor_variables
from pytest_vllm_guard.simulator.environment import simulated_variables
from pytest_vllm_guard.simulator.sources import SOURCE_VARIABLE, finding


def main(arguments: list[str]) -> int:
    parser = Parser(prog="vllm-guard simulate", description=__doc__)
    add_gpu_class(parser)
    parser.add_argument("--source", type=Path, metavar="PATH", help=finding.HELP)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    options = parser.parse_args(arguments)
    if not (command := options.command[options.command[:1] == ["--"] :]):
        parser.error("give the command after --, as in: -- pytest tests/kernels/core")
    csrc = finding.find_csrc(options.source, Path.cwd(), *Path.cwd().parents)
    gpu = choose_gpu("sim", options.gpu)
    variables = {
        **os.environ,
        **simulated_variables(gpu),
        **executor_variables(),
        COMMAND_VARIABLE: "1",
        SOURCE_VARIABLE: str(csrc or ""),
    }
    say(f"{gpu}, with " + (f"vLLM's C++ kernels from {csrc}" if csrc else "no source of vLLM"))
    with problems.collecting(variables) as met:
        status, crash = run_in_the_foreground(command, variables)
    for text in filter(None, (*met, crash)):
        say(text)
    return status if status >= 0 else 128 - status
