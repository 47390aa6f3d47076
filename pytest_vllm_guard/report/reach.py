"""Says whether a deployment runs the code that a case tests. Where that is unknown, it does."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pytest_vllm_guard import known_bugs
from pytest_vllm_guard.core.cache import fingerprint
from pytest_vllm_guard.datatypes.cases import VLLM_BACKENDS
from pytest_vllm_guard.engine.judgements import Deployment
from pytest_vllm_guard.engine.manifest import Rehearsal
from pytest_vllm_guard.kernels.mla import FLASHINFER_BACKENDS
from pytest_vllm_guard.report.record import Result, RunRecord

FLASHINFER = "FLASHINFER"

_DATA_TYPES = {"bfloat16": "bf16", "float16": "fp16", "fp8": "fp8"}
_OWN_BACKENDS = ("native", "fa2", "fa3", "auto")
_DRAFTERS = ("ngram", "eagle", "mtp")
_CONTEXT_PARALLEL = ("--decode-context-parallel-size", "-dcp")
_OF_STREAMS = ("streams", "chunks", "changed_options", "overflows")
_DECIDING = (
    "async_scheduling",
    "cascade_attention",
    "kv_cache_dtype",
    "prefix_caching",
    "speculation",
    "streaming_input",
    "trtllm_attention",
)
_OWN_IDS = "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION"


class Reach:
    """Judges results by the deployments of one run."""

    def __init__(self, record: RunRecord) -> None:
        self._deployments = {name: _Paths(each) for name, each in record.deployments.items()}

    @property
    def key(self) -> str:
        """Two runs with the same key reach the same cases."""
        return fingerprint([(name, paths.facts()) for name, paths in self._deployments.items()])

    def asks_for(self, result: Result) -> bool:
        """Scenarios on its miniature add only streams of input to the rehearsal."""
        is_on_its_miniature = (result.case or {}).get("model") == "deployment"
        has_streams = any(paths.takes_streams for paths in self._deployments.values())
        return self.includes(result) and (has_streams or not is_on_its_miniature)

    def includes(self, result: Result) -> bool:
        if not result.case or not self._deployments:
            return True
        on_its_gpu = self._deployments.get(result.gpu or "")
        chosen = [on_its_gpu] if on_its_gpu else self._deployments.values()
        if result.of_deployment:
            return not all(paths.bypass(result.case, result.known_bug) for paths in chosen)
        return any(paths.include(result.case, result.known_bug) for paths in chosen)


class _Paths:
    def __init__(self, deployment: Deployment) -> None:
        settings, self._layers = deployment.settings, deployment.layers
        self._settings = {name: settings[name] for name in _DECIDING if name in settings}
        self._has_own_ids = deployment.variables.get(_OWN_IDS, "0") != "0"
        self._splits_context = any(j.subject in _CONTEXT_PARALLEL for j in deployment.judgements)
        self._is_plain = bool(self._layers) and all(kind.is_plain for kind in self._layers)
        self._recurrent = [kind for kind in self._layers if kind.name.endswith(" layers")]
        rehearsal = deployment.rehearsal or Rehearsal()
        self._backends = {kind.backend for kind in self._layers}
        # `check` does not build a drafter, whose layers may have another shape and backend.
        method = self._settings.get("speculation")
        has_drafter = bool(method) and "ngram" not in str(method)
        rehearsed = set(rehearsal.backends.get("attention", ()))
        self._knows_backends = bool(self._layers) and (bool(rehearsed) or not has_drafter)
        self._knows_shapes = bool(self._layers) and not has_drafter and rehearsed <= self._backends
        self._backends |= rehearsed
        # Only a whole list of kernels shows that vLLM never fell back from trtllm-gen.
        kernels = rehearsal.kernels if rehearsal.finished else []
        self._has_no_experts = bool(kernels) and not rehearsal.backends.get("moe")
        self._has_only_trtllm = (
            bool(kernels)
            and self._settings.get("trtllm_attention") is True
            and not any("planned" in use.traits for use in kernels)
        )

    @property
    def takes_streams(self) -> bool:
        return not self._is_off("streaming_input")

    def facts(self) -> list[object]:
        return [sorted(each) if isinstance(each, set) else each for each in vars(self).values()]

    def include(self, case: Mapping[str, Any], bug: str | None) -> bool:
        if case.get("kernel_family", "attention") == "attention" and "api" in case:
            return self._calls(case) and self._has_backend(case) and self._has_shape(case)
        match case.get("kernel_family") if self._layers else None:
            case "mla":
                return self._has_mla(case)
            case "moe":
                return not self._has_no_experts
            case "recurrent":
                return self._has_recurrence(case)
            case "rms_norm":  # only a drafter has this one
                return not (case["backend"] == "beam" and self._is_off("speculation"))
            case "sampling":
                return not (case["sampler"] == "rejection" and self._is_off("speculation"))
            case "sparse_index" | "sparse_mla":
                return any("SPARSE" in backend for backend in self._backends)
        if case.get("driver") in ("stepped", "async_llm"):  # a server's tests are of every server
            is_alike = self._has_its_layers(case) and self._schedules_alike(case, bug)
            return is_alike and not self.bypass(case, bug)
        return True

    def bypass(self, case: Mapping[str, Any], bug_id: str | None = None) -> bool:
        """Even its own sweep goes further than it does: on to FA2, and to streams of input."""
        bug = known_bugs.catalogue().get(bug_id or "")
        if bug and any(name in _OF_STREAMS for name in bug.scenario or ()):
            return not self.takes_streams
        return self._has_only_trtllm and "api" in case and case.get("backend") in _OWN_BACKENDS

    def _calls(self, case: Mapping[str, Any]) -> bool:
        """vLLM has no single decode, and plans every decode for the tensor cores."""
        if case["api"] == "single_decode" or case.get("backend") == "cuda-core":
            return False
        if case["api"] == "ragged_prefill":
            return self._splits_context or not self._is_plain
        if case["api"] == "cascade" or (case["api"] == "vllm" and case.get("shared_prefix")):
            return not (self._is_off("cascade_attention") or self._is_off("prefix_caching"))
        if case.get("sinks") and self._knows_shapes and self._is_plain:
            return False
        return not (case.get("drafts") and self._is_off("speculation"))

    def _has_mla(self, case: Mapping[str, Any]) -> bool:
        """FlashInfer's own MLA kernels are behind vLLM's sparse backend for Hopper alone."""
        if case["backend"] in FLASHINFER_BACKENDS:
            return "FLASHINFER_MLA_SPARSE_SM90" in self._backends
        if case["backend"] in self._backends:
            return True
        is_prefill = max(case["query_lens"]) > 1 + case["drafts"]
        return is_prefill and any("MLA" in backend for backend in self._backends)

    def _has_recurrence(self, case: Mapping[str, Any]) -> bool:
        """Other recurrent layers share the convolution's kernels."""
        if case["drafts"] and self._is_off("speculation"):
            return False
        mamba = case["layer"] == "mamba2"
        return any(not kind.form or (kind.form == "mamba2") == mamba for kind in self._recurrent)

    def _has_backend(self, case: Mapping[str, Any]) -> bool:
        backend = case.get("backend")
        if not self._knows_backends or not (name := _vllms_name(case)):
            return True
        if not any(each.startswith(name) for each in self._backends):
            return False
        if backend == "trtllm-gen":
            is_plain = self._knows_shapes and self._is_plain
            return not (is_plain and self._is_off("trtllm_attention"))
        return not self.bypass(case)

    def _has_shape(self, case: Mapping[str, Any]) -> bool:
        if not self._knows_shapes:
            return True
        name = _vllms_name(case) or ""
        sizes = [kind.head_size for kind in self._layers if kind.backend.startswith(name)]
        dtype = _DATA_TYPES.get(str(self._settings.get("kv_cache_dtype")).partition("_")[0])
        has_size = 0 in sizes or "head_size" not in case or case["head_size"] in sizes
        return has_size and dtype in (None, case.get("dtype", dtype))

    def _has_its_layers(self, case: Mapping[str, Any]) -> bool:
        match case.get("model") if self._layers else None:
            case "moe":
                return not self._has_no_experts
            case "mla":
                return any("MLA" in backend for backend in self._backends)
            case "hybrid":
                return bool(self._recurrent)
        return True

    def _schedules_alike(self, case: Mapping[str, Any], bug_id: str | None) -> bool:
        """A known bug's test has one set-up of many, so only the bug's own conditions count."""
        bug = known_bugs.catalogue().get(bug_id or "")
        deciding = bug.scenario if bug and bug.scenario else ("scheduling", "speculation")
        is_async = self._settings.get("async_scheduling")
        differs = {
            "scheduling": is_async is not None
            and case.get("scheduling") == ("sync" if is_async else "async"),
            "speculation": self._drafts_otherwise(None if bug else case.get("speculation"))
            or (bool(case.get("speculation")) and self._is_off("speculation")),
            "prefix_caching": case.get("prefix_caching") and self._is_off("prefix_caching"),
            "random_ids": case.get("random_ids") is False and not self._has_own_ids,
        }
        return not any(differs.get(name) for name in deciding)

    def _drafts_otherwise(self, drafter: object) -> bool:
        ours = [each for each in _DRAFTERS if each in str(self._settings.get("speculation"))]
        return bool(ours) and drafter in _DRAFTERS and drafter not in ours

    def _is_off(self, setting: str) -> bool:
        """A setting that was not resolved may be on."""
        return not self._settings.get(setting, True)


def _vllms_name(case: Mapping[str, Any]) -> str | None:
    return VLLM_BACKENDS.get(str(case.get("backend"))) if case["api"] == "vllm" else FLASHINFER
