"""A pytest plugin that runs each known bug's test with other faults planted in the library.

A fault is planted in the test's own process, after the engine's smoke check. Its name joins the id.
"""

import functools
import importlib

import pytest

from pytest_vllm_guard.kernels.sampling import SamplingCase
from pytest_vllm_guard.known_bugs import catalogue

WORDS = "a planted fault"
PAGED, RAGGED = "BatchPrefillWithPagedKVCacheWrapper", "BatchPrefillWithRaggedKVCacheWrapper"
WRAPPERS = (PAGED, RAGGED, "BatchDecodeWithPagedKVCacheWrapper")


def fail(*arguments, **options):
    raise AssertionError(WORDS)


def failing(function):
    """Keeps the signature, which the adapters probe."""
    return functools.wraps(function)(lambda *arguments, **options: fail())


def library_calls(method):
    import flashinfer

    yield from ((getattr(flashinfer, name), method) for name in WRAPPERS)
    yield flashinfer.mla.BatchMLAPagedAttentionWrapper, method
    yield flashinfer, "single_decode_with_kv_cache"
    yield flashinfer.decode, "trtllm_batch_decode_with_kv_cache"


def calls_of(request, method):
    case = request.getfixturevalue("case")
    if isinstance(case, SamplingCase):
        sampler = importlib.import_module("vllm.v1.sample.ops.topk_topp_sampler")
        return [(sampler, "apply_top_k_top_p")]
    if case.backend != "triton":
        return library_calls(method)
    backend = importlib.import_module("vllm.v1.attention.backends.triton_attn")
    return [(backend.TritonAttentionImpl, "forward")]


def an_error_in_the_plan(request, patch):
    for owner, name in calls_of(request, "plan"):
        patch(owner, name, failing(getattr(owner, name)))


def an_error_in_the_run(request, patch):
    for owner, name in calls_of(request, "run"):
        patch(owner, name, failing(getattr(owner, name)))


def a_wrong_head(request, patch):
    def spoiling(run):
        @functools.wraps(run)
        def spoiled(*arguments, **options):
            result = run(*arguments, **options)
            output = result[0] if isinstance(result, tuple) else result
            output[:, 0] = 1
            return result

        return spoiled

    for owner, name in calls_of(request, "run"):
        patch(owner, name, spoiling(getattr(owner, name)))


def scheduler_of(request):
    return request.getfixturevalue("engine").driver.core.scheduler


def after_each_step(request, patch, change):
    scheduler = scheduler_of(request)
    update = scheduler.update_from_output

    def changed(*arguments):
        outputs = update(*arguments)
        for output in (each for client in outputs.values() for each in client.outputs):
            change(output)
        return outputs

    patch(scheduler, "update_from_output", changed)


def an_assertion_in_the_scheduler(request, patch):
    after_each_step(request, patch, fail)


def wrong_tokens(request, patch):
    def change(output):
        output.new_token_ids = [token ^ 1 for token in output.new_token_ids]

    after_each_step(request, patch, change)


def a_negative_counter(request, patch):
    """The scenario goes on past this one, so it meets its own bug too."""
    patch(scheduler_of(request), "num_waiting_for_streaming_input", -100)


def faults_for(bug):
    """Returns each fault that comes before the bug or beside it, with the words of its finding."""
    if bug.scenario is None:  # these faults cannot reach a rehearsal's engine, in its own process
        return {}
    if bug.kernel_family is None:
        return {
            an_assertion_in_the_scheduler: WORDS,
            wrong_tokens: "tokens: token 1 of answer 1",
            a_negative_counter: "counters: num_waiting_for_streaming_input",
        }
    faults = {an_error_in_the_plan: WORDS}
    codes = [symptom.get("code", "") for symptom in bug.symptoms]
    if any(code.startswith("plan_audit") for code in codes):
        faults[an_error_in_the_run] = WORDS
    if any(code.startswith(("output", "log-sum-exp", "kernel.race")) for code in codes):
        faults |= {a_wrong_head: "output: "} if bug.in_kernel else {}
    return faults


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("known_bug"):
        metafunc.parametrize("planted", faults_for(catalogue()[mark.args[0]]), indirect=True)


@pytest.fixture(autouse=True)
def planted(request, monkeypatch):
    request.param(request, monkeypatch.setattr)
