"""Images, sound and pooling are compared with transformers, and a planted fault in each shows."""

import shlex
from pathlib import Path

import pytest

from ci.maintain.plant_miniature_faults import FAULTS, MODELS
from pytest_vllm_guard.report.record import RunRecord
from tests.support.helpers import NEWEST

CHECKS = {"vision": "images", "audio": "audio", "embeddings": "pooling"}
PLANTED = {each["model"]: each for each in FAULTS["Media"] + FAULTS["Pooling"]}


@pytest.fixture
def rehearsed(vllm_guard, tmp_path):
    def run(model, *flags, env=None):
        served = [*shlex.split(MODELS[model].command(tmp_path)), *flags]
        ours = ["--only=miniature", "--guard-gpu=sim", "--gpu=h100", "--json=r.json"]
        done = vllm_guard("rehearse", *ours, "--", *served, stack=NEWEST, env=env)
        return done.status, RunRecord.read(Path(tmp_path, "r.json")).deployments["h100"].miniature

    return run


@pytest.mark.parametrize("model", CHECKS)
def test_a_sound_model_is_compared(rehearsed, model):
    status, miniature = rehearsed(model)
    assert (status, CHECKS[model] in miniature.run.checks) == (0, True)


@pytest.mark.parametrize("model", CHECKS)
def test_a_planted_fault_is_a_wrong_answer(rehearsed, altered_vllm, model):
    fault = PLANTED[model]
    planted = altered_vllm(fault["file"], fault["old"], fault["new"])
    status, miniature = rehearsed(model, env=planted)
    assert (status, miniature.run.failure.finding.code) == (1, "answers.wrong")
    assert miniature.without.get("media") == ("passes" if model == "vision" else None)


def test_an_encoder_that_takes_its_full_size_for_granted_leaves_the_text(rehearsed, altered_vllm):
    old = '        pixel_values = kwargs.pop("pixel_values", None)\n'
    new = f"        raise ValueError('too small')\n{old}"
    fussy = altered_vllm("model_executor/models/qwen2_5_vl.py", old, new)
    status, miniature = rehearsed("vision", env=fussy)
    assert (status, "images" in miniature.run.checks) == (0, False)
    assert "too small" in miniature.differs[-1]
