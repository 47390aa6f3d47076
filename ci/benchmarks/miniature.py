"""Times the two acts of a rehearsal against each other, for a dense model and a large MoE."""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

from ci import OFFLINE
from ci.benchmarks.costs import measure, report

REHEARSE = [sys.executable, "-m", "pytest_vllm_guard", "rehearse", "--guard-gpu=sim", "--gpu=h100"]
CHECKOUT = Path(__file__).parents[2]
MOE = ["--", "vllm", "serve", str(CHECKOUT / "tests/support/models/moe"), "-tp", "8"]
DEPLOYMENTS = {
    "example": ["examples/serve.sh"],
    "moe": [*MOE, "--enable-expert-parallel", "--max-model-len", "8192"],
}


def is_quick(name: str, rounds: int, is_cold: bool) -> bool:
    full, small = ([*REHEARSE, f"--only={a}", *DEPLOYMENTS[name]] for a in ("full", "miniature"))
    first = measure(small, cwd=CHECKOUT)
    if is_cold:
        print(f"{name}, the first miniature: {first.cpu_seconds:.0f} s of CPU")
    measure(full, cwd=CHECKOUT)
    costs = [(measure(small, cwd=CHECKOUT), measure(full, cwd=CHECKOUT)) for _ in range(rounds)]
    own, theirs = (statistics.median(e.cpu_seconds for e in s) for s in zip(*costs, strict=True))
    print(f"{name}, warm: {own:.0f} s of CPU; at full size: {theirs:.0f} s")
    peak = max(each.peak_gb for each, _ in costs) * 1e9 / 2**30
    met = [
        report("a warm miniature, as a multiple of the full size", own / theirs, high=1),
        report("its peak memory in GiB", peak, high=4),
    ]
    return all(met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=DEPLOYMENTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warm", action="store_true", help="use the cache that is there")
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.update(OFFLINE)
    with tempfile.TemporaryDirectory() as empty:
        if not options.warm:
            os.environ["VLLM_GUARD_CACHE"] = empty
        names = [options.only] if options.only else DEPLOYMENTS
        met = [is_quick(name, options.rounds, not options.warm) for name in names]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
