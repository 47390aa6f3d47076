"""Measures the simulated kernel suite with an empty cache, and beside a bare loop.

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
from typing import Any

from ci.benchmarks.costs import measure, report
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
    return report("rate, as a share of the bare loop's", ours / bare, low=0.25)


def cold_tier_is_met(folder: Path) -> bool:
    os.environ["VLLM_GUARD_CACHE"] = str(folder / "cache")
    print(f"cold: {(cold := measure(suite()))}", flush=True)
    least = 0.9 * len(os.sched_getaffinity(0))
    met = [
        report("cores that were busy while it compiled", cold.busy_cores, low=least),
        report("peak memory in GB", cold.peak_gb, high=6),
    ]
    return all(met)


def warm_tier_is_met(earlier: Path) -> bool:
    """Both must have run before, so that their caches are warm."""
    theirs: dict[str, Any] = {"cwd": earlier, "env": {**os.environ, "PYTHONPATH": str(earlier)}}
    now, before = measure(suite()).seconds, measure(suite(checkout=earlier), **theirs).seconds
    print(f"warm: {now:.0f} s, and {before:.0f} s in {earlier}")
    return report("the warm tier's time, against the other checkout's", now / before, high=1.5)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--rate", action="store_true", help="only the rate, in the usual cache")
    only.add_argument("--cold", action="store_true", help="only the tier in an empty cache")
    only.add_argument("--against", type=Path, help="only the warm tier, beside that checkout's")
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    print(installed.versions(), f"on {os.cpu_count()} cores")
    if options.against:
        return not warm_tier_is_met(options.against.resolve())
    with tempfile.TemporaryDirectory() as folder:
        met = [] if options.rate else [cold_tier_is_met(Path(folder))]
        met += [] if options.cold else [rate_is_met(Path(folder))]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
