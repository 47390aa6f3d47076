"""Input past a limit of docs/options.md is refused in one line, and what users bring is not."""

import gzip
import json

import pytest

from pytest_vllm_guard.cli import main
from pytest_vllm_guard.core import secrets
from pytest_vllm_guard.deployment.commands import from_words
from pytest_vllm_guard.deployment.input_screen import screen
from pytest_vllm_guard.deployment.shell import variables
from pytest_vllm_guard.triage import sources

DEEP = "[" * 65 + "]" * 65
ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(70))
CALLS = "f0() { :; }\n" + "".join(f"f{n + 1}() {{ f{n}; f{n}; }}\n" for n in range(30)) + "f30"
FILES = {
    "large script": ("a.sh", "#" * 300_000, "larger than the limit of 0.25 MiB"),
    "blocks": ("a.sh", "if a; then " * 70 + ":" + "; fi" * 70, "past 64 levels"),
    "defaults": ("a.sh", "echo " + "${A:-" * 70 + "}" * 70, "past 64 levels"),
    "eval": ("a.sh", 'A=\'eval "$A"\'; eval "$A"', "past 64 levels"),
    "calls": ("a.sh", CALLS, "past the limit of 5,000 steps"),
    "itself": ("a.sh", "source a.sh\n" * 6, "starts no vLLM server"),
    "large YAML": ("a.yaml", "#" * 300_000, "larger than the limit of 0.25 MiB"),
    "deep YAML": ("a.yaml", f"a: {DEEP}", "past 64 levels"),
    "JSON in YAML": ("a.yaml", f"a: '{DEEP}'", "past 64 levels"),
    "aliases": ("a.yaml", ALIASES, "aliases written out, is past the limit"),
    "long aliases": ("a.yaml", f"a: &a {'x' * 9000}\nb: [{'*a,' * 200}]", "and 1 MiB"),
    "chain of aliases": ("a.yaml", CHAIN, "past 64 levels"),
    "alias of itself": ("a.yaml", "a: &a [*a]", "past 64 levels"),
}


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(secrets, "_remembered", set())
    monkeypatch.setattr(secrets, "_seen_variables", set())

    def run(*words):
        assert main(words) == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


@pytest.mark.parametrize("kind", FILES)
def test_a_file(refusal, write, monkeypatch, kind):
    monkeypatch.setattr(variables, "MOST_STEPS", 5000)
    name, text, message = FILES[kind]
    write(text, name)
    assert message in refusal("check", name)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--hf-overrides", DEEP], "JSON value is nested too deeply"),
        ([f"--hf-overrides={DEEP}"], "JSON value is nested too deeply"),
        (["--a" + ".b" * 65, "1"], "flag with dots is nested too deeply"),
        (["x"] * 10_001, "10,000 values"),
        (["--api-key", *(f"Key-{n}" for n in range(2001))], "more secrets than the limit"),
        (["caf\udce9"], "not UTF-8"),
        (["--config", "a.yaml"], "aliases written out"),
        (["--config=a.yaml"], "aliases written out"),
        (["--model", "deep"], "config.json is nested too deeply"),
        (["--config", "large.yaml"], "config.json is larger than the limit of 32 MiB"),
    ],
    ids=range(10),
)
def test_a_command_line_and_what_it_names(refusal, write, words, message):
    write(ALIASES, "a.yaml")
    write(DEEP, "deep/config.json")
    write("model: large", "large.yaml")
    with write("", "large/config.json").open("wb") as file:
        file.truncate(33 << 20)
    assert message in refusal("check", "--", "vllm", "serve", *words)


def test_a_large_real_deployment_passes_and_its_yamls_key_is_learnt(refusal, write):
    layers = {f"layers.{n}": {"bits": 4, "pattern": "[[[" * 30} for n in range(5000)}
    write(json.dumps({"quantization_config": layers}), "model/config.json")
    sizes = list(range(1, 1025))
    write(f"model: model\napi-key: [Of-the-yaml]\nsizes: &a {sizes}\nmore: *a\n", "a.yaml")
    command = from_words(["vllm", "serve", "--config", "a.yaml", "--sizes", *map(str, sizes)])
    screen(command)
    assert not command.assumptions
    assert secrets.hide_in_text("it is Of-the-yaml") == "it is HIDDEN"


@pytest.mark.parametrize("text", ["", "model:\N{NO-BREAK SPACE}m", "```\nmodel: m\n```", "- a: 1"])
def test_a_yaml_that_holds_no_flags_gets_a_note(write, text):
    screen(command := from_words([str(write(text, "a.YAML"))]))
    assert "does not begin with a `flag: value`" in command.assumptions[0]


def test_a_log(refusal, tmp_path, monkeypatch):
    with (tmp_path / "large.log").open("wb") as file:
        file.truncate(33 << 30)
    assert "more than the limit of 32 GiB" in refusal("triage", "large.log")
    monkeypatch.setattr(sources, "_LARGEST_OF_ANY_ARCHIVE", 1 << 20)
    (tmp_path / "log.gz").write_bytes(gzip.compress(b"line\n" * (1 << 20)))
    assert "log.gz holds more than the limit" in refusal("triage", "log.gz")
