"""Finds the containers of a compose file."""

from __future__ import annotations

import os
from collections import ChainMap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.deployment import allotments, variable_files
from pytest_vllm_guard.deployment.container import Container, Refusal, Unknown
from pytest_vllm_guard.deployment.description import Allotment
from pytest_vllm_guard.deployment.formats import dockerfile
from pytest_vllm_guard.deployment.formats.documents import documents_in, shaped
from pytest_vllm_guard.deployment.formats.interpolation import interpolate, split
from pytest_vllm_guard.deployment.texts import text_of

_RENDER = "`docker compose config | vllm-guard check -`"
_Settings = dict[str, str | None] | list[str]


class _Build(msgspec.Struct):
    context: str = "."
    dockerfile: str = "Dockerfile"
    target: str = ""
    args: _Settings = []


class _VariableFile(msgspec.Struct):
    path: str
    required: str = "true"
    format: str = ""


class _Volume(msgspec.Struct):
    source: str = ""
    target: str = ""


class _Devices(msgspec.Struct):
    driver: str | None = None
    count: str | None = None
    device_ids: list[str] | None = None


class _Reservations(msgspec.Struct):
    devices: list[_Devices] | None = None


class _Resources(msgspec.Struct):
    reservations: _Reservations | None = None


class _Deploy(msgspec.Struct):
    resources: _Resources | None = None


class _Service(msgspec.Struct):
    image: str = ""
    build: str | _Build | None = None
    entrypoint: str | list[str] | None = None
    command: str | list[str] | None = None
    environment: _Settings = []
    env_file: str | list[str | _VariableFile] = []
    volumes: list[str | _Volume] = []
    working_dir: str = ""
    extends: Any = None
    deploy: _Deploy | None = None
    gpus: str | list[_Devices] = []
    devices: list[Any] = []
    privileged: str = "false"
    shm_size: str | None = None
    ipc: str = "private"
    tmpfs: str | list[str] = []
    volumes_from: Any = None


class _Project(msgspec.Struct):
    services: dict[str, dict[str, Any]] = {}
    include: Any = None


def containers_in(text: str, name: str, folder: Path, unknown: Unknown) -> Iterator[Container]:
    context = _Context(folder, unknown)
    stem, suffix = os.path.splitext(Path(name).name)  # noqa: PTH122
    suffixes = (suffix, ".yaml", ".yml")
    found = (variable_files.first_file(f"{stem}.override{each}", [folder]) for each in suffixes)
    override = next(filter(None, found), None)
    overridden = _overridden_in(override) if override else set()
    for document in documents_in(text, name):
        project = shaped(document, _Project, name)
        for key, given in project.services.items():
            place = f"{name} (service {key})"
            service = shaped(context.expanded(given), _Service, place)
            if service.extends:
                raise SetupError(f"{place} extends another service; merge them with {_RENDER}")
            container = context.container(service, place)
            container.place, container.name = place, key
            container.devices = _devices(service, container.variables)
            container.shared_memory = _shared_memory(service)
            if key in overridden:
                why = f"{override} changes {place}; merge them with {_RENDER}"
                container.refusal = Refusal(why, is_a_server="vllm" in str(given).lower())
            elif project.include or override:
                container.notes.append(f"Other compose files were left out; {_RENDER} has them.")
            yield container


def _overridden_in(path: Path) -> set[str]:
    """Compose merges this file unasked. Finds the services that would then run otherwise."""
    projects = (
        shaped(each, _Project, str(path)) for each in documents_in(text_of(path), str(path))
    )
    services = (each for project in projects for each in project.services.items())
    return {key for key, given in services if given.keys() & {*_Service.__struct_fields__}}


def _devices(service: _Service, variables: dict[str, str]) -> allotments.Devices | None:
    if service.privileged != "false" or service.gpus == "all" or "nvidia" in str(service.devices):
        return None
    resources = service.deploy.resources if service.deploy else None
    reserved = resources.reservations.devices if resources and resources.reservations else None
    requests = [*(reserved or ()), *(() if isinstance(service.gpus, str) else service.gpus)]
    if len(requests) != 1:
        return None if requests or service.gpus else allotments.devices_by_variable(variables)
    if ids := requests[0].device_ids:
        entries = ",".join(each.removeprefix("nvidia.com/gpu=") for each in ids)
        return allotments.listed_devices(entries.split(","), f"`device_ids: [{entries}]`")
    return allotments.counted_devices(requests[0].count or "", f"`count: {requests[0].count}`")


def _shared_memory(service: _Service) -> Allotment | None:
    mounts = [each if isinstance(each, str) else each.target for each in service.volumes]
    mounts += [service.tmpfs] if isinstance(service.tmpfs, str) else service.tmpfs
    is_shared = service.ipc not in ("private", "shareable") or service.volumes_from
    if is_shared or any(map(allotments.may_cover_shared_memory, mounts)):
        return None
    return allotments.shared_memory_of(service.shm_size, "shm_size")


class _Context:
    """Holds what the services of one project share: its folder and its variables."""

    def __init__(self, folder: Path, unknown: Unknown) -> None:
        self._folder, self._unknown = folder, unknown
        own: dict[str, str] = {}
        self._variables = ChainMap(dict(os.environ), own)
        if path := variable_files.first_file(".env", [folder]):
            self._read(path, own)

    def expanded(self, value: object) -> object:
        if isinstance(value, dict):
            return {key: self.expanded(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self.expanded, value))
        if isinstance(value, str):
            return interpolate(value, self._variables.get, self._unknown)
        return value

    def container(self, service: _Service, place: str) -> Container:
        container = self._built(service) or Container(place, image=service.image)
        if service.entrypoint is not None:
            container.entrypoint, container.arguments = _words(service.entrypoint, place), []
        if service.command is not None:
            container.arguments = _words(service.command, place)
        container.folder = service.working_dir or container.folder
        for each in [service.env_file] if isinstance(service.env_file, str) else service.env_file:
            file = _VariableFile(each) if isinstance(each, str) else each
            if path := variable_files.first_file(file.path, [self._folder]):
                self._read(path, container.variables, file.format == "raw")
            elif file.required.lower() == "false":
                container.notes.append(f"The optional {file.path} is not on this machine.")
            else:
                container.lack(file.path if "\0" not in file.path else "The file of env_file")
        container.variables |= self._settings(service.environment)
        for volume in service.volumes:
            bind = volume if isinstance(volume, str) else f"{volume.source}:{volume.target}"
            container.bind(bind, self._folder)
        return container

    def _built(self, service: _Service) -> Container | None:
        if service.build is None:
            return None
        build = _Build(service.build) if isinstance(service.build, str) else service.build
        context = self._folder / build.context
        if (path := variable_files.first_file(build.dockerfile, [context])) is None:
            container = Container("", image=service.image)
            container.lack(f"The {build.dockerfile}".replace("\0", ""))
            return container
        arguments = self._settings(build.args)
        return dockerfile.image_of(
            text_of(path), str(path), context, self._unknown, arguments, build.target
        )

    def _settings(self, given: _Settings) -> dict[str, str]:
        if isinstance(given, list):
            parts = (each.partition("=") for each in given)
            given = {name: value if equals else None for name, equals, value in parts}
        return {name: self._value(name, value) for name, value in given.items()}

    def _value(self, name: str, value: str | None) -> str:
        value = self._variables.get(name) if value is None else value
        return self._unknown(f"${name} is not set") if value is None else value

    def _read(self, path: Path, into: dict[str, str], is_raw: bool = False) -> None:
        known: Mapping[str, str] = ChainMap(self._variables, into)
        settings = variable_files.quoted_settings(
            path, lambda text: interpolate(text, known.get, self._unknown)
        )
        for name, value in variable_files.literal_settings(path) if is_raw else settings:
            into[name] = self._value(name, value)


def _words(command: str | list[str], place: str) -> list[str]:
    return split(command, place) if isinstance(command, str) else command
