"""The scoreboard's bugs, and how a run is scored."""

import pytest

from ci.maintain.prove_reports import REPORTS
from ci.scoreboard import board, score
from pytest_vllm_guard.known_bugs import catalogue


def test_the_board_is_full_and_each_bug_has_a_later_release():
    bugs = board.bugs()
    assert len(bugs) == board.SIZE
    assert bugs.keys().isdisjoint(board.set_aside())
    assert all(each.good in board.RELEASES[1:] for each in bugs.values())
    assert set(map(int, score.LABELS["caught"])) <= bugs.keys()


@pytest.mark.parametrize(
    ("pattern", "on_bad", "on_good", "expected"),
    [
        ("KeyError", ["a KeyError"], [], (True, [])),
        ("KeyError", ["a KeyError"], ["a KeyError"], (False, ["a KeyError"])),
        ("KeyError", ["another error"], ["vllm_48853: open"], (False, [])),
        (None, ["a KeyError"], [], (False, [])),
    ],
)
def test_a_bug_is_caught_only_by_its_own_failure_on_the_bad_release(
    pattern, on_bad, on_good, expected
):
    assert score.judge(pattern, on_bad, on_good) == expected


@pytest.mark.parametrize("report", sorted(REPORTS.glob("*/report.md")), ids=lambda e: e.parent.name)
def test_a_report_is_of_an_open_bug_and_says_whether_upstream_knew(report):
    assert not catalogue()[report.parent.name].fixed_in
    assert {"mend.patch", "reproducer.py"} <= {each.name for each in report.parent.iterdir()}
    assert report.read_text().splitlines()[-1].startswith(("Upstream knew: ", "Upstream did not"))
