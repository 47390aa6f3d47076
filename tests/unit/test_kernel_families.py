"""What every kernel family gets from the registry, and what it owes to it."""

import importlib
import subprocess
import sys
from dataclasses import dataclass

import pytest

from ci.maintain.sightings import sightings_of
from pytest_vllm_guard import known_bugs
from pytest_vllm_guard.core.errors import HarnessError
from pytest_vllm_guard.datatypes.cases import AttentionCase
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.kernels.mla import MlaCase
from pytest_vllm_guard.kernels.moe import MoeCase
from pytest_vllm_guard.kernels.product import ProductCase
from pytest_vllm_guard.kernels.protocol import KernelCase
from pytest_vllm_guard.kernels.recurrent import RecurrentCase
from pytest_vllm_guard.kernels.registry import facts_of, families
from pytest_vllm_guard.kernels.sampling import SamplingCase
from pytest_vllm_guard.kernels.sparse_index import SparseIndexCase
from pytest_vllm_guard.seams.signatures import call_with_known
from tests.support.surface import IMPORTS


@pytest.mark.parametrize("family", families(), ids=lambda family: family.name)
def test_a_family_has_a_case_and_is_named_for_its_folder(family):
    assert family is importlib.import_module(f"pytest_vllm_guard.kernels.{family.name}").FAMILY
    assert all(hasattr(family.case_type, name) for name in ("id", "size", "facts"))
    assert family.case_type.__name__ in IMPORTS[family.case_type.__module__]


def test_a_renamed_option_is_a_gap_unless_it_is_optional():
    def configure(page_size=16):
        return page_size

    assert call_with_known(configure, "swap_space", page_size=64, swap_space=0) == 64
    with pytest.raises(HarnessError, match="configure does not take block_size"):
        call_with_known(configure, "swap_space", block_size=64, swap_space=0)


def test_finding_the_families_imports_no_library():
    code = "import sys; from pytest_vllm_guard.kernels.registry import families; families()"
    loaded = subprocess.check_output([sys.executable, "-c", f"{code}; print(*sys.modules)"])
    assert not {b"numpy", b"torch", b"vllm", b"flashinfer"} & set(loaded.split())


@dataclass
class LookAlike:
    id = "it"
    size = 1

    def facts(self):
        return {"backend": "triton", "dtype": "fp8"}


def test_one_familys_known_bug_does_not_explain_anothers_failure():
    def bug_of(case):
        (seen,) = sightings_of(known_bugs.catalogue()["vllm_42080"])
        return known_bugs.identify(facts_of(case), PROFILES["h100"].simulated(), seen.finding, {})

    assert isinstance(LookAlike(), KernelCase)
    assert bug_of(AttentionCase("vllm", "triton", (1,), (9,), dtype="fp8")).id == "vllm_42080"
    assert bug_of(LookAlike()) is None


@pytest.mark.parametrize(
    ("api", "backend"), [("batch_decode", "fa3"), ("cascade", "fa2"), ("vllm", "flashinfer")]
)
def test_a_backend_that_the_api_lacks_is_refused(api, backend):
    with pytest.raises(ValueError, match=f"with {api}, backend must be one of"):
        AttentionCase(api, backend, (1,), (9,))


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: MlaCase("FLASH", (1,), (9,)), "backend must be one of fa2, fa3, cutlass, TRI"),
        (lambda: MlaCase("cutlass", (1,), (9,)), "128 heads"),
        (lambda: MlaCase("fa2", (5,), (4,)), "more queries than keys"),
        (lambda: MlaCase("fa2", (1,), (4,), dtype="fp8"), "need one of vLLM's backends"),
        (lambda: RecurrentCase("gdn", ((0,),)), "a chunk must have a token"),
        (lambda: RecurrentCase("gdn", ((),), decodes=0), "there must be a step"),
        (lambda: SamplingCase("mask", 1, 100), "needs top_k or top_p"),
        (lambda: SamplingCase("rejection", 1, 100), "needs drafts"),
        (lambda: MoeCase("grouped", 1, experts=6), "4 equal groups"),
        (lambda: ProductCase("cutlass", "nvfp4", (1,), 64, 48), "a multiple of 32"),
        (lambda: ProductCase("deep_gemm", "fp8_block", (1, 2), 128, 128), "need a grouping"),
        (lambda: SparseIndexCase((1,), (9,), top_k=100), "a multiple of 128"),
    ],
)
def test_a_case_that_cannot_run_says_why(make, complaint):
    with pytest.raises(ValueError, match=complaint):
        make()


def test_a_recurrent_request_goes_on_from_its_last_accepted_token():
    steps = list(RecurrentCase("gdn", ((7, 2), (4,)), decodes=2, drafts=2).steps())
    assert [[(t.request, t.computed, t.tokens, t.kept) for t in step] for step in steps] == [
        [(0, 0, 7, 7), (1, 0, 4, 4)],
        [(1, 4, 3, 3), (0, 7, 2, 2)],
        [(0, 9, 3, 3), (1, 7, 3, 1)],
        [(0, 12, 3, 1), (1, 8, 3, 2)],
    ]
