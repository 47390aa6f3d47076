"""The miniature's quantised checkpoints, read back by readers that share no code with them."""

import json

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.formats import quantise
from pytest_vllm_guard.formats.naming import renumbered
from pytest_vllm_guard.formats.rounding import TENSOR, Rounder, Rounding
from pytest_vllm_guard.formats.streams import as_published
from tests.support.checkpoints import FORMATS, QWEN_MOE, quantized, tensors_of

LAYER = "model.layers.0"
QKV = [f"{LAYER}.self_attn.{each}_proj" for each in "qkv"]
QUERY = QKV[0]
FP8, FP4 = {"num_bits": 8, "type": "float"}, {"num_bits": 4, "type": "float", "group_size": 16}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def seeded(shapes):
    generator = torch.Generator().manual_seed(0)
    return {
        name: (torch.randn(shape, generator=generator) / 16).bfloat16()
        for name, shape in shapes.items()
    }


def written(settings, tensors=None):
    if tensors is None:
        tensors = seeded({f"{module}.weight": (256, 384) for module in QKV})
        tensors[f"{QUERY}.weight"][:128, :128] = 0
        tensors[f"{QUERY}.weight"][200] = 0
    result = quantise(tensors, {"quantization_config": settings})
    for name, original in tensors.items():
        error = (result.plain[name].float() - original).norm() / original.float().norm()
        assert error < 0.2, name
    for name, saved in result.tensors.items():
        if "scale" in name:
            assert saved.float().isfinite().all()
            assert (saved.float() > 0).all()
    return result


def parts(result, module=QUERY):
    return {
        name.removeprefix(f"{module}."): each
        for name, each in result.tensors.items()
        if name.startswith(f"{module}.")
    }


def compressed(form, weights, inputs=None, **more):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    settings = {"quant_method": "compressed-tensors", "format": form}
    return settings | {"config_groups": {"all": group}} | more


def fields(words, bits):
    return (words[..., None] >> torch.arange(0, 32, bits)) & (2**bits - 1)


@pytest.mark.parametrize("form", FORMATS)
def test_names_shapes_and_types_are_those_of_the_exporter(form):
    tensors = seeded({name: shape for name, (_, shape) in tensors_of(QWEN_MOE).items()})
    config, expected = quantized(QWEN_MOE, form)
    names = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F8_E4M3": "float8_e4m3fn"}
    names |= {"I32": "int32", "I64": "int64", "U8": "uint8"}
    assert {
        name: (str(each.dtype), list(each.shape))
        for name, each in quantise(tensors, config).tensors.items()
        if not name.endswith("g_idx")
    } == {name: (f"torch.{names[kind]}", shape) for name, (kind, shape) in expected.items()}


@pytest.mark.parametrize(
    ("form", "weights"),
    [
        ("float-quantized", FP8 | {"strategy": "tensor"}),
        ("float-quantized", FP8 | {"strategy": "channel"}),
        ("float-quantized", FP8 | {"strategy": "block", "block_structure": [128, 128]}),
        ("int-quantized", INT8),
        ("pack-quantized", INT8),
        ("pack-quantized", INT8 | {"symmetric": False}),
        ("pack-quantized", INT4),
        ("pack-quantized", INT4 | {"symmetric": False}),
        ("nvfp4-pack-quantized", FP4 | {"strategy": "tensor_group"}),
    ],
)
def test_compressed_tensors_reads_the_plain_weights(form, weights):
    result = written(compressed(form, weights))
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    read = BaseCompressor.get_value_from_registry(form).decompress(parts(result), scheme)
    plain = result.plain[f"{QUERY}.weight"]
    torch.testing.assert_close(read["weight"].float(), plain, rtol=2**-7, atol=0)


@pytest.mark.parametrize(
    "changes",
    [{}, {"desc_act": True}, {"sym": False}, {"bits": 8}, {"group_size": -1}],
    ids=str,
)
def test_gptq(changes):
    settings = GPTQ | changes
    result, bits = written(settings), settings["bits"]
    saved = parts(result)
    codes = fields(saved["qweight"].T, bits).flatten(1).T
    zeros, groups = fields(saved["qzeros"], bits).flatten(1) + 1, saved["g_idx"].long()
    read = (codes - zeros[groups]) * saved["scales"].float()[groups]
    assert torch.equal(read.T, result.plain[f"{QUERY}.weight"])
    assert bool((zeros == 2 ** (bits - 1)).all()) == settings["sym"]
    assert bool((groups.diff() < 0).any()) == settings["desc_act"]
    assert torch.equal(saved["g_idx"], parts(result, QKV[1])["g_idx"])


def test_awq():
    result = written(FORMATS["awq"][0])
    saved = parts(result)
    codes, zeros = (
        fields(saved[name], 4)[..., [0, 4, 1, 5, 2, 6, 3, 7]].flatten(1)
        for name in ("qweight", "qzeros")
    )
    groups = torch.arange(384) // 128
    read = (codes - zeros[groups]) * saved["scales"].float()[groups]
    assert torch.equal(read.T, result.plain[f"{QUERY}.weight"])
    assert len(zeros.unique()) > 3


def test_modelopt_nvfp4_has_one_overall_scale_for_fused_shards():
    result = written(FORMATS["nvfp4"][0])
    saved = parts(result)
    codes = torch.stack([saved["weight"] & 15, saved["weight"] >> 4], -1).flatten(1)
    scales = saved["weight_scale"].float().repeat_interleave(16, 1) * saved["weight_scale_2"]
    assert torch.equal(FP4_VALUES[codes.long()] * scales, result.plain[f"{QUERY}.weight"])
    for name in ("weight_scale_2", "input_scale"):
        assert len({float(parts(result, module)[name]) for module in QKV}) == 1


def test_transformers_reads_the_plain_weights_from_mxfp4():
    experts = f"{LAYER}.mlp.experts"
    shapes = {"gate_up_proj": (3, 64, 192), "down_proj": (3, 96, 64)}
    biases = {f"{name}_bias": (3, shape[2]) for name, shape in shapes.items()}
    tensors = {f"{experts}.{name}": each for name, each in seeded(shapes | biases).items()}
    result = written({"quant_method": "mxfp4"}, tensors)
    saved = parts(result, experts)
    for name in shapes:
        read = convert_moe_packed_tensors(saved[f"{name}_blocks"], saved[f"{name}_scales"])
        assert torch.equal(read.float(), result.plain[f"{experts}.{name}"])
        assert len(saved[f"{name}_scales"].unique()) > 1


def survives(weight, scale):
    return torch.equal((weight / scale).to(torch.float8_e4m3fn).float() * scale, weight)


def test_fused_shards_have_different_scales_and_lose_nothing_on_the_largest():
    result = written(FORMATS["fp8"][0])
    scales = {module: float(parts(result, module)["weight_scale"]) for module in QKV}
    assert len(set(scales.values())) == 3
    for module, scale in scales.items():
        plain = result.plain[f"{module}.weight"]
        assert torch.equal(parts(result, module)["weight"].float() * scale, plain)
        assert survives(plain, max(scales.values()))


@pytest.mark.parametrize("scale_format", [None, "ue8m0"])
def test_blocks_lose_nothing_on_scales_that_are_powers_of_two(scale_format):
    tensors = seeded({f"{QUERY}.weight": (576, 256)})
    result = written(FORMATS["fp8_block"][0] | {"scale_fmt": scale_format}, tensors)
    saved, plain = parts(result), result.plain[f"{QUERY}.weight"]
    scales = saved["weight_scale_inv"]
    spread = torch.kron(scales, torch.ones(128, 128))[:576]
    assert torch.equal(saved["weight"].float() * spread, plain)
    assert len(scales.unique()) > 1
    assert bool((scales.log2() % 1 == 0).all()) == bool(scale_format)
    for block in (block for rows in plain.split(128) for block in rows.split(128, 1)):
        assert survives(block, (block.abs().max() / 448).log2().ceil().exp2())


@pytest.mark.parametrize("inputs_first", [False, True])
def test_stacked_experts_are_saved_one_by_one(inputs_first):
    experts = f"{LAYER}.mlp.experts"
    rows = seeded({f"{experts}.gate_up_proj": (2, 256, 256), f"{experts}.down_proj": (2, 256, 128)})
    tensors = {name: each.mT if inputs_first else each for name, each in rows.items()}
    result = written(FORMATS["fp8"][0], tensors)
    plain = result.plain[f"{experts}.gate_up_proj"]
    saved = parts(result, f"{experts}.1.up_proj")
    read = saved["weight"].float() * saved["weight_scale"]
    assert torch.equal(read, (plain.mT if inputs_first else plain)[1, 128:])
    assert saved["weight_scale"] != parts(result, f"{experts}.0.up_proj")["weight_scale"]
    assert result.rounding.input_of(experts).number == "fp8"


MODELOPT_FP8 = {"quant_method": "modelopt", "quant_algo": "FP8"}
MIXED = {
    "quant_method": "modelopt",
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {"lm_head": {"quant_algo": "W4A16_NVFP4"}, QUERY: {"quant_algo": "FP8"}},
}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"quant_method": "fp8", "ignored_layers": [f"{LAYER}.mlp.gate"]}, "q_proj gate_proj"),
        ({"quant_method": "fp8", "modules_to_not_convert": [QUERY]}, "gate_proj"),
        (MODELOPT_FP8 | {"ignore": [f"{LAYER}.m*", "lm_head"]}, "q_proj"),
        (MIXED, "q_proj lm_head"),
        (compressed("pack-quantized", INT4, ignore=["re:.*self_attn"]), "gate_proj"),
        (FORMATS["awq"][0] | {"modules_to_not_convert": ["mlp"]}, "q_proj"),
        (GPTQ | {"dynamic": {"-:.*attn.*": {}}, "lm_head": True}, "gate_proj lm_head"),
        (GPTQ | {"modules_in_block_to_quantize": [["self_attn.q_proj"]]}, "q_proj"),
    ],
)
def test_which_modules_are_quantised(settings, expected):
    modules = [QUERY, f"{LAYER}.mlp.gate_proj", f"{LAYER}.mlp.gate", "lm_head"]
    modules += ["model.embed_tokens", "visual.blocks.0.attn.qkv", f"{LAYER}.linear_attn.conv1d"]
    result = written(settings, seeded({f"{module}.weight": (128, 128) for module in modules}))
    changed = [module for module in modules if len(parts(result, module)) > 1]
    assert [module.rpartition(".")[2] for module in changed] == expected.split()


def test_a_head_that_modelopt_does_not_leave_out_is_a_gap():
    with pytest.raises(NotChecked, match="lm_head"):
        written(MODELOPT_FP8, seeded({"lm_head.weight": (128, 128)}))


def test_lists_follow_renumbered_layers():
    ignored = ["lm_head", "model.layers.1.mlp", "model.layers.13.mlp", r"re:.*layers\.13\..*"]
    settings = {"ignore": [*ignored, "mtp.layers.0*"], "layers": {"layers.3.a": 1, "layers.4.a": 2}}
    assert renumbered(settings, [3, 13]) == {
        "ignore": ["lm_head", "model.layers.1.mlp", r"re:.*layers\.1\..*", "mtp.layers.0*"],
        "layers": {"layers.0.a": 1},
    }


def test_the_rounding_has_the_checkpoints_own_scales():
    tensors = seeded({f"{module}.weight": (128, 128) for module in QKV})
    beside = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    result = quantise(tensors, {}, beside)
    rounding = Rounding.from_json(json.loads(json.dumps(result.rounding.to_json())))
    keys, values = rounding.cache_of(0)
    assert keys.scale == parts(result, QKV[1])["k_scale"] != 1
    assert values.scale == parts(result, QKV[2])["v_scale"] != keys.scale
    rounder = rounding.input_of("model.language_model.layers.0.self_attn.q_proj", (9, 0))
    assert rounder == Rounder("fp8", TENSOR, float(parts(result)["input_scale"]))
    assert float(rounder(torch.tensor([90.0]))) == pytest.approx(90, rel=0.07)
    assert rounding.input_of(QUERY, (8, 0)) is None


@pytest.mark.parametrize(
    ("rounder", "values", "expected"),
    [
        (Rounder("fp8"), [[448, 17], [0, 0], [896, 38]], [[448, 16], [0, 0], [896, 40]]),
        (Rounder("fp8", TENSOR, 0.5), [[1000, 8.5]], [[224, 8]]),
        (Rounder("fp8", 2, powers_of_two=True), [[300, 17, 3]], [[288, 16, 3]]),
        (Rounder("fp4", 4, 0.5), [[6.1, 2.5, -0.75, 5]], [[6, 2, -1, 4]]),
        (Rounder("int8"), [[254, 3, -5]], [[254, 4, -4]]),
    ],
)
def test_rounders(rounder, values, expected):
    assert rounder(torch.tensor(values, dtype=torch.float32)).tolist() == expected


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "fp8", "store_dtype": "mxfp4"}, "mxfp4 experts"),
        ({"quant_method": "modelopt", "quant_algo": "MXFP8"}, "MXFP8"),
        (compressed("marlin-24", INT4), "marlin-24"),
        (compressed("pack-quantized", INT4, FP8), "activations in fp8"),
        (GPTQ | {"bits": 3}, "3 bits"),
        (GPTQ | {"group_size": 256}, "groups of 256"),
        ({"quant_method": "awq"}, "bits"),
    ],
)
def test_an_unknown_scheme_is_named(settings, named):
    with pytest.raises(NotChecked, match=named):
        written(settings)


def test_fp4_experts_among_fp8_weights_are_published_with_exponents():
    expert, dense, whole = "ffn.experts.0.w1", "attn.wq_a", "attn.compressor.wkv"
    shapes = {f"{LAYER}.{each}.weight": (128, 256) for each in (expert, dense, whole)}
    settings = {"quant_method": "fp8", "expert_dtype": "fp4", "scale_fmt": "ue8m0"}
    tensors = seeded(shapes | {f"{LAYER}.hc_attn_fn": (24, 1024)})
    result = written(settings | {"weight_block_size": [128, 128]}, tensors)
    saved = {k.removeprefix("layers.0."): v for k, v in as_published(result.tensors).items()}
    assert saved[f"{dense}.scale"].dtype == saved[f"{expert}.scale"].dtype == torch.float8_e8m0fnu
    assert saved[f"{whole}.weight"].dtype == torch.bfloat16
    pairs = saved[f"{expert}.weight"].view(torch.uint8).long()
    codes = FP4_VALUES[torch.stack([pairs % 16, pairs // 16], -1).flatten(1)]
    read = codes * saved[f"{expert}.scale"].float().repeat_interleave(32, 1)
    assert torch.equal(read, result.plain[f"{LAYER}.{expert}.weight"])
    assert result.rounding.input_of(f"{LAYER}.self_attn.q_a_proj.weight")
