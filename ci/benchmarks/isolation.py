"""Measures what isolation adds to a trivial test with torch imported, beside other isolators.

    $(ci/stack peers) -m ci.benchmarks.isolation

Run nothing else on the machine meanwhile. Exits with 1 if a target is missed.
"""

from __future__ import annotations

import importlib.metadata
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ci.benchmarks.costs import report

TESTS = 500
ROUNDS = 3
# Each label maps to the distribution whose plugin is loaded, and to that plugin's options.
RUNNERS = {
    "reuse": ("pytest-vllm-guard", "-p timeout --guard --guard-mode=reuse"),
    "fresh": ("pytest-vllm-guard", "-p timeout --guard"),
    "pytest-forked": ("pytest-forked", "--forked"),
    "pytest-isolate": ("pytest-isolate", "--isolate"),
    "pytest-isolated": ("pytest-isolated", "--isolated"),
}
FEWER_TESTS = {"pytest-isolated": 5}  # it imports torch again for each test


def seconds(runner: str | None, count: int) -> float:
    """Times a whole pytest process. If `runner` is None, pytest runs with no plugin."""
    options = []
    if runner:
        distribution, words = RUNNERS[runner]
        points = importlib.metadata.distribution(distribution).entry_points.select(group="pytest11")
        options = [*(f"-p{point.name}" for point in points), *words.split()]
    with tempfile.TemporaryDirectory() as folder:
        tests = "".join(f"def test_{number}(): pass\n" for number in range(count))
        Path(folder, "test_trivial.py").write_text(f"import torch\n{tests}")
        environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        environment["PYTHONPYCACHEPREFIX"] = str(Path(sys.prefix, "bytecode"))
        environment["PYTEST_ADDOPTS"] = " ".join(options)
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        started = time.perf_counter()
        command = [sys.executable, "-m", "pytest", "-q"]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        elapsed = time.perf_counter() - started
    if f"{count} passed" not in done.stdout:
        sys.exit(f"{runner} did not pass its tests:\n{done.stdout}{done.stderr}")
    return elapsed


def added_milliseconds(runner: str) -> float:
    count = FEWER_TESTS.get(runner, TESTS)
    added = (seconds(runner, count) - seconds(None, count) for _ in range(ROUNDS))
    return 1000 * statistics.median(added) / count


def main() -> int:
    names = ("pytest", "torch", *FEWER_TESTS, "pytest-forked", "pytest-isolate")
    print({name: importlib.metadata.version(name) for name in names}, f"{os.cpu_count()} cores")
    seconds("fresh", 1)  # fills the caches
    added = {}
    for runner in RUNNERS:
        added[runner] = added_milliseconds(runner)
        print(f"{runner}: {added[runner]:.1f} ms added to each test", flush=True)
    met = []
    for mode, share in (("reuse", 0.1), ("fresh", 1.0)):
        ratio = added[mode] / added["pytest-forked"]
        growth = seconds(mode, 10 * TESTS) / seconds(mode, TESTS)
        met.append(report(f"{mode}, as a share of pytest-forked", ratio, high=share))
        met.append(report(f"{mode}, time for ten times the tests", growth, high=10))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
