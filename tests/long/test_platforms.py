"""What platforms and offline scripts start, on the real vLLM."""

import json
import shlex

import pytest

from ci.maintain.suite_runs import python_of
from tests.support.helpers import MODELS, NEWEST

OFFLINE = f"""
    from vllm import LLM, SamplingParams

    llm = LLM({str(MODELS / "windowed")!r}, skip_tokenizer_init=True, max_model_len=256,
              max_num_seqs=2, enable_sleep_mode=True)
    (done,) = llm.generate({{"prompt_token_ids": [1, 2]}}, SamplingParams(max_tokens=4))
    print("tokens:", len(done.outputs[0].token_ids))
"""


@pytest.mark.parametrize("stack", ["vllm-0.17.1", "vllm-0.26.0", NEWEST])
def test_the_command_that_an_offline_script_is_given_needs_no_weights(vllm_guard, write, stack):
    write(OFFLINE, "offline.py")
    refused = vllm_guard("check", "--gpu=h100", "offline.py", stack=stack)
    _, *words = shlex.split(refused.output.splitlines()[-1])
    words[words.index("python")] = python_of(stack)
    done = vllm_guard(*words, stack=stack)
    assert (refused.status, done.status) == (2, 0)
    assert "tokens: 4" in done.output
    assert "SIMULATED" in done.output.splitlines()[-1]


def test_a_flag_that_may_be_dynamos_is_no_failure_and_a_bad_value_is(check):
    worker = "python", "-m", "dynamo.vllm", f"--model={MODELS / 'windowed'}"
    run = check("--gpu=h100", "--", *worker, "--is-decode-worker", "--next-thing", "--dtype=wide")
    outcomes = {each["id"]: each["outcome"] for each in run.record["results"]}
    assert (list(run.problems), outcomes["check::--next-thing"]) == (["--dtype"], "not_checked")


def test_a_pod_is_not_blamed_for_the_executor_that_stands_in_for_ray(check, write):
    flags = [str(MODELS / "windowed"), "-tp=2", "--distributed-executor-backend=ray"]
    spec = {"containers": [{"image": "vllm/vllm-openai", "args": flags}]}
    pod = write(json.dumps({"apiVersion": "v1", "kind": "Pod", "spec": spec}), "pod.json")
    run = check("--guard-gpu=sim", "--gpu=h100", pod)
    assert (run.status, run.problems) == (3, {})
    assert run.deployment["settings"]["tensor_parallel_size"] == 2


def test_each_model_of_ray_serve_is_rehearsed_with_no_ray(vllm_guard, write, tmp_path):
    def model(name, **settings):
        source = {"model_id": name, "model_source": str(MODELS / "windowed")}
        settings |= {"enforce_eager": True, "max_num_seqs": 2, "max_model_len": 256}
        return {"model_loading_config": source, "engine_kwargs": settings}

    models = [model("one"), model("two", tensor_parallel_size=2)]
    write(f"applications: {json.dumps([{'args': {'llm_configs': models}}])}", "serve.yaml")
    words = "--guard-gpu=sim", "--gpu=h100", "--only=full", "--json=run.json", "serve.yaml"
    done = vllm_guard("rehearse", *words, stack=NEWEST)
    assert "Not fully checked: two. No problem found: one." in done.output
    results = json.loads((tmp_path / "run.two.json").read_text())["results"]
    unpassed = [each["id"] for each in results if each["outcome"] != "passed"]
    assert (done.status, unpassed[:1]) == (3, ["check::missing Ray"])
    assert "rehearsal::the whole" in {each["id"] for each in results}
