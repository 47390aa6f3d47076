"""Says how to start a process of ours in which the installed vLLM works on a command line."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pytest_vllm_guard.core.cache import INHERITED_VARIABLE, cache_root
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.deployment.input_screen import named_paths
from pytest_vllm_guard.deployment.variables import Variables
from pytest_vllm_guard.engine.manifest import Feature
from pytest_vllm_guard.fence.folder import Fence
from pytest_vllm_guard.hardware.driver import compatibility_variables
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.simulator.environment import variables_outside

# With -c, Python would import from the command's folder, which may be the model's.
_START = "import sys; sys.path[:] = filter(None, sys.path); from {} import main; main()"

RankCount = Literal["few", "all"]
"""With `few`, a miniature has two ranks for each kind of parallelism in use."""


@dataclass(frozen=True)
class Order:
    """Tells that process what to do."""

    command: ServeCommand
    gpu: GpuTarget
    act: Literal["check", "full", "miniature"]
    seed: int = 0
    without: Feature | None = None
    finds_the_layer: bool = False
    source: str = ""
    """This is the path of vLLM's `csrc/`, whose kernels a miniature executes."""
    seeds: int = 1
    """A miniature plays the traffic of so many seeds, from `seed` on."""
    last_stage: str = ""
    """It goes no further. A miniature still ends that kind of request, and compares it."""
    ranks: RankCount = "few"

    @property
    def all_seeds(self) -> range:
        return range(self.seed, self.seed + self.seeds)


@dataclass(frozen=True)
class Start:
    module: str
    """The process runs this module's `main`."""
    variables: dict[str, str]
    folder: str | None
    named: list[str] = field(default_factory=list)
    """The deployment names these paths."""
    trusts_code: bool = False
    theirs: Variables = field(default_factory=Variables)

    @classmethod
    def of(
        cls, module: str, command: ServeCommand, gpu: GpuTarget, ours: Mapping[str, str]
    ) -> Start:
        """`ours` has the variables that put a process on this GPU."""
        theirs = Variables.of(command)
        variables = {**theirs.over(variables_outside(), command), **ours, "PYTHONSAFEPATH": "1"}
        variables[INHERITED_VARIABLE] = str(cache_root())
        folder = command.folder if os.path.isdir(command.folder) else None  # noqa: PTH112
        if not gpu.simulated:
            variables |= compatibility_variables(variables, folder)
            # Inductor's default lies below TMPDIR, which lasts for one run.
            variables.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_root() / "private/inductor"))
            if command.cards is not None:
                variables["CUDA_VISIBLE_DEVICES"] = command.cards
        kept = {name: value for name, value in variables.items() if "VLLM_GUARD_" not in name}
        named = [*named_paths(command), *filter(None, [theirs.hub_cache])]
        return cls(module, kept, folder, list(map(str, named)), command.trusts_code, theirs)

    def words(self, *arguments: str | Path) -> list[str]:
        return [sys.executable, "-c", _START.format(self.module), *map(str, arguments)]

    @contextlib.contextmanager
    def fenced(self, scratch: Path) -> Iterator[tuple[Fence, dict[str, str]]]:
        """Yields a fence in this temporary folder, and the process's variables behind it."""
        with contextlib.closing(Fence(scratch, self.named, self.trusts_code)) as fence:
            outputs = {name: tempfile.mkdtemp(dir=fence.temporary) for name in self.theirs.outputs}
            yield fence, fence.around(self.variables | outputs)
