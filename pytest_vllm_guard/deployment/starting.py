"""Says how to start a process of ours in which the installed vLLM works on a command line."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.hardware.driver import compatibility_variables
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.simulator.environment import variables_outside

ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
"""A rehearsal applies these too."""
# A script's other variables, such as LD_PRELOAD and PYTHONPATH, could run its code.
_PASSED_ON = ("VLLM_", "HF_", "HUGGING", "TRANSFORMERS_")
_CACHE = re.compile(r"HF_HOME|\w+_CACHE(_ROOT|_DIR)?|VLLM_CONFIG_ROOT")
# With -c, Python would import from the command's folder, which may be the model's.
_START = "import sys; sys.path[:] = filter(None, sys.path); from {} import main; main()"


@dataclass(frozen=True)
class Start:
    module: str
    """The process runs this module's `main`."""
    variables: dict[str, str]
    folder: str | None

    @classmethod
    def of(
        cls, module: str, command: ServeCommand, gpu: GpuTarget, ours: Mapping[str, str]
    ) -> Start:
        """`ours` has the variables that put a process on this GPU."""
        variables = variables_for(command, ours)
        folder = command.folder if os.path.isdir(command.folder) else None  # noqa: PTH112
        if not gpu.simulated:
            variables |= compatibility_variables(variables, folder)
        kept = {name: value for name, value in variables.items() if "VLLM_GUARD_" not in name}
        return cls(module, kept, folder)

    def words(self, output: Path) -> list[str]:
        return [sys.executable, "-c", _START.format(self.module), str(output)]


def variables_for(command: ServeCommand, ours: Mapping[str, str]) -> dict[str, str]:
    given = {
        name: command.local(value)
        for name, value in command.variables.items()
        if _is_passed_on(name, command)
    }
    outside = variables_outside()
    for name in filter(lambda each: each.startswith(_PASSED_ON), command.unset_variables):
        outside.pop(name, None)
    variables = {**outside, **given, **ours, "PYTHONSAFEPATH": "1"}
    if "VLLM_LOGGING_CONFIG_PATH" in given:  # that file and its logs belong to the server
        variables["VLLM_LOGGING_CONFIG_PATH"] = ""
    return variables


def notes_on_variables(command: ServeCommand) -> list[str]:
    """Names each variable that the deployment sets and vLLM does not get here."""
    named = " ".join(command.assumptions)
    kept_back = {name for name in command.variables if not _is_passed_on(name, command)}
    groups = {
        "Set, but not passed to the server, which therefore lacks them": command.left_behind,
        "Left out, as their values are not known": [
            name for name in command.unknown_variables if f"{name} was left out" not in named
        ],
        "Not applied here, as they may name the server's files or run its code": sorted(
            kept_back - {*command.own_variables, *ALLOCATOR_VARIABLES, "CUDA_VISIBLE_DEVICES"}
        ),
    }
    return [f"{fate}: {', '.join(names)}." for fate, names in groups.items() if names]


def _is_passed_on(name: str, command: ServeCommand) -> bool:
    value = command.variables[name]
    is_in_the_image = command.image and _CACHE.fullmatch(name) and command.local(value) == value
    return name.startswith(_PASSED_ON) and not is_in_the_image
