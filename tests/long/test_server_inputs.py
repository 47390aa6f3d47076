"""What `vllm serve` does before and beside its engine, as `check` sees it on each release."""

import json
import subprocess

import pytest

from tests.support.helpers import MIDDLE, MODELS, NEWEST

SERVE = ["vllm", "serve", MODELS / "windowed", "-tp", "2", "--max-model-len", "4096"]
STACKS = pytest.mark.parametrize("stack", [MIDDLE, NEWEST])
PLUGIN = """
    from vllm.tool_parsers import ToolParser, ToolParserManager

    ToolParserManager.register_module("own", module=type("Own", (ToolParser,), {}))
"""


@pytest.fixture
def tls(tmp_path):
    key, certificate = tmp_path / "a.key", tmp_path / "a.crt"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=a"]
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    return key, certificate


@STACKS
def test_a_sound_server_passes_and_its_own_flags_are_no_cases(check, write, tls, stack):
    template = write("{% for m in messages %}{{ m | tojson }}{% break %}{% endfor %}", "a.jinja")
    flags = {
        "--port": "80",
        "--api-key": "a-key-0123456789",
        "--chat-template": template,
        "--ssl-keyfile": tls[0],
        "--ssl-certfile": tls[1],
        "--middleware": "starlette.middleware.gzip.GZipMiddleware",
        "--tool-parser-plugin": write(PLUGIN, "plugin.py"),
        "--tool-call-parser": "own",
    }
    words = [*(word for pair in flags.items() for word in pair), "--enable-auto-tool-choice"]
    run = check("--trust-code", "--", *SERVE, "--served-model-name=a", *words, stack=stack)
    assert run.status == 0, run.output
    assert run.deployment["unexercised"] == [*flags, "--enable-auto-tool-choice"]
    cases = [each["id"] for each in run.record["results"] if each["id"].startswith("check::-")]
    assert cases == ["check::-tp", "check::--max-model-len", "check::--served-model-name"]


@STACKS
def test_what_the_server_would_refuse_fails(check, write, tls, stack):
    write('{"r": 64, "lora_alpha": 1, "target_modules": ["q_proj"]}', "wide/adapter_config.json")
    words = ["--ssl-keyfile", tls[1], "--ssl-certfile", tls[1], "--middleware", "os.getcwd"]
    words += ["--middleware", "no_such_package.Auth", "--chat-template", "{{ a | no_such }}"]
    words += ["--tool-parser-plugin", write(PLUGIN, "plugin.py"), "--tool-call-parser", "other"]
    words += ["--enable-auto-tool-choice", "--enable-lora", "--lora-modules", "wide=wide"]
    run = check("--trust-code", "--", *SERVE, *words, stack=stack)
    assert run.problems.keys() == {
        "--ssl-certfile",
        "--middleware os.getcwd",
        "--chat-template",
        "--tool-parser-plugin",
        "--lora-modules wide",
    }, run.output
    assert "no_such_package cannot be imported here" in run.output


def test_a_command_with_no_model_is_not_judged_as_the_default_one(check):
    run = check("--", "vllm", "serve", "--max-model-len", "64")
    assert run.status == 3
    assert "names no model" in run.output
    assert run.deployment["unexercised"] == ["--max-model-len"]


def test_the_servers_module_ignores_a_bare_model(check):
    run = check("--", "python", "-m", "vllm.entrypoints.openai.api_server", "m", stack=MIDDLE)
    assert "add --model" in run.problems["command line"]


def test_the_servers_module_gets_its_own_warning(check):
    run = check("--", "python", "-m", "vllm.entrypoints.openai.api_server", "--model", SERVE[2])
    (warning,) = (each for each in run.deployment["warnings"] if "remove" in each)
    assert "api_server` is deprecated" in warning


def test_a_small_dev_shm_is_a_note_where_vllm_starts_with_it(check):
    docker = ["docker", "run", "--gpus=2", f"-v{MODELS}:{MODELS}", "vllm/vllm-openai"]
    run = check("--", *docker, *SERVE[2:], stack=MIDDLE)
    assert run.status == 0
    assert "may crash under load" in run.output


def test_workers_are_spawned_as_under_vllm_serve(check, write):
    text = {"model_type": "llama", "num_hidden_layers": 1, "max_position_embeddings": 2048}
    config = {"architectures": ["LlavaForConditionalGeneration"], "model_type": "llava"}
    model = write(json.dumps(config | {"text_config": text}), "llava/config.json").parent
    run = check("--", "vllm", "serve", model, "--mm-tensor-ipc", "torch_shm")
    outcomes = {each["subject"]: each["outcome"] for each in run.deployment["judgements"]}
    assert (outcomes["configuration"], run.problems) == ("passed", {})


def test_our_own_findings_have_codes_and_an_untried_tokenizer_a_note(check):
    words = [word for word in SERVE if word != "--skip-tokenizer-init"]
    run = check("--", "VLLM_NO_SUCH=1", "CUDA_VISIBLE_DEVICES=0", *words, "--no-such-flag")
    failed = (each for each in run.record["results"] if each["finding"])
    assert {each["id"]: each["finding"]["code"] for each in failed} == {
        "check::VLLM_NO_SUCH": "unknown_variable",
        "check::--no-such-flag": "unknown_flag",
        "check::GPUs": "too_few_gpus",
    }
    assert "has no tokenizer, so none was tried" in run.output
