"""Works out which GPUs and how much /dev/shm a platform gives a server.

An allotment is an upper bound. Where the input allows a larger one, there is none.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_vllm_guard.deployment.description import Allotment, ServeCommand

DEFAULT_SHARED_MEMORY = 64 << 20
"""Docker, Podman, containerd and CRI-O give a container this many bytes of /dev/shm."""

_DOCKERS_SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?) ?([kmgtp]?)i?b?", re.IGNORECASE)


@dataclass(frozen=True)
class Devices:
    """Describes the GPUs of a container."""

    allotment: Allotment
    ids: Sequence[str] = ()
    """These are their indices or UUIDs on the host, unless a scheduler chooses them."""


def listed_devices(ids: Sequence[str], source: str) -> Devices | None:
    """Takes the entries of NVIDIA_VISIBLE_DEVICES, or what becomes those."""
    ids = list(dict.fromkeys(filter(None, map(str.strip, ids))))
    if "all" in ids or "\0" in "".join(ids):
        return None
    ids = [] if ids in (["none"], ["void"]) else ids
    if all(each.isdecimal() for each in ids):  # a container numbers them in the order of the bus
        ids.sort(key=lambda each: (len(each), each))
    return Devices(Allotment(len(ids), source), ids)


def counted_devices(count: str, source: str) -> Devices | None:
    """For a count, Docker takes the host's first GPUs."""
    if not re.fullmatch(r"[1-9]\d{0,2}", count):
        return None
    return listed_devices(list(map(str, range(int(count)))), source)


def devices_by_variable(variables: dict[str, str]) -> Devices | None:
    if (listed := variables.get("NVIDIA_VISIBLE_DEVICES")) is None:
        return None
    return listed_devices(listed.split(","), f"NVIDIA_VISIBLE_DEVICES={listed}")


def may_cover_shared_memory(mount: str) -> bool:
    """Takes a mount in any of Docker's forms."""
    return bool(re.search(r"(^|[:=])/dev(/shm)?/?([:,]|$)|(^|:)\0\d+\0$", mount))


def shared_memory_of(size: str | None, option: str) -> Allotment | None:
    """Takes a size as Docker writes it."""
    if size is None:
        return Allotment(DEFAULT_SHARED_MEMORY, f"a container with no {option}")
    if not (parts := _DOCKERS_SIZE.fullmatch(size.strip())) or not float(parts[1]):
        return None
    power = " kmgtp".index(parts[2].lower() or " ")
    return Allotment(int(float(parts[1]) * 1024**power), f"a container with {option} {size}")


def give_devices(command: ServeCommand, devices: Devices) -> None:
    """In a container, CUDA_VISIBLE_DEVICES counts only the container's own GPUs."""
    command.gpus, inner = devices.allotment, command.variables.get("CUDA_VISIBLE_DEVICES")
    if inner is None:
        command.cards = ",".join(devices.ids) or None
        return
    size = devices.allotment.size
    entries = [each.strip() for each in inner.split(",")]
    # CUDA stops at the first entry that names no GPU.
    valid = list(itertools.takewhile(lambda each: each and not _is_past(each, size), entries))
    if len(valid) < min(size, len(entries)):
        source = f"CUDA_VISIBLE_DEVICES={inner}, after {devices.allotment.source},"
        command.gpus = Allotment(len(valid), source)
    if devices.ids:
        command.cards = ",".join(devices.ids[int(e)] if e.isdecimal() else e for e in valid)


def _is_past(entry: str, size: int) -> bool:
    return entry.isdecimal() and (len(entry) > 9 or int(entry) >= size)
