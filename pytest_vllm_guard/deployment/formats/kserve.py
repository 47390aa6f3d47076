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
    Namespaces,
    Pod,
    PodSpec,
    Resource,
    Resources,
    is_true,
    with_shared_memory,
)
from pytest_vllm_guard.deployment.formats.strategic_merge import merged
from pytest_vllm_guard.deployment.front_ends import HUGGING_FACE_SERVER, MODELS

GROUP = "serving.kserve.io/"

_SERVICE, _RUNTIMES = "InferenceService", ("ServingRuntime", "ClusterServingRuntime")
_CONTAINER = "kserve-container"
_PLACEHOLDER = re.compile(r"\{\{-? *([^{}]{0,200}?) *-?\}\}")
_CHILD_NAME = re.compile(r"ChildName (\S+) `([\w-]*)`")
_OVER_RAY = [
    "--tensor-parallel-size=$(TENSOR_PARALLEL_SIZE)",
    "--pipeline-parallel-size=$(PIPELINE_PARALLEL_SIZE)",
    "--distributed-executor-backend=ray",
]
_OF_VLLM = ["vllm.entrypoints.openai.api_server", f"--model={MODELS}"]
# KServe installs these runtimes. Each has a format, may have workers, and runs a module.
_BUILT_IN = {
    ("huggingface", False): ("kserve-huggingfaceserver", [HUGGING_FACE_SERVER]),
    ("huggingface", True): (
        "kserve-huggingfaceserver-multinode",
        [HUGGING_FACE_SERVER, *_OVER_RAY],
    ),
    ("vLLM", False): ("kserve-vllmserver", [*_OF_VLLM, "--served-model-name={{.Name}}"]),
}


class _Format(Fields):
    name: str = ""
    auto_select: str = ""
    priority: str = ""


class _Model(ContainerSpec):
    model_format: _Format = msgspec.field(default_factory=_Format)
    runtime: str = ""
    runtime_version: str = ""
    storage_uri: str = ""


class _Workers(Fields):
    tensor_parallel_size: str = ""
    pipeline_parallel_size: str = ""


class _Predictor(PodSpec):
    model: dict[str, Any] | None = None
    worker_spec: _Workers | None = None


class _Service(Fields):
    predictor: dict[str, Any] = {}


class _Runtime(PodSpec):
    supported_model_formats: list[_Format] = []
    disabled: str = ""
    multi_model: str = ""
    worker_spec: _Workers | None = None


class KServe:
    def __init__(self, namespaces: Namespaces, name: str, unknown: Unknown) -> None:
        self._namespaces, self._unknown = namespaces, unknown
        self._by_format: dict[tuple[str, str, bool], list[tuple[int, Resource]]] = {}
        for each in filter(self.owns, [e for kind in _RUNTIMES for e in namespaces.of_kind(kind)]):
            runtime = shaped(each.spec or {}, _Runtime, f"{name} ({each})")
            if is_true(runtime.disabled) or is_true(runtime.multi_model):
                continue
            for form in filter(lambda it: is_true(it.auto_select), runtime.supported_model_formats):
                priority = int(form.priority[:9]) if form.priority.isdecimal() else 0
                key = each.kind, form.name, runtime.worker_spec is not None
                self._by_format.setdefault(key, []).append((priority, each))

    @staticmethod
    def owns(resource: Resource) -> bool:
        return resource.api_version.startswith(GROUP) and resource.kind in (_SERVICE, *_RUNTIMES)

    def pods_of(self, resource: Resource, place: str) -> Iterator[Pod | Refusal]:
        if resource.kind != _SERVICE:
            if not self._namespaces.of_kind(_SERVICE):
                text = f"{place} lacks the arguments that an InferenceService adds to it"
                yield Refusal(f"{text}; give both in one input")
            return
        fields = shaped(resource.spec or {}, _Service, place).predictor
        predictor = shaped(fields, _Predictor, place)
        may_be_vllm = "vllm" in str(resource.spec).lower()
        if not (predictor.model or predictor.containers):
            text = f"KServe builds the command of {place}, which is not read; {GIVE_THE_POD}"
            yield Refusal(text, is_a_server=may_be_vllm)
        elif predictor.model is None:
            yield _with_workers(_custom(predictor, place), predictor, _Runtime())
        else:
            model, spans_nodes = shaped(predictor.model, _Model, place), bool(predictor.worker_spec)
            found = self._runtimes_of(model, spans_nodes, resource.metadata.namespace)
            # Among runtimes of one priority, KServe goes by their age, which no manifest tells.
            if len(found) == 1:
                yield self._merged(found[0], resource, fields, place)
            else:
                text = f"{place} takes its command from a runtime that the input does not name or "
                text += "hold; set `runtime`, and add that ServingRuntime to the input, or "
                yield Refusal(text + GIVE_THE_POD, is_a_server=may_be_vllm)

    def _runtimes_of(self, model: _Model, has_workers: bool, space: str | None) -> list[Resource]:
        wanted = model.model_format.name, has_workers
        for kind in _RUNTIMES:
            if model.runtime:
                found = self._namespaces.find(kind, model.runtime, space)
                if found and self.owns(found):
                    return [found]
                continue
            offered = [
                (priority, each)
                for priority, each in self._namespaces.use(self._by_format.get((kind, *wanted), []))
                if space is None or each.metadata.namespace in (None, space)
            ]
            if offered:
                highest = max(priority for priority, _ in offered)
                return [each for priority, each in offered if priority == highest]
        name, words = _BUILT_IN.get(wanted, ("", []))
        return [_built_in(name, words)] if name and model.runtime in ("", name) else []

    def _merged(
        self, chosen: Resource, service: Resource, fields: dict[str, Any], place: str
    ) -> Pod | Refusal:
        runtime = shaped(self._namespaces.use(chosen.spec or {}), _Runtime, place)
        base = next((each for each in runtime.containers if each.get("name") == _CONTAINER), None)
        if base is None:
            text = f"{chosen}, the runtime of {place}, has no container {_CONTAINER}; name it so"
            return Refusal(text)
        predictor, own = shaped(fields, _Predictor, place), shaped(fields["model"], _Model, place)
        container = shaped(merged(base, fields["model"]), ContainerSpec, place)
        container.name, container.image = (
            _CONTAINER,
            _with_tag(container.image, own.runtime_version),
        )
        container.args = shaped(base, ContainerSpec, place).args + own.args
        fill_in(container, msgspec.to_builtins(service.metadata), self._unknown)
        host_ipc = predictor.host_ipc or runtime.host_ipc
        pod = Pod(PodSpec([], runtime.volumes + predictor.volumes, host_ipc, "false"), [container])
        pod.downloads = downloads_of(own.storage_uri)
        if not (own.runtime and chosen.api_version):
            pod.notes.append(
                f"{chosen} was taken as its runtime, though the cluster may have others."
            )
        return _with_workers(pod, predictor, runtime)


def fill_in(container: ContainerSpec, fields: object, unknown: Unknown) -> None:
    """Of Go's templates, we follow those that only name a field, such as `{{.Name}}`."""

    def value_of(placeholder: re.Match[str]) -> str:
        child = _CHILD_NAME.fullmatch(placeholder[1])
        value, (path, suffix) = fields, child.groups() if child else (placeholder[1], "")
        for name in path.removeprefix(".").split("."):
            keys = (name, name[:1].lower() + name[1:])
            value = next(filter(None, map(value.get, keys)), 0) if isinstance(value, dict) else 0
        is_known = isinstance(value, str) and len(value) < 1000
        return (
            f"{value}{suffix}" if is_known else unknown(f"KServe fills in {{{{{placeholder[1]}}}}}")
        )

    container.command = [_PLACEHOLDER.sub(value_of, each) for each in container.command]
    container.args = [_PLACEHOLDER.sub(value_of, each) for each in container.args]
    for each in container.env:
        each.value = each.value and _PLACEHOLDER.sub(value_of, each.value)


def downloads_of(uri: str) -> dict[str, str]:
    return {MODELS: uri.removeprefix("hf://")} if uri.startswith("hf://") else {}


def _built_in(name: str, words: list[str]) -> Resource:
    container = {"name": _CONTAINER, "image": name, "command": ["python", "-m", words[0]]}
    runtime = Resource(kind="KServe's own")
    runtime.metadata.name, runtime.spec = name, with_shared_memory(container | {"args": words[1:]})
    return runtime


def _custom(predictor: _Predictor, place: str) -> Pod:
    containers = [shaped(each, ContainerSpec, place) for each in predictor.containers]
    pod = Pod(PodSpec([], predictor.volumes, predictor.host_ipc, "false"), containers)
    for each in (each for container in containers for each in container.env):
        pod.downloads |= downloads_of(each.value or "") if each.name == "STORAGE_URI" else {}
    return pod


def _with_workers(pod: Pod, predictor: _Predictor, runtime: _Runtime) -> Pod:
    if (own := predictor.worker_spec) is None:
        return pod
    usual = runtime.worker_spec or _Workers()
    pod.variables = {
        "TENSOR_PARALLEL_SIZE": own.tensor_parallel_size or usual.tensor_parallel_size or "1",
        "PIPELINE_PARALLEL_SIZE": own.pipeline_parallel_size or usual.pipeline_parallel_size or "1",
        "MODEL_DIR": MODELS,
    }
    for each in pod.containers:  # its head has only some of the GPUs
        each.resources = Resources()
    return pod


def _with_tag(image: str, tag: str) -> str:
    return re.sub(r":[\w.-]*$", "", image) + f":{tag}" if tag and "@" not in image else image
