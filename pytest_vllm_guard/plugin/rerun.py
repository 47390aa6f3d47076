"""Writes the command that runs one test again with the same options."""

from __future__ import annotations

import pytest

from pytest_vllm_guard.hardware.gpus import CPU_PLATFORM, GpuTarget
from pytest_vllm_guard.hardware.targets import gpu_options
from pytest_vllm_guard.report.commands import in_this_python

_DEFAULTS = {
    "tier": "quick",
    "seed": 0,
    "examples": None,
    "emulate": None,
    "deployment": None,
    "server": None,
    "serve": None,
}


def rerun_command(config: pytest.Config, test: str, gpu: GpuTarget | None) -> str:
    file, separator, name = test.partition("::")
    path, here = config.rootpath / file, config.invocation_params.dir
    path = path.relative_to(here) if path.is_relative_to(here) else path
    words = ["pytest", f"{path}{separator}{name}"]
    if gpu == CPU_PLATFORM:
        words += ["--guard-gpu=sim"]
        if config.getoption("guard_deployment") and config.getoption("markexpr"):
            words += ["-m", config.getoption("markexpr")]
    elif gpu and gpu.simulated:
        words += gpu_options(gpu)
    for option, default in _DEFAULTS.items():
        if (value := config.getoption(f"guard_{option}")) != default:
            words.append(f"--guard-{option}={value}")
    words += ["--guard-trust-code"] * config.getoption("guard_trust_code")
    return in_this_python(words)
