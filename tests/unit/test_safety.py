"""What becomes of the addresses, paths, tokens and code that a deployment names."""

import argparse
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from pytest_vllm_guard.deployment import hub_cache
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.deployment.input_screen import named_paths, screen
from pytest_vllm_guard.engine import supervisor
from pytest_vllm_guard.engine.acts import Acts
from pytest_vllm_guard.engine.judgements import Deployment, Judgement
from pytest_vllm_guard.engine.safety import consent
from pytest_vllm_guard.engine.safety.private_places import move_to_private_places
from pytest_vllm_guard.engine.start.launch import Start
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.hardware.profiles import PROFILES

REAL = GpuTarget("h100", "NVIDIA H100", (9, 0), 81559, simulated=False)


@dataclass
class Connector:
    kv_connector_module_path: str | None = None
    kv_connector_extra_config: dict = field(default_factory=dict)


@pytest.fixture(autouse=True)
def _own_places(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_GUARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.delenv("HF_ENDPOINT", raising=False)


def start_of(variables, **fields):
    return Start.of("module", ServeCommand(["m"], ".", variables, **fields), REAL, {})


def test_our_token_stays_with_our_hub_and_theirs_with_theirs(monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.setenv("HF_TOKEN", "ours")
    start = start_of({"HF_ENDPOINT": "http://127.0.0.1:2", "HF_TOKEN": "theirs"})
    assert (start.variables["HF_ENDPOINT"], start.variables["HF_TOKEN"]) == (
        "http://127.0.0.1:1",
        "ours",
    )
    assert "HF_ENDPOINT was not contacted" in start.theirs.notes[0]
    monkeypatch.setenv("GUARD_OTHER_HUB", start.variables["GUARD_OTHER_HUB"])
    move_to_private_places(options := argparse.Namespace(hf_token="theirs"))
    assert options.hf_token is None

    same = start_of({"HF_ENDPOINT": "http://127.0.0.1:1/", "HF_TOKEN": "theirs"})
    assert (same.variables["HF_TOKEN"], same.theirs.notes) == ("theirs", [])
    unset = start_of({"HUGGINGFACE_CO_STAGING": "1"}, unset_variables=["HF_ENDPOINT"]).variables
    assert (unset["HF_ENDPOINT"], "HUGGINGFACE_CO_STAGING" in unset) == (
        "http://127.0.0.1:1",
        False,
    )


def test_no_variable_leads_vllm_to_productions_files_hosts_or_key(tmp_path):
    theirs = {
        "VLLM_CACHE_ROOT": "/production/cache",
        "VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR": "/production/tuned",
        "VLLM_DEBUG_DUMP_PATH": "/production/dumps",
        "VLLM_TORCH_PROFILER_DIR": "/production/traces",
        "VLLM_LOGGING_CONFIG_PATH": "/production/logging.json",
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "production",
        "VLLM_API_KEY": "production",
        "HF_HOME": "/production/hub",
    }
    inputs = {"VLLM_TUNED_CONFIG_FOLDER": "/configs", "VLLM_DISABLE_COMPILE_CACHE": "1"}
    start = start_of(theirs | inputs)
    with start.fenced(tmp_path) as (_, variables):
        assert [name for name in theirs if "production" in variables.get(name, "").split("/")] == []
        assert Path(variables["VLLM_DEBUG_DUMP_PATH"]).is_dir()
    assert inputs.items() <= variables.items()
    assert {"/production/cache", "/production/hub/hub", "/configs"} <= {*start.named}
    assert "Given a private folder here: VLLM_CACHE_ROOT" in start.theirs.notes[0]


@pytest.mark.parametrize("trusts_code", [False, True])
def test_a_variable_that_names_code_needs_consent(trusts_code):
    theirs = {"VLLM_NCCL_SO_PATH": "/theirs/libnccl.so", "VLLM_LOGGING_STREAM": "ext://theirs.out"}
    start = start_of(theirs, trusts_code=trusts_code)
    assert (theirs.items() <= start.variables.items()) == trusts_code
    assert start.theirs.withheld == ([] if trusts_code else [*theirs])


def test_real_gpus_are_those_that_the_deployment_chooses(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert start_of({}, cards="4,5").variables["CUDA_VISIBLE_DEVICES"] == "4,5"
    assert start_of({}).variables["CUDA_VISIBLE_DEVICES"] == "0"


def test_with_no_ptx_a_simulated_engine_is_never_started(monkeypatch):
    monkeypatch.setenv("GUARD_NO_PTX", "1")
    checked = Deployment("m", judgements=[Judgement("configuration", "passed")])
    monkeypatch.setattr(supervisor, "check", lambda *_: checked)
    monkeypatch.setattr(supervisor, "start_of", lambda *_, **__: pytest.fail("it was started"))
    found = Acts(ServeCommand(["m"], "."), PROFILES["h100"].simulated(), 0, print).rehearse()
    assert (found.rehearsal.stages, "--guard-emulate=0" in found.rehearsal.gaps[0]) == ([], True)


def test_a_mounted_cache_of_the_hub_is_read_and_never_written(write, tmp_path):
    main = write("old", "hf/hub/models--org--m/refs/main")
    weights = write("weights", "hf/hub/models--org--m/snapshots/old/model.safetensors")
    mounts = {"/root/.cache/huggingface": str(tmp_path / "hf")}
    view = Path(start_of({}, image="vllm", mounts=mounts).variables["HF_HUB_CACHE"])
    seen = view / weights.relative_to(tmp_path / "hf/hub")
    assert seen.resolve() == weights
    (view / "models--org--m/refs/main").write_text("new")
    assert main.read_text() == "old"
    weights.unlink()
    assert hub_cache.view_of(tmp_path / "hf/hub") == view
    assert ((view / "models--org--m/refs/main").read_text(), seen.is_symlink()) == ("old", False)


def test_outputs_and_endpoints_get_private_places(tmp_path):
    tiers = [{"type": "fs", "root_dir": "/production/tier"}]
    extra = {"shared_storage_path": "/production/kv", "secondary_tiers": tiers, "block_size": 16}
    options = argparse.Namespace(
        model="/production/model",
        root_path="/v1",
        otlp_traces_endpoint="http://production:4318/v1/traces",
        kv_events_config={
            "endpoint": "tcp://production:5557",
            "replay_endpoint": "ipc:///production",
        },
        kv_transfer_config=Connector(kv_connector_extra_config=extra),
        profiler_config={"torch_profiler_dir": "gs://production"},
        compilation_config={"cache_dir": "/production/c", "debug_dump_path": Path("/production/d")},
        mm_shm_cache_buffer_name="production",
    )
    moved = move_to_private_places(options)
    assert (options.model, options.root_path) == ("/production/model", "/v1")
    del options.model
    assert "production" not in repr(options)
    assert options.otlp_traces_endpoint.startswith("http://127.0.0.1:")
    assert options.otlp_traces_endpoint.endswith("/v1/traces")
    assert Path(tiers[0]["root_dir"]).is_relative_to(tmp_path)
    assert "--kv-transfer-config.kv_connector_extra_config.shared_storage_path" in moved


@pytest.mark.parametrize(
    ("given", "left"),
    [
        ({"worker_cls": "theirs.Worker"}, {"worker_cls": "auto"}),
        ({"scheduler_cls": "theirs.Scheduler"}, {"scheduler_cls": None}),
        ({"middleware": ["theirs.auth"]}, {"middleware": []}),
        ({"logits_processors": ["theirs:Bias"]}, {"logits_processors": []}),
        ({"distributed_executor_backend": "json.Executor"}, {"distributed_executor_backend": None}),
        ({"a_flag_of_tomorrow": "/models/m/hook.py"}, {"a_flag_of_tomorrow": None}),
        ({"kv_transfer_config": Connector("theirs")}, {"kv_transfer_config": None}),
        (
            {"reasoning_parser_plugin": "p.py", "reasoning_parser": "p"},
            {"reasoning_parser_plugin": "", "reasoning_parser": ""},
        ),
        (
            {"compilation_config": {"inductor_passes": {"post": "theirs.fuse"}, "mode": 3}},
            {"compilation_config": {"inductor_passes": {}, "mode": 3}},
        ),
    ],
)
def test_named_code_is_taken_out(given, left):
    options = argparse.Namespace(**given)
    (name,) = consent.withhold_code(options)
    assert name.startswith("--" + next(iter(given)).replace("_", "-"))
    assert vars(options) == left


def test_vllms_own_classes_and_plain_names_are_no_code():
    given = {
        "worker_cls": "auto",
        "scheduler_cls": "vllm.v1.core.sched.async_scheduler.AsyncScheduler",
        "tool_parser_plugin": "",
        "model": "json.v2",
        "served_model_name": ["json.Model", "model.py"],
        "chat_template": "string.jinja",
        "speculative_config": {"model": "org/draft-0.5B", "method": "eagle3"},
        "hf_overrides": {"tokenizer_class": "LlamaTokenizer"},
    }
    assert consent.withhold_code(argparse.Namespace(**given)) == []


def test_paths_are_found_in_flags_json_yaml_and_variables(write, tmp_path):
    write("download-dir: /in yaml/x\n", "vllm.yaml")
    arguments = ["./m", "--config=vllm.yaml", "--x", '{"a": ["/in/json", "ipc:///socket"]}']
    arguments += ["--lora-modules", "sql=/adapter", "--plugin", "p.py", "--api-key", "/secret/key1"]
    screen(command := ServeCommand(arguments, str(tmp_path), {"VLLM_X": "/set"}))
    found = {*map(str, named_paths(command))}
    here = (os.path.join(tmp_path, name) for name in ("m", "p.py"))  # noqa: PTH118
    assert {"/in yaml/x", "/in/json", "/socket", "/adapter", "/set", *here} <= found
    assert "/secret/key1" not in found
