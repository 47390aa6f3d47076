"""Turns a scenario's options into a call of vLLM. A find's script gets a copy of this file."""

from collections.abc import Mapping, Sequence
from typing import Any

from safetensors.torch import load_file
from vllm import SamplingParams, sampling_params
from vllm.lora.request import LoRARequest

_NOT_OF_SAMPLING = ("adapter", "cache_salt", "embedded", "priority")


def parameters(options: Mapping[str, Any]) -> Any:
    fields = {"temperature": 0, "ignore_eos": True, "output_kind": "DELTA", **options}
    fields = {name: value for name, value in fields.items() if name not in _NOT_OF_SAMPLING}
    fields["output_kind"] = sampling_params.RequestOutputKind[fields["output_kind"]]
    if grammar := {name: fields.pop(name) for name in ("regex", "choice") if name in fields}:
        fields["structured_outputs"] = sampling_params.StructuredOutputsParams(**grammar)
    if limits := fields.get("repetition_detection"):
        fields["repetition_detection"] = sampling_params.RepetitionDetectionParams(**limits)
    return SamplingParams(**fields)


def prompt_of(llm: Any, tokens: Sequence[int], options: Mapping[str, Any]) -> dict[str, Any]:
    salt = {"cache_salt": options["cache_salt"]} if "cache_salt" in options else {}
    if options.get("embedded"):
        weights = load_file(f"{llm.model_config.model}/model.safetensors")
        return {"prompt_embeds": weights["model.embed_tokens.weight"][list(tokens)], **salt}
    return {"prompt_token_ids": list(tokens), **salt}


def generate(llm: Any, source: Any, options: Mapping[str, Any], name: str) -> Any:
    """An adapter is given as its number and its folder."""
    more = {"priority": options.get("priority", 0)}
    if number_and_folder := options.get("adapter"):
        number, folder = number_and_folder
        more["lora_request"] = LoRARequest(f"adapter-{number}", number, folder)
    return llm.generate(source, parameters(options), name, **more)
