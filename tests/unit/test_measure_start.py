"""What `measure --start` gives its server, and whom it blames. tests/long has the real vLLM."""

import json
import os
import socket
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_vllm_guard.cli import main
from pytest_vllm_guard.hardware.machine import Machine
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.hardware.toolkit import Toolkit
from pytest_vllm_guard.upgrade import own_server


@pytest.fixture
def start(tmp_path, monkeypatch, capsys):
    """Runs this code in place of vLLM, on a machine that seems to have a GPU and nvcc's wheels."""
    gpu = replace(PROFILES["h100"].simulated(), simulated=False)
    (ours := tmp_path / "ours").mkdir()
    (theirs := tmp_path / "theirs").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(ours))
    monkeypatch.setattr(own_server, "_PROGRAM", "program")
    monkeypatch.setattr(own_server, "require_installed", lambda _: None)
    monkeypatch.setattr(own_server, "inspect_machine", lambda setting: Machine(gpu))
    monkeypatch.setattr(own_server, "toolkit_for", lambda _: Toolkit(Path("/wheels"), "13", True))

    def run(code, script="vllm serve m", *words):
        (ours / "program.py").write_text(f"import json, os, socket, time\ndef main(): {code}\n")
        (theirs / "a.sh").write_text(script)
        record = f"--json={tmp_path / 'record.json'}"
        return main(
            ["measure", "--start", record, *words, str(theirs / "a.sh")]
        ), *capsys.readouterr()

    return run


def test_the_server_gets_the_cards_the_allocator_and_the_compiler(start, monkeypatch):
    monkeypatch.setenv("VLLM_OURS", "1")
    script = (
        "unset VLLM_OURS\nexport PYTORCH_CUDA_ALLOC_CONF=a:b\nCUDA_VISIBLE_DEVICES=4,5 vllm serve m"
    )
    names = ["CUDA_VISIBLE_DEVICES", "PYTORCH_CUDA_ALLOC_CONF", "CUDA_HOME", "VLLM_OURS", "PATH"]
    log = start(f"print('got', json.dumps([*map(os.environ.get, {names})]))", script)[2]
    *values, path = json.loads(log.partition("got ")[2].partition("\n")[0])
    assert values == ["4,5", "a:b", "/wheels", None]
    assert ("/wheels/bin" in path.split(":"), os.environ["VLLM_OURS"]) == (True, "1")


def test_the_server_finds_the_weights_that_a_container_mounts(start, tmp_path):
    (files := tmp_path / "theirs/cache/hub/models--a--m/snapshots/0").mkdir(parents=True)
    (files / "weights").write_text("the mounted ones")
    script = f"docker run -v {files.parents[3]}:/root/.cache/huggingface vllm/vllm-openai a/m"
    code = "print(open(os.environ['HF_HUB_CACHE'] + '/models--a--m/snapshots/0/weights').read())"
    assert "the mounted ones" in start(code, script)[2]


@pytest.mark.parametrize(
    ("error", "status"),
    [
        ("RuntimeError('a wrong shape')", 1),
        ("ValueError('Free memory on device cuda:0 (1/80 GiB) on startup is less')", 3),
        ("OSError(28, 'No space left on device')", 3),
        ("OSError('Repo id must be in the form')", 3),
        ("FileNotFoundError(2, 'No such file')", 3),
    ],
)
def test_whose_fault_a_failed_start_is(start, error, status):
    assert start(f"raise {error}")[0] == status


def test_a_start_that_outlasts_our_limit_is_not_blamed(start):
    status, said, _ = start("time.sleep(60)", "vllm serve m", "--max-seconds=0.1")
    assert (status, "raise --max-seconds" in said) == (3, True)


def test_the_server_reaches_no_address_and_no_path_of_the_deployment(start, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        status, said, _ = start(f"socket.create_connection({listener.getsockname()})")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert (status, "we refused a connection" in said) == (3, True)
    assert start(f"open({str(tmp_path / 'theirs/store')!r}, 'w')")[0] == 3
    assert not (tmp_path / "theirs/store").exists()


def test_no_secret_of_the_deployment_outlives_a_failed_start(start, tmp_path):
    code = "raise RuntimeError(os.environ['HF_TOKEN'] + ' is wrong')"
    status, *shown = start(code, "HF_TOKEN=Token-0123456789 vllm serve m")
    written = "".join([*shown, (tmp_path / "record.json").read_text()])
    assert (status, "is wrong" in written, "0123456789" in written) == (1, True, False)
