"""`vllm-guard check`, and the sweep of a deployment, on real releases."""

import subprocess

import pytest

from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.engine import supervisor
from pytest_vllm_guard.hardware.profiles import PROFILES
from tests.support.helpers import MIDDLE, MODELS, OLD

MOE = MODELS / "moe"


def test_one_script_on_two_releases(check, write, tmp_path):
    write("tensor-parallel-size: 8\nswap-space: 8\n", "serve.yaml")
    script = write(
        f"""
        export VLLM_MODEL={MOE} VLLM_CI_USE_S3=0 VLLM_API_KEY=s3cret
        export PYTHONSTARTUP=x LD_PRELOAD=/no/such.so PYTHONHOME=/no/such
        vllm serve $VLLM_MODEL --config serve.yaml \\
          --disable-cascade-attn --fail-on-environ-validation
        """,
        "serve.sh",
    )
    old = check("--gpu=b200", script, stack=MIDDLE)
    assert (old.status, old.problems) == (0, {})
    assert "NVIDIA B200 (SIMULATED)" in old.output
    assert "FLASHINFER, 12/1 heads a rank" in old.output
    # 480 billion parameters in bf16, over 8 GPUs; 62 layers of one KV head.
    assert old.deployment["memory"]["weights"] == pytest.approx(480e9 * 2 / 8 / 2**30, rel=0.01)
    assert old.deployment["memory"]["kv_needed"] == 262144 * 62 * 2 * 128 * 2 / 2**30

    new = check("--gpu=b200", script)
    assert new.status == 1
    assert new.problems.keys() == {"--swap-space", "--disable-cascade-attn", "VLLM_CI_USE_S3"}
    resolved = [run.deployment["settings"] for run in (old, new)]
    assert [(each["block_size"], each["max_num_batched_tokens"]) for each in resolved] == [
        (16, 8192),
        (64, 16384),
    ]
    defaults = new.deployment["flag_defaults"]
    assert (defaults["--port"], defaults["--mm-shm-cache-buffer-name"]) == ("8000", "...")
    assert "vllm:num_requests_running" in new.deployment["metrics"]
    assert any("needs 240 MiB of /dev/shm" in note for note in new.deployment["notes"])
    assert "s3cret" not in new.output + (tmp_path / "check.json").read_text()


def test_every_mistake_in_the_words_is_named_with_the_nearest_right_one(check):
    words = ["--max-model-length", "8", "--dtype", "bf16", "-tp", "7", "--port", "x"]
    variables = ["VLLM_ATTENTION_BACKEND=FLASHINFER", "CUDA_VISIBLE_DEVICES=0,1"]
    # vLLM quotes a bad value in its error.
    secret = ["--api-key", "LEAK-0123456789", "--seed", "LEAK-0123456789"]
    secret += ["--hf-overrides", '{"token": "LEAK-in-json", }']
    variables += ["VLLM_USAGE_STATS_SERVER=http://me:LEAK-in-url@127.0.0.1:1"]
    run = check("-v", "--", *variables, "vllm", "serve", MOE, *words, *secret)
    assert run.status == 1
    assert "invalid int value: 'HIDDEN'" in run.problems["--seed"]
    assert "Traceback" in run.output
    assert "LEAK" not in run.output + str(run.record)
    assert run.problems["--max-model-length"].endswith("the nearest name is --max-model-len")
    assert run.problems["--dtype"].endswith("the nearest name is bfloat16")
    assert "invalid int value" in run.problems["--port"]
    assert run.problems["VLLM_ATTENTION_BACKEND"].endswith("nearest name is --attention-backend")
    assert run.problems["GPUs"] == "it needs 7, and CUDA_VISIBLE_DEVICES lists 2"
    assert (
        "heads (96) must be divisible by tensor parallel size (7)" in run.problems["configuration"]
    )


def test_a_model_that_cannot_be_had_is_not_checked(check):
    run = check("--", "HF_HUB_OFFLINE=1", "vllm", "serve", "nobody/nothing", stack=OLD)
    assert run.status == 3
    assert "--model" in run.output


@pytest.mark.parametrize(
    ("end", "note"),
    [("os.abort()", "Crashed with SIGABRT"), ("time.sleep(600)", "no sign of life for 10 s")],
)
def test_a_process_that_dies_or_hangs_is_not_checked(write, tmp_path, monkeypatch, end, note):
    write(f"import os, time; print('last words', flush=True); {end}", "broken/torch.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "broken"))
    monkeypatch.setattr(supervisor, "DEFAULT_TIMEOUT", 10)
    found = supervisor.check(ServeCommand(["m"], "."), PROFILES["b200"].simulated())
    assert [(each.subject, each.outcome) for each in found.judgements] == [("torch", "not_checked")]
    assert note in found.judgements[0].text
    assert found.judgements[0].text.endswith("Its last line: last words")


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("*v = 12020; return 0;", "it runs CUDA 12.2 at most, and torch was built for CUDA 13"),
        ("return 34;", "its library gives no version"),
    ],
    ids=["old", "stub"],
)
def test_a_driver_that_cannot_serve(check, machine_with, write, body, problem):
    variables = machine_with("NVIDIA H100 80GB HBM3")
    source = write(f"int cuDriverGetVersion(int* v) {{ {body} }}", "driver.c")
    library = f"{variables['LD_LIBRARY_PATH']}/libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    run = check("--", "vllm", "serve", MOE, env=variables)
    assert run.status == 1
    assert problem in run.problems["driver"]


def test_a_driver_that_is_older_than_the_wheels_ptx_is_named(check, machine_with, write):
    variables = machine_with("NVIDIA H100 80GB HBM3")
    source = write("int cuDriverGetVersion(int* v) { return *v = 13000, 0; }", "driver.c")
    library = f"{variables['LD_LIBRARY_PATH']}/libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    run = check("--", "vllm", "serve", MOE, env=variables)
    assert "driver" not in run.problems
    assert any("_vllm_fa2_C reach this GPU only as PTX" in each for each in run.deployment["notes"])


def test_the_driver_of_a_compatibility_package_is_the_one_judged(check, machine_with, write):
    driver = "int cuDriverGetVersion(int* v) { return *v = 13020, 0; } int cuInit() { return 804; }"
    source = write(driver, "compat/driver.c")
    library = source.with_name("libcuda.so.1")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    asking = ("VLLM_ENABLE_CUDA_COMPATIBILITY=1", "VLLM_CUDA_COMPATIBILITY_PATH=compat")
    machine = machine_with("NVIDIA H100 80GB HBM3")
    run = check("--trust-code", "--", *asking, "vllm", "serve", MOE, env=machine)
    assert "this GPU has no forward compatibility" in run.problems["driver"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "there is nothing to check"),
        (["vllm", "serve", "m"], "put `--` before"),
        (["no-such.sh"], "there is no file no-such.sh"),
        (["--", "ls", "-l"], "starts no vLLM server"),
        (["--config=no-such.yaml"], "cannot read no-such.yaml"),
        (["--model=.", "--", "vllm", "serve", "m"], "has no config.json"),
        (["--json=.", "--", "vllm", "serve", "m"], "is no plain file"),
        (["--guard-gpu=real", "--", "vllm", "serve", "m"], "has no NVIDIA GPU"),
        (["--", "vllm", "serve", "m"], "vllm is not installed"),
    ],
)
def test_bad_input(vllm_guard, arguments, message):
    run = vllm_guard("check", *arguments, stack="lint")
    assert (run.status, run.output.count("\n")) == (2, 1)
    assert message in run.output
