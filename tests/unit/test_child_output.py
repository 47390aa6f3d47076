"""What a child process or a parser prints reaches neither a log nor the terminal with a secret."""

import sys

import pytest

from pytest_vllm_guard.cli import main
from pytest_vllm_guard.core.relay import Relay
from pytest_vllm_guard.upgrade.stacks import Stack
from pytest_vllm_guard.upgrade.steps import Step, run_steps


def test_a_secret_that_comes_in_two_writes():
    heard = []
    relay = Relay(heard.append)
    for piece in (b"one\nhttps://me:LE", b"AK@host\x07\nno end"):
        relay.file.write(piece)
        relay.file.flush()
        relay.pass_on()
    relay.close()
    assert heard == ["one\n", "https://me:HIDDEN@host \n", "no end"]


def test_the_log_of_an_upgrades_step(write, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "LEAK-0123456789")
    write("import os\nraise SystemExit('refused: ' + os.environ['HF_TOKEN'])", "vllm_guard.py")
    step = Step("a step", Stack(sys.executable, "1", tmp_path), ["check"], tmp_path / "step.json")
    run_steps([step])
    assert step.log.read_text() == "vllm-guard upgrade, the log of: a step\nrefused: HIDDEN\n"


@pytest.mark.parametrize("command", [["watch", "url"], ["triage"], ["report", "a.json"]])
def test_a_usage_error(capsys, command):
    with pytest.raises(SystemExit):
        main([*command, "--api-key=LEAK-in-usage"])
    assert "unrecognized arguments: --api-key=HIDDEN" in capsys.readouterr().err
