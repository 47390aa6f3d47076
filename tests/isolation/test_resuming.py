"""A run that was cut short goes on from its record."""

import json
import os
import signal
import subprocess
import sys

from pytest_vllm_guard.report.record import RunRecord
from tests.support.helpers import wait_until


def test_a_killed_run_leaves_a_record_to_resume(run_pytest, vllm_guard, write, tmp_path):
    write("""
        import pathlib, time
        def note(name): open("ran", "a").write(name)
        def test_a(): note("a"); assert False
        def test_b(): note("b"); time.sleep(2.5)
        def test_c():
            note("c")
            while not pathlib.Path("go").exists(): time.sleep(0.05)
    """)
    path = tmp_path / "kept.json"
    command = [sys.executable, "-m", "pytest", f"--guard-json={path}", "--guard-resume"]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        wait_until(lambda: path.exists() and len(json.loads(path.read_text())["results"]) == 2)
        wait_until(lambda: (tmp_path / "ran").read_text() == "abc")
        process.send_signal(signal.SIGKILL)
    assert "is incomplete: it stopped after 2 of 3 tests" in vllm_guard("report", path).output

    (tmp_path / "go").touch()
    assert subprocess.run([*command, "-n1"], cwd=tmp_path, check=False).returncode == 1
    assert (tmp_path / "ran").read_text() == "abcc"
    resumed = RunRecord.read(path)
    assert [each.outcome for each in resumed.results] == ["failed", "passed", "passed"]
    assert (resumed.complete, resumed.selected) == (True, 3)


def test_a_resumed_run_keeps_the_earlier_leaks(write, tmp_path):
    write("""
        import subprocess, pytest
        @pytest.mark.parametrize("seconds", ["601", "602"])
        def test_it(seconds): subprocess.Popen(["sleep", seconds])
    """)
    command = [sys.executable, "-m", "pytest", "--guard", "--guard-json=r.json", "--guard-resume"]
    for chosen in ("601", "test_it"):
        subprocess.run([*command, "-k", chosen], cwd=tmp_path, check=True)
    leaks = RunRecord.read(tmp_path / "r.json").leaks
    assert [leak["command"] for leak in leaks] == ["sleep 601", "sleep 602"]


def test_a_run_with_other_options_is_not_resumed(write, tmp_path):
    write("def pytest_addoption(parser): parser.addoption('--model')", "conftest.py")
    write("def test_a(): pass\ndef test_b(): pass")

    def resume(*options, **variables):
        command = [sys.executable, "-m", "pytest", "--guard-json=r.json", "--guard-resume"]
        return subprocess.run(
            [*command, "--guard-serve=good", *options],
            cwd=tmp_path,
            env={**os.environ, **variables},
            capture_output=True,
            text=True,
        )

    assert resume("-k", "test_a").returncode == 0
    kept = (tmp_path / "r.json").read_text()
    assert (
        "guard-serve was 'good' in the record's run, and is 'bad'"
        in resume("--guard-serve=bad").stderr
    )
    assert resume("--model=mine").returncode == 4
    assert resume(PYTEST_ADDOPTS="--guard-seed=1").returncode == 4
    ini = write("[pytest]\nfilterwarnings = error", "pytest.ini")
    assert "configuration-file was not given" in resume().stderr
    ini.unlink()
    assert (tmp_path / "r.json").read_text() == kept

    write(json.dumps(json.loads(kept) | {"options": None, "inputs": None}), "r.json")
    assert "an earlier release of ours" in resume().stderr
    write(kept, "r.json")
    assert resume("-vx", "--tb=short").returncode == 0
    assert len(RunRecord.read(tmp_path / "r.json").results) == 2


def test_a_run_with_other_inputs_is_not_resumed(write, tmp_path):
    files = {
        "test_it.py": "def test_a(): pass\ndef test_b(): pass",
        "conftest.py": "",
        "t.jinja": "",
    }
    paths = [write(text, name) for name, text in files.items()]

    def resume(*options, **variables):
        command = [sys.executable, "-m", "pytest", "--guard-json=r.json", "--guard-resume"]
        command += ["--guard-deployment=vllm serve m --chat-template t.jinja", *options]
        variables = {**os.environ, **variables}
        return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)

    assert resume("-k", "test_a").returncode == 0
    assert "the variable VLLM_A has changed" in resume(VLLM_A="1").stderr
    for path in paths:
        path.write_text(files[path.name] + "\n")
        assert "has changed since that run" in resume().stderr, path
        path.write_text(files[path.name])
    assert "1 passed, 1 deselected" in resume().stdout


def test_a_resumed_run_stays_on_its_gpu_and_owes_what_was_selected(run_pytest, write, tmp_path):
    write("import pytest\n@pytest.mark.multi_gpu\ndef test_a(): pass\ndef test_b(): pass")
    earlier = run_pytest("--guard-gpu=sim").record
    resume = ("--guard-gpu=sim", "--guard-json=r.json", "--guard-resume")
    write(json.dumps(earlier | {"results": [], "complete": False}), "r.json")
    assert "stopped after 1 of 2" in run_pytest(*resume, "-k", "test_b").output
    earlier["gpus"]["b200"]["simulated"] = False
    write(json.dumps(earlier), "r.json")
    assert "the record's run was not on NVIDIA B200 (SIMULATED)" in run_pytest(*resume).output
