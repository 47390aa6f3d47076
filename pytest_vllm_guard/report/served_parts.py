"""Says of each kind of request that a deployment takes whether a server answered it rightly."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from pytest_vllm_guard.engine.judgements import Deployment

# Each row has the checks of a miniature that count for it, with their words.
_ROWS = {
    "HTTP": {
        "HTTP": "text, streamed and not",
        "schemas": "structured output",
        "pooling": "pooling",
    },
    "tools": {"tools": "tool calls", "reasoning": "reasoning"},
    "adapters": {"adapters": "requests with and without an adapter"},
    "media": {"images": "images", "audio": "audio"},
    "moved memory": {
        "offloading": "prompts whose KV cache was offloaded",
        "pair": "a prefill and decode pair",
        "sleep": "requests after a sleep",
    },
}
_FLAGS = {
    "tools": {"--enable-auto-tool-choice": "tools", "--reasoning-parser": "reasoning"},
    "adapters": {"--enable-lora": "adapters"},
    "moved memory": {
        "--kv-transfer-config": "",
        "--kv-offloading-size": "offloading",
        "--enable-sleep-mode": "sleep",
    },
}
"""A deployment has a row if it has one of these flags. Most call for one certain check."""
_ROWS_OF_KINDS = {
    **dict.fromkeys(("tool calls", "tools under a grammar", "reasoning"), "tools"),
    "images": "media",
}
SERVED = frozenset(check for checks in _ROWS.values() for check in checks)


class Served(NamedTuple):
    name: str
    checked: list[str]
    unchecked: str
    """This sentence says what was not checked or was wrong, if anything."""


def served_parts(deployment: Deployment) -> Iterator[Served]:
    miniature = deployment.miniature
    done = miniature.run.checks if miniature and miniature.has_passed else []
    for name, words in _ROWS.items():
        due = [check for flag, check in _FLAGS.get(name, {}).items() if flag in deployment.flags]
        checked = [text for check, text in words.items() if check in done]
        is_on = name == "HTTP" or (name == "media" and deployment.settings.get("takes_media"))
        if not (due or checked or is_on):
            continue
        missed = [words[check] for check in due if check and check not in done]
        if not miniature:
            unchecked = "Only a miniature has an API server, and none ran."
        elif not miniature.has_passed:
            unchecked = "The miniature did not pass."
        elif checked:
            wrong = [e.kind for e in miniature.kinds if e.faults and _row_of(e.kind) == name]
            sentences = [f"It did not check {' or '.join(missed)}."] * bool(missed)
            sentences += [
                f"Some replies were wrong, to these kinds of request: {', '.join(wrong)}."
            ] * bool(wrong)
            unchecked = " ".join(sentences)
        else:
            unchecked = "The miniature got no such request, and its manifest says why."
        yield Served(name, checked, unchecked)
    if "--skip-tokenizer-init" not in deployment.flags:
        yield _tokenizer(deployment, done)


def _tokenizer(deployment: Deployment, done: list[str]) -> Served:
    miniature, full_size = deployment.miniature, deployment.rehearsal
    if miniature and miniature.has_its_tokenizer and SERVED.intersection(done):
        return Served("tokenizer", ["requests through the model's tokenizer, cut in size"], "")
    if full_size and "no_tokenizer" in full_size.left_out_codes:
        why = "None could be had. Put it beside config.json, or set HF_TOKEN for a gated one."
    else:
        why = "Only a miniature's server gets text, and none passed with the model's tokenizer."
    return Served("tokenizer", [], why)


def _row_of(kind: str) -> str:
    return _ROWS_OF_KINDS.get(kind, "HTTP")
