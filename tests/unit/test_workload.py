from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_vllm_guard.engine.oracles.step_report import CacheGroup, EngineLimits
from pytest_vllm_guard.engine.workloads.workload import draw

LIMITS = st.builds(
    EngineLimits,
    length=st.integers(2, 5000),
    chunk=st.integers(1, 2000),
    requests=st.integers(1, 40),
    groups=st.lists(st.sampled_from([1, 16, 64, 528]).map(CacheGroup), max_size=2).map(tuple),
    vocabulary=st.integers(2, 200_000),
    caches_prefixes=st.booleans(),
    drafts=st.integers(0, 7),
)
SERVER = EngineLimits(32768, 2048, 256, 150_000, (CacheGroup(16),), 16, True, 2)


class Added:
    def __init__(self, action):
        (self.name, self.prompt), self.options = action.arguments, action.options
        self.answer = self.options.get("max_tokens")


def parts_of(limits, seed=0, tasks=()):
    return {
        part.name: [[Added(each) for each in wave if each.verb == "add"] for wave in part.waves]
        for part in draw(limits, seed, tasks)
    }


@settings(max_examples=40, deadline=None)
@given(LIMITS)
def test_every_request_is_one_that_the_deployment_accepts(limits):
    for request in (each for waves in parts_of(limits).values() for w in waves for each in w):
        assert 1 <= len(request.prompt) <= limits.length - request.answer
        assert request.options.get("min_tokens", 1) <= request.answer
        assert max(request.prompt) < limits.vocabulary


def test_the_workload_reaches_the_limits():
    parts = parts_of(SERVER)
    ((longest,),), (crowd,) = parts["the longest context"], parts["the most requests"]
    assert len(longest.prompt) + longest.answer == SERVER.length
    assert len(crowd) > SERVER.requests
    assert len(parts["a prompt of several chunks"][0][0].prompt) > 2 * SERVER.chunk
    (first,), _, (again,) = parts["a prefix hit with a long tail"]
    assert again.prompt[:1024] == first.prompt[:1024]
    assert len(again.prompt) >= len(first.prompt) + 1000
    for each in parts["a preemption"][0]:
        assert len(each.prompt) // 16 < (len(each.prompt) + each.answer - 1) // 16


def test_no_two_requests_share_a_name():
    names = [each.name for waves in parts_of(SERVER).values() for w in waves for each in w]
    assert len(set(names)) == len(names)


def test_the_seed_decides_the_workload():
    assert draw(SERVER, 1) == draw(SERVER, 1) != draw(SERVER, 2)


@settings(max_examples=20, deadline=None)
@given(LIMITS)
def test_a_pooling_model_gets_each_task_and_prompts_that_fill_its_context(limits):
    parts = parts_of(limits, tasks=("embed", "token_embed"))
    requests = [each for waves in parts.values() for wave in waves for each in wave]
    assert {each.options.get("task") for each in requests} == {None, "token_embed"}
    lengths = [len(each.prompt) for each in requests]
    assert (min(lengths), max(lengths)) == (1, limits.length)
