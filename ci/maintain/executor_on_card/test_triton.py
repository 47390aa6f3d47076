"""Whole kernels of Triton and Inductor. Each launch is repeated in the executor, from its PTX."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch
import triton
import triton.language as tl
from torch.nn import functional
from torch.nn.attention.flex_attention import flex_attention
from triton.compiler import CompiledKernel

from tests.support.executor_driver import address_of, launch

_LAUNCHERS_OWN_ARGUMENTS = 6
_SCRATCH_POINTERS = (0, 0)
_PACKED = {"fp32": "f4x", "fp64": "d"}


def run_both(kernel: Any, on_card: Any, x: int, y: int, z: int, *rest: Any) -> None:
    signature = kernel.src.signature
    given = dict(zip(signature, rest[_LAUNCHERS_OWN_ARGUMENTS:], strict=True))
    arguments = [(kind, given[name]) for name, kind in signature.items() if kind != "constexpr"]
    tensors = [value for _, value in arguments if torch.is_tensor(value)]
    copies = {each.untyped_storage().data_ptr(): whole_storage(each).cpu() for each in tensors}
    first = len(arguments) + len(_SCRATCH_POINTERS)
    moved = {start: address_of(first + index) for index, start in enumerate(copies)}

    def value_of(kind: str, value: Any) -> int:
        if torch.is_tensor(value):
            start = value.untyped_storage().data_ptr()
            return int(moved[start] + value.data_ptr() - start)
        return int(struct.unpack("q", struct.pack(_PACKED.get(kind, "q"), value))[0])

    ending = launch(
        kernel.asm["ptx"],
        kernel.name,
        *(value_of(*each) for each in arguments),
        *_SCRATCH_POINTERS,
        *(each.view(torch.uint8).numpy() for each in copies.values()),
        grid=(x, y, z),
        block=(32 * kernel.metadata.num_warps, 1, 1),
        shared=kernel.metadata.shared,
    )
    assert ending == "finished"
    on_card(x, y, z, *rest)
    for tensor in tensors:
        # What a scan leaves in its workspace depends on the order of its blocks.
        if tensor is given.get("ws_ptr") or not tensor.numel():
            continue
        ours = copies[tensor.untyped_storage().data_ptr()].view(tensor.dtype)
        ours = ours.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        assert_alike(ours, tensor.cpu(), kernel.name)


def whole_storage(tensor: Any) -> Any:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def assert_alike(ours: Any, theirs: Any, name: str) -> None:
    """Floats may differ by two units in the last place of the largest, or by 2^-18 of it."""
    if not theirs.is_floating_point():
        assert torch.equal(ours, theirs), name
        return
    share = max(2 * torch.finfo(theirs.dtype).eps, 2**-18)
    ours, theirs = ours.double(), theirs.double()
    largest = theirs.nan_to_num(0, 0, 0).abs().max().item()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=share * largest, equal_nan=True)


@pytest.fixture(autouse=True)
def _on_both(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    launched = []
    launcher_of = CompiledKernel.run.fget

    def run(kernel: Any, *arguments: Any) -> None:
        launched.append(kernel.name)
        run_both(kernel, launcher_of(kernel), *arguments)

    def launcher(kernel: Any) -> Any:
        launcher_of(kernel)
        return functools.partial(run, kernel)

    monkeypatch.setattr(CompiledKernel, "run", property(launcher))
    torch.manual_seed(0)
    yield
    assert launched


def normal(*shape: int, dtype: Any) -> Any:
    return torch.randn(*shape, device="cuda").to(dtype)


def multiply(left, right, out, depth, tile: tl.constexpr, transposed: tl.constexpr):  # type: ignore[no-untyped-def]
    rows, steps = tl.program_id(0) * tile + tl.arange(0, tile), tl.arange(0, 64)
    columns = tl.arange(0, 64)
    total = tl.zeros((tile, 64), tl.float32)
    for start in range(0, depth, 64):
        a = tl.load(left + rows[:, None] * depth + start + steps[None, :])
        if transposed:
            b = tl.load(right + columns[None, :] * depth + start + steps[:, None])
        else:
            b = tl.load(right + (start + steps[:, None]) * 64 + columns[None, :])
        total = tl.dot(a, b, total)
    tl.store(out + rows[:, None] * 64 + columns[None, :], total)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("tile", [16, 128], ids=["mma", "wgmma"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float8_e4m3fn"])
def test_products(dtype: str, tile: int, transposed: bool) -> None:
    left, right = (normal(rows, 256, dtype=getattr(torch, dtype)) for rows in (256, 64))
    if dtype.startswith("float8"):  # Hopper keeps only 14 bits of a sum of these.
        left, right = (each.float().round().to(each.dtype) for each in (left, right))
    out = torch.zeros(256, 64, device="cuda")
    triton.jit(multiply)[256 // tile,](left, right, out, 256, tile, transposed)


def causal(score: Any, _batch: Any, _head: Any, query: Any, key: Any) -> Any:
    return torch.where(query >= key, score, -torch.inf)


def attention(x: Any) -> Any:
    query, key, value = x.reshape(3, 1, 2, 250, 64)
    return flex_attention(query, key, value, causal)


def quantised(x: Any) -> Any:
    scale = x.float().abs().amax(-1, keepdim=True) / 448
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


PROGRAMS: dict[str, Callable[[Any], Any]] = {
    "softmax": lambda x: (x.softmax(-1), x.reshape(3, -1).log_softmax(-1)),
    "norms": lambda x: (functional.rms_norm(x, [1000]), functional.layer_norm(x, [1000])),
    "activations": lambda x: (functional.silu(x) * x, functional.gelu(x), x.tanh(), x.sigmoid()),
    "library": lambda x: ((x * 1e5).sin(), x.cos(), x.abs() ** x, x.log1p(), x.atan(), x.expm1()),
    "scans": lambda x: (x.cumsum(-1), x.flatten().cumsum(0), (x > 0).cumsum(0)),
    "choices": lambda x: (x.argmax(-1), x.amin(0), x[:, :64].sort(stable=True)),
    "integers": lambda x: ((x * 99).long() // 7 % 5, ((x * 99).short() + 3).clamp(-9, 50)),
    "scatter": lambda x: x.new_zeros(96, 64).int().scatter_add(1, x.abs().long(), (x * 9).int()),
    "random": lambda x: x + torch.rand_like(x) + torch.randn_like(x),
    "quantised": quantised,
    "attention": attention,
}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_inductor(name: str, dtype: str) -> None:
    options = {
        "use_static_cuda_launcher": False,
        "compile_threads": 1,
        "triton.autotune_pointwise": False,
        "deterministic": True,
    }
    torch.compiler.reset()
    torch.compile(PROGRAMS[name], options=options)(normal(96, 1000, dtype=getattr(torch, dtype)))
