"""Shows that each known bug's test is red on a release that has it, and green on one that does not.

With --bisect, first finds the earliest release on which each passes, and records it.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from ci.maintain.sightings import save_sightings
from ci.maintain.suite_runs import (
    CHECKOUT,
    borrowed,
    is_installed,
    options_with_results,
    run_suite,
    suite_of,
)
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.known_bugs import KnownBug, catalogue
from pytest_vllm_guard.report.record import Result

RED, GREEN, OTHER, UNCHECKED = "red", "green", "fails otherwise", "not checked"


def stack_of(package: str, release: str) -> str:
    if package == "vllm":
        return f"vllm-{release}"
    # This FlashInfer is built against torch, and needs a torch of the same age.
    return "vllm-0.10.2" if release == "0.3.1" else f"flashinfer-{release}"


def class_of(bug: KnownBug) -> str:
    fitting = (
        name for name, each in PROFILES.items() if each.simulated().markers & set(bug.hardware)
    )
    # On a B200, a whole deployment needs kernels that are a download.
    return next(fitting, "b200" if bug.scenario else "h100")


def state_of(bug: KnownBug, results: Sequence[Result]) -> str:
    own = [each for each in results if f"::test_{bug.id}" in each.id]
    if any(each.known_bug == bug.id for each in own):
        return RED
    if any(each.is_failing for each in own):
        return OTHER
    return GREEN if own and all(each.outcome == "passed" for each in own) else UNCHECKED


class Observations:
    """Keeps what each bug's test did on each release in a folder, so that a run can resume."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, bug: KnownBug, release: str) -> str | None:
        path = self._path(bug, release)
        return json.loads(path.read_text()) if path.exists() else None

    def _path(self, bug: KnownBug, release: str) -> Path:
        return self._folder / bug.id / f"{release}.json"

    def make(self, bugs: Sequence[KnownBug], release: str) -> None:
        """Runs the tests of these bugs on a release. They must all be bugs of one package."""
        stack, groups = stack_of(bugs[0].package, release), defaultdict(list)
        for bug in bugs:
            if self.get(bug, release) is None:
                groups[suite_of(bug), class_of(bug), bug.in_kernel, bug.scenario is None].append(
                    bug
                )
        with borrowed(stack):
            for (suite, gpu, in_kernel, is_rehearsed), group in groups.items():
                chosen = " or ".join(f"test_{bug.id}" for bug in group)
                # Skip emulation unless the bug needs it, or another kernel bug could fail the test.
                options = ["-m", gpu, "-k", chosen]
                is_of_a_host = suite.startswith("kernel") and not (in_kernel or is_rehearsed)
                options += ["--guard-emulate=0"] * is_of_a_host
                options += ["--guard-tier=full"] * (is_rehearsed or in_kernel)
                kind = "rehearsed" if is_rehearsed else f"{in_kernel:d}"
                record = self._folder / f"{stack}-{gpu}-{Path(suite).parent}-{kind}.json"
                try:
                    run = run_suite(stack, record, suite, *options)
                except subprocess.CalledProcessError:  # some releases no longer install
                    run = None
                for bug in group:
                    state = state_of(bug, run.results if run else [])
                    if run and release == bug.seen_in:
                        save_sightings(bug, run)
                    self._path(bug, release).parent.mkdir(exist_ok=True)
                    self._path(bug, release).write_text(json.dumps(state))
                    print(f"  {bug.id} on {bug.package} {release}: {state}", flush=True)


@functools.cache
def releases_of(package: str) -> list[str]:
    command = [os.environ.get("PYTHON", "python3"), "-m", "pip", "index", "versions", package]
    listing = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    return sorted(
        listing.partition("Available versions: ")[2].splitlines()[0].split(", "), key=Version
    )


def undecided(bug: KnownBug, seen: Observations) -> tuple[list[str], str]:
    """Returns the releases that may still have the first fix, and the earliest known fix."""
    assert bug.fixed_in
    span = [
        each
        for each in releases_of(bug.package)
        if Version(bug.seen_in) < Version(each) < Version(bug.fixed_in)
    ]
    failing = [index for index, each in enumerate(span) if seen.get(bug, each) in (RED, OTHER)]
    span = span[max(failing, default=-1) + 1 :]
    first = next((each for each in span if seen.get(bug, each) == GREEN), bug.fixed_in)
    return [
        each for each in span if Version(each) < Version(first) and not seen.get(bug, each)
    ], first


def bisect(bugs: Sequence[KnownBug], seen: Observations) -> list[KnownBug]:
    """Finds each first fix. A release installed for one bug is tried for the others too."""
    for bug in bugs:
        while left := undecided(bug, seen)[0]:
            at_hand = [each for each in left if is_installed(stack_of(bug.package, each))] or left
            release = at_hand[len(at_hand) // 2]
            alike = [
                each
                for each in bugs
                if (each.package, class_of(each)) == (bug.package, class_of(bug))
            ]
            seen.make([each for each in alike if release in undecided(each, seen)[0]], release)
    found = [replace(bug, fixed_in=undecided(bug, seen)[1]) for bug in bugs]
    for bug in found:
        for release in releases_of(bug.package):
            is_earlier = Version(release) < Version(str(bug.fixed_in))
            if is_earlier and seen.get(bug, release) == UNCHECKED:
                print(f"  {bug.id} could not be tried on {release}, which may have the fix too")
        path = CHECKOUT / "pytest_vllm_guard" / "known_bugs" / f"{bug.id}.toml"
        path.write_text(
            re.sub(r'fixed_in = ".*"', f'fixed_in = "{bug.fixed_in}"', path.read_text())
        )
    return found


def prove(bugs: Sequence[KnownBug], seen: Observations) -> bool:
    wanted = {bug.id: {bug.seen_in: RED} for bug in bugs}
    by_release = defaultdict(list)
    for bug in bugs:
        if bug.fixed_in and not bug.unproven:
            wanted[bug.id][bug.fixed_in] = GREEN
        if bug.absent_in:
            wanted[bug.id][bug.absent_in] = GREEN
        for release in wanted[bug.id]:
            by_release[bug.package, release].append(bug)
    for (_, release), group in by_release.items():
        seen.make(group, release)
    holds = True
    for bug in bugs:
        states = {release: seen.get(bug, release) for release in wanted[bug.id]}
        holds &= states == wanted[bug.id]
        text = ", ".join(f"{state} on {release}" for release, state in states.items())
        lack = "" if bug.fixed_in in states else f"; {bug.unproven or 'no release has a fix'}"
        print(f"{'ok' if states == wanted[bug.id] else 'WRONG':6}{bug.id}: {text}{lack}")
    return holds


def main(options: argparse.Namespace) -> bool:
    if unknown := set(options.bugs) - catalogue().keys():
        sys.exit(f"{min(unknown)} is no known bug; use one of {', '.join(catalogue())}")
    bugs = {name: catalogue()[name] for name in options.bugs or catalogue()}
    seen = Observations(options.out)
    if options.bisect:
        fixed = [bug for bug in bugs.values() if bug.fixed_in and not bug.unproven]
        bugs |= {bug.id: bug for bug in bisect(fixed, seen)}
    return prove(list(bugs.values()), seen)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bugs", nargs="*", metavar="ID", help="default: all")
    parser.add_argument("--bisect", action="store_true")
    with options_with_results(parser) as given:
        sys.exit(not main(given))
