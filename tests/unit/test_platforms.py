"""What a platform adds to a server's command, and what it gives the server to run on."""

import json
import time

import pytest

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.deployment.commands import from_file

IMAGE = "vllm/vllm-openai:v0.26.0"
KSERVE = "serving.kserve.io/v1beta1"
MIB = 1 << 20


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(*documents, name="k.yaml", server=None):
        texts = (each if isinstance(each, str) else json.dumps(each) for each in documents)
        (tmp_path / name).write_text("\n---\n".join(texts))
        return from_file(tmp_path / name, server)

    return read


def resource(kind, spec, name="llm", version="v1", **metadata):
    return {
        "apiVersion": version,
        "kind": kind,
        "metadata": {"name": name, **metadata},
        "spec": spec,
    }


def pod(container=None, namespace=None, **spec):
    server = {"name": "v", "image": IMAGE, "args": ["m"], **(container or {})}
    return resource("Pod", {"containers": [server], **spec}, namespace=namespace)


def env(**variables):
    return [{"name": name, "value": value} for name, value in variables.items()]


def gpus(count):
    return {"resources": {"limits": {"nvidia.com/gpu": count}}}


def runtime(name="rt", kind="ServingRuntime", priority=1, arguments=()):
    container = {
        "name": "kserve-container",
        "image": IMAGE,
        "command": ["python", "-m", "vllm.entrypoints.openai.api_server"],
        "args": ["--model=/mnt/models", "--served-model-name={{.Name}}", *arguments],
        "env": env(VLLM_A="runtime", VLLM_B="runtime"),
        **gpus(1),
    }
    formats = [{"name": "vLLM", "autoSelect": True, "priority": priority}]
    return resource(
        kind, {"containers": [container], "supportedModelFormats": formats}, name, KSERVE
    )


def service(predictor=None, **model):
    model = {"modelFormat": {"name": "vLLM"}, **model}
    return resource(
        "InferenceService", {"predictor": {"model": model, **(predictor or {})}}, "chat", KSERVE
    )


def test_an_inference_service_is_merged_with_its_runtime(read):
    own = {"args": ["-tp", "$(N)"], "env": env(N="8", VLLM_B="own"), **gpus(4)}
    own |= {"storageUri": "hf://org/m:v2", "runtimeVersion": "v0.19.0"}
    command = read(runtime(), service(runtime="rt", **own))
    assert command.image == "vllm/vllm-openai:v0.19.0"
    assert command.arguments == [
        "--model=org/m", "--served-model-name=chat", "-tp", "8", "--revision=v2"
    ]  # fmt: skip
    assert command.variables == {"N": "8", "VLLM_A": "runtime", "VLLM_B": "own"}
    assert (command.gpus.size, command.shared_memory.size) == (4, 64 * MIB)


def test_a_runtime_is_chosen_as_kserve_chooses_it(read):
    offered = [
        runtime("low", arguments=["--low"]),
        runtime("high", priority=2, arguments=["--high"]),
        runtime("far", "ClusterServingRuntime", 9, ["--far"]),
    ]
    assert read(*offered, service()).arguments[-1] == "--high"
    assert read(*offered, service(runtime="far")).arguments[-1] == "--far"


PATCH = {"name": "main", "image": "llm-d:1", "args": ["--max-model-len=8"]}
BUILT = resource("LLMInferenceService", {"template": {"containers": [PATCH]}}, "big", KSERVE)


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        ([BUILT], "LLMInferenceService big.*names no model"),
        ([BUILT, pod()], "several servers"),
        ([runtime()], "ServingRuntime rt.*InferenceService"),
        ([service(runtime="far")], "InferenceService chat.*runtime"),
        ([runtime(), runtime("twin"), service()], "InferenceService chat.*runtime"),
        ([runtime(arguments=["--seed={{.UID}}"]), service()], "KServe fills in"),
        ([resource("Next", {"template": {"containers": [PATCH]}})], "Next llm.*controller"),
        ([resource("Model", {"engine": "VLLM", "args": ["-tp=2"]})], "Model llm.*controller"),
        ([resource("RayService", {"serveConfigV2": "applications: [{}]"})], "RayService llm"),
        ([pod({"image": "", "args": ["--max-model-len=8"]})], "patch"),
    ],
)
def test_a_command_that_a_controller_builds_is_refused_by_name(read, documents, message):
    with pytest.raises(SetupError, match=f"(?s){message}"):
        read(*documents)


def test_only_what_may_be_a_server_is_named_beside_one(read):
    others = [
        resource("ServiceMonitor", {"selector": {"app": "vllm"}}),
        resource("Model", {"engine": "VLLM"}, "other"),
    ]
    (note,) = read(pod(), *others).assumptions
    assert "another server" in note
    assert "Model other" in note


@pytest.mark.parametrize(
    ("container", "notes"),
    [
        ({"image": "acme/vllm-router"}, 1),
        ({"image": "nginx"}, 0),
        ({"image": "busybox", "command": ["sh", "/start-vllm.sh"]}, 1),
        ({"image": "busybox", "command": ["sh", "/start.sh"]}, 0),
    ],
)
def test_a_sidecar_is_named_by_what_it_runs_and_not_by_its_place(read, container, notes):
    sidecar = resource("Pod", {"containers": [{"name": "vllm", **container}]}, "vllm")
    assert len(read(pod(), sidecar).assumptions) == notes


def test_a_whole_pod_of_an_unknown_controller_is_read_with_a_note(read):
    command = read(resource("StormService", {"template": {"spec": pod()["spec"]}}))
    assert (command.arguments, command.shared_memory) == (["m"], None)
    assert "StormService llm" in command.assumptions[0]


def test_a_compose_override_is_not_passed_over(read, tmp_path):
    compose = f"services: {{llm: {{image: '{IMAGE}', command: m}}}}"
    override = tmp_path / "compose.override.yml"
    override.write_text("services: {llm: {ports: ['80:80']}}")
    assert read(compose, name="compose.yaml").arguments == ["m"]
    override.write_text("services: {llm: {command: other}}")
    with pytest.raises(SetupError, match="docker compose config"):
        read(compose, name="compose.yaml")


def in_shm(**folder):
    mount = {"volumeMounts": [{"name": "s", "mountPath": "/dev/shm/"}]}
    return pod(mount, volumes=[{"name": "s", "emptyDir": folder}])


def size_of(allotment):
    return allotment and allotment.size


@pytest.mark.parametrize(
    ("document", "count", "room"),
    [
        (pod(gpus("2")), 2, 64 * MIB),
        (pod(gpus(0), hostIPC=True), None, None),
        (pod(gpus(1) | {"securityContext": {"privileged": True}}), None, 64 * MIB),
        (pod(gpus(1) | {"env": env(NVIDIA_VISIBLE_DEVICES="all")}), None, 64 * MIB),
        (pod(gpus(2) | {"env": env(CUDA_VISIBLE_DEVICES="1,2")}), 1, 64 * MIB),
        (in_shm(medium="Memory", sizeLimit="128Mi"), None, 128 * MIB),
        (in_shm(medium="Memory", sizeLimit="2G"), None, 2 * 10**9),
        (in_shm(medium="Memory"), None, None),
        (in_shm(sizeLimit="1Mi"), None, None),
        (resource("RayCluster", {"spec": pod()["spec"]}), None, None),
    ],
)
def test_what_a_pod_is_given(read, document, count, room):
    command = read(document)
    assert (size_of(command.gpus), size_of(command.shared_memory)) == (count, room)


@pytest.mark.parametrize(
    ("options", "count", "cards"),
    [
        ("--gpus all", None, None),
        ("", None, None),
        ("--gpus 2", 2, "0,1"),
        ("""--gpus '"device=5,4"'""", 2, "4,5"),
        ("--gpus device=GPU-ab", 1, "GPU-ab"),
        ("""--gpus '"device=4,5,6"' -e CUDA_VISIBLE_DEVICES=2,0""", 3, "6,4"),
        ("""--gpus '"device=4,5"' -e CUDA_VISIBLE_DEVICES=4,5""", 0, ""),
        ("--gpus all -e CUDA_VISIBLE_DEVICES=4,5", None, "4,5"),
        ("--gpus all -e NVIDIA_VISIBLE_DEVICES=3", None, None),
        ("--runtime nvidia -e NVIDIA_VISIBLE_DEVICES=2,3", 2, "2,3"),
        ("--device nvidia.com/gpu=1 --device nvidia.com/gpu=3", 2, "1,3"),
        ("--gpus 1 --privileged", None, None),
        ("--gpus $(pick)", None, None),
    ],
)
def test_the_cards_of_docker_run(read, options, count, cards):
    command = read(f"docker run {options} {IMAGE} m", name="run.sh")
    assert (size_of(command.gpus), command.cards) == (count, cards)


def test_a_list_of_cards_that_docker_refuses(read):
    with pytest.raises(SetupError, match="two pairs of quotes"):
        read(f"docker run --gpus device=0,1 {IMAGE} m", name="run.sh")


@pytest.mark.parametrize(
    ("options", "room"),
    [
        ("-v /data:/data -v $(pwd):/m", 64 * MIB),
        ("--shm-size 1.5g", 1536 * MIB),
        ("--shm-size=128MB --ipc private", 128 * MIB),
        ("--ipc=host", None),
        ("-v /dev/shm:/dev/shm", None),
        ("--mount type=tmpfs,dst=/dev/shm", None),
        ("$(more)", None),
    ],
)
def test_the_shared_memory_of_docker_run(read, options, room):
    assert size_of(read(f"docker run {options} {IMAGE} m", name="run.sh").shared_memory) == room


def reserving(**device):
    return {"deploy": {"resources": {"reservations": {"devices": [device]}}}}


@pytest.mark.parametrize(
    ("fields", "count", "cards", "room"),
    [
        (reserving(count=2), 2, "0,1", 64 * MIB),
        (reserving(count="all") | {"ipc": "host"}, None, None, None),
        (reserving(device_ids=["6", "7"]) | {"shm_size": "2gb"}, 2, "6,7", 2048 * MIB),
        ({"gpus": "all", "volumes": ["/dev/shm:/dev/shm"]}, None, None, None),
        ({"environment": {"NVIDIA_VISIBLE_DEVICES": "3"}, "shm_size": MIB}, 1, "3", MIB),
    ],
)
def test_what_a_compose_service_is_given(read, fields, count, cards, room):
    command = read({"services": {"llm": {"image": IMAGE, "command": "m", **fields}}})
    assert (size_of(command.gpus), command.cards) == (count, cards)
    assert size_of(command.shared_memory) == room


@pytest.mark.parametrize(
    ("script", "count"),
    [
        ("#SBATCH --gres=gpu:2 # two\nvllm serve m", 2),
        ("#SBATCH --gres=gpu:a100:4,tmp:9G\nsrun apptainer exec a.sif vllm serve m", 4),
        ("#SBATCH --gres=gpu:h100\nvllm serve m", 1),
        ("#SBATCH -N 2 --gpus-per-node h100:8\nvllm serve m", 8),
        ("#SBATCH -G 8\nsrun --gres=gpu:2 bash -c 'vllm serve m'", 2),
        ("#SBATCH -G 8\nsrun --gres=gpu:2 true\nvllm serve m", 8),
        ("##SBATCH --gres=gpu:1\nset -e\n#SBATCH --gres=gpu:1\nvllm serve m", None),
        ("#SBATCH --gres=gpu:1\n#SBATCH --exclusive\nvllm serve m", None),
        ("#SBATCH --gres=gpu:1\nCUDA_VISIBLE_DEVICES=0,1 vllm serve m", None),
        (f"#SBATCH --gres=gpu:1\ndocker run --gpus all {IMAGE} m", None),
    ],
)
def test_the_gpus_of_a_slurm_job(read, script, count):
    assert size_of(read(f"#!/bin/bash\n{script}\n", name="job.sbatch").gpus) == count


PORTS = {"ports": [{"port": 8000}]}
NAMED_VLLM = resource("Service", PORTS, "vllm", namespace="a")


@pytest.mark.parametrize(
    ("documents", "value"),
    [
        ([pod(), NAMED_VLLM], "tcp://CLUSTER-IP:8000"),
        ([pod(namespace="b"), NAMED_VLLM], None),
        ([pod(enableServiceLinks=False), NAMED_VLLM], None),
        ([pod({"env": env(VLLM_PORT="9")}), NAMED_VLLM], "9"),
        ([pod({"command": ["sh", "-c", "unset VLLM_PORT; vllm serve m"]}), NAMED_VLLM], None),
        ([pod(), resource("Service", PORTS | {"clusterIP": "None"}, "vllm")], None),
        ([pod(), resource("Service", PORTS, "vllm-server")], None),
    ],
)
def test_a_service_named_vllm_sets_its_port(read, documents, value):
    assert read(*documents).variables.get("VLLM_PORT") == value


def test_a_file_of_variables_is_read_as_systemd_reads_it(read, tmp_path):
    (tmp_path / "a.env").write_text(
        "export VLLM_A=1\n; VLLM_B=1\nOPTS=--seed 1 # why  \n"
        'C = "a \\"b\\" \\n" \'$c\'\nD=x"y"\\\nz\\ \nE=\'two\nlines\'\nstray words\nF=$C\n'
    )
    unit = f"[Service]\nEnvironmentFile={tmp_path}/a.env\nExecStart=vllm serve m $OPTS\n"
    command = read(unit, name="u.service")
    assert command.arguments == ["m", "--seed", "1", "#", "why"]
    assert command.variables == {
        "OPTS": "--seed 1 # why", "C": 'a "b" \\n$c', "D": 'x"y"z ', "E": "two\nlines", "F": "$C"
    }  # fmt: skip
    assert "`export VLLM_A`" in command.assumptions[0]


def test_time_grows_in_line_with_the_manifests(read):
    def seconds(count):
        documents = [pod()]
        for number in range(count):
            source = {"configMapKeyRef": {"name": f"c{number}", "key": "A"}}
            variables = [{"name": f"V{number}_{each}", "valueFrom": source} for each in range(5)]
            documents.append(resource("ConfigMap", None, f"c{number}") | {"data": {"A": "1"}})
            documents.append(pod({"image": "app", "command": ["app"], "env": variables}))
        start = time.process_time()
        read(*documents)
        return time.process_time() - start

    assert seconds(1200) < 16 * seconds(150)
