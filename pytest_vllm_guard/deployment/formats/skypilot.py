"""Reads the `run` script of each task of SkyPilot, with the variables that SkyPilot gives it."""

# msgspec copies an empty default
from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from pytest_vllm_guard.deployment.allotments import Devices
from pytest_vllm_guard.deployment.container import Container, Unknown
from pytest_vllm_guard.deployment.description import Allotment
from pytest_vllm_guard.deployment.formats.documents import documents_in, shaped
from pytest_vllm_guard.deployment.formats.kubernetes_shapes import count_in

_GPUS, _WORKDIR = "SKYPILOT_NUM_GPUS_PER_NODE", "/root/sky_workdir"
_PIN = re.compile(
    r"(?<![\w.-])vllm(?:\[[\w,-]{1,99}\])?==(\d+\.\d+\.\d+(?:\.?[a-z]*\d+)?)(?![\w.*])"
)


class _Resources(msgspec.Struct):
    accelerators: str | list[str] | dict[str, str | None] | None = None
    image_id: Any = None
    any_of: list[_Resources] = []
    ordered: list[_Resources] = []


class _Task(msgspec.Struct):
    name: str = ""
    run: str = ""
    setup: str = ""
    envs: dict[str, str | None] = {}
    secrets: dict[str, Any] | list[str] = {}
    num_nodes: str = "1"
    resources: _Resources = msgspec.field(default_factory=_Resources)
    workdir: Any = None
    file_mounts: dict[str, Any] = {}


def containers_in(text: str, name: str, _: Path, unknown: Unknown) -> Iterator[Container]:
    for task in (shaped(each, _Task, name) for each in documents_in(text, name)):
        if task.run:
            yield _container_of(task, f"{name} (task {task.name})" if task.name else name, unknown)


def _container_of(task: _Task, place: str, unknown: Unknown) -> Container:
    container = Container(place, task.name, entrypoint=["bash", "-c", task.run], folder=_WORKDIR)
    if isinstance(image := task.resources.image_id, str) and image.startswith("docker:"):
        container.image = image.removeprefix("docker:")
    container.release = "".join(_PIN.findall(re.sub(r"#.*", "", task.setup))[-1:])
    container.release = re.sub(r"\.?post", ".post", container.release)
    for target, source in (task.file_mounts | {_WORKDIR: task.workdir}).items():
        if isinstance(source, str) and "://" not in source:
            container.mount(source, target, Path.cwd())
    nodes, counts = count_in(task.num_nodes) or 1, list(_gpu_counts(task.resources))
    ours = {
        "SKYPILOT_NODE_RANK": "0",
        "SKYPILOT_NUM_NODES": str(nodes),
        _GPUS: os.environ.get(_GPUS) or str(counts[0] if counts else 0),
    }
    container.own_variables = set(ours)
    container.variables = ours | {
        name: unknown(f"the task gives ${name} no value") if value is None else value
        for name, value in task.envs.items()
    }
    container.variables |= {name: unknown(f"${name} is a secret") for name in task.secrets}
    if counts:  # under Ray, a command need not say that it spans nodes
        source = "`accelerators`" + (f", on {nodes} nodes," if nodes > 1 else "")
        container.devices = Devices(Allotment(max(counts) * nodes, source))
    if len(set(counts)) > 1 and _GPUS in task.run:
        container.notes.append(
            f"Its accelerators differ in number, and ${_GPUS} was taken to be {ours[_GPUS]}. To "
            "judge another, export that variable here."
        )
    if nodes > 1:
        container.notes.append(f"Of its {nodes} nodes, the first was read.")
    return container


def _gpu_counts(resources: _Resources) -> Iterator[int]:
    """A task may offer several choices, each as `H100:8`, as `H100: 8` or with no count."""
    asked = resources.accelerators or []
    if isinstance(asked, dict):
        asked = [f"{name}:{count}" if count else name for name, count in asked.items()]
    for each in [asked] if isinstance(asked, str) else asked:
        yield count_in(each.rpartition(":")[2].strip("+ ") if ":" in each else None) or 1
    for choice in resources.any_of + resources.ordered:
        yield from _gpu_counts(choice)
