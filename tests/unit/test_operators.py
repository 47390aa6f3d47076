"""The commands that KServe, llm-d, Dynamo, Ray Serve and SkyPilot make of their own files."""

import json
import shlex
import subprocess

import pytest
import yaml

from ci.benchmarks import reading
from pytest_vllm_guard.cli import main
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.deployment.commands import from_file, from_text
from pytest_vllm_guard.upgrade.images import release_of
from tests.unit.test_platforms import IMAGE, KSERVE, MIB, env, gpus, read, resource, service

__all__ = ["read"]


def line(command):
    return shlex.join(command.arguments)


def hugging_face(*arguments, predictor=None, **model):
    return service(predictor, modelFormat={"name": "huggingface"}, args=arguments, **model)


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        (
            hugging_face("--model_name", "x", "--model_id=org/m", "--max_length", "9", "--seed=1"),
            "--model=org/m --max-model-len=9 --seed=1",
        ),
        (
            hugging_face("--model_revision=v1", "-tp", "2", storageUri="hf://org/m", **gpus(4)),
            "--model=org/m --revision=v1 --tensor-parallel-size=4",
        ),
        (
            hugging_face(predictor={"workerSpec": {"pipelineParallelSize": 2}}, **gpus(4)),
            "--model=/mnt/models --tensor-parallel-size=1 --pipeline-parallel-size=2 "
            "--distributed-executor-backend=ray",
        ),
        (service(storageUri="hf://org/m"), "--model=org/m --served-model-name=chat"),
    ],
)
def test_an_inference_service_gets_kserves_own_runtime(read, document, expected):
    command = read(document)
    assert (line(command), command.shared_memory) == (expected, None)
    assert "KServe's own" in command.assumptions[0]


def llm_service(kind="LLMInferenceService", name="llm", main=None, **spec):
    template = {"template": {"containers": [{"name": "main", **main}]}} if main else {}
    return resource(kind, template | spec, name, KSERVE)


MODEL = {"uri": "hf://org/m"}


def test_an_llm_service_is_laid_over_its_configurations_and_its_preset(read):
    flag = """--x '{"a": "{{ ChildName .ObjectMeta.Name `-s` }}"}'"""
    added = env(VLLM_ADDITIONAL_ARGS=flag, VLLM_A="base")
    base = llm_service("LLMInferenceServiceConfig", "base", {"env": added, **gpus(2)}, model=MODEL)
    own = {"env": env(VLLM_A="own"), "args": ["--seed 1"], "image": IMAGE}
    references = [{"name": "base"}, {"name": "kserve-config-llm-template"}]
    command = read(base, llm_service(main=own, baseRefs=references, parallelism={"tensor": 2}))
    assert line(command) == (
        """org/m --served-model-name llm --tensor-parallel-size 2 --x '{"a": "llm-s"}' --seed 1"""
    )
    assert (command.variables["VLLM_A"], command.image) == ("own", IMAGE)
    assert (command.gpus.size, command.shared_memory.size) == (2, 1024 * MIB)
    assert "VLLM_ADDITIONAL_ARGS" in command.own_variables


def test_the_roles_of_an_llm_service(read):
    wide = {"worker": {}, "parallelism": {"data": 16, "dataLocal": 8, "expert": True}}
    model = MODEL | {"lora": {"adapters": [{"name": "a"}], "maxRank": 64}}
    document = llm_service(model=model, prefill={"kvCacheOffloading": {"cpu": "1Ki"}}, **wide)
    decode, prefill = (read(document, server=each) for each in ("decode", "prefill"))
    assert line(decode) == (
        "org/m --served-model-name llm --api-server-count 8 --enable-expert-parallel "
        "--data-parallel-size 16 --data-parallel-size-local 8 --data-parallel-address 127.0.0.1 "
        "--data-parallel-start-rank 0 --enable-lora --max-lora-rank=64"
    )
    assert (decode.shared_memory.size, list(decode.missing)) == (8192 * MIB, ["adapters"])
    assert json.loads(prefill.arguments[4])["kv_connector_extra_config"]["cpu_bytes_to_use"] == 1024


def test_a_group_knows_its_size_and_a_topic_need_not_know_its_pod(read):
    script = (
        "FIRST=$(( ${LWS_WORKER_INDEX:-9} * LOCAL ))\n"
        "vllm serve m -dp $((LWS_GROUP_SIZE * LOCAL)) -dpr $FIRST "
        '--kv-events-config "{$POD_IP}" \\\n'
    )
    server = {"image": IMAGE, "command": ["bash", "-c", script], "env": env(LOCAL="8")}
    group = {"size": 3, "workerTemplate": {"spec": {"containers": [server]}}}
    command = read(resource("LeaderWorkerSet", {"leaderWorkerTemplate": group}))
    assert line(command) == "m -dp 24 -dpr 0 --kv-events-config '{0}'"


@pytest.mark.parametrize("text", ["A*2+1", " (A + $B) / 2 ", "${C:-4} % 3", "A - B", "A*(B+1)"])
def test_arithmetic_is_that_of_bash(text):
    script = f"A=7; B=2; RUN $(({text}))"
    due = subprocess.check_output(["bash", "-c", script.replace("RUN", "echo")], text=True).strip()
    assert from_text(script.replace("RUN", "vllm serve m --seed")).arguments[-1] == due


@pytest.mark.parametrize(
    "text", ["(2-7)/2", "010", "A++", "1/0", "2**3", "C", "$B*2", "1e3", "1_0"]
)
def test_other_arithmetic_is_refused(text):
    with pytest.raises(SetupError, match="only running"):
        from_text(f"A=7; B=A=1; vllm serve m --seed $(({text}))")


def test_an_address_need_not_be_known_in_an_eval():
    command = from_text('AT=$(getent x); eval "exec vllm serve m --data-parallel-address $AT"')
    assert command.arguments[-1] == "127.0.0.1"
    with pytest.raises(SetupError, match="only running"):
        from_text('AT=$(getent x); eval "exec vllm serve m $AT"')


def graph(spec):
    return resource("DynamoGraphDeployment", spec, version="nvidia.com/v1alpha1")


def older_worker(flags, count="2", **fields):
    main = {"image": "vllm-runtime:1", "args": [f"python3 -m dynamo.vllm --model $M {flags}"]}
    worker = {"extraPodSpec": {"mainContainer": main}, "resources": {"limits": {"gpu": count}}}
    front = {"componentType": "frontend", "extraPodSpec": {"mainContainer": {"image": "vllm-x"}}}
    return graph({"envs": env(M="m"), "services": {"Front": front, "W": worker | fields}})


TWO_NODES = {"multinode": {"nodeCount": 2}}


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        (
            older_worker("--connector nixl kvbm --is-decode-worker --seed 1 --dyn-x=$(y)"),
            "--seed 1 --enable-prefix-caching",
        ),
        (older_worker("--no-enable-prefix-caching"), "--no-enable-prefix-caching"),
        (
            older_worker("--tensor-parallel-size 4", **TWO_NODES),
            "--tensor-parallel-size 4 --enable-prefix-caching --distributed-executor-backend=mp "
            "--nnodes=2 --node-rank=0",
        ),
        (
            older_worker("--data-parallel-size 4", **TWO_NODES),
            "--data-parallel-size 4 --enable-prefix-caching --data-parallel-hybrid-lb "
            "--data-parallel-size-local=2 --data-parallel-start-rank=0",
        ),
    ],
)
def test_a_worker_of_dynamo(read, document, expected):
    command = read(document)
    assert line(command) == f"--model m {expected}"
    assert (command.gpus.size, command.shared_memory.size) == (2, 8192 * MIB)
    assert command.front_end == "Dynamo"
    assert not any("another server" in each for each in command.assumptions)


def test_dynamos_newer_api(read):
    main = {"name": "main", "command": ["python3", "-m", "dynamo.vllm"], "args": ["--model=$(M)"]}
    worker = {"podTemplate": {"spec": {"containers": [main | gpus(1)]}}, "sharedMemorySize": "1Mi"}
    command = read(graph({"env": env(M="m"), "components": [worker]}))
    assert (command.arguments[0], command.shared_memory.size) == ("--model=m", MIB)


def test_unknown_words_do_not_vanish_with_a_front_ends_flag():
    for flags in ("--is-decode-worker $(more)", "--namespace a $(more)"):
        with pytest.raises(SetupError, match="only running"):
            from_text(f"python -m dynamo.vllm --model m {flags}")


SERVE = """
applications:
- runtime_env: {env_vars: {VLLM_A: app, VLLM_B: app}}
  args:
    llm_configs:
    - model_loading_config: {model_id: org/small}
      engine_kwargs: {max_model_len: 9, disable_log_stats: false, enforce_eager: true, seed: null}
    - model_loading_config: {model_id: big, model_source: org/big}
      runtime_env: {env_vars: {VLLM_B: $(own)}}
      engine_kwargs:
        tensor_parallel_size: 2
        enable_prefix_caching: false
        limit_mm_per_prompt: {image: 1}
        cudagraph_capture_sizes: [1, 2]
"""


def ray_service(config=SERVE):
    pods = [{"image": "head"}, {"image": "worker", "env": env(VLLM_A="pod"), **gpus(1)}]
    groups = [{"template": {"spec": {"containers": [each]}}} for each in pods]
    cluster = {"headGroupSpec": groups[0], "workerGroupSpecs": groups[1:]}
    return resource("RayService", {"serveConfigV2": config, "rayClusterConfig": cluster})


@pytest.mark.parametrize("document", [SERVE, ray_service()], ids=["alone", "RayService"])
def test_the_models_of_ray_serve(read, document):
    small, big = (read(document, server=each) for each in ("small", "big"))
    assert (
        line(small) == "org/small --served-model-name=org/small --max-model-len=9 --enforce-eager"
    )
    assert line(big) == (
        "org/big --served-model-name=big --distributed-executor-backend=ray "
        "--tensor-parallel-size=2 --no-enable-prefix-caching "
        """'--limit-mm-per-prompt={"image": 1}' --cudagraph-capture-sizes 1 2"""
    )
    assert (big.variables, big.gpus) == ({"VLLM_A": "app", "VLLM_B": "$(own)"}, None)
    assert big.image == ("" if document is SERVE else "worker")


TASK = """
envs: {MODEL: org/m}
secrets: {WORD: never-to-be-shown}
num_nodes: 2
resources: {accelerators: %s}
setup: |
  pip install 'vllm[audio]==0.26.0'  # not vllm==0.1.0
run: |
  if [ "$SKYPILOT_NODE_RANK" = 0 ]; then
    vllm serve $MODEL -tp $SKYPILOT_NUM_GPUS_PER_NODE -pp $SKYPILOT_NUM_NODES --api-key $WORD
  fi
"""


@pytest.mark.parametrize(
    ("accelerators", "first", "most"),
    [("H100", 1, 1), ("'H100:4'", 4, 4), ("{H100:2, L4:8}", 2, 8), ("{H100: 4}", 4, 4)],
)
def test_a_task_of_skypilot(read, accelerators, first, most):
    command = read(TASK % accelerators)
    assert line(command) == f"org/m -tp {first} -pp 2 --api-key HIDDEN"
    assert (command.gpus.size, release_of(command)[0]) == (2 * most, "0.26.0")
    assert "never-to-be-shown" not in repr(command)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ("run: python -m sglang.launch_server --model-path m", "serves with SGLang"),
        ("run: pip install sglang", "starts no vLLM server; give"),
        (json.dumps(older_worker("")).replace("dynamo.vllm", "dynamo.trtllm"), "with TensorRT-LLM"),
        (resource("Pod", {"containers": [{"image": "lmsysorg/sglang:v1"}]}), "with SGLang"),
        (hugging_face("--backend", "huggingface"), "uses transformers"),
        ("run: trl vllm-serve --model m", "trl vllm-serve.*vllm-guard check -- vllm serve"),
        ("modelArtifacts: {uri: 'hf://m'}", "helm template NAME llm-d-modelservice/"),
        (ray_service("applications: [{import_path: 'own:app'}]"), "the code of own:app"),
        (ray_service("applications: [{args: {llm_configs: [m.yaml]}}]"), "m.yaml; give that file"),
        (ray_service("applications: ["), "serveConfigV2:.* is not valid YAML"),
        (llm_service(baseRefs=[{"name": "far"}]), "kubectl get llminferenceserviceconfig far"),
        (llm_service(model=MODEL, worker={}), "no preset.*kubectl get pod"),
    ],
)
def test_what_is_no_server_of_vllms_gets_advice(read, document, message):
    with pytest.raises(SetupError, match=f"(?s){message}"):
        read(document)


DOCUMENTS = [
    hugging_face(),
    llm_service(model=MODEL),
    older_worker(""),
    yaml.safe_load(TASK % "L4"),
]
DOCUMENTS += [ray_service(SERVE.partition("    - model_loading_config: {model_id: big")[0])]


@pytest.mark.parametrize("document", DOCUMENTS, ids=lambda each: each.get("kind", "SkyPilot"))
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, document):
    def read(text, encoding="utf-8"):
        (tmp_path / "input").write_bytes(text.encode(encoding))
        return from_file(tmp_path / "input")

    document = json.loads(json.dumps(document))
    clean = read(text := yaml.safe_dump(document))
    for encoding in ("utf-8-sig", "utf-16"):
        assert read(f"# ours\n---\n{text}---\n".replace("\n", "\r\n"), encoding) == clean
    if "kind" in document:
        twice = [document, document | {"status": {}}]  # the second has aliases of the first
        assert read(yaml.safe_dump({"apiVersion": "v1", "items": twice, "kind": "List"})) == clean


@pytest.mark.parametrize("words", [["my job.py"], ["--", "python", "my job.py"], ["job.sh"]])
def test_an_offline_script_is_pointed_to_simulate(tmp_path, monkeypatch, capsys, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my job.py").write_text("from vllm import LLM\nLLM('m').generate('a')\n")
    (tmp_path / "job.sh").write_text("python 'my job.py'\n")
    assert main(["check", "--gpu=h100", *words]) == 2
    command = "vllm-guard simulate --engine --gpu h100 -- python 'my job.py'\n"
    assert capsys.readouterr().err.endswith(command)


@pytest.mark.parametrize("name", ["docker run, mounts", "vLLM's YAML, blank lines"])
def test_what_was_quadratic_is_linear(name):
    assert reading.is_linear(name, reading.OTHER_FILES[name], 1 << 17)
