"""What `upgrade` keeps in its folder, and when it resumes. Its steps are played, and not run."""

import sys
from pathlib import Path

import pytest

from pytest_vllm_guard.cli import main, upgrade
from pytest_vllm_guard.core import code_state
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.report.record import Result, RunRecord
from pytest_vllm_guard.upgrade import plan, runner, stacks
from tests.unit.test_outputs import contents

FILES = {
    "serve.sh": "set -a\n. ./server.env\nvllm serve --config vllm.yaml --lora-modules a=adapter",
    "server.env": "VLLM_A=1",
    "vllm.yaml": 'model: my model\nchat-template: t.jinja\nspeculative-config: \'{"model": "d"}\'',
    "my model/config.json": "{}",
    "my model/1_Pooling/config.json": "{}",
    "my model/model.safetensors": "1",
    "d/config.json": "{}",
    "adapter/adapter_config.json": "{}",
    "t.jinja": "1",
}


@pytest.fixture
def run(monkeypatch, tmp_path, write):
    """Returns the status and how many steps were played. Each run plays at most so many."""
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        write(text, name)
    monkeypatch.setattr(stacks, "prepare", lambda *_: stacks.Stack(Path("python"), "1.0", tmp_path))
    monkeypatch.setattr(stacks.Stack, "state", "the same")
    monkeypatch.setattr(plan, "state_of_ours", lambda: "the same")
    monkeypatch.setattr(upgrade.signal, "signal", lambda *_: None)

    def run(*words, most=99):
        played = []

        def play(steps, *_):
            for step in (step for step in steps if not step.is_done()):
                if len(played) == most:
                    raise KeyboardInterrupt
                played.append(record := RunRecord.begin(step.arguments, "quick"))
                record.results, record.complete = [Result(step.arguments[1], "passed")], True
                record.write(step.path)

        monkeypatch.setattr(runner, "run_steps", play)
        options = ["--from=1.0", "--to=1.0", "--guard-gpu=sim", "--gpu=b200", "--out=out"]
        return main(["upgrade", *options, *words, "serve.sh"]), len(played)

    return run


def test_the_same_command_goes_on_and_restart_does_not(run, tmp_path):
    assert run(most=2) == (130, 2)
    assert run("--restart", most=3) == (130, 3)
    assert run()[1] == 3
    assert not [*tmp_path.glob("out/earlier-*"), *tmp_path.glob("out/unfinished")]


@pytest.mark.parametrize("name", FILES)
def test_a_changed_file_is_noticed(run, write, name, capsys):
    run(most=2)
    write(FILES[name] + ("\nseed: 1" if name == "vllm.yaml" else "0"), name)
    assert run()[1] == 6
    assert "Changed since the interrupted run" in capsys.readouterr().err


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setenv("VLLM_ATTENTION_BACKEND", "TRITON_ATTN"),
        lambda patch: patch.setenv("PYTEST_ADDOPTS", "--guard-seed=1"),
        lambda patch: patch.setattr(stacks.Stack, "state", "patched"),
        lambda patch: patch.setattr(plan, "state_of_ours", lambda: "patched"),
    ],
)
def test_a_changed_variable_or_code_is_noticed(run, monkeypatch, change):
    run(most=2)
    change(monkeypatch)
    assert run()[1] == 6


def test_a_model_that_was_downloaded_meanwhile_is_no_change_and_a_new_revision_is(
    run, write, monkeypatch, tmp_path
):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    write("vllm serve org/model", "serve.sh")
    run(most=1)
    write("first", "hub/models--org--model/refs/main")
    assert run(most=4) == (130, 4)
    write("later", "hub/models--org--model/refs/main")
    assert run()[1] == 6


def test_a_patch_of_an_installed_library_changes_its_state(write, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    write("a = 1", "vllm/__init__.py")
    before = code_state.state_of_stack()
    write("a = 1", "vllm/__init__.py")
    assert code_state.state_of_stack() == before
    write("a = 2", "vllm/__init__.py")
    assert code_state.state_of_stack() != before


def test_consent_reaches_every_step(run, tmp_path):
    run("--trust-code")
    for name, option in (("rehearsal", "--trust-code"), ("engine", "--guard-trust-code")):
        assert option in RunRecord.read(tmp_path / f"out/new-{name}.json").arguments


def test_a_mistyped_command_does_not_cost_the_interrupted_run(run):
    run(most=4)
    assert run("-k", "mistake", most=1) == (130, 1)
    assert run()[1] == 2


@pytest.mark.parametrize("words", [[], ["--restart"]])
def test_a_finished_run_is_set_aside(run, tmp_path, words):
    run()
    before = {path.name: text for path, text in contents(tmp_path / "out").items() if text}
    assert run(*words)[1] == 6
    assert {p.name: text for p, text in contents(tmp_path / "out/earlier-1").items()} == before


def test_no_verdict_stays_when_a_stack_cannot_be_had(run, monkeypatch, tmp_path):
    def fail(*_):
        raise SetupError("it did not install")

    run()
    monkeypatch.setattr(stacks, "prepare", fail)
    assert (run(), (tmp_path / "out/summary.md").exists()) == ((2, 0), False)
    assert (tmp_path / "out/earlier-1/summary.md").exists()


@pytest.mark.parametrize("is_interrupted", [False, True])
@pytest.mark.parametrize(
    "name",
    ["report.html", "summary.md", "old.json", "new-engine.json", "old-kernel.log", "unfinished"],
)
def test_a_file_of_the_users_in_the_folder_is_kept(run, write, tmp_path, name, is_interrupted):
    run(most=2 if is_interrupted else 99)
    write("mine", f"out/{name}")
    before = contents(tmp_path)
    assert (run("--restart"), contents(tmp_path)) == ((2, 0), before)


def test_the_folder_of_an_earlier_release_is_set_aside_whole(run, write, tmp_path):
    for name, text in {".lock": "", "unfinished": "0123456789abcdef", "old-check.log": "x"}.items():
        write(text, f"out/{name}")
    assert run()[1] == 6
    assert {path.name for path in tmp_path.glob("out/earlier-1/*")} == {
        "unfinished",
        "old-check.log",
    }
