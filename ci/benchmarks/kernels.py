"""Measures the simulated kernel suite beside FlashInfer's stock build and beside a bare loop.

    $(ci/stack vllm) -m ci.benchmarks.kernels

It builds in an empty cache, so leave the machine to it. Exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ci.benchmarks.measuring import Cost, measure, report
from ci.maintain.running import CHECKOUT
from pytest_vllm_guard.core import installed
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.hardware.toolkit import find_toolkit
from pytest_vllm_guard.hardware.variables import common_variables
from pytest_vllm_guard.simulator.build.compilers import build_tools
from pytest_vllm_guard.simulator.environment import simulated_variables, simulated_workspace

PROFILE = PROFILES["b200"]
LOOPED_CASES = "(test_prefill_lengths or test_prefill_edges) and fa2"
HOST_ONLY = "--guard-emulate=0"
ROUNDS = 5


def suite(*options: str) -> list[str]:
    chosen = [str(CHECKOUT / "kernel_tests"), "-m", "b200", "--guard-gpu=sim", *options]
    return [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *chosen]


def build_stock(workspace: Path, tools: Path, folder: Path) -> tuple[int, Cost]:
    """Runs the build files that FlashInfer wrote, in another folder and with the real nvcc."""
    nvcc = re.search(r'"\$0\.py" (.*) "\$@"', (tools / "cached_nvcc").read_text())
    assert nvcc
    script = []
    for index, original in enumerate(workspace.glob("**/cached_ops/*/build.ninja")):
        module = folder / str(index)
        module.mkdir(parents=True)
        text = original.read_text().replace(str(tools / "nvcc"), nvcc[1])
        (module / "build.ninja").write_text(text.replace(str(original.parent), str(module)))
        script.append(f"ninja -C {module}")
    environment = {**os.environ, **common_variables()}
    return len(script), measure(["sh", "-ec", "\n".join(script)], env=environment)


def loop_rates(variables: dict[str, str], record: Path) -> tuple[float, float]:
    """Returns the cases a second of the suite and of the bare loop, without the module's load."""
    finished = []
    command = suite(HOST_ONLY, "-k", LOOPED_CASES, f"--guard-json={record}")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        for line in process.stdout:
            if dots := re.fullmatch(r"(\.+) +\[ *\d+%\]\n", line):
                finished.append((time.perf_counter(), len(dots[1])))
    rate = sum(count for _, count in finished[1:]) / (finished[-1][0] - finished[0][0])
    cases = [result["case"] for result in json.loads(record.read_text())["results"]]
    bare = subprocess.check_output(
        [sys.executable, Path(__file__).with_name("bare_loop.py")],
        input=json.dumps(cases).encode(),
        env={**os.environ, **variables},
    )
    return rate, len(cases) / float(bare.split()[-1])


def rate_is_met(folder: Path) -> bool:
    variables = simulated_variables(PROFILE.simulated())
    rounds = [loop_rates(variables, folder / "record.json") for _ in range(ROUNDS)]
    ours, bare = map(statistics.median, zip(*rounds, strict=True))
    print(f"cases a second: {ours:.0f} in the suite, {bare:.0f} in a bare loop")
    return report("rate, as a share of the bare loop's", ours / bare, low=0.25)


def benchmark(folder: Path, chosen: str) -> bool:
    os.environ["VLLM_GUARD_CACHE"] = str(folder / "cache")
    flashinfer_alone = suite(HOST_ONLY, "-k", f"({chosen}) and not triton")
    cold, warm = measure(flashinfer_alone), measure(flashinfer_alone)
    print(f"FlashInfer's cases, host-only, cold: {cold}\nand warm: {warm}", flush=True)
    rest, whole = measure(suite("-k", chosen)), measure(suite("-k", chosen))
    print(f"all, with the executor and Triton cold: {rest}\nand warm: {whole}", flush=True)
    rate = rate_is_met(folder)

    gpu = PROFILE.simulated()
    tools = build_tools(find_toolkit(gpu.capability))
    modules, stock = build_stock(simulated_workspace(gpu), tools, folder / "stock")
    print(f"stock build of {modules} modules: {stock}")
    compiling = cold.cpu_seconds - warm.cpu_seconds
    met = [
        report(
            "compilation, as a share of stock's CPU time", compiling / stock.cpu_seconds, high=0.4
        ),
        rate,
        report("peak memory in GB", max(each.peak_gb for each in (cold, rest, whole)), high=6),
    ]
    return all(met)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "-k", default="test_", help="only these cases of the quick tier, as in pytest"
    )
    parser.add_argument("--rate", action="store_true", help="only the rate, in the usual cache")
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    print(installed.versions(), f"on {os.cpu_count()} cores")
    with tempfile.TemporaryDirectory() as folder:
        met = rate_is_met(Path(folder)) if options.rate else benchmark(Path(folder), options.k)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
