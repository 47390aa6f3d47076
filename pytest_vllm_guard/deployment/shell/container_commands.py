"""Reads the options of `docker run`, `apptainer exec` and their like."""

from __future__ import annotations

import csv
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.deployment import allotments, variable_files
from pytest_vllm_guard.deployment.container import VLLMS_IMAGE, Container
from pytest_vllm_guard.deployment.description import Allotment
from pytest_vllm_guard.deployment.shell.variables import Variables, is_known

_DOCKER = re.compile(r"(\S*/)?(nvidia-docker|docker|podman|nerdctl) (container )?run ")
_APPTAINER = re.compile(r"(\S*/)?(apptainer|singularity) (-\S+ )*(exec|run) ")
_DOCKERS_SWITCHES = re.compile(
    r"-[diqtP]|--(detach|disable-content-trust|env-host|http-proxy|init|interactive|no-healthcheck|"
    r"no-hosts|oom-kill-disable|privileged|publish-all|quiet|read-only|replace|rmi?|sig-proxy|"
    r"tls-verify|tty|use-api-socket)"
)
_APPTAINERS_SWITCHES = re.compile(
    r"(?!(-[BHSWo]|--(app|bind|cpus|cwd|device|dns|env|env-file|home|hostname|memory|mount|network|"
    r"network-args|no-mount|overlay|pwd|scratch|security|workdir))$).*"
)
_FOR_APPTAINER = re.compile(r"(?:APPTAINER|SINGULARITY)ENV_(\w+)")
_UNKNOWN_OPTION = "An option of the container is not known, and was left out."


class _Options(list[tuple[str, str]]):
    """Each has a flag and its value, in the order in which they were given."""

    def values(self, *flags: str) -> list[str]:
        return [value for flag, value in self if flag in flags]

    def last(self, *flags: str, default: str = "") -> str:
        return [default, *self.values(*flags)][-1]


def container_of(
    words: Sequence[str], variables: Variables, folders: Sequence[str | Path]
) -> Container | None:
    """Relative paths start at the first of the folders, and files are sought in all of them."""
    head = " ".join(words[:5]) + " "
    if not (command := _DOCKER.match(head) or _APPTAINER.match(head)):
        return None
    container = Container(variables.place)
    switches = _DOCKERS_SWITCHES if command.re is _DOCKER else _APPTAINERS_SWITCHES
    options = _take_options(list(words[command[0].count(" ") :]), switches, container)
    if command.re is _DOCKER:
        _apply_dockers(options, container, variables, folders)
        if _UNKNOWN_OPTION not in container.notes and all(is_known(flag) for flag, _ in options):
            container.devices = _devices(options, container, is_podman=command[2] == "podman")
            container.shared_memory = _shared_memory(options)
    else:
        container.entrypoint = [] if command[4] == "exec" else None
        _apply_apptainers(options, container, variables, folders)
    return container


def _take_options(words: list[str], switches: re.Pattern[str], container: Container) -> _Options:
    options = _Options()
    image = next((word for word in words if VLLMS_IMAGE.search(word) and "=" not in word), None)
    words.reverse()
    while words:
        word = words.pop()
        if not word.startswith("-"):
            if image in words and not is_known(word):
                container.notes.append(_UNKNOWN_OPTION)
                continue
            container.image, container.arguments = word, words[::-1]
            break
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
        elif switches.fullmatch(flag := word[:2]):
            words += [f"-{word[2:]}"] if word[2:3].isalpha() else []  # as in -it
            equals, value = "", ""
        else:
            equals, value = word[2:], word[2:].removeprefix("=")
        if not (equals or switches.fullmatch(flag)) and words and words[-1] != image:
            value = words.pop()
        options.append((flag, value))
    return options


def _apply_dockers(
    options: _Options, container: Container, variables: Variables, folders: Sequence[str | Path]
) -> None:
    settings: list[variable_files.Setting] = []
    for path in _variable_files(options, container, folders):
        settings += variable_files.literal_settings(path)
    if quoted := [name for name, text in settings if text and text[0] in "\"'"]:
        container.notes.append(f"Docker keeps the quotes of {', '.join(quoted)} from --env-file.")
    for value in options.values("-e", "--env"):
        name, equals, text = value.partition("=")
        settings.append((name, text if equals else None))
    for volume in options.values("-v", "--volume"):
        container.bind(volume, folders[0])
    if entrypoints := options.values("--entrypoint"):
        container.entrypoint = _entrypoint(entrypoints[-1])
    container.name, container.folder = options.last("--name"), options.last("-w", "--workdir")
    container.inherits_variables = bool(options.values("--env-host"))
    _mount(options, container, folders[0])
    _set(settings, container, variables)


def _devices(options: _Options, container: Container, is_podman: bool) -> allotments.Devices | None:
    """--gpus replaces the container's own NVIDIA_VISIBLE_DEVICES."""
    nodes, requests = options.values("--device"), options.values("--gpus")
    named = [each.partition("=")[2] for each in nodes if each.startswith("nvidia.com/gpu=")]
    is_by_hand = any(re.match(r"/dev/nvidia\d", each) or not is_known(each) for each in nodes)
    if is_by_hand or options.last("--privileged", default="false") != "false" or len(requests) > 1:
        return None
    if is_podman or (named and not requests):  # Podman's --gpus names a device
        named += [each.strip('"').removeprefix("device=") for each in requests]
        requests = []
    if named:
        return None if requests else allotments.listed_devices(named, "the container's --device")
    if not requests:
        return allotments.devices_by_variable(container.variables)
    if not is_known(requests[0]) or "\n" in requests[0] or "\r" in requests[0]:
        return None
    source = f"--gpus {requests[0]}"
    parts = (each.partition("=") for each in next(csv.reader([requests[0][:10_000]]), ()))
    fields = {key if equals else "count": text if equals else key for key, equals, text in parts}
    if "device" in fields and "count" in fields:
        raise SetupError(
            f"{container.place} has {source}, which Docker refuses as both a device and a count; "
            """put the list in two pairs of quotes, as in --gpus '"device=0,1"'"""
        )
    if "device" in fields:
        return allotments.listed_devices(fields["device"].split(","), source)
    return allotments.counted_devices(fields.get("count", ""), source)


def _shared_memory(options: _Options) -> Allotment | None:
    mounts = options.values("-v", "--volume", "--mount", "--tmpfs")
    is_shared = options.last("--ipc", default="private") not in ("private", "shareable")
    if is_shared or options.values("--pod", "--volumes-from"):
        return None
    if any(map(allotments.may_cover_shared_memory, mounts)):
        return None
    return allotments.shared_memory_of(dict(options).get("--shm-size"), "--shm-size")


def _apply_apptainers(
    options: _Options, container: Container, variables: Variables, folders: Sequence[str | Path]
) -> None:
    clean = ("-e", "--cleanenv", "-C", "--containall", "--compat")
    container.inherits_variables = not options.values(*clean)
    settings: list[variable_files.Setting] = []
    for name in sorted({*variables.table, *os.environ}):
        if (inner := _FOR_APPTAINER.fullmatch(name)) and variables[name].is_exported:
            settings.append((inner[1], variables.exported(name, container.notes)))
    for path in _variable_files(options, container, folders):
        settings += variable_files.quoted_settings(path)
    names = ("APPTAINER_BIND", "APPTAINER_BINDPATH", "SINGULARITY_BIND", "SINGULARITY_BINDPATH")
    binds = [variables.exported(name, container.notes) or "" for name in names]
    for value in options.values("--env"):
        pairs = (each.partition("=") for each in re.split(r",(?=\w+=)", value))
        settings += [(name, text) for name, _, text in pairs]
    container.folder = options.last("--pwd", "--cwd")
    for bind in ",".join([*binds, *options.values("-B", "--bind")]).split(","):
        container.bind(bind if bind.startswith(("/", "~")) else f"./{bind}", folders[0])
    _mount(options, container, folders[0])
    _set(settings, container, variables)


def _entrypoint(value: str) -> list[str]:
    try:
        return [str(each) for each in json.loads(value)] if value[:2] == '["' else value.split("\n")
    except ValueError:  # only Podman takes a list
        return [value]


def _variable_files(
    options: _Options, container: Container, folders: Sequence[str | Path]
) -> list[Path]:
    paths = []
    for name in options.values("--env-file"):
        if path := variable_files.first_file(name, folders):
            paths.append(path)
        else:
            container.lack(name if is_known(name) else "The file of --env-file")
    return paths


def _mount(options: _Options, container: Container, folder: str | Path) -> None:
    for value in options.values("--mount"):
        given = {key: text for key, _, text in (each.partition("=") for each in value.split(","))}
        source = given.get("source") or given.get("src")
        target = given.get("target") or given.get("destination") or given.get("dst")
        if source and target and given.get("type") == "bind" and is_known(value):
            container.mount(source, target, folder)


def _set(
    settings: list[variable_files.Setting], container: Container, variables: Variables
) -> None:
    for name, text in settings:
        if not is_known(name):
            container.notes.append("The name of a variable is not known, and it was left out.")
        elif (value := variables.exported(name, container.notes) if text is None else text) is None:
            container.notes.append(f"{name} is passed to the container, and is not set here.")
        else:
            container.variables[name] = value
