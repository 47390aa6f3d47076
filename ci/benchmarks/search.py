"""Measures how soon the search finds three bugs, how it scales, and whether its memory grows."""

from __future__ import annotations

import argparse
import contextlib
import math
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from ci.benchmarks.costs import report
from ci.maintain.suite_runs import python_of, run_suite
from pytest_vllm_guard.report.exploration import searches_in
from pytest_vllm_guard.report.record import RunRecord

_BUGS, _SECONDS = {"vllm_42490": True, "vllm_42655": True, "vllm_49377": False}, 300
_SECONDS_BETWEEN_LOOKS = 10


def seeds(folder: Path) -> bool:
    record = run_suite("vllm-0.17.1", folder / "seeds.json", "ci/benchmarks/untold.py", "-mh100")
    met = []
    for bug, has_drafts in _BUGS.items():
        own = (e for e in record.results if e.case and bool(e.case["speculation"]) == has_drafts)
        times = [each.properties["found"].get(bug, math.inf) for each in own]
        print(f"{bug}: after {times} s")
        met.append(report("  seeds in time", sum(each <= _SECONDS for each in times), low=9))
    return all(met)


def _explore(folder: Path, workers: int, minutes: float, *more: str) -> psutil.Popen:
    words = [python_of("vllm"), "-m", "pytest_vllm_guard", "explore", "--guard-gpu=sim"]
    words += ["--gpu=h100", f"--minutes={minutes}", f"--json={folder}/run.json", *more]
    words += [*["--tx=popen"] * workers, f"--out={folder}", "examples/serve.sh"]
    return psutil.Popen(words, stdout=subprocess.DEVNULL)


def cores(folder: Path) -> bool:
    def scenarios_a_second(workers: int) -> float:
        _explore(folder, workers, 1.5).wait()
        searches = [each for _, each in searches_in(RunRecord.read(folder / "run.json"))]
        rates = [sum(each.outcomes.values()) / each.seconds for each in searches]
        rate = workers * statistics.fmean(rates)  # one worker takes the two engines in turn
        print(f"{rate:.2f} scenarios a second, with {workers}")
        return rate

    return report("two workers against one", scenarios_a_second(2) / scenarios_a_second(1), 1.8)


def memory(folder: Path) -> bool:
    sizes = []
    with _explore(folder, 1, 60, "-kdeployment") as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                tree = [process, *process.children(recursive=True)]
                sizes.append(sum(each.memory_full_info().pss for each in tree) / 1e9)
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(_SECONDS_BETWEEN_LOOKS)
    sixth = len(sizes) // 6
    first, last = statistics.median(sizes[:sixth]), statistics.median(sizes[-sixth:])
    print(f"{first:.2f} GB in the first ten minutes, and {last:.2f} in the last")
    return report("growth", last / first, high=1.05)


if __name__ == "__main__":
    measures = {each.__name__: each for each in (seeds, cores, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not measures[parser.parse_args().measure](Path(scratch)))
