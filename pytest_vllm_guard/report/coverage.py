"""Says of each part that a deployment runs how well it was checked, and what would check more."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pytest_vllm_guard.core.evidence import CONTRACT
from pytest_vllm_guard.datatypes.cases import VLLM_BACKENDS
from pytest_vllm_guard.engine.judgements import Deployment, LayerKind
from pytest_vllm_guard.engine.manifest import KernelUse, Rehearsal
from pytest_vllm_guard.report.commands import on_its_deployment
from pytest_vllm_guard.report.computed_parts import Computed, ComputedParts
from pytest_vllm_guard.report.deployment_text import unexercised_flags
from pytest_vllm_guard.report.green import cases
from pytest_vllm_guard.report.kernel_changes import checkers_in
from pytest_vllm_guard.report.manifests import launches
from pytest_vllm_guard.report.record import MEASURE_PREFIX, Result, RunRecord
from pytest_vllm_guard.report.served_parts import Served, served_parts

NUMBERS = "numbers checked"
BY_CONTRACT = "numbers by contract"
ANSWERS = "answers checked"
RAN = "ran, no numbers"
HOST_SIDE = "host side only"
PARTLY = "partly checked"
UNCHECKED = "not checked"
GRADES = {
    NUMBERS: "",
    ANSWERS: "",
    BY_CONTRACT: "Plain torch stood in for their kernels.",
    RAN: "",
    HOST_SIDE: "They ran, and no numbers were compared.",
    PARTLY: "",
    UNCHECKED: "",
}
"""The best comes first. One that does not explain itself has an explanation."""

_BACKENDS = {"MoE": ("moe",), "GEMM": ("gemm",), "collectives": ("all_reduce", "all_to_all")}
_LEVELS = {"compared": NUMBERS, "contract": BY_CONTRACT, "partly": PARTLY}
_FAMILIES = {"MoE": "moe", "sampling": "sampling"}
_CAPTURE = "graph capture"
_OF_POOLING = "serve: long and short prompts"  # only a model that samples nothing has this stage
_RECORD = "real.json"
_WHOLE_SWEEPS = (None, "test_deployment", "test_its_attention")
_MOST_NAMES = 4


@dataclass(frozen=True)
class Closer:
    """A command that checks more, on hardware."""

    command: str
    effect: str
    comes_first: bool = False
    """The other commands read the record that this one writes."""


@dataclass(frozen=True)
class Part:
    """Says how well one part of a deployment, such as its attention, was checked."""

    name: str
    level: str
    basis: str
    closer: Closer | None = None
    caveat: str = ""
    """Even a summary of the grades has this part of the basis."""


def closers_of(parts: list[Part]) -> list[Closer]:
    found = dict.fromkeys(part.closer for part in parts if part.closer)
    return sorted(found, key=lambda closer: not closer.comes_first)


def parts_of(record: RunRecord, judged: list[Result]) -> list[Part]:
    """`judged` has the record's results that its deployment reaches."""
    return list(_Coverage(record, judged).parts())


class _Coverage:
    def __init__(self, record: RunRecord, judged: list[Result]) -> None:
        assert record.deployment
        self._deployment: Deployment = record.deployment
        self._rehearsal = record.deployment.rehearsal or Rehearsal()
        self._own = [each for each in judged if each.of_deployment and each.case]
        self._measured = [each for each in judged if each.id.startswith(MEASURE_PREFIX)]
        gpu = record.gpus.get(record.deployment.gpu_class)
        self._is_real = gpu is not None and not gpu["simulated"]
        self._computed = ComputedParts(self._deployment, self._is_real)
        self._compared_kernels = checkers_in(record)
        self._cut_short = ""
        """This says why the record may lack cases of a sweep."""
        if not record.complete:
            self._cut_short = "The run is incomplete."
        elif record.keywords not in _WHOLE_SWEEPS:
            self._cut_short = "Only the cases that -k chose are counted."
        self._rehearse = Closer(
            on_its_deployment(["rehearse", "--guard-gpu=real", f"--json={_RECORD}"], record),
            "This serves with every kernel, and checks the miniature's numbers on them.",
            comes_first=True,
        )
        self._sweep = Closer(
            f"vllm-guard run kernel --guard-gpu=real --guard-deployment={_RECORD} "
            "-k test_its_attention",
            "This compares the numbers of its attention with a reference.",
        )

    def parts(self) -> Iterator[Part]:
        settings = self._deployment.settings
        yield from self._attention()
        has_experts = bool(self._names("MoE") or self._kernels("MoE") or self._deployment.experts)
        samples = all(stage.name != _OF_POOLING for stage in self._rehearsal.stages)
        for name in ["MoE"] * has_experts + ["GEMM"] + ["sampling"] * samples:
            computed = self._computed.of_kernels(name)
            part = self._raised(self._by_kernels(name), computed, self._names(name))
            part = self._with_its_sweep(part)
            yield self._with_each_sampler(part) if name == "sampling" else part
        if self._rehearsal.finished and (never_ran := _never_ran(self._kernels("other"))):
            yield self._part("other kernels", UNCHECKED, never_ran)
        if (others := self._computed.of_kernels("other")).how == "contract":
            yield self._part("other layers", BY_CONTRACT, others.sentence)
        if max(self._rehearsal.world_size, settings.get("gpus") or 1) > 1:
            yield self._raised(self._collectives(), self._computed.of_collectives())
        if settings.get("cuda_graphs") != "NONE":
            yield self._raised(self._graphs(), self._computed.of_graphs())
        yield self._raised(self._scheduling(), self._computed.of_scheduling())
        yield from map(_of_the_server, served_parts(self._deployment))
        if flags := unexercised_flags(self._deployment):
            yield Part("other flags", UNCHECKED, f"Parsed, and not exercised: {', '.join(flags)}.")
        yield from self._whole_model()

    def _whole_model(self) -> Iterator[Part]:
        answers, speed = self._measured_part("answers"), self._measured_part("speed")
        if answers.level == speed.level == UNCHECKED and answers.basis == speed.basis:
            yield replace(answers, name="answers, speed")
        else:
            yield from (answers, speed)

    def _measured_part(self, name: str) -> Part:
        own = [each for each in self._measured if each.id.startswith(f"{MEASURE_PREFIX}{name}[")]
        closer = Closer(
            "vllm-guard measure URL --json=measured-new.json",
            "Do the same for the old server, and compare the two records. This checks the whole "
            "model with its real weights and every kernel.",
        )
        if compared := sum(each.is_checked for each in own):
            basis = f"With the real weights, {compared} of {cases(len(own))} could be judged."
            return Part(name, NUMBERS if compared == len(own) else PARTLY, basis)
        if self._measured:
            return Part(name, UNCHECKED, "The measurement could not judge that.", closer)
        return Part(name, UNCHECKED, "They need the real weights and GPUs.", closer)

    def _part(self, name: str, level: str, basis: str) -> Part:
        is_open = level not in (NUMBERS, RAN) and not self._is_real
        return Part(name, level, basis, self._rehearse if is_open else None)

    def _raised(self, part: Part, computed: Computed, kept: str = "") -> Part:
        """Gives a part the miniature's level if that says more. Its basis then begins `kept`."""
        if part.level == NUMBERS:
            return part
        if computed.how == "not":
            return replace(part, basis=f"{part.basis} {computed.sentence}".strip())
        raised = self._part(part.name, _LEVELS[computed.how], kept + computed.sentence)
        return replace(raised, closer=raised.closer and (part.closer or raised.closer))

    def _rehearsed(self, name: str, basis: str) -> Part:
        if self._rehearsal.finished:
            return self._part(name, RAN if self._is_real else HOST_SIDE, basis)
        why = "The rehearsal did not finish." if self._rehearsal.stages else "It was not rehearsed."
        return self._part(name, UNCHECKED, self._names(name) + why)

    def _names(self, part: str) -> str:
        chosen = self._rehearsal.backends or self._computed.backends
        names = [name for key in _BACKENDS.get(part, ()) for name in chosen.get(key, ())]
        return f"{', '.join(names)}. " if names else ""

    def _kernels(self, part: str) -> list[KernelUse]:
        return [use for use in self._rehearsal.kernels if use.role == part]

    def _attention(self) -> Iterator[Part]:
        layers = self._deployment.layers
        rehearsed = (self._rehearsal.backends or self._computed.backends).get("attention", ())
        backends = dict.fromkeys([*(kind.backend for kind in layers), *rehearsed])
        if not backends:
            yield self._part("attention", UNCHECKED, "Its backend was not found out.")
        for backend in backends:
            yield self._one_backend(backend)

    def _one_backend(self, backend: str) -> Part:
        kinds = [kind for kind in self._deployment.layers if kind.backend == backend]
        has_trtllm = backend == "FLASHINFER" and self._deployment.settings.get("trtllm_attention")
        name = f"{backend} with TRT-LLM kernels. " if has_trtllm else f"{backend}. "
        swept = [each for each in self._own if _runs_on(each.case or {}, backend, kinds)]
        checked = [each for each in swept if each.is_checked]
        compared = [each for each in checked if each.has_numbers]
        unswept = dict.fromkeys(kind.name for kind in kinds if not kind.can_be_swept)
        basis = _tally(swept, checked) if checked else "No case of its sweep ran. " * bool(swept)
        if unswept:
            basis += f"No sweep has the kernels of: {', '.join(unswept)}. "
        of_the_sweep = name + basis + (f"{self._cut_short} " if checked and self._cut_short else "")
        never_ran = _never_ran(self._kernels("attention"))
        listed = (use for use in self._rehearsal.kernels if use.evidence == "listed")
        if any("attends" in use.traits for use in listed):
            never_ran = never_ran or "The rehearsal could not run its host code."
        is_whole = len(checked) == len(swept) and not (unswept or self._cut_short)
        if compared and len(compared) == len(checked) and is_whole:
            by_contract = any(each.evidence == CONTRACT.name for each in compared)
            return Part(
                "attention", BY_CONTRACT if by_contract else NUMBERS, (name + basis).strip()
            )
        if checked:
            has_run = is_whole or (self._rehearsal.finished and not never_ran)
            level = (RAN if self._is_real else HOST_SIDE) if has_run else PARTLY
            basis += self._cut_short or ("" if has_run else never_ran)
        elif never_ran:
            level, basis = UNCHECKED, basis + never_ran
        else:
            part = self._rehearsed("attention", "The rehearsal ran its steps.")
            level, basis = part.level, basis + part.basis
        is_known = backend in VLLM_BACKENDS.values()
        can_sweep = any(kind.form or (kind.can_be_swept and is_known) for kind in kinds)
        part = self._part("attention", level, (name + basis).strip())
        part = replace(part, closer=self._sweep) if can_sweep and part.closer else part
        return self._raised(part, self._computed.of_kernels("attention", backend), of_the_sweep)

    def _with_its_sweep(self, part: Part) -> Part:
        family = _FAMILIES.get(part.name)
        swept = [e for e in self._own if family and (e.case or {}).get("kernel_family") == family]
        if not (checked := [each for each in swept if each.is_checked]):
            return part
        basis = f"{_tally(swept, checked)}{part.basis}"
        return replace(part, level=PARTLY if part.level == UNCHECKED else part.level, basis=basis)

    def _with_each_sampler(self, part: Part) -> Part:
        """The full size samples with options, and so with kernels, that the miniature does not."""
        names = {use.name for use in self._kernels("sampling")}
        if part.level != NUMBERS or names <= self._compared_kernels.keys():
            return part
        count = len(names & self._compared_kernels.keys())
        caveat = f"Of its {len(names)} kernels, {count} had their numbers compared."
        return replace(self._part(part.name, PARTLY, f"{part.basis} {caveat}"), caveat=caveat)

    def _by_kernels(self, name: str) -> Part:
        if self._is_real or not self._rehearsal.finished:
            return self._rehearsed(name, f"{self._names(name)}The rehearsal ran it.")
        uses = self._kernels(name)
        audited = sum(use.launches for use in uses if use.evidence != "listed")
        if never_ran := _never_ran(uses):
            level, basis = UNCHECKED, never_ran
            if audited:
                level, basis = PARTLY, f"{never_ran} Besides, we audited {launches(audited)}."
        elif uses:
            level, basis = HOST_SIDE, f"We audited its {launches(audited)}."
        elif _never_ran(self._kernels("other")):
            level, basis = UNCHECKED, "It may be among the other kernels, which never ran."
        else:
            level = HOST_SIDE
            basis = "No kernel has a name of this kind, and the rest of the step was audited."
        return self._part(name, level, self._names(name) + basis)

    def _collectives(self) -> Part:
        ran, size = len(self._rehearsal.ranks), self._rehearsal.world_size
        basis = f"{self._names('collectives')}{ran} of {size} ranks ran."
        if not self._rehearsal.finished or (self._is_real and ran >= size > 1):
            return self._rehearsed("collectives", basis)
        if self._is_real and ran > 1:
            return self._part("collectives", PARTLY, basis)
        basis = f"Only {ran} of {size} ranks ran, and no data passed between ranks."
        return self._part("collectives", UNCHECKED, basis)

    def _graphs(self) -> Part:
        mode = self._deployment.settings.get("cuda_graphs")
        named = f"{mode}. " if mode else ""
        if self._rehearsal.finished and all(s.name != _CAPTURE for s in self._rehearsal.stages):
            return self._part("graphs", UNCHECKED, f"{named}The rehearsal captured none.")
        return self._rehearsed(
            "graphs", f"{named}They were captured, and requests were then served."
        )

    def _scheduling(self) -> Part:
        own = [each for each in self._own if "driver" in (each.case or {})]
        own = [each for each in own if not each.is_of_rehearsal]
        compared = [each for each in own if each.has_numbers]
        if compared and len(compared) == len(own):
            has_own = any((each.case or {}).get("model") == "deployment" for each in own)
            models = "A tiny model and its miniature" if has_own else "A tiny model"
            basis = f"{models} ran {cases(len(own))} with its settings, and tokens were compared."
            level = PARTLY if self._cut_short else NUMBERS
            return Part("scheduling", level, f"{basis} {self._cut_short}".strip())
        if "invariants" in self._rehearsal.checks:
            return self._rehearsed(
                "scheduling", "The rehearsal checked its invariants at each step."
            )
        return self._rehearsed("scheduling", "The rehearsal ran it.")


def _of_the_server(served: Served) -> Part:
    if not served.checked:
        return Part(served.name, UNCHECKED, served.unchecked)
    basis = f"The miniature's server answered: {'; '.join(served.checked)}. {served.unchecked}"
    level = PARTLY if served.unchecked else ANSWERS
    return Part(served.name, level, basis.strip(), caveat=served.unchecked)


def _never_ran(uses: list[KernelUse]) -> str:
    """Names the kernels that were only listed. No number of other launches stands in for them."""
    listed = sorted(
        (use for use in uses if use.evidence == "listed"), key=lambda use: -use.launches
    )
    names = list(dict.fromkeys(use.name for use in listed))
    more = f", and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return f"Only listed, and never run: {', '.join(names[:_MOST_NAMES])}{more}." if names else ""


def _runs_on(case: Mapping[str, Any], backend: str, kinds: list[LayerKind]) -> bool:
    """The cases that name FA2, or Triton's delta net, say nothing of the kernel that vLLM picks."""
    if case.get("kernel_family") == "recurrent":
        return case["backend"] == "default" and any(kind.form == case["layer"] for kind in kinds)
    if case.get("kernel_family") in ("mla", "sparse_mla"):
        return bool(case["backend"] == backend) or any(kind.form == "part" for kind in kinds)
    named = VLLM_BACKENDS.get(str(case.get("backend")))
    return case.get("api") == "vllm" and named is not None and backend.startswith(named)


def _tally(swept: list[Result], checked: list[Result]) -> str:
    compared = [each for each in checked if each.has_numbers]
    text = f"Of its {cases(len(swept))}, {len(checked)} ran, {len(compared)} with numbers"
    by_contract = sum(each.evidence == CONTRACT.name for each in compared)
    text += f", {by_contract} of them by contract. " if by_contract else ". "
    if any("guard_unchecked_launchers" in each.properties for each in checked):
        text += "Its launcher was not checked. "
    return text
