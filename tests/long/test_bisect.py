"""`vllm-guard bisect` over real releases, and under git."""

import os
import subprocess

import pytest

from ci.maintain.altered_copies import alter
from ci.maintain.suite_runs import python_of
from pytest_vllm_guard.upgrade.installer import Release
from tests.support.helpers import MIDDLE, MODELS, NEWEST


def test_a_known_bugs_fix_is_found_and_its_stacks_go_again(vllm_guard):
    python_of(MIDDLE)
    folders = [Release("vllm", each).folder for each in ("0.17.1", "0.18.0", "0.18.1")]
    before = [each.exists() for each in folders]
    words = ["bisect", "--bug", "vllm_allowed_tokens_with_drafts", "--to", "0.18.1"]
    first, again = (vllm_guard(*words, stack="lint") for _ in range(2))
    for run in (first, again):
        assert run.status == 0
        assert "The failure goes away in vLLM 0.18.0.\n" in run.output
    assert again.output.count("kept from an earlier run") == 3
    assert [each.exists() for each in folders] == before


@pytest.mark.parametrize("is_fixed", [False, True])
def test_git_finds_the_commit_and_skips_one_that_fails_otherwise(vllm_guard, tmp_path, is_fixed):
    python, checkout = python_of(NEWEST), tmp_path / "checkout"
    place, file = "        self.try_verify_and_update_config()\n", "config/vllm.py"
    variables = alter(python, checkout, "vllm", file, place, place + "        PLANTED\n")
    source = (checkout / "vllm" / file).read_text()
    serve = ["--guard-gpu=sim", "--", "vllm", "serve", str(MODELS / "windowed")]

    def git(*words):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@localhost", *words]
        return subprocess.check_output(command, cwd=checkout, env=os.environ | variables, text=True)

    git("init")
    good, bad, other = "pass", "raise ValueError('it')", "raise ValueError('another')"
    old, new = (bad, good) if is_fixed else (good, bad)
    for number, line in enumerate([old, old, new, other, new, new, new]):
        (checkout / "vllm" / file).write_text(source.replace("PLANTED", f"{line}  # {number}"))
        git("add", f"vllm/{file}")
        git("commit", "-m", f"number {number}")
        if number == (0 if is_fixed else 6):
            saving = ["rehearse", "--gpu=h100", "--json=failure.json", *serve]
            assert vllm_guard(*saving, stack=NEWEST, env=variables).status == 1
    git("bisect", "start")
    git("bisect", "old", "HEAD~6")
    git("bisect", "new", "HEAD")
    judge = [python, "-m", "pytest_vllm_guard", "bisect", "--failure", tmp_path / "failure.json"]
    said = git("bisect", "run", *judge, *["--fixed"] * is_fixed, *serve)
    assert "fails otherwise" in said
    assert "number 2" in said.partition("is the first new commit")[2]
