"""Calls the PTX executor directly, with NumPy arrays as a GPU's memory."""

import ctypes
import functools

import numpy as np

from pytest_vllm_guard.simulator.build.executor import build_executor

ENDINGS = ("finished", "fault", "unknown")
_modules = {}  # the executor remembers a module by its address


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
    )


@functools.cache
def _library():
    return ctypes.CDLL(str(build_executor()))


def address_of(index):
    """Where a kernel sees its argument of this index."""
    return (index + 1) << 32


def launch(
    module,
    kernel,
    *arguments,
    grid=(1, 1, 1),
    block=(32, 1, 1),
    shared=0,
    threads=2,
    steps=10**7,
    cooperative=False,
):
    """Returns "finished", or the ending and its reason."""
    arrays = {i: each for i, each in enumerate(arguments) if isinstance(each, np.ndarray)}
    values = np.array([address_of(i) if i in arrays else each for i, each in enumerate(arguments)])
    pointers = values.ctypes.data + 8 * np.arange(len(values))
    regions = np.array([(address_of(i), a.nbytes, a.ctypes.data) for i, a in arrays.items()])
    text = _modules.setdefault(module, module.encode())
    memory = (pointers.ctypes.data, regions.ctypes.data, len(regions))
    job = Job(text, kernel.encode(), grid, block, shared, *memory, threads, steps, cooperative)
    ending, why = execute(job, values, arrays)
    return f"{ENDINGS[ending]}: {why.decode()}" if ending else ENDINGS[ending]


def execute(job, values, arrays):
    """The job points into `values` and `arrays`, which tests/long sends to another process."""
    why = ctypes.c_char_p()
    return _library().guard_execute(ctypes.byref(job), ctypes.byref(why)), why.value
