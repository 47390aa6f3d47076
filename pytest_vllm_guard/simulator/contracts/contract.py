"""Describes one contract, and puts it in its kernel's place."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.seams.kernel_roles import Part
from pytest_vllm_guard.simulator.cuda import execution, ledger
from pytest_vllm_guard.simulator.policy import policy
from pytest_vllm_guard.simulator.torch.interception import intercept
from pytest_vllm_guard.simulator.torch.replay import in_stream

_asked_for = contextvars.ContextVar("contracts", default=False)
_wrappers: list[Any] = []
_USERS = ("vllm", "flashinfer")


def are_in_force() -> bool:
    return policy().contracts or _asked_for.get()


@contextlib.contextmanager
def asked_for() -> Iterator[None]:
    token = _asked_for.set(True)
    try:
        yield
    finally:
        _asked_for.reset(token)


@dataclass(frozen=True)
class Contract:
    name: str
    role: Part
    seam: str
    """This row names the Python function that launches the kernel."""
    work: Callable[..., None]
    """It gets what the real launcher returned, and then the arguments that it names. Each tensor
    is a CPU tensor over the GPU's bytes, which it writes in place."""
    proof: str
    """This is upstream's own test of the kernel, if it has one, which the contract passes."""
    operation: str = ""
    """If the launcher is an operation of torch, such as `_C::cutlass_scaled_mm`, this names it."""
    tuning: tuple[str, ...] = ()
    """These arguments change only how fast the kernel is."""
    settings: Callable[[], dict[str, Any]] = dict
    """It returns what the launcher takes from the host's state, as further arguments of `work`."""
    launcher: Callable[..., Any] = lambda real, /, **_: real()
    """It gets the real launcher and the arguments, and allocates where that one cannot run."""
    plans: bool = False
    """It writes a schedule, which is made before we know whether its kernel will be executed."""

    def install(self) -> None:
        if self.operation:
            intercept(self.operation, self._stand_in)
        else:
            seams.on_import(self.seam, lambda _: self._wrap_function())

    def _wrap_function(self) -> None:
        """The function may have other names by now, in its own module or in those that use it."""
        original = seams.find(self.seam)
        if original in _wrappers:  # a second place of the seam has been imported
            return
        seams.around(self.seam, self._call_function)
        _wrappers.append(wrapper := seams.find(self.seam))
        owners = [each for name, each in list(sys.modules.items()) if name.startswith(_USERS)]
        names = ((each, list(vars(each).items())) for each in filter(None, owners))
        aliases = [(each, name) for each, held in names for name, it in held if it is original]
        seams.assign(self.seam, [(*alias, wrapper) for alias in aliases] if original else ())

    def _call_function(self, launch: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
        signature = _signature_of(launch)
        if list(signature.parameters) == ["args", "kwargs"]:  # it passes on whatever it gets
            own = list(_signature_of(self.work).parameters.values())[1:]
            defaults = {each.name: each.default for each in own}
            names = [each.name for each in own if each.kind != each.KEYWORD_ONLY]
            arguments = {(names[i:] or [f"number {i}"])[0]: each for i, each in enumerate(given)}
            return self._stand_in(lambda: launch(*given, **named), arguments | named, defaults)
        defaults = {name: each.default for name, each in signature.parameters.items()}
        arguments = signature.bind(*given, **named).arguments
        return self._stand_in(lambda: launch(*given, **named), arguments, defaults)

    def _stand_in(
        self,
        launch: Callable[[], Any],
        given: dict[str, Any],
        defaults: dict[str, Any],
        nothing: Any = None,
    ) -> Any:
        """The real launcher runs first, with its checks and allocations.

        An argument with no default asks for nothing if it equals `nothing`.
        """
        if not are_in_force():
            return launch()
        with execution.paused():
            result = self.launcher(launch, **defaults | given)
        if not (self.plans or execution.is_executing()):
            return result
        if any(map(_only_describes_a_tensor, given.values())):  # a warm-up, which only compiles
            return result
        if name := self.unknown_argument(given, defaults, nothing):
            why = f"our contract for {self.name} does not know its argument {name}"
            execution.stop("declined", self.name, why)
            return result
        in_stream(self.name, self._do, result, self.arguments_of_work(defaults | given))
        return result

    def unknown_argument(
        self, given: dict[str, Any], defaults: dict[str, Any], nothing: Any
    ) -> str | None:
        """Names one that asks for something which the work does not do."""
        for name in given.keys() - {*_signature_of(self.work).parameters, *self.tuning}:
            if not _asks_for_nothing(given[name], defaults.get(name, nothing)):
                return name
        return None

    def arguments_of_work(self, arguments: dict[str, Any]) -> dict[str, Any]:
        taken = _signature_of(self.work).parameters
        return {name: value for name, value in arguments.items() if name in taken} | self.settings()

    def _do(self, result: Any, arguments: dict[str, Any]) -> None:
        ledger.note_contract(self.name, self.role)
        self.work(result, **arguments)


def unless_it_would_be_built(name: str, allocate: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a launcher for a module that takes a download or many minutes to compile."""

    def launcher(real: Callable[[], Any], /, **arguments: Any) -> Any:
        if policy().libraries == "listed":
            return real()
        ledger.note_listed("FlashInfer", name)
        return allocate(**arguments)

    return launcher


def require(condition: object, what_the_kernel_would_do: str) -> None:
    """Reports a fault of the caller. For what a contract cannot do, raise NotImplementedError."""
    if not condition:
        raise CheckFailed("contract", what_the_kernel_would_do, "broken")


_OF_A_TENSOR = ("shape", "stride")
_signature_of = functools.cache(inspect.signature)


def _only_describes_a_tensor(value: Any) -> bool:
    return not isinstance(value, torch.Tensor) and all(
        hasattr(type(value), n) for n in _OF_A_TENSOR
    )


def _asks_for_nothing(value: Any, default: Any) -> bool:
    return value is None or (not isinstance(value, torch.Tensor) and value == default)
