"""Runs any command on a simulated GPU, with its kernels executed, and exits as it does."""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
from pathlib import Path

from pytest_vllm_guard.cli.arguments import add_gpu_class
from pytest_vllm_guard.cli.parser import Parser
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.text import fit_to_show
from pytest_vllm_guard.hardware.targets import choose_gpu
from pytest_vllm_guard.isolation.foreground import run_in_the_foreground
from pytest_vllm_guard.simulator.build.executor import build_executor
from pytest_vllm_guard.simulator.commands import BUDGET_VARIABLE, SOURCE_VARIABLE, problems
from pytest_vllm_guard.simulator.cuda.execution import EXECUTOR_VARIABLE
from pytest_vllm_guard.simulator.environment import simulated_variables

_USUAL_BUDGET = 100


def main(arguments: list[str]) -> int:
    parser = Parser(prog="vllm-guard simulate", description=__doc__)
    add_gpu_class(parser)
    parser.add_argument(
        "--source",
        type=Path,
        metavar="FOLDER",
        help="a checkout or unpacked source distribution of vLLM, whose csrc/ has its C++ kernels "
        "(default: the one that we are in, or that vLLM is installed from)",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    options = parser.parse_args(arguments)
    if not (command := options.command[options.command[:1] == ["--"] :]):
        parser.error("give the command after --, as in: -- pytest tests/kernels/core")
    csrc, gpu = _find_csrc(options.source), choose_gpu("sim", options.gpu)
    variables = {
        **os.environ,
        **simulated_variables(gpu),
        EXECUTOR_VARIABLE: str(build_executor()),
        BUDGET_VARIABLE: str(_USUAL_BUDGET),
        SOURCE_VARIABLE: str(csrc or ""),
    }
    _say(f"{gpu}, with " + (f"vLLM's C++ kernels from {csrc}" if csrc else "no source of vLLM"))
    with problems.collecting(variables) as met:
        status, crash = run_in_the_foreground(command, variables)
    for text in filter(None, (*met, crash)):
        _say(text)
    return status if status >= 0 else 128 - status


def _find_csrc(given: Path | None) -> Path | None:
    if given is not None:
        if not _is_vllms_source(given):
            raise SetupError(
                f"--source: {given} has no csrc/ with vLLM's torch_bindings.cpp; "
                "name a checkout of vLLM, or its unpacked source distribution"
            )
        return given.resolve() / "csrc"
    installed = importlib.util.find_spec("vllm")
    homes = [Path(installed.origin).parents[1]] if installed and installed.origin else []
    found = filter(_is_vllms_source, (Path.cwd(), *Path.cwd().parents, *homes))
    return next((folder / "csrc" for folder in found), None)


def _is_vllms_source(folder: Path) -> bool:
    return any(any(folder.glob(f"csrc/{below}torch_bindings.cpp")) for below in ("", "moe/"))


def _say(text: str) -> None:
    print(fit_to_show(f"vllm-guard: {text}"), file=sys.stderr, flush=True)
