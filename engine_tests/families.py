"""Lists a deployment of each model family, to rehearse."""

from __future__ import annotations

import json
import shlex
import string
from dataclasses import dataclass, field
from pathlib import Path

from pytest_vllm_guard.datatypes.model_configs import (
    EAGLE3,
    HYBRID_GDN,
    LLAMA,
    MLA,
    MOE,
    Config,
    model,
)

# The block pool is bounded, or so small a model would get millions of blocks.
_LIMITS = "--max-num-seqs 16 --gpu-memory-utilization 0.3 --num-gpu-blocks-override 512"
_FEW_GRAPHS = """--compilation-config '{"cudagraph_capture_sizes": [4, 16]}'"""


@dataclass(frozen=True)
class Family:
    config: Config
    flags: str = _FEW_GRAPHS
    speculation: Config | None = None
    drafter: Config | None = None
    files: dict[str, Config] = field(default_factory=dict)
    """These JSON files go beside the model's config.json."""
    lengths: str = "--max-model-len 2048 --max-num-batched-tokens 1024"

    def command(self, folder: Path) -> str:
        """Writes its config.json below the folder, and returns the command line that serves it."""
        words = ["vllm", "serve", _written(self.config, folder / "model")]
        for name, contents in self.files.items():
            (folder / "model" / name).parent.mkdir(exist_ok=True)
            (folder / "model" / name).write_text(json.dumps(contents))
        if self.speculation:
            drafter = {"model": _written(self.drafter, folder / "drafter")} if self.drafter else {}
            words += ["--speculative-config", json.dumps(self.speculation | drafter)]
        return f"{shlex.join(words)} {self.lengths} {_LIMITS} {self.flags}"


def _written(config: Config, folder: Path) -> str:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


_FP8_MOE = MOE | {
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
}
_SINKS = model(
    "GptOssForCausalLM",
    "gpt_oss",
    head_dim=64,
    num_attention_heads=16,
    attention_bias=True,
    layer_types=["sliding_attention", "full_attention"],
    sliding_window=128,
    intermediate_size=1024,
    num_local_experts=32,
    num_experts_per_tok=4,
    swiglu_limit=7.0,
    rope_theta=150000,
    rope_scaling={
        "rope_type": "yarn",
        "factor": 2.0,
        "original_max_position_embeddings": 2048,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "truncate": False,
    },
    quantization_config={"quant_method": "mxfp4"},
)
VISION = model(
    "Qwen2_5_VLForConditionalGeneration",
    "qwen2_5_vl",
    rope_scaling={"type": "mrope", "mrope_section": [16, 24, 24]},
    vision_start_token_id=4090,
    vision_end_token_id=4091,
    image_token_id=4092,
    video_token_id=4093,
    vision_config={
        "depth": 2,
        "hidden_size": 640,
        "intermediate_size": 1280,
        "num_heads": 8,
        "out_hidden_size": 1024,
        "fullatt_block_indexes": [1],
    },
)


def _tokenizer(kind: str, first_special: int, specials: list[str]) -> dict[str, Config]:
    """It spells ASCII, and has a token for each letter after a space."""
    merges = [["Ġ", letter] for letter in string.ascii_lowercase]
    tokens = ["t0", "t1", "t2", *map(chr, range(33, 127)), "Ġ", "Ċ", *map("".join, merges)]
    tokens += [f"t{number}" for number in range(len(tokens), first_special)]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    of_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    return {
        "tokenizer_config.json": {
            "tokenizer_class": kind,
            **dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token"), "t2"),
        },
        "tokenizer.json": {
            "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
            **dict.fromkeys(("pre_tokenizer", "decoder"), of_bytes),
            "added_tokens": [
                {"id": number, "content": token, "special": True}
                | dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
                for number, token in enumerate(specials, first_special)
            ],
        },
    }


_MEDIA_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
# Without a processor and its tokenizer, vLLM cannot make the dummy images of its profile run.
_PROCESSOR: dict[str, Config] = {
    "preprocessor_config.json": {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": "Qwen2_5_VLProcessor",
        "min_pixels": 56 * 56,
        "max_pixels": 448 * 448,
    },
    **_tokenizer("Qwen2Tokenizer", 4090, _MEDIA_TOKENS),
}
_AUDIO: Config = {
    "architectures": ["WhisperForConditionalGeneration"],
    "model_type": "whisper",
    "torch_dtype": "float16",
    "is_encoder_decoder": True,
    "vocab_size": 4096,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 2),
    "decoder_start_token_id": 4090,
    "d_model": 512,
    "num_mel_bins": 80,
    "max_source_positions": 1500,
    "max_target_positions": 448,
    **{
        f"{half}_{name}": size
        for half in ("encoder", "decoder")
        for name, size in {"layers": 2, "attention_heads": 8, "ffn_dim": 2048}.items()
    },
}
_SPEECH_TOKENS = [
    "startoftranscript",
    "notimestamps",
    "en",
    "transcribe",
    "translate",
    "startofprev",
]
_AUDIO_PROCESSOR: dict[str, Config] = {
    "preprocessor_config.json": {
        "feature_extractor_type": "WhisperFeatureExtractor",
        "processor_class": "WhisperProcessor",
    },
    **_tokenizer("WhisperTokenizer", 4090, [f"<|{each}|>" for each in _SPEECH_TOKENS]),
}
_ENCODER = model("BertModel", "bert", hidden_act="gelu", hidden_size=512, num_key_value_heads=8)
# Logits of a real width are too many to compute, and a sampler then takes another path.
_WIDE = {"vocab_size": 128_256}

# This backend needs neither a download nor minutes of nvcc.
SMALLEST = Family(LLAMA, "--enforce-eager --attention-backend TRITON_ATTN")
FAMILIES = {
    "dense": Family(LLAMA),
    "fp8_moe": Family(_FP8_MOE),
    "mla": Family(MLA),
    "hybrid_gdn": Family(HYBRID_GDN),
    "sinks": Family(_SINKS),
    "vision": Family(VISION, files=_PROCESSOR),
    "audio": Family(_AUDIO, files=_AUDIO_PROCESSOR, lengths="--max-num-batched-tokens 4096"),
    "pooling": Family(_ENCODER, lengths="--max-model-len 512 --max-num-batched-tokens 1024"),
    "lora": Family(LLAMA, f"{_FEW_GRAPHS} --enable-lora --max-lora-rank 16"),
    "mtp": Family(MLA | _WIDE, speculation={"method": "mtp", "num_speculative_tokens": 1}),
    # EAGLE-3 reads the hidden states of three layers.
    "eagle3": Family(
        LLAMA | {"num_hidden_layers": 4},
        speculation={"method": "eagle3", "num_speculative_tokens": 3},
        drafter=EAGLE3 | {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]},
    ),
    "ngram": Family(
        LLAMA | _WIDE,
        speculation={"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3},
    ),
}
