"""Words the manifest of a rehearsal."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from pytest_vllm_guard import seams
from pytest_vllm_guard.engine.manifest import KernelUse, Rehearsal
from pytest_vllm_guard.report.document import Detail, Items, Names, Paragraph, Section, Table
from pytest_vllm_guard.report.record import RunRecord

REPLACED = "Code under test that we replaced"
FIGURES = {
    "weights_gib": "weights",
    "kv_available_gib": "left for the KV cache",
    "kv_tokens": "tokens of KV cache",
    "launches_per_decode_step": "launches per decode step",
}
"""Two rehearsals are compared by these fields, under these labels."""

_ONLY_LISTED = "Kernels that were only listed, as their host code did not run"
_PARTS = {"moe": "MoE", "gemm": "GEMM", "all_to_all": "all-to-all", "all_reduce": "all-reduce"}


@dataclass(frozen=True)
class Manifest:
    rehearsal: Rehearsal
    place: str
    """This names the GPU, and says whether it was simulated."""
    test: str | None = None
    """This is None for the rehearsal of the user's deployment."""

    @property
    def title(self) -> str:
        return f"Rehearsal{f' in {self.test},' if self.test else ''} {self.place}"

    def _rows(self) -> list[tuple[str, str]]:
        found = self.rehearsal
        ranks = ", ".join(f"rank {each}" for each in found.ranks)
        weights = "dummy" if found.weights_gib is not None else None
        rows = {
            "stages": stages_text(found),
            "ranks that ran": ranks and f"{len(found.ranks)} of {found.world_size} ({ranks})",
            "names of the weights": found.checkpoint or weights,
            **settings_of(found),
            "activations": _gib(found.activations_gib),
            "outside torch": _gib(found.non_torch_gib),
            "CUDA graphs": _gib(found.graphs_gib),
            "the simulator's allowance": _gib(found.allowance_gib),
            "kernels": ", ".join(
                f"{len(uses):,} {evidence} ({launches(sum(use.launches for use in uses))})"
                for evidence, uses in self._by_evidence().items()
            ),
        }
        return [(name, text) for name, text in rows.items() if text]

    def section(self, label: str = "", detail: Detail = Detail.TERMINAL) -> Section:
        found, by_evidence = self.rehearsal, self._by_evidence()
        listed = [use.name for use in by_evidence.get("listed", ())]
        substitutes = [Paragraph(each.why, name=each.seam) for each in found.substitutes]
        stages = [(stage.name, f"{stage.seconds:.1f} s") for stage in found.stages]
        kernels = [
            (use.name, launches(use.launches), use.evidence, use.origin)
            for uses in by_evidence.values()
            for use in uses
        ]
        blocks = [
            Table(self._rows()),
            Items([*map(Paragraph, found.gaps)], "Gaps"),
            Items([*map(Paragraph, found.left_out)], "Not rehearsed"),
            Items(substitutes, REPLACED, Detail.COMMENT, is_sampled_by_name=True),
            Names(listed, _ONLY_LISTED, Detail.COMMENT),
            Names(found.compiled_while_serving, "Compiled while serving", Detail.COMMENT),
            Items([*map(Paragraph, without_late_kernels(found.warnings))], "vLLM's warnings"),
            Table(stages, "Stages", detail=Detail.PAGE),
            Table(kernels, "Kernels", detail=Detail.COMMENT),
        ]
        return Section(label + self.title, blocks, detail=Detail.PAGE if self.test else detail)

    def _by_evidence(self) -> dict[str, list[KernelUse]]:
        groups: dict[str, list[KernelUse]] = {"listed": [], "audited": [], "executed": []}
        for use in sorted(self.rehearsal.kernels, key=lambda use: -use.launches):
            groups.setdefault(use.evidence, []).append(use)
        return {evidence: uses for evidence, uses in groups.items() if uses}


def place_of(gpu_name: str, is_simulated: bool) -> str:
    return f"on a {'SIMULATED' if is_simulated else 'real'} {gpu_name}"


def place_in(record: RunRecord, gpu_class: str | None) -> str:
    gpu = record.gpus.get(gpu_class or "")
    return place_of(gpu["name"], gpu["simulated"]) if gpu else "on an unknown GPU"


def stages_text(run: Rehearsal) -> str:
    last = run.stages[-1].name if run.stages else "start"
    ending = "finished" if run.finished else f"stopped in {last!r}"
    return f"{len(run.stages)} in {sum(stage.seconds for stage in run.stages):.0f} s; it {ending}"


def manifests_of(record: RunRecord) -> Iterator[Manifest]:
    for gpu_class, deployment in record.deployments.items():
        if deployment.rehearsal:
            yield Manifest(deployment.rehearsal, place_in(record, gpu_class))
    for result in record.results:
        if result.rehearsal:
            yield Manifest(result.rehearsal, place_in(record, result.gpu), result.id)


def settings_of(rehearsal: Rehearsal) -> dict[str, str]:
    """Returns what two rehearsals are compared by, less what this one did not reach."""
    found = {
        "implementation": rehearsal.implementation,
        **{label_of(part): ", ".join(sorted(names)) for part, names in rehearsal.backends.items()},
    }
    for name, label in FIGURES.items():
        if (value := getattr(rehearsal, name)) is not None:
            found[label] = size_text(value, 2) if name.endswith("_gib") else f"{value:,}"
    return {name: text for name, text in found.items() if text}


def without_late_kernels(warnings: list[str]) -> list[str]:
    """The kernels that were compiled while serving have a list of their own."""
    late = seams.pattern("report.compiled_while_serving")
    return [text for text in dict.fromkeys(warnings) if not late.search(text)]


def label_of(part: str) -> str:
    return f"{_PARTS.get(part, part)} backend"


def _gib(size: float | None) -> str | None:
    return None if size is None else size_text(size, 2)


def size_text(gib: float, digits: int = 1) -> str:
    is_small = 0 < gib < 10**-digits
    return f"{gib * 1024:.3g} MiB" if is_small else f"{gib:.{digits}f} GiB"


def launches(count: int) -> str:
    return "1 launch" if count == 1 else f"{count:,} launches"
