"""Reads how many GPUs Slurm gives a server on one node."""

from __future__ import annotations

import re
from collections.abc import Sequence

from pytest_vllm_guard.deployment.description import Allotment

_OPTION = re.compile(r"(?<!\S)(--gres[= ]|--gpus-per-node[= ]|--gpus[= ]|-G ?)\s*[\"']?([^\s\"']+)")
_COUNT = re.compile(r"(?:[\w.-]+:)?(\d{1,4})")
_GPU_RESOURCE = re.compile(r"(?:gres[:/])?gpu(?::[A-Za-z\d][\w.-]*?)??(?::(\d{1,4}))?")


def gpus_of_job(script: str) -> Allotment | None:
    """sbatch reads its directives only up to the first command."""
    directives = []
    for line in script.split("\n"):
        if line.strip() and not line.lstrip().startswith("#"):
            break
        directives += [line[1:].partition("#")[0]] if line.startswith("#SBATCH") else []
    return _gpus_in(" ".join(directives))


def gpus_of_step(front: Sequence[str], job: Allotment | None) -> Allotment | None:
    """Takes the words in front of a server or its container."""
    text = " ".join(front)
    if not any(word.rpartition("/")[2] in ("srun", "sbatch", "salloc") for word in front):
        return job
    return _gpus_in(text) if _OPTION.search(text) or "\0" in text else job


def _gpus_in(options: str) -> Allotment | None:
    if re.search(r"--exclusive|hetjob", options):  # a whole node comes with all of its GPUs
        return None
    given = {flag.strip("= "): value for flag, value in _OPTION.findall(options)}
    bounds = [
        Allotment(count, f"Slurm's {flag} {value}")
        for flag, value in given.items()
        if (count := _count(flag, value))
    ]
    return max(bounds, key=lambda each: each.size, default=None)


def _count(flag: str, value: str) -> int:
    parts = value.split(",")
    if flag == "--gres":
        parts = [each for each in parts if "gpu" in each]
    found = [(_GPU_RESOURCE if flag == "--gres" else _COUNT).fullmatch(each) for each in parts]
    return sum(int(each[1] or 1) for each in found if each) if all(found) else 0
