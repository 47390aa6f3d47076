"""Finds this machine's GPUs through NVML, which leaves CUDA uninitialised."""

from __future__ import annotations

import dataclasses
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_vllm_guard.hardware.gpus import SIMULATED_CLASS_VARIABLE, GpuTarget
from pytest_vllm_guard.hardware.profiles import classify

_NVIDIA_PCI_VENDOR = "0x10de"
_DISPLAY_PCI_CLASS = "0x03"


@dataclass(frozen=True)
class Machine:
    """With no field set, the machine has no NVIDIA device at all."""

    gpu: GpuTarget | None = None
    """This is the first visible GPU. Its `count` includes the others of the same name."""
    problem: str | None = None
    """This says why a device that is present cannot be used."""
    uuids: tuple[str, ...] = ()
    """These identify that GPU and the others of the same name."""
    simulated_class: str | None = None
    """This process is on a simulated GPU of this class, which hides the machine's own."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Machine:
        gpu = fields["gpu"]
        if gpu is not None:
            gpu = GpuTarget(**{**gpu, "capability": tuple(gpu["capability"])})
        return cls(gpu, fields["problem"], tuple(fields["uuids"]), fields["simulated_class"])


def inspect_machine(root: Path = Path("/")) -> Machine:
    if gpu_class := os.environ.get(SIMULATED_CLASS_VARIABLE):
        return Machine(simulated_class=gpu_class)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about a package that old FlashInfer releases install
        import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        absent = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        if error.value in absent and not _kernel_sees_a_device(root):
            return Machine()
        return Machine(problem=f"NVML does not start: {error}")
    try:
        devices = _list_devices()
    except pynvml.NVMLError as error:
        return Machine(problem=f"NVML cannot read a device: {error}")
    finally:
        pynvml.nvmlShutdown()
    if not devices:
        return Machine(problem="NVML lists no GPU" if _kernel_sees_a_device(root) else None)
    visible = _visible(devices)
    if not visible:
        setting = os.environ["CUDA_VISIBLE_DEVICES"]
        return Machine(problem=f"CUDA_VISIBLE_DEVICES={setting!r} selects no whole GPU")
    first = devices[visible[0]]
    alike = tuple(uuid for uuid in visible if devices[uuid].name == first.name)
    return Machine(dataclasses.replace(first, count=len(alike)), uuids=alike)


def _list_devices() -> dict[str, GpuTarget]:
    import pynvml

    devices = {}
    for index in range(pynvml.nvmlDeviceGetCount()):
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        name = pynvml.nvmlDeviceGetName(handle)
        try:
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle).total
        except pynvml.NVMLError_NotSupported:  # a GB10 shares the system's memory
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        capability = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        devices[pynvml.nvmlDeviceGetUUID(handle)] = GpuTarget(
            classify(name), name, capability, memory >> 20, simulated=False
        )
    return devices


def _visible(devices: dict[str, GpuTarget]) -> list[str]:
    """Reads CUDA_VISIBLE_DEVICES as CUDA does: indices and UUID prefixes, up to a bad entry."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return list(devices)
    visible = []
    for entry in map(str.strip, setting.split(",")):
        matches = [
            uuid
            for index, uuid in enumerate(devices)
            if entry == str(index) or (entry.startswith("GPU-") and uuid.startswith(entry))
        ]
        if len(matches) != 1:
            break
        visible += matches
    return visible


def _kernel_sees_a_device(root: Path) -> bool:
    """A machine whose driver is broken must not be taken for one that has no GPU."""
    return any(root.glob("dev/nvidia[0-9]*")) or any(
        (device / "vendor").read_text().strip() == _NVIDIA_PCI_VENDOR
        and (device / "class").read_text().startswith(_DISPLAY_PCI_CLASS)
        for device in root.glob("sys/bus/pci/devices/*")
    )
