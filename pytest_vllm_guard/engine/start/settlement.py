"""Says what the stages that a rehearsal passed tell of its deployment."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from pytest_vllm_guard.engine.judgements import ENDED, REHEARSED, Deployment, Judgement
from pytest_vllm_guard.engine.manifest import INNER_STAGES, Rehearsal
from pytest_vllm_guard.known_bugs.bug import REHEARSAL

# A check judges each subject on a model with no weights. These stages judge it on the real one.
_DECIDING_STAGES = {"model": "load", "attention": "KV cache", "memory": "KV cache"}
# A rehearsal does without these, and its manifest says so.
_DISPENSABLE = ("no_tokenizer", "no_remote_code")


def obstacle(deployment: Deployment) -> str | None:
    """Says why there is nothing to rehearse, if that is so."""
    found = next((each for each in deployment.judgements if each.subject == "configuration"), None)
    if found is None:
        return "the check stopped before vLLM's configuration"
    if found.outcome == "passed" or found.code == ENDED:
        return None
    is_refused = found.outcome == "failed"
    return "vLLM refuses the configuration" if is_refused else "the configuration was not checked"


def has_answered(deployment: Deployment) -> bool:
    """Whether its rehearsal came far enough to answer all that a check would."""
    assert deployment.rehearsal
    return bool(deployment.layers) and "KV cache" in passed_stages(deployment.rehearsal)


def settle(deployment: Deployment, rehearsal: Rehearsal) -> Deployment:
    """Lets each stage that the rehearsal passed answer what a check left open or estimated."""
    if obstacle(deployment) and not rehearsal.stages:
        return deployment
    stages = passed_stages(rehearsal)
    answered = {subject for subject, stage in _DECIDING_STAGES.items() if stage in stages}
    answered -= {each.subject for each in deployment.those("failed") if each.subject != "memory"}
    kept = [each for each in indispensable(deployment.judgements) if each.subject not in answered]
    passed = (subject for subject in ("model", "memory") if subject in answered)
    kept += [Judgement(subject, "passed", code=REHEARSED) for subject in passed]
    memory = None if "memory" in answered else deployment.memory
    return replace(deployment, rehearsal=rehearsal, judgements=kept, memory=memory)


def indispensable(judgements: list[Judgement]) -> list[Judgement]:
    return [each for each in judgements if each.code not in _DISPENSABLE]


def passed_stages(rehearsal: Rehearsal) -> list[str]:
    names = [stage.name for stage in rehearsal.stages]
    unfinished = {rehearsal.failure.stage} if rehearsal.failure else set()
    for name in () if rehearsal.finished else reversed(names):
        unfinished.add(name)
        if name not in INNER_STAGES:
            break
    return [name for name in dict.fromkeys(names) if name not in unfinished]


def facts_of(deployment: Deployment) -> dict[str, Any]:
    """Returns the facts on which known bugs are matched. docs/run-record.md lists them."""
    acts = {"full": deployment.rehearsal}
    acts["miniature"] = deployment.miniature.run if deployment.miniature else None
    ran = {name: run for name, run in acts.items() if run}
    if failed := {name: run for name, run in ran.items() if run.failure}:
        ran, stages = failed, [run.failure.stage for run in failed.values() if run.failure]
    else:
        stages = [name for run in ran.values() for name in passed_stages(run)]
    rehearsal, layers = next(iter(ran.values()), Rehearsal()), deployment.layers
    flags = deployment.flags
    backends = rehearsal.backends

    def of_layers(name: str) -> list[Any]:
        return list(dict.fromkeys(getattr(kind, name) for kind in layers if kind.head_size))

    return {
        **deployment.settings,
        "driver": REHEARSAL,
        "act": list(ran),
        "stage": list(dict.fromkeys(n for name in stages for n in (name, name.partition(":")[0]))),
        "flags": flags,
        "lora": "--enable-lora" in flags,
        "backend": sorted({*backends.get("attention", ()), *(kind.backend for kind in layers)}),
        **{f"{part}_backend": names for part, names in backends.items() if part != "attention"},
        **{name: of_layers(name) for name in ("head_size", "query_heads", "kv_heads", "window")},
    }
