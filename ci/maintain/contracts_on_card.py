"""A pytest plugin that runs each contract beside its real kernel, on a card, and compares them.

In vLLM's source, with no folder `vllm/` and with this checkout on the import path:

    pytest -n16 -pci.maintain.contracts_on_card

The calls come from vLLM's own tests: each contract's proof, and a few more. A contract works on a
copy of the memory from before the launch. A test fails if the two leave different values.
This has not yet run on a card, so its limit is a first guess.
"""

from __future__ import annotations

import os
import random
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map_only

from ci.maintain.prove_contracts import proofs_of
from ci.maintain.smallest_cases import size_of
from pytest_vllm_guard.simulator.contracts import every_contract
from pytest_vllm_guard.simulator.contracts.contract import Contract

_MORE = {
    "attention/test_deepgemm_attention": "deepgemm_fp8_mqa_logits deepgemm_fp8_fp4_paged_mqa_logits"
    " deepgemm_paged_mqa_packed_manager_block_stride",
    "attention/test_flashmla_sparse": "sparse_flashmla_decode_matches_cache_writer_scales"
    " sparse_flashmla_prefill_smoke sparse_flashmla_prefill_on_the_kv_cache_at_allocation",
    "attention/test_mla_cross_layer_kernel_equivalence": "flashmla_dense_decode_unified_slot_view"
    " flashmla_fp8_sparse_decode_unified_slot_view flashattn_mla_dense_decode_unified_slot_view"
    " flashmla_dense_fp8_decode_unified_slot_view",
    "moe/test_moe_permute_unpermute": "moe_permute_unpermute moe_permute_reuses_scratch_buffers"
    " moe_permute_ignores_invalid_expert_ids_with_scratch"
    " moe_permute_invalid_expert_ids_without_expert_map",
    "quantization/test_cutlass_scaled_mm": "cutlass_int8_gemm cutlass_fp8_gemm_padded",
    "quantization/test_marlin_gemm": "marlin_gemm_subset_input marlin_gemm_with_bias",
    "../v1/attention/test_sparse_mla_backends": "sparse_backend_decode_correctness",
    "test_fused_inv_rope_fp8_quant": "einsum_end_to_end",
    "test_top_k_per_row": "cooperative_topk_cs2 cooperative_topk_rows_shorter_than_stride",
}
_NO_CONTRACT = "FlashInferTRTLLM"
_CASES_A_TEST = 40
_UNWRITTEN = 0xFB
"""A new tensor is full of this byte before the contract works."""
# Only the kernel reads these, so a contract has its own layout, and is given that later.
_PRIVATE = {
    "machete_prepack_B": ("result",),
    "humming::repack_weight": ("outputs",),
    "FlashAttention 3's scheduler": ("result",),
    "FlashMLA": ("result[2]", "result[3]"),
    "FlashMLA's scheduler in fp8": ("result[0]", "result[1]"),
    "DeepGEMM's scheduler of the indexer": ("result",),
}
_UNORDERED = {"vLLM's top-k of an indexer": "output"}
_LIMIT = 0.02
"""This is a share of a tensor's largest value."""

_private: dict[int, tuple[Tensor, Tensor]] = {}
"""At an address, this has the card's bytes and the contract's."""
_calls: list[dict[str, Any]] = []


def _bytes_of(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _over(memory: Tensor, like: Tensor) -> Tensor:
    empty = torch.empty(0, dtype=like.dtype, device="cpu")
    return empty.set_(memory.untyped_storage(), like.storage_offset(), like.shape, like.stride())


class _Copies(dict[int, Tensor]):
    """Has a copy on the CPU of each allocation, by its address on the card."""

    def of(self, tensor: Tensor, is_new: bool = False) -> Tensor:
        if (address := tensor.untyped_storage().data_ptr()) not in self:
            held = _bytes_of(tensor).to("cpu", copy=True)
            theirs, ours = _private.get(address, (held, held))
            self[address] = ours.clone() if torch.equal(theirs, held) and not is_new else held
            if is_new:
                held.fill_(_UNWRITTEN)
        return _over(self[address], tensor)


def _error(ours: Tensor, theirs: Tensor) -> float:
    """Returns the largest difference, as a share of the largest value."""
    if not ours.is_floating_point():
        return float(not torch.equal(ours, theirs))
    ours, theirs = ours.double(), theirs.double()
    is_same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    largest = theirs.nan_to_num(0, 0, 0).abs().max().clamp(min=1e-30)
    return float((ours - theirs).nan_to_num(torch.inf).where(~is_same, 0).abs().max() / largest)


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))


class _BesideItsKernel(Contract):
    def _stand_in(
        self,
        launch: Callable[[], Any],
        given: dict[str, Any],
        defaults: dict[str, Any],
        nothing: Any = None,
    ) -> Any:
        if torch.cuda.is_current_stream_capturing():
            return launch()
        if unknown := self.unknown_argument(given, defaults, nothing):
            _calls.append({"contract": self.name, "declined": f"its argument {unknown}"})
            return launch()
        copies, arguments = _Copies(), self.arguments_of_work(defaults | given)
        ours = tree_map_only(Tensor, copies.of, arguments)
        result = launch()
        our_result = tree_map_only(Tensor, lambda each: copies.of(each, is_new=True), result)
        before = {address: each.clone() for address, each in copies.items()}
        try:
            with torch.device("cpu"), torch.no_grad():
                self.work(our_result, **ours)
        except NotImplementedError as gap:
            _calls.append({"contract": self.name, "declined": str(gap)})
            return result
        found = dict(self._compare(arguments | {"result": result}, copies, before))
        _calls.append({"contract": self.name, "errors": found})
        return result

    def _compare(
        self, values: dict[str, Any], copies: _Copies, before: dict[int, Tensor]
    ) -> Iterator[tuple[str, float]]:
        """Only what the contract wrote counts, since a kernel may also fill its padding."""
        for (first, *rest), tensor in tree_leaves_with_path(values):
            if not (isinstance(tensor, Tensor) and tensor.numel()):
                continue
            name, address = first.key + keystr(rest), tensor.untyped_storage().data_ptr()
            if name in _PRIVATE.get(self.name, ()):
                _private[address] = _bytes_of(tensor).cpu(), copies[address]
                continue
            ours, theirs, old = (
                copies.of(tensor),
                tensor.detach().cpu(),
                _over(before[address], tensor),
            )
            if name == _UNORDERED.get(self.name):
                ours, theirs = ours.sort().values, theirs.sort().values
            written = _bits(ours) != _bits(old)
            if written.any():
                pair = (_bits(each)[written].view(each.dtype) for each in (ours, theirs))
                yield name, _error(*pair)


def _tests() -> set[str]:
    proofs = (proof for each in every_contract() for proof in proofs_of(each.name, each.proof))
    return {each.test for each in proofs if each.project == "vllm" and each.gpu == "h100"} | {
        os.path.normpath(f"tests/kernels/{file}.py::test_{name}")
        for file, names in _MORE.items()
        for name in names.split()
    }


_TESTS = _tests()


def pytest_configure(config: pytest.Config) -> None:
    if config.args_source != config.ArgsSource.ARGS:
        config.args = sorted({each.partition("::")[0] for each in _TESTS})
    for contract in every_contract():
        if type(contract) is Contract:
            _BesideItsKernel(**vars(contract)).install()


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Collector, name: str) -> list[Any] | None:
    is_ours = not collector.nodeid.startswith("tests/")
    return None if is_ours or f"{collector.nodeid}::{name}" in _TESTS else []


@pytest.hookimpl(wrapper=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> Generator[None]:
    """The largest cases would take the CPU too long."""
    yield
    calls = [each for each in metafunc._calls if _NO_CONTRACT not in each.id]
    calls = sorted(calls, key=lambda call: size_of(list(call.params.values())))
    calls = calls[: max(_CASES_A_TEST, len(calls) // 2)]
    metafunc._calls[:] = random.Random(0).sample(calls, min(_CASES_A_TEST, len(calls)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    _calls.clear()
    _private.clear()
    try:
        yield
    finally:
        item.user_properties.append(("calls", _calls.copy()))
    for call in _calls:
        assert max(call.get("errors", {}).values(), default=0) <= _LIMIT, call


def pytest_terminal_summary(terminalreporter: Any) -> None:
    errors = defaultdict(list)
    for report in (
        each for name in ("passed", "failed") for each in terminalreporter.getreports(name)
    ):
        for call in dict(report.user_properties).get("calls", ()):
            for name, error in call.get("errors", {}).items():
                errors[f"{call['contract']}, {name}"].append(error)
    for name, found in sorted(errors.items()):
        terminalreporter.line(f"{name}: {len(found)} calls, off by at most {max(found):.2g}")
