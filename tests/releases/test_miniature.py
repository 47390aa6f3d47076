"""A miniature fails on a planted fault, and says where it is."""

import json
import os
import shlex
import subprocess
from dataclasses import replace

from ci.maintain.plant_miniature_faults import FAULTS, MODELS
from ci.maintain.suite_runs import CHECKOUT, python_of
from tests.support.helpers import NEWEST

# Each feature that is on would cost the diagnosis another start.
NO_FEATURES = "--enforce-eager --no-enable-prefix-caching --max-num-seqs 1"
(TOO_WIDE,) = (each for each in FAULTS["Windows"] if "too wide" in each["name"])


def test_a_window_one_token_too_wide_is_put_down_to_its_layer(vllm_guard, altered_vllm, tmp_path):
    """Of the model's two layers, only the second has a window."""
    planted = altered_vllm(TOO_WIDE["file"], TOO_WIDE["old"], TOO_WIDE["new"])
    served = replace(MODELS[TOO_WIDE["model"]], flags=NO_FEATURES).command(tmp_path)
    options = ["--only=miniature", "--guard-gpu=sim", "--gpu=h100", "--json=r.json"]
    run = vllm_guard("rehearse", *options, "--", *shlex.split(served), stack=NEWEST, env=planted)
    assert run.status == 1
    miniature = json.loads((tmp_path / "r.json").read_text())["deployments"]["h100"]["miniature"]
    assert miniature["run"]["failure"]["finding"]["code"] == "answers.wrong"
    assert miniature["run"]["gaps"] == []
    assert miniature["first_layer"] == 1
    assert "the first layer that parts is 1" in " ".join(run.output.split())


def test_a_survey_plays_several_seeds_and_names_the_one_that_fails(altered_vllm, tmp_path):
    planted = altered_vllm(TOO_WIDE["file"], TOO_WIDE["old"], TOO_WIDE["new"])
    MODELS[TOO_WIDE["model"]].command(tmp_path)
    options = [tmp_path / "model", "--flags=--enforce-eager", "--seeds=2", "--out", tmp_path]
    command = [python_of(NEWEST), "-m", "ci.maintain.survey_miniatures", *options]
    env = os.environ | planted
    done = subprocess.run(command, cwd=CHECKOUT, env=env, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    assert "the seed is" in done.stdout
    assert 4000 < json.loads((tmp_path / "model.json").read_text())["compared"] < 5000
