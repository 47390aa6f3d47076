"""Upgrades deployments to releases on which they break, and counts the ways round that are found.

Each upgrade runs in its deployment's folder. Any other option is passed on to `upgrade`.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

from ci.benchmarks.costs import measure, report
from pytest_vllm_guard.core.errors import Status
from pytest_vllm_guard.report.printers import terminal
from pytest_vllm_guard.report.record import RunRecord
from pytest_vllm_guard.report.way_round import findings_of


def has_a_way_round(case: list[str], out: Path, others: list[str]) -> bool:
    file, gpu, old, new = case
    path = Path(file).absolute()
    upgrade = [sys.executable, "-m", "pytest_vllm_guard", "upgrade", f"--from={old}", f"--to={new}"]
    options = ["--guard-gpu=sim", f"--gpu={gpu}", f"--out={out}", *others]
    cost = measure([*upgrade, *options, path], Status.FOUND, cwd=path.parent)
    search = RunRecord.read(out / "new.json").way_round
    print(f"\n{file}, from {old} to {new}: {cost.cpu_seconds:.0f} s of CPU in all")
    if not search:
        print("Its rehearsal did not fail.")
        return False
    terminal.show(*findings_of(search, f"on a SIMULATED {gpu}"))
    print(f"Tries: {len(search.changes)} changes, and {len(search.removals)} smaller commands")
    return search.found is not None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--case",
        nargs=4,
        action="append",
        required=True,
        metavar=("FILE", "GPU", "OLD", "NEW"),
        help="a deployment, its GPU class, and two releases as `upgrade` takes them",
    )
    parser.add_argument("--at-least", type=int, default=4, help="the target (default: 4)")
    parser.add_argument("--out", type=Path, help="keep each upgrade's results below this folder")
    given, for_upgrade = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = (given.out or Path(scratch)).absolute()
        found = sum(
            has_a_way_round(case, root / str(number), for_upgrade)
            for number, case in enumerate(given.case, 1)
        )
    sys.exit(not report(f"ways round, of {len(given.case)}", found, low=given.at_least))
