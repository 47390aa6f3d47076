"""vLLM's real loaders, on sound checkpoints and on those that lack a tensor."""

import json
import re

import pytest

from pytest_vllm_guard.datatypes.model_configs import LLAMA, MLA
from tests.releases.test_production_files import CONFIG, on_real_gpus
from tests.support.checkpoints import (
    EAGLE3,
    FORMATS,
    GPT_OSS,
    QWEN_MOE,
    eagle3_tensors,
    gpt_oss_tensors,
    phi3,
    quantized,
    tensors_of,
)
from tests.support.helpers import MIDDLE, NEWEST
from tests.support.load_stage import load_all
from tests.support.shards import header_of, write_files

SMALL = "--enforce-eager --max-model-len=512 --max-num-seqs=4"
TIED = LLAMA | {"tie_word_embeddings": True}
DENSE, MOE = (LLAMA, tensors_of(LLAMA)), (QWEN_MOE, tensors_of(QWEN_MOE))
FP8, NVFP4 = quantized(LLAMA, "fp8"), quantized(QWEN_MOE, "nvfp4")
FUSED, FUSED_TENSORS = phi3()
DEEPER = LLAMA | {"num_hidden_layers": 4}
CLASSIFIER = LLAMA | {"architectures": ["LlamaForSequenceClassification"], "num_labels": 2}
EAGLE = '--speculative-config={"method":"eagle3","num_speculative_tokens":2,"model":"DRAFTER"}'
MTP = '--speculative-config={"method":"mtp","num_speculative_tokens":1}'
EXPERTS = "-tp=2 --enable-expert-parallel"


def without(checkpoint, pattern):
    config, tensors = checkpoint
    kept = {name: each for name, each in tensors.items() if not re.search(pattern, name)}
    assert len(kept) < len(tensors)
    return config, kept


def classifier():
    config, tensors = without(quantized(CLASSIFIER, "fp8"), "lm_head")
    return config, tensors | {"score.weight": ("BF16", [2, LLAMA["hidden_size"]])}


# Each has a checkpoint, flags, and perhaps a drafter's tensors.
SOUND = {
    **{f"dense_{form}": (quantized(LLAMA, form), "") for form in FORMATS},
    **{f"moe_{form}": (quantized(QWEN_MOE, form), "") for form in FORMATS},
    "mxfp4": ((GPT_OSS, gpt_oss_tensors()), ""),
    "mxfp4_ranks": ((GPT_OSS, gpt_oss_tensors()), "-tp=2"),
    "tied": (quantized(TIED, "fp8"), ""),
    "fused": (quantized(FUSED, "fp8", FUSED_TENSORS), ""),
    "no_cache_scales": (FP8, "--kv-cache-dtype=fp8"),
    "no_cache_scales_compressed": (quantized(LLAMA, "fp8_channel"), "--kv-cache-dtype=fp8"),
    "online": (DENSE, "--quantization=fp8"),
    "online_moe": (MOE, "--quantization=fp8"),
    "stages": (FP8, "-pp=2 -tp=4"),
    "experts_of_other_ranks": (NVFP4, EXPERTS),
    "offloaded": (FP8, "--cpu-offload-gb=1"),
    "adapters": (FP8, "--enable-lora"),
    "embedding": (without(FP8, "lm_head"), "--runner=pooling --convert=embed"),
    "classifier": (classifier(), ""),
    "eagle3": (quantized(DEEPER, "fp8"), EAGLE, eagle3_tensors()),
    "mtp": (without(quantized(MLA, "fp8_block"), r"\d\.(embed_tokens|shared_head.head)"), MTP),
}
# Each has the same, after what the finding must say.
LACKING = {
    "scales_of_experts": (
        r"experts\S*\.w13_input_scale \(experts 3, 7\), \S+\.w2_input_scale \(experts 3, 7\)",
        without(NVFP4, r"experts\.[37]\..*input_scale"),
        "",
    ),
    "an_expert": (r"w13_weight \(expert 5\)", without(MOE, r"experts\.5\."), ""),
    "half_an_expert": (r"w13_weight \(expert 2\)", without(MOE, r"experts\.2\.up_proj"), EXPERTS),
    "block_scales": (
        r"w2_weight_scale_inv",
        without(quantized(QWEN_MOE, "fp8_block"), r"down_proj\.weight_scale"),
        "",
    ),
    "a_scale": (r"0\.mlp\.down_proj\.weight_scale", without(FP8, r"0.*down.*weight_scale"), ""),
    "a_scale_of_a_shard": (
        r"qkv_proj\.weight_scale \(shard 1\)",
        without(FP8, r"k_proj\.weight_scale"),
        "",
    ),
    "a_shard": (r"qkv_proj\.qweight \(shard 2\)", without(quantized(LLAMA, "awq"), "v_proj"), ""),
    "zero_points": (r"o_proj\.qzeros", without(quantized(LLAMA, "awq"), r"o_proj\.qzeros"), ""),
    "a_projection": (r"o_proj\.weight", without(DENSE, r"0.*o_proj"), ""),
    "a_norm": (r"model\.norm\.weight", without(FP8, r"model\.norm"), ""),
    "a_head": (r"lm_head\.weight", without(FP8, "lm_head"), ""),
    "online": (r"o_proj\.weight", without(DENSE, r"0.*o_proj"), "--quantization=fp8"),
    "in_a_stage": (r"layers\.0\.mlp\.down_proj\.weight", without(FP8, r"0.*down"), "-pp=2"),
    "in_a_drafter": (
        r"fc\.weight",
        quantized(DEEPER, "fp8"),
        EAGLE,
        without((EAGLE3, eagle3_tensors()), r"^fc\.")[1],
    ),
}


def arguments_of(folder, checkpoint, flags, drafter=None):
    def written(path, config, tensors):
        files = {"config.json": json.dumps(config).encode()}
        return str(write_files(path, files | {"model.safetensors": header_of(tensors)[0]}))

    if drafter:
        flags = flags.replace("DRAFTER", written(folder.with_suffix(".drafter"), EAGLE3, drafter))
    return [written(folder, *checkpoint), *f"{SMALL} {flags}".split()]


@pytest.fixture(scope="module", params=[MIDDLE, "vllm-0.26.0", NEWEST])
def loaded(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    cases = SOUND | {f"without_{name}": case[1:] for name, case in LACKING.items()}
    commands = {name: arguments_of(folder / name, *case) for name, case in cases.items()}
    return load_all(request.param, "rtxpro6000", commands, folder)


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_checkpoint_loads(loaded, name):
    assert loaded[name]["failure"] is None
    assert loaded[name]["finished"]
    assert loaded[name]["checkpoint"]


@pytest.mark.parametrize("name", LACKING)
def test_what_no_tensor_fills_is_named(loaded, name):
    failure = loaded[f"without_{name}"]["failure"]
    assert failure["stage"] == "load"
    assert re.search(LACKING[name][0], failure["finding"]["summary"])


def test_vllms_own_workers_are_watched_too(tmp_path):
    lacking = without((CONFIG, tensors_of(CONFIG)), r"1\.mlp\.down_proj")
    failure = on_real_gpus(arguments_of(tmp_path / "model", lacking, "")[0], "-tp=2")["failure"]
    assert failure["stage"] == "load"
    assert "no tensor fills model.layers.1.mlp.down_proj.weight," in failure["finding"]["summary"]
