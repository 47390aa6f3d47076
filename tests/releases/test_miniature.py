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
LONG_N_GRAMS = replace(
    MODELS["dense"],
    speculation={"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 16},
)


def rehearsed(vllm_guard, folder, family, **options):
    """Returns the run, and its record of the miniature."""
    served = shlex.split(family.command(folder))
    flags = ["--only=miniature", "--guard-gpu=sim", "--gpu=h100", "--json=r.json"]
    run = vllm_guard("rehearse", *flags, "--", *served, stack=NEWEST, **options)
    return run, json.loads((folder / "r.json").read_text())["deployments"]["h100"]["miniature"]


def test_a_window_one_token_too_wide_is_put_down_to_its_layer(vllm_guard, altered_vllm, tmp_path):
    """Of the model's two layers, only the second has a window."""
    planted = altered_vllm(TOO_WIDE["file"], TOO_WIDE["old"], TOO_WIDE["new"])
    family = replace(MODELS[TOO_WIDE["model"]], flags=NO_FEATURES)
    run, miniature = rehearsed(vllm_guard, tmp_path, family, env=planted)
    assert run.status == 1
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


def test_a_long_n_gram_gets_a_draft_and_a_prompt_need_not_be_scored(vllm_guard, tmp_path):
    """vLLM refuses to score a prompt under this flag."""
    family = replace(LONG_N_GRAMS, flags="--enforce-eager --kv-sharing-fast-prefill")
    run, miniature = rehearsed(vllm_guard, tmp_path, family)
    assert (run.status, miniature["probe"]) == (0, [])


def test_a_drafter_that_is_never_right_is_a_gap(vllm_guard, altered_vllm, tmp_path):
    file = "v1/worker/gpu/spec_decode/ngram/speculator.py"
    useless = altered_vllm(file, "k_iota, out, mask", "k_iota, out * 0 + 3, mask")
    run, miniature = rehearsed(vllm_guard, tmp_path, LONG_N_GRAMS, env=useless)
    assert (run.status, miniature["run"]["gap_codes"]) == (3, ["no_draft"])


def test_any_other_refusal_is_a_gap(vllm_guard, altered_vllm, tmp_path):
    old = "        self._validate_logprobs(model_config)\n"
    new = f"{old}        if self.seed: raise VLLMValidationError('no seeds')\n"
    refusing = altered_vllm("sampling_params.py", old, new)
    run, miniature = rehearsed(vllm_guard, tmp_path, MODELS["dense"], env=refusing)
    assert run.status == 3
    assert "declined one of the miniature's requests" in miniature["run"]["gaps"][0]
