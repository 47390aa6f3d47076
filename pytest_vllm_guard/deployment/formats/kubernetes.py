"""Finds the containers of Kubernetes manifests, whichever kind of workload holds them."""

# ruff: noqa: RUF012  # msgspec copies an empty default
from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.deployment.container import Container, Refusal, Unknown
from pytest_vllm_guard.deployment.formats import controllers, pod_resources
from pytest_vllm_guard.deployment.formats import kubernetes_shapes as shapes
from pytest_vllm_guard.deployment.formats.detection import helm_error
from pytest_vllm_guard.deployment.formats.documents import documents_in, shaped
from pytest_vllm_guard.deployment.formats.dynamo import Dynamo
from pytest_vllm_guard.deployment.formats.kserve import KServe
from pytest_vllm_guard.deployment.formats.kserve_llm import LLMServices
from pytest_vllm_guard.deployment.formats.kuberay import RayServices
from pytest_vllm_guard.deployment.limits import limit_length

_REFERENCE = re.compile(r"\$\$|\$\(([A-Za-z_][\w.-]*)\)")
_IN_THE_INPUT = "in the input"


class _Data(shapes.Fields):
    data: dict[str, str | None] = {}
    string_data: dict[str, str | None] = {}


class _Service(shapes.Fields):
    type: str = ""
    ports: list[dict[str, Any]] = []
    cluster_ip: str = msgspec.field(default="", name="clusterIP")


def containers_in(text: str, name: str, _: Path, unknown: Unknown) -> Iterator[Container]:
    documents = [each for document in documents_in(text, name) for each in _unlisted(document)]
    resources = [shaped(each, shapes.Resource, name) for each in documents]
    if any(each.kind in ("HelmRelease", "HelmChart") for each in resources[:1]):
        raise helm_error(name, "names a Helm chart, and only the chart knows its values")
    namespaces = shapes.Namespaces(resources, name)
    near = _Neighbours(namespaces, name, unknown)
    platforms = (
        KServe(namespaces, name, unknown),
        LLMServices(namespaces, unknown),
        Dynamo(namespaces),
        RayServices(namespaces),
    )
    for resource in resources:
        if resource.kind == "Kustomization":
            remedy = "render it with `kubectl kustomize FOLDER | vllm-guard check -`"
            raise SetupError(f"{name} is a kustomization; {remedy}")
        place, owner = f"{name} ({resource})", resource.metadata.name
        near.namespace = resource.metadata.namespace
        owning = (each.pods_of for each in platforms if each.owns(resource))
        for pod in next(owning, controllers.pods_of)(resource, place):
            if isinstance(pod, Refusal):
                yield Container(place, owner, refusal=pod)
                continue
            for given in pod.containers:
                part = pod.role or f"container {given.name or 'with no name'}"
                inner, label = f"{name} ({resource}, {part})", f"{owner}/{pod.role or given.name}"
                container = Container(inner, label, given.image, downloads=pod.downloads)
                container.notes = [*pod.notes, *pod_resources.notes_on_other_makers(given)]
                container.variables, container.own_variables = {**pod.variables}, {*pod.variables}
                container.added_arguments, container.missing = pod.added_arguments, {**pod.missing}
                near.fill(container, given, pod)
                container.devices = pod_resources.devices_of(given, container.variables)
                container.shared_memory = pod_resources.shared_memory_of(given, pod)
                yield container


def _unlisted(document: dict[str, Any]) -> list[dict[str, Any]]:
    items = document.get("items")
    if str(document.get("kind")).endswith("List") and isinstance(items, list):
        return [each for each in items if isinstance(each, dict)]
    return [document]


class _Neighbours:
    """Looks up the ConfigMaps, Secrets and Services that a pod sees. A Secret is never decoded."""

    def __init__(self, namespaces: shapes.Namespaces, name: str, unknown: Unknown) -> None:
        self.namespace: str | None = None
        self._namespaces, self._name, self._unknown = namespaces, name, unknown
        self._read: dict[int, dict[str, str]] = {}

    def fill(self, container: Container, given: shapes.ContainerSpec, pod: shapes.Pod) -> None:
        for source in given.env_from:
            self._take_all(container, source)
        if pod.is_as_written and shapes.is_true(pod.spec.enable_service_links):
            self._link_service(container, given)
        for each in given.env:
            value = self._expand(each.value or "", container)
            if each.value_from:
                value = self._value_from(each.name, each.value_from, container)
            container.variables[each.name] = value
        container.entrypoint = [self._expand(each, container) for each in given.command] or None
        container.arguments = [self._expand(each, container) for each in given.args]
        container.folder = given.working_dir
        for mount in given.volume_mounts:
            if mount.name in pod.volumes:
                self._mount(container, mount, pod.volumes[mount.name])

    def _link_service(self, container: Container, given: shapes.ContainerSpec) -> None:
        """Kubernetes sets NAME_PORT to the address of each Service. vLLM reads VLLM_PORT."""
        is_set = "VLLM_PORT" in {*container.variables, *(each.name for each in given.env)}
        found = self._namespaces.find("Service", "vllm", self.namespace)
        if not found or found.api_version != "v1" or is_set or container.missing:
            return
        service = shaped(
            self._namespaces.use(found.spec or {}), _Service, f"{self._name} ({found})"
        )
        if service.cluster_ip != "None" and service.type != "ExternalName" and service.ports:
            address = f"{service.cluster_ip or 'CLUSTER-IP'}:{service.ports[0].get('port')}"
            container.variables["VLLM_PORT"] = f"tcp://{address}"
            container.notes.append(
                "Kubernetes sets VLLM_PORT to the address of the Service vllm. To prevent that, "
                "rename the Service, or give the pod `enableServiceLinks: false`."
            )

    def _data(self, kind: str, name: str) -> dict[str, str] | None:
        if (found := self._namespaces.find(kind, name, self.namespace)) is None:
            return None
        if id(found) not in self._read:
            fields = {"data": found.data, "stringData": found.string_data}
            both = shaped(fields, _Data, f"{self._name} ({found})")
            self._read[id(found)] = {k: v or "" for k, v in (both.data | both.string_data).items()}
        return self._read[id(found)]

    def _take_all(self, container: Container, source: shapes.VariablesSource) -> None:
        kind = "ConfigMap" if source.config_map_ref else "Secret"
        name = (source.config_map_ref or source.secret_ref or shapes.Reference()).name
        data = self._data(kind, name)
        if data is None and kind == "Secret":  # it is hardly ever kept beside the workload
            container.notes.append(f"The variables of the Secret {name} are not known.")
        elif data is None:
            container.lack(f"ConfigMap {name}", _IN_THE_INPUT)
        for key, text in self._namespaces.use(data or {}).items():
            hidden = self._unknown(f"${key} is in the Secret {name}") if kind == "Secret" else None
            container.variables[source.prefix + key] = hidden or text

    def _value_from(self, name: str, source: shapes.ValueSource, container: Container) -> str:
        if reference := source.config_map_key_ref:
            data = self._data("ConfigMap", reference.name) or {}
            if reference.key in data:
                return data[reference.key]
            lack = f"the key {reference.key} of ConfigMap {reference.name} is not {_IN_THE_INPUT}"
            if name.startswith("VLLM_") and name not in os.environ:
                container.missing[name] = f"Its value is not known, as {lack}."
            return self._unknown(lack)
        if source.secret_key_ref:
            return self._unknown(f"${name} is in the Secret {source.secret_key_ref.name}")
        return self._unknown(f"only the running pod knows ${name}")

    def _expand(self, text: str, container: Container) -> str:
        length = len(text)

        def value_of(reference: re.Match[str]) -> str:
            nonlocal length
            if not (name := reference[1]):
                return "$"
            value = container.variables.get(name)
            if value is None and not name.isupper():  # such as a shell's $(hostname)
                return reference[0]
            container.own_variables.add(name)
            if (value is None or "\0" in value) and name in os.environ:
                container.notes.append(f"${name} was taken from this shell.")
                value = os.environ[name]
            length += len(value or "")
            limit_length(length)
            # An operator may add variables to the pod, so it need not be a mistake.
            return self._unknown(f"the manifest does not set $({name})") if value is None else value

        return _REFERENCE.sub(value_of, text)

    def _mount(self, container: Container, mount: shapes.Mount, volume: shapes.Volume) -> None:
        if volume.host_path:
            source = posixpath.join(volume.host_path.get("path", ""), mount.sub_path or "")
            container.mount(source, mount.mount_path, "/")
        if not volume.config_map:
            return
        data = self._data("ConfigMap", volume.config_map.name) or {}
        items = volume.config_map.items or [{"path": key, "key": key} for key in data]
        for each in self._namespaces.use(items):
            path, key = each.get("path", ""), each.get("key", "")
            if key in data and mount.sub_path in (None, "", path):
                target = posixpath.join(mount.mount_path, "" if mount.sub_path else path)
                container.files[posixpath.normpath(target)] = data[key]
