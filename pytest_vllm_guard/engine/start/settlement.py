"""Joins what `check` found of a deployment with what its rehearsal found."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from pytest_vllm_guard.engine.judgements import NO_CODE, NO_TOKENIZER, Deployment, Judgement
from pytest_vllm_guard.engine.manifest import Rehearsal
from pytest_vllm_guard.engine.start import memory
from pytest_vllm_guard.known_bugs.bug import REHEARSAL

SETTLED = "the rehearsal settled this"

_DECIDING_STAGES = {
    "configuration": "configuration",
    "model": "load",
    "attention": "KV cache",
    memory.SUBJECT: "KV cache",
}
# These run inside the stage before them, which has then not ended either.
_INNER_STAGES = ("compile", "graph capture")
_NO_MODEL = "config.json with --model"


def obstacle(deployment: Deployment) -> str | None:
    """Says why there is nothing to rehearse, if that is so."""
    found = next((each for each in deployment.judgements if each.subject == "configuration"), None)
    if found is None:
        return "the check stopped before vLLM's configuration"
    if found.outcome == "not_checked" and _NO_MODEL in found.text:
        return "the model's config.json is missing"
    if found.outcome == "failed":
        return "vLLM refuses the configuration"
    return None


def settle(deployment: Deployment, rehearsal: Rehearsal) -> Deployment:
    """Lets each stage that the rehearsal passed answer what `check` had to leave open or guess."""
    passed = passed_stages(rehearsal)
    settled = replace(deployment, rehearsal=rehearsal, judgements=[], notes=[*deployment.notes])
    for each in deployment.judgements:
        stage = _DECIDING_STAGES.get(each.subject)
        is_open = each.outcome == "not_checked" or each.subject == memory.SUBJECT
        if stage and is_open and (rehearsal.finished or stage in passed):
            settled.judgements.append(Judgement(each.subject, "passed", SETTLED))
            if each.subject == memory.SUBJECT:
                settled.memory = None
                settled.notes = [note for note in settled.notes if "The estimate" not in note]
        elif each.subject not in (NO_TOKENIZER, NO_CODE):  # the manifest says what they leave out
            settled.judgements.append(each)
    return settled


def passed_stages(rehearsal: Rehearsal) -> list[str]:
    names = [stage.name for stage in rehearsal.stages]
    unfinished = {rehearsal.failure.stage} if rehearsal.failure else set()
    for name in () if rehearsal.finished else reversed(names):
        unfinished.add(name)
        if name not in _INNER_STAGES:
            break
    return [name for name in dict.fromkeys(names) if name not in unfinished]


def facts_of(deployment: Deployment) -> dict[str, Any]:
    """Returns the facts on which known bugs are matched. docs/run-record.md lists them."""
    rehearsal, layers = deployment.rehearsal or Rehearsal(), deployment.layers
    stages = [rehearsal.failure.stage] if rehearsal.failure else passed_stages(rehearsal)
    flags = deployment.flags
    backends = rehearsal.backends

    def of_layers(name: str) -> list[Any]:
        return list(dict.fromkeys(getattr(kind, name) for kind in layers if kind.head_size))

    return {
        **deployment.settings,
        "driver": REHEARSAL,
        "stage": list(dict.fromkeys(n for name in stages for n in (name, name.partition(":")[0]))),
        "flags": flags,
        "lora": "--enable-lora" in flags,
        "backend": sorted({*backends.get("attention", ()), *(kind.backend for kind in layers)}),
        **{f"{part}_backend": names for part, names in backends.items() if part != "attention"},
        **{name: of_layers(name) for name in ("head_size", "query_heads", "kv_heads", "window")},
    }
