"""Compares a run on a real GPU with the same run on its simulated class.

    pytest kernel_tests ci/maintain/launch_trace.py --guard-gpu=real --guard-json=real.json
    pytest kernel_tests ci/maintain/launch_trace.py --guard-gpu=sim -m h200 --guard-json=sim.json
    python -m ci.maintain.compare_with_hardware real.json sim.json

Exits with 1 if a verdict or an attention kernel's launch differs.
"""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.report.record import Result, RunRecord


def read_results(path: str) -> dict[str, Result]:
    try:
        return {result.id: result for result in RunRecord.read(Path(path)).results}
    except SetupError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def compare_verdicts(real: Result, simulated: Result) -> tuple[str, bool]:
    """Describes the pair of verdicts, and says whether the simulator's is wrong."""
    if (real.outcome, real.known_bug) == (simulated.outcome, simulated.known_bug):
        return f"same verdict: {real.outcome}", False
    has_wrong_numbers = str(real.finding).startswith(("output:", "log-sum-exp:"))
    if has_wrong_numbers and (simulated.outcome, simulated.evidence) == ("passed", "host-only"):
        return "wrong numbers, in a case that was not emulated", False
    return f"{real.outcome} on hardware, {simulated.outcome} simulated", True


def compare_launches(real: list[Any], simulated: list[Any]) -> list[tuple[str, bool]]:
    """Each launch is [kernel, grid, block, shared memory]."""
    if [launch[0] for launch in real] != [launch[0] for launch in simulated]:
        return [("other kernels were launched", True)]
    found = []
    for ours, theirs in zip(simulated, real, strict=True):
        if ours == theirs:
            found.append(("same launch", False))
        elif "MergeStates" in ours[0] and ours[2:] == theirs[2:]:
            found.append(("same merge launch but for its grid, which is estimated", False))
        else:
            found.append((f"another launch of {ours[0]}", True))
    return found


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("real", type=read_results)
    parser.add_argument("simulated", type=read_results)
    records = parser.parse_args()
    common = [name for name in records.real if name in records.simulated]
    if not common:
        parser.error("the records have no test in common; simulate the real GPU's class")
    tally: Counter[tuple[str, bool]] = Counter()
    for name in common:
        pair = records.real[name], records.simulated[name]
        launches = [result.properties.get("launches") for result in pair]
        found = compare_launches(*launches) if all(launches) else [compare_verdicts(*pair)]
        tally.update(found)
        if differences := [text for text, wrong in found if wrong]:
            print(f"{name}: {differences[0]}")
    for (text, _), count in tally.most_common():
        print(f"{count:6} {text}")
    return any(wrong for _, wrong in tally)


if __name__ == "__main__":
    sys.exit(main())
