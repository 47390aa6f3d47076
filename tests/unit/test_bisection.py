"""The search among releases, the ends of a deployment, and the command's refusals."""

import itertools
import math

import pytest

from pytest_vllm_guard.cli import main
from pytest_vllm_guard.core.errors import SetupError, Status
from pytest_vllm_guard.engine.manifest import STOPPED, Miniature
from pytest_vllm_guard.known_bugs import catalogue
from pytest_vllm_guard.report.record import Result, RunRecord
from pytest_vllm_guard.upgrade import git_bisection
from pytest_vllm_guard.upgrade.attempts import Attempt, Outcome, failures_in
from pytest_vllm_guard.upgrade.bisected import OfADeployment, OfAKnownBug, Runs
from pytest_vllm_guard.upgrade.bisection import Bisection
from pytest_vllm_guard.upgrade.borrowing import Lender
from pytest_vllm_guard.upgrade.installer import Release
from tests.unit.test_attempts import record, run

OUTCOMES = {"F": Outcome.SAME, "P": Outcome.PASSES, "O": Outcome.OTHER, "?": Outcome.UNKNOWN}


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_GUARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def bisected(letters, guess=None):
    """Release 0.N does as letter N says. Returns the answer, and the N that were tried."""
    truth = {Release("vllm", f"0.{n}"): Attempt(OUTCOMES[e]) for n, e in enumerate(letters)}
    old, *_, new = releases = list(truth)
    search = Bisection(releases, {old: truth[old], new: truth[new]}, guess)
    search.run(truth.get)
    return search.answer(), [releases.index(each) for each in search.seen][2:]


@pytest.mark.parametrize(("ends", "change"), [("FP", "goes away"), ("PF", "appears")])
def test_every_place_is_found_by_halving(ends, change):
    for count in range(2, 20):
        for place in range(1, count):
            answer, tried = bisected(ends[0] * place + ends[1] * (count - place))
            assert answer == (Status.NOTHING_FOUND, f"The failure {change} in vLLM 0.{place}.")
            assert len(tried) <= math.ceil(math.log2(count - 1))


def test_only_skips_beside_the_change_leave_a_range():
    for middle in map("".join, itertools.product("FO", "F?", "FO", "P?", "PO", "P?")):
        letters = f"F{middle}P"
        last, first = letters.rindex("F"), letters.index("P")
        (status, text), _ = bisected(letters)
        if first == last + 1:
            assert (status, text.split()[-1]) == (Status.NOTHING_FOUND, f"0.{first}.")
        else:
            assert status == Status.NOT_CHECKED
            assert f"after vLLM 0.{last}, and no later than 0.{first}." in text


def test_a_guess_takes_two_runs_and_a_wrong_one_does_no_harm():
    assert bisected("FFFPPPPPPPPP", "0.3")[1] == [3, 2]
    for guess in range(1, 12):
        assert bisected("FFFPPPPPPPPP", f"0.{guess}")[0][1].endswith("in vLLM 0.3.")


def test_an_installed_release_is_preferred_only_near_the_middle():
    for version in ("0.1", "0.8"):
        Release("vllm", version).folder.mkdir(parents=True)
    assert bisected("FFFFFFFFFFFPP")[1][0] == 8
    assert 1 not in bisected("FFFFFFFFFFFPP")[1]


@pytest.mark.parametrize(
    ("letters", "status", "words"),
    [
        ("PFP", Status.BAD_INPUT, "Both ends pass"),
        ("FPF", Status.BAD_INPUT, "Both ends have this failure"),
        ("FPO", Status.BAD_INPUT, "fail in two ways"),
        ("?PF", Status.NOT_CHECKED, "says nothing of the failure"),
    ],
)
def test_ends_that_show_no_change(letters, status, words):
    answer, tried = bisected(letters)
    assert (answer[0], tried) == (status, [])
    assert words in answer[1]


class Recorded(OfADeployment):
    """`words` has a record for each release and act, and `inputs` gets what was asked for."""

    def _run(self, release, act, last_stage, judge):
        self.inputs.append((release, act, last_stage))
        if (release, act) not in self.words:
            return Attempt(Outcome.UNKNOWN, "it did not install")
        return judge(self.words[release, act])


def ends_of(**records):
    subject = Recorded(None, {tuple(name.split("_")): e for name, e in records.items()}, [])
    ends = subject.ends("old", "new")
    return [ends[each].outcome for each in ("old", "new")], subject.inputs


def test_the_second_end_goes_only_as_far_as_the_first_failed():
    outcomes, asked = ends_of(
        old_full=record(run("load", "KeyError")), new_full=record(run("load", gap=STOPPED))
    )
    assert outcomes == [Outcome.SAME, Outcome.PASSES]
    assert asked == [("old", "full", ""), ("new", "full", "load")]


def test_a_miniature_runs_only_if_the_full_size_has_no_failure():
    good, bad = run("serve: b"), run("serve: a", "KeyError")
    outcomes, asked = ends_of(old_full=record(good), new_full=record(bad))
    assert (outcomes, len(asked)) == ([Outcome.PASSES, Outcome.SAME], 2)
    small = [record(miniature=Miniature(each, compared=1)) for each in (good, bad)]
    outcomes, asked = ends_of(
        old_full=record(good), new_full=record(good), old_miniature=small[0], new_miniature=small[1]
    )
    assert (outcomes, len(asked)) == ([Outcome.PASSES, Outcome.SAME], 4)


def test_an_end_that_does_not_install_or_has_a_gap_cannot_tell():
    good, bad = record(run("serve: b")), record(run("load", "KeyError"))
    assert ends_of(new_full=bad) == ([Outcome.UNKNOWN] * 2, [("old", "full", "")])
    assert ends_of(old_full=bad)[0] == [Outcome.SAME, Outcome.UNKNOWN]
    assert ends_of(old_full=good) == (
        [Outcome.PASSES, Outcome.UNKNOWN],
        [("old", "full", ""), ("new", "full", "")],
    )
    gap, small = record(run("load", gap="harness")), Miniature(run("serve: b"), compared=1)
    passing = dict.fromkeys(["old_miniature", "new_miniature"], record(miniature=small))
    assert ends_of(old_full=good, new_full=gap, **passing)[0] == [Outcome.PASSES, Outcome.UNKNOWN]


def test_a_record_is_kept_unless_it_could_not_tell(tmp_path):
    class Refusing(Lender):
        def lend(self, release, gpu):
            raise SetupError("it did not install")

    def again(rehearsal, restarts=False):
        record(rehearsal).write(path := tmp_path / "run.json")
        runs = Runs(tmp_path, None, Refusing(), restarts=restarts)
        return str(runs.attempt(Release("vllm", "0.1"), path, print, sought.judge))

    (sought,) = failures_in(record(run("load", "KeyError")))
    assert again(run("serve: b")) == "passes"
    assert again(run("serve: b"), restarts=True) == "could not tell: it did not install"
    assert again(run("load", gap="full_disk")) == "could not tell: it did not install"


@pytest.mark.parametrize(
    ("results", "outcome"),
    [
        ([("passed", None), ("failed", "vllm_42655")], Outcome.SAME),
        ([("passed", None), ("xfailed", "vllm_42492")], Outcome.OTHER),
        ([("passed", None), ("not_checked", None)], Outcome.UNKNOWN),
        ([], Outcome.UNKNOWN),
        ([("passed", None)], Outcome.PASSES),
    ],
)
def test_a_known_bugs_test(results, outcome):
    found = RunRecord.begin([], "quick")
    found.results = [Result("a.py::test_vllm_42655_it", e, known_bug=bug) for e, bug in results]
    assert OfAKnownBug(None, catalogue()["vllm_42655"]).judge(found).outcome == outcome


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--from 0.1 --to 0.2", "there is nothing to bisect"),
        ("--to 0.2 -- vllm serve m", "give --from"),
        ("--from 0.2 --to v0.2.0 -- vllm serve m", "both ends are"),
        ("--from main --to 0.2 -- vllm serve m", "neither a vLLM version"),
        ("--bug nonesuch", "is no known bug"),
        ("--bug vllm_42492", "give --to"),
        ("--bug vllm_42655 -- vllm serve m", "either --bug or a deployment"),
        ("--bug vllm_42655 --disk 1", "give --disk at least"),
        ("--bug vllm_42655 --fixed", "goes with --failure"),
    ],
)
def test_bad_input_is_refused_at_once(capsys, words, message):
    assert main(["bisect", *words.split()]) == Status.BAD_INPUT
    assert message in capsys.readouterr().err


def test_git_gets_a_verdict_in_either_direction():
    assert [git_bisection.status_of(each, False) for each in OUTCOMES.values()] == [1, 0, 125, 125]
    assert [git_bisection.status_of(each, True) for each in OUTCOMES.values()] == [0, 1, 125, 125]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--failure absent.json", "absent.json"),
        ("--failure=good.json", "has no such failure"),
        ("--failure bad.json -k TypeError", "has no such failure"),
        ("--failure bad.json --gpu abacus", "invalid choice"),
        ("--failure bad.json --from 0.1", "omit --from"),
        ("--failure bad.json", "and not this checkout"),
    ],
)
def test_an_error_ends_gits_bisection_and_blames_no_commit(capsys, write, tmp_path, words, message):
    write("", "vllm/__init__.py")
    record(run("serve: b")).write(tmp_path / "good.json")
    record(run("load", "KeyError")).write(tmp_path / "bad.json")
    assert main(["bisect", *words.split(), "--", "vllm", "serve", "m"]) == 128
    assert message in capsys.readouterr().err
