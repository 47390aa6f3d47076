"""Shows that each known bug's test fails on the releases that have it, and passes on the others.

With --bisect, first finds the release that fixed each, and records it.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

from packaging.version import Version

from ci.maintain.sightings import save_sightings
from ci.maintain.suite_runs import options_with_results
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.known_bugs import KnownBug, catalogue
from pytest_vllm_guard.known_bugs.bug import RELEASES
from pytest_vllm_guard.upgrade import index
from pytest_vllm_guard.upgrade.attempts import Outcome
from pytest_vllm_guard.upgrade.bisected import OfAKnownBug, Runs, gpu_class_of
from pytest_vllm_guard.upgrade.bisection import Bisection
from pytest_vllm_guard.upgrade.borrowing import Lender
from pytest_vllm_guard.upgrade.installer import TITLES, Release


def list_releases() -> dict[str, list[str]]:
    listed = {}
    for package in TITLES:
        fixed = [bug for bug in catalogue().values() if bug.package == package and bug.fixed_in]
        oldest = min((bug.seen_in for bug in fixed), key=Version)
        newest = max((str(bug.fixed_in) for bug in fixed), key=Version)
        listed[package] = [oldest, *index.releases_between(package, oldest, newest), newest]
    RELEASES.write_text(json.dumps(listed, indent=2) + "\n")
    return listed


def bisect(subjects: Sequence[OfAKnownBug]) -> Iterator[OfAKnownBug]:
    """A release that is installed for one bug is tried for the others too."""
    listed, searches = list_releases(), []
    for subject in subjects:
        bug, versions = subject.bug, listed[subject.bug.package]
        first, last = (versions.index(str(each)) for each in (bug.last_failing, bug.fixed_in))
        releases = [Release(bug.package, each) for each in versions[first : last + 1]]
        searches.append((subject, Bisection(releases, subject.ends(releases[0], releases[-1]))))
    for subject, search in searches:
        while search.untried:
            release = search.choose()
            for other, its in searches:
                if release in its.untried:
                    its.seen[release] = other.attempt(release)
        print(f"{subject.bug.id}: {search.answer()[1]}", flush=True)
        has_a_fix = search.ends_differ and search.ends[1].outcome == Outcome.PASSES
        yield replace(subject, bug=record(subject.bug, search.span)) if has_a_fix else subject


def record(bug: KnownBug, span: list[Release]) -> KnownBug:
    last, fixed = span[0].version, span[-1].version
    path = RELEASES.with_name(f"{bug.id}.toml")
    text = re.sub(r'last_failing = ".*"', f'last_failing = "{last}"', path.read_text())
    path.write_text(re.sub(r'fixed_in = ".*"', f'fixed_in = "{fixed}"', text))
    return replace(bug, last_failing=last, fixed_in=fixed)


def claims_of(bug: KnownBug) -> dict[str, Outcome]:
    claims = dict.fromkeys((bug.seen_in, bug.last_failing), Outcome.SAME)
    claims |= dict.fromkeys((bug.absent_in, None if bug.unproven else bug.fixed_in), Outcome.PASSES)
    return {version: outcome for version, outcome in claims.items() if version}


def prove(subjects: Sequence[OfAKnownBug]) -> bool:
    """It goes release by release, so that each is installed once."""
    claims = [(e, *claim) for e in subjects for claim in claims_of(e.bug).items()]
    claims.sort(key=lambda each: (each[0].bug.package, Version(each[1])))
    holds = True
    for subject, version, outcome in claims:
        bug = subject.bug
        attempt = subject.attempt(release := Release(bug.package, version))
        if attempt.record and version == bug.seen_in:
            save_sightings(bug, attempt.record)
        holds &= (is_right := attempt.outcome == outcome)
        print(f"{'ok' if is_right else 'WRONG':6}{bug.id} on {release}: {attempt}", flush=True)
    return holds


def main(options: argparse.Namespace, lender: Lender) -> bool:
    if unknown := set(options.bugs) - catalogue().keys():
        sys.exit(f"{min(unknown)} is no known bug; use one of {', '.join(catalogue())}")
    options.out.mkdir(parents=True, exist_ok=True)
    subjects = {}
    for bug in (catalogue()[name] for name in options.bugs or catalogue()):
        gpu = PROFILES[gpu_class_of(bug)].simulated()
        subjects[bug.id] = OfAKnownBug(Runs(options.out.absolute(), gpu, lender), bug)
    if options.bisect:
        fixed = [each for each in subjects.values() if each.bug.fixed_in and not each.bug.unproven]
        subjects |= {each.bug.id: each for each in bisect(fixed)}
    return prove(list(subjects.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bugs", nargs="*", metavar="ID", help="default: all")
    parser.add_argument("--bisect", action="store_true")
    with options_with_results(parser) as given, contextlib.closing(Lender()) as lending:
        sys.exit(not main(given, lending))
