"""Calls the PTX executor directly, with NumPy arrays as a GPU's memory."""

from __future__ import annotations

import ctypes
import functools
import struct
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_vllm_guard.hardware.toolkit import find_toolkit
from pytest_vllm_guard.simulator.build.executor import build_executor

Array = NDArray[Any]

ENDINGS = ("finished", "fault", "unknown", "budget", "race", "unwritten shared", "unwritten global")
TENSOR_MAP = struct.Struct("2I8xQ5Q5Q6HB11x")
TENSOR_MAP_MAGIC = 0x544D4150
TENSOR_TYPES = ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f64", "bf16")
_modules: dict[str, bytes] = {}  # the executor remembers a module by its address


class Job(ctypes.Structure):
    _fields_ = (
        ("module", ctypes.c_char_p),
        ("kernel", ctypes.c_char_p),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_size_t),
        ("arguments", ctypes.c_void_p),
        ("regions", ctypes.c_void_p),
        ("region_count", ctypes.c_size_t),
        ("threads", ctypes.c_uint),
        ("most_steps", ctypes.c_uint64),
        ("is_cooperative", ctypes.c_bool),
        ("steps_left", ctypes.c_void_p),
        ("cluster", ctypes.c_uint * 3),
        ("seed", ctypes.c_uint64),
        ("watched", ctypes.c_uint64),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(build_executor()))


@functools.cache
def compiled(source: str, architecture: str, *flags: str) -> str:
    """Returns the PTX of a file in this folder."""
    nvcc = find_toolkit(divmod(int(architecture.rstrip("a")), 10)).nvcc
    options = ("-ptx", f"-arch=compute_{architecture}", *flags, "-o", "-")
    return subprocess.check_output([nvcc, *options, Path(__file__).with_name(source)], text=True)


def address_of(index: int) -> int:
    """Where a kernel sees its argument of this index."""
    return (index + 1) << 32


def tensor_map(
    index: int, kind: str, sizes: Sequence[int], box: Sequence[int], swizzle: int
) -> Array:
    """Describes the dense argument of this index. The innermost axis comes first."""
    strides = np.cumprod([int(kind.lstrip("bfsu")) // 8, *sizes[:-1]])
    axes = [each for part in (sizes, strides, box) for each in (*part, 0, 0, 0, 0)[:5]]
    fields = (len(sizes), address_of(index), *axes, swizzle, TENSOR_TYPES.index(kind))
    return np.frombuffer(TENSOR_MAP.pack(TENSOR_MAP_MAGIC, *fields), np.uint8)


def launch(
    module: str,
    kernel: str,
    *arguments: Array | int,
    grid: tuple[int, int, int] = (1, 1, 1),
    block: tuple[int, int, int] = (32, 1, 1),
    shared: int = 0,
    threads: int = 2,
    steps: int = 10**7,
    cooperative: bool = False,
    cluster: tuple[int, int, int] = (1, 1, 1),
    seed: int = 0,
    watched: int = 0,
) -> str:
    """Returns "finished", or the ending and its reason."""
    arrays = {i: each for i, each in enumerate(arguments) if isinstance(each, np.ndarray)}
    values = np.array([address_of(i) if i in arrays else each for i, each in enumerate(arguments)])
    pointers = values.ctypes.data + 8 * np.arange(len(values))
    regions = np.array([(address_of(i), a.nbytes, a.ctypes.data) for i, a in arrays.items()])
    text = _modules.setdefault(module, module.encode())
    memory = (pointers.ctypes.data, regions.ctypes.data, len(regions))
    job = Job(text, kernel.encode(), grid, block, shared, *memory, threads, steps, cooperative)
    job.cluster, job.seed, job.watched = cluster, seed, watched
    ending, why = execute(job, values, arrays)
    return f"{ENDINGS[ending]}: {why.decode()}" if ending else ENDINGS[ending]


def execute(job: Job, values: Array, arrays: dict[int, Array]) -> tuple[int, bytes]:
    """The job points into `values` and `arrays`, which tests/long sends to another process."""
    why = ctypes.c_char_p()
    return _library().guard_execute(ctypes.byref(job), ctypes.byref(why)), why.value or b""
