"""A deployment's adapter is cut to its miniature, and the reference gets just what PEFT adds."""

import dataclasses
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.miniature import architectures, checkpoints, shrinking
from pytest_vllm_guard.engine.miniature.adapters import outlines, writing
from pytest_vllm_guard.engine.miniature.reference import Reference
from pytest_vllm_guard.engine.weights.headers import NoHeaders
from tests.simulator.test_miniature_reference import CONFIGS, TOKENS

MODEL = CONFIGS["scaled"]
RANK = 4
Q, DOWN = "self_attn.q_proj", "mlp.down_proj"


def adapter(folder, modules=None, first_layer=0, **config):
    """`modules` has the sizes of each one's input and output."""
    tensors = {
        f"base_model.model.model.layers.{layer}.{module}.lora_{letter}.weight": torch.zeros(shape)
        for layer in range(first_layer, MODEL["num_hidden_layers"])
        for module, (inputs, outputs) in (modules or {Q: (1024, 1024), DOWN: (3000, 1024)}).items()
        for letter, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK)))
    }
    save_file(tensors, folder / outlines.WEIGHTS)
    (folder / outlines.CONFIG).write_text(json.dumps({"r": RANK, "lora_alpha": 12} | config))
    return outlines.read(str(folder), None)


def cut(outline):
    checkpoint = checkpoints.build(MODEL, None, None)
    layers = shrinking.original_layers(MODEL, architectures.complete)
    return checkpoint, writing.cut(outline, checkpoint, layers)


@pytest.mark.parametrize(
    ("config", "scales"),
    [
        ({}, {Q: 3, DOWN: 3}),
        ({"use_rslora": True}, {Q: 6, DOWN: 6}),
        ({"alpha_pattern": {"down_proj": 2}}, {Q: 3, DOWN: 0.5}),
    ],
)
def test_the_reference_is_the_model_with_the_adapter_beside_its_modules(tmp_path, config, scales):
    checkpoint, small = cut(adapter(tmp_path, **config))
    folder, plain = writing.write(tmp_path / "small", small, checkpoint, 0, None)
    factors, model = load_file(folder / outlines.WEIGHTS), architectures.load(checkpoint.plain)
    ids = torch.tensor([TOKENS])
    without = architectures.logits_of(model, ids)[0].log_softmax(-1)
    for name, module in model.named_modules():
        if scale := scales.get(name.split(".", 3)[-1]):
            a, b = (factors[f"base_model.model.{name}.lora_{each}.weight"] for each in "AB")
            module.register_forward_hook(lambda _, x, y, d=scale * b @ a: y + x[0] @ d.T)
    merged = Reference(dataclasses.replace(checkpoint, plain=plain), torch.bfloat16, "auto", None)
    exact, rounded = merged.logprobs(TOKENS, 0)
    assert torch.allclose(exact, architectures.logits_of(model, ids)[0].log_softmax(-1), atol=1e-3)
    assert (exact - without).abs().mean() > 20 * (exact - rounded).abs().mean()


def test_an_adapter_of_another_model_is_named(tmp_path):
    sizes = outlines.sizes_in(MODEL)
    assert adapter(tmp_path).misfit(sizes) is None
    assert "needs a size of 3000" in adapter(tmp_path, {DOWN: (2048, 1024)}).misfit(sizes)


def test_a_tensor_of_no_module_stays_for_vllm_to_judge(tmp_path):
    checkpoint, small = cut(adapter(tmp_path, {"self_attn.wqkv": (1024, 3072)}))
    assert "wqkv" in writing.stray_of(small, checkpoint)
    assert {name.split(".")[6] for name in small.tensors} == {"wqkv"}


def test_an_adapter_of_late_layers_adapts_those_that_are_kept(tmp_path):
    checkpoint, small = cut(adapter(tmp_path, first_layer=9))
    assert {name.split(".")[4] for name in small.tensors} == {"0", "1"}
    assert writing.stray_of(small, checkpoint) is None


def test_fused_experts_are_a_gap(tmp_path):
    with pytest.raises(NotChecked, match="experts in one tensor"):
        cut(adapter(tmp_path, {"mlp.experts.base_layer": (8, 8)}))


@pytest.mark.parametrize("file", [outlines.CONFIG, outlines.WEIGHTS])
@pytest.mark.parametrize("damage", [b"", b"version https://git-lfs", b"[]"])
def test_a_damaged_file_is_named(tmp_path, file, damage):
    adapter(tmp_path)
    (tmp_path / file).write_bytes(damage)
    with pytest.raises(NoHeaders, match=f"{file} in .* is (damaged|a Git LFS pointer)"):
        outlines.read(str(tmp_path), None)
