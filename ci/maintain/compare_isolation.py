"""Runs other projects' test suites with and without --guard, and compares every outcome.

    $(ci/stack pytest-9.2.0) -m ci.maintain.compare_isolation

Exits with 1 if an outcome differs.
"""

from __future__ import annotations

import importlib.metadata
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

SUITES = {
    "numpy": ("fft", "linalg", "polynomial", "testing"),
    "networkx": ("classes", "readwrite", "utils"),
}


def outcomes(project: str, *options: str) -> dict[str, str]:
    packages = [f"{project}.{name}" for name in SUITES[project]]
    with tempfile.TemporaryDirectory() as folder:
        record = Path(folder, "record.json")
        command = [sys.executable, "-m", "pytest", "--pyargs", *packages, "-m", "not slow"]
        command += [f"--guard-json={record}", *options]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode not in (0, 1):
            sys.exit(f"{project}'s suite did not run:\n{done.stdout}{done.stderr}")
        results = json.loads(record.read_text())["results"]
    return {result["id"]: result["outcome"] for result in results}


def main() -> int:
    differences = 0
    for project in SUITES:
        plain = outcomes(project)
        print(project, importlib.metadata.version(project), dict(Counter(plain.values())))
        for mode in ("reuse", "fresh"):
            guarded = outcomes(project, "--guard", f"--guard-mode={mode}")
            changed = [name for name in plain | guarded if plain.get(name) != guarded.get(name)]
            print(f"  {mode}: {len(changed)} of {len(plain)} outcomes differ", flush=True)
            for name in changed:
                print(f"    {name}: {plain.get(name)}, but {guarded.get(name)} with --guard")
            differences += len(changed)
    return 1 if differences else 0


if __name__ == "__main__":
    sys.exit(main())
