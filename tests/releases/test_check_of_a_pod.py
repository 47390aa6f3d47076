"""`check` of all that stands round the engine: its pod, and what its API server loads."""

import json

from tests.support.helpers import MODELS


def test_a_pod_that_cannot_start(check, write, tmp_path):
    write('{"r": 64, "lora_alpha": 1, "target_modules": ["q_proj"]}', "wide/adapter_config.json")
    config = f"""
        model: {MODELS / "windowed"}
        tensor-parallel-size: 8
        port: 80
        api-key: LEAK-0123456789
        enable-lora: true
        max-lora-rank: 16
        lora-modules: [wide={tmp_path}/wide, far=/no/such]
        middleware: vllm.no_such_module.Auth
        chat-template: /etc/vllm/chat.jinja
        ssl-certfile: /no/such.crt
    """
    files = {"a.yaml": config, "chat.jinja": "{% for m in messages %}"}
    container = {
        "image": "vllm/vllm-openai",
        "args": ["--config", "/etc/vllm/a.yaml", "--chat-template", "/etc/vllm/chat.jinja"],
        "resources": {"limits": {"nvidia.com/gpu": 4}},
        "volumeMounts": [{"name": "c", "mountPath": "/etc/vllm"}],
    }
    pod = {"containers": [container], "volumes": [{"name": "c", "configMap": {"name": "c"}}]}
    items = [
        {"apiVersion": "v1", "kind": "Pod", "spec": pod},
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "c"}, "data": files},
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "vllm"}}
        | {"spec": {"ports": [{"port": 80}]}},
    ]
    manifests = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
    run = check("--gpu=b200", write(manifests, "pod.json"))

    expected = {
        "GPUs": "it needs 8, and the pod's `nvidia.com/gpu: 4` gives it 4",
        "/dev/shm": "a pod with no volume there has 64 MiB",
        "VLLM_PORT": "appears to be a URI",
        "--middleware vllm.no_such_module.Auth": "cannot be imported",
        "--chat-template": "does not compile",
        "--lora-modules wide": "greater than max_lora_rank",
    }
    assert (run.status, run.problems.keys()) == (1, expected.keys())
    assert all(text in run.problems[subject] for subject, text in expected.items()), run.problems
    outcomes = {each["id"]: each["outcome"] for each in run.record["results"]}
    assert outcomes["check::--lora-modules far"] == "not_checked"
    assert outcomes["check::--ssl-certfile"] == "not_checked"
    assert outcomes["check::--max-lora-rank"] == "passed"
    assert not outcomes.keys() & {"check::--port", "check::--api-key"}
    assert {"--port", "--api-key"} <= set(run.deployment["unexercised"])
    assert "LEAK" not in run.output + str(run.record)
