"""A miniature fails on a planted fault, and says where it is."""

import json
import shlex
from dataclasses import replace

from ci.maintain.plant_miniature_faults import FAULTS, MODELS
from tests.support.helpers import NEWEST

# Each feature that is on would cost the diagnosis another start.
NO_FEATURES = "--enforce-eager --no-enable-prefix-caching --max-num-seqs 1"


def test_a_window_one_token_too_wide_is_put_down_to_its_layer(vllm_guard, altered_vllm, tmp_path):
    """Of the model's two layers, only the second has a window."""
    (fault,) = (each for each in FAULTS["Windows"] if "too wide" in each["name"])
    planted = altered_vllm(fault["file"], fault["old"], fault["new"])
    served = replace(MODELS[fault["model"]], flags=NO_FEATURES).command(tmp_path)
    options = ["--only=miniature", "--guard-gpu=sim", "--gpu=h100", "--json=r.json"]
    run = vllm_guard("rehearse", *options, "--", *shlex.split(served), stack=NEWEST, env=planted)
    assert run.status == 1
    miniature = json.loads((tmp_path / "r.json").read_text())["deployments"]["h100"]["miniature"]
    assert miniature["run"]["failure"]["finding"]["code"] == "answers.wrong"
    assert miniature["run"]["gaps"] == []
    assert miniature["first_layer"] == 1
    assert "the first layer that parts is 1" in " ".join(run.output.split())
