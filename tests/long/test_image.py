"""Runs the manual's commands for vllm/vllm-openai in a likeness of that image, with no GPU."""

import argparse
import json
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from ci.maintain.suite_runs import CHECKOUT, python_of
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.simulator.environment import stand_in_variables
from tests.support import image as likeness
from tests.support.damage import DAMAGES
from tests.support.helpers import MODELS, NEWEST, Run

SECTION = (CHECKOUT / "docs/suites.md").read_text().partition("## In vLLM's image")[2]
WITH_GPUS, WITHOUT_GPUS, INSTALL, CHECK, UPGRADE = (
    line
    for block in re.findall(r"```sh\n(.*?)```", SECTION, re.DOTALL)
    for line in block.replace("\\\n", " ").splitlines()
)
KERNEL_CASES = "flashinfer_4267 or vllm_27194"
ENGINE_CASES = "49377 and not async_llm"


@pytest.fixture(scope="module")
def image():
    asked = "import importlib.metadata as m; print(m.version('vllm'))"
    release = subprocess.check_output([python_of(NEWEST), "-c", asked], text=True).strip()
    with tempfile.TemporaryDirectory() as root:
        yield likeness.build(Path(root), f"vllm=={release}")


@pytest.fixture(scope="module")
def project(image):
    """This project's folder, as an archive of it unpacks."""
    folder = image.root / "guard"
    unwanted = shutil.ignore_patterns(".*", "__pycache__", "guard-results")
    shutil.copytree(CHECKOUT, folder, ignore=unwanted, dirs_exist_ok=True)
    return folder


@pytest.fixture(scope="module")
def installed(image, project):
    before = set(image.run("uv pip freeze --system -q", project).stdout.splitlines())
    assert image.run(INSTALL, project).returncode == 0
    after = set(image.run("uv pip freeze --system -q", project).stdout.splitlines())
    assert {each for each in before if not each.startswith("pytest-vllm-guard")} <= after


@pytest.fixture
def shell(image, installed, tmp_path):
    """Runs a command in the test's folder, where it may write record.json."""

    def run(command, **variables):
        record = tmp_path / "record.json"
        record.unlink(missing_ok=True)
        done = image.run(command, tmp_path, **variables)
        written = json.loads(record.read_text()) if record.exists() else None
        return Run(done.returncode, done.stdout, written)

    return run


def docker_run(image, project, line, *more, **variables):
    """Does in the likeness what this `docker run` line would do."""
    parser = argparse.ArgumentParser()
    for flag in ("--rm", "--init"):
        parser.add_argument(flag, action="store_true")
    for option in ("--gpus", "--shm-size", "--entrypoint", "-w"):
        parser.add_argument(option)
    parser.add_argument("-v", action="append")
    parser.add_argument("image")
    parser.add_argument("words", nargs=argparse.REMAINDER)
    given = parser.parse_args(shlex.split(line)[2:])
    assert f"$PWD:{given.w}" in given.v
    command = shlex.join([given.entrypoint, *given.words, *more])
    return image.run(command, project, given.shm_size, **variables)


def test_the_likeness_has_what_sets_the_image_apart(image, tmp_path):
    facts = "import shutil, sys; print(sys.prefix == sys.base_prefix, shutil.which('git'), "
    facts += "shutil.disk_usage('/dev/shm').total >> 20, *sys.version_info[:2])"
    assert image.run(f'python3 -c "{facts}"', tmp_path).stdout == "True None 64 3 14\n"
    prebuilt = "import torch, flashinfer.aot as a; b = torch.bfloat16; "
    prebuilt += "assert all(each.is_aot for each in a.gen_fa2(b, b, 128, 128, False, False))"
    done = image.run(f'FLASHINFER_CUDA_ARCH_LIST=10.0a python3 -c "{prebuilt}"', tmp_path)
    assert done.returncode == 0


def test_the_docker_line_without_gpus(image, project):
    few = f"{KERNEL_CASES} or ({ENGINE_CASES}) or injected_sigfpe"
    least = {"MIN_KERNEL_CASES": "3", "MIN_ENGINE_CASES": "2"}
    assert docker_run(image, project, WITHOUT_GPUS, "-k", few, **least).returncode == 0
    kernel, engine = (
        json.loads((project / f"guard-results/{suite}.json").read_text())["results"]
        for suite in ("kernel", "engine")
    )
    assert [(each["evidence"], "numbers" in each["checks"]) for each in kernel].count(
        ("emulated", True)
    ) >= 2
    assert [(each["outcome"], each["evidence"]) for each in engine] == [
        ("passed", "emulated"),
        ("passed", "cpu-engine"),
    ]


def test_the_main_job_in_a_shell(image, project, installed):
    done = image.run("pytest -m b200 kernel_tests/ -k flashinfer_4267", project)
    assert done.returncode == 0
    assert "Evidence emulated" in done.stdout


def test_the_docker_line_with_gpus_is_not_green_without_one(image, project):
    done = docker_run(image, project, WITH_GPUS, "-k", KERNEL_CASES, SUITES="kernel")
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert "has no NVIDIA GPU" in done.stdout


def test_check_looks_at_shared_memory_only_on_a_real_machine(shell, libraries, tmp_path):
    shutil.copytree(MODELS / "moe", tmp_path / "MODEL")
    simulated = shell(CHECK)
    assert simulated.status == 0
    assert "240 MiB of /dev/shm" in " ".join(simulated.output.split())

    # With the stand-in alone, this looks like a machine with a real GPU.
    machine = stand_in_variables(PROFILES["b200"], libraries)
    command = "vllm-guard check --guard-gpu=real --json=record.json -- vllm serve MODEL"
    for flag, size, remedy in (
        ("--distributed-executor-backend=mp", "64m", "--shm-size=2g"),
        ("--distributed-executor-backend=mp", "2g", None),
        ("--kv-offloading-size=4", "2g", "--shm-size=5g"),
    ):
        run = shell(f"{command} {flag}", shared_memory=size, **machine)
        (found,) = (each for each in run.record["results"] if each["id"].endswith("/dev/shm"))
        assert found["outcome"] == ("failed" if remedy else "passed")
        assert re.findall(r"--shm-size=\w+", run.output)[:1] == ([remedy] if remedy else [])


def test_with_64_mib_a_server_test_works_or_gives_the_remedy(shell, write):
    write("""
        import signal, pytest
        from pytest_vllm_guard.datatypes.errors import StartFailed
        def test_one_rank(server_load):
            server_load.send(2)
            server_load.watch()
        def test_its_worker(inject_fault):
            with inject_fault("Worker", signal.SIGSTOP): pass
        def test_vllm_does_refuse_a_worker(start_server):
            with pytest.raises(StartFailed, match="Insufficient space in /dev/shm"):
                start_server("--distributed-executor-backend=mp")
    """)
    own = shell("pytest --guard-mode=reuse --guard-json=record.json")
    shipped = shell("vllm-guard run engine -k 'ramp and not graphs' --guard-json=record.json")
    one_rank, worker, refusal = own.results.values()
    assert (one_rank["outcome"], refusal["outcome"]) == ("passed", "passed")
    assert "tokens" in one_rank["checks"]
    for each in (worker, *shipped.results.values()):
        assert each["outcome"] == "not_checked"
        assert "64 MiB are free; give the container --shm-size" in each["reason"]


def test_a_wheel_warns_of_nothing(shell, write):
    write("[pytest]\nfilterwarnings = error", "pytest.ini")
    write("def test_it(): pass")
    assert shell("python3 -W error -m pytest --guard").status == 0
    run = shell("vllm-guard run kernel -m b200 -k flashinfer_4267 -W error")
    assert run.status == 0
    assert "Warning" not in run.output


def test_a_run_on_a_cache_whose_every_file_is_truncated(image, shell):
    command = f"vllm-guard run -k 'flashinfer_4267 or ({ENGINE_CASES})' --guard-json=record.json"

    def results():
        run = shell(command)
        assert run.status == 0
        return [(r["outcome"], r["evidence"], r["checks"]) for r in run.results.values()]

    before = results()
    for path in (image.root / "root/.cache/pytest-vllm-guard").rglob("*"):
        # A stack's files are hard links into uv's cache, which this machine shares.
        if path.is_file() and not path.is_symlink() and path.stat().st_nlink == 1:
            DAMAGES["truncated"](path)
    assert results() == before


def test_upgrade_finds_a_python_for_a_release_that_refuses_the_images(shell, tmp_path):
    run = shell(f"{UPGRADE} -k '42655 and not async_llm' --out out", UV_LINK_MODE="hardlink")
    assert run.status == 0
    assert "Fixed: 1 case\n  vllm #42655" in run.output
    old, new = (json.loads((tmp_path / f"out/{side}.json").read_text()) for side in ("old", "new"))
    assert new["stack"]["python"].startswith("3.14.")
    assert not old["stack"]["python"].startswith("3.14.")
