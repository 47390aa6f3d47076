"""Words what the miniature of a rehearsal found."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_vllm_guard.engine.manifest import Miniature
from pytest_vllm_guard.report import manifests
from pytest_vllm_guard.report.document import Block, Detail, Items, Names, Paragraph, Section, Table
from pytest_vllm_guard.report.record import RunRecord

NO_NUMBERS = "No numbers were checked."

_CONTRACTS = "Contracts, where plain torch did the work of a kernel that was not checked"
_SEEDED = "Its weights are seeded, so it says nothing of the real ones."
_SHARED_FAULTS = "A fault that both engines share cannot show."
_OUTCOMES = {"passes": "the fault goes away", "fails": "the fault stays"}


def what_it_found(miniature: Miniature | None) -> str:
    """This ends a headline, which has already said whether the GPU was simulated."""
    if miniature is None:
        return NO_NUMBERS
    if failure := miniature.run.failure:
        layer = "" if miniature.first_layer is None else f", from layer {miniature.first_layer} on"
        return f"A miniature with seeded weights failed in the stage {failure.stage!r}{layer}."
    if not miniature.has_passed:
        return "The miniature has a gap, so its numbers are not checked."
    sentences = [
        f"A miniature with seeded weights matched {_reference(miniature)} in {_count(miniature)}."
    ]
    if not miniature.has_an_outside_reference:
        sentences.append(_SHARED_FAULTS)
    if count := len(miniature.contracts):
        kernels = "1 kernel" if count == 1 else f"{count} kernels"
        sentences.append(f"Contracts stood in for {kernels}.")
    return " ".join(sentences)


def _count(miniature: Miniature) -> str:
    is_pooled = "pooling" in miniature.run.checks
    return f"{miniature.compared:,} {'values' if is_pooled else 'log-probabilities'}"


def _reference(miniature: Miniature) -> str:
    return "transformers" if miniature.has_an_outside_reference else "a plain engine of this vLLM"


def sections_of(
    record: RunRecord, label: str = "", detail: Detail = Detail.TERMINAL
) -> Iterator[Block]:
    for gpu_class, deployment in record.deployments.items():
        title = f"{label}Miniature {manifests.place_in(record, gpu_class)}"
        if deployment.miniature:
            yield Section(title, [*_blocks(deployment.miniature)], detail=detail)
        elif deployment.rehearsal:
            absent = Paragraph("None was computed, so the rehearsal checked no numbers.")
            yield Section(f"{label}Miniature", [absent], detail=detail)
    for result in record.results:
        if result.miniature:
            title = f"{label}Miniature in {result.id}, {manifests.place_in(record, result.gpu)}"
            yield Section(title, [*_blocks(result.miniature)], detail=Detail.PAGE)


def _blocks(miniature: Miniature) -> Iterator[Block]:
    run = miniature.run
    yield Table([(name, text) for name, text in _rows(miniature).items() if text])
    yield Items([*map(Paragraph, run.gaps)], "Gaps")
    yield Names(miniature.contracts, _CONTRACTS)
    yield Names(miniature.requests, "Requests")
    differs = [_SEEDED, *miniature.differs, *run.left_out] if miniature.weights else []
    yield Items([*map(Paragraph, differs)], "How it differs from the deployment")
    substitutes = [Paragraph(each.why, name=each.seam) for each in run.substitutes]
    yield Items(substitutes, manifests.REPLACED, Detail.COMMENT, is_sampled_by_name=True)
    stages = [(stage.name, f"{stage.seconds:.1f} s") for stage in run.stages]
    yield Table(stages, "Stages", detail=Detail.PAGE)
    uses = sorted(run.kernels, key=lambda use: (use.evidence, -use.launches))
    kernels = [(use.name, manifests.launches(use.launches), use.evidence) for use in uses]
    yield Table(kernels, "Kernels", detail=Detail.PAGE)


def _rows(miniature: Miniature) -> dict[str, str]:
    run, layer = miniature.run, miniature.first_layer
    executed = sum(use.evidence == "executed" for use in run.kernels)
    compared = f"{_count(miniature)}, with {_reference(miniature)}"
    unit = "" if "pooling" in run.checks else " nats"
    return {
        "stages": manifests.stages_text(run),
        **{manifests.label_of(part): ", ".join(names) for part, names in run.backends.items()},
        "kernels": f"{executed:,} executed, {len(miniature.contracts)} by contract"
        if run.kernels
        else "",
        "ranks": f"{miniature.ranks}, with {miniature.collectives:,} collectives compared"
        if miniature.collectives
        else "",
        "compared": compared if miniature.compared else "nothing",
        "largest error": _beside_its_limit(miniature.largest_error, miniature.limit, unit),
        "mean error": _beside_its_limit(miniature.mean_error, miniature.mean_limit, unit),
        "first layer that parts": "" if layer is None else str(layer),
        **{
            f"without {feature}": _OUTCOMES.get(outcome, "it could not be told")
            for feature, outcome in miniature.without.items()
        },
    }


def _beside_its_limit(error: float | None, limit: float | None, unit: str) -> str:
    return "" if error is None or limit is None else f"{error:.3g}{unit}; the limit is {limit:.3g}"
