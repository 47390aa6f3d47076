"""Says of each part of a deployment what its miniature adds."""

from __future__ import annotations

from typing import Literal, NamedTuple

from pytest_vllm_guard.engine.judgements import Deployment
from pytest_vllm_guard.engine.manifest import Miniature

_BACKENDS = {"attention": "attention", "MoE": "moe", "GEMM": "gemm"}
_CAPTURE = "graph capture"
_COMPARED = "The miniature's numbers were compared"
_SAMPLED = "with no penalties and no top-p, and not through FlashInfer's sampler"


class Computed(NamedTuple):
    how: Literal["compared", "contract", "partly", "not"]
    sentence: str = ""


class ComputedParts:
    def __init__(self, deployment: Deployment, is_real: bool) -> None:
        miniature = deployment.miniature
        self._passed = miniature if miniature and miniature.has_passed else None
        self._at_full_size = deployment.rehearsal.backends if deployment.rehearsal else {}
        self._is_real = is_real

    @property
    def backends(self) -> dict[str, list[str]]:
        return self._passed.run.backends if self._passed else {}

    def of_kernels(self, part: str, backend: str = "") -> Computed:
        if not (miniature := self._passed):
            return Computed("not")
        key = _BACKENDS.get(part, "")
        if key and not self.backends.get(key):
            return Computed("not")
        if key in miniature.other_backends or (backend and backend not in self.backends[key]):
            return Computed("not", "The miniature has another backend.")
        if not miniature.has_an_outside_reference:
            return Computed("not", "The miniature's reference runs the same kernels.")
        found = self._by_evidence(miniature, part)
        if key and found.how != "not" and key not in self._at_full_size:
            return Computed("partly", f"{found.sentence} The full size may choose another backend.")
        return found

    def _by_evidence(self, miniature: Miniature, part: str) -> Computed:
        uses = [use for use in miniature.run.kernels if use.role == part]
        replaced = list(dict.fromkeys(use.name for use in uses if use.evidence == "contract"))
        if part == "GEMM" and not self._is_real:  # the head's product is always torch's own
            replaced.append("cuBLAS")
        if replaced:
            text = f"{_COMPARED}, with plain torch in place of {', '.join(replaced)}."
            return Computed("contract", text)
        if not (uses or self._is_real):
            return Computed("not")
        if part == "sampling":
            return Computed("compared", f"{_COMPARED}, {_SAMPLED}.")
        return Computed("compared", f"{_COMPARED}, with its own kernels.")

    def of_collectives(self) -> Computed:
        if not (miniature := self._passed) or miniature.ranks < 2:
            return Computed("not")
        ranks = f"{_COMPARED}, on {miniature.ranks} ranks"
        if self._is_real:
            return Computed("compared", f"{ranks}.")
        calls = f"whose {miniature.collectives:,} collectives agreed"
        return Computed("contract", f"{ranks} {calls}, with no kernel of NCCL and no network.")

    def of_graphs(self) -> Computed:
        if self._passed and any(stage.name == _CAPTURE for stage in self._passed.run.stages):
            return Computed("compared", f"{_COMPARED}, with its graphs replayed.")
        return Computed("not")

    def of_scheduling(self) -> Computed:
        if self._passed:
            return Computed("compared", f"{_COMPARED}, with the invariants checked at each step.")
        return Computed("not")
