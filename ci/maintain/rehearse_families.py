"""Rehearses a model of each family on a range of releases, and prints the table of answers.

Exits with 1 if any failure is not a known bug. To repeat a rehearsal, remove its record from --out.
"""

from __future__ import annotations

import argparse
import os
import shlex
import subprocess
import sys
from pathlib import Path

from ci.maintain import pages
from ci.maintain.suite_runs import borrowed, options_with_results, python_of
from ci.maintain.support_window import finished_record, unexplained
from engine_tests.families import FAMILIES
from pytest_vllm_guard.core.errors import Status
from pytest_vllm_guard.report.record import RunRecord

RELEASES = ("0.17.1", "0.19.0", "0.26.0", "0.36.0")
GPU = "h100"


def path_of(release: str, family: str, folder: Path) -> Path:
    return folder.absolute() / f"{release}-{family}.json"


def rehearse(release: str, family: str, folder: Path) -> RunRecord:
    record, models = path_of(release, family, folder), folder.absolute() / family
    models.mkdir(parents=True, exist_ok=True)
    command = [python_of(f"vllm-{release}"), "-m", "pytest_vllm_guard", "rehearse", f"--gpu={GPU}"]
    command += [
        "--only=full",
        f"--json={record}",
        "--",
        *shlex.split(FAMILIES[family].command(models)),
    ]
    # uv compiles no bytecode, and importing vLLM would take twice as long.
    variables = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    with record.with_suffix(".log").open("w") as log:
        subprocess.run(command, cwd=models, env=variables, stdout=log, stderr=log, check=False)
    return finished_record(record) or sys.exit(f"there is no whole record; see {log.name}")


def reason_of(record: RunRecord) -> str:
    """Names the known bugs behind an answer of 1, or the first gap behind one of 3."""
    if record.exit_status == Status.FOUND:
        bugs = (f"`{each.known_bug}`" for each in record.results if each.known_bug)
        return "; ".join([*dict.fromkeys(bugs), *unexplained(record)])
    if record.exit_status == Status.NOT_CHECKED:
        rehearsal = record.deployment and record.deployment.rehearsal
        unchecked = [str(each.reason) for each in record.results if not each.is_checked]
        return (rehearsal.gaps if rehearsal and rehearsal.gaps else unchecked)[0]
    return ""


def row_of(release: str, folder: Path) -> list[str]:
    others = []
    for family in FAMILIES:
        record = finished_record(path_of(release, family, folder))
        if record is None:
            others.append(f"`{family}` has not run")
        elif record.exit_status != Status.NOTHING_FOUND:
            others.append(f"`{family}` gives {record.exit_status}: {reason_of(record)}")
    return [release, f"{len(FAMILIES) - len(others)} of {len(FAMILIES)}", "; ".join(others)]


def main(options: argparse.Namespace) -> bool:
    cells = [(r, f) for r in RELEASES for f in FAMILIES if options.words in f"{r}-{f}"]
    if not cells:
        sys.exit(f"no rehearsal has {options.words!r}; they are named as 0.26.0-eagle3")
    is_clean = True
    for release in dict.fromkeys(release for release, _ in cells):
        with borrowed(f"vllm-{release}"):
            for cell in (cell for cell in cells if cell[0] == release):
                record = finished_record(path_of(*cell, options.out)) or rehearse(
                    *cell, options.out
                )
                print(*cell, record.exit_status, reason_of(record), file=sys.stderr)
                is_clean &= not unexplained(record)
    rows = [row_of(release, options.out) for release in RELEASES]
    print(*("  ".join(row) for row in rows), sep="\n")
    if options.publish:
        pages.store_rows("families", rows)
        pages.write_pages()
    return is_clean


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="?", default="", help="only those with these, as 0.26.0-mtp")
    parser.add_argument("--publish", action="store_true", help="write the table to docs/trials.md")
    with options_with_results(parser) as given:
        sys.exit(not main(given))
