"""Measures a whole `upgrade` in CPU time, beside its own rehearsals and an earlier commit's.

    $(ci/stack unit) -m ci.benchmarks.sign_off --from OLD --to NEW --gpu h100 serve.sh

OLD and NEW are Pythons, so that no installation is timed. Exits with 1 if a target is missed.

The earlier commit's whole run takes hours. Its cold run is therefore stopped once the target is
met, and --narrow gives its warm run a part of its tests. Either only raises our ratio.
"""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

from ci.benchmarks.costs import children_cpu, export, report
from ci.maintain.suite_runs import CHECKOUT
from pytest_vllm_guard.core.errors import Status

_STOPPED_AT = 3.5


@dataclass(frozen=True)
class Seconds:
    whole: float
    rehearsals: float


def cpu_of(process: psutil.Process) -> float:
    used = 0.0
    for each in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            used += sum(each.cpu_times()[:4])
    return used


def upgrade(checkout: Path, cache: Path | None, *words: str, most: float = math.inf) -> Seconds:
    """The rehearsals are timed within the run, so the machine's drift leaves their ratio alone."""
    variables = {**os.environ, "PYTHONPATH": str(checkout)}
    variables |= {"VLLM_GUARD_CACHE": str(cache)} if cache else {}
    before, started, is_stopped = children_cpu(), dict[str, float](), False
    with tempfile.TemporaryDirectory() as out:
        # Without -P, the package in the current folder would come before the earlier commit's.
        command = [sys.executable, "-Pm", "pytest_vllm_guard", "upgrade", f"--out={out}", *words]
        with psutil.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as process:
            for line in process.stderr:
                if line.endswith(": started\n"):
                    used = process.cpu_times()
                    started.setdefault(line.split()[-2], used.children_user + used.children_system)
                if not is_stopped and (is_stopped := cpu_of(process) > most):
                    process.terminate()
    verdicts = Status.NOTHING_FOUND, Status.FOUND, Status.NOT_CHECKED
    if not is_stopped and process.returncode not in verdicts:
        sys.exit(f"this ended with status {process.returncode}: {' '.join(command)}")
    seconds = Seconds(children_cpu() - before, started["suite:"] - started["rehearsal:"])
    print(f"{checkout.name}: {seconds}", flush=True)
    return seconds


def warm_runs(cache: Path | None, words: list[str]) -> tuple[Seconds, Seconds, bool]:
    both = upgrade(CHECKOUT, cache, "--restart", *words)
    reusing = upgrade(CHECKOUT, cache, *words)
    print(f"with no reuse, against its two rehearsals: {both.whole / both.rehearsals:.2f}")
    ratio = reusing.whole / both.rehearsals
    return both, reusing, report("warm, against its two rehearsals", ratio, high=1.5)


def all_are_met(commit: str, narrow: str | None, words: list[str]) -> bool:
    with tempfile.TemporaryDirectory() as name:
        ours, theirs = Path(name, "cache"), Path(name, "earlier-cache")
        earlier = export(commit, Path(name, commit))
        cold = upgrade(CHECKOUT, ours, *words)
        cold_before = upgrade(earlier, theirs, *words, most=_STOPPED_AT * cold.whole)
        both, warm, is_met = warm_runs(ours, words)
        words = [f"-k{narrow}", *words] if narrow else words
        upgrade(earlier, theirs, *words)  # this compiles what the stopped run did not reach
        warm_before = upgrade(earlier, theirs, *words)
    print(f"with no reuse, against {commit}: {both.whole / warm_before.whole:.2f}")
    met = [
        report(f"warm, against {commit}", warm.whole / warm_before.whole, high=0.2),
        report(f"cold, against {commit}", cold.whole / cold_before.whole, high=0.333),
    ]
    return is_met and all(met)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--against", default="4ad5dd3", help="the commit to compare with")
    parser.add_argument("--alone", action="store_true", help="only warm runs, in your own cache")
    parser.add_argument("--narrow", metavar="EXPRESSION", help="a -k for that commit's warm run")
    options, given = parser.parse_known_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    if options.alone:
        sys.exit(not warm_runs(None, given)[2])
    sys.exit(not all_are_met(options.against, options.narrow, given))
