"""Merges an InferenceService of KServe with its runtime, as KServe's controller does."""

# ruff: noqa: RUF012  # msgspec copies an empty default
from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from pytest_vllm_guard.deployment.container import Refusal, Unknown
from pytest_vllm_guard.deployment.formats.detection import GIVE_THE_POD
from pytest_vllm_guard.deployment.formats.documents import shaped
from pytest_vllm_guard.deployment.formats.kubernetes_shapes import (
    ContainerSpec,
    Fields,
    Metadata,
    Namespaces,
    Pod,
    PodSpec,
    Resource,
    Resources,
    Variable,
    is_true,
)

_SERVICE, _RUNTIMES = "InferenceService", ("ServingRuntime", "ClusterServingRuntime")
_CONTAINER, _MODELS = "kserve-container", "/mnt/models"
_PLACEHOLDER = re.compile(r"\{\{-? *([^{}]{0,200}?) *-?\}\}")


class _Format(Fields):
    name: str = ""
    auto_select: str = ""
    priority: str = ""


class _Model(ContainerSpec):
    model_format: _Format = msgspec.field(default_factory=_Format)
    runtime: str = ""
    runtime_version: str = ""
    storage_uri: str = ""


class _Predictor(PodSpec):
    model: dict[str, Any] | None = None
    worker_spec: Any = None


class _Service(Fields):
    predictor: dict[str, Any] = {}


class _Runtime(PodSpec):
    supported_model_formats: list[_Format] = []
    disabled: str = ""
    multi_model: str = ""
    worker_spec: Any = None


class KServe:
    def __init__(self, namespaces: Namespaces, name: str, unknown: Unknown) -> None:
        self._namespaces, self._unknown = namespaces, unknown
        self._runtimes: dict[int, _Runtime] = {}
        self._by_format: dict[tuple[str, str], list[tuple[int, Resource]]] = {}
        for each in filter(self.owns, [e for kind in _RUNTIMES for e in namespaces.of_kind(kind)]):
            runtime = shaped(each.spec or {}, _Runtime, f"{name} ({each})")
            self._runtimes[id(each)] = runtime
            if is_true(runtime.disabled) or is_true(runtime.multi_model) or runtime.worker_spec:
                continue
            for form in filter(lambda it: is_true(it.auto_select), runtime.supported_model_formats):
                priority = int(form.priority[:9]) if form.priority.isdecimal() else 0
                self._by_format.setdefault((each.kind, form.name), []).append((priority, each))

    @staticmethod
    def owns(resource: Resource) -> bool:
        is_kserves = resource.api_version.startswith("serving.kserve.io/")
        return is_kserves and resource.kind in (_SERVICE, *_RUNTIMES)

    def pods_of(self, resource: Resource, place: str) -> Iterator[Pod | Refusal]:
        if resource.kind != _SERVICE:
            if not self._namespaces.of_kind(_SERVICE):
                text = f"{place} lacks the arguments that an InferenceService adds to it"
                yield Refusal(f"{text}; give both in one input")
            return
        fields = shaped(resource.spec or {}, _Service, place).predictor
        predictor = shaped(fields, _Predictor, place)
        may_be_vllm = "vllm" in str(resource.spec).lower()
        if predictor.worker_spec is not None or not (predictor.model or predictor.containers):
            text = f"KServe builds the command of {place}, which is not read; {GIVE_THE_POD}"
            yield Refusal(text, is_a_server=may_be_vllm)
        elif predictor.model is None:
            yield _custom(predictor, place)
        else:
            model = shaped(predictor.model, _Model, place)
            if runtime := self._runtime_of(model, resource.metadata.namespace):
                yield self._merged(runtime, predictor, model, resource.metadata, place)
            else:
                text = f"{place} takes its command from a runtime that the input does not name or "
                text += "hold; set `runtime`, and add that ServingRuntime to the input, or "
                yield Refusal(text + GIVE_THE_POD, is_a_server=may_be_vllm)

    def _runtime_of(self, model: _Model, namespace: str | None) -> Resource | None:
        """Among runtimes of one priority, KServe goes by their age, which no manifest tells."""
        for kind in _RUNTIMES:
            if model.runtime:
                found = self._namespaces.find(kind, model.runtime, namespace)
                if found and self.owns(found):
                    return found
                continue
            offered = [
                (priority, each)
                for priority, each in self._by_format.get((kind, model.model_format.name), ())
                if namespace is None or each.metadata.namespace in (None, namespace)
            ]
            if offered:
                highest = max(priority for priority, _ in offered)
                best = [each for priority, each in offered if priority == highest]
                return best[0] if len(best) == 1 else None
        return None

    def _merged(
        self, chosen: Resource, predictor: _Predictor, model: _Model, meta: Metadata, place: str
    ) -> Pod | Refusal:
        runtime = self._runtimes[id(chosen)]
        containers = [shaped(each, ContainerSpec, place) for each in runtime.containers]
        if (base := next((each for each in containers if each.name == _CONTAINER), None)) is None:
            text = f"{chosen}, the runtime of {place}, has no container {_CONTAINER}; name it so"
            return Refusal(text)

        def filled(text: str) -> str:
            return _PLACEHOLDER.sub(lambda each: self._placeholder(each[1], meta), text)

        ours, theirs = base.resources, model.resources
        merged = ContainerSpec(
            name=_CONTAINER,
            image=_with_tag(model.image or base.image, model.runtime_version),
            command=list(map(filled, model.command or base.command)),
            args=list(map(filled, base.args + model.args)),
            working_dir=model.working_dir or base.working_dir,
            env=[
                Variable(each.name, each.value and filled(each.value), each.value_from)
                for each in _merged_variables(base.env, model.env)
            ],
            env_from=model.env_from or base.env_from,
            volume_mounts=list(
                {
                    each.mount_path: each for each in base.volume_mounts + model.volume_mounts
                }.values()
            ),
            resources=Resources(
                (ours.limits or {}) | (theirs.limits or {}),
                (ours.requests or {}) | (theirs.requests or {}),
                theirs.claims or ours.claims,
            ),
            security_context=base.security_context | model.security_context,
        )
        host_ipc = predictor.host_ipc or runtime.host_ipc
        pod = Pod(PodSpec([], runtime.volumes + predictor.volumes, host_ipc, "false"), [merged])
        pod.downloads = _downloads(model.storage_uri)
        if not model.runtime:
            pod.notes.append(
                f"{chosen} was taken as its runtime, though the cluster may have others."
            )
        return pod

    def _placeholder(self, field: str, meta: Metadata) -> str:
        group, _, key = field.removeprefix(".").partition(".")
        named = {"Labels": meta.labels, "Annotations": meta.annotations}.get(group)
        value = named.get(key) if isinstance(named, dict) else None
        value = {".Name": meta.name, ".Namespace": meta.namespace}.get(field, value)
        return (
            value if isinstance(value, str) else self._unknown(f"KServe fills in {{{{{field}}}}}")
        )


def _custom(predictor: _Predictor, place: str) -> Pod:
    containers = [shaped(each, ContainerSpec, place) for each in predictor.containers]
    pod = Pod(PodSpec([], predictor.volumes, predictor.host_ipc, "false"), containers)
    for variable in (each for container in containers for each in container.env):
        pod.downloads |= _downloads(variable.value or "") if variable.name == "STORAGE_URI" else {}
    return pod


def _with_tag(image: str, tag: str) -> str:
    return re.sub(r":[\w.-]*$", "", image) + f":{tag}" if tag and "@" not in image else image


def _downloads(uri: str) -> dict[str, str]:
    return {_MODELS: uri.removeprefix("hf://")} if uri.startswith("hf://") else {}


def _merged_variables(base: list[Variable], patch: list[Variable]) -> list[Variable]:
    """The order decides what `$(NAME)` sees. A strategic merge puts a new entry in front."""
    names = {each.name for each in patch}
    positions = {each.name: index for index, each in enumerate(base)}
    merged, taken = [], 0
    for each in patch:
        end = max(taken, positions.get(each.name, 0))
        merged += [*(old for old in base[taken:end] if old.name not in names), each]
        taken = end
    return merged + [old for old in base[taken:] if old.name not in names]
