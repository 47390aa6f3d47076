"""Bisects deployments, and compares each answer with the fix that the releases' sources show."""

from __future__ import annotations

import argparse
import math
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from ci.benchmarks.costs import children_cpu, report
from pytest_vllm_guard.upgrade import index

GUARD = [sys.executable, "-m", "pytest_vllm_guard"]


def finds_the_fix(script: str, old: str, fix: str, new: str, options: str) -> bool:
    """It runs in the script's folder, and unless the options say otherwise, from scratch."""
    path, before = Path(script).absolute(), children_cpu()
    with tempfile.TemporaryDirectory() as folder:
        command = [*GUARD, "bisect", "--guard-gpu=sim", f"--from={old}", f"--to={new}"]
        command += [f"--out={folder}", *shlex.split(options), str(path)]
        done = subprocess.run(
            command, cwd=path.parent, stdout=subprocess.PIPE, text=True, check=False
        )
    tried = [line for line in done.stdout.splitlines() if line.startswith("  vLLM ")]
    print(done.stdout, end="")
    is_found = done.returncode == 0 and done.stdout.split()[-1] == f"{fix}."
    verdict = "found" if is_found else "MISSED"
    print(f"{script}: {verdict} the fix in {fix}, in {children_cpu() - before:.0f} s of CPU")
    between = len(index.releases_between("vllm", old, new))
    # One more than halving needs, as it may prefer a release that is installed.
    most = math.ceil(math.log2(between + 1)) + 1
    return report(f"releases tried, of {between}", len(tried) - 2, high=most) and is_found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--case",
        nargs=5,
        action="append",
        required=True,
        metavar=("FILE", "FROM", "FIX", "TO", "'OPTIONS'"),
        help="a deployment, three releases, and further options such as '--gpu h100'",
    )
    met = [finds_the_fix(*case) for case in parser.parse_args().case]
    sys.exit(not all(met))
