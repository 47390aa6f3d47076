"""Builds the pods of Dynamo's workers, as its operator does."""

# ruff: noqa: RUF012  # msgspec copies an empty default
from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from pytest_vllm_guard.deployment.formats import kubernetes_shapes as shapes
from pytest_vllm_guard.deployment.formats.documents import shaped
from pytest_vllm_guard.deployment.formats.pod_resources import devices_of
from pytest_vllm_guard.deployment.formats.strategic_merge import merged

_GRAPH, _COMPONENT, _MAIN = "DynamoGraphDeployment", "DynamoComponentDeployment", "main"
_WITH_NO_ENGINE = ("frontend", "planner", "epp")
_EXECUTOR = "nvidia.com/vllm-distributed-executor-backend"


class _Template(shapes.Fields):
    spec: dict[str, Any] = {}


class _Component(shapes.Fields):
    """The API v1beta1 has the first group of fields, and v1alpha1 has the second."""

    multinode: dict[str, Any] = {}

    name: str = ""
    type: str = ""
    pod_template: _Template | None = None
    shared_memory_size: str = ""

    component_type: str = ""
    extra_pod_spec: dict[str, Any] = {}
    shared_memory: dict[str, str] = {}
    resources: shapes.Resources | None = None
    envs: list[Any] = []
    env_from_secret: str = ""


class _Graph(shapes.Fields):
    components: list[_Component] = []
    env: list[Any] = []

    services: dict[str, _Component] = {}
    envs: list[Any] = []


class Dynamo:
    def __init__(self, namespaces: shapes.Namespaces) -> None:
        self._namespaces = namespaces

    @staticmethod
    def owns(resource: shapes.Resource) -> bool:
        return resource.kind in (_GRAPH, _COMPONENT)

    def pods_of(self, resource: shapes.Resource, place: str) -> Iterator[shapes.Pod]:
        spec = resource.spec or {}
        graph = shaped(spec if resource.kind == _GRAPH else {"components": [spec]}, _Graph, place)
        annotations = resource.metadata.annotations
        uses_ray = isinstance(annotations, dict) and annotations.get(_EXECUTOR) == "ray"
        for name, each in [*graph.services.items(), *((it.name, it) for it in graph.components)]:
            if (each.type or each.component_type) in _WITH_NO_ENGINE:
                continue
            pod = _pod_of(each, self._namespaces.use(graph.env + graph.envs), place)
            pod.role, nodes = name, shapes.count_in(each.multinode.get("nodeCount")) or 1
            if nodes > 1 and pod.containers:
                pod.added_arguments = _across_nodes(pod.containers[0], nodes, uses_ray)
                pod.notes.append(f"Of its {nodes} nodes, the first was read.")
            yield pod


def _pod_of(component: _Component, of_the_graph: list[Any], place: str) -> shapes.Pod:
    main: dict[str, Any] = {"name": _MAIN, "command": ["/bin/sh", "-c"]}
    # Unlike a patch, the operator keeps the graph's variables in front.
    main["env"] = of_the_graph + component.envs
    if component.env_from_secret:
        main["envFrom"] = [{"secretRef": {"name": component.env_from_secret}}]
    if asked := component.resources:
        count = ((asked.requests or {}) | (asked.limits or {})).get("gpu")
        main["resources"] = {"limits": {"nvidia.com/gpu": count or "0"}}
    size = component.shared_memory_size or component.shared_memory.get("size") or "8Gi"
    is_off = size == "0" or shapes.is_true(component.shared_memory.get("disabled"))
    base = {"containers": [main]} if is_off else shapes.with_shared_memory(main, size)
    own = component.pod_template.spec if component.pod_template else component.extra_pod_spec
    if isinstance(older := own.get("mainContainer"), dict):
        own = own | {"containers": [older | {"name": _MAIN}]}
    spec = shaped(merged(base, own), shapes.PodSpec, place)
    containers = (shaped(each, shapes.ContainerSpec, place) for each in spec.containers)
    return shapes.Pod(spec, [each for each in containers if each.name == _MAIN])


def _across_nodes(main: shapes.ContainerSpec, nodes: int, uses_ray: bool) -> list[str]:
    """The operator reads the sizes from the words as they are written, before any shell does."""
    words = [word for each in main.args for word in each.replace("=", " ").split()]
    following = dict(itertools.pairwise(words))
    tensor, pipeline, data = (
        shapes.count_in(following.get(f"--{kind}-parallel-size")) or 1
        for kind in ("tensor", "pipeline", "data")
    )
    devices, replica = devices_of(main, {}), tensor * pipeline
    if not devices or replica * data <= (gpus := devices.allotment.size):
        return []
    if replica > gpus:
        return [f"--distributed-executor-backend={'ray' if uses_ray else 'mp'}"] + (
            [] if uses_ray else [f"--nnodes={nodes}", "--node-rank=0"]
        )
    local = f"--data-parallel-size-local={gpus // replica}"
    return ["--data-parallel-hybrid-lb", local, "--data-parallel-start-rank=0"]
