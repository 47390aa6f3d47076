"""A driver that is older than a wheel's PTX is named, if the GPU has no machine code there."""

import struct
import subprocess

import pytest

from pytest_vllm_guard.hardware.wheel_ptx import refused_ptx

PTX, CUBIN, ONE_ARCHITECTURE = 1, 2, 1 << 20


def module(*entries):
    """Each entry is a kind, an architecture and flags. PTX has version 9.2."""
    packed = (
        struct.pack("<H2xIQ8xHHI8xQ16x8x", kind, 64, 8, 2, 9, architecture, flags)
        for kind, architecture, flags in entries
    )
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, 72 * len(entries)) + b"".join(packed)


@pytest.fixture
def library(tmp_path):
    """Like Marlin's, its second module has machine code only for Ampere and Ada."""
    data = module((CUBIN, 90, ONE_ARCHITECTURE)) + module((CUBIN, 80, 0), (PTX, 80, 0))
    source = f'.section .nv_fatbin, "a"\n.byte {", ".join(map(str, data))}\n'
    path = tmp_path / "_moe_C.abi3.so"
    subprocess.run(["cc", "-c", "-xassembler", "-", "-o", path], input=source.encode(), check=True)
    return path


@pytest.mark.parametrize(
    ("driver", "capability", "is_refused"),
    [
        ((13, 0), (9, 0), True),
        ((13, 1), (10, 0), True),
        ((13, 2), (9, 0), False),
        ((13, 0), (8, 9), False),
        ((13, 0), (7, 5), False),
    ],
)
def test_only_a_gpu_that_needs_the_ptx_needs_the_newer_driver(
    library, driver, capability, is_refused
):
    note = refused_ptx([library], driver, capability)
    assert bool(note) == is_refused
    assert not note or "in _moe_C reach this GPU only as PTX of CUDA 13.2" in note


@pytest.mark.parametrize("kept", [0, 40, 100])
def test_a_damaged_library_says_nothing(library, kept):
    library.write_bytes(library.read_bytes()[:kept])
    assert refused_ptx([library], (13, 0), (9, 0)) is None
