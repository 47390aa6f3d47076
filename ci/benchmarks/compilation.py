"""Measures what the simulated kernel suite compiles, beside FlashInfer's stock build.

    $(ci/stack vllm) -m ci.benchmarks.compilation

It builds in an empty cache, so leave the machine to it. Exits with 1 if a target is missed.
"""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from ci.benchmarks.costs import Cost, measure, report
from ci.benchmarks.kernels import HOST_ONLY, PROFILE, suite
from pytest_vllm_guard.core.cache import cache_root
from pytest_vllm_guard.hardware.toolkit import find_toolkit
from pytest_vllm_guard.hardware.variables import common_variables
from pytest_vllm_guard.simulator.build.compilers import build_tools
from pytest_vllm_guard.simulator.environment import simulated_workspace

CASES = "d128 and bf16 and (small_prefill or small_decode)"
COMPILED = ("objects/*/*.o", "simulator/*/*.so*", "executor/*/*.so", "modules/*-*/**/*.*")


def build_stock(workspace: Path, tools: Path, folder: Path) -> tuple[int, Cost]:
    """Runs the build files that FlashInfer wrote, in another folder and with the real nvcc."""
    nvcc = re.search(r'"\$0\.py" (.*) "\$@"', (tools / "cached_nvcc").read_text())
    assert nvcc
    script = []
    for index, original in enumerate(workspace.glob("**/cached_ops/*/build.ninja")):
        module = folder / str(index)
        module.mkdir(parents=True)
        text, found = re.subn(r"(?m)^nvcc = .*", f"nvcc = {nvcc[1]}", original.read_text())
        assert found
        (module / "build.ninja").write_text(text.replace(str(original.parent), str(module)))
        script.append(f"ninja -C {module}")
    environment = {**os.environ, **common_variables()}
    return len(script), measure(["sh", "-ec", "\n".join(script)], env=environment)


def compiled_files() -> set[Path]:
    return {path for pattern in COMPILED for path in cache_root().glob(pattern)}


def benchmark(folder: Path) -> bool:
    os.environ["VLLM_GUARD_CACHE"] = str(folder / "cache")
    command = suite(HOST_ONLY, "-k", CASES)
    cold, warm = measure(command), measure(command)
    print(f"cold: {cold}\nwarm: {warm}", flush=True)

    earlier = compiled_files()
    copy = shutil.copytree(sys.prefix, folder / "stack", symlinks=True, copy_function=os.link)
    print(f"in a second environment: {measure([copy / 'bin' / 'python', *command[1:]])}")
    added = len(compiled_files() - earlier)

    gpu = PROFILE.simulated()
    tools = build_tools(find_toolkit(gpu.capability))
    modules, stock = build_stock(simulated_workspace(gpu), tools, folder / "stock")
    print(f"stock build of {modules} modules: {stock}")
    share = (cold.cpu_seconds - warm.cpu_seconds) / stock.cpu_seconds
    met = [
        report("compilation, as a share of stock's CPU time", share, high=0.25),
        report("files compiled for the second environment", added, high=0),
    ]
    return all(met)


if __name__ == "__main__":
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # The second environment is made of hard links, so it must be on the first one's disk.
    with tempfile.TemporaryDirectory(dir=Path(sys.prefix).parent) as scratch:
        sys.exit(not benchmark(Path(scratch)))
