"""Stands in for kernels that libraries would compile at run time. A call of one is only listed.

FlashInfer's attention is the exception: it is built as for the kernel suite.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.hardware.kernel_downloads import explaining_shortages
from pytest_vllm_guard.seams.kernel_roles import role_of
from pytest_vllm_guard.simulator.cuda import ledger, runtime
from pytest_vllm_guard.simulator.policy import policy

# With this many arguments, these launchers return a new tensor that is shaped like the hidden
# states, whose position is given. Later ones, which take more, write into an argument.
_RETURNS_HIDDEN_STATES = {
    ("trtllm_bf16_moe", 18): 2,
    ("trtllm_fp8_per_tensor_scale_moe", 22): 2,
    ("trtllm_fp8_block_scale_moe", 25): 4,
}


class UnbuiltResult(int):
    """What an unbuilt function returns: no tactics, no bytes of workspace, no tensors."""

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __len__(self) -> int:
        return 0


class Unbuilt:
    """A module, a function of one, or a kernel."""

    __iter__ = None  # or Python would iterate through __getitem__

    def __init__(self, origin: str, name: str, why: str) -> None:
        self._origin, self._name, self._why = origin, name, why

    def __getattr__(self, function: str) -> Unbuilt:
        if function.startswith("__"):
            raise AttributeError(function)
        return Unbuilt(self._origin, f"{self._name}.{function}", self._why)

    def __getitem__(self, function: str) -> Unbuilt:
        return self.__getattr__(function)

    def __call__(self, *arguments: Any, **_: Any) -> Any:
        if self._name.endswith(".init"):  # it makes an object whose methods launch the kernels
            return Unbuilt(self._origin, self._name.removesuffix(".init"), self._why)
        ledger.note_listed(self._origin, self._name)
        _report_if_attention(
            self._name.partition(".")[0] if self._is_module else self._name, self._why
        )
        if position := _RETURNS_HIDDEN_STATES.get((self._name.rpartition(".")[2], len(arguments))):
            import torch

            return torch.empty_like(arguments[position], dtype=torch.bfloat16)
        return UnbuiltResult()

    @property
    def _is_module(self) -> bool:
        return self._origin == "FlashInfer"


@functools.cache
def _report_if_attention(name: str, why: str) -> None:
    if "attends" in (traits := role_of(name).traits) and not policy().contracts:
        code = "attention_output_unwritten" if "trtllm-gen" in traits else "attention_unbuilt"
        runtime.gap(f"the attention backend's host code could not run ({name}): {why}", code)


class _UnbuiltSpec:
    """Takes the place of a module that cannot even be described without a download."""

    def __init__(self, name: str, why: str) -> None:
        self.name, self._why = name, why

    def build_and_load(self) -> Unbuilt:
        return Unbuilt("FlashInfer", self.name, self._why)

    def get_library_path(self) -> str:
        return self.name

    def get_library_paths(self) -> tuple[str]:
        return (self.name,)


def install_in_flashinfer(_flashinfer: ModuleType) -> None:
    seams.around("simulator.flashinfer_builds", _building)
    describes = seams.pattern("simulator.flashinfer_modules").fullmatch
    for name, module in list(sys.modules.items()):  # they import these functions by name
        members = vars(module) if module and name.partition(".")[0] == "flashinfer" else {}
        for key, value in list(members.items()):
            if describes(key) and callable(value):
                seams.patch("simulator.flashinfer_modules", _describing, on=module, name=key)
            elif key == "setup_cubin_loader":
                seams.around("simulator.cubin_loader", _set_up_if_built, on=module)


def _building(build: Callable[..., Any], spec: Any, *arguments: Any, **options: Any) -> Any:
    name = re.sub(r"_[0-9a-f]{16,}$", "", spec.name).replace("/", ".")
    ledger.note_compiled(name)
    wanted = {"buildable", "computed"} if policy().compute == "all" else {"buildable"}
    if wanted & {*role_of(name).traits} and hasattr(spec, "sources"):
        return build(spec, *arguments, **options)
    return Unbuilt("FlashInfer", name, "this module is not built for a simulated GPU")


@functools.cache
def _describing(describe: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(describe)
    def described(*arguments: Any, **options: Any) -> Any:
        try:
            with explaining_shortages():
                return describe(*arguments, **options)
        except NotChecked as shortage:
            return _UnbuiltSpec(re.sub("^gen_|_module", "", describe.__name__), str(shortage))

    return described


def _set_up_if_built(set_up: Callable[[str], None], library: str) -> None:
    if Path(library).is_file():
        set_up(library)


def _in_cute_dsl(function: Any) -> Unbuilt:
    """NVIDIA's terms restrict running what it generates, so it generates nothing."""
    owner = function if hasattr(function, "__qualname__") else type(function)
    name = f"{owner.__module__}.{owner.__qualname__}"
    return Unbuilt("CuTe DSL", name, "it is written in the CuTe DSL, which needs a real GPU")


def install_in_cute_calls(_dsl: ModuleType) -> None:
    seams.replace("simulator.cute_calls", lambda _, function, *__, **___: _in_cute_dsl(function)())


def install_in_cute_builds(_compiler: ModuleType) -> None:
    def compiling(_self: Any, function: Any, *_: Any, **__: Any) -> Unbuilt:
        kernel = _in_cute_dsl(function)
        ledger.note_compiled(kernel._name)
        return kernel

    seams.replace("simulator.cute_builds", compiling)


def install_in_tilelang(_jit: ModuleType) -> None:
    """The kernel's Python is still traced, with its assertions."""

    def compiling(func: Any, **_: Any) -> Unbuilt:
        name = str(func.attrs["global_symbol"])
        ledger.note_compiled(name)
        return Unbuilt("TileLang", name, "TileLang's kernels are not built for a simulated GPU")

    seams.replace("simulator.tilelang", compiling)


class _CudnnGraph:
    """Stands for a graph of cuDNN's front end, and for each of its tensors. It has no plans."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self._name = "graph"

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_"):
            raise AttributeError(method)
        if method.startswith("execute"):
            return Unbuilt("cuDNN", self._name, "cuDNN needs a real GPU")
        if method.startswith(("matmul", "sdpa")):
            self._name = f"cudnn.{method}"
        result: Any = (self, self) if method.startswith("sdpa") else self
        return lambda *_, **__: UnbuiltResult() if method.startswith("get_") else result


def install_in_cudnn(_cudnn: ModuleType) -> None:
    seams.replace("simulator.cudnn", object, name="create_handle")
    seams.replace("simulator.cudnn", lambda *_, **__: None, name="set_stream")
    seams.replace("simulator.cudnn", _CudnnGraph, name="pygraph")
