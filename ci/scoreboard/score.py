"""Runs each bug's deployment on its bad and its good release, and prints the score.

A bug is caught if a failure that `labels.toml` gives to it is on the bad release and not on the
good one. A failure on a good release is a false alarm, unless it is known or labelled real.
"""

from __future__ import annotations

import argparse
import re
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple, get_args

from ci.maintain import pages
from ci.maintain.suite_runs import options_with_results
from ci.scoreboard import board
from ci.scoreboard.runs import run
from pytest_vllm_guard.core.toml import read_toml
from pytest_vllm_guard.known_bugs import catalogue

LABELS = read_toml(board.FOLDER / "labels.toml")
_TARGET = 0.75
_SEARCHED = ("the engine's state",)
"""To save time, only these kinds get `explore` where a rehearsal has missed."""


class Score(NamedTuple):
    is_caught: bool
    false_alarms: list[str]


def judge(pattern: str | None, on_bad: list[str], on_good: list[str]) -> Score:
    def has_it(failures: list[str]) -> bool:
        return bool(pattern) and any(re.search(str(pattern), each) for each in failures)

    def is_real(failure: str) -> bool:
        is_known = failure.partition(": ")[0] in catalogue()
        return is_known or any(re.search(e["pattern"], failure) for e in LABELS.get("real", ()))

    return Score(has_it(on_bad) and not has_it(on_good), [e for e in on_good if not is_real(e)])


def score(number: int, bug: board.Bug, out: Path) -> Score:
    pattern, on_bad, on_good = LABELS["caught"].get(str(number)), list[str](), list[str]()
    for command in ("rehearse", "explore")[: 1 + (bug.kind in _SEARCHED)]:
        on_bad += run(bug, bug.bad, command, out).failures
        on_good += run(bug, bug.good, command, out).failures
        if (found := judge(pattern, on_bad, on_good)).is_caught:
            break
    print(f"{'caught' if found.is_caught else 'MISSED':7}{number}: {bug.title}", flush=True)
    for each in () if found.is_caught else set(on_bad).difference(on_good):
        print(f"    only on {bug.bad}: {each:.300}")
    for each in found.false_alarms:
        print(f"    FALSE ALARM on {bug.good}: {each:.300}")
    return found


def main(options: argparse.Namespace) -> bool:
    bugs = {n: bug for n, bug in board.bugs().items() if n in options.bugs or not options.bugs}
    scores = {number: score(number, bug, options.out) for number, bug in bugs.items()}
    total = Counter(bug.kind for bug in bugs.values())
    caught = Counter(bug.kind for number, bug in bugs.items() if scores[number].is_caught)
    rows = [[e.capitalize(), f"{caught[e]} of {total[e]}"] for e in get_args(board.Kind)]
    alarms = sum(bool(each.false_alarms) for each in scores.values())
    rows += [["All", f"{caught.total()} of {total.total()}"]]
    rows += [["Good releases with a false alarm", f"{alarms} of {total.total()}"]]
    print("\n".join(": ".join(row) for row in rows))
    if options.publish and not options.bugs:
        pages.store_rows("scoreboard", rows)
        pages.write_pages()
    return caught.total() >= _TARGET * total.total() and not alarms


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bugs", nargs="*", type=int, metavar="NUMBER", help="default: all")
    parser.add_argument("--publish", action="store_true", help="write a whole run into the manual")
    with options_with_results(parser) as given:
        sys.exit(not main(given))
