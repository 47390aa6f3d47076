"""Measures what a crash and the invariants cost in the engine suite, with no GPU.

    $(ci/stack vllm) -m ci.benchmarks.engine

Leave the machine to it. Exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from ci.benchmarks.costs import measure, report
from ci.maintain.suite_runs import CHECKOUT

CRASHES = 10
TESTS = f"""
import os, time, pytest

@pytest.fixture(autouse=True)
def noted():
    with open("starts", "a") as file:
        print(time.time(), file=file)

@pytest.mark.parametrize("number", range({CRASHES + 1}))
def test_crash(engine, number):
    os.abort()

def test_steps(engine, record_property):
    seconds = dict(all=0, vllm=0)

    def timed(real, account, sign=1):
        def call(*arguments, **options):
            started = time.perf_counter()
            result = real(*arguments, **options)
            seconds[account] += sign * (time.perf_counter() - started)
            return result
        return call

    # vLLM's time is the driver's, less that of our listeners within it.
    from pytest_vllm_guard.engine.drivers.worker_observer import _Observer
    recorder = engine.driver.recorder
    engine.driver.advance = timed(engine.driver.advance, "vllm")
    for owner, name in zip(
        (recorder, recorder, _Observer, _Observer),
        ("note_orders", "note_results", "_note_rows", "_note_tokens"),
    ):
        setattr(owner, name, timed(getattr(owner, name), "vllm", -1))
    for number in range(4):
        engine.add(str(number), 4, max_tokens=100)
    timed(engine.wait, "all")()
    record_property("share", seconds["all"] / seconds["vllm"] - 1)
"""


def pytest(*arguments: object) -> list[str]:
    options = ["-q", "-p", "no:cacheprovider", "--guard-gpu=sim", *map(str, arguments)]
    return [sys.executable, "-m", "pytest", *options]


def benchmark(folder: Path, whole_suite: bool) -> bool:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    (folder / "test_costs.py").write_text(TESTS)
    record = folder / "record.json"
    steps = pytest("-k", "steps", f"--guard-json={record}")
    measure(steps, cwd=folder)  # fills the caches
    (folder / "starts").unlink()
    cost = measure(steps, cwd=folder)
    (result,) = json.loads(record.read_text())["results"]
    start = cost.seconds - result["seconds"]
    (folder / "starts").unlink()
    measure(pytest("-k", "crash"), cwd=folder, expected_status=1)
    times = list(map(float, (folder / "starts").read_text().split()))
    crash = statistics.median(later - earlier for earlier, later in itertools.pairwise(times))
    print(f"a start: {start:.1f} s; from a crash to the next test: {crash:.2f} s")
    met = [
        report("a crash, as a share of a start", crash / start, high=0.1),
        report("invariants, as a share of step time", result["properties"]["share"], high=0.2),
    ]
    if whole_suite:
        cost = measure(pytest(CHECKOUT / "engine_tests"))
        print(f"quick tier: {cost}")
        met.append(report("peak memory in GB", cost.peak_gb, high=8))
    return all(met)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--short", action="store_true", help="leave out the whole quick tier")
    whole_suite = not parser.parse_args().short
    with tempfile.TemporaryDirectory() as folder:
        return 0 if benchmark(Path(folder), whole_suite) else 1


if __name__ == "__main__":
    sys.exit(main())
