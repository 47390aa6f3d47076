"""Lists the numbers that the scoreboard's rule draws, and fails if the board has others.

The rule takes each number of vLLM's tracker that the newest release's tests cite and the oldest
one's do not, in the order of its SHA-256. A number is a bug of the board, or is set aside for one
of five reasons, none of which asks whether we can catch it. The draw ends when the board is full.
"""

from __future__ import annotations

import re
import sys
import tarfile
from pathlib import PurePosixPath

from ci.maintain.suite_runs import source_distribution_of
from ci.scoreboard import board

_CITATION = re.compile(rb"(?:vllm/issues/|vllm/pull/|#)(\d{5})\b")


def cited_by(release: str) -> set[int]:
    numbers = set[int]()
    with tarfile.open(source_distribution_of(f"vllm-{release}"), "r|gz") as archive:
        for member in archive:
            path = PurePosixPath(member.name)
            is_a_test = path.parts[1:2] == ("tests",) and path.suffix == ".py"
            if is_a_test and (file := archive.extractfile(member)):
                numbers.update(map(int, _CITATION.findall(file.read())))
    return numbers


def main() -> str | None:
    cited = cited_by(board.RELEASES[-1]) - cited_by(board.RELEASES[0])
    bugs, aside, drawn = board.bugs(), board.set_aside(), set[int]()
    for number in sorted(cited, key=board.place_of):
        if len(drawn & bugs.keys()) < board.SIZE:
            drawn.add(number)
            print(number, "a bug" if number in bugs else aside.get(number, "NOT LABELLED"))
    print(f"{len(drawn)} of {len(cited)} numbers were drawn")
    wrong = drawn ^ {*bugs, *aside} | bugs.keys() & aside.keys()
    return f"the board departs from the draw in {sorted(wrong)}" if wrong else None


if __name__ == "__main__":
    sys.exit(main())
