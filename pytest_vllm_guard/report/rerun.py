"""The command that runs one test again as it was run."""

from __future__ import annotations

import os
import shlex
import sys
from typing import TYPE_CHECKING

from pytest_vllm_guard.core.secrets import hide_secrets
from pytest_vllm_guard.hardware.gpus import CPU_PLATFORM
from pytest_vllm_guard.report.record import Gpu

if TYPE_CHECKING:
    import pytest

_DEFAULTS = {
    "tier": "quick",
    "seed": 0,
    "examples": None,
    "emulate": None,
    "deployment": None,
    "serve": None,
}


def rerun_command(config: pytest.Config, test: str, gpu: Gpu | None) -> str:
    file, separator, name = test.partition("::")
    path, here = config.rootpath / file, config.invocation_params.dir
    path = path.relative_to(here) if path.is_relative_to(here) else path
    words = ["pytest", f"{path}{separator}{name}"]
    if gpu and gpu["simulated"]:
        words += ["--guard-gpu=sim"]
        is_engine = gpu["gpu_class"] == CPU_PLATFORM.gpu_class
        if not is_engine:
            words += ["-m", gpu["gpu_class"]]
        elif config.getoption("guard_deployment") and config.getoption("markexpr"):
            words += ["-m", config.getoption("markexpr")]
    for option, default in _DEFAULTS.items():
        if (value := config.getoption(f"guard_{option}")) != default:
            words.append(f"--guard-{option}={value}")
    return in_this_python(words)


def in_this_python(words: list[str]) -> str:
    """A module and its arguments, as a shell command."""
    search_path = os.environ.get("PYTHONPATH")
    prefix = f"PYTHONPATH={shlex.quote(search_path)} " if search_path else ""
    return prefix + shlex.join([sys.executable, "-m", *hide_secrets(words)])
