"""Says of each part that a deployment runs how well it was checked, and what would check more."""

from __future__ import annotations

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from pytest_vllm_guard.core.evidence import KINDS
from pytest_vllm_guard.deployment.description import Deployment, LayerKind
from pytest_vllm_guard.deployment.manifest import KernelUse, Rehearsal
from pytest_vllm_guard.kernels.attention.case import VLLM_BACKENDS
from pytest_vllm_guard.report.green import cases
from pytest_vllm_guard.report.record import MEASURE_PREFIX, Result, RunRecord
from pytest_vllm_guard.report.verdict import Closer, Part

NUMBERS = "numbers checked"
RAN = "ran, no numbers"
HOST_SIDE = "host side only"
UNCHECKED = "not checked"

# A kernel belongs to the first part that its name fits.
_KERNELS = {
    "collectives": r"all_?(reduce|gather|to_?all)|all2all|reduce_?scatter|cross_device|nccl",
    "MoE": r"moe|expert|topk_?(softmax|gating|sigmoid)|grouped_(topk|gemm)|m_grouped",
    "GEMM": r"gemm|matmul|cublas|scaled_mm|marlin|machete|(\b|_)(add|b)?mm\b|\blinear\b",
    "sampling": r"sampl|top_?[kp]|gumbel|penalt|logprob|logits|rejection",
}
_BACKENDS = {"MoE": ("moe",), "GEMM": ("gemm",), "collectives": ("all_reduce", "all_to_all")}
_NO_HOST_CODE = "the attention backend's host code could not run"
_CAPTURE = "graph capture"
_OUR_OPTIONS = ("--json", "--html", "--markdown", "--gpu", "--guard-gpu")
_RECORD = "real.json"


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
        self._rehearse = Closer(
            _rehearsal_on_hardware(record.arguments),
            "This starts the engine and serves with every kernel. It compares no numbers.",
        )
        self._sweep = Closer(
            f"vllm-guard run kernel --guard-gpu=real --guard-deployment={_RECORD} "
            "-k test_its_attention",
            "This compares the numbers of its attention with a reference.",
        )

    def parts(self) -> Iterator[Part]:
        settings = self._deployment.settings
        yield from self._attention()
        if self._names("MoE") or self._kernels("MoE"):
            yield self._by_kernels("MoE")
        yield self._by_kernels("GEMM")
        yield self._by_kernels("sampling")
        if max(self._rehearsal.world_size, settings.get("gpus") or 1) > 1:
            yield self._collectives()
        if settings.get("cuda_graphs") != "NONE":
            yield self._graphs()
        yield self._scheduling()
        yield self._whole_model()

    def _whole_model(self) -> Part:
        name = "answers, speed"
        compared = [each for each in self._measured if each.is_checked and "[" in each.id]
        if any("answers[" in each.id for each in compared):
            basis = f"Both servers ran with the real weights, in {cases(len(compared))}."
            return Part(name, NUMBERS, basis)
        closer = Closer(
            "vllm-guard measure URL --json=new.json",
            "Do the same for the old server, and compare the two records. This checks the whole "
            "model with its real weights and every kernel.",
        )
        return Part(name, UNCHECKED, "They need the real weights and GPUs.", closer)

    def _part(self, name: str, level: str, basis: str) -> Part:
        is_open = level in (HOST_SIDE, UNCHECKED) and not self._is_real
        return Part(name, level, basis, self._rehearse if is_open else None)

    def _rehearsed(self, name: str, basis: str) -> Part:
        if self._rehearsal.finished:
            return self._part(name, RAN if self._is_real else HOST_SIDE, basis)
        why = "The rehearsal did not finish." if self._rehearsal.stages else "It was not rehearsed."
        return self._part(name, UNCHECKED, self._names(name) + why)

    def _names(self, part: str) -> str:
        chosen = self._rehearsal.backends
        names = [name for key in _BACKENDS.get(part, ()) for name in chosen.get(key, ())]
        return f"{', '.join(names)}. " if names else ""

    def _kernels(self, part: str) -> list[KernelUse]:
        named = (use for use in self._rehearsal.kernels if not use.is_generated)
        return [use for use in named if _part_of(use.name) == part]

    def _attention(self) -> Iterator[Part]:
        layers = self._deployment.layers
        rehearsed = self._rehearsal.backends.get("attention", ())
        backends = dict.fromkeys([*(kind.backend for kind in layers), *rehearsed])
        if not backends:
            yield self._part("attention", UNCHECKED, "Its backend was not found out.")
        for backend in backends:
            yield self._one_backend(backend)

    def _one_backend(self, backend: str) -> Part:
        kinds = [kind for kind in self._deployment.layers if kind.backend == backend]
        has_trtllm = backend == "FLASHINFER" and self._deployment.settings.get("trtllm_attention")
        name = f"{backend}{' with TRT-LLM kernels' * bool(has_trtllm)}. "
        swept = [each for each in self._own if _runs_on(each.case or {}, backend, kinds)]
        checked = [each for each in swept if each.is_checked]
        compared = list(filter(_has_numbers, checked))
        unswept = dict.fromkeys(kind.name for kind in kinds if not kind.can_be_swept)
        basis = "No case of its sweep ran. " * bool(swept)
        if checked:
            basis = (
                f"Of its {cases(len(swept))}, {len(checked)} ran, {len(compared)} with numbers. "
            )
        basis += f"No sweep has the kernels of: {', '.join(unswept)}. " * bool(unswept)
        if compared and len(compared) == len(swept) and not unswept:
            return Part("attention", NUMBERS, (name + basis).strip())
        if checked:
            level = RAN if self._is_real else HOST_SIDE
        elif any(gap.startswith(_NO_HOST_CODE) for gap in self._rehearsal.gaps):
            level, basis = (
                UNCHECKED,
                basis if swept else f"{basis}Its host code could not run here.",
            )
        else:
            part = self._rehearsed("attention", "The rehearsal ran its steps.")
            level, basis = part.level, basis + part.basis
        is_known = backend in VLLM_BACKENDS.values()
        can_sweep = any(kind.form or (kind.can_be_swept and is_known) for kind in kinds)
        part = self._part("attention", level, (name + basis).strip())
        return (
            Part(part.name, level, part.basis, self._sweep) if can_sweep and part.closer else part
        )

    def _by_kernels(self, name: str) -> Part:
        launches: Counter[bool] = Counter()
        for use in self._kernels(name):
            launches[use.evidence == "listed"] += use.launches
        listed, audited = launches[True], launches[False]
        if self._is_real or not self._rehearsal.finished:
            return self._rehearsed(name, f"{self._names(name)}The rehearsal ran it.")
        if not launches:
            basis = "It ran as operations of torch, whose shapes were checked."
        elif not listed:
            basis = f"Its {audited:,} launches were audited."
        else:
            basis = f"{audited:,} of {listed + audited:,} launches were audited."
        level = UNCHECKED if listed > audited else HOST_SIDE
        return self._part(name, level, self._names(name) + basis)

    def _collectives(self) -> Part:
        ran, size = len(self._rehearsal.ranks), self._rehearsal.world_size
        names = self._names("collectives")
        if self._is_real or not self._rehearsal.finished:
            return self._rehearsed("collectives", f"{names}{ran} of {size} ranks ran.")
        basis = f"Only {ran} of {size} ranks ran, and no data passed between ranks."
        return self._part("collectives", UNCHECKED, basis)

    def _graphs(self) -> Part:
        mode = self._deployment.settings.get("cuda_graphs")
        named = f"{mode}. " if mode else ""
        if self._rehearsal.finished and all(s.name != _CAPTURE for s in self._rehearsal.stages):
            return self._part("graphs", UNCHECKED, f"{named}The rehearsal captured none.")
        return self._rehearsed("graphs", f"{named}They were captured and replayed.")

    def _scheduling(self) -> Part:
        own = [each for each in self._own if "driver" in (each.case or {})]
        compared = list(filter(_has_numbers, own))
        if compared and len(compared) == len(own):
            basis = (
                f"A tiny model ran {cases(len(own))} with its settings, and tokens were compared."
            )
            return Part("scheduling", NUMBERS, basis)
        return self._rehearsed("scheduling", "The rehearsal checked its invariants at each step.")


def _runs_on(case: Mapping[str, Any], backend: str, kinds: list[LayerKind]) -> bool:
    """The cases that name FA2, or Triton's delta net, say nothing of the kernel that vLLM picks."""
    if case.get("kernel_family") == "recurrent":
        return case["backend"] == "default" and any(kind.form == case["layer"] for kind in kinds)
    if case.get("kernel_family") == "mla":
        return bool(case["backend"] == backend)
    named = VLLM_BACKENDS.get(str(case.get("backend")))
    return case.get("api") == "vllm" and named is not None and backend.startswith(named)


def _part_of(kernel: str) -> str | None:
    fitting = (part for part, names in _KERNELS.items() if re.search(names, kernel, re.IGNORECASE))
    return next(fitting, None)


def _has_numbers(result: Result) -> bool:
    kind = KINDS.get(result.evidence or "")
    return result.is_checked and kind is not None and kind.has_numbers


def _rehearsal_on_hardware(arguments: list[str]) -> str:
    """Repeats the words that gave the deployment, without those that chose a GPU or a report."""
    kept, words = [], iter(arguments[1:] if arguments[:1] == ["rehearse"] else ["--", "FILE"])
    for word in words:
        if word == "--":
            rest = list(words)
            kept += rest if len(rest) == 1 else [word, *rest]
        elif word in _OUR_OPTIONS:
            next(words, None)
        elif word.partition("=")[0] not in _OUR_OPTIONS:
            kept.append(word)
    return shlex.join(["vllm-guard", "rehearse", "--guard-gpu=real", f"--json={_RECORD}", *kept])
