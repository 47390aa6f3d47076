"""Fixtures for tests that use a GPU. Each imports torch only when it is used."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import pytest

from pytest_vllm_guard.core.symbols import kernel_names
from pytest_vllm_guard.datatypes.cases import DEFAULT_WORKSPACE_MIB
from pytest_vllm_guard.engine.judgements import Deployment
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.isolation import pytest_internals
from pytest_vllm_guard.kernels.protocol import KernelCase
from pytest_vllm_guard.kernels.seeds import seed_for
from pytest_vllm_guard.simulator.cuda import chance, execution
from pytest_vllm_guard.simulator.policy import policy

if TYPE_CHECKING:
    import torch

    from pytest_vllm_guard.kernels.gpu import Gpu

TARGET = pytest.StashKey[GpuTarget]()
CASE = pytest.StashKey[KernelCase]()
DEPLOYMENT = pytest.StashKey[Deployment]()
GPU = pytest.StashKey["Gpu"]()

GPU_FIXTURES = ("gpu", "check_attention", "check_kernel")
"""A test that uses one of these runs on a GPU."""

_GIGA = 1e9
_WORK_BUDGETS = {"quick": 1.0, "full": 20.0, "foreign": 100.0}


def uses_fixture_of(module: str, name: str, node: pytest.Item) -> bool:
    """Whether the test uses this module's fixture, and not another one of the same name."""
    return pytest_internals.fixture_module(node, name) == module


def exclusive_gpus(item: pytest.Item) -> int:
    """Returns how many GPUs `multi_gpu` asks for, or 0 without that marker."""
    mark = item.get_closest_marker("multi_gpu")
    if mark is None:
        return 0
    count: int = mark.args[0] if mark.args else mark.kwargs.get("count", 2)
    return count


def gpu_of(item: pytest.Item) -> Gpu:
    from pytest_vllm_guard.kernels.gpu import Gpu

    if GPU not in item.stash:
        item.stash[GPU] = Gpu(item.stash[TARGET], _chance_of(item))
    return item.stash[GPU]


def _chance_of(item: pytest.Item) -> chance.Chance:
    option = item.config.getoption
    watches_all = option("guard_tier") == "full" or item.get_closest_marker("known_bug")
    # A sweep has many cases of each kernel, and each watches another block.
    sample = chance.ONE_BLOCK if CASE in item.stash else chance.SOME_BLOCKS
    return chance.Chance(
        seed=1 + seed_for(f"{option('guard_seed')} {item.name}"),
        watched=chance.ALL_BLOCKS if watches_all else sample,
        # Other projects' tests pass torch.empty where the values do not matter.
        unwritten=0 if policy().foreign else chance.NAN_WORD,
    )


def _gpu_of(request: pytest.FixtureRequest) -> Gpu:
    if TARGET not in request.node.stash:
        name = request.fixturename
        pytest.fail(f"name `{name}` among the test's arguments: it is chosen at collection", False)
    return gpu_of(request.node)


@pytest.fixture
def gpu(request: pytest.FixtureRequest) -> Gpu:
    """The real or simulated GPU that this test runs on."""
    return _gpu_of(request)


@pytest.fixture
def guard_deployment(gpu: Gpu, request: pytest.FixtureRequest) -> Deployment:
    """What vLLM made of --guard-deployment on this test's GPU."""
    deployment: Deployment = request.node.stash[DEPLOYMENT]
    return deployment


@pytest.fixture
def seeded_randn(gpu: Gpu, request: pytest.FixtureRequest) -> Callable[..., torch.Tensor]:
    """`seeded_randn(*shape, dtype=torch.float16)`: the same values on every run and every GPU."""
    import torch

    generator = torch.Generator().manual_seed(seed_for(request.function.__qualname__))

    def draw(*shape: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
        return torch.randn(*shape, generator=generator).to(dtype).to(gpu.device)

    return draw


@pytest.fixture
def workspace(gpu: Gpu) -> torch.Tensor:
    """A zeroed buffer for a FlashInfer wrapper, of the size that vLLM gives one."""
    return gpu.workspace(DEFAULT_WORKSPACE_MIB)


@pytest.fixture
def check_kernel(request: pytest.FixtureRequest) -> Callable[[KernelCase], None]:
    """Runs any kernel family's case through the installed libraries, with every check it can."""
    return _checker(request)


@pytest.fixture
def check_attention(request: pytest.FixtureRequest) -> Callable[[KernelCase], None]:
    """Another name for `check_kernel`."""
    return _checker(request)


def work_budget(config: pytest.Config, tier: str | None = None) -> float:
    """A simulated GPU executes the kernels of a case that takes at most so many multiplications."""
    given: float | None = 0 if execution.is_forbidden() else config.getoption("guard_emulate")
    usual = _WORK_BUDGETS[tier or config.getoption("guard_tier")]
    return _GIGA * (usual if given is None else given)


def _checker(request: pytest.FixtureRequest) -> Callable[[KernelCase], None]:
    from pytest_vllm_guard.kernels import checks

    gpu, budget = _gpu_of(request), work_budget(request.config)

    def check(case: KernelCase) -> None:
        __tracebackhide__ = True
        share = checks.check_kernel(case, gpu, budget)
        if share is not None:
            request.node.user_properties.append(("guard_tolerance_used", round(share, 3)))
        if DEPLOYMENT in request.node.stash and gpu.launched:
            names = sorted(set(kernel_names(list(gpu.launched))))
            request.node.user_properties.append(("guard_kernels", names))

    return check
