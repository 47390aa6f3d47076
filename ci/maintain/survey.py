"""Runs a few of the smallest cases of vLLM's own GPU tests under `vllm-guard simulate`.

    $(ci/stack vllm) -m ci.maintain.survey SOURCE --out FOLDER [PATH ...]

SOURCE has the `tests/` and `csrc/` of the installed release, and no `vllm/` that would hide it.
It prints a table of files by what became of them. A folder that has a record is not run again.
"""

from __future__ import annotations

import argparse
import itertools
import os
import re
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ci.maintain.suite_runs import CHECKOUT, options_with_results
from pytest_vllm_guard.report.record import Result, RunRecord

FOLDERS = (
    "tests/kernels",
    *(f"tests/v1/{n}" for n in ("attention", "sample", "spec_decode", "worker")),
)
GPU = "h100"
CAUSES = {
    "machine code only": "a kernel has no PTX",
    "CuTe DSL": "a kernel is in the CuTe DSL",
    "work budget": "beyond the work budget",
    "PTX executor does not know": "the PTX executor lacks an instruction",
    "does not compile here": "a source file does not compile",
    "model hub": "it needs a model from the hub",
    "still compiling": "it compiles for too long",
    "its time was up": "beyond the work budget",
    "too little RAM": "beyond the work budget",
    "gap of the simulator": "another gap of the simulator",
    "does not measure": "another gap of the simulator",
}


def run(
    source: Path,
    tests: Sequence[object],
    record: Path,
    gpu: str = GPU,
    variables: Mapping[str, str] | None = None,
    compile_seconds: float = 0,
) -> list[Result]:
    if not (record.exists() and RunRecord.read(record).complete):
        record.parent.mkdir(parents=True, exist_ok=True)
        options = ["-q", "-p", "no:cacheprovider", "-p", "ci.maintain.smallest_cases"]
        options += ["--continue-on-collection-errors", "--timeout=60", "--guard-resume"]
        options += [f"--guard-compile-timeout={compile_seconds}"]
        pytest = [
            sys.executable,
            "-m",
            "pytest",
            *options,
            f"--guard-json={record}",
            *map(str, tests),
        ]
        command = [sys.executable, "-m", "pytest_vllm_guard", "simulate", f"--gpu={gpu}", "--"]
        variables = {**os.environ, "HF_HUB_OFFLINE": "1", **(variables or {})}
        variables["PYTHONPATH"] = os.pathsep.join((str(CHECKOUT), variables.get("PYTHONPATH", ".")))
        with record.with_suffix(".log").open("w") as log:
            subprocess.run([*command, *pytest], cwd=source, env=variables, stdout=log, check=False)
    return RunRecord.read(record).results


def fate(results: list[Result]) -> str:
    if any(each.is_failing for each in results):
        return "Failed"
    if any(each.outcome == "passed" and each.evidence == "emulated" for each in results):
        return "Passed, with kernels executed"
    for each in results:
        if found := next(
            (name for text, name in CAUSES.items() if text in (each.reason or "")), None
        ):
            return f"Not checked: {found}"
    if any(each.outcome == "passed" for each in results):
        return "Passed, and launched no kernel"
    return "Skipped by the test itself" if results else "Skipped as a whole, or not imported"


def main(options: argparse.Namespace) -> None:
    source = options.source.resolve()
    by_folder: dict[Path, list[Path]] = defaultdict(list)
    for path in (source / each for each in options.paths or FOLDERS):
        for file in sorted(path.rglob("test_*.py")) if path.is_dir() else [path]:
            # Each folder costs a start of pytest, so a small one goes with its parent.
            folder = next(each for each in file.parents if len([*each.rglob("test_*.py")]) > 10)
            by_folder[folder.relative_to(source)].append(file.relative_to(source))
    by_file: dict[str, list[Result]] = {str(e): [] for files in by_folder.values() for e in files}

    def run_folder(folder: Path) -> list[Result]:
        record = options.out.resolve() / (re.sub(r"\W", "-", str(folder)) + ".json")
        return run(source, by_folder[folder], record, options.gpu, None, options.compile_seconds)

    with ThreadPoolExecutor(options.jobs) as pool:
        for result in itertools.chain.from_iterable(pool.map(run_folder, by_folder)):
            by_file.setdefault(result.id.partition("::")[0], []).append(result)
    print("| What became of a file | Files |\n|---|---|")
    for name, count in Counter(map(fate, by_file.values())).most_common():
        print(f"| {name} | {count} |")
    for result in (each for results in by_file.values() for each in results if each.is_failing):
        print(f"{result.id}: {str(result.finding)[:200]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", type=Path)
    parser.add_argument("paths", nargs="*", help="only these files and folders of SOURCE")
    parser.add_argument("--gpu", default=GPU, metavar="CLASS")
    parser.add_argument("--jobs", type=int, default=1, help="folders that run at once")
    parser.add_argument("--compile-seconds", type=float, default=90, help="for one test")
    with options_with_results(parser) as given:
        main(given)
