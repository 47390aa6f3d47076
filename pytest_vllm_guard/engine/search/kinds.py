"""Lists the kinds of option that generated requests have, and says which an engine takes."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from pytest_vllm_guard.engine.oracles.known_model import KnownModel

Options = dict[str, Any]

_FEW = [5, 6, 7, 8]
_SAMPLED = {"temperature": 1.0, "top_k": 3}
# With so few tokens, any drafter is often right, and a stop string often comes.
KINDS: dict[str, tuple[Options, ...]] = {
    "stop tokens": (
        {"stop_token_ids": list(range(4, 128, 6))},
        {"stop_token_ids": [7], "logit_bias": {7: 100.0}, "min_tokens": 1},
        {"stop_token_ids": [7], "allowed_token_ids": _FEW},
        {"stop_token_ids": [7], "allowed_token_ids": _FEW, "include_stop_str_in_output": True},
        {"stop_token_ids": [6, 7], "allowed_token_ids": _FEW, "min_tokens": 3},
        {"ignore_eos": False, "allowed_token_ids": [2, 5, 6], "min_tokens": 2},
    ),
    "stop strings": (
        {"stop": ["t6 t", "t8"], "allowed_token_ids": _FEW},
        {"stop": ["5 t7", "t6"], "allowed_token_ids": _FEW, "include_stop_str_in_output": True},
        {"stop": ["t1", "3 t"], "min_tokens": 2},
    ),
    "repetition detection": (
        {
            "repetition_detection": {"max_pattern_size": 2, "min_count": 2},
            "allowed_token_ids": _FEW,
        },
    ),
    "log-probabilities": ({"logprobs": 0}, {"logprobs": 3}, {"logprobs": 2, "flat_logprobs": True}),
    "log-probabilities of named tokens": ({"logprobs": 2, "logprob_token_ids": [9, 100]},),
    "log-probabilities of prompts": ({"prompt_logprobs": 0}, {"prompt_logprobs": 2}),
    "biases": ({"logit_bias": {7: 100.0}}, {"logit_bias": {5: 3.0, 9: 2.0}}),
    "allowed tokens": ({"allowed_token_ids": _FEW}, {"allowed_token_ids": [20, 21]}),
    "bad words": (
        {"bad_words": ["t5 t5", "t6 t7", "t8"], "allowed_token_ids": _FEW},
        {"bad_words": ["t20 t20 t20", "t21 t21"], "allowed_token_ids": [20, 21]},
    ),
    "sampling": (
        {**_SAMPLED, "seed": 1},
        {"temperature": 2.0, "top_k": 2},
        {"temperature": 1.0, "top_p": 0.6},
        {"temperature": 1.5, "top_k": 5, "top_p": 0.7},
    ),
    "min_p": ({"temperature": 1.0, "min_p": 0.4},),
    "penalties": (
        {"repetition_penalty": 1.3, "frequency_penalty": 0.5},
        {"presence_penalty": 2.0, "allowed_token_ids": _FEW},
        {"frequency_penalty": 1.5, "allowed_token_ids": _FEW},
    ),
    "structured output": (
        {"regex": "(t1[0-9]*)+"},
        {"choice": ["t5t6t7t8", "t5t8", "t6t6t6t6t6"], "ignore_eos": False},
    ),
    "several answers": ({"n": 2, **_SAMPLED}, {"n": 3, **_SAMPLED, "seed": 2}),
    "whole outputs": ({"output_kind": "CUMULATIVE"}, {"output_kind": "FINAL_ONLY"}),
    "intervals": ({"stream_interval": 3},),
    "uncached prompts": ({"cache_salt": "salt"}, {"skip_reading_prefix_cache": True}),
    "priorities": ({"priority": -1}, {"priority": 1}, {"priority": 2}),
    "embedded prompts": ({"embedded": True},),
    "adapters": ({"adapter": 1}, {"adapter": 2}, {"adapter": 3}),
}
OF_THE_SETUP = {"adapters", "embedded prompts", "priorities"}
"""An engine is set up for these, so most scenarios have them."""
NOT_IN_STREAMS = {"stop", "n", "output_kind", "embedded"}
"""vLLM refuses these in a stream."""

_CLASHING = (
    {"stop_token_ids", "allowed_token_ids", "regex", "choice"},  # two could leave no token
    {"min_tokens", "choice"},
    {"embedded", "prompt_logprobs"},
    {"logprobs"},
)
_OF_ORDINARY_TOKENS = ("stop tokens", "stop strings", "bad words", "structured output")
_NEWER_FIELDS = {"repetition_detection", "logprob_token_ids", "stream_interval"}


def kinds_for(config: Any, fields: Collection[str], model: KnownModel) -> list[str]:
    """`config` is vLLM's, and `fields` are those of its SamplingParams."""
    needs = {
        **dict.fromkeys(_OF_ORDINARY_TOKENS, set(model.ends).isdisjoint(_FEW)),
        "adapters": bool(model.adapters),
        "priorities": config.scheduler_config.policy == "priority",
        "embedded prompts": config.model_config.enable_prompt_embeds,
    }
    lacking = _NEWER_FIELDS.difference(fields)
    return [
        name
        for name, choices in KINDS.items()
        if needs.get(name, True) and lacking.isdisjoint(choices[0])
    ]


def kinds_in(options: Options) -> list[str]:
    return [name for name, own in KINDS.items() if any(e.items() <= options.items() for e in own)]


def clash(first: Options, second: Options) -> bool:
    return any(group & first.keys() and group & second.keys() for group in _CLASHING)
