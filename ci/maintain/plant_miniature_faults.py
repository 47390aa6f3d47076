"""Plants each fault of miniature_faults.toml in a copy of vLLM, and has a miniature look for it.

    $(ci/stack vllm) -m ci.maintain.plant_miniature_faults --out FOLDER

A fault is caught if its miniature fails, and passes with no fault. A gap catches nothing.
"""

from __future__ import annotations

import argparse
import re
import shlex
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from ci.maintain.altered_copies import alter
from ci.maintain.miniatures import computed, fault_of, in_words
from ci.maintain.suite_runs import options_with_results
from engine_tests.families import FAMILIES, VISION, Family
from pytest_vllm_guard.core.toml import read_toml
from pytest_vllm_guard.core.variables import changed_variables
from pytest_vllm_guard.datatypes.model_configs import HYBRID_GDN, LLAMA, MLA, model
from pytest_vllm_guard.engine.manifest import Miniature

Fault = dict[str, str]

FAULTS: dict[str, list[Fault]] = read_toml(Path(__file__).with_name("miniature_faults.toml"))
_LADDER = "Attention's scale"
_PERCENTS = (4, 2, 1)

_EAGER = "--enforce-eager"
_GRAPHS = "-cc.mode=0 -cc.cudagraph_mode=FULL_DECODE_ONLY"
_SCALED = {"factor": 4.0, "original_max_position_embeddings": 1024}
_BANDS = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32, "beta_slow": 1}
# vLLM runs Llama with transformers' rotary code, and Mistral with its own.
_DENSE = model("MistralForCausalLM", "mistral", sliding_window=None, rope_scaling=_SCALED | _BANDS)
_WINDOWED = model(
    "Qwen2ForCausalLM",
    "qwen2",
    use_sliding_window=True,
    sliding_window=512,
    layer_types=["full_attention", "sliding_attention"],
)
_EXPERTS = MLA | {"n_group": 4, "topk_group": 2, "rope_scaling": _SCALED | _YARN}
_STATIC_FP8 = {
    "quant_method": "modelopt",
    "quant_algo": "FP8",
    "ignore": ["lm_head"],
    "kv_cache_scheme": {"type": "float", "num_bits": 8},
}
_MEAN: dict[str, Any] = {
    "modules.json": [
        {"path": "", "type": "sentence_transformers.models.Transformer"},
        {"path": "pooling", "type": "sentence_transformers.models.Pooling"},
    ],
    "pooling/config.json": {"pooling_mode_mean_tokens": True},
}

_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n"
    "{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}{{ m.content or '' }}"
    "{% for call in m.tool_calls or () %}<tool_call>"
    "{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}</tool_call>"
    "{% endfor %}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}"
)
_PARSERS = "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3"
MODELS = {
    "parsers": Family(_DENSE, f"{_EAGER} {_PARSERS} --chat-template {shlex.quote(_TEMPLATE)}"),
    "dense": Family(_DENSE, _EAGER),
    "graphs": Family(_DENSE, _GRAPHS),
    "adapters": Family(_DENSE, f"{_EAGER} --enable-lora --api-key secret"),
    "moved": Family(_DENSE, f"{_EAGER} --enable-sleep-mode --kv-offloading-size 4"),
    "windowed": Family(_WINDOWED, _EAGER),
    "fp8": Family(LLAMA | {"quantization_config": _STATIC_FP8}, f"{_EAGER} --kv-cache-dtype fp8"),
    "experts": Family(_EXPERTS, _EAGER),
    "hybrid": Family(HYBRID_GDN, _EAGER),
    "vision": Family(VISION, _EAGER),
    "audio": replace(FAMILIES["audio"], flags=_EAGER),
    "embeddings": replace(FAMILIES["pooling"], flags=_EAGER, files=_MEAN),
    "tensors": Family(_DENSE, f"{_EAGER} -tp 2"),
    "stages": Family(_DENSE, f"{_EAGER} -pp 2"),
    "replicas": Family(_EXPERTS, f"{_GRAPHS} -dp 2 --enable-expert-parallel"),
}


def _miniature(name: str, out: Path, record: str) -> Miniature:
    (folder := out / "models" / name).mkdir(parents=True, exist_ok=True)
    return computed(MODELS[name].command(folder), out / (re.sub(r"\W+", "-", record) + ".json"))


def is_caught(kind: str, fault: Fault, out: Path) -> bool:
    name = fault["model"]
    if not (sound := _miniature(name, out, name)).has_passed or fault_of(sound):
        print(f"UNTRIED {kind}: {fault['name']} (with no fault, {in_words(sound):.300})")
        return False
    with tempfile.TemporaryDirectory() as copy:
        change = (fault["file"], fault["old"], fault["new"])
        with changed_variables(alter(sys.executable, Path(copy), "vllm", *change)):
            faulty = _miniature(name, out, f"{name} {fault['name']}")
    has_failed = fault_of(faulty) is not None
    verdict = "caught" if has_failed else "MISSED"
    print(f"{verdict:8}{kind}: {fault['name']} ({in_words(faulty):.300})", flush=True)
    return has_failed


def _climb_down(out: Path) -> None:
    """Makes one error smaller until it is missed."""
    old = "self.scale = float(scale)"
    for percent in _PERCENTS:
        fault = {"name": f"{percent}% too large", "model": "dense", "old": old}
        fault |= {
            "file": "v1/attention/backends/flash_attn.py",
            "new": f"{old} * {1 + percent / 100}",
        }
        if not is_caught(_LADDER, fault, out):
            return


def main(options: argparse.Namespace) -> bool:
    out, words = options.out.resolve(), options.words
    tried, caught = Counter[str](), Counter[str]()
    for kind, faults in FAULTS.items():
        for fault in (each for each in faults if words in f"{kind}: {each['name']}"):
            tried[kind] += 1
            caught[kind] += is_caught(kind, fault, out)
    if words in _LADDER:
        _climb_down(out)
    elif not tried:
        sys.exit(f"no fault in miniature_faults.toml has {words!r}")
    for kind, count in tried.items():
        print(f"{kind}: {caught[kind]} of {count} caught")
    return caught.total() == tried.total()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "words", nargs="?", default="", help="only the faults whose kind or name has these"
    )
    with options_with_results(parser) as given:
        sys.exit(not main(given))
