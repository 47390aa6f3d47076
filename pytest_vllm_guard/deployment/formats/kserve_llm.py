"""Builds the pods of KServe's LLMInferenceService from its presets, as its controller does."""

# ruff: noqa: RUF012  # msgspec copies an empty default
from __future__ import annotations

import json
import shlex
from collections.abc import Iterator
from typing import Any

import msgspec

from pytest_vllm_guard.deployment.container import Refusal, Unknown
from pytest_vllm_guard.deployment.formats import kserve
from pytest_vllm_guard.deployment.formats import kubernetes_shapes as shapes
from pytest_vllm_guard.deployment.formats.controllers import group_variables
from pytest_vllm_guard.deployment.formats.detection import GIVE_THE_POD
from pytest_vllm_guard.deployment.formats.documents import shaped
from pytest_vllm_guard.deployment.formats.pod_resources import bytes_in
from pytest_vllm_guard.deployment.formats.strategic_merge import merged
from pytest_vllm_guard.deployment.front_ends import MODELS

_SERVICE, _CONFIG, _MAIN = "LLMInferenceService", "LLMInferenceServiceConfig", "main"
_PRESETS = "kserve-config-llm-"
_FROM_A_PRESET = (
    "KServe's usual preset gave the command, without its flags for logs, traces, shutdown and TLS. "
    "The cluster's may differ."
)


class _Adapters(shapes.Fields):
    adapters: list[dict[str, Any]] = []
    max_rank: str = ""
    max_adapters: str = ""
    max_cpu_adapters: str = ""


class _Model(shapes.Fields):
    uri: str = ""
    name: str = ""
    lora: _Adapters = msgspec.field(default_factory=_Adapters)


class _Parallelism(shapes.Fields):
    tensor: str = ""
    data: str = ""
    data_local: str = ""
    expert: str = ""


class _Offloading(shapes.Fields):
    cpu: str = ""
    eviction_policy: str = ""
    secondary: list[Any] = []


class _Role(shapes.Fields):
    template: dict[str, Any] = {}
    worker: Any = None
    parallelism: _Parallelism = msgspec.field(default_factory=_Parallelism)
    kv_cache_offloading: _Offloading | None = None


class _Service(_Role):
    model: _Model = msgspec.field(default_factory=_Model)
    prefill: _Role | None = None
    base_refs: list[shapes.Reference] = []


class LLMServices:
    def __init__(self, namespaces: shapes.Namespaces, unknown: Unknown) -> None:
        self._namespaces, self._unknown = namespaces, unknown

    @staticmethod
    def owns(resource: shapes.Resource) -> bool:
        is_kserves = resource.api_version.startswith(kserve.GROUP)
        return is_kserves and resource.kind in (_SERVICE, _CONFIG)

    def pods_of(self, resource: shapes.Resource, place: str) -> Iterator[shapes.Pod | Refusal]:
        if resource.kind == _CONFIG:
            if not self._namespaces.of_kind(_SERVICE):
                yield Refusal(f"{place} is only a part of an {_SERVICE}; give both in one input")
            return
        fields: Any = {}
        for each in shaped(resource.spec or {}, _Service, place).base_refs:
            if config := self._namespaces.find(_CONFIG, each.name, resource.metadata.namespace):
                fields = self._namespaces.use(merged(fields, config.spec))
            elif not each.name.startswith(_PRESETS):  # any setting may be in it
                remedy = f"add `kubectl get {_CONFIG.lower()} {each.name} -o yaml` to the input"
                yield Refusal(f"{place} builds on {_CONFIG} {each.name}; {remedy}", True)
                return
        service = shaped(fields := merged(fields, resource.spec), _Service, place)
        service.model.name = service.model.name or resource.metadata.name
        if not service.model.uri:
            yield Refusal(f"{place} names no model; set `model.uri`", is_a_server=True)
            return
        known = {"Spec": fields, "ObjectMeta": msgspec.to_builtins(resource.metadata)}
        roles = (
            {"decode": service, "prefill": service.prefill} if service.prefill else {"": service}
        )
        for name, role in roles.items():
            if isinstance(pod := _pod_of(role, service.model, place), shapes.Pod):
                kserve.fill_in(pod.containers[0], known, self._unknown)
                pod.role = name
            yield pod


def _pod_of(role: _Role, model: _Model, place: str) -> shapes.Pod | Refusal:
    """Of a group of pods, this is the leader. The others run the same, with no API server."""
    sizes, spans_nodes = role.parallelism, role.worker is not None
    preset = {"name": _MAIN, "image": "llm-d-cuda"}
    fields = merged(
        shapes.with_shared_memory(preset, "8Gi" if spans_nodes else "1Gi"), role.template
    )
    spec = shaped(fields, shapes.PodSpec, place)
    containers = (shaped(each, shapes.ContainerSpec, place) for each in spec.containers)
    if (main := next((each for each in containers if each.name == _MAIN), None)) is None:
        return Refusal(f"{place} has no container {_MAIN}; name it so", is_a_server=True)
    pod = shapes.Pod(spec, [main], downloads=kserve.downloads_of(model.uri))
    given = " ".join([*main.command, *main.args, *(each.value or "" for each in main.env)])
    if model.lora.adapters and "--lora-modules" not in given:
        main.args[:0] = _flags_for(model.lora)
        pod.missing["adapters"] = "Only the pod gets its adapters, so none was tried."
    if spans_nodes:
        total, local = (shapes.count_in(each) or 1 for each in (sizes.data, sizes.data_local))
        pod.variables = group_variables(str(max(total // local, 1)), is_the_leader=True)
        pod.notes.append("Of its group of pods, the leader was read.")
    if main.command:
        return pod
    if spans_nodes and not (sizes.data or sizes.data_local):
        text = f"KServe has no preset for {place}, whose workers are not data parallel"
        return Refusal(f"{text}; {GIVE_THE_POD}", is_a_server=True)
    flags = [f"--served-model-name {shlex.quote(model.name)}", *_flags_of(sizes, spans_nodes)]
    offloading = role.kv_cache_offloading
    if offloading and "--kv-transfer-config" not in given.replace("_", "-"):
        flags.append(f"--kv-transfer-config {shlex.quote(_connector_for(offloading))}")
        pod.notes.append("KServe adds the connector for offloading only from vLLM 0.22.0 on.")
    # The preset has a shell read the variable and the arguments again, which takes their quotes.
    start = shlex.quote(f"vllm serve {MODELS} {' '.join(flags)} ")
    main.command = ["bash", "-c", f'eval {start}"${{VLLM_ADDITIONAL_ARGS:-}} $*"', "--"]
    pod.notes.append(_FROM_A_PRESET)
    return pod


def _flags_of(sizes: _Parallelism, spans_nodes: bool) -> Iterator[str]:
    if spans_nodes:
        yield "--api-server-count ${VLLM_API_SERVER_COUNT:-8}"
        yield from ["--enable-expert-parallel"] if shapes.is_true(sizes.expert) else []
        yield f"--data-parallel-size {sizes.data or 1}"
        yield f"--data-parallel-size-local {sizes.data_local or 1}"
        yield "--data-parallel-address $LWS_LEADER_ADDRESS --data-parallel-start-rank 0"
    if sizes.tensor:
        yield f"--tensor-parallel-size {sizes.tensor}"


def _flags_for(lora: _Adapters) -> list[str]:
    limits = {
        "--max-lora-rank": lora.max_rank,
        "--max-loras": lora.max_adapters,
        "--max-cpu-loras": lora.max_cpu_adapters,
    }
    return ["--enable-lora", *(f"{flag}={value}" for flag, value in limits.items() if value)]


def _connector_for(offloading: _Offloading) -> str:
    tiers = range(len(offloading.secondary))
    settings = {
        "spec_name": "TieringOffloadingSpec",
        "cpu_bytes_to_use": bytes_in(offloading.cpu),
        "eviction_policy": offloading.eviction_policy,
        "secondary_tiers": [{"type": "fs", "root_dir": f"/mnt/kv-cache-{each}"} for each in tiers],
    }
    extra = {name: value for name, value in settings.items() if value}
    connector = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
    return json.dumps(connector | {"kv_connector_extra_config": extra})
