"""Reads how many GPUs and how much /dev/shm a pod's container gets."""

from __future__ import annotations

import posixpath
import re

from pytest_vllm_guard.deployment.allotments import DEFAULT_SHARED_MEMORY, Devices
from pytest_vllm_guard.deployment.description import Allotment
from pytest_vllm_guard.deployment.formats.kubernetes_shapes import ContainerSpec, Pod, is_true

_GPU = re.compile(r"nvidia\.com/(gpu|mig-)\S*")
_OF_ANOTHER_MAKER = re.compile(r"amd\.com/gpu|(gpu\.intel\.com|habana\.ai)/.*|.*/(tpu|neuron\w*)")
_QUANTITY = re.compile(r"(\d{1,18}(?:\.\d+)?)(?:([kKMGTP])(i?))?")


def devices_of(given: ContainerSpec, variables: dict[str, str]) -> Devices | None:
    """A container that asks for none, or that steps round the device plugin, may see them all."""
    resources = given.resources
    is_privileged = is_true(given.security_context.get("privileged"))
    if is_privileged or resources.claims or "NVIDIA_VISIBLE_DEVICES" in variables:
        return None
    asked = (resources.requests or {}) | (resources.limits or {})
    gpus = {name: str(count) for name, count in asked.items() if _GPU.fullmatch(name)}
    gpus = {name: count for name, count in gpus.items() if not name.endswith(("mem", "cores"))}
    if not all(re.fullmatch(r"\d{1,4}", count) for count in gpus.values()):
        return None
    source = " and ".join(f"`{name}: {count}`" for name, count in gpus.items())
    total = sum(map(int, gpus.values()))
    return Devices(Allotment(total, f"the pod's {source}")) if total else None


def shared_memory_of(given: ContainerSpec, pod: Pod) -> Allotment | None:
    mounts = {posixpath.normpath(each.mount_path): each.name for each in given.volume_mounts}
    if (name := mounts.get("/dev/shm")) is None:
        if is_true(pod.spec.host_ipc) or "/dev" in mounts or not pod.is_as_written:
            return None
        return Allotment(DEFAULT_SHARED_MEMORY, "a pod with no volume there")
    volume = pod.volumes.get(name)
    folder = (volume.empty_dir if volume else None) or {}
    if folder.get("medium") != "Memory" or not (size := bytes_in(folder.get("sizeLimit") or "")):
        return None
    return Allotment(size, f"a pod with `sizeLimit: {folder['sizeLimit']}` there")


def bytes_in(quantity: str) -> int | None:
    if not (parts := _QUANTITY.fullmatch(quantity)):
        return None
    unit = (1024 if parts[3] else 1000) ** " KMGTP".index((parts[2] or " ").upper())
    return int(float(parts[1]) * unit)


def notes_on_other_makers(given: ContainerSpec) -> list[str]:
    asked = filter(_OF_ANOTHER_MAKER.fullmatch, given.resources.limits or ())
    return [f"It asks for {name}, and was judged on an NVIDIA GPU instead." for name in asked]
