"""Times a rehearsal of a 480B model on eight simulated B200s, beside `check` of the same."""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

from ci import OFFLINE
from ci.benchmarks.costs import measure, report
from pytest_vllm_guard.core.errors import Status

GUARD = [sys.executable, "-m", "pytest_vllm_guard"]
MODEL = Path(__file__).parents[2] / "tests/support/models/moe"
SERVE = [
    *("--guard-gpu=sim", "--gpu=b200", "--", "vllm", "serve", str(MODEL)),
    *("-tp", "8", "--enable-expert-parallel", "--gpu-memory-utilization", "0.95"),
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warm", action="store_true", help="use the cache that is there")
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.update(OFFLINE)
    # Offline, trtllm-gen's attention cannot be had, so the answer is "not checked".
    rehearse = [*GUARD, "rehearse", "--only=full", *SERVE], Status.NOT_CHECKED
    with tempfile.TemporaryDirectory() as empty:
        if not options.warm:
            os.environ["VLLM_GUARD_CACHE"] = empty
            print(f"cold: {measure(*rehearse).seconds:.0f} s")
        rounds = [
            (measure(*rehearse), measure([*GUARD, "check", *SERVE])) for _ in range(options.rounds)
        ]
    warm, check = (
        statistics.median(each.seconds for each in side) for side in zip(*rounds, strict=True)
    )
    print(f"warm: {warm:.0f} s; check: {check:.0f} s")
    peak = max(rehearsal.peak_gb for rehearsal, _ in rounds) * 1e9 / 2**30
    met = [
        report("a warm rehearsal, as a multiple of check", warm / check, high=4),
        report("its peak memory in GiB", peak, high=4),
    ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
