"""Runs any command on a simulated GPU, with its kernels executed, and judges what they met."""

from __future__ import annotations

import argparse
import os
import re
from pathlib import Path

from pytest_vllm_guard.cli.arguments import add_gpu_class
from pytest_vllm_guard.cli.parser import Parser
from pytest_vllm_guard.core import numbers
from pytest_vllm_guard.core.text import say
from pytest_vllm_guard.hardware.targets import choose_gpu
from pytest_vllm_guard.isolation.foreground import run_in_the_foreground
from pytest_vllm_guard.simulator import problems
from pytest_vllm_guard.simulator.cuda.execution import NO_PTX_VARIABLE, is_forbidden
from pytest_vllm_guard.simulator.environment import simulated_variables
from pytest_vllm_guard.simulator.policy import SIMULATE
from pytest_vllm_guard.simulator.sources import SOURCE_VARIABLE, csrc_folder


def main(arguments: list[str]) -> int:
    parser = Parser(prog="vllm-guard simulate", description=__doc__)
    add_gpu_class(parser)
    parser.add_argument("--source", type=Path, metavar="PATH", help=csrc_folder.HELP)
    parser.add_argument("--guard-emulate", type=numbers.work, choices=[0], help="execute no PTX")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    options = parser.parse_args(arguments)
    if not (command := options.command[options.command[:1] == ["--"] :]):
        parser.error("give the command after --, as in: -- pytest tests/kernels/core")
    if options.guard_emulate == 0 or _turns_emulation_off(command):
        os.environ[NO_PTX_VARIABLE] = "1"
    csrc = csrc_folder.find_csrc(options.source, Path.cwd(), *Path.cwd().parents)
    gpu = choose_gpu("sim", options.gpu)
    variables = {
        **os.environ,
        **simulated_variables(gpu, SIMULATE),
        SOURCE_VARIABLE: "" if is_forbidden() else str(csrc or ""),
    }
    say(f"{gpu}, with " + (f"vLLM's C++ kernels from {csrc}" if csrc else "no source of vLLM"))
    with problems.collecting(variables) as met:
        status, crash = run_in_the_foreground(command, variables)
    for text in filter(None, (*(each.text for each in met), crash)):
        say(text)
    if status < 0:
        return 128 - status
    # A script may never look at a kernel's output, or may fail for want of it.
    return (met[0].status if met else None) or status


def _turns_emulation_off(command: list[str]) -> bool:
    """pytest imports plugins before it reads this option, and they may launch kernels."""
    text = " ".join((os.environ.get("PYTEST_ADDOPTS", ""), *command))
    given = re.findall(r"--guard-emulate[=\s]+(\S+)", text)
    return bool(given and re.fullmatch(r"['\"]?0*\.?0*['\"]?", given[-1]))
