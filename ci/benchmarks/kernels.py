"""Measures the simulated kernel suite beside an earlier commit's, and beside a bare loop.

    $(ci/stack vllm) -m ci.benchmarks.kernels

It builds in an empty cache, so leave the machine to it. Exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ci.benchmarks import checked_cases
from ci.benchmarks.costs import Cost, export, measure, report
from ci.maintain.suite_runs import CHECKOUT
from pytest_vllm_guard.core import installed
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.simulator.environment import simulated_variables

PROFILE = PROFILES["b200"]
LOOPED_CASES = "(test_prefill_lengths or test_prefill_edges) and fa2"
HOST_ONLY = "--guard-emulate=0"
ROUNDS = 5


def suite(*options: str, checkout: Path = CHECKOUT) -> list[str]:
    chosen = [str(checkout / "kernel_tests"), "-m", "b200", "--guard-gpu=sim", *options]
    return [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *chosen]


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
    return report("rate, as a share of the bare loop's", ours / bare, low=0.4)


def run_tier(checkout: Path, folder: Path, *options: str) -> Cost:
    """Each checkout has a cache of its own in the folder, which starts empty."""
    variables = {
        "PYTHONPATH": f"{checkout}{os.pathsep}{folder}",
        "VLLM_GUARD_CACHE": str(folder / ("cache" if checkout == CHECKOUT else "earlier-cache")),
        checked_cases.RECORD_VARIABLE: str(folder / "earlier.json"),
    }
    cost = measure(suite(*options, checkout=checkout), cwd=checkout, env=os.environ | variables)
    print(f"{checkout.name}: {cost}", flush=True)
    return cost


def tiers_are_met(folder: Path, commit: str) -> bool:
    """The cases that the commit lacks or skips are measured apart."""
    earlier = export(commit, folder / commit)
    shutil.copy(checked_cases.__file__, folder)
    same = ("-p", "checked_cases")
    cold_before = run_tier(earlier, folder, f"--guard-json={folder / 'earlier.json'}")
    cold = run_tier(CHECKOUT, folder, *same, f"--guard-json={folder / 'record.json'}")
    warm_before, warm = run_tier(earlier, folder, *same), run_tier(CHECKOUT, folder, *same)
    print("with all the other cases too, first and again:")
    for _ in range(2):
        run_tier(CHECKOUT, folder)
    least = 0.9 * len(os.sched_getaffinity(0))
    met = [
        report("cores that were busy while it compiled", cold.busy_cores, low=least),
        report("the cold tier's CPU time", cold.cpu_seconds / cold_before.cpu_seconds, high=0.5),
        report("the warm tier's CPU time", warm.cpu_seconds / warm_before.cpu_seconds, high=0.5),
        report("peak memory in GB", cold.peak_gb, high=6),
    ]
    return all(met)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rate", action="store_true", help="measure only the rate")
    parser.add_argument("--against", default="4ad5dd3", help="the commit to compare the tier with")
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    print(installed.versions(), f"on {os.cpu_count()} cores")
    with tempfile.TemporaryDirectory() as name:
        met = [] if options.rate else [tiers_are_met(Path(name), options.against)]
        met.append(rate_is_met(Path(name)))
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
