"""Gives each engine of a RayService the pod of the workers in which Ray would start it."""

from __future__ import annotations

from collections.abc import Iterator

import msgspec

from pytest_vllm_guard.deployment.container import Refusal
from pytest_vllm_guard.deployment.formats import controllers, ray_serve
from pytest_vllm_guard.deployment.formats import kubernetes_shapes as shapes
from pytest_vllm_guard.deployment.formats.documents import documents_in, shaped
from pytest_vllm_guard.deployment.formats.pod_resources import devices_of


class _Service(shapes.Fields):
    serve_config_v2: str = ""


class RayServices:
    def __init__(self, namespaces: shapes.Namespaces) -> None:
        self._namespaces = namespaces

    @staticmethod
    def owns(resource: shapes.Resource) -> bool:
        return resource.kind == "RayService"

    def pods_of(self, resource: shapes.Resource, place: str) -> Iterator[shapes.Pod | Refusal]:
        text = shaped(resource.spec or {}, _Service, place).serve_config_v2
        if "llm_config" not in text and "decode_config" not in text:  # a container may run vLLM
            yield from controllers.pods_of(resource, place)
        fields, ray = _node_of(resource, place)
        for config in documents_in(text, f"{place}, serveConfigV2", is_typed=True):
            for engine in ray_serve.engines_of(self._namespaces.use(config), place):
                if engine.refusal:
                    yield engine.refusal
                    continue
                spec = shaped(self._namespaces.use(fields), shapes.PodSpec, place)
                own = [shapes.Variable(k, _literal(v)) for k, v in engine.variables.items()]
                command = list(map(_literal, [*(engine.entrypoint or ()), *engine.arguments]))
                container = msgspec.structs.replace(
                    ray, command=command, args=[], env=ray.env + own, resources=shapes.Resources()
                )
                yield shapes.Pod(spec, [container], False, engine.notes, role=engine.name)


def _node_of(
    service: shapes.Resource, place: str
) -> tuple[dict[str, object], shapes.ContainerSpec]:
    """Returns the first pod that has GPUs, or else the last. Ray runs in its first container."""
    node: tuple[dict[str, object], shapes.ContainerSpec] = {}, shapes.ContainerSpec()
    for fields, *_ in controllers.pods_under(service.spec):
        for first in shaped(fields, shapes.PodSpec, place).containers[:1]:
            node = fields, shaped(first, shapes.ContainerSpec, place)
            if devices_of(node[1], {}):
                return node
    return node


def _literal(text: str) -> str:
    """Kubernetes never sees this text, so it must not seem to name a variable of the pod."""
    return text.replace("$", "$$")
