"""What only the real API server of a miniature shows of a deployment's own files."""

import json
import shlex

import pytest

from ci.maintain.plant_miniature_faults import MODELS
from tests.support.helpers import MIDDLE, NEWEST
from tests.support.shards import header_of, write_files

WIDTH = MODELS["dense"].config["hidden_size"]
INNER = MODELS["dense"].config["intermediate_size"]


@pytest.fixture
def rehearse(vllm_guard, tmp_path):
    def run(*flags, stack=NEWEST):
        served = shlex.split(MODELS["dense"].command(tmp_path))
        options = ["--only=miniature", "--guard-gpu=sim", "--gpu=h100", "--json=r.json"]
        done = vllm_guard("rehearse", *options, "--", *served, *flags, stack=stack)
        found = json.loads((tmp_path / "r.json").read_text())["deployments"]["h100"]
        return done.status, found, {each["subject"]: each for each in found["judgements"]}

    return run


def adapter(folder, module):
    shapes = {"A": [8, WIDTH], "B": [INNER, 8]}
    tensors = {f"base_model.model.{module}.lora_{n}.weight": ("BF16", s) for n, s in shapes.items()}
    config = {"r": 8, "lora_alpha": 24, "target_modules": [module.rpartition(".")[2]]}
    files = {"adapter_config.json": json.dumps(config).encode()}
    write_files(folder, files | {"adapter_model.safetensors": header_of(tensors)[0]})
    return f"{folder.name}={folder}"


@pytest.mark.parametrize("stack", [MIDDLE, NEWEST])
def test_an_adapter_passes_only_if_it_takes_effect(rehearse, tmp_path, stack):
    sound = adapter(tmp_path / "sound", "model.layers.1.mlp.up_proj")
    lost = adapter(tmp_path / "lost", "model.decoder.layers.1.mlp.up_proj")
    flags = ["--api-key=k", "--enable-sleep-mode", "--enable-lora", "--lora-modules", sound, lost]
    status, found, judged = rehearse(*flags, stack=stack)
    assert (status, found["unexercised"]) == (1, [])
    assert judged["--lora-modules sound"]["outcome"] == "passed"
    assert judged["--lora-modules lost"]["code"] == "adapter_ignored"
    assert {"HTTP", "adapters", "sleep"} <= set(found["miniature"]["run"]["checks"])


def test_an_adapter_that_the_server_refuses_is_named(rehearse, tmp_path):
    sound = adapter(tmp_path / "sound", "model.layers.1.mlp.up_proj")
    odd = adapter(tmp_path / "odd", "model.layers.1.mlp.c_fc")
    status, found, _ = rehearse("--enable-lora", "--lora-modules", sound, odd)
    finding = found["miniature"]["run"]["failure"]["finding"]
    assert (status, finding["code"], found["miniature"]["without"]) == (1, "adapters.refused", {})
    assert "the adapter odd:" in finding["summary"]
