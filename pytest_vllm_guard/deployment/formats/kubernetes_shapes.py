"""Describes the fields of Kubernetes' objects that decide what a container runs, and with what."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from pytest_vllm_guard.deployment.limits import OF_MANIFESTS

_Shared = TypeVar("_Shared")


class Fields(msgspec.Struct, rename="camel"):
    """Kubernetes writes its names in camel case."""


class Reference(Fields):
    name: str = ""
    key: str = ""
    items: list[dict[str, str]] | None = None


class ValueSource(Fields):
    config_map_key_ref: Reference | None = None
    secret_key_ref: Reference | None = None


class Variable(Fields):
    name: str
    value: str | None = None
    value_from: ValueSource | None = None


class VariablesSource(Fields):
    prefix: str = ""
    config_map_ref: Reference | None = None
    secret_ref: Reference | None = None


class Mount(Fields):
    name: str
    mount_path: str
    sub_path: str | None = None


class Volume(Fields):
    name: str
    config_map: Reference | None = None
    host_path: dict[str, str] | None = None
    empty_dir: dict[str, str | None] | None = None


class Resources(Fields):
    limits: dict[str, Any] | None = None
    requests: dict[str, Any] | None = None
    claims: Any = None


class ContainerSpec(Fields):
    name: str = ""
    image: str = ""
    command: list[str] = []
    args: list[str] = []
    working_dir: str = ""
    env: list[Variable] = []
    env_from: list[VariablesSource] = []
    volume_mounts: list[Mount] = []
    resources: Resources = msgspec.field(default_factory=Resources)
    security_context: dict[str, Any] = {}


class PodSpec(Fields):
    containers: list[dict[str, Any]] = []
    volumes: list[Volume] = []
    host_ipc: str = msgspec.field(default="", name="hostIPC")
    enable_service_links: str = "true"


class Metadata(Fields):
    name: str = ""
    namespace: str | None = None
    labels: Any = None
    annotations: Any = None


class Resource(Fields):
    api_version: str = ""
    kind: str = ""
    metadata: Metadata = msgspec.field(default_factory=Metadata)
    spec: Any = None
    data: Any = None
    string_data: Any = None

    def __str__(self) -> str:
        return f"{self.kind} {self.metadata.name}".strip()


@dataclass
class Pod:
    """Describes a pod as its controller would make it."""

    spec: PodSpec
    containers: list[ContainerSpec]
    is_as_written: bool = True
    """Its controller is known to add no volume and no variable."""
    notes: list[str] = field(default_factory=list)
    downloads: dict[str, str] = field(default_factory=dict)
    """An init container fetches each of these models from the hub, to its path."""
    role: str = ""
    """This tells it from the other pods of its resource."""
    variables: dict[str, str] = field(default_factory=dict)
    """Its controller sets these in each container, in front of the container's own."""
    added_arguments: list[str] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)

    @functools.cached_property
    def volumes(self) -> dict[str, Volume]:
        return {each.name: each for each in self.spec.volumes}


class Namespaces:
    """Finds resources by kind and name. One with no namespace may go into any."""

    def __init__(self, resources: list[Resource], name: str) -> None:
        self._name, self._used = name, 0
        self._named: dict[tuple[str, str], dict[str | None, Resource]] = {}
        self._of_kind: dict[str, list[Resource]] = {}
        for each in resources:  # a later document replaces an earlier one
            key = each.kind, each.metadata.name
            self._named.setdefault(key, {})[each.metadata.namespace] = each
            self._of_kind.setdefault(each.kind, []).append(each)

    def find(self, kind: str, name: str, namespace: str | None) -> Resource | None:
        found = self._named.get((kind, name), {})
        anywhere = next(iter(found.values()), None) if namespace is None else None
        return found.get(namespace) or found.get(None) or anywhere

    def of_kind(self, kind: str) -> list[Resource]:
        return self._of_kind.get(kind, [])

    def use(self, shared: _Shared) -> _Shared:
        """What many pods share counts against the limit once for each, as an alias does."""
        waiting: list[object] = [shared]
        while waiting:
            self._used += 1
            if isinstance(value := waiting.pop(), dict | list):
                waiting += value.values() if isinstance(value, dict) else value
        OF_MANIFESTS.apply(f"{self._name}, with what its pods share written out,", self._used, 0)
        return shared


def with_shared_memory(container: dict[str, Any], size: str | None = None) -> dict[str, Any]:
    """Returns the fields of a pod that has this container, and memory at /dev/shm."""
    name = "dshm"  # a service of KServe's changes the size by this name
    mounts = {"volumeMounts": [{"name": name, "mountPath": "/dev/shm"}]}
    volume = {"name": name, "emptyDir": {"medium": "Memory", "sizeLimit": size}}
    return {"containers": [container | mounts], "volumes": [volume]}


def count_in(value: object) -> int | None:
    return int(str(value)) if re.fullmatch(r"[0-9]{1,6}", str(value)) else None


def is_true(value: object) -> bool:
    return str(value).lower() in ("true", "yes", "on")
