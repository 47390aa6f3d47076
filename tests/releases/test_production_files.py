"""vLLM itself, on a deployment that names production. Every listener is this test's own."""

import contextlib
import json
import os
import select
import shlex
import socket
import subprocess

import pytest

from ci.maintain.suite_runs import CHECKOUT, python_of
from pytest_vllm_guard.datatypes.model_configs import LLAMA
from tests.support.checkpoints import tensors_of
from tests.support.helpers import NEWEST
from tests.support.shards import header_of, write_files

CONFIG = LLAMA | {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 512}
SMALL = shlex.split("--enforce-eager --max-model-len 256 --max-num-seqs 4")


@pytest.fixture
def listeners():
    with contextlib.ExitStack() as stack:
        names = ("events", "replay", "traces", "hub")
        yield {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))) for name in names}


@pytest.fixture
def model(tmp_path):
    return write_files(tmp_path / "model", {"config.json": json.dumps(CONFIG).encode()})


@pytest.mark.parametrize("stack", [NEWEST])
def test_a_rehearsal_touches_nothing_that_the_file_names(
    vllm_guard, write, model, listeners, tmp_path, stack
):
    port = {name: each.getsockname()[1] for name, each in listeners.items()}
    (store := tmp_path / "store").mkdir()
    plugin = write(f"open('{tmp_path}/ran', 'w')", "model/parser.py")
    events = {"enable_kv_cache_events": True, "endpoint": f"tcp://127.0.0.1:{port['events']}"}
    events["replay_endpoint"] = f"tcp://127.0.0.1:{port['replay']}"
    connector = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    connector["kv_connector_extra_config"] = {"shared_storage_path": str(store)}
    words = [
        *(f"HF_ENDPOINT=http://127.0.0.1:{port['hub']}", f"VLLM_CACHE_ROOT={store}"),
        f"VLLM_LOGGING_CONFIG_PATH={write('{}', 'logging.json')}",
        *("vllm", "serve", str(model), *SMALL, "--attention-backend=TRITON_ATTN"),
        *("--num-gpu-blocks-override=256", "--trust-remote-code"),
        "--no-enable-prefix-caching",  # with it, older vLLM has this connector count negative hits
        f"--otlp-traces-endpoint=http://127.0.0.1:{port['traces']}",
        f"--kv-events-config={json.dumps(events)}",
        f"--kv-transfer-config={json.dumps(connector)}",
        f"--reasoning-parser-plugin={plugin}",
    ]
    script = write(shlex.join(words), "serve.sh")
    run = vllm_guard("rehearse", "--only=full", "--gpu=h100", "--json=r.json", script, stack=stack)

    assert select.select(listeners.values(), [], [], 0)[0] == []
    assert (list(store.iterdir()), (tmp_path / "ran").exists()) == ([], False)
    deployment = json.loads((tmp_path / "r.json").read_text())["deployments"]["h100"]
    rehearsal = deployment["rehearsal"]
    assert (run.status, rehearsal["finished"], rehearsal["gaps"]) == (3, True, [])
    unchecked = [each for each in deployment["judgements"] if each["outcome"] != "passed"]
    left_out = ["VLLM_LOGGING_CONFIG_PATH", "code of --reasoning-parser-plugin"]
    assert [each["subject"] for each in unchecked] == left_out
    (moved,) = (each for each in rehearsal["left_out"] if "private place" in each)
    assert all(name in moved for name in ("--otlp", "--kv-events-config", "shared_storage_path"))
    assert "we refused" not in run.output


def on_real_gpus(model, *flags, stack=NEWEST, variables=(), act="full"):
    script = CHECKOUT / "tests/support/real_branch.py"
    words = [*variables, "vllm", "serve", model, *SMALL, "--dtype=float32", *flags]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    command = [python_of(stack), script, act, *words]
    return json.loads(subprocess.check_output(command, env=offline, timeout=1500))


def test_on_real_gpus_a_failed_worker_keeps_its_cause(model):
    tensors = tensors_of(CONFIG) | {"model.layers.1.mlp.down_proj.weight": ("BF16", [256, 96])}
    write_files(model, {"model.safetensors": header_of(tensors)[0]})
    rehearsal = on_real_gpus(model, "-tp=2", "--nnodes=2", "--master-addr=master.localhost")
    failure = rehearsal["failure"]
    assert (rehearsal["gaps"], rehearsal["ranks"], failure["stage"]) == ([], [0, 1], "load")
    assert "96" in failure["finding"]["summary"]
    assert "multiproc_executor" not in failure["finding"]["where"]
    assert failure["detail"].startswith("In VllmWorker-")
