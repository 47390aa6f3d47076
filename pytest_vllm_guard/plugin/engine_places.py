"""Decides where an engine runs if its test is for a simulated GPU."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_vllm_guard.core import installed
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.datatypes.engines import EngineSetup
from pytest_vllm_guard.hardware.gpus import CPU_PLATFORM, GpuTarget
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.hardware.toolkit import find_toolkit
from pytest_vllm_guard.simulator.cuda import execution
from pytest_vllm_guard.simulator.sources import SOURCE_VARIABLE, csrc_folder, download

_STANDS_FOR_OTHERS = "h100"


@dataclass(frozen=True)
class EnginePlaces:
    csrc: str = ""
    """vLLM's C++ kernels are compiled from this."""
    lack: str = ""
    """This says why no simulated GPU can compute an engine, which leaves the CPU platform."""

    @classmethod
    def find(cls, config: pytest.Config, gpu: GpuTarget) -> EnginePlaces:
        """Raises SetupError only for a wrong --guard-source."""
        csrc = source_of(config)
        if execution.is_forbidden():
            return cls(lack="--guard-emulate is 0")
        try:
            installed.require_installed("vllm")
            find_toolkit(_computing(gpu).capability)
            return cls(csrc or str(download.fetch_csrc()))
        except SetupError as error:
            return cls(lack=str(error))

    def target(self, gpu: GpuTarget, setup: EngineSetup) -> GpuTarget:
        has_ranks = setup.ranks > 1 and setup.driver != "stepped"  # only its ranks get a switch
        return CPU_PLATFORM if self.lack or has_ranks else _computing(gpu)


def source_of(config: pytest.Config) -> str:
    """Returns the path of vLLM's `csrc/`, if that needs no download."""
    given: Path | None = config.getoption("guard_source")
    if given is None and SOURCE_VARIABLE in os.environ:  # `simulate` has chosen
        return os.environ[SOURCE_VARIABLE]
    return str(csrc_folder.find_csrc(given and config.invocation_params.dir / given) or "")


def _computing(gpu: GpuTarget) -> GpuTarget:
    return gpu if gpu.computes_engines else PROFILES[_STANDS_FOR_OTHERS].simulated()
