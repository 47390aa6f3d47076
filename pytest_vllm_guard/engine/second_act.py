"""Has the miniature computed, and finds the features on which its fault depends."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.engine.judgements import Deployment
from pytest_vllm_guard.engine.manifest import (
    API_SERVER,
    IN_A_LAYER,
    LOAD,
    OUTSIDE_THE_LAYERS,
    Feature,
    Miniature,
    Rehearsal,
)

STOOD_IN_FOR = ("cuBLAS", "NCCL")
"""The simulated GPU always replaces these whole, as the manual says."""

Run = Callable[[Feature, str], Deployment]
"""It runs the miniature without this feature, as far as this stage."""


def miniature_of(found: Deployment) -> Miniature:
    """Moves the manifest of a miniature's start to where the record has it."""
    miniature = found.miniature or Miniature()
    miniature.run = run = found.rehearsal or Rehearsal()
    listed = (each for each in run.kernels if each.evidence == "listed")
    if unrun := sorted({each.name for each in listed if each.origin not in STOOD_IN_FOR}):
        miniature.differs.append(f"These launchers were not checked: {', '.join(unrun)}.")
    run.kernels = [each for each in run.kernels if each.evidence in ("executed", "contract")]
    miniature.contracts = sorted(each.name for each in run.kernels if each.evidence == "contract")
    run.substitutes = [each for each in run.substitutes if not each.seam.startswith("contracts_")]
    failure = run.failure
    if failure and failure.finding.kind == "exception" and "progress" not in run.checks:
        run.add_gap("vLLM does not start the miniature, which may be our doing", "not_shrunk")
        run.doubt_failure()
    if not (run.gaps or run.failure or miniature.compared):
        run.add_gap("The miniature's numbers were not compared", "not_compared")
    return miniature


def find_features(miniature: Miniature, run: Run, say: Callable[[str], object]) -> None:
    """Timing decides the load, so a load that passes the next time would prove nothing."""
    if not (failure := miniature.run.failure) or failure.stage.endswith(LOAD):
        return
    if failure.stage == API_SERVER:  # the engine has started, and has had no request
        return
    for feature in miniature.features:
        say(f"the miniature again, without {feature}")
        other = miniature_of(run(feature, miniature.run.stage_to_repeat)).run
        outcome = "fails" if other.failure else "unknown" if other.gaps else "passes"
        miniature.without[feature] = outcome
    if words := _diagnosis(miniature):
        first, *others = failure.finding.symptoms
        finding = failure.finding.having([replace(first, text=first.text + words), *others])
        miniature.run.failure = replace(failure, finding=finding)


def _diagnosis(miniature: Miniature) -> str:
    outcomes = miniature.without
    if needed := [name for name, outcome in outcomes.items() if outcome == "passes"]:
        return f"; it goes away without {', and without '.join(needed)}"
    if idle := [name for name, outcome in outcomes.items() if outcome == "fails"]:
        return f"; it stays without {', or without '.join(idle)}"
    return ""


def undiagnosed(finding: Finding, miniature: Miniature) -> Finding:
    """Returns a miniature's failure as a run finds it that does not look for its causes."""
    first, *others = finding.symptoms
    clues = tuple(each for each in first.clues if each not in (IN_A_LAYER, OUTSIDE_THE_LAYERS))
    text = first.text.removesuffix(_diagnosis(miniature))
    return finding.having([replace(first, text=text, clues=clues), *others])


def note_other_backends(miniature: Miniature, full_size: Rehearsal) -> None:
    for part, own in miniature.run.backends.items():
        if (theirs := full_size.backends.get(part)) and theirs != own:
            miniature.other_backends.append(part)
            miniature.differs.append(
                f"Its {part} backend is {', '.join(own)}, and that of the full size is "
                f"{', '.join(theirs)}."
            )


def take_judgements(full_size: Deployment, served: Deployment) -> None:
    """Only the miniature has an API server, so it settles what the full size left open."""
    judged = {each.subject: each for each in served.judgements}
    left_open = [each.subject for each in full_size.those("not_checked")] + full_size.unexercised
    settled = {subject: judged[subject] for subject in left_open if subject in judged}
    full_size.unexercised = [flag for flag in full_size.unexercised if flag not in settled]
    others = [each for each in full_size.judgements if each.subject not in settled]
    full_size.notes = list(dict.fromkeys([*full_size.notes, *served.notes]))
    full_size.judgements = [*others, *settled.values()]
