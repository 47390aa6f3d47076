"""Workers for try_measure.py on the CPU platform, one of which has the fault that a file names.

The file is read at each step, so one server can show every fault in turn.
"""

from __future__ import annotations

import json
import math
import os
import time
from pathlib import Path
from typing import Any

import wrapt
from triton.runtime.interpreter import InterpretedFunction
from vllm.v1.attention.backends import triton_attn
from vllm.v1.core import kv_cache_utils
from vllm.v1.worker.gpu.sample import logprob

from pytest_vllm_guard.simulator.cpu_platform.worker import CpuWorker

fault: dict[str, float] = {}
_requests_in_the_step = 0


def _read_the_fault() -> None:
    fault.clear()
    fault.update(json.loads(Path(os.environ["PLANTED_FAULT"]).read_text()))


def _shifting(_model: Any, arguments: Any, options: Any) -> Any:
    if edge := fault.get("positions_after"):
        options["positions"] = options["positions"] + (options["positions"] >= edge)
    return arguments, options


def _scaling(call: Any, _: Any, arguments: Any, options: Any) -> Any:
    scale = fault.get("scale", fault.get("scale_in_batches", 1) if _requests_in_the_step > 1 else 1)
    return call(*arguments, **options | {"softmax_scale": options["softmax_scale"] * scale})


def _spoiling(call: Any, _: Any, arguments: Any, options: Any) -> Any:
    """This leaves the tokens as they were, for NaN in the logits can end the engine."""
    return call(*arguments, **options) * (math.nan if fault.get("nan") else 1)


def _hashing(call: Any, _: Any, arguments: Any, options: Any) -> Any:
    """With no parent in its hash, a block is found again behind another beginning."""
    function, parent, *rest = arguments
    is_stale = "stale_block" in json.loads(Path(os.environ["PLANTED_FAULT"]).read_text())
    return call(function, None if is_stale else parent, *rest, **options)


def _slowly(call: Any, *arguments: Any) -> Any:
    started = time.perf_counter()
    result = call(*arguments)
    end = started + (time.perf_counter() - started) * fault.get("slower", 1)
    while time.perf_counter() < end:
        pass
    return result


def _widening(run: Any, kernel: Any, arguments: Any, options: Any) -> Any:
    """The interpreter's time goes by blocks, and a real model's vocabulary has many."""
    if kernel.fn.__name__ in ("_ranks_kernel", "_topk_log_softmax_kernel"):
        size = dict(zip(kernel.arg_names, arguments, strict=False)).get("vocab_size", 0)
        options["BLOCK_SIZE"] = max(options["BLOCK_SIZE"], 1 << size.bit_length())
    return run(*arguments, **options)


class SoundWorker(CpuWorker):
    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        wrapt.wrap_function_wrapper(InterpretedFunction, "run", _widening)


class FaultyWorker(SoundWorker):
    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        self.model_runner.model.register_forward_pre_hook(_shifting, with_kwargs=True)
        wrapt.wrap_function_wrapper(triton_attn, "unified_attention", _scaling)
        wrapt.wrap_function_wrapper(logprob, "compute_token_logprobs", _spoiling)
        wrapt.wrap_function_wrapper(kv_cache_utils, "hash_block_tokens", _hashing)

    def execute_model(self, scheduler_output: Any) -> Any:
        global _requests_in_the_step
        _read_the_fault()
        _requests_in_the_step = len(scheduler_output.num_scheduled_tokens)
        return _slowly(super().execute_model, scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        return _slowly(super().sample_tokens, grammar_output)
