"""Confirms the cause of each bug in `reports/`, on a simulated GPU.

Its reproducer must show the bug on the unmodified release. On a copy with its `mend.patch`, both
the reproducer and the bug's own test must pass.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from ci.maintain import altered_copies
from ci.maintain.sightings import save_sightings
from ci.maintain.suite_runs import CHECKOUT, options_with_results, python_of, run_suite, suite_of
from pytest_vllm_guard.known_bugs import KnownBug, catalogue
from pytest_vllm_guard.report.record import RunRecord
from pytest_vllm_guard.upgrade.bisected import gpu_class_of

REPORTS = CHECKOUT / "reports"
_SOURCE = "from pytest_vllm_guard.simulator.sources.download import *; print(fetch_csrc().parent)"
_SIGN = re.compile(r"^(BUG: |vllm-guard: .*(a fault in a kernel|SIGFPE))", re.MULTILINE)
_STEPS = ("shows", "mended", "test", "sighting")


def reproduce(bug: KnownBug, stack: str, variables: Mapping[str, str]) -> tuple[int, str]:
    """A reproducer says `BUG: `, unless the simulated GPU itself reports the fault."""
    python = python_of(stack)
    source = subprocess.check_output([python, "-c", _SOURCE], text=True).strip()
    words = [python, "-m", "pytest_vllm_guard", "simulate", f"--gpu={gpu_class_of(bug)}"]
    words += [f"--source={source}", "--", python, str(REPORTS / bug.id / "reproducer.py")]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            words,
            cwd=folder,
            env={**os.environ, "PYTHONDONTWRITEBYTECODE": "", **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
    return done.returncode, done.stdout


def prove(bug: KnownBug, stack: str, steps: list[str], out: Path) -> Iterator[tuple[str, bool]]:
    def reproduced(step: str, variables: Mapping[str, str]) -> tuple[int, str]:
        status, output = reproduce(bug, stack, variables)
        (out / f"{bug.id}-{step}.log").write_text(output)
        return status, output

    def tested(step: str, variables: Mapping[str, str]) -> RunRecord:
        (record := out / f"{bug.id}-{step}.json").unlink(missing_ok=True)
        tests = [suite_of(bug), f"-ktest_{bug.id} and not async_llm", "--guard-tier=full"]
        return run_suite(stack, record, *tests, f"-m{gpu_class_of(bug)}", variables=variables)

    if "shows" in steps:
        yield "shows", bool(_SIGN.search(reproduced("shows", {})[1]))
    if "sighting" in steps:
        save_sightings(bug, record := tested("sighting", {}))
        yield "sighting", any(each.known_bug == bug.id for each in record.results)
    with tempfile.TemporaryDirectory() as copy:
        mended = altered_copies.patch(python_of(stack), Path(copy), REPORTS / bug.id / "mend.patch")
        if "mended" in steps:
            yield "mended", reproduced("mended", mended)[0] == 0
        if "test" in steps:
            yield "test", {each.outcome for each in tested("test", mended).results} == {"passed"}


def main(options: argparse.Namespace) -> bool:
    options.out.mkdir(parents=True, exist_ok=True)
    holds = True
    for name in options.bugs or sorted(each.name for each in REPORTS.iterdir() if each.is_dir()):
        steps = options.step or list(_STEPS[:-1])
        for step, is_right in prove(catalogue()[name], options.stack, steps, options.out):
            print(f"{'ok' if is_right else 'WRONG':6}{name}: {step}", flush=True)
            holds &= is_right
    return holds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bugs", nargs="*", metavar="ID", help="default: all")
    parser.add_argument("--stack", default="vllm")
    meaning = "only this; `sighting` saves the failure of the bug's test, for the unit tests"
    parser.add_argument("--step", action="append", choices=_STEPS, help=meaning)
    with options_with_results(parser) as given:
        sys.exit(not main(given))
