"""Runs any command on a simulated GPU, with its kernels executed, and judges what they met."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
from pathlib import Path

from pytest_vllm_guard.cli.arguments import add_gpu_class
from pytest_vllm_guard.cli.parser import Parser
from pytest_vllm_guard.core import numbers
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.text import say
from pytest_vllm_guard.deployment.other_programs import builds_an_engine
from pytest_vllm_guard.deployment.texts import text_of
from pytest_vllm_guard.hardware.targets import choose_gpu
from pytest_vllm_guard.isolation.foreground import run_in_the_foreground
from pytest_vllm_guard.simulator import problems
from pytest_vllm_guard.simulator.cuda.execution import NO_PTX_VARIABLE, is_forbidden
from pytest_vllm_guard.simulator.environment import simulated_variables
from pytest_vllm_guard.simulator.policy import SCRIPTED_ENGINE, SIMULATE
from pytest_vllm_guard.simulator.sources import SOURCE_VARIABLE, csrc_folder

_NO_NUMBERS = (
    "The GPU was SIMULATED, and the weights were dummies. No model's numbers were computed, so any "
    "tokens mean nothing."
)


def main(arguments: list[str]) -> int:
    parser = Parser(prog="vllm-guard simulate", description=__doc__)
    add_gpu_class(parser)
    parser.add_argument("--source", type=Path, metavar="PATH", help=csrc_folder.HELP)
    parser.add_argument("--guard-emulate", type=numbers.work, choices=[0], help="execute no PTX")
    parser.add_argument(
        "--engine",
        action="store_true",
        help="run a script's `LLM(...)` at full size, with no weights and no numbers",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    options = parser.parse_args(arguments)
    if not (command := options.command[options.command[:1] == ["--"] :]):
        parser.error("give the command after --, as in: -- pytest tests/kernels/core")
    if options.guard_emulate == 0 or _turns_emulation_off(command):
        os.environ[NO_PTX_VARIABLE] = "1"
    is_engine = options.engine or _needs_graphs(command)
    csrc = (
        None
        if is_engine
        else csrc_folder.find_csrc(options.source, Path.cwd(), *Path.cwd().parents)
    )
    gpu = choose_gpu("sim", options.gpu)
    variables = {
        **os.environ,
        **simulated_variables(gpu, SCRIPTED_ENGINE if is_engine else SIMULATE),
        SOURCE_VARIABLE: "" if is_forbidden() else str(csrc or ""),
    }
    source = f"vLLM's C++ kernels from {csrc}" if csrc else "no source of vLLM"
    say(f"{gpu}, with {'dummy weights' if is_engine else source}")
    with problems.collecting(variables) as met:
        status, crash = run_in_the_foreground(command, variables)
    for text in filter(None, (*(each.text for each in met), crash, _NO_NUMBERS * is_engine)):
        say(text)
    if status < 0:
        return 128 - status
    # A script may never look at a kernel's output, or may fail for want of it.
    return (met[0].status if met else None) or status


def _needs_graphs(command: list[str]) -> bool:
    """A script's engine captures CUDA graphs unless it is eager, and only --engine allows that."""
    if not (command[1:] and "python" in Path(command[0]).name and command[1].endswith(".py")):
        return False
    with contextlib.suppress(SetupError):
        text = text_of(Path(command[1]))
        return builds_an_engine(text) and "enforce_eager" not in text
    return False


def _turns_emulation_off(command: list[str]) -> bool:
    """pytest imports plugins before it reads this option, and they may launch kernels."""
    text = " ".join((os.environ.get("PYTEST_ADDOPTS", ""), *command))
    given = re.findall(r"--guard-emulate[=\s]+(\S+)", text)
    return bool(given and re.fullmatch(r"['\"]?0*\.?0*['\"]?", given[-1]))
